"""The one run of a model that the handlers around it see.

It runs on a few rows. A site that the rows share passes through as it is. A row site is stopped,
and sent on in its place is one for all rows, of which nothing is computed until it is asked for.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger, apply_stack

from .. import _upstream
from .._tracing.sites import OwnSites, Site, SiteKey, distribution_of, is_numeric, key_of
from . import refusals
from .density import Density
from .distribution import RowDistribution
from .plan import FEW
from .reading import read
from .record import SiteRecord, first_rows
from .setting import inner_mask
from .stand_ins import Withheld


def relayed(record: SiteRecord) -> Any:
    """Run the model, and return what it does."""
    rows = record.setting.rows
    with jax.ensure_compile_time_eval():
        few = [read(column, 0, FEW) for column in rows.columns]
    relay = _Relay(record, min(FEW, rows.count))
    with relay:
        returned = record.setting.run(few)
    leaves, structure = jax.tree.flatten(returned)
    by_row = iter(record.plan.returns_rows)
    leaves = [relay.whole(x) if is_numeric(x) and next(by_row) else x for x in leaves]
    return jax.tree.unflatten(structure, leaves)


class _Relay(OwnSites):
    def __init__(self, record: SiteRecord, few: int) -> None:
        super().__init__()
        self._record, self._few, self._density = record, few, Density(record)
        self._outer = _upstream.active_handlers()
        self._wholes: list[tuple[Any, Any]] = []
        self._shared_latents: set[str] = set()
        asker = _upstream.asker_of_trace(sys._getframe())
        self._is_prediction = _upstream.predicts(asker)
        self._is_added_up = _upstream.only_adds_up(asker) or _upstream.sums_out(asker)

    def whole(self, few: Any) -> Any:
        """The value of a site for all rows, given the one that the model has."""
        is_enumerated = any(site.get("done") for site in self._density.sent.values())
        found = (whole for part, whole in self._wholes if part is few and not is_enumerated)
        return next(found, Withheld())

    def before(self, site: Site) -> None:
        key, plan = key_of(site), self._record.plan
        if key[0] == "plate" and key[1] in plan.plates:
            self._send_plate(site)
            site["stop"] = True
        elif key in plan.sites:
            self._send(key, site)
            site["stop"] = True

    def after(self, key: SiteKey, site: Site) -> None:
        plan = self._record.plan
        if key not in plan.sites and not (key[0] == "plate" and key[1] in plan.plates):
            self._record.note(key, site)
            if site["type"] == "sample":
                self._shared_latents.add(site["name"])

    def _send_plate(self, site: Site) -> None:
        sizes = self._record.plan.plates[site["name"]]
        # A `range` takes no memory, and the handlers only keep it.
        whole = {**site, "args": sizes, "value": range(sizes[0]), "cond_indep_stack": []}
        with _upstream.only_handlers(self._outer):
            apply_stack(whole)
        if len(whole["value"]) != sizes[0]:
            raise refusals.of_subsampling(site["name"])

    def _send(self, key: SiteKey, site: Site) -> None:
        record, planned = self._record, self._record.plan.sites[key]
        whole = {**site, "cond_indep_stack": list(planned.shape.frames), "stop": False}
        whole["value"] = own = None if site["value"] is None else self._own_value(key, site)
        if key[0] == "sample":
            self._send_sample(key, site, whole)
        else:
            if key[0] == "param":
                whole["fn"] = lambda *args, **kwargs: record.joined(key, _value)
            with _upstream.only_handlers(self._outer):
                apply_stack(whole)
        # A sum has no part for a chunk to be given, so each chunk computes its own.
        if whole["value"] is not own and not any(planned.sums("value")):
            value = record.by_row[key] = whole["value"]
            site["value"] = first_rows(
                value, record.row_axis(key, value), record.setting.rows.count, self._few
            )
        self._wholes.append((site["value"], whole["value"]))

    def _own_value(self, key: SiteKey, site: Site) -> Any:
        planned = self._record.plan.sites[key]
        if planned.shape.column is not None:
            column = self._record.setting.rows.columns[planned.shape.column]
            # A prediction returns the observed values too, and JAX cannot take a store's.
            if isinstance(column, np.ndarray | jax.Array) or not self._is_prediction:
                return column
        if planned.is_shared("value"):
            return site["value"]
        if planned.shape.event_shape == (0,):  # that of a factor
            return np.empty(planned.value_shapes[0], jnp.result_type(float))
        return self._record.joined(key, _value, planned.sums("value"))

    def _send_sample(self, key: SiteKey, site: Site, whole: Site) -> None:
        record, density, planned = self._record, self._density, self._record.plan.sites[key]
        whole.update(infer=dict(site["infer"]), kwargs={**site["kwargs"], "sample_shape": ()})
        if not planned.is_shared("scale"):
            whole.pop("plate_to_scale", None)
            if self._is_added_up and site["is_observed"]:
                whole["scale"] = None
                density.weighted.add(key)
            else:
                whole["scale"] = record.joined(key, lambda site: site["scale"])
                whole["plate_to_scale"] = {None: whole["scale"]}
        whole["fn"] = sent = self._distribution(key, site)
        is_masked, mask = not planned.is_shared("mask"), inner_mask()
        whole_mask = functools.cache(lambda: record.joined(key, _mask) if is_masked else mask)
        density.scales[key] = whole["scale"]
        with _upstream.only_handlers([*self._outer, _Inside(whole, whole_mask)]):
            apply_stack(whole)
        names = whole.get("infer", {}).get("dim_to_name", {}).values()
        if shared := [name for name in names if name in self._shared_latents]:
            raise refusals.of_shared_enumeration(key[1], shared[0])
        if isinstance(sent, RowDistribution):
            density.sent[key] = whole
            is_same = whole.get("fn") is sent and whole.get("scale") is density.scales[key]
            density.is_untouched &= is_same and not whole["stop"]

    def _distribution(self, key: SiteKey, site: Site) -> Distribution:
        planned, few = self._record.plan.sites[key], distribution_of(site)
        is_plain = planned.shape.is_repeated and planned.is_shared("parameters")
        if (
            is_plain
            and site["value"] is None
            and len(few.batch_shape) == len(planned.shape.batch_shape)
        ):
            return few.base_dist.expand(planned.shape.batch_shape)  # type: ignore[attr-defined,no-any-return]
        return RowDistribution(key, few, self._record, self._density)


def _value(site: Site) -> Any:
    return site["value"]


def _mask(site: Site) -> Any:
    return site["mask"]


class _Inside(Messenger):
    """Does for all rows what the model's plates, masks and scales would do to a further site.

    A handler adds one while it handles a row site: the Jacobian of a constrained latent, say.
    """

    def __init__(self, site: Site, mask: Callable[[], Any]) -> None:
        super().__init__()
        self._site, self._mask = site, mask
        self._frames, self._scale = list(site["cond_indep_stack"]), site["scale"]
        self._scales = dict(site.get("plate_to_scale", {}))

    def process_message(self, msg: Site) -> None:
        if msg is self._site or "cond_indep_stack" not in msg:
            return
        msg["cond_indep_stack"] = [*msg["cond_indep_stack"], *self._frames]
        if msg["type"] != "sample":
            return
        shapes = ((frame.size, *(1,) * (-1 - frame.dim)) for frame in self._frames)
        msg["fn"] = msg["fn"].expand(jnp.broadcast_shapes(msg["fn"].batch_shape, *shapes))
        if (mask := self._mask()) is not None:
            msg["fn"] = msg["fn"].mask(mask)
        if self._scale is not None:
            msg["scale"] = self._scale if msg["scale"] is None else self._scale * msg["scale"]
            msg["plate_to_scale"] = dict(self._scales)

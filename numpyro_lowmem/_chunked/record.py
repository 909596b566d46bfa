"""`SiteRecord`: the values given to a model's sites, with which it is rerun on each chunk."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from .._runtime.types import PyTree
from .._tracing.sites import OwnSites, Site, SiteKey, distribution_of, key_of
from .passes import Along, OfChunk, Passes
from .plan import Plan
from .setting import Setting, inner_mask

_REPLAYED = ("sample", "param", "deterministic", "mutable", "plate", "prng_key")


@dataclasses.dataclass
class SiteRecord:
    setting: Setting
    plan: Plan
    passes: Passes
    shared: dict[SiteKey, list[Any]] = dataclasses.field(default_factory=dict)
    """The values of each site in turn. Params and keys are asked for more than once."""
    by_row: dict[SiteKey, Any] = dataclasses.field(default_factory=dict)
    """Those of row sites, where they are not the model's own."""

    def note(self, key: SiteKey, site: Site) -> None:
        if key[0] == "control_flow":
            kept = {name: site["kwargs"].get(name) for name in ("rng_key", "substitute_stack")}
            self.shared.setdefault(key, []).append(kept)
        elif key[0] in _REPLAYED:
            self.shared.setdefault(key, []).append(_copied(site["value"]))

    def row_axis(self, key: SiteKey, value: Any) -> int | None:
        """That of a value for a row site, or `None` if the value is the same for all rows."""
        site = self.plan.sites[key]
        if hasattr(value, "shape"):
            return site.row_axis(key[1], value.shape)
        if any(axis is not None for axis in site.value_axes) and not np.isscalar(value):
            raise ValueError(f"In a chunked model, the value of {key[1]!r} must be one array.")
        return None

    def joined(
        self,
        key: SiteKey,
        pick: Callable[[Site], PyTree],
        sums: Sequence[bool] = (),
        value: Any = None,
    ) -> PyTree:
        """What `pick` makes of a site, for all rows. `value` takes the place of the site's."""
        given = self.by_row if value is None else {**self.by_row, key: value}
        return self.passes.joined(
            *self._of_chunk({key}, lambda sites: pick(sites[key]), given), sums
        )

    def distribution(self, key: SiteKey) -> Distribution:
        """A latent's own distribution, with its parameters for all rows."""
        whole = self._of_chunk({key}, lambda sites: sites[key]["fn"], self.by_row)
        leaves = self.joined(key, lambda site: jax.tree.leaves(site["fn"]))
        return jax.tree.unflatten(self.passes.structure(*whole), leaves)  # type: ignore[no-any-return]

    def totals(
        self, keys: Collection[SiteKey], pick: Callable[[dict[SiteKey, Site]], list[jax.Array]]
    ) -> list[jax.Array]:
        return self.passes.totals(*self._of_chunk(keys, pick, self.by_row))

    def _of_chunk(
        self,
        wanted: Collection[SiteKey],
        pick: Callable[[dict[SiteKey, Site]], PyTree],
        given: Mapping[SiteKey, Any],
    ) -> tuple[OfChunk, list[Along]]:
        axes = {key: self.row_axis(key, value) for key, value in given.items()}
        along = {key: Along(given[key], axis) for key, axis in axes.items() if axis is not None}

        def of_chunk(start: jax.Array, columns: list[jax.Array], pieces: list[jax.Array]) -> PyTree:
            replay = _Replay(
                self.shared, {**given, **dict(zip(along, pieces, strict=True))}, wanted
            )
            with self.setting.alone(replay), contextlib.suppress(_Enough):
                self.setting.run(columns)
            if missing := [key[1] for key in wanted if key not in replay.found]:
                raise ValueError(
                    f"The model has the site {missing[0]!r} in one call and not in the next, so it "
                    "cannot be split into chunks. Keep no state between its calls."
                )
            with self.setting.alone():
                return pick({key: {**site, "start": start} for key, site in replay.found.items()})

        return of_chunk, list(along.values())


class _Enough(BaseException):
    """Ends a run of the model. The sites that follow may have no values yet."""


class _Replay(OwnSites):
    def __init__(
        self,
        shared: Mapping[SiteKey, list[Any]],
        by_row: Mapping[SiteKey, Any],
        wanted: Collection[SiteKey],
    ) -> None:
        super().__init__()
        self._shared = {key: collections.deque(values) for key, values in shared.items()}
        self._by_row, self._wanted = by_row, wanted
        self.found: dict[SiteKey, Site] = {}

    def before(self, site: Site) -> None:
        key = key_of(site)
        if key in self._by_row:
            site["value"] = self._by_row[key]
        elif key[0] == "control_flow":
            site["kwargs"].update(self._shared[key].popleft())
            if site["kwargs"]["rng_key"] is None:  # for latents that were enumerated in it
                site["kwargs"]["rng_key"] = jax.random.key(0)
        elif self._shared.get(key):
            site["value"] = _copied(self._shared[key].popleft())
        if key not in self._wanted:
            return
        self.found[key] = found = dict(site)
        if key[0] == "sample":
            found.update(fn=distribution_of(site), mask=inner_mask())
        elif site["value"] is None:
            found["value"] = site["fn"](*site["args"], **site["kwargs"])
        if len(self.found) == len(self._wanted):
            raise _Enough


def _copied(value: Any) -> Any:
    """A model changes a mutable site's dict in place."""
    return dict(value) if type(value) is dict else value


def first_rows(value: Any, axis: int | None, count: int, rows: int) -> Any:
    """The part of a site's value that belongs to the first `rows` of `count` rows."""
    if axis is None:
        return value
    return jnp.asarray(
        value[(..., slice(value.shape[axis] // count * rows), *[slice(None)] * (-1 - axis))]
    )

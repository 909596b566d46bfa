"""`Outline`: what a model computes at each site for some number of rows, with nothing computed."""

import contextlib
import dataclasses
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import ExpandedDistribution

from .._runtime.types import PyTree
from .._tracing.sites import (
    OwnSites,
    Site,
    SiteKey,
    arrays_in,
    distribution_of,
    give_state,
    lacks_start,
    log_prob_of,
    support_of,
)
from .._tracing.traced import Traced
from . import refusals
from .reading import read
from .setting import Setting, inner_mask

RETURNED: SiteKey = ("return", None)


class SitePart(NamedTuple):
    """One array that belongs to a site."""

    site: SiteKey
    aspect: str
    """Its "value", "density", "scale", "mask", "support", or its distribution's "parameters"."""


class SiteShape(NamedTuple):
    """What the handlers around the model get to see of a site, apart from arrays."""

    frames: tuple[Any, ...]
    batch_shape: tuple[int, ...] = ()
    event_shape: tuple[int, ...] = ()
    is_latent: bool = False
    column: int | None = None
    """The number of the column that is its value, if one is."""
    is_repeated: bool = False
    """Whether it is a continuous distribution with small parameters, which a plate has expanded."""


@dataclasses.dataclass(frozen=True)
class Outline:
    traced: Traced
    """It returns an array for each of the `parts`."""
    parts: list[SitePart]
    sites: dict[SiteKey, SiteShape]
    plates: dict[str, tuple[int, int | None]]

    @classmethod
    def of(cls, setting: Setting, count: int) -> "Outline":
        parts: list[SitePart] = []
        sites: dict[SiteKey, SiteShape] = {}
        plates: dict[str, tuple[int, int | None]] = {}

        def arrays(mark: jax.Array, columns: list[jax.Array]) -> list[Any]:
            seen = _run(setting, _Survey(setting, mark, count), columns)
            found = []
            for key, site in seen.items():
                if site["type"] == "plate":
                    plates[site["name"]] = site["args"]
                    continue
                sites[key] = _shape_of(site, columns)
                with setting.alone():
                    aspects = _aspects(site)
                found += [
                    (SitePart(key, name), x) for name in aspects for x in arrays_in(aspects[name])
                ]
            parts.extend(part for part, _ in found)
            return [array for _, array in found]

        mark = jax.ShapeDtypeStruct((), jnp.result_type(float))
        return cls(Traced.of(arrays, mark, setting.rows.shapes(count)), parts, sites, plates)

    def only(self, numbers: Sequence[int]) -> "Outline":
        parts = [self.parts[number] for number in numbers]
        return dataclasses.replace(self, traced=self.traced.only(numbers), parts=parts)


class _Survey(OwnSites):
    """Gives each latent a value that depends on nothing but `mark`, and keeps every site."""

    def __init__(self, setting: Setting, mark: jax.Array, count: int) -> None:
        super().__init__()
        self._substituted, self._mark, self._count = setting.substituted, mark, count
        self.seen: dict[SiteKey, Site] = {}
        self.subsampler: str | None = None
        """A plate that seems to subsample the rows."""
        self.last: Any = None

    def before(self, site: Site) -> None:
        give_state(site, self._substituted)
        if site["type"] == "plate":
            size, subsample = site["args"]
            if subsample not in (None, size) and self._count in (size, subsample):
                self.subsampler = site["name"]
        elif site["type"] == "param" and site["value"] is None and lacks_start(site):
            site["value"] = self._substituted.get(site["name"])
        elif site["type"] == "sample":
            self.last, site["mask"] = site["name"], inner_mask()
            site["is_drawn"] = site["value"] is None
            if site["is_drawn"]:
                is_discrete = getattr(support_of(site), "is_discrete", False)
                mark = self._mark_of(site).astype(int if is_discrete else float)
                site["value"] = jnp.broadcast_to(mark, distribution_of(site).shape())

    def after(self, key: SiteKey, site: Site) -> None:
        if site["type"] == "param":  # an initial value of zero need not stay zero
            site["value"] = jax.tree.map(lambda x: _moved(x, self._mark_of(site)), site["value"])
        if key[1] is not None:
            self.seen[key] = dict(site)

    def _mark_of(self, site: Site) -> jax.Array:
        """A trace tells one site's value from another's by the number that is added."""
        return self._mark + zlib.crc32(repr(site["name"]).encode()) % 2**23


def _moved(leaf: Any, by: jax.Array) -> Any:
    is_float = arrays_in(leaf) and jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
    return leaf + by.astype(jnp.result_type(leaf)) if is_float else leaf


def _run(setting: Setting, survey: _Survey, columns: Sequence[Any]) -> dict[SiteKey, Site]:
    try:
        with setting.alone(handlers.seed(rng_seed=0), survey):
            returned = setting.run(columns)
    except Exception as error:
        if survey.subsampler is not None:
            raise refusals.of_subsampling(survey.subsampler) from error
        if not refusals.needs_values(error):
            raise
        raise refusals.of_python(_next_site(setting, survey.last), error) from error
    return {**survey.seen, RETURNED: {"type": "return", "value": returned}}


def _next_site(setting: Setting, last: str | None) -> str | None:
    """The sample site that follows `last`, in a run on some real rows."""
    names: list[Any] = [None]

    class Names(OwnSites):
        def before(self, site: Site) -> None:
            names.extend([site["name"]] if site["type"] == "sample" else [])

    def run(mark: jax.Array) -> None:
        with setting.alone(handlers.seed(rng_seed=0), Names(), _Survey(setting, mark, 0)):
            setting.run([np.asarray(read(column, 0, 1000)) for column in setting.rows.columns])

    with contextlib.suppress(Exception):  # the refusal stands without the name
        jax.eval_shape(run, 0.0)
    return next(iter(names[names.index(last) + 1 :] if last in names else ()), None)


def _aspects(site: Site) -> dict[str, PyTree]:
    if site["type"] != "sample":
        return {"value": site["value"]}
    aspects = {name: site[name] for name in ("value", "scale", "mask")}
    aspects["support"] = support_of(site)
    try:
        aspects["density"] = log_prob_of(site)
    except NotImplementedError:  # a simulator
        return {**aspects, "parameters": site["fn"]}
    return {**aspects, "parameters": site["fn"] if site["is_drawn"] else None}


def _shape_of(site: Site, columns: Sequence[Any]) -> SiteShape:
    frames = tuple(site.get("cond_indep_stack", ()))
    column = next((n for n, array in enumerate(columns) if array is site["value"]), None)
    if site["type"] != "sample":
        return SiteShape(frames, column=column)
    whole = distribution_of(site)
    is_repeated = (
        isinstance(whole, ExpandedDistribution)
        and not getattr(support_of(site), "is_discrete", True)
        and all(np.size(x) <= math.prod(whole.base_dist.shape()) for x in arrays_in(whole))
    )
    shapes = tuple(whole.batch_shape), tuple(whole.event_shape)
    return SiteShape(frames, *shapes, not site["is_observed"], column, is_repeated)

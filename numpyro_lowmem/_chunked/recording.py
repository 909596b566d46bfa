"""Calling a model, or a function that calls one, so that its arrays are computed in chunks.

The call is traced once, on the user's own arguments, with the handlers around it in force. The
arrays that it returns, or leaves in those handlers and in other objects, are then computed by the
cut program and put in their places. A row site's distribution is left for when it is asked.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import jax
import numpy as np
from numpyro.distributions import Delta, Distribution, ExpandedDistribution, kl_divergence

from .. import _patches, _upstream
from .._runtime.types import PyTree, SiteMessage
from .._tiling.graph import has_axis
from .._tiling.primitive import in_chunks
from .._tiling.transform import Tiling
from .._tracing.jaxpr import Traced, is_literal
from .._tracing.leaks import fill_in, held, kept_tracers


class RowDistribution(Distribution):
    """It stands for a distribution whose parameters have not been computed, as they may not fit.

    The log density of the site's own value is computed in chunks. Anything else that it is asked
    is left to the real distribution, which then holds its parameters for all the rows.
    """

    value: Any
    """The site's."""
    compute_log_prob: Callable[[], Any] | None
    compute_whole: Callable[[], Distribution]

    def __init__(self, real: Distribution, support: Any) -> None:
        self._support = support
        self.has_enumerate_support = real.has_enumerate_support
        self._has_rsample = real.has_rsample
        super().__init__(real.batch_shape, real.event_shape, validate_args=False)

    @functools.cached_property
    def whole(self) -> Distribution:
        return self.compute_whole()

    def log_prob(self, value: Any, *intermediates: Any) -> Any:
        if value is self.value and self.compute_log_prob is not None:
            return self.compute_log_prob()
        return self.whole.log_prob(value, *intermediates)

    @property
    def support(self) -> Any:  # type: ignore[override]
        return self.whole.support if self._support is None else self._support

    @property
    def has_rsample(self) -> bool:
        return self._has_rsample

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "compute_")):
            raise AttributeError(name)
        return getattr(self.whole, name)

    def total(self, scale: Any) -> Any:
        """The site's term of the log density."""
        log_prob = self.log_prob(self.value)
        return (log_prob if scale is None else scale * log_prob).sum()

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.whole,), None

    @classmethod
    def tree_unflatten(cls, aux_data: Any, params: Any) -> Any:
        return params[0]

    def __deepcopy__(self, memo: object) -> "RowDistribution":
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A guide is pickled with its first trace, of which it needs shapes and supports."""
        lost = {"value": None, "compute_log_prob": None, "compute_whole": _lost}
        return {name: x for name, x in vars(self).items() if name != "whole"} | lost


def _lost() -> NoReturn:
    raise ValueError("The parameters of a chunked model's row site are not pickled.")


def _of_whole(name: str) -> property:
    return property(lambda self: getattr(self.whole, name))


for _name in (
    *("sample", "sample_with_intermediates", "enumerate_support", "entropy", "cdf", "icdf"),
    *("mean", "variance", "validate_args", "get_args"),
):
    setattr(RowDistribution, _name, _of_whole(_name))


def _divergence(*pair: Distribution) -> Any:
    """Without it, `TraceMeanField_ELBO` would estimate what it computes exactly for the whole."""
    return kl_divergence(*(x.whole if isinstance(x, RowDistribution) else x for x in pair))


for _other in (RowDistribution, Distribution, ExpandedDistribution, Delta):
    kl_divergence.add((RowDistribution, _other), _divergence)
    kl_divergence.add((_other, RowDistribution), _divergence)


# Keeping the latents in the model's order, where an automatic guide sets itself up in a trace.
#
# NumPyro's traced search for a start gives them sorted by name. A guide lays its params out in the
# order that it gets, so they would then mean other latents than in any guide that was set up
# eagerly.


def in_models_order() -> contextlib.AbstractContextManager[None]:
    """Enter it before a trace that stands for an eager call. Under a `jit`, stock sorts too."""
    if _upstream.is_tracing():
        return contextlib.nullcontext()
    return _patches.GUIDE_INITIALIZATION.wrapped(_reordering)


def _reordering(usual: Callable[..., Any]) -> Callable[..., Any]:
    def initialize(*args: Any, **kwargs: Any) -> Any:
        found = usual(*args, **kwargs)
        start = found.param_info
        z = {name: start.z[name] for name in found.model_trace if name in start.z}
        return found._replace(param_info=start._replace(z=z))

    return initialize


# Where nothing says which axis has the rows, a site with no longer axis than this is left as it is.
_MOST_SHORT = 512


def recorded(
    function: Callable[[], Any],
    roots: Sequence[object],
    tiling: Tiling,
    compute: Callable[[Traced], list[Any]] | None = None,
    tidy: Callable[[list[SiteMessage]], None] = lambda sites: None,
) -> Any:
    """Return `function()`, and fill in what the `roots` keep of that call.

    :param compute: gives the traced results. By default, they can be differentiated.
    :param tidy: may change the sites that the roots keep, before their arrays are computed.
    """
    earlier, box, tracers = {id(site): site for site in _sites(roots)}, [], []
    deferred: list[_RowSite] = []
    errors: list[BaseException] = []

    def call() -> PyTree:
        try:
            box.append(function())
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a handler may end a model early, and then use what it has
            errors.append(error)
        sites = [site for site in _sites([box, *roots]) if id(site) not in earlier]
        deferred.extend(_RowSite(site) for site in sites if _runs_over_rows(site, tiling))
        tidy(sites)
        tracers.extend(kept_tracers(box, *roots))
        return tracers, [(own.log_prob, own.tracers) for own in deferred]

    try:
        with in_models_order():
            traced = Traced.of(call)
        numbers, of_sites = jax.tree.unflatten(traced.structure, range(len(traced.leaf_shapes)))
        parts = _TraceParts(traced, tiling)
        values = parts.computed(numbers) if compute is None else compute(traced.only(numbers))
        fill_in([box, *roots], tracers, values)
        for own, places in zip(deferred, of_sites, strict=True):
            own.finish(parts.in_chunks, *places)
    finally:
        if errors:
            raise errors.pop()
    return box[0]


def _is_long(tiling: Tiling, length: int) -> bool:
    return length in tiling.rows if tiling.rows else length > (tiling.size or _MOST_SHORT)


def _sites(roots: Sequence[object]) -> list[SiteMessage]:
    found = [x for x in held(dict, *roots) if dict.keys(x) >= {"type", "name", "value"}]
    return cast(list[SiteMessage], found)


def _runs_over_rows(site: SiteMessage, tiling: Tiling) -> bool:
    fn = site.get("fn")
    if site["type"] != "sample" or not isinstance(fn, Distribution):
        return False
    shapes = [x.shape for x in held(jax.core.Tracer, fn)] + [x.shape for x in held(np.ndarray, fn)]
    shapes += [fn.batch_shape, np.shape(site["value"])] * site["is_observed"]
    return type(fn) is not RowDistribution and any(
        _is_long(tiling, n) for shape in shapes for n in shape
    )


class _RowSite:
    """A site whose distribution gives way to a `RowDistribution`. It is made inside the trace."""

    def __init__(self, site: SiteMessage) -> None:
        self._site, self._real = site, site["fn"]
        self.log_prob, support = None, None
        # A simulator has no density, and it is an error only to ask for one.
        with warnings.catch_warnings(record=True) as self._warnings, contextlib.suppress(Exception):
            warnings.simplefilter("always")
            given = [site["intermediates"]] if site.get("intermediates") else []
            self.log_prob = self._real.log_prob(site["value"], *given)
        with contextlib.suppress(AttributeError, NotImplementedError):
            support = self._real.support
        self.tracers = kept_tracers(self._real)
        is_needed = not (site["is_observed"] and kept_tracers(support))
        site["fn"] = self._stand_in = RowDistribution(self._real, support if is_needed else None)

    def finish(
        self, compute: Callable[[list[int]], list[Any]], density: int | None, parameters: list[int]
    ) -> None:
        """`compute` gives results of the trace by their numbers."""

        def log_prob() -> Any:
            for warning in self._warnings:
                warnings.warn(warning.message, stacklevel=3)
            return compute([density])[0]  # type: ignore[list-item]

        def whole() -> Distribution:
            fill_in([self._real], self.tracers, compute(parameters) if parameters else [])
            return self._real  # type: ignore[no-any-return]

        self._stand_in.value, self._stand_in.compute_whole = self._site["value"], whole
        self._stand_in.compute_log_prob = None if density is None else log_prob


class _TraceParts:
    """Computes results of a trace by their numbers, so that JAX can still differentiate them."""

    def __init__(self, traced: Traced, tiling: Tiling) -> None:
        self._traced, self._quiet, self._tiling = traced, _without_prints(traced), tiling

    def in_chunks(self, numbers: list[int], prints: bool = False) -> list[Any]:
        part = (self._traced if prints else self._quiet).only(numbers)
        return in_chunks(part, sorted(self._tiling.rows), self._tiling.size)  # type: ignore[no-any-return]

    def computed(self, numbers: list[int]) -> list[Any]:
        """Those that owe nothing to the rows are computed as they are written."""
        long = sorted(self._from_rows().intersection(numbers))
        short = sorted(set(numbers).difference(long))
        values = dict(zip(short, self._quiet.only(short)(), strict=True))
        if long or self._quiet is not self._traced:
            values.update(zip(long, self.in_chunks(long, prints=True), strict=True))
        return [values[number] for number in numbers]

    def _from_rows(self) -> set[int]:
        found: set[Any] = set()
        is_long = functools.partial(_is_long, self._tiling)
        for equation in self._traced.jaxpr.eqns:
            operands = (atom for atom in equation.invars if not is_literal(atom))
            if not found.isdisjoint(operands) or has_axis(equation, is_long):
                found.update(equation.outvars)
        outputs = enumerate(self._traced.jaxpr.outvars)
        return {number for number, atom in outputs if not is_literal(atom) and atom in found}


def _without_prints(traced: Traced) -> Traced:
    """Each part of the trace that is computed would else print again."""
    if all(equation.outvars for equation in traced.jaxpr.eqns):
        return traced
    kept = [equation for equation in traced.jaxpr.eqns if equation.outvars]
    effects = functools.reduce(frozenset.union, (x.effects for x in kept), frozenset[Any]())
    return dataclasses.replace(traced, jaxpr=traced.jaxpr.replace(eqns=kept, effects=effects))

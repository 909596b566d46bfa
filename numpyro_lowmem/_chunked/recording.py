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
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution

from .._runtime.types import PyTree
from .._tiling.graph import has_axis
from .._tiling.primitive import in_chunks
from .._tiling.transform import Tiling
from .._tracing.jaxprs import is_literal
from .._tracing.leaks import fill_in, held, kept_tracers
from .._tracing.sites import Site
from .._tracing.traced import Traced
from .distribution import RowDistribution
from .ordering import in_models_order

# Where nothing says which axis has the rows, a site with no longer axis than this is left as it is.
_MOST_SHORT = 512


def recorded(
    function: Callable[[], Any],
    roots: Sequence[object],
    tiling: Tiling,
    compute: Callable[[Traced], list[Any]] | None = None,
    tidy: Callable[[list[Site]], None] = lambda sites: None,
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


def _sites(roots: Sequence[object]) -> list[Site]:
    return [x for x in held(dict, *roots) if dict.keys(x) >= {"type", "name", "value"}]


def _runs_over_rows(site: Site, tiling: Tiling) -> bool:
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

    def __init__(self, site: Site) -> None:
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

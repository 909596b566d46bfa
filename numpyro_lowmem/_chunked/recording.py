"""Call a model, or a function that calls one, so that its arrays are computed in chunks.

The call is traced once, on the user's own arguments and under the active handlers. The arrays that
it returns, or leaves in those handlers and in other objects, are then computed by the cut program
and put in their places. A distribution over the rows is computed only when it is used.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import jax
import numpy as np
from numpyro.distributions import Distribution
from numpyro.infer.util import ModelInfo

from .. import _patches, _upstream
from .._runtime.types import PyTree, SiteMessage
from .._tiling.graph import has_long_axis
from .._tiling.primitive import in_chunks
from .._tiling.transform import Tiling
from .._tracing.jaxpr import Atom, Traced, is_literal
from .._tracing.leaks import find_instances, leaked_tracers, replace_tracers
from .row_distribution import RowDistribution

T = TypeVar("T")

# If nothing says which axis has the rows, an axis of at most this length does not.
_MAX_SHORT_AXIS = 512


def call_in_chunks(
    function: Callable[[], T],
    roots: Sequence[object],
    tiling: Tiling,
    edit_sites: Callable[[list[SiteMessage]], None],
    compute: Callable[[Traced], list[jax.Array]] | None = None,
) -> T:
    """Return `function()`, and fill in the arrays that the `roots` keep from that call.

    :param edit_sites: may change the new sites that the roots keep, before they are computed.
    :param compute: evaluates the trace of those arrays. The default can be differentiated.
    """
    earlier = {id(site): site for site in _find_sites(roots)}
    returned: list[T] = []
    raised: list[BaseException] = []
    tracers: list[jax.core.Tracer] = []
    row_sites: list[_RowSite] = []

    def call() -> PyTree:
        try:
            returned.append(function())
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a handler may end a model early, and then use its sites
            raised.append(error)
        sites = [site for site in _find_sites([returned, *roots]) if id(site) not in earlier]
        row_sites.extend(_RowSite(site) for site in sites if _runs_over_rows(site, tiling))
        edit_sites(sites)
        tracers.extend(leaked_tracers(returned, *roots))
        return tracers, [(site.log_prob, site.tracers) for site in row_sites]

    try:
        with _keeping_latent_order():
            traced = Traced.of(call)
        kept, of_sites = jax.tree.unflatten(traced.structure, range(len(traced.leaf_shapes)))
        outputs = _TraceOutputs(traced, tiling)
        values = outputs.compute(kept) if compute is None else compute(traced.only(kept))
        replace_tracers([returned, *roots], tracers, values)
        for site, indices in zip(row_sites, of_sites, strict=True):
            site.connect(outputs, *indices)
    finally:
        if raised:
            raise raised.pop()
    return returned[0]


def _keeping_latent_order() -> contextlib.AbstractContextManager[None]:
    """Keep the model's order of latents in an automatic guide that sets itself up in our trace.

    NumPyro's traced initialization sorts them by name. A guide lays out its params in the order
    that it gets, so they would mean other latents than in a guide that was set up eagerly.
    """
    if _upstream.is_tracing():  # stock sorts them here too
        return contextlib.nullcontext()
    return _patches.GUIDE_INITIALIZATION.wrapped(_restore_latent_order)


def _restore_latent_order(initialize_model: Callable[..., ModelInfo]) -> Callable[..., ModelInfo]:
    def initialize(*args: object, **kwargs: object) -> ModelInfo:
        info = initialize_model(*args, **kwargs)
        start = info.param_info
        z = {name: start.z[name] for name in info.model_trace if name in start.z}
        return info._replace(param_info=start._replace(z=z))

    return initialize


def _is_long(tiling: Tiling, length: int) -> bool:
    return length in tiling.rows if tiling.rows else length > (tiling.size or _MAX_SHORT_AXIS)


def _find_sites(roots: Sequence[object]) -> list[SiteMessage]:
    found = [x for x in find_instances(dict, *roots) if dict.keys(x) >= {"type", "name", "value"}]
    return cast(list[SiteMessage], found)


def _runs_over_rows(site: SiteMessage, tiling: Tiling) -> bool:
    fn = site.get("fn")
    if site["type"] != "sample" or not isinstance(fn, Distribution) or type(fn) is RowDistribution:
        return False
    shapes = [x.shape for x in find_instances(jax.core.Tracer, fn)] + [
        x.shape for x in find_instances(np.ndarray, fn)
    ]
    if site["is_observed"]:
        shapes += [fn.batch_shape, np.shape(site["value"])]
    return any(_is_long(tiling, length) for shape in shapes for length in shape)


class _TraceOutputs:
    """Computes outputs of a trace, by their indices, so that JAX can still differentiate them."""

    def __init__(self, traced: Traced, tiling: Tiling) -> None:
        self._traced, self._quiet, self._tiling = traced, _without_prints(traced), tiling

    def compute_in_chunks(self, indices: list[int], prints: bool = False) -> list[jax.Array]:
        part = (self._traced if prints else self._quiet).only(indices)
        return in_chunks(part, sorted(self._tiling.rows), self._tiling.size)

    def compute(self, indices: list[int]) -> list[jax.Array]:
        """Compute the outputs that depend on the rows in chunks, and the others directly."""
        long = sorted(self._dependent_on_rows().intersection(indices))
        short = sorted(set(indices).difference(long))
        values = dict(zip(short, self._quiet.only(short)(), strict=True))
        if long or self._quiet is not self._traced:
            values.update(zip(long, self.compute_in_chunks(long, prints=True), strict=True))
        return [values[index] for index in indices]

    def _dependent_on_rows(self) -> set[int]:
        dependent: set[Atom] = set()
        is_long = functools.partial(_is_long, self._tiling)
        for equation in self._traced.jaxpr.eqns:
            operands = (atom for atom in equation.invars if not is_literal(atom))
            if not dependent.isdisjoint(operands) or has_long_axis(equation, is_long):
                dependent.update(equation.outvars)
        outputs = enumerate(self._traced.jaxpr.outvars)
        return {index for index, atom in outputs if not is_literal(atom) and atom in dependent}


def _without_prints(traced: Traced) -> Traced:
    """Drop the equations without results, or computing each further output would print again."""
    kept = [equation for equation in traced.jaxpr.eqns if equation.outvars]
    if len(kept) == len(traced.jaxpr.eqns):
        return traced
    effects = frozenset(effect for equation in kept for effect in equation.effects)
    return dataclasses.replace(traced, jaxpr=traced.jaxpr.replace(eqns=kept, effects=effects))


class _RowSite:
    """Gives a site a `RowDistribution`. Make it inside the trace, and `connect` it afterwards."""

    def __init__(self, site: SiteMessage) -> None:
        self._site, self._real, self._warnings = site, site["fn"], _patches.DeferredWarnings()
        self.log_prob, support = None, None
        # A simulator has no density, which is an error only if the density is asked for.
        with self._warnings.recording(), contextlib.suppress(Exception):
            given = [site["intermediates"]] if site.get("intermediates") else []
            self.log_prob = self._real.log_prob(site["value"], *given)
        with contextlib.suppress(AttributeError, NotImplementedError):
            support = self._real.support
        self.tracers = leaked_tracers(self._real)
        # An observed site's support may have bounds for each row, and is seldom asked for.
        is_lazy = site["is_observed"] and leaked_tracers(support)
        site["fn"] = self._proxy = RowDistribution(self._real, None if is_lazy else support)

    def connect(self, outputs: _TraceOutputs, density: int | None, parameters: list[int]) -> None:
        """Tell the proxy which outputs are its log density and its parameters."""

        def log_prob(index: int) -> jax.Array:
            self._warnings.emit()
            return outputs.compute_in_chunks([index])[0]

        def whole() -> Distribution:
            values = outputs.compute_in_chunks(parameters) if parameters else []
            replace_tracers([self._real], self.tracers, values)
            return self._real

        self._proxy.value, self._proxy.compute_whole = self._site["value"], whole
        self._proxy.compute_log_prob = None if density is None else lambda: log_prob(density)

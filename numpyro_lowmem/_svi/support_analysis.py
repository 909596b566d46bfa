"""Find out which sites and data the supports of an automatic guide's latents depend on.

NumPyro's guides take each support from the model's first trace. A support that depends on a latent
or a param can be followed, as `guide_supports.py` does. A support that changes with the data is
refused: the params of a fit are relative to it, and must mean the same in `median` and in a
prediction on new data.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator
from types import ModuleType
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.infer.autoguide import AutoGuide, AutoGuideList, AutoSemiDAIS

from .. import _upstream
from .._pickles import stable
from .._runtime.messages import format_names
from .._runtime.types import Arguments, Model, ModelTrace, PyTree, SiteMessage
from .._tracing.compile import program_key
from .._tracing.jaxpr import Traced
from .._tracing.model_trace import at_fixed_point
from .support_handlers import SiteValues, trace_until

Bounds = dict[str, list[ArrayLike]]
"""The numbers that define each site's support."""
Parents = dict[str, frozenset[str]]
"""For each site whose support is not fixed, the sites that the support is computed from."""

# The same reduction of the same data, compiled in two programs, may differ by this much.
_RTOL = 1e-5
_SINGLETONS = {id(x) for x in vars(constraints).values() if isinstance(x, constraints.Constraint)}


@stable
@dataclasses.dataclass(frozen=True)
class Supports:
    """The bounded supports of the latents that one guide fits, as they were at its set-up."""

    model: Model
    call: tuple[Any, ...]
    """The guide's first `Arguments`, as a plain tuple so that a pickle needs no class for it."""
    point: SiteValues
    """The latents, params, mutable states and subsamples of the guide's first trace."""
    bounds: Bounds
    """The bounds at `point`."""
    parents: Parents

    @classmethod
    def of(cls, guide: AutoGuide) -> Self:
        """Analyse a guide. Call this before its dependent latents are made unconstrained."""
        if not (bounds := _first_bounds(guide)):
            return cls(guide.model, ((), {}), {}, {}, {})
        trace, call = guide.prototype_trace, first_call(guide)
        point, parents = _free_values(trace), _trace_parents(guide.model, call, bounds)
        if parents:  # as they will be computed again: a reversed `scan` reads `point` backwards
            bounds |= _bounds_function(guide.model, call, parents)(point)
        return cls(guide.model, tuple(call), point, bounds, parents)

    @property
    def is_concrete(self) -> bool:
        """Whether the values are known. They are tracers after a set-up under `jit` or `vmap`."""
        return not _has_tracers((self.point, self.bounds))

    def require_followed(self, model: Model, call: Arguments, followed: Parents) -> None:
        """Raise if a support of `model` depends on a site that is not among the `followed`."""
        for name, parents in _trace_parents(model, call, self.bounds).items():
            if missed := parents - followed.get(name, frozenset()):
                raise cannot_follow_error(name, missed)

    def require_same(self, model: Model, call: Arguments) -> Bounds:
        """Raise if the supports of `model` are not the guide's.

        Returns the bounds that are traced, and so can be checked only at run time.
        """
        traced = _trace_bounds(model, call, self.point, self.bounds)
        with jax.ensure_compile_time_eval():
            now = (traced or _bounds_function(model, call, self.bounds))(self.point)
            now = {name: bounds for name, bounds in now.items() if bounds}
            unknown = {name: bounds for name, bounds in now.items() if _has_tracers(bounds)}
            known = [name for name in now if name not in unknown]
            changed = [name for name in known if not _are_close(self.bounds[name], now[name], np)]
        # Functions of other sites may agree at one point and nowhere else.
        if not changed and traced and (dependent := [n for n in known if n in self.parents]):
            before = _trace_bounds(self.model, Arguments(*self.call), self.point, self.bounds)
            changed = [n for n in dependent if before and not _is_same_program(before, traced, n)]
        if changed:
            raise ValueError(_changed_message(changed))
        return unknown

    def add_runtime_check(self, unknown: Bounds, tree: PyTree) -> PyTree:
        """Return `tree`, made to raise as it is computed if traced bounds are not the guide's."""
        for name, bounds in unknown.items():
            tree = eqx.error_if(
                tree, ~_are_close(self.bounds[name], bounds, jnp), _changed_message([name])
            )
        return tree


def is_latent(site: SiteMessage) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def first_call(guide: AutoGuide) -> Arguments:
    """Return the arguments with which a guide set itself up."""
    return Arguments(*_upstream.first_guide_call(guide))


def fitted_latents(guide: object) -> list[str]:
    """Return the latents whose supports a guide takes from its first trace."""
    if not isinstance(guide, AutoGuide) or not _upstream.is_guide_set_up(guide):
        return []
    if isinstance(guide, AutoGuideList):
        return [name for part in guide for name in fitted_latents(part)]
    latents = [site for site in guide.prototype_trace.values() if is_latent(site)]
    if isinstance(guide, AutoSemiDAIS):
        others = fitted_latents(guide.global_guide)
        latents = [s for s in latents if s["cond_indep_stack"] and s["name"] not in others]
    return [site["name"] for site in latents]


def find_parents(guide: AutoGuide) -> Parents:
    """Return the parents of a guide's dependent latents.

    No values are read, so the guide may have been set up in a JAX trace that has ended.
    """
    bounds = _first_bounds(guide)
    return _trace_parents(guide.model, first_call(guide), bounds) if bounds else {}


def has_dependent_latent(guide: AutoGuide) -> bool:
    """Return whether the guide's model has a dependent latent, whichever guide fits that."""
    bounds = _first_bounds(guide, list(guide.prototype_trace))
    return bool(_trace_parents(guide.model, first_call(guide), bounds))


def _first_bounds(guide: AutoGuide, names: Collection[str] = ()) -> Bounds:
    """Return the bounds in a guide's first trace, by default of the latents that it fits."""
    found = (
        _read_bounds(guide.prototype_trace, names)
        if (names := names or fitted_latents(guide))
        else {}
    )
    return {name: bounds for name, bounds in found.items() if bounds}


def cannot_follow_error(name: str, parents: Iterable[str]) -> ValueError:
    return ValueError(
        f"The support of {name!r} depends on {format_names(sorted(parents))}, which this automatic "
        "guide cannot follow, so its fit would be wrong. Sample a latent with fixed bounds and "
        f"compute {name!r} from it, as in `top * sample('share', Uniform(0, 1))`, or write the "
        "guide as a function."
    )


def batch_dependence_error(names: Iterable[str]) -> ValueError:
    return ValueError(
        f"The support of {format_names(names)} is computed from the batch, so it would change at "
        "every step, and an automatic guide has only one. Compute the bounds from the whole data "
        "set, and pass them in model_kwargs."
    )


def _changed_message(names: Iterable[str]) -> str:
    return (
        f"The support of {format_names(names)} is not the one that the automatic guide was set up "
        "with, so its fit would be wrong. For other data, make a new guide. With minibatches, "
        "compute the bounds from the whole data set."
    )


def _trace_parents(model: Model, call: Arguments, bounds: Bounds) -> Parents:
    """Find the parents in a JAX trace whose inputs are all latents, params and subsamples."""

    def first() -> SiteValues:
        return _free_values(trace_until(at_fixed_point(model), call, bounds))

    if not bounds:
        return {}
    try:
        point = jax.eval_shape(first)
    except TypeError:  # the model branches on a latent. Following a fixed support does no harm.
        trace = trace_until(at_fixed_point(model), call, bounds)
        free = (n for n, site in trace.items() if is_latent(site) or site["type"] == "param")
        names = list(free)
        computed = [n for n in names if any(isinstance(x, jax.Array) for x in bounds.get(n, ()))]
        return {n: frozenset(names[: names.index(n)]) for n in computed if n != names[0]}
    traced = Traced.of(_bounds_function(model, call, bounds), point)
    owners = [path[0].key for path, _ in jax.tree.leaves_with_path(point)]
    used = {
        name: zip(owners, _prune_to_site(traced, name).used, strict=True) for name in traced.shapes
    }
    parents = {name: frozenset(n for n, is_used in x if is_used) for name, x in used.items()}
    return {name: found for name, found in parents.items() if found}


def _bounds_function(
    model: Model, call: Arguments, names: Collection[str]
) -> Callable[[SiteValues], Bounds]:
    def bounds(point: SiteValues) -> Bounds:
        given = handlers.substitute(at_fixed_point(model), data=point)
        return _read_bounds(trace_until(given, call, names), names)

    return bounds


def _trace_bounds(
    model: Model, call: Arguments, point: SiteValues, names: Collection[str]
) -> Traced | None:
    """Trace the bounds as a function of `point`. Return `None` if the model cannot be traced."""
    try:
        return Traced.of(_bounds_function(model, call, names), point)
    except TypeError:
        return None


def _prune_to_site(traced: Traced, name: str) -> Traced:
    return traced.only(jax.tree.unflatten(traced.structure, range(len(traced.leaf_shapes)))[name])


def _is_same_program(one: Traced, other: Traced, name: str) -> bool:
    one, other = _prune_to_site(one, name), _prune_to_site(other, name)
    pairs = zip(one.constants, other.constants, strict=False)
    return program_key(one) == program_key(other) and all(
        a is b or np.array_equal(a, b) for a, b in pairs
    )


def _are_close(one: list[ArrayLike], other: list[ArrayLike], numpy: ModuleType) -> jax.Array:
    if list(map(np.shape, one)) != list(map(np.shape, other)):
        return numpy.asarray(False)
    close = [numpy.allclose(a, b, _RTOL, 0) for a, b in zip(one, other, strict=True)]
    return numpy.asarray(close).all()


def _has_tracers(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _free_values(trace: ModelTrace) -> SiteValues:
    """Return the latents, params, mutable states and subsamples of a trace."""

    def varies(site: SiteMessage) -> bool:
        if site["type"] == "plate":
            return site["args"][1] not in (None, site["args"][0])
        return is_latent(site) or site["type"] in ("param", "mutable")

    return {name: site["value"] for name, site in trace.items() if varies(site)}


def _read_bounds(trace: ModelTrace, names: Collection[str]) -> Bounds:
    sites = (trace[name] for name in names if name in trace and is_latent(trace[name]))
    return {site["name"]: list(_numbers_in(site["fn"].support)) for site in sites}


def _numbers_in(part: object) -> Iterator[ArrayLike]:
    """Yield the numbers in a constraint. NumPyro's singletons, such as `positive`, have none."""
    if isinstance(part, constraints.independent):
        yield from _numbers_in(part.base_constraint)
    elif isinstance(part, constraints.Constraint) and id(part) not in _SINGLETONS:
        yield from _numbers_in([value for _, value in sorted(vars(part).items())])
    elif isinstance(part, list | tuple):
        yield from (number for item in part for number in _numbers_in(item))
    elif isinstance(part, np.ndarray):
        yield part.copy()  # the caller may refill it
    elif isinstance(part, int | float | np.number | jax.Array):
        yield part

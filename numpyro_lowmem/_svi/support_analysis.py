"""What the supports of an automatic guide's latents depend on.

NumPyro's guides take each support from the model's first trace. One that depends on a latent or a
param can be followed, as `following.py` does. One that changes with the data cannot, since the
params of a fit are relative to it, and `median` or a prediction on new data must mean the same.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.util import sum_rightmost
from numpyro.infer.autoguide import AutoGuide, AutoGuideList, AutoSemiDAIS
from numpyro.primitives import Messenger

from .. import _patches, _upstream
from .._pickles import stable
from .._runtime.messages import listing
from .._runtime.types import Arguments, Model, ModelTrace, PyTree, SiteMessage
from .._tracing.compile import program_key
from .._tracing.jaxpr import Traced
from .._tracing.model_trace import at_fixed_point

Values = dict[str, Any]


def is_latent(site: SiteMessage) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def trace_until(
    model: Model, call: Arguments, names: Collection[str] | None, shared: Collection[str] = ()
) -> ModelTrace:
    """The trace up to the last of `names`, or all of it. Outer handlers see `shared` params."""
    hidden = handlers.block(hide_fn=lambda msg: msg["type"] != "param" or msg["name"] not in shared)
    recorder = handlers.trace(handlers.seed(_StopAfter(model, names), 0))
    with _patches.plain_plates(), hidden, contextlib.suppress(_Reached):
        recorder(*call.args, **call.kwargs)
    return recorder.trace


class _Reached(BaseException):
    """It passes through a model's own `except Exception`."""


class _StopAfter(Messenger):
    """Priors come first, so stopping spares the likelihood and its data."""

    def __init__(self, model: Model, names: Collection[str] | None) -> None:
        super().__init__(model)
        self._left = None if names is None else set(names)

    def postprocess_message(self, msg: SiteMessage) -> None:
        if self._left is not None and msg["type"] == "sample":
            self._left.discard(msg["name"])
            if not self._left:
                raise _Reached


class WholePlates(Messenger):
    """Turns off the subsampling of some plates."""

    def __init__(self, model: Model, names: Collection[str]) -> None:
        super().__init__(model)
        self._names = names

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] == "plate" and msg["name"] in self._names:
            size = msg["args"][0]
            msg["args"], msg["value"] = (size, size), jnp.arange(size)


class Constrain(handlers.substitute):
    """Maps unconstrained values into the supports that their sites have when they are reached.

    A value in `preferred` is taken instead, wherever it lies in the support.
    """

    def __init__(
        self, model: Model, unconstrained: Values, preferred: Mapping[str, jax.Array] | None = None
    ) -> None:
        super().__init__(model, substitute_fn=self._value)
        self._unconstrained, self._preferred = unconstrained, preferred or {}
        self._is_reversed = False
        self._reversed: set[str] = set()

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] == "control_flow":
            self._is_reversed = msg["args"][-1] is True  # `reverse`, if this is a `scan`
        super().process_message(msg)

    def result(self, site: SiteMessage) -> tuple[jax.Array, jax.Array]:
        """A traced site's value, and the log determinant of the map to it."""

        def ordered(x: jax.Array) -> jax.Array:
            # A `scan` reads values in the order of its steps, and stacks them in that of its data.
            return x[::-1] if site["name"] in self._reversed else x

        given, value = ordered(self._unconstrained[site["name"]]), site["value"]
        log_det = biject_to(site["fn"].support).log_abs_det_jacobian(given, value)
        extra = jnp.ndim(log_det) - jnp.ndim(value) + site["fn"].event_dim
        return ordered(value), ordered(sum_rightmost(log_det, extra))

    def _value(self, site: SiteMessage) -> jax.Array | None:
        name = site["name"]
        if site["type"] != "sample" or name not in self._unconstrained:
            return None
        step, transform = _upstream.scan_index(site), biject_to(site["fn"].support)
        if step is not None and self._is_reversed:
            self._reversed.add(name)
        own = () if step is None else step
        value = transform(jnp.asarray(self._unconstrained[name])[own])
        if name in self._preferred:
            other = self._preferred[name][own]
            value = jnp.where(jnp.isfinite(transform.inv(other)), other, value)
        return value


Bounds = dict[str, list[ArrayLike]]
"""The numbers that define each site's support."""
Parents = dict[str, frozenset[str]]
"""For each site whose support is not fixed, the sites that it is computed from."""

# The same reduction of the same data, compiled in two programs, may differ by this much.
_ROUNDING = 1e-5
_SHARED = {id(x) for x in vars(constraints).values() if isinstance(x, constraints.Constraint)}


@stable
@dataclasses.dataclass(frozen=True)
class Supports:
    """The supports with bounds, of the latents that one guide fits, as it was set up."""

    model: Model
    call: tuple[Any, ...]
    """An `Arguments`, as the plain tuple that a pickle can always name."""
    point: Values
    """The latents, params, mutable states and subsamples of the guide's first trace."""
    bounds: Bounds
    """At that point."""
    parents: Parents

    @classmethod
    def of(cls, guide: AutoGuide) -> Self:
        """Call it before the guide is mended."""
        if not (bounds := _first_bounds(guide)):
            return cls(guide.model, ((), {}), {}, {}, {})
        trace, call = guide.prototype_trace, first_call(guide)
        point, parents = _inputs(trace), _parents(guide.model, call, bounds)
        if parents:  # as they will be computed again: a reversed `scan` reads `point` backwards
            bounds |= _bounds_function(guide.model, call, parents)(point)
        return cls(guide.model, tuple(call), point, bounds, parents)

    @property
    def is_concrete(self) -> bool:
        """False if the guide was set up under `jit` or `vmap`."""
        return not _has_tracers((self.point, self.bounds))

    def require_followed(self, model: Model, call: Arguments, followed: Parents) -> None:
        """Refuse a support of the fitted model that depends on more than the guide follows."""
        for name, parents in _parents(model, call, self.bounds).items():
            if missed := parents - followed.get(name, frozenset()):
                raise cannot_follow(name, missed)

    def require_same(self, model: Model, call: Arguments) -> Bounds:
        """Refuse supports that are not the guide's. Returns those that only a run can tell."""
        traced = _traced_bounds(model, call, self.point, self.bounds)
        with jax.ensure_compile_time_eval():
            now = (traced or _bounds_function(model, call, self.bounds))(self.point)
            now = {name: bounds for name, bounds in now.items() if bounds}
            unknown = {name: bounds for name, bounds in now.items() if _has_tracers(bounds)}
            known = [name for name in now if name not in unknown]
            changed = [name for name in known if not _are_close(self.bounds[name], now[name], np)]
        # Functions of other sites may agree at one point and nowhere else.
        if not changed and traced and (dependent := [n for n in known if n in self.parents]):
            before = _traced_bounds(self.model, Arguments(*self.call), self.point, self.bounds)
            changed = [n for n in dependent if before and not _is_same(before, traced, n)]
        if changed:
            raise ValueError(_changed(changed))
        return unknown

    def checked(self, unknown: Bounds, tree: PyTree) -> PyTree:
        """`tree`, whose computation raises if traced bounds turn out not to be the guide's."""
        for name, bounds in unknown.items():
            tree = eqx.error_if(tree, ~_are_close(self.bounds[name], bounds, jnp), _changed([name]))
        return tree


def first_call(guide: AutoGuide) -> Arguments:
    """The arguments with which a guide set itself up."""
    return Arguments(*_upstream.first_guide_call(guide))


def fitted_by(guide: object) -> list[str]:
    """The latents whose supports a guide takes from its first trace."""
    if not isinstance(guide, AutoGuide) or not _upstream.is_guide_set_up(guide):
        return []
    if isinstance(guide, AutoGuideList):
        return [name for part in guide for name in fitted_by(part)]
    latents = [site for site in guide.prototype_trace.values() if is_latent(site)]
    if isinstance(guide, AutoSemiDAIS):
        others = fitted_by(guide.global_guide)
        latents = [s for s in latents if s["cond_indep_stack"] and s["name"] not in others]
    return [site["name"] for site in latents]


def parents_of(guide: AutoGuide) -> Parents:
    """It needs no values, so the guide may have been set up in a trace that has ended."""
    bounds = _first_bounds(guide)
    return _parents(guide.model, first_call(guide), bounds) if bounds else {}


def has_dependent_latent(guide: AutoGuide) -> bool:
    """Whether the guide's model has one, whichever guide fits it."""
    bounds = _first_bounds(guide, list(guide.prototype_trace))
    return bool(_parents(guide.model, first_call(guide), bounds))


def _first_bounds(guide: AutoGuide, names: Collection[str] = ()) -> Bounds:
    found = _bounds(guide.prototype_trace, names) if (names := names or fitted_by(guide)) else {}
    return {name: bounds for name, bounds in found.items() if bounds}


def auxiliary_name(name: str) -> str:
    """That of the guide's site for a dependent latent's unconstrained value."""
    return f"_{name}_unconstrained"


def cannot_follow(name: str, parents: Iterable[str]) -> ValueError:
    return ValueError(
        f"The support of {name!r} depends on {listing(sorted(parents))}, which this automatic "
        "guide cannot follow, so its fit would be wrong. Sample a latent with fixed bounds and "
        f"compute {name!r} from it, as in `top * sample('share', Uniform(0, 1))`, or write the "
        "guide as a function."
    )


def depends_on_batch(names: Iterable[str]) -> ValueError:
    return ValueError(
        f"The support of {listing(names)} is computed from the batch, so it would change at every "
        "step, and an automatic guide has only one. Compute the bounds from the whole data set, "
        "and pass them in model_kwargs."
    )


def _changed(names: Iterable[str]) -> str:
    return (
        f"The support of {listing(names)} is not the one that the automatic guide was set up "
        "with, so its fit would be wrong. For other data, make a new guide. With minibatches, "
        "compute the bounds from the whole data set."
    )


def _parents(model: Model, call: Arguments, bounds: Bounds) -> Parents:
    """By the dataflow of a trace in which every latent, param and subsample is an input."""

    def first() -> Values:
        return _inputs(trace_until(at_fixed_point(model), call, bounds))

    if not bounds:
        return {}
    try:
        point = jax.eval_shape(first)
    except TypeError:  # it branches on a latent. Following a fixed support does no harm.
        trace = trace_until(at_fixed_point(model), call, bounds)
        free = (n for n, site in trace.items() if is_latent(site) or site["type"] == "param")
        names = list(free)
        computed = [n for n in names if any(isinstance(x, jax.Array) for x in bounds.get(n, ()))]
        return {n: frozenset(names[: names.index(n)]) for n in computed if n != names[0]}
    traced = Traced.of(_bounds_function(model, call, bounds), point)
    owners = [path[0].key for path, _ in jax.tree.leaves_with_path(point)]
    used = {name: zip(owners, _only(traced, name).used, strict=True) for name in traced.shapes}
    parents = {name: frozenset(n for n, is_used in x if is_used) for name, x in used.items()}
    return {name: found for name, found in parents.items() if found}


def _bounds_function(
    model: Model, call: Arguments, names: Collection[str]
) -> Callable[[Values], Bounds]:
    def bounds(point: Values) -> Bounds:
        given = handlers.substitute(at_fixed_point(model), data=point)
        return _bounds(trace_until(given, call, names), names)

    return bounds


def _traced_bounds(
    model: Model, call: Arguments, point: Values, names: Collection[str]
) -> Traced | None:
    """`None` for a model that cannot be traced."""
    try:
        return Traced.of(_bounds_function(model, call, names), point)
    except TypeError:
        return None


def _only(traced: Traced, name: str) -> Traced:
    return traced.only(jax.tree.unflatten(traced.structure, range(len(traced.leaf_shapes)))[name])


def _is_same(one: Traced, other: Traced, name: str) -> bool:
    one, other = _only(one, name), _only(other, name)
    pairs = zip(one.constants, other.constants, strict=False)
    return program_key(one) == program_key(other) and all(
        a is b or np.array_equal(a, b) for a, b in pairs
    )


def _are_close(one: list[ArrayLike], other: list[ArrayLike], numpy: ModuleType) -> jax.Array:
    if list(map(np.shape, one)) != list(map(np.shape, other)):
        return numpy.asarray(False)
    close = [numpy.allclose(a, b, _ROUNDING, 0) for a, b in zip(one, other, strict=True)]
    return numpy.asarray(close).all()


def _has_tracers(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _inputs(trace: ModelTrace) -> Values:
    def varies(site: SiteMessage) -> bool:
        if site["type"] == "plate":
            return site["args"][1] not in (None, site["args"][0])
        return is_latent(site) or site["type"] in ("param", "mutable")

    return {name: site["value"] for name, site in trace.items() if varies(site)}


def _bounds(trace: ModelTrace, names: Collection[str]) -> Bounds:
    sites = (trace[name] for name in names if name in trace and is_latent(trace[name]))
    return {site["name"]: list(_numbers_in(site["fn"].support)) for site in sites}


def _numbers_in(part: object) -> Iterator[ArrayLike]:
    """NumPyro's shared constraints, such as `positive`, count as having none."""
    if isinstance(part, constraints.independent):
        yield from _numbers_in(part.base_constraint)
    elif isinstance(part, constraints.Constraint) and id(part) not in _SHARED:
        yield from _numbers_in([value for _, value in sorted(vars(part).items())])
    elif isinstance(part, list | tuple):
        yield from (number for item in part for number in _numbers_in(item))
    elif isinstance(part, np.ndarray):
        yield part.copy()  # the caller may refill it
    elif isinstance(part, int | float | np.number | jax.Array):
        yield part

"""What a fingerprint holds of one function: its dataflow, and its numbers at a few points."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from .. import _upstream
from .._runtime.precision import highest_products, users_products
from .._runtime.types import Json, PyTree
from .._tracing.census import Census
from .._tracing.dataflow import COPIES, Flow, Trait, dataflow
from .._tracing.identity import has_own_rules
from .._tracing.jaxprs import AnyJaxpr, inner_jaxprs
from .._tracing.source import UserCode
from .._tracing.traced import Traced
from .._tracing.unchunked import chunked_calls, has_chunked_call, unchunked
from . import probing
from .constants import Constants
from .probing import Reading
from .released import census_digests
from .subject import Results, UserFunction, UserStep

# Devices agree less closely on a solver's result, or on the factors of an ill-conditioned matrix.
_DELICATE_TOLERANCE = 1e-2


@dataclasses.dataclass(kw_only=True)
class Part:
    """One function, as plain data. Its results go by their labels."""

    sites: dict[str, str] = dataclasses.field(default_factory=dict)
    written_order: str = ""
    """As in `UserFunction`."""
    dataflow: dict[str, str] = dataclasses.field(default_factory=dict)
    arrays: str = ""
    """A hash of the arrays that it was traced with."""
    is_opaque: bool = False
    """Whether its dataflow leaves something out, as that of a call of Python does."""
    numbers: dict[str, list[Reading | None]] | None = None
    tolerances: dict[str, float] = dataclasses.field(default_factory=dict)
    is_chunked: bool = False
    in_loop: list[str] = dataclasses.field(default_factory=list)
    """The labels that release 0.2.0 would have computed in its loop over chunks."""
    is_ours: bool = False
    calls: str | None = None
    source: UserCode = dataclasses.field(default_factory=UserCode)
    """Its code. It is compared only where the dataflow cannot be."""
    callbacks: UserCode = dataclasses.field(default_factory=UserCode)
    """The code of the Python that it calls as it runs."""

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        sources = {name: UserCode(**stored.get(name, {})) for name in ("source", "callbacks")}
        return cls(**{**stored, **sources})


def step_part(
    step: UserStep, constants: Constants, *, enumerates: bool, is_chunked: bool, with_ours: bool
) -> Part | None:
    """The part of a step, or `None` if it has only code of ours around the user's functions.

    :param is_chunked: whether one of those functions is.
    :param with_ours: leave our code in it, as release 0.2.0 did.
    """
    trace = step.trace if with_ours or not step.is_ours else step.trace_without_ours
    if trace is None:
        return None
    with users_products():
        traced = trace() if with_ours or not is_chunked else _unchunked(trace)
        if not with_ours and has_chunked_call(traced.jaxpr):
            traced = _unchunked(trace)
    return dataclasses.replace(
        _whole_part(traced, constants, enumerates),
        in_loop=[""] if with_ours and has_chunked_call(traced.jaxpr) else [],
        is_ours=with_ours and step.is_ours,
        source=UserCode.of(step.source),
    )


def _whole_part(traced: Traced, constants: Constants, enumerates: bool) -> Part:
    if enumerates:  # only the number of each operation is the same in every process
        digest = census_digests([traced.jaxpr], ignored=COPIES)["operations"]
    else:
        digest = _joined(dataflow(traced, list(map(str, range(len(traced.used)))), constants.name))
    return Part(dataflow={"": digest}, arrays=_arrays(traced, constants))


def _unchunked(trace: Callable[[], Traced]) -> Traced:
    with unchunked():
        return trace()


class Examination:
    """A user's function, traced. Its numbers cost a compilation, and are taken only on request.

    Its dataflow is that without chunks, unless `with_ours`. Its numbers are computed in chunks.
    """

    def __init__(self, function: UserFunction, constants: Constants, with_ours: bool) -> None:
        self._function, self._constants = function, constants
        self._traced: Traced | None = None
        self._compared: Traced | None = None
        self._delicate: set[str] = set()
        self.part = Part(
            sites=dict(function.sites),
            written_order=function.written_order,
            is_opaque=True,
            is_ours=function.is_ours,
            calls=function.calls,
            source=UserCode.of(function.source),
        )
        # A model that only runs eagerly, or not at our points, is not at fault.
        with contextlib.suppress(Exception), highest_products():
            self._example = function.point(0)
            self._traced = self._trace()
        if self._traced is not None:
            self._numbered = _numbered(self._traced)
            self.part.is_chunked = has_chunked_call(self._traced.jaxpr)
            is_traced_again = self.part.is_chunked and not with_ours
            self._compared = _unchunked(self._trace) if is_traced_again else self._traced
            self._follow(self._compared)

    def _trace(self) -> Traced:
        with highest_products():
            return Traced.of(self._function.compute, self._example, self._function.held)

    def _follow(self, traced: Traced) -> None:
        inputs = jax.tree.leaves_with_path((self._example, self._function.held))
        names = [jax.tree_util.keystr(path) for path, _ in inputs]
        flows, numbered = dataflow(traced, names, self._constants.name), _numbered(traced)
        self.part.is_opaque = not self._function.is_traced_alike
        self.part.arrays = _arrays(traced, self._constants)
        rows = {count for call in chunked_calls(traced.jaxpr) for count in call.params["rows"]}
        for label, numbers in {**numbered.values, **numbered.draws}.items():
            own = [flows[number] for number in jax.tree.leaves(numbers)]
            lengths = {
                n for leaf in jax.tree.leaves(numbers) for n in traced.leaf_shapes[leaf].shape
            }
            if self._function.is_traced_alike:
                self.part.dataflow[label] = _joined(own)
            self.part.is_opaque |= any(Trait.OPAQUE in flow.traits for flow in own)
            if rows & lengths or any(Trait.CHUNKED in flow.traits for flow in own):
                self.part.in_loop.append(label)
            if label in numbered.values and any(Trait.DELICATE in flow.traits for flow in own):
                self._delicate.add(label)
        if self.part.is_opaque:
            self.part.callbacks = UserCode.of(*_callbacks(traced.jaxpr))

    def gradient_part(self) -> Part | None:
        """Its gradient, if it has rules of its own for that. Only a step would else show them."""
        function, traced = self._function, self._compared
        if traced is None or function.is_ours or function.calls or not has_own_rules(traced.jaxpr):
            return None

        def gradient(point: dict[str, PyTree], held: PyTree) -> PyTree:
            floats = {name: tree for name, tree in point.items() if _is_of_floats(tree)}
            return jax.grad(lambda floats: traced({**point, **floats}, held).objective)(floats)

        with contextlib.suppress(Exception), highest_products():  # not everything has a gradient
            differentiated = Traced.of(gradient, self._example, function.held)
            return _whole_part(differentiated, self._constants, enumerates=False)
        return None

    def take_numbers(self) -> None:
        function = self._function
        with highest_products():
            numbers = probing.readings(self._evaluator(), function.point)
        own = set(numbers) if self._traced is None else set(self._numbered.values)
        self.part.numbers = numbers
        self.part.tolerances = {
            label: _DELICATE_TOLERANCE
            if label in self._delicate or (self._delicate and label not in own)
            else function.tolerance
            for label in numbers
        }

    def _evaluator(self) -> Callable[[PyTree], Mapping[str, PyTree]]:
        function = self._function
        for with_gradient in (True, False) if self._traced is not None else ():
            with contextlib.suppress(Exception):  # not everything has a gradient
                traced = Traced.of(self._measured(with_gradient), self._example, function.held)
                return probing.compiled(traced, self._example, function.held)
        return lambda point: function.compute(point, function.held).values

    def _measured(self, with_gradient: bool) -> Callable[[PyTree, PyTree], dict[str, PyTree]]:
        """The values, and the gradient of the objective in each input that is of floats."""
        assert self._traced is not None
        numbered = self._numbered._replace(draws={})
        kept, structure = self._traced.only(jax.tree.leaves(numbered)), jax.tree.structure(numbered)

        def measured(point: dict[str, PyTree], held: PyTree) -> dict[str, PyTree]:
            def objective(floats: dict[str, PyTree]) -> tuple[Any, dict[str, PyTree]]:
                results = jax.tree.unflatten(structure, kept({**point, **floats}, held))
                return results.objective, results.values

            if not with_gradient or numbered.objective is None:
                return objective({})[1]
            floats = {name: tree for name, tree in point.items() if _is_of_floats(tree)}
            gradients, values = jax.grad(objective, has_aux=True)(floats)
            name = self._function.name
            return values | {f"{name}'s gradient in {key}": x for key, x in gradients.items()}

        return measured


def _numbered(traced: Traced) -> Results:
    """Its results, with the number of each leaf in the leaf's place."""
    return jax.tree.unflatten(traced.structure, range(len(traced.leaf_shapes)))  # type: ignore[no-any-return]


def _callbacks(jaxpr: AnyJaxpr) -> Iterator[object]:
    for equation in jaxpr.eqns:
        if equation.outvars and (called := _upstream.callback_of(equation)) is not None:
            yield called
        for inner in inner_jaxprs(equation):
            yield from _callbacks(inner)


def _is_of_floats(tree: PyTree) -> bool:
    return all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(tree))


def _arrays(traced: Traced, constants: Constants) -> str:
    arrays = *traced.constants, *Census(traced.jaxpr).streamed.values()
    return _hashed(sorted({constants.name(x) for x in arrays if x.shape}))


def _joined(flows: Iterable[Flow]) -> str:
    return _hashed([flow.digest for flow in flows])


def _hashed(listed: list[Any]) -> str:
    return hashlib.sha256(repr(listed).encode()).hexdigest()[:16]

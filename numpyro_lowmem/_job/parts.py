"""What a fingerprint holds of one function: its dataflow, and its numbers at a few points."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._runtime.devices import to_host
from .._runtime.sizes import MiB
from .._runtime.types import PyTree
from .._tracing.census import Census
from .._tracing.dataflow import COPIES, Flow, Trait, dataflow
from .._tracing.digests import array_digest
from .._tracing.traced import Traced
from . import probing
from .probing import Reading, Sketch
from .released import census_digests
from .subject import Results, UserFunction

# Devices agree less closely on a solver's result, or on the factors of an ill-conditioned matrix.
_DELICATE_TOLERANCE = 1e-2
_MOST_SKETCHED_BYTES = 32 * MiB
_MOST_SKETCHES = 256
# The root mean square of the relative changes that rounding makes in an array.
_ROUNDING = {"float32": 1e-5, "float64": 1e-10}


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


class Constants:
    """Names the constants of traced functions by their values.

    What a model computes in NumPy can round otherwise on another processor or with more threads.
    So a constant that is one of the `known` ones up to rounding takes that one's name. Each is
    known by a sketch, followed by the floor with which that was made.
    """

    def __init__(self, known: Mapping[str, Sketch]) -> None:
        self._known = known
        self._names: dict[int, tuple[Any, str]] = {}
        self.sketches: dict[str, Sketch] = {}
        self.has_rounded = False

    def name(self, value: Any) -> str:
        if id(value) not in self._names:
            self._names[id(value)] = value, self._new_name(value)
        return self._names[id(value)][1]

    def _new_name(self, value: Any) -> str:
        name = array_digest(value)
        dtype, kind = name.partition("[")[0], name.partition("#")[0]
        size = int(np.prod(value.shape))
        is_rounded = (dtype == "float64" and size > 0) or (dtype == "float32" and size > 1)
        is_new = name not in self.sketches and name not in self._known
        if not (is_rounded and is_new) or size * np.dtype(dtype).itemsize > _MOST_SKETCHED_BYTES:
            return name
        array, allowed = to_host(value), _ROUNDING[dtype] * size**0.5
        for other, known in self._known.items():
            if other.startswith(kind):
                found = probing.sketch(array, floor=known[-1])
                if found[0] == known[0] and probing.distance(known, found) <= allowed:
                    self.has_rounded = True
                    return other
        if len(self.sketches) < _MOST_SKETCHES:
            floor = probing.floor_of(array)
            self.sketches[name] = [*probing.sketch(array, floor), floor]
        return name


def step_part(traced: Traced, constants: Constants, enumerates: bool) -> Part:
    """The part of a function that NumPyro has put together from the user's."""
    if enumerates:  # only the number of each operation is the same in every process
        digest = census_digests([traced.jaxpr], ignored=COPIES)["operations"]
        return Part(dataflow={"": digest}, arrays=_arrays(traced, constants))
    flows = dataflow(traced, list(map(str, range(len(traced.used)))), constants.name)
    return Part(dataflow={"": _joined(flows)}, arrays=_arrays(traced, constants))


class Examination:
    """A user's function, traced. Its numbers cost a compilation, and are taken only on request."""

    def __init__(self, function: UserFunction, constants: Constants) -> None:
        self._function, self._traced = function, None
        self._delicate: set[str] = set()
        self.part = Part(
            sites=dict(function.sites), written_order=function.written_order, is_opaque=True
        )
        # A model that only runs eagerly, or not at our points, is not at fault.
        with contextlib.suppress(Exception), probing.exactly():
            self._example = function.point(0)
            self._traced = Traced.of(function.compute, self._example, function.held)
        if self._traced is not None:
            self._follow(self._traced, constants)

    def _follow(self, traced: Traced, constants: Constants) -> None:
        inputs = jax.tree.leaves_with_path((self._example, self._function.held))
        names = [jax.tree_util.keystr(path) for path, _ in inputs]
        flows = dataflow(traced, names, constants.name)
        numbered: Results = jax.tree.unflatten(traced.structure, range(len(flows)))
        self.part.is_opaque = not self._function.is_traced_alike
        self.part.arrays = _arrays(traced, constants)
        for label, numbers in {**numbered.values, **numbered.draws}.items():
            own = [flows[number] for number in jax.tree.leaves(numbers)]
            if self._function.is_traced_alike:
                self.part.dataflow[label] = _joined(own)
            self.part.is_opaque |= any(Trait.OPAQUE in flow.traits for flow in own)
            if label in numbered.values and any(Trait.DELICATE in flow.traits for flow in own):
                self._delicate.add(label)
        self._numbered = numbered

    def take_numbers(self) -> None:
        function = self._function
        with probing.exactly():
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


def _is_of_floats(tree: PyTree) -> bool:
    return all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(tree))


def _arrays(traced: Traced, constants: Constants) -> str:
    arrays = *traced.constants, *Census(traced.jaxpr).streamed.values()
    return _hashed(sorted({constants.name(x) for x in arrays if x.shape}))


def _joined(flows: Iterable[Flow]) -> str:
    return _hashed([flow.digest for flow in flows])


def _hashed(listed: list[Any]) -> str:
    return hashlib.sha256(repr(listed).encode()).hexdigest()[:16]

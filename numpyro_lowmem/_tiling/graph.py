"""`Graph`: a jaxpr as operations on values, with its calls inlined and its dead code left out."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from .. import _upstream
from .._tracing.jaxprs import AnyJaxpr, inner_jaxprs, is_literal, own_constants, variables

IsLong = Callable[[int], bool]
"""Whether an axis of this length may run over the rows."""

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "in_chunks"}
_COPIES = {"copy", "name", "optimization_barrier", "stage", "stop_gradient"}


@dataclasses.dataclass(eq=False)
class Value:
    """An input, a constant, or the result of a `Node`."""

    aval: Any
    node: "Node | None" = None
    array: Any = None
    """That of an input or a constant. It is a tracer, an array, or rows in a file."""
    is_data: bool = False
    """Whether it is a constant of the whole program, and not a part of its state."""
    is_streamed: bool = False
    """Whether its `array` stays where it is, and is read a slab at a time."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def nbytes(self) -> int:
        return int(self.aval.size * self.aval.dtype.itemsize) if self.shape else 0


@dataclasses.dataclass(eq=False)
class Node:
    """One operation."""

    equation: JaxprEqn
    operands: list[Value]
    results: list[Value]

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    def apply(self, operands: Sequence[Any], **changes: Any) -> list[Any]:
        """Compute it for other operands, and perhaps with other parameters."""
        with self.equation.ctx.manager:
            return _upstream.bind(self.equation, list(operands), **changes)


class Graph:
    """The nodes that the outputs or the effects need, each after those that it reads.

    Inlining a call drops its rule for derivatives, so differentiate first.
    """

    def __init__(
        self, jaxpr: AnyJaxpr, inputs: Sequence[Value], is_long: IsLong = lambda length: True
    ) -> None:
        """A call in which no axis `is_long` stays one node."""
        self._is_long = is_long
        self.nodes: list[Node] = []
        self.outputs = self._add(_upstream.spelled_out(jaxpr), inputs)
        live, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.equation.effects or live.intersection(node.results):
                kept.append(node)
                live.update(node.operands)
        self.nodes = kept[::-1]

    def _add(self, jaxpr: AnyJaxpr, operands: Sequence[Value]) -> list[Value]:
        constants, inputs, outputs = variables(jaxpr)
        known = dict(zip(inputs, operands, strict=True))
        for var, array in zip(constants, own_constants(jaxpr), strict=True):
            known[var] = Value(var.aval, array=array, is_data=True)

        def read(atom: Any) -> Value:
            return Value(atom.aval, array=atom.val) if is_literal(atom) else known[atom]

        for equation in jaxpr.eqns:
            results = self._results(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, outputs))

    def _results(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        name = equation.primitive.name
        if has_axis(equation, self._is_long):
            if name in _COPIES or (name == "device_put" and not any(equation.params["devices"])):
                return operands
            if name in _CALLS:
                return self._add(next(inner_jaxprs(equation)), operands)
            if name == "custom_linear_solve":
                return self._add(*_upstream.linear_solver(equation, operands))
            if name in ("random_bits", "random_split") and (steps := _random_steps(equation)):
                return self._add(steps, operands)
        node = Node(equation, operands, [])
        node.results = [Value(var.aval, node) for var in equation.outvars]
        self.nodes.append(node)
        return node.results


def has_axis(equation: JaxprEqn, is_long: IsLong) -> bool:
    """Whether an operation has a long axis anywhere, in its bodies too."""
    atoms = (atom for each in all_equations([equation]) for atom in (*each.invars, *each.outvars))
    return any(is_long(length) for atom in atoms for length in getattr(atom.aval, "shape", ()))


def all_equations(equations: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """These, and those in their bodies."""
    for equation in equations:
        yield equation
        for body in inner_jaxprs(equation):
            yield from all_equations(body.eqns)


def _random_steps(equation: JaxprEqn) -> AnyJaxpr | None:
    """How JAX's generator makes the bits: by default, as a hash of the key and each position."""
    key: Any = equation.invars[0].aval
    params = equation.params
    generator = _upstream.generator_of(key)
    if generator.name != "threefry2x32" or params.get("num_streams", 1) != 1:
        return None
    is_split = equation.primitive.name == "random_split"

    def of_one(data: jax.Array) -> Any:
        if is_split:
            return generator.split(data, params["shape"])
        return generator.random_bits(data, params["bit_width"], params["shape"])

    def steps(keys: jax.Array) -> Any:
        of_all = functools.reduce(lambda function, _: jax.vmap(function), key.shape, of_one)
        bits = of_all(jax.random.key_data(keys))
        return jax.random.wrap_key_data(bits, impl=generator.name) if is_split else bits

    with equation.ctx.manager:
        return jax.make_jaxpr(steps)(key)

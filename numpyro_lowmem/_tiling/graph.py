"""`Graph`: a jaxpr as operations on values, with its calls inlined and its dead code left out."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from .. import _upstream
from .._tracing.jaxpr import AnyJaxpr, inner_jaxprs, is_literal, own_constants, variables
from .._tracing.model_trace import IN_CHUNKS
from .streaming import placeholder_of

IsLong = Callable[[int], bool]
"""Whether an axis of this length may run over the rows."""

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", IN_CHUNKS}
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
    calls: tuple[JaxprEqn, ...] = ()
    """The inlined calls that it was in, the outermost first."""

    @property
    def frames(self) -> list[tuple[str, int]]:
        """The file and the line of each Python call that led to it, the innermost first."""
        equations = reversed((*self.calls, self.equation))
        return [frame for equation in equations for frame in _upstream.frames_of(equation)]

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
        self.outputs = self._add(_upstream.lower_jaxpr(jaxpr), inputs, ())
        live, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.equation.effects or live.intersection(node.results):
                kept.append(node)
                live.update(node.operands)
        self.nodes = kept[::-1]

    def _add(
        self, jaxpr: AnyJaxpr, operands: Sequence[Value], calls: tuple[JaxprEqn, ...]
    ) -> list[Value]:
        constants, inputs, outputs = variables(jaxpr)
        known = dict(zip(inputs, operands, strict=True))
        for var, array in zip(constants, own_constants(jaxpr), strict=True):
            known[var] = Value(var.aval, array=array, is_data=True)

        def read(atom: Any) -> Value:
            if is_literal(atom):
                return Value(atom.aval, array=atom.val, is_data=True)
            return known[atom]

        for equation in jaxpr.eqns:
            results = self._results(equation, list(map(read, equation.invars)), calls)
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, outputs))

    def _results(
        self, equation: JaxprEqn, operands: list[Value], calls: tuple[JaxprEqn, ...]
    ) -> list[Value]:
        name, inside = equation.primitive.name, (*calls, equation)
        if (array := placeholder_of(_upstream.callback_of(equation))) is not None:
            return [Value(equation.outvars[0].aval, array=array, is_data=True, is_streamed=True)]
        if name == "transpose" and (product := _transposed_product(equation, *operands)):
            return self._add(*product, inside)
        if name == IN_CHUNKS or has_axis(equation, self._is_long):
            if name in _COPIES or (name == "device_put" and not any(equation.params["devices"])):
                return operands
            if name in _CALLS:
                return self._add(next(inner_jaxprs(equation)), operands, inside)
            if name == "custom_linear_solve":
                return self._add(*_upstream.linear_solver(equation, operands), inside)
            if name in ("random_bits", "random_split", "random_gamma") and (
                steps := _random_steps(equation)
            ):
                return self._add(steps, operands, inside)
        node = Node(equation, operands, [], calls)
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


def _transposed_product(equation: JaxprEqn, matrix: Value) -> tuple[AnyJaxpr, list[Value]] | None:
    """A gradient's `(a @ b).T` as `b.T @ a.T`. XLA does that too, but not across a loop's end."""
    node = matrix.node
    if (
        node is None
        or node.name != "dot_general"
        or tuple(equation.params["permutation"]) != (1, 0)
    ):
        return None
    (left, right), batch = node.params["dimension_numbers"]
    if any(batch) or any(len(x.shape) != len(left) + 1 for x in node.operands):
        return None
    precision = node.params["precision"]
    changes = {
        "dimension_numbers": ((right, left), batch),
        "precision": precision[::-1] if isinstance(precision, tuple) else precision,
    }
    swapped = node.operands[::-1]
    steps = jax.make_jaxpr(lambda *pair: node.apply(pair, **changes))(*(x.aval for x in swapped))
    return steps, swapped


def _random_steps(equation: JaxprEqn) -> AnyJaxpr | None:
    """How JAX's generator makes the bits: by default, as a hash of the key and each position."""
    key: Any = equation.invars[0].aval
    params = equation.params
    generator = _upstream.generator_of(key)
    if generator.name != "threefry2x32" or params.get("num_streams", 1) != 1:
        return None
    if equation.primitive.name == "random_gamma":
        return _gamma_steps(equation)
    is_split = equation.primitive.name == "random_split"

    def of_one(data: jax.Array) -> Any:
        if is_split:
            return generator.split(data, params["shape"])
        return generator.random_bits(data, params["bit_width"], params["shape"])

    def steps(keys: jax.Array) -> Any:
        of_all = _mapped(of_one, key.ndim)
        bits = of_all(jax.random.key_data(keys))
        return jax.random.wrap_key_data(bits, impl=generator.name) if is_split else bits

    with equation.ctx.manager:
        return jax.make_jaxpr(steps)(key)


def _gamma_steps(equation: JaxprEqn) -> AnyJaxpr:
    """JAX splits the key into one for each element, and draws each by rejection."""

    def steps(keys: jax.Array, shapes: jax.Array) -> Any:
        count = math.prod(shapes.shape[keys.ndim :])
        keys = jax.vmap(lambda key: jax.random.split(key, count))(keys.ravel())
        one = functools.partial(_upstream.gamma_draw, log_space=equation.params["log_space"])
        of_all = _mapped(one, shapes.ndim)
        return of_all(keys.reshape(shapes.shape), shapes)

    with equation.ctx.manager:
        return jax.make_jaxpr(steps)(*(atom.aval for atom in equation.invars))


def _mapped(function: Callable[..., Any], axes: int) -> Callable[..., Any]:
    return _mapped(jax.vmap(function), axes - 1) if axes else function

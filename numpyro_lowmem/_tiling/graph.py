"""`Graph`: a jaxpr as nodes and values, with its calls inlined and its dead code removed."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from .. import _upstream
from .._runtime.types import Array
from .._tracing.jaxpr import (
    IN_CHUNKS,
    AnyJaxpr,
    Atom,
    aval_of,
    inner_jaxprs,
    is_literal,
    iter_equations,
    own_constants,
    variables,
)
from .streaming import placeholder_source

IsLong: TypeAlias = Callable[[int], bool]
"""Tells whether an axis of a given length may run over the rows."""
Frame: TypeAlias = tuple[str, int]
"""The file and the line of a Python call."""

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", IN_CHUNKS}
_IDENTITIES = {"copy", "name", "optimization_barrier", "stage", "stop_gradient"}
_RANDOM = {"random_bits", "random_split", "random_gamma"}


@dataclasses.dataclass(eq=False)
class Value:
    """An input, a constant, or a result of a `Node`."""

    aval: Any
    node: "Node | None" = None
    array: Any = None
    """The contents of an input or a constant: a tracer, a number, an array or a stored array."""
    is_data: bool = False
    """Whether it is a constant of the whole program, and not a part of the program's state."""
    is_streamed: bool = False
    """Whether `array` is read a slab at a time."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def nbytes(self) -> int:
        return int(self.aval.size * self.aval.dtype.itemsize) if self.shape else 0

    @property
    def is_concrete(self) -> bool:
        """Whether it is data that NumPy can read now, unlike a tracer or a random key."""
        is_traced = isinstance(self.array, jax.core.Tracer)
        return self.is_data and not is_traced and isinstance(self.aval.dtype, np.dtype)


@dataclasses.dataclass(eq=False)
class Node:
    """One equation, with the values that it reads and makes."""

    equation: JaxprEqn
    operands: list[Value]
    results: list[Value]
    calls: tuple[JaxprEqn, ...] = ()
    """The inlined calls that held the equation, the outermost first."""

    @property
    def frames(self) -> list[Frame]:
        """The Python calls that led to the equation, the innermost first."""
        equations = reversed((*self.calls, self.equation))
        return [frame for equation in equations for frame in _upstream.source_frames(equation)]

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    def apply(self, operands: Sequence[Array], **changes: object) -> list[Array]:
        """Apply the primitive to these operands, with `changes` to its parameters."""
        with self.equation.ctx.manager:
            return _upstream.bind(self.equation, list(operands), **changes)


class Graph:
    """The nodes that a jaxpr's outputs or effects need, in topological order.

    Inlining a call drops its custom derivative, so differentiate first. With `keeps_derivatives`,
    such a call stays one node.
    """

    def __init__(
        self,
        jaxpr: AnyJaxpr,
        inputs: Sequence[Value],
        is_long: IsLong = lambda length: True,
        keeps_derivatives: bool = False,
    ) -> None:
        """A call in which no axis `is_long` stays one node."""
        self._is_long, self._keeps_derivatives = is_long, keeps_derivatives
        self.nodes: list[Node] = []
        lowered = jaxpr if keeps_derivatives else _upstream.lower_jaxpr(jaxpr)
        self.outputs = self._add_jaxpr(lowered, inputs, ())
        live, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.equation.effects or live.intersection(node.results):
                kept.append(node)
                live.update(node.operands)
        self.nodes = kept[::-1]

    def _add_jaxpr(
        self, jaxpr: AnyJaxpr, operands: Sequence[Value], calls: tuple[JaxprEqn, ...]
    ) -> list[Value]:
        constants, inputs, outputs = variables(jaxpr)
        env: dict[Atom, Value] = dict(zip(inputs, operands, strict=True))
        for var, array in zip(constants, own_constants(jaxpr), strict=True):
            env[var] = Value(var.aval, array=array, is_data=True)

        def read(atom: Atom) -> Value:
            return Value(atom.aval, array=atom.val, is_data=True) if is_literal(atom) else env[atom]

        for equation in jaxpr.eqns:
            results = self._add_equation(equation, list(map(read, equation.invars)), calls)
            env.update(zip(equation.outvars, results, strict=True))
        return list(map(read, outputs))

    def _add_equation(
        self, equation: JaxprEqn, operands: list[Value], calls: tuple[JaxprEqn, ...]
    ) -> list[Value]:
        name, inside = equation.primitive.name, (*calls, equation)
        if (array := placeholder_source(equation)) is not None:
            return [Value(equation.outvars[0].aval, array=array, is_data=True, is_streamed=True)]
        if name == "transpose" and (product := _swap_product(equation, *operands)):
            return self._add_jaxpr(*product, inside)
        is_opaque = self._keeps_derivatives and name.startswith(("custom_", "stop_gradient"))
        if not is_opaque and (name == IN_CHUNKS or has_long_axis(equation, self._is_long)):
            moves_nothing = name == "device_put" and not any(equation.params["devices"])
            if name in _IDENTITIES or moves_nothing:
                return operands
            if name in _CALLS:
                return self._add_jaxpr(next(inner_jaxprs(equation)), operands, inside)
            if name == "custom_linear_solve":
                return self._add_jaxpr(*_upstream.linear_solver(equation, operands), inside)
            if name in _RANDOM and (expanded := _expand_random(equation)):
                return self._add_jaxpr(expanded, operands, inside)
        node = Node(equation, operands, [], calls)
        node.results = [Value(var.aval, node) for var in equation.outvars]
        self.nodes.append(node)
        return node.results


def abstract_inputs(jaxpr: AnyJaxpr) -> list[Value]:
    """Return a value without contents for each input of a jaxpr."""
    return [Value(var.aval) for var in variables(jaxpr)[1]]


def has_long_axis(equation: JaxprEqn, is_long: IsLong) -> bool:
    """Return whether any value in an equation, or in its bodies, has a long axis."""
    atoms = (atom for each in iter_equations([equation]) for atom in (*each.invars, *each.outvars))
    return any(is_long(length) for atom in atoms for length in getattr(atom.aval, "shape", ()))


def _swap_product(transpose: JaxprEqn, matrix: Value) -> tuple[AnyJaxpr, list[Value]] | None:
    """Rewrite a gradient's `(a @ b).T` as `b.T @ a.T`. XLA does too, but not out of a loop."""
    node, permutation = matrix.node, tuple(transpose.params["permutation"])
    if node is None or node.name != "dot_general" or permutation != (1, 0):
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
    jaxpr = jax.make_jaxpr(lambda *pair: node.apply(pair, **changes))(*(x.aval for x in swapped))
    return jaxpr, swapped


def _expand_random(equation: JaxprEqn) -> AnyJaxpr | None:
    """Trace a random primitive's implementation: by default, a hash of the key and each index."""
    name, params, key = equation.primitive.name, equation.params, aval_of(equation.invars[0])
    generator = _upstream.prng_impl(key)
    if generator.name != "threefry2x32" or params.get("num_streams", 1) != 1:
        return None

    def split(keys: jax.Array) -> jax.Array:
        of_all = _vmap_leading(lambda data: generator.split(data, params["shape"]), key.ndim)
        return jax.random.wrap_key_data(of_all(jax.random.key_data(keys)), impl=generator.name)

    def bits(keys: jax.Array) -> jax.Array:
        settings = params["bit_width"], params["shape"]
        of_all = _vmap_leading(lambda data: generator.random_bits(data, *settings), key.ndim)
        return of_all(jax.random.key_data(keys))

    def gamma(keys: jax.Array, shapes: jax.Array) -> jax.Array:
        """JAX splits the key into one for each element, and draws each by rejection."""
        count = math.prod(shapes.shape[keys.ndim :])
        keys = jax.vmap(lambda key: jax.random.split(key, count))(keys.ravel())
        draw = functools.partial(_upstream.sample_gamma, log_space=params["log_space"])
        return _vmap_leading(draw, shapes.ndim)(keys.reshape(shapes.shape), shapes)

    function = gamma if name == "random_gamma" else split if name == "random_split" else bits
    with equation.ctx.manager:
        return jax.make_jaxpr(function)(*(atom.aval for atom in equation.invars))


def _vmap_leading(function: Callable[..., jax.Array], axes: int) -> Callable[..., jax.Array]:
    return _vmap_leading(jax.vmap(function), axes - 1) if axes else function

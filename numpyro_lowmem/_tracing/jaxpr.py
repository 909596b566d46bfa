"""`Traced`, a function as a jaxpr and its constants, and the tools to read and evaluate jaxprs.

Two kinds of value can be *lifted* out of a program, to become its arguments:

- Scalar floats. A Python float that a model reads, such as an annealed weight, is a literal in its
  trace. Once it is lifted, a new value needs no new program.
- Large constants. MCMC gives stock's draws to the last bit only if small data is compiled in. But
  JAX 0.10 copies such a constant three times over, and later versions copy one that is in NumPy to
  the device on every call. A lifted one is held once.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias, TypeGuard, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.tree_util import PyTreeDef

from .. import _upstream
from .._runtime.devices import to_host
from .._runtime.options import MiB
from .._runtime.stored_arrays import RowSource
from .._runtime.types import PyTree, Shape
from .._upstream import AnyJaxpr as AnyJaxpr

T = TypeVar("T")
Constant: TypeAlias = jax.Array | np.ndarray
Atom: TypeAlias = Var | Literal
"""An operand of an equation, or an output of a jaxpr."""
Operation: TypeAlias = tuple[str, str]
"""The name of a primitive, and its literal operands and a few of its parameters as text."""

LIFTED_BYTES = 32 * MiB
"""The size from which MCMC lifts a constant, for a kernel that must give stock's bits."""
IN_CHUNKS = "in_chunks"
"""The name of the primitive by which a chunked model calls its parts."""

_DECOMPOSITIONS = {
    *("cholesky", "eig", "eigh", "geqrf", "householder_product", "lu", "qr", "svd"),
    "triangular_solve",
}
# XLA does not divide a smaller batch of decompositions among threads.
_MIN_PARALLEL_WORK = 10_000


class Traced(eqx.Module):
    """A traced function. Call it as the function was called, inside any JAX transformation.

    The arrays that it closed over are its only leaves. Compile `without_constants()` and pass
    `constants` in: the data is then never copied into a program, a computation follows the data to
    its device, and a cached program keeps no data alive. Dead code is removed.
    """

    constants: list[Constant]
    jaxpr: Jaxpr = eqx.field(static=True)
    """Its inputs are the constants, and then those leaves of the arguments that are `used`."""
    used: tuple[bool, ...] = eqx.field(static=True)
    structure: PyTreeDef = eqx.field(static=True)
    leaf_shapes: tuple[Shape, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, function: Callable[..., PyTree], *examples: PyTree) -> Self:
        """Trace a function on arrays, or on their shapes.

        JAX caches a trace for as long as the function lives, so pass a new closure if anything
        that the function reads may have changed.
        """
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
        leaves, structure = jax.tree.flatten(shapes)
        jaxpr, constants, used = _upstream.prune_jaxpr(closed, [True] * len(leaves))
        return cls(constants, jaxpr, tuple(used), structure, tuple(leaves))

    @classmethod
    def from_tracers(cls, tracers: list[jax.Array]) -> Self | None:
        """Return a function of no arguments that computes values of a trace that is still open.

        Return `None` if they depend on an argument of that trace, or of an outer one.
        """
        if (pruned := _upstream.jaxpr_so_far(tracers)) is None:
            return None
        jaxpr, constants, used = pruned
        if any(used) or any(isinstance(x, jax.core.Tracer) for x in constants):
            return None
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in tracers]
        return cls(constants, jaxpr, (), jax.tree.structure(shapes), tuple(shapes))

    @property
    def shapes(self) -> PyTree:
        """The shapes of the result."""
        return jax.tree.unflatten(self.structure, self.leaf_shapes)

    @property
    def host_bytes(self) -> int:
        """The size of the constants that are in NumPy, which a device would have to copy."""
        return sum(np.asarray(x).nbytes for x in self.constants if not isinstance(x, jax.Array))

    def __call__(self, *arguments: PyTree) -> PyTree:
        results = _upstream.evaluate_jaxpr(self.jaxpr, *self.operands(*arguments))
        return jax.tree.unflatten(self.structure, results)

    def operands(self, *arguments: PyTree) -> list[Any]:
        """Return the jaxpr's inputs for a call with these arguments."""
        leaves = zip(jax.tree.leaves(arguments), self.used, strict=True)
        return [*self.constants, *(leaf for leaf, is_used in leaves if is_used)]

    def only(self, wanted: Sequence[int]) -> "Traced":
        """Return the function that computes only these leaves, as a list in ascending order."""
        chosen = set(wanted)
        keep = [number in chosen for number in range(len(self.leaf_shapes))]
        jaxpr, constants, still_used = _upstream.prune_open_jaxpr(self.jaxpr, self.constants, keep)
        rest = iter(still_used)
        used = tuple(was_used and next(rest) for was_used in self.used)
        shapes = [self.leaf_shapes[number] for number in sorted(chosen)]
        return Traced(constants, jaxpr, used, jax.tree.structure(shapes), tuple(shapes))

    def trace_alike(self, function: Callable[..., PyTree]) -> "Traced":
        """Trace another function on the same arguments, given as one list of their leaves."""
        avals = (var.aval for var in self.jaxpr.invars[len(self.constants) :])
        return Traced.of(function, [next(avals) if is_used else 0 for is_used in self.used])

    def with_constants(self, constants: Sequence[object]) -> Self:
        """Return the same function with other constants: arrays, tracers or shapes."""
        return dataclasses.replace(self, constants=cast(list[Constant], list(constants)))

    def without_constants(self) -> Self:
        return self.with_constants([])

    def with_own_constants(self) -> Self:
        """Return the same function with copies of its constants, safe from changes in place."""
        # A JAX array may share the memory of the NumPy array that it was made from.
        return self.with_constants(jax.block_until_ready(list(map(jnp.array, self.constants))))


# Reading jaxprs


def is_jaxpr(value: object) -> TypeGuard[AnyJaxpr]:
    return hasattr(value, "eqns")


def is_literal(atom: object) -> TypeGuard[Literal]:
    return isinstance(atom, Literal)


def aval_of(atom: Atom) -> ShapedArray:
    """Return an atom's abstract value, typed as that of an array. Only a token's is not."""
    return cast(ShapedArray, atom.aval)


def variables(jaxpr: AnyJaxpr) -> tuple[list[Any], list[Any], list[Any]]:
    """Return the variables of a jaxpr's own constants, its inputs and its outputs."""
    return list(jaxpr.constvars) if own_constants(jaxpr) else [], jaxpr.invars, jaxpr.outvars


def own_constants(jaxpr: AnyJaxpr) -> list[Constant]:
    """Return the arrays that a jaxpr holds itself, as that of an inner `jit` does."""
    return list(getattr(jaxpr, "consts", ()))


def inner_jaxprs(equation: JaxprEqn) -> Iterator[AnyJaxpr]:
    """Yield the bodies of a call, a loop or a branch. `jaxprs_in_params` drops their constants."""
    for value in equation.params.values():
        yield from filter(is_jaxpr, value if isinstance(value, tuple | list) else (value,))


def chunked_calls(jaxpr: AnyJaxpr) -> Iterator[JaxprEqn]:
    """Yield the outermost equations of chunked models in a jaxpr and its bodies."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == IN_CHUNKS:
            yield equation
        else:
            for body in inner_jaxprs(equation):
                yield from chunked_calls(body)


def has_chunked_call(jaxpr: AnyJaxpr) -> bool:
    return any(True for _ in chunked_calls(jaxpr))


def iter_equations(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Yield these equations, each followed by those in its bodies."""
    for equation in equations:
        yield equation
        for body in inner_jaxprs(equation):
            yield from iter_equations(body.eqns)


def interpret(
    jaxpr: AnyJaxpr,
    operands: Sequence[T],
    apply: Callable[[JaxprEqn, list[T]], Sequence[T]],
    literal: Callable[[Literal], T],
    constant: Callable[[Constant], T],
) -> list[T]:
    """Evaluate a jaxpr on values of any kind, with a rule for equations, literals and constants."""
    constants, inputs, outputs = variables(jaxpr)
    values = (*map(constant, own_constants(jaxpr)), *operands)
    env = dict(zip((*constants, *inputs), values, strict=True))

    def read(atom: Atom) -> T:
        return literal(atom) if isinstance(atom, Literal) else env[atom]

    for equation in jaxpr.eqns:
        results = apply(equation, list(map(read, equation.invars)))
        env.update(zip(equation.outvars, results, strict=True))
    return list(map(read, outputs))


class ScanLayout(NamedTuple):
    """How a scan's operands divide: first constants, then the carry, then the scanned arrays."""

    num_constants: int
    num_carried: int


def scan_layout(equation: JaxprEqn) -> ScanLayout:
    """Infer a scan's layout from its shapes. The parameters that state it vary with JAX."""
    _, inputs, outputs = variables(equation.params["jaxpr"])

    def count_unstacked(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        return sum(aval_of(a).ndim == aval_of(b).ndim for a, b in zip(outer, inner, strict=True))

    carried = count_unstacked(equation.outvars, outputs)
    return ScanLayout(count_unstacked(equation.invars, inputs) - carried, carried)


class ReadCallback:
    """Base class of a callback that only reads `arrays`. They count as data, like constants."""

    arrays: tuple[RowSource, ...]


def reader_of(equation: JaxprEqn) -> ReadCallback | None:
    """Return an equation's callback if that only reads data."""
    callback = _upstream.callback_of(equation)
    return callback if isinstance(callback, ReadCallback) else None


class JaxprStats:
    """The operations and the constants of some jaxprs, including those of their bodies."""

    def __init__(self, *jaxprs: AnyJaxpr) -> None:
        self.intermediate_bytes = 0
        """The size of every value that they compute: more than XLA will ever hold at once."""
        self.constants: dict[int, Constant] = {}
        """The literals, and the arrays that the jaxprs hold themselves, by `id`."""
        self.streamed: dict[int, Any] = {}
        """The arrays that callbacks read at run time, by `id`."""
        self.decomposes_batches = False
        """Whether they factorise, or solve with, a batch of matrices that is not tiny."""
        self.operations: collections.Counter[Operation] = collections.Counter()
        self._counted: dict[int, collections.Counter[Operation]] = {}
        for jaxpr in jaxprs:
            self.operations.update(self._count(jaxpr))

    @property
    def size(self) -> int:
        """The number of operations."""
        return self.operations.total()

    @property
    def calls_python(self) -> bool:
        """Whether there is a callback, other than one that only reads data."""
        return any("callback" in name for name, _ in self.operations)

    def _count(self, jaxpr: AnyJaxpr) -> collections.Counter[Operation]:
        if id(jaxpr) in self._counted:
            return self._counted[id(jaxpr)]
        counts = self._counted[id(jaxpr)] = collections.Counter()
        self.constants.update((id(value), value) for value in own_constants(jaxpr))
        for equation in jaxpr.eqns:
            results = (aval_of(var) for var in equation.outvars if hasattr(var.aval, "dtype"))
            self.intermediate_bytes += sum(aval.size * aval.dtype.itemsize for aval in results)
            self.decomposes_batches |= _decomposes_a_batch(equation)
            # The text is stored data: release 0.1.0 recognised a program by it.
            details = []
            for operand in filter(is_literal, equation.invars):
                self.constants[id(operand.val)] = operand.val
                if aval_of(operand).shape == ():
                    details.append(repr(to_host(operand.val).tolist()))
            for key, value in equation.params.items():
                if isinstance(value, int | float) and key in ("y", "length", "lower", "reverse"):
                    details.append(f"{key}={value}")
            for inner in inner_jaxprs(equation):
                counts.update(self._count(inner))
            if reader := reader_of(equation):
                self.streamed.update((id(array), array) for array in reader.arrays)
            counts["read" if reader else equation.primitive.name, " ".join(details)] += 1
        return counts


def _decomposes_a_batch(equation: JaxprEqn) -> bool:
    if equation.primitive.name not in _DECOMPOSITIONS:
        return False
    shapes = [aval_of(operand).shape for operand in equation.invars]
    work = max(map(math.prod, shapes)) * shapes[0][-1]
    return math.prod(shapes[0][:-2]) > 1 and work >= _MIN_PARALLEL_WORK


# Lifting scalar floats


def is_float_literal(atom: Atom) -> TypeGuard[Literal]:
    return is_literal(atom) and aval_of(atom).shape == () and aval_of(atom).dtype.kind == "f"


def lifts_inner_floats(equation: JaxprEqn) -> bool:
    """Return whether the floats in an equation's bodies are lifted too.

    Those of an inner `jit` are not: its body is a library's, and JAX has cached it.
    """
    is_plain_branch = equation.params.get("branches_platforms") is None
    return equation.primitive.name in ("scan", "cond") and is_plain_branch


def scalar_floats(jaxpr: AnyJaxpr) -> Iterator[float]:
    """Yield a jaxpr's scalar floats, in the order in which `call_with_floats` takes them."""
    for equation in jaxpr.eqns:
        yield from (float(atom.val) for atom in equation.invars if is_float_literal(atom))
        for body in inner_jaxprs(equation) if lifts_inner_floats(equation) else ():
            yield from scalar_floats(body)
    yield from (float(atom.val) for atom in jaxpr.outvars if is_float_literal(atom))


def call_with_floats(traced: Traced, floats: Sequence[jax.Array], *arguments: PyTree) -> PyTree:
    """Call a traced function with other values for its scalar floats."""
    results = _eval_with_floats(traced.jaxpr, floats, traced.operands(*arguments))
    return jax.tree.unflatten(traced.structure, results)


def _eval_with_floats(
    jaxpr: AnyJaxpr, floats: Sequence[jax.Array], operands: Sequence[Constant]
) -> list[Constant]:
    rest = iter(floats)

    def literal(atom: Literal) -> Constant:
        return jnp.asarray(next(rest), aval_of(atom).dtype) if is_float_literal(atom) else atom.val

    def apply(equation: JaxprEqn, values: list[Constant]) -> Sequence[Constant]:
        bodies = list(inner_jaxprs(equation)) if lifts_inner_floats(equation) else []
        shares = [[next(rest) for _ in scalar_floats(body)] for body in bodies]
        if not any(shares):
            return _upstream.bind(equation, values)
        if equation.primitive.name == "scan":
            return _scan_with_floats(equation, shares[0], values)
        branches = [
            lambda *xs, body=body, share=share: _eval_with_floats(body, share, xs)
            for body, share in zip(bodies, shares, strict=True)
        ]
        return jax.lax.switch(values[0], branches, *values[1:])

    return interpret(jaxpr, operands, apply, literal, lambda constant: constant)


def _scan_with_floats(
    equation: JaxprEqn, floats: Sequence[jax.Array], operands: list[Constant]
) -> list[Constant]:
    fixed, carried = scan_layout(equation)

    def step(carry: list[Constant], row: list[Constant]) -> tuple[list[Constant], list[Constant]]:
        inputs = [*operands[:fixed], *carry, *row]
        results = _eval_with_floats(equation.params["jaxpr"], floats, inputs)
        return results[:carried], results[carried:]

    settings = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    first, rows = operands[fixed : fixed + carried], operands[fixed + carried :]
    last, stacked = jax.lax.scan(step, first, rows, **settings)
    return [*last, *stacked]


# Lifting large constants


def large_constants(functions: Sequence[Traced], least: int | None) -> list[Constant]:
    """Return the distinct constants of `least` bytes or more. With `None` there are none."""
    large: list[Constant] = []
    for value in (value for traced in functions for value in traced.constants):
        nbytes = math.prod(value.shape) * value.dtype.itemsize
        if least is not None and nbytes >= least and find_constant(large, value) is None:
            large.append(value)
    return large


def find_constant(large: Sequence[Constant], value: Constant) -> int | None:
    """Return the index of the constant that equals `value`, or `None`."""
    # Each trace converts float64 data afresh, so equal arrays need not be the same object.
    return next((n for n, known in enumerate(large) if _is_equal(known, value)), None)


def replace_constants(
    traced: Traced, large: Sequence[Constant], stand_ins: Sequence[object]
) -> Traced:
    """Replace each of the `large` constants by its stand-in, such as a tracer."""
    places = [find_constant(large, value) for value in traced.constants]
    pairs = zip(traced.constants, places, strict=True)
    return traced.with_constants([x if n is None else stand_ins[n] for x, n in pairs])


def on_device(value: Constant) -> jax.Array:
    """Copy a NumPy array to the default device, and wait for the copy."""
    if isinstance(value, jax.Array):
        return value
    return jax.block_until_ready(jax.device_put(np.asarray(value)))


def device_put_large(tree: PyTree, least: int | None) -> PyTree:
    """Copy a pytree's NumPy arrays of `least` bytes or more to the default device."""

    def is_large(x: object) -> bool:
        if least is None or not isinstance(x, np.ndarray):
            return False
        return x.dtype.kind in "biufc" and x.nbytes >= least

    if not any(map(is_large, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda x: on_device(x) if is_large(x) else x, tree)


def _is_equal(one: Constant, other: Constant) -> bool:
    if one is other or isinstance(one, jax.Array) or isinstance(other, jax.Array):
        return one is other
    a, b = np.asarray(one), np.asarray(other)
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if (a.ctypes.data, a.strides) == (b.ctypes.data, b.strides):
        return True
    pairs = np.nditer([a, b], ["external_loop", "buffered"], buffersize=1 << 18)
    return all(x.tobytes() == y.tobytes() for x, y in pairs)

"""`Traced`: a function as JAX has recorded it, with its constants taken out."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias, TypeGuard, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.tree_util import PyTreeDef

from .. import _upstream
from .._runtime.devices import to_host
from .._runtime.options import MiB
from .._runtime.types import PyTree, Shape

Constant = jax.Array | np.ndarray


class Traced(eqx.Module):
    """A traced function. Call it as the function was called, inside any JAX transformation.

    The arrays that it closed over are its only leaves. Compile `without_constants()` and pass
    `constants` in: the data is then never copied into a program, a computation follows the data to
    its device, and a cached program keeps no data alive. Whatever no result needs is left out.
    """

    constants: list[Constant]
    jaxpr: Jaxpr = eqx.field(static=True)
    """It takes the constants, and then the leaves of the arguments that are `used`."""
    used: tuple[bool, ...] = eqx.field(static=True)
    structure: PyTreeDef = eqx.field(static=True)
    leaf_shapes: tuple[Shape, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, function: Callable[..., PyTree], *examples: PyTree) -> Self:
        """Trace a function on arrays, or on their shapes.

        JAX remembers a trace for as long as the function lives, so pass a new closure where
        something that it reads may have changed.
        """
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
        leaves, structure = jax.tree.flatten(shapes)
        jaxpr, constants, used = _upstream.prune_jaxpr(closed, [True] * len(leaves))
        return cls(constants, jaxpr, tuple(used), structure, tuple(leaves))

    @classmethod
    def so_far(cls, tracers: list[jax.Array]) -> Self | None:
        """The function of no arguments that gives values which are still being traced.

        It is `None` if they depend on an argument of that trace, or of one around it.
        """
        jaxpr, constants, used = _upstream.recorded_so_far(tracers)
        if any(used) or any(isinstance(x, jax.core.Tracer) for x in constants):
            return None
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in tracers]
        return cls(constants, jaxpr, (), jax.tree.structure(shapes), tuple(shapes))

    @property
    def shapes(self) -> PyTree:
        """The shapes of what it returns."""
        return jax.tree.unflatten(self.structure, self.leaf_shapes)

    def __call__(self, *arguments: PyTree) -> PyTree:
        results = _upstream.evaluate_jaxpr(self.jaxpr, *self.operands(*arguments))
        return jax.tree.unflatten(self.structure, results)

    def operands(self, *arguments: PyTree) -> list[Any]:
        """What its jaxpr takes for these arguments."""
        leaves = zip(jax.tree.leaves(arguments), self.used, strict=True)
        return [*self.constants, *(leaf for leaf, is_used in leaves if is_used)]

    def only(self, wanted: Sequence[int]) -> "Traced":
        """The function that returns a list of these leaves, by number and in rising order."""
        chosen = set(wanted)
        keep = [number in chosen for number in range(len(self.leaf_shapes))]
        jaxpr, constants, still = _upstream.prune_open_jaxpr(self.jaxpr, self.constants, keep)
        rest = iter(still)
        used = tuple(was_used and next(rest) for was_used in self.used)
        shapes = [self.leaf_shapes[number] for number in sorted(chosen)]
        return Traced(constants, jaxpr, used, jax.tree.structure(shapes), tuple(shapes))

    def through(self, function: Callable[..., PyTree]) -> "Traced":
        """Trace another function that takes the same arguments, as one list of their leaves."""
        avals = (var.aval for var in self.jaxpr.invars[len(self.constants) :])
        return Traced.of(function, [next(avals) if is_used else 0 for is_used in self.used])

    def with_constants(self, constants: Sequence[Any]) -> Self:
        return dataclasses.replace(self, constants=list(constants))

    def without_constants(self) -> Self:
        return self.with_constants([])

    def with_own_constants(self) -> Self:
        """The same function, which no longer sees changes to the arrays that it used."""
        # A JAX array may share the memory of the NumPy array that it was made from.
        return self.with_constants(
            jax.block_until_ready(list(map(jax.numpy.array, self.constants)))
        )

    @property
    def host_bytes(self) -> int:
        """What putting the constants on a device copies."""
        return host_bytes(self.constants)


def host_bytes(arrays: Sequence[Constant]) -> int:
    """The size of those that are in NumPy."""
    return sum(np.asarray(x).nbytes for x in arrays if not isinstance(x, jax.Array))


AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr
"""A jaxpr with or without its constants. JAX 0.10 has a class for each, and later versions one."""
Atom: TypeAlias = Var | Literal
"""An operand of an equation, or an output of a jaxpr."""


def is_jaxpr(value: object) -> TypeGuard[AnyJaxpr]:
    return hasattr(value, "eqns")


def is_literal(atom: object) -> TypeGuard[Literal]:
    return isinstance(atom, Literal)


def aval_of(atom: Atom) -> ShapedArray:
    """Return an atom's abstract value, typed as that of an array. Only a token's is not."""
    return cast(ShapedArray, atom.aval)


def variables(jaxpr: AnyJaxpr) -> tuple[list[Any], list[Any], list[Any]]:
    """The variables of a jaxpr's own constants, its inputs and its outputs."""
    bare: Any = getattr(jaxpr, "jaxpr", jaxpr)
    return list(bare.constvars) if own_constants(jaxpr) else [], bare.invars, bare.outvars


def own_constants(jaxpr: AnyJaxpr) -> list[Any]:
    """The arrays that a jaxpr holds itself, as that of an inner `jit` does."""
    return list(getattr(jaxpr, "consts", ()))


def inner_jaxprs(equation: JaxprEqn) -> Iterator[AnyJaxpr]:
    """The bodies of a call, a loop or a branch."""
    for value in equation.params.values():
        yield from filter(is_jaxpr, value if isinstance(value, tuple | list) else (value,))


class ScanLayout(NamedTuple):
    """A scan's operands are these many constants, then the carry, and then the scanned arrays."""

    num_constants: int
    num_carried: int


def scan_layout(equation: JaxprEqn) -> ScanLayout:
    """It is read from the shapes, since the parameters that say it differ between versions."""
    _, inputs, outputs = variables(equation.params["jaxpr"])

    def unstacked(outer: list[Any], inner: list[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carried = unstacked(equation.outvars, outputs)
    return ScanLayout(unstacked(equation.invars, inputs) - carried, carried)


Operation = tuple[str, str]
"""The name of a primitive, and its literal operands and a few of its parameters as text."""

_DECOMPOSITIONS = {
    *("cholesky", "eig", "eigh", "geqrf", "householder_product", "lu", "qr", "svd"),
    "triangular_solve",
}
# Smaller batches are not divided among threads.
_DIVIDED_WORK = 10_000


class Reads:
    """A callback that only reads `arrays`, which are data as a trace's constants are."""

    arrays: tuple[Any, ...]


def reader_of(equation: JaxprEqn) -> Reads | None:
    called = _upstream.callback_of(equation)
    return called if isinstance(called, Reads) else None


def _decomposes_a_batch(equation: JaxprEqn) -> bool:
    if equation.primitive.name not in _DECOMPOSITIONS:
        return False
    shapes: list[Any] = [getattr(operand.aval, "shape", ()) for operand in equation.invars]
    work = max(map(math.prod, shapes)) * shapes[0][-1]
    return math.prod(shapes[0][:-2]) > 1 and work >= _DIVIDED_WORK


class JaxprStats:
    """The operations and the constants of some jaxprs, those of their inner jaxprs included."""

    def __init__(self, *jaxprs: AnyJaxpr) -> None:
        self.intermediate_bytes = 0
        """Every value that they make: more than XLA will ever hold at once."""
        self.constants: dict[int, Any] = {}
        """The literals, and the arrays that the jaxprs hold themselves."""
        self.streamed: dict[int, Any] = {}
        """The arrays that they read as they run."""
        self.decomposes_batches = False
        """Whether they factorise, or solve with, a batch of matrices that is not tiny."""
        self.operations: collections.Counter[Operation] = collections.Counter()
        self._counted: dict[int, collections.Counter[Operation]] = {}
        for jaxpr in jaxprs:
            self.operations.update(self._count(jaxpr))

    @property
    def size(self) -> int:
        return self.operations.total()

    @property
    def calls_python(self) -> bool:
        return any("callback" in name for name, _ in self.operations)

    def _count(self, jaxpr: AnyJaxpr) -> collections.Counter[Operation]:
        if id(jaxpr) in self._counted:
            return self._counted[id(jaxpr)]
        counts = self._counted[id(jaxpr)] = collections.Counter()
        self.constants.update((id(value), value) for value in own_constants(jaxpr))
        for equation in jaxpr.eqns:
            made = (aval_of(var) for var in equation.outvars if hasattr(var.aval, "dtype"))
            self.intermediate_bytes += sum(aval.size * aval.dtype.itemsize for aval in made)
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


# Taking the scalar floats out of a traced function, so that new values need no new program.
#
# A Python float that a model reads, such as an annealed weight, is a literal in its trace. Here
# each
# such literal becomes an input, in the function itself and in the bodies of its scans and branches.
# The body of an inner `jit` is left alone: it is a library's, and JAX has cached it.


def is_float(atom: Atom) -> TypeGuard[Literal]:
    return is_literal(atom) and aval_of(atom).shape == () and aval_of(atom).dtype.kind == "f"


def is_opened(equation: JaxprEqn) -> bool:
    """Whether the floats in its bodies are taken out too."""
    is_plain_branch = equation.params.get("branches_platforms") is None
    return equation.primitive.name in ("scan", "cond") and is_plain_branch


def floats_of(jaxpr: AnyJaxpr) -> Iterator[float]:
    """Its floats, in the order in which `call_with_floats` takes them."""
    for equation in jaxpr.eqns:
        yield from (float(atom.val) for atom in equation.invars if is_float(atom))
        for body in inner_jaxprs(equation) if is_opened(equation) else ():
            yield from floats_of(body)
    yield from (float(atom.val) for atom in variables(jaxpr)[2] if is_float(atom))


def call_with_floats(traced: Traced, floats: Sequence[jax.Array], *arguments: PyTree) -> PyTree:
    """Call a traced function with other values for its floats."""
    results = _evaluate(traced.jaxpr, floats, traced.operands(*arguments))
    return jax.tree.unflatten(traced.structure, results)


def _evaluate(jaxpr: AnyJaxpr, floats: Sequence[jax.Array], operands: Sequence[Any]) -> list[Any]:
    constants, inputs, outputs = variables(jaxpr)
    known = dict(zip((*constants, *inputs), (*own_constants(jaxpr), *operands), strict=True))
    rest = iter(floats)

    def read(atom: Any) -> Any:
        if is_float(atom):
            return jnp.asarray(next(rest), aval_of(atom).dtype)
        return atom.val if is_literal(atom) else known[atom]

    for equation in jaxpr.eqns:
        values = [read(atom) for atom in equation.invars]
        bodies = list(inner_jaxprs(equation)) if is_opened(equation) else []
        shares = [[next(rest) for _ in floats_of(body)] for body in bodies]
        if not any(shares):
            results = _upstream.bind(equation, values)
        elif equation.primitive.name == "scan":
            results = _scan(equation, shares[0], values)
        else:
            branches = [
                lambda *xs, body=body, own=own: _evaluate(body, own, xs)
                for body, own in zip(bodies, shares, strict=True)
            ]
            results = jax.lax.switch(values[0], branches, *values[1:])
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in outputs]


def _scan(equation: JaxprEqn, floats: Sequence[jax.Array], operands: list[Any]) -> list[Any]:
    fixed, carried = scan_layout(equation)

    def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _evaluate(equation.params["jaxpr"], floats, [*operands[:fixed], *carry, *row])
        return results[:carried], results[carried:]

    settings = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    first, rows = operands[fixed : fixed + carried], operands[fixed + carried :]
    last, stacked = jax.lax.scan(step, first, rows, **settings)
    return [*last, *stacked]


# Passing only the large constants of a traced function in, and compiling the others in.
#
# That is for MCMC, whose draws are stock's to the last bit only if small data is compiled in. But
# JAX
# 0.10 copies such a constant three times over, and later versions copy one that is in NumPy to the
# device on every call. So large ones are *lifted*: they become arguments, and are held once.


LIFTED_BYTES = 32 * MiB


def large_constants(functions: Sequence[Traced], least: int | None) -> list[Constant]:
    """The constants of `least` bytes or more, each once."""
    large: list[Constant] = []
    for value in (value for traced in functions for value in traced.constants):
        nbytes = int(np.prod(value.shape)) * value.dtype.itemsize
        if least is not None and nbytes >= least and place_among(large, value) is None:
            large.append(value)
    return large


def place_among(large: Sequence[Constant], value: Constant) -> int | None:
    # Each trace converts float64 data afresh, so equal arrays need not be the same one.
    return next((n for n, known in enumerate(large) if _is_equal(known, value)), None)


def lifted(traced: Traced, large: Sequence[Constant], stand_ins: Sequence[Any]) -> Traced:
    """The function with a stand-in, such as a tracer, for each of its large constants."""
    places = [place_among(large, value) for value in traced.constants]
    pairs = zip(traced.constants, places, strict=True)
    return traced.with_constants([x if n is None else stand_ins[n] for x, n in pairs])


def on_device(value: Constant) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    return jax.block_until_ready(jax.device_put(np.asarray(value)))


def put_large(tree: PyTree, least: int | None) -> PyTree:
    """A call whose arguments are traced, with its large NumPy arrays on the device already."""

    def is_large(x: Any) -> bool:
        is_numeric = isinstance(x, np.ndarray) and x.dtype.kind in "biufc"
        return is_numeric and least is not None and x.nbytes >= least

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

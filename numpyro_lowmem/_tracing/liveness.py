"""What a traced function holds at once, read from the lifetimes of its values."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from .._runtime.forecast import temporary_bytes
from .._runtime.options import MiB
from .compile import compile_for
from .jaxpr import AnyJaxpr, inner_jaxprs, is_literal, own_constants, variables


class ArraySize(NamedTuple):
    """An array, by its size. The larger of two is the one with more bytes."""

    nbytes: int = 0
    shape: tuple[int, ...] = ()

    @classmethod
    def of(cls, array: Any) -> "ArraySize":
        """Of an array or its type. What has no shape, such as a token, takes no room."""
        if not hasattr(array, "shape") or not hasattr(array, "dtype"):
            return cls()
        return cls(math.prod(array.shape) * array.dtype.itemsize, tuple(array.shape))


class Footprint(NamedTuple):
    """The memory of one or more jaxprs, of which one runs at a time."""

    nbytes: int = 0
    """The most that is alive at once beside the inputs, if XLA fused nothing."""
    largest: ArraySize = ArraySize()


def footprint(jaxprs: Iterable[AnyJaxpr], known: dict[int, Footprint] | None = None) -> Footprint:
    """A loop counts for what one of its turns holds. `known` has the jaxprs seen so far."""
    known = {} if known is None else known
    found = Footprint()
    for jaxpr in jaxprs:
        if id(jaxpr) not in known:
            known[id(jaxpr)] = _footprint(jaxpr, known)
        own = known[id(jaxpr)]
        found = Footprint(max(found.nbytes, own.nbytes), max(found.largest, own.largest))
    return found


def alive_at(jaxpr: AnyJaxpr) -> Iterator[tuple[JaxprEqn, int, int]]:
    """Yield each equation, the bytes of the earlier results that are alive, and its own."""
    last_use = {
        var: number
        for number, equation in enumerate(jaxpr.eqns)
        for var in (*equation.outvars, *equation.invars)
        if not is_literal(var)
    }
    last_use |= {var: len(jaxpr.eqns) for var in variables(jaxpr)[2] if not is_literal(var)}
    alive, freed = 0, [0] * (len(jaxpr.eqns) + 1)
    for number, equation in enumerate(jaxpr.eqns):
        made = [ArraySize.of(var.aval).nbytes for var in equation.outvars]
        for var, nbytes in zip(equation.outvars, made, strict=True):
            freed[last_use[var]] += nbytes
        yield equation, alive, sum(made)
        alive += sum(made) - freed[number]


def is_call(equation: JaxprEqn) -> bool:
    """Whether its results are values of its body. A loop holds them beside those of a turn."""
    return equation.primitive.name not in ("scan", "while")


def copies_of_body(equation: JaxprEqn) -> int:
    """Return how many run at once: for a `shard_map`, one for each device."""
    return getattr(equation.params.get("mesh"), "size", 1)


def _footprint(jaxpr: AnyJaxpr, known: dict[int, Footprint]) -> Footprint:
    peak, largest = (
        0,
        max((ArraySize.of(var.aval) for var in variables(jaxpr)[1]), default=ArraySize()),
    )
    for equation, alive, results in alive_at(jaxpr):
        inner = footprint(inner_jaxprs(equation), known)
        scratch = inner.nbytes * copies_of_body(equation)
        own = max(results, scratch) if is_call(equation) else results + scratch
        peak = max(peak, alive + own)
        largest = max(largest, inner.largest, *(ArraySize.of(var.aval) for var in equation.outvars))
    return Footprint(peak, largest)


# An operation whose temporaries are below this at worst is not compiled to learn them exactly.
_SLIGHT_BYTES = 16 * MiB


class _Operation(NamedTuple):
    """One that eager code would dispatch."""

    equation: JaxprEqn
    least_bytes: int
    """What is alive while it runs, its results included."""
    scratch_bytes: int
    """Its temporaries, if XLA fused nothing."""


class EagerMemory:
    """The memory that a traced function takes if it is run one operation at a time."""

    def __init__(self, closed: AnyJaxpr) -> None:
        """Its inputs are data in NumPy."""
        self.constants: list[Any] = own_constants(closed)
        self._known: dict[int, Footprint] = {}
        used = {id(x) for equation in closed.eqns for x in equation.invars}
        copied = [var.aval for var in variables(closed)[1] if id(var) in used]
        copied += [x for x in self.constants if not isinstance(x, jax.Array)]
        self.largest = max([footprint([closed], self._known).largest, *map(ArraySize.of, copied)])
        self._operations = list(self._of(closed, made_bytes(copied), 1))

    def peak_bytes(self, room: int, is_exact: bool) -> int:
        """Return the peak. It compiles the operations that could be where the peak is.

        A bound will do where it is beyond `room`, and unless `is_exact` where it is within it.
        """

        def at_worst(operation: _Operation) -> int:
            return operation.least_bytes + operation.scratch_bytes

        operations = sorted(self._operations, key=at_worst, reverse=True)
        peak = max((operation.least_bytes for operation in operations), default=0)
        if peak > room or not operations:
            return peak
        if at_worst(operations[0]) <= room and not is_exact:
            return at_worst(operations[0])
        temporaries: dict[Hashable, int] = {}
        for operation in operations:
            equation, least, scratch = operation
            if scratch > _SLIGHT_BYTES and at_worst(operation) > peak:
                if (key := tuple(map(id, inner_jaxprs(equation)))) not in temporaries:
                    avals = [x.aval for x in equation.invars]
                    temporaries[key] = scratch_bytes(_applying(equation), avals, scratch)
                peak = max(peak, least + temporaries[key])
        return peak

    def _of(self, jaxpr: AnyJaxpr, outside: int, copies: int) -> Iterator[_Operation]:
        """`outside` is alive throughout, and `copies` of the jaxpr run at once."""
        for equation, alive, results in alive_at(jaxpr):
            bodies, before = list(inner_jaxprs(equation)), outside + copies * alive
            # Only a `jit` or a `scan` is compiled whole. NumPyro's loops are Python's in an `init`.
            is_compiled = equation.primitive.name in ("jit", "scan") and copies == 1
            inner = footprint(bodies, self._known).nbytes if is_compiled else 0
            scratch = max(inner - results, 0) if is_call(equation) else inner
            yield _Operation(equation, before + copies * results, scratch)
            for body in () if is_compiled else bodies:
                yield from self._of(body, before, copies * copies_of_body(equation))


def made_bytes(constants: Sequence[Any]) -> int:
    """Return what a function's constants will add: those that are in NumPy, or not yet made."""
    unmade = (
        x for x in constants if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array)
    )
    return sum(ArraySize.of(x).nbytes for x in unmade)


def scratch_bytes(function: Callable[..., Any], avals: Sequence[Any], at_worst: int) -> int:
    """Return XLA's own count of the temporaries of a function of arrays with these types."""
    shapes = (jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals)
    try:
        return temporary_bytes(compile_for(function, *shapes, quick=True))
    except jax.errors.JaxRuntimeError:  # it rejects some operations for their size alone
        return at_worst


def _applying(equation: JaxprEqn) -> Callable[..., Any]:
    return lambda *operands: equation.primitive.bind(*operands, **equation.params)

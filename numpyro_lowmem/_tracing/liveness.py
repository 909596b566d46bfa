"""Estimating a traced function's peak memory from the lifetimes of its values."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from .._runtime.forecast import temporary_bytes
from .._runtime.options import MiB
from .compile import compile_for
from .jaxpr import AnyJaxpr, aval_of, inner_jaxprs, is_literal, own_constants

# An operation with fewer temporaries at worst is not compiled to count them exactly.
_NEGLIGIBLE_BYTES = 16 * MiB


class ArraySize(NamedTuple):
    """The bytes and the shape of an array. Sizes compare by bytes first."""

    nbytes: int = 0
    shape: tuple[int, ...] = ()

    @classmethod
    def of(cls, array: object) -> "ArraySize":
        """Measure an array or its type. A value without a shape, such as a token, has size 0."""
        if not hasattr(array, "shape") or not hasattr(array, "dtype"):
            return cls()
        return cls(math.prod(array.shape) * array.dtype.itemsize, tuple(array.shape))


class Footprint(NamedTuple):
    """The memory of one or more jaxprs, of which one runs at a time."""

    nbytes: int = 0
    """The peak of the live values other than the inputs, if XLA fused nothing."""
    largest: ArraySize = ArraySize()


def footprint(jaxprs: Iterable[AnyJaxpr], known: dict[int, Footprint] | None = None) -> Footprint:
    """Return the largest footprint among some jaxprs. A loop counts as one of its iterations.

    :param known: a cache of footprints, by the `id` of each jaxpr.
    """
    known = {} if known is None else known
    found = Footprint()
    for jaxpr in jaxprs:
        if id(jaxpr) not in known:
            known[id(jaxpr)] = _footprint(jaxpr, known)
        own = known[id(jaxpr)]
        found = Footprint(max(found.nbytes, own.nbytes), max(found.largest, own.largest))
    return found


def _live_bytes(jaxpr: AnyJaxpr) -> Iterator[tuple[JaxprEqn, int, int]]:
    """Yield each equation, the bytes of earlier results that are live, and of its own results."""
    last_use = {
        var: number
        for number, equation in enumerate(jaxpr.eqns)
        for var in (*equation.outvars, *equation.invars)
        if not is_literal(var)
    }
    last_use |= {var: len(jaxpr.eqns) for var in jaxpr.outvars if not is_literal(var)}
    alive, freed = 0, [0] * (len(jaxpr.eqns) + 1)
    for number, equation in enumerate(jaxpr.eqns):
        results = [ArraySize.of(var.aval).nbytes for var in equation.outvars]
        for var, nbytes in zip(equation.outvars, results, strict=True):
            freed[last_use[var]] += nbytes
        yield equation, alive, sum(results)
        alive += sum(results) - freed[number]


def _is_call(equation: JaxprEqn) -> bool:
    """Return whether the results are values of the body. A loop holds them in addition."""
    return equation.primitive.name not in ("scan", "while")


def _num_replicas(equation: JaxprEqn) -> int:
    """Return how many copies of the body run at once: for a `shard_map`, one per device."""
    return getattr(equation.params.get("mesh"), "size", 1)


def _footprint(jaxpr: AnyJaxpr, known: dict[int, Footprint]) -> Footprint:
    peak = 0
    largest = max((ArraySize.of(var.aval) for var in jaxpr.invars), default=ArraySize())
    for equation, alive, results in _live_bytes(jaxpr):
        inner = footprint(inner_jaxprs(equation), known)
        scratch = inner.nbytes * _num_replicas(equation)
        own = max(results, scratch) if _is_call(equation) else results + scratch
        peak = max(peak, alive + own)
        largest = max(largest, inner.largest, *(ArraySize.of(var.aval) for var in equation.outvars))
    return Footprint(peak, largest)


class _EagerOperation(NamedTuple):
    """An operation that eager code would dispatch."""

    equation: JaxprEqn
    least_bytes: int
    """The values that are live while it runs, including its results."""
    scratch_bytes: int
    """Its temporaries, if XLA fused nothing."""


class EagerMemory:
    """The memory that a traced function takes if it is run one operation at a time."""

    def __init__(self, closed: AnyJaxpr) -> None:
        """Analyse a jaxpr whose inputs are NumPy data, and so are copied."""
        self.constants = own_constants(closed)
        self._known: dict[int, Footprint] = {}
        used = {id(x) for equation in closed.eqns for x in equation.invars}
        copied: list[object] = [var.aval for var in closed.invars if id(var) in used]
        copied += [x for x in self.constants if not isinstance(x, jax.Array)]
        self.largest = max([footprint([closed], self._known).largest, *map(ArraySize.of, copied)])
        self._operations = list(self._list_operations(closed, pending_bytes(copied), 1))

    def peak_bytes(self, room: int, is_exact: bool) -> int:
        """Return the peak, compiling those operations at which it could occur.

        A lower bound is returned if it exceeds `room`. Unless `is_exact`, so is an upper bound
        that fits.
        """

        def at_worst(operation: _EagerOperation) -> int:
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
            if scratch > _NEGLIGIBLE_BYTES and at_worst(operation) > peak:
                if (key := tuple(map(id, inner_jaxprs(equation)))) not in temporaries:
                    avals = list(map(aval_of, equation.invars))
                    temporaries[key] = scratch_bytes(_as_function(equation), avals, scratch)
                peak = max(peak, least + temporaries[key])
        return peak

    def _list_operations(
        self, jaxpr: AnyJaxpr, outside: int, copies: int
    ) -> Iterator[_EagerOperation]:
        """Yield the operations, given `outside` live bytes and `copies` concurrent replicas."""
        for equation, alive, results in _live_bytes(jaxpr):
            bodies, before = list(inner_jaxprs(equation)), outside + copies * alive
            # Only a `jit` or a `scan` is compiled whole. NumPyro's loops are Python's in an `init`.
            is_compiled = equation.primitive.name in ("jit", "scan") and copies == 1
            inner = footprint(bodies, self._known).nbytes if is_compiled else 0
            scratch = max(inner - results, 0) if _is_call(equation) else inner
            yield _EagerOperation(equation, before + copies * results, scratch)
            for body in () if is_compiled else bodies:
                yield from self._list_operations(body, before, copies * _num_replicas(equation))


def pending_bytes(constants: Sequence[object]) -> int:
    """Return the size of those constants that are not on a device yet: NumPy's, and tracers."""
    pending = (
        x for x in constants if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array)
    )
    return sum(ArraySize.of(x).nbytes for x in pending)


def scratch_bytes(function: Callable[..., object], avals: Sequence[Any], at_worst: int) -> int:
    """Return XLA's own count of the temporaries of a function of arrays with these types."""
    shapes = (jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals)
    try:
        return temporary_bytes(compile_for(function, *shapes, level=0))
    except jax.errors.JaxRuntimeError:  # it rejects some operations for their size alone
        return at_worst


def _as_function(equation: JaxprEqn) -> Callable[..., object]:
    return lambda *operands: equation.primitive.bind(*operands, **equation.params)

"""What a traced function holds at once, read from the lifetimes of its values."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from .jaxprs import AnyJaxpr, inner_jaxprs, is_literal, variables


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

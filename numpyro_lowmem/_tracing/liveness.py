"""What a traced function holds at once, read from the lifetimes of its values."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from .jaxprs import AnyJaxpr, inner_jaxprs, is_literal, variables


class Value(NamedTuple):
    """An array, by its size. The larger of two is the one with more bytes."""

    nbytes: int = 0
    shape: tuple[int, ...] = ()

    @classmethod
    def of(cls, array: Any) -> "Value":
        """Of an array or its type. What has no shape, such as a token, takes no room."""
        if not hasattr(array, "shape") or not hasattr(array, "dtype"):
            return cls()
        return cls(math.prod(array.shape) * array.dtype.itemsize, tuple(array.shape))


class Footprint(NamedTuple):
    """The memory of one or more jaxprs, of which one runs at a time."""

    nbytes: int = 0
    """The most that is alive at once beside the inputs, if XLA fused nothing."""
    largest: Value = Value()
    is_simple: bool = True
    """Whether it has no loop and no callback, so that running it is quick and harmless."""


def footprint(jaxprs: Iterable[AnyJaxpr], known: dict[int, Footprint] | None = None) -> Footprint:
    """A loop counts for what one of its turns holds. `known` has the jaxprs seen so far."""
    known = {} if known is None else known
    found = Footprint()
    for jaxpr in jaxprs:
        if id(jaxpr) not in known:
            known[id(jaxpr)] = _footprint(jaxpr, known)
        own = known[id(jaxpr)]
        found = Footprint(
            max(found.nbytes, own.nbytes),
            max(found.largest, own.largest),
            found.is_simple and own.is_simple,
        )
    return found


def is_simple(primitive: Any) -> bool:
    """Whether a primitive is neither a loop nor a call back into Python."""
    return primitive.name not in ("scan", "while") and "callback" not in primitive.name


def _footprint(jaxpr: AnyJaxpr, known: dict[int, Footprint]) -> Footprint:
    _, inputs, outputs = variables(jaxpr)
    last_use = {
        var: number
        for number, equation in enumerate(jaxpr.eqns)
        for var in (*equation.outvars, *equation.invars)
        if not is_literal(var)
    }
    last_use |= {var: len(jaxpr.eqns) for var in outputs if not is_literal(var)}
    largest = max((Value.of(var.aval) for var in inputs), default=Value())
    freed = [0] * (len(jaxpr.eqns) + 1)
    alive, peak, simple = 0, 0, True
    for number, equation in enumerate(jaxpr.eqns):
        inner = footprint(inner_jaxprs(equation), known)
        # The body of a `shard_map` runs once for each device.
        scratch = inner.nbytes * getattr(equation.params.get("mesh"), "size", 1)
        made = [Value.of(var.aval) for var in equation.outvars]
        for var, value in zip(equation.outvars, made, strict=True):
            freed[last_use[var]] += value.nbytes
        results = sum(value.nbytes for value in made)
        # A call's results are values of its body. A loop holds them beside those of a turn.
        is_call = is_simple(equation.primitive)
        peak = max(peak, alive + (max(results, scratch) if is_call else results + scratch))
        alive += results - freed[number]
        largest = max(largest, inner.largest, *made)
        simple = simple and is_call and inner.is_simple
    return Footprint(peak, largest, simple)

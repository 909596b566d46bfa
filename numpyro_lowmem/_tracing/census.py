"""Counting what traced functions do: a measure of their size, whatever their wiring."""

import collections
import math
from typing import Any

from jax.extend.core import JaxprEqn

from .. import _upstream
from .._runtime.devices import to_host
from .jaxprs import AnyJaxpr, inner_jaxprs, is_literal, own_constants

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


class Census:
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
            made = (var.aval for var in equation.outvars if hasattr(var.aval, "dtype"))
            self.intermediate_bytes += sum(aval.size * aval.dtype.itemsize for aval in made)
            self.decomposes_batches |= _decomposes_a_batch(equation)
            # The text is stored data: release 0.1.0 recognised a program by it.
            details = []
            for operand in filter(is_literal, equation.invars):
                self.constants[id(operand.val)] = operand.val
                if operand.aval.shape == ():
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

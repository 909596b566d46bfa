"""A digest of how a traced function computes each result, which another process can compare.

A value's digest is made from its operation, that operation's parameters, and the digests of its
operands. So it follows the wiring, and owes nothing to the order of equations, to names or to
addresses. Sums are flattened and their terms taken in any order, because NumPyro adds over sets,
whose order differs from one process to the next.

These digests are stored data. A change to how they are made needs a new fingerprint version.
"""

import enum
import functools
import hashlib
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from .. import _upstream
from .census import reader_of
from .digests import array_digest
from .jaxprs import (
    AnyJaxpr,
    inner_jaxprs,
    is_jaxpr,
    is_literal,
    own_constants,
    scan_layout,
    variables,
)
from .traced import Traced
from .unchunked import IN_CHUNKS

_SUMS = {"add", "add_any"}
_SYMMETRIC = {"mul", "max", "min", "and", "or", "xor", "eq", "ne"}
COPIES = frozenset({"copy", "device_put", "name", "pvary", "reshard", "sharding_constraint"})
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", IN_CHUNKS}
_FACTORISATIONS = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "svd"}
# These say where or how quickly something is computed, and not what.
_UNRELATED = re.compile(r".*(sharding|layout|mesh).*|name|weak_type|unroll|donated_invars")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_BITS = 128


class Trait(enum.Flag):
    """What lies on the way to a value."""

    NONE = 0
    VARIES = enum.auto()
    """An argument of the function."""
    OPAQUE = enum.auto()
    """A call of Python, of which a trace shows nothing."""
    DELICATE = enum.auto()
    """A solver's loop, or a factorisation of constants. Devices agree less closely on those."""
    CHUNKED = enum.auto()
    """A call of a chunked model's."""


class Flow(NamedTuple):
    """How a value came about."""

    digest: int
    terms: int
    """The sum of its terms' digests, if it is a sum, and else its digest."""
    traits: Trait


def dataflow(
    traced: Traced, input_names: Sequence[str], name_constant: Callable[[Any], str] = array_digest
) -> list[Flow]:
    """The flow of each leaf of a function's result. `input_names` names the leaves it takes."""
    walker = _Walker(name_constant)
    constants = [walker.constant(value) for value in traced.constants]
    named = zip(input_names, traced.used, strict=True)
    inputs = [_flow(("input", name), traits=Trait.VARIES) for name, is_used in named if is_used]
    return walker.walk(_upstream.spelled_out(traced.jaxpr), [*constants, *inputs])


def _flow(label: object, operands: Iterable[Flow] = (), traits: Trait = Trait.NONE) -> Flow:
    digests = []
    for operand in operands:
        digests.append(operand.digest)
        if operand.traits is not traits:
            traits |= operand.traits
    hashed = hashlib.blake2b(repr((label, digests)).encode(), digest_size=_BITS // 8)
    digest = int.from_bytes(hashed.digest())
    return Flow(digest, digest, traits)


class _Walker:
    def __init__(self, name_constant: Callable[[Any], str]) -> None:
        self._name_constant = name_constant

    def constant(self, value: Any) -> Flow:
        return _flow(("constant", self._name_constant(value)))

    def walk(self, jaxpr: AnyJaxpr, operands: Sequence[Flow]) -> list[Flow]:
        constants, inputs, outputs = variables(jaxpr)
        flows = (*map(self.constant, own_constants(jaxpr)), *operands)
        known = dict(zip((*constants, *inputs), flows, strict=True))

        def read(atom: Any) -> Flow:
            if not is_literal(atom):
                return known[atom]
            is_plain = isinstance(atom.aval.dtype, np.dtype)
            return self.constant(np.asarray(atom.val, atom.aval.dtype) if is_plain else atom.val)

        for equation in jaxpr.eqns:
            results = self._apply(equation, [read(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in outputs]

    def _apply(self, equation: JaxprEqn, operands: list[Flow]) -> list[Flow]:
        name, kinds = equation.primitive.name, [_kind(var) for var in equation.outvars]
        if name in COPIES or (
            name == "convert_element_type" and kinds == [_kind(equation.invars[0])]
        ):
            return operands
        if name in _CALLS:
            results = self.walk(next(inner_jaxprs(equation)), operands)
            if name == IN_CHUNKS:
                return [flow._replace(traits=flow.traits | Trait.CHUNKED) for flow in results]
            return results
        if name in _SUMS:
            terms = sum(operand.terms for operand in operands) % 2**_BITS
            return [Flow(_flow(("sum", terms, kinds)).digest, terms, _traits(operands))]
        if name == "cond":
            # Operands come in the order in which they were met, so they are known by their flows.
            branches = [self.walk(body, operands[1:]) for body in inner_jaxprs(equation)]
            return [_flow("cond", [operands[0], *ways]) for ways in zip(*branches, strict=True)]
        if name == "scan":
            return self._scan(equation, operands)
        if name == "while":
            return self._while(equation, operands)
        if reader := reader_of(equation):
            if not operands:  # a whole array, which is streamed or not as the device suits
                return list(map(self.constant, reader.arrays))
            read = zip(reader.arrays, kinds, strict=True)
            return [_flow(("read", kind), [self.constant(x), *operands]) for x, kind in read]
        if name in _SYMMETRIC:
            operands = sorted(operands, key=lambda operand: operand.digest)
        traits = Trait.OPAQUE if "callback" in name else Trait.NONE
        if name in _FACTORISATIONS and Trait.VARIES not in _traits(operands):
            traits = Trait.DELICATE
        for body in inner_jaxprs(equation):
            slots = [_flow(("slot", n)) for n in range(len(variables(body)[1]))]
            operands = [*operands, *self.walk(body, slots)]
        params = _parameters(equation)
        return [_flow((name, params, n, kind), operands, traits) for n, kind in enumerate(kinds)]

    def _scan(self, equation: JaxprEqn, operands: list[Flow]) -> list[Flow]:
        fixed, carried = scan_layout(equation)
        carry = [_flow(("carry", n), [x]) for n, x in enumerate(operands[fixed : fixed + carried])]
        rows = [_flow("row", [x]) for x in operands[fixed + carried :]]
        results = self.walk(equation.params["jaxpr"], [*operands[:fixed], *carry, *rows])
        settings = equation.params["length"], equation.params["reverse"]
        loop = _flow(("scan", settings), [*carry, *results[:carried]])
        return [_flow(min(n, carried), [loop, result]) for n, result in enumerate(results)]

    def _while(self, equation: JaxprEqn, operands: list[Flow]) -> list[Flow]:
        params = equation.params
        middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = [_flow(("carry", n), [x]) for n, x in enumerate(operands[end:])]
        test = self.walk(params["cond_jaxpr"], [*operands[:middle], *carry])
        results = self.walk(params["body_jaxpr"], [*operands[middle:end], *carry])
        loop = _flow("while", [*carry, *test, *results], Trait.DELICATE)
        return [_flow(n, [loop]) for n in range(len(results))]


def _traits(flows: Iterable[Flow]) -> Trait:
    return functools.reduce(operator.or_, (flow.traits for flow in flows), Trait.NONE)


def _kind(atom: Any) -> tuple[str, tuple[int, ...]]:
    return _dtype_name(getattr(atom.aval, "dtype", None)), getattr(atom.aval, "shape", ())


@functools.cache
def _dtype_name(dtype: object) -> str:
    return str(dtype)


def _parameters(equation: JaxprEqn) -> list[tuple[str, str]]:
    named = sorted(equation.params.items())
    return [(name, _text(value)) for name, value in named if not _UNRELATED.fullmatch(name)]


def _text(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_text, value))})"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_text, value)))}}}"
    if isinstance(value, np.ndarray):
        return array_digest(value)
    if isinstance(value, int | np.integer):
        return str(int(value))
    if is_jaxpr(value) or (callable(value) and not isinstance(value, type)):
        return "code"
    return _ADDRESS.sub("", repr(value))

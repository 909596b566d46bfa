"""Finding one's way in a jaxpr, in every supported version of JAX."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal

AnyJaxpr = Any
"""A jaxpr with or without its constants. JAX 0.10 has a class for each, and later versions one."""


def is_jaxpr(value: object) -> bool:
    return hasattr(value, "eqns")


def is_literal(atom: object) -> bool:
    return isinstance(atom, Literal)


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

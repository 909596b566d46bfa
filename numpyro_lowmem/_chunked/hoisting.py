"""Taking what is the same in every chunk out of the loop, so that it is done once."""

import dataclasses
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from .. import _upstream
from .._tracing.jaxprs import is_literal, variables
from .._tracing.traced import Traced


def hoisted(chunk: Traced, rows: int) -> Traced:
    """The same function of `rows` rows. What it makes of its constants alone is computed now."""
    _, inputs, outputs = variables(chunk.jaxpr)
    known, later = dict(zip(inputs, chunk.constants, strict=False)), []
    for equation in chunk.jaxpr.eqns:
        is_known = all(is_literal(atom) or atom in known for atom in equation.invars)
        if is_known and not equation.effects and not _fills_rows(equation, rows):
            _evaluate(equation, known)
        else:
            later.append(equation)
    arguments = inputs[len(chunk.constants) :]

    def rest(*operands: Any) -> list[Any]:
        values = {**known, **dict(zip(arguments, operands, strict=True))}
        for equation in later:
            _evaluate(equation, values)
        return [_read(atom, values) for atom in outputs]

    shapes = [
        jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype, weak_type=v.aval.weak_type)
        for v in arguments
    ]
    remainder = Traced.of(rest, *shapes)
    still = iter(remainder.used)
    used = tuple(was_used and next(still) for was_used in chunk.used)
    return dataclasses.replace(remainder, used=used, structure=chunk.structure)


def _fills_rows(equation: JaxprEqn, rows: int) -> bool:
    """Repeating a value for each row costs nothing where it is used, and memory anywhere else."""
    if equation.primitive.name not in ("broadcast_in_dim", "iota"):
        return False
    return any(length % rows == 0 for length in equation.params["shape"])


def _read(atom: Any, values: dict[Any, Any]) -> Any:
    return atom.val if is_literal(atom) else values[atom]


def _evaluate(equation: JaxprEqn, values: dict[Any, Any]) -> None:
    results = _upstream.bind(equation, [_read(atom, values) for atom in equation.invars])
    values.update(zip(equation.outvars, results, strict=True))

"""The role of an operation's result, from the roles of its operands."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from .._tracing.dataflow import COPIES
from .axes import INDEXING, REDUCING, SUMMED, axis_of_indices, indexed_axis, rule_for
from .roles import SHARED, SUM, ZERO, Cause, Kind, Role, coupled

_MOVES = COPIES | {"broadcast_in_dim", "reshape", "squeeze", "stage", "transpose"}
_LINEAR = _MOVES | {"add", "add_any", "concatenate", "cumsum", "neg", "reduce_sum", "slice", "sub"}


def role_of(equation: JaxprEqn, operands: Sequence[Role], grown: Role, count: int) -> Role:
    """For an equation without a body, in a trace of `count` rows.

    :param grown: what the shape of the result shows: shared, or rows on some axis.
    """
    name = equation.primitive.name
    special = _known_values(equation, operands, grown, count) or _by_position(equation, operands)
    if special:
        return special
    roles = [role.plain() for role in operands]
    if name in ("dynamic_slice", "dynamic_update_slice") and roles[0].has_rows:
        roles[len(roles) - _ndim(equation.invars[0]) + roles[0].axis] = SHARED  # it can only be 0
    if any(role.kind is Kind.SUM for role in roles):
        is_linear = grown.is_shared and _is_linear(equation, operands)
        return SUM if is_linear else coupled(Cause.STATISTIC)
    for role in roles:
        if role.kind is Kind.COUPLED:
            return role
    if any(role.has_rows for role in roles):
        return _of_rows(equation, roles, grown, count)
    if name == "iota" and grown.has_rows and equation.params["dimension"] == grown.axis:
        return Role(Kind.POSITIONS, grown.axis) if grown.inner == 1 else coupled(Cause.POSITIONS)
    if grown.is_shared or name in ("broadcast_in_dim", "empty", "iota"):
        return grown
    return coupled(Cause.RANDOM if name.startswith("random") else Cause.NUMBER)


def _ndim(atom: object) -> int:
    return int(atom.aval.ndim)  # type: ignore[attr-defined]


def _gives_floats(equation: JaxprEqn) -> bool:
    return bool(jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.inexact))  # type: ignore[attr-defined]


def _is_linear(equation: JaxprEqn, operands: Sequence[Role]) -> bool:
    """Whether doing this to each chunk's sum, and adding up, is the same as doing it to the sum."""
    name, sums = equation.primitive.name, [r.kind in (Kind.SUM, Kind.ZERO) for r in operands]
    if name in ("mul", "dot_general"):
        return any(role.is_shared for role in operands)
    if name in ("div", "convert_element_type"):
        return _gives_floats(equation) and all(role.is_shared for role in operands[1:])
    if name == "select_n":
        return operands[0].is_shared and all(sums[1:])
    return name in _LINEAR and all(sums)


def _of_rows(equation: JaxprEqn, roles: Sequence[Role], grown: Role, count: int) -> Role:
    name = equation.primitive.name
    if name == "reshape":
        return _reshaped(equation, roles[0], grown, count)
    if (rule := rule_for(name)) is None:
        return coupled(Cause.RANDOM if name.startswith("random") else Cause.UNKNOWN, name)
    places = {(rule(equation, n, r.axis), r.inner) for n, r in enumerate(roles) if r.has_rows}
    if any(axis is None for axis, _ in places):
        is_statistic = name in REDUCING or name.startswith("scatter-")
        return coupled(Cause.STATISTIC if is_statistic else Cause.ORDER)
    if len(places) > 1:
        return coupled(Cause.PAIRS)
    ((axis, inner),) = places
    if axis == SUMMED:
        return SUM if grown.is_shared else coupled(Cause.STATISTIC)
    if not grown.has_rows or grown.axis != axis:
        return grown if grown.kind is Kind.COUPLED else coupled(Cause.ORDER)
    return Role(Kind.ROWS, grown.axis, inner)


def _reshaped(equation: JaxprEqn, role: Role, grown: Role, count: int) -> Role:
    if not grown.has_rows or equation.params["dimensions"] is not None:
        return coupled(Cause.ORDER)
    before, after = equation.invars[0].aval.shape, equation.outvars[0].aval.shape  # type: ignore[attr-defined]
    stride = role.inner * math.prod(before[role.axis + 1 :])
    if not stride:  # it is empty, as the value of a factor is
        return grown
    inner, rest = divmod(stride, math.prod(after[grown.axis + 1 :]))
    if rest or after[grown.axis] % (inner * count):
        return coupled(Cause.ORDER)
    return Role(Kind.ROWS, grown.axis, inner)


def _known_values(
    equation: JaxprEqn, operands: Sequence[Role], grown: Role, count: int
) -> Role | None:
    """Keeps track of zeros, and of positions through what JAX does to an index."""
    name, kinds = equation.primitive.name, [role.kind for role in operands]
    if name == "select_n" and kinds[0] is Kind.FALSE:
        return operands[1]
    if name == "lt" and kinds == [Kind.POSITIONS, Kind.ZERO] and operands[0].column is None:
        return Role(Kind.FALSE, operands[0].axis)
    if name == "concatenate" and kinds.count(Kind.POSITIONS) == 1:
        return _joined_indices(equation, operands)
    if len(operands) != 1 or not (name in _MOVES or name == "convert_element_type"):
        return None
    (role,) = operands
    if role.kind is Kind.ZERO and grown.is_shared:
        return ZERO
    if role.kind not in (Kind.POSITIONS, Kind.FALSE) or _gives_floats(equation):
        return None
    is_narrowed = name == "convert_element_type" and equation.params["new_dtype"].itemsize < 4
    if is_narrowed or (role.column is not None and name != "convert_element_type"):
        return None
    moved = _of_rows(equation, [role], grown, count)
    return (
        dataclasses.replace(role, axis=moved.axis) if moved == Role(Kind.ROWS, moved.axis) else None
    )


def _joined_indices(equation: JaxprEqn, operands: Sequence[Role]) -> Role | None:
    """As in `x[jnp.arange(n), y]`."""
    place = [role.kind for role in operands].index(Kind.POSITIONS)
    positions, widths = operands[place], [atom.aval.shape[-1] for atom in equation.invars]  # type: ignore[attr-defined]
    others = {role.plain() for role in operands if role is not positions}
    if (
        equation.params["dimension"] != _ndim(equation.invars[0]) - 1
        or widths[place] != 1
        or others != {Role(Kind.ROWS, positions.axis)}
    ):
        return None
    return dataclasses.replace(positions, column=sum(widths[:place]))


def _by_position(equation: JaxprEqn, operands: Sequence[Role]) -> Role | None:
    """Indexing by which each row reads, or writes, only itself."""
    if equation.primitive.name not in INDEXING or operands[1].kind is not Kind.POSITIONS:
        return None
    array, indices = operands[0].plain(), operands[1]
    shape = equation.invars[1].aval.shape  # type: ignore[attr-defined]
    if indices.column is None and shape[-1] != 1:
        return None
    axis = indexed_axis(equation, indices.column or 0)
    if axis is None or array != Role(Kind.ROWS, axis):
        return None
    if equation.invars[0].aval.shape[axis] != shape[indices.axis]:  # type: ignore[attr-defined]
        return None
    if equation.primitive.name == "gather":
        result = rule_for("gather")(equation, 1, indices.axis)  # type: ignore[misc]
        return None if result is None else Role(Kind.ROWS, result)
    updates = operands[2].plain()
    is_own = updates.kind is Kind.ROWS and axis_of_indices(equation, updates.axis) == indices.axis
    return array if is_own else None

"""Following the row axis through a traced model.

The model is traced for two numbers of rows, and the two programs are read side by side. An axis
that differs between them runs over the rows, and a number that differs was made from their count.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from .. import _upstream
from .._runtime.devices import without_keys
from .._tracing.jaxprs import (
    AnyJaxpr,
    inner_jaxprs,
    is_literal,
    own_constants,
    scan_layout,
    variables as variables_of,
)
from .._tracing.traced import Traced
from .operations import role_of
from .refusals import users_line
from .roles import SHARED, ZERO, Cause, Kind, Role, coupled, either

CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}
# These parameters only repeat the shapes, which are judged for themselves.
_SHAPES = {"shape", "new_sizes", "limit_indices", "slice_sizes", "sizes", "length"}

Pair = tuple[Any, Any]


class MisalignedError(Exception):
    """The two traces are not the same steps."""


class Follower:
    def __init__(self, counts: tuple[int, int]) -> None:
        self._counts = counts
        self.widest = 1
        """The bytes that one row takes in the largest value."""
        self.shared_bytes = 0
        """The size of the largest shared value that meets the rows."""

    def follow(self, first: Traced, second: Traced) -> list[Role]:
        """The role of each result. The arguments of the traces are rows, or shared."""
        if first.used != second.used or len(first.constants) != len(second.constants):
            raise MisalignedError
        roles = [self._constant(*p) for p in zip(first.constants, second.constants, strict=True)]
        inputs = zip(variables_of(first.jaxpr)[1], variables_of(second.jaxpr)[1], strict=True)
        roles += [self._grown(a.aval, b.aval) for a, b in list(inputs)[len(roles) :]]
        jaxprs = _upstream.spelled_out(first.jaxpr), _upstream.spelled_out(second.jaxpr)
        return self._walk(jaxprs, roles, is_outermost=True)

    def _grown(self, one: Any, other: Any) -> Role:
        """What the shapes alone show."""
        shapes = getattr(one, "shape", ()), getattr(other, "shape", ())
        if len(shapes[0]) != len(shapes[1]):
            raise MisalignedError
        axes = [axis for axis, (a, b) in enumerate(zip(*shapes, strict=True)) if a != b]
        if len(axes) != 1:
            return coupled(Cause.PAIRS) if axes else SHARED
        inner = shapes[0][axes[0]] // self._counts[0]
        if [shape[axes[0]] for shape in shapes] != [inner * count for count in self._counts]:
            return coupled(Cause.ORDER)
        self.widest = max(self.widest, _bytes(one) // self._counts[0])
        return Role(Kind.ROWS, axes[0], inner)

    def _constant(self, one: Any, other: Any) -> Role:
        """What the model computed outside JAX."""
        role = self._grown(one, other)
        if isinstance(one, jax.core.Tracer) or isinstance(other, jax.core.Tracer):
            return coupled(Cause.NUMBER) if role.is_shared and one is not other else role
        if one is other and np.ndim(one):
            return role
        a, b = (
            np.asarray(without_keys(x) if isinstance(x, jax.Array) else x) for x in (one, other)
        )
        if role.is_shared:
            if a.tobytes() != b.tobytes():
                return coupled(Cause.NUMBER)
            return ZERO if a.ndim == 0 and a == 0 else SHARED
        if not role.has_rows:
            return role
        a, b = np.moveaxis(a, role.axis, -1), np.moveaxis(b, role.axis, -1)
        if all((x == a[..., :1]).all() for x in (a, b)):
            return role
        if all((x == x[..., :1]).all() for x in (a, b)):
            return coupled(Cause.NUMBER)
        counts_up = all((x == np.arange(x.shape[-1])).all() for x in (a, b))
        if counts_up and role.inner == 1 and a.dtype.kind in "iu":
            return Role(Kind.POSITIONS, role.axis)
        return coupled(Cause.POSITIONS)

    def _walk(
        self, jaxprs: Pair, operands: Sequence[Role], is_outermost: bool = False
    ) -> list[Role]:
        constants, inputs, outputs = variables_of(jaxprs[0])
        other_constants, other_inputs, other_outputs = variables_of(jaxprs[1])
        held = _pairs(*map(own_constants, jaxprs))
        roles = [*(self._constant(*pair) for pair in held), *operands]
        known = dict(_pairs([*constants, *inputs], roles))
        twins = dict(_pairs([*constants, *inputs], [*other_constants, *other_inputs]))

        def read(one: Any, other: Any) -> Role:
            if is_literal(one) and is_literal(other):
                return self._constant(one.val, other.val)
            if is_literal(one) or twins[one] is not other:
                raise MisalignedError
            return known[one]  # type: ignore[no-any-return]

        for one, other in _pairs(jaxprs[0].eqns, jaxprs[1].eqns):
            if one.primitive is not other.primitive:
                raise MisalignedError
            results = self._apply(one, other, [read(*p) for p in _pairs(one.invars, other.invars)])
            if is_outermost:  # an inner function remembers only where it was first called
                results = [_placed(role, one) for role in results]
            known.update(_pairs(one.outvars, results))
            twins.update(_pairs(one.outvars, other.outvars))
        return [read(*pair) for pair in _pairs(outputs, other_outputs)]

    def _apply(self, one: JaxprEqn, other: JaxprEqn, operands: list[Role]) -> list[Role]:
        name, params = one.primitive.name, one.params
        bodies = _pairs(list(inner_jaxprs(one)), list(inner_jaxprs(other)))
        if name in CALLS:
            return self._walk(bodies[0], operands)
        if name == "scan":
            return self._scan(one, other, operands)
        if name == "while":
            return self._while(one, other, operands)
        if name == "cond":
            ways = [self._walk(pair, operands[1:]) for pair in bodies]
            return _chosen_by(operands[0], [_any_of(roles) for roles in zip(*ways, strict=True)])
        if name == "custom_linear_solve":
            before, own = sum(params["const_lengths"][:2]), params["const_lengths"].solve
            given = [*operands[before : before + own], *operands[sum(params["const_lengths"]) :]]
            return self._walk((params["jaxprs"].solve, other.params["jaxprs"].solve), given)
        if name == "optimization_barrier":
            return operands
        if any(role.has_rows for role in operands):
            met = (atom for atom, role in _pairs(one.invars, operands) if role.is_shared)
            self.shared_bytes = max([self.shared_bytes, *(_bytes(atom.aval) for atom in met)])
        shapes = [self._grown(a.aval, b.aval) for a, b in _pairs(one.outvars, other.outvars)]
        results = [role_of(one, operands, grown, self._counts[0]) for grown in shapes]
        if numbers_of(one) != numbers_of(other):
            return [r if r.kind is Kind.COUPLED else coupled(Cause.NUMBER) for r in results]
        return results

    def _scan(self, one: JaxprEqn, other: JaxprEqn, operands: list[Role]) -> list[Role]:
        fixed, carried = scan_layout(one)
        body = one.params["jaxpr"], other.params["jaxpr"]
        constants, carry = operands[:fixed], operands[fixed : fixed + carried]
        scanned = [role.plain() for role in operands[fixed + carried :]]
        if one.params["length"] != other.params["length"]:
            # It steps through the rows. That is a map, for as long as a step sees only its own.
            mixed = coupled(Cause.ORDER)
            own = [SHARED if role == Role(Kind.ROWS) else _or(role, mixed) for role in scanned]
            seen = [role if role.is_shared else _or(role, mixed) for role in constants]
            results = self._walk(body, [*seen, *[mixed] * carried, *own])[carried:]
            stacked = [Role(Kind.ROWS) if r.is_shared else _or(r, mixed) for r in results]
            return [*[mixed] * carried, *stacked]
        slices = [_shifted(role, -1) for role in scanned]
        carry, rest = self._settled(body, constants, carry, slices)
        return [*carry, *(_shifted(role.plain(), 1) for role in rest)]

    def _while(self, one: JaxprEqn, other: JaxprEqn, operands: list[Role]) -> list[Role]:
        middle = one.params["cond_nconsts"]
        end = middle + one.params["body_nconsts"]
        test, body = ((one.params[key], other.params[key]) for key in ("cond_jaxpr", "body_jaxpr"))
        carry, _ = self._settled(body, operands[middle:end], operands[end:], [])
        (goes_on,) = self._walk(test, [*operands[:middle], *carry])
        if goes_on.plain().kind is Kind.ROWS:  # under `vmap`, where each row stops by itself
            return [either(goes_on, role) for role in carry]
        return _chosen_by(goes_on, carry)

    def _settled(
        self, body: Pair, constants: list[Role], carry: list[Role], rest: list[Role]
    ) -> tuple[list[Role], list[Role]]:
        """The roles of a loop's carry, and of its other results, after any number of steps."""
        while True:
            results = self._walk(body, [*constants, *carry, *rest])
            after = [either(*pair) for pair in zip(carry, results, strict=False)]
            if after == carry:
                return carry, results[len(carry) :]
            carry = after


def _pairs(ones: Sequence[Any], others: Sequence[Any]) -> list[Pair]:
    if len(ones) != len(others):
        raise MisalignedError
    return list(zip(ones, others, strict=True))


def _bytes(shaped: AnyJaxpr) -> int:
    return int(shaped.size * shaped.dtype.itemsize) if hasattr(shaped, "dtype") else 0


def numbers_of(equation: JaxprEqn) -> dict[str, Any]:
    """Its parameters that are numbers, apart from shapes."""

    def is_numeric(value: object) -> bool:
        if isinstance(value, tuple):
            return all(map(is_numeric, value))
        return isinstance(value, int | float | np.number)

    return {k: v for k, v in equation.params.items() if k not in _SHAPES and is_numeric(v)}


def _placed(role: Role, equation: JaxprEqn) -> Role:
    if role.kind is not Kind.COUPLED or role.line:
        return role
    return dataclasses.replace(role, line=users_line(_upstream.frames_of(equation)))


def _or(role: Role, otherwise: Role) -> Role:
    return role if role.kind is Kind.COUPLED else otherwise


def _shifted(role: Role, by: int) -> Role:
    return dataclasses.replace(role, axis=role.axis + by) if role.has_rows else role


def _any_of(roles: Sequence[Role]) -> Role:
    return roles[0] if len(roles) == 1 else either(roles[0], _any_of(roles[1:]))


def _chosen_by(choice: Role, results: list[Role]) -> list[Role]:
    if choice.is_shared:
        return results
    return [_or(choice.plain(), coupled(Cause.STATISTIC))] * len(results)

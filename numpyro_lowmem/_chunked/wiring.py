"""Telling whether two traces of a model differ only in the order of an `einsum`'s products.

JAX chooses that order by the sizes, so it is no sign that the model uses the number of rows.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from .. import _upstream
from .._runtime.devices import without_keys
from .._tracing.digests import array_digest
from .._tracing.jaxprs import AnyJaxpr, inner_jaxprs, is_literal, own_constants, variables
from .._tracing.traced import Traced
from .following import CALLS, numbers_of

_EINSUM = inspect.getsourcefile(inspect.unwrap(jnp.einsum))

Factors = tuple[int, ...]
"""The hashes, in order, of the values that an `einsum` has multiplied. Any other value has one."""


def wiring(traced: Traced, count: int) -> list[Factors]:
    """How each result comes about, in a trace of `count` rows."""
    inputs = [_named("input", number) for number, is_used in enumerate(traced.used) if is_used]
    constants = [_constant(value, count) for value in traced.constants]
    return _walk(_upstream.spelled_out(traced.jaxpr), [*constants, *inputs], count)


def _named(*parts: Any) -> Factors:
    return (hash(parts),)


def _constant(value: Any, count: int) -> Factors:
    if isinstance(value, jax.core.Tracer):
        return _named("tracer", id(value))
    array = np.asarray(without_keys(value) if isinstance(value, jax.Array) else value)
    # One that was made for each row has the same values for any number of them.
    return _named(array_digest(np.unique(array) if count in array.shape else array))


def _walk(jaxpr: AnyJaxpr, operands: Sequence[Factors], count: int) -> list[Factors]:
    constants, inputs, outputs = variables(jaxpr)
    own = [_constant(value, count) for value in own_constants(jaxpr)]
    known = dict(zip([*constants, *inputs], [*own, *operands], strict=True))

    def read(atom: Any) -> Factors:
        return _constant(atom.val, count) if is_literal(atom) else known[atom]

    for equation in jaxpr.eqns:
        results = _apply(equation, list(map(read, equation.invars)), count)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, outputs))


def _apply(equation: JaxprEqn, operands: list[Factors], count: int) -> list[Factors]:
    name, bodies = equation.primitive.name, list(inner_jaxprs(equation))
    if name in CALLS:
        return _walk(bodies[0], operands, count)
    if any(file == _EINSUM for file, _ in _upstream.frames_of(equation)):
        return [tuple(sorted(factor for operand in operands for factor in operand))]
    for body in bodies:
        slots = [_named("slot", number) for number in range(len(variables(body)[1]))]
        operands = [*operands, *_walk(body, slots, count)]
    step = name, *numbers_of(equation).items(), *operands
    return [_named(*step, number) for number in range(len(equation.outvars))]

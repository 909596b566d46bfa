"""Whether two traces, made in this process, compile to the same program.

The key is exact: it has every equation in its order. `dataflow.py` answers the looser question of
whether two processes have traced the same meaning.
"""

import dataclasses
import functools
import types
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro
from jax.extend.core import JaxprEqn

from .. import _upstream
from .digests import array_digest
from .floats import is_float, is_opened
from .jaxprs import AnyJaxpr, inner_jaxprs, is_jaxpr, is_literal, own_constants, variables
from .traced import Constant, Traced

# Closures that nest deeper than this are compared by identity, which at worst compiles again.
_DEEPEST = 8
# The rules for derivatives in these packages depend on nothing that a user can change.
_STEADY_RULES = tuple(str(Path(file).parent) for file in (jax.__file__, numpyro.__file__))
_STEADY_RULES += (str(Path(__file__).parents[1]),)


class _Same:
    """An object in a key, by identity. Holding it keeps its `id` from being reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


class ByValue:
    """An array that is compiled in, as a part of a key.

    JAX may leave such an array where it is, so the program follows a buffer that its owner
    refills. It therefore equals another only while it still has the values that it had.
    """

    def __init__(self, array: Constant) -> None:
        self._array, self._digest = array, array_digest(array)

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ByValue) or self._digest != other._digest:
            return False
        return self._array is other._array or (self._is_intact() and other._is_intact())

    def _is_intact(self) -> bool:
        is_deleted = isinstance(self._array, jax.Array) and self._array.is_deleted()
        return not is_deleted and array_digest(self._array) == self._digest


class _Hashed:
    """A large tuple that is hashed once."""

    def __init__(self, parts: tuple[Hashable, ...]) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hashed) and self._parts == other._parts


# Most of a trace is in the bodies of library functions, which JAX has cached.
_inner_keys: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()


def program_key(traced: Traced, *, any_floats: bool = False) -> Hashable:
    """Equal for two traces that differ only in the values of their `constants`.

    With `any_floats`, they may also differ in the floats that `floats.py` takes out.
    """
    return _key(traced.jaxpr, any_floats), traced.used, traced.structure


def has_own_rules(jaxpr: AnyJaxpr) -> bool:
    """Whether it has a custom derivative that may be the user's. Its key does not show those."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name.startswith("custom_v") or any(map(has_own_rules, inner_jaxprs(equation))):
            return True
        if name == "custom_jvp_call" and not _upstream.source_of(
            equation.params["call_jaxpr"]
        ).startswith(_STEADY_RULES):
            return True
    return False


def _key(jaxpr: AnyJaxpr, any_floats: bool) -> Hashable:
    constants, inputs, outputs = variables(jaxpr)
    numbers = {var: number for number, var in enumerate((*constants, *inputs))}

    def atom_key(atom: Any) -> Hashable:
        if not is_literal(atom):
            return numbers[atom]
        if any_floats and is_float(atom):
            return atom.aval.dtype
        return atom.aval.dtype, _values(atom.val)

    parts: list[Hashable] = [
        tuple(map(ByValue, own_constants(jaxpr))),
        tuple(var.aval for var in inputs),
    ]
    for equation in jaxpr.eqns:
        operands = tuple(map(atom_key, equation.invars))
        parts.append((equation.primitive, operands, _parameters(equation, any_floats)))
        for var in equation.outvars:
            numbers[var] = len(numbers)
    return _Hashed((*parts, tuple(map(atom_key, outputs))))


def _values(literal: Any) -> Hashable:
    if isinstance(literal, int | float):
        return np.asarray(literal).tobytes()
    return ByValue(literal) if literal.shape else array_digest(literal)


def _parameters(equation: JaxprEqn, any_floats: bool) -> Hashable:
    params = equation.params
    if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        # Their rules are new closures in every trace. They matter only where a derivative is yet
        # to be taken, and whoever takes one must check that they cannot have changed.
        return _token(params["call_jaxpr"])
    if equation.primitive.name == "custom_vmap_call":  # its rule only computes the same in a batch
        return _token(params["call"])
    if any_floats and is_opened(equation):
        bodies = params.get("branches") or (params["jaxpr"],)
        others = {name: v for name, v in params.items() if name not in ("branches", "jaxpr")}
        return tuple(_key(body, True) for body in bodies), _token(others)
    return _token(params) if params else None


def _token(value: Any, depth: int = 0) -> Any:
    """What stands for a parameter. A callback is known by its code and by what it closes over."""
    if value is None or type(value) in (int, str):
        return value
    if is_jaxpr(value):
        if value not in _inner_keys:
            _inner_keys[value] = _key(value, False)
        return _inner_keys[value]
    if depth > _DEEPEST:
        return _Same(value)
    if isinstance(value, tuple) or (type(value) is dict and not depth):
        parts = value if isinstance(value, tuple) else (*value, *value.values())
        return type(value), *(_token(part, depth + 1) for part in parts)
    if isinstance(value, types.FunctionType):
        cells = (_contents(cell) for cell in value.__closure__ or ())
        held = (*cells, value.__defaults__, *(value.__kwdefaults__ or {}).items())
        return value.__code__, id(value.__globals__), _token(held, depth + 1)
    if isinstance(value, functools.partial):
        return _token((value.func, value.args, *value.keywords.items()), depth + 1)
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jax."):
        fields = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        return type(value), _token(fields, depth + 1)
    if isinstance(value, np.generic | float):
        return type(value), np.asarray(value).tobytes()
    if isinstance(value, jax.Array) or not _is_hashable(value):
        return _Same(value)
    return type(value), value


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True

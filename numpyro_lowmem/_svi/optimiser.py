"""Tracing an optimiser, again at each call unless nothing in it can have changed.

On a small model, tracing Adam takes a third of a call of `update`. An optimiser that is made of
library functions and plain numbers alone is known by those. Any other, such as one with a schedule
of the user's own, may read a global, and so is traced every time.
"""

import types
from collections.abc import Callable, Hashable
from typing import Any

import jax

from .._runtime.devices import uses_x64
from .._runtime.types import PyTree, Shape
from .._tracing.compiling import ProgramCache
from .._tracing.traced import Traced

_LIBRARIES = ("jax", "numpyro", "optax")
_DEEPEST = 32


class OptimiserTraces:
    """The latest traces of an optimiser's two methods."""

    def __init__(self) -> None:
        self._kept: ProgramCache[Traced] = ProgramCache(2)

    def params(self, optimiser: Any, held: PyTree) -> Traced:
        """`get_params`, as a function of the optimiser's state."""
        return self._trace(optimiser, lambda held: optimiser.get_params(held), held)

    def update(self, optimiser: Any, gradient: PyTree, held: PyTree, loss: Shape) -> Traced:
        """`update`, as a function of a gradient, the optimiser's state and the loss."""
        return self._trace(
            optimiser, lambda g, held, x: optimiser.update(g, held, value=x), gradient, held, loss
        )

    def _trace(self, optimiser: Any, method: Callable[..., PyTree], *examples: PyTree) -> Traced:
        kind = type(optimiser)
        try:
            makeup = _makeup((kind, kind.update, kind.get_params, *vars(optimiser).items()))
        except _MayChange:
            return Traced.of(method, *examples)
        leaves, structure = jax.tree.flatten(examples)
        key = makeup, structure, tuple(map(jax.typeof, leaves)), uses_x64()
        return self._kept.get(key, lambda: Traced.of(method, *examples))


class _MayChange(Exception):
    """The optimiser holds something that could change unseen."""


def _makeup(value: object, depth: int = 0) -> Hashable:
    """Everything that decides what `value` does."""
    if depth > _DEEPEST:  # a function that closes over itself
        raise _MayChange
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if isinstance(value, type) and _is_a_library(value.__module__):
        return value
    if isinstance(value, types.ModuleType) and _is_a_library(value.__name__):
        return value
    if type(value) is tuple or (isinstance(value, tuple) and _is_a_library(type(value).__module__)):
        return type(value), *(_makeup(part, depth + 1) for part in value)
    if isinstance(value, types.FunctionType) and _is_a_library(value.__globals__.get("__name__")):
        try:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # one is not assigned
            raise _MayChange from None
        held = (*cells, value.__defaults__, *(value.__kwdefaults__ or {}).items())
        return value.__code__, _makeup(held, depth + 1)
    raise _MayChange


def _is_a_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES

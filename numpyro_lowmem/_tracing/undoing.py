"""Undoing what a model or a guide does to its own objects in a call that stock would not make.

It may set itself up on its first call, keep an array for the next, or draw from NumPy. The real
call must find it as stock would, and must find no placeholder in it.
"""

import contextlib
import functools
import operator
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from .reach import names_used_by, reachable

Undo = Callable[[], Any]
_Cached: Any = type(functools.cache(len))


@contextlib.contextmanager
def left_as_found(*roots: object) -> Iterator[None]:
    """Restore the attributes, containers, variables and random streams that these reach."""
    undos = [undo for value in reachable(np.random, random, *roots) for undo in _undos(value)]
    try:
        yield
    finally:
        for undo in undos:
            undo()


def _undos(value: Any) -> Iterator[Undo]:
    if isinstance(value, dict):  # the attributes of an object are reached as one
        yield functools.partial(_restore_dict, value, list(value.items()))
    elif isinstance(value, list):
        yield functools.partial(_restore_list, value, list(value))
    elif isinstance(value, types.FunctionType):
        space = value.__globals__
        for name in names_used_by(value) & space.keys():
            yield functools.partial(space.__setitem__, name, space[name])
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                yield functools.partial(setattr, cell, "cell_contents", cell.cell_contents)
    elif isinstance(value, np.random.Generator):
        yield functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif value is np.random or isinstance(value, np.random.RandomState):
        yield functools.partial(value.set_state, value.get_state(legacy=False))
    elif value is random or type(value) is random.Random:
        yield functools.partial(value.setstate, value.getstate())
    elif isinstance(value, _Cached) and not value.cache_info().currsize:
        yield value.cache_clear


def _restore_dict(found: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    if not _are_same(found.values(), [part for _, part in items]):
        found.clear()
        for key, part in items:
            found[key] = part


def _restore_list(found: list[Any], items: list[Any]) -> None:
    if not _are_same(found, items):
        found[:] = items


def _are_same(now: Iterable[Any], before: list[Any]) -> bool:
    parts = list(now)
    return len(parts) == len(before) and all(map(operator.is_, parts, before))

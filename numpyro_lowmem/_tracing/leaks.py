"""Finding the tracers that a traced call leaked into Python objects, and replacing them by values.

A model may memoise an array, and a guide or a kernel sets itself up on its first call. When that
call is traced, the tracers that they keep are returned from the trace, computed and filled in. The
objects are then as an eager first call would have left them, and nothing has to be rolled back.
"""

import collections
import contextlib
import functools
import itertools
import logging
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer

from .. import _upstream
from .._runtime.types import PyTree
from .jaxpr import Traced
from .references import may_hold_data, names_used_by

T = TypeVar("T")
Setter = Callable[[object], object]
Reference = tuple[object, Setter | None]
"""An object that another holds, and a function that replaces it there, if that is possible."""

_LruCache: type = type(functools.cache(len))
_MIN_RECORDS = 1000
_PLAIN = (type(None), int, float, complex, str, bytes, np.generic, np.dtype)
_OPAQUE = (*_PLAIN, np.ndarray, Tracer, types.ModuleType, logging.Logger)


def call_compiled(function: Callable[[], PyTree], *roots: object) -> PyTree:
    """Call a function as one compiled program, and fill in the tracers it leaks into `roots`."""
    tracers: list[Tracer] = []
    others: list[PyTree] = []

    def with_kept() -> PyTree:
        arrays, rest = eqx.partition(function(), lambda leaf: isinstance(leaf, Tracer))
        others.append(rest)
        tracers.extend(leaked_tracers(*roots))
        return arrays, tracers

    arrays, values = _run_compiled(Traced.of(with_kept))
    replace_tracers(roots, tracers, values)
    return eqx.combine(arrays, *others)


def _run_compiled(traced: Traced) -> PyTree:
    """Run a traced function of no arguments. Its constants are passed in, and not compiled in."""
    if not traced.leaf_shapes:
        return traced.shapes
    bare = traced.without_constants()
    return jax.jit(lambda constants: bare.with_constants(constants)())(traced.constants)


def leaked_tracers(*roots: object) -> list[Tracer]:
    """Return the tracers of the current trace that these objects hold, each once.

    Call it at the end of a function that is being traced, and return them from that function.
    """
    return list(filter(_upstream.is_of_current_trace, find_instances(Tracer, *roots)))


def find_instances(kind: type[T], *roots: object) -> list[T]:
    """Return the instances of a class that the roots refer to at any depth, each once."""
    return [part for part in _walk(roots) if issubclass(type(part), kind)]


def replace_tracers(
    roots: Iterable[object], tracers: Sequence[object], values: Sequence[object]
) -> None:
    """Replace each tracer by its value wherever the roots hold it. Tuples are rebuilt."""
    if not tracers:
        return
    # The old objects stay alive in it, so that no other takes the id of one.
    new: dict[int, tuple[object, object]] = {
        id(old): (old, value) for old, value in zip(tracers, values, strict=True)
    }

    def rebuild(old: Any) -> object:
        if id(old) not in new and issubclass(type(old), tuple):
            parts = list(map(rebuild, old))
            is_same = all(a is b for a, b in zip(parts, old, strict=True))
            new[id(old)] = old, old if is_same else tuple.__new__(type(old), parts)
        elif id(old) not in new and type(old) is types.MethodType:
            owner = rebuild(old.__self__)
            new[id(old)] = old, old if owner is old.__self__ else type(old)(old.__func__, owner)
        return new.get(id(old), (old, old))[1]

    for holder in _walk(roots):
        for part, setter in list(_references(holder)):
            if setter is not None and (value := rebuild(part)) is not part:
                setter(value)


def _walk(roots: Iterable[object]) -> list[Any]:
    """Return the roots, and every object that they refer to at any depth."""
    found = {id(root): root for root in roots}
    waiting = list(found.values())
    while waiting:
        for part, _ in _references(waiting.pop()):
            if id(part) not in found:
                found[id(part)] = part
                waiting.append(part)
    return list(found.values())


def _references(value: Any) -> Iterator[Reference]:
    # `isinstance` would ask a proxy for its `__class__`, which runs the user's code.
    kind = type(value)
    if issubclass(kind, _OPAQUE):
        return
    if issubclass(kind, type):
        yield from _class_references(value)
        return
    if issubclass(kind, dict):
        yield from _item_references(dict, value, dict.keys(value), dict.values(value))
    elif issubclass(kind, list | collections.deque):
        base = list if issubclass(kind, list) else collections.deque
        yield from _item_references(base, value, range(len(value)), value)
    elif issubclass(kind, tuple | set | frozenset):
        yield from ((part, None) for part in value if not issubclass(type(part), _PLAIN))
    elif kind is types.FunctionType:
        yield from _function_references(value)
    elif kind is types.MethodType:
        yield from ((value.__self__, None), (value.__func__, None))
    elif issubclass(kind, functools.partial):
        yield from ((value.func, None), (value.keywords, None))
        yield value.args, functools.partial(_set_arguments, value)
    elif kind is property:
        yield value.fget, None
    elif kind is _LruCache and may_hold_data(getattr(value, "__module__", None)):
        for key, result in _upstream.cached_results(value):
            yield result, functools.partial(_upstream.replace_cached_result, value, key)
    elif str(kind.__module__).partition(".")[0] in ("jax", "jaxlib") and not callable(value):
        return  # an array, a jaxpr or a device
    yield from _attribute_references(value)


def _item_references(
    base: Any, container: object, keys: Iterable[object], parts: Collection[object]
) -> Iterator[Reference]:
    if not _is_plain_data(parts):
        for key, part in list(zip(keys, parts, strict=False)):
            yield part, functools.partial(base.__setitem__, container, key)


def _is_plain_data(parts: Collection[Any]) -> bool:
    """Return quickly whether a container holds only scalars, or records of scalars."""
    kinds = set(map(type, parts))
    if len(parts) >= _MIN_RECORDS and (kinds == {dict} or kinds <= {list, tuple}):
        records = map(dict.values, parts) if kinds == {dict} else parts
        kinds = set(map(type, itertools.chain.from_iterable(records)))
    return all(issubclass(kind, _PLAIN) for kind in kinds)


def _attribute_references(value: object) -> Iterator[Reference]:
    kind = type(value)
    yield kind, None
    with contextlib.suppress(AttributeError, TypeError):
        yield object.__getattribute__(value, "__dict__"), None
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            for slot in vars(base).values():
                if type(slot) is types.MemberDescriptorType:
                    with contextlib.suppress(AttributeError):  # not assigned yet
                        yield slot.__get__(value), functools.partial(slot.__set__, value)


def _class_references(kind: type) -> Iterator[Reference]:
    if may_hold_data(kind.__module__):
        yield from ((base, None) for base in kind.__bases__)
        for name, part in list(vars(kind).items()):
            yield part, functools.partial(type.__setattr__, kind, name)


def _function_references(function: types.FunctionType) -> Iterator[Reference]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            yield cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
    yield function.__defaults__, functools.partial(setattr, function, "__defaults__")
    yield function.__kwdefaults__, None
    names = names_used_by(function)
    # A module is searched only for these names, as in `data.cache`. It may be imported inside.
    namespaces, seen = [function.__globals__], set()
    modules: list[object] = [sys.modules.get(name) for name in names]
    while namespaces:
        namespace = namespaces.pop()
        for name in names & namespace.keys():
            modules.append(namespace[name])
            yield namespace[name], functools.partial(namespace.__setitem__, name)
        while modules:
            module = modules.pop()
            if type(module) is types.ModuleType and id(module) not in seen:
                seen.add(id(module))
                namespaces += [vars(module)] if may_hold_data(module.__name__) else []


def _set_arguments(partial: functools.partial[object], args: object) -> None:
    """Change a partial in place, since it may be a root, or a key of some cache."""
    state = partial.func, args, partial.keywords, vars(partial)
    functools.partial.__setstate__(partial, state)  # type: ignore[attr-defined]

"""Finding the objects that a model refers to, without calling it.

`reachable` bounds the size of its data. `UserCode` hashes the user's Python code, for edits that no
trace can show. Those hashes are stored data.
"""

import collections
import contextlib
import dataclasses
import dis
import functools
import hashlib
import math
import numbers
import sys
import types
from collections.abc import Iterator

from numpyro.infer.mcmc import MCMCKernel

from .hashing import closure_variables, direct_references, is_user_module, stable_repr

# Below these, neither rows x rows nor the product of three axes makes an array of over 100 MB.
_LARGE_AXIS = 5000
_LARGE_PRODUCT = _LARGE_AXIS**2
_MAX_OBJECTS = 5000
# The globals of these hold no data of the user's, though their closures and objects may.
_LIBRARIES = {
    *("jax", "jaxlib", "numpy", "numpyro", "numpyro_lowmem", "scipy", "optax", "funsor"),
    *("equinox", "flax", "haiku", "tensorflow_probability", "pymc", "pytensor", "torch"),
    *("pandas", "polars", "pyarrow", "xarray", "dask", "tensorstore", "zarr", "h5py"),
    *("arviz", "matplotlib", "sklearn", "pytest", "_pytest", "IPython"),
}

PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
"""Hashes of code can be compared only where this is the same."""
# These may be installed from a checkout, where nothing else tells them from the user's code.
_UNHASHED_PACKAGES = ("jax", "numpyro", __name__.partition(".")[0])
_MAX_DEPTH = 24
# A longer container is data, which the fingerprint hashes separately.
_MAX_ITEMS = 256
_MAX_FLOATS = 1024


def reachable(*roots: object) -> list[object]:
    """Return the nearest few thousand objects that the roots refer to, each once.

    It follows containers, attributes, closures, defaults, globals and the constants in code.
    """
    found: dict[int, object] = {}
    waiting = collections.deque(roots)
    while waiting and len(found) < _MAX_OBJECTS:
        if id(value := waiting.popleft()) not in found:
            found[id(value)] = value
            waiting += _parts(value)
    return list(found.values())


def may_be_large(*roots: object) -> bool:
    """Return whether the roots reach a large array, or integers that could shape one."""
    found = reachable(*roots)
    sizes = sorted({1, *filter(None, map(_size, found))})
    is_long = len(found) == _MAX_OBJECTS or sizes[-1] >= _LARGE_AXIS
    return is_long or math.prod(sizes[-3:]) >= _LARGE_PRODUCT


def largest_size(*roots: object) -> int:
    """Return the largest array size, container length or integer that the roots reach."""
    return max(map(_size, reachable(*roots)))


def names_used_by(function: types.FunctionType) -> set[str]:
    """Return the globals and attributes that a user's function names, and none for a library's."""
    return set(_names(function.__code__)) if may_hold_data(_defining_module(function)) else set()


def _size(value: object) -> int:
    if isinstance(value, numbers.Integral):
        return max(int(value), 0)
    if isinstance(value, float):  # as in int(1e6)
        return max(int(value), 0) if value.is_integer() else 0
    if isinstance(value, list | tuple | range | dict):
        return len(value)
    shape = _shape(value)
    return 0 if shape is None else math.prod(n for n in shape if isinstance(n, int))


def _shape(value: object) -> tuple[object, ...] | None:
    """Return the shape of an array or a table. A distribution's `shape` is a method."""
    try:
        shape = value.shape if hasattr(type(value), "shape") else None  # type: ignore[attr-defined]
    except Exception:  # a property of the user's, which stock would never have asked for
        return None
    return shape if isinstance(shape, tuple) else None


def _parts(value: object) -> Iterator[object]:
    if isinstance(value, dict | list | tuple):
        if len(value) < _LARGE_AXIS:
            yield from list(value.values() if isinstance(value, dict) else value)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, types.FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, types.CodeType):
        yield from value.co_consts
    elif isinstance(value, type):
        if may_hold_data(value.__module__):
            yield from (part for name, part in vars(value).items() if name != "__firstlineno__")
            yield from value.__bases__
    elif _shape(value) is None and not _is_stdlib_object(value):
        yield from (type(value), getattr(value, "__dict__", None))


def _is_stdlib_object(value: object) -> bool:
    """Recognise a module, a logger, a queue or the like. A callable may wrap a user's function."""
    is_standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    is_record = type(value).__name__.endswith("Namespace")
    return is_standard and not is_record and not callable(value)


def _function_parts(function: types.FunctionType) -> Iterator[object]:
    yield from (value for _, value in closure_variables(function))
    if not may_hold_data(_defining_module(function)):
        return
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    names = sorted(names_used_by(function))
    for value in map(function.__globals__.get, names):
        yield value
        if isinstance(value, types.ModuleType) and may_hold_data(value.__name__):
            yield from map(vars(value).get, names)  # as in `data.X`


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # as in `globals()["cache"]`
            yield constant


def _defining_module(function: types.FunctionType) -> object:
    """Return a function's real module. `functools.wraps` overwrites `__module__`."""
    return function.__globals__.get("__name__")


def may_hold_data(module: object) -> bool:
    """Return whether a module's globals may hold the user's data, given its name.

    Only Python's own modules and well-known libraries are ruled out. Unlike `is_user_code`, this
    admits an installed package, since the user's model and its caches may be in one.
    """
    package = str(module).partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


@dataclasses.dataclass
class UserCode:
    """Hashes of the user's functions that some objects refer to, and of the floats they read."""

    functions: dict[str, str] = dataclasses.field(default_factory=dict)
    """The name of each function, by its `code_hash`."""
    floats: dict[str, str] = dataclasses.field(default_factory=dict)
    """A hash of each float, since it may be private data, by the path that leads to it."""

    @classmethod
    def of(cls, *roots: object) -> "UserCode":
        source, seen = cls(), dict[int, object]()

        def visit(value: object, path: str, depth: int) -> None:
            if isinstance(value, float):
                if len(source.floats) < _MAX_FLOATS:
                    source.floats[path.lstrip(".")] = _short_hash(float(value))
            elif id(value) not in seen and depth < _MAX_DEPTH:
                seen[id(value)] = value
                if isinstance(value, types.FunctionType) and _is_user_defined(value):
                    source.functions[code_hash(value.__code__)] = value.__qualname__
                with contextlib.suppress(Exception):  # an object may refuse to be looked into
                    for name, part in _code_parts(value):
                        visit(part, f"{path}.{name}", depth + 1)

        for root in roots:
            visit(root, "", 0)
        return source

    def edited_functions(self, now: "UserCode") -> list[str]:
        """Return a line for each of these functions that `now` no longer has."""
        lost = (name for digest, name in self.functions.items() if digest not in now.functions)
        return [f"the code of {name} has changed" for name in lost]

    def edited_floats(self, now: "UserCode") -> list[str]:
        """Return a line for each of these floats that has another value in `now`."""
        changed = (name for name, was in self.floats.items() if now.floats.get(name, was) != was)
        return [f"the value of {name} has changed" for name in changed]

    def without(self, other: "UserCode") -> "UserCode":
        """Return a copy without the functions that `other` also has."""
        kept = {digest: x for digest, x in self.functions.items() if digest not in other.functions}
        return UserCode(kept, self.floats)


def _is_user_defined(value: object) -> bool:
    """Return whether a function or a class was written in one of the user's modules."""
    name = str(getattr(value, "__module__", ""))
    module = sys.modules.get(name)
    if module is None or name.partition(".")[0] in _UNHASHED_PACKAGES:
        return False
    if isinstance(value, types.FunctionType) and value.__globals__ is not vars(module):
        return False  # a library's wrapper, which has taken the name of what it wraps
    return name == "__main__" or is_user_module(module)


def _code_parts(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, type):
        for base in filter(_is_user_defined, value.__mro__):
            yield from vars(base).items()
    elif isinstance(value, property | staticmethod | classmethod):
        yield "", value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        if len(value) <= _MAX_ITEMS:
            yield from ((key, part) for key, part in items if isinstance(key, str | int))
    elif isinstance(value, types.FunctionType):
        yield from vars(value).items()
        if _is_user_defined(value):
            yield from (*direct_references(value), *(value.__kwdefaults__ or {}).items())
    elif callable(value) or isinstance(value, MCMCKernel) or _is_user_defined(type(value)):
        yield "__class__", type(value)
        yield from direct_references(value)


def code_hash(code: types.CodeType) -> str:
    """Hash a function's instructions, and not its docstring, its layout or its local names."""

    def operand(instruction: dis.Instruction) -> object:
        if isinstance(instruction.argval, types.CodeType):
            return code_hash(instruction.argval)
        if instruction.opcode in dis.hasconst:
            return stable_repr(code.co_consts[instruction.arg or 0])
        if instruction.opcode in dis.hasname:
            return instruction.argval
        # Where a jump leads depends on the no-ops that the layout of the lines leaves.
        return None if instruction.opcode in dis.hasjrel else instruction.arg

    instructions = (x for x in dis.get_instructions(code) if x.opname != "NOP")
    return _short_hash([(x.opname, operand(x)) for x in instructions])


def _short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]

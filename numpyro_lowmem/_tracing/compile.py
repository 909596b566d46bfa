"""Compiling ahead of the first call, and caching programs by the structure of their traces.

Objects share those programs that hold no data. It also says whether threads may share a program.
"""

import collections
import contextlib
import dataclasses
import functools
import threading
import types
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.extend.core import JaxprEqn, Literal
from jax.stages import Compiled

from .. import _upstream
from .._runtime.devices import default_device
from .._runtime.signals import require_not_forked
from .._runtime.types import Device, PyTree, Shape
from .hashing import array_digest, closure_variables
from .jaxpr import (
    AnyJaxpr,
    Atom,
    Constant,
    JaxprStats,
    Traced,
    aval_of,
    is_float_literal,
    is_jaxpr,
    iter_equations,
    lifts_inner_floats,
    own_constants,
    variables,
)

Program = TypeVar("Program")

# A fit has up to four programs: its start, its loop, and those for its rounding and fingerprint.
_SHARED_PROGRAMS = 12
# A compiled-in JAX array up to this size is taken for a library's table.
_MAX_TABLE_BYTES = 1024
# No object of these packages that is found in a key refers to a user's data.
_PLAIN_PACKAGES = ("builtins", "jax", "jaxlib", "numpy")
# Closures that nest deeper than this are compared by identity, which at worst compiles again.
_MAX_DEPTH = 8
# The derivative rules in these packages depend on nothing that a user can change.
_LIBRARY_PATHS = tuple(
    str(Path(file).parent) for file in (jax.__file__, numpyro.__file__, _upstream.__file__)
)

_caches: "weakref.WeakKeyDictionary[object, ProgramCache[Any]]" = weakref.WeakKeyDictionary()
# Most of a trace is in the bodies of library functions, which JAX has cached.
_body_keys: weakref.WeakKeyDictionary[AnyJaxpr, Hashable] = weakref.WeakKeyDictionary()
_factorising = threading.RLock()
_editing_caches = threading.RLock()


def compile_for(
    function: Callable[..., PyTree],
    *examples: PyTree,
    donate: int | None = None,
    level: int | None = None,
) -> Compiled:
    """Compile a function for arrays like `examples`, which may be only shapes.

    :param donate: the position of an argument whose memory the results may take over.
    :param level: LLVM's optimisation level. 0 suits a function that is called only a few times.
    """
    require_not_forked("JAX")
    settings: dict[str, Any] = {} if level is None else {"xla_backend_optimization_level": level}
    # With `keep_unused`, JAX 0.12 would keep the program and its constants for ever.
    jitted = jax.jit(function, donate_argnums=() if donate is None else donate)
    return jitted.lower(*examples).compile(settings)


def compile_traced(
    traced: Traced,
    *examples: PyTree,
    name: str,
    cache: "ProgramCache[Compiled]",
    quick: bool = False,
) -> Callable[..., PyTree]:
    """Compile a traced function for arguments like `examples`, with its constants passed in.

    So one program serves all data of a shape. It is kept in `cache`, and shared if it can be.
    """
    bare, constants = traced.without_constants(), traced.constants

    def function(constants: list[Constant], *arguments: PyTree) -> PyTree:
        return bare.with_constants(constants)(*arguments)

    def build() -> Compiled:
        return compile_for(function, constants, *examples, level=0 if quick else None)

    function.__name__ = name
    if _upstream.is_tracing() or _upstream.runs_eagerly():
        return functools.partial(jax.jit(function), constants)
    leaves, structure = jax.tree.flatten((constants, examples))
    key = program_key(traced), structure, *map(argument_key, leaves), quick
    return functools.partial(cache.get(key, lambda: shared_program(key, build)), constants)


def argument_key(value: Constant | float) -> Hashable:
    """Return all that a program depends on of an argument: its type, and where it is."""
    is_placed = not isinstance(value, jax.core.Tracer) and getattr(value, "committed", False)
    return jax.typeof(value), getattr(value, "sharding", None) if is_placed else None


def zeros_for(
    compiled: Compiled, position: int, shapes: list[Shape]
) -> Callable[[], list[jax.Array]]:
    """Return a function that makes zeros for an argument of `compiled`, with its sharding."""

    def zeros() -> list[jax.Array]:
        return [jnp.zeros(shape.shape, shape.dtype) for shape in shapes]

    return jax.jit(zeros, out_shardings=compiled.input_shardings[0][position]).lower().compile()


def shapes_on(device: Device | None, tree: PyTree) -> PyTree:
    """Return the shapes of a pytree's arrays, placed on `device` for compiling."""
    with jax.ensure_compile_time_eval():  # a forecast compiles inside a trace
        sharding = device and jax.device_put(0, device).sharding
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


class ProgramCache(Generic[Program]):
    """An LRU cache of compiled programs. Most belong to one object, and die with it.

    Models are traced afresh at every call, so that they see every change. The key is the structure
    of that trace, and only the compilation is saved.
    """

    def __init__(self, capacity: int = 1) -> None:
        self._capacity = capacity
        self._programs: collections.OrderedDict[Hashable, Program] = collections.OrderedDict()

    def get(
        self,
        key: Hashable,
        build: Callable[[], Program],
        serves: Callable[[Program], bool] = lambda program: True,
    ) -> Program:
        """Return the cached program for `key` if it `serves`, and otherwise build one."""
        # These change what a trace is compiled to, and not the trace.
        partitionable = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
        key = (key, partitionable, default_device())
        with _editing_caches:
            if (program := self._programs.pop(key, None)) is not None and serves(program):
                self._programs[key] = program
                return program
            del program
            self._make_room()  # first, so as not to hold both
        program = build()
        with _editing_caches:
            if serves(program):
                self._make_room()
                self._programs[key] = program
        return program

    def _make_room(self) -> None:
        while len(self._programs) >= self._capacity:
            self._programs.popitem(last=False)


_shared: ProgramCache[Any] = ProgramCache(_SHARED_PROGRAMS)


def shared_program(
    key: Hashable,
    build: Callable[[], Program],
    serves: Callable[[Program], bool] = lambda program: True,
) -> Program:
    """Return a program from the cache of the whole process, as `ProgramCache.get` does.

    That cache keeps no data alive: a program whose key holds an array, a callback or any other
    object of the user's is built, and not kept.
    """
    return _shared.get(key, build, serves) if _is_plain(key) else build()


def _is_plain(key: object) -> bool:
    if isinstance(key, tuple):
        return all(map(_is_plain, key))
    if isinstance(key, _HashedTuple):
        return key.is_plain
    if isinstance(key, ByValue):
        return key.is_table
    if isinstance(key, types.CodeType):
        return key.co_filename.startswith(_LIBRARY_PATHS)
    package = str(getattr(key, "__module__", type(key).__module__)).partition(".")[0]
    is_definition = isinstance(key, type | types.FunctionType)
    return package in _PLAIN_PACKAGES or (is_definition and package == "numpyro_lowmem")


def cache_of(owner: object) -> ProgramCache[Any]:
    """Return the cache for a user's object, such as the model of a `log_likelihood` call."""
    try:
        return _caches.setdefault(owner, ProgramCache())
    except TypeError:  # it cannot be hashed, or weakly referenced
        return ProgramCache()


class _ByIdentity:
    """An object in a key, compared by identity. Holding it keeps its `id` from being reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self.value is other.value


class ByValue:
    """A compiled-in array in a key, compared by its values.

    JAX may share such an array's buffer, so the program sees it when its owner refills it. The key
    therefore equals another only while the array still has its original values.
    """

    def __init__(self, array: Constant) -> None:
        self._array, self._digest = array, array_digest(array)

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ByValue) or self._digest != other._digest:
            return False
        return self._array is other._array or (self._is_intact() and other._is_intact())

    @property
    def is_table(self) -> bool:
        # A NumPy array, however small, may be a view that holds all of the data.
        return isinstance(self._array, jax.Array) and self._array.nbytes <= _MAX_TABLE_BYTES

    def _is_intact(self) -> bool:
        is_deleted = isinstance(self._array, jax.Array) and self._array.is_deleted()
        return not is_deleted and array_digest(self._array) == self._digest


class _HashedTuple:
    """A large tuple that is hashed once."""

    def __init__(self, parts: tuple[object, ...]) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _HashedTuple) and self._parts == other._parts

    @functools.cached_property
    def is_plain(self) -> bool:
        return _is_plain(self._parts)


def program_key(traced: Traced, *, any_floats: bool = False) -> Hashable:
    """Return a key that is equal for two traces which differ only in their `constants`' values.

    With `any_floats`, they may also differ in the scalars of `scalar_floats`. The key has every
    equation in order, and holds only in this process. `hashing.dataflow` compares across processes.
    """
    return _jaxpr_key(traced.jaxpr, any_floats), traced.used, traced.structure


def has_custom_derivatives(jaxpr: AnyJaxpr) -> bool:
    """Return whether a jaxpr has a custom derivative that may be the user's. Keys omit those."""

    def is_users(equation: JaxprEqn) -> bool:
        if equation.primitive.name != "custom_jvp_call":
            return equation.primitive.name.startswith("custom_v")
        return not _upstream.source_file(equation.params["call_jaxpr"]).startswith(_LIBRARY_PATHS)

    return any(map(is_users, iter_equations(jaxpr.eqns)))


def _jaxpr_key(jaxpr: AnyJaxpr, any_floats: bool) -> Hashable:
    constants, inputs, outputs = variables(jaxpr)
    numbers = {var: number for number, var in enumerate((*constants, *inputs))}

    def atom_key(atom: Atom) -> Hashable:
        if not isinstance(atom, Literal):
            return numbers[atom]
        if any_floats and is_float_literal(atom):
            return aval_of(atom).dtype
        return aval_of(atom).dtype, _literal_key(atom.val)

    parts: list[object] = [
        tuple(map(ByValue, own_constants(jaxpr))),
        tuple(var.aval for var in inputs),
    ]
    for equation in jaxpr.eqns:
        operands = tuple(map(atom_key, equation.invars))
        parts.append((equation.primitive, operands, _params_key(equation, any_floats)))
        for var in equation.outvars:
            numbers[var] = len(numbers)
    return _HashedTuple((*parts, tuple(map(atom_key, outputs))))


def _literal_key(literal: Constant | float) -> Hashable:
    if isinstance(literal, int | float):
        return np.asarray(literal).tobytes()
    return ByValue(literal) if literal.shape else array_digest(literal)


def _params_key(equation: JaxprEqn, any_floats: bool) -> object:
    params = equation.params
    if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        # Their rules are new closures in every trace. They matter only where a derivative is yet
        # to be taken, and whoever takes one must check that they cannot have changed.
        return _value_key(params["call_jaxpr"])
    if equation.primitive.name == "custom_vmap_call":  # its rule only computes the same in a batch
        return _value_key(params["call"])
    if any_floats and lifts_inner_floats(equation):
        bodies = params.get("branches") or (params["jaxpr"],)
        others = {name: v for name, v in params.items() if name not in ("branches", "jaxpr")}
        return tuple(_jaxpr_key(body, True) for body in bodies), _value_key(others)
    return _value_key(params) if params else None


def _value_key(value: object, depth: int = 0) -> object:
    """Return the key of a parameter. A callback's is its code and its closure."""
    if value is None or type(value) in (int, str):
        return value
    if is_jaxpr(value):
        if value not in _body_keys:
            _body_keys[value] = _jaxpr_key(value, False)
        return _body_keys[value]
    if depth > _MAX_DEPTH:
        return _ByIdentity(value)
    if isinstance(value, tuple):
        return type(value), *(_value_key(part, depth + 1) for part in value)
    if type(value) is dict and not depth:
        return dict, *(_value_key(part, 1) for part in (*value, *value.values()))
    if isinstance(value, types.FunctionType):
        cells = (part for variable in closure_variables(value) for part in variable)
        held = (*cells, value.__defaults__, *(value.__kwdefaults__ or {}).items())
        return value.__code__, id(value.__globals__), _value_key(held, depth + 1)
    if isinstance(value, functools.partial):
        return _value_key((value.func, value.args, *value.keywords.items()), depth + 1)
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jax."):
        fields = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        return type(value), _value_key(fields, depth + 1)
    if isinstance(value, np.generic | float):
        return type(value), np.asarray(value).tobytes()
    if isinstance(value, jax.Array) or not _is_hashable(value):
        return _ByIdentity(value)
    return type(value), value


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _can_deadlock(stats: JaxprStats) -> bool:
    """Return whether two concurrent calls of a program can wait for each other for ever.

    A factorisation of a batch blocks one of XLA's threads until the others have done its parts.
    """
    return stats.decomposes_batches and jax.__version_info__ < (0, 12)


def thread_unsafe_reason(stats: JaxprStats) -> str | None:
    """Return the reason to run a program in only one thread, or `None`."""
    if stats.calls_python:
        return (
            "the model calls back into Python (as pure_callback, jax.debug.callback and "
            "equinox.error_if do), and that code may not be safe in several threads"
        )
    if _can_deadlock(stats):
        return (
            "the model factorises batches of matrices, and before JAX 0.12 two threads that do "
            "so at once can wait for each other for ever"
        )
    return None


def deadlock_guard(stats: JaxprStats) -> contextlib.AbstractContextManager[object]:
    """Return a lock to hold until a call of the program has finished, if it can deadlock.

    The whole process shares it, since an executor's or Dask's threads are not ours to limit.
    """
    return _factorising if _can_deadlock(stats) else contextlib.nullcontext()

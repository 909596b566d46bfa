"""Compiling ahead of the first call, and keeping what was compiled for as long as it is of use."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.extend.core import JaxprEqn
from jax.stages import Compiled, Lowered

from .. import _upstream
from .._runtime.budget import release_freed_memory
from .._runtime.devices import default_device, is_key
from .._runtime.options import MiB
from .._runtime.signals import require_own_threads
from .._runtime.types import Arguments, Device, Model, PyTree, Shape
from .hashing import array_digest
from .jaxpr import (
    AnyJaxpr,
    Constant,
    JaxprStats,
    Traced,
    aval_of,
    inner_jaxprs,
    is_float,
    is_jaxpr,
    is_literal,
    is_opened,
    own_constants,
    variables,
)

Program = TypeVar("Program")

AT_ONCE_BYTES = 150 * MiB
"""About what a second compilation takes beside the first."""


def compile_for(
    function: Callable[..., PyTree],
    *examples: PyTree,
    donate: int | None = None,
    quick: bool = False,
) -> Compiled:
    """Compile a function for arrays like `examples`, which may be only shapes.

    :param donate: the position of an argument whose memory the results may take over.
    :param quick: for a function that is called only a few times, spend less on optimising it.
    """
    settings: dict[str, Any] = {"xla_backend_optimization_level": 0} if quick else {}
    return _lower(function, examples, donate).compile(settings)


def compile_for_each(
    function: Callable[..., PyTree],
    calls: Sequence[Sequence[PyTree]],
    *,
    donate: int | None,
    at_once: bool,
) -> list[Compiled]:
    """`compile_for` the examples of several calls.

    `at_once` saves a second or so, and takes `AT_ONCE_BYTES` more.
    """
    *others, last = calls
    with ThreadPoolExecutor(thread_name_prefix="lowmem-compiler") as pool:
        pending = []
        for examples in others:  # NumPyro's handlers are global, so only this thread traces
            pending.append(pool.submit(_lower(function, examples, donate).compile))
            if not at_once:
                wait(pending)
                release_freed_memory()
        compiled = compile_for(function, *last, donate=donate)
        return [*(future.result() for future in pending), compiled]


def _lower(
    function: Callable[..., PyTree], examples: Sequence[PyTree], donate: int | None
) -> Lowered:
    require_own_threads("JAX")
    # With `keep_unused`, JAX 0.12 would keep the program and its constants for ever.
    return jax.jit(function, donate_argnums=() if donate is None else donate).lower(*examples)


def zeros_for(compiled: Compiled, position: int, shapes: list[Shape]) -> Callable[[], list[Any]]:
    """A function that makes zeros for an argument of a compiled function, where it wants them."""

    def zeros() -> list[jax.Array]:
        return [jnp.zeros(shape.shape, shape.dtype) for shape in shapes]

    return jax.jit(zeros, out_shardings=compiled.input_shardings[0][position]).lower().compile()


def shapes_on(device: Device | None, tree: PyTree) -> PyTree:
    """The shapes of a pytree's arrays, for compiling a function that runs on `device`."""
    with jax.ensure_compile_time_eval():  # a forecast compiles inside a trace
        sharding = device and jax.device_put(0, device).sharding
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


class ProgramCache(Generic[Program]):
    """The compiled programs that one object has used most recently. They go when it goes.

    Models are traced afresh at every call, so that they see whatever has changed. The key is the
    identity of that trace, and only compiling is saved.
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
        """The program for `key`. It is built unless there is one that `serves`."""
        # These change what a trace is compiled to, and not the trace.
        partitionable = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
        key = (key, partitionable, default_device())
        if key not in self._programs or not serves(self._programs[key]):
            self._programs.pop(key, None)
            while len(self._programs) >= self._capacity:  # first, so as not to hold both
                self._programs.popitem(last=False)
            self._programs[key] = build()
        self._programs.move_to_end(key)
        return self._programs[key]


_by_owner: weakref.WeakKeyDictionary[Any, ProgramCache[Any]] = weakref.WeakKeyDictionary()


def cache_of(owner: object) -> ProgramCache[Any]:
    """The cache of an object that is not ours, such as the model of a `log_likelihood` call."""
    try:
        return _by_owner.setdefault(owner, ProgramCache())
    except TypeError:  # it cannot be hashed, or weakly referenced
        return ProgramCache()


# Whether two traces, made in this process, compile to the same program.
#
# The key is exact: it has every equation in its order. `dataflow.py` answers the looser question of
# whether two processes have traced the same meaning.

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
            return aval_of(atom).dtype
        return aval_of(atom).dtype, _values(atom.val)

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


def split_arguments(
    call: Arguments, traced: bool
) -> tuple[list[jax.Array], Callable[[Sequence[Any]], Arguments]]:
    """The arrays to pass to a compiled function, and what makes the whole call of them again.

    With `traced` they are the numbers and the arrays, and otherwise none.
    """
    if traced and _can_flatten(call):
        numeric, fixed = eqx.partition(call, _is_numeric)
        leaves, structure = jax.tree.flatten(numeric)

        def join(arrays: Sequence[Any]) -> Arguments:
            return eqx.combine(jax.tree.unflatten(structure, arrays), fixed)

        return jax.device_put(leaves), join  # NumPy would be copied to the device on every call
    return [], lambda _: call  # rebuilding it would sort the keys of its dicts


def _can_flatten(call: Arguments) -> bool:
    try:
        jax.tree.structure(call)
    except (TypeError, ValueError):  # a dict whose keys cannot be sorted
        return False
    return True


def _is_numeric(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufcV"
    return isinstance(leaf, jax.Array | int | float | complex)


def checked_call(model: Model | None, args: Any, kwargs: Any) -> Arguments:
    """`model_args` and `model_kwargs`, or an error that names them if they do not fit the model."""
    if not isinstance(args, tuple | list):
        raise TypeError("model_args must be a tuple. For one argument, write model_args=(data,).")
    call = Arguments(tuple(args), dict(kwargs or {}))
    if inspect.isfunction(model):
        try:
            inspect.signature(model, follow_wrapped=False).bind(*call.args, **call.kwargs)
        except TypeError as error:
            raise TypeError(
                f"The model cannot be called with these model_args and model_kwargs: {error}. "
                "Pass what was given to `run`."
            ) from None
    return call


def require_model_arguments(model: Model | None, call: Arguments) -> None:
    """Check the arguments of `forecast`. The usual slip is to call it as `run` is called."""
    args, kwargs = call
    if not inspect.isfunction(model):
        return
    first = next(iter(inspect.signature(model).parameters), "")
    if args and is_key(args[0]) and "key" not in first and "rng" not in first:
        raise TypeError("forecast takes the model's arguments alone. Leave out the key.")
    signature = inspect.signature(model, follow_wrapped=False)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"forecast takes the model's arguments alone, and these do not fit it: {error}. "
            f"Call it as you would call {model.__name__}({', '.join(signature.parameters)})."
        ) from None


_factorising = threading.RLock()


def can_deadlock(census: JaxprStats) -> bool:
    """Whether two calls of the program at once can wait for each other for ever.

    A factorisation of a batch blocks one of XLA's threads until the others have done its parts.
    """
    return census.decomposes_batches and jax.__version_info__ < (0, 12)


def why_not_in_threads(census: JaxprStats) -> str | None:
    """The reason, if there is one, to run the program in only one thread."""
    if census.calls_python:
        return (
            "the model calls back into Python (as pure_callback, jax.debug.callback and "
            "equinox.error_if do), and that code may not be safe in several threads"
        )
    if can_deadlock(census):
        return (
            "the model factorises batches of matrices, and before JAX 0.12 two threads that do "
            "so at once can wait for each other for ever"
        )
    return None


def deadlock_guard(census: JaxprStats) -> contextlib.AbstractContextManager[object]:
    """Return a lock to hold until a call of the program has finished, if it can deadlock.

    The whole process shares it, since an executor's or Dask's threads are not ours to limit.
    """
    return _factorising if can_deadlock(census) else contextlib.nullcontext()

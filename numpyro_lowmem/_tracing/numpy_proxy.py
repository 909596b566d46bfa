"""Stopping NumPy's work on a model's arguments from exhausting memory during an estimate.

A trace makes no JAX array, but NumPy computes for real, and the system may end a process sooner
than refuse it memory. Values are never faked, since the model may keep them.
"""

import collections
import contextlib
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._runtime.budget import available_memory
from .._runtime.devices import is_narrowed
from .._runtime.options import MiB, using
from .._runtime.types import Arguments
from .leaks import find_instances, replace_tracers
from .liveness import ArraySize

T = TypeVar("T")
_Container: TypeAlias = Collection[object]
"""A dict, a list or a tuple among a model's arguments."""


class _ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


# A smaller array cannot give a large result by itself. A longer list holds numbers, not arrays.
_MIN_ELEMENTS = 1000
# JAX narrows a copy of 64-bit data as it traces. From this size on, it is given a tracer instead.
_WIDE_BYTES = 32 * MiB
_SMALL_BYTES = 16 * MiB
# NumPy's functions, other than ufuncs, whose result can be far larger than their operands.
_EXPANDING = (np.outer, np.dot, np.einsum, np.where, np.kron)
_KEYED = (dict, set, collections.defaultdict, collections.OrderedDict)

_checks_sizes: ContextVar[bool] = ContextVar("checks_sizes", default=False)
_known_by_id: list["NumpyProxy"] = []
"""Views under whose `id` a model has memoised something. No other array may get that `id`."""


class ArrayTooLarge(MemoryError):
    """A result that cannot fit. Like NumPy's `MemoryError`, it has a `shape` and a `dtype`."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        super().__init__(shape, dtype)
        self.shape, self.dtype = shape, dtype


class NumpyProxy(np.ndarray):
    """A view of data, on which an operation raises if its result cannot fit."""

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object
    ) -> object:
        inputs, kwargs = _unwrap((inputs, kwargs))
        if not kwargs and not any(isinstance(x, jax.Array) for x in inputs):
            _require_memory(_ufunc_result_type(ufunc, method, inputs))
        return _as_proxy(getattr(ufunc, method)(*inputs, **kwargs))

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Iterable[type],
        args: Any,
        kwargs: Mapping[str, object],
    ) -> object:
        if function not in _EXPANDING or kwargs or len(args) == 1:
            return super().__array_function__(function, types, args, kwargs)
        args = _unwrap(args)
        _require_memory(_function_result_type(function, args))
        return _as_proxy(function(*args))


class ProxiedArguments:
    """A model's arguments, with a `NumpyProxy` view of each NumPy array. None is read or copied."""

    def __init__(self, call: Arguments) -> None:
        self._views: dict[int, NumpyProxy] = {}
        self._originals: dict[int, np.ndarray] = {}
        self._copies: list[tuple[Any, Any, list[object]]] = []
        self.call = Arguments(*_map_arrays(self._view, tuple(call), self._record_copy))
        self.wide = [view for view in self._views.values() if _is_large_and_wide(view)]
        """The views of which JAX would make a large copy."""

    def originals(self, views: Sequence[NumpyProxy]) -> list[np.ndarray]:
        """Return the array behind each view."""
        return [self._originals.get(id(view), np.asarray(view)) for view in views]

    def write_back(self) -> None:
        """Repeat the model's writes to a copied dict or list on the caller's original."""
        for original, copied, before in self._copies:
            if not _are_same(_parts(copied), before):
                original.clear()
                (original.update if type(original) is dict else original.extend)(copied)

    @contextlib.contextmanager
    def checking_sizes(self, roots: Sequence[object]) -> Iterator[None]:
        """Check results inside the block. Then turn views that the roots keep into plain arrays."""
        try:
            with using(_checks_sizes, True):
                yield
        finally:
            if self._views:
                self._unwrap_leaked(roots)

    def _unwrap_leaked(self, roots: Sequence[object]) -> None:
        objects = find_instances(object, *roots)
        kept = [x for x in objects if type(x) is NumpyProxy]
        replace_tracers(roots, kept, self.originals(kept))
        containers: Iterator[Any] = (x for x in objects if type(x) in _KEYED)
        keys = (
            key if type(key) is tuple else [key] for container in containers for key in container
        )
        numbers = {part for key in keys for part in key if type(part) is int}
        _known_by_id.extend(view for view in self._views.values() if id(view) in numbers)

    def _record_copy(self, original: _Container, copied: _Container) -> None:
        self._copies.append((original, copied, _parts(copied)))

    def _view(self, array: np.ndarray) -> np.ndarray:
        is_data = type(array) in (np.ndarray, np.memmap) and array.dtype.kind in "biufc"
        if not is_data or array.size < _MIN_ELEMENTS:
            return array
        view = self._views.setdefault(id(array), array.view(NumpyProxy))
        self._originals[id(view)] = array
        return view


def _is_large_and_wide(array: np.ndarray) -> bool:
    return array.nbytes >= _WIDE_BYTES and is_narrowed(array.dtype)


def _require_memory(result: _ArrayType | None) -> None:
    if result is None:
        return
    nbytes = ArraySize.of(result).nbytes
    # JAX will copy the result, so it must fit twice.
    if _checks_sizes.get() and nbytes > _SMALL_BYTES and 2 * nbytes > available_memory():
        raise ArrayTooLarge(result.shape, result.dtype)


def _ufunc_result_type(ufunc: np.ufunc, method: str, inputs: Sequence[Any]) -> _ArrayType | None:
    """Return the shape and the dtype of a result that can be larger than the operands."""
    if ufunc is np.matmul and method == "__call__":
        return _function_result_type(ufunc, inputs)
    if ufunc.signature is not None or ufunc.nout != 1 or method not in ("__call__", "outer"):
        return None
    shapes = list(map(np.shape, inputs))
    shape = sum(shapes, ()) if method == "outer" else np.broadcast_shapes(*shapes)
    empty = (np.empty(0, np.asarray(x).dtype) if np.ndim(x) else x for x in inputs)
    return _ArrayType(shape, np.asarray(ufunc(*empty)).dtype)


def _function_result_type(
    function: Callable[..., object], args: Sequence[object]
) -> _ArrayType | None:
    """Infer a result's type by JAX's function of that name. `None` if JAX rejects the call."""
    arrays = {n: x for n, x in enumerate(args) if isinstance(x, np.ndarray)}

    def in_jax(given: dict[int, jax.Array]) -> jax.Array:
        return getattr(jnp, function.__name__)(*(given.get(n, x) for n, x in enumerate(args)))

    shapes = {n: jax.ShapeDtypeStruct(x.shape, "float32") for n, x in arrays.items()}
    try:
        shape = jax.eval_shape(in_jax, shapes).shape
        return _ArrayType(shape, np.result_type(*arrays.values()))
    except (TypeError, ValueError):
        return None


def _as_proxy(value: object) -> object:
    return value.view(NumpyProxy) if type(value) is np.ndarray and _checks_sizes.get() else value


def _unwrap(tree: T) -> T:
    return _map_arrays(lambda x: x.view(np.ndarray) if isinstance(x, NumpyProxy) else x, tree)


def _map_arrays(
    function: Callable[[np.ndarray], np.ndarray],
    value: Any,
    on_copy: Callable[[_Container, _Container], None] = lambda original, copied: None,
) -> Any:
    """Map the arrays in plain containers. One in which nothing changes stays the same object.

    JAX's own map would sort the keys of a dict, whose order a model may follow.
    """
    if isinstance(value, np.ndarray):
        return function(value)
    is_named = isinstance(value, tuple) and hasattr(value, "_make")
    if not (type(value) in (dict, list, tuple) or is_named) or len(value) >= _MIN_ELEMENTS:
        return value
    parts = [_map_arrays(function, part, on_copy) for part in _parts(value)]
    if _are_same(parts, _parts(value)):
        return value
    if isinstance(value, tuple):
        return tuple.__new__(type(value), parts)
    copied = dict(zip(value, parts, strict=True)) if type(value) is dict else parts
    on_copy(value, copied)
    return copied


def _parts(container: _Container) -> list[object]:
    return list(container.values() if type(container) is dict else container)


def _are_same(one: list[object], other: list[object]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))

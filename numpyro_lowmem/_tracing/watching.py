"""Keeping NumPy's arithmetic on a model's data from making large arrays in a dry run."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from .._runtime.types import Arguments
from .dry_run import DryRun, ufunc_result
from .liveness import Value

# Smaller arrays make nothing large of themselves, and longer lists hold numbers and not arrays.
_LEAST_ELEMENTS = 1000
# NumPy's functions, other than ufuncs, whose result can be far larger than their operands.
_GROWING = (np.outer, np.dot, np.einsum, np.where, np.kron)

_watch: ContextVar[tuple[DryRun, int] | None] = ContextVar("watched_by", default=None)
"""The dry run, and the bytes of the largest result that NumPy may compute in it."""


class Watched(np.ndarray):
    """A view of data. During a dry run, a result that is too large is a placeholder."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, jax.core.Tracer) for x in inputs):
            return NotImplemented
        inputs, kwargs = _plain((inputs, kwargs))
        result = None if kwargs else ufunc_result(ufunc, method, inputs)
        return _unless_large(result, lambda: getattr(ufunc, method)(*inputs, **kwargs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in _GROWING or kwargs or len(args) == 1:
            return super().__array_function__(function, types, args, kwargs)
        args = _plain(args)
        result = jax.eval_shape(lambda: getattr(jax.numpy, function.__name__)(*args))
        return _unless_large(result, lambda: function(*args))


@contextlib.contextmanager
def watching(run: DryRun, most_bytes: int) -> Iterator[None]:
    """Have a result of NumPy's that is larger than `most_bytes` be a placeholder of `run`."""
    token = _watch.set((run, most_bytes))
    try:
        yield
    finally:
        _watch.reset(token)


def watched(call: Arguments) -> Arguments:
    """The call, with a `Watched` view of each of its NumPy arrays. None is read or copied."""
    if (watch := _watch.get()) is None:
        return call
    run, most_bytes = watch

    def view(array: np.ndarray) -> Any:
        is_data = type(array) in (np.ndarray, np.memmap) and array.dtype.kind in "biufc"
        if not is_data or array.size < _LEAST_ELEMENTS:
            return array
        # JAX would narrow a copy of it before the dry run could step in.
        is_narrowed = jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype
        if is_narrowed and array.nbytes > most_bytes:
            return run.on_host(array, is_new=False)
        return array.view(Watched)

    return Arguments(*_map_arrays(view, tuple(call)))


def _unless_large(result: Any, compute: Callable[[], Any]) -> Any:
    watch = _watch.get()
    if watch is None:  # the model has kept this view for later
        return compute()
    run, most_bytes = watch
    if Value.of(result).nbytes > most_bytes and result.dtype.kind in "biufc":
        return run.on_host(result)
    value = compute()
    return value.view(Watched) if type(value) is np.ndarray else value


def _plain(tree: Any) -> Any:
    return _map_arrays(lambda x: x.view(np.ndarray) if isinstance(x, Watched) else x, tree)


def _map_arrays(function: Callable[[np.ndarray], Any], value: Any) -> Any:
    """JAX's own map would sort the keys of a dict, whose order a model may follow."""
    if isinstance(value, np.ndarray):
        return function(value)
    if type(value) is dict:
        return {key: _map_arrays(function, part) for key, part in value.items()}
    if type(value) in (list, tuple) and len(value) < _LEAST_ELEMENTS:
        return type(value)(_map_arrays(function, part) for part in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_map_arrays(function, part) for part in value)
    return value

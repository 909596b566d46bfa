"""Reading rows from arrays on disk: memory maps, TensorStore, Zarr, HDF5 and Parquet columns."""

import mmap
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol, TypeAlias, TypeVar

import jax
import numpy as np

T = TypeVar("T")
_MapLayout: TypeAlias = tuple[tuple[int, ...], np.dtype, int, tuple[int, ...]]
"""The shape, dtype, byte offset and strides of a view of a memory-mapped file."""


class RowSource(Protocol):
    """An array of any library, in memory or on disk, whose first axis can be indexed."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...  # TensorStore and JAX's keys have dtypes of their own

    def __getitem__(self, rows: Any, /) -> Any: ...


def is_stored(array: object) -> bool:
    """Return whether an array's values are in a file or a store, and not in memory."""
    if isinstance(array, np.ndarray):
        return isinstance(base_array(array).base, mmap.mmap)
    is_lazy = hasattr(type(array), "chunk_layout") or hasattr(type(array), "chunks")
    return is_lazy and bool(getattr(array, "shape", ()))


def numpy_dtype(array: RowSource) -> np.dtype:
    """Return an array's dtype, unwrapping TensorStore's."""
    return getattr(array.dtype, "numpy_dtype", array.dtype)


def native_dtype(array: RowSource) -> np.dtype:
    """Return an array's dtype in native byte order, in which rows are read."""
    dtype = np.dtype(numpy_dtype(array))
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def read_rows(array: RowSource, start: int, stop: int) -> Any:
    """Read consecutive rows in native byte order, which JAX needs. A JAX array stays in JAX."""
    if isinstance(array, jax.Array):
        return array[start:stop]
    rows = _read_raw(array, start, stop)
    return rows.astype(native_dtype(rows), copy=False)


def take_rows(array: RowSource, rows: np.ndarray) -> np.ndarray:
    """Read the rows with these indices, in any order and with repeats."""
    if isinstance(array, np.ndarray):
        return np.asarray(array[rows], native_dtype(array))
    distinct, inverse = np.unique(rows, return_inverse=True)
    taken = np.asarray(_zero_based(array)[distinct])
    return np.asarray(taken[inverse], native_dtype(taken))


def iter_rows(value: RowSource, most_bytes: int) -> Iterator[np.ndarray]:
    """Yield all rows in their stored byte order, at most `most_bytes` or one row at a time."""
    step = max(most_bytes // max(_read_raw(value, 0, 1).nbytes, 1), 1)
    return (_read_raw(value, start, start + step) for start in range(0, value.shape[0], step))


def _read_raw(array: RowSource, start: int, stop: int) -> np.ndarray:
    return np.asarray(_zero_based(array)[start : min(stop, array.shape[0])])


def _zero_based(array: RowSource) -> RowSource:
    """Renumber the rows from 0. A slice of a TensorStore keeps its original indices."""
    return array.translate_to[0] if hasattr(array, "translate_to") else array


def buffer_key(array: object) -> tuple[Hashable, ...]:
    """Return a key that is equal for two views of the same values, while either is alive."""
    if isinstance(array, np.ndarray):
        return array.ctypes.data, array.shape, array.strides, array.dtype
    return (id(array),)


def base_array(array: T) -> T:
    """Return the array of which this is a view, or else the array itself."""
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base  # type: ignore[attr-defined]
    return array


def reduce_memmap(array: np.ndarray) -> tuple[Callable[..., np.ndarray], tuple[object, ...]] | None:
    """Return a `__reduce__` value that reopens a memory map, or `None` if it cannot be."""
    owner = base_array(array)
    if not isinstance(owner, np.memmap) or owner.mode == "c" or not array.size:
        return None  # a change to a copy-on-write map is not in its file
    if owner.filename is None or not os.path.isfile(owner.filename):
        return None
    owner.flush()
    offset = owner.offset + array.ctypes.data - owner.ctypes.data
    layout = array.shape, array.dtype, offset, array.strides
    return _open_memmap, (os.fspath(owner.filename), type(array), layout)


def _open_memmap(path: str, kind: type[np.ndarray], layout: _MapLayout) -> np.ndarray:
    shape, dtype, offset, strides = layout
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides).view(kind)

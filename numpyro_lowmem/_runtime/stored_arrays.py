"""Arrays in a file or a store: memory maps, TensorStore, Zarr, HDF5, and Parquet's columns."""

import mmap
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np


def is_stored(array: Any) -> bool:
    """Whether its values are in a file or a store, and not in memory."""
    if isinstance(array, np.ndarray):
        return isinstance(owner_of(array).base, mmap.mmap)
    is_lazy = hasattr(type(array), "chunk_layout") or hasattr(type(array), "chunks")
    return is_lazy and bool(getattr(array, "shape", ()))


def numpy_dtype(array: Any) -> Any:
    return getattr(array.dtype, "numpy_dtype", array.dtype)  # TensorStore has its own


def native_dtype(array: Any) -> np.dtype[Any]:
    """The dtype of what `read` returns."""
    dtype = np.dtype(numpy_dtype(array))
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def read(array: Any, start: int, stop: int) -> Any:
    """Some rows of any array, counted from its first, in the byte order that JAX needs."""
    if isinstance(array, jax.Array):
        return array[start:stop]
    rows = _as_stored(array, start, stop)
    return rows.astype(native_dtype(rows), copy=False)


def take(array: Any, rows: np.ndarray) -> np.ndarray:
    """`read`, for rows in any order."""
    if isinstance(array, np.ndarray):
        return np.asarray(array[rows], native_dtype(array))
    distinct, inverse = np.unique(rows, return_inverse=True)
    taken = np.asarray(_from_zero(array)[distinct])
    return np.asarray(taken[inverse], native_dtype(taken))


def _as_stored(array: Any, start: int, stop: int) -> np.ndarray:
    return np.asarray(_from_zero(array)[start : min(stop, array.shape[0])])


def _from_zero(array: Any) -> Any:
    """A slice of a TensorStore keeps the indices that it had."""
    return array.translate_to[0] if hasattr(array, "translate_to") else array


def pieces(value: Any, most_bytes: int) -> Iterator[np.ndarray]:
    """All its rows, some at a time, in their own byte order."""
    step = max(most_bytes // max(_as_stored(value, 0, 1).nbytes, 1), 1)
    return (_as_stored(value, start, start + step) for start in range(0, value.shape[0], step))


def place_of(array: Any) -> tuple[Any, ...]:
    """Equal for two views of the same values, for as long as one of them lives."""
    if isinstance(array, np.ndarray):
        return array.ctypes.data, array.shape, array.strides, array.dtype
    return (id(array),)


def by_path(array: np.ndarray) -> tuple[Any, ...] | None:
    """How `pickle` opens a memory map again, or `None` if that would not give its values."""
    owner = owner_of(array)
    if not isinstance(owner, np.memmap) or owner.mode == "c" or not array.size:
        return None  # a change to a copy-on-write map is not in its file
    if owner.filename is None or not os.path.isfile(owner.filename):
        return None
    owner.flush()
    offset = owner.offset + array.ctypes.data - owner.ctypes.data
    layout = array.shape, array.dtype, offset, array.strides
    return _mapped, (os.fspath(owner.filename), type(array), layout)


def _mapped(path: str, kind: type, layout: tuple[Any, ...]) -> np.ndarray:
    shape, dtype, offset, strides = layout
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides).view(kind)


def owner_of(array: Any) -> Any:
    """The array of which it is a view, or else itself."""
    return owner_of(array.base) if isinstance(getattr(array, "base", None), np.ndarray) else array

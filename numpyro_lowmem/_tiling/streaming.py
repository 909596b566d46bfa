"""Read rows from inside a compiled program, so that the data is never copied into JAX whole.

A *slab* is the rows that one read brings, usually several chunks.
"""

import dataclasses
import math
import mmap
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
import tensorstore as ts
from jax.extend.core import JaxprEqn
from numpy.typing import ArrayLike

from .. import _upstream
from .._runtime.devices import host_device, is_accelerator
from .._runtime.options import MiB
from .._runtime.stored_arrays import RowSource, buffer_key, is_stored, native_dtype, read_rows
from .._tracing.jaxpr import ReadCallback

# Each read is a Python callback, so it brings many chunks. On a CPU they should fit the cache.
_CPU_SLAB_BYTES, _ACCELERATOR_SLAB_BYTES = 6 * MiB, 64 * MiB
# JAX copies a NumPy array that it computes on. Above this size, streaming is the lesser cost.
_MAX_COPIED_BYTES = 512 * MiB


def streamed(arrays: Sequence[object]) -> list[bool]:
    """Return, for each array, whether to read it a slab at a time."""
    if host_device() is None:
        return [False] * len(arrays)
    sizes = [x.nbytes if isinstance(x, np.ndarray) and not is_stored(x) else 0 for x in arrays]
    limit = _ACCELERATOR_SLAB_BYTES if is_accelerator(None) else _MAX_COPIED_BYTES
    threshold = limit // 32 if sum(sizes) > limit else math.inf
    return [is_stored(x) or size >= threshold for x, size in zip(arrays, sizes, strict=True)]


def jax_dtype(array: RowSource) -> np.dtype:
    """Return the dtype that JAX gives an array's values."""
    return np.dtype(jax.dtypes.canonicalize_dtype(native_dtype(array)))


def row_bytes(arrays: Sequence[RowSource]) -> int:
    """Return the size in JAX of one row of all the arrays, and at least 1."""
    return max(sum(math.prod(x.shape[1:]) * jax_dtype(x).itemsize for x in arrays), 1)


def rows_per_slab(arrays: Sequence[RowSource]) -> int:
    """Return how many rows to read at once."""
    width = row_bytes(arrays)
    nbytes = _ACCELERATOR_SLAB_BYTES if is_accelerator(None) else _CPU_SLAB_BYTES
    # TensorStore decodes a whole chunk of its own for any row in it.
    stores = (x.chunk_layout.read_chunk.shape for x in arrays if isinstance(x, ts.TensorStore))
    decoded = max((shape[0] or 0 for shape in stores if shape), default=0)
    return max(nbytes // width, min(decoded, _ACCELERATOR_SLAB_BYTES // width), 1)


def placeholder(array: RowSource) -> jax.Array:
    """Return a traced stand-in for an array. A cut program streams it, and any other loads it."""
    return SlabReader((array,), array.shape[0], 0).read_at()[0]


def placeholder_source(equation: JaxprEqn) -> RowSource | None:
    """Return the array whose `placeholder` an equation is, or `None`."""
    callback = _upstream.callback_of(equation)
    reader = callback.reader if isinstance(callback, _BufferFiller) else callback
    return reader.arrays[0] if isinstance(reader, SlabReader) and not reader.end else None


def rows_first(array: RowSource, axis: int) -> RowSource:
    """Return a view with this axis first. A stored array must have its rows first already."""
    if isinstance(array, np.ndarray):
        return np.moveaxis(np.asarray(array), axis, 0)
    return _DeviceRows(array, axis) if isinstance(array, jax.Array) else array


class _ReadAhead:
    """A reader's pending reads, by first row, and the thread that does them."""

    def __init__(self) -> None:
        self.pending: dict[int, Future[list[np.ndarray]]] = {}
        self._pools: dict[int, ThreadPoolExecutor] = {}

    def pool(self) -> ThreadPoolExecutor:
        if os.getpid() not in self._pools:  # a thread does not survive a fork
            self._pools = {os.getpid(): ThreadPoolExecutor(1, thread_name_prefix="lowmem-rows")}
        return self._pools[os.getpid()]


@dataclasses.dataclass(frozen=True, eq=False)
class SlabReader(ReadCallback):
    """A callback that reads `rows` rows of each array, and prefetches the next slab up to `end`.

    The last slab ends at `end`, and so may overlap the one before. An `end` of 0 marks a
    `placeholder`.
    """

    arrays: tuple[RowSource, ...]
    rows: int
    end: int
    _ahead: _ReadAhead = dataclasses.field(default_factory=_ReadAhead)

    def read_at(self, *start: int | jax.Array) -> list[jax.Array]:
        """Add a read to the current trace. It begins at the row `start`, by default the first."""
        shapes = [
            jax.ShapeDtypeStruct((self.rows, *x.shape[1:]), jax_dtype(x)) for x in self.arrays
        ]
        if host_device() is None:
            raise RuntimeError(
                "A chunked model reads these rows as it goes, for which JAX needs its CPU backend, "
                "and numpyro.set_platform or JAX_PLATFORMS has left that out. Remove the setting, "
                'as JAX prefers a GPU by itself, or name both, as in "cuda,cpu".'
            )
        if is_accelerator(None):
            return jax.pure_callback(self, shapes, *start, vmap_method="sequential")
        # A `pure_callback` takes 0.25 ms before it copies anything, and this a fifteenth of that.
        buffer_callback = _upstream.private("jax.experimental.buffer_callback", "buffer_callback")
        filler = _BufferFiller(self.arrays, self)
        return buffer_callback(filler, shapes, vmap_method="sequential")(*start)

    def __call__(self, start: ArrayLike = 0) -> list[np.ndarray]:
        first, pending = int(np.asarray(start)), self._ahead.pending
        if not first:
            pending.clear()  # the reads of an interrupted pass may be out of date
        ready, following = pending.pop(first, None), min(first + self.rows, self.end - self.rows)
        if following > first and following not in pending:
            pending[following] = self._ahead.pool().submit(self._fetch, following)
        return self._fetch(first) if ready is None else ready.result()

    def _fetch(self, start: int) -> list[np.ndarray]:
        slabs = [np.ascontiguousarray(read_rows(x, start, start + self.rows)) for x in self.arrays]
        for slab in filter(is_stored, slabs):
            slab.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max(initial=0)  # pages it in
        return slabs

    def _key(self) -> tuple[object, ...]:
        return self.rows, self.end, *map(buffer_key, self.arrays)

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SlabReader) and self._key() == other._key()


@dataclasses.dataclass(frozen=True)
class _BufferFiller(ReadCallback):
    """A `buffer_callback` that copies a reader's slab into the program's buffers on the host."""

    arrays: tuple[RowSource, ...] = dataclasses.field(compare=False)
    reader: SlabReader

    def __call__(self, _context: object, buffers: list[ArrayLike], *start: ArrayLike) -> None:
        for buffer, slab in zip(map(np.asarray, buffers), self.reader(*start), strict=True):
            # Reshaped, so that too few rows cannot broadcast.
            np.copyto(buffer, slab.reshape(buffer.shape), casting="unsafe")


@dataclasses.dataclass(frozen=True)
class _DeviceRows:
    """Fetches rows of a JAX array to the host, even in a trace, which would only record a slice."""

    array: jax.Array
    axis: int

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.array.shape)
        return (shape.pop(self.axis), *shape)

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        if not is_accelerator(next(iter(self.array.devices()))):
            return np.moveaxis(np.asarray(self.array), self.axis, 0)[rows]
        with jax.ensure_compile_time_eval():
            slab = jax.lax.slice_in_dim(self.array, rows.start, rows.stop, axis=self.axis)
        return np.moveaxis(np.asarray(slab), self.axis, 0)

"""Rows that stay where they are, and are read as the computation reaches them."""

import dataclasses
import math
import mmap
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import tensorstore as ts
from jax.experimental.buffer_callback import buffer_callback

from .._runtime import stored_arrays
from .._runtime.hardware import host_device, is_accelerator
from .._runtime.sizes import MiB
from .._runtime.stored_arrays import is_stored, place_of
from .._tracing.census import Reads
from .rows import dtype_of

# A read costs a call of Python, so it brings many chunks. On a CPU they should stay in the cache.
_CPU_SLAB_BYTES = 6 * MiB
_ACCELERATOR_SLAB_BYTES = 64 * MiB
# JAX copies a NumPy array that it computes on. Above this, reading it again is the lesser cost.
_MOST_COPIED_BYTES = 512 * MiB


def streamed(columns: Sequence[Any]) -> list[bool]:
    """Which of them are read piece by piece, and never handed to JAX whole."""
    held = [c for c in columns if isinstance(c, np.ndarray) and not is_stored(c)]
    most = _ACCELERATOR_SLAB_BYTES if is_accelerator(None) else _MOST_COPIED_BYTES
    are_copied = sum(array.nbytes for array in held) <= most or host_device() is None

    def is_copied(column: Any) -> bool:
        return are_copied and any(column is array for array in held) and column.dtype.isnative

    return [not (isinstance(column, jax.Array) or is_copied(column)) for column in columns]


def read(array: Any, start: int, stop: int) -> Any:
    """Some rows of any column, in the byte order that JAX needs."""
    piece = stored_arrays.read(array, start, stop)
    is_swapped = isinstance(piece, np.ndarray) and not piece.dtype.isnative
    return piece.astype(piece.dtype.newbyteorder("=")) if is_swapped else piece


def row_bytes(columns: Sequence[Any]) -> int:
    return sum(math.prod(c.shape[1:]) * dtype_of(c).itemsize for c in columns)


def slab_rows(columns: Sequence[Any]) -> int:
    """How many rows to read at once."""
    width = max(row_bytes(columns), 1)
    least = _ACCELERATOR_SLAB_BYTES if is_accelerator(None) else _CPU_SLAB_BYTES
    # TensorStore decodes a whole chunk of its own for any row in it.
    stores = (c.chunk_layout.read_chunk.shape for c in columns if isinstance(c, ts.TensorStore))
    whole = max((shape[0] or 0 for shape in stores if shape), default=0)
    return max(least // width, min(whole, _ACCELERATOR_SLAB_BYTES // width), 1)


class _Ahead:
    """The reads that have been started before they were asked for."""

    def __init__(self) -> None:
        self.started: dict[int, Future[list[np.ndarray]]] = {}
        self._pools: dict[int, ThreadPoolExecutor] = {}

    def pool(self) -> ThreadPoolExecutor:
        if os.getpid() not in self._pools:
            self._pools = {os.getpid(): ThreadPoolExecutor(1, thread_name_prefix="lowmem-rows")}
        return self._pools[os.getpid()]


@dataclasses.dataclass(frozen=True, eq=False)
class Reader(Reads):
    """Reads `rows` rows from inside a compiled program, and the next ones ahead until `end`."""

    arrays: tuple[Any, ...]
    rows: int
    end: int
    _ahead: _Ahead = dataclasses.field(default_factory=_Ahead)

    def at(self, start: Any) -> list[jax.Array]:
        shapes = [jax.ShapeDtypeStruct((self.rows, *c.shape[1:]), dtype_of(c)) for c in self.arrays]
        if host_device() is None:
            raise RuntimeError(
                "A chunked model reads these rows as it goes, for which JAX needs its CPU backend, "
                "and numpyro.set_platform or JAX_PLATFORMS has left that out. Remove the setting, "
                'as JAX prefers a GPU by itself, or name both, as in "cuda,cpu".'
            )
        if is_accelerator(None):
            return jax.pure_callback(self, shapes, start, vmap_method="sequential")  # type: ignore[no-any-return]
        # A `pure_callback` takes 0.25 ms before it copies anything, and this a fifteenth of that.
        return buffer_callback(_Filler(self.arrays, self), shapes, vmap_method="sequential")(start)  # type: ignore[no-any-return]

    def __call__(self, start: Any) -> list[np.ndarray]:
        first, started = int(np.asarray(start)), self._ahead.started
        if not first:
            started.clear()  # what an interrupted pass left may be out of date
        ready, following = started.pop(first, None), first + self.rows
        if following + self.rows <= self.end and following not in started:
            started[following] = self._ahead.pool().submit(self._fetch, following)
        return self._fetch(first) if ready is None else ready.result()

    def _fetch(self, start: int) -> list[np.ndarray]:
        pieces = [np.ascontiguousarray(read(c, start, start + self.rows)) for c in self.arrays]
        for piece in filter(is_stored, pieces):
            piece.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max(initial=0)  # pages it in
        return pieces

    def __hash__(self) -> int:
        return hash((self.rows, self.end, *map(place_of, self.arrays)))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Reader)
            and (self.rows, self.end) == (other.rows, other.end)
            and list(map(place_of, self.arrays)) == list(map(place_of, other.arrays))
        )


@dataclasses.dataclass(frozen=True)
class _Filler(Reads):
    """Writes what a reader reads into a program's own buffers, which must be on the host."""

    arrays: tuple[Any, ...] = dataclasses.field(compare=False)
    reader: Reader

    def __call__(self, _context: Any, buffers: list[Any], start: Any) -> None:
        for buffer, piece in zip(map(np.asarray, buffers), self.reader(start), strict=True):
            np.copyto(buffer, piece.reshape(buffer.shape))  # so that too few rows cannot broadcast

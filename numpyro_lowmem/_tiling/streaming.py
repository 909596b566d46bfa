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

from .. import _upstream
from .._runtime.devices import host_device, is_accelerator
from .._runtime.options import MiB
from .._runtime.stored_arrays import is_stored, native_dtype, place_of, read
from .._tracing.jaxpr import Reads

# A read costs a call of Python, so it brings many chunks. On a CPU they should stay in the cache.
_CPU_SLAB_BYTES, _ACCELERATOR_SLAB_BYTES = 6 * MiB, 64 * MiB
# JAX copies a NumPy array that it computes on. Above this, reading it again is the lesser cost.
_MOST_COPIED_BYTES = 512 * MiB


def streamed(arrays: Sequence[Any]) -> list[bool]:
    """Which of these arrays are read a slab at a time, and never handed to JAX whole."""
    if host_device() is None:
        return [False] * len(arrays)
    sizes = [x.nbytes if isinstance(x, np.ndarray) and not is_stored(x) else 0 for x in arrays]
    most = _ACCELERATOR_SLAB_BYTES if is_accelerator(None) else _MOST_COPIED_BYTES
    least = most // 32 if sum(sizes) > most else math.inf
    return [is_stored(x) or size >= least for x, size in zip(arrays, sizes, strict=True)]


def dtype_of(array: Any) -> np.dtype[Any]:
    """The dtype that JAX gives an array's values."""
    return jax.dtypes.canonicalize_dtype(native_dtype(array))  # type: ignore[return-value]


def row_bytes(arrays: Sequence[Any]) -> int:
    return sum(math.prod(x.shape[1:]) * dtype_of(x).itemsize for x in arrays)


def slab_rows(arrays: Sequence[Any]) -> int:
    """How many rows to read at once."""
    width = max(row_bytes(arrays), 1)
    least = _ACCELERATOR_SLAB_BYTES if is_accelerator(None) else _CPU_SLAB_BYTES
    # TensorStore decodes a whole chunk of its own for any row in it.
    stores = (x.chunk_layout.read_chunk.shape for x in arrays if isinstance(x, ts.TensorStore))
    whole = max((shape[0] or 0 for shape in stores if shape), default=0)
    return max(least // width, min(whole, _ACCELERATOR_SLAB_BYTES // width), 1)


def placeholder(array: Any) -> jax.Array:
    """An array as a traced value. A program that is cut streams it, and any other loads it."""
    return Reader((array,), array.shape[0], 0).whole()


def placeholder_of(callback: object) -> Any:
    """The array for which a callback is the `placeholder`, or else `None`."""
    return (
        callback.arrays[0] if isinstance(callback, _Filler | Reader) and not callback.end else None
    )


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
    """Reads `rows` rows from inside a compiled program, and the next ones ahead until `end`.

    The last slab ends at `end`, and so may overlap the one before. An `end` of 0 marks a reader of
    one whole array.
    """

    arrays: tuple[Any, ...]
    rows: int
    end: int
    _ahead: _Ahead = dataclasses.field(default_factory=_Ahead)

    def whole(self) -> jax.Array:
        return self.at()[0]

    def at(self, *start: Any) -> list[jax.Array]:
        shapes = [jax.ShapeDtypeStruct((self.rows, *x.shape[1:]), dtype_of(x)) for x in self.arrays]
        if host_device() is None:
            raise RuntimeError(
                "A chunked model reads these rows as it goes, for which JAX needs its CPU backend, "
                "and numpyro.set_platform or JAX_PLATFORMS has left that out. Remove the setting, "
                'as JAX prefers a GPU by itself, or name both, as in "cuda,cpu".'
            )
        if is_accelerator(None):
            return jax.pure_callback(self, shapes, *start, vmap_method="sequential")  # type: ignore[no-any-return]
        # A `pure_callback` takes 0.25 ms before it copies anything, and this a fifteenth of that.
        buffer_callback = _upstream.private("jax.experimental.buffer_callback", "buffer_callback")
        filler = _Filler(self.arrays, self.end, self)
        return buffer_callback(filler, shapes, vmap_method="sequential")(*start)  # type: ignore[no-any-return]

    def __call__(self, start: Any = 0) -> list[np.ndarray]:
        first, started = int(np.asarray(start)), self._ahead.started
        if not first:
            started.clear()  # what an interrupted pass left may be out of date
        ready, following = started.pop(first, None), min(first + self.rows, self.end - self.rows)
        if following > first and following not in started:
            started[following] = self._ahead.pool().submit(self._fetch, following)
        return self._fetch(first) if ready is None else ready.result()

    def _fetch(self, start: int) -> list[np.ndarray]:
        pieces = [np.ascontiguousarray(read(x, start, start + self.rows)) for x in self.arrays]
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
    end: int
    reader: Reader

    def __call__(self, _context: Any, buffers: list[Any], *start: Any) -> None:
        for buffer, piece in zip(map(np.asarray, buffers), self.reader(*start), strict=True):
            # Reshaped, so that too few rows cannot broadcast.
            np.copyto(buffer, piece.reshape(buffer.shape), casting="unsafe")

"""Reading draws a batch at a time, with every chunk of a store read once."""

import math
from typing import Any

import jax
import numpy as np

from .._arrays.draw_array import DrawArray, as_source
from .._arrays.tiles import MemorySource, Source, everything
from .._runtime.devices import aligned_empty, contiguous, to_host

Window = tuple[int, slice]
"""An axis of a draw, and the part of it that is read."""


class Rows:
    """The draws of one site as a sequence of rows, whatever its batch axes."""

    def __init__(self, draws: Any, batch_ndims: int, window: Window | None = None) -> None:
        self.source: Source
        if isinstance(draws, DrawArray) and draws.ndim - batch_ndims == len(_event(draws)):
            self.source = as_source(draws, group_by_chain=batch_ndims == 2)
        else:
            values = to_host(draws)
            count = math.prod(values.shape[:batch_ndims])
            self.source = MemorySource(values.reshape(1, count, *values.shape[batch_ndims:]))
        # Stock, too, narrows 64-bit draws when x64 is off.
        dtype = jax.dtypes.canonicalize_dtype(self.source.dtype)
        self._part = list(everything(self.source.shape[2:]))
        if window is not None:
            self._part[window[0]] = window[1]
        self.row = jax.ShapeDtypeStruct(tuple(s.stop - s.start for s in self._part), dtype)
        self._held: tuple[int, np.ndarray] = (0, np.empty(0))

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row.shape) * self.row.dtype.itemsize

    def read(self, start: int, count: int, size: int, most_bytes: int) -> np.ndarray:
        """`count` rows from `start`, padded to `size` by repeating the last.

        Up to `most_bytes` of a chunk's other rows are held for the next call.
        """
        out, done = None, 0
        while done < count:
            first, rows = self._held
            if not first <= start + done < first + len(rows):
                self._held = (0, np.empty(0))
                del rows
                self._held = self._fetch(start + done, count - done, most_bytes)
                continue
            part = rows[start + done - first :][: count - done]
            if start + done + len(part) == first + len(rows):
                self._held = (0, np.empty(0))
            if len(part) == len(rows) == size and part.dtype == self.row.dtype:
                return contiguous(part)
            if out is None:
                out = aligned_empty((size, *self.row.shape), self.row.dtype)
            out[done : done + len(part)] = part
            done += len(part)
        assert out is not None
        out[count:] = out[count - 1]
        return out

    def _fetch(self, start: int, wanted: int, most_bytes: int) -> tuple[int, np.ndarray]:
        draws, grain = self.source.shape[1], self.source.chunks[1]
        chain, draw = divmod(start, draws)
        stop = draw + wanted
        if grain > 1:  # to the end of this chunk
            stop = min(
                draw - draw % grain + grain, max(stop, draw + most_bytes // max(self.row_bytes, 1))
            )
        selection = (slice(chain, chain + 1), slice(draw, min(stop, draws)))
        return start, self.source.read((*selection, *self._part))[0]


def _event(draws: DrawArray) -> tuple[int, ...]:
    return draws._source.shape[2:]

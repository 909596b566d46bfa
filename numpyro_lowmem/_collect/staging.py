"""Gathering a hand-written loop's draws, in whatever sizes they come, into whole blocks."""

import time
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from .._runtime import pacing
from .._store.protocol import Readable
from .pipeline import Block


class Staging:
    """Copies draws, so the caller may reuse its buffers, and passes them on a block at a time."""

    def __init__(
        self, table: Readable, block_size: int, submit: Callable[[Block], object] | None
    ) -> None:
        """`submit` is `None` for a table that is already full."""
        self._fields = table.schema.fields
        self._layout = table.layout
        self._block_size = block_size
        self._submit = submit
        self._buffers: dict[int, list[np.ndarray]] = {}
        self._sent = list(table.counts)
        self._flushed = time.monotonic()
        self.counts = list(table.counts)

    def add(self, chain: int, arrays: Sequence[np.ndarray], count: int) -> None:
        taken = 0
        while taken < count:
            start, held = self._sent[chain], self.counts[chain] - self._sent[chain]
            size = self._layout.next_stop(start, self._block_size) - start
            if chain not in self._buffers:
                self._buffers[chain] = [
                    np.empty((size, *field.shape), jnp.dtype(field.dtype)) for field in self._fields
                ]
            step = min(size - held, count - taken)
            for buffer, array in zip(self._buffers[chain], arrays, strict=True):
                buffer[held : held + step] = array[taken : taken + step]
            taken += step
            self.counts[chain] += step
            if held + step == size:
                self._send(chain)
        if time.monotonic() - self._flushed > pacing.COMMIT_SECONDS:
            self.flush()

    def flush(self) -> None:
        for chain in list(self._buffers):
            self._send(chain)
        self._flushed = time.monotonic()

    def _send(self, chain: int) -> None:
        held, self._sent[chain] = self.counts[chain] - self._sent[chain], self.counts[chain]
        assert self._submit is not None
        self._submit(Block(chain, held, self._buffers.pop(chain)))

"""Gathering draws that come in any sizes into whole blocks, so that each shard is written once."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from .._store.protocol import Readable
from .pipeline import Block


class Staging:
    """A part-filled block for each lane. It copies, so the caller may reuse its buffers."""

    def __init__(self, table: Readable, block_size: int) -> None:
        self._fields, self._layout = table.schema.fields, table.layout
        self._block_size = block_size
        self._buffers: dict[int, list[np.ndarray]] = {}
        self._sent = list(table.counts)
        self.counts = list(table.counts)
        """The draws of each lane, those that are held here included."""

    @property
    def lanes(self) -> list[int]:
        """Those that have draws here."""
        return list(self._buffers)

    def is_whole_block(self, lane: int, count: int) -> bool:
        return lane not in self._buffers and count == self._block_length(lane)

    def pass_over(self, lane: int, count: int) -> None:
        """Count draws that go to the writer without being gathered."""
        assert lane not in self._buffers
        self._sent[lane] = self.counts[lane] = self.counts[lane] + count

    def add(self, lane: int, count: int, arrays: Sequence[np.ndarray]) -> Iterator[Block]:
        """Take in draws, with an array for each field, and yield each block that they fill."""
        taken = 0
        while taken < count:
            held, size = self.counts[lane] - self._sent[lane], self._block_length(lane)
            if lane not in self._buffers:
                self._buffers[lane] = [
                    np.empty((size, *field.shape), jnp.dtype(field.dtype)) for field in self._fields
                ]
            step = min(size - held, count - taken)
            for buffer, array in zip(self._buffers[lane], arrays, strict=True):
                buffer[held : held + step] = array[taken : taken + step]
            taken += step
            self.counts[lane] += step
            if held + step == size:
                yield self.take(lane)

    def take(self, lane: int) -> Block:
        """What is held of a lane. It may be nothing."""
        held, self._sent[lane] = self.counts[lane] - self._sent[lane], self.counts[lane]
        return Block(lane, held, self._buffers.pop(lane, []))

    def _block_length(self, lane: int) -> int:
        start = self._sent[lane]
        return self._layout.next_stop(start, self._block_size) - start

"""What every store does. One contract test holds the host and the disk store to it."""

import dataclasses
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from .._arrays.tiles import Source
from .._pickles import stable
from .._runtime.types import Json
from .schema import Schema


@stable
@dataclasses.dataclass(frozen=True)
class Layout:
    """The size of a table of draws.

    A *lane* is `lane_width` consecutive chains that advance, and are committed, together.
    """

    num_chains: int
    num_draws: int
    block_size: int
    lane_width: int = 1

    @property
    def num_lanes(self) -> int:
        return self.num_chains // self.lane_width

    def chains(self, lane: int) -> slice:
        return slice(lane * self.lane_width, (lane + 1) * self.lane_width)

    def by_chain(self, counts: Iterable[int]) -> tuple[int, ...]:
        """A count for each chain, from one for each lane."""
        return tuple(count for count in counts for _ in range(self.lane_width))

    def next_stop(self, count: int, most: int) -> int:
        """Where a write of at most `most` draws that starts at `count` ends: never past a block."""
        block_end = count - count % self.block_size + self.block_size
        return min(block_end, count + most, self.num_draws)


@stable
@dataclasses.dataclass(frozen=True)
class Commit:
    """What a lane publishes in one atomic step, after its draws are durable."""

    count: int = 0
    """The draws in each of the lane's chains."""
    notes: Json = dataclasses.field(default_factory=dict)
    """Small plain data, such as the step number."""
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """The sampler's state and the running moments."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


class Readable(Protocol):
    """A table of draws, for reading."""

    @property
    def schema(self) -> Schema: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def counts(self) -> tuple[int, ...]:
        """The committed draws of each lane."""

    @property
    def in_memory(self) -> bool: ...

    def source(self, field: int, count: int) -> Source:
        """The first `count` draws of a field, in every chain."""

    def last_commit(self, lane: int) -> Commit: ...


class Writable(Readable, Protocol):
    """A table of draws, for one writer. Nothing written is visible until it is committed."""

    def write(self, lane: int, start: int, values: dict[int, np.ndarray]) -> None:
        """Store draws from `start` on, by field number, each shaped (chain, draw, *event)."""

    def widen(self, field: int) -> None:
        """Keep a narrowed field in its own dtype from now on."""

    def commit(self, lane: int, commit: Commit) -> None: ...

    def close(self) -> Readable:
        """Stop writing, and return the table for reading."""

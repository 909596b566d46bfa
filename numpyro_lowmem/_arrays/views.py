"""Sources that show other sources' draws in another arrangement, and copy nothing."""

import itertools
from collections.abc import Sequence

import numpy as np

from .._pickles import stable
from .._runtime.devices import aligned_empty
from .indexing import read_merged
from .tiles import Region, Source, by_element, extent, positions

Pick = range | np.ndarray | int | None
"""Positions along an axis, in any order; one position, which drops the axis; or a new axis."""


@stable
class Picked:
    """Some positions of each axis. The chain axis and the draw axis must stay."""

    def __init__(self, source: Source, picks: Sequence[Pick]) -> None:
        self._source, self._picks = source, tuple(picks)
        shape, chunks, grains = [], [], iter(source.chunks)
        for pick in picks:
            grain = 1 if pick is None else next(grains)
            if not isinstance(pick, int):
                shape.append(1 if pick is None else len(pick))
                chunks.append(max(min(_grain(pick, grain), shape[-1]), 1))
        self.shape: tuple[int, ...] = tuple(shape)
        self.chunks: tuple[int, ...] = tuple(chunks)
        self.dtype: np.dtype = source.dtype

    @property
    def inputs(self) -> Sequence[Source]:
        return [self._source]

    def read(self, selection: Region) -> np.ndarray:
        if 0 in (shape := extent(selection)):
            return np.empty(shape, self.dtype)
        asked: list[slice | np.ndarray] = []
        orders: list[np.ndarray | None] = []
        parts = iter(selection)
        for pick in self._picks:
            if pick is None:
                next(parts)
            elif isinstance(pick, int):
                asked.append(slice(pick, pick + 1))
                orders.append(None)
            else:
                region, order = _in_order(pick, next(parts))
                asked.append(region)
                orders.append(order)
        values = self._source.read(tuple(asked))
        for axis, order in enumerate(orders):
            values = values if order is None else values.take(order, axis)
        return values.reshape(shape)

    def by_element(self) -> Source:
        return Picked(by_element(self._source), self._picks)


@stable
class OneChain:
    """All chains end to end, as a single one."""

    def __init__(self, source: Source) -> None:
        self._source = source
        chains, draws, *event = source.shape
        self.shape: tuple[int, ...] = (1, chains * draws, *event)
        self.chunks: tuple[int, ...] = (1, *source.chunks[1:])
        self.dtype: np.dtype = source.dtype

    @property
    def inputs(self) -> Sequence[Source]:
        return [self._source]

    def read(self, selection: Region) -> np.ndarray:
        return read_merged(self._source, selection[1:])[None][selection[0]]

    def by_element(self) -> Source:
        return OneChain(by_element(self._source))


@stable
class Joined:
    """Several sources, one after another along the chain axis or the draw axis."""

    def __init__(self, sources: Sequence[Source], axis: int) -> None:
        self._sources, self._axis = tuple(sources), axis
        self._starts = [0, *itertools.accumulate(source.shape[axis] for source in sources)]
        first = sources[0].shape
        self.shape: tuple[int, ...] = (*first[:axis], self._starts[-1], *first[axis + 1 :])
        self.chunks: tuple[int, ...] = tuple(
            map(max, zip(*(s.chunks for s in sources), strict=True))
        )
        self.dtype: np.dtype = sources[0].dtype

    @property
    def inputs(self) -> Sequence[Source]:
        return self._sources

    def read(self, selection: Region) -> np.ndarray:
        out, axis = aligned_empty(extent(selection), self.dtype), self._axis
        wanted = selection[axis]
        places = positions(wanted)
        cuts = itertools.pairwise(np.searchsorted(places, self._starts).tolist())
        for source, start, (first, last) in zip(self._sources, self._starts, cuts, strict=False):
            if first == last:
                continue
            own: slice | np.ndarray = places[first:last] - start
            if isinstance(wanted, slice):
                own = slice(
                    int(places[first]) - start, int(places[last - 1]) - start + 1, wanted.step
                )
            values = source.read((*selection[:axis], own, *selection[axis + 1 :]))
            if last - first == len(places):
                return values
            out[(slice(None),) * axis + (slice(first, last),)] = values
        return out

    def by_element(self) -> Source:
        return Joined([by_element(source) for source in self._sources], self._axis)


def one_chain(source: Source) -> Source:
    return source if source.shape[0] == 1 else OneChain(source)


def _grain(pick: range | np.ndarray | None, chunk: int) -> int:
    """How many neighbouring picks share a chunk. Scattered ones are best read all at once."""
    if pick is None or chunk == 1:
        return 1
    if isinstance(pick, range):
        return -(-chunk // abs(pick.step))
    return chunk if (np.diff(pick) >= 0).all() else len(pick)


def _in_order(
    pick: range | np.ndarray, part: slice | np.ndarray
) -> tuple[slice | np.ndarray, np.ndarray | None]:
    """What to read for a part of a pick, and how to arrange it if it is not in order."""
    if isinstance(pick, range) and isinstance(part, slice) and (run := pick[part]).step > 0:
        return slice(run[0], run[-1] + 1, run.step), None
    places = positions(part)
    wanted = pick.start + pick.step * places if isinstance(pick, range) else pick[places]
    distinct, order = np.unique(wanted, return_inverse=True)
    return distinct, None if np.array_equal(distinct, wanted) else order

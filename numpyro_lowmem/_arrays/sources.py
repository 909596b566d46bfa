"""`Source`, the interface to one site's draws, with its views and the ways to read one.

A source is read by regions. This file cuts arrays into tiles that fit a budget and line up with
their chunks, and translates NumPy's indices into regions.
"""

import collections
import contextvars
import itertools
import math
import operator
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import EllipsisType
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from .._pickles import stable
from .._runtime.budget import usable_cores
from .._runtime.devices import aligned_empty

Region = tuple[slice | np.ndarray, ...]
"""Part of an array. Each axis has a slice with both ends and a positive step, or else sorted
distinct positions."""
Pick = range | np.ndarray | int | None
"""Positions along an axis, in any order; one position, which drops the axis; or a new axis."""
IndexItem = slice | np.ndarray | EllipsisType | None
"""One entry of a NumPy index. An integer is an array with no axes."""

_in_reader_thread = contextvars.ContextVar("numpyro_lowmem_in_reader_thread", default=False)


class Source(Protocol):
    """The draws of one site, shaped (chain, draw, *event), wherever they are kept.

    Several threads may read a source at once. A source that is built on others lists them as
    `inputs`. One that is computed from a model, or built on others, has a method `by_element`.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def chunks(self) -> tuple[int, ...]:
        """The shape of the smallest unit that is fetched. Aligned reads waste nothing."""

    def read(self, selection: Region) -> np.ndarray:
        """Read the outer product of the axes' selections. The result may be read-only."""


@stable
class MemorySource:
    """A `Source` over a NumPy array, widened to `dtype` as it is read."""

    copied_bytes = 0
    """The memory that is held only for the sake of an expression."""

    def __init__(self, values: np.ndarray, dtype: DTypeLike | None = None) -> None:
        self._values = values.view()
        self._values.flags.writeable = False
        self.shape: tuple[int, ...] = values.shape
        self.dtype: np.dtype = values.dtype if dtype is None else np.dtype(dtype)
        self.chunks: tuple[int, ...] = (1,) * values.ndim

    @classmethod
    def of_copy(cls, values: np.ndarray) -> "MemorySource":
        """Wrap an array that only an expression holds."""
        source = cls(values)
        source.copied_bytes = values.nbytes
        return source

    @property
    def is_whole_view(self) -> bool:
        """Whether reading everything, in any shape, copies nothing."""
        return self._values.dtype == self.dtype and self._values.flags.c_contiguous

    def read(self, selection: Region) -> np.ndarray:
        if all(isinstance(axis, slice) for axis in selection):
            values = self._values[selection]
        else:
            values = self._values[np.ix_(*map(positions, selection))]
        if values.dtype == self.dtype:
            return values
        widened = aligned_empty(values.shape, self.dtype)
        widened[...] = values
        return widened


def by_element(source: Source) -> Source:
    """Prepare a source for reads of a few elements at a time. Computed sites are stored first."""
    prepare = getattr(source, "by_element", None)
    return source if prepare is None else prepare()


def positions(axis: slice | np.ndarray) -> np.ndarray:
    """Return the positions that one axis of a `Region` selects."""
    return np.arange(axis.start, axis.stop, axis.step) if isinstance(axis, slice) else axis


def region_shape(selection: Region) -> tuple[int, ...]:
    """Return the shape of a region."""
    return tuple(
        len(range(axis.start, axis.stop, axis.step or 1)) if isinstance(axis, slice) else len(axis)
        for axis in selection
    )


def within(selection: Region, part: Sequence[slice]) -> Region:
    """Translate `part`, which is relative to `selection`, into a region of the whole array."""

    def of_axis(outer: slice | np.ndarray, inner: slice) -> slice | np.ndarray:
        if not isinstance(outer, slice):
            return outer[inner]
        run = range(outer.start, outer.stop, outer.step or 1)[inner]
        return slice(run[0], run[-1] + 1, run.step)

    return tuple(map(of_axis, selection, part))


def whole_region(shape: Sequence[int]) -> tuple[slice, ...]:
    """Return the region that covers a whole array."""
    return tuple(slice(0, size) for size in shape)


def nbytes_of(source: Source | np.ndarray) -> int:
    return math.prod(source.shape) * source.dtype.itemsize


def read_all(source: Source) -> np.ndarray:
    """Read a whole source. The result may be read-only."""
    return source.read(whole_region(source.shape))


def tile_shape(
    shape: Sequence[int], chunks: Sequence[int], most: int, whole: Collection[int] = ()
) -> tuple[int, ...]:
    """Choose a tile of at most `most` values that spans the axes in `whole`.

    The tile is made of whole chunks if possible. It exceeds `most` only if those axes alone do.
    """
    tile = [
        max(size if axis in whole else min(size, chunk), 1)
        for axis, (size, chunk) in enumerate(zip(shape, chunks, strict=True))
    ]
    free = [axis for axis in range(len(shape)) if axis not in whole]
    for axis in free:
        if math.prod(tile) > most:
            tile[axis] = max(most // (math.prod(tile) // tile[axis]), 1)
    for axis in reversed(free):
        tile[axis] = max(min(tile[axis] * max(most // math.prod(tile), 1), shape[axis]), 1)
    return tuple(tile)


def tiles(shape: Sequence[int], tile: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Yield the regions that cover `shape` with tiles of shape `tile`, in C order."""
    return itertools.product(
        *(
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(shape, tile, strict=True)
        )
    )


def iter_tiles(
    shape: Sequence[int], chunks: Sequence[int], most: int, whole: Collection[int] = ()
) -> Iterator[tuple[slice, ...]]:
    """Yield the regions that cover `shape` with the tile that `tile_shape` chooses."""
    return tiles(shape, tile_shape(shape, chunks, most, whole))


def read_ahead(
    source: Source, regions: Iterable[Region], threads: int = 2
) -> Generator[np.ndarray, None, None]:
    """Yield the regions' values in order, prefetching up to `threads` of them."""
    regions, threads = iter(regions), min(threads, usable_cores())
    first = list(itertools.islice(regions, 2))
    regions = itertools.chain(first, regions)
    if (
        min(len(first), threads) < 2
        or _in_reader_thread.get()
        or not _benefits_from_threads(source)
    ):
        yield from map(source.read, regions)
        return

    def read(region: Region) -> np.ndarray:
        _in_reader_thread.set(True)
        return source.read(region)

    pending: collections.deque[Future[np.ndarray]] = collections.deque()
    with ThreadPoolExecutor(threads, "numpyro-lowmem-reader") as pool:
        for region in regions:
            # The context has the options, and NumPy's `errstate`.
            pending.append(pool.submit(contextvars.copy_context().run, read, region))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _benefits_from_threads(source: Source) -> bool:
    # Memory gains nothing. A computed site traces its model, which only one thread may do.
    return not (isinstance(source, MemorySource) or _is_computed(source))


def _is_computed(source: Source) -> bool:
    inputs = getattr(source, "inputs", None)
    return hasattr(source, "by_element") if inputs is None else any(map(_is_computed, inputs))


def split_index(
    index: object, shape: tuple[int, ...]
) -> tuple[Region, tuple[IndexItem | int, ...]]:
    """Return `(selection, rest)` such that `array[index]` is `read(selection)[rest]`."""
    items = _index_items(index)
    spare = len(shape) - sum(map(_axes_used, items))
    if spare < 0:
        raise IndexError(f"too many indices for an array of shape {shape}")
    if sum(item is Ellipsis for item in items) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if not any(item is Ellipsis for item in items):
        items.extend([slice(None)] * spare)

    selection: list[slice | np.ndarray] = []
    rest: list[IndexItem | int] = []
    for item in items:
        axis = len(selection)
        if item is Ellipsis:
            selection.extend(slice(0, size) for size in shape[axis : axis + spare])
            rest.append(item)
        elif item is None or _axes_used(item) == 0:
            rest.append(item)
        elif isinstance(item, slice):
            picked = range(shape[axis])[item]
            forward = picked if picked.step > 0 else picked[::-1]
            selection.append(
                slice(forward[0], forward[-1] + 1, forward.step) if picked else slice(0, 0)
            )
            rest.append(slice(None, None, 1 if picked.step > 0 else -1))
        else:
            for offset, wanted in enumerate(_integer_arrays(item, shape[axis:])):
                distinct, inverse = _unique_positions(wanted, axis + offset, shape[axis + offset])
                selection.append(distinct)
                rest.append(inverse)
    return tuple(selection), tuple(rest)


def expand_index(index: object, shape: tuple[int, ...]) -> list[Pick] | None:
    """Expand an index into a `Pick` for each axis.

    The result is `None` where NumPy would pair several index arrays up, or move an axis.
    """
    items = _index_items(index)
    split_index(tuple(items), shape)  # raises NumPy's errors
    arrays = {n: item for n, item in enumerate(items) if isinstance(item, np.ndarray)}
    lists = [item for item in arrays.values() if item.ndim or item.dtype == bool]
    if lists and (len(lists) > 1 or lists[0].ndim != 1 or max(arrays) - min(arrays) >= len(arrays)):
        return None
    at = next((n for n, item in enumerate(items) if item is Ellipsis), len(items))
    items[at : at + 1] = [slice(None)] * (len(shape) - sum(map(_axes_used, items)))
    sizes = iter(shape)

    def pick(item: IndexItem) -> Pick:
        if item is None or item is Ellipsis:
            return None
        size = next(sizes)
        if isinstance(item, slice):
            return range(size)[item]
        places = np.flatnonzero(item) if item.dtype == bool else item.astype(np.intp)
        return np.where(places < 0, places + size, places) if places.ndim else int(places) % size

    return list(map(pick, items))


def read_merged(source: Source, selection: Region) -> np.ndarray:
    """Read a selection whose first axis runs over the draws of all chains, end to end."""
    rows, event = selection[0], selection[1:]
    chains, draws = source.shape[:2]
    shape = region_shape(selection)
    if shape[0] == chains * draws:
        return source.read((slice(0, chains), slice(0, draws), *event)).reshape(shape)
    chain_of, draw_of = np.divmod(positions(rows), draws)
    out = np.empty(shape, source.dtype)
    for chain in np.unique(chain_of).tolist():
        first, last = np.searchsorted(chain_of, [chain, chain + 1])
        own = _in_form_of(rows, draw_of[first:last])
        out[first:last] = source.read((slice(chain, chain + 1), own, *event))[0]
    return out


def _in_form_of(axis: slice | np.ndarray, places: np.ndarray) -> slice | np.ndarray:
    """Turn a shifted run of an axis's positions back into a slice, if the axis is a slice."""
    if isinstance(axis, slice):
        return slice(int(places[0]), int(places[-1]) + 1, axis.step)
    return places


def _index_items(index: object) -> list[IndexItem]:
    return [_index_item(item) for item in (index if isinstance(index, tuple) else (index,))]


def _index_item(item: object) -> IndexItem:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    array = np.asarray(item)
    if array.size == 0 and not hasattr(item, "dtype"):
        return array.astype(np.intp)
    if array.dtype.kind not in "biu":
        raise IndexError(
            f"cannot index with {item!r}: use integers, slices, '...', None, "
            "or integer or boolean arrays"
        )
    return array


def _axes_used(item: IndexItem) -> int:
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1


def _integer_arrays(item: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    if item.dtype != bool:
        return (item.astype(np.intp),)
    if item.shape != shape[: item.ndim]:
        raise IndexError(
            f"a boolean index of shape {item.shape} does not match axes of {shape[: item.ndim]}"
        )
    return np.nonzero(item)


def _unique_positions(
    wanted: np.ndarray, axis: int, size: int
) -> tuple[slice | np.ndarray, np.ndarray | int]:
    outside = wanted[(wanted < -size) | (wanted >= size)]
    if outside.size:
        raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {size}")
    if wanted.ndim == 0:
        position = operator.index(wanted) % size
        return slice(position, position + 1), 0
    distinct, inverse = np.unique(np.where(wanted < 0, wanted + size, wanted), return_inverse=True)
    return distinct, inverse.reshape(wanted.shape)


@stable
class Picked:
    """A view of selected positions of each axis. The chain axis and the draw axis must stay."""

    def __init__(self, source: Source, picks: Sequence[Pick]) -> None:
        self._source, self._picks = source, tuple(picks)
        shape, chunks, source_chunks = [], [], iter(source.chunks)
        for pick in picks:
            chunk = 1 if pick is None else next(source_chunks)
            if not isinstance(pick, int):
                shape.append(1 if pick is None else len(pick))
                chunks.append(max(min(_picks_per_chunk(pick, chunk), shape[-1]), 1))
        self.shape: tuple[int, ...] = tuple(shape)
        self.chunks: tuple[int, ...] = tuple(chunks)
        self.dtype: np.dtype = source.dtype

    @property
    def inputs(self) -> Sequence[Source]:
        return [self._source]

    def read(self, selection: Region) -> np.ndarray:
        if 0 in (shape := region_shape(selection)):
            return np.empty(shape, self.dtype)
        region: list[slice | np.ndarray] = []
        orders: list[np.ndarray | None] = []
        parts = iter(selection)
        for pick in self._picks:
            if pick is None:
                next(parts)
            elif isinstance(pick, int):
                region.append(slice(pick, pick + 1))
                orders.append(None)
            else:
                along_axis, order = _sorted_selection(pick, next(parts))
                region.append(along_axis)
                orders.append(order)
        values = self._source.read(tuple(region))
        for axis, order in enumerate(orders):
            values = values if order is None else values.take(order, axis)
        return values.reshape(shape)

    def by_element(self) -> Source:
        return Picked(by_element(self._source), self._picks)


@stable
class OneChain:
    """A view of all chains end to end, as a single chain."""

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
    """A concatenation of sources along the chain axis or the draw axis."""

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
        out, axis = aligned_empty(region_shape(selection), self.dtype), self._axis
        wanted = selection[axis]
        places = positions(wanted)
        cuts = itertools.pairwise(np.searchsorted(places, self._starts).tolist())
        for source, start, (first, last) in zip(self._sources, self._starts, cuts, strict=False):
            if first == last:
                continue
            own = _in_form_of(wanted, places[first:last] - start)
            values = source.read((*selection[:axis], own, *selection[axis + 1 :]))
            if last - first == len(places):
                return values
            out[(slice(None),) * axis + (slice(first, last),)] = values
        return out

    def by_element(self) -> Source:
        return Joined([by_element(source) for source in self._sources], self._axis)


def one_chain(source: Source) -> Source:
    return source if source.shape[0] == 1 else OneChain(source)


def _picks_per_chunk(pick: range | np.ndarray | None, chunk: int) -> int:
    """Count the neighbouring positions that share a chunk. Unsorted ones are read all at once."""
    if pick is None or chunk == 1:
        return 1
    if isinstance(pick, range):
        return -(-chunk // abs(pick.step))
    return chunk if (np.diff(pick) >= 0).all() else len(pick)


def _sorted_selection(
    pick: range | np.ndarray, part: slice | np.ndarray
) -> tuple[slice | np.ndarray, np.ndarray | None]:
    """Return the sorted positions to read for part of a pick, and the order to put them in."""
    if isinstance(pick, range) and isinstance(part, slice) and (run := pick[part]).step > 0:
        return slice(run[0], run[-1] + 1, run.step), None
    places = positions(part)
    wanted = pick.start + pick.step * places if isinstance(pick, range) else pick[places]
    distinct, order = np.unique(wanted, return_inverse=True)
    return distinct, None if np.array_equal(distinct, wanted) else order

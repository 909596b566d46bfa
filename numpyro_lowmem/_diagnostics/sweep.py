"""One pass over a site: large tiles for reading, small pieces of them for computing."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from .._arrays.tiles import Source, by_element, extent, tile_shape, tiles
from .._runtime.budget import Budget
from .._runtime.sizes import MiB
from .sites import Site
from .workers import share_out, workers

Columns = dict[str, np.ndarray]
# From draws shaped (element, chain, draw) to statistics with one value per element.
Statistics = Callable[[np.ndarray], Columns]

# The default budget is half of the machine, far more than is of use here.
_MOST_BYTES = 192 * MiB
_USUAL_TILE_BYTES = 16 * MiB
_READ_BYTES = 4 * MiB
_DRAW_AXES = (0, 1)


def sweep(
    site: Site, statistics: Statistics, scratch_per_value: int, budget: Budget
) -> Iterator[tuple[np.ndarray, Columns]]:
    """Yield flat positions in the event, and the statistics there, until all are covered.

    `scratch_per_value` is the most bytes that `statistics` holds for each value that it is given.
    """
    if not site.size:
        return
    source, count = by_element(site.source), site.chains * site.draws
    budget = budget.at_most(_MOST_BYTES)
    threads, width = share_out(budget.scratch, count * scratch_per_value)
    spare = budget.nbytes - threads * width * count * scratch_per_value
    # A read holds its chunks as well as its result, and the allocator is slow to return either.
    read_bytes = min(_READ_BYTES, max(spare // 16, 1))
    room = (spare - 4 * read_bytes) // source.dtype.itemsize
    one_chunk_wide = count * math.prod(map(min, source.chunks[2:], site.event))
    most = min(max(one_chunk_wide, _USUAL_TILE_BYTES // source.dtype.itemsize), room)
    tile = tile_shape(source.shape, source.chunks, most, _DRAW_AXES)
    read_ahead = 2 * math.prod(tile) <= room

    def compute(
        values: np.ndarray, origin: tuple[slice, ...], piece: tuple[slice, ...]
    ) -> tuple[np.ndarray, Columns]:
        # Gathering first keeps the transposition in the cache; in one step it is twice as slow.
        by_draw = np.ascontiguousarray(values[piece]).reshape(count, -1)
        by_element = np.ascontiguousarray(by_draw.T).reshape(-1, site.chains, site.draws)
        del by_draw
        return _positions(site.event, origin[2:], piece[2:]), statistics(by_element)

    with workers(threads if site.size > width else 1) as start:
        under_way: Iterator[tuple[np.ndarray, Columns]] = iter(())
        for origin in tiles(source.shape, tile):
            if not read_ahead:
                yield from under_way
            shape = extent(origin)
            pieces = tiles(shape, tile_shape(shape, (1,) * len(shape), width * count, _DRAW_AXES))
            previous = under_way
            under_way = start(
                functools.partial(compute, _read(source, origin, read_bytes), origin), pieces
            )
            under_way = (result for result in under_way)  # once spent, it lets go of the tile
            yield from previous
        yield from under_way


def _read(source: Source, selection: tuple[slice, ...], read_bytes: int) -> np.ndarray:
    """Read a tile a few whole chunks at a time, so that it is never held twice."""
    if math.prod(source.chunks) == 1:  # in memory, where a read is a view
        return source.read(selection)
    values = np.empty(extent(selection), source.dtype)
    most = max(read_bytes // source.dtype.itemsize, math.prod(source.chunks))
    for part in tiles(values.shape, tile_shape(values.shape, source.chunks, most)):
        values[part] = source.read(tuple(map(_shifted, selection, part)))
    return values


def _shifted(outer: slice, inner: slice) -> slice:
    return slice(outer.start + inner.start, outer.start + inner.stop)


def _positions(
    event: tuple[int, ...], origin: tuple[slice, ...], piece: tuple[slice, ...]
) -> np.ndarray:
    flat = np.zeros(1, np.intp)
    for size, axis in zip(event, map(_shifted, origin, piece), strict=True):
        flat = np.add.outer(flat * size, np.arange(axis.start, axis.stop)).ravel()
    return flat

"""Finding the sites in some draws, and mapping statistics over a site within the budget.

A site is read in large tiles, and threads compute on small pieces of each tile.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.draw_array import DrawArray, as_source, is_draw_array
from .._arrays.sources import Source, by_element, region_shape, tile_shape, tiles
from .._collect.collect_fields import Sites, choose_sites
from .._map.function import get_draws
from .._runtime.budget import Budget, usable_cores
from .._runtime.devices import without_keys
from .._runtime.options import MiB, pool_under_options
from .._runtime.types import Array, PyTree

# Beyond these, a larger budget buys little speed. Up to them, a larger piece saves more in waiting
# for the GIL than it loses in the cache.
_MAX_SCRATCH = 48 * MiB
_PIECE_SCRATCH = 24 * MiB
# Threads with smaller pieces than this spend their time waiting for the GIL.
_MIN_PIECE_SCRATCH = 2 * MiB

# Each half of a chain needs two draws to have a variance.
MIN_DRAWS = 4

Columns = dict[str, np.ndarray]
# From draws shaped (element, chain, draw) to statistics with one value per element.
Statistics = Callable[[np.ndarray], Columns]

Item = TypeVar("Item")
Result = TypeVar("Result")

# The default budget is half of the machine, far more than is of use here.
_MAX_BUDGET = 192 * MiB
_USUAL_TILE_BYTES = 16 * MiB
_READ_BYTES = 4 * MiB
_DRAW_AXES = (0, 1)


@dataclasses.dataclass(frozen=True)
class Site:
    """One site's draws. Draws without a chain axis count as one chain, whatever the source has."""

    name: str
    source: Source
    chains: int
    draws: int

    @property
    def event(self) -> tuple[int, ...]:
        return self.source.shape[2:]

    @property
    def size(self) -> int:
        return math.prod(self.event)


def find_sites(samples: PyTree, group_by_chain: bool = True, sites: Sites = None) -> list[Site]:
    """Return the sites of `samples`, with NumPyro's names and order. Nothing is loaded."""
    samples = get_draws(samples, group_by_chain)
    named = _named_arrays(samples, group_by_chain)
    chosen = choose_sites(
        sites, {n: (str(key), str(name)) for n, (key, name, _) in enumerate(named)}
    )
    found = [_make_site(named[n][1], named[n][2], group_by_chain) for n in chosen]
    found = [site for site in found if site.chains]
    for site in found[1:]:
        if (site.chains, site.draws) != (found[0].chains, found[0].draws):
            raise ValueError(
                f"The sites have unequal numbers of draws: {_describe_count(found[0])}, but "
                f"{_describe_count(site)}. Pass sites from different runs separately. If the draws "
                "have no chain axis, pass group_by_chain=False, or get them with "
                "get_samples(group_by_chain=True)."
            )
    return found


def require_draws(sites: list[Site]) -> None:
    """Refuse chains that are too short to split."""
    if sites and sites[0].draws < MIN_DRAWS:
        raise ValueError(
            f"Diagnostics need at least {MIN_DRAWS} draws per chain, but "
            f"{_describe_count(sites[0])}. Draw more. If the draws have no chain axis, pass "
            "group_by_chain=False."
        )


def plan_threads(scratch: int, item_bytes: int) -> tuple[int, int]:
    """Return how many threads fit `scratch` bytes, and how many items each may take at once.

    One thread with one item is the floor, whatever that needs.
    """
    scratch = min(scratch, _MAX_SCRATCH)
    threads = max(min(usable_cores(), scratch // max(item_bytes, _MIN_PIECE_SCRATCH)), 1)
    return threads, max(min(scratch // threads, _PIECE_SCRATCH) // item_bytes, 1)


class QuietPool:
    """A thread pool whose tasks run with floating-point warnings off.

    Constant and NaN draws are meant to come out as NaN, and NumPy's error state is per thread.
    """

    def __init__(self, threads: int) -> None:
        name = "numpyro-lowmem-diagnostics"
        self._pool = pool_under_options(threads, name) if threads > 1 else None

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        def call(item: Item) -> Result:
            with np.errstate(all="ignore"):
                return function(item)

        return self._pool.map(call, items) if self._pool else map(call, items)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)  # Ctrl-C waits only for the running pieces


def tiled_map(
    site: Site, statistics: Statistics, scratch_per_value: int, budget: Budget
) -> Iterator[tuple[np.ndarray, Columns]]:
    """Yield flat positions in the event, and the statistics there, until all are covered.

    `scratch_per_value` is the most bytes that `statistics` holds for each value that it is given.
    """
    if not site.size:
        return
    source, count = by_element(site.source), site.chains * site.draws
    budget = budget.at_most(_MAX_BUDGET)
    threads, width = plan_threads(budget.scratch, count * scratch_per_value)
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
        return _flat_positions(site.event, origin[2:], piece[2:]), statistics(by_element)

    with QuietPool(threads if site.size > width else 1) as pool:
        pending: Iterator[tuple[np.ndarray, Columns]] = iter(())
        for origin in tiles(source.shape, tile):
            if not read_ahead:
                yield from pending
            shape = region_shape(origin)
            pieces = tiles(shape, tile_shape(shape, (1,) * len(shape), width * count, _DRAW_AXES))
            previous = pending
            pending = pool.map(
                functools.partial(compute, _read_tile(source, origin, read_bytes), origin), pieces
            )
            pending = (result for result in pending)  # once spent, it frees the tile
            yield from previous
        yield from pending


def _named_arrays(
    samples: PyTree, group_by_chain: bool
) -> list[tuple[str, str, Array | DrawArray]]:
    """Return the top-level key, the full name and the draws of each array."""
    if not isinstance(samples, Mapping):
        leaves = jax.tree.leaves(samples, is_leaf=is_draw_array)
        return [(f"Param:{number}", f"Param:{number}", leaf) for number, leaf in enumerate(leaves)]
    # NumPyro adds the chain axis with a tree map, which sorts the keys of a plain dict.
    names = sorted(samples) if type(samples) is dict and not group_by_chain else list(samples)
    return [
        (name, f"{name}{jax.tree_util.keystr(path)}" if path else name, leaf)
        for name in names
        for path, leaf in jax.tree.leaves_with_path(samples[name], is_leaf=is_draw_array)
    ]


def _make_site(name: str, draws: Array | DrawArray, group_by_chain: bool) -> Site:
    draws = without_keys(draws)
    shape = getattr(draws, "shape", ())
    if group_by_chain and shape == (0,):
        draws = draws.reshape(0, 0)
    elif len(shape) < 1 + group_by_chain:
        raise ValueError(
            f"Site {name!r} has shape {shape}, but draws must be an array shaped (chain, draw, ...)"
            ", or (draw, ...) with group_by_chain=False."
        )
    source = as_source(draws, group_by_chain)
    if source.dtype.kind not in "biu" and not jnp.issubdtype(source.dtype, jnp.floating):
        raise TypeError(
            f"Site {name!r} holds {source.dtype} values, but diagnostics need real numbers. "
            "Leave it out, or convert it."
        )
    chains, count = source.shape[:2]
    if group_by_chain:
        return Site(name, source, chains, count)
    return Site(name, source, 1, chains * count)


def _describe_count(site: Site) -> str:
    return f"{site.name!r} has {site.chains} chain(s) of {site.draws}"


def _read_tile(source: Source, selection: tuple[slice, ...], read_bytes: int) -> np.ndarray:
    """Read a tile a few whole chunks at a time, so that it is never held twice."""
    if math.prod(source.chunks) == 1:  # in memory, where a read is a view
        return source.read(selection)
    values = np.empty(region_shape(selection), source.dtype)
    most = max(read_bytes // source.dtype.itemsize, math.prod(source.chunks))
    for part in tiles(values.shape, tile_shape(values.shape, source.chunks, most)):
        values[part] = source.read(tuple(map(_shifted, selection, part)))
    return values


def _shifted(outer: slice, inner: slice) -> slice:
    return slice(outer.start + inner.start, outer.start + inner.stop)


def _flat_positions(
    event: tuple[int, ...], origin: tuple[slice, ...], piece: tuple[slice, ...]
) -> np.ndarray:
    """Return the flat positions in the event of a piece of the tile at `origin`."""
    flat = np.zeros(1, np.intp)
    for size, axis in zip(event, map(_shifted, origin, piece), strict=True):
        flat = np.add.outer(flat * size, np.arange(axis.start, axis.stop)).ravel()
    return flat

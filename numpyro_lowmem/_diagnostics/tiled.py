"""One pass over a site: large tiles for reading, small pieces of them for computing."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.draw_array import as_source, is_lazy
from .._arrays.sources import Source, by_element, extent, tile_shape, tiles
from .._collect.collect_fields import Sites, choose_sites
from .._map.function import draws_of
from .._runtime.budget import Budget, usable_cores
from .._runtime.devices import without_keys
from .._runtime.options import MiB, pool_under_options

# Beyond these, a larger budget buys little speed. Up to them, a larger piece saves more in turns
# at the interpreter's lock than it loses in the cache.
_MOST_SCRATCH = 48 * MiB
_PIECE_SCRATCH = 24 * MiB
# Threads with smaller pieces than this spend their time waiting for the interpreter's lock.
_LEAST_PIECE_SCRATCH = 2 * MiB


def share_out(scratch: int, item_bytes: int) -> tuple[int, int]:
    """How many threads to run, and how many items each may take at once, within `scratch` bytes.

    One thread with one item is the floor, whatever that needs.
    """
    scratch = min(scratch, _MOST_SCRATCH)
    threads = max(min(usable_cores(), scratch // max(item_bytes, _LEAST_PIECE_SCRATCH)), 1)
    return threads, max(min(scratch // threads, _PIECE_SCRATCH) // item_bytes, 1)


@contextlib.contextmanager
def workers(threads: int) -> Iterator[Callable[[Callable[..., Any], Iterable[Any]], Iterator[Any]]]:
    """A `map` on `threads` threads, with floating-point warnings off.

    Constant and NaN draws are meant to come out as NaN, and NumPy's error state is per thread.
    """
    pool = pool_under_options(threads, "numpyro-lowmem-diagnostics") if threads > 1 else None

    def quiet_map(function: Callable[..., Any], items: Iterable[Any]) -> Iterator[Any]:
        def call(item: Any) -> Any:
            with np.errstate(all="ignore"):
                return function(item)

        return pool.map(call, items) if pool else map(call, items)

    try:
        yield quiet_map
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)  # Ctrl-C waits only for the pieces under way


# Each half of a chain needs two draws to have a variance.
LEAST_DRAWS = 4


@dataclasses.dataclass(frozen=True)
class Site:
    """One site's draws, and the chains that they count as, which may be fewer than the source's."""

    name: Any
    source: Source
    chains: int
    draws: int

    @property
    def event(self) -> tuple[int, ...]:
        return self.source.shape[2:]

    @property
    def size(self) -> int:
        return math.prod(self.event)


def find_sites(samples: Any, group_by_chain: bool = True, sites: Sites = None) -> list[Site]:
    """The sites of `samples`, with NumPyro's names and order. Nothing is loaded."""
    samples = draws_of(samples, group_by_chain)
    named = _named(samples, group_by_chain)
    chosen = choose_sites(
        sites, {n: (str(key), str(name)) for n, (key, name, _) in enumerate(named)}
    )
    found = [_site(named[n][1], named[n][2], group_by_chain) for n in chosen]
    found = [site for site in found if site.chains]
    for site in found[1:]:
        if (site.chains, site.draws) != (found[0].chains, found[0].draws):
            raise ValueError(
                f"The sites have unequal numbers of draws: {_count(found[0])}, but {_count(site)}. "
                "Pass sites from different runs separately. If the draws have no chain axis, pass "
                "group_by_chain=False, or get them with get_samples(group_by_chain=True)."
            )
    return found


def require_draws(sites: list[Site]) -> None:
    """Refuse chains that are too short to split."""
    if sites and sites[0].draws < LEAST_DRAWS:
        raise ValueError(
            f"Diagnostics need at least {LEAST_DRAWS} draws per chain, but {_count(sites[0])}. "
            "Draw more. If the draws have no chain axis, pass group_by_chain=False."
        )


def _named(samples: Any, group_by_chain: bool) -> list[tuple[Any, Any, Any]]:
    """Each array, after the key that it is under and its own name."""
    if not isinstance(samples, Mapping):
        leaves = jax.tree.leaves(samples, is_leaf=is_lazy)
        return [(f"Param:{number}", f"Param:{number}", leaf) for number, leaf in enumerate(leaves)]
    # NumPyro adds the chain axis with a tree map, which sorts the keys of a plain dict.
    names = sorted(samples) if type(samples) is dict and not group_by_chain else list(samples)
    return [
        (name, f"{name}{jax.tree_util.keystr(path)}" if path else name, leaf)
        for name in names
        for path, leaf in jax.tree.leaves_with_path(samples[name], is_leaf=is_lazy)
    ]


def _site(name: Any, draws: Any, group_by_chain: bool) -> Site:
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


def _count(site: Site) -> str:
    return f"{site.name!r} has {site.chains} chain(s) of {site.draws}"


Columns = dict[str, np.ndarray]
# From draws shaped (element, chain, draw) to statistics with one value per element.
Statistics = Callable[[np.ndarray], Columns]

# The default budget is half of the machine, far more than is of use here.
_MOST_BYTES = 192 * MiB
_USUAL_TILE_BYTES = 16 * MiB
_READ_BYTES = 4 * MiB
_DRAW_AXES = (0, 1)


def tiled_map(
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

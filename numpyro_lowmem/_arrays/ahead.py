"""Reading the next tiles while one is worked on. A single read leaves the cores half idle."""

import collections
import contextvars
import itertools
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from .._runtime.budget import usable_cores
from .tiles import MemorySource, Region, Source

_is_ahead = contextvars.ContextVar("numpyro_lowmem_reads_ahead", default=False)


def read_ahead(
    source: Source, regions: Iterable[Region], threads: int = 2
) -> Generator[np.ndarray, None, None]:
    """The regions' values in order, with up to `threads` more of them in memory."""
    regions, threads = iter(regions), min(threads, usable_cores())
    first = list(itertools.islice(regions, 2))
    regions = itertools.chain(first, regions)
    if min(len(first), threads) < 2 or _is_ahead.get() or not _suits_threads(source):
        yield from map(source.read, regions)
        return

    def read(region: Region) -> np.ndarray:
        _is_ahead.set(True)
        return source.read(region)

    waiting: collections.deque[Future[np.ndarray]] = collections.deque()
    with ThreadPoolExecutor(threads, "numpyro-lowmem-reader") as pool:
        for region in regions:
            # The context has the options, and NumPy's `errstate`.
            waiting.append(pool.submit(contextvars.copy_context().run, read, region))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def _suits_threads(source: Source) -> bool:
    """Memory gains nothing. A computed site traces its model, which only one thread may do."""
    return not (isinstance(source, MemorySource) or _is_computed(source))


def _is_computed(source: Source) -> bool:
    inputs = getattr(source, "inputs", None)
    return hasattr(source, "by_element") if inputs is None else any(map(_is_computed, inputs))

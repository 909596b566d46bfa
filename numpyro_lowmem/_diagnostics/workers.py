"""Running NumPy on several cores within a limit on scratch memory."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from .._runtime.budget import usable_cores
from .._runtime.options import pool_under_options
from .._runtime.sizes import MiB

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

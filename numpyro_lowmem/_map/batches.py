"""The host's loop of a map: one batch is read, some are computed, and one is consumed at a time."""

import collections
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import numpy as np

from .._runtime import pacing
from .._runtime.budget import Tidier
from .._runtime.devices import uses_x64
from .._runtime.options import pool_under_options
from .._runtime.timing import Stopwatch, device_names
from .mapper import Mapper

Span = tuple[int, int]
"""The first row of some, and the row after their last."""
Consume = Callable[[int, int, list[jax.Array]], Future[Any] | None]
"""Takes a batch's first row, its count and its arrays. A future says when those are free again."""

# A batch may take this many times the usual time, if it then reaches the end of its span. A whole
# block is written from where it is, whereas parts are first copied into one more.
_LEEWAY = 6


class _Batch(NamedTuple):
    span: Span
    future: Future[Any]


class _InThisThread(Executor):
    """Another thread would keep, in an arena of its own, as much memory as it had ever used."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


def map_batches(
    mapper: Mapper,
    spans: Iterable[Span],
    consume: Consume,
    *,
    watch: Stopwatch | None = None,
    threads: int = 1,
    is_stopping: Callable[[], bool] = bool,
) -> None:
    """Compute each span in batches, on `threads` threads, and consume them in order.

    A slow model gets batches of fewer draws than there is room for, so that the caller has a turn
    every few seconds at most. Once `is_stopping`, those that are under way are the last.
    """
    watch, todo, x64 = watch or Stopwatch(), collections.deque(spans), uses_x64()
    full_batches = sum(-(-(stop - start) // mapper.size) for start, stop in todo)
    overlaps = mapper.can_overlap
    watch.workers = threads = max(min(threads, full_batches), 1) if overlaps else 1
    pace, under_way = pacing.Pace(), collections.deque[_Batch]()
    draw_seconds, tidier = math.inf, Tidier(mapper.budget)
    # An accelerator has its next batch waiting, so it computes while this one is copied.
    depth = threads + mapper.is_on_accelerator

    def read_next() -> _Batch | None:
        if not todo:
            return None
        start, stop = todo.popleft()
        count = min(stop - start, mapper.size)
        # A vectorized batch takes as long however few of its rows are used.
        if not mapper.vectorize and count * draw_seconds > _LEEWAY * pace.seconds:
            count = min(count, pace.steps)
        if start + count < stop:
            todo.appendleft((start + count, stop))
        return _Batch((start, start + count), reader.submit(mapper.read, start, start + count))

    def compute(batch: _Batch) -> tuple[list[jax.Array], float]:
        with watch.measuring("waiting_on_store", shared=True):
            inputs: list[np.ndarray] = batch.future.result()
        with watch.measuring("sampling", shared=True), jax.enable_x64(x64):
            block, began = mapper.pool.take(), time.perf_counter()
            blocks = [mapper.call(block, inputs, batch.span[1] - batch.span[0])]
            seconds = time.perf_counter() - began
            if seconds > pace.seconds / 2 and not (pace.overhead or mapper.vectorize):
                pace.measure_overhead(lambda: blocks.append(mapper.call(blocks.pop(), inputs, 0)))
            return blocks[0], seconds

    with (
        pool_under_options(1, "lowmem-reader") if overlaps else _InThisThread() as reader,
        ThreadPoolExecutor(threads, "lowmem-batch") if overlaps else _InThisThread() as computers,
    ):
        ahead = None
        while True:
            ahead = ahead or read_next()
            while ahead is not None and len(under_way) < depth and not is_stopping():
                under_way.append(_Batch(ahead.span, computers.submit(compute, ahead)))
                ahead = read_next() if overlaps else None
            if not under_way:
                return
            start, stop = under_way[0].span
            try:
                arrays, seconds = under_way[0].future.result()
            except Exception as error:
                undone = [*under_way, *([ahead] if ahead else [])]
                wait([batch.future for batch in undone])
                mapper.shrink(error)
                todo.extendleft(batch.span for batch in reversed(undone))
                under_way.clear()
                ahead = None
                continue
            under_way.popleft()
            pace.learn(stop - start, seconds)
            draw_seconds = seconds / (stop - start)
            watch.count(stop - start)
            watch.device = watch.device or device_names(arrays)
            with watch.measuring("waiting_on_store", shared=True):
                if not overlaps:
                    tidier.tidy()
                freed = consume(start, stop - start, arrays)
                mapper.pool.give(arrays, freed)
                if freed and not overlaps:
                    wait([freed])
            tidier.tidy()

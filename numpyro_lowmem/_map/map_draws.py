"""`map_draws`: a function of one draw, over all draws, into memory or a temporary store."""

import collections
import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import numpy as np

from .._arrays.draw_array import is_lazy
from .._collect.collect_fields import leaves_of, select
from .._collect.output import Output
from .._collect.sink import Block
from .._job.job import Job
from .._runtime import timing
from .._runtime.budget import Budget, MallocTrimmer
from .._runtime.devices import to_host, uses_x64
from .._runtime.messages import bars_allowed, progress_bar
from .._runtime.options import pool_under_options
from .._runtime.timing import Stopwatch, device_names
from .._runtime.types import PyTree
from .._store.host import Draws, delivered
from .._store.schema import Layout
from .._tracing.compile import cache_of
from .function import DrawFunction, Samples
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
    pace, under_way = timing.Pace(), collections.deque[_Batch]()
    draw_seconds, tidier = math.inf, MallocTrimmer(mapper.budget)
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


# A bar appears only once the work has taken this long.
QUIET_SECONDS = 3.0


def fill(job: Job, mapper: Mapper, label: str | None) -> bool:
    """Compute what the job's table lacks, until the job is stopping. True if it is then full."""
    layout, taken = job.sink.table.layout, job.sink.taken
    spans = [
        s for chain, n in enumerate(taken) for s in spans_of(layout, chain, n, layout.num_draws)
    ]
    with bar(layout.num_chains * layout.num_draws, label, initial=sum(taken)) as shown:
        fill_spans(job, mapper, spans, shown.update, mapper.most_threads, job.is_stopping)
    return min(job.sink.taken) == layout.num_draws


def fill_spans(
    job: Job,
    mapper: Mapper,
    spans: Sequence[Span],
    show: Callable[[int], object],
    threads: int,
    is_stopping: Callable[[], bool],
) -> None:
    """Compute these draws into the job's sink, and commit all that have been computed."""
    sink, policy = job.sink, job.policy
    per_chain, draw_bytes = sink.table.layout.num_draws, sink.table.schema.stored_nbytes
    uncommitted = 0
    last_chain: int | None = None

    def commits_block() -> bool:
        nonlocal uncommitted
        if is_due := policy.is_due(timing.CALL_SECONDS, uncommitted * draw_bytes):
            policy.note_commit()
            uncommitted = 0
        return is_due

    def commit_now() -> None:
        nonlocal uncommitted
        if uncommitted and last_chain is not None:
            sink.commit_gathered(last_chain)
            policy.note_commit()
        uncommitted = 0

    def consume(start: int, count: int, arrays: list[jax.Array]) -> Future[None] | None:
        nonlocal uncommitted, last_chain
        sink.report()
        if (chain := start // per_chain) != last_chain:
            commit_now()
        last_chain, uncommitted, written = chain, uncommitted + count, None
        if sink.is_whole_block(chain, count):
            written = sink.submit(Block(chain, count, arrays, commit=commits_block()))
        else:
            sink.gather(chain, count, list(map(to_host, arrays)), commits_block)
        if policy.is_late(timing.CALL_SECONDS):
            commit_now()
        show(count)
        return written

    try:
        map_batches(
            mapper, spans, consume, watch=job.watch, threads=threads, is_stopping=is_stopping
        )
    finally:
        commit_now()


def spans_of(layout: Layout, chain: int, start: int, stop: int) -> list[Span]:
    """Some draws of a chain, block by block, numbered through all the chains."""
    spans, first = [], chain * layout.num_draws
    while start < stop:
        end = layout.next_stop(start, min(layout.block_size, stop - start))
        spans.append((first + start, first + end))
        start = end
    return spans


def bar(total: int, label: str | None, initial: int = 0, unit: str = "draw") -> Any:
    """A progress bar that stays hidden for quick work, and without a label."""
    enabled = label is not None and bars_allowed()
    return progress_bar(
        total, label or "", enabled=enabled, initial=initial, delay=QUIET_SECONDS, unit=unit
    )


@dataclasses.dataclass(frozen=True)
class Mapped:
    """The results of a function for every draw."""

    draws: Draws
    batch_shape: tuple[int, ...]

    def tree(self) -> PyTree:
        """The arrays, with the batch axes of the draws that they were made from."""
        if len(self.batch_shape) in (1, 2):
            return self.draws.tree(group_by_chain=len(self.batch_shape) == 2)
        return jax.tree.map(
            lambda x: delivered(np.asarray(x).reshape(self.batch_shape + x.shape[1:])),
            self.draws.tree(group_by_chain=False),
            is_leaf=is_lazy,
        )


def map_draws(
    function: DrawFunction,
    samples: Samples,
    *,
    owner: object,
    group: str,
    label: str,
    site: str | None = None,
    vectorize: bool = False,
    budget: Budget | None = None,
) -> Mapped:
    """Compute a function for each of the samples, under the options in force.

    :param owner: the compiled function is kept for as long as this lives.
    :param group: the results' group, should they go to a temporary store.
    :param label: the name of the progress bar.
    :param site: the only entry to keep of the dict that the function returns.
    """
    shapes = function.shapes if site is None else {site: function.shapes[site]}
    selection = select(shapes, leaves_of(shapes, group), ())
    kept = function.only(selection.kept) if site is None else function.only_site(site)
    with Job(memory_budget=budget) as job:
        output = Output(
            selection=selection,
            num_chains=samples.num_chains,
            num_draws=samples.count // samples.num_chains,
            target=job.target,
            budget=job.budget,
            is_scratch=True,
        )
        mapper = Mapper(
            kept,
            samples.rows(),
            budget=job.budget,
            cache=cache_of(owner),
            device=job.device,
            vectorize=vectorize,
        )
        mapper.fit(job.open(output).block_size)
        job.run(lambda: fill(job, mapper, label), progress=lambda: None)
        return Mapped(job.sink.draws(job.budget), samples.batch_shape)

"""Mapping a function over draws in batches.

Each level builds on the next: `map_draws` is a whole job with temporary results, `map_into` runs a
job whose table is open, `fill_spans` writes and commits, and `map_batches` overlaps reading,
computing and consuming.
"""

import collections
import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np

from .._arrays.draw_array import is_draw_array
from .._collect.collect_fields import Selection, name_leaves, select_fields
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
from .._store.host import Draws, as_result_array
from .._store.schema import Layout
from .._tracing.compile import cache_of
from .function import DrawFunction, Samples
from .mapper import Mapper

Span = tuple[int, int]
"""A range of rows: its start, and its exclusive stop."""
Consume = Callable[[int, int, list[jax.Array]], Future[None] | None]
"""Takes a batch's start, count and arrays. It returns a future if it still uses the arrays."""
P = ParamSpec("P")
Result = TypeVar("Result")

# A batch may take this many times the usual time if that completes its span, because a whole block
# is written in place, whereas parts are first copied into another block.
_LEEWAY = 6

# A progress bar appears only after this long.
QUIET_SECONDS = 3.0


@dataclasses.dataclass(frozen=True)
class Mapped:
    """The results of a function for every draw."""

    draws: Draws
    batch_shape: tuple[int, ...]

    def tree(self) -> PyTree:
        """Return the arrays, with the batch axes of the draws that they were computed from."""
        if len(self.batch_shape) in (1, 2):
            return self.draws.tree(group_by_chain=len(self.batch_shape) == 2)
        return jax.tree.map(
            lambda x: as_result_array(np.asarray(x).reshape(self.batch_shape + x.shape[1:])),
            self.draws.tree(group_by_chain=False),
            is_leaf=is_draw_array,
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
    """Compute a function for each draw, into memory or a temporary store.

    :param owner: the compiled function is kept for as long as this lives.
    :param group: the results' group, should they go to a temporary store.
    :param label: the name of the progress bar.
    :param site: the only entry to keep of the dict that the function returns.
    """
    shapes = function.shapes if site is None else {site: function.shapes[site]}
    selection = select_fields(shapes, name_leaves(shapes, group), ())
    kept = function.only(selection.kept) if site is None else function.only_site(site)
    with Job(memory_budget=budget) as job:
        output = dataclasses.replace(output_for(job, samples, selection), is_scratch=True)
        mapper = Mapper(
            kept,
            samples.rows(),
            budget=job.budget,
            cache=cache_of(owner),
            device=job.device,
            vectorize=vectorize,
        )
        mapper.fit(job.open(output).block_size)
        # Temporary results cannot be resumed, so a stop has no progress to report.
        job.run(lambda: fill_table(job, mapper, label), progress=lambda: None)
        return Mapped(job.sink.draws(job.budget), samples.batch_shape)


def output_for(job: Job, samples: Samples, selection: Selection) -> Output:
    """Return the output of a job that makes one draw of `selection` for each of the samples."""
    return Output(
        selection=selection,
        num_chains=samples.num_chains,
        num_draws=samples.count // samples.num_chains,
        target=job.target,
        budget=job.budget,
    )


def map_into(job: Job, mapper: Mapper, label: str | None, exact: bool = False) -> None:
    """Compile the mapper, and run a job until its open table is full.

    :param label: the name of the progress bar, or `None` for no bar.
    :param exact: whether to try a whole block as the batch, as the user has asked for that size.
    """
    if min(job.sink.counts) == job.sink.table.layout.num_draws:
        return
    with job.watch.measuring("compiling"):
        mapper.fit(job.sink.block_size, exact)
    job.run(lambda: fill_table(job, mapper, label), lambda: describe_progress(job))


def describe_progress(job: Job) -> str | None:
    """Return how many draws the job has written to disk, in words, or `None` if it has none."""
    sink = job.sink
    done, total = sum(sink.counts), len(sink.counts) * sink.table.layout.num_draws
    return f"{done} of {total} draws" if done and sink.location else None


def fill_table(job: Job, mapper: Mapper, label: str | None) -> bool:
    """Compute the table's missing draws until the job stops. Return whether it is then full."""
    layout, taken = job.sink.table.layout, job.sink.taken
    spans = [
        span
        for chain, start in enumerate(taken)
        for span in block_spans(layout, chain, start, layout.num_draws)
    ]
    with delayed_bar(layout.num_chains * layout.num_draws, label, initial=sum(taken)) as progress:
        fill_spans(job, mapper, spans, progress.update, mapper.max_threads, job.is_stopping)
    return min(job.sink.taken) == layout.num_draws


def fill_spans(
    job: Job,
    mapper: Mapper,
    spans: Sequence[Span],
    on_progress: Callable[[int], object],
    threads: int,
    is_stopping: Callable[[], bool],
) -> None:
    """Compute these spans into the job's sink. However it ends, what was computed is committed."""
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
        on_progress(count)
        return written

    try:
        map_batches(
            mapper, spans, consume, watch=job.watch, threads=threads, is_stopping=is_stopping
        )
    finally:
        commit_now()


def block_spans(layout: Layout, chain: int, start: int, stop: int) -> list[Span]:
    """Split a range of a chain's draws into blocks, numbering the rows across all chains."""
    spans, first = [], chain * layout.num_draws
    while start < stop:
        end = layout.next_stop(start, min(layout.block_size, stop - start))
        spans.append((first + start, first + end))
        start = end
    return spans


def delayed_bar(total: int, label: str | None, initial: int = 0, unit: str = "draw") -> Any:
    """Return a progress bar that stays hidden for quick work, or if `label` is `None`."""
    enabled = label is not None and bars_allowed()
    return progress_bar(
        total, label or "", enabled=enabled, initial=initial, delay=QUIET_SECONDS, unit=unit
    )


class _PendingBatch(NamedTuple, Generic[Result]):
    """A batch that is being read or computed."""

    span: Span
    future: Future[Result]


class _InlineExecutor(Executor):
    """Runs tasks in the calling thread. Another would keep its peak memory in a malloc arena."""

    def submit(
        self, function: Callable[P, Result], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[Result]:
        future: Future[Result] = Future()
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
    """Compute each span in batches, on `threads` threads, and consume the batches in order.

    A slow model gets smaller batches than would fit, so that `consume` runs every few seconds. No
    batch is started once `is_stopping` returns true.
    """
    watch, remaining, x64 = watch or Stopwatch(), collections.deque(spans), uses_x64()
    full_batches = sum(-(-(stop - start) // mapper.size) for start, stop in remaining)
    overlaps = mapper.can_overlap
    watch.workers = threads = max(min(threads, full_batches), 1) if overlaps else 1
    pace, in_flight = (
        timing.Pace(),
        collections.deque[_PendingBatch[tuple[list[jax.Array], float]]](),
    )
    draw_seconds, trimmer = math.inf, MallocTrimmer(mapper.budget)
    # Queue one more batch on an accelerator, which then computes while the last is copied out.
    depth = threads + mapper.is_on_accelerator

    def read_next() -> _PendingBatch[list[np.ndarray]] | None:
        if not remaining:
            return None
        start, stop = remaining.popleft()
        count = min(stop - start, mapper.size)
        # A vectorized batch takes as long however few of its rows are used.
        if not mapper.vectorize and count * draw_seconds > _LEEWAY * pace.seconds:
            count = min(count, pace.steps)
        if start + count < stop:
            remaining.appendleft((start + count, stop))
        return _PendingBatch(
            (start, start + count), reader.submit(mapper.read, start, start + count)
        )

    def compute(batch: _PendingBatch[list[np.ndarray]]) -> tuple[list[jax.Array], float]:
        with watch.measuring("waiting_on_store", shared=True):
            inputs = batch.future.result()
        with watch.measuring("sampling", shared=True), jax.enable_x64(x64):
            block, began = mapper.pool.take(), time.perf_counter()
            blocks = [mapper.call(block, inputs, batch.span[1] - batch.span[0])]
            seconds = time.perf_counter() - began
            if seconds > pace.seconds / 2 and not (pace.overhead or mapper.vectorize):
                pace.measure_overhead(lambda: blocks.append(mapper.call(blocks.pop(), inputs, 0)))
            return blocks[0], seconds

    with (
        pool_under_options(1, "lowmem-reader") if overlaps else _InlineExecutor() as reader,
        ThreadPoolExecutor(threads, "lowmem-batch")
        if overlaps
        else _InlineExecutor() as compute_pool,
    ):
        prefetched = None
        while True:
            prefetched = prefetched or read_next()
            while prefetched is not None and len(in_flight) < depth and not is_stopping():
                in_flight.append(
                    _PendingBatch(prefetched.span, compute_pool.submit(compute, prefetched))
                )
                prefetched = read_next() if overlaps else None
            if not in_flight:
                return
            start, stop = in_flight[0].span
            try:
                arrays, seconds = in_flight[0].future.result()
            except Exception as error:
                unfinished: list[_PendingBatch[Any]] = [
                    *in_flight,
                    *([prefetched] if prefetched else []),
                ]
                wait([batch.future for batch in unfinished])
                mapper.shrink(error)
                remaining.extendleft(batch.span for batch in reversed(unfinished))
                in_flight.clear()
                prefetched = None
                continue
            in_flight.popleft()
            pace.update_limits(stop - start, seconds)
            draw_seconds = seconds / (stop - start)
            watch.count(stop - start)
            watch.device = watch.device or device_names(arrays)
            with watch.measuring("waiting_on_store", shared=True):
                if not overlaps:
                    trimmer.trim()
                freed = consume(start, stop - start, arrays)
                mapper.pool.put_back(arrays, freed)
                if freed and not overlaps:
                    wait([freed])
            trimmer.trim()

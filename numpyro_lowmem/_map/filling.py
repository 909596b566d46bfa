"""Filling a job's table with a mapped function's results."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import jax

from .._collect.pipeline import Block
from .._job.job import Job
from .._runtime import pacing
from .._runtime.devices import to_host
from .._runtime.progress import bars_allowed, progress_bar
from .._store.protocol import Layout
from .batches import Span, map_batches
from .mapper import Mapper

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
        if is_due := policy.is_due(pacing.CALL_SECONDS, uncommitted * draw_bytes):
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
        if policy.is_late(pacing.CALL_SECONDS):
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

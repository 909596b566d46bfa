"""Prediction on an executor. Workers write ranges of draws, and the client commits them."""

import dataclasses
import functools
import math
import threading
import time
from typing import cast

from .._cluster.dispatch import RangeWriter
from .._cluster.executors import model_lock
from .._collect.collect_fields import moments_bytes
from .._job.job import Job, WorkerJob, WorkerTask
from .._map.map_draws import block_spans, delayed_bar, fill_spans
from .._map.mapper import CompiledBatch, Mapper
from .._store.reader import DiskTable
from .._store.schema import Commit
from .._tracing.compile import ProgramCache
from .draw import Prediction
from .fingerprint import run_spec

# Enough for workers to finish together, and few enough that each is worth sending.
TASKS_PER_WORKER = 8


@dataclasses.dataclass
class PredictionWork:
    """The prediction that each worker is sent once. Each of its threads gets its own `Mapper`."""

    prediction: Prediction
    is_size_exact: bool
    """Whether the user has chosen the size of a batch."""
    is_checked: bool = False

    def prepare(self) -> "PredictionWork":
        self._traced, self._local = self.prediction.trace(is_checked=True), threading.local()
        self._cache: ProgramCache[CompiledBatch] = ProgramCache()
        return self

    def predict(self, job: WorkerJob, *, chain: int, start: int, stop: int) -> None:
        """Compute draws `start` to `stop` of a chain. No other task writes to their shards."""
        table = job.table()
        size = table.layout.block_size
        writer = RangeWriter(table, job.fencing_token, chain, start)
        job.watch.end_setup(())
        with job.watch.measuring("compiling"):
            mapper = self._mapper(job, size)
        job.open_sink(writer, size, moments_bytes(table.schema))
        # The client commits only when a task returns, so a task must not run for long.
        deadline = time.monotonic() + job.policy.longest_gap

        def should_stop() -> bool:
            has_begun = job.sink.taken[chain] > start
            return job.is_stopping() or (has_begun and time.monotonic() > deadline)

        spans = block_spans(table.layout, chain, start, stop)
        fill_spans(job, mapper, spans, on_progress=bool, threads=1, is_stopping=should_stop)
        job.sink.close()
        job.outcome.reached = writer.last_commit(chain)

    def _mapper(self, job: WorkerJob, block_size: int) -> Mapper:
        """Return this thread's mapper. The first thread also checks the client's fingerprint."""
        if not hasattr(self._local, "mapper"):
            with model_lock():
                if not self.is_checked:
                    job.require_same(run_spec(self._traced, job.device, None))
                    self.is_checked = True
                mapper = self._traced.mapper(job, self._cache)
                mapper.fit(block_size, self.is_size_exact)
            self._local.mapper = mapper
        return self._local.mapper


class RangeScheduler:
    """Splits a prediction into ranges for the workers, and commits finished ranges in order."""

    def __init__(self, job: Job) -> None:
        assert job.workers is not None
        self._job, self._dispatch = job, job.dispatch()
        self._table = table = cast(DiskTable, job.sink.table)
        layout, job.watch.workers = table.layout, job.workers.size
        shards = (spec.shard[1] for spec in table.manifest.arrays.values())
        unit, tasks = math.lcm(layout.block_size, *shards), TASKS_PER_WORKER * job.workers.size
        self._total = layout.num_chains * layout.num_draws
        self._length = unit * max(round(self._total / max(tasks, 4 * TASKS_PER_WORKER) / unit), 1)
        self._written: dict[tuple[int, int], Commit] = {}

    def fill(self, label: str | None) -> bool:
        """Have the workers compute the table's missing draws. Return whether it is then full."""

        def on_done(key: tuple[int, int], reached: Commit) -> None:
            self._written[key] = reached
            self._commit(key[0])
            ahead = sum(done.count - start for (_, start), done in self._written.items())
            progress.update(sum(self._table.counts) + ahead - progress.n)

        def on_refresh(discards: bool) -> None:
            if discards:
                self._written.clear()

        with delayed_bar(self._total, label, sum(self._table.counts)) as progress:
            self._dispatch.run(self._list_tasks, on_done, on_refresh)
        return sum(self._table.counts) == self._total

    def _list_tasks(self) -> dict[tuple[int, int], WorkerTask[PredictionWork]]:
        tasks, total = {}, self._table.layout.num_draws
        for chain, count in enumerate(self._table.counts):
            for first in range(count - count % self._length, total, self._length):
                done, stop = self._written.get((chain, first)), min(first + self._length, total)
                if (start := max(count, done.count if done else first)) < stop:
                    work = functools.partial(
                        PredictionWork.predict, chain=chain, start=start, stop=stop
                    )
                    tasks[chain, first] = self._job.make_task(self._dispatch.write_token, work)
                if self._table.schema.reduced:  # running moments need the draws in order
                    break
        return tasks

    def _commit(self, chain: int) -> None:
        """Commit the written ranges that directly follow a chain's last commit."""
        count, latest = self._table.counts[chain], None
        while done := self._written.pop((chain, count - count % self._length), None):
            if done.count > count:
                count, latest = done.count, done
        if latest is not None:
            self._dispatch.commit(chain, latest)

"""Ranges of predictions as an executor's tasks. Workers write shards, and the client commits."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable
from typing import cast

from .._cluster.dispatch import Outcome, RangeWriter, WriteToken
from .._cluster.executors import tracing_turn
from .._collect.collect_fields import reduced_bytes
from .._fingerprint.compare import Fingerprint
from .._job.job import Job, WorkerJob
from .._map.map_draws import bar, fill_spans, spans_of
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
    """What a worker is sent once. Each of its threads then maps with buffers of its own."""

    prediction: Prediction
    is_size_exact: bool
    """Whether the user has chosen the size of a batch."""
    is_checked: bool = False

    def prepare(self) -> "PredictionWork":
        self._traced, self._own = self.prediction.trace(is_checked=True), threading.local()
        self._cache: ProgramCache[CompiledBatch] = ProgramCache()
        return self

    def mapper(self, shift: WorkerJob, block_size: int, clients: Fingerprint) -> Mapper:
        if not hasattr(self._own, "mapper"):
            with tracing_turn():
                if not self.is_checked:
                    shift.require_same(clients, run_spec(self._traced, shift.device, None))
                    self.is_checked = True
                mapper = self._traced.mapper(shift, self._cache)
                mapper.fit(block_size, self.is_size_exact)
            self._own.mapper = mapper
        return self._own.mapper


@dataclasses.dataclass(frozen=True, kw_only=True)
class RangeTask:
    """Draws `start` to `stop` of a chain. No other task writes to their shards."""

    delegation: WriteToken
    fingerprint: Fingerprint
    memory_budget: int | None
    chain: int
    start: int
    stop: int

    def __call__(self, prepare: Callable[[], PredictionWork]) -> Outcome:
        shift = WorkerJob(self.delegation, self.memory_budget)
        return shift.serve(lambda shift: self._predict(prepare(), shift))

    def _predict(self, work: PredictionWork, shift: WorkerJob) -> None:
        table = shift.table()
        writer, size = (
            RangeWriter(table, shift.permit, self.chain, self.start),
            table.layout.block_size,
        )
        shift.watch.end_setup(())
        with shift.watch.measuring("compiling"):
            mapper = work.mapper(shift, size, self.fingerprint)
        shift.write_to(writer, size, reduced_bytes(table.schema))
        # Only the client commits, and only what a task has reported. So a task is not long.
        deadline = time.monotonic() + shift.policy.longest_gap

        def is_over() -> bool:
            has_begun = shift.sink.taken[self.chain] > self.start
            return shift.is_stopping() or (has_begun and time.monotonic() > deadline)

        spans = spans_of(table.layout, self.chain, self.start, self.stop)
        fill_spans(shift, mapper, spans, show=bool, threads=1, is_stopping=is_over)
        shift.sink.close()
        shift.outcome.reached = writer.last_commit(self.chain)


class Ranges:
    """The client's account of what workers have written, and of how much can be committed."""

    def __init__(self, job: Job) -> None:
        assert job.workers is not None
        self._job, self._dispatch = job, job.dispatch()
        self._table = table = cast(DiskTable, job.sink.table)
        layout, job.watch.workers = table.layout, job.workers.size
        shards = (spec.shard[1] for spec in table.manifest.arrays.values())
        grain, tasks = math.lcm(layout.block_size, *shards), TASKS_PER_WORKER * job.workers.size
        self._total = layout.num_chains * layout.num_draws
        self._length = grain * max(round(self._total / max(tasks, 4 * TASKS_PER_WORKER) / grain), 1)
        self._written: dict[tuple[int, int], Commit] = {}

    def fill(self, label: str | None) -> bool:
        """Have the workers compute what the table lacks. True if it is then full."""

        def on_done(key: tuple[int, int], reached: Commit) -> None:
            self._written[key] = reached
            self._commit(key[0])
            ahead = sum(done.count - start for (_, start), done in self._written.items())
            shown.update(sum(self._table.counts) + ahead - shown.n)

        def on_news(is_void: bool) -> None:
            if is_void:
                self._written.clear()

        with bar(self._total, label, sum(self._table.counts)) as shown:
            self._dispatch.run(self._todo, on_done, on_news)
        return sum(self._table.counts) == self._total

    def _todo(self) -> dict[tuple[int, int], RangeTask]:
        tasks, total = {}, self._table.layout.num_draws
        for chain, count in enumerate(self._table.counts):
            for first in range(count - count % self._length, total, self._length):
                done, stop = self._written.get((chain, first)), min(first + self._length, total)
                if (start := max(count, done.count if done else first)) < stop:
                    tasks[chain, first] = RangeTask(
                        delegation=self._dispatch.delegation,
                        fingerprint=self._job.fingerprint,
                        memory_budget=self._job.budget_for_workers,
                        chain=chain,
                        start=start,
                        stop=stop,
                    )
                if self._table.schema.reduced:  # a reducer takes its draws strictly in order
                    break
        return tasks

    def _commit(self, chain: int) -> None:
        count, latest = self._table.counts[chain], None
        while done := self._written.pop((chain, count - count % self._length), None):
            if done.count > count:
                count, latest = done.count, done
        if latest is not None:
            self._dispatch.commit(chain, latest)

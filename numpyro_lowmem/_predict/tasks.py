"""Ranges of predictions as an executor's tasks. Workers write shards, and the client commits."""

import dataclasses
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, cast

from .._collect.collector import SampleCollector
from .._collect.dispatch import Dispatch, Outcome, Shift
from .._collect.pipeline import Block
from .._runtime.budget import resolve_budget
from .._runtime.executors import WorkerError, Workers
from .._runtime.messages import say
from .._runtime.signals import DeferredSignals
from .._runtime.timing import Stopwatch
from .._store.delegates import Delegation, RangeWriter
from .._store.disk import DiskTable
from .._store.protocol import Commit
from .destination import program_fingerprint
from .gather import bar, spans_of
from .mapper import Mapper
from .request import Request

# Enough for workers to finish together, and few enough that each is worth sending.
TASKS_PER_WORKER = 8


@dataclasses.dataclass(frozen=True)
class PredictionWork:
    """What a worker is sent once."""

    request: Request
    memory_budget: int | None
    batch_size: int | None

    def prepare(self) -> "Prepared":
        return Prepared(self)


class Prepared:
    """The traced stages. Each of a worker's threads maps them with buffers of its own."""

    def __init__(self, work: PredictionWork) -> None:
        self._work, self._plan = work, work.request.trace(is_checked=True)
        self._own, self._lock = threading.local(), threading.Lock()
        self._executables: dict[Any, Any] = {}

    def mapper(self, block_size: int, clients: dict[str, Any]) -> Mapper:
        if not hasattr(self._own, "mapper"):
            with self._lock:
                budget = resolve_budget(self._work.memory_budget)
                mapper = self._plan.mapper(budget, None, self._executables)
                own = program_fingerprint(mapper, None)
                same_versions = all(
                    own["environment"][name] == clients["environment"][name]
                    for name in ("numpyro", "jax")
                )
                if same_versions and own["program"] != clients["program"]:
                    raise WorkerError(
                        "A worker's model or data is not the client's. Pass data to the call as "
                        "arguments, and give the workers the client's code."
                    )
                mapper.fit(block_size, exact=self._work.batch_size is not None)
                self._own.mapper = mapper
        return self._own.mapper


@dataclasses.dataclass(frozen=True)
class RangeTask:
    """Draws `start` to `stop` of a chain. No other task writes to their shards."""

    delegation: Delegation
    fingerprint: dict[str, Any]
    chain: int
    start: int
    stop: int

    def __call__(self, prepare: Callable[[], Prepared]) -> Outcome:
        return Shift(self.delegation).run(lambda shift: self._predict(prepare(), shift))

    def _predict(self, prepared: Prepared, shift: Shift) -> None:
        table, watch = DiskTable(self.delegation.location, self.delegation.table), shift.watch
        writer = RangeWriter(table, shift.permit, self.chain, self.start)
        watch.end_setup(())
        with watch.measuring("compiling"):
            mapper = prepared.mapper(table.layout.block_size, self.fingerprint)
        spans = spans_of(table.layout, self.chain, self.start, self.stop)
        ends = {stop for _, stop in spans}
        with SampleCollector._around(writer, shift.outcome.warnings.append) as collector:

            def consume(start: int, count: int, arrays: list[Any]) -> Future[None]:
                return collector._submit(Block(self.chain, count, arrays, start + count in ends))

            mapper.batches(spans, consume, watch, is_over=shift.is_over)
        shift.outcome.reached = writer.last_commit(self.chain)


def fill_on(
    workers: Workers,
    collector: SampleCollector,
    fingerprint: dict[str, Any],
    label: str | None,
    watch: Stopwatch,
) -> None:
    """Have workers compute what an open collector lacks."""
    table = cast(DiskTable, collector._readable())
    total = table.layout.num_chains * table.layout.num_draws
    watch.end_setup(())
    if sum(table.counts) == total:
        return
    watch.workers = workers.size
    ranges = _Ranges(collector._dispatch(workers, watch), table, workers.size, fingerprint)
    while sum(table.counts) < total:
        with DeferredSignals() as signals, bar(total, label, sum(table.counts)) as shown:
            ranges.run(lambda done: shown.update(done - shown.n), signals)
        if signals.received is not None:
            collector._leave()
            say(
                f"stopped by {signals.received.name}, with {sum(table.counts)} of {total} draws "
                f'committed at {table.location}. To go on, call it with if_exists="resume".'
            )
            signals.deliver()


class _Ranges:
    """The client's account of what has been written, and of how much of it can be committed."""

    def __init__(
        self, dispatch: Dispatch, table: DiskTable, workers: int, fingerprint: Any
    ) -> None:
        self._dispatch, self._table, self._fingerprint = dispatch, table, fingerprint
        layout, manifest = table.layout, table.manifest
        grain = math.lcm(layout.block_size, *(spec.shard[1] for spec in manifest.arrays.values()))
        share = layout.num_chains * layout.num_draws / (TASKS_PER_WORKER * max(workers, 4))
        self._length = grain * max(round(share / grain), 1)
        self._is_serial = any(field.stored is None for field in table.schema.fields)
        self._written: dict[tuple[int, int], Commit] = {}

    def run(self, show: Callable[[int], None], signals: DeferredSignals) -> None:
        """`show` is told how many draws are written."""

        def on_done(key: tuple[int, int], reached: Commit) -> None:
            self._written[key] = reached
            self._commit(key[0])
            ahead = sum(done.count - start for (_, start), done in self._written.items())
            show(sum(self._table.counts) + ahead)

        def on_news(is_void: bool) -> None:
            if is_void:
                self._written.clear()

        self._dispatch.run(self._todo, on_done, on_news, signals)

    def _todo(self) -> dict[tuple[int, int], RangeTask]:
        tasks, total = {}, self._table.layout.num_draws
        for chain, count in enumerate(self._table.counts):
            for first in range(count - count % self._length, total, self._length):
                done, stop = self._written.get((chain, first)), min(first + self._length, total)
                if (start := max(count, done.count if done else first)) < stop:
                    tasks[chain, first] = RangeTask(
                        self._dispatch.delegation, self._fingerprint, chain, start, stop
                    )
                if self._is_serial:  # running moments are added strictly in order
                    break
        return tasks

    def _commit(self, chain: int) -> None:
        count, latest = self._table.counts[chain], None
        while done := self._written.pop((chain, count - count % self._length), None):
            if done.count > count:
                count, latest = done.count, done
        if latest is not None:
            self._dispatch.commit(chain, latest)

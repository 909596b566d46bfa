"""`Job`: the life cycle of one call, shared by sampling, prediction and fitting.

A job applies the options, compares the call with a stored run, opens the sink, defers signals until
the work is committed, and tells the user how to resume. Each driver keeps its own loop, and asks
the job whether a commit or a stop is due.
"""

import contextlib
import dataclasses
import functools
import signal
import time
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Generic, Self, TypeVar

from .._chunked.chunking import Chunking
from .._cluster.dispatch import (
    Dispatch,
    Outcome,
    WriteToken,
    poll_seconds,
    require_store_visible,
    store_not_visible,
)
from .._cluster.executors import ExecutorLike, Work, WorkerError, Workers, pickle_work
from .._collect.output import Output
from .._collect.sink import Sink
from .._fingerprint.compare import Fingerprint, compare_with_stored, stored_fingerprint
from .._fingerprint.spec import Comparison, RunSpec
from .._memory.estimate import explain_out_of_memory
from .._runtime import timing
from .._runtime.budget import Budget, checks_memory, release_freed_memory
from .._runtime.devices import applying_options, free_bytes, is_accelerator, is_out_of_memory
from .._runtime.messages import log_message, warn
from .._runtime.options import Bytes, MiB, Options, current_options
from .._runtime.signals import DeferredSignals, uninterrupted
from .._runtime.timing import Stopwatch
from .._runtime.types import Device, DeviceName, Json, PyTree
from .._store.errors import Overflow, ReplacedError, StoreError
from .._store.location import Location
from .._store.manifest import METADATA, Manifest
from .._store.reader import DiskTable
from .._store.schema import Writable
from .._store.target import Target, field_differences, mismatch_error
from .._tracing.eager import freeing_eager_loops, uncached_conversions, validating_matrices_once
from .._tracing.hashing import hashing_files_once

W = TypeVar("W", bound=Work)

_CHEAP_BYTES = MiB
_CHECKPOINT_BYTES_PER_SECOND = 2 * MiB
_DRAW_BYTES_PER_CHECKPOINT_BYTE = 16

# A smaller step is assumed to fit any worker, which saves asking them.
_FITS_ANY_WORKER = 256 * MiB


class CommitPolicy:
    """Decides when to commit: as often as is cheap, and at least about once a minute.

    A small checkpoint is committed at every chance. A large one (a dense mass matrix, running
    moments, a guide's params) waits until its cost is small next to the draws written, or the time
    spent, since the last commit.
    """

    def __init__(self, checkpoint_bytes: int) -> None:
        self._checkpoint_bytes = checkpoint_bytes
        self._began = time.monotonic()
        self._committed_at: dict[int, float] = {}

    @property
    def longest_gap(self) -> float:
        """The most seconds of work that a crash should cost."""
        return timing.COMMIT_SECONDS

    def is_late(self, next_chance: float, lane: int = 0) -> bool:
        """Return whether a commit cannot wait another `next_chance` seconds."""
        return self._seconds_since_commit(lane) + next_chance > self.longest_gap

    def is_due(
        self, next_chance: float, new_bytes: int = 0, lane: int = 0, spared: int = 0
    ) -> bool:
        """Return whether to commit at a point where the checkpoint is the only cost.

        :param next_chance: the seconds until the next such point.
        :param new_bytes: the size of the draws since the lane's last commit.
        :param spared: the bytes by which the lane's checkpoint has shrunk.
        """
        affordable = max(
            _CHEAP_BYTES,
            self._seconds_since_commit(lane) * _CHECKPOINT_BYTES_PER_SECOND,
            new_bytes / _DRAW_BYTES_PER_CHECKPOINT_BYTE,
        )
        return self._checkpoint_bytes - spared <= affordable or self.is_late(next_chance, lane)

    def note_commit(self, lane: int = 0) -> None:
        self._committed_at[lane] = time.monotonic()

    def _seconds_since_commit(self, lane: int) -> float:
        return time.monotonic() - self._committed_at.get(lane, self._began)


class Job:
    """The context of one call. Enter it, `open` its output, and `run` the driver's loop."""

    device: Device | None
    budget: Budget
    policy: CommitPolicy
    fingerprint: Fingerprint
    """The fingerprint in the store's manifest. It is set only for a table on disk."""

    def __init__(
        self,
        remembered: Options | None = None,
        *,
        target: Target | None = None,
        memory_budget: Bytes | Budget | None = None,
        device: DeviceName | None = None,
        data: PyTree = None,
    ) -> None:
        """`remembered` and `data` are as for `applying_options`. The rest override options."""
        self.target = target or Target()
        self.watch = Stopwatch()
        self.workers: Workers | None = None
        self._sink: Sink | None = None
        self._memory_budget = memory_budget
        self._options = applying_options(remembered or Options(), Options(device=device), data)
        self._signals = DeferredSignals()
        self._has_reported = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.device = stack.enter_context(self._options)
            stack.enter_context(freeing_eager_loops())
            stack.enter_context(uncached_conversions())
            stack.enter_context(validating_matrices_once())
            self._setup_stack = stack.enter_context(contextlib.ExitStack())
            self._setup_stack.enter_context(hashing_files_once())
            self.budget = Budget.of(self._memory_budget)
            self._stack = stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # Explained here, because any of the call's compilations or steps may run out.
        is_exhausted = error is not None and is_out_of_memory(error) and checks_memory()
        with uninterrupted():
            self._stack.__exit__(kind, error, traceback)
        if error is not None and is_exhausted:
            raise MemoryError(explain_out_of_memory(error, self.device)) from error

    @functools.cached_property
    def stored(self) -> Manifest | None:
        """The manifest of the table to resume. Raises if the path holds something else."""
        return self.target.inspect()

    @property
    def stored_info(self) -> Json:
        """The `info` in the manifest of the table to resume, or an empty dict."""
        return {} if self.stored is None else self.stored.info

    @property
    def sink(self) -> Sink:
        """The sink that `open` returned."""
        assert self._sink is not None
        return self._sink

    def start_workers(
        self, executor: ExecutorLike, work: Work, parts: Mapping[str, object], chunking: Chunking
    ) -> Workers:
        """Attach an executor, and pickle its workers' `work`. `parts` is as for `pickle_work`."""
        self.workers = self._stack.enter_context(Workers(executor))
        if chunking.is_on is not False:
            chunking.on_accelerator = all(self.workers.ask_all(is_accelerator, None))
        self.workers.payload = pickle_work(work, parts, maps_by_path=bool(chunking.is_on))
        return self.workers

    def workers_lack_room(self, nbytes: int) -> bool:
        """Return whether a step of `nbytes` is too large for some worker's device."""
        if self.workers is None or nbytes < _FITS_ANY_WORKER or not checks_memory():
            return False
        return nbytes > min(self.workers.ask_all(free_bytes, None))

    def open(self, output: Output, spec: Callable[[], RunSpec] | None = None) -> Sink:
        """Open the table, new or resumed. Every refusal comes before the store is changed.

        `spec` is called only for a table on disk. Without it, the table cannot be resumed.
        """
        output.require_budget()
        info: Json = {}
        comparison = Comparison()
        if spec is not None and not output.placement.in_memory:
            info, comparison = self._take_fingerprint(output, spec())
            release_freed_memory()
        admit = (
            None if self.workers is None else functools.partial(require_store_visible, self.workers)
        )
        sink = Sink.open(output, info=info, resumed=self.stored, admit=admit)
        self._set_sink(sink, output.checkpoint_bytes)
        if comparison.drift and self.sink.writer is not None:
            warn(comparison.drift_warning)
        elif comparison.unchecked:
            log_message(f"resuming {self.sink.location}. {comparison.caveat}")
        return self.sink

    def dispatch(self) -> Dispatch:
        """Return the dispatcher of tasks for a job that has workers."""
        assert self.workers is not None
        return Dispatch(self.workers, self.sink, self.watch, self.is_stopping)

    def make_task(
        self, write_token: WriteToken, compute: Callable[[W, "WorkerJob"], None]
    ) -> "WorkerTask[W]":
        """Return a task that calls `compute` with a worker's prepared work and its job."""
        budget = self.budget.nbytes if self.budget.is_given else None
        return WorkerTask(compute, write_token, self.fingerprint, budget)

    def is_stopping(self) -> bool:
        """Return whether the driver should commit and return. Any thread may call this."""
        return self._signals.received is not None

    def run(
        self,
        work: Callable[[], bool],
        progress: Callable[[], str | None],
        share: Callable[[], None] | None = None,
    ) -> None:
        """Run `work` with Ctrl-C and SIGTERM deferred until it has committed, and close the sink.

        A job without a sink, such as a fit without a store, is stopped in the same way.

        :param work: runs until the job is stopping, commits, and returns whether it has finished.
        :param progress: describes how much is committed, or returns `None` if that is too little to
            mention.
        :param share: hands the results so far to the user, before a signal takes effect.
        """
        self._setup_stack.close()
        try:
            with contextlib.closing(self._sink) if self._sink else contextlib.nullcontext():
                while not self._run_until_signal(work, progress, share):
                    log_message("the signal's handler has returned, so the run goes on.")
        except BaseException as error:
            # The message names the store, so even a temporary one must survive.
            if isinstance(error, StoreError) and self._sink is not None:
                self._sink.keep()
            if not self._has_reported:
                self._report_stop(type(error).__name__, progress())
            raise

    def _set_sink(self, sink: Sink, checkpoint_bytes: int) -> None:
        self._sink, self.policy = sink, CommitPolicy(checkpoint_bytes)
        self._stack.callback(sink.close)

    def _run_until_signal(
        self,
        work: Callable[[], bool],
        progress: Callable[[], str | None],
        share: Callable[[], None] | None,
    ) -> bool:
        with self._signals:
            is_finished = work()
            if self._sink is not None:
                self._sink.flush()
                self._record_timing()
        if self._signals.received is None:
            return True
        self._report_stop(self._signals.received.name, progress())
        if share is not None:
            share()
        self._signals.deliver()
        self._has_reported = False  # the user's own handler has returned
        return is_finished

    def _record_timing(self) -> None:
        if (writer := self.sink.writer) is not None and self.target.root is not None:
            measured = dataclasses.asdict(self.watch.read())
            writer.update_info(writer.table.manifest.info | {"timing": measured})

    def _report_stop(self, cause: str, progress: str | None) -> None:
        """Tell the user why the call stopped, how much is safe, and how to resume."""
        if progress is None:
            return
        self._has_reported, stopped = True, f"stopped by {cause}, with {progress}"
        if (root := self.sink.target.root) is None:
            log_message(
                f'{stopped} in memory. To make a run resumable, pass store= and if_exists="resume".'
            )
            return
        self.sink.leave()
        store = "" if self.target.is_assigned else f"store={root.as_argument}, "
        resume = self.target.format_if_exists("resume")
        log_message(f"{stopped} committed. To go on, run it again with {store}{resume}.")

    def _take_fingerprint(self, output: Output, spec: RunSpec) -> tuple[Json, Comparison]:
        """Return any `info` for the manifest, and the comparison with the stored table."""
        comparison = Comparison()
        if self.stored is not None:
            comparison = self._require_resumable(self.stored, output, spec)
            if (known := stored_fingerprint(self.target.location, self.stored.info)) is not None:
                self.fingerprint = known
                return {}, comparison
        self.fingerprint = Fingerprint.take(spec)
        info = {"kind": spec.kind, **spec.info, "fingerprint": self.fingerprint.to_json()}
        return info | spec.chunking.info, comparison

    def _require_resumable(self, stored: Manifest, output: Output, spec: RunSpec) -> Comparison:
        location = self.target.location
        comparison = compare_with_stored(location, stored.info, spec)
        faults = comparison.faults
        if stored.info.get("kind") == spec.kind:
            # Different fields change any traced program, so they are reported instead.
            if fields := field_differences(stored.schema, output.schema):
                faults = [*(fault for fault in faults if "traced program" not in fault), *fields]
            faults = faults or spec.conflicts(
                DiskTable(location, self.target.table), comparison.is_proven
            )
        if faults:
            raise mismatch_error(self.target, faults)
        return comparison


@dataclasses.dataclass(frozen=True)
class WorkerTask(Generic[W]):
    """A part of the client's job, which an executor calls on a worker."""

    compute: Callable[[W, "WorkerJob"], None]
    write_token: WriteToken
    fingerprint: Fingerprint
    memory_budget: int | None
    """The user's budget in bytes, or `None` to let each worker choose its default."""

    def __call__(self, prepare: Callable[[], W]) -> Outcome:
        job = WorkerJob(self.write_token, self.fingerprint, self.memory_budget)
        return job.serve(lambda: self.compute(prepare(), job))


class WorkerJob(Job):
    """A worker's job. The client has opened its table, and may ask it to stop."""

    def __init__(
        self, write_token: WriteToken, fingerprint: Fingerprint, memory_budget: int | None
    ) -> None:
        target = Target(write_token.root, table=write_token.table)
        super().__init__(target=target, memory_budget=memory_budget)
        self.fencing_token, self.outcome = write_token.to_fencing_token(), Outcome()
        self._write_token, self.fingerprint = write_token, fingerprint
        self._polled_at, self._is_stop_requested = -1e9, False

    def table(self) -> DiskTable:
        """Open the client's table for reading."""
        return DiskTable(self._write_token.location, self._write_token.table)

    def open_sink(self, writer: Writable, block_size: int, checkpoint_bytes: int) -> None:
        """Open the worker's sink, whose warnings go to the client."""
        report = self.outcome.warnings.append
        self._set_sink(
            Sink(writer, block_size=block_size, target=self.target, report=report), checkpoint_bytes
        )

    def require_same(self, spec: RunSpec) -> None:
        """Raise unless the worker's model and data match the client's fingerprint.

        A model that is pickled by name may find other code or other globals on the worker.
        """
        comparison = self.fingerprint.compare(Fingerprint.take(spec, self.fingerprint), partly=True)
        if comparison.faults:
            faults = "; ".join(comparison.faults[:5])
            raise WorkerError(
                f"A worker's model or data is not the client's: {faults}. "
                "Pass data to the call as arguments, and give the workers the client's code."
            )
        versions = [line for line in comparison.drift if not line.startswith(("device", "the "))]
        if versions:
            self.outcome.warnings.append(
                f"A worker's libraries differ from the client's ({'; '.join(versions)}), so the "
                f"last bits of draws may. {comparison.caveat}".rstrip()
            )

    def is_stopping(self) -> bool:
        """Return whether a signal has come or the client asks to stop, polling the store."""
        waited = time.monotonic() - self._polled_at
        if not self._is_stop_requested and waited > poll_seconds(self._write_token.root):
            self._is_stop_requested = self.fencing_token.should_stop()
            self._polled_at = time.monotonic()
        return self._is_stop_requested or super().is_stopping()

    def serve(self, work: Callable[[], None]) -> Outcome:
        """Run `work`, and return its outcome with whatever only the client can handle."""
        # A worker may have joined after the others were asked.
        if not self.fencing_token.has_store():
            raise store_not_visible(self._write_token.root, "it finds nothing there")
        try:
            with self._signals, self:
                if not self.is_stopping():
                    work()
        except Overflow as overflow:
            self.outcome.overflow = overflow.field
        except ReplacedError:
            pass  # the client sends the task again, if it still holds the store
        self.outcome.timing = self.watch.read()
        # A terminal's Ctrl-C reaches a pool's processes too, but the client decides what follows.
        if self._signals.received != signal.SIGINT:
            self._signals.deliver()
        return self.outcome


def assign_store(own: Target, remembered: Options, kind: str) -> Target:
    """Return the call's target: `own`, or the next store in the `store` option's directory."""
    settings = current_options().over(remembered)
    if own.root is not None or settings.store is None:
        return own
    directory = Location(settings.store.directory)
    if METADATA in directory.names():
        raise FileExistsError(
            f"{directory} is a store itself. As an option, store names a directory in which each "
            "call gets a store: choose another."
        )
    return dataclasses.replace(
        own,
        root=directory.child(settings.store.next_name(kind)),
        if_exists=own.if_exists if own.if_exists != "error" else settings.if_exists or "error",
        segment=0,
        joins=False,
        is_assigned=True,
    )

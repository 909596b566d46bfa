"""`Job`: the life of one call, which is the same for sampling, prediction and fitting.

A job puts the options in force, recognises a stored run, opens the sink, holds signals back until
the work is safe, and tells the user how to go on. A driver keeps its own loop, and asks the job
whether a commit or a stop is due.
"""

import contextlib
import dataclasses
import functools
import signal
import time
from collections.abc import Callable
from typing import Any, Self

from .._chunked.chunking import Chunking
from .._cluster.dispatch import Dispatch, Outcome, WriteToken, poll_seconds, require_seen, unseen
from .._cluster.executors import Work, WorkerError, Workers, pickled
from .._collect.output import Output
from .._collect.sink import Sink
from .._fingerprint.compare import Fingerprint, compare_with_stored, stored_fingerprint
from .._fingerprint.environment import in_force
from .._fingerprint.spec import Comparison, RunSpec
from .._memory.estimate import of_exhaustion
from .._runtime import timing as pacing
from .._runtime.budget import Budget, checks_memory, release_freed_memory
from .._runtime.devices import free_bytes, is_accelerator, is_out_of_memory
from .._runtime.messages import say, warn
from .._runtime.options import Bytes, MiB, Options, current_options
from .._runtime.signals import DeferredSignals, uninterrupted
from .._runtime.timing import Stopwatch
from .._runtime.types import Device, DeviceName, Json, PyTree
from .._store.errors import Overflow, ReplacedError, StoreError
from .._store.location import Location
from .._store.manifest import METADATA, Manifest
from .._store.reader import DiskTable
from .._store.schema import Writable
from .._store.target import Target, field_differences, mismatch
from .._tracing.eager import converting_afresh, passing_loops, validating_matrices_once
from .._tracing.hashing import hashing_files_once

_CHEAP_BYTES = MiB
_CHECKPOINT_BYTES_PER_SECOND = 2 * MiB
_DRAW_BYTES_PER_CHECKPOINT_BYTE = 16


class CommitPolicy:
    """Commits as often as is cheap, and at least about once a minute.

    A small checkpoint is committed at every chance. A large one, as with a dense mass matrix,
    running moments or a guide's params, waits until it is a small share of the draws or of the
    time since the last.
    """

    def __init__(self, checkpoint_bytes: int) -> None:
        self._checkpoint_bytes = checkpoint_bytes
        self._began = time.monotonic()
        self._committed_at: dict[int, float] = {}

    @property
    def longest_gap(self) -> float:
        """The most seconds of work that a crash should cost."""
        return pacing.COMMIT_SECONDS

    def is_late(self, next_chance: float, lane: int = 0) -> bool:
        """Whether a commit cannot wait for a next chance that is these many seconds away."""
        return self._waited(lane) + next_chance > self.longest_gap

    def is_due(
        self, next_chance: float, new_bytes: int = 0, lane: int = 0, spared: int = 0
    ) -> bool:
        """Whether to commit at a point where only the checkpoint costs anything.

        `new_bytes` are the draws since the lane's last commit, and `spared` what its checkpoint
        has shrunk by.
        """
        affordable = max(
            _CHEAP_BYTES,
            self._waited(lane) * _CHECKPOINT_BYTES_PER_SECOND,
            new_bytes / _DRAW_BYTES_PER_CHECKPOINT_BYTE,
        )
        return self._checkpoint_bytes - spared <= affordable or self.is_late(next_chance, lane)

    def note_commit(self, lane: int = 0) -> None:
        self._committed_at[lane] = time.monotonic()

    def _waited(self, lane: int) -> float:
        return time.monotonic() - self._committed_at.get(lane, self._began)


_FITS_ANYWHERE = 256 * MiB


class Job:
    """One call. Enter it, `open` its output, and `run` the driver's loop."""

    device: Device | None
    budget: Budget
    policy: CommitPolicy
    fingerprint: Fingerprint
    """What the store says of the call. It is set only where there is a store to write to."""

    def __init__(
        self,
        remembered: Options | None = None,
        *,
        target: Target | None = None,
        memory_budget: Bytes | Budget | None = None,
        device: DeviceName | None = None,
        data: PyTree = None,
    ) -> None:
        """`remembered` and `data` are as for `in_force`. The other arguments beat any option."""
        self.target = target or Target()
        self.watch = Stopwatch()
        self.workers: Workers | None = None
        self._sink: Sink | None = None
        self._memory_budget = memory_budget
        self._in_force = in_force(remembered or Options(), Options(device=device), data)
        self._signals = DeferredSignals()
        self._has_told = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.device = stack.enter_context(self._in_force)
            stack.enter_context(passing_loops())
            stack.enter_context(converting_afresh())
            stack.enter_context(validating_matrices_once())
            self._setting_up = stack.enter_context(contextlib.ExitStack())
            self._setting_up.enter_context(hashing_files_once())
            self.budget = Budget.of(self._memory_budget)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        # It may have come from any of the call's compilations or steps.
        is_exhausted = is_out_of_memory(error := exc_info[1]) and checks_memory()
        with uninterrupted():
            self._stack.__exit__(*exc_info)
        if is_exhausted:
            raise MemoryError(of_exhaustion(error, self.device)) from error

    @functools.cached_property
    def stored(self) -> Manifest | None:
        """The table that this call is to resume. Asking refuses a path that is not ours."""
        return self.target.inspect()

    @property
    def stored_info(self) -> Json:
        """What the manifest of the table to resume says of its call."""
        return {} if self.stored is None else self.stored.info

    @property
    def sink(self) -> Sink:
        """What `open` has opened."""
        assert self._sink is not None
        return self._sink

    @property
    def budget_for_workers(self) -> int | None:
        """A default is left to each worker's own machine."""
        return self.budget.nbytes if self.budget.is_given else None

    def hire(self, executor: Any, work: Work, parts: dict[str, Any], chunking: Chunking) -> Workers:
        """Send an executor's workers what they need. `parts` is as for `pickled`."""
        self.workers = self._stack.enter_context(Workers(executor))
        if chunking.is_on is not False:
            chunking.on_accelerator = all(self.workers.ask_all(is_accelerator, None))
        self.workers.payload = pickled(work, parts, maps_by_path=bool(chunking.is_on))
        return self.workers

    def workers_lack_room(self, nbytes: int) -> bool:
        """Whether a step of this size is too large for the device of some worker."""
        if self.workers is None or nbytes < _FITS_ANYWHERE or not checks_memory():
            return False
        return nbytes > min(self.workers.ask_all(free_bytes, None))

    def open(self, output: Output, subject: Callable[[], RunSpec] | None = None) -> Sink:
        """Open the table, new or resumed. Whatever refuses does so before the store is changed.

        `subject` is called only for a table on disk. Without it, the table cannot be resumed.
        """
        output.require_budget()
        info: Json = {}
        verdict = Comparison()
        if subject is not None and not output.placement.in_memory:
            info, verdict = self._identify(output, subject())
            release_freed_memory()
        admit = None if self.workers is None else functools.partial(require_seen, self.workers)
        sink = Sink.open(output, info=info, resumed=self.stored, admit=admit)
        self._adopt(sink, output.checkpoint_bytes)
        if verdict.drift and self.sink.writer is not None:
            warn(verdict.drift_warning)
        elif verdict.unchecked:
            say(f"taking up {self.sink.location}. {verdict.caveat}")
        return self.sink

    def dispatch(self) -> Dispatch:
        """The client's side of the work, for a job that has workers."""
        assert self.workers is not None
        return Dispatch(self.workers, self.sink, self.watch, self.is_stopping)

    def is_stopping(self) -> bool:
        """Whether the driver should commit what it has and return. Any thread may ask."""
        return self._signals.received is not None

    def run(
        self,
        work: Callable[[], bool],
        progress: Callable[[], str | None],
        share: Callable[[], None] | None = None,
    ) -> None:
        """Do the work, with Ctrl-C and SIGTERM held back until it is safe, and close the sink.

        A job that has opened nothing, as a fit without a store, is stopped in the same way.

        :param work: goes on until the job is stopping, commits, and says whether it is over.
        :param progress: how much is committed, in words, or `None` if nothing worth a mention.
        :param share: hands the results so far to the user, before a signal takes effect.
        """
        self._setting_up.close()
        try:
            with contextlib.closing(self._sink) if self._sink else contextlib.nullcontext():
                while not self._run_until_signal(work, progress, share):
                    say("the signal's handler has returned, so the run goes on.")
        except BaseException as error:
            if isinstance(error, StoreError) and self._sink is not None:  # it names the store
                self._sink.keep()
            if not self._has_told:
                self._leave(type(error).__name__, progress())
            raise

    def _adopt(self, sink: Sink, checkpoint_bytes: int) -> None:
        self._sink, self.policy = sink, CommitPolicy(checkpoint_bytes)
        self._stack.callback(sink.close)

    def _run_until_signal(
        self,
        work: Callable[[], bool],
        progress: Callable[[], str | None],
        share: Callable[[], None] | None,
    ) -> bool:
        with self._signals:
            is_over = work()
            if self._sink is not None:
                self._sink.flush()
                self._record_timing()
        if self._signals.received is None:
            return True
        self._leave(self._signals.received.name, progress())
        if share is not None:
            share()
        self._signals.deliver()
        self._has_told = False  # the user's own handler has returned
        return is_over

    def _record_timing(self) -> None:
        if (writer := self.sink.writer) is not None and self.target.root is not None:
            timing = dataclasses.asdict(self.watch.read())
            writer.amend(writer.table.manifest.info | {"timing": timing})

    def _leave(self, cause: str, progress: str | None) -> None:
        if progress is None:
            return
        self._has_told, stopped = True, f"stopped by {cause}, with {progress}"
        if (root := self.sink.target.root) is None:
            say(
                f'{stopped} in memory. To make a run resumable, pass store= and if_exists="resume".'
            )
            return
        self.sink.leave()
        store = "" if self.target.is_assigned else f"store={root.as_argument}, "
        resume = self.target.spelled("resume")
        say(f"{stopped} committed. To go on, run it again with {store}{resume}.")

    def _identify(self, output: Output, subject: RunSpec) -> tuple[Json, Comparison]:
        """The `info` to write into the manifest, if any, and the verdict on a stored table."""
        verdict = Comparison()
        if self.stored is not None:
            verdict = self._recognise(self.stored, output, subject)
            if (known := stored_fingerprint(self.target.location, self.stored.info)) is not None:
                self.fingerprint = known
                return {}, verdict
        self.fingerprint = Fingerprint.take(subject)
        info = {"kind": subject.kind, **subject.info, "fingerprint": self.fingerprint.to_json()}
        return info | subject.chunking.info, verdict

    def _recognise(self, stored: Manifest, output: Output, subject: RunSpec) -> Comparison:
        location = self.target.location
        verdict = compare_with_stored(location, stored.info, subject)
        faults = verdict.faults
        if stored.info.get("kind") == subject.kind:
            # Other fields are cause enough, and make any program differ.
            if fields := field_differences(stored.schema, output.schema):
                faults = [*(fault for fault in faults if "traced program" not in fault), *fields]
            faults = faults or subject.conflicts(
                DiskTable(location, self.target.table), verdict.is_proven
            )
        if faults:
            raise mismatch(self.target, faults)
        return verdict


def assigned(own: Target, remembered: Options, kind: str) -> Target:
    """`own` itself, if it has a store or there is no such option."""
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


class WorkerJob(Job):
    """A job whose table the client has opened, and which the client may ask to stop."""

    def __init__(self, delegation: WriteToken, memory_budget: int | None) -> None:
        target = Target(delegation.root, table=delegation.table)
        super().__init__(target=target, memory_budget=memory_budget)
        self.permit, self.outcome = delegation.permit(), Outcome()
        self._delegation = delegation
        self._asked_at, self._is_recalled = -1e9, False

    def table(self) -> DiskTable:
        return DiskTable(self._delegation.location, self._delegation.table)

    def write_to(self, writer: Writable, block_size: int, checkpoint_bytes: int) -> None:
        """What `open` is to the client's job."""
        report = self.outcome.warnings.append
        self._adopt(
            Sink(writer, block_size=block_size, target=self.target, report=report), checkpoint_bytes
        )

    def require_same(self, clients: Fingerprint, subject: RunSpec) -> None:
        """A model that is pickled by name may find other code or other globals here."""
        verdict = clients.compare(Fingerprint.take(subject, clients), partly=True)
        if verdict.faults:
            raise WorkerError(
                f"A worker's model or data is not the client's: {'; '.join(verdict.faults[:5])}. "
                "Pass data to the call as arguments, and give the workers the client's code."
            )
        versions = [line for line in verdict.drift if not line.startswith(("device", "the "))]
        if versions:
            self.outcome.warnings.append(
                f"A worker's libraries differ from the client's ({'; '.join(versions)}), so the "
                f"last bits of draws may. {verdict.caveat}".rstrip()
            )

    def is_stopping(self) -> bool:
        """It asks the store only now and then."""
        waited = time.monotonic() - self._asked_at
        if not self._is_recalled and waited > poll_seconds(self._delegation.root):
            self._is_recalled, self._asked_at = self.permit.should_stop(), time.monotonic()
        return self._is_recalled or super().is_stopping()

    def serve(self, work: Callable[[Self], None]) -> Outcome:
        """Do `work`, and note in the outcome what only the client can deal with."""
        if not self.permit.has_store():  # a worker may have joined after the others were asked
            raise unseen(self._delegation.root, "it finds nothing there")
        try:
            with self._signals, self:
                if not self.is_stopping():
                    work(self)
        except Overflow as overflow:
            self.outcome.overflow = overflow.field
        except ReplacedError:
            pass  # the client sends the task again, if it still holds the store
        self.outcome.timing = self.watch.read()
        # A terminal's Ctrl-C reaches a pool's processes too. What follows is the client's choice.
        if self._signals.received != signal.SIGINT:
            self._signals.deliver()
        return self.outcome

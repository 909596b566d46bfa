"""Writing one table from many workers: their tokens and writers, and the client's dispatcher.

The client holds the store's lease and owns its manifest. Workers write draws with the lease's
fencing token, so they are locked out as soon as the client loses the store.
"""

import contextlib
import dataclasses
import re
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

from .._collect.sink import Sink
from .._runtime.messages import warn
from .._runtime.timing import Stopwatch, Timing
from .._store.errors import Overflow, StoreError
from .._store.lease import FencingToken, Lease, replaced_error
from .._store.location import Location
from .._store.reader import DiskTable
from .._store.records import read_record, record_key
from .._store.schema import Commit, Readable
from .._store.writer import TableWriter
from .executors import Task, Workers

Key = TypeVar("Key", bound=Hashable)
OnDone = Callable[[Key, Commit], None]
"""Called with the key of a task that has ended, and the point that it reached."""
OnRefresh = Callable[[bool], None]
"""Called after the commits are read again, with whether uncommitted draws must be discarded."""

# How long workers get to commit after a stop. One that is still compiling has nothing to lose.
_GRACE_SECONDS = 20.0


@dataclasses.dataclass(frozen=True)
class WriteToken:
    """A worker's permission to write: the table, and the token of the client's lease."""

    root: Location
    location: Location
    table: str
    token: str

    def to_fencing_token(self) -> FencingToken:
        return FencingToken(self.root, self.token)

    def find_problem(self) -> str | None:
        """Return why this process cannot write for the client, or `None` if it can."""
        if self.root.bucket is not None:
            self.root.bucket.is_patient = False
        try:
            # A network file system may show a new file a moment late.
            for _ in range(4):
                if self.to_fencing_token().is_valid():
                    self.root.require_writable()
                    return None
                time.sleep(0.5)
        except (OSError, StoreError) as error:
            return str(error)
        return "it finds nothing there, or another store"


@dataclasses.dataclass
class Outcome:
    """A task's report to the client. It holds no draws."""

    reached: Commit | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
    overflow: int | None = None
    """The field whose values do not fit its stored dtype, which the client must widen."""
    timing: Timing | None = None


class Dispatch:
    """Submits tasks to the workers, and follows their commits."""

    def __init__(
        self, workers: Workers, sink: Sink, watch: Stopwatch, is_stopping: Callable[[], bool]
    ) -> None:
        target, writer = sink.target, sink.writer
        assert target.root is not None and writer is not None
        self.write_token = WriteToken(
            target.root, target.location, target.table, writer.lease.token
        )
        self._workers, self._writer, self._watch = workers, writer, watch
        self._is_interrupted = is_stopping
        self._pending: set[Hashable] = set()
        self._overflows: set[int] = set()
        self._warned: set[str] = set()
        self._is_stop_requested = False

    @property
    def headers(self) -> list[Commit]:
        """The latest known commit of each lane, without its arrays."""
        return self._writer.table.headers

    def commit(self, lane: int, commit: Commit) -> None:
        """Commit on behalf of a task that only writes shards."""
        self._writer.commit(lane, commit)

    def run(
        self,
        list_tasks: Callable[[], Mapping[Key, Task]],
        on_done: OnDone[Key],
        on_refresh: OnRefresh,
    ) -> None:
        """Run the tasks that `list_tasks` returns, until there are none or the job is stopping.

        After an overflow the workers are drained, the field is widened, and the tasks start again.
        """
        self._request_stop(False)
        try:
            while not self._is_interrupted():
                self._run_tasks(list_tasks, on_done, on_refresh)
                if not self._overflows:
                    break
                self._drain(on_done, float("inf"), self._is_interrupted)
                if self._pending:
                    break
                self._writer.sync_commits()
                while self._overflows:
                    self._writer.widen(self._overflows.pop())
                on_refresh(True)
                self._request_stop(False)
        except StoreError:
            raise
        except Exception:
            with contextlib.suppress(Exception):  # report the first error
                self._drain(on_done, _GRACE_SECONDS)
                self._writer.sync_commits()
                on_refresh(False)
            raise
        if self._pending:
            self._drain(on_done, _GRACE_SECONDS)
        self._writer.sync_commits()
        on_refresh(False)

    def _run_tasks(
        self,
        list_tasks: Callable[[], Mapping[Key, Task]],
        on_done: OnDone[Key],
        on_refresh: OnRefresh,
    ) -> None:
        """Keep the workers busy until all tasks end, one overflows, or the job is stopping."""
        polled_at, has_changed = time.monotonic(), True
        while not self._is_interrupted() and not self._overflows:
            for key, task in list_tasks().items() if has_changed else ():
                if key not in self._pending:
                    self._pending.add(key)
                    self._workers.submit(key, task)
            if not self._pending:
                return
            has_changed = self._collect(on_done)
            if time.monotonic() - polled_at > poll_seconds(self._writer.table.location):
                before = self._writer.table.headers
                self._writer.lease.check()
                self._writer.sync_commits()
                if before != self._writer.table.headers:
                    self._workers.note_progress()
                on_refresh(False)
                polled_at = time.monotonic()

    def _collect(self, on_done: OnDone[Key]) -> bool:
        """Handle the outcomes of finished tasks, and return whether there were any."""
        count = len(self._pending)
        for key, outcome in self._workers.finished(0.2):
            self._pending.discard(key)
            if outcome.timing is not None:
                self._watch.take_in(outcome.timing)
            if outcome.overflow is not None:
                self._overflows.add(outcome.overflow)
            elif outcome.reached is not None:
                on_done(key, outcome.reached)
            for message in outcome.warnings:
                # Workers give the same warning with different figures, so ignore those.
                if (kind := re.sub(r" -?\d[\d.,e+-]*", "", message)) not in self._warned:
                    self._warned.add(kind)
                    warn(message)
        return len(self._pending) < count

    def _drain(
        self, on_done: OnDone[Key], seconds: float, should_abort: Callable[[], bool] = bool
    ) -> None:
        """Ask the workers to commit and return, and wait for at most `seconds`."""
        self._request_stop(True)
        deadline = time.monotonic() + seconds
        while self._workers.drop_waiting() and time.monotonic() < deadline:
            if should_abort():
                break
            self._collect(on_done)
        self._pending = self._workers.keys()

    def _request_stop(self, stop: bool) -> None:
        if stop != self._is_stop_requested:
            self._is_stop_requested = stop
            self._writer.lease.ask_to_stop(stop)


class _WorkerWriter(TableWriter):
    """A worker's writer, which leaves the manifest and the lease to the client."""

    def widen(self, field: int) -> None:
        raise Overflow(field)

    def close(self) -> Readable:
        return self.table


class LaneWriter(_WorkerWriter):
    """Writes and commits one lane, taking over its record so that no earlier writer can commit."""

    def __init__(self, table: DiskTable, token: FencingToken, lane: int) -> None:
        super().__init__(table, token)
        self._take_over(lane)

    def commit(self, lane: int, commit: Commit) -> None:
        self._lease.check()
        self._swap(lane, commit)


class RangeWriter(_WorkerWriter):
    """Writes whole shards of a lane without committing. The client commits them in order."""

    def __init__(self, table: DiskTable, token: FencingToken, lane: int, start: int) -> None:
        super().__init__(table, token)
        self._latest = Commit(start)
        if table.schema.reduced:  # running moments continue from the previous range
            self._latest = read_record(table.location, record_key(table.name, lane))[0].commit
            if self._latest.count != start:
                raise replaced_error(table.location)
        table.headers[lane] = Commit(start)

    def last_commit(self, lane: int) -> Commit:
        return self._latest

    def commit(self, lane: int, commit: Commit) -> None:
        self._latest = commit


def store_not_visible(root: Location, problem: str) -> StoreError:
    """Return the error for a store that a worker cannot use."""
    return StoreError(
        f"A worker cannot use the store at {root}: {problem.rstrip('.')}. Pass a store= that every "
        "worker sees under the same name: a path on a shared file system, or a bucket."
    )


def poll_seconds(location: Location) -> float:
    """Return the interval at which the client and the workers poll the store."""
    return 0.5 if location.bucket is None else 3.0


def require_store_visible(workers: Workers, lease: Lease) -> None:
    """Raise unless every worker sees the lease that the client has just written."""
    root = lease.location
    token = WriteToken(root, root, "", lease.token)
    for problem in workers.ask_all(WriteToken.find_problem, token):
        if problem is not None:
            raise store_not_visible(root, problem)

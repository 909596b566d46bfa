"""The client's side of a table whose draws are written by an executor's workers."""

import contextlib
import dataclasses
import re
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from .._collect.sink import Sink
from .._runtime.messages import warn
from .._runtime.timing import Stopwatch, Timing
from .._store.errors import Overflow, StoreError
from .._store.lease import FencingToken, Lease, replaced
from .._store.location import Location
from .._store.reader import DiskTable
from .._store.records import read_record, record_key
from .._store.schema import Commit, Readable
from .._store.writer import TableWriter
from .executors import Task, Workers


@dataclasses.dataclass(frozen=True)
class WriteToken:
    """What a worker needs in order to write: the table, and the client's token."""

    root: Location
    location: Location
    table: str
    token: str

    def permit(self) -> FencingToken:
        return FencingToken(self.root, self.token)

    def problem(self) -> str | None:
        """Why this process cannot write for the client, if it cannot."""
        if self.root.bucket is not None:
            self.root.bucket.is_patient = False
        try:
            # A network file system may show a new file a moment late.
            for _ in range(4):
                if self.permit().is_valid():
                    self.root.require_writable()
                    return None
                time.sleep(0.5)
        except (OSError, StoreError) as error:
            return str(error)
        return "it finds nothing there, or another store"


def unseen(root: Location, problem: str) -> StoreError:
    return StoreError(
        f"A worker cannot use the store at {root}: {problem.rstrip('.')}. Pass a store= that every "
        "worker sees under the same name: a path on a shared file system, or a bucket."
    )


class _Delegate(TableWriter):
    """A worker's writer, which leaves the manifest and the claim to the client."""

    def widen(self, field: int) -> None:
        raise Overflow(field)

    def close(self) -> Readable:
        return self.table


class LaneWriter(_Delegate):
    """Takes one lane's record over, so that whoever had the lane before cannot commit."""

    def __init__(self, table: DiskTable, permit: FencingToken, lane: int) -> None:
        super().__init__(table, permit)
        self._take_over(lane)

    def commit(self, lane: int, commit: Commit) -> None:
        self._claim.check()
        self._swap(lane, commit)


class RangeWriter(_Delegate):
    """Writes some whole shards of a lane. It commits nothing: the client does, in order."""

    def __init__(self, table: DiskTable, permit: FencingToken, lane: int, start: int) -> None:
        super().__init__(table, permit)
        self._latest = Commit(start)
        if table.schema.reduced:  # a reducer goes on from the range before
            self._latest = read_record(table.location, record_key(table.name, lane))[0].commit
            if self._latest.count != start:
                raise replaced(table.location)
        table.headers[lane] = Commit(start)

    def last_commit(self, lane: int) -> Commit:
        return self._latest

    def commit(self, lane: int, commit: Commit) -> None:
        self._latest = commit


OnDone = Callable[[Any, Commit], None]
"""Told the key of a task that has ended, and how far it got."""
OnNews = Callable[[bool], None]
"""Called when the commits have been read again. Told whether uncommitted draws are void."""

# How long workers get to commit after a stop. One that is still compiling has nothing to lose.
_GRACE_SECONDS = 20.0


def poll_seconds(location: Location) -> float:
    """How often the client and the workers look at what the other side has written."""
    return 0.5 if location.bucket is None else 3.0


def require_seen(workers: Workers, claim: Lease) -> None:
    """Refuse a store unless the workers see the claim that the client has just written there."""
    root = claim.location
    for problem in workers.ask_all(WriteToken.problem, WriteToken(root, root, "", claim.token)):
        if problem is not None:
            raise unseen(root, problem)


@dataclasses.dataclass
class Outcome:
    """What a task tells the client. It holds no draws."""

    reached: Commit | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
    overflow: int | None = None
    timing: Timing | None = None


class Dispatch:
    """Hands out tasks and follows their commits. They write under the client's claim."""

    def __init__(
        self, workers: Workers, sink: Sink, watch: Stopwatch, is_stopping: Callable[[], bool]
    ) -> None:
        target, writer = sink.target, sink.writer
        assert target.root is not None and writer is not None
        self.delegation = WriteToken(target.root, target.location, target.table, writer.claim.token)
        self._workers, self._writer, self._watch = workers, writer, watch
        self._is_interrupted = is_stopping
        self._pending: set[Hashable] = set()
        self._overflows: set[int] = set()
        self._warned: set[str] = set()
        self._is_stopping = False

    @property
    def headers(self) -> list[Commit]:
        """Each lane's latest commit that the client knows of, without its arrays."""
        return self._writer.table.headers

    def commit(self, lane: int, commit: Commit) -> None:
        """For tasks that write shards and leave their commits to the client."""
        self._writer.commit(lane, commit)

    def run(self, todo: Callable[[], Mapping[Any, Task]], on_done: OnDone, on_news: OnNews) -> None:
        """Run what `todo` lists until it lists nothing, or until the job is stopping."""
        self._stop(False)
        try:
            while not self._is_interrupted():
                self._work(todo, on_done, on_news)
                if not self._overflows:
                    break
                self._drain(on_done, float("inf"), self._is_interrupted)
                if self._pending:
                    break
                self._writer.follow()
                while self._overflows:
                    self._writer.widen(self._overflows.pop())
                on_news(True)
                self._stop(False)
        except StoreError:
            raise
        except Exception:
            with contextlib.suppress(Exception):  # the first error is the one to tell
                self._drain(on_done, _GRACE_SECONDS)
                self._writer.follow()
                on_news(False)
            raise
        if self._pending:
            self._drain(on_done, _GRACE_SECONDS)
        self._writer.follow()
        on_news(False)

    def _work(
        self, todo: Callable[[], Mapping[Any, Task]], on_done: OnDone, on_news: OnNews
    ) -> None:
        looked_at, has_changed = time.monotonic(), True
        while not self._is_interrupted() and not self._overflows:
            for key, task in todo().items() if has_changed else ():
                if key not in self._pending:
                    self._pending.add(key)
                    self._workers.submit(key, task)
            if not self._pending:
                return
            has_changed = self._collect(on_done)
            if time.monotonic() - looked_at > poll_seconds(self._writer.table.location):
                before = self._writer.table.headers
                self._writer.claim.check()
                self._writer.follow()
                if before != self._writer.table.headers:
                    self._workers.note_progress()
                on_news(False)
                looked_at = time.monotonic()

    def _collect(self, on_done: OnDone) -> bool:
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
                # Each worker finds the same fault, with figures of its own.
                if (kind := re.sub(r" -?\d[\d.,e+-]*", "", message)) not in self._warned:
                    self._warned.add(kind)
                    warn(message)
        return len(self._pending) < count

    def _drain(self, on_done: OnDone, seconds: float, gives_up: Callable[[], bool] = bool) -> None:
        """Have the workers commit and return."""
        self._stop(True)
        deadline = time.monotonic() + seconds
        while self._workers.drop_waiting() and time.monotonic() < deadline:
            if gives_up():
                break
            self._collect(on_done)
        self._pending = self._workers.keys()

    def _stop(self, stop: bool) -> None:
        if stop != self._is_stopping:
            self._is_stopping = stop
            self._writer.claim.ask_to_stop(stop)

"""Both ends of a collection whose draws are written by an executor's workers."""

import contextlib
import dataclasses
import re
import signal
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self

from .._runtime.executors import Task, Workers
from .._runtime.messages import warn
from .._runtime.signals import DeferredSignals
from .._runtime.timing import Stopwatch, Timing
from .._store.catalog import segment
from .._store.delegates import Delegation, Overflow, unseen
from .._store.errors import ReplacedError, StoreError
from .._store.location import Location
from .._store.protocol import Commit
from .._store.target import Target
from .._store.writer import DiskWriter

# How long workers get to commit after a stop. One that is still compiling has nothing to lose.
_GRACE_SECONDS = 20.0


def poll_seconds(location: Location) -> float:
    """How often the client and the workers look at what the other side has written."""
    return 0.5 if location.bucket is None else 3.0


def watched_by(workers: Workers, target: Target) -> Target:
    """`target`, refused before it is changed unless the workers see what the client writes."""

    def check(root: Location, token: str) -> None:
        delegation = Delegation(root, root, target.table, token)
        for problem in workers.ask_all(Delegation.problem, delegation):
            if problem is not None:
                raise unseen(root, problem)

    return dataclasses.replace(target, on_claim=check)


@dataclasses.dataclass
class Outcome:
    """What a task tells the client. It holds no draws."""

    reached: Commit | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
    overflow: int | None = None
    timing: Timing | None = None


class Shift:
    """A task's time on its worker."""

    def __init__(self, delegation: Delegation) -> None:
        self.permit = delegation.permit()
        self.outcome, self.watch, self.signals = Outcome(), Stopwatch(), DeferredSignals()
        self._root = delegation.root
        self._asked_at, self._is_over = -1e9, False

    def is_over(self) -> bool:
        """Whether to commit and return. It asks the store only now and then."""
        if not self._is_over and time.monotonic() - self._asked_at > poll_seconds(self._root):
            self._is_over, self._asked_at = self.permit.should_stop(), time.monotonic()
        return self._is_over or self.signals.received is not None

    def run(self, work: Callable[[Self], None]) -> Outcome:
        """Do `work`, and note in the outcome what only the client can deal with."""
        if not self.permit.has_store():  # a worker may have joined after the others were asked
            raise unseen(self._root, "it finds nothing there")
        try:
            with self.signals:
                if not self.is_over():
                    work(self)
        except Overflow as overflow:
            self.outcome.overflow = overflow.field
        except ReplacedError:
            pass  # the client sends the task again, if it still holds the store
        self.outcome.timing = self.watch.read()
        # A terminal's Ctrl-C reaches a pool's processes too. What follows is the client's choice.
        if self.signals.received != signal.SIGINT:
            self.signals.deliver()
        return self.outcome


class Dispatch:
    """The client's side. It holds the claim, and workers write under it."""

    def __init__(
        self, workers: Workers, writer: DiskWriter, target: Target, watch: Stopwatch
    ) -> None:
        assert target.root is not None
        place = segment(target.root, target.segment)
        self.delegation = Delegation(target.root, place, target.table, writer.claim.token)
        self._workers, self._writer, self._watch = workers, writer, watch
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

    def run(
        self,
        todo: Callable[[], Mapping[Any, Task]],
        on_done: Callable[[Any, Commit], None],
        on_news: Callable[[bool], None],
        signals: DeferredSignals,
    ) -> None:
        """Run what `todo` lists until it lists nothing, or until a signal.

        `on_news` is called when the writer has read the commits again. Its argument says whether
        draws that were written and not committed must be made anew.
        """
        self._stop(False)
        try:
            while signals.received is None:
                self._work(todo, on_done, on_news, signals)
                if not self._overflows:
                    break
                self._drain(on_done, float("inf"), signals)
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

    def _work(self, todo: Any, on_done: Any, on_news: Any, signals: DeferredSignals) -> None:
        looked_at, has_changed = time.monotonic(), True
        while signals.received is None and not self._overflows:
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

    def _collect(self, on_done: Any) -> bool:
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

    def _drain(self, on_done: Any, seconds: float, signals: DeferredSignals | None = None) -> None:
        """Have the workers commit and return."""
        self._stop(True)
        deadline = time.monotonic() + seconds
        while self._workers.drop_waiting() and time.monotonic() < deadline:
            if signals is not None and signals.received is not None:
                break
            self._collect(on_done)
        self._pending = self._workers.keys()

    def _stop(self, stop: bool) -> None:
        if stop != self._is_stopping:
            self._is_stopping = stop
            self._writer.claim.ask_to_stop(stop)

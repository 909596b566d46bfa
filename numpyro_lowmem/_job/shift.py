"""`Shift`: the job of one task on an executor's worker."""

import signal
import time
from collections.abc import Callable
from typing import Self

from .._cluster.delegates import Delegation, unseen
from .._cluster.dispatch import Outcome, poll_seconds
from .._cluster.executors import WorkerError
from .._collect.sink import Sink
from .._store.disk import DiskTable
from .._store.errors import Overflow, ReplacedError
from .._store.protocol import Writable
from .._store.target import Target
from .fingerprint import Fingerprint
from .job import Job
from .subject import Subject


class Shift(Job):
    """A job whose table the client has opened, and which the client may ask to stop."""

    def __init__(self, delegation: Delegation, memory_budget: int | None) -> None:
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

    def require_same(self, clients: Fingerprint, subject: Subject) -> None:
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

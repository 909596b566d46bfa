"""A chain as a task, on an executor's worker."""

import dataclasses
from collections.abc import Callable
from typing import Any

from .._collect.collector import SampleCollector
from .._collect.dispatch import Outcome, Shift
from .._runtime.budget import resolve_budget
from .._runtime.executors import WorkerError, tracing_turn
from .._store.delegates import Delegation, LaneWriter
from .._store.disk import DiskTable
from .._store.protocol import Commit
from .._store.target import Target
from .driver import Driver
from .fingerprint import compare, take_fingerprint
from .lane import Lane
from .request import Request, Settings


@dataclasses.dataclass(frozen=True)
class ChainWork:
    """What a worker is sent once."""

    request: Request
    table: str
    memory_budget: int | None

    def prepare(self) -> "Prepared":
        return Prepared(self)


class Prepared:
    """The traced program, which all the chains on one worker share."""

    def __init__(self, work: ChainWork) -> None:
        settings = Settings(Target(table=work.table), resolve_budget(work.memory_budget))
        self.plan = work.request.trace(dataclasses.replace(settings, on_workers=True))
        self._is_checked = False

    def check(self, clients: dict[str, Any]) -> list[str]:
        """A model that is pickled by name may find other code or other globals here."""
        if self._is_checked:
            return []
        plan = self.plan
        own, _ = take_fingerprint(plan.start, plan.program, plan.schedule, "sequential", plan.state)
        faults, drift = compare(clients, own)
        if faults:
            raise WorkerError(
                f"A worker's model or data is not the client's: {'; '.join(faults[:5])}. Pass data "
                "to `run` as arguments, and give the workers the client's code."
            )
        self._is_checked = True
        versions = [line for line in drift if not line.startswith("device")]
        note = "A worker's libraries differ from the client's ({}), so the last bits of draws may."
        return [note.format("; ".join(versions))] if versions else []


@dataclasses.dataclass(frozen=True)
class ChainTask:
    """Takes a chain from its last commit to step `goal`, or as far as `seconds` allow."""

    delegation: Delegation
    fingerprint: dict[str, Any]
    lane: int
    goal: int
    seconds: float
    block_size: int

    def __call__(self, prepare: Callable[[], Prepared]) -> Outcome:
        return Shift(self.delegation).run(lambda shift: self._sample(prepare(), shift))

    def _sample(self, prepared: Prepared, shift: Shift) -> None:
        plan, watch = prepared.plan, shift.watch
        table = DiskTable(self.delegation.location, self.delegation.table)
        writer = LaneWriter(table, shift.permit, self.lane)
        commit = writer.last_commit(self.lane)
        # This worker's budget may be less than the client's.
        fitting = dataclasses.replace(
            plan.intake, block_size=self.block_size, target=Target(self.delegation.root)
        ).placement()
        with tracing_turn():
            shift.outcome.warnings += prepared.check(self.fingerprint)
            if commit.notes:
                lane = Lane.restored(self.lane, plan.state, commit)
            else:
                lane = Lane.fresh(self.lane, plan.first(self.lane), 1)
            advance = plan.ready(fitting.block_size, watch)
        with SampleCollector._around(writer, shift.outcome.warnings.append) as collector:
            size = min(fitting.block_size, self.block_size)
            driver = Driver([lane], plan, advance, collector, size, watch, shift.is_over)
            driver.reach(self.goal, self.seconds)
            driver.commit_all()
        shift.outcome.reached = Commit(notes=lane.notes(plan.schedule.total_steps))

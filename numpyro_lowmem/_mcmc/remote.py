"""The client's side of the turns, when chains are an executor's tasks."""

import math
from collections.abc import Callable

from .._job.job import Job
from .._store.protocol import Commit
from .lane import Lane
from .program import Program
from .tasks import ChainTask


class RemoteTurns:
    """Advances lanes on workers. A task is a whole chain, or with a callback its next block."""

    def __init__(
        self, *, lanes: list[Lane], program: Program, job: Job, show: Callable[[], None]
    ) -> None:
        self._lanes, self._program, self._job, self._show = lanes, program, job, show
        self._dispatch = job.dispatch()

    def reach(self, goal: int, seconds: float = math.inf) -> None:
        job, served = self._job, set()

        def todo() -> dict[int, ChainTask]:
            return {
                lane.number: ChainTask(
                    delegation=self._dispatch.delegation,
                    fingerprint=job.fingerprint,
                    memory_budget=job.budget_for_workers,
                    lane=lane.number,
                    goal=goal,
                    seconds=seconds,
                    block_size=job.sink.block_size,
                )
                for lane in self._lanes
                if lane.step < goal and lane.number not in served
            }

        def on_done(number: int, reached: Commit) -> None:
            self._lanes[number].take_in(reached.notes)
            if seconds < math.inf:
                served.add(number)

        self._dispatch.run(todo, on_done, self._on_news)

    def commit_all(self) -> None:
        """A task commits before it returns."""

    def fetch_states(self) -> None:
        """Give each lane the state of its last commit."""
        for lane in self._lanes:
            commit = self._job.sink.table.last_commit(lane.number)
            lane.state = self._program.restore(commit) if commit.notes else None

    def _on_news(self, _: bool) -> None:
        for lane, header in zip(self._lanes, self._dispatch.headers, strict=True):
            lane.take_in(header.notes)
        self._show()

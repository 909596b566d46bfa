"""The client's loop when chains are an executor's tasks."""

import math
from typing import Any

from .._collect.dispatch import Dispatch
from .._collect.pipeline import restore_state
from .._store.protocol import Commit, Readable
from .lane import Lane
from .request import Plan
from .rounds import Rounds
from .tasks import ChainTask


class RemoteDriver(Rounds):
    """Without a callback a task is a whole chain, and with one a chain's next block."""

    def __init__(
        self,
        lanes: list[Lane],
        plan: Plan,
        dispatch: Dispatch,
        table: Readable,
        block_size: int,
        rows: int,
        fingerprint: dict[str, Any],
    ) -> None:
        super().__init__(lanes, plan.schedule, table.layout, block_size, rows)
        self._template, self._dispatch, self._table = plan.state, dispatch, table
        self._fingerprint = fingerprint

    def run(self, *arguments: Any) -> bool:  # type: ignore[override]
        stopped = super().run(*arguments)
        for lane in self._lanes:
            commit = self._table.last_commit(lane.number)
            lane.state = restore_state(self._template, commit) if commit.notes else None
        return stopped

    def reach(self, goal: int, seconds: float = math.inf) -> None:
        delegation, served = self._dispatch.delegation, set()

        def todo() -> dict[int, ChainTask]:
            return {
                lane.number: ChainTask(
                    delegation, self._fingerprint, lane.number, goal, seconds, self._block_size
                )
                for lane in self._lanes
                if lane.step < goal and lane.number not in served
            }

        def on_done(number: int, reached: Commit) -> None:
            self._lanes[number].take_in(reached.notes)
            if seconds < math.inf:
                served.add(number)

        self._dispatch.run(todo, on_done, self._on_news, self._signals)

    def commit_all(self) -> None:
        """A task commits before it returns."""

    def _on_news(self, _: bool) -> None:
        for lane, header in zip(self._lanes, self._dispatch.headers, strict=True):
            lane.take_in(header.notes)
        if self._bars is not None:
            self._bars.update()

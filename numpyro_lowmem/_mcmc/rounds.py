"""Bringing all lanes to a common step, again and again, with the callback in between."""

import abc
import math
from collections.abc import Callable

from .._runtime import pacing
from .._runtime.signals import DeferredSignals
from .._store.protocol import Layout
from .bars import ChainBars
from .lane import Lane
from .schedule import Schedule


class Rounds(abc.ABC):
    """Where the steps are taken is up to the subclass."""

    def __init__(
        self, lanes: list[Lane], schedule: Schedule, layout: Layout, block_size: int, rows: int
    ) -> None:
        self._lanes, self._schedule, self._layout = lanes, schedule, layout
        self._block_size, self._warmup_span = block_size, rows * schedule.thinning
        self._signals = DeferredSignals()
        self._bars: ChainBars | None = None

    def run(
        self, signals: DeferredSignals, bars: ChainBars | None, pause: Callable[[], bool] | None
    ) -> bool:
        """Sample to the end or a signal. True if `pause`, called after each block, stopped it."""
        self._signals, self._bars = signals, bars
        total, stopped = self._schedule.total_steps, False
        while not (stopped or self._halted) and (step := self._least_step()) < total:
            if pause is None:
                self.reach(total)
                continue
            self.reach(self._next_pause(step), pacing.COMMIT_SECONDS)
            self.commit_all()
            if not self._halted and (stopped := pause()):
                # Readers see the draws that every chain has, so the slower ones catch up.
                self.reach(max(lane.step for lane in self._lanes))
        self.commit_all()
        return stopped

    @abc.abstractmethod
    def reach(self, goal: int, seconds: float = math.inf) -> None:
        """Advance every lane to step `goal`, or for about this long."""

    @abc.abstractmethod
    def commit_all(self) -> None:
        """Return once every step that was taken is committed."""

    @property
    def _halted(self) -> bool:
        return self._signals.received is not None

    def _least_step(self) -> int:
        return min(lane.step for lane in self._lanes)

    def _next_pause(self, step: int) -> int:
        schedule, size = self._schedule, self._block_size
        if step < schedule.warmup_steps <= schedule.first_step:
            span = self._warmup_span
            return min(step - step % span + span, schedule.warmup_steps)
        draws = schedule.draws_at(step)
        return schedule.step_after(self._layout.next_stop(draws, size - draws % size))

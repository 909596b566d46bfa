"""The host's loop: lanes take turns on the device, and hand their blocks to the collector."""

import math
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import jax

from .._collect.collector import SampleCollector
from .._collect.pipeline import Block
from .._collect.pool import BlockPool
from .._runtime import pacing
from .._runtime.budget import release_freed_memory
from .._runtime.devices import uses_x64
from .._runtime.sizes import MiB
from .._runtime.timing import Stopwatch
from .advance import Advance
from .lane import Lane
from .request import Plan
from .rounds import Rounds

# A checkpoint above _CHEAP_BYTES, as with a dense mass matrix or running moments, waits until
# it is a small share of the draws or of the time since the last one.
_CHEAP_BYTES = MiB
_CHECKPOINT_BYTES_PER_SECOND = 2 * MiB
_DRAW_BYTES_PER_CHECKPOINT_BYTE = 16


class Driver(Rounds):
    """Advances lanes in this process. A *turn* is some compiled calls and then one block."""

    def __init__(
        self,
        lanes: list[Lane],
        plan: Plan,
        advance: Advance,
        collector: SampleCollector,
        block_size: int,
        watch: Stopwatch,
        is_over: Callable[[], bool] = bool,
    ) -> None:
        """`watch.workers` lanes run at once. `is_over` may end the work early, as a signal does."""
        table = collector._readable()
        super().__init__(lanes, plan.schedule, table.layout, block_size, advance.rows)
        self._advance, self._inputs, self._collector = advance, plan.inputs, collector
        self._checkpoint_bytes = plan.checkpoint_bytes
        self._watch, self._workers, self._is_over = watch, watch.workers, is_over
        self._draw_bytes = table.schema.stored_nbytes * table.layout.lane_width
        self._in_memory = table.in_memory
        self._x64 = uses_x64()
        self._failed = False
        self._phase_began: dict[str, float] = {}
        self._blocks = BlockPool(advance.new_block)
        for lane in lanes:
            lane.pace.overhead = advance.overhead

    @property
    def _halted(self) -> bool:
        return self._failed or super()._halted or self._is_over()

    def reach(self, goal: int, seconds: float = math.inf) -> None:
        """Give turns to whichever lane is furthest behind."""
        deadline = time.monotonic() + seconds

        def due(busy: Any) -> Lane | None:
            self._collector._report()
            if self._halted or time.monotonic() > deadline:
                return None
            waiting = (lane for lane in self._lanes if lane.step < goal and lane not in busy)
            return min(waiting, key=lambda lane: lane.step, default=None)

        if self._workers == 1:
            while lane := due(()):
                self._turn(lane, goal)
            return
        running: dict[Future[None], Lane] = {}
        with ThreadPoolExecutor(self._workers, thread_name_prefix="lowmem-chain") as pool:
            try:
                while True:
                    while len(running) < self._workers and (lane := due(running.values())):
                        running[pool.submit(self._turn_in_thread, lane, goal)] = lane
                    if not running:
                        return
                    # A signal that lands on another thread does not end a wait on this one.
                    for future in wait(running, 0.2, FIRST_COMPLETED).done:
                        del running[future]
                        future.result()
                    # Concurrent calls cycle their small buffers through all that compiling has
                    # freed, and would make it resident again within a second or two.
                    if not self._in_memory:  # beside draws in memory, that is too little to mind
                        release_freed_memory()
            except BaseException:
                self._failed = True
                raise

    def _turn_in_thread(self, lane: Lane, goal: int) -> None:
        with jax.enable_x64(self._x64):  # the caller's may be set for its own thread only
            self._turn(lane, goal)

    def _turn(self, lane: Lane, goal: int) -> None:
        schedule = self._schedule
        first_draw = schedule.draws_at(lane.step)
        stop = min(goal, schedule.step_after(self._layout.next_stop(first_draw, self._block_size)))
        if lane.step < schedule.warmup_steps:  # so that every chain is soon drawing
            stop = min(stop, schedule.warmup_steps)
        deadline = time.monotonic() + self._turn_seconds(lane)
        block = self._blocks.take()
        while True:
            until = min(stop, lane.step + lane.pace.steps)
            counters = (lane.step, until, schedule.first_step, first_draw, lane.pace.work)
            began = time.monotonic()
            state, block, tally = self._advance(lane.state, block, self._inputs, counters)
            seconds = time.monotonic() - began
            self._watch.add("sampling", seconds / self._workers)
            steps = (tally.step - lane.step) * self._layout.lane_width
            self._watch.count(steps, int(tally.gradients.sum()))
            lane.record(state, tally, seconds)
            self._collector._check()
            if self._bars is not None:
                self._bars.update()
            # A block that is nearly full is finished, which saves rewriting its shards.
            late = time.monotonic() > deadline and stop - lane.step > lane.pace.steps
            if lane.step == stop or late or self._halted:
                break
        count = schedule.draws_at(lane.step) - first_draw
        with self._watch.measuring("waiting_on_store", shared=True):
            written = self._hand_over(lane, count, block, self._is_commit_due(lane))
        self._blocks.give(block, written)
        release_freed_memory()

    def _turn_seconds(self, lane: Lane) -> float:
        """Turns start short, so that a run that is stopped early has draws from every chain."""
        rounds = math.ceil(len(self._lanes) / self._workers)
        # The margin leaves room for the call that overruns, and for the write.
        longest = 0.9 * pacing.COMMIT_SECONDS / rounds
        now = time.monotonic()
        began = self._phase_began.setdefault(self._schedule.phase(lane.step + 1), now)
        return min(max((now - began) / (2 * rounds), lane.pace.seconds / 2), longest)

    def _is_commit_due(self, lane: Lane) -> bool:
        waited = time.monotonic() - lane.committed_at
        draws = self._schedule.draws_at(lane.step) - self._schedule.draws_at(lane.committed_step)
        affordable = max(
            _CHEAP_BYTES,
            waited * _CHECKPOINT_BYTES_PER_SECOND,
            draws * self._draw_bytes / _DRAW_BYTES_PER_CHECKPOINT_BYTE,
        )
        return self._checkpoint_bytes <= affordable or waited > pacing.COMMIT_SECONDS / 4

    def _hand_over(self, lane: Lane, count: int, block: list[Any], commit: bool) -> Future[None]:
        if commit:
            lane.committed_step, lane.committed_at = lane.step, time.monotonic()
        notes, state = lane.notes(self._schedule.total_steps), jax.tree.leaves(lane.state)
        return self._collector._submit(Block(lane.number, count, block, commit, notes, state))

    def commit_all(self) -> None:
        with self._watch.measuring("waiting_on_store"):
            for lane in self._lanes:
                if lane.committed_step != lane.step:
                    self._hand_over(lane, 0, [], commit=True)
            self._collector.flush()

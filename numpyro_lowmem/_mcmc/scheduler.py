"""The host's loop: lanes take turns on the device, and hand their blocks to the sink."""

import dataclasses
import math
import time
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import jax
import numpy as np

from .._collect.sink import Block, BlockPool
from .._job.job import Job
from .._runtime.budget import release_freed_memory
from .._runtime.devices import uses_x64
from .._runtime.forecast import tree_bytes
from .._runtime.options import MiB
from .._runtime.timing import Pace
from .._runtime.types import Json, KernelState
from .._store.schema import Commit
from .._tracing.compile import deadlock_guard
from .advance import Advance, Counters, StepInfo
from .initialization import without_buffers
from .program import Program

NOISE_CHECK = "noise_check"
"""In a commit's notes. Releases up to 0.2.0 made no such checks."""


class NoiseCheck(NamedTuple):
    """A lane's next check for rounding noise."""

    step: int | None = 0
    """`None` once it has passed the last."""
    gradients: int | None = None
    """It comes sooner if a chain has taken so many in all."""
    energy: float | None = None
    """Its potential energy at the check before."""


@dataclasses.dataclass(eq=False)
class Lane:
    """A lane's state and step, and what it has counted on the way there."""

    number: int
    state: KernelState | None
    """`None` while a worker has it."""
    step: int
    divergences: np.ndarray
    gradients: np.ndarray
    step_size: np.ndarray
    committed_step: int
    pace: Pace = dataclasses.field(default_factory=Pace)
    check: NoiseCheck = dataclasses.field(default_factory=NoiseCheck)

    @classmethod
    def fresh(cls, number: int, state: KernelState | None, width: int) -> "Lane":
        zeros = np.zeros(width, np.int64)
        return cls(number, state, 0, zeros, zeros, np.full(width, np.nan), committed_step=-1)

    @classmethod
    def restored(cls, number: int, program: Program, commit: Commit) -> "Lane":
        """The lane as it was committed."""
        state, notes = program.restore(commit), commit.notes
        divergences, gradients = np.array(notes["divergences"]), np.array(notes["gradients"])
        step_size = np.full(len(divergences), np.nan)
        step, check = notes["step"], NoiseCheck(**notes.get(NOISE_CHECK, {}))
        return cls(number, state, step, divergences, gradients, step_size, step, check=check)

    @property
    def is_check_due(self) -> bool:
        is_reached = self.check.step is not None and self.step >= self.check.step
        return is_reached or self.gradients_before_check(1) < 1

    def gradients_before_check(self, most: int) -> int:
        """The gradients, up to `most`, that a chain may take before the next check is due."""
        if self.check.gradients is None:
            return most
        return min(most, self.check.gradients - int(self.gradients.max()))

    def take_in(self, notes: Json) -> None:
        """Follow a commit that a worker has made."""
        if notes and notes["step"] >= self.step:
            self.step = self.committed_step = notes["step"]
            self.divergences = np.array(notes["divergences"])
            self.step_size = np.array(notes.get("step_size", [None]), float)

    def record(self, state: KernelState, tally: StepInfo, seconds: float) -> None:
        """Take in the result of one compiled call."""
        self.pace.learn(tally.step - self.step, seconds, int(tally.gradients.max()))
        self.state, self.step, self.step_size = state, tally.step, tally.step_size
        self.divergences = self.divergences + tally.divergences
        self.gradients = self.gradients + tally.gradients

    def notes(self, total_steps: int) -> Json:
        """What a commit says of the lane."""
        return {
            "step": self.step,
            "done": self.step == total_steps,
            "divergences": self.divergences.tolist(),
            "gradients": self.gradients.tolist(),
            "step_size": _as_json(self.step_size),
            NOISE_CHECK: self.check._asdict(),
        }


def _as_json(values: np.ndarray) -> list[float | None]:
    return [value if np.isfinite(value) else None for value in values.tolist()]


# Of the policy's longest gap: the most that a round of turns may take, which leaves room for the
# call that overruns and for the write; and how far off a lane's next commit is taken to be.
_LONGEST_ROUND = 0.9
_NEXT_CHANCE = 0.75


class ChainScheduler:
    """Advances lanes in this process. A *turn* is some compiled calls and then one block."""

    def __init__(
        self,
        *,
        lanes: list[Lane],
        program: Program,
        advance: Advance,
        job: Job,
        check: Callable[[Lane], None],
        show: Callable[[], object] = bool,
    ) -> None:
        """`job.watch.workers` lanes run at once.

        :param check: called, in this thread, with each lane that has reached its `NoiseCheck`.
        :param show: called whenever a lane has moved.
        """
        self._check, self._one_at_a_time = check, deadlock_guard(program.census)
        self._lanes, self._advance, self._job, self._show = lanes, advance, job, show
        self._schedule, self._inputs = program.request.schedule, program.inputs
        self._warming, self._buffer_bytes = program.warming, tree_bytes(program.warming.buffers)
        self._sink, self._watch, self._workers = job.sink, job.watch, job.watch.workers
        self._layout = job.sink.table.layout
        self._draw_bytes = job.sink.table.schema.stored_nbytes * self._layout.lane_width
        self._x64 = uses_x64()
        self._failed = False
        self._phase_began: dict[str, float] = {}
        self._blocks = BlockPool(advance.new_block)
        for lane in lanes:
            lane.pace.overhead = advance.overhead

    @property
    def _halted(self) -> bool:
        return self._failed or self._job.is_stopping()

    def reach(self, goal: int, seconds: float = math.inf) -> None:
        """Give turns to whichever lane is furthest behind."""
        deadline = time.monotonic() + seconds

        def due(busy: Collection[Lane]) -> Lane | None:
            self._sink.report()
            for lane in self._lanes:
                if lane not in busy and lane.is_check_due and not self._halted:
                    self._check(lane)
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
                    self._show()
                    # Concurrent calls cycle their small buffers through all that compiling has
                    # freed, and would make it resident again within a second or two.
                    if not self._sink.table.in_memory:  # beside draws in memory it is little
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
        last_draw = self._layout.next_stop(first_draw, self._sink.block_size)
        stop = min(goal, schedule.step_after(last_draw), lane.check.step or goal)
        if lane.step < schedule.warmup_steps:  # so that every chain is soon drawing
            stop = min(stop, schedule.warmup_steps)
        if lane.step < self._warming.steps:
            stop = min(stop, self._warming.steps)
        deadline = time.monotonic() + self._turn_seconds(lane)
        block = self._blocks.take()
        while True:
            assert lane.state is not None
            until = min(stop, lane.step + lane.pace.steps)
            work = lane.gradients_before_check(lane.pace.work)
            counters = Counters(lane.step, until, schedule.first_step, first_draw, work)
            began = time.monotonic()
            with self._one_at_a_time:
                state, block, tally = self._advance(lane.state, block, self._inputs, counters)
            seconds = time.monotonic() - began
            self._watch.add("sampling", seconds / self._workers)
            steps = (tally.step - lane.step) * self._layout.lane_width
            self._watch.count(steps, int(tally.gradients.sum()))
            state = state if tally.step < self._warming.steps else without_buffers(state)
            lane.record(state, tally, seconds)
            self._sink.check()
            self._show()
            # A block that is nearly full is finished, which saves rewriting its shards.
            late = time.monotonic() > deadline and stop - lane.step > lane.pace.steps
            if lane.step == stop or late or lane.is_check_due or self._halted:
                break
        count = schedule.draws_at(lane.step) - first_draw
        # Writing copies warmup's buffers twice, so it takes the place of a call in memory.
        is_heavy = lane.step < self._warming.steps and self._buffer_bytes > MiB
        if is_heavy:
            release_freed_memory()
        with self._watch.measuring("waiting_on_store", shared=True):
            written = self._hand_over(lane, count, block, self._is_commit_due(lane))
            if is_heavy:
                written.result()
        self._blocks.give(block, written)
        release_freed_memory()

    def _turn_seconds(self, lane: Lane) -> float:
        """Turns start short, so that a run that is stopped early has draws from every chain."""
        rounds = math.ceil(len(self._lanes) / self._workers)
        longest = _LONGEST_ROUND * self._job.policy.longest_gap / rounds
        now = time.monotonic()
        began = self._phase_began.setdefault(self._schedule.phase(lane.step + 1), now)
        return min(max((now - began) / (2 * rounds), lane.pace.seconds / 2), longest)

    def _is_commit_due(self, lane: Lane) -> bool:
        policy, schedule = self._job.policy, self._schedule
        draws = schedule.draws_at(lane.step) - schedule.draws_at(lane.committed_step)
        spared = 0 if lane.step < self._warming.steps else self._buffer_bytes
        return policy.is_due(
            _NEXT_CHANCE * policy.longest_gap, draws * self._draw_bytes, lane.number, spared
        )

    def _hand_over(
        self, lane: Lane, count: int, block: list[jax.Array], commit: bool
    ) -> Future[None]:
        if commit:
            lane.committed_step = lane.step
            self._job.policy.note_commit(lane.number)
        notes, state = lane.notes(self._schedule.total_steps), jax.tree.leaves(lane.state)
        return self._sink.submit(Block(lane.number, count, block, commit, notes, state))

    def commit_all(self) -> None:
        """Return once every step that was taken is committed."""
        with self._watch.measuring("waiting_on_store"):
            for lane in self._lanes:
                if lane.committed_step != lane.step:
                    self._hand_over(lane, 0, [], commit=True)
            self._sink.flush()

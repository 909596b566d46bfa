"""The host's loop: it gives each lane time on the device, and submits its blocks to the sink."""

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
"""The key of a `NoiseCheck` in a commit's notes. Releases up to 0.2.0 made no such checks."""

# Both are fractions of the commit policy's longest gap. A time slice for every lane takes at most
# the first, which leaves room for a call that overruns and for the write. A lane's next chance to
# commit is taken to be the second away.
_MAX_ROUND_FRACTION = 0.9
_NEXT_COMMIT_FRACTION = 0.75
# Releasing freed memory takes longer than a small model's slice, and so is done only this often.
_RELEASE_SECONDS = 0.5


class NoiseCheck(NamedTuple):
    """When a lane is next checked for rounding noise. The fields are stored data."""

    step: int | None = 0
    """`None` after the last check."""
    gradients: int | None = None
    """The check comes sooner if a chain has computed this many gradients in all."""
    energy: float | None = None
    """The potential energy at the previous check."""


@dataclasses.dataclass(eq=False)
class Lane:
    """A lane's state, its step, and the running statistics of its chains."""

    number: int
    state: KernelState | None
    """`None` while a worker has it."""
    step: int
    divergences: np.ndarray
    gradients: np.ndarray
    step_size: np.ndarray
    committed_step: int
    pace: Pace = dataclasses.field(default_factory=Pace)
    next_check: NoiseCheck = dataclasses.field(default_factory=NoiseCheck)

    @classmethod
    def start(cls, number: int, state: KernelState | None, width: int) -> "Lane":
        zeros = np.zeros(width, np.int64)
        return cls(number, state, 0, zeros, zeros, np.full(width, np.nan), committed_step=-1)

    @classmethod
    def from_commit(cls, number: int, program: Program, commit: Commit) -> "Lane":
        state, notes = program.load_state(commit), commit.notes
        divergences, gradients = np.array(notes["divergences"]), np.array(notes["gradients"])
        step_size = np.full(len(divergences), np.nan)
        step, check = notes["step"], NoiseCheck(**notes.get(NOISE_CHECK, {}))
        return cls(number, state, step, divergences, gradients, step_size, step, next_check=check)

    @property
    def is_check_due(self) -> bool:
        is_reached = self.next_check.step is not None and self.step >= self.next_check.step
        return is_reached or self.gradients_before_check(1) < 1

    def gradients_before_check(self, limit: int) -> int:
        """Return how many gradients, up to `limit`, a chain may compute before the next check."""
        if self.next_check.gradients is None:
            return limit
        return min(limit, self.next_check.gradients - int(self.gradients.max()))

    def record(self, state: KernelState, info: StepInfo, seconds: float) -> None:
        """Update the lane with the result of one compiled call."""
        self.pace.update_limits(info.step - self.step, seconds, int(info.gradients.max()))
        self.state, self.step, self.step_size = state, info.step, info.step_size
        self.divergences = self.divergences + info.divergences
        self.gradients = self.gradients + info.gradients

    def to_notes(self, total_steps: int) -> Json:
        """Return the notes for a commit of the lane."""
        return {
            "step": self.step,
            "done": self.step == total_steps,
            "divergences": self.divergences.tolist(),
            "gradients": self.gradients.tolist(),
            "step_size": [x if np.isfinite(x) else None for x in self.step_size.tolist()],
            NOISE_CHECK: self.next_check._asdict(),
        }

    def update_from_notes(self, notes: Json) -> None:
        """Update the lane from the notes of a commit that a worker has made."""
        if notes and notes["step"] >= self.step:
            self.step = self.committed_step = notes["step"]
            self.divergences = np.array(notes["divergences"])
            self.step_size = np.array(notes.get("step_size", [None]), float)


class ChainScheduler:
    """Advances lanes in this process, in time slices: some compiled calls, and then one block."""

    def __init__(
        self,
        *,
        lanes: list[Lane],
        program: Program,
        advance: Advance,
        job: Job,
        check_noise: Callable[[Lane], None],
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """`job.watch.workers` lanes run at once.

        :param check_noise: called, in this thread, with each lane whose `NoiseCheck` is due.
        :param on_progress: called whenever a lane has advanced.
        """
        self._lanes, self._advance, self._job = lanes, advance, job
        self._check_noise, self._on_progress = check_noise, on_progress
        self._deadlock_guard = deadlock_guard(program.jaxpr_stats)
        self._schedule, self._inputs = program.request.schedule, program.inputs
        self._buffer_steps = program.warmup_buffers.steps
        self._for_loop = program.warmup_buffers.for_loop
        self._buffer_bytes = tree_bytes(program.warmup_buffers.shapes)
        self._sink, self._watch, self._threads = job.sink, job.watch, job.watch.workers
        self._layout = job.sink.table.layout
        self._draw_bytes = job.sink.table.schema.stored_nbytes * self._layout.lane_width
        self._x64 = uses_x64()
        slice_bytes = (
            program.state_bytes + advance.temporary_bytes + tree_bytes(advance.block_shapes)
        )
        self._has_large_slices = slice_bytes > MiB
        self._next_release = time.monotonic() + _RELEASE_SECONDS
        self._has_failed = False
        self._phase_start: dict[str, float] = {}
        self._blocks = BlockPool(advance.new_block)
        for lane in lanes:
            lane.pace.overhead = advance.overhead

    def advance_to(self, goal: int, seconds: float = math.inf) -> None:
        """Advance every lane to step `goal`, or for about `seconds`, the furthest behind first."""
        deadline = time.monotonic() + seconds
        if self._threads == 1:
            while lane := self._next_lane(goal, deadline, busy=()):
                self._run_slice(lane, goal)
            return
        running: dict[Future[None], Lane] = {}
        with ThreadPoolExecutor(self._threads, thread_name_prefix="lowmem-chain") as pool:
            try:
                while True:
                    while len(running) < self._threads and (
                        lane := self._next_lane(goal, deadline, running.values())
                    ):
                        running[pool.submit(self._run_slice_in_thread, lane, goal)] = lane
                    if not running:
                        return
                    # A signal that lands on another thread does not end a wait on this one.
                    for future in wait(running, 0.2, FIRST_COMPLETED).done:
                        del running[future]
                        future.result()
                    self._on_progress()
                    # Concurrent calls cycle their small buffers through all that compiling has
                    # freed, and would make it resident again within a second or two.
                    if not self._sink.table.in_memory:  # beside draws in memory it is little
                        release_freed_memory()
            except BaseException:
                self._has_failed = True
                raise

    def commit_all(self) -> None:
        """Return once every step that was taken is committed."""
        with self._watch.measuring("waiting_on_store"):
            for lane in self._lanes:
                if lane.committed_step != lane.step:
                    self._submit(lane, 0, [], commit=True)
            self._sink.flush()

    @property
    def _must_stop(self) -> bool:
        return self._has_failed or self._job.is_stopping()

    def _next_lane(self, goal: int, deadline: float, busy: Collection[Lane]) -> Lane | None:
        """Make the noise checks that are due, and return the lane to run next, if any."""
        self._sink.report()
        idle = [lane for lane in self._lanes if lane not in busy]
        for lane in idle:
            if lane.is_check_due and not self._must_stop:
                # Nearly all of a check's time goes to tracing the model, once in a call.
                with self._watch.measuring("setup", shared=True):
                    self._check_noise(lane)
        if self._must_stop or time.monotonic() > deadline:
            return None
        unfinished = (lane for lane in idle if lane.step < goal)
        return min(unfinished, key=lambda lane: lane.step, default=None)

    def _run_slice_in_thread(self, lane: Lane, goal: int) -> None:
        with jax.enable_x64(self._x64):  # the caller's may be set for its own thread only
            self._run_slice(lane, goal)

    def _run_slice(self, lane: Lane, goal: int) -> None:
        schedule = self._schedule
        first_draw = schedule.draws_at(lane.step)
        last_draw = self._layout.next_stop(first_draw, self._sink.block_size)
        stop = min(goal, schedule.step_after(last_draw), lane.next_check.step or goal)
        if lane.step < schedule.warmup_steps:  # so that every chain is soon drawing
            stop = min(stop, schedule.warmup_steps)
        if lane.step < self._buffer_steps:
            stop = min(stop, self._buffer_steps)
        deadline = time.monotonic() + self._slice_seconds(lane)
        block = self._blocks.take()
        while True:
            block = self._call_advance(lane, block, stop, first_draw)
            self._sink.check()
            self._on_progress()
            # A block that is nearly full is finished, which saves rewriting its shards.
            is_late = time.monotonic() > deadline and stop - lane.step > lane.pace.steps
            if lane.step == stop or is_late or lane.is_check_due or self._must_stop:
                break
        count = schedule.draws_at(lane.step) - first_draw
        # A checkpoint holds two copies of warmup's buffers, so wait for it before the next call.
        has_large_buffers = lane.step < self._buffer_steps and self._buffer_bytes > MiB
        if has_large_buffers:
            release_freed_memory()
        with self._watch.measuring("waiting_on_store", shared=True):
            written = self._submit(lane, count, block, self._is_commit_due(lane))
            if has_large_buffers:
                written.result()
        self._blocks.put_back(block, written)
        if self._has_large_slices or time.monotonic() > self._next_release:
            release_freed_memory()
            self._next_release = time.monotonic() + _RELEASE_SECONDS

    def _call_advance(
        self, lane: Lane, block: list[jax.Array], stop: int, first_draw: int
    ) -> list[jax.Array]:
        """Make one compiled call, as long as the lane's pace allows, and return the new block."""
        assert lane.state is not None
        stop = min(stop, lane.step + lane.pace.steps)
        max_gradients = lane.gradients_before_check(lane.pace.work)
        counters = Counters(lane.step, stop, self._schedule.first_step, first_draw, max_gradients)
        began, state = time.monotonic(), self._for_loop(lane.state)
        with self._deadlock_guard:
            state, block, info = self._advance(state, block, self._inputs, counters)
        seconds = time.monotonic() - began
        self._watch.add("sampling", seconds / self._threads)
        steps = (info.step - lane.step) * self._layout.lane_width
        self._watch.count(steps, int(info.gradients.sum()))
        state = state if info.step < self._buffer_steps else without_buffers(state)
        lane.record(state, info, seconds)
        return block

    def _slice_seconds(self, lane: Lane) -> float:
        """Slices start short, so that a run that is stopped early has draws from every chain."""
        rounds = math.ceil(len(self._lanes) / self._threads)
        longest = _MAX_ROUND_FRACTION * self._job.policy.longest_gap / rounds
        now = time.monotonic()
        began = self._phase_start.setdefault(self._schedule.phase(lane.step + 1), now)
        return min(max((now - began) / (2 * rounds), lane.pace.seconds / 2), longest)

    def _is_commit_due(self, lane: Lane) -> bool:
        policy, schedule = self._job.policy, self._schedule
        draws = schedule.draws_at(lane.step) - schedule.draws_at(lane.committed_step)
        dropped_bytes = 0 if lane.step < self._buffer_steps else self._buffer_bytes
        next_chance = _NEXT_COMMIT_FRACTION * policy.longest_gap
        return policy.is_due(next_chance, draws * self._draw_bytes, lane.number, dropped_bytes)

    def _submit(self, lane: Lane, count: int, block: list[jax.Array], commit: bool) -> Future[None]:
        if commit:
            lane.committed_step = lane.step
            self._job.policy.note_commit(lane.number)
        notes, state = lane.to_notes(self._schedule.total_steps), jax.tree.leaves(lane.state)
        return self._sink.submit(Block(lane.number, count, block, commit, notes, state))

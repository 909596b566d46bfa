"""The client's side of the turns, when chains are an executor's tasks."""

import dataclasses
import math
from collections.abc import Callable

from .._cluster.dispatch import LaneWriter, Outcome, WriteToken
from .._cluster.executors import tracing_turn
from .._fingerprint.compare import Fingerprint
from .._job.job import Job, WorkerJob
from .._store.schema import Commit
from .._tracing.compile import ProgramCache, deadlock_guard
from .._tracing.float64 import sampling_settings, users_settings
from .fingerprint import run_spec
from .memory import check_init_memory
from .precision import NoiseWatch
from .program import Program
from .request import Request
from .scheduler import ChainScheduler, Lane


@dataclasses.dataclass
class ChainWork:
    """What a worker is sent once. All the chains on it then share one program."""

    request: Request
    is_checked: bool = False

    def prepare(self) -> "ChainWork":
        with sampling_settings(self.request.in_float64):
            check_init_memory(self.request, None)
            self.program = Program(self.request, device=None, cache=ProgramCache())
        self._noise = NoiseWatch(self.program)
        return self

    def check_noise(self, lane: Lane) -> None:
        with tracing_turn(), deadlock_guard(self.program.census):
            self._noise.see(lane)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChainTask:
    """Takes a chain from its last commit to step `goal`, or as far as `seconds` allow."""

    delegation: WriteToken
    fingerprint: Fingerprint
    memory_budget: int | None
    lane: int
    goal: int
    seconds: float
    block_size: int

    def __call__(self, prepare: Callable[[], ChainWork]) -> Outcome:
        def sample(shift: WorkerJob) -> None:
            work = prepare()
            with sampling_settings(work.request.in_float64):
                self._sample(work, shift)

        return WorkerJob(self.delegation, self.memory_budget).serve(sample)

    def _sample(self, work: ChainWork, shift: WorkerJob) -> None:
        program, writer = work.program, LaneWriter(shift.table(), shift.permit, self.lane)
        commit = writer.last_commit(self.lane)
        # This worker's budget, or its accelerator's room, may be less than the client's.
        output = program.output(shift, most_draws=self.block_size)
        with tracing_turn():
            if not work.is_checked:
                with users_settings(work.request.in_float64):
                    shift.require_same(self.fingerprint, run_spec(program, shift))
                work.is_checked = True
            if commit.notes:
                lane = Lane.restored(self.lane, program, commit)
            else:
                lane = Lane.fresh(self.lane, program.first(self.lane), 1)
            advance = program.ready(output.placement.block_size, shift.watch)
        size = min(output.placement.block_size, self.block_size)
        shift.write_to(writer, size, output.checkpoint_bytes)
        turns = ChainScheduler(
            lanes=[lane], program=program, advance=advance, job=shift, check=work.check_noise
        )
        turns.reach(self.goal, self.seconds)
        turns.commit_all()
        shift.outcome.reached = Commit(notes=lane.notes(program.request.schedule.total_steps))


class RemoteScheduler:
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

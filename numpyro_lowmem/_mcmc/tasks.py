"""A chain as a task, on an executor's worker."""

import dataclasses
from collections.abc import Callable

from .._cluster.delegates import Delegation, LaneWriter
from .._cluster.dispatch import Outcome
from .._cluster.executors import tracing_turn
from .._job.fingerprint import Fingerprint
from .._job.shift import Shift
from .._store.protocol import Commit
from .._tracing.compiling import ProgramCache
from .._tracing.concurrency import deadlock_guard
from .._tracing.float64 import sampling_settings, users_settings
from .forecast import refuse_before_init
from .lane import Lane
from .noise import NoiseWatch
from .program import Program
from .request import Request
from .subject import subject_of
from .turns import Turns


@dataclasses.dataclass
class ChainWork:
    """What a worker is sent once. All the chains on it then share one program."""

    request: Request
    is_checked: bool = False

    def prepare(self) -> "ChainWork":
        with sampling_settings(self.request.in_float64):
            refuse_before_init(self.request, None)
            self.program = Program(self.request, device=None, cache=ProgramCache())
        self._noise = NoiseWatch(self.program)
        return self

    def check_noise(self, lane: Lane) -> None:
        with tracing_turn(), deadlock_guard(self.program.census):
            self._noise.see(lane)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChainTask:
    """Takes a chain from its last commit to step `goal`, or as far as `seconds` allow."""

    delegation: Delegation
    fingerprint: Fingerprint
    memory_budget: int | None
    lane: int
    goal: int
    seconds: float
    block_size: int

    def __call__(self, prepare: Callable[[], ChainWork]) -> Outcome:
        def sample(shift: Shift) -> None:
            work = prepare()
            with sampling_settings(work.request.in_float64):
                self._sample(work, shift)

        return Shift(self.delegation, self.memory_budget).serve(sample)

    def _sample(self, work: ChainWork, shift: Shift) -> None:
        program, writer = work.program, LaneWriter(shift.table(), shift.permit, self.lane)
        commit = writer.last_commit(self.lane)
        # This worker's budget, or its accelerator's room, may be less than the client's.
        output = program.output(shift, most_draws=self.block_size)
        with tracing_turn():
            if not work.is_checked:
                with users_settings(work.request.in_float64):
                    shift.require_same(self.fingerprint, subject_of(program, shift))
                work.is_checked = True
            if commit.notes:
                lane = Lane.restored(self.lane, program, commit)
            else:
                lane = Lane.fresh(self.lane, program.first(self.lane), 1)
            advance = program.ready(output.placement.block_size, shift.watch)
        size = min(output.placement.block_size, self.block_size)
        shift.write_to(writer, size, output.checkpoint_bytes)
        turns = Turns(
            lanes=[lane], program=program, advance=advance, job=shift, check=work.check_noise
        )
        turns.reach(self.goal, self.seconds)
        turns.commit_all()
        shift.outcome.reached = Commit(notes=lane.notes(program.request.schedule.total_steps))

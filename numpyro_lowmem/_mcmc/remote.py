"""Running chains as an executor's tasks: the task on a worker, and the client's scheduler."""

import dataclasses
import functools
import math
from collections.abc import Callable

from .._cluster.dispatch import LaneWriter
from .._cluster.executors import model_lock
from .._job.job import Job, WorkerJob, WorkerTask
from .._store.schema import Commit
from .._tracing.compile import ProgramCache, deadlock_guard
from .._tracing.precision import sampling_settings, user_settings
from .fingerprint import run_spec
from .memory import check_init_memory
from .program import Program
from .request import Request
from .rounding import NoiseMonitor
from .scheduler import ChainScheduler, Lane


@dataclasses.dataclass
class ChainWork:
    """The request, which each worker is sent once. All its chains then share one program."""

    request: Request
    is_checked: bool = False

    def prepare(self) -> "ChainWork":
        with sampling_settings(self.request.in_float64):
            check_init_memory(self.request, None)
            self.program = Program(self.request, device=None, cache=ProgramCache())
        self._noise_monitor = NoiseMonitor(self.program)
        return self

    def advance(
        self, job: WorkerJob, *, number: int, goal: int, seconds: float, block_size: int
    ) -> None:
        """Advance a lane from its last commit to step `goal`, or as far as `seconds` allow."""
        with sampling_settings(self.request.in_float64):
            program, writer = self.program, LaneWriter(job.table(), job.fencing_token, number)
            commit = writer.last_commit(number)
            # This worker's budget, or its accelerator's room, may be less than the client's.
            output = program.plan_output(job, block_size=block_size)
            with model_lock():
                if not self.is_checked:
                    with user_settings(self.request.in_float64):
                        job.require_same(run_spec(program, job))
                    self.is_checked = True
                if commit.notes:
                    lane = Lane.from_commit(number, program, commit)
                else:
                    lane = Lane.start(number, program.initial_state(number), 1)
                advance = program.prepare_advance(output.placement.block_size, job.watch)
            size = min(output.placement.block_size, block_size)
            job.open_sink(writer, size, output.checkpoint_bytes)
            scheduler = ChainScheduler(
                lanes=[lane],
                program=program,
                advance=advance,
                job=job,
                check_noise=self._check_noise,
            )
            scheduler.advance_to(goal, seconds)
            scheduler.commit_all()
            job.outcome.reached = Commit(notes=lane.to_notes(program.request.schedule.total_steps))

    def _check_noise(self, lane: Lane) -> None:
        with model_lock(), deadlock_guard(self.program.jaxpr_stats):
            self._noise_monitor.check_lane(lane)


class RemoteScheduler:
    """Advances lanes on workers. A task is a whole chain, or with a callback its next block."""

    def __init__(
        self, *, lanes: list[Lane], program: Program, job: Job, on_progress: Callable[[], None]
    ) -> None:
        self._lanes, self._program, self._job, self._on_progress = lanes, program, job, on_progress
        self._dispatch = job.dispatch()

    def advance_to(self, goal: int, seconds: float = math.inf) -> None:
        """Advance every lane to step `goal`, or by one task of about `seconds`."""
        job, finished = self._job, set()
        advance = functools.partial(ChainWork.advance, goal=goal, seconds=seconds)

        def pending_tasks() -> dict[int, WorkerTask[ChainWork]]:
            token, size = self._dispatch.write_token, job.sink.block_size
            pending = (lane.number for lane in self._lanes if lane.step < goal)
            return {
                n: job.make_task(token, functools.partial(advance, number=n, block_size=size))
                for n in pending
                if n not in finished
            }

        def on_done(number: int, reached: Commit) -> None:
            self._lanes[number].update_from_notes(reached.notes)
            if seconds < math.inf:
                finished.add(number)

        self._dispatch.run(pending_tasks, on_done, self._on_poll)

    def commit_all(self) -> None:
        """Do nothing: a task commits before it returns."""

    def fetch_states(self) -> None:
        """Give each lane the state of its last commit."""
        for lane in self._lanes:
            commit = self._job.sink.table.last_commit(lane.number)
            lane.state = self._program.load_state(commit) if commit.notes else None

    def _on_poll(self, _: bool) -> None:
        for lane, header in zip(self._lanes, self._dispatch.headers, strict=True):
            lane.update_from_notes(header.notes)
        self._on_progress()

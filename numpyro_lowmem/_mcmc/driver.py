"""`Driver`: one call of `run` or `warmup`, from its first states to its last commit."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Protocol

import jax

from .. import _upstream
from .._arrays.origin import remember_categories, remember_model
from .._job.job import Job
from .._results import flaws
from .._results.model_call import ModelCall
from .._results.model_digest import model_digest
from .._results.posterior import Posterior, RunFacts
from .._rows.categories import categories_in
from .._runtime.messages import say
from .._runtime.types import Json, KernelState
from .._store.disk import DiskTable
from .._store.donatable import DonatableDraws
from .._store.reading import Draws
from .._tracing.float64 import users_settings, wide_in_numpy
from .bars import ChainBars
from .callbacks import Progress, UntilConverged
from .forecast import refuse_for_workers, refuse_if_hopeless
from .kernels import kernel_names
from .lane import Lane
from .noise import NeedsFloat64, NoiseWatch, RoundingError
from .program import Program
from .recompute import recomputed_sites
from .remote import RemoteTurns
from .subject import subject_of
from .turns import Turns

Publish = Callable[[Posterior, KernelState | None], None]
"""Given the draws so far, and the chains' last state."""


class Stepper(Protocol):
    """Takes the lanes' steps, here or on workers."""

    def reach(self, goal: int, seconds: float = math.inf) -> None:
        """Advance every lane to step `goal`, or for about this long."""

    def commit_all(self) -> None:
        """Return once every step that was taken is committed."""


class Driver:
    """Brings all lanes to a common step, again and again, with the callback in between."""

    def __init__(self, *, program: Program, job: Job) -> None:
        """It checks everything and opens the job's store, and takes no step."""
        self._program, self._job, self._request = program, job, program.request
        self._schedule, request = program.request.schedule, program.request
        self._lanes: list[Lane] = []
        self._bars: ChainBars | None = None
        self._has_converged = False
        self._spoilt: RoundingError | None = None
        recomputed = recomputed_sites(program)
        self._output = program.output(job, by_workers=job.workers is not None)
        with users_settings(request.in_float64):
            self._describe(recomputed)
        if job.stored is None and job.workers is None:
            refuse_if_hopeless(program, self._output)
        elif job.stored is None and not request.chunking.is_on:
            refuse_for_workers(program, self._output, job)
        with users_settings(request.in_float64):  # the model's fingerprint is as in any other run
            self._open()
        self._rows = program.rows(self._output, job.sink.block_size)

    def _describe(self, recomputed: dict[str, Json]) -> None:
        program, request = self._program, self._request
        self._facts = RunFacts.of(
            sample_field=program.fields.sample_field,
            position=program.fields.position(program.state),
            actions=program.selection.actions,
            removed=program.fields.removed,
            recomputed=recomputed,
            unasked=program.fields.unasked,
            max_tree_depth=_upstream.max_tree_depth(request.kernel, request.is_warmup),
            kernels=kernel_names(request.kernel),
            model_digest=model_digest(
                request.model or _upstream.potential_fn(request.kernel), request.call
            ),
        )
        categories = categories_in(request.model, request.call)
        remember_categories(categories, model=request.model)
        self._facts = dataclasses.replace(
            self._facts, in_float64=request.in_float64, categories=categories
        )
        self._call = (
            None
            if request.model is None
            else ModelCall(request.model, *request.call, program.device)
        )
        if isinstance(request.callback, UntilConverged):
            request.callback.watched(Posterior.empty(program.selection.schema, self._facts))

    def _open(self) -> None:
        program, job = self._program, self._job
        sink = job.open(self._output, lambda: subject_of(program, job, self._facts))
        if job.stored is not None and isinstance(sink.table, DiskTable):
            was = RunFacts.stored(sink.table)
            self._facts = dataclasses.replace(
                self._facts, numpyro_version=was.numpyro_version, converged_at=was.converged_at
            )

    @property
    def is_complete(self) -> bool:
        return bool(self._lanes) and self._least_step() == self._schedule.total_steps

    def run(self, publish: Publish) -> None:
        """Sample, and give `publish` the draws and the last state however the sampling ends."""

        def share() -> None:
            states = [lane.state for lane in self._lanes if lane.state is not None]
            # A signal can find only some lanes past their warmup.
            are_alike = len(set(map(jax.tree.structure, states))) == 1
            is_whole = are_alike and len(states) == len(self._lanes)
            state = self._request.chains.join(states) if is_whole else None
            publish(self._posterior(), wide_in_numpy(state) if self._request.in_float64 else state)

        remember_model(self._request.model, self._facts.absent_latents, self._request.in_float64)
        try:
            if (stepper := self._stepper()) is not None:
                self._job.run(lambda: self._sample_unless_spoilt(stepper), self._progress, share)
        finally:
            share()
        if self._spoilt is not None:
            raise self._spoilt
        if not self.is_complete:
            outcome = "converged" if self._has_converged else "stopped by the callback"
            say(f"{outcome}, with {self._draws_so_far()}.")

    def _stepper(self) -> Stepper | None:
        """Make the lanes, and what advances them. `None` if there is nothing left to do."""
        job, program, chains = self._job, self._program, self._request.chains
        numbers = range(chains.num_lanes)
        commits = enumerate(map(job.sink.table.last_commit, numbers))
        restored = {n: Lane.restored(n, program, c) for n, c in commits if c.notes}
        job.watch.end_setup(program.state)
        if len(restored) == chains.num_lanes:
            self._lanes = list(restored.values())
            # A callback that stopped the run is asked again, before anything is compiled.
            is_level = len({lane.step for lane in self._lanes}) == 1
            if self.is_complete or (is_level and self._is_stopped_by_callback()):
                self._note_convergence()
                return None
        self._note_convergence()  # a run that goes on is unfinished again
        if job.workers is not None:
            self._lanes = [restored.get(n) or Lane.fresh(n, None, 1) for n in numbers]
            job.watch.workers = min(job.workers.size, chains.count)
            return RemoteTurns(lanes=self._lanes, program=program, job=job, show=self._show)
        if program.warming.steps:  # so that the compiler's scratch is gone before the buffers come
            with job.watch.measuring("compiling"):
                program.compile(self._rows)
        self._lanes = [
            restored.get(n) or Lane.fresh(n, program.first(n), chains.width) for n in numbers
        ]
        advance = program.ready(self._rows, job.watch)
        job.watch.workers, why_singly = program.threads(self._output, advance.temporary_bytes)
        if why_singly and not self._request.was_told_singly:
            say(f"the chains run one at a time, because {why_singly}.")
        check = NoiseWatch(program).see
        return Turns(
            lanes=self._lanes,
            program=program,
            advance=advance,
            job=job,
            check=check,
            show=self._show,
        )

    def _sample_unless_spoilt(self, stepper: Stepper) -> bool:
        """The job ends in good order first, so that a signal which came meanwhile takes effect."""
        try:
            return self._sample(stepper)
        except RoundingError as error:
            self._spoilt, writer = error, self._job.sink.writer
            if writer is not None and not isinstance(error, NeedsFloat64):
                writer.amend(writer.table.manifest.info | {flaws.REFUSED: str(error)})
            return True

    def _sample(self, stepper: Stepper) -> bool:
        """Sample until the end, the callback or a signal. True unless a signal cut it short."""
        job, total, stopped = self._job, self._schedule.total_steps, False
        with self._new_bars() as self._bars:
            while not (stopped or job.is_stopping()) and (step := self._least_step()) < total:
                if self._request.callback is None:
                    stepper.reach(total)
                    continue
                stepper.reach(self._next_pause(step), job.policy.longest_gap)
                stepper.commit_all()
                if not job.is_stopping() and (stopped := self._is_stopped_by_callback()):
                    # Readers see the draws that every chain has, so the slower ones catch up.
                    stepper.reach(max(lane.step for lane in self._lanes))
            stepper.commit_all()
        self._note_convergence()
        if isinstance(stepper, RemoteTurns):
            stepper.fetch_states()
        return stopped or self.is_complete

    def _least_step(self) -> int:
        return min(lane.step for lane in self._lanes)

    def _next_pause(self, step: int) -> int:
        """The step at which the callback is next called."""
        schedule, sink = self._schedule, self._job.sink
        if step < schedule.warmup_steps <= schedule.first_step:
            span = self._rows * schedule.thinning
            return min(step - step % span + span, schedule.warmup_steps)
        draws, size = schedule.draws_at(step), sink.block_size
        return schedule.step_after(sink.table.layout.next_stop(draws, size - draws % size))

    def _is_stopped_by_callback(self) -> bool:
        if self._request.callback is None:
            return False
        sink = self._job.sink
        steps = sink.table.layout.by_chain(lane.step for lane in self._lanes)
        progress = Progress(
            phase=self._schedule.phase(min(steps)),
            num_steps=steps,
            total_steps=self._schedule.total_steps,
            num_draws=sink.counts,
            total_draws=self._schedule.num_draws,
            divergences=tuple(n for lane in self._lanes for n in lane.divergences.tolist()),
            _posterior=self._posterior(),
        )
        with self._job.watch.measuring("callback"), users_settings(self._request.in_float64):
            is_stopped = bool(self._request.callback(progress))
        self._has_converged = is_stopped and progress._has_converged
        return is_stopped

    def _note_convergence(self) -> None:
        """Tell readers whether `until_converged` has ended the run at the draws that it has."""
        sink = self._job.sink
        count = min(sink.counts) if self._has_converged else None
        if count == self._facts.converged_at:
            return
        self._facts = dataclasses.replace(self._facts, converged_at=count)
        if sink.writer is not None:
            info = sink.writer.table.manifest.info
            sink.writer.amend(info | {"facts": info.get("facts", {}) | {"converged_at": count}})

    def _new_bars(self) -> contextlib.AbstractContextManager[ChainBars | None]:
        if not (self._request.progress_bar and self._schedule.total_steps):
            return contextlib.nullcontext()
        draw_bytes = self._program.selection.schema.stored_nbytes
        return ChainBars(self._lanes, self._schedule, draw_bytes, self._request.progress_rate)

    def _show(self) -> None:
        if self._bars is not None:
            self._bars.update()

    def _posterior(self) -> Posterior:
        job = self._job
        kind = DonatableDraws if self._request.is_donatable else Draws
        with users_settings(self._request.in_float64):
            draws = kind(job.sink.table, job.budget)
            return Posterior(
                draws, self._facts, self._call, job.target.table, store=job.target.root
            )

    def _draws_so_far(self) -> str:
        least, most = min(self._job.sink.counts), max(self._job.sink.counts)
        count = f"{least} to {most}" if least < most else least
        return f"{count} of {self._schedule.num_draws} draws per chain"

    def _progress(self) -> str | None:
        has_begun = any(lane.committed_step > 0 for lane in self._lanes)
        return self._draws_so_far() if has_begun else None

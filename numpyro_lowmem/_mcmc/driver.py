"""`Driver`: one call of `run` or `warmup`, from opening the store to the last commit.

It also has the run's progress bars, and the check of the sites that are kept as "recompute".
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Self

import jax
import numpy as np
from numpyro import handlers

from .. import _upstream
from .._arrays.origin import record_categories, record_model_facts
from .._collect.collect_fields import DROP, MOMENTS, RECOMPUTE
from .._job.job import Job
from .._results import known_errors
from .._results.posterior import Posterior, RunFacts
from .._results.recompute import ModelCall, model_digest
from .._rows.categories import categories_in
from .._runtime.messages import format_names, log_message, progress_bar, warn
from .._runtime.options import format_bytes
from .._runtime.types import Arguments, Json, KernelState, Model, PRNGKey, PyTree
from .._store.host import DonatableDraws, Draws
from .._store.reader import DiskTable
from .._tracing.jaxpr import Traced
from .._tracing.model_trace import deterministic_values
from .._tracing.precision import move_64_bit_to_host, to_32_bit, user_settings
from .callbacks import Progress, UntilConverged
from .fingerprint import run_spec
from .kernels import kernel_names
from .memory import check_memory, check_worker_memory
from .program import Program
from .remote import RemoteScheduler
from .request import Schedule
from .rounding import NeedsFloat64, NoiseMonitor, RoundingError
from .scheduler import ChainScheduler, Lane

# More chains than this would not fit a terminal, and share one bar.
_MAX_BARS = 16

PublishFn = Callable[[Posterior, KernelState | None], None]
"""Receives the draws so far, and the chains' last state."""


class Driver:
    """Runs one call: it advances all lanes to a common step, calls the callback, and repeats."""

    def __init__(self, *, program: Program, job: Job) -> None:
        """Check the request and its memory, and open the job's store. No step is taken."""
        self._program, self._job, self._request = program, job, program.request
        self._schedule, request = program.request.schedule, program.request
        self._lanes: list[Lane] = []
        self._bars: ChainBars | None = None
        self._has_converged = False
        self._rounding_error: RoundingError | None = None
        recomputed = _check_recomputed_sites(program)
        self._output = program.plan_output(job, by_workers=job.workers is not None)
        with user_settings(request.in_float64):
            self._gather_facts(recomputed)
        if job.stored is None and job.workers is None:
            check_memory(program, self._output)
        elif job.stored is None and not request.chunking.is_on:
            check_worker_memory(program, self._output, job)
        with user_settings(request.in_float64):  # the model's fingerprint is as in any other run
            self._open_store()
        self._rows = program.block_rows(self._output, job.sink.block_size)

    def _gather_facts(self, recomputed: dict[str, Json]) -> None:
        program, request = self._program, self._request
        self._facts = RunFacts.of(
            sample_field=program.fields.sample_field,
            position=program.fields.position(program.state),
            actions=program.selection.actions,
            removed=program.fields.removed,
            recomputed=recomputed,
            unasked=program.fields.statistics,
            max_tree_depth=_upstream.max_tree_depth(request.kernel, request.is_warmup),
            kernels=kernel_names(request.kernel),
            model_digest=model_digest(
                request.model or _upstream.potential_fn(request.kernel), request.call
            ),
        )
        categories = categories_in(request.model, request.call)
        record_categories(categories, model=request.model)
        self._facts = dataclasses.replace(
            self._facts, in_float64=request.in_float64, categories=categories
        )
        self._model_call = None
        if request.model is not None:
            self._model_call = ModelCall(request.model, *request.call, program.device)
        if isinstance(request.callback, UntilConverged):
            request.callback.select_draws(Posterior.empty(program.selection.schema, self._facts))

    def _open_store(self) -> None:
        program, job = self._program, self._job
        sink = job.open(self._output, lambda: run_spec(program, job, self._facts))
        if job.stored is not None and isinstance(sink.table, DiskTable):
            stored = RunFacts.stored(sink.table)
            self._facts = dataclasses.replace(
                self._facts,
                numpyro_version=stored.numpyro_version,
                converged_at=stored.converged_at,
            )

    @property
    def is_complete(self) -> bool:
        return bool(self._lanes) and self._min_step() == self._schedule.total_steps

    def run(self, publish: PublishFn) -> None:
        """Sample, and give `publish` the draws and the last state however the sampling ends."""

        def publish_now() -> None:
            states = [lane.state for lane in self._lanes if lane.state is not None]
            # A signal can find only some lanes past their warmup.
            are_alike = len(set(map(jax.tree.structure, states))) == 1
            is_whole = are_alike and len(states) == len(self._lanes)
            state = self._request.chains.stack_lanes(states) if is_whole else None
            publish(
                self._posterior(), move_64_bit_to_host(state) if self._request.in_float64 else state
            )

        record_model_facts(
            self._request.model, self._facts.absent_latents, self._request.in_float64
        )
        try:
            if (scheduler := self._make_scheduler()) is not None:
                sample = functools.partial(self._sample_deferring_errors, scheduler)
                self._job.run(sample, self._describe_progress, publish_now)
        finally:
            publish_now()
        if self._rounding_error is not None:
            raise self._rounding_error
        if not self.is_complete:
            outcome = "converged" if self._has_converged else "stopped by the callback"
            log_message(f"{outcome}, with {self._describe_draws()}.")

    def _make_scheduler(self) -> ChainScheduler | RemoteScheduler | None:
        """Make the lanes and their scheduler. Return `None` if there is nothing left to do."""
        job, program, chains = self._job, self._program, self._request.chains
        lanes = range(chains.num_lanes)
        commits = enumerate(map(job.sink.table.last_commit, lanes))
        restored = {n: Lane.from_commit(n, program, c) for n, c in commits if c.notes}
        job.watch.end_setup(program.state)
        if len(restored) == chains.num_lanes:
            self._lanes = list(restored.values())
            # A callback that stopped the run is asked again, before anything is compiled.
            are_in_step = len({lane.step for lane in self._lanes}) == 1
            if self.is_complete or (are_in_step and self._is_stopped_by_callback()):
                self._record_convergence()
                return None
        self._record_convergence()  # a run that goes on is unfinished again
        if job.workers is not None:
            self._lanes = [restored.get(n) or Lane.start(n, None, 1) for n in lanes]
            job.watch.workers = min(job.workers.size, chains.count)
            return RemoteScheduler(
                lanes=self._lanes, program=program, job=job, on_progress=self._update_bars
            )
        if program.warmup_buffers.steps:  # free the compiler's scratch before making the buffers
            with job.watch.measuring("compiling"):
                program.compile(self._rows)
        self._lanes = [
            restored.get(n) or Lane.start(n, program.initial_state(n), chains.width) for n in lanes
        ]
        advance = program.prepare_advance(self._rows, job.watch)
        job.watch.workers, reason = program.choose_threads(self._output, advance.temporary_bytes)
        if reason and not self._request.has_warned_sequential:
            log_message(f"the chains run one at a time, because {reason}.")
        return ChainScheduler(
            lanes=self._lanes,
            program=program,
            advance=advance,
            job=job,
            check_noise=NoiseMonitor(program).check_lane,
            on_progress=self._update_bars,
        )

    def _sample_deferring_errors(self, scheduler: ChainScheduler | RemoteScheduler) -> bool:
        """Keep a `RoundingError` until the job has ended, so that a pending signal takes effect."""
        try:
            return self._sample(scheduler)
        except RoundingError as error:
            self._rounding_error, writer = error, self._job.sink.writer
            if writer is not None and not isinstance(error, NeedsFloat64):
                writer.update_info(writer.table.manifest.info | {known_errors.REFUSED: str(error)})
            return True

    def _sample(self, scheduler: ChainScheduler | RemoteScheduler) -> bool:
        """Sample until the end, the callback or a signal. Return false only for a signal."""
        job, total, stopped = self._job, self._schedule.total_steps, False
        with self._new_bars() as self._bars:
            while not (stopped or job.is_stopping()) and (step := self._min_step()) < total:
                if self._request.callback is None:
                    scheduler.advance_to(total)
                    continue
                scheduler.advance_to(self._next_callback_step(step), job.policy.longest_gap)
                scheduler.commit_all()
                if not job.is_stopping() and (stopped := self._is_stopped_by_callback()):
                    # Readers see the draws that every chain has, so the slower ones catch up.
                    scheduler.advance_to(max(lane.step for lane in self._lanes))
            scheduler.commit_all()
        self._record_convergence()
        if isinstance(scheduler, RemoteScheduler):
            scheduler.fetch_states()
        return stopped or self.is_complete

    def _min_step(self) -> int:
        return min(lane.step for lane in self._lanes)

    def _next_callback_step(self, step: int) -> int:
        """Return the step at which the callback is next called."""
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
        with self._job.watch.measuring("callback"), user_settings(self._request.in_float64):
            is_stopped = bool(self._request.callback(progress))
        self._has_converged = is_stopped and progress._has_converged
        return is_stopped

    def _record_convergence(self) -> None:
        """Record in the store at how many draws `until_converged` ended the run, if it has."""
        sink = self._job.sink
        count = min(sink.counts) if self._has_converged else None
        if count == self._facts.converged_at:
            return
        self._facts = dataclasses.replace(self._facts, converged_at=count)
        if sink.writer is not None:
            info = sink.writer.table.manifest.info
            sink.writer.update_info(
                info | {"facts": info.get("facts", {}) | {"converged_at": count}}
            )

    def _new_bars(self) -> contextlib.AbstractContextManager["ChainBars | None"]:
        if not (self._request.progress_bar and self._schedule.total_steps):
            return contextlib.nullcontext()
        draw_bytes = self._program.selection.schema.stored_nbytes
        return ChainBars(self._lanes, self._schedule, draw_bytes, self._request.progress_rate)

    def _update_bars(self) -> None:
        if self._bars is not None:
            self._bars.update()

    def _posterior(self) -> Posterior:
        job = self._job
        kind = DonatableDraws if self._request.is_donatable else Draws
        with user_settings(self._request.in_float64):
            draws = kind(job.sink.table, job.budget)
            return Posterior(
                draws, self._facts, self._model_call, job.target.table, store=job.target.root
            )

    def _describe_draws(self) -> str:
        low, high = min(self._job.sink.counts), max(self._job.sink.counts)
        count = f"{low} to {high}" if low < high else low
        return f"{count} of {self._schedule.num_draws} draws per chain"

    def _describe_progress(self) -> str | None:
        has_begun = any(lane.committed_step > 0 for lane in self._lanes)
        return self._describe_draws() if has_begun else None


class ChainBars:
    """Progress bars that show the phase, the divergences, the step size and the bytes stored."""

    def __init__(
        self, lanes: Sequence[Lane], schedule: Schedule, draw_bytes: int, rate: int | None
    ) -> None:
        self._schedule, self._draw_bytes = schedule, draw_bytes
        self._lock = threading.Lock()
        chains = [(lane, i) for lane in lanes for i in range(len(lane.divergences))]
        if len(chains) > _MAX_BARS:
            self._groups = {f"{len(chains)} chains": chains}
        else:
            self._groups = {f"chain {number}": [chain] for number, chain in enumerate(chains)}
        self._bars = [
            progress_bar(
                schedule.total_steps,
                name,
                position=position,
                initial=_mean_step(group),
                miniters=rate or 1,
                smoothing=0,
            )
            for position, (name, group) in enumerate(self._groups.items())
        ]

    def update(self) -> None:
        with self._lock:
            for bar, (name, group) in zip(self._bars, self._groups.items(), strict=True):
                if (step := _mean_step(group)) == bar.n:
                    continue
                stored = sum(self._schedule.draws_at(lane.step) for lane, _ in group)
                step_size = np.median([lane.step_size[i] for lane, i in group])
                notes = [f"{sum(lane.divergences[i] for lane, i in group)} divergences"]
                notes += [] if np.isnan(step_size) else [f"step size {step_size:.2g}"]
                notes += [f"{format_bytes(stored * self._draw_bytes)} stored"]
                bar.set_description(f"{name} {self._schedule.phase(step)}", refresh=False)
                bar.set_postfix_str(", ".join(notes), refresh=False)
                bar.update(step - bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for bar in self._bars:
            bar.close()


def _mean_step(group: Sequence[tuple[Lane, int]]) -> int:
    return sum(lane.step for lane, _ in group) // len(group)


def _check_recomputed_sites(program: Program) -> dict[str, Json]:
    """Return the shape and dtype of each site to recompute, or raise if one cannot be."""
    request, selection = program.request, program.selection
    names = [name for name, action in selection.actions.items() if action == RECOMPUTE]
    if not names:
        return {}
    latent_names = program.latents or []
    refusal = f"Cannot recompute {format_names(names)}"
    if request.model is None or request.postprocess_fn is not None:
        raise ValueError(
            f"{refusal}: that needs a kernel with a model, and no postprocess_fn. Keep or drop it."
        )
    for name in names:
        if name in latent_names:
            raise ValueError(
                f"Cannot recompute {name!r}: it is a latent, and only a deterministic site can be "
                'rebuilt. Keep it, or make it smaller with "float16".'
            )
    if lost := [x for x in latent_names if selection.actions.get(x, DROP) in (DROP, MOMENTS)]:
        raise ValueError(
            f"{refusal} without the draws of the latent {format_names(lost)}. Keep every latent."
        )
    if narrow := [f.name for f in selection.schema.fields if f.narrowed and f.name in latent_names]:
        warn(
            f"{format_names(names)} will be recomputed from the rounded draws of "
            f"{format_names(narrow)}, and so carry that rounding. Store those in full to avoid it."
        )

    draw = program.make_postprocess_fn()(program.position(program.state))
    latents = {name: draw[name] for name in latent_names}
    rebuilt = deterministic_values(request.model, latents, request.call)
    random = _random_sites(request.model, latents, request.call)
    for name in names:
        is_array = hasattr(rebuilt.get(name), "shape")
        is_same = is_array and np.allclose(rebuilt[name], draw[name], 1e-3, 1e-5, equal_nan=True)
        if not is_same or name in random:
            raise ValueError(
                f"Cannot recompute {name!r}: it is not one array that follows from the latents "
                "and the data alone. Keep or drop it."
            )
    arrays = {name: jax.numpy.asarray(draw[name]) for name in names}
    arrays = to_32_bit(arrays) if request.in_float64 else arrays
    return {name: {"shape": list(a.shape), "dtype": a.dtype.name} for name, a in arrays.items()}


def _random_sites(model: Model, latents: dict[str, PyTree], call: Arguments) -> set[str]:
    """Return the deterministic sites that depend on a key, as those of an enumerated latent do."""

    def values(key: PRNGKey) -> dict[str, PyTree]:
        sites = deterministic_values(handlers.seed(model, key), latents, call).items()
        return {name: value for name, value in sites if hasattr(value, "shape")}

    traced = Traced.of(values, jax.random.key(0))
    return {name for leaf, name in enumerate(traced.shapes) if any(traced.only([leaf]).used)}

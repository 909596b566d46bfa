"""One call of `run` or `warmup`, from its first state to its last commit."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from .. import _upstream
from .._collect import moments
from .._collect.collector import SampleCollector
from .._collect.placement import place
from .._results.model_call import ModelCall
from .._results.posterior import Posterior, RunFacts
from .._runtime.budget import available_memory, release_freed_memory, usable_cores
from .._runtime.devices import without_keys
from .._runtime.digest import drift_warning
from .._runtime.messages import say, warn
from .._runtime.model_probe import plate_dims
from .._runtime.signals import DeferredSignals
from .._store.manifest import Manifest
from .._store.origin import remember_model
from .._store.reading import Draws
from .._store.target import Target, field_differences, mismatch
from .advance import Advance
from .bars import ChainBars
from .callbacks import Callback, Progress, UntilConverged
from .chains import Start
from .driver import Driver
from .fingerprint import compare, take_fingerprint
from .lane import Lane
from .program import Program
from .recompute import recomputed_sites
from .schedule import Schedule

# With a callback, the default block is small enough for it to be called about this often.
_CALLBACKS_PER_RUN = 50
_LEAST_DRAWS_PER_CALLBACK = 100


@dataclasses.dataclass(frozen=True)
class Settings:
    """How a call is carried out. None of it changes a draw."""

    target: Target
    budget: int
    block_size: int | None
    callback: Callback | None
    method: Any
    progress_bar: bool
    progress_rate: int | None
    later_draws: int
    """The draws of the `run` that a warmup expects, so that both share one compilation."""


class Job:
    """Constructing it checks everything and opens the store; `run` samples."""

    def __init__(
        self,
        start: Start,
        program: Program,
        state: Any,
        traced: list[Any],
        schedule: Schedule,
        settings: Settings,
    ) -> None:
        self._start, self._program, self._traced = start, program, traced
        self._schedule, self._settings = schedule, settings
        self._state = program.conform(state)
        self._lanes: list[Lane] = []
        self._drift: list[str] = []
        self._told = False
        chains = start.chains
        selection = program.selection(warmup=settings.target.table == "warmup")
        self._schema = schema = selection.schema
        self._facts = RunFacts.of(
            program.fields.sample_field,
            program.fields.position(state),
            selection.actions,
            program.fields.removed,
        )
        recomputed = recomputed_sites(start, program, selection, state)
        self._facts = dataclasses.replace(self._facts, recomputed=recomputed)
        model = getattr(start.kernel, "model", None)
        self._call = None if model is None else ModelCall(model, start.args, start.kwargs)
        if isinstance(settings.callback, UntilConverged):
            settings.callback.watched(Posterior.empty(schema, self._facts))

        sums = sum(field.size for field in schema.fields if field.stored is None)
        self._checkpoint_bytes = sums * moments.BYTES_PER_ELEMENT * chains.width
        self._checkpoint_bytes += sum(without_keys(x).nbytes for x in jax.tree.leaves(self._state))
        self._block_size = settings.block_size
        if self._block_size is None and settings.callback is not None:
            draws = max(schedule.num_draws, settings.later_draws)
            self._block_size = max(draws // _CALLBACKS_PER_RUN, _LEAST_DRAWS_PER_CALLBACK)
        target = dataclasses.replace(
            settings.target,
            lane_width=chains.width,
            describe=self._describe,
            check=self._check,
            checkpoint_bytes=self._checkpoint_bytes * chains.num_lanes,
        )
        self._collector = SampleCollector(
            schedule.num_draws,
            num_chains=chains.count,
            store=target,
            memory_budget=settings.budget,
            block_size=self._block_size,
        )
        self._placement = self._collector._open(schema)

    @property
    def is_complete(self) -> bool:
        return bool(self._lanes) and all(x.step == self._schedule.total_steps for x in self._lanes)

    def run(self, publish: Callable[[Posterior, Any], None]) -> None:
        """Sample, and give `publish` the draws and the last state however the sampling ends."""
        self._publish = publish
        remember_model(getattr(self._start.kernel, "model", None), self._facts.absent_latents)
        try:
            with self._collector:
                self._sample()
            if not self.is_complete:
                say(f"stopped by the callback, with {self._draws_so_far()}.")
        except BaseException as error:
            if not self._told:
                self._leave_unfinished(type(error).__name__)
            raise
        finally:
            self._share()

    def _sample(self) -> None:
        table = self._collector._readable()
        commits = map(table.last_commit, range(table.layout.num_lanes))
        restored = {n: Lane.restored(n, self._state, c) for n, c in enumerate(commits) if c.notes}
        pause = None if self._settings.callback is None else self._pause
        if len(restored) == table.layout.num_lanes:
            self._lanes = list(restored.values())
            # A callback that stopped the run is asked again, before anything is compiled.
            is_level = len({lane.step for lane in self._lanes}) == 1
            if self.is_complete or (is_level and pause is not None and pause()):
                return
        if self._drift:
            warn(drift_warning(self._drift))
        advance = self._program.advance(self._rows(), self._state, self._traced)
        release_freed_memory()
        self._lanes = [restored.get(n) or self._fresh(n) for n in range(table.layout.num_lanes)]
        driver = Driver(
            self._lanes,
            advance,
            self._traced,
            self._schedule,
            self._collector,
            self._placement.block_size,
            self._checkpoint_bytes,
            self._workers(advance),
        )
        while True:
            with DeferredSignals() as signals, self._bars() as bars:
                stopped = driver.run(signals, bars, pause)
            if signals.received is None:
                return
            self._leave_unfinished(signals.received.name)
            self._share()
            signals.deliver()
            # The user's own handler has returned, and so the run would have gone on.
            self._told = False
            if stopped or self.is_complete:
                return
            say("the signal's handler has returned, so the run goes on.")

    def _share(self) -> None:
        states = [lane.state for lane in self._lanes]
        self._publish(self._posterior(), self._start.chains.join(states) if states else None)

    def _bars(self) -> contextlib.AbstractContextManager[ChainBars | None]:
        settings = self._settings
        if not (settings.progress_bar and self._schedule.total_steps):
            return contextlib.nullcontext()
        draw_bytes = self._schema.stored_nbytes
        return ChainBars(self._lanes, self._schedule, draw_bytes, settings.progress_rate)

    def _fresh(self, lane: int) -> Lane:
        state = self._program.conform(self._start.state(lane)) if lane else self._state
        return Lane.fresh(lane, state, self._start.chains.width)

    def _rows(self) -> int:
        chains, settings = self._start.chains, self._settings
        if not settings.later_draws:
            return self._placement.block_size
        later = place(
            self._schema,
            chains.count,
            settings.later_draws,
            chains.width,
            settings.budget,
            self._block_size,
            on_disk=settings.target.root is not None,
        )
        return max(self._placement.block_size, later.block_size)

    def _workers(self, advance: Advance) -> int:
        """How many lanes run at once. Threads share the cores of one CPU device."""
        on_one_cpu = all(
            [device.platform for device in leaf.devices()] == ["cpu"]
            for leaf in jax.tree.leaves((self._state, self._traced))
        )
        if self._settings.method != "parallel" or len(self._lanes) == 1 or not on_one_cpu:
            return 1
        # The user's Python, called from the model, was not written to run in several threads.
        if _upstream.runs_eagerly() or self._program.survey.calls_python:
            return 1
        steps_that_fit = available_memory() // max(4 * advance.temporary_bytes, 1)
        blocks_that_fit = 1 + self._placement.spare_blocks
        return max(min(len(self._lanes), usable_cores(), steps_that_fit, blocks_that_fit), 1)

    def _pause(self) -> bool:
        assert self._settings.callback is not None
        width = self._start.chains.width
        steps = tuple(lane.step for lane in self._lanes for _ in range(width))
        progress = Progress(
            self._schedule.phase(min(steps)),
            steps,
            self._schedule.total_steps,
            self._collector.num_draws,
            self._schedule.num_draws,
            tuple(count for lane in self._lanes for count in lane.divergences.tolist()),
            self._posterior(),
        )
        return bool(self._settings.callback(progress))

    def _posterior(self) -> Posterior:
        return Posterior(
            Draws(self._collector._readable(), self._settings.budget),
            self._facts,
            self._call,
            self._settings.target.table,
        )

    def _draws_so_far(self) -> str:
        return f"{min(self._collector.num_draws)} of {self._schedule.num_draws} draws per chain"

    def _leave_unfinished(self, cause: str) -> None:
        collector, steps = self._collector, [lane.committed_step for lane in self._lanes]
        if max(steps, default=0) <= 0:
            return
        self._told = True
        where = f"stopped by {cause}, with {self._draws_so_far()}"
        if collector.path is None:
            say(f'{where} in memory. To make a run resumable, pass store= and if_exists="resume".')
            return
        collector._leave()
        root = str(self._settings.target.root or collector.path)
        say(f'{where} committed. To go on, run it again with store={root!r}, if_exists="resume".')

    @functools.cached_property
    def _identity(self) -> tuple[dict[str, Any], dict[str, Any]]:
        fingerprint, trace = take_fingerprint(
            self._start, self._program, self._schedule, self._settings.method, self._state
        )
        return fingerprint, plate_dims(trace)

    def _describe(self) -> dict[str, Any]:
        fingerprint, dims = self._identity
        schedule = {name: n for name, n in vars(self._schedule).items() if name != "num_draws"}
        facts = dataclasses.replace(self._facts, dims=dims)
        return {
            "kind": "mcmc",
            "schedule": schedule,
            "facts": vars(facts),
            "fingerprint": fingerprint,
        }

    def _check(self, stored: Manifest) -> None:
        target, schedule = self._settings.target, self._schedule
        if stored.info.get("kind") != "mcmc":
            raise mismatch(target, ["it was not made by LowMemMCMC"])
        faults, self._drift = compare(stored.info["fingerprint"], self._identity[0])
        fields = field_differences(stored.schema, self._schema)
        if set(stored.info["facts"]["recomputed"]) != set(self._facts.recomputed):
            fields.append('the sites that are kept as "recompute" differ')
        faults = [*(f for f in faults if not (fields and "traced program" in f)), *fields]
        was = Schedule(**stored.info["schedule"], num_draws=stored.layout.num_draws)
        if not faults and (
            was.num_draws > schedule.num_draws or was.first_step != schedule.first_step
        ):
            faults.append(
                f"it is for {was.total_steps} steps and {was.num_draws} draws, and this call for "
                f"{schedule.total_steps} and {schedule.num_draws}; num_samples can only grow, and "
                "by a multiple of thinning"
            )
        if stored.layout.lane_width != self._start.chains.width and not faults:
            faults.append('its chains advanced together, so it needs chain_method="parallel"')
        if faults:
            raise mismatch(target, faults)

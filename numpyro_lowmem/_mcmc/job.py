"""One call of `run` or `warmup`, from its first state to its last commit."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from .._collect.collector import SampleCollector
from .._collect.dispatch import watched_by
from .._results.model_call import ModelCall
from .._results.posterior import Posterior, RunFacts
from .._runtime.digest import drift_warning
from .._runtime.executors import Workers
from .._runtime.messages import say, warn
from .._runtime.signals import DeferredSignals
from .._runtime.timing import Stopwatch
from .._store.location import as_argument
from .._store.origin import remember_model
from .._store.reading import Draws
from .bars import ChainBars
from .callbacks import Progress, UntilConverged
from .driver import Driver
from .forecast import refuse_if_hopeless
from .identity import Identity
from .lane import Lane
from .recompute import recomputed_sites
from .remote import RemoteDriver
from .request import Plan
from .rounds import Rounds


class Job:
    """Constructing it checks everything and opens the store; `run` samples."""

    def __init__(self, plan: Plan, watch: Stopwatch, workers: Workers | None, is_new: bool) -> None:
        self._plan, self._watch, self._workers = plan, watch, workers
        self._schedule, self._settings = plan.schedule, plan.settings
        self._lanes: list[Lane] = []
        self._told = False
        start, fields, selection = plan.start, plan.program.fields, plan.selection
        self._facts = dataclasses.replace(
            RunFacts.of(
                fields.sample_field, fields.position(plan.state), selection.actions, fields.removed
            ),
            recomputed=recomputed_sites(start, plan.program, selection, plan.state),
        )
        model = getattr(start.kernel, "model", None)
        self._call = None if model is None else ModelCall(model, start.args, start.kwargs)
        if isinstance(plan.settings.callback, UntilConverged):
            plan.settings.callback.watched(Posterior.empty(selection.schema, self._facts))
        if is_new and workers is None:
            refuse_if_hopeless(plan)

        self._identity = identity = Identity(plan, self._facts)
        target = dataclasses.replace(
            plan.intake.target, describe=identity.describe, check=identity.check
        )
        self._collector, self._block_size = SampleCollector._opened(
            plan.intake, target if workers is None else watched_by(workers, target)
        )

    @property
    def is_complete(self) -> bool:
        return bool(self._lanes) and all(x.step == self._schedule.total_steps for x in self._lanes)

    def run(self, publish: Callable[[Posterior, Any], None]) -> None:
        """Sample, and give `publish` the draws and the last state however the sampling ends."""
        self._publish = publish
        remember_model(getattr(self._plan.start.kernel, "model", None), self._facts.absent_latents)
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
        table, state = self._collector._readable(), self._plan.state
        commits = map(table.last_commit, range(table.layout.num_lanes))
        restored = {n: Lane.restored(n, state, c) for n, c in enumerate(commits) if c.notes}
        pause = None if self._settings.callback is None else self._pause
        self._watch.end_setup(state)
        if len(restored) == table.layout.num_lanes:
            self._lanes = list(restored.values())
            # A callback that stopped the run is asked again, before anything is compiled.
            is_level = len({lane.step for lane in self._lanes}) == 1
            if self.is_complete or (is_level and pause is not None and pause()):
                return
        if self._identity.drift:
            warn(drift_warning(self._identity.drift))
        driver = self._driver(restored)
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

    def _driver(self, restored: dict[int, Lane]) -> Rounds:
        plan, watch, chains = self._plan, self._watch, self._plan.start.chains
        numbers, rows = range(chains.num_lanes), plan.rows(self._block_size)
        if self._workers is not None:
            self._lanes = [restored.get(n) or Lane.fresh(n, None, 1) for n in numbers]
            watch.workers = min(self._workers.size, chains.count)
            dispatch = self._collector._dispatch(self._workers, watch)
            table, fingerprint = self._collector._readable(), self._identity.fingerprint
            return RemoteDriver(
                self._lanes, plan, dispatch, table, self._block_size, rows, fingerprint
            )
        self._lanes = [
            restored.get(n) or Lane.fresh(n, plan.first(n), chains.width) for n in numbers
        ]
        advance = plan.ready(rows, watch)
        watch.workers = plan.threads(advance.temporary_bytes)
        return Driver(self._lanes, plan, advance, self._collector, self._block_size, watch)

    def _share(self) -> None:
        states = [lane.state for lane in self._lanes]
        is_whole = states and all(state is not None for state in states)
        self._publish(self._posterior(), self._plan.start.chains.join(states) if is_whole else None)

    def _bars(self) -> contextlib.AbstractContextManager[ChainBars | None]:
        settings = self._settings
        if not (settings.progress_bar and self._schedule.total_steps):
            return contextlib.nullcontext()
        draw_bytes = self._plan.selection.schema.stored_nbytes
        return ChainBars(self._lanes, self._schedule, draw_bytes, settings.progress_rate)

    def _pause(self) -> bool:
        assert self._settings.callback is not None
        width = self._plan.start.chains.width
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
        with self._watch.measuring("callback"):
            return bool(self._settings.callback(progress))

    def _posterior(self) -> Posterior:
        return Posterior(
            Draws(self._collector._readable(), self._settings.budget),
            self._facts,
            self._call,
            self._settings.target.table,
        )

    def _draws_so_far(self) -> str:
        least, most = min(self._collector.num_draws), max(self._collector.num_draws)
        count = f"{least} to {most}" if least < most else least
        return f"{count} of {self._schedule.num_draws} draws per chain"

    def _leave_unfinished(self, cause: str) -> None:
        collector, steps = self._collector, [lane.committed_step for lane in self._lanes]
        if max(steps, default=0) <= 0:
            return
        self._told = True
        where = f"stopped by {cause}, with {self._draws_so_far()}"
        if (root := collector._target.root) is None:
            say(f'{where} in memory. To make a run resumable, pass store= and if_exists="resume".')
            return
        collector._leave()
        store = as_argument(root)
        say(f'{where} committed. To go on, run it again with store={store}, if_exists="resume".')

"""The host's side of `run` and `fit`: batches in; losses, checkpoints and callbacks out."""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpyro.infer import ELBO, SVI, Trace_ELBO

from .._collect.collect_fields import leaves_of, select
from .._collect.output import Output
from .._collect.sink import Block, restore_state
from .._fingerprint.spec import RunSpec
from .._job.job import Job
from .._minibatch.convert import gaps_in
from .._minibatch.prefetch import BatchStack, Prefetcher
from .._pickles import stable
from .._runtime.devices import as_host_array, is_key, to_host
from .._runtime.forecast import tree_bytes
from .._runtime.messages import bars_allowed, progress_bar, warn, warn_and_go_on
from .._store.reader import describe_params
from .loop import MOST_STEPS_PER_CALL, Loop


def reproducible(loss: Any) -> Any:
    """`Trace_ELBO` adds its sites in the order of a set, which differs from process to process.

    The last bits of the loss then do too, and a resumed fit would not repeat an unbroken one.
    """
    return _SortedSum(loss) if type(loss) is Trace_ELBO and loss.sum_sites else loss


class _SortedSum(ELBO):
    def __init__(self, loss: Trace_ELBO) -> None:
        super().__init__()
        self._by_site = copy.copy(loss)
        self._by_site.sum_sites = False

    def loss_with_mutable_state(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        result = self._by_site.loss_with_mutable_state(*args, **kwargs)
        terms = (result["loss"][site] for site in sorted(result["loss"]))
        return {**result, "loss": sum(terms, start=0.0)}


def report_bad_step(step: int, loss: Any, outcome: str) -> None:
    """`step` counts from 0. `outcome` ends in a word such as "before"."""
    is_finite = np.isfinite(np.asarray(loss)).all()
    warn_and_go_on(
        f"{'The update is not finite' if is_finite else f'The loss is {loss}'} at step {step + 1} "
        f"(losses[{step}]). {outcome} that step. Check the data for NaNs. Try a smaller step "
        "size, clipped gradients, or stable_update, which skips such steps."
    )


class LossWatch:
    """Reports the first loss of a hand-written loop that is not finite."""

    def __init__(self) -> None:
        self._step = 0
        self._has_reported = False

    def see(self, loss: Any) -> None:
        if not self._has_reported and not np.isfinite(np.asarray(loss)).all():
            self._has_reported = True
            outcome = "States are never overwritten, so you can go on from one before"
            report_bad_step(self._step, loss, outcome)
        self._step += 1


@stable
@dataclasses.dataclass(frozen=True)
class FitProgress:
    """Where a fit stands. It is valid only during the callback."""

    step: int
    """The steps taken so far."""
    total_steps: int
    """The `num_steps` of the fit."""
    losses: np.ndarray
    """One for each step so far."""
    smoothed_loss: float
    """The exponential moving average of the losses."""
    best_step: int
    """The step at which the smoothed loss was lowest."""
    _params: Callable[[], Any] = dataclasses.field(repr=False)

    def get_params(self) -> dict[str, Any]:
        """The current params.

        :return: a copy, which may be kept.
        """
        return self._params()


@dataclasses.dataclass(kw_only=True)
class FitDriver:
    """Drives a `Loop` to its last step.

    In a store, the losses are the table's draws, and the loop's carry is its checkpoint.
    """

    job: Job
    loop: Loop
    num_steps: int
    stacks: Prefetcher
    svi: SVI
    on_bad_step: Callable[[int, Any], bool] | None = None
    """Told the step and the loss that were refused. A true result goes on without the guard.
    Without it, the fit reports the step and stops."""
    show_bar: bool
    callback: Callable[[FitProgress], Any] | None = None
    callback_every: int = 1

    def __post_init__(self) -> None:
        self._losses = np.empty(0, self.loop.loss.dtype)
        self._has_store, self._guard = False, True
        self._stopped: str | None = None

    def open(self, subject: Callable[[], RunSpec]) -> None:
        """Open the job's store, and put its last commit into the loop."""
        draw = {"loss": self.loop.loss}
        output = Output(
            selection=select(draw, leaves_of(draw, self.job.target.table), ()),
            num_chains=1,
            num_draws=self.num_steps,
            target=self.job.target,
            # Four bytes a step are not worth a smaller block, whatever the budget.
            budget=self.job.budget.at_least(64 * MOST_STEPS_PER_CALL),
            block_size=MOST_STEPS_PER_CALL,
            state_bytes=tree_bytes(self.loop.shapes),
        )
        table = self.job.open(output, subject).table
        self._has_store = True
        if (commit := table.last_commit(0)).count:
            self.loop.carry = restore_state(self.loop.shapes, commit)
            self._guard = commit.notes.get("guard", True)
            rows = slice(0, 1), slice(0, commit.count)
            self._losses = np.array(table.source(0, commit.count).read(rows)[0])

    def run(self) -> tuple[np.ndarray, str | None]:
        """The losses, and why the fit ended early if it did."""
        if 0 < self.loop.step < self.num_steps:  # whatever stopped it is asked again
            self._stopped = self._pause()
            self._note_patience()
        if not self._is_over:
            with self.stacks.reading(self.loop.step, self.num_steps):
                self.job.run(self._work, self._progress)
        return self._so_far(), self._stopped if self.loop.step < self.num_steps else None

    def result_params(self) -> dict[str, Any]:
        """The best so far if those are kept, and otherwise the latest."""
        carry = self.loop.carry
        if self.loop.rules.keep_best and math.isfinite(carry.lowest):
            return self.svi.constrain_fn(carry.best)
        return self.svi.get_params(carry.state)

    @property
    def _is_over(self) -> bool:
        return self._stopped is not None or self.loop.step >= self.num_steps

    def _work(self) -> bool:
        job, loop, enabled = self.job, self.loop, self.show_bar and bars_allowed()
        with progress_bar(self.num_steps, "fit", enabled=enabled, initial=loop.step) as bar:
            while not (self._is_over or job.is_stopping()):
                try:
                    stack = self.stacks.holding(loop.step, job.is_stopping)
                except Exception:
                    self._commit()
                    raise
                if stack is not None:
                    self._stopped = self._advance(stack, bar)
                    if self._has_store and job.policy.is_due(loop.pace.seconds):
                        self._commit()
                    self._stopped = self._stopped or self._pause()
                elif not job.is_stopping():
                    self._stopped = self._run_out()
        self._commit()
        self._note_patience()
        return self._is_over

    def _note_patience(self) -> None:
        """Tell readers of the store that a fit which `patience` has stopped is finished."""
        if self._stopped == "patience":
            self._note("converged_at", self.loop.step)

    def _note(self, fact: str, value: object) -> None:
        if (writer := self.job.sink.writer if self._has_store else None) is not None:
            facts = writer.table.manifest.info.get("facts", {})
            if facts.get(fact) != value:
                writer.amend(writer.table.manifest.info | {"facts": facts | {fact: value}})

    def _advance(self, stack: BatchStack, bar: Any) -> str | None:
        start, end = self.loop.step, stack.end
        if self.callback is not None:
            end = min(end, start - start % self.callback_every + self.callback_every)
        losses, refused = self.loop.advance(end, stack.batches, stack.first, self._guard)
        step = start + len(losses)
        if step > len(self._losses):  # `num_steps` may be far more than is ever used
            self._losses = np.resize(self._losses, min(2 * step, self.num_steps))
        self._losses[start:step] = losses
        if finite := [loss for loss in losses[-100:].tolist() if math.isfinite(loss)]:
            bar.set_postfix_str(f"loss {sum(finite) / len(finite):.4f}", refresh=False)
        bar.update(len(losses))
        if refused is not None:
            if self.on_bad_step is None:
                gaps = gaps_in(jax.tree.map(lambda rows: rows[step - stack.first], stack.batches))
                outcome = f"{gaps} The fit stops, and returns the state before"
                report_bad_step(step, refused, outcome.lstrip())
            if self.on_bad_step is None or not self.on_bad_step(step, refused):
                return "non-finite"
            self._guard = False
        return None

    def _run_out(self) -> str:
        self._commit()
        self.stacks.require_whole_epochs()
        warn(
            f"The batches ran out after {self.loop.step:,} of {self.num_steps:,} steps. Pass what "
            "can be iterated over again, such as a list, or a function that starts the batches "
            "anew, or an endless generator."
        )
        return "batches"

    def _pause(self) -> str | None:
        loop, step = self.loop, self.loop.step
        if loop.is_out_of_patience:
            return "patience"
        is_due = step % self.callback_every == 0 or step == self.num_steps
        if self.callback is None or not is_due:
            return None
        progress = FitProgress(
            step=step,
            total_steps=self.num_steps,
            losses=self._so_far(),
            smoothed_loss=float(loop.carry.smoothed),
            best_step=int(loop.carry.best_step),
            _params=lambda: jax.tree.map(jax.numpy.copy, self.svi.get_params(loop.carry.state)),
        )
        try:
            with loop.watch.measuring("callback"):
                return "callback" if self.callback(progress) else None
        except Exception:
            self._commit()
            raise

    def _so_far(self) -> np.ndarray:
        losses = self._losses[: self.loop.step]
        losses.flags.writeable = False
        return losses

    def _commit(self) -> None:
        """It waits for the write, since the loop's next call overwrites the carry."""
        if not self._has_store:
            return
        sink, step = self.job.sink, self.loop.step
        if new := step - sink.counts[0]:
            if categories := self.stacks.categories:  # an iterable's may have grown
                self._note("categories", categories)
            state = jax.tree.leaves(self.loop.carry)
            params, named = describe_params(self.result_params(), state)
            notes = {"batches": self.stacks.checksum(step), "params": params, "guard": self._guard}
            losses = [self._so_far()[-new:]]
            with self.loop.watch.measuring("waiting_on_store"):
                sink.submit(Block(0, new, losses, notes=notes, state=state, named=named))
                sink.flush()
            self.job.policy.note_commit()

    def _progress(self) -> str | None:
        done = self.job.sink.counts[0] if self._has_store else 0
        return f"{done} of {self.num_steps} steps" if done else None


@stable
@dataclasses.dataclass(frozen=True, eq=False)
class FitResult:
    """What `LowMemSVI.fit` returns."""

    params: dict[str, Any]
    """The best params with `keep_best`, and otherwise the last."""
    state: Any
    """The last good `SVIState`."""
    losses: jax.Array
    """One for each step that was taken."""
    best_step: int
    """How many steps had been taken when the smoothed loss was lowest."""
    stopped: str | None
    """Why the fit ended early: `"callback"`, `"patience"`, `"non-finite"` or `"batches"`."""
    _categories: tuple[tuple[str, tuple[str, ...]], ...] = dataclasses.field(default=(), repr=False)

    @property
    def categories(self) -> dict[str, list[str]]:
        """For each column that the model got as codes, their labels in order."""
        return {name: list(labels) for name, labels in self._categories}


jax.tree_util.register_dataclass(
    FitResult, ["params", "state", "losses"], ["best_step", "stopped", "_categories"]
)


def on_host(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    values = as_host_array(to_host(leaf))
    if not is_key(leaf):
        return values
    with jax.default_device(values.device if isinstance(values, jax.Array) else None):
        return jax.random.wrap_key_data(values, impl=jax.random.key_impl(leaf))

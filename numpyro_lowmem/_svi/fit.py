"""The host's side of `run` and `fit`: batches in; losses, checkpoints and callbacks out."""

import copy
import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike
from numpyro.infer import ELBO, SVI, Trace_ELBO
from numpyro.infer.svi import SVIState
from tqdm import tqdm

from .._chunked.chunking import Chunking
from .._collect.collect_fields import name_leaves, select_fields
from .._collect.output import Output
from .._collect.sink import Block, restore_state
from .._fingerprint.spec import RunSpec
from .._job.job import Job
from .._minibatch.convert import describe_missing
from .._minibatch.loader import BatchStack, DataLoader, Prefetcher
from .._pickles import stable
from .._runtime.devices import as_host_array, is_key, to_host
from .._runtime.forecast import tree_bytes
from .._runtime.messages import bars_allowed, progress_bar, warn, warn_or_log
from .._runtime.types import Arguments, Params, PRNGKey
from .._store.reader import describe_params
from .initial_state import PendingState
from .loop import MAX_STEPS_PER_CALL, FitLoop, LossRules


def make_reproducible(loss: ELBO) -> ELBO:
    """Return a loss that adds its sites in the same order in every process.

    `Trace_ELBO` adds them in the order of a set. The last bits of the loss then differ from process
    to process, and a resumed fit would not repeat an unbroken one.
    """
    return _SortedSum(loss) if type(loss) is Trace_ELBO and loss.sum_sites else loss


class _SortedSum(ELBO):
    def __init__(self, loss: Trace_ELBO) -> None:
        super().__init__()
        self._by_site = copy.copy(loss)
        self._by_site.sum_sites = False

    def loss_with_mutable_state(self, /, *args: object, **kwargs: object) -> dict[str, object]:
        result = self._by_site.loss_with_mutable_state(*args, **kwargs)
        terms = (result["loss"][site] for site in sorted(result["loss"]))
        return {**result, "loss": sum(terms, start=0.0)}


def report_bad_step(step: int, loss: ArrayLike, outcome: str) -> None:
    """Warn of a step that is not finite, counted from 0. `outcome` ends in "before" or the like."""
    value = np.asarray(loss)
    cause = "The update is not finite" if np.isfinite(value).all() else f"The loss is {value}"
    warn_or_log(
        f"{cause} at step {step + 1} (losses[{step}]). {outcome} that step. Check the data for "
        "NaNs. Try a smaller step size, clipped gradients, or stable_update, which skips such "
        "steps."
    )


class LossWatch:
    """Reports the first loss of a hand-written loop that is not finite."""

    def __init__(self) -> None:
        self._step = 0
        self._has_reported = False

    def observe(self, loss: ArrayLike) -> None:
        if not self._has_reported and not np.isfinite(np.asarray(loss)).all():
            self._has_reported = True
            outcome = "States are never overwritten, so you can go on from one before"
            report_bad_step(self._step, loss, outcome)
        self._step += 1


@stable
@dataclasses.dataclass(frozen=True)
class FitProgress:
    """The progress of a fit, as its callback sees it. It is valid only during the callback."""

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
    _params: Callable[[], Params] = dataclasses.field(repr=False)

    def get_params(self) -> Params:
        """Return the current params.

        :return: a copy, which may be kept.
        """
        return self._params()


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitRequest:
    """The arguments of one call of `run` or `fit`."""

    rng_key: PRNGKey
    num_steps: int
    call: Arguments
    """The model's arguments, without a batch."""
    rules: LossRules
    init_params: Params | None
    init_state: SVIState | None = None
    forward_mode: bool = False
    loader: DataLoader | None = None
    scale_likelihood: bool = False
    is_run: bool = False
    """Whether it is stock's `run`, which must keep stock's losses and take all stock's models."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitSetup:
    """A request, with everything that was prepared for its first step."""

    request: FitRequest
    svi: SVI
    """The user's own object."""
    scaled: SVI
    """The copy that takes the steps. Its likelihood stands for the whole data set."""
    chunking: Chunking
    example_call: Arguments
    """The model's arguments, with one batch."""
    first: PendingState
    loop: FitLoop
    eager_losses: list[jax.Array]
    """The loss of a first step that the loop could not take, if there was one."""

    @property
    def loop_steps(self) -> int:
        return self.request.num_steps - len(self.eager_losses)


@dataclasses.dataclass(kw_only=True)
class FitDriver:
    """Drives a `FitLoop` to its last step.

    In a store, the losses are the table's draws, and the loop's carry is its checkpoint.
    """

    job: Job
    loop: FitLoop
    num_steps: int
    eager_losses: list[jax.Array]
    """The losses of steps that were taken before the loop's first. They are not stored."""
    prefetcher: Prefetcher
    svi: SVI
    on_bad_step: Callable[[int, ArrayLike], None] | None = None
    """Called with the step and the loss that the guard refused, after which the fit goes on
    unguarded. With `None`, the fit reports the step and stops."""
    show_bar: bool
    callback: Callable[[FitProgress], object] | None = None
    callback_every: int = 1

    def __post_init__(self) -> None:
        self._losses = np.empty(0, self.loop.loss.dtype)
        self._has_store, self._guard = False, True
        self._stopped: str | None = None

    def open(self, make_spec: Callable[[], RunSpec]) -> None:
        """Open the job's store, and restore the loop from its last commit."""
        draw = {"loss": self.loop.loss}
        output = Output(
            selection=select_fields(draw, name_leaves(draw, self.job.target.table), ()),
            num_chains=1,
            num_draws=self.num_steps,
            target=self.job.target,
            # Four bytes a step are not worth a smaller block, whatever the budget.
            budget=self.job.budget.at_least(64 * MAX_STEPS_PER_CALL),
            block_size=MAX_STEPS_PER_CALL,
            state_bytes=tree_bytes(self.loop.shapes),
        )
        table = self.job.open(output, make_spec).table
        self._has_store = True
        if (commit := table.last_commit(0)).count:
            self.loop.carry = restore_state(self.loop.shapes, commit)
            self._guard = commit.notes.get("guard", True)
            rows = slice(0, 1), slice(0, commit.count)
            self._losses = np.array(table.source(0, commit.count).read(rows)[0])

    def run(self) -> tuple[np.ndarray, str | None]:
        """Take the steps. Return the losses, and the reason if the fit ended early."""
        if 0 < self.loop.step < self.num_steps:  # resumed, and the reason to stop may still hold
            self._stopped = self._reason_to_stop()
            self._record_convergence()
        if not self._is_finished:
            with self.prefetcher.reading(self.loop.step, self.num_steps):
                self.job.run(self._take_steps, self._progress)
        return self._losses_so_far(), self._stopped if self.loop.step < self.num_steps else None

    def result_params(self) -> Params:
        """Return the best params so far if those are kept, and otherwise the latest."""
        carry = self.loop.carry
        if self.loop.rules.keep_best and math.isfinite(carry.lowest):
            return self.svi.constrain_fn(carry.best)
        return self.svi.get_params(carry.state)

    @property
    def _is_finished(self) -> bool:
        return self._stopped is not None or self.loop.step >= self.num_steps

    def _take_steps(self) -> bool:
        job, loop, enabled = self.job, self.loop, self.show_bar and bars_allowed()
        with progress_bar(self.num_steps, "fit", enabled=enabled, initial=loop.step) as bar:
            while not (self._is_finished or job.is_stopping()):
                try:
                    stack = self.prefetcher.stack_for(loop.step, job.is_stopping)
                except Exception:
                    self._commit()
                    raise
                if stack is not None:
                    self._stopped = self._advance(stack, bar)
                    if self._has_store and job.policy.is_due(loop.pace.seconds):
                        self._commit()
                    self._stopped = self._stopped or self._reason_to_stop()
                elif not job.is_stopping():
                    self._stopped = self._on_batches_exhausted()
        self._commit()
        self._record_convergence()
        return self._is_finished

    def _record_convergence(self) -> None:
        """Tell readers of the store that a fit which `patience` has stopped is finished."""
        if self._stopped == "patience":
            self._record_fact("converged_at", self.loop.step)

    def _record_fact(self, fact: str, value: object) -> None:
        if (writer := self.job.sink.writer if self._has_store else None) is not None:
            facts = writer.table.manifest.info.get("facts", {})
            if facts.get(fact) != value:
                writer.update_info(writer.table.manifest.info | {"facts": facts | {fact: value}})

    def _advance(self, stack: BatchStack, bar: tqdm) -> str | None:
        """Make one call of the loop. Return the reason if the fit must stop."""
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
        if refused is None:
            return None
        if self.on_bad_step is None:
            batch = jax.tree.map(lambda rows: rows[step - stack.first], stack.batches)
            outcome = f"{describe_missing(batch)} The fit stops, and returns the state before"
            report_bad_step(step, refused, outcome.lstrip())
            return "non-finite"
        self.on_bad_step(step, refused)
        self._guard = False
        return None

    def _on_batches_exhausted(self) -> str:
        self._commit()
        self.prefetcher.require_whole_epochs()
        warn(
            f"The batches ran out after {self.loop.step:,} of {self.num_steps:,} steps. Pass what "
            "can be iterated over again, such as a list, or a function that starts the batches "
            "anew, or an endless generator."
        )
        return "batches"

    def _reason_to_stop(self) -> str | None:
        """Check the patience, and call the callback if it is due."""
        loop, step = self.loop, self.loop.step
        if loop.is_out_of_patience:
            return "patience"
        is_due = step % self.callback_every == 0 or step == self.num_steps
        if self.callback is None or not is_due:
            return None
        progress = FitProgress(
            step=step,
            total_steps=self.num_steps,
            losses=self._losses_so_far(),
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

    def _losses_so_far(self) -> np.ndarray:
        losses = self._losses[: self.loop.step]
        losses.flags.writeable = False
        return losses

    def _commit(self) -> None:
        """Commit the new losses and the carry, and wait: the next call overwrites the carry."""
        if not self._has_store:
            return
        sink, step = self.job.sink, self.loop.step
        if new := step - sink.counts[0]:
            if categories := self.prefetcher.categories:  # an iterable's may have grown
                self._record_fact("categories", categories)
            state = jax.tree.leaves(self.loop.carry)
            params, named = describe_params(self.result_params(), state)
            notes = {
                "batches": self.prefetcher.checksum(step),
                "params": params,
                "guard": self._guard,
            }
            losses = [self._losses_so_far()[-new:]]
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
    """The result of `LowMemSVI.fit`."""

    params: Params
    """The best params with `keep_best`, and otherwise the last."""
    state: SVIState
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


def copy_to_host(leaf: object) -> object:
    """Copy a JAX array or key to the host, and return any other leaf as it is."""
    if not isinstance(leaf, jax.Array):
        return leaf
    values = as_host_array(to_host(leaf))
    if not is_key(leaf):
        return values
    with jax.default_device(values.device if isinstance(values, jax.Array) else None):
        return jax.random.wrap_key_data(values, impl=jax.random.key_impl(leaf))

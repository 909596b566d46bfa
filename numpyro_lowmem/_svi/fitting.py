"""The host's side of `run` and `fit`: batches in; losses, checkpoints and callbacks out."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from .._runtime.devices import uses_x64
from .._runtime.messages import warn
from .._runtime.progress import bars_allowed, progress_bar
from .._runtime.signals import DeferredSignals
from .._runtime.sizes import MiB
from .checkpoint import Checkpoints
from .feed import Feed
from .loop import Loop

_STACK_BYTES = 8 * MiB
_MOST_BATCHES_PER_STACK = 256


@dataclasses.dataclass(frozen=True)
class FitProgress:
    """Where a fit stands. It is valid only during the callback."""

    step: int
    total_steps: int
    losses: np.ndarray
    """One for each step so far."""
    smoothed_loss: float
    best_step: int
    """The step at which the smoothed loss was lowest."""
    _params: Callable[[], Any] = dataclasses.field(repr=False)

    def get_params(self) -> dict[str, Any]:
        """A copy of the current params, which may be kept."""
        return self._params()


def stack_size(feed: Feed | None, budget: int) -> int:
    """How many batches go to the device at once. Several stacks are alive at a time."""
    if feed is None:
        return 0
    batch_bytes = (
        sum(leaf.nbytes for leaf in jax.tree.leaves(feed.example())) + 32 * feed.batch_size
    )
    return max(min(min(_STACK_BYTES, budget // 8) // batch_bytes, _MOST_BATCHES_PER_STACK), 1)


@dataclasses.dataclass
class Fitting:
    """Drives a `Loop` to its last step."""

    loop: Loop
    num_steps: int
    get_params: Callable[[Any], Any]
    on_bad_step: Callable[[int, Any], bool]
    """Told the step and the loss that were refused. A true result goes on without the guard."""
    show_bar: bool
    feed: Feed | None = None
    stack_size: int = 0
    checkpoints: Checkpoints | None = None
    callback: Callable[[FitProgress], Any] | None = None
    callback_every: int = 1

    def run(self) -> tuple[np.ndarray, str | None]:
        """The losses, and why the fit ended early if it did."""
        self._losses = np.empty(0, self.loop.lifted.shapes[1].dtype)
        if self.checkpoints is not None:
            self._losses = self.checkpoints.restore()
        self._guard = True
        step = self.loop.step
        stopped = self._pause() if 0 < step < self.num_steps else None
        if stopped is None and step < self.num_steps:
            enabled = self.show_bar and bars_allowed()
            with progress_bar(self.num_steps, "fit", enabled=enabled, initial=step) as self._bar:
                stopped = self._steps()
        self._commit(now=True)
        return self._so_far(), stopped if self.loop.step < self.num_steps else None

    def _steps(self) -> str | None:
        for first, end, stack in self._stacks():
            while self.loop.step < end:
                # Without a store there is nothing to save, and a signal acts at once.
                with DeferredSignals(enabled=self.checkpoints is not None) as signals:
                    stopped = self._advance(end, stack, first)
                    self._commit(now=signals.received is not None)
                if signals.received is not None and self.checkpoints is not None:
                    self.checkpoints.leave(signals.received.name)
                    signals.deliver()
                if stopped := stopped or self._pause():
                    return stopped
        if self.loop.step < self.num_steps:
            warn(
                f"The batches ran out after {self.loop.step:,} of {self.num_steps:,} steps. Pass "
                "what can be iterated over again, such as a list, or an endless generator."
            )
            return "batches"
        return None

    def _advance(self, end: int, stack: Any, first: int) -> str | None:
        start = self.loop.step
        if self.callback is not None:
            end = min(end, start - start % self.callback_every + self.callback_every)
        losses, refused = self.loop.advance(end, stack, first, self._guard)
        step = start + len(losses)
        if step > len(self._losses):  # `num_steps` may be far more than is ever used
            self._losses = np.resize(self._losses, min(2 * step, self.num_steps))
        self._losses[start:step] = losses
        if finite := [loss for loss in losses[-100:].tolist() if math.isfinite(loss)]:
            self._bar.set_postfix_str(f"loss {sum(finite) / len(finite):.4f}", refresh=False)
        self._bar.update(len(losses))
        if refused is not None:
            if not self.on_bad_step(step, refused):
                return "non-finite"
            self._guard = False
        return None

    def _pause(self) -> str | None:
        loop, step = self.loop, self.loop.step
        if loop.is_out_of_patience:
            return "patience"
        is_due = step % self.callback_every == 0 or step == self.num_steps
        if self.callback is None or not is_due:
            return None
        progress = FitProgress(
            step,
            self.num_steps,
            self._so_far(),
            float(loop.carry.smoothed),
            int(loop.carry.best_step),
            lambda: jax.tree.map(jax.numpy.copy, self.get_params(loop.carry.state)),
        )
        try:
            with loop.watch.measuring("callback"):
                return "callback" if self.callback(progress) else None
        except Exception:
            self._commit(now=True)
            raise

    def _so_far(self) -> np.ndarray:
        losses = self._losses[: self.loop.step]
        losses.flags.writeable = False
        return losses

    def _commit(self, now: bool) -> None:
        if self.checkpoints is not None:
            with self.loop.watch.measuring("waiting_on_store"):
                self.checkpoints.commit(self._so_far, now)

    def _stacks(self) -> Iterator[tuple[int, int, Any]]:
        """Each stack of batches with its steps. The next is read while this one is used."""
        feed, step, size = self.feed, self.loop.step, self.stack_size
        if feed is None:
            yield step, self.num_steps, None
            return
        with ThreadPoolExecutor(1, thread_name_prefix="lowmem-batches") as reader:
            x64 = uses_x64()

            def read(step: int) -> tuple[Any, int]:
                with jax.enable_x64(x64):
                    return feed.stack(step, min(size, self.num_steps - step), size)

            ahead = reader.submit(read, step)
            while step < self.num_steps:
                stack, count = ahead.result()
                if count == 0:
                    return
                if step + count < self.num_steps:
                    ahead = reader.submit(read, step + count)
                yield step, step + count, stack
                step += count

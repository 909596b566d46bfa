"""Read a fit's batches ahead of its loop, several at a time."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import NamedTuple

import jax

from .._runtime.budget import Budget
from .._runtime.devices import buffer_bytes, uses_x64
from .._runtime.options import MiB, pool_under_options
from .._runtime.types import Device, PyTree
from .loader import MAX_BATCHES_PER_STACK, DataLoader

_STACK_BYTES = 8 * MiB


class BatchStack(NamedTuple):
    """The batches of the steps from `first` up to `end`."""

    first: int
    end: int
    batches: PyTree


class Prefetcher:
    """Holds the stack of batches that the loop is on, while a thread reads the next.

    Without a loader, one empty stack covers all the steps.
    """

    def __init__(self, loader: DataLoader | None, budget: Budget, device: Device | None) -> None:
        self._loader, self._size = loader, 0
        self.shapes: PyTree = None
        """The shapes of a stack."""
        if loader is not None:
            example = loader.example()
            batch_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(example))
            room = min(_STACK_BYTES, budget.batch_inputs, buffer_bytes(device))
            fitting = room // (batch_bytes + 32 * loader.batch_size)
            self._size = size = max(min(fitting, MAX_BATCHES_PER_STACK), 1)
            self.shapes = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype),
                jax.eval_shape(lambda batch: batch, example),
            )

    @contextlib.contextmanager
    def reading(self, step: int, num_steps: int) -> Iterator[None]:
        """Inside the block, `stack_for` gives the stacks from `step` on."""
        self._num_steps, self._x64 = num_steps, uses_x64()
        self._current = BatchStack(step, num_steps if self._loader is None else step, None)
        self._reader = pool_under_options(1, "lowmem-batches")
        self._ahead = self._read_next()
        try:
            yield
        finally:
            # Do not wait after Ctrl-C: the user's iterator may be what hangs.
            self._reader.shutdown(wait=not isinstance(sys.exception(), KeyboardInterrupt))

    def stack_for(self, step: int, is_stopping: Callable[[], bool]) -> BatchStack | None:
        """Return the stack with this step's batch, or `None` at the data's end or on a stop."""
        if step < self._current.end:
            return self._current
        assert self._ahead is not None
        while not wait([self._ahead], 0.2).done:
            if is_stopping():
                return None
        batches, count = self._ahead.result()
        if count == 0:
            return None
        self._current = BatchStack(step, step + count, batches)
        self._ahead = self._read_next()
        return self._current

    def checksum(self, step: int) -> int | None:
        return None if self._loader is None else self._loader.checksum(step)

    @property
    def categories(self) -> dict[str, list[str]]:
        return {} if self._loader is None else self._loader.converter.categories

    def require_whole_epochs(self) -> None:
        if self._loader is not None:
            self._loader.require_whole_epochs()

    def _read_next(self) -> Future[tuple[PyTree, int]] | None:
        loader, step, size = self._loader, self._current.end, self._size
        if loader is None or step >= self._num_steps:
            return None

        def read() -> tuple[PyTree, int]:
            with jax.enable_x64(self._x64):
                return loader.stack(step, min(size, self._num_steps - step), size)

        return self._reader.submit(read)

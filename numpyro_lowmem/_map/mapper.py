"""`Mapper`: a function of one draw, compiled for a batch of draws that fits the memory."""

import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled

from .._collect.output import BLOCK_BYTES
from .._collect.sink import BlockPool
from .._runtime.budget import Budget, available_memory, release_freed_memory, usable_cores
from .._runtime.devices import (
    buffer_bytes,
    computing_on,
    device_of,
    free_bytes,
    host_device,
    is_accelerator,
    is_out_of_memory,
    to_host,
)
from .._runtime.forecast import temporary_bytes
from .._runtime.messages import warn
from .._runtime.options import MiB, format_bytes
from .._runtime.signals import require_not_forked
from .._runtime.types import Device
from .._tracing.compile import (
    ProgramCache,
    compile_for,
    deadlock_guard,
    program_key,
    shapes_on,
    thread_unsafe_reason,
    zeros_for,
)
from .._tracing.jaxpr import JaxprStats, Traced
from .._tracing.precision import x64_if
from .function import DrawFunction, Rows, row_bytes

# Saving less memory than this is not worth giving up any overlap.
_NEGLIGIBLE_BYTES = 8 * MiB


class CompiledBatch(NamedTuple):
    """The compiled function of a batch, with its block allocator and its rules for threads."""

    call: Compiled
    new_block: Callable[[], list[jax.Array]]
    is_threadable: bool
    """Whether several threads may compute batches at once."""
    lock: AbstractContextManager[object]
    """Held during each call, where concurrent calls could deadlock XLA."""


class Mapper:
    """Computes a `DrawFunction` for batches of rows. Call `fit` first."""

    def __init__(
        self,
        function: DrawFunction,
        rows: Mapping[str, Rows],
        *,
        budget: Budget,
        cache: ProgramCache[CompiledBatch],
        device: Device | None = None,
        vectorize: bool = False,
    ) -> None:
        """With `vectorize`, the draws of a batch are computed at once, and not one by one."""
        require_not_forked("JAX")
        self.function = function = function.in_chunks()
        self.vectorize = vectorize
        # A reader buffers what it has read ahead, so mappers cannot share one.
        self.rows = {name: copy.copy(rows[name]) for name in function.inputs}
        self.stats = JaxprStats(*function.jaxprs)
        self.size = 0
        """The most draws in a batch."""
        self.budget, self._cache = budget, cache
        constants = [stage.constants for stage in function.stages]
        self.device = device or device_of(constants)
        """The chosen device, or else that of the data which the function closes over."""
        self.is_on_accelerator = is_accelerator(self.device)
        # These are arguments, as in stock's `lax.map`. XLA rounds embedded constants differently.
        with x64_if(function.in_float64):
            self._constants = jax.device_put(constants, self.device)

    def fit(self, most: int, exact: bool = False) -> int:
        """Compile for the largest batch up to `most` that fits, and return its size.

        With `exact`, the budget is ignored, and only running out of device memory reduces the size.
        """
        size = most
        if not exact:
            inputs = min(BLOCK_BYTES, self.budget.batch_inputs, buffer_bytes(self.device))
            size = min(
                most,
                inputs // max(self.input_bytes, 1),
                min(2 * BLOCK_BYTES, self.budget.between_stages) // max(self.between_bytes, 1),
                self._room_bytes() // max(self._intermediate_bytes() * self.vectorize, 1),
            )
        self._compile(max(size, 1))
        while (
            not exact
            and self.size > 1
            and self._batch_bytes() > self._room_bytes() + self.least_bytes
        ):
            self._compile(self.size // 2)
        return self.size

    @property
    def input_bytes(self) -> int:
        """The size of one draw's inputs."""
        return sum(rows.row_bytes for rows in self.rows.values())

    @property
    def between_bytes(self) -> int:
        """The size of the arrays that pass between the stages for one draw."""
        return sum(row_bytes(stage.leaf_shapes) for stage in self.function.stages[:-1])

    @property
    def copied_bytes(self) -> int:
        """The size of the NumPy data that has been copied to the device."""
        return sum(stage.host_bytes for stage in self.function.stages)

    @property
    def temporary_bytes(self) -> int:
        return temporary_bytes(self._compiled.call)

    @property
    def least_bytes(self) -> int:
        """The memory of a single draw, which no batch size can reduce."""
        results = self.between_bytes + row_bytes(self.function.results)
        return self._intermediate_bytes() + 2 * results

    @property
    def max_threads(self) -> int:
        """The number of batches that may run at once, sharing the cores of one CPU device."""
        placed = jax.tree.leaves(self._compiled.call.output_shardings)
        is_spread = any(len(sharding.device_set) > 1 for sharding in placed)
        if self.is_on_accelerator or is_spread or not self._compiled.is_threadable:
            return 1
        each = self._batch_bytes() + self.size * self.input_bytes
        return max(min(usable_cores(), self._room_bytes() // max(each, 1)), 1)

    @property
    def can_overlap(self) -> bool:
        """Whether the budget has room to read one batch and write another while one is computed."""
        computing = 0 if self.is_on_accelerator else self._batch_bytes()
        # The store holds two copies of what it writes.
        moving = 2 * self.size * (self.input_bytes + row_bytes(self.function.results))
        return self.size > 1 or computing + moving <= max(self.budget.overlapped, _NEGLIGIBLE_BYTES)

    def read(self, start: int, stop: int) -> list[np.ndarray]:
        """Read the inputs of a batch."""
        held = self.budget.batch_inputs // max(len(self.rows), 1)
        return [rows.read(start, stop - start, self.size, held) for rows in self.rows.values()]

    def call(self, block: list[jax.Array], inputs: list[np.ndarray], count: int) -> list[jax.Array]:
        """Fill the first `count` rows of a block from `pool`, and wait. The block is donated."""
        with self._compiled.lock, x64_if(self.function.in_float64):
            return jax.block_until_ready(
                self._compiled.call(block, self._constants, inputs, np.int32(count))
            )

    def compute(self, start: int, stop: int) -> Iterator[list[np.ndarray]]:
        """Yield the results for some rows, batch by batch, with no overlap or reuse of blocks."""
        require_not_forked("JAX")
        while start < stop:
            count = min(self.size, stop - start)
            inputs = self.read(start, start + count)
            try:
                arrays = self.call(self.pool.take(), inputs, count)
            except Exception as error:
                self.shrink(error)
                continue
            yield [to_host(array)[:count] for array in arrays]
            start += count

    def shrink(self, error: Exception) -> None:
        """Halve the batch if the device has run out of memory. Any other error is raised."""
        self._compile(self._smaller_size(self.size, error))

    def _smaller_size(self, size: int, error: Exception) -> int:
        """Return the batch size to try after `size` has failed with `error`, or raise."""
        if not is_out_of_memory(error):
            raise error
        if size == 1:
            can_move = self.is_on_accelerator and host_device() is not None
            elsewhere = ', or compute under options(device="cpu")' if can_move else ""
            needs = self._batch_bytes() if self.size == 1 else self.least_bytes
            raise MemoryError(
                f"The device ran out of memory on a single draw, which needs about "
                f"{format_bytes(needs)}. Return fewer sites{elsewhere}."
            ) from error
        warn(f"The device ran out of memory on {size} draws; going on with {size // 2}.")
        return size // 2

    def _batch_bytes(self) -> int:
        # One block is filled and one is written. An accelerator has a third on its way out.
        blocks = 2 + self.is_on_accelerator
        return self.temporary_bytes + blocks * self.size * row_bytes(self.function.results)

    def _intermediate_bytes(self) -> int:
        """Return the size of all values that the stages' top-level equations make for a draw."""
        equations = (equation for jaxpr in self.function.jaxprs for equation in jaxpr.eqns)
        avals: Iterator[Any] = (var.aval for equation in equations for var in equation.outvars)
        return row_bytes([aval for aval in avals if hasattr(aval, "dtype")])

    def _room_bytes(self) -> int:
        """Return the device memory that a batch may take. On the CPU, the budget limits it."""
        if self.is_on_accelerator:
            return free_bytes(self.device) // 2
        return min(self.budget.batch, available_memory() // 2, 8 * BLOCK_BYTES)

    def _compile(self, size: int) -> None:
        """Compile for `size` draws, or for fewer if the device runs out of memory meanwhile.

        On a GPU, XLA's autotuner allocates the operands of each product.
        """
        while True:
            try:
                compiled = self._cache.get(self._key(size), functools.partial(self._build, size))
                break
            except Exception as error:
                size = self._smaller_size(size, error)
        self.size, self._compiled, self.pool = size, compiled, BlockPool(compiled.new_block)
        release_freed_memory()

    def _key(self, size: int) -> Hashable:
        stages = tuple(map(program_key, self.function.stages))
        placed = tuple(getattr(x, "sharding", None) for x in jax.tree.leaves(self._constants))
        return stages, self.function.reads, placed, size, self.vectorize, self.device

    def _build(self, size: int) -> CompiledBatch:
        names, reads = list(self.rows), self.function.reads
        stages = [stage.without_constants() for stage in self.function.stages]
        width = size if self.vectorize else None

        def predict_batch(
            block: list[jax.Array],
            constants: list[list[jax.Array]],
            inputs: list[jax.Array],
            count: jax.Array,
        ) -> list[jax.Array]:
            known = dict(zip(names, inputs, strict=True))
            results: list[jax.Array] = []
            for stage, own, read in zip(stages, constants, reads, strict=True):
                into = block
                if stage is not stages[-1]:
                    into = [jnp.zeros((size, *x.shape), x.dtype) for x in stage.leaf_shapes]
                arguments = [*(known[name] for name in read), *results]
                results = _map_stage(stage.with_constants(own), arguments, into, width, count)
            return results

        rows = self.function.results, [rows.row for rows in self.rows.values()]
        batches = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), rows)
        block, inputs = shapes_on(self.device, batches)
        with computing_on(self.device), x64_if(self.function.in_float64):
            examples = block, self._constants, inputs, np.int32(0)
            compiled = compile_for(predict_batch, *examples, donate=0)
            stats = self.stats
            if self.vectorize:  # one matrix a draw is then a batch of matrices
                stats = JaxprStats(jax.make_jaxpr(predict_batch)(*examples))
            return CompiledBatch(
                compiled,
                zeros_for(compiled, 0, block),
                thread_unsafe_reason(stats) is None,
                deadlock_guard(stats),
            )


def _map_stage(
    stage: Traced,
    inputs: list[jax.Array],
    into: list[jax.Array],
    width: int | None,
    count: jax.Array,
) -> list[jax.Array]:
    """Map a stage over a batch `into` a block, by `vmap` if there is a `width`."""
    if width is not None and into:
        # The results are written into the block, or JAX would drop it and allocate another.
        pairs = zip(into, jax.vmap(lambda xs: stage(*xs), axis_size=width)(inputs), strict=True)
        return [jax.lax.dynamic_update_slice_in_dim(rows, x, 0, 0) for rows, x in pairs]

    def fill(i: jax.Array, into: list[jax.Array]) -> list[jax.Array]:
        values = stage(*(jax.lax.dynamic_index_in_dim(rows, i, keepdims=False) for rows in inputs))
        return [
            jax.lax.dynamic_update_index_in_dim(rows, jnp.asarray(value, rows.dtype), i, 0)
            for rows, value in zip(into, values, strict=True)
        ]

    # A traced trip count skips the padding, and keeps XLA from unrolling a batch of one into
    # code that rounds otherwise.
    return jax.lax.fori_loop(0, count, fill, into)

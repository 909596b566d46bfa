"""The compiled sampling loop: it advances a lane by some steps, and writes draws into a block."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from numpyro.util import cond, identity, while_loop

from .. import _upstream
from .._runtime.budget import release_freed_memory
from .._runtime.devices import match_shardings
from .._runtime.forecast import temporary_bytes
from .._runtime.timing import Pace
from .._runtime.types import KernelState, PyTree, Shape
from .._store.schema import Schema
from .._tracing.compile import compile_for, zeros_for
from .chains import Chains
from .kernels import find_statistic

StateFn = Callable[[KernelState, list[jax.Array]], PyTree]
"""A function of a state and of the loop's inputs."""
_Carry = tuple[KernelState, list[jax.Array], jax.Array, jax.Array, jax.Array]
"""The state, the block, the step, and each chain's counts of gradients and of divergences."""
_LoopResult = tuple[KernelState, list[jax.Array], tuple[jax.Array, ...]]
"""The state, the block, and the fields of a `StepInfo`."""


class Counters(NamedTuple):
    """The range of steps for one call of the loop."""

    step: int = 0
    stop: int = 0
    first_step: int = 0
    """The schedule's step at which draws begin."""
    first_draw: int = 0
    """The index of the draw in the block's first row."""
    max_gradients: int = 0


class StepInfo(NamedTuple):
    """The statistics of one call of the loop. The arrays have an entry for each chain."""

    step: int
    gradients: np.ndarray
    divergences: np.ndarray
    step_size: np.ndarray


class Advance:
    """The compiled loop that steps a lane and fills a block with its draws.

    Its trip count is traced, so one compilation serves warmup, full blocks and the last one. It
    does no I/O. The block is donated and the state is not, so a checkpoint can hold the state.
    """

    def __init__(
        self,
        *,
        step: StateFn,
        draw: StateFn,
        schema: Schema,
        chains: Chains,
        thinning: int,
        shared_leaves: set[int],
        rows: int,
        states: Sequence[KernelState],
        inputs: Sequence[jax.Array | Shape],
        level: int | None,
    ) -> None:
        """Compile the loop for each structure in `states`. They and `inputs` are not kept."""
        self.rows = rows
        self.temporary_bytes, self.overhead = 0, 0.0
        self.is_reusable = True
        """False if data is compiled in that its key in a cache does not show."""
        front = (rows,) if chains.width == 1 else (chains.width, rows)
        shapes = [jax.ShapeDtypeStruct((*front, *f.shape), f.dtype) for f in schema.fields]
        self.block_shapes = shapes
        loop = _build_loop(step, draw, chains, thinning)
        if chains.transform is not None:
            loop = _map_over_chains(loop, chains, shared_leaves)
        # The Python function holds the data, which a compiled loop must not keep alive.
        self._eager = loop if _upstream.runs_eagerly() else None
        self.new_block: Callable[[], list[jax.Array]] = lambda: list(map(jnp.zeros_like, shapes))
        self._compiled: dict[Hashable, Compiled] = {}
        self._needs_timing = self._eager is None
        if self._eager is None:
            counters = np.zeros(len(Counters._fields), np.int32)
            for state in states:
                if self._compiled:
                    release_freed_memory()
                compiled = compile_for(loop, state, shapes, inputs, counters, donate=1, level=level)
                self._compiled[jax.tree.structure(state)] = compiled
            self.new_block = zeros_for(compiled, 1, shapes)
            self.temporary_bytes = max(map(temporary_bytes, self._compiled.values()))

    def __call__(
        self,
        state: KernelState,
        block: list[jax.Array],
        inputs: list[jax.Array],
        counters: Counters,
    ) -> tuple[KernelState, list[jax.Array], StepInfo]:
        """Run the loop, and wait for its result."""
        if (loop := self._eager) is None:
            loop = compiled = self._compiled[jax.tree.structure(state)]
            state = match_shardings(state, compiled.input_shardings[0][0])
        state, block, info = loop(state, block, inputs, np.array(counters, np.int32))
        step, *rest = (value.reshape(-1) for value in map(np.asarray, jax.device_get(info)))
        return state, block, StepInfo(int(step[0]), *rest)

    def place_inputs(self, inputs: list[jax.Array]) -> list[jax.Array]:
        """Shard the inputs as the loop expects. Otherwise each call would copy them."""
        for compiled in self._compiled.values():
            inputs = list(match_shardings(inputs, compiled.input_shardings[0][2]))
        return inputs

    def measure_overhead(self, state: KernelState, inputs: list[jax.Array]) -> None:
        """Time a call of no steps, once. That is what each call pays for work on the data alone."""
        if not self._needs_timing:
            return
        blocks, pace = [jax.block_until_ready(self.new_block())], Pace()
        pace.measure_overhead(
            lambda: blocks.append(self(state, blocks.pop(), inputs, Counters())[1])
        )
        self.overhead, self._needs_timing = pace.overhead, False


def _build_loop(
    step: StateFn, draw: StateFn, chains: Chains, thinning: int
) -> Callable[..., _LoopResult]:
    batch = chains.count if chains.vectorized else 1
    axis = int(chains.vectorized)

    def per_chain(state: KernelState, default: np.int32 | np.float32, *path: str) -> jax.Array:
        value = find_statistic(state, *path)
        if value is None or value.size % batch:
            return jnp.full(batch, default)
        return value.reshape(batch, -1)[:, 0].astype(default.dtype)

    def advance(
        state: KernelState, block: list[jax.Array], inputs: list[jax.Array], counters: jax.Array
    ) -> _LoopResult:
        start, stop, first_step, first_draw, max_gradients = counters
        zeros = jnp.zeros(batch, jnp.int32)

        def cond_fn(carry: _Carry) -> jax.Array:
            _, _, i, gradients, _ = carry
            # A NUTS step can cost a thousand times the one before, so a call is bounded in
            # gradients too. Mapped chains cannot see each other's, and must stop together.
            return (i < stop) & (chains.transform is not None or gradients.max() < max_gradients)

        def body_fn(carry: _Carry) -> _Carry:
            state, block, i, gradients, divergences = carry
            state = step(state, inputs)
            # As in stock, the draw is computed outside the branch, so XLA fuses it the same way.
            values = draw(state, inputs)
            index, remainder = jnp.divmod(i - first_step, thinning)
            keep = (i >= first_step) & (remainder == thinning - 1)

            def write(block: list[jax.Array]) -> list[jax.Array]:
                return [
                    jax.lax.dynamic_update_index_in_dim(rows, value, index - first_draw, axis)
                    for rows, value in zip(block, values, strict=True)
                ]

            block = cond(keep, block, write, block, identity)
            gradients += per_chain(state, np.int32(0), "num_steps")
            divergences += keep * per_chain(state, np.int32(0), "diverging")
            return state, block, i + 1, gradients, divergences

        state, block, *counts = while_loop(cond_fn, body_fn, (state, block, start, zeros, zeros))
        step_size = per_chain(state, np.float32("nan"), "adapt_state", "step_size")
        return state, block, (*counts, step_size)

    return advance


def _map_over_chains(
    loop: Callable[..., _LoopResult], chains: Chains, shared_leaves: set[int]
) -> Callable[..., _LoopResult]:
    def mapped(
        state: KernelState, block: list[jax.Array], inputs: list[jax.Array], counters: jax.Array
    ) -> _LoopResult:
        # Under `vmap`, a branch on a mapped value takes both ways. So the values that the chains
        # share stay outside the map, as in stock: the counters, and leaves such as the step.
        leaves, structure = jax.tree.flatten(state)
        shared = {i: leaves[i][0] for i in shared_leaves}

        def one_chain(pair: tuple[KernelState, list[jax.Array]]) -> _LoopResult:
            own = [shared.get(i, leaf) for i, leaf in enumerate(jax.tree.leaves(pair[0]))]
            return loop(jax.tree.unflatten(structure, own), pair[1], inputs, counters)

        return chains.map(one_chain, (state, block))

    return mapped

"""The one compiled function: advance a lane by some steps, writing draws into a block."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from numpyro.util import cond, identity, while_loop

from .. import _upstream
from .._runtime.devices import placed_as
from .._runtime.forecast import temporary_bytes, tree_bytes
from .._runtime.options import MiB
from .._runtime.timing import Pace
from .._runtime.types import KernelState, PyTree, Shape
from .._store.schema import Schema
from .._tracing.compile import AT_ONCE_BYTES, compile_for_each, zeros_for
from .kernels import Chains, statistic

# Compiling is most of a small model's time, and sets the peak of a large one's memory.
_SMALL_STATES = MiB

OfState = Callable[[KernelState, list[jax.Array]], PyTree]
"""A function of a state, and of the arrays that are passed in."""


class Counters(NamedTuple):
    """What one call is to do."""

    step: int = 0
    stop: int = 0
    first_step: int = 0
    """That of the schedule, at which draws begin."""
    first_draw: int = 0
    """The number of the draw in the block's first row."""
    most_gradients: int = 0


class StepInfo(NamedTuple):
    """What one call did. The arrays have an entry for each chain of the lane."""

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
        step: OfState,
        draw: OfState,
        schema: Schema,
        chains: Chains,
        thinning: int,
        common: set[int],
        rows: int,
        states: Sequence[KernelState],
        warming_key: Hashable,
        inputs: Sequence[jax.Array | Shape],
    ) -> None:
        """`inputs`, and a state of each structure that a lane has, are examples and not kept."""
        self.rows, self.warming_key = rows, warming_key
        self.temporary_bytes, self.extra_compile_bytes, self.overhead = 0, 0, 0.0
        front = (rows,) if chains.width == 1 else (chains.width, rows)
        shapes = [jax.ShapeDtypeStruct((*front, *f.shape), f.dtype) for f in schema.fields]
        function = _advance_function(step, draw, chains, thinning, common)
        # It holds the data, which a compiled loop must not keep alive.
        self._eager = function if _upstream.runs_eagerly() else None
        self.new_block: Callable[[], list[jax.Array]] = lambda: list(map(jnp.zeros_like, shapes))
        self._compiled: dict[Hashable, Compiled] = {}
        self._is_warm = _upstream.runs_eagerly()
        if not _upstream.runs_eagerly():
            counters = np.zeros(len(Counters._fields), np.int32)
            calls = [(state, shapes, inputs, counters) for state in states]
            at_once = tree_bytes(states) < _SMALL_STATES
            self.extra_compile_bytes = at_once * (len(states) - 1) * AT_ONCE_BYTES
            compiled = compile_for_each(function, calls, donate=1, at_once=at_once)
            self._compiled = dict(zip(map(jax.tree.structure, states), compiled, strict=True))
            self.new_block = zeros_for(compiled[0], 1, shapes)
            self.temporary_bytes = max(map(temporary_bytes, compiled))

    def __call__(
        self,
        state: KernelState,
        block: list[jax.Array],
        inputs: list[jax.Array],
        counters: Counters,
    ) -> tuple[KernelState, list[jax.Array], StepInfo]:
        """Run, and wait for the result."""
        if (call := self._eager) is None:
            call = compiled = self._compiled[jax.tree.structure(state)]
            state = placed_as(state, compiled.input_shardings[0][0])
        state, block, tally = call(state, block, inputs, np.array(counters, np.int32))
        step, *rest = (value.reshape(-1) for value in map(np.asarray, jax.device_get(tally)))
        return state, block, StepInfo(int(step[0]), *rest)

    def placed(self, inputs: list[jax.Array]) -> list[jax.Array]:
        """The inputs where the loop wants them. Otherwise each call would copy them there."""
        for compiled in self._compiled.values():
            inputs = list(placed_as(inputs, compiled.input_shardings[0][2]))
        return inputs

    def warm_up(self, state: KernelState, inputs: list[jax.Array]) -> None:
        """Time a call of no steps, once. Each call pays that for work on the data alone."""
        if self._is_warm:
            return
        blocks, pace = [jax.block_until_ready(self.new_block())], Pace()
        pace.measure_overhead(
            lambda: blocks.append(self(state, blocks.pop(), inputs, Counters())[1])
        )
        self.overhead, self._is_warm = pace.overhead, True


def _advance_function(
    step: OfState,
    draw: OfState,
    chains: Chains,
    thinning: int,
    common: set[int],
) -> Callable[..., Any]:
    batch = chains.count if chains.vectorized else 1
    axis = int(chains.vectorized)

    def per_chain(state: KernelState, default: Any, *path: str) -> jax.Array:
        value = statistic(state, *path)
        if value is None or value.size % batch:
            return jnp.full(batch, default)
        return value.reshape(batch, -1)[:, 0].astype(default.dtype)

    def advance(
        state: KernelState, block: list[jax.Array], inputs: list[jax.Array], counters: Any
    ) -> Any:
        start, stop, first_step, first_draw, most_gradients = counters
        none = jnp.zeros(batch, jnp.int32)

        def unfinished(carry: Any) -> Any:
            _, _, i, gradients, _ = carry
            # A NUTS step can cost a thousand times the one before, so a call is bounded in
            # gradients too. Mapped chains cannot see each other's, and must stop together.
            return (i < stop) & (chains.transform is not None or gradients.max() < most_gradients)

        def one_step(carry: Any) -> Any:
            state, block, i, gradients, divergences = carry
            state = step(state, inputs)
            # As in stock, the draw is computed outside the branch, so XLA fuses it the same way.
            values = draw(state, inputs)
            number, phase = jnp.divmod(i - first_step, thinning)
            keep = (i >= first_step) & (phase == thinning - 1)

            def write(block: list[jax.Array]) -> list[jax.Array]:
                return [
                    jax.lax.dynamic_update_index_in_dim(rows, value, number - first_draw, axis)
                    for rows, value in zip(block, values, strict=True)
                ]

            block = cond(keep, block, write, block, identity)
            gradients += per_chain(state, np.int32(0), "num_steps")
            divergences += keep * per_chain(state, np.int32(0), "diverging")
            return state, block, i + 1, gradients, divergences

        state, block, *tally = while_loop(unfinished, one_step, (state, block, start, none, none))
        return (
            state,
            block,
            (*tally, per_chain(state, np.float32("nan"), "adapt_state", "step_size")),
        )

    if chains.transform is None:
        return advance

    def mapped(
        state: KernelState, block: list[jax.Array], inputs: list[jax.Array], counters: Any
    ) -> Any:
        # Under `vmap`, a branch on a mapped value takes both ways. So what the chains have in
        # common stays outside the map, as in stock: the counters, and leaves such as the step.
        leaves, structure = jax.tree.flatten(state)
        shared = {i: leaves[i][0] for i in common}

        def one_chain(pair: Any) -> Any:
            own = [shared.get(i, leaf) for i, leaf in enumerate(jax.tree.leaves(pair[0]))]
            return advance(jax.tree.unflatten(structure, own), pair[1], inputs, counters)

        return chains.map(one_chain, (state, block))

    return mapped

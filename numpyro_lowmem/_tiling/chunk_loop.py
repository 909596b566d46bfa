"""Run one `Pass`: loop over the chunks, and accumulate its targets."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from .._runtime.stored_arrays import RowSource
from .._runtime.types import Array
from .graph import Value
from .rules import Chunk, Fold
from .schedule import NodeCut, Pass
from .streaming import SlabReader, rows_per_slab

CutValue: TypeAlias = tuple[Value, int]
"""A value, and the axis along which it is cut."""
_Index: TypeAlias = int | jax.Array
_State: TypeAlias = tuple[Array, ...]
"""A target's value so far, and for a compensated sum its rounding error."""

# Larger sums are gradients, and compensating them would cost as much as a chunk's own work.
_MAX_COMPENSATED = 4096
_COMBINE: dict[Fold, Callable[[Array, Array], Array]] = {
    **{Fold.SUM: lax.add, Fold.PRODUCT: lax.mul, Fold.MAX: lax.max, Fold.MIN: lax.min},
    **{Fold.ALL: lax.bitwise_and, Fold.ANY: lax.bitwise_or},
    **dict.fromkeys((Fold.SCATTER, Fold.SAME), lambda before, part: part),
}


@dataclasses.dataclass(frozen=True)
class PassRows:
    """The `count` rows that a pass goes through: an array for each of its sources."""

    count: int
    in_memory: Mapping[CutValue, Array]
    streamed: Mapping[CutValue, RowSource] = dataclasses.field(default_factory=dict)
    """These have the axis of the rows first."""
    weights: np.ndarray | None = None
    """How often each row counts, if repeated rows have been removed."""
    offset: _Index = 0
    """The position of the first row in the data, if these rows are a window of it."""


def run_pass(loop: Pass, rows: PassRows, size: int, whole: Callable[[Value], Array]) -> list[Array]:
    """Compute a pass's targets, in chunks of `size` rows. `whole` gives the values made before it.

    The last chunk is traced at its own length, so no row is ever padding.
    """
    totals = [
        _TargetAccumulator(value, step, rows.count, whole) for value, step in loop.targets.items()
    ]
    shared = {x: whole(x) for x in loop.shared}

    def add_chunk(
        carry: list[_State], start: _Index, size: int, slab: Mapping[CutValue, Array], at: _Index
    ) -> list[_State]:
        """Add the chunk from the row `start`, which is the row `at` of the slab."""
        chunk, in_data = (Chunk(n, size, loop.rows) for n in (start, rows.offset + start))
        env: dict[tuple[Value, int | Fold | None], Array] = {
            (x, None): array for x, array in shared.items()
        }
        for (value, axis), array in rows.in_memory.items():
            env[value, axis] = _slice(array, *chunk.span(value.shape[axis]), axis)
        for (value, axis), array in slab.items():
            env[value, axis] = jnp.moveaxis(_slice(array, at, size, 0), 0, axis)
        weights = None if rows.weights is None else _slice(rows.weights, start, size, 0)
        states = list(zip(totals, carry, strict=True))
        bases = {t.step: t.scatter_base(state) for t, state in states if t.is_scatter}
        for step in loop.steps:
            operands, dimension = [env[operand] for operand in step.operands], step.dimension
            if step in bases:
                operands[0] = bases[step]
            if weights is not None and (index := dimension.linear_in) is not None:
                operands[index] = _weight(operands[index], dimension.operands[index], weights)
            keys = zip(step.node.results, dimension.results, strict=True)
            env.update(zip(keys, dimension.compute(operands, in_data), strict=True))
        return [t.add(state, env[t.value, t.axis], chunk) for t, state in states]

    def read_slab(count: int, end: int, start: _Index) -> dict[CutValue, jax.Array]:
        if not rows.streamed:
            return {}
        reader = SlabReader(tuple(rows.streamed.values()), count, end)
        return dict(zip(rows.streamed, reader.read_at(start), strict=True))

    carry = [total.init() for total in totals]
    chunks, rest = divmod(rows.count, size)
    if chunks == 1 and not rest:
        chunks, rest = 0, size
    sources = list(rows.streamed.values())
    max_per_slab = max(rows_per_slab(sources) // size, 1) if sources else chunks
    slabs = chunks and -(-chunks // max_per_slab)
    per_slab = chunks and -(-chunks // slabs)

    def add_slab(index: _Index, carry: list[_State]) -> list[_State]:
        # All slabs have one shape, so the last overlaps the one before and skips those chunks.
        first = lax.min(index * per_slab, chunks - per_slab) if slabs > 1 else 0
        slab = read_slab(per_slab * size, chunks * size, first * size)

        def add(n: jax.Array, carry: list[_State]) -> list[_State]:
            return add_chunk(carry, n * size, size, slab, (n - first) * size)

        return lax.fori_loop(index * per_slab, first + per_slab, add, carry)

    if chunks:
        carry = lax.fori_loop(0, slabs, add_slab, carry) if slabs > 1 else add_slab(0, carry)
    if rest:
        carry = add_chunk(carry, chunks * size, rest, read_slab(rest, rows.count, chunks * size), 0)
    return [total.result(state) for total, state in zip(totals, carry, strict=True)]


def _slice(array: Array, start: _Index, size: int, axis: int) -> jax.Array:
    if isinstance(start, int):
        return lax.slice_in_dim(array, start, start + size, axis=axis)
    return lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)


def _weight(piece: Array, axis: int | None, weights: jax.Array) -> Array:
    """Multiply each row of a chunk by its weight."""
    assert axis is not None
    weights = jnp.repeat(weights.astype(piece.dtype), piece.shape[axis] // len(weights))
    return piece * lax.broadcast_in_dim(weights, piece.shape, [axis])


class _TargetAccumulator:
    """Accumulates one target of a pass, by filling in its rows or by folding its parts."""

    def __init__(
        self, value: Value, step: NodeCut, count: int, whole: Callable[[Value], Array]
    ) -> None:
        self.value, self.step, self.axis = value, step, step.axis_of(value)
        self._shape = list(value.shape)
        if isinstance(self.axis, int):
            self._shape[self.axis] = self._shape[self.axis] // step.rows * count
        self.is_scatter = self.axis is Fold.SCATTER
        self._initial = whole(step.node.operands[0]) if self.is_scatter else None
        is_sum = self.axis is Fold.SUM or (self.is_scatter and step.dimension.linear_in)
        is_small = value.aval.size <= _MAX_COMPENSATED
        self._compensates = is_sum and is_small and jnp.issubdtype(value.aval.dtype, jnp.floating)

    def init(self) -> _State:
        shape, dtype = self._shape, self.value.aval.dtype
        if self._initial is not None:
            initial = jnp.asarray(self._initial, dtype)
        elif self.axis in (Fold.PRODUCT, Fold.MAX, Fold.MIN, Fold.ALL):
            initial = jnp.full(shape, _identity(self.axis, dtype), dtype)
        else:
            initial = jnp.zeros(shape, dtype)
        return (initial, jnp.zeros(shape, dtype)) if self._compensates else (initial,)

    def scatter_base(self, state: _State) -> Array:
        """Return the array onto which the next chunk is scattered."""
        return jnp.zeros_like(state[0]) if self._compensates else state[0]

    def add(self, state: _State, part: Array, chunk: Chunk) -> _State:
        if isinstance(self.axis, int):
            start, _ = chunk.span(self.value.shape[self.axis])
            update = lax.dynamic_update_slice_in_dim
            return (update(state[0], part, start, self.axis, allow_negative_indices=False),)
        if not self._compensates:
            return (_COMBINE[self.axis](state[0], part),)
        # Knuth's two-sum. Without it, many chunks would lose the last digits of a log density.
        total = state[0] + part
        added = total - state[0]
        return total, state[1] + ((state[0] - (total - added)) + (part - added))

    def result(self, state: _State) -> Array:
        if not self._compensates:
            return state[0]
        return state[0] + jnp.where(jnp.isfinite(state[1]), state[1], 0)


def _identity(fold: int | Fold, dtype: np.dtype) -> ArrayLike:
    """Return the neutral element of a product, a maximum, a minimum or a conjunction."""
    if fold is Fold.PRODUCT:
        return 1
    if fold is Fold.ALL:
        return ~np.zeros((), dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min if fold is Fold.MAX else jnp.iinfo(dtype).max, dtype)
    if jnp.issubdtype(dtype, bool):
        return fold is Fold.MIN
    return -np.inf if fold is Fold.MAX else np.inf

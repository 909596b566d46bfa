"""`Passes`: going over all the rows with a function of one chunk.

The last chunk is traced at its own length. It is never padded, so no made-up row is computed on.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import PyTreeDef

from .._runtime.stored_arrays import place_of
from .._runtime.types import PyTree, Shape
from .._tracing.compiling import ProgramCache
from .._tracing.identity import has_own_rules, program_key
from .._tracing.jaxprs import variables
from .._tracing.traced import Traced
from .._tracing.unchunked import chunk_loop
from .hoisting import hoisted
from .loop import ChunkLoop, Columns, Sum, totals
from .reading import streamed
from .rows import RowCall

OfChunk = Callable[[jax.Array, list[jax.Array], list[jax.Array]], PyTree]
"""It takes a chunk's first row, its columns, and its pieces of the arrays that go `Along`."""
Finish = Callable[[ChunkLoop, Traced, Columns, list[jax.Array], list[Any], Any], list[jax.Array]]
"""From the loop and its operands, what the last chunk gave, and settings, to the results."""


class Along(NamedTuple):
    """An array that is no argument and runs over the rows, such as a latent."""

    array: Any
    axis: int


@dataclasses.dataclass(frozen=True)
class Passes:
    rows: RowCall
    size: int
    cache: ProgramCache[Any]

    @property
    def chunks(self) -> int:
        """Those before the last. No chunk has just one row, which a `squeeze` would take away."""
        return max(self.rows.count - 2, 0) // self.size

    @property
    def last(self) -> int:
        return self.rows.count - self.chunks * self.size

    @property
    def lengths(self) -> tuple[int, ...]:
        """That of the last chunk, and that of the others if there are any."""
        return (self.last, self.size) if self.chunks else (self.last,)

    def totals(self, function: OfChunk, along: Sequence[Along]) -> list[jax.Array]:
        """The sums of a list of numbers."""
        return self._run(self._traces(function, along), along, _added, None)

    def joined(
        self, function: OfChunk, along: Sequence[Along], sums: Sequence[bool] = ()
    ) -> PyTree:
        """Each array for all rows. One without a row axis is added up if `sums` says so of it."""
        traces, ways = self._traces(function, along), None
        if self.chunks:
            other = (
                traces[0] if self.last != self.size else self._trace(function, self.size + 1, along)
            )
            pairs = enumerate(zip(traces[1].leaf_shapes, other.leaf_shapes, strict=True))
            ways = tuple(_way(*pair, n < len(sums) and sums[n]) for n, pair in pairs)
        return jax.tree.unflatten(traces[0].structure, self._run(traces, along, _joined, ways))

    def structure(self, function: OfChunk, along: Sequence[Along]) -> PyTreeDef:
        """That of the function's result if all the rows were one chunk."""
        return self._trace(function, self.rows.count, along).structure

    def _traces(self, function: OfChunk, along: Sequence[Along]) -> list[Traced]:
        """One for each of the `lengths`."""
        traces = {rows: self._trace(function, rows, along) for rows in dict.fromkeys(self.lengths)}
        return [traces[rows] for rows in self.lengths]

    def _trace(self, function: OfChunk, rows: int, along: Sequence[Along]) -> Traced:
        def piece(array: Any, axis: int) -> Shape:
            shape = list(array.shape)
            shape[axis] = shape[axis] // self.rows.count * rows
            return jax.ShapeDtypeStruct(tuple(shape), jnp.result_type(array))

        start = jax.ShapeDtypeStruct((), jnp.result_type(int))
        pieces = [piece(*each) for each in along]
        return Traced.of(lambda *given: function(*given), start, self.rows.shapes(rows), pieces)

    def _run(
        self, traces: list[Traced], along: Sequence[Along], finish: Finish, settings: Hashable
    ) -> list[jax.Array]:
        columns, are_read = self.rows.columns, streamed(self.rows.columns)
        used = [n for n in range(len(columns)) if any(trace.used[1 + n] for trace in traces)]
        loop = ChunkLoop(
            self.chunks, self.size, len(columns), {n: columns[n] for n in used if are_read[n]}
        )
        axes = tuple(axis % array.ndim for array, axis in along)
        bare = [trace.without_constants() for trace in traces]
        program = _program(bare, loop, self.rows.count, axes, finish, settings)
        if not any(has_own_rules(trace.jaxpr) for trace in traces):
            places = tuple((n, place_of(array)) for n, array in loop.stored.items())
            key = tuple(map(program_key, traces)), self.rows.count, self.size, places, axes
            # A trace from outside `pmap` has another mesh than one from inside.
            kinds = tuple(v.aval for trace in traces for v in variables(trace.jaxpr)[1])
            mesh = jax.sharding.get_abstract_mesh()
            program = self.cache.get((key, kinds, mesh, finish, settings), lambda: program)
        held = {n: columns[n] for n in used if not are_read[n]}
        return program([trace.constants for trace in traces], held, [array for array, _ in along])  # type: ignore[no-any-return]


def _program(
    traces: list[Traced],
    loop: ChunkLoop,
    count: int,
    axes: Sequence[int],
    finish: Finish,
    settings: Any,
) -> Callable[..., Any]:
    """It holds no array but those that it reads on the way, so that it can be kept."""
    start = loop.chunks * loop.size

    def over_rows(constants: list[list[Any]], held: Columns, arrays: list[Any]) -> list[jax.Array]:
        stacks, ends = [], []
        for array, axis in zip(arrays, axes, strict=True):
            each = array.shape[axis] // count
            front, end = jnp.split(array, [start * each], axis)
            shape = (*array.shape[:axis], loop.chunks, loop.size * each, *array.shape[axis + 1 :])
            stacks.append(jnp.moveaxis(front.reshape(shape), axis, 0))
            ends.append(end)
        last, *others = (
            trace.with_constants(own) for trace, own in zip(traces, constants, strict=True)
        )
        found = jax.tree.leaves(
            last(jnp.asarray(start, int), loop.pieces(held, start, count - start), ends)
        )
        if not others:
            return found
        return finish(loop, hoisted(others[0], loop.size), held, stacks, found, settings)

    return chunk_loop(over_rows)


def _added(
    loop: ChunkLoop, chunk: Traced, held: Columns, stacks: list[jax.Array], last: list[Any], _: None
) -> list[jax.Array]:
    return [a + b for a, b in zip(totals(loop, chunk, held, stacks), last, strict=True)]


def _way(one: Shape, other: Shape, is_sum: bool) -> tuple[int | None, bool]:
    """The axis along which to join an array's chunks, if any, and whether to add them up."""
    pairs = enumerate(zip(one.shape, other.shape, strict=True))
    return next((axis for axis, (a, b) in pairs if a != b), None), is_sum


def _joined(
    loop: ChunkLoop,
    chunk: Traced,
    held: Columns,
    stacks: list[jax.Array],
    last: list[Any],
    ways: Sequence[tuple[int | None, bool]],
) -> list[jax.Array]:
    def step(sums: dict[int, Sum], *piece: Any) -> Any:
        arrays = jax.tree.leaves(chunk(*piece))
        by_row = {n: arrays[n] for n, (axis, _) in enumerate(ways) if axis is not None}
        return {n: total.plus(arrays[n]) for n, total in sums.items()}, by_row

    zeros = {n: Sum.zero(last[n]) for n, (_, is_sum) in enumerate(ways) if is_sum}
    sums, stacked = loop.scan(step, zeros, held, stacks)
    results = list(last)
    for n, (axis, _) in enumerate(ways):
        if axis is not None:
            front = lax.collapse(jnp.moveaxis(stacked[n], 0, axis), axis, axis + 2)
            results[n] = jnp.concatenate([front, last[n]], axis)
        elif n in sums:
            results[n] = sums[n].plus(last[n]).result()
    return results

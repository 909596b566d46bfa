"""The loop over the chunks, inside a compiled program, and what it adds up."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from .._runtime.types import PyTree
from .._tracing.traced import Traced
from .reading import Reader, slab_rows

Columns = Mapping[int, Any]
"""Some of a call's columns, by their numbers."""
Step = Callable[[PyTree, Any, list[Any], list[jax.Array]], tuple[PyTree, PyTree]]
"""From the carry, a chunk's first row, its columns and its other pieces, as `scan` wants."""


@dataclasses.dataclass(frozen=True)
class ChunkLoop:
    """`chunks` chunks of `size` rows, from the first row on."""

    chunks: int
    size: int
    num_columns: int
    stored: Columns
    """The columns that are read on the way."""

    def pieces(self, held: Columns, start: int, rows: int) -> list[Any]:
        """The columns of a chunk outside the loop."""
        cut = {n: column[start : start + rows] for n, column in held.items()}
        return self._in_order({**cut, **self._reader(rows, 0)(start)})

    def scan(self, step: Step, carry: PyTree, held: Columns, stacks: list[jax.Array]) -> Any:
        """`stacks` have an axis of chunks first. A derivative keeps nothing of a chunk's work."""

        def over(carry: PyTree, xs: Any, slab: Columns) -> Any:
            starts, first = xs[0], xs[0][0]

            def one(carry: PyTree, x: Any) -> Any:
                columns = {**self._cut(held, x[0]), **self._cut(slab, x[0] - first)}
                return step(carry, x[0], self._in_order(columns), x[1])

            return lax.scan(jax.checkpoint(one, prevent_cse=False), carry, (starts, xs[1]))

        xs = jnp.arange(self.chunks) * self.size, stacks
        if not self.stored:
            return over(carry, xs, {})
        most = max(slab_rows(list(self.stored.values())) // self.size, 1)
        slabs, rest = divmod(self.chunks, most)
        parts = []
        for first, count, each in ((0, slabs, most), (slabs * most, 1, rest)):
            if count * each:
                read = self._reader(each * self.size, (first + count * each) * self.size)
                slab = jax.checkpoint(
                    lambda c, x, read=read: over(c, x, read(x[0][0])), prevent_cse=False
                )
                carry, ys = lax.scan(slab, carry, _grouped(xs, first, count, each))
                parts.append(jax.tree.map(lambda y: lax.collapse(y, 0, 2), ys))
        return carry, jax.tree.map(lambda *ys: jnp.concatenate(ys), *parts)

    def _reader(self, rows: int, end: int) -> Callable[[Any], Columns]:
        reader = Reader(tuple(self.stored.values()), rows, end)
        return lambda start: (
            dict(zip(self.stored, reader.at(start), strict=True)) if self.stored else {}
        )

    def _cut(self, columns: Columns, start: Any) -> Columns:
        cut = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
        return {n: cut(column, start, self.size) for n, column in columns.items()}

    def _in_order(self, columns: Columns) -> list[Any]:
        return [columns.get(number, 0) for number in range(self.num_columns)]  # 0 if it is unused


def _grouped(tree: PyTree, first: int, count: int, each: int) -> PyTree:
    return jax.tree.map(
        lambda x: x[first : first + count * each].reshape(count, each, *x.shape[1:]), tree
    )


class Sum(NamedTuple):
    """A sum with what rounding took from it. Many chunks would else lose its last digits."""

    value: jax.Array
    lost: jax.Array

    @classmethod
    def zero(cls, like: Any) -> "Sum":
        return cls(*(jnp.zeros(like.shape, like.dtype),) * 2)

    def plus(self, term: jax.Array) -> "Sum":
        value = self.value + term
        if not jnp.issubdtype(value.dtype, jnp.floating):
            return Sum(value, self.lost)
        added = value - self.value
        lost = (self.value - (value - added)) + (term - added)
        return Sum(value, self.lost + lax.stop_gradient(jnp.where(jnp.isfinite(value), lost, 0)))

    def result(self) -> jax.Array:
        return self.value + self.lost


def totals(
    loop: ChunkLoop, chunk: Traced, held: Columns, stacks: list[jax.Array]
) -> list[jax.Array]:
    """The sum over the chunks of each number that `chunk` returns.

    Its gradient is added up in the same pass, so nothing is computed twice or kept for later.
    """
    bare = chunk.without_constants()

    def plain(shared: list[Any], stacks: list[jax.Array], held: Columns) -> list[jax.Array]:
        def step(sums: list[Sum], *piece: Any) -> Any:
            return list(map(Sum.plus, sums, bare.with_constants(shared)(*piece))), None

        sums, _ = loop.scan(step, list(map(Sum.zero, bare.leaf_shapes)), held, stacks)
        return list(map(Sum.result, sums))

    def derivative(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
        shared, stacks, held = primals
        if not any(map(_moves, tangents[2].values())):
            moving = [[n for n, t in enumerate(some) if _moves(t)] for some in tangents[:2]]
            try:
                values, gradients = _with_gradients(loop, bare, shared, stacks, held, *moving)
            except ValueError as error:
                if "Reverse-mode" not in str(error):  # a `while_loop` has only the forward mode
                    raise
            else:
                pairs = zip(values, gradients, strict=True)
                return values, [_along(gradient, tangents, value) for value, gradient in pairs]
        leaves, structure = jax.tree.flatten(primals)
        steps = dict(filter(lambda pair: _moves(pair[1]), enumerate(jax.tree.leaves(tangents))))

        def of_moving(some: dict[int, Any]) -> list[jax.Array]:
            return plain(*jax.tree.unflatten(structure, _replaced(leaves, some)))

        return jax.jvp(of_moving, ({n: leaves[n] for n in steps},), (steps,))

    summed = jax.custom_jvp(plain)
    summed.defjvp(derivative, symbolic_zeros=True)
    return summed(chunk.constants, stacks, dict(held))


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def _replaced(values: Sequence[Any], some: Mapping[int, Any]) -> list[Any]:
    return [some.get(number, value) for number, value in enumerate(values)]


def _along(gradient: tuple[Columns, Columns], tangents: tuple[Any, ...], value: jax.Array) -> Any:
    terms = (
        jnp.real(jnp.sum(part * tangents[kind][number])).astype(value.dtype)
        for kind, parts in enumerate(gradient)
        for number, part in parts.items()
    )
    return functools.reduce(operator.add, terms, jnp.zeros_like(value))


def _with_gradients(
    loop: ChunkLoop,
    bare: Traced,
    shared: list[Any],
    stacks: list[jax.Array],
    held: Columns,
    moving_shared: list[int],
    moving_stacks: list[int],
) -> tuple[list[jax.Array], list[tuple[Columns, Columns]]]:
    """Each total, and its gradient for those of the moving arrays that it depends on."""
    numbered = bare.with_constants(range(len(shared)))
    parts: list[Any] = [numbered.only([number]) for number in range(len(bare.leaf_shapes))]

    def of_one(part: Any, start: Any, columns: list[Any], pieces: list[jax.Array]) -> Any:
        def value(some: Columns, own: Columns) -> jax.Array:
            constants = [some.get(number, shared[number]) for number in part.constants]
            return part.with_constants(constants)(start, columns, _replaced(pieces, own))[0]  # type: ignore[no-any-return]

        some = {n: shared[n] for n in moving_shared if n in part.constants}
        own = {n: pieces[n] for n in moving_stacks if part.used[1 + len(columns) + n]}
        return jax.value_and_grad(value, (0, 1))(some, own)

    def step(carry: Any, *piece: Any) -> Any:
        values, gradients = zip(*(of_one(part, *piece) for part in parts), strict=True)
        added = jax.tree.map(jnp.add, carry[1], [some for some, _ in gradients])
        return (list(map(Sum.plus, carry[0], values)), added), [own for _, own in gradients]

    def zeros(like: Any) -> jax.Array:
        return jnp.zeros(like.shape, jnp.promote_types(like.dtype, jnp.result_type(float)))

    nothing = [{n: zeros(shared[n]) for n in moving_shared if n in p.constants} for p in parts]
    start = list(map(Sum.zero, bare.leaf_shapes)), nothing
    (sums, added), stacked = loop.scan(step, start, held, stacks)
    return list(map(Sum.result, sums)), list(zip(added, stacked, strict=True))

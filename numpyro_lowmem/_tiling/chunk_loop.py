"""Running a `Pass`: the loop over the chunks, and what it adds up."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._runtime.options import MiB
from .._runtime.stored_arrays import read
from .graph import Value
from .rules import Chunk, Fold
from .schedule import NodeCut, Pass
from .streaming import Reader, row_bytes, slab_rows

Source = tuple[Value, int | None]
"""A value, and the axis along which it is cut."""
Carry = list[tuple[jax.Array, ...]]

# Larger sums are gradients, and compensating them would cost as much as a chunk's own work.
_MOST_COMPENSATED = 4096
_COMBINE: dict[Fold, Callable[[Any, Any], Any]] = {
    **{Fold.SUM: lax.add, Fold.PRODUCT: lax.mul, Fold.MAX: lax.max, Fold.MIN: lax.min},
    **{Fold.ALL: lax.bitwise_and, Fold.ANY: lax.bitwise_or},
    **dict.fromkeys((Fold.SCATTER, Fold.SAME), lambda before, part: part),
}


@dataclasses.dataclass(frozen=True)
class Slices:
    """What a pass takes its chunks of."""

    count: int
    held: Mapping[Source, Any]
    streamed: Mapping[Source, Any]
    """These have the axis of the rows first."""
    weights: Any = None
    """How often each row counts, if the repeated ones have been taken out."""
    first: Any = 0
    """The position of the first among all the rows, if these are only some."""


def run_pass(own: Pass, rows: Slices, size: int, whole: Callable[[Value], Any]) -> list[Any]:
    """The pass's targets. The last chunk is traced at its own length, so no row is ever padding."""
    totals = [_Total(value, step, rows.count, whole) for value, step in own.targets.items()]
    shared = {x: whole(x) for step in own.steps for x, axis in step.operands if axis is None}

    def add_chunk(
        carry: Carry, start: Any, size: int, slab: Mapping[Source, Any], at: Any
    ) -> Carry:
        chunk, among_all = (Chunk(n, size, own.rows) for n in (start, rows.first + start))
        known = {(x, None): array for x, array in shared.items()} | dict[Source, Any]()
        for (value, axis), array in rows.held.items():
            known[value, axis] = _sliced(array, *chunk.span(value.shape[axis or 0]), axis or 0)
        for (value, axis), array in slab.items():
            known[value, axis] = jnp.moveaxis(_sliced(array, at, size, 0), 0, axis or 0)
        weights = None if rows.weights is None else _sliced(rows.weights, start, size, 0)
        bases = {t.step: t.base(s) for t, s in zip(totals, carry, strict=True) if t.is_scatter}
        for step in own.steps:
            operands = [known[source] for source in step.operands]
            if step in bases:
                operands[0] = bases[step]
            if weights is not None and (place := step.dimension.linear_in) is not None:
                operands[place] = _weighted(
                    operands[place], step.dimension.operands[place], weights
                )
            results = step.dimension.compute(operands, among_all)
            known.update(zip(zip(step.node.results, step.dimension.results), results))  # type: ignore[arg-type]  # noqa: B905
        parts = [known[total.value, total.place] for total in totals]  # type: ignore[index]
        return [t.add(s, part, chunk) for t, s, part in zip(totals, carry, parts, strict=True)]

    def read(count: int, end: int, start: Any) -> dict[Source, Any]:
        slabs = Reader(tuple(rows.streamed.values()), count, end).at(start) if rows.streamed else ()
        return dict(zip(rows.streamed, slabs, strict=True))

    carry = [total.first() for total in totals]
    chunks, rest = divmod(rows.count, size)
    if chunks == 1 and not rest:
        chunks, rest = 0, size
    most = max(slab_rows(list(rows.streamed.values())) // size, 1) if rows.streamed else chunks
    slabs = chunks and -(-chunks // most)
    each = chunks and -(-chunks // slabs)

    def add_slab(number: Any, carry: Carry) -> Carry:
        first = lax.min(number * each, chunks - each) if slabs > 1 else 0
        slab = read(each * size, chunks * size, first * size)

        def add(n: Any, carry: Carry) -> Carry:
            return add_chunk(carry, n * size, size, slab, (n - first) * size)

        return lax.fori_loop(number * each, first + each, add, carry)  # type: ignore[no-any-return]

    if chunks:
        carry = lax.fori_loop(0, slabs, add_slab, carry) if slabs > 1 else add_slab(0, carry)
    if rest:
        carry = add_chunk(carry, chunks * size, rest, read(rest, rows.count, chunks * size), 0)
    return [total.result(state) for total, state in zip(totals, carry, strict=True)]


def _sliced(array: Any, start: Any, size: int, axis: int) -> Any:
    if isinstance(start, int):
        return lax.slice_in_dim(array, start, start + size, axis=axis)
    return lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)


def _weighted(piece: Any, axis: int | None, weights: jax.Array) -> Any:
    assert axis is not None
    weights = jnp.repeat(weights.astype(piece.dtype), piece.shape[axis] // len(weights))
    return piece * lax.broadcast_in_dim(weights, piece.shape, [axis])


class _Total:
    """How the chunks make one whole value. Its state is the value so far, and perhaps an error."""

    def __init__(
        self, value: Value, step: NodeCut, count: int, whole: Callable[[Value], Any]
    ) -> None:
        self.value, self.step, self._shape = value, step, list(value.shape)
        self.place = step.dimension.results[step.node.results.index(value)]
        if isinstance(self.place, int):
            self._shape[self.place] = self._shape[self.place] // step.rows * count
        self.is_scatter = self.place is Fold.SCATTER
        self._start = whole(step.node.operands[0]) if self.is_scatter else None
        is_sum = self.place is Fold.SUM or (self.is_scatter and step.dimension.linear_in)
        is_small = value.aval.size <= _MOST_COMPENSATED
        self._compensates = is_sum and is_small and jnp.issubdtype(value.aval.dtype, jnp.floating)

    def first(self) -> tuple[jax.Array, ...]:
        shape, dtype = self._shape, self.value.aval.dtype
        if self._start is not None:
            start = jnp.asarray(self._start, dtype)
        elif self.place in (Fold.PRODUCT, Fold.MAX, Fold.MIN, Fold.ALL):
            start = jnp.full(shape, _identity(self.place, dtype), dtype)
        else:
            start = jnp.zeros(shape, dtype)
        return (start, jnp.zeros(shape, dtype)) if self._compensates else (start,)

    def base(self, state: tuple[jax.Array, ...]) -> jax.Array:
        """What a chunk is scattered onto."""
        return jnp.zeros_like(state[0]) if self._compensates else state[0]

    def add(self, state: tuple[jax.Array, ...], part: Any, chunk: Chunk) -> tuple[jax.Array, ...]:
        if isinstance(self.place, int):
            start, _ = chunk.span(self.value.shape[self.place])
            update = lax.dynamic_update_slice_in_dim
            return (update(state[0], part, start, self.place, allow_negative_indices=False),)
        if not self._compensates:
            return (_COMBINE[self.place](state[0], part),)
        # Knuth's two-sum. Many chunks would else lose the last digits of a log density.
        total = state[0] + part
        added = total - state[0]
        return total, state[1] + ((state[0] - (total - added)) + (part - added))

    def result(self, state: tuple[jax.Array, ...]) -> jax.Array:
        if not self._compensates:
            return state[0]
        return state[0] + jnp.where(jnp.isfinite(state[1]), state[1], 0)


def _identity(fold: int | Fold, dtype: Any) -> Any:
    if fold is Fold.PRODUCT:
        return 1
    if fold is Fold.ALL:
        return ~np.zeros((), dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min if fold is Fold.MAX else jnp.iinfo(dtype).max, dtype)
    if jnp.issubdtype(dtype, bool):
        return fold is Fold.MIN
    return -np.inf if fold is Fold.MAX else np.inf


LEAST_ROWS = 2048
# The distinct rows are held, and are worth that only if they are few.
_MOST_BYTES, _LEAST_GAIN = 16 * MiB, 4
_SLAB_BYTES = MiB
_IDEMPOTENT = (Fold.MAX, Fold.MIN, Fold.ALL, Fold.ANY)


def is_known(value: Value) -> bool:
    """Whether it is data whose numbers are at hand."""
    is_plain = isinstance(value.aval.dtype, np.dtype)
    return value.is_data and is_plain and not isinstance(value.array, jax.core.Tracer)


def only_sums(own: Pass) -> bool:
    """Whether a pass takes nothing but data, and gives nothing but sums and extremes."""
    return (
        own.rows >= LEAST_ROWS
        and bool(own.sources)
        and all(is_known(x) and x.shape[axis] == own.rows for x, axis in own.sources)
        and all(map(_can_count, own.targets.values()))
        and not any(step.dimension.is_positional for step in own.steps)
    )


def _can_count(step: NodeCut) -> bool:
    if (place := step.dimension.linear_in) is None:
        return all(result in _IDEMPOTENT for result in step.dimension.results)
    # The counts take the operand's dtype, which must hold them.
    return bool(step.node.operands[place].aval.dtype.itemsize >= 4)


def distinct_rows(columns: Sequence[Any]) -> tuple[list[np.ndarray], np.ndarray] | None:
    """Each column's distinct rows, in the order of their first places, and their counts.

    Rows are compared bit for bit. It is `None` if they are many, which the first slab mostly shows.
    """
    total, width = columns[0].shape[0], max(row_bytes(columns), 1)
    most, slab = min(total // _LEAST_GAIN, _MOST_BYTES // width), max(_SLAB_BYTES // width, 1024)
    hashes, counts = np.zeros(0, np.uint64), np.zeros(0, np.int64)
    for start in range(0, total, slab):
        pieces = [np.asarray(read(x, start, start + slab)) for x in columns]
        words = _words(pieces)
        found = _hashed(words)
        if not start:
            kept, kept_words = [piece[:0] for piece in pieces], words[:0]
        if (is_new := _places(hashes, found) < 0).any():
            new = np.flatnonzero(is_new)
            new = np.sort(new[np.unique(found[new], return_index=True)[1]])
            hashes, counts = np.append(hashes, found[new]), np.pad(counts, (0, len(new)))
            kept = [np.concatenate([a, b[new]]) for a, b in zip(kept, pieces, strict=True)]
            kept_words = np.concatenate([kept_words, words[new]])
        seen = start + len(found)
        # Among n rows of many more kinds, k, about n**2 / 2k are repeats.
        kinds = seen**2 / (2 * max(seen - len(hashes), 1)) if 2 * len(hashes) > seen else 0
        if max(len(hashes), kinds / 4) > most:
            return None
        places = _places(hashes, found)
        if not np.array_equal(kept_words[places], words):  # two rows have one hash
            return None
        counts += np.bincount(places, minlength=len(counts))
    return kept, counts


def _words(pieces: Sequence[np.ndarray]) -> np.ndarray:
    """The bits of each row."""
    flat = (np.ascontiguousarray(piece).reshape(len(piece), -1) for piece in pieces)
    return np.hstack([x.view(f"u{min(x.itemsize, 4)}") for x in flat], dtype=np.uint32)


def _hashed(words: np.ndarray) -> np.ndarray:
    factors = np.random.RandomState(0).randint(0, 2**63, words.shape[1], np.uint64)
    return words.astype(np.uint64) @ (2 * factors + 1)  # type: ignore[no-any-return]


def _places(hashes: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Where each of `found` is among the hashes, or else -1."""
    if not len(hashes):
        return np.full(len(found), -1)
    order = np.argsort(hashes)
    places = order[np.searchsorted(hashes[order], found) % len(hashes)]
    return np.where(hashes[places] == found, places, -1)

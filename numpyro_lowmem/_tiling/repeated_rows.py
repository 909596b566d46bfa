"""Compute identical rows once, and weight their terms by how often they occur."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from .._runtime.options import MiB
from .._runtime.stored_arrays import RowSource, buffer_key, read_rows
from .chunk_loop import PassRows
from .graph import Value
from .rules import Fold
from .schedule import NodeCut, Pass
from .streaming import row_bytes, rows_first

_MIN_ROWS = 2048
# The distinct rows are held in memory, which pays only if they are few.
_MAX_BYTES, _MIN_GAIN = 16 * MiB, 4
_SLAB_BYTES = MiB
_IDEMPOTENT = (Fold.MAX, Fold.MIN, Fold.ALL, Fold.ANY)


class DistinctRows(NamedTuple):
    """The distinct rows of some columns, in order of first occurrence, with their counts."""

    columns: list[np.ndarray]
    counts: np.ndarray


DistinctCache: TypeAlias = dict[Hashable, tuple[list[RowSource], DistinctRows | None]]
"""The results for streamed columns, which are slow to search. A key needs its columns alive."""


def has_repeated_rows(inputs: Sequence[Value], rows: int) -> bool:
    """Return whether the data with this many rows has few enough distinct ones to exploit."""
    data = [x for x in inputs if x.is_data and rows in x.shape]
    if rows < _MIN_ROWS or not data or not all(x.is_concrete for x in data):
        return False
    return find_distinct_rows([rows_first(x.array, x.shape.index(rows)) for x in data]) is not None


def deduplicate(loop: Pass, cache: DistinctCache) -> PassRows | None:
    """Return a pass's distinct rows with weights, or `None` if it must go through all rows."""
    if not _accepts_weights(loop):
        return None
    columns = [rows_first(x.array, axis) for x, axis in loop.sources]
    if all(x.is_streamed for x, _ in loop.sources):
        if (key := tuple(map(buffer_key, columns))) not in cache:
            cache[key] = columns, find_distinct_rows(columns)
        distinct = cache[key][1]
    else:
        distinct = find_distinct_rows(columns)
    if distinct is None:
        return None
    arrays = {
        (x, axis): np.moveaxis(column, 0, axis).astype(x.aval.dtype)
        for (x, axis), column in zip(loop.sources, distinct.columns, strict=True)
    }
    weights = distinct.counts.astype(np.dtype(jax.dtypes.canonicalize_dtype(int)))
    return PassRows(len(weights), arrays, weights=weights)


def _accepts_weights(loop: Pass) -> bool:
    """Return whether a pass reads only concrete data, and gives only sums and extremes."""
    return (
        loop.rows >= _MIN_ROWS
        and bool(loop.sources)
        and all(x.is_concrete and x.shape[axis] == loop.rows for x, axis in loop.sources)
        and all(loop.streams(x, axis) for x, axis in loop.sources if x.is_streamed)
        and all(map(_can_weight, loop.targets.values()))
        and not any(step.dimension.is_positional for step in loop.steps)
    )


def _can_weight(step: NodeCut) -> bool:
    if (index := step.dimension.linear_in) is None:
        return all(result in _IDEMPOTENT for result in step.dimension.results)
    # The counts take the operand's dtype, which must hold them.
    return bool(step.node.operands[index].aval.dtype.itemsize >= 4)


def find_distinct_rows(columns: Sequence[RowSource]) -> DistinctRows | None:
    """Find the rows that differ in any bit. Return `None` if they are too many.

    The first slab usually shows that already, and the rest is then not read.
    """
    total, width = columns[0].shape[0], row_bytes(columns)
    limit = min(total // _MIN_GAIN, _MAX_BYTES // width)
    slab_rows = max(_SLAB_BYTES // width, 1024)
    known, counts = np.zeros(0, np.uint64), np.zeros(0, np.int64)
    for start in range(0, total, slab_rows):
        slabs = [np.asarray(read_rows(x, start, start + slab_rows)) for x in columns]
        words = _as_words(slabs)
        hashes = _hash_rows(words)
        if not start:
            kept, kept_words = [slab[:0] for slab in slabs], words[:0]
        if (is_new := _search(known, hashes) < 0).any():
            new = np.flatnonzero(is_new)
            new = np.sort(new[np.unique(hashes[new], return_index=True)[1]])
            known, counts = np.append(known, hashes[new]), np.pad(counts, (0, len(new)))
            kept = [np.concatenate([a, b[new]]) for a, b in zip(kept, slabs, strict=True)]
            kept_words = np.concatenate([kept_words, words[new]])
        seen = start + len(hashes)
        # The birthday estimate: n rows drawn from k >> n distinct ones have n**2 / 2k repeats.
        estimate = seen**2 / (2 * max(seen - len(known), 1)) if 2 * len(known) > seen else 0
        if max(len(known), estimate / 4) > limit:
            return None
        indices = _search(known, hashes)
        if not np.array_equal(kept_words[indices], words):  # a hash collision
            return None
        counts += np.bincount(indices, minlength=len(counts))
    return DistinctRows(kept, counts)


def _as_words(slabs: Sequence[np.ndarray]) -> np.ndarray:
    """Return the bits of each row, over all columns, as 32-bit words."""
    flat = (np.ascontiguousarray(slab).reshape(len(slab), -1) for slab in slabs)
    return np.hstack([x.view(f"u{min(x.itemsize, 4)}") for x in flat], dtype=np.uint32)


def _hash_rows(words: np.ndarray) -> np.ndarray:
    factors = np.random.RandomState(0).randint(0, 2**63, words.shape[1], np.uint64)
    return words.astype(np.uint64) @ (2 * factors + 1)


def _search(known: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return the index of each hash among the `known` ones, or -1."""
    if not len(known):
        return np.full(len(hashes), -1)
    order = np.argsort(known)
    indices = order[np.searchsorted(known[order], hashes) % len(known)]
    return np.where(known[indices] == hashes, indices, -1)

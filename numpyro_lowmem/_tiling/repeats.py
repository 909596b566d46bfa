"""Finding the rows that are repeated, so that a pass computes each once and counts it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._runtime.sizes import MiB
from .._runtime.stored_arrays import read
from .graph import Value
from .reading import row_bytes
from .rules import Fold
from .schedule import NodeCut, Pass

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

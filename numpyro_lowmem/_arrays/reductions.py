"""Exact reductions of a `Source`, a tile at a time.

Each takes sorted `axes` and returns its result with those axes kept at length one.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._runtime.budget import require_memory
from .._runtime.sizes import MiB
from .tiles import Source, by_element, everything, extent, tile_shape, tiles

_TILE_BYTES = 64 * MiB
# What one value costs while its tile is reduced: the read, and double-precision temporaries.
_BYTES_PER_VALUE = 32
_DIGIT_BITS = 16

Axes = tuple[int, ...]


def total(source: Source, axes: Axes, budget: int, dtype: Any = None) -> np.ndarray:
    """The sum, accumulated in double precision where the draws are floats."""
    wide = dtype or (_double(source) if source.dtype.kind not in "biu" else None)
    out = _result(source, axes, np.zeros(1, source.dtype).sum(dtype=wide).dtype)
    for where, values in _scan(source, axes, budget):
        out[where] += values.sum(axes, dtype=wide, keepdims=True)
    return out


def mean(source: Source, axes: Axes, budget: int) -> np.ndarray:
    """The mean, in double precision."""
    return total(source, axes, budget, _double(source)) / _count(source, axes)


def variance(source: Source, axes: Axes, budget: int, ddof: float) -> np.ndarray:
    """The variance in one pass, by merging each tile's centred sum of squares."""
    centre = _result(source, axes, _double(source))
    squares, seen = _result(source, axes, np.float64), _result(source, axes, np.float64)
    for where, values in _scan(source, axes, budget):
        count = math.prod(values.shape[axis] for axis in axes)
        own = values.mean(axes, dtype=centre.dtype, keepdims=True)
        gap, share = own - centre[where], count / (seen[where] + count)
        squares[where] += count * values.var(axes, dtype=centre.dtype, keepdims=True).real
        squares[where] += np.abs(gap) ** 2 * seen[where] * share
        centre[where] += gap * share
        seen[where] += count
    return squares / max(_count(source, axes) - ddof, 0)


def extreme(source: Source, axes: Axes, budget: int, ufunc: np.ufunc) -> np.ndarray:
    """The minimum or the maximum, by `np.minimum` or `np.maximum`."""
    if _count(source, axes) == 0:
        raise ValueError(f"Cannot take the {ufunc.__name__} over an axis of length 0.")
    out, seen = _result(source, axes, source.dtype), _result(source, axes, bool)
    for where, values in _scan(source, axes, budget):
        own = ufunc.reduce(values, axes, keepdims=True)
        out[where] = np.where(seen[where], ufunc(out[where], own), own)
        seen[where] = True
    return out


def quantile(source: Source, axes: Axes, budget: int, q: Any, method: str) -> np.ndarray:
    """`np.quantile`, with the axes of `q` in front."""
    dtype = np.asarray(np.quantile(_numeric(np.zeros(2, source.dtype)), q, method=method)).dtype  # type: ignore[call-overload]
    out = _result(source, axes, dtype, np.shape(q))
    source = by_element(source) if 1 in axes else source
    # A tile is read once and partitioned in a copy.
    most = max(budget // (3 * source.dtype.itemsize), 1)
    across = math.prod(size for axis, size in enumerate(source.chunks) if axis not in axes)
    aligned = _count(source, axes) * across
    limit = min(most, max(_TILE_BYTES // _BYTES_PER_VALUE, aligned))
    for tile in tiles(source.shape, tile_shape(source.shape, source.chunks, limit, axes)):
        where: Any = (..., *_target(tile, axes))
        if math.prod(extent(tile)) <= most:
            values = _numeric(source.read(tile))
            out[where] = np.quantile(values, q, axes, method=method, keepdims=True)  # type: ignore[call-overload]
        else:
            found = _quantile_by_counting(source, tile, budget, q, method)
            out[where] = np.reshape(found, np.shape(q) + (1,) * len(tile))
    return out


def _quantile_by_counting(
    source: Source, region: tuple[slice, ...], budget: int, q: Any, method: str
) -> np.ndarray:
    """The quantiles of a region that does not fit in memory.

    Each pass counts the next bits of the values that can still be a wanted order statistic.
    """
    if method not in ("linear", "lower", "higher", "nearest", "midpoint"):
        raise MemoryError(
            f"method={method!r} needs all the values at once, and they exceed memory_budget. "
            "Use method='linear', or raise the budget."
        )
    place = np.asarray(q, np.float64) * (math.prod(extent(region)) - 1)
    if method != "linear":
        below, above = np.floor(place), np.ceil(place)
        place = {"lower": below, "higher": above, "nearest": np.around(place)}.get(
            method, (below + above) / 2
        )
    ranks = np.stack([np.floor(place), np.ceil(place)]).astype(np.int64).ravel()
    dtype = _numeric(np.zeros(0, source.dtype)).dtype
    bits = 8 * dtype.itemsize
    digit = min(_DIGIT_BITS, bits)
    prefixes = np.zeros(len(ranks), f"u{dtype.itemsize}")
    for shift in range(bits - digit, -1, -digit):
        counts = {prefix: np.zeros(1 << digit, np.int64) for prefix in prefixes.tolist()}
        for _, values in _scan(source, (), budget, region):
            if values.dtype.kind == "f" and np.isnan(values).any():
                return np.full(place.shape, np.nan)
            keys = _sortable(_numeric(values).ravel()) >> shift
            for prefix, count in counts.items():
                digits = keys[keys >> digit == prefix] & ((1 << digit) - 1)
                count += np.bincount(digits.astype(np.intp), minlength=len(count))
        for i, prefix in enumerate(prefixes.tolist()):
            running = np.cumsum(counts[prefix])
            bucket = int(np.searchsorted(running, ranks[i], side="right"))
            ranks[i] -= running[bucket] - counts[prefix][bucket]
            prefixes[i] = prefix << digit | bucket
    low, high = _from_sortable(prefixes, dtype).astype(np.float64).reshape(2, *place.shape)
    with np.errstate(invalid="ignore"):
        return np.where(low == high, low, low + (high - low) * (place % 1))


def _sortable(values: np.ndarray) -> np.ndarray:
    """Unsigned integers in the same order as `values`."""
    keys = values.view(f"u{values.itemsize}")
    sign = keys.dtype.type(1 << (8 * values.itemsize - 1))
    if values.dtype.kind == "f":
        return np.where(keys & sign, ~keys, keys | sign)
    return keys ^ sign if values.dtype.kind == "i" else keys


def _from_sortable(keys: np.ndarray, dtype: np.dtype) -> np.ndarray:
    sign = keys.dtype.type(1 << (8 * dtype.itemsize - 1))
    if dtype.kind == "f":
        return np.where(keys & sign, keys ^ sign, ~keys).view(dtype)
    return (keys ^ sign if dtype.kind == "i" else keys).view(dtype)


def _numeric(values: np.ndarray) -> np.ndarray:
    if values.dtype == bool:
        return values.view(np.uint8)
    return values.astype(np.float32) if values.dtype.kind == "V" else values


def _scan(
    source: Source, axes: Axes, budget: int, region: tuple[slice, ...] | None = None
) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
    """Each tile of `region`, with the part of the result that it belongs to."""
    region = region or everything(source.shape)
    shape = extent(region)
    most = max(min(budget, _TILE_BYTES) // _BYTES_PER_VALUE, 1)
    for inner in tiles(shape, tile_shape(shape, source.chunks, most)):
        tile = tuple(
            slice(outer.start + part.start, outer.start + part.stop)
            for outer, part in zip(region, inner, strict=True)
        )
        yield _target(tile, axes), source.read(tile)


def _target(tile: tuple[slice, ...], axes: Axes) -> tuple[slice, ...]:
    return tuple(slice(None) if axis in axes else part for axis, part in enumerate(tile))


def _result(source: Source, axes: Axes, dtype: Any, front: tuple[int, ...] = ()) -> np.ndarray:
    shape = (*front, *(1 if axis in axes else size for axis, size in enumerate(source.shape)))
    require_memory(
        math.prod(shape) * np.dtype(dtype).itemsize,
        f"A result of {math.prod(shape):,} values",
        "Reduce over more axes, or index the part that you need first.",
    )
    return np.zeros(shape, dtype)


def _count(source: Source, axes: Axes) -> int:
    return math.prod(source.shape[axis] for axis in axes)


def _double(source: Source) -> type:
    return np.complex128 if source.dtype.kind == "c" else np.float64

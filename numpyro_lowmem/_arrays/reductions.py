"""Exact reductions of a `Source`, a tile at a time.

Each takes sorted `axes` and returns its result with those axes kept at length one. The source is
not empty.
"""

import abc
import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._runtime.budget import Budget, require_memory
from .._runtime.options import MiB
from .sources import Region, Source, by_element, extent, read_ahead, tile_shape, tiles, within

_TILE_BYTES = 64 * MiB
# What one value costs while its tile is reduced: the read, and double-precision temporaries.
_BYTES_PER_VALUE = 32
_DIGIT_BITS = 16
# The budget that allows one more thread to read ahead, with the temporaries of an expression.
_READER_BYTES, _MOST_READERS = 40 * MiB, 4

MEDIAN = "the median"
"""A method of `quantile`. NumPy's give NaN beside an infinite value, where its median does not."""

Axes = tuple[int, ...]


def total(source: Source, axes: Axes, budget: int, dtype: Any, wide: Any = None) -> np.ndarray:
    """The sum, accumulated in `wide`: by default in double precision, if the draws are floats."""
    wide = wide or (_double(source) if source.dtype.kind not in "biu" else None)
    return _by_part(source, axes, budget, dtype, lambda parts: _sum(parts, axes, wide))


def mean(source: Source, axes: Axes, budget: int, dtype: Any) -> np.ndarray:
    """The mean, computed in double precision."""
    count, wide = _count(source, axes), _double(source)
    return _by_part(source, axes, budget, dtype, lambda parts: _sum(parts, axes, wide) / count)


def variance(
    source: Source, axes: Axes, budget: int, dtype: Any, ddof: float, is_rooted: bool
) -> np.ndarray:
    """The variance or its root, in one pass, by merging each tile's centred sum of squares."""
    wide = _double(source)

    def of_part(parts: Iterator[np.ndarray]) -> Any:
        centre: Any = 0
        squares, seen = np.float64(0), 0
        for values in parts:
            count = math.prod(values.shape[axis] for axis in axes)
            gap = values.mean(axes, dtype=wide, keepdims=True) - centre
            share = count / (seen + count)
            squares = squares + count * values.var(axes, dtype=wide, keepdims=True).real
            squares += np.abs(gap) ** 2 * (seen * share)
            centre, seen = centre + gap * share, seen + count
        squares /= max(seen - ddof, 0)
        return np.sqrt(squares) if is_rooted else squares

    return _by_part(source, axes, budget // 2, dtype, of_part)


def extreme(source: Source, axes: Axes, budget: int, dtype: Any, ufunc: np.ufunc) -> np.ndarray:
    """The reduction by `np.minimum`, `np.maximum`, `np.logical_and` or `np.logical_or`."""

    def of_part(parts: Iterator[np.ndarray]) -> Any:
        each = (ufunc.reduce(values, axes, keepdims=True) for values in parts)
        return functools.reduce(ufunc, each)

    return _by_part(source, axes, budget, dtype, of_part)


def along(
    source: Source, axes: Axes, budget: int, size: int, function: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """A function of values shaped (all of `axes`, others), that returns `size` rows for them.

    They take the place of the last of `axes`. All values for one result are held at once.
    """
    dtype = function(np.zeros((2, 1), source.dtype)).dtype
    out, count = _result(source, axes, dtype, (size,)), _count(source, axes)
    source = by_element(source) if 1 in axes else source
    for tile in _whole_tiles(source, axes, budget // (4 * source.dtype.itemsize)):
        where = out[(slice(None), *_target(tile, axes))]
        values = np.moveaxis(source.read(tile), axes, range(len(axes))).reshape(count, -1)
        where[...] = function(values).reshape(where.shape)
        del values
    return np.swapaxes(out, 0, axes[-1] + 1)[0]


def quantile_dtype(dtype: np.dtype, q: Any, method: str) -> np.dtype:
    return _quantile(_numeric(np.zeros(2, dtype)), q, (0,), method).dtype


def _quantile(values: np.ndarray, q: Any, axes: Axes, method: str) -> np.ndarray:
    if method == MEDIAN:
        return np.median(values, axes, keepdims=True)
    return np.quantile(values, q, axes, method=method, keepdims=True)  # type: ignore[call-overload]


def quantile(
    source: Source, axes: Axes, budget: int, dtype: Any, q: Any, method: str
) -> np.ndarray:
    """`np.quantile`, with the axes of `q` in front."""
    out = _result(source, axes, dtype, np.shape(q))
    source = by_element(source) if 1 in axes else source
    # A tile is read once and partitioned in a copy.
    most = max(budget // (3 * source.dtype.itemsize), 1)
    for tile in _whole_tiles(source, axes, most):
        where: Any = (..., *_target(tile, axes))
        if math.prod(extent(tile)) <= most:
            values = _numeric(source.read(tile))
            out[where] = _quantile(values, q, axes, method)
            del values
        else:
            found = _quantile_by_counting(source, tile, budget, q, method)
            out[where] = np.reshape(found, np.shape(q) + (1,) * len(tile))
    return out


def _quantile_by_counting(
    source: Source, region: tuple[slice, ...], budget: int, q: Any, method: str
) -> np.ndarray:
    """The quantiles of a region that does not fit in memory."""
    if method not in ("linear", "lower", "higher", "nearest", "midpoint", MEDIAN):
        raise MemoryError(
            f"method={method!r} needs all the values at once, and they exceed memory_budget. "
            "Use method='linear', or raise the budget."
        )
    last = math.prod(extent(region)) - 1
    place = np.ravel(q).astype(np.float64) * last
    below = {"higher": np.ceil(place), "nearest": np.around(place)}.get(method, np.floor(place))
    is_an_end = method == "linear" and np.asarray(q).dtype.kind in "biu"
    if is_an_end or method in ("lower", "higher", "nearest"):
        return _values_of_rank(source, region, budget, below)
    above = np.ceil(place) if method == MEDIAN else np.minimum(below + 1, last)
    found = _values_of_rank(source, region, budget, np.stack([below, above], 1).ravel())
    pairs = found.astype(np.float64).reshape(len(place), 2)
    # NumPy interpolates, so that infinite neighbours give what they give in a tile that fits.
    shares = zip(pairs, place - below, strict=True)
    return np.array([_quantile(pair, share, (0,), method) for pair, share in shares])


def _values_of_rank(
    source: Source, region: tuple[slice, ...], budget: int, ranks: np.ndarray
) -> np.ndarray:
    """The values that sorting a region would put at `ranks`. They are all NaN if it holds one.

    Each pass counts the next bits of the values that can still be a wanted order statistic.
    """
    ranks = ranks.astype(np.int64)
    dtype = _numeric(np.zeros(0, source.dtype)).dtype
    bits = 8 * dtype.itemsize
    digit = min(_DIGIT_BITS, bits)
    prefixes = np.zeros(len(ranks), f"u{dtype.itemsize}")
    for shift in range(bits - digit, -1, -digit):
        counts = {prefix: np.zeros(1 << digit, np.int64) for prefix in prefixes.tolist()}
        for values in _scan(source, region, _tile(extent(region), source, budget)):
            if values.dtype.kind == "f" and np.isnan(values).any():
                return np.full(len(ranks), np.nan)
            keys = _sortable(_numeric(values).ravel()) >> shift
            for prefix, count in counts.items():
                digits = keys[keys >> digit == prefix] & ((1 << digit) - 1)
                count += np.bincount(digits.astype(np.intp), minlength=len(count))
        for i, prefix in enumerate(prefixes.tolist()):
            running = np.cumsum(counts[prefix])
            bucket = int(np.searchsorted(running, ranks[i], side="right"))
            ranks[i] -= running[bucket] - counts[prefix][bucket]
            prefixes[i] = prefix << digit | bucket
    return _from_sortable(prefixes, dtype)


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


def _by_part(
    source: Source, axes: Axes, budget: int, dtype: Any, reduce: Callable[[Iterator[Any]], Any]
) -> np.ndarray:
    """Finish one part of the result after another, so that no accumulator is as large as it."""
    readers = min(budget // _READER_BYTES, _MOST_READERS)
    out = _result(source, axes, dtype)
    tile = _tile(source.shape, source, budget // (readers + 1) if readers > 1 else budget)
    kept = [1 if axis in axes else size for axis, size in enumerate(source.shape)]
    spans = list(tiles([source.shape[a] for a in axes], [tile[a] for a in axes]))

    def regions() -> Iterator[Region]:
        for part, span in itertools.product(tiles(kept, tile), spans):
            yield tuple(span[axes.index(a)] if a in axes else own for a, own in enumerate(part))

    reads = read_ahead(source, regions(), readers)
    with contextlib.closing(reads):
        for part in tiles(kept, tile):
            out[part] = reduce(itertools.islice(reads, len(spans)))
    return out


def _sum(parts: Iterator[np.ndarray], axes: Axes, wide: Any) -> Any:
    each = (values.sum(axes, dtype=wide, keepdims=True) for values in parts)
    return functools.reduce(operator.iadd, each)


def _scan(source: Source, region: Region, tile: Sequence[int]) -> Iterator[np.ndarray]:
    return (source.read(within(region, part)) for part in tiles(extent(region), tile))


def _tile(shape: Sequence[int], source: Source, budget: int) -> tuple[int, ...]:
    return tile_shape(shape, source.chunks, max(min(budget, _TILE_BYTES) // _BYTES_PER_VALUE, 1))


def _whole_tiles(source: Source, axes: Axes, most: int) -> Iterator[tuple[slice, ...]]:
    """Tiles that span `axes`, and are one chunk wide if that is at most `most` values."""
    across = math.prod(size for axis, size in enumerate(source.chunks) if axis not in axes)
    limit = min(max(most, 1), max(_TILE_BYTES // _BYTES_PER_VALUE, _count(source, axes) * across))
    return tiles(source.shape, tile_shape(source.shape, source.chunks, limit, axes))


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


Axis = int | tuple[int, ...] | None


class Reducible(abc.ABC):
    """The part of `DrawArray` that reduces. A keyword such as `where=` loads the array."""

    _source: Source
    _merged: bool

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def _load(self) -> np.ndarray: ...

    @abc.abstractmethod
    def _budget_now(self) -> Budget: ...

    @property
    def dtype(self) -> np.dtype:
        """The dtype that it is read as, which for a narrowed site is wider than the stored one."""
        return self._source.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def _is_empty(self) -> bool:
        """Then it costs nothing to load, and NumPy itself gives the value, warning or error."""
        return 0 in self.shape

    def sum(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        **kw: Any,
    ) -> Any:
        """`np.sum`, block by block.

        :param axis: an axis, a tuple of them, or `None` for all.
        :param dtype: the result's. Sums are accumulated in at least float64 or 64-bit integers.
        :param out: an array to put the result in.
        :param keepdims: whether the reduced axes stay, with a length of 1.
        :param kw: NumPy's other keywords, such as `where`. With any of them it loads the array.
        :return: a NumPy array or scalar.
        """
        if kw or self._is_empty:
            return self._loaded_method("sum")(axis, dtype, out, keepdims=keepdims, **kw)
        result = dtype or np.zeros(1, self.dtype).sum().dtype
        return self._reduce(total, axis, result, out, keepdims, dtype)

    def mean(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        **kw: Any,
    ) -> Any:
        """`np.mean`, block by block.

        :param axis: an axis, a tuple of them, or `None` for all.
        :param dtype: the result's. Sums are accumulated in at least float64 or 64-bit integers.
        :param out: an array to put the result in.
        :param keepdims: whether the reduced axes stay, with a length of 1.
        :param kw: NumPy's other keywords, such as `where`. With any of them it loads the array.
        :return: a NumPy array or scalar.
        """
        if kw or self._is_empty:
            return self._loaded_method("mean")(axis, dtype, out, keepdims=keepdims, **kw)
        result = dtype or np.zeros(1, self.dtype).mean().dtype
        return self._reduce(mean, axis, result, out, keepdims)

    def var(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        **kw: Any,
    ) -> Any:
        """`np.var`, block by block.

        :param axis: an axis, a tuple of them, or `None` for all.
        :param dtype: the result's. Sums are accumulated in at least float64 or 64-bit integers.
        :param out: an array to put the result in.
        :param ddof: what is taken from the count in the divisor.
        :param keepdims: whether the reduced axes stay, with a length of 1.
        :param kw: NumPy's other keywords, such as `where`. With any of them it loads the array.
        :return: a NumPy array or scalar.
        """
        ddof = kw.pop("correction", ddof)
        if kw or self._is_empty:
            return self._loaded_method("var")(axis, dtype, out, ddof, keepdims=keepdims, **kw)
        result = dtype or np.zeros(1, self.dtype).var().dtype
        return self._reduce(variance, axis, result, out, keepdims, ddof, False)

    def std(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        **kw: Any,
    ) -> Any:
        """`np.std`, block by block.

        :param axis: an axis, a tuple of them, or `None` for all.
        :param dtype: the result's. Sums are accumulated in at least float64 or 64-bit integers.
        :param out: an array to put the result in.
        :param ddof: what is taken from the count in the divisor.
        :param keepdims: whether the reduced axes stay, with a length of 1.
        :param kw: NumPy's other keywords, such as `where`. With any of them it loads the array.
        :return: a NumPy array or scalar.
        """
        ddof = kw.pop("correction", ddof)
        if kw or self._is_empty:
            return self._loaded_method("std")(axis, dtype, out, ddof, keepdims=keepdims, **kw)
        result = dtype or np.zeros(1, self.dtype).std().dtype
        return self._reduce(variance, axis, result, out, keepdims, ddof, True)

    def min(self, axis: Axis = None, out: Any = None, keepdims: bool = False, **kw: Any) -> Any:
        """`np.min`, block by block.

        :param axis: an axis, a tuple of them, or `None` for all.
        :param out: an array to put the result in.
        :param keepdims: whether the reduced axes stay, with a length of 1.
        :param kw: NumPy's other keywords, such as `where`. With any of them it loads the array.
        :return: a NumPy array or scalar.
        """
        if kw or self._is_empty:
            return self._loaded_method("min")(axis, out, keepdims=keepdims, **kw)
        return self._reduce(extreme, axis, self.dtype, out, keepdims, np.minimum)

    def max(self, axis: Axis = None, out: Any = None, keepdims: bool = False, **kw: Any) -> Any:
        """`np.max`, block by block.

        :param axis: an axis, a tuple of them, or `None` for all.
        :param out: an array to put the result in.
        :param keepdims: whether the reduced axes stay, with a length of 1.
        :param kw: NumPy's other keywords, such as `where`. With any of them it loads the array.
        :return: a NumPy array or scalar.
        """
        if kw or self._is_empty:
            return self._loaded_method("max")(axis, out, keepdims=keepdims, **kw)
        return self._reduce(extreme, axis, self.dtype, out, keepdims, np.maximum)

    def any(self, axis: Axis = None, out: Any = None, keepdims: bool = False, **kw: Any) -> Any:
        """`np.any`, block by block.

        :param axis: an axis, a tuple of them, or `None` for all.
        :param out: an array to put the result in.
        :param keepdims: whether the reduced axes stay, with a length of 1.
        :param kw: NumPy's other keywords, such as `where`. With any of them it loads the array.
        :return: a NumPy array or scalar.
        """
        if kw or self._is_empty:
            return self._loaded_method("any")(axis, out=out, keepdims=keepdims, **kw)
        return self._reduce(extreme, axis, bool, out, keepdims, np.logical_or)

    def all(self, axis: Axis = None, out: Any = None, keepdims: bool = False, **kw: Any) -> Any:
        """`np.all`, block by block.

        :param axis: an axis, a tuple of them, or `None` for all.
        :param out: an array to put the result in.
        :param keepdims: whether the reduced axes stay, with a length of 1.
        :param kw: NumPy's other keywords, such as `where`. With any of them it loads the array.
        :return: a NumPy array or scalar.
        """
        if kw or self._is_empty:
            return self._loaded_method("all")(axis, out=out, keepdims=keepdims, **kw)
        return self._reduce(extreme, axis, bool, out, keepdims, np.logical_and)

    def quantile(
        self,
        q: Any,
        axis: Axis = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        **kw: Any,
    ) -> Any:
        """`np.quantile`, exact and within the budget. It may read the draws several times.

        :param q: a probability, or several.
        :param axis: an axis, a tuple of them, or `None` for all.
        :param out: an array to put the result in.
        :param overwrite_input: it has no effect, as the draws are read-only.
        :param method: how to interpolate, as in NumPy.
        :param keepdims: whether the reduced axes stay, with a length of 1.
        :param kw: NumPy's other keywords, such as `where`. With any of them it loads the array.
        :return: a NumPy array or scalar.
        """
        if kw or self._is_empty:
            return np.quantile(self._load(), q, axis, out, False, method, keepdims, **kw)  # type: ignore[call-overload]
        result = quantile_dtype(self.dtype, q, method)
        return self._reduce(quantile, axis, result, out, keepdims, q, method)

    def _loaded_method(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: getattr(self._load(), name)(*args, **kwargs)

    def _reduce(
        self,
        reduction: Callable[..., np.ndarray],
        axis: Axis,
        dtype: Any,
        out: Any,
        keepdims: bool,
        *args: Any,
    ) -> Any:
        axes = range(self.ndim) if axis is None else normalize_axis_tuple(axis, self.ndim)
        dtype, budget = dtype if out is None else out.dtype, self._budget_now().nbytes
        result = reduction(self._source, self._own_axes(axes), budget, dtype, *args)
        front = result.shape[: result.ndim - len(self._source.shape)]
        kept = [
            1 if a in axes else n for a, n in enumerate(self.shape) if keepdims or a not in axes
        ]
        if out is None:
            return result.reshape((*front, *kept))[()]
        out[...] = result.reshape((*front, *kept))
        return out

    def _own_axes(self, axes: Collection[int]) -> tuple[int, ...]:
        """The source's axes for some of this array's."""
        own = {a + 1 for a in axes} | ({0} if 0 in axes else set()) if self._merged else set(axes)
        return tuple(sorted(own))


def apply_along(
    function: Callable[[np.ndarray], np.ndarray], draws: Reducible, axis: int, size: int
) -> np.ndarray:
    """Replace an axis by `size` values, within the budget. `function` does that to its first."""
    (axis,), budget = normalize_axis_tuple(axis, draws.ndim), draws._budget_now().nbytes
    result = along(draws._source, draws._own_axes([axis]), budget, size, function)
    return result.reshape(*draws.shape[:axis], size, *draws.shape[axis + 1 :])


def _median(
    a: Reducible,
    axis: Axis = None,
    out: Any = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Any:
    if a._is_empty:
        return np.median(a._load(), axis, out, False, keepdims)
    return a.quantile(0.5, axis, out, method=MEDIAN, keepdims=keepdims)


def _percentile(a: Reducible, q: Any, *args: Any, **kwargs: Any) -> Any:
    if a._is_empty:
        return np.percentile(a._load(), q, *args, **kwargs)
    return a.quantile(q / 100 if isinstance(q, int | float) else np.divide(q, 100), *args, **kwargs)


BLOCKWISE: dict[Any, Callable[..., Any]] = {
    np.sum: Reducible.sum,
    np.mean: Reducible.mean,
    np.var: Reducible.var,
    np.std: Reducible.std,
    np.min: Reducible.min,
    np.amin: Reducible.min,
    np.max: Reducible.max,
    np.amax: Reducible.max,
    np.any: Reducible.any,
    np.all: Reducible.all,
    np.quantile: Reducible.quantile,
    np.percentile: _percentile,
    np.median: _median,
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
}

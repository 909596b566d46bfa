"""Exact reductions of a `Source`, a tile at a time.

`Reductions` has the methods that `DrawArray` inherits. The functions behind them take a source that
is not empty and sorted `axes`, and return their result with those axes kept at length one.
"""

import abc
import contextlib
import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from .._runtime.budget import Budget, require_memory
from .._runtime.options import MiB
from .sources import (
    Region,
    Source,
    by_element,
    iter_tiles,
    read_ahead,
    region_shape,
    tile_shape,
    tiles,
    within,
)

_TILE_BYTES = 64 * MiB
# What one value costs while its tile is reduced: the read, and double-precision temporaries.
_BYTES_PER_VALUE = 32
_DIGIT_BITS = 16
# The budget that allows one more thread to read ahead, with the temporaries of an expression.
_READER_BYTES, _MAX_READERS = 40 * MiB, 4

MEDIAN = "the median"
"""An extra method for `quantile`: NumPy's give NaN beside an infinity, unlike its median."""

Axes = tuple[int, ...]
Axis = int | Axes | None
Out = np.ndarray | None
Reduced = np.ndarray | np.generic
Method = TypeVar("Method", bound=Callable[..., object])

_PARAMETER_DOCS = {
    "q": "a probability, or several.",
    "axis": "an axis, a tuple of them, or `None` for all.",
    "dtype": "the result's. Sums are accumulated in at least float64 or 64-bit integers.",
    "out": "an array to put the result in.",
    "ddof": "the number that is subtracted from the count in the divisor.",
    "overwrite_input": "ignored, as the draws are read-only.",
    "method": "how to interpolate, as in NumPy.",
    "keepdims": "whether the reduced axes stay, with a length of 1.",
    "kw": "NumPy's other keywords, such as `where`. Any of them loads the array.",
}


def _document_parameters(method: Method) -> Method:
    _, *names = inspect.signature(method).parameters
    fields = "".join(f":param {name}: {_PARAMETER_DOCS[name]}\n" for name in names)
    method.__doc__ = f"{method.__doc__}\n\n{fields}:return: a NumPy array or scalar."
    return method


class Reductions(abc.ABC):
    """The reduction methods of `DrawArray`."""

    _source: Source
    _merged: bool

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    @abc.abstractmethod
    def _follows_jax(self) -> bool: ...

    @abc.abstractmethod
    def _load(self) -> np.ndarray: ...

    @abc.abstractmethod
    def _current_budget(self) -> Budget: ...

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values that are read. A narrowed site is stored in a smaller one."""
        return self._source.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def _is_empty(self) -> bool:
        # An empty array is loaded, so that NumPy itself gives the value, warning or error.
        return 0 in self.shape

    @_document_parameters
    def sum(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: Out = None,
        keepdims: bool = False,
        **kw: object,
    ) -> Reduced:
        """Sum the values, a tile at a time."""
        if kw or self._is_empty:
            return self._reduce_loaded(np.sum, axis, out, keepdims, dtype=dtype, **kw)
        wide = dtype or np.zeros(1, self.dtype).sum().dtype
        total = self._reduce(_sum, axis, wide, out, keepdims, dtype)
        if dtype is None and out is None and self._follows_jax:
            narrow = total.astype(jax.dtypes.canonicalize_dtype(total.dtype), copy=False)
            if np.array_equal(narrow, total):  # JAX's own sum would overflow otherwise
                return narrow
        return total

    @_document_parameters
    def mean(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: Out = None,
        keepdims: bool = False,
        **kw: object,
    ) -> Reduced:
        """Average the values, a tile at a time."""
        if kw or self._is_empty:
            return self._reduce_loaded(np.mean, axis, out, keepdims, dtype=dtype, **kw)
        return self._reduce(_mean, axis, dtype or self._moment_dtype(np.mean), out, keepdims)

    @_document_parameters
    def var(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: Out = None,
        ddof: float = 0,
        keepdims: bool = False,
        **kw: object,
    ) -> Reduced:
        """Compute the variance, a tile at a time."""
        return self._spread(np.var, axis, dtype, out, keepdims, kw.pop("correction", ddof), kw)

    @_document_parameters
    def std(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: Out = None,
        ddof: float = 0,
        keepdims: bool = False,
        **kw: object,
    ) -> Reduced:
        """Compute the standard deviation, a tile at a time."""
        return self._spread(np.std, axis, dtype, out, keepdims, kw.pop("correction", ddof), kw)

    @_document_parameters
    def min(
        self, axis: Axis = None, out: Out = None, keepdims: bool = False, **kw: object
    ) -> Reduced:
        """Find the smallest value, a tile at a time."""
        return self._fold(np.min, np.minimum, axis, out, keepdims, kw)

    @_document_parameters
    def max(
        self, axis: Axis = None, out: Out = None, keepdims: bool = False, **kw: object
    ) -> Reduced:
        """Find the largest value, a tile at a time."""
        return self._fold(np.max, np.maximum, axis, out, keepdims, kw)

    @_document_parameters
    def any(
        self, axis: Axis = None, out: Out = None, keepdims: bool = False, **kw: object
    ) -> Reduced:
        """Test whether any value is true, a tile at a time."""
        return self._fold(np.any, np.logical_or, axis, out, keepdims, kw)

    @_document_parameters
    def all(
        self, axis: Axis = None, out: Out = None, keepdims: bool = False, **kw: object
    ) -> Reduced:
        """Test whether all values are true, a tile at a time."""
        return self._fold(np.all, np.logical_and, axis, out, keepdims, kw)

    @_document_parameters
    def quantile(
        self,
        q: ArrayLike,
        axis: Axis = None,
        out: Out = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        **kw: object,
    ) -> Reduced:
        """Compute exact quantiles within the budget. This may read the draws several times."""
        if kw or self._is_empty:
            return self._reduce_loaded(np.quantile, axis, out, keepdims, q=q, method=method, **kw)
        dtype = _numpy_quantile(_as_numeric(np.zeros(2, self.dtype)), q, (0,), method).dtype
        return self._reduce(_quantile, axis, dtype, out, keepdims, q, method)

    def _spread(
        self,
        function: Callable[..., Reduced],
        axis: Axis,
        dtype: DTypeLike | None,
        out: Out,
        keepdims: bool,
        ddof: object,
        kw: dict[str, object],
    ) -> Reduced:
        if kw or self._is_empty:
            return self._reduce_loaded(function, axis, out, keepdims, dtype=dtype, ddof=ddof, **kw)
        dtype = dtype or self._moment_dtype(function)
        return self._reduce(_variance, axis, dtype, out, keepdims, ddof, function is np.std)

    def _fold(
        self,
        function: Callable[..., Reduced],
        ufunc: np.ufunc,
        axis: Axis,
        out: Out,
        keepdims: bool,
        kw: dict[str, object],
    ) -> Reduced:
        if kw or self._is_empty:
            return self._reduce_loaded(function, axis, out, keepdims, **kw)
        dtype = function(np.zeros(1, self.dtype)).dtype
        return self._reduce(_fold, axis, dtype, out, keepdims, ufunc)

    def _moment_dtype(self, function: Callable[..., Reduced]) -> np.dtype:
        dtype = inexact_dtype(self.dtype) if self._follows_jax else self.dtype
        return function(np.zeros(1, dtype)).dtype

    def _reduce_loaded(
        self, function: Callable[..., Reduced], axis: Axis, out: Out, keepdims: bool, **kw: object
    ) -> Reduced:
        return function(self._load(), axis=axis, out=out, keepdims=keepdims, **kw)

    def _reduce(
        self,
        reduction: Callable[..., np.ndarray],
        axis: Axis,
        dtype: DTypeLike,
        out: Out,
        keepdims: bool,
        *args: object,
    ) -> Reduced:
        axes = range(self.ndim) if axis is None else normalize_axis_tuple(axis, self.ndim)
        dtype, budget = dtype if out is None else out.dtype, self._current_budget().nbytes
        result = reduction(self._source, self._source_axes(axes), budget, dtype, *args)
        front = result.shape[: result.ndim - len(self._source.shape)]
        kept = [
            1 if a in axes else n for a, n in enumerate(self.shape) if keepdims or a not in axes
        ]
        if out is None:
            return result.reshape((*front, *kept))[()]
        out[...] = result.reshape((*front, *kept))
        return out

    def _source_axes(self, axes: Collection[int]) -> tuple[int, ...]:
        """Translate axes of this array into axes of its source."""
        own = {a + 1 for a in axes} | ({0} if 0 in axes else set()) if self._merged else set(axes)
        return tuple(sorted(own))


def apply_along(
    function: Callable[[np.ndarray], np.ndarray], draws: Reductions, axis: int, size: int
) -> np.ndarray:
    """Replace an axis by `size` values, within the budget. `function` does so for axis 0."""
    (axis,), budget = normalize_axis_tuple(axis, draws.ndim), draws._current_budget().nbytes
    result = _apply_along(draws._source, draws._source_axes([axis]), budget, size, function)
    return result.reshape(*draws.shape[:axis], size, *draws.shape[axis + 1 :])


def inexact_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype that JAX gives to a quotient or a mean of values of `dtype`."""
    if dtype.kind in "biu":
        return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
    return dtype


def _median(
    a: Reductions,
    axis: Axis = None,
    out: Out = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Reduced:
    if a._is_empty:
        return a._reduce_loaded(np.median, axis, out, keepdims)
    return a.quantile(0.5, axis, out, method=MEDIAN, keepdims=keepdims)


def _percentile(a: Reductions, q: float | np.ndarray, *args: Any, **kwargs: Any) -> Reduced:
    if a._is_empty:
        return np.percentile(a._load(), q, *args, **kwargs)
    return a.quantile(q / 100 if isinstance(q, int | float) else np.divide(q, 100), *args, **kwargs)


TILED_FUNCTIONS: dict[object, Callable[..., object]] = {
    np.sum: Reductions.sum,
    np.mean: Reductions.mean,
    np.var: Reductions.var,
    np.std: Reductions.std,
    np.min: Reductions.min,
    np.amin: Reductions.min,
    np.max: Reductions.max,
    np.amax: Reductions.max,
    np.any: Reductions.any,
    np.all: Reductions.all,
    np.quantile: Reductions.quantile,
    np.percentile: _percentile,
    np.median: _median,
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
}
"""The NumPy functions that take a `DrawArray` without loading it."""


def _sum(
    source: Source, axes: Axes, budget: int, dtype: DTypeLike, wide: DTypeLike | None
) -> np.ndarray:
    """Sum, accumulating in `wide`: by default in double precision, if the draws are floats."""
    wide = wide or (_double_dtype(source) if source.dtype.kind not in "biu" else None)
    return _reduce_tiles(source, axes, budget, dtype, lambda parts: _sum_tiles(parts, axes, wide))


def _mean(source: Source, axes: Axes, budget: int, dtype: DTypeLike) -> np.ndarray:
    """Average in double precision."""
    count, wide = _count(source, axes), _double_dtype(source)
    return _reduce_tiles(
        source, axes, budget, dtype, lambda parts: _sum_tiles(parts, axes, wide) / count
    )


def _variance(
    source: Source, axes: Axes, budget: int, dtype: DTypeLike, ddof: float, take_root: bool
) -> np.ndarray:
    """Compute the variance or its root in one pass, by merging tiles' centred sums of squares."""
    wide = _double_dtype(source)

    def combine(parts: Iterator[np.ndarray]) -> np.ndarray:
        centre, squares, seen = np.zeros(()), np.zeros(()), 0
        for values in parts:
            count = math.prod(values.shape[axis] for axis in axes)
            gap = values.mean(axes, dtype=wide, keepdims=True) - centre
            share = count / (seen + count)
            squares = squares + count * values.var(axes, dtype=wide, keepdims=True).real
            squares += np.abs(gap) ** 2 * (seen * share)
            centre, seen = centre + gap * share, seen + count
        squares /= max(seen - ddof, 0)
        return np.sqrt(squares) if take_root else squares

    return _reduce_tiles(source, axes, budget // 2, dtype, combine)


def _fold(source: Source, axes: Axes, budget: int, dtype: DTypeLike, ufunc: np.ufunc) -> np.ndarray:
    """Reduce by `np.minimum`, `np.maximum`, `np.logical_and` or `np.logical_or`."""

    def combine(parts: Iterator[np.ndarray]) -> np.ndarray:
        each = (ufunc.reduce(values, axes, keepdims=True) for values in parts)
        return functools.reduce(ufunc, each)

    return _reduce_tiles(source, axes, budget, dtype, combine)


def _apply_along(
    source: Source, axes: Axes, budget: int, size: int, function: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Apply a function that maps an array shaped (all of `axes`, others) to `size` rows.

    The rows replace the last of `axes`. All values for one result are held at once.
    """
    dtype = function(np.zeros((2, 1), source.dtype)).dtype
    out, count = _allocate_result(source, axes, dtype, (size,)), _count(source, axes)
    source = by_element(source) if 1 in axes else source
    for tile in _spanning_tiles(source, axes, budget // (4 * source.dtype.itemsize)):
        where = out[(slice(None), *_result_region(tile, axes))]
        values = np.moveaxis(source.read(tile), axes, range(len(axes))).reshape(count, -1)
        where[...] = function(values).reshape(where.shape)
        del values
    return np.swapaxes(out, 0, axes[-1] + 1)[0]


def _numpy_quantile(values: np.ndarray, q: ArrayLike, axes: Axes, method: str) -> np.ndarray:
    if method == MEDIAN:
        return np.median(values, axes, keepdims=True)
    return np.quantile(values, q, axes, method=method, keepdims=True)  # type: ignore[call-overload]


def _quantile(
    source: Source, axes: Axes, budget: int, dtype: DTypeLike, q: ArrayLike, method: str
) -> np.ndarray:
    """Compute `np.quantile`, with the axes of `q` in front."""
    out = _allocate_result(source, axes, dtype, np.shape(q))
    source = by_element(source) if 1 in axes else source
    # A tile is read once and partitioned in a copy.
    most = max(budget // (3 * source.dtype.itemsize), 1)
    for tile in _spanning_tiles(source, axes, most):
        target = out[(slice(None),) * np.ndim(q) + _result_region(tile, axes)]
        if math.prod(region_shape(tile)) <= most:
            values = _as_numeric(source.read(tile))
            target[...] = _numpy_quantile(values, q, axes, method)
            del values
        else:
            found = _radix_quantile(source, tile, budget, q, method)
            target[...] = np.reshape(found, np.shape(q) + (1,) * len(tile))
    return out


def _radix_quantile(
    source: Source, region: tuple[slice, ...], budget: int, q: ArrayLike, method: str
) -> np.ndarray:
    """Compute the quantiles of a region that does not fit in memory."""
    if method not in ("linear", "lower", "higher", "nearest", "midpoint", MEDIAN):
        raise MemoryError(
            f"method={method!r} needs all the values at once, and they exceed memory_budget. "
            "Use method='linear', or raise the budget."
        )
    last = math.prod(region_shape(region)) - 1
    place = np.ravel(q).astype(np.float64) * last
    below = {"higher": np.ceil(place), "nearest": np.around(place)}.get(method, np.floor(place))
    is_an_end = method == "linear" and np.asarray(q).dtype.kind in "biu"
    if is_an_end or method in ("lower", "higher", "nearest"):
        return _order_statistics(source, region, budget, below)
    above = np.ceil(place) if method == MEDIAN else np.minimum(below + 1, last)
    found = _order_statistics(source, region, budget, np.stack([below, above], 1).ravel())
    pairs = found.astype(np.float64).reshape(len(place), 2)
    # NumPy interpolates, so that infinite neighbours give what they give in a tile that fits.
    shares = zip(pairs, place - below, strict=True)
    return np.array([_numpy_quantile(pair, share, (0,), method) for pair, share in shares])


def _order_statistics(
    source: Source, region: tuple[slice, ...], budget: int, ranks: np.ndarray
) -> np.ndarray:
    """Find the values that sorting a region would put at `ranks`, or NaN if it has a NaN.

    This is radix selection. Each pass counts the next bits of the remaining candidates.
    """
    ranks = ranks.astype(np.int64)
    dtype = _as_numeric(np.zeros(0, source.dtype)).dtype
    bits = 8 * dtype.itemsize
    digit = min(_DIGIT_BITS, bits)
    prefixes = np.zeros(len(ranks), f"u{dtype.itemsize}")
    for shift in range(bits - digit, -1, -digit):
        counts = {prefix: np.zeros(1 << digit, np.int64) for prefix in prefixes.tolist()}
        for values in _scan(source, region, _choose_tile(region_shape(region), source, budget)):
            if values.dtype.kind == "f" and np.isnan(values).any():
                return np.full(len(ranks), np.nan)
            keys = _to_sortable(_as_numeric(values).ravel()) >> shift
            for prefix, count in counts.items():
                digits = keys[keys >> digit == prefix] & ((1 << digit) - 1)
                count += np.bincount(digits.astype(np.intp), minlength=len(count))
        for i, prefix in enumerate(prefixes.tolist()):
            running = np.cumsum(counts[prefix])
            bucket = int(np.searchsorted(running, ranks[i], side="right"))
            ranks[i] -= running[bucket] - counts[prefix][bucket]
            prefixes[i] = prefix << digit | bucket
    return _from_sortable(prefixes, dtype)


def _to_sortable(values: np.ndarray) -> np.ndarray:
    """Map values to unsigned integers that sort in the same order."""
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


def _as_numeric(values: np.ndarray) -> np.ndarray:
    if values.dtype == bool:
        return values.view(np.uint8)
    return values.astype(np.float32) if values.dtype.kind == "V" else values


def _reduce_tiles(
    source: Source,
    axes: Axes,
    budget: int,
    dtype: DTypeLike,
    reduce: Callable[[Iterator[np.ndarray]], np.ndarray],
) -> np.ndarray:
    """Finish one part of the result after another, so that no accumulator is as large as it."""
    readers = min(budget // _READER_BYTES, _MAX_READERS)
    out = _allocate_result(source, axes, dtype)
    tile = _choose_tile(source.shape, source, budget // (readers + 1) if readers > 1 else budget)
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


def _sum_tiles(parts: Iterator[np.ndarray], axes: Axes, wide: DTypeLike | None) -> np.ndarray:
    each = (values.sum(axes, dtype=wide, keepdims=True) for values in parts)
    return functools.reduce(operator.iadd, each)


def _scan(source: Source, region: Region, tile: Sequence[int]) -> Iterator[np.ndarray]:
    return (source.read(within(region, part)) for part in tiles(region_shape(region), tile))


def _choose_tile(shape: Sequence[int], source: Source, budget: int) -> tuple[int, ...]:
    return tile_shape(shape, source.chunks, max(min(budget, _TILE_BYTES) // _BYTES_PER_VALUE, 1))


def _spanning_tiles(source: Source, axes: Axes, most: int) -> Iterator[tuple[slice, ...]]:
    """Yield tiles that span `axes`, and are one chunk wide if that is at most `most` values."""
    across = math.prod(size for axis, size in enumerate(source.chunks) if axis not in axes)
    limit = min(max(most, 1), max(_TILE_BYTES // _BYTES_PER_VALUE, _count(source, axes) * across))
    return iter_tiles(source.shape, source.chunks, limit, axes)


def _result_region(tile: tuple[slice, ...], axes: Axes) -> tuple[slice, ...]:
    return tuple(slice(None) if axis in axes else part for axis, part in enumerate(tile))


def _allocate_result(
    source: Source, axes: Axes, dtype: DTypeLike, front: tuple[int, ...] = ()
) -> np.ndarray:
    shape = (*front, *(1 if axis in axes else size for axis, size in enumerate(source.shape)))
    require_memory(
        math.prod(shape) * np.dtype(dtype).itemsize,
        f"A result of {math.prod(shape):,} values",
        "Reduce over more axes, or index the part that you need first.",
    )
    return np.zeros(shape, dtype)


def _count(source: Source, axes: Axes) -> int:
    return math.prod(source.shape[axis] for axis in axes)


def _double_dtype(source: Source) -> type:
    return np.complex128 if source.dtype.kind == "c" else np.float64

"""NumPy's reductions as methods of an array of draws, with NumPy's arguments."""

import abc
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._runtime.budget import Budget
from . import reductions
from .tiles import Source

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
        return self._reduce(reductions.total, axis, result, out, keepdims, dtype)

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
        return self._reduce(reductions.mean, axis, result, out, keepdims)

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
        return self._reduce(reductions.variance, axis, result, out, keepdims, ddof, False)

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
        return self._reduce(reductions.variance, axis, result, out, keepdims, ddof, True)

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
        return self._reduce(reductions.extreme, axis, self.dtype, out, keepdims, np.minimum)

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
        return self._reduce(reductions.extreme, axis, self.dtype, out, keepdims, np.maximum)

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
        return self._reduce(reductions.extreme, axis, bool, out, keepdims, np.logical_or)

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
        return self._reduce(reductions.extreme, axis, bool, out, keepdims, np.logical_and)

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
        result = reductions.quantile_dtype(self.dtype, q, method)
        return self._reduce(reductions.quantile, axis, result, out, keepdims, q, method)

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
    result = reductions.along(draws._source, draws._own_axes([axis]), budget, size, function)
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
    return a.quantile(0.5, axis, out, method=reductions.MEDIAN, keepdims=keepdims)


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

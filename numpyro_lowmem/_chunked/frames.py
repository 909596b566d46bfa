"""Stand-ins for a table and for pandas' columns, which cannot hold traced rows.

Whatever one of them does, it does as pandas would. Anything else raises.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from .._runtime.columns import Unusable, column

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _lacks(owner: str, name: str) -> NoReturn:
    raise AttributeError(
        f"In a chunked model, {owner} has no {name!r}. Precompute that as a column, or take "
        ".values and use jax.numpy."
    )


class _Column:
    __array_priority__ = 1000
    _rows: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._rows.shape)

    def __len__(self) -> int:
        return len(self._rows)

    def __getattr__(self, name: str) -> Any:
        _lacks("a column of a table", name)

    def to_numpy(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self.to_numpy())

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.asarray(self.to_numpy())


class Series(_Column):
    """A piece of a column of numbers."""

    def __init__(self, values: Any) -> None:
        self.values = self._rows = values

    def to_numpy(self, dtype: Any = None, copy: bool = False, na_value: Any = None) -> Any:
        filled = self if na_value is None else self.fillna(na_value)
        return (filled if dtype is None else filled.astype(dtype)).values

    def astype(self, dtype: Any) -> "Series":
        return Series(self.values.astype(jax.dtypes.canonicalize_dtype(dtype)))

    def isna(self) -> "Series":
        return Series(jnp.isnan(self.values))

    def notna(self) -> "Series":
        return Series(~jnp.isnan(self.values))

    def where(self, cond: Any, other: Any = np.nan) -> "Series":
        return Series(jnp.where(_plain(cond), self.values, _plain(other)))

    def fillna(self, value: Any) -> "Series":
        return self.where(self.notna(), value)

    def clip(self, lower: Any = None, upper: Any = None) -> "Series":
        return Series(jnp.clip(self.values, _plain(lower), _plain(upper)))


class Categories(_Column):
    """A piece of a categorical column. pandas works on the categories, and the codes pick."""

    def __init__(self, codes: Any, each: Any, name: str, is_array: bool = False) -> None:
        """`each` is as `one_of_each` makes it. With `is_array` it stands for `.values`."""
        self._rows, self._each, self._name, self._is_array = codes, each, name, is_array

    @property
    def cat(self) -> "Categories":
        return self

    @property
    def values(self) -> "Categories":
        return Categories(self._rows, self._each, self._name, is_array=True)

    @property
    def codes(self) -> Any:
        return self._rows if self._is_array else Series(self._rows)

    @property
    def categories(self) -> Any:
        return self._each.cat.categories

    def to_numpy(self, *args: Any, **kwargs: Any) -> Any:
        return self._picked(self._each.to_numpy(*args, **kwargs))

    def _picked(self, results: Any) -> Any:
        if isinstance(numbers := column(np.asarray(results), self._name), Unusable):
            raise ValueError(f"The categories of {self._name} are no numbers. Take its .cat.codes.")
        return jnp.asarray(numbers)[self._rows]


def one_of_each(categorical: Any) -> Any:
    """A series of its categories in order. A missing value comes last, where -1 points."""
    import pandas as pd  # the caller has it

    codes = [*range(len(categorical.categories)), *([-1] if categorical.isna().any() else [])]
    return pd.Series(pd.Categorical.from_codes(codes, dtype=categorical.dtype))


def _plain(value: Any) -> Any:
    return value.to_numpy() if isinstance(value, _Column) else value


def _of_numbers(name: str) -> Callable[..., Series]:
    def apply(series: Series, *others: Any) -> Series:
        result = getattr(jnp.asarray(series.values), name)(*map(_plain, others))
        if result is NotImplemented:
            raise TypeError(f"A column of numbers cannot be combined with {others[0]!r}.")
        return Series(result)

    return apply


def _of_categories(name: str) -> Callable[..., Any]:
    def apply(own: Categories, *args: Any) -> Any:
        if name != "isin" and any(
            hasattr(other, "shape") and len(np.shape(other)) for other in args
        ):
            raise ValueError(
                f"In a chunked model, the categorical {own._name} cannot be compared with another "
                "column. Precompute that as a column."
            )
        results = own._picked(getattr(own._each, name)(*args))
        return results if own._is_array else Series(results)

    return apply


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Series, _method, _of_numbers(_method))
for _name in (*_COMPARISONS, "neg", "invert", "abs"):
    setattr(Series, f"__{_name}__", _of_numbers(f"__{_name}__"))
for _name in ("astype", "isin", "isna", "notna", "map", *(f"__{x}__" for x in _COMPARISONS)):
    setattr(Categories, _name, _of_categories(_name))


class Frame:
    """Some rows of a table. Its columns are had by name, one or several at a time."""

    def __init__(self, columns: dict[str, Any]) -> None:
        self._columns = columns

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, list):
            return Frame({str(each): self[each] for each in name})
        if isinstance(found := self._columns[str(name)], Unusable):
            raise found.error()
        return found

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_columns", ()):
            _lacks("a table", name)
        return self[name]

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def __iter__(self) -> Any:
        return iter(self._columns)

    def __len__(self) -> int:
        return next(len(c) for c in self._columns.values() if not isinstance(c, Unusable))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self._columns)

    def to_numpy(self, dtype: Any = None, copy: bool = False) -> Any:
        parts = [_plain(self[name]) for name in self._columns]
        library = np if all(isinstance(part, np.ndarray) for part in parts) else jnp
        return Series(library.stack(parts, 1)).to_numpy(dtype)

    values = property(to_numpy)

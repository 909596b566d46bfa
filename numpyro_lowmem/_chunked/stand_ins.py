"""What a model gets in the place of arguments that cannot hold, or be indexed by, traced rows."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from .._runtime.columns import Unusable


class Lookup(np.ndarray):  # type: ignore[type-arg]
    """A NumPy array that a traced column can index, as in `uranium[county]`."""

    @classmethod
    def of(cls, value: Any) -> Any:
        if type(value) is dict:
            return {key: cls.of(part) for key, part in value.items()}
        is_table = type(value) is np.ndarray and value.ndim and value.dtype.kind in "biuf"
        return value.view(cls) if is_table else value

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, jax.core.Tracer) for part in parts):
            return jnp.asarray(self.view(np.ndarray))[index]
        return super().__getitem__(index)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array.view(Lookup) if array.ndim else array[()]


class Series:
    """A piece of a column, for a model that asks for `.values`, `.to_numpy()` or `.cat.codes`."""

    __array_priority__ = 1000

    def __init__(self, values: Any) -> None:
        self.values = values

    @property
    def cat(self) -> "Series":
        return self

    codes = cat

    def to_numpy(self, dtype: Any = None, copy: bool = False) -> Any:
        return self.values if dtype is None else self.astype(dtype).values

    def astype(self, dtype: Any) -> "Series":
        return Series(self.values.astype(jax.dtypes.canonicalize_dtype(dtype)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def __len__(self) -> int:
        return len(self.values)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self.values)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.asarray(self.values)


def _operator(name: str) -> Callable[..., Series]:
    def apply(series: Series, *others: Any) -> Series:
        plain = (other.values if isinstance(other, Series) else other for other in others)
        return Series(getattr(jnp.asarray(series.values), name)(*plain))

    return apply


for _name in ("add", "sub", "mul", "truediv", "pow", "and", "or"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Series, _method, _operator(_method))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "invert"):
    setattr(Series, f"__{_name}__", _operator(f"__{_name}__"))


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
            raise AttributeError(
                f"A chunk of a table has its columns and no {name!r}. Precompute that as a column."
            )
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
        parts = [getattr(self[name], "values", self[name]) for name in self._columns]
        library = np if all(isinstance(part, np.ndarray) for part in parts) else jnp
        return Series(library.stack(parts, 1)).to_numpy(dtype)

    values = property(to_numpy)


class Withheld(Unusable):
    """What a chunked model returns in the place of a value that runs over the rows."""

    def __init__(self) -> None:
        super().__init__("", "")

    def error(self) -> Exception:
        return ValueError(
            "A chunked model does not return what it computes for the rows. Record that with "
            "numpyro.deterministic, and take it from the trace or from Predictive."
        )

    def __repr__(self) -> str:
        return "<a value for each row, which a chunked model does not return>"

    def __len__(self) -> NoReturn:
        raise self.error()

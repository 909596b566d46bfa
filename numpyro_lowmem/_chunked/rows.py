"""The arguments that run over the rows: finding their arrays, and calling with pieces of them."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._runtime.columns import Unusable, as_categorical, column, is_column, is_table, raw_columns
from .._runtime.messages import listing, suggest
from .._runtime.stored_arrays import numpy_dtype
from .._runtime.types import Arguments, Model, Shape
from .frames import Categories, Frame, Series, one_of_each
from .stand_ins import Lookup


class Dress(NamedTuple):
    """The form in which the model gets tables and their columns."""

    series: bool = False
    """Whether columns of numbers get stand-ins, and are not plain arrays."""
    own_rows: np.ndarray | None = None
    """The positions of the rows, if they are to be taken from the user's own tables and columns."""


Build = Callable[[Sequence[Any], Dress], Any]
"""Makes an argument from a piece of every column."""


def check_names(model: Model, names: Sequence[str]) -> None:
    parameters = inspect.signature(model).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for name in names:
        if name not in parameters and not takes_any:
            raise ValueError(
                f"rows names {name!r}, which is no argument of the model. "
                f"{suggest(name, parameters)}"
            )


class RowCall:
    """One call of a model, with the arrays of its row arguments taken out as `columns`."""

    def __init__(self, model: Model, names: Sequence[str], call: Arguments) -> None:
        self.columns: list[Any] = []
        self.has_series = False
        self.is_whole = True
        """Whether these are all the rows of the user's call."""
        self._lengths: dict[str, int] = {}
        self._signature = inspect.signature(model)
        self._given = self._named(call, names)
        self._builders = {n: self._take(self._given[n], n) for n in names if n in self._given}
        self.count = self._common_length(names)

    def _named(self, call: Arguments, names: Sequence[str]) -> dict[str, Any]:
        """Every argument under its name, those of `**kwargs` too."""
        bound = self._signature.bind(*call.args, **call.kwargs)
        bound.apply_defaults()
        given: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            is_rest = self._signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            given.update(value if is_rest and name not in names else {name: value})
        return given

    def _take(self, value: Any, path: str) -> Build:
        if is_table(value):
            parts = {k: self._add_own(v, f"{path}[{k!r}]") for k, v in raw_columns(value).items()}
            self._lengths[path] = len(value)
            return _or_own(value, lambda *given: Frame({k: b(*given) for k, b in parts.items()}))
        if is_column(value):
            return _or_own(value, self._add_own(value, path))
        if hasattr(value, "todense"):
            raise TypeError(f"The row argument {path} is sparse. Pass its indices and its values.")
        if isinstance(value, range) or (isinstance(value, list | tuple) and _are_numbers(value)):
            return self._add(column(value, path), path)
        if isinstance(value, np.ndarray) and value.ndim:
            return self._add(column(value, path), path)
        if isinstance(value, Unusable) or (hasattr(value, "dtype") and np.ndim(value)):
            return self._add(value, path)
        return self._take_parts(value, path)

    def _take_parts(self, value: Any, path: str) -> Build:
        """Whatever is neither an array nor a container is passed on as it is."""
        if isinstance(value, Mapping):
            parts = {key: self._take(part, f"{path}[{key!r}]") for key, part in value.items()}
            return lambda *given: {key: build(*given) for key, build in parts.items()}
        if isinstance(value, list | tuple):
            items = [self._take(part, f"{path}[{n}]") for n, part in enumerate(value)]
            make = getattr(type(value), "_make", type(value))
            return lambda *given: make(build(*given) for build in items)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = [field.name for field in dataclasses.fields(value)]
            fields = {name: self._take(getattr(value, name), f"{path}.{name}") for name in names}
            return lambda *given: _with(value, {k: build(*given) for k, build in fields.items()})
        return lambda *given: value

    def _add_own(self, value: Any, path: str) -> Build:
        """For a column of a table's library."""
        self.has_series = True
        if (categorical := as_categorical(value)) is not None:
            codes, each = self._add(categorical.codes, path), one_of_each(categorical)
            is_array = categorical is value
            return lambda *given: Categories(codes(*given), each, path, is_array)
        build = self._add(numbers := column(value, path), path)
        if isinstance(numbers, Unusable):
            return build
        return lambda p, dress: Series(build(p, dress)) if dress.series else build(p, dress)

    def _add(self, array: Any, path: str) -> Build:
        if isinstance(array, Unusable):
            self._lengths[path] = len(array)
            return lambda *given: array
        number, self._lengths[path] = len(self.columns), array.shape[0]
        self.columns.append(array)
        return lambda pieces, _: pieces[number]

    def _common_length(self, names: Sequence[str]) -> int:
        if not self.columns:
            raise ValueError(
                f"There are no rows: {listing(names)} held no array of numbers in this call. Name "
                "in rows the arguments whose first axis runs over the rows."
            )
        first = {length: path for path, length in reversed(self._lengths.items())}
        if len(first) > 1:
            found = " and ".join(f"{path} has {n:,}" for n, path in sorted(first.items()))
            raise ValueError(
                f"The row arguments differ in length: {found} rows. Name in rows only what has one "
                "element a row on its first axis, and pass the rest as other arguments."
            )
        ((count, path),) = first.items()
        if not count:
            raise ValueError(f"There are no rows: {path} is empty.")
        return count

    def shapes(self, count: int) -> list[Shape]:
        """Those of `count` rows of each column, as JAX takes them."""
        return [jax.ShapeDtypeStruct((count, *c.shape[1:]), dtype_of(c)) for c in self.columns]

    def call(self, pieces: Sequence[Any], dress: Dress) -> Arguments:
        """The call with these in the place of the columns."""
        given = {name: Lookup.of(value) for name, value in self._given.items()}
        given.update((name, build(pieces, dress)) for name, build in self._builders.items())
        parameters, named = self._signature.parameters, {}
        for name, parameter in parameters.items():
            rest = {key: value for key, value in given.items() if key not in parameters}
            named[name] = (
                given.get(name, rest) if parameter.kind is parameter.VAR_KEYWORD else given[name]
            )
        bound = inspect.BoundArguments(self._signature, named)  # type: ignore[arg-type]
        return Arguments(bound.args, bound.kwargs)

    def with_columns(self, pieces: Sequence[Any]) -> "RowCall":
        """The same call, with only these rows."""
        part = copy.copy(self)
        part.columns, part.count = list(pieces), len(pieces[0])
        part.is_whole = False
        return part

    def unlisted(self) -> list[str]:
        """The other arguments that are as long as the rows."""
        return [
            name
            for name, value in self._given.items()
            if name not in self._builders
            and any(
                tuple(getattr(x, "shape", ()))[:1] == (self.count,) for x in jax.tree.leaves(value)
            )
        ]


def dtype_of(array: Any) -> np.dtype[Any]:
    dtype = numpy_dtype(array)
    is_swapped = isinstance(dtype, np.dtype) and not dtype.isnative
    return jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=") if is_swapped else dtype, True)  # type: ignore[return-value]


def _or_own(value: Any, build: Build) -> Build:
    """pandas, Arrow and NumPy all `take` rows by their positions."""
    return lambda p, dress: (
        build(p, dress) if dress.own_rows is None else value.take(dress.own_rows)
    )


def _are_numbers(items: Sequence[Any]) -> bool:
    """Whether it is an array written as lists, and not a container of arrays."""
    if items and isinstance(items[0], list | tuple):
        return _are_numbers(items[0])
    return not items or isinstance(items[0], int | float | np.generic)


def _with(record: Any, fields: Mapping[str, Any]) -> Any:
    changed = copy.copy(record)
    for name, value in fields.items():
        object.__setattr__(changed, name, value)
    return changed

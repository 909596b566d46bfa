"""A model's arguments: which have the rows, and how those in files reach it unloaded."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._rows.categories import with_codes
from .._rows.float32_check import require_narrowable
from .._rows.parquet import ParquetColumn, ParquetRows
from .._runtime.messages import listing, suggest
from .._runtime.stored_arrays import is_stored
from .._runtime.types import Arguments, Model
from .._tiling.primitive import run
from .._tiling.transform import cut
from .._tracing.jaxpr import Traced

_MOST_ARGUMENTS = 1000

Replace = Callable[[Any, str], Any]
"""From an array and its name in a message, to what takes its place."""


def check_names(model: Model, names: Sequence[str]) -> None:
    parameters = inspect.signature(model).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for name in names:
        if name not in parameters and not takes_any:
            raise ValueError(
                f"rows names {name!r}, which is no argument of the model. "
                f"{suggest(name, parameters)}"
            )


def _named(model: Model, call: Arguments) -> Iterator[tuple[set[str], str, Any]]:
    """Each argument in order, with the names that `rows` may have for it, and its own."""
    parameters = inspect.signature(model).parameters
    rest = {p.kind: name for name, p in parameters.items()}
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    positional = [name for name, p in parameters.items() if p.kind in kinds]
    for number, value in enumerate(call.args):
        more = rest.get(inspect.Parameter.VAR_POSITIONAL, "args")
        name = positional[number] if number < len(positional) else more
        yield {name}, name if name != more else f"{more}[{number - len(positional)}]", value
    for name, value in call.kwargs.items():
        whole = name if name in parameters else rest.get(inspect.Parameter.VAR_KEYWORD, name)
        yield {name, whole}, name, value


def row_counts(model: Model, call: Arguments, names: Sequence[str]) -> set[int]:
    """The lengths of the arguments that `rows` names."""
    counts: set[int] = set()

    def count(array: Any, path: str) -> Any:
        counts.add(array.shape[0] if hasattr(array, "shape") else len(array))
        return array

    for own, path, value in _named(model, call) if names else ():
        if own.intersection(names):
            _replaced(value, path, count)
    if 0 in counts:
        raise ValueError(f"There are no rows: an argument among {listing(names)} is empty.")
    return counts


def has_lazy_columns(call: Arguments) -> bool:
    """Whether it has columns of `open_rows`, on which only a chunked model can compute."""
    return any(isinstance(x, ParquetColumn | ParquetRows) for x in _leaves(call))


def has_files(call: Arguments) -> bool:
    return any(map(is_stored, _leaves(call)))


def _leaves(value: Any) -> Iterator[Any]:
    """A long container is data itself, and a mapping of another class may load what it has."""
    if isinstance(value, dict | list | tuple) and len(value) < _MOST_ARGUMENTS:
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value


class StoredColumns:
    """The arrays of a call that are in files. The model gets traced arrays in their places."""

    def __init__(self, model: Model, call: Arguments, names: Sequence[str], is_on: bool) -> None:
        """If there are `names`, any other memory map reaches the model as the NumPy array it is."""
        self._call, self._model, self._names = call, model, names
        self.columns: dict[str, Any] = {}
        if is_on:
            self._replace(lambda column, path: self.columns.setdefault(path, column), lambda x: x)

    def call_with(self, arrays: Sequence[jax.Array]) -> Arguments:
        """The call with these for the `columns`."""
        given = dict(zip(self.columns, arrays, strict=True))
        return self._replace(lambda _, path: given[path], Lookup.of) if given else self._call

    def require_narrowable(self) -> None:
        """Refuse a column whose arithmetic in the model would change in JAX's 32 bits."""

        def run(arrays: list[jax.Array]) -> object:
            given = self.call_with(arrays)
            with self.naming():
                return self._model(*given.args, **given.kwargs)

        require_narrowable(run, self.columns)

    @contextlib.contextmanager
    def naming(self) -> Iterator[None]:
        """Say what to do, if the model needs the values of a column in NumPy or in Python."""
        try:
            yield
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            if any(hasattr(x, "tocsr") for x in _leaves(self._call)):
                error.add_note(
                    "JAX cannot compute with SciPy's sparse matrices. Pass each row's indices and "
                    "values as columns, or a jax.experimental.sparse.BCOO, which is not chunked."
                )
            if not self.columns:
                raise
            raise ValueError(
                "The model needs values in NumPy or in Python (see above), but what stays in a "
                f"file reaches it as a traced array: {listing(self.columns)}. Use jax.numpy on it, "
                "as in jnp.log(x) or jnp.asarray(table)[group], pass counts as arguments, and use "
                "handlers.mask in place of x[mask]. Or load the column, with np.array."
            ) from error

    def _replace(self, stored: Replace, other: Callable[[Any], Any]) -> Arguments:
        values = []
        for own, path, value in _named(self._model, self._call):
            is_named = not self._names or bool(own.intersection(self._names))

            def replace(array: Any, path: str, is_named: bool = is_named) -> Any:
                if not is_stored(array) or (isinstance(array, np.ndarray) and not is_named):
                    return other(array)
                if isinstance(array, np.ndarray) and (fields := array.dtype.names):
                    return _Table({key: replace(array[key], f"{path}[{key!r}]") for key in fields})
                column = with_codes(array, path)
                return stored(column, path) if is_stored(column) else column

            values.append(_replaced(value, path, replace))
        count = len(self._call.args)
        return Arguments(
            tuple(values[:count]), dict(zip(self._call.kwargs, values[count:], strict=True))
        )


def _replaced(value: Any, path: str, replace: Replace) -> Any:
    """A value with each array or table in it replaced. It is the same object if they all are."""
    if getattr(value, "shape", None) and isinstance(value.shape, tuple):
        return replace(value, path)
    if isinstance(value, range) or (isinstance(value, list | tuple) and _are_plain(value)):
        return replace(value, path)
    if isinstance(value, Mapping):
        parts, paths = dict(value), "{}[{!r}]"
    elif isinstance(value, list | tuple):
        parts, paths = dict(enumerate(value)), "{}[{}]"
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts, paths = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, "{}.{}"
    else:
        return replace(value, path) if hasattr(value, "__arrow_c_stream__") else value
    new = {key: _replaced(part, paths.format(path, key), replace) for key, part in parts.items()}
    if all(new[key] is part for key, part in parts.items()):
        return value
    if isinstance(value, Mapping):
        return new
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(new.values())
    changed = copy.copy(value)
    for name, part in new.items():
        object.__setattr__(changed, name, part)
    return changed


def _are_plain(items: Sequence[Any]) -> bool:
    """Whether it is an array written as lists, and not a container of arrays."""
    if items and isinstance(items[0], list | tuple):
        return _are_plain(items[0])
    return bool(items) and isinstance(items[0], int | float | str | np.generic)


class _Table(dict[str, Any]):
    """The fields of a structured array."""

    def __len__(self) -> int:
        return len(next(iter(self.values())))

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)


class Lookup(np.ndarray):  # type: ignore[type-arg]
    """A NumPy array that a traced one can index, as in `uranium[county]`."""

    @classmethod
    def of(cls, value: Any) -> Any:
        is_plain = isinstance(value, np.ndarray) and not np.ma.isMaskedArray(value)
        is_table = is_plain and value.dtype.kind in "biuf"
        return value.view(cls) if is_table else value

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if not any(isinstance(part, jax.core.Tracer) for part in parts):
            return super().__getitem__(index)
        for axis, part in enumerate(parts):
            if part is None or part is Ellipsis:
                break
            if isinstance(part, jax.core.Tracer):
                _require_within(part, axis, self.shape[axis])
        return jnp.asarray(self.view(np.ndarray))[index]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array.view(Lookup) if array.ndim else array[()]


def _require_within(index: jax.Array, axis: int, size: int) -> None:
    """NumPy raises for an index beyond the end, where JAX would take the last entry."""
    if not jnp.issubdtype(index.dtype, jnp.integer):
        return
    traced = Traced.so_far([index.min(), index.max()])
    if traced is None:  # it depends on a latent
        return
    with jax.core.eval_context():
        lowest, highest = map(int, run(Traced.of(cut(traced))))
    if lowest < -size or highest >= size:
        wrong = highest if highest >= size else lowest
        raise IndexError(f"index {wrong} is out of bounds for axis {axis} with size {size}")

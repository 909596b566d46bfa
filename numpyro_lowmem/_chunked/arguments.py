"""Find the rows among a model's arguments, and replace arrays in files by traced arrays."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from .. import _upstream
from .._rows.categories import encode_text
from .._rows.float32_check import check_downcast
from .._rows.parquet import ParquetColumn, ParquetRows
from .._runtime.messages import format_names, suggest
from .._runtime.stored_arrays import RowSource, is_stored
from .._runtime.types import Arguments, Model
from .._tiling.primitive import run_compiled
from .._tiling.transform import cut
from .._tracing.jaxpr import Traced

_MAX_CONTAINER_ITEMS = 1000

_Replace: TypeAlias = Callable[[Any, str], object]
"""Maps an array, and its path among the arguments, to its replacement."""


def check_row_names(model: Model, names: Sequence[str]) -> None:
    """Raise a `ValueError` unless each name can be an argument of the model."""
    parameters = inspect.signature(model).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for name in names:
        if name not in parameters and not takes_any:
            raise ValueError(
                f"rows names {name!r}, which is no argument of the model. "
                f"{suggest(name, parameters)}"
            )


def _iter_arguments(model: Model, call: Arguments) -> Iterator[tuple[set[str], str, object]]:
    """Yield each argument's names for `rows`, its path for messages, and its value."""
    parameters = inspect.signature(model).parameters
    rest = {p.kind: name for name, p in parameters.items()}
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    positional = [name for name, p in parameters.items() if p.kind in kinds]
    for number, value in enumerate(call.args):
        var_args = rest.get(inspect.Parameter.VAR_POSITIONAL, "args")
        name = positional[number] if number < len(positional) else var_args
        yield {name}, name if name != var_args else f"{var_args}[{number - len(positional)}]", value
    for name, value in call.kwargs.items():
        parameter = name if name in parameters else rest.get(inspect.Parameter.VAR_KEYWORD, name)
        yield {name, parameter}, name, value


def row_counts(model: Model, call: Arguments, names: Sequence[str]) -> set[int]:
    """Return the lengths of the arrays in the arguments that `rows` names."""
    counts: set[int] = set()

    def count(array: Any, path: str) -> object:
        counts.add(array.shape[0] if hasattr(array, "shape") else len(array))
        return array

    for aliases, path, value in _iter_arguments(model, call) if names else ():
        if aliases.intersection(names):
            _map_arrays(value, path, count)
    if 0 in counts:
        raise ValueError(f"There are no rows: an argument among {format_names(names)} is empty.")
    return counts


def has_lazy_columns(call: Arguments) -> bool:
    """Return whether a call has columns of `open_rows`, which only a chunked model can use."""
    return any(isinstance(x, ParquetColumn | ParquetRows) for x in _leaves(call))


def has_files(call: Arguments) -> bool:
    """Return whether a call has an array in a file or a store."""
    return any(map(is_stored, _leaves(call)))


def _leaves(value: object) -> Iterator[object]:
    """Flatten short built-in containers. A long one is data, and another mapping may be lazy."""
    if isinstance(value, dict | list | tuple) and len(value) < _MAX_CONTAINER_ITEMS:
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value


class StoredColumns:
    """The arrays of a call that are in files, which the model gets as traced arrays."""

    def __init__(
        self, model: Model, call: Arguments, names: Sequence[str], traces_files: bool
    ) -> None:
        """If `rows` gave `names`, a memory map in another argument stays a NumPy array."""
        self._call, self._model, self._names = call, model, names
        self.columns: dict[str, RowSource] = {}
        """The arrays, by their paths."""
        if traces_files:
            self._replace(lambda column, path: self.columns.setdefault(path, column), lambda x: x)

    def call_with(self, arrays: Sequence[jax.Array]) -> Arguments:
        """Return the call with these arrays in place of the `columns`."""
        given = dict(zip(self.columns, arrays, strict=True))
        return self._replace(lambda _, path: given[path], LookupTable.wrap) if given else self._call

    def require_narrowable(self) -> None:
        """Refuse a column whose arithmetic in the model would change in JAX's 32 bits."""

        def run(arrays: list[jax.Array]) -> object:
            given = self.call_with(arrays)
            with self.explaining_errors():
                return self._model(*given.args, **given.kwargs)

        check_downcast(run, self.columns)

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Add the remedy to JAX's error, if the model needs a column's values in NumPy."""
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
                f"file reaches it as a traced array: {format_names(self.columns)}. Use jax.numpy "
                "on it, as in jnp.log(x) or jnp.asarray(table)[group], pass counts as arguments, "
                "and use handlers.mask in place of x[mask]. Or load the column, with np.array."
            ) from error

    def _replace(self, stored: _Replace, other: Callable[[object], object]) -> Arguments:
        """Apply `stored` to each array of the call that is in a file, and `other` to the rest."""
        values = []
        for aliases, path, value in _iter_arguments(self._model, self._call):
            is_named = not self._names or bool(aliases.intersection(self._names))

            def replace(array: Any, path: str, is_named: bool = is_named) -> object:
                if not is_stored(array) or (isinstance(array, np.ndarray) and not is_named):
                    return other(array)
                if isinstance(array, np.ndarray) and (fields := array.dtype.names):
                    parts = {key: replace(array[key], f"{path}[{key!r}]") for key in fields}
                    return _StructuredFields(parts)
                column = encode_text(array, path)
                return stored(column, path) if is_stored(column) else column

            values.append(_map_arrays(value, path, replace))
        count = len(self._call.args)
        return Arguments(
            tuple(values[:count]), dict(zip(self._call.kwargs, values[count:], strict=True))
        )


def _map_arrays(value: Any, path: str, replace: _Replace) -> object:
    """Replace each array or table in a value. A container is copied only if a part changes."""
    if getattr(value, "shape", None) and isinstance(value.shape, tuple):
        return replace(value, path)
    if isinstance(value, range) or (isinstance(value, list | tuple) and _is_nested_list(value)):
        return replace(value, path)
    if isinstance(value, Mapping):
        parts, paths = dict(value), "{}[{!r}]"
    elif isinstance(value, list | tuple):
        parts, paths = dict(enumerate(value)), "{}[{}]"
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts, paths = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, "{}.{}"
    else:
        return replace(value, path) if hasattr(value, "__arrow_c_stream__") else value
    new = {key: _map_arrays(part, paths.format(path, key), replace) for key, part in parts.items()}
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


def _is_nested_list(items: Sequence[object]) -> bool:
    """Return whether a list is an array written as nested lists, and not a list of arrays."""
    if items and isinstance(items[0], list | tuple):
        return _is_nested_list(items[0])
    return bool(items) and isinstance(items[0], int | float | str | np.generic)


class _StructuredFields(dict[str, Any]):
    """The fields of a structured array, with that array's length and shape."""

    def __len__(self) -> int:
        return len(next(iter(self.values())))

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)


class LookupTable(np.ndarray):
    """A NumPy array that accepts traced indices, as in `uranium[county]`."""

    @classmethod
    def wrap(cls, value: object) -> object:
        """View a NumPy array of numbers as this class, and return anything else unchanged."""
        if not isinstance(value, np.ndarray) or np.ma.isMaskedArray(value):
            return value
        return value.view(cls) if value.dtype.kind in "biuf" else value

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if not any(isinstance(part, jax.core.Tracer) for part in parts):
            return super().__getitem__(index)
        for axis, part in enumerate(parts):
            if part is None or part is Ellipsis:
                break
            if isinstance(part, jax.core.Tracer):
                _check_bounds(part, axis, self.shape[axis])
        return jnp.asarray(self.view(np.ndarray))[index]

    def __array_wrap__(
        self, array: np.ndarray, context: object = None, return_scalar: bool = False
    ) -> Any:
        return array.view(LookupTable) if array.ndim else array[()]


def _check_bounds(index: jax.Array, axis: int, size: int) -> None:
    """Raise as NumPy does for an index out of bounds, which JAX would clamp."""
    if not jnp.issubdtype(index.dtype, jnp.integer):
        return
    traced = Traced.from_tracers([index.min(), index.max()])
    if traced is None:  # the index depends on a latent
        return
    with _upstream.outside_traces():
        lowest, highest = map(int, run_compiled(Traced.of(cut(traced))))
    if lowest < -size or highest >= size:
        wrong = highest if highest >= size else lowest
        raise IndexError(f"index {wrong} is out of bounds for axis {axis} with size {size}")

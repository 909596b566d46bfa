"""Convert a batch or a data set, in any form that `fit` takes, to the model's arguments."""

import contextlib
import dataclasses
import difflib
import dis
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from typing import Any, Self

import jax
import numpy as np
from numpyro.infer import SVI
from numpyro.infer.autoguide import AutoGuide

from .._rows.categories import encode_text, labels_as_text
from .._rows.columns import (
    UnusableColumn,
    category_labels,
    convert_column,
    integer_overflow_reason,
    is_column,
    is_table,
    missing_as_nan,
    raw_columns,
)
from .._runtime.devices import to_host
from .._runtime.messages import format_names, log_message, suggest
from .._runtime.stored_arrays import RowSource
from .._runtime.types import Arguments, Model, PyTree

_KEYWORD_KINDS = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
_POSITIONAL_KINDS = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.POSITIONAL_ONLY
_SAMPLED_ROWS = 4096
# An array in a tuple is named by this and its position.
_POSITION_PREFIX = "#"


_RowType = tuple[np.dtype, tuple[int, ...]]
"""The dtype of a column, and the shape of one row."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSignature:
    """The keywords that a model and its guide take. By default, any may be passed and used."""

    named: frozenset[str] = frozenset()
    unfilled: tuple[inspect.Parameter, ...] = ()
    """The model's arguments that only a column could still fill."""
    takes_others: bool = True
    reads_others: bool = True
    """Whether they may read their `**kwargs`. False for a `**unused` that the body never names."""

    @classmethod
    def of(cls, svi: SVI, call: Arguments) -> Self:
        functions = [svi.model, svi.guide]
        if create_plates := getattr(svi.guide, "create_plates", None):
            functions.append(create_plates)
        try:
            own = [list(inspect.signature(f).parameters.values()) for f in functions]
            named = frozenset(name for function in functions for name in _keyword_names(function))
        except (TypeError, ValueError):  # a function has no signature
            return cls()
        given = [p.name for p in own[0] if p.kind in _POSITIONAL_KINDS][: len(call.args)]
        given += [*call.kwargs, *svi.static_kwargs]
        return cls(
            named=named,
            unfilled=tuple(p for p in own[0] if p.kind in _KEYWORD_KINDS and p.name not in given),
            takes_others=all(any(p.kind is p.VAR_KEYWORD for p in each) for each in own),
            reads_others=any(map(_reads_others, functions)),
        )

    def takes(self, name: str) -> bool:
        return name in self.named or self.takes_others

    def may_use(self, name: str) -> bool:
        return name in self.named or (self.takes_others and self.reads_others)

    def check(self, columns: Collection[str]) -> None:
        """Say which columns are left out, and refuse one that may be meant for an argument."""
        if not (left_out := [name for name in columns if not self.takes(name)]):
            return
        unfilled = [p for p in self.unfilled if p.name not in columns]
        folded = {name.casefold(): name for name in left_out}
        for parameter in unfilled:
            name = parameter.name
            if parameter.default is parameter.empty:
                raise TypeError(
                    f"The model needs {name!r}, and batches has no column of that name. Rename "
                    f"one, or pass it in model_kwargs. {suggest(name, left_out)}"
                )
            if close := difflib.get_close_matches(name.casefold(), folded, n=1):
                raise TypeError(
                    f"The model has no argument for the column {folded[close[0]]!r}, and no column "
                    f"fills its {name!r}. Rename the column if they are the same. If not, drop "
                    f"it, or pass {name!r} in model_kwargs."
                )
        if optional := [p.name for p in unfilled if p.default is None]:
            raise TypeError(
                f"The model has no argument for the column {format_names(left_out)}, and no column "
                f"fills its {format_names(optional)}. If a column was meant for that, rename it. "
                "If not, drop it, or pass the None in model_kwargs."
            )
        log_message(
            f"fit leaves out {format_names(left_out)}, for which the model has no argument."
        )


def _keyword_names(function: Model | None) -> Iterator[str]:
    """Yield the keywords of a function and of those that it wraps: a decorator may take some."""
    while function is not None:
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        yield from (p.name for p in parameters if p.kind in _KEYWORD_KINDS)
        function = getattr(function, "__wrapped__", None)


def _reads_others(function: Model) -> bool:
    """Return whether a function may read its `**kwargs`."""
    if isinstance(function, AutoGuide):  # it hands them to the model
        return False
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _reads_others(function.func)
    if not inspect.isfunction(function) and not inspect.ismethod(function):
        return True
    others = {inspect.getfullargspec(function).varkw, "locals", "vars"} - {None}
    for instruction in dis.get_instructions(function):
        operands = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
        if any(isinstance(x, str) and x in others for x in operands):
            return True
    return False


@jax.tree_util.register_pytree_node_class
class Placeholder(UnusableColumn):
    """An unusable column in a batch. It is a pytree without leaves, so nothing of it is copied."""

    def __len__(self) -> int:
        raise self.error()  # one placeholder serves batches of every size

    def tree_flatten(self) -> tuple[tuple[()], tuple[str, str]]:
        return (), (self.name, self.reason)

    @classmethod
    def tree_unflatten(cls, fixed: tuple[str, str], _: object) -> Self:
        return cls(*fixed)


class BatchConverter:
    """Converts the batches of one fit. The first batch decides the type of each column."""

    def __init__(self, signature: ModelSignature, may_code: Callable[[str], bool]) -> None:
        """`may_code` says whether a column's labels may become codes."""
        self._signature, self._may_code = signature, may_code
        self._first: dict[str, Placeholder | _RowType] | None = None
        self._labels: dict[str, list[object] | None] = {}
        self.cast_to_float: list[str] = []
        """The columns of integers that the model gets as floats, since some are missing."""

    @property
    def categories(self) -> dict[str, list[str]]:
        """The labels so far of each coded column that the model may use, by its argument."""
        free = enumerate(self._signature.unfilled)
        arguments = {f"{_POSITION_PREFIX}{number}": parameter.name for number, parameter in free}
        return {
            arguments.get(name, str(name)): labels_as_text(labels)
            for name, labels in self._labels.copy().items()
            if labels is not None and self._may_use(name) and self._may_code(name)
        }

    def convert(self, data: Any, is_whole: bool = False) -> tuple[PyTree, int]:
        """Return a dict or a tuple of arrays, none of them loaded, and their number of rows.

        Text gets codes only if the data `is_whole`, since they follow from all its labels.
        """
        if is_table(data):
            given = raw_columns(data)
            if not len(data):  # its columns may be of any type
                return {}, 0
            if self._first is None:
                self._signature.check(given)
            given = {name: x for name, x in given.items() if self._signature.takes(name)}
        elif isinstance(data, Mapping):
            given = dict(data)
        else:
            parts = data if isinstance(data, tuple | list) else (data,)
            given = {f"{_POSITION_PREFIX}{number}": x for number, x in enumerate(parts)}
        if is_whole:
            given |= {
                name: _encode_text(x, name) for name, x in given.items() if self._may_use(name)
            }
        arrays = {
            name: self._fill_with_nan(name, x, _indexable(x, name)) for name, x in given.items()
        }
        arrays = {name: _mark_if_too_wide(values, name) for name, values in arrays.items()}
        rows = _common_length(arrays)
        if rows:
            arrays = {n: self._match_first_batch(n, x, given[n], rows) for n, x in arrays.items()}
            unusable = [values for values in arrays.values() if isinstance(values, Placeholder)]
            if len(unusable) == len(arrays):
                raise unusable[0].error()
            if self._first is None:
                self._first = {name: _row_type(values) for name, values in arrays.items()}
        is_named = is_table(data) or isinstance(data, Mapping)
        return arrays if is_named else tuple(arrays.values()), rows

    def _may_use(self, name: str) -> bool:
        return str(name).startswith(_POSITION_PREFIX) or self._signature.may_use(name)

    def _fill_with_nan(
        self, name: str, given: object, values: RowSource | UnusableColumn
    ) -> RowSource | UnusableColumn:
        """Cast a column to floats if it has missing values, or had some in the first batch."""
        if self._first is not None and name not in self.cast_to_float:
            return values
        if (floats := missing_as_nan(given, values)) is None:
            was_cast = name in self.cast_to_float
            return values.astype(float) if was_cast and isinstance(values, np.ndarray) else values
        if name not in self.cast_to_float:
            self.cast_to_float.append(name)
            if self._signature.may_use(name):
                log_message(
                    f"{name!r} has missing values, so the model gets floats, with NaN for those."
                )
        return floats

    def _match_first_batch(
        self, name: str, values: RowSource | UnusableColumn, given: object, rows: int
    ) -> RowSource | UnusableColumn:
        """Return a column in the form that it had in the first batch. Raise if it is unusable."""
        if not isinstance(values, UnusableColumn) and (
            problem := self._check_labels(name, category_labels(given))
        ):
            values = UnusableColumn(name, problem)
        if self._labels.get(name) is not None and not self._may_code(name):
            values = UnusableColumn(name, "had no codes when the stored fit began. Start a new one")
        first = (self._first or {}).get(name)
        if isinstance(first, Placeholder):
            return first
        if first is None:
            return (
                Placeholder(name, values.reason) if isinstance(values, UnusableColumn) else values
            )
        if not self._may_use(name) and (
            isinstance(values, UnusableColumn) or _row_type(values) != first
        ):
            return np.zeros((rows, *first[1]), first[0])  # nothing can read them
        if isinstance(values, UnusableColumn):
            raise values.error()
        return values

    def _check_labels(self, name: str, labels: list[object] | None) -> str | None:
        """Record a column's labels. Return the problem if a code has changed its meaning."""
        known = self._labels.setdefault(name, labels)
        if known is None or labels is None:
            is_same = known is labels
        else:
            is_same = known[: len(labels)] == labels[: len(known)]
            self._labels[name] = max(known, labels, key=len) if is_same else known
        if is_same:
            return None
        now, before = (
            "plain numbers" if x is None else f"the categories {format_names(map(str, x))}"
            for x in (labels, known)
        )
        return (
            f"has {now} in one batch and {before} in an earlier one, so its codes would change "
            "their meaning. Give every batch the same categories, in the same order"
        )


def count_rows(batch: object) -> int:
    """Count a batch's rows without converting it. Return 0 if it will be refused."""
    if isinstance(batch, Mapping) and not is_table(batch):
        batch = tuple(batch.values())
    first = next(iter(batch), ()) if isinstance(batch, tuple | list) else batch
    if hasattr(first, "shape"):
        return int(first.shape[0]) if len(first.shape) else 0
    return len(first) if isinstance(first, Sized) else 0


def _encode_text(values: object, name: str) -> object:
    if isinstance(values, list | tuple) and values and isinstance(values[0], str):
        values = np.array(values, object)
    return encode_text(values, name) if count_rows((values,)) else values


def _indexable(values: Any, name: str) -> RowSource | UnusableColumn:
    """Return a column that can be indexed by rows. Data on disk stays there."""
    if isinstance(values, UnusableColumn) or hasattr(values, "todense"):
        return convert_column(values, name)
    if isinstance(values, jax.Array) or (is_table(values) and not isinstance(values, np.ndarray)):
        values = to_host(values)  # a frame in the place of one column is a matrix
    is_lazy = hasattr(values, "shape") and not isinstance(values, np.ndarray)
    if is_lazy and not is_column(values):
        return values
    if isinstance(values, str) or not hasattr(values, "__len__"):
        return np.asarray(values)  # `_common_length` refuses it
    return convert_column(values, name)


def _mark_if_too_wide(array: RowSource | UnusableColumn, name: str) -> RowSource | UnusableColumn:
    """Mark a column as unusable if a sample of it overflows 32 bits, as serial numbers do.

    That keeps it out of the batches. A column that the model uses is checked later, on all rows.
    """
    if isinstance(array, np.ndarray) and array.ndim:
        some = array[:: max(array.size // _SAMPLED_ROWS, 1)]
        if problem := integer_overflow_reason(some):
            return UnusableColumn(name, problem, len(array))
    return array


def column_name(path: tuple[Any, ...]) -> str:
    """Return the name that messages give to the array at this path of a batch."""
    return str(path[0].key) if hasattr(path[0], "key") else f"{_POSITION_PREFIX}{path[0].idx}"


def describe_missing(batch: PyTree) -> str:
    """Return a sentence that names the batch's columns with a NaN, or "" if there are none."""
    names = [
        column_name(path)
        for path, values in jax.tree.leaves_with_path(batch)
        if jax.dtypes.issubdtype(values.dtype, np.inexact) and np.isnan(values).any()
    ]
    if not names:
        return ""
    return (
        f"The batch has missing values (NaN) in {format_names(names)}. If the model uses them, "
        "fill them in, drop those rows, or mask them."
    )


def is_validation_error(error: Exception) -> bool:
    """Recognise NumPyro's "invalid loc parameter", and its "valid initial parameters"."""
    return "valid" in str(error)


@contextlib.contextmanager
def naming_missing_values(batch: PyTree, cast_to_float: Sequence[str]) -> Iterator[None]:
    """Add the columns' names to NumPyro's errors for a NaN in the data, which name none."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if (
            is_validation_error(error)
            and len(error.args) == 1
            and (missing := describe_missing(batch))
        ):
            error.args = (f"{error} {missing}",)
        raise
    except (TypeError, IndexError) as error:
        if not cast_to_float or "integer" not in str(error):
            raise
        raise ValueError(
            f"The model needs integers, and the column {format_names(cast_to_float)} has missing "
            "values, which only floats can hold. Fill them in, or drop those rows."
        ) from error


def _row_type(values: Any) -> Placeholder | _RowType:
    return values if isinstance(values, Placeholder) else (values.dtype, tuple(values.shape[1:]))


def _common_length(arrays: Mapping[str, RowSource | UnusableColumn]) -> int:
    shapes = [
        (len(x),) if isinstance(x, UnusableColumn) else tuple(x.shape) for x in arrays.values()
    ]
    if not shapes:
        raise ValueError("batches has no column that the model takes. Name them as its arguments.")
    if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
        raise ValueError(
            f"Every array in batches needs a first axis of the same length, but their shapes are "
            f"{shapes}. Put what has no rows in model_args or model_kwargs."
        )
    return shapes[0][0]

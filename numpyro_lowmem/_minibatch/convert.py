"""A batch or a data set, in whatever form it was given, as the arrays that the model is passed."""

import contextlib
import dataclasses
import difflib
import dis
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from typing import Any

import jax
import numpy as np
from numpyro.infer import SVI
from numpyro.infer.autoguide import AutoGuide

from .._rows.categories import storable, with_codes
from .._runtime.columns import (
    Unusable,
    column,
    gaps_as_nan,
    is_column,
    is_table,
    labels_of,
    raw_columns,
    too_wide,
)
from .._runtime.devices import to_host
from .._runtime.messages import listing, say, suggest
from .._runtime.types import Arguments, Model, PyTree

_BY_KEYWORD = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
_POSITIONAL_KINDS = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.POSITIONAL_ONLY


@dataclasses.dataclass(frozen=True, kw_only=True)
class Keywords:
    """The keywords of a model and its guide. By default, any may be passed and used."""

    named: frozenset[str] = frozenset()
    unfilled: tuple[inspect.Parameter, ...] = ()
    """The model's arguments that only a column could still fill."""
    takes_others: bool = True
    reads_others: bool = True
    """It is false for a `**unused` that the function's body never mentions."""

    @classmethod
    def of(cls, svi: SVI, call: Arguments) -> "Keywords":
        functions = [svi.model, svi.guide]
        if create_plates := getattr(svi.guide, "create_plates", None):
            functions.append(create_plates)
        try:
            own = [list(inspect.signature(f).parameters.values()) for f in functions]
            named = frozenset(name for function in functions for name in _names(function))
        except (TypeError, ValueError):  # it has no signature
            return cls()
        given = [p.name for p in own[0] if p.kind in _POSITIONAL_KINDS][: len(call.args)]
        given += [*call.kwargs, *svi.static_kwargs]
        return cls(
            named=named,
            unfilled=tuple(p for p in own[0] if p.kind in _BY_KEYWORD and p.name not in given),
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
                f"The model has no argument for the column {listing(left_out)}, and no column "
                f"fills its {listing(optional)}. If a column was meant for that, rename it. If "
                "not, drop it, or pass the None in model_kwargs."
            )
        say(f"fit leaves out {listing(left_out)}, for which the model has no argument.")


def _names(function: Model | None) -> Iterator[str]:
    """Those of a function and of what it wraps, since a decorator may take some for itself."""
    while function is not None:
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        yield from (p.name for p in parameters if p.kind in _BY_KEYWORD)
        function = getattr(function, "__wrapped__", None)


def _reads_others(function: Any) -> bool:
    """Whether it may look at its `**kwargs`."""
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


_SAMPLED_ROWS = 4096
# What an array in a tuple is called, before its position.
_BY_POSITION = "#"


@jax.tree_util.register_pytree_node_class
class Placeholder(Unusable):
    """An unusable column in a batch. It is a pytree without leaves, so nothing of it is copied."""

    def __len__(self) -> int:
        raise self.error()  # one placeholder serves batches of every size

    def tree_flatten(self) -> tuple[tuple[()], tuple[str, str]]:
        return (), (self.name, self.reason)

    @classmethod
    def tree_unflatten(cls, fixed: tuple[str, str], _: object) -> "Placeholder":
        return cls(*fixed)


class Converter:
    """Converts the batches of one fit. The first decides what each column is."""

    def __init__(self, keywords: Keywords, may_code: Callable[[str], bool]) -> None:
        """`may_code` says whether a column's labels may become codes."""
        self._keywords, self._may_code = keywords, may_code
        self._first: dict[str, Any] | None = None
        self._labels: dict[str, list[Any] | None] = {}
        self.floated: list[str] = []
        """The columns of integers that the model gets as floats, since some are missing."""

    @property
    def categories(self) -> dict[str, list[str]]:
        """The labels so far of each coded column that the model may use, by its argument."""
        free = enumerate(self._keywords.unfilled)
        arguments = {f"{_BY_POSITION}{number}": parameter.name for number, parameter in free}
        return {
            arguments.get(name, str(name)): storable(labels)
            for name, labels in self._labels.copy().items()
            if labels is not None and self._may_use(name) and self._may_code(name)
        }

    def convert(self, data: Any, is_whole: bool = False) -> tuple[PyTree, int]:
        """A dict or a tuple of arrays, none of them loaded, and their number of rows.

        Text gets codes only if the data `is_whole`, since they follow from all its labels.
        """
        if is_table(data):
            given = raw_columns(data)
            if not len(data):  # its columns may be of any type
                return {}, 0
            if self._first is None:
                self._keywords.check(given)
            given = {name: x for name, x in given.items() if self._keywords.takes(name)}
        elif isinstance(data, Mapping):
            given = dict(data)
        else:
            parts = data if isinstance(data, tuple | list) else (data,)
            given = {f"{_BY_POSITION}{number}": x for number, x in enumerate(parts)}
        if is_whole:
            given |= {name: _coded(x, name) for name, x in given.items() if self._may_use(name)}
        arrays = {name: self._with_gaps(name, x, _indexable(x, name)) for name, x in given.items()}
        arrays = {name: _if_narrow(values, name) for name, values in arrays.items()}
        rows = _rows(arrays)
        if rows:
            arrays = {n: self._like_the_first(n, x, given[n], rows) for n, x in arrays.items()}
            if all(isinstance(values, Placeholder) for values in arrays.values()):
                raise next(iter(arrays.values())).error()
            if self._first is None:
                self._first = {name: _kind(values) for name, values in arrays.items()}
        is_named = is_table(data) or isinstance(data, Mapping)
        return arrays if is_named else tuple(arrays.values()), rows

    def _may_use(self, name: str) -> bool:
        return str(name).startswith(_BY_POSITION) or self._keywords.may_use(name)

    def _with_gaps(self, name: str, given: Any, values: Any) -> Any:
        if self._first is not None and name not in self.floated:
            return values
        if (floats := gaps_as_nan(given, values)) is None:
            is_whole = name in self.floated and isinstance(values, np.ndarray)
            return values.astype(float) if is_whole else values
        if name not in self.floated:
            self.floated.append(name)
            if self._keywords.may_use(name):
                say(f"{name!r} has missing values, so the model gets floats, with NaN for those.")
        return floats

    def _like_the_first(self, name: str, values: Any, given: Any, rows: int) -> Any:
        if not isinstance(values, Unusable) and (fault := self._recoded(name, labels_of(given))):
            values = Unusable(name, fault)
        if self._labels.get(name) is not None and not self._may_code(name):
            values = Unusable(name, "had no codes when the stored fit began. Start a new one")
        first = (self._first or {}).get(name)
        if isinstance(first, Placeholder):
            return first
        is_unusable = isinstance(values, Unusable)
        if first is None:
            return Placeholder(name, values.reason) if is_unusable else values
        if not self._may_use(name) and (is_unusable or _kind(values) != first):
            return np.zeros((rows, *first[1]), first[0])  # nothing can read them
        if is_unusable:
            raise values.error()
        return values

    def _recoded(self, name: str, labels: list[Any] | None) -> str | None:
        """The fault, if a code means something else than in an earlier batch."""
        known = self._labels.setdefault(name, labels)
        if known is None or labels is None:
            is_same = known is labels
        else:
            is_same = known[: len(labels)] == labels[: len(known)]
            self._labels[name] = max(known, labels, key=len) if is_same else known
        if is_same:
            return None
        now, before = (
            "plain numbers" if x is None else f"the categories {listing(map(str, x))}"
            for x in (labels, known)
        )
        return (
            f"has {now} in one batch and {before} in an earlier one, so its codes would change "
            "their meaning. Give every batch the same categories, in the same order"
        )


def rows_in(batch: Any) -> int:
    """The rows of a batch, without converting it. 0 for one that `Converter` will refuse."""
    if isinstance(batch, Mapping) and not is_table(batch):
        batch = tuple(batch.values())
    first = next(iter(batch), ()) if isinstance(batch, tuple | list) else batch
    if hasattr(first, "shape"):
        return int(first.shape[0]) if len(first.shape) else 0
    return len(first) if isinstance(first, Sized) else 0


def _coded(values: Any, name: str) -> Any:
    if isinstance(values, list | tuple) and values and isinstance(values[0], str):
        values = np.array(values, object)
    return with_codes(values, name) if rows_in((values,)) else values


def _indexable(values: Any, name: str) -> Any:
    """An array that can be indexed by rows, or an `Unusable`. What is on disk stays there."""
    if isinstance(values, Unusable) or hasattr(values, "todense"):
        return column(values, name)
    if isinstance(values, jax.Array) or (is_table(values) and not isinstance(values, np.ndarray)):
        values = to_host(values)  # a frame in the place of one column is a matrix
    is_lazy = hasattr(values, "shape") and not isinstance(values, np.ndarray)
    if is_lazy and not is_column(values):
        return values
    if isinstance(values, str) or not hasattr(values, "__len__"):
        return np.asarray(values)  # `_rows` refuses it
    return column(values, name)


def _if_narrow(array: Any, name: str) -> Any:
    """Spare the batches a column such as serial numbers. One that is used is judged on all rows."""
    if isinstance(array, np.ndarray) and array.ndim:
        some = array[:: max(array.size // _SAMPLED_ROWS, 1)]
        if fault := too_wide(some):
            return Unusable(name, fault, len(array))
    return array


def name_of(path: tuple[Any, ...]) -> str:
    """What messages call the array at this path of a batch."""
    return str(path[0].key) if hasattr(path[0], "key") else f"{_BY_POSITION}{path[0].idx}"


def gaps_in(batch: PyTree) -> str:
    """A sentence that names the batch's columns with a NaN, or nothing."""
    names = [
        name_of(path)
        for path, values in jax.tree.leaves_with_path(batch)
        if jax.dtypes.issubdtype(values.dtype, np.inexact) and np.isnan(values).any()
    ]
    if not names:
        return ""
    return (
        f"The batch has missing values (NaN) in {listing(names)}. If the model uses them, fill "
        "them in, drop those rows, or mask them."
    )


def is_of_values(error: Exception) -> bool:
    """Whether it is NumPyro's "invalid loc parameter", or its "valid initial parameters"."""
    return "valid" in str(error)


@contextlib.contextmanager
def naming_gaps(batch: PyTree, floated: Sequence[str]) -> Iterator[None]:
    """NumPyro's errors for a NaN in the data name no column, so this adds the names."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if is_of_values(error) and len(error.args) == 1 and (gaps := gaps_in(batch)):
            error.args = (f"{error} {gaps}",)
        raise
    except (TypeError, IndexError) as error:
        if not floated or "integer" not in str(error):
            raise
        raise ValueError(
            f"The model needs integers, and the column {listing(floated)} has missing values, "
            "which only floats can hold. Fill them in, or drop those rows."
        ) from error


def _kind(values: Any) -> Any:
    return values if isinstance(values, Placeholder) else (values.dtype, tuple(values.shape[1:]))


def _rows(arrays: Mapping[str, Any]) -> int:
    shapes = [(len(x),) if isinstance(x, Unusable) else tuple(x.shape) for x in arrays.values()]
    if not shapes:
        raise ValueError("batches has no column that the model takes. Name them as its arguments.")
    if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
        raise ValueError(
            f"Every array in batches needs a first axis of the same length, but their shapes are "
            f"{shapes}. Put what has no rows in model_args or model_kwargs."
        )
    return shapes[0][0]

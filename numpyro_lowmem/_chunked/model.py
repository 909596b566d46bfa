"""`chunked`, and the model that it returns."""

import contextlib
import contextvars
import functools
import inspect
import pickle
import sys
from collections.abc import Iterable
from typing import Any

import cloudpickle
import jax
import numpy as np
from numpyro.primitives import Messenger

from .. import _upstream
from .._pickles import stable
from .._runtime.options import whole_number
from .._runtime.stored_arrays import is_stored
from .._runtime.types import Arguments, Model, SiteMessage
from .._tiling.streaming import placeholder, streamed
from .._tiling.transform import Tiling
from .._tracing.model_trace import is_unchunked
from .._tracing.references import largest_size
from .arguments import Lookup, StoredColumns, check_names, row_counts
from .bad_rows import ParameterWatch, naming_rows
from .recording import recorded

_MOST_LEFT_TO_NUMPY = 2**17

declared_rows: contextvars.ContextVar[set[int]] = contextvars.ContextVar("declared_rows")
"""Where a model that runs `unchunked` notes its numbers of rows, for whoever cuts the trace."""


@stable
def chunked(
    model: Model, rows: str | Iterable[str] | None = None, size: int | None = None
) -> Model:
    """The same model, computed a chunk of rows at a time, so that a step takes little memory.

    It has the signature, the sites and the log density of `model`, and goes wherever that does. It
    is exact for any model: the model is traced on its own arguments, and that program is cut. An
    operation that needs all the rows, such as a sort, is computed whole.

    :param model: a NumPyro model or a guide, or a `potential_fn`.
    :param rows: the names of arguments whose first axis runs over the rows. By default the rows are
        the longest axis of the data.
    :param size: the rows in a chunk. By default it follows from the shapes and the kind of device.
    :return: a NumPyro model. It does not load memory maps, or TensorStore, Zarr or HDF5 arrays.
    :raises ValueError: if `rows` does not name arguments of the model.
    :raises TypeError: if `model` is not a function.
    """
    return Chunked(model, rows, size)


@stable
class Chunked:
    """What `chunked` returns."""

    model: Model
    traces_files = True

    def __init__(self, model: Model, rows: str | Iterable[str] | None, size: int | None) -> None:
        if not callable(model):
            raise TypeError(f"chunked takes the model itself, not {type(model).__name__}.")
        is_one = isinstance(rows, str) or not isinstance(rows, Iterable)
        names: Any = () if rows is None else (rows,) if is_one else tuple(rows)
        if not all(isinstance(name, str) for name in names):
            raise ValueError(
                "rows must name the arguments whose first axis runs over the rows, as in "
                'chunked(model, rows=("x", "y")), or be left out.'
            )
        if isinstance(model, Chunked):
            model = model.model
        check_names(model, names)
        functools.update_wrapper(self, model, updated=())
        self.model, self.rows = model, tuple(dict.fromkeys(names))
        self.size = None if size is None else whole_number(size, "size")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Arguments(args, kwargs)
        counts = row_counts(self.model, call, self.rows)
        stored = StoredColumns(self.model, call, self.rows, self.traces_files)
        columns: dict[int, tuple[Any, Any]] = {}

        def run() -> Any:
            arrays = list(map(placeholder, stored.columns.values()))
            pairs = zip(arrays, stored.columns.values(), strict=True)
            columns.update((id(array), (array, column)) for array, column in pairs)
            given = stored.call_with(arrays)
            with stored.naming(), _DrawsInJax(self.model, call):
                return self.model(*given.args, **given.kwargs)

        def give_columns(sites: list[SiteMessage]) -> None:
            """An observed memory map stands for itself in a trace, and is not loaded."""
            for site in sites:
                array, column = columns.get(id(site["value"]), (None, None))
                if isinstance(column, np.ndarray) and column.dtype == array.dtype:
                    site["value"] = column

        stored.require_narrowable()
        if is_unchunked():
            declared_rows.get(set()).update(counts)
            return run()
        watch = ParameterWatch()
        roots = self.model, call, watch, *_upstream.active_handlers()
        # Under a transformation NumPyro validates nothing either.
        with naming_rows(self, call), contextlib.nullcontext() if _upstream.is_tracing() else watch:
            result = recorded(run, roots, Tiling(counts, self.size), tidy=give_columns)
        watch.require_valid()
        return result

    def __reduce__(self) -> Any:
        """After `model = chunked(model, ...)`, `pickle` cannot find the function by its name."""
        function = inspect.unwrap(self.model)
        module = sys.modules.get(getattr(function, "__module__", None) or "")
        if getattr(module, getattr(function, "__qualname__", ""), function) is function:
            return Chunked, (self.model, self.rows, self.size)
        return pickle.loads, (cloudpickle.dumps(_Parts(self)),)

    def __repr__(self) -> str:
        return f"chunked({self.model!r}, rows={self.rows!r}, size={self.size!r})"


class _DrawsInJax(Messenger):
    """With a draw in NumPy, `x @ weights` would be NumPy's work on all rows, which no trace sees.

    With little data it stays in NumPy, so that the result has stock's last digits.
    """

    def __init__(self, model: Model, call: Arguments) -> None:
        super().__init__()
        self._roots = model, call
        self._open: set[int] = set()
        """The messages that have left the model without a value."""

    @functools.cached_property
    def _has_much_data(self) -> bool:
        return largest_size(*self._roots) > _MOST_LEFT_TO_NUMPY

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] in ("sample", "param") and msg["value"] is None:
            self._open.add(id(msg))

    def postprocess_message(self, msg: SiteMessage) -> None:
        is_given = id(msg) in self._open
        self._open.discard(id(msg))
        if is_given and isinstance(value := msg["value"], np.ndarray) and value.ndim:
            msg["value"] = jax.numpy.asarray(value) if self._has_much_data else Lookup.of(value)


@stable
class Unasked(Chunked):
    """A model that a driver has chunked."""

    def __init__(self, model: Model, traces_files: bool) -> None:
        super().__init__(model, None, None)
        self.traces_files = traces_files

    def __reduce__(self) -> Any:
        return Unasked, (self.model, self.traces_files)


def as_given(model: Any) -> Any:
    """The user's own model, for what is known by its identity."""
    return model.model if isinstance(model, Unasked) else model


class _Parts:
    """Pickles as a chunked model, with its function left to the pickler."""

    def __init__(self, chunked: Chunked) -> None:
        self._parts = chunked.model, chunked.rows, chunked.size

    def __reduce__(self) -> Any:
        return Chunked, self._parts


def has_streamed_rows(call: Arguments) -> bool:
    """Whether a chunked model leaves some arrays of the call where they are."""
    return any(streamed(jax.tree.leaves(call, is_leaf=is_stored)))

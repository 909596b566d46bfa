"""`chunked`, and the class of the model that it returns."""

import contextlib
import contextvars
import functools
import inspect
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from .. import _upstream
from .._pickles import stable
from .._runtime.options import check_count
from .._runtime.stored_arrays import RowSource, is_stored
from .._runtime.types import Arguments, Model, SiteMessage
from .._tiling.streaming import placeholder, streamed
from .._tiling.transform import Tiling
from .._tracing.model_trace import is_unchunked, unchunked
from .._tracing.references import largest_size
from .arguments import LookupTable, StoredColumns, check_row_names, row_counts
from .bad_rows import ParameterValidator, explaining_invalid_parameters
from .recording import call_in_chunks

# With a larger array in the data, draws that are given in NumPy are moved to JAX.
_MAX_NUMPY_SIZE = 2**17

_collected_rows: contextvars.ContextVar[set[int]] = contextvars.ContextVar("collected_rows")


@stable
def chunked(
    model: Model, rows: str | Iterable[str] | None = None, size: int | None = None
) -> Model:
    """Wrap a model so that it is computed a chunk of rows at a time, and takes little memory.

    The result has the signature, the sites and the log density of `model`, and can be used in its
    place. It is exact for any model: the model is traced on its own arguments, and that program is
    cut. An operation that needs all the rows, such as a sort, is computed whole.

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
    """A model that is computed in chunks of rows. `chunked` makes it."""

    model: Model
    traces_files = True

    def __init__(self, model: Model, rows: str | Iterable[str] | None, size: int | None) -> None:
        if not callable(model):
            raise TypeError(f"chunked takes the model itself, not {type(model).__name__}.")
        if isinstance(rows, str) or not isinstance(rows, Iterable):
            rows = () if rows is None else (rows,)
        names = tuple(rows)
        if not all(isinstance(name, str) for name in names):
            raise ValueError(
                "rows must name the arguments whose first axis runs over the rows, as in "
                'chunked(model, rows=("x", "y")), or be left out.'
            )
        if isinstance(model, Chunked):
            model = model.model
        check_row_names(model, names)
        functools.update_wrapper(self, model, updated=())
        self.model, self.rows = model, tuple(dict.fromkeys(names))
        self.size = None if size is None else check_count(size, "size")

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        call = Arguments(args, kwargs)
        counts = row_counts(self.model, call, self.rows)
        stored = StoredColumns(self.model, call, self.rows, self.traces_files)
        placeholders: dict[int, tuple[jax.Array, RowSource]] = {}

        def run() -> object:
            arrays = list(map(placeholder, stored.columns.values()))
            pairs = zip(arrays, stored.columns.values(), strict=True)
            placeholders.update((id(array), (array, column)) for array, column in pairs)
            given = stored.call_with(arrays)
            with stored.explaining_errors(), _DrawsInJax(self.model, call):
                return self.model(*given.args, **given.kwargs)

        def restore_memory_maps(sites: list[SiteMessage]) -> None:
            """Put an observed memory map back in its site, so that it is not loaded."""
            for site in sites:
                if id(site["value"]) in placeholders:
                    array, column = placeholders[id(site["value"])]
                    if isinstance(column, np.ndarray) and column.dtype == array.dtype:
                        site["value"] = column

        stored.require_narrowable()
        if is_unchunked():
            _collected_rows.get(set()).update(counts)
            return run()
        watch = ParameterValidator()
        roots = self.model, call, watch, *_upstream.active_handlers()
        # Under a transformation NumPyro validates nothing either.
        with (
            explaining_invalid_parameters(self, call),
            contextlib.nullcontext() if _upstream.is_tracing() else watch,
        ):
            result = call_in_chunks(run, roots, Tiling(counts, self.size), restore_memory_maps)
        watch.require_valid()
        return result

    def __reduce__(self) -> tuple[Callable[..., Model], tuple[object, ...]]:
        """After `model = chunked(model, ...)`, `pickle` cannot find the function by its name."""
        function = inspect.unwrap(self.model)
        module = sys.modules.get(getattr(function, "__module__", None) or "")
        if getattr(module, getattr(function, "__qualname__", ""), function) is function:
            return Chunked, (self.model, self.rows, self.size)
        return pickle.loads, (cloudpickle.dumps(_PlainReduce(self)),)

    def __repr__(self) -> str:
        return f"chunked({self.model!r}, rows={self.rows!r}, size={self.size!r})"


@stable
class AutoChunked(Chunked):
    """A model that a driver has chunked without being asked."""

    def __init__(self, model: Model, traces_files: bool) -> None:
        super().__init__(model, None, None)
        self.traces_files = traces_files

    def __reduce__(self) -> tuple[Callable[..., Model], tuple[object, ...]]:
        return AutoChunked, (self.model, self.traces_files)


def unwrap_model(model: Model | None) -> Model | None:
    """Undo a driver's chunking, for callers that recognise the user's model by its identity."""
    return model.model if isinstance(model, AutoChunked) else model


def has_streamed_rows(call: Arguments) -> bool:
    """Return whether a chunked model would stream any array of the call."""
    return any(streamed(jax.tree.leaves(call, is_leaf=is_stored)))


@contextlib.contextmanager
def collecting_rows(counts: set[int]) -> Iterator[None]:
    """Run chunked models `unchunked`, and add the lengths that their `rows` name to `counts`."""
    token = _collected_rows.set(counts)
    try:
        with unchunked():
            yield
    finally:
        _collected_rows.reset(token)


class _DrawsInJax(Messenger):
    """Moves substituted NumPy draws to JAX, or `x @ weights` would run untraced on all the rows.

    With little data they stay in NumPy, so that the result has stock's last digits.
    """

    def __init__(self, model: Model, call: Arguments) -> None:
        super().__init__()
        self._roots = model, call
        self._pending: set[int] = set()
        """The ids of the messages that left the model without a value."""

    @functools.cached_property
    def _has_much_data(self) -> bool:
        return largest_size(*self._roots) > _MAX_NUMPY_SIZE

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] in ("sample", "param") and msg["value"] is None:
            self._pending.add(id(msg))

    def postprocess_message(self, msg: SiteMessage) -> None:
        is_substituted = id(msg) in self._pending
        self._pending.discard(id(msg))
        if is_substituted and isinstance(value := msg["value"], np.ndarray) and value.ndim:
            msg["value"] = jnp.asarray(value) if self._has_much_data else LookupTable.wrap(value)


class _PlainReduce:
    """Pickles as a `Chunked`, without the detour through `cloudpickle`, which would recurse."""

    def __init__(self, chunked: Chunked) -> None:
        self._arguments = chunked.model, chunked.rows, chunked.size

    def __reduce__(self) -> tuple[Callable[..., Model], tuple[object, ...]]:
        return Chunked, self._arguments

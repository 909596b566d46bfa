"""`chunked`, and the model that it returns."""

import functools
import inspect
import pickle
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import cloudpickle
import jax
import numpy as np
from numpyro.primitives import Messenger

from .._pickles import stable
from .._runtime.sizes import MiB, whole_number
from .._runtime.stored_arrays import is_stored
from .._runtime.types import Arguments, Model
from .._tracing.compiling import ProgramCache
from .._tracing.unchunked import is_unchunked, placeholder
from .passes import Passes
from .plan import Plan, planned
from .reading import streamed
from .record import SiteRecord
from .relay import relayed
from .rows import RowCall, check_names
from .setting import Setting
from .sizing import chunk_size

_PROGRAMS_KEPT = 32
# NumPy may copy this much while a fingerprint is traced. Stored fingerprints depend on the number.
_MOST_WHOLE_BYTES = 8 * MiB
_caches: weakref.WeakKeyDictionary["Chunked", ProgramCache[Any]] = weakref.WeakKeyDictionary()


@stable
def chunked(model: Model, rows: str | Iterable[str] = (), size: int | None = None) -> Model:
    """The same model, computed a chunk of rows at a time, so that a step takes little memory.

    It has the signature, the sites and the log density of `model`, and goes wherever that does. A
    model in which one row depends on another is refused when it is first called.

    :param model: a NumPyro model whose rows are independent, given its latents.
    :param rows: the names of the arguments whose first axis runs over the rows. Each is an array, a
        dict or a tuple of arrays, or a table. Memory maps and TensorStore arrays are not loaded.
    :param size: the rows in a chunk. By default it follows from the shapes and the kind of device.
    :return: a NumPyro model.
    :raises ValueError: if `rows` does not name arguments of the model. The result raises it when it
        is first called, if the rows are coupled.
    :raises TypeError: if `model` is not a function.
    """
    return Chunked(model, rows, size)


@stable
class Chunked:
    """What `chunked` returns."""

    model: Model

    def __init__(self, model: Model, rows: str | Iterable[str], size: int | None) -> None:
        if not callable(model):
            raise TypeError(f"chunked takes the model itself, not {type(model).__name__}.")
        names = (rows,) if isinstance(rows, str) or not isinstance(rows, Iterable) else tuple(rows)
        if not names or not all(isinstance(name, str) for name in names):
            raise ValueError(
                "rows must name the arguments whose first axis runs over the rows, as in "
                'chunked(model, rows=("x", "y")).'
            )
        if isinstance(model, Chunked):
            model = model.model
        check_names(model, names)
        functools.update_wrapper(self, model, updated=())
        self.model, self.rows = model, tuple(dict.fromkeys(names))
        self.size = None if size is None else whole_number(size, "size")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Arguments(args, kwargs)
        return self._whole(call) if is_unchunked() else self.on(self.rows_of(call))

    def _whole(self, call: Arguments) -> Any:
        """Run the model on all its rows at once, for a fingerprint. It loads no large column."""
        rows = self.rows_of(call)
        on_host = [column for column in rows.columns if not isinstance(column, jax.Array)]
        if not any(map(is_stored, on_host)) and sum(x.nbytes for x in on_host) <= _MOST_WHOLE_BYTES:
            return self.model(*call.args, **call.kwargs)
        pairs = zip(rows.columns, rows.shapes(rows.count), strict=True)
        columns = [x if isinstance(x, jax.Array) else placeholder(x, shape) for x, shape in pairs]
        return self.plan(rows)[0].run(columns)

    def rows_of(self, call: Arguments) -> RowCall:
        return RowCall(self.model, self.rows, call)

    def on(self, rows: RowCall) -> Any:
        """Run the model."""
        setting, plan = self.plan(rows)
        return relayed(SiteRecord(setting, plan, self._passes(rows, plan)))

    def plan(self, rows: RowCall) -> tuple[Setting, Plan]:
        setting = Setting.here(self.model, rows)
        return planned(setting, self._cache, lambda plan: self._passes(rows, plan).lengths)

    def _passes(self, rows: RowCall, plan: Plan) -> Passes:
        return Passes(rows, chunk_size(plan, self.size), self._cache)

    @property
    def _cache(self) -> ProgramCache[Any]:
        return _caches.setdefault(self, ProgramCache(_PROGRAMS_KEPT))

    def __reduce__(self) -> Any:
        """After `model = chunked(model, ...)`, `pickle` cannot find the function by its name."""
        function = inspect.unwrap(self.model)
        module = sys.modules.get(getattr(function, "__module__", None) or "")
        if getattr(module, getattr(function, "__qualname__", ""), function) is function:
            return Chunked, (self.model, self.rows, self.size)
        return pickle.loads, (cloudpickle.dumps(_Parts(self)),)

    def __repr__(self) -> str:
        return f"chunked({self.model!r}, rows={self.rows!r}, size={self.size!r})"


class _Parts:
    """Pickles as a chunked model, with its function left to the pickler."""

    def __init__(self, chunked: Chunked) -> None:
        self._parts = chunked.model, chunked.rows, chunked.size

    def __reduce__(self) -> Any:
        return Chunked, self._parts


def chunked_in(model: Any) -> Chunked | None:
    """The chunked model inside any handlers and partial applications."""
    while isinstance(model, Messenger | functools.partial):
        model = model.fn if isinstance(model, Messenger) else model.func
    return model if isinstance(model, Chunked) else None


def streams_rows(model: Any, call: Arguments) -> bool:
    """Whether some arrays of the call are to stay where they are, and not to be handed to JAX."""
    inner = chunked_in(model)
    leaves = jax.tree.leaves(call, is_leaf=is_stored) if inner else ()
    return any(streamed([x for x in leaves if isinstance(x, np.ndarray) or is_stored(x)]))

"""Sites that are computed from the stored draws when read, and the model call that they need."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import inspect
import itertools
import math
import numbers
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, SupportsIndex

import jax
import numpy as np

from .._arrays.draw_array import DrawArray
from .._arrays.origin import Origin
from .._arrays.sources import Region, Source, positions, region_shape
from .._chunked.model import unwrap_model
from .._collect.output import BLOCK_BYTES
from .._map.function import DrawFunction, Samples
from .._map.map_draws import map_draws
from .._map.mapper import Mapper
from .._map.pointwise import trace_marginal_likelihood
from .._map.validation import RequireLatents, SizeCheck
from .._pickles import stable
from .._runtime.budget import Budget
from .._runtime.devices import aligned_empty, applying_options, move_to, uses_x64
from .._runtime.messages import escape_unprintable
from .._runtime.options import Options, current_options
from .._runtime.types import Arguments, Array, Device, Model, Shape
from .._store.cleanup import is_pickling_for_workers
from .._tracing import hashing
from .._tracing.compile import ProgramCache
from .._tracing.hashing import (
    closure_digests,
    describe,
    direct_references,
    global_names,
    is_array,
    is_user_code,
)
from .._tracing.jaxpr import JaxprStats, Traced
from .._tracing.model_trace import deterministic_values
from .._tracing.precision import full_matmul_precision
from .._tracing.references import code_hash

# A budget that holds this many draws is never refused as too small.
_MIN_DRAWS = 8

# By the identity of `data`: a run's `Origin` holds that very list, and nothing else of the call.
_live_calls: "weakref.WeakValueDictionary[int, ModelCall]" = weakref.WeakValueDictionary()

_MAX_DEPTH, _MAX_ITEMS = 12, 1000
# Where a wrapper keeps the function that it calls.
_WRAPPED = frozenset({"__call__", "__wrapped__", "fn", "model"})


@stable
class ComputedSource:
    """A `Source` for one site of a function of the draws. A read computes whole draws."""

    def __init__(
        self,
        site: str,
        row: Shape,
        inputs: Mapping[str, DrawArray],
        batch_shape: tuple[int, int],
        trace: Callable[[Samples], DrawFunction] | None,
        budget: Budget,
        device: Device | None = None,
    ) -> None:
        """`inputs` are grouped by chain. `trace` is `None` if the model was not given.

        A read computes on the device that the options name then, else on the one that they name
        now, else on `device`.
        """
        self._options = Options(device=current_options().device or device)
        self._mappers: dict[Device | None, Mapper] = {}
        self._site, self._inputs, self._trace, self._budget = site, inputs, trace, budget
        self._x64 = uses_x64()
        self._lock = threading.Lock()
        self.shape: tuple[int, ...] = (*batch_shape, *row.shape)
        self.dtype: np.dtype = np.dtype(row.dtype)
        rows = min(BLOCK_BYTES // 4, budget.transient_batch) // self._row_bytes()
        self.chunks: tuple[int, ...] = (1, max(min(rows, batch_shape[1]), 1), *row.shape)

    def read(self, selection: Region) -> np.ndarray:
        out = aligned_empty(region_shape(selection), self.dtype)
        draws = positions(selection[1])
        breaks = np.flatnonzero(np.diff(draws) > 1) + 1
        event: Region = selection[2:]
        if not all(isinstance(axis, slice) for axis in event):
            event = np.ix_(*map(positions, event))
        with self._computing() as device:
            for at, chain in enumerate(positions(selection[0]).tolist() if out.size else ()):
                done, base = 0, chain * self.shape[1]
                for run in np.split(draws, breaks):
                    start, stop = base + int(run[0]), base + int(run[-1]) + 1
                    for (rows,) in self._mapper(device).compute(start, stop):
                        out[at, done : done + len(rows)] = rows[(slice(None), *event)]
                        done += len(rows)
        return out

    def by_element(self) -> Source:
        """Compute all the draws once, into memory or a temporary store, and return that source.

        Reading this source by element would compute every draw again for each tile.
        """
        if self.shape[0] * self.shape[1] == 0:
            return self
        return self._materialize(self._own_budget())

    def _own_budget(self) -> Budget:
        # Held in memory, it would count against the budget of whatever asked for it.
        return self._budget.in_force().halved().at_most(16 * BLOCK_BYTES)

    def _row_bytes(self) -> int:
        return max(math.prod(self.shape[2:]) * self.dtype.itemsize, 1)

    def _materialize(self, budget: Budget) -> Source:
        with self._computing():
            mapped = map_draws(
                self._function(),
                self._samples(),
                owner=self,
                group="posterior",
                label=escape_unprintable(self._site),
                site=self._site,
                budget=budget,
            )
        return mapped.draws.table.source(0, self.shape[1])

    @contextlib.contextmanager
    def _computing(self) -> Iterator[Device | None]:
        with self._lock, jax.enable_x64(self._x64), applying_options(self._options) as device:
            yield device

    def _mapper(self, device: Device | None) -> Mapper:
        """Return the compiled function for a device. Only the latest device's is cached."""
        if device not in self._mappers:
            function, rows = self._function().only_site(self._site), self._samples().rows()
            mapper = Mapper(
                function, rows, budget=self._budget, cache=ProgramCache(), device=device
            )
            mapper.fit(self.chunks[1])
            self._mappers = {device: mapper}
        return self._mappers[device]

    def _samples(self) -> Samples:
        return Samples.of(self._inputs, 2, self.shape[:2])

    def _function(self) -> DrawFunction:
        if self._trace is None:
            raise ValueError(
                f"{self._site!r} is not stored, but recomputed from the latents, which needs the "
                "model and its data: open_run(path, model=model, model_args=(...), "
                "model_kwargs={...})."
            )
        return self._trace(self._samples())

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        # Whoever loads the pickle may lack the model, and would not have needed it for a site
        # that was small enough to be computed at once.
        if self._trace is None or is_pickling_for_workers() or 0 in self.shape[:2]:
            return super().__reduce_ex__(protocol)
        budget = self._own_budget().at_least(_MIN_DRAWS * self._row_bytes())
        return copy.copy, (self._materialize(budget),)

    def __getstate__(self) -> dict[str, object]:
        local = ("_lock", "_mappers", "_options")
        return {name: value for name, value in vars(self).items() if name not in local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _budget=Budget.from_pickle(state["_budget"]))
        self._lock, self._mappers, self._options = threading.Lock(), {}, Options()


@stable
@dataclasses.dataclass
class ModelCall:
    """A run's model with its arguments.

    The data belongs to the user, who may change it, or rebind a global, after the run. So
    recomputed sites are traced at once with their own copy, and anything else checks first.
    """

    model: Model
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    device: Device | None = None
    """Where to compute, unless an option says otherwise by then."""

    def __post_init__(self) -> None:
        self.data = hashing.data_digests((self.args, self.kwargs))
        self._witness = self._describe()
        self._deterministic: DrawFunction | None = None
        _live_calls[id(self.data)] = self

    @staticmethod
    def for_origin(origin: Origin | None) -> "ModelCall | None":
        """Return the call that made some draws, if their `MCMC` or `Run` still holds it."""
        return None if origin is None else _live_calls.get(id(origin.data))

    @staticmethod
    def of_model(model: Model) -> "list[ModelCall]":
        """Return the calls of this model that an `MCMC` or a `Run` still holds."""
        return [
            call
            for call in list(_live_calls.values())
            if unwrap_model(call.model) == unwrap_model(model)
        ]

    def reproduced_sites(self, draw: Mapping[str, Array]) -> list[str]:
        """Return the deterministic sites of a draw that this call reproduces from its latents."""

        def compute(draw: Mapping[str, Array]) -> dict[str, Array]:
            sites = deterministic_values(self.model, draw, self.arguments).items()
            return {n: x for n, x in sites if n in draw and np.shape(x) == np.shape(draw[n])}

        try:
            with full_matmul_precision():
                traced = Traced.of(compute, draw)
        except (TypeError, ValueError, IndexError):  # the draw has other sizes than this call
            return []
        own = traced(draw)
        return [name for name, x in own.items() if _is_close(np.asarray(draw[name]), np.asarray(x))]

    @property
    def arguments(self) -> Arguments:
        return Arguments(self.args, dict(self.kwargs))

    def changes(self) -> list[str]:
        """Return the names of the arrays and arguments that have changed since the run."""
        now = self._describe()
        return [name for name, was in self._witness.items() if now.get(name) != was]

    def require_unchanged(self) -> None:
        if changed := self.changes():
            raise ValueError(
                f"The model's data has changed since the run ({', '.join(changed[:5])}), so what "
                "is computed from it would not be the run's. Restore it, or give the original to "
                "open_run(path, model=..., model_args=...)."
            )

    def trace_deterministic(self, samples: Samples) -> DrawFunction:
        """Trace the deterministic sites as a function of the latents. The result is cached."""
        if self._deterministic is None:
            self.require_unchanged()
            with applying_options(Options(device=self.device)) as device, full_matmul_precision():
                call, model = move_to(self.arguments, device), SizeCheck(self.model, samples.shapes)
                is_wide = samples.origin is not None and samples.origin.in_float64
                traced = samples.trace(lambda z: deterministic_values(model, z, call), is_wide)
                self._deterministic = traced.with_own_constants()
        elif JaxprStats(*(stage.jaxpr for stage in self._deterministic.stages)).streamed:
            self.require_unchanged()  # streamed columns are not copied
        return self._deterministic

    def trace_likelihood(self, samples: Samples) -> DrawFunction:
        """Trace the pointwise log-likelihood as a function of the latents."""
        self.require_unchanged()
        checked = RequireLatents(self.model, samples, redraw=None)
        with applying_options(Options(device=self.device)) as device:
            call = move_to(self.arguments, device)
            return trace_marginal_likelihood(checked, samples, call).with_own_constants()

    def _describe(self) -> dict[str, str]:
        return {
            **hashing.closure_digests(self.model),
            **hashing.describe(self.args, "args"),
            **hashing.describe(self.kwargs, "kwargs"),
        }

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_deterministic": None, "device": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        _live_calls[id(self.data)] = self


def _is_close(stored: np.ndarray, own: np.ndarray) -> bool:
    """Compare up to rounding, which in a sum scales with its largest term."""
    largest = float(np.abs(own).max(initial=0, where=np.isfinite(own)))
    return bool(np.allclose(stored, own, 0, 1e-5 * largest, equal_nan=True))


def model_digest(model: Model | None, call: Arguments) -> str:
    """Hash a model or a potential, its arguments, and the arrays and numbers that it reaches.

    The model is not run, so this is quick enough for every run. Unlike a fingerprint, it tells two
    spellings of one model apart.
    """
    model = unwrap_model(model)
    arguments: object = call
    with contextlib.suppress(TypeError, ValueError):  # there may be no signature to name them by
        bound = inspect.signature(model).bind(*call.args, **call.kwargs)  # type: ignore[arg-type]
        bound.apply_defaults()
        arguments = dict(bound.arguments)
    data = sorted({**closure_digests(model), **describe(arguments, "")}.items())
    code = list(_CodeWalker().parts((model, arguments)))
    return hashlib.sha256(ascii([data, code]).encode()).hexdigest()[:16]


class _CodeWalker:
    """Finds the user's code and the plain values that it can read. Arrays are left out."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self._names = set(_WRAPPED)
        """Of an object's attributes only those that the code names count: others may be clocks."""

    def parts(self, value: object, depth: int = 0) -> Iterator[object]:
        if value is None or isinstance(value, str | numbers.Number):
            yield value
        elif isinstance(value, type):
            yield value.__qualname__
        elif depth < _MAX_DEPTH and not (is_array(value) or isinstance(value, ModuleType)):
            if id(value) in self._seen and not isinstance(value, tuple):  # Python shares those
                return
            self._seen[id(value)] = value
            for inner in itertools.islice(self._children(value), _MAX_ITEMS):
                yield from self.parts(inner, depth + 1)

    def _children(self, value: object) -> Iterator[object]:
        is_numpyros = type(value).__module__.startswith("numpyro.")
        if isinstance(value, dict):
            yield from (value[key] for key in sorted(value, key=str))
        elif isinstance(value, list | tuple):
            yield from value
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, FunctionType):
            if not is_user_code(value.__code__.co_filename):
                yield from (value.__qualname__, vars(value).get("__wrapped__"))
                return
            self._names.update(global_names(value.__code__))
            yield code_hash(value.__code__)
            yield from (inner for _, inner in direct_references(value))
        elif not isinstance(value, Mapping):  # reading a lazy mapping's values would load them
            yield type(value)
            own = getattr(value, "__dict__", {})
            methods = {n: x for n, x in vars(type(value)).items() if isinstance(x, FunctionType)}
            for found in (methods, own):
                is_wanted = is_numpyros and found is own
                yield from (found[n] for n in sorted(found) if is_wanted or n in self._names)

"""Estimating a call's memory from abstract traces, and advising on a call that does not fit.

`MemoryEstimator` traces the functions that the call will run, so that the call can be refused
before it allocates anything. `MemoryAdvisor` words the cause and the remedy. Each driver's
`memory.py` supplies its start, the arithmetic of its step, and its own remedies.
"""

import contextlib
import dataclasses
import functools
import inspect
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax

from .. import _upstream
from .._chunked.model import Chunked
from .._runtime.budget import available_memory, checks_memory
from .._runtime.devices import device_of, free_bytes, is_accelerator, is_out_of_memory
from .._runtime.forecast import DoesNotFit, Forecast
from .._runtime.messages import log_message
from .._runtime.options import format_bytes
from .._runtime.types import Arguments, Device, Model
from .._tracing.abstract import hide_sites, trace_abstractly
from .._tracing.jaxpr import AnyJaxpr
from .._tracing.leaks import find_instances
from .._tracing.liveness import ArraySize, EagerMemory, footprint
from .._tracing.model_trace import call_once
from .._tracing.references import may_be_large, reachable

ArgumentShapes = dict[str, list[tuple[int, ...]]]
"""The shapes of the arrays in each of the model's arguments, by the argument's name."""

# A shorter axis may equal an argument's length by chance, so it is not taken for the rows.
_MIN_ROWS = 100
# An array up to this many times the size of the latents or params is attributed to them.
_STATE_MULTIPLE = 4
_DEFAULT_REMEDY = (
    "Take the rows a few at a time with numpyro_lowmem.chunked, or compute fewer chains or "
    "particles at once. `forecast` shows what a step needs."
)
_USE_CHUNKS = "numpyro_lowmem.chunked(model) takes a few at a time."
_AUTOTUNING_NOTE = (
    "Compiling for a GPU also takes a copy of each product's operands, to time it: "
    "XLA_FLAGS=--xla_gpu_autotune_level=0 turns that off."
)

Result = TypeVar("Result")

# A step rarely takes more than this many times the memory of the start. One that does is
# refused after the real start.
_STEP_OVER_START = 4


class StepBatch(NamedTuple):
    """Copies of a step that are computed at once: chains, particles or draws."""

    width: int = 1
    advice: str = ""


class MemoryEstimate(NamedTuple, Generic[Result]):
    """The result of a traced function, and the memory that it would take if run eagerly."""

    result: Result
    """Its arrays are tracers, so use only their shapes."""
    memory: EagerMemory
    device: Device | None
    """The chosen device, or else that of the data."""


class StartEstimate(NamedTuple):
    """The memory of the eager code with which a call starts, such as `init`."""

    device: Device | None
    peak_bytes: int = 0
    largest: ArraySize = ArraySize()
    state_bytes: int = 0
    """The size of the latents or the params that it makes."""
    kept_bytes: int = 0
    """An automatic guide keeps the model's first trace, and its own initial values."""


class _Untraceable(Exception):
    """Ends an estimate. The real call then goes on, or raises its own error."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryAdvisor:
    """Explains why a step is too large, from the shape of its largest array."""

    model: Model | None
    call: Arguments
    otherwise: str
    """The remedy when the cause is neither the rows nor the batch."""
    batch: StepBatch = dataclasses.field(default_factory=StepBatch)
    for_rows: str = ""
    """The driver's own remedy for many rows, offered beside `chunked`."""

    @functools.cached_property
    def chunked(self) -> Chunked | None:
        """The chunked model, if any, even inside a user's function or a Gibbs kernel."""
        return next((x for x in reachable(self.model) if isinstance(x, Chunked)), None)

    def advise_on_step(
        self, largest: ArraySize, needed: int, room: int, state_bytes: int = 0
    ) -> str:
        """Return the cause and the remedy for a step of `needed` bytes that exceeds `room`.

        :param state_bytes: the size of the latents or the params.
        """
        width, advice = self.batch
        if width > 1 and needed // width <= room:
            return f"{_describe_largest(largest)}. {advice}"
        shape = list(largest.shape)
        if width > 1 and width in shape:
            shape.remove(width)
        return f"{self._advise(largest, shape, state_bytes)} {advice * (width > 1)}".rstrip()

    def advise_on_start(self, largest: ArraySize, state_bytes: int = 0) -> str:
        """Return the cause and the remedy for a call's eager start, which has no batch."""
        return self._advise(largest, list(largest.shape), state_bytes)

    def _advise(self, largest: ArraySize, shape: list[int], state_bytes: int) -> str:
        """Advise on one copy of the step, in which the largest array has this `shape`."""
        if self.model is None or is_state_sized(largest, state_bytes):
            return self.otherwise
        shapes, long = self._argument_shapes(), [n for n in shape if n >= _MIN_ROWS]
        lengths = {own[0] for found in shapes.values() for own in found}
        rows = max(lengths.intersection(long), default=0)
        if long.count(rows) > 1:
            return f"{_describe_largest(largest)}: rows x rows. {_advise_on_square(shapes, rows)}"
        if self.chunked is not None:
            advice = (
                f"{_advise_on_chunks(self.chunked, rows, self.otherwise)} {self.for_rows}".rstrip()
            )
        elif rows:
            advice = (
                f"The step holds all {rows:,} rows at once. {_USE_CHUNKS} {self.for_rows}".rstrip()
            )
        elif len(set(long)) < len(long):
            advice = "If that is rows x rows, look for a column against a flat array. "
            advice += self.otherwise
        else:
            advice = f"An axis of it may run over rows of data. {_USE_CHUNKS} {self.otherwise}"
        return f"{_describe_largest(largest)}. {advice}"

    def _argument_shapes(self) -> ArgumentShapes:
        given = dict(zip(_positional_names(self.model), self.call.args, strict=False))
        return {name: list(_shapes_in(x)) for name, x in {**given, **self.call.kwargs}.items()}


class MemoryEstimator:
    """Traces parts of one call without allocating their arrays."""

    def __init__(
        self,
        advisor: MemoryAdvisor,
        device: Device | None,
        *,
        guide: Model | None = None,
        uses: object = None,
    ) -> None:
        """`uses` is whatever runs beside the advisor's model, such as a kernel or a loss."""
        self.advisor, self.device, self._guide = advisor, device, guide
        self._roots = advisor.model, advisor.call, guide, uses

    def forecast(self, estimate: Callable[[], Forecast]) -> Forecast | None:
        """Return the forecast that `estimate` returns or raises, or `None` if tracing fails."""
        try:
            return estimate()
        except DoesNotFit as error:
            return error.forecast
        except _Untraceable:
            return None

    def require_room(self, check: Callable[[], None], is_dense: bool = False) -> None:
        """Call `check`, which raises `DoesNotFit`, unless the model is too small to need it.

        :param is_dense: whether the call makes a matrix of latents x latents, which can be too
            large even for a small model.
        """
        if not checks_memory():
            return
        is_large = may_be_large(*self._roots)
        if is_dense and not is_large and self.advisor.model is not None:
            with hide_sites(), contextlib.suppress(Exception):  # the real call raises it again
                call_once(self.advisor.model, self.advisor.call)
        if is_large or is_dense:
            with contextlib.suppress(_Untraceable):
                check()

    def check_start(self, start: StartEstimate) -> None:
        """Raise `DoesNotFit` if a call's start cannot fit."""
        if start.peak_bytes > free_bytes(start.device):
            remedy = self.advisor.advise_on_start(start.largest, start.state_bytes)
            raise DoesNotFit.for_device(start.peak_bytes, start.device, remedy)

    def check_step(self, start: StartEstimate, forecast: Callable[[Arguments], Forecast]) -> None:
        """Raise `DoesNotFit` if the `forecast` of the step after a large start does not fit.

        After a small start, the driver checks the real step instead, which costs little.
        """
        room = free_bytes(start.device)
        if _STEP_OVER_START * start.peak_bytes * self.advisor.batch.width > room:
            require_fit(self.trace(forecast).result, room)

    def trace(self, function: Callable[[Arguments], Result]) -> MemoryEstimate[Result]:
        """Trace a function of the model's arguments, on a copy of the guide."""
        if _upstream.runs_eagerly():
            raise _Untraceable
        advisor = self.advisor
        try:
            result, memory = trace_abstractly(
                function, advisor.call, self._roots, self._guide, free_bytes(self.device)
            )
        except MemoryError as error:
            if not (wanted := ArraySize.of(error)).nbytes:  # only NumPy's error has a shape
                raise
            needed = max(wanted.nbytes, 2 * min(wanted.nbytes, available_memory()))
            raise DoesNotFit.on_host(needed, advisor.advise_on_start(wanted)) from None
        except Exception as error:  # the code needs an array's values, or has a bug
            if isinstance(error, jax.errors.UnexpectedTracerError):
                self._check_memoised(*self._roots)
            if not _is_input_error(error):
                cause = f"{type(error).__name__}: {_first_line(error)}"
                log_message(f"this call could not be sized beforehand. {cause}")
            raise _Untraceable from error
        self._check_memoised(*memory.constants)
        return MemoryEstimate(result, memory, self.device or device_of(memory.constants))

    def _check_memoised(self, *roots: object) -> None:
        """Raise if the model memoised an array that cannot fit, and so has stayed a tracer."""
        tracers: Sequence[object] = find_instances(jax.core.Tracer, *roots)
        largest = max(map(ArraySize.of, tracers), default=ArraySize())
        if largest.nbytes > free_bytes(self.device):
            remedy = (
                f"The model keeps an array of shape {largest.shape}, "
                f"{format_bytes(largest.nbytes)}, for its next call."
            )
            raise DoesNotFit.for_device(largest.nbytes, self.device, remedy) from None


def require_fit(forecast: Forecast, device_room: float = math.inf) -> None:
    """Raise `DoesNotFit` if a forecast exceeds the host's free memory or `device_room`.

    Its compilation is over by now, and so is not counted.
    """
    on_host = forecast.step_bytes + forecast.held_bytes
    if on_host > available_memory() or forecast.device_bytes > device_room:
        raise DoesNotFit(forecast)


@contextlib.contextmanager
def compiling_step(
    jaxpr: AnyJaxpr, advisor: MemoryAdvisor, device: Device | None, state_bytes: int
) -> Iterator[None]:
    """Raise `DoesNotFit` if compiling a step in this context fails because of its size.

    XLA rejects some steps outright, as when a scatter has 2**31 indices, and on a GPU it can run
    out of memory as it tunes them.
    """
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        step, room = footprint([jaxpr]), free_bytes(device)
        if step.largest.nbytes <= room and not (is_out_of_memory(error) and checks_memory()):
            raise
        remedy = advisor.advise_on_step(step.largest, step.nbytes, room, state_bytes)
        found = DoesNotFit.for_device(step.nbytes, device, remedy).forecast
        if found.fits:  # our count leaves out the compiler's own memory
            found = found.with_problems((explain_out_of_memory(error, device, remedy),))
        raise DoesNotFit(found) from None


def explain_out_of_memory(
    error: BaseException, device: Device | None, remedy: str = _DEFAULT_REMEDY
) -> str:
    """Return a message with the cause and the remedy for XLA's out-of-memory error."""
    detail = _first_line(error).rstrip(".")
    autotuning = _AUTOTUNING_NOTE if is_accelerator(device) else ""
    return f"The device ran out of memory ({detail}). {remedy} {autotuning}".rstrip()


def is_state_sized(largest: ArraySize, state_bytes: int) -> bool:
    """Return whether the latents or the params explain an array's size, whatever the data."""
    return largest.nbytes <= _STATE_MULTIPLE * state_bytes


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200]


def _describe_largest(largest: ArraySize) -> str:
    return f"Its largest array has shape {largest.shape}, {format_bytes(largest.nbytes)}"


def _advise_on_chunks(model: Chunked, rows: int, otherwise: str) -> str:
    """Advise on a chunked model. `rows` is 0 unless the largest array has all the rows."""
    if model.size is not None and model.size >= rows:
        return f"The model takes {model.size:,} rows at once: give chunked a smaller size=."
    if not rows:
        smaller = "If that is of one chunk, give chunked a smaller size=. " * bool(model.size)
        return f"{smaller}{otherwise}"
    return (
        f"The step holds all {rows:,} rows at once, even in chunks. Compute what needs them all, "
        "as a sort or a cumulative sum does, outside the model, and keep no large site. "
        "Select rows from the data, and not from results."
    )


def _advise_on_square(shapes: ArgumentShapes, rows: int) -> str:
    """Advise on an array of rows x rows, naming the arguments that may have caused it."""
    columns = [name for name, found in shapes.items() if (rows, 1) in found]
    flat = [name for name, found in shapes.items() if (rows,) in found]
    if columns and flat:
        return (
            f"A column in {columns[0]}, of shape ({rows}, 1), broadcasts against a flat array in "
            f"{flat[-1]}, of shape ({rows},). Give them the same shape, as with .ravel()."
        )
    return (
        f"Most often a column, of shape ({rows}, 1), broadcasts by mistake against a flat array, "
        f"of shape ({rows},): give them the same shape, as with .ravel(). If the matrix is meant, "
        "as in a Gaussian process, use fewer rows or a low-rank approximation."
    )


def _positional_names(model: Model | None) -> list[str]:
    """Return the model's positional parameters, looking inside handlers, which take `*args`."""
    while model is not None:
        try:
            parameters = inspect.signature(model).parameters.values()
        except (TypeError, ValueError):
            return []
        kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        if names := [parameter.name for parameter in parameters if parameter.kind in kinds]:
            return names
        inner = getattr(model, "args", ())[:1]  # a Gibbs kernel wraps its model in a `partial`
        model = getattr(model, "fn", None) or next(filter(callable, inner), None)
    return []


def _shapes_in(value: object) -> Iterator[tuple[int, ...]]:
    if isinstance(shape := getattr(value, "shape", None), tuple):
        yield from [shape] if shape else ()
    elif isinstance(value, Mapping | list | tuple) and len(value) < _MIN_ROWS:
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _shapes_in(part)


def _is_input_error(error: Exception) -> bool:
    """Return whether this package raised `error` to reject the input, as the real call will.

    The answer only suppresses a note that would precede that error. The estimate ends either way.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = str(frame.f_globals.get("__name__")).startswith("numpyro_lowmem.")
    return is_ours and isinstance(error, ValueError)

"""Sizing a call from abstract traces, so as to refuse it before it takes any memory."""

import contextlib
import dataclasses
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
from numpyro import handlers
from numpyro.infer import init_to_uniform

from .. import _upstream
from .._chunked.model import Chunked
from .._runtime.budget import available_memory, checks_memory
from .._runtime.devices import device_of, free_bytes, is_accelerator, is_out_of_memory
from .._runtime.forecast import DoesNotFit, Forecast
from .._runtime.messages import say
from .._runtime.options import format_bytes
from .._runtime.types import Arguments, Device, Model
from .._tracing.abstract import trace_abstractly, unheard
from .._tracing.jaxpr import AnyJaxpr
from .._tracing.leaks import held
from .._tracing.liveness import ArraySize, EagerMemory, footprint
from .._tracing.references import may_be_large, reachable

Shapes = dict[str, list[tuple[int, ...]]]
"""Those of the arrays in each of the model's arguments, by its name."""

# An axis that is shorter than this may have the length of an argument by chance.
_LEAST_ROWS = 100
_OVER_STATE = 4
_TAKE_LESS = (
    "Take the rows a few at a time with numpyro_lowmem.chunked, or compute fewer chains or "
    "particles at once. `forecast` shows what a step needs."
)
_USE_CHUNKS = "numpyro_lowmem.chunked(model) takes a few at a time."
_WITHOUT_TUNING = (
    "Compiling for a GPU also takes a copy of each product's operands, to time it: "
    "XLA_FLAGS=--xla_gpu_autotune_level=0 turns that off."
)


class Batch(NamedTuple):
    """Copies of a step that are computed at once: chains, particles or draws."""

    width: int = 1
    advice: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryAdvisor:
    """Finds the cause of a step's size from the shape of its largest array."""

    model: Model | None
    call: Arguments
    otherwise: str
    """The remedy where the cause is neither the rows nor the batch."""
    batch: Batch = dataclasses.field(default_factory=Batch)
    for_rows: str = ""
    """A sentence with what this driver offers for many rows, beside `chunked`."""

    @functools.cached_property
    def chunked(self) -> Chunked | None:
        """It may be inside a function of the user's, or one of a Gibbs kernel."""
        return next((x for x in reachable(self.model) if isinstance(x, Chunked)), None)

    def of_step(self, largest: ArraySize, needed: int, room: int, state_bytes: int = 0) -> str:
        """For a step that has `needed` bytes in `room`. `state_bytes` are the latents' own."""
        width, advice = self.batch
        if width > 1 and needed // width <= room:
            return f"{_described(largest)}. {advice}"
        shape = list(largest.shape)
        if width > 1 and width in shape:
            shape.remove(width)
        return f"{self._of_one(largest, shape, state_bytes)} {advice * (width > 1)}".rstrip()

    def of_start(self, largest: ArraySize, state_bytes: int = 0) -> str:
        """For the eager start of a call, which computes no batch."""
        return self._of_one(largest, list(largest.shape), state_bytes)

    def _of_one(self, largest: ArraySize, shape: list[int], state_bytes: int) -> str:
        """`shape` is that of the largest array in one copy of the step."""
        if self.model is None or is_of_state(largest, state_bytes):
            return self.otherwise
        shapes, long = self._shapes(), [n for n in shape if n >= _LEAST_ROWS]
        lengths = {own[0] for found in shapes.values() for own in found}
        rows = max(lengths.intersection(long), default=0)
        if long.count(rows) > 1:
            return f"{_described(largest)}: rows x rows. {_of_square(shapes, rows)}"
        if self.chunked is not None:
            advice = f"{_of_chunks(self.chunked, rows, self.otherwise)} {self.for_rows}".rstrip()
        elif rows:
            advice = (
                f"The step holds all {rows:,} rows at once. {_USE_CHUNKS} {self.for_rows}".rstrip()
            )
        elif len(set(long)) < len(long):
            advice = "If that is rows x rows, look for a column against a flat array. "
            advice += self.otherwise
        else:
            advice = f"An axis of it may run over rows of data. {_USE_CHUNKS} {self.otherwise}"
        return f"{_described(largest)}. {advice}"

    def _shapes(self) -> Shapes:
        given = dict(zip(_positional_names(self.model), self.call.args, strict=False))
        return {name: list(_shapes_in(x)) for name, x in {**given, **self.call.kwargs}.items()}


def of_exhaustion(error: BaseException, device: Device | None, remedy: str = _TAKE_LESS) -> str:
    """The cause and the remedy, for an error that says that XLA has run out of memory."""
    detail = str(error).strip().partition("\n")[0][:200].rstrip(".")
    tuning = _WITHOUT_TUNING if is_accelerator(device) else ""
    return f"The device ran out of memory ({detail}). {remedy} {tuning}".rstrip()


def is_of_state(largest: ArraySize, state_bytes: int) -> bool:
    """Whether the latents or the params can account for an array, whatever the data."""
    return largest.nbytes <= _OVER_STATE * state_bytes


def _described(largest: ArraySize) -> str:
    return f"Its largest array has shape {largest.shape}, {format_bytes(largest.nbytes)}"


def _of_chunks(model: Chunked, rows: int, otherwise: str) -> str:
    """`rows` is their number if the largest array has them all, and else 0."""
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


def _of_square(shapes: Shapes, rows: int) -> str:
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


def _positional_names(model: Any) -> list[str]:
    """Those of the function inside any handlers, which take only `*args`."""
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


def _shapes_in(value: Any) -> Iterator[tuple[int, ...]]:
    if isinstance(shape := getattr(value, "shape", None), tuple):
        yield from [shape] if shape else ()
    elif isinstance(value, Mapping | list | tuple) and len(value) < _LEAST_ROWS:
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _shapes_in(part)


Result = TypeVar("Result")

# A step that takes more than so many times its start is rare, and is refused after the start.
_STEP_OVER_START = 4


class _Untraceable(Exception):
    """Ends the sizing of a call. The real call then goes on, or raises for itself."""


class MemoryEstimate(NamedTuple, Generic[Result]):
    """What a traced function returned, and what it would have taken if it had run eagerly."""

    result: Result
    """Of its arrays, only the shapes are of use."""
    memory: EagerMemory
    device: Device | None
    """The chosen one, or else that of the data."""


class MemoryEstimator:
    """Traces parts of one call, with none of its arrays made."""

    def __init__(
        self,
        advisor: MemoryAdvisor,
        device: Device | None,
        *,
        guide: Model | None = None,
        uses: object = None,
    ) -> None:
        """`uses` is whatever else runs beside the advisor's model, such as a kernel or a loss."""
        self.advisor, self.device, self._guide = advisor, device, guide
        self._roots = advisor.model, advisor.call, guide, uses

    def forecast(self, size: Callable[[], Forecast]) -> Forecast | None:
        """Return what `size` returns or refuses with, or `None` if the code cannot be traced."""
        try:
            return size()
        except DoesNotFit as error:
            return error.forecast
        except _Untraceable:
            return None

    def require_room(self, check: Callable[[], None], is_dense: bool = False) -> None:
        """Call `check`, which raises `DoesNotFit`, unless the model is too small to need it.

        :param is_dense: whether there is a matrix of the latents, which a small model can make
            too large.
        """
        if not checks_memory():
            return
        is_large = may_be_large(*self._roots)
        if is_dense and not is_large and self.advisor.model is not None:
            with unheard(), contextlib.suppress(Exception):  # the real call raises it again
                call_once(self.advisor.model, self.advisor.call)
        if is_large or is_dense:
            with contextlib.suppress(_Untraceable):
                check()

    def trace(self, function: Callable[[Arguments], Result]) -> MemoryEstimate[Result]:
        """Trace a function of the model's arguments. It runs on a copy of the guide."""
        if _upstream.runs_eagerly():
            raise _Untraceable
        advisor = self.advisor
        try:
            result, memory = trace_abstractly(
                function, advisor.call, self._roots, self._guide, free_bytes(self.device)
            )
        except MemoryError as error:
            if not (wanted := ArraySize.of(error)).nbytes:  # only NumPy's has a shape
                raise
            needed = max(wanted.nbytes, 2 * min(wanted.nbytes, available_memory()))
            raise DoesNotFit.on_host(needed, advisor.of_start(wanted)) from None
        except Exception as error:  # it needs the values of an array, or someone is at fault
            if isinstance(error, jax.errors.UnexpectedTracerError):
                self._refuse_what_is_kept(*self._roots)
            if not _is_our_refusal(error):
                line = str(error).strip().partition("\n")[0][:200]
                say(f"this call could not be sized beforehand. {type(error).__name__}: {line}")
            raise _Untraceable from error
        self._refuse_what_is_kept(*memory.constants)
        return MemoryEstimate(result, memory, self.device or device_of(memory.constants))

    def _refuse_what_is_kept(self, *roots: object) -> None:
        """An array that a model memoised in an earlier trace stays a tracer if it cannot fit."""
        kept: Sequence[object] = held(jax.core.Tracer, *roots)
        if (largest := max(map(ArraySize.of, kept), default=ArraySize())).nbytes > free_bytes(
            self.device
        ):
            remedy = f"The model keeps an array of shape {largest.shape}, "
            remedy += f"{format_bytes(largest.nbytes)}, for its next call."
            raise DoesNotFit.needing(largest.nbytes, self.device, remedy) from None


def _is_our_refusal(error: Exception) -> bool:
    """Whether this package has objected to the call's input, as it will again in the real call."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = str(frame.f_globals.get("__name__")).startswith("numpyro_lowmem.")
    return is_ours and isinstance(error, ValueError)


def call_once(model: Model, call: Arguments) -> None:
    """Call a model or a guide with some values of its latents, for what it does on a first call."""
    seeded = handlers.substitute(handlers.seed(model, 0), substitute_fn=init_to_uniform)
    seeded(*call.args, **call.kwargs)


@contextlib.contextmanager
def compiling_step(
    jaxpr: AnyJaxpr, advisor: MemoryAdvisor, device: Device | None, state_bytes: int
) -> Iterator[None]:
    """Raise `DoesNotFit` where compiling a step fails for its size.

    XLA rejects some steps outright, as when a scatter has 2**31 indices, and on a GPU it can run
    out of memory as it tunes them.
    """
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        step, room = footprint([jaxpr]), free_bytes(device)
        if step.largest.nbytes <= room and not (is_out_of_memory(error) and checks_memory()):
            raise
        remedy = advisor.of_step(step.largest, step.nbytes, room, state_bytes)
        found = DoesNotFit.needing(step.nbytes, device, remedy).forecast
        if found.fits:  # by our count, which leaves out what the compiler itself takes
            found = found.with_problems((of_exhaustion(error, device, remedy),))
        raise DoesNotFit(found) from None


def is_in_doubt(start_bytes: int, room: int) -> bool:
    """Whether a step is worth sizing in a trace, after a start that takes so much.

    Any other is sized after the real start, which then costs little.
    """
    return _STEP_OVER_START * start_bytes > room

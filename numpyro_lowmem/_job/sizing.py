"""Sizing a call from abstract traces, so as to refuse it before it takes any memory."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
from numpyro import handlers
from numpyro.infer import init_to_uniform

from .. import _upstream
from .._runtime.devices import device_of
from .._runtime.forecast import DoesNotFit, Forecast
from .._runtime.hardware import free_bytes, is_out_of_memory
from .._runtime.memory import available_memory, checks_memory
from .._runtime.messages import say
from .._runtime.sizes import format_bytes
from .._runtime.types import Arguments, Device, Model
from .._tracing.abstract import trace_abstractly, unheard
from .._tracing.jaxprs import AnyJaxpr
from .._tracing.leaks import held
from .._tracing.liveness import ArraySize, footprint
from .._tracing.peaks import EagerMemory
from .._tracing.reach import may_be_large
from .advice import Advisor, of_exhaustion

Result = TypeVar("Result")

# A step that takes more than so many times its start is rare, and is refused after the start.
_STEP_OVER_START = 4


class _Untraceable(Exception):
    """Ends the sizing of a call. The real call then goes on, or raises for itself."""


class Sized(NamedTuple, Generic[Result]):
    """What a traced function returned, and what it would have taken if it had run eagerly."""

    result: Result
    """Of its arrays, only the shapes are of use."""
    memory: EagerMemory
    device: Device | None
    """The chosen one, or else that of the data."""


class Sizer:
    """Traces parts of one call, with none of its arrays made."""

    def __init__(
        self,
        advisor: Advisor,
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

    def trace(self, function: Callable[[Arguments], Result]) -> Sized[Result]:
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
        return Sized(result, memory, self.device or device_of(memory.constants))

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
    jaxpr: AnyJaxpr, advisor: Advisor, device: Device | None, state_bytes: int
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

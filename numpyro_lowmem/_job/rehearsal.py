"""Rehearsing the start of a call in a dry run, so as to know its memory before taking it."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import jax
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from .. import _upstream
from .._runtime.forecast import Forecast, compile_bytes, memory_problems
from .._runtime.hardware import free_bytes, is_accelerator, is_out_of_memory
from .._runtime.memory import UNLESS_WRONG, available_memory, checks_memory
from .._runtime.sizes import MiB
from .._runtime.types import Arguments, Device
from .._tracing.dry_run import DryRun
from .._tracing.jaxprs import AnyJaxpr
from .._tracing.liveness import Value, footprint
from .._tracing.reach import may_be_large
from .._tracing.undoing import left_as_found
from .._tracing.watching import watched, watching
from .advice import Advisor, of_exhaustion

Result = TypeVar("Result")
Work = Callable[[DryRun, Arguments], Result]
"""What is rehearsed. It is given the model's arguments as they are to be passed in the dry run."""

# What a dry run may really compute. A call that goes ahead takes that memory in any case.
_FORECAST_ALLOWANCE = 16 * MiB
_CHECK_ALLOWANCE = 256 * MiB
_ALLOWED_SHARE = 16
# A step that takes more than so many times its start is rare, and is refused after the start.
_STEP_OVER_START = 4


class TooLarge(MemoryError):
    """Ends a rehearsal with the forecast of a call that cannot fit."""

    def __init__(self, forecast: Forecast) -> None:
        super().__init__(forecast)
        self.forecast = forecast

    @classmethod
    def needing(cls, nbytes: int, device: Device | None, remedy: str) -> Self:
        """For a call of which nothing but these bytes could be sized."""
        compiling = compile_bytes(0)
        found = Forecast(
            {},
            held_bytes=0,
            step_bytes=0 if is_accelerator(device) else nbytes,
            compile_bytes=compiling,
            device_bytes=nbytes,
            disk_bytes=0,
            stock_peak_bytes=nbytes + compiling,
            where="not counted, as the model itself does not fit",
        )
        return cls(found.with_problems(memory_problems(found, device, remedy)))


def refusal(found: Forecast) -> MemoryError:
    return MemoryError(
        f"This call cannot finish, so it was not started.\n\n{found}\n{UNLESS_WRONG}"
    )


def foresee(
    size: Work[Forecast], advisor: Advisor, device: Device | None, uses: object
) -> Forecast | None:
    """The forecast that `size` makes in a dry run, or `None` if the code cannot run there.

    :param uses: the kernel, the guide or whatever else runs beside the advisor's model.
    """
    try:
        return _rehearse(size, advisor, device, uses, _FORECAST_ALLOWANCE)
    except TooLarge as error:
        return error.forecast


def require_room(
    check: Work[None], advisor: Advisor, device: Device | None, uses: object, always: bool = False
) -> None:
    """Raise a `MemoryError` if `check` raises `TooLarge` in a dry run.

    Unless `always`, a small model is spared that, and is called exactly as often as by stock.
    """
    if checks_memory() and (always or may_be_large(advisor.model, advisor.call, uses)):
        try:
            _rehearse(check, advisor, device, uses, _CHECK_ALLOWANCE)
        except TooLarge as error:
            raise refusal(error.forecast) from None


@contextlib.contextmanager
def compiling_step(
    jaxpr: AnyJaxpr, advisor: Advisor, device: Device | None, state_bytes: int
) -> Iterator[None]:
    """Raise `TooLarge` where compiling a step fails for its size.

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
        found = TooLarge.needing(step.nbytes, device, remedy).forecast
        if found.fits:  # by our count, which leaves out what the compiler itself takes
            found = found.with_problems((of_exhaustion(error, device, remedy),))
        raise TooLarge(found) from None


def is_in_doubt(start_bytes: int, room: int) -> bool:
    """Whether a step is worth sizing in the dry run, after a start that takes so much.

    Any other is sized after the real start, which then costs little.
    """
    return _STEP_OVER_START * start_bytes > room


def _rehearse(
    work: Work[Result], advisor: Advisor, device: Device | None, uses: object, allowance: int
) -> Result | None:
    """`None` where the code needs the values of a large array, or is at fault.

    The real call then goes on, or raises. A `MemoryError` from `work` is passed on.
    """
    if _upstream.runs_eagerly():
        return None
    room = free_bytes(device)
    allowance = min(allowance, max(room // _ALLOWED_SHARE, MiB))
    # The second time, NumPy computes whatever leaves room for JAX's copy of it.
    for numpy_allowance in (allowance, available_memory() // 2):
        run, call = DryRun(allowance), advisor.call
        try:
            with left_as_found(advisor.model, uses, call), _dry(run, numpy_allowance):
                # A chunked model reads its rows in pieces, and so must see them as they are.
                return work(run, call if advisor.chunked else watched(call))
        except MemoryError as error:
            if not (wanted := Value.of(error)).nbytes:  # only NumPy's has a shape
                raise
            run.note(wanted)
        except Exception:
            pass
        if run.least_bytes > room:
            remedy = advisor.of_start(run.largest)
            raise TooLarge.needing(run.least_bytes, device, remedy)
        if not run.has_spared_numpy:
            break
    return None


class _Alone(Messenger):
    """Keeps the sites from the handlers around the user's call, which would record them."""

    def process_message(self, msg: dict[str, Any]) -> None:
        msg["stop"] = True


@contextlib.contextmanager
def _large_arguments_unchecked() -> Iterator[None]:
    """NumPyro's checks fold their constants: for a Cholesky factor, several of its own size."""
    usual = Distribution.validate_args

    def validate_args(self: Distribution, strict: bool = True) -> None:
        if all(Value.of(x).nbytes < MiB for x in self.get_args().values()):
            usual(self, strict)

    Distribution.validate_args = validate_args
    try:
        yield
    finally:
        Distribution.validate_args = usual


@contextlib.contextmanager
def _dry(run: DryRun, numpy_allowance: int) -> Iterator[None]:
    with warnings.catch_warnings(), _Alone(), _large_arguments_unchecked():
        warnings.simplefilter("ignore")  # the real call gives them
        with watching(run, numpy_allowance), run.running():
            yield

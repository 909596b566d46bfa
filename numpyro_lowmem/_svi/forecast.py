"""What `LowMemSVI.run` will need, from a dry run of `init` and a loop compiled with no state."""

import copy
import dataclasses
import warnings
from typing import Any, NamedTuple

import jax
from numpyro.infer import SVI
from numpyro.infer.autoguide import AutoDiagonalNormal, AutoGuideList, AutoMultivariateNormal
from numpyro.infer.svi import SVIState

from .._job.advice import Advisor, Batch, is_of_state
from .._job.rehearsal import TooLarge, foresee, is_in_doubt, require_room
from .._lowrank import rank as ranks
from .._runtime.forecast import (
    Forecast,
    SiteForecast,
    compile_bytes,
    memory_problems,
    temporary_bytes,
    tree_bytes,
)
from .._runtime.hardware import free_bytes, is_accelerator
from .._runtime.memory import available_memory
from .._runtime.messages import LowMemWarning
from .._runtime.sizes import format_bytes
from .._runtime.timing import Stopwatch
from .._runtime.types import Arguments, Device, Model, PyTree
from .._tracing.compiling import ProgramCache
from .._tracing.dry_run import DryRun, made_bytes
from .._tracing.liveness import Value
from .factor import factor_shape
from .guide import AutoLowRank
from .loop import Loop, Rules
from .state import PendingState, factors_held
from .untouched import GuidesLeftAsFound

_KEPT_AS = "with its optimiser state"
_FOR_PARAMS = (
    "Use a guide with fewer params, such as AutoNormal, or AutoLowRank with a small rank, or "
    "minibatches with `fit`."
)
# Beside the state and its copy, stock's step holds the scaled factor and its gradients.
_STOCK_TEMPORARY_FACTORS = 3.5
# Tracing a dense guide builds the indices of its triangle in NumPy. The two rates are those of
# 5,000 latents: bytes for each entry of the matrix, and matrices in a step.
_MOST_DENSE_LATENTS = 2000
_DENSE_TRACING_BYTES = 12
_DENSE_TEMPORARY_SQUARES = 7


class _DryInit(NamedTuple):
    """What `init` took in a dry run."""

    peak_bytes: int = 0
    kept_bytes: int = 0
    """An automatic guide keeps the model's first trace, and its own initial values."""
    largest: Value = Value()
    state_bytes: int = 0


def forecast(svi: SVI, call: Arguments, device: Device | None) -> Forecast:
    """Neither a param nor the optimiser's state is allocated."""

    def size(run: DryRun, call: Arguments) -> Forecast:
        if dense := _of_dense_guide(bare, call, device):
            return dense
        with ranks.holding_factors(None):
            start = _start(bare, None, run, call, device, is_exact=True)
        if not is_of_state(start.largest, start.state_bytes):  # or the table has the cause
            _require_room_for(start, advisor, device or run.device)
        return _of_step(bare, call, device, start)

    bare, advisor = _without_static_kwargs(svi), advisor_of(svi, call)
    found = foresee(size, advisor, device, (svi.guide, svi.loss))
    return found or _of_dense_guide(svi, call, device) or _of_step(svi, call, device, _DryInit())


def refuse_before_init(
    svi: SVI, init_params: PyTree, call: Arguments, device: Device | None, takes_steps: bool
) -> None:
    """Raise if `init` cannot fit, or, for a call that `takes_steps`, the step after it."""

    def check(run: DryRun, call: Arguments) -> None:
        if (found := _of_dense_guide(bare, call, device)) is None:
            with ranks.holding_factors(factors_held(svi)):  # a low-rank guide refuses for itself
                start = _start(bare, init_params, run, call, device, is_exact=False)
            _require_room_for(start, advisor, device or run.device)
            room = free_bytes(device or run.device)
            if not (takes_steps and is_in_doubt(start.peak_bytes * _particles(svi), room)):
                return
            # A bound was enough so far, and the start is known to fit.
            found = _of_step(bare, call, device, start._replace(peak_bytes=0))
        if found.step_bytes > available_memory() or found.device_bytes > free_bytes(device):
            raise TooLarge(found)

    bare, advisor = _without_static_kwargs(svi), advisor_of(svi, call)
    is_dense = bool(_dense_parts(svi.guide))
    require_room(check, advisor, device, (svi.guide, svi.loss, init_params), always=is_dense)


def advisor_of(svi: SVI, call: Arguments) -> Advisor:
    """Its call has the static keywords too."""
    count = _particles(svi)
    advice = (
        f"The step holds {count:,} particles at once: lower num_particles, or give the loss "
        "vectorize_particles=False, which takes them one by one."
    )
    return Advisor(
        model=svi.model,
        call=Arguments(call.args, call.kwargs | svi.static_kwargs),
        otherwise=_FOR_PARAMS,
        batch=Batch(count, advice),
        for_rows="Or take smaller batches of rows, with `fit` and its batch_size.",
    )


def _particles(svi: SVI) -> int:
    """Those that a step holds at once."""
    is_mapped = getattr(svi.loss, "vectorize_particles", True) is not False
    return int(getattr(svi.loss, "num_particles", 1)) if is_mapped else 1


def _without_static_kwargs(svi: SVI) -> SVI:
    """A twin for an advisor's call."""
    twin = copy.copy(svi)
    twin.static_kwargs = {}
    return twin


def _start(
    svi: SVI,
    init_params: PyTree,
    run: DryRun,
    call: Arguments,
    device: Device | None,
    is_exact: bool,
) -> _DryInit:
    with GuidesLeftAsFound():
        key = jax.random.key(0)
        state = SVI.init(copy.copy(svi), key, *call.args, init_params=init_params, **call.kwargs)
        state_bytes = tree_bytes(state)
        del state
        kept = run.alive_bytes
    peak = run.peak_bytes(free_bytes(device or run.device), is_exact)
    return _DryInit(peak, kept, run.largest, state_bytes)


def _require_room_for(start: _DryInit, advisor: Advisor, device: Device | None) -> None:
    if start.peak_bytes > free_bytes(device):
        remedy = advisor.of_start(start.largest, start.state_bytes)
        raise TooLarge.needing(start.peak_bytes, device, remedy)


def _first_state(twin: SVI, call: Arguments) -> Any:
    with ranks.holding_factors(None):
        return SVI.init(twin, jax.random.key(0), *call.args, **call.kwargs)


def _of_dense_guide(svi: SVI, call: Arguments, device: Device | None) -> Forecast | None:
    """The forecast for a dense guide that is too large to trace, and `None` for any other."""

    def mean_of(part: AutoMultivariateNormal) -> Any:
        twin = copy.copy(svi)
        twin.guide = AutoDiagonalNormal(part.model)
        with GuidesLeftAsFound():
            state = jax.eval_shape(lambda: _first_state(twin, call).optim_state)
        return jax.eval_shape(svi.optim.get_params, state)["auto_loc"]

    for part in _dense_parts(svi.guide):
        if (loc := mean_of(part)).size > _MOST_DENSE_LATENTS:
            return _dense_estimate(svi, part.prefix, loc, device)
    return None


def _dense_parts(guide: Model) -> list[AutoMultivariateNormal]:
    parts = guide if isinstance(guide, AutoGuideList) else [guide]
    return [part for part in parts if isinstance(part, AutoMultivariateNormal)]


def _of_step(svi: SVI, call: Arguments, device: Device | None, start: _DryInit) -> Forecast:
    args, kwargs = call

    def update(state: SVIState, _: None) -> tuple[SVIState, jax.Array]:
        # `init` readies the guide and `constrain_fn` inside this trace, and is then pruned away.
        with GuidesLeftAsFound():
            _first_state(twin := copy.copy(svi), call)
            return SVI.update(twin, state, *args, **kwargs)

    def params_of(state: SVIState) -> PyTree:
        return svi.optim.get_params(state.optim_state)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LowMemWarning)  # the default rank is in the table
        with GuidesLeftAsFound():
            shapes = jax.eval_shape(lambda: _first_state(copy.copy(svi), call))
        params = jax.eval_shape(params_of, shapes)
        loop = Loop(
            update=update,
            params_of=params_of,
            first=PendingState(params, None, shapes, lambda: None),
            rules=Rules(),
            factor_shape=factor_shape(svi.guide, params),
            device=device,
            watch=Stopwatch(),
            cache=ProgramCache(),
            advisor=advisor_of(svi, call),
        )
    temporary, device = temporary_bytes(loop.compile()), loop.device
    copied, compiling = made_bytes(loop.step_traced.constants), compile_bytes(loop.size)

    state, total = tree_bytes(shapes), max(tree_bytes(params), 1)
    sites = {}
    for name, param in params.items():
        nbytes = round(tree_bytes(param) * state / total)
        leaf = param if hasattr(param, "shape") else jax.ShapeDtypeStruct((), "float32")
        sites[name] = SiteForecast(leaf.shape, str(leaf.dtype), _KEPT_AS, nbytes, nbytes)
    name = f"{svi.guide.prefix}_cov_factor" if isinstance(svi.guide, AutoLowRank) else None
    # `run` returns the constrained params, and a guide keeps its initial ones. A factor is neither.
    copy_bytes = tree_bytes({key: param for key, param in params.items() if key != name})
    running = state + copy_bytes + max(copy_bytes, start.kept_bytes) + temporary + copied
    # The start of a low-rank guide is less than its step, by which a rank is chosen.
    is_in_start = start.peak_bytes > running and (
        name is None or start.largest.shape != params[name].shape
    )
    step = start.peak_bytes if is_in_start else running
    found = Forecast(
        sites,
        held_bytes=0,
        step_bytes=0 if is_accelerator(device) else step,
        compile_bytes=compiling,
        device_bytes=step,
        disk_bytes=0,
        stock_peak_bytes=max(running + state, step) + compiling,
        where="the state stays on the device",
    )
    remedy = loop.remedy(step, free_bytes(device))
    if is_in_start:
        remedy = advisor_of(svi, call).of_start(start.largest, state)
    if name is None:
        return found.with_problems(memory_problems(found, device, remedy))
    # The rank is at fault unless something else is far larger than the factor.
    other = None if remedy.startswith(_FOR_PARAMS) else remedy
    return _with_rank(found, svi, name, params[name], device, other)


def _dense_estimate(svi: SVI, prefix: str, loc: Any, device: Device | None) -> Forecast:
    square = loc.size**2 * loc.dtype.itemsize
    own, dtype = factors_held(svi) * square // 2, str(loc.dtype)
    site = SiteForecast((loc.size * (loc.size + 1) // 2,), dtype, _KEPT_AS, own, own)
    step = own + _DENSE_TEMPORARY_SQUARES * square
    found = Forecast(
        {f"{prefix}_scale_tril": site},
        held_bytes=0,
        step_bytes=0 if is_accelerator(device) else step,
        compile_bytes=compile_bytes(0) + _DENSE_TRACING_BYTES * loc.size**2,
        device_bytes=step,
        disk_bytes=0,
        stock_peak_bytes=step + own + compile_bytes(0) + _DENSE_TRACING_BYTES * loc.size**2,
        where="the state stays on the device",
        notes=("This is scaled up from a smaller guide: tracing one of this size takes memory.",),
    )
    remedy = "A dense guide grows with the square of the latents. Use AutoLowRank."
    return dataclasses.replace(found, problems=memory_problems(found, device, remedy))


def _with_rank(
    found: Forecast, svi: SVI, name: str, factor: Any, device: Device | None, other: str | None
) -> Forecast:
    (dim, rank), itemsize, held = factor.shape, factor.dtype.itemsize, factors_held(svi)
    stock_rank = svi.guide.rank or round(dim**0.5)
    own, stock = held * dim * rank * itemsize, dim * stock_rank * itemsize
    site = dataclasses.replace(found.sites[name], nbytes=own, stock_nbytes=held * stock)
    stock_peak = found.stock_peak_bytes - 2 * own + (2 * held + _STOCK_TEMPORARY_FACTORS) * stock
    found = dataclasses.replace(
        found, sites=found.sites | {name: site}, stock_peak_bytes=int(stock_peak)
    )
    room, needed = ranks.Room.on(device), ranks.fit_bytes(dim, rank, itemsize, held)
    if other is not None and needed <= room.nbytes:
        return found.with_problems(memory_problems(found, device, other))
    free = ranks.Room.free_on(device).advised_bytes - found.compile_bytes
    # Two safe bounds. The need grows at least as fast as the rank, and what the model and the
    # optimiser add to the usual arrays is no larger at a lower rank.
    in_proportion = int(rank * free / found.device_bytes)
    added = max(found.device_bytes - needed, 0)
    most = max(in_proportion, ranks.largest_rank(dim, free - added, itemsize, held))
    most = min(most, ranks.largest_rank(dim, room.advised_bytes, itemsize, held))
    remedy = f"Pass rank={most} or less" if most > 0 else "No rank would fit: use AutoNormal"
    remedy += "; numpyro_lowmem.factored_adam needs a third of Adam's memory." if held > 1 else "."
    problems = memory_problems(found, device, remedy)
    if needed > room.nbytes:
        problems = (f"Rank {rank} needs {format_bytes(needed)}, and {room.words}. {remedy}",)
    offered = most if problems and most > 0 else None
    return dataclasses.replace(found, problems=problems, rank=offered)

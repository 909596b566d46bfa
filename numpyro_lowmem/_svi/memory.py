"""Estimate a fit's memory, from a trace of `init` and a loop that is compiled with no state."""

import copy
import dataclasses
import functools
from typing import TYPE_CHECKING, NamedTuple

import jax
from numpyro.infer import SVI
from numpyro.infer.autoguide import AutoDiagonalNormal, AutoGuideList, AutoMultivariateNormal
from numpyro.infer.svi import SVIState

from .._memory.estimate import (
    MemoryAdvisor,
    MemoryEstimator,
    StartEstimate,
    StepBatch,
    is_state_sized,
    require_fit,
)
from .._runtime.devices import free_bytes, is_accelerator
from .._runtime.forecast import (
    Forecast,
    SiteForecast,
    compile_bytes,
    memory_problems,
    temporary_bytes,
    tree_bytes,
)
from .._runtime.options import format_bytes, options
from .._runtime.timing import Stopwatch
from .._runtime.types import Arguments, Device, Model, Params, PRNGKey, Shape
from .._tracing.abstract import find_guides, hide_sites, isolate_guides
from .._tracing.compile import ProgramCache
from .._tracing.leaks import leaked_tracers
from .._tracing.liveness import pending_bytes
from .initial_state import PendingState, init_pending, with_static_kwargs
from .loop import FitLoop, LossRules
from .low_rank_guide import MemoryLimit, count_factors, factor_name, fit_bytes, largest_rank

if TYPE_CHECKING:
    from .svi import LowMemSVI

_KEPT_AS = "with its optimiser state"
_PARAMS_REMEDY = (
    "Use a guide with fewer params, such as AutoNormal, or AutoLowRank with a small rank, or "
    "minibatches with `fit`."
)
# Beside the state and its copy, stock's step holds the scaled factor and its gradients.
_STOCK_TEMPORARY_FACTORS = 3.5
# Tracing a dense guide builds the indices of its triangle in NumPy. The two rates are those of
# 5,000 latents: bytes for each entry of the matrix, and matrices in a step.
_MAX_TRACED_DENSE_LATENTS = 2000
_DENSE_TRACING_BYTES = 12
_DENSE_TEMPORARY_SQUARES = 7


class _InitCall(NamedTuple):
    """The arguments of `init`, other than the model's."""

    svi: "LowMemSVI"
    rng_key: PRNGKey
    init_params: Params | None = None

    def on_copy(self, call: Arguments) -> tuple["LowMemSVI", PendingState]:
        """Initialise a copy of the `SVI`. `call` already has the static keywords."""
        copied = copy.copy(self.svi)
        copied.static_kwargs = {}
        return copied, init_pending(copied, self.rng_key, self.init_params, call)


def forecast(svi: "LowMemSVI", call: Arguments, device: Device | None) -> Forecast:
    """Estimate the memory of `run`, without allocating a param or the optimiser's state."""
    init, estimator = _InitCall(svi, jax.random.key(0)), _make_estimator(svi, None, call, device)

    def size() -> Forecast:
        if dense := _forecast_dense_guide(init, estimator):
            return dense
        with options(check_memory=False):  # a rank that is too large is in the table
            start = _estimate_init(init, estimator, is_exact=True)
        if not is_state_sized(start.largest, start.state_bytes):  # or the table has the cause
            estimator.check_start(start)
        return estimator.trace(lambda call: _forecast_step(init, call, start)).result

    if found := estimator.forecast(size):
        return found
    # The model needs values in its first call, so a copy of the guide is set up for real.
    with hide_sites(), isolate_guides(find_guides(svi.guide, [svi.guide, svi.model])):
        return _forecast_step(init, estimator.advisor.call, StartEstimate(device))


def check_init_memory(
    svi: "LowMemSVI",
    rng_key: PRNGKey,
    init_params: Params | None,
    call: Arguments,
    device: Device | None,
    takes_steps: bool,
) -> None:
    """Raise if `init` cannot fit, or, for a call that `takes_steps`, the step after it."""
    init = _InitCall(svi, rng_key, init_params)
    estimator = _make_estimator(svi, init_params, call, device)

    def check() -> None:
        if dense := _forecast_dense_guide(init, estimator):
            return require_fit(dense, free_bytes(device))
        start = _estimate_init(init, estimator, is_exact=False)  # AutoLowRank checks its rank
        estimator.check_start(start)
        if takes_steps:  # the start's peak is only a bound, and is known to fit
            without_peak = start._replace(peak_bytes=0)
            estimator.check_step(start, lambda call: _forecast_step(init, call, without_peak))

    estimator.require_room(check, is_dense=bool(_dense_parts(svi.guide)))


def make_advisor(svi: SVI, call: Arguments) -> MemoryAdvisor:
    """Return the advisor for a fit that is too large. Its call has the static keywords."""
    is_mapped = getattr(svi.loss, "vectorize_particles", True) is not False
    count = int(getattr(svi.loss, "num_particles", 1)) if is_mapped else 1
    advice = (
        f"The step holds {count:,} particles at once: lower num_particles, or give the loss "
        "vectorize_particles=False, which takes them one by one."
    )
    return MemoryAdvisor(
        model=svi.model,
        call=with_static_kwargs(svi, call),
        otherwise=_PARAMS_REMEDY,
        batch=StepBatch(count, advice),
        for_rows="Or take smaller batches of rows, with `fit` and its batch_size.",
    )


def _make_estimator(
    svi: SVI, init_params: Params | None, call: Arguments, device: Device | None
) -> MemoryEstimator:
    return MemoryEstimator(
        make_advisor(svi, call), device, guide=svi.guide, uses=(svi.loss, init_params)
    )


def _estimate_init(init: _InitCall, estimator: MemoryEstimator, is_exact: bool) -> StartEstimate:
    def first(call: Arguments) -> tuple[SVIState, int, int]:
        _, pending = init.on_copy(call)
        state = pending.make()
        return state, pending_bytes(leaked_tracers(init.svi.guide)), tree_bytes(pending.shapes)

    (_, kept, state), memory, device = estimator.trace(first)
    peak = memory.peak_bytes(free_bytes(device), is_exact)
    return StartEstimate(device, peak, memory.largest, state, kept)


def _forecast_dense_guide(init: _InitCall, estimator: MemoryEstimator) -> Forecast | None:
    """Return the forecast for a dense guide that is too large to trace, and else `None`."""

    def mean_of(part: AutoMultivariateNormal, call: Arguments) -> Shape:
        diagonal = copy.copy(init.svi)
        diagonal.guide = AutoDiagonalNormal(part.model)
        loc = _InitCall(diagonal, init.rng_key).on_copy(call)[1].params["auto_loc"]
        return jax.ShapeDtypeStruct(loc.shape, loc.dtype)

    for part in _dense_parts(init.svi.guide):
        loc, _, device = estimator.trace(functools.partial(mean_of, part))
        if loc.size > _MAX_TRACED_DENSE_LATENTS:
            return _extrapolate_dense(init.svi, part.prefix, loc, device)
    return None


def _dense_parts(guide: Model) -> list[AutoMultivariateNormal]:
    parts = guide if isinstance(guide, AutoGuideList) else [guide]
    return [part for part in parts if isinstance(part, AutoMultivariateNormal)]


def _forecast_step(init: _InitCall, call: Arguments, start: StartEstimate) -> Forecast:
    with options(check_memory=False):
        svi, first = init.on_copy(call)
    params, shapes = jax.eval_shape(lambda: first.params), first.shapes
    loop = FitLoop(
        update=svi._update_function(call, stable=False, forward=False),
        svi=svi,
        first=dataclasses.replace(first, params=params),
        rules=LossRules(),
        device=start.device,
        watch=Stopwatch(),
        cache=ProgramCache(),
        advisor=make_advisor(svi, call),
    )
    temporary, device = temporary_bytes(loop.compile()), loop.device
    copied, compiling = pending_bytes(loop.step_traced.constants), compile_bytes(loop.size)

    state, total = tree_bytes(shapes), max(tree_bytes(params), 1)
    sites = {}
    for name, param in params.items():
        nbytes = round(tree_bytes(param) * state / total)
        leaf = param if hasattr(param, "shape") else jax.ShapeDtypeStruct((), "float32")
        sites[name] = SiteForecast(leaf.shape, str(leaf.dtype), _KEPT_AS, nbytes, nbytes)
    name = factor_name(svi.guide)
    # `run` returns the constrained params, and a guide keeps its initial ones. A factor is neither.
    copy_bytes = tree_bytes({key: param for key, param in params.items() if key != name})
    running = state + copy_bytes + max(copy_bytes, start.kept_bytes) + temporary + copied
    # The start of a low-rank guide is less than its step, by which a rank is chosen.
    is_in_start = start.peak_bytes > running and (
        name is None or start.largest.shape != params[name].shape
    )
    step = start.peak_bytes if is_in_start else running
    found = _make_forecast(sites, device, step, compiling, stock_step=max(running + state, step))
    remedy = loop.remedy(step, free_bytes(device))
    if is_in_start:
        remedy = make_advisor(svi, call).advise_on_start(start.largest, state)
    if name is None:
        return found.with_problems(memory_problems(found, device, remedy))
    # The rank is at fault unless something else is far larger than the factor.
    other = None if remedy.startswith(_PARAMS_REMEDY) else remedy
    return _add_rank_advice(found, svi, name, params[name], device, other)


def _extrapolate_dense(svi: SVI, prefix: str, loc: Shape, device: Device | None) -> Forecast:
    square = loc.size**2 * loc.dtype.itemsize
    own, dtype = count_factors(svi) * square // 2, str(loc.dtype)
    site = SiteForecast((loc.size * (loc.size + 1) // 2,), dtype, _KEPT_AS, own, own)
    step = own + _DENSE_TEMPORARY_SQUARES * square
    compiling = compile_bytes(0) + _DENSE_TRACING_BYTES * loc.size**2
    found = _make_forecast({f"{prefix}_scale_tril": site}, device, step, compiling, step + own)
    note = "This is scaled up from a smaller guide: tracing one of this size takes memory."
    remedy = "A dense guide grows with the square of the latents. Use AutoLowRank."
    problems = memory_problems(found, device, remedy)
    return dataclasses.replace(found, notes=(note,), problems=problems)


def _make_forecast(
    sites: dict[str, SiteForecast],
    device: Device | None,
    step: int,
    compiling: int,
    stock_step: int,
) -> Forecast:
    return Forecast(
        sites,
        held_bytes=0,
        step_bytes=0 if is_accelerator(device) else step,
        compile_bytes=compiling,
        device_bytes=step,
        disk_bytes=0,
        stock_peak_bytes=stock_step + compiling,
        where="the state stays on the device",
    )


def _add_rank_advice(
    found: Forecast, svi: SVI, name: str, factor: Shape, device: Device | None, other: str | None
) -> Forecast:
    """Complete a low-rank guide's forecast with stock's memory, and a rank that would fit.

    `other` is the remedy to give instead if the rank is not at fault.
    """
    (dim, rank), itemsize, held = factor.shape, factor.dtype.itemsize, count_factors(svi)
    stock_rank = svi.guide.rank or round(dim**0.5)
    own, stock = held * dim * rank * itemsize, dim * stock_rank * itemsize
    site = dataclasses.replace(found.sites[name], nbytes=own, stock_nbytes=held * stock)
    stock_peak = found.stock_peak_bytes - 2 * own + (2 * held + _STOCK_TEMPORARY_FACTORS) * stock
    found = dataclasses.replace(
        found, sites=found.sites | {name: site}, stock_peak_bytes=int(stock_peak)
    )
    room, needed = MemoryLimit.on(device), fit_bytes(dim, rank, itemsize, held)
    if other is not None and needed <= room.nbytes:
        return found.with_problems(memory_problems(found, device, other))
    free = MemoryLimit.free_on(device).advised_bytes - found.compile_bytes
    # Two safe bounds. The need grows at least as fast as the rank, and what the model and the
    # optimiser add to the usual arrays is no larger at a lower rank.
    in_proportion = int(rank * free / found.device_bytes)
    added = max(found.device_bytes - needed, 0)
    most = max(in_proportion, largest_rank(dim, free - added, itemsize, held))
    most = min(most, largest_rank(dim, room.advised_bytes, itemsize, held))
    remedy = f"Pass rank={most} or less" if most > 0 else "No rank would fit: use AutoNormal"
    remedy += "; numpyro_lowmem.factored_adam needs a third of Adam's memory." if held > 1 else "."
    problems = memory_problems(found, device, remedy)
    if needed > room.nbytes:
        problems = (f"Rank {rank} needs {format_bytes(needed)}, and {room.description}. {remedy}",)
    offered = most if problems and most > 0 else None
    return dataclasses.replace(found, problems=problems, rank=offered)

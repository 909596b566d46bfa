"""What `LowMemSVI.run` will need, from a trace of `init` and a loop compiled with no state."""

import copy
import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
from numpyro.infer import SVI
from numpyro.infer.autoguide import AutoDiagonalNormal, AutoGuideList, AutoMultivariateNormal
from numpyro.infer.svi import SVIState

from .._lowrank import optim as ranks
from .._memory.estimate import Batch, MemoryAdvisor, MemoryEstimator, is_in_doubt, is_of_state
from .._runtime.budget import available_memory
from .._runtime.devices import free_bytes, is_accelerator
from .._runtime.forecast import (
    DoesNotFit,
    Forecast,
    SiteForecast,
    compile_bytes,
    memory_problems,
    temporary_bytes,
    tree_bytes,
)
from .._runtime.options import format_bytes, options
from .._runtime.timing import Stopwatch
from .._runtime.types import Arguments, Device, Model, PRNGKey, PyTree, Shape
from .._tracing.abstract import as_copies, guides_in, unheard
from .._tracing.compile import ProgramCache
from .._tracing.leaks import kept_tracers
from .._tracing.liveness import ArraySize, made_bytes
from .loop import Loop, PendingState, Rules, factor_shape, factors_held, first_state
from .low_rank_guide import AutoLowRank

if TYPE_CHECKING:
    from .svi import LowMemSVI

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


class _FitStart(NamedTuple):
    """What `init` takes."""

    device: Device | None
    peak_bytes: int = 0
    kept_bytes: int = 0
    """An automatic guide keeps the model's first trace, and its own initial values."""
    largest: ArraySize = ArraySize()
    state_bytes: int = 0


class _Init(NamedTuple):
    """The arguments of `init`, beside the model's."""

    svi: "LowMemSVI"
    rng_key: PRNGKey
    init_params: PyTree = None

    def on_twin(self, call: Arguments) -> tuple["LowMemSVI", PendingState]:
        """Initialise a twin. `call` is an advisor's, and so has the static keywords."""
        twin = copy.copy(self.svi)
        twin.static_kwargs = {}
        return twin, first_state(twin, self.rng_key, self.init_params, call)


def forecast(svi: "LowMemSVI", call: Arguments, device: Device | None) -> Forecast:
    """Neither a param nor the optimiser's state is allocated."""
    init, sizer = _Init(svi, jax.random.key(0)), _sizer(svi, None, call, device)

    def size() -> Forecast:
        if dense := _of_dense_guide(init, sizer):
            return dense
        with options(check_memory=False):  # a rank that is too large is in the table
            start = _start(init, sizer, is_exact=True)
        if not is_of_state(start.largest, start.state_bytes):  # or the table has the cause
            _require_room_for(start, sizer.advisor)
        return sizer.trace(lambda call: _of_step(init, call, start)).result

    if found := sizer.forecast(size):
        return found
    # The model needs values in its first call, so a copy of the guide is set up for real.
    with unheard(), as_copies(guides_in(svi.guide, [svi.guide, svi.model])):
        return _of_step(init, sizer.advisor.call, _FitStart(device))


def check_init_memory(
    svi: "LowMemSVI",
    rng_key: PRNGKey,
    init_params: PyTree,
    call: Arguments,
    device: Device | None,
    takes_steps: bool,
) -> None:
    """Raise if `init` cannot fit, or, for a call that `takes_steps`, the step after it."""
    init, sizer = _Init(svi, rng_key, init_params), _sizer(svi, init_params, call, device)

    def check() -> None:
        if (found := _of_dense_guide(init, sizer)) is None:
            start = _start(init, sizer, is_exact=False)  # a low-rank guide refuses for itself
            _require_room_for(start, sizer.advisor)
            room = free_bytes(start.device)
            if not (takes_steps and is_in_doubt(start.peak_bytes * _particles(svi), room)):
                return
            # A bound was enough so far, and the start is known to fit.
            found = sizer.trace(lambda c: _of_step(init, c, start._replace(peak_bytes=0))).result
        if found.step_bytes > available_memory() or found.device_bytes > free_bytes(device):
            raise DoesNotFit(found)

    sizer.require_room(check, is_dense=bool(_dense_parts(svi.guide)))


def advisor_of(svi: SVI, call: Arguments) -> MemoryAdvisor:
    """Its call has the static keywords too."""
    count = _particles(svi)
    advice = (
        f"The step holds {count:,} particles at once: lower num_particles, or give the loss "
        "vectorize_particles=False, which takes them one by one."
    )
    return MemoryAdvisor(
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


def _sizer(
    svi: SVI, init_params: PyTree, call: Arguments, device: Device | None
) -> MemoryEstimator:
    return MemoryEstimator(
        advisor_of(svi, call), device, guide=svi.guide, uses=(svi.loss, init_params)
    )


def _start(init: _Init, sizer: MemoryEstimator, is_exact: bool) -> _FitStart:
    def first(call: Arguments) -> tuple[SVIState, int, int]:
        _, pending = init.on_twin(call)
        return pending.make(), made_bytes(kept_tracers(init.svi.guide)), tree_bytes(pending.shapes)

    (_, kept, state), memory, device = sizer.trace(first)
    peak = memory.peak_bytes(free_bytes(device), is_exact)
    return _FitStart(device, peak, kept, memory.largest, state)


def _require_room_for(start: _FitStart, advisor: MemoryAdvisor) -> None:
    if start.peak_bytes > free_bytes(start.device):
        remedy = advisor.of_start(start.largest, start.state_bytes)
        raise DoesNotFit.needing(start.peak_bytes, start.device, remedy)


def _of_dense_guide(init: _Init, sizer: MemoryEstimator) -> Forecast | None:
    """The forecast for a dense guide that is too large to trace, and `None` for any other."""

    def mean_of(part: AutoMultivariateNormal, call: Arguments) -> Shape:
        diagonal = copy.copy(init.svi)
        diagonal.guide = AutoDiagonalNormal(part.model)
        loc = _Init(diagonal, init.rng_key).on_twin(call)[1].params["auto_loc"]
        return jax.ShapeDtypeStruct(loc.shape, loc.dtype)

    for part in _dense_parts(init.svi.guide):
        loc, _, device = sizer.trace(functools.partial(mean_of, part))
        if loc.size > _MOST_DENSE_LATENTS:
            return _dense_estimate(init.svi, part.prefix, loc, device)
    return None


def _dense_parts(guide: Model) -> list[AutoMultivariateNormal]:
    parts = guide if isinstance(guide, AutoGuideList) else [guide]
    return [part for part in parts if isinstance(part, AutoMultivariateNormal)]


def _of_step(init: _Init, call: Arguments, start: _FitStart) -> Forecast:
    with options(check_memory=False):
        svi, first = init.on_twin(call)
    params, shapes = jax.eval_shape(lambda: first.params), first.shapes
    loop = Loop(
        update=svi._update(call, stable=False, forward=False),
        params_of=lambda state: svi.optim.get_params(state.optim_state),
        first=first,
        rules=Rules(),
        factor_shape=factor_shape(svi.guide, params),
        device=start.device,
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

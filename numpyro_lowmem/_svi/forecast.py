"""What `LowMemSVI.run` will need, from a loop that is traced and compiled with no state."""

import copy
import dataclasses
import warnings
from typing import Any

import jax
from numpyro.infer import SVI
from numpyro.infer.autoguide import AutoDiagonalNormal, AutoMultivariateNormal
from numpyro.infer.svi import SVIState

from .._lowrank import rank as ranks
from .._runtime.forecast import (
    Forecast,
    SiteForecast,
    compile_bytes,
    memory_problems,
    temporary_bytes,
    tree_bytes,
)
from .._runtime.hardware import is_accelerator
from .._runtime.messages import LowMemWarning
from .._runtime.sizes import format_bytes
from .._runtime.timing import Stopwatch
from .._runtime.types import Arguments, Device, PyTree
from .._tracing.compiling import ProgramCache
from .factor import factor_shape
from .guide import AutoLowRank
from .loop import Loop, Rules
from .state import PendingState, factors_held
from .untouched import GuidesLeftAsFound

_KEPT_AS = "with its optimiser state"
# Beside the state and its copy, stock's step holds the scaled factor and its gradients.
_STOCK_TEMPORARY_FACTORS = 3.5
# Tracing a dense guide builds the indices of its triangle in NumPy. The two rates are those of
# 5,000 latents: bytes for each entry of the matrix, and matrices in a step.
_MOST_DENSE_LATENTS = 2000
_DENSE_TRACING_BYTES = 12
_DENSE_TEMPORARY_SQUARES = 7


def forecast(svi: SVI, call: Arguments, device: Device | None) -> Forecast:
    """Neither a param nor the optimiser's state is allocated."""
    args, kwargs = call

    def first_state(twin: SVI) -> Any:
        with ranks.holding_factors(None):
            return SVI.init(twin, jax.random.key(0), *args, **kwargs)

    def update(state: SVIState, _: None) -> tuple[SVIState, jax.Array]:
        # `init` readies the guide and `constrain_fn` inside this trace, and is then pruned away.
        with GuidesLeftAsFound():
            first_state(twin := copy.copy(svi))
            return SVI.update(twin, state, *args, **kwargs)

    def params_of(state: SVIState) -> PyTree:
        return svi.optim.get_params(state.optim_state)

    if isinstance(svi.guide, AutoMultivariateNormal):
        twin = copy.copy(svi)
        twin.guide = AutoDiagonalNormal(svi.guide.model)
        with GuidesLeftAsFound():
            loc = jax.eval_shape(lambda: params_of(first_state(twin)))["auto_loc"]
        if loc.size > _MOST_DENSE_LATENTS:
            return _dense_estimate(svi, loc, device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LowMemWarning)  # the default rank is in the table
        with GuidesLeftAsFound():
            shapes = jax.eval_shape(lambda: first_state(copy.copy(svi)))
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
        )
    temporary, device = temporary_bytes(loop.compile()), loop.device
    copied, compiling = loop.step_traced.host_bytes, compile_bytes(loop.size)
    del loop  # its copy of the data would count against the free memory too

    state, total = tree_bytes(shapes), max(tree_bytes(params), 1)
    sites = {}
    for name, param in params.items():
        nbytes = round(tree_bytes(param) * state / total)
        leaf = param if hasattr(param, "shape") else jax.ShapeDtypeStruct((), "float32")
        sites[name] = SiteForecast(leaf.shape, str(leaf.dtype), _KEPT_AS, nbytes, nbytes)
    name = f"{svi.guide.prefix}_cov_factor" if isinstance(svi.guide, AutoLowRank) else None
    # `run` returns the constrained params, and a guide keeps its initial ones. A factor is neither.
    copies = 2 * tree_bytes({key: param for key, param in params.items() if key != name})
    step = state + copies + temporary + copied
    found = Forecast(
        sites,
        held_bytes=0,
        step_bytes=0 if is_accelerator(device) else step,
        compile_bytes=compiling,
        device_bytes=step,
        disk_bytes=0,
        stock_peak_bytes=step + state + compiling,
        where="the state stays on the device",
    )
    if name is None:
        remedy = "Use a guide with fewer params, such as AutoNormal, or minibatches with `fit`."
        return dataclasses.replace(found, problems=memory_problems(found, device, remedy))
    return _with_rank(found, svi, name, params[name], device)


def _dense_estimate(svi: SVI, loc: Any, device: Device | None) -> Forecast:
    square = loc.size**2 * loc.dtype.itemsize
    own, dtype = factors_held(svi) * square // 2, str(loc.dtype)
    site = SiteForecast((loc.size * (loc.size + 1) // 2,), dtype, _KEPT_AS, own, own)
    step = own + _DENSE_TEMPORARY_SQUARES * square
    found = Forecast(
        {f"{svi.guide.prefix}_scale_tril": site},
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
    found: Forecast, svi: SVI, name: str, factor: Any, device: Device | None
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

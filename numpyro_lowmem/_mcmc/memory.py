"""Estimating an MCMC run's memory, from an abstract trace of `init` and the compiled loop."""

import dataclasses

import jax
from numpyro.infer import SA

from .._chunked.chunking import Chunking
from .._collect.output import Output
from .._job.job import Job
from .._kernels.chain_state import LowRankState
from .._memory.estimate import (
    MemoryAdvisor,
    MemoryEstimator,
    StartEstimate,
    StepBatch,
    compiling_step,
    require_fit,
)
from .._runtime.budget import available_memory, checks_memory
from .._runtime.devices import free_bytes, is_accelerator
from .._runtime.forecast import (
    DoesNotFit,
    Forecast,
    compile_bytes,
    low_rank_compile_bytes,
    memory_problems,
    tree_bytes,
)
from .._runtime.types import Arguments, Device, KernelState
from .._tracing.compile import ProgramCache
from .._tracing.liveness import ArraySize, footprint
from .initialization import initialize_lane, needs_init, with_data_on_device
from .kernels import Kernel, copy_kernel, has_dense_mass
from .program import Program
from .request import Request

_STEP_REMEDY = (
    "One step of the model takes most of that, and no budget shrinks it: use fewer chains, a "
    "lower max_tree_depth, or a larger machine."
)
_DENSE_MASS_REMEDY = (
    "A dense mass matrix grows with the square of the latents: use numpyro_lowmem.LowRankNUTS, "
    "which has most of its benefit in linear memory. Or pass dense_mass=False, or name a few small "
    'sites, as in dense_mass=[("a", "b")].'
)
_RANK_REMEDY = (
    "LowRankNUTS keeps a vector as long as the latents for each direction, and in warmup a window "
    "of draws and gradients too: pass a lower rank. With rank=0 it keeps neither."
)
_SA_REMEDY = (
    "SA keeps adapt_state_size points, by default twice as many as there are latents: pass a "
    "smaller adapt_state_size with dense_mass=False, or use NUTS."
)


def forecast(request: Request, job: Job, by_workers: bool) -> Forecast:
    """Forecast a run. It initialises a copy of the kernel, and leaves the user's unchanged."""
    estimator = _estimator(request, job.device)

    def compute() -> Forecast:
        init = _estimate_init(request, estimator, is_exact=True)
        return estimator.trace(lambda c: _forecast_step(request, c, init, job, by_workers)).result

    if needs_init(request) and (estimate := estimator.forecast(compute)):
        return estimate
    request = dataclasses.replace(request, kernel=copy_kernel(request.kernel))
    program = Program(request, device=job.device, cache=ProgramCache())
    try:
        return _forecast_program(program, program.plan_output(job, by_workers))
    except DoesNotFit as error:
        return error.forecast


def check_init_memory(request: Request, job: Job | None) -> None:
    """Raise if `init` cannot fit, or the step of a new `job` that runs in this process."""
    estimator = _estimator(request, None if job is None else job.device)

    def check() -> None:
        init = _estimate_init(request, estimator, is_exact=False)
        if job is not None and job.stored is None and job.workers is None:
            estimator.check_step(init, lambda call: _forecast_step(request, call, init, job, False))

    if needs_init(request):
        estimator.require_room(check, has_dense_mass(request.kernel))


def check_memory(program: Program, output: Output) -> None:
    """Raise if the run cannot fit. The loop is compiled early only if an upper bound does not."""
    chains = program.request.chains
    bound = program.jaxpr_stats.intermediate_bytes * chains.width
    bound += (2 * chains.num_lanes + 1) * program.state_bytes + program.data_bytes
    room = free_bytes(program.device) + _allocated_bytes(program)
    if checks_memory() and bound + output.held_bytes(1) > room:
        require_fit(_forecast_program(program, output), room)


def check_worker_memory(program: Program, output: Output, job: Job) -> None:
    """Raise if a step cannot fit the device of a worker."""
    if job.workers_lack_room(program.jaxpr_stats.intermediate_bytes):
        needed = _forecast_program(program, output).device_bytes
        if job.workers_lack_room(needed):
            raise DoesNotFit.for_workers(needed)


def _estimator(request: Request, device: Device | None) -> MemoryEstimator:
    uses = request.kernel, request.init_params, request.chains.count
    return MemoryEstimator(_advisor(request), device, uses=uses)


def _for_abstract_trace(request: Request, call: Arguments) -> Request:
    """Copy the kernel. The trace may lack the data's values, so it must not choose chunks."""
    chunking = Chunking(None) if request.chunking.is_on is None else request.chunking
    return dataclasses.replace(
        request, kernel=copy_kernel(request.kernel), call=call, chunking=chunking
    )


def _estimate_init(request: Request, estimator: MemoryEstimator, is_exact: bool) -> StartEstimate:
    """Trace `init`. Raise `DoesNotFit` if it, or the states that it makes, cannot fit."""

    def initial_state(call: Arguments) -> KernelState:
        state = initialize_lane(with_data_on_device(_for_abstract_trace(request, call)), 0).state
        shapes.append(jax.eval_shape(lambda: state))
        return state

    shapes: list[KernelState] = []
    _, memory, device = estimator.trace(initial_state)
    chains, state = request.chains, tree_bytes(shapes)
    room, memories = free_bytes(device), chains.num_memories(device)
    # The last lane is initialised beside the states of the others.
    others = (chains.num_lanes - 1) * state
    peak = (memory.peak_bytes(room * memories, is_exact) + others) // memories
    if (needed := max(peak, (chains.num_lanes + 1) * state // memories)) > room:
        remedy = _init_remedy(_advisor(request, *shapes), memory.largest, needed, room, state)
        raise DoesNotFit.for_device(needed, device, remedy)
    return StartEstimate(device, peak, memory.largest, state)


def _init_remedy(
    advisor: MemoryAdvisor, largest: ArraySize, needed: int, room: int, state: int
) -> str:
    if advisor.batch.width in largest.shape[:1]:
        return advisor.advise_on_step(largest, needed, room, state)
    return advisor.advise_on_start(largest, state)  # `init` takes these chains one by one


def _forecast_step(
    request: Request, call: Arguments, init: StartEstimate, job: Job, by_workers: bool
) -> Forecast:
    """Forecast a new program. Call this inside a trace, so that no state is allocated."""
    program = Program(_for_abstract_trace(request, call), device=init.device, cache=ProgramCache())
    return _forecast_program(program, program.plan_output(job, by_workers), init)


def _advisor(request: Request, state: KernelState | None = None) -> MemoryAdvisor:
    chains = request.chains
    advice = f'The step holds {chains.width:,} chains at once: use chain_method="sequential".'
    return MemoryAdvisor(
        model=request.model,
        call=request.call,
        otherwise=_kernel_remedy(request.kernel, state),
        batch=StepBatch(chains.width, advice),
    )


def _kernel_remedy(kernel: Kernel, state: KernelState | None) -> str:
    """Return advice for a kernel that cannot fit. `state` is `None` if `init` was cut short."""
    if isinstance(kernel, SA):
        return _SA_REMEDY
    if isinstance(state, LowRankState) and state.adapt_state.metric.stretch.size:
        return f"{_RANK_REMEDY} {_STEP_REMEDY}"
    is_dense = has_dense_mass(kernel) and (state is None or _is_largest_leaf_square(state))
    return _DENSE_MASS_REMEDY if is_dense else _STEP_REMEDY


def _is_largest_leaf_square(state: KernelState) -> bool:
    shape = max(map(ArraySize.of, jax.tree.leaves(state)), default=ArraySize()).shape
    return len(shape) > 1 and shape[-1] == shape[-2]


def _forecast_program(
    program: Program, output: Output, init: StartEstimate | None = None
) -> Forecast:
    """Forecast a program by compiling its loop, which is not called and gets no block."""
    chains, rows = program.request.chains, program.block_rows(output, output.placement.block_size)
    advisor = _advisor(program.request, program.state)
    with compiling_step(program.step.jaxpr, advisor, program.device, program.state_bytes):
        advance = program.compile(rows)
    temporary, data, state = advance.temporary_bytes, program.data_bytes, program.state_bytes
    threads, _ = program.choose_threads(output, temporary)
    lanes, on_disk = chains.num_lanes, not output.placement.in_memory
    init_peak = init.peak_bytes if init else 0

    # Each lane has a state, and each running call makes another. A commit to disk holds one more,
    # and its copy in the record. At the end, `last_state` stacks them all.
    running = (lanes + threads + 2 * on_disk) * state + threads * temporary
    step = data + max(running, (2 * lanes + 1) * state)
    # The store's threads are slow to give about a block back to the system.
    held = output.held_bytes(threads, rows) + on_disk * output.block_bytes(rows)
    # `init` is over before the first block is made.
    on_host = state if is_accelerator(program.device) else max(step, init_peak - held)

    # With a device for each chain, each has all the data, and its share of the states and blocks.
    replicated = data + threads * temporary
    sharded = step - replicated + (threads + 1) * output.block_bytes(rows)
    on_device = replicated + sharded // chains.num_memories(program.device)

    outlook, size = output.forecast_fields(), program.jaxpr_stats.size
    is_low_rank = isinstance(program.state, LowRankState)
    removed = {path.removeprefix(output.prefix) for path in program.fields.removed}
    draws = sum(site.stock_nbytes for name, site in outlook["sites"].items() if name not in removed)
    # Stock holds every draw twice as it joins the chains.
    stock = 2 * draws + data + temporary + 2 * lanes * state

    estimate = Forecast(
        held_bytes=held,
        step_bytes=on_host,
        compile_bytes=low_rank_compile_bytes(size) if is_low_rank else compile_bytes(size),
        device_bytes=max(on_device, init_peak),
        stock_peak_bytes=max(stock, init_peak) + compile_bytes(size),
        **outlook,
    )
    if output.by_workers:  # their memory cannot be seen from here
        return estimate
    sizes = estimate.device_bytes, free_bytes(program.device), state
    if init is not None and init_peak > step:
        remedy = _init_remedy(advisor, init.largest, *sizes)
    else:
        remedy = advisor.advise_on_step(footprint([program.step.jaxpr]).largest, *sizes)
    room = available_memory() - estimate.step_bytes - estimate.compile_bytes
    if estimate.held_bytes > room > 2 * output.least_budget:
        estimate = dataclasses.replace(estimate, memory_budget=room // 2)
        remedy = f"Pass memory_budget={room // 2}, and store= to keep the draws."
    allocated = _allocated_bytes(program) if init is None else 0
    return estimate.with_problems(memory_problems(estimate, program.device, remedy, allocated))


def _allocated_bytes(program: Program) -> int:
    """Return how much of its need a program has allocated on an accelerator already."""
    if not is_accelerator(program.device):
        return 0
    state = program.state_bytes // program.request.chains.num_memories(program.device)
    return program.copied_argument_bytes + state

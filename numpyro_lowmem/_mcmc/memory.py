"""What a run will need, from an abstract trace of its `init` and from its compiled step."""

import dataclasses

import jax
from numpyro.infer import SA

from .._chunked.chunking import Chunking
from .._collect.output import Output
from .._job.job import Job
from .._kernels.chain_state import LowRankState
from .._memory.estimate import Batch, MemoryAdvisor, MemoryEstimator, compiling_step, is_in_doubt
from .._runtime.budget import available_memory, checks_memory
from .._runtime.devices import free_bytes, is_accelerator
from .._runtime.forecast import DoesNotFit, Forecast, compile_bytes, memory_problems, tree_bytes
from .._runtime.types import Arguments, Device, KernelState
from .._tracing.compile import ProgramCache
from .._tracing.liveness import ArraySize, footprint
from .initialization import first_state, needs_init, with_data_placed
from .kernels import Kernel, copy_kernel, has_dense_mass
from .program import Program
from .request import Request

_REMEDY = (
    "One step of the model takes most of that, and no budget shrinks it: use fewer chains, a "
    "lower max_tree_depth, or a larger machine."
)
_FOR_DENSE_MASS = (
    "A dense mass matrix grows with the square of the latents: use numpyro_lowmem.LowRankNUTS, "
    "which has most of its benefit in linear memory. Or pass dense_mass=False, or name a few small "
    'sites, as in dense_mass=[("a", "b")].'
)
_FOR_RANK = (
    "LowRankNUTS keeps a vector as long as the latents for each direction, and in warmup a window "
    "of draws and gradients too: pass a lower rank. With rank=0 it keeps neither."
)
_FOR_SA = (
    "SA keeps adapt_state_size points, by default twice as many as there are latents: pass a "
    "smaller adapt_state_size with dense_mass=False, or use NUTS."
)


@dataclasses.dataclass(frozen=True)
class _Start:
    """What `init` takes."""

    device: Device | None
    peak_bytes: int
    largest: ArraySize


def forecast(request: Request, job: Job, by_workers: bool) -> Forecast:
    """A twin of the kernel is initialised, so the user's is left as it was."""
    sizer = _sizer(request, job.device)

    def size() -> Forecast:
        return _of_start(request, sizer, _start(request, sizer, is_exact=True), job, by_workers)

    if needs_init(request) and (found := sizer.forecast(size)):
        return found
    request = dataclasses.replace(request, kernel=copy_kernel(request.kernel))
    program = Program(request, device=job.device, cache=ProgramCache())
    try:
        return _of_program(program, program.output(job, by_workers))
    except DoesNotFit as error:
        return error.forecast


def check_init_memory(request: Request, job: Job | None) -> None:
    """Raise if `init` cannot fit, or with a `job` that is to start here, the step after it."""
    sizer = _sizer(request, None if job is None else job.device)

    def check() -> None:
        start = _start(request, sizer, is_exact=False)
        if job is None or job.stored is not None or job.workers is not None:
            return
        if is_in_doubt(start.peak_bytes * request.chains.width, room := free_bytes(start.device)):
            _refuse_unless_room(_of_start(request, sizer, start, job, False), room)

    if needs_init(request):
        sizer.require_room(check, has_dense_mass(request.kernel))


def check_memory(program: Program, output: Output) -> None:
    """Raise if memory must run out. It compiles early only where a rough bound leaves a doubt."""
    chains = program.request.chains
    bound = program.census.intermediate_bytes * chains.width
    bound += (2 * chains.num_lanes + 1) * program.state_bytes + program.data_bytes
    room = free_bytes(program.device) + _taken_bytes(program)
    if checks_memory() and bound + output.held_bytes(1) > room:
        _refuse_unless_room(_of_program(program, output), room)


def check_worker_memory(program: Program, output: Output, job: Job) -> None:
    """Raise if a step cannot fit the device of a worker."""
    if job.workers_lack_room(program.census.intermediate_bytes):
        needed = _of_program(program, output).device_bytes
        if job.workers_lack_room(needed):
            raise DoesNotFit.for_workers(needed)


def _refuse_unless_room(found: Forecast, room: int) -> None:
    # Compilation has been paid for by now.
    if found.step_bytes + found.held_bytes > available_memory() or found.device_bytes > room:
        raise DoesNotFit(found)


def _sizer(request: Request, device: Device | None) -> MemoryEstimator:
    uses = request.kernel, request.init_params, request.chains.count
    return MemoryEstimator(_advisor(request), device, uses=uses)


def _on_twin(request: Request, call: Arguments) -> Request:
    """A trace for sizing may lack the data's values, and so must not decide on chunks."""
    chunking = Chunking(None) if request.chunking.is_on is None else request.chunking
    return dataclasses.replace(
        request, kernel=copy_kernel(request.kernel), call=call, chunking=chunking
    )


def _start(request: Request, sizer: MemoryEstimator, is_exact: bool) -> _Start:
    """It raises `DoesNotFit` if `init`, or the states that it makes, cannot fit."""

    def init(call: Arguments) -> KernelState:
        state = first_state(with_data_placed(_on_twin(request, call)), 0).state
        shapes.append(jax.eval_shape(lambda: state))
        return state

    shapes: list[KernelState] = []
    _, memory, device = sizer.trace(init)
    chains, state = request.chains, tree_bytes(shapes)
    room, share = free_bytes(device), chains.sharing(device)
    # The last lane is initialised beside the states of the others.
    peak = (memory.peak_bytes(room * share, is_exact) + (chains.num_lanes - 1) * state) // share
    if (needed := max(peak, (chains.num_lanes + 1) * state // share)) > room:
        remedy = _of_large_start(_advisor(request, *shapes), memory.largest, needed, room, state)
        raise DoesNotFit.needing(needed, device, remedy)
    return _Start(device, peak, memory.largest)


def _of_large_start(
    advisor: MemoryAdvisor, largest: ArraySize, needed: int, room: int, state: int
) -> str:
    if advisor.batch.width in largest.shape[:1]:
        return advisor.of_step(largest, needed, room, state)
    return advisor.of_start(largest, state)  # `init` takes these chains one by one


def _of_start(
    request: Request, sizer: MemoryEstimator, start: _Start, job: Job, by_workers: bool
) -> Forecast:
    """The program is made inside a trace, so its first state is never computed."""

    def size(call: Arguments) -> Forecast:
        program = Program(_on_twin(request, call), device=start.device, cache=ProgramCache())
        return _of_program(program, program.output(job, by_workers), start)

    return sizer.trace(size).result


def _advisor(request: Request, state: KernelState | None = None) -> MemoryAdvisor:
    chains = request.chains
    advice = f'The step holds {chains.width:,} chains at once: use chain_method="sequential".'
    return MemoryAdvisor(
        model=request.model,
        call=request.call,
        otherwise=_remedy(request.kernel, state),
        batch=Batch(chains.width, advice),
    )


def _remedy(kernel: Kernel, state: KernelState | None) -> str:
    """Without a state, the trace of `init` has broken off."""
    if isinstance(kernel, SA):
        return _FOR_SA
    if isinstance(state, LowRankState) and state.adapt_state.metric.stretch.size:
        return f"{_FOR_RANK} {_REMEDY}"
    is_dense = has_dense_mass(kernel) and (state is None or _is_mostly_square(state))
    return _FOR_DENSE_MASS if is_dense else _REMEDY


def _is_mostly_square(state: KernelState) -> bool:
    shape = max(map(ArraySize.of, jax.tree.leaves(state)), default=ArraySize()).shape
    return len(shape) > 1 and shape[-1] == shape[-2]


def _of_program(program: Program, output: Output, start: _Start | None = None) -> Forecast:
    """It compiles the advance, and neither calls it nor makes its block."""
    chains, rows = program.request.chains, program.rows(output, output.placement.block_size)
    advisor = _advisor(program.request, program.state)
    with compiling_step(program.step.jaxpr, advisor, program.device, program.state_bytes):
        advance = program.compile(rows)
    temporary = advance.temporary_bytes
    threads, _ = program.threads(output, temporary)
    data = program.data_bytes
    # Each lane has a state, each call makes another, and `last_state` stacks them all at the end.
    lanes = chains.num_lanes
    # A commit to disk holds one more, and its copy in the record.
    on_disk = not output.placement.in_memory
    running = (lanes + threads + 2 * on_disk) * program.state_bytes + threads * temporary
    step = data + max(running, (2 * lanes + 1) * program.state_bytes)
    outlook, compiling = output.outlook(), compile_bytes(program.census.size)
    removed = {path.removeprefix(output.prefix) for path in program.fields.removed}
    # Stock holds every draw twice as it joins the chains.
    gathered = 2 * sum(
        s.stock_nbytes for name, s in outlook["sites"].items() if name not in removed
    )
    # With a device for each chain, each has all the data, and its share of the states and blocks.
    share = chains.sharing(program.device)
    divided = step - data - threads * temporary + (threads + 1) * output.block_bytes(rows)
    # The store's threads are slow to give about a block back to the system.
    held = output.held_bytes(threads, rows) + on_disk * output.block_bytes(rows)
    # `init` is over before the first block is made.
    starting = start.peak_bytes if start else 0
    stock = gathered + data + temporary + 2 * lanes * program.state_bytes
    on_host = program.state_bytes if is_accelerator(program.device) else max(step, starting - held)
    found = Forecast(
        held_bytes=held,
        step_bytes=on_host,
        compile_bytes=compiling + advance.extra_compile_bytes,
        device_bytes=max(data + threads * temporary + divided // share, starting),
        stock_peak_bytes=max(stock, starting) + compiling,
        **outlook,
    )
    if output.by_workers:  # their memory cannot be seen from here
        return found
    sizes = found.device_bytes, free_bytes(program.device), program.state_bytes
    if start is not None and starting > step:
        remedy = _of_large_start(advisor, start.largest, *sizes)
    else:
        remedy = advisor.of_step(footprint([program.step.jaxpr]).largest, *sizes)
    room = available_memory() - found.step_bytes - found.compile_bytes
    if found.held_bytes > room > 2 * output.least_budget:
        found = dataclasses.replace(found, memory_budget=room // 2)
        remedy = f"Pass memory_budget={room // 2}, and store= to keep the draws."
    taken = _taken_bytes(program) if start is None else 0
    return found.with_problems(memory_problems(found, program.device, remedy, taken))


def _taken_bytes(program: Program) -> int:
    """The part of its need that a program has on an accelerator already."""
    if not is_accelerator(program.device):
        return 0
    state = program.state_bytes // program.request.chains.sharing(program.device)
    return program.copied_argument_bytes + state

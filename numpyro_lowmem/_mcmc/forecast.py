"""What a run will need, from its traced and compiled step."""

import dataclasses

from .._collect.output import Output
from .._job.job import Job
from .._runtime.budget import available_memory
from .._runtime.forecast import (
    Forecast,
    compile_bytes,
    device_room,
    free_bytes,
    memory_problems,
)
from .._runtime.types import Device
from .._tracing.compiling import ProgramCache
from .kernels import twin
from .program import Program
from .request import Request
from .starting import StatesTooLarge

_REMEDY = (
    "One step of the model takes most of that, and no budget shrinks it: use "
    'chain_method="sequential", fewer chains, a lower max_tree_depth, or a larger machine.'
)


def forecast(request: Request, job: Job, by_workers: bool) -> Forecast:
    """A twin of the kernel is initialised, so the user's is left as it was."""
    request = dataclasses.replace(request, kernel=twin(request.kernel))
    try:
        program = Program(request, device=job.device, cache=ProgramCache())
    except StatesTooLarge as error:
        nbytes, where = error.nbytes, "only the states are counted"
        return Forecast({}, 0, nbytes, 0, nbytes, 0, nbytes, where, (str(error),))
    return _of_program(program, program.output(job, by_workers), job.device)


def _of_program(program: Program, output: Output, device: Device | None) -> Forecast:
    """It compiles the advance, and neither calls it nor makes its block."""
    chains, rows = program.request.chains, program.rows(output, output.placement.block_size)
    temporary = program.compile(rows).temporary_bytes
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
    on_host = device_room(device) is None
    found = Forecast(
        # The store's threads are slow to give about a block back to the system.
        held_bytes=output.held_bytes(threads, rows) + on_disk * output.block_bytes(rows),
        step_bytes=step if on_host else program.state_bytes,
        compile_bytes=compiling,
        device_bytes=step + (threads + 1) * output.block_bytes(rows),
        stock_peak_bytes=gathered + data + temporary + 2 * lanes * program.state_bytes + compiling,
        **outlook,
    )
    if output.by_workers:  # their memory cannot be seen from here
        return found
    remedy = _REMEDY
    room = available_memory() - found.step_bytes - compiling
    if found.held_bytes > room > 2 * output.least_budget:
        found = dataclasses.replace(found, memory_budget=room // 2)
        remedy = f"Pass memory_budget={room // 2}, and store= to keep the draws."
    problems = memory_problems(found, device, remedy)
    return dataclasses.replace(found, problems=found.problems + problems)


def refuse_if_hopeless(program: Program, output: Output, device: Device | None) -> None:
    """Raise if memory must run out. It compiles early only where a rough bound leaves a doubt."""
    chains = program.request.chains
    bound = program.census.intermediate_bytes * chains.width
    bound += (2 * chains.num_lanes + 1) * program.state_bytes + program.data_bytes
    room = free_bytes(device)
    if bound + output.held_bytes(1) <= room:
        return
    found = _of_program(program, output, device)
    # Compilation has been paid for by now.
    if found.step_bytes + found.held_bytes > available_memory() or found.device_bytes > room:
        raise MemoryError(f"This run cannot finish, so it was not started.\n\n{found}")

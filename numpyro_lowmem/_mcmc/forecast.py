"""What a run will need, from its traced and compiled step."""

import dataclasses

from .._collect.output import Output
from .._job.job import Job
from .._runtime.budget import available_memory
from .._runtime.forecast import Forecast, compile_bytes, memory_problems
from .._runtime.hardware import free_bytes, is_accelerator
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
    return _of_program(program, program.output(job, by_workers))


def _of_program(program: Program, output: Output) -> Forecast:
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
    # With a device for each chain, each has all the data, and its share of the states and blocks.
    share = chains.sharing(program.device)
    divided = step - data - threads * temporary + (threads + 1) * output.block_bytes(rows)
    found = Forecast(
        # The store's threads are slow to give about a block back to the system.
        held_bytes=output.held_bytes(threads, rows) + on_disk * output.block_bytes(rows),
        step_bytes=program.state_bytes if is_accelerator(program.device) else step,
        compile_bytes=compiling,
        device_bytes=data + threads * temporary + divided // share,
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
    problems = memory_problems(found, program.device, remedy, _taken_bytes(program))
    return dataclasses.replace(found, problems=found.problems + problems)


def refuse_if_hopeless(program: Program, output: Output) -> None:
    """Raise if memory must run out. It compiles early only where a rough bound leaves a doubt."""
    chains = program.request.chains
    bound = program.census.intermediate_bytes * chains.width
    bound += (2 * chains.num_lanes + 1) * program.state_bytes + program.data_bytes
    room = free_bytes(program.device) + _taken_bytes(program)
    if bound + output.held_bytes(1) <= room:
        return
    found = _of_program(program, output)
    # Compilation has been paid for by now.
    if found.step_bytes + found.held_bytes > available_memory() or found.device_bytes > room:
        raise MemoryError(f"This run cannot finish, so it was not started.\n\n{found}")


def _taken_bytes(program: Program) -> int:
    """The part of its need that a program has on an accelerator already."""
    if not is_accelerator(program.device):
        return 0
    state = program.state_bytes // program.request.chains.sharing(program.device)
    return program.copied_argument_bytes + state

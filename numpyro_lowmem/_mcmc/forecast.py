"""What a run will need, from its traced and compiled step."""

import dataclasses

from .._runtime.budget import available_memory
from .._runtime.forecast import (
    Forecast,
    compile_bytes,
    device_room,
    free_bytes,
    memory_problems,
    tree_bytes,
)
from .kernels import twin
from .request import Plan, Request, Settings, StatesTooLarge

_REMEDY = (
    "One step of the model takes most of that, and no budget shrinks it: use "
    'chain_method="sequential", fewer chains, a lower max_tree_depth, or a larger machine.'
)


def forecast(request: Request, settings: Settings) -> Forecast:
    """A twin of the kernel is initialised, so the user's is left as it was."""
    try:
        plan = dataclasses.replace(request, kernel=twin(request.kernel)).trace(settings)
    except StatesTooLarge as error:
        nbytes, where = error.nbytes, "only the states are counted"
        return Forecast({}, 0, nbytes, 0, nbytes, 0, nbytes, where, (str(error),))
    return _of_plan(plan)


def _of_plan(plan: Plan) -> Forecast:
    """It compiles the advance, and neither calls it nor makes its block."""
    program, intake, chains = plan.program, plan.intake, plan.start.chains
    rows = plan.rows(intake.placement().block_size)
    temporary = plan.compile(rows).temporary_bytes
    threads = plan.threads(temporary)
    data = program.constants.host_bytes + tree_bytes(plan.traced)
    # Each lane has a state, each call makes another, and `last_state` stacks them all at the end.
    lanes = chains.num_lanes
    # A commit to disk holds one more, and its copy in the record.
    on_disk = not intake.placement().in_memory
    running = (lanes + threads + 2 * on_disk) * plan.state_bytes + threads * temporary
    step = data + max(running, (2 * lanes + 1) * plan.state_bytes)
    outlook, compiling = intake.outlook(), compile_bytes(program.survey.size)
    removed = {path.removeprefix(intake.prefix) for path in program.fields.removed}
    # Stock holds every draw twice as it joins the chains.
    gathered = 2 * sum(
        s.stock_nbytes for name, s in outlook["sites"].items() if name not in removed
    )
    on_host = device_room(plan.settings.device) is None
    found = Forecast(
        # The store's threads are slow to give about a block back to the system.
        held_bytes=intake.held_bytes(threads, rows) + on_disk * intake.block_bytes(rows),
        step_bytes=step if on_host else plan.state_bytes,
        compile_bytes=compiling,
        device_bytes=step + (threads + 1) * intake.block_bytes(rows),
        stock_peak_bytes=gathered + data + temporary + 2 * lanes * plan.state_bytes + compiling,
        **outlook,
    )
    if plan.settings.on_workers:  # their memory cannot be seen from here
        return found
    remedy = _REMEDY
    room = available_memory() - found.step_bytes - compiling
    if found.held_bytes > room > 2 * intake.least_budget:
        found = dataclasses.replace(found, memory_budget=room // 2)
        remedy = f"Pass memory_budget={room // 2}, and store= to keep the draws."
    problems = memory_problems(found, plan.settings.device, remedy)
    return dataclasses.replace(found, problems=found.problems + problems)


def refuse_if_hopeless(plan: Plan) -> None:
    """Raise if memory must run out. It compiles early only where a rough bound leaves a doubt."""
    program, lanes = plan.program, plan.start.chains.num_lanes
    bound = program.survey.intermediate_bytes * plan.start.chains.width
    bound += (2 * lanes + 1) * plan.state_bytes + program.constants.host_bytes
    room = free_bytes(plan.settings.device)
    if bound + plan.intake.held_bytes(1) <= room:
        return
    found = _of_plan(plan)
    # Compilation has been paid for by now.
    if found.step_bytes + found.held_bytes > available_memory() or found.device_bytes > room:
        raise MemoryError(f"This run cannot finish, so it was not started.\n\n{found}")

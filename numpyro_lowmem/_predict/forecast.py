"""What a prediction will need, from its compiled batch."""

import dataclasses

from .._collect.footprint import Intake
from .._runtime.budget import available_memory
from .._runtime.forecast import Forecast, compile_bytes, device_room, memory_problems
from .mapper import Mapper

_REMEDY = "One draw takes most of that. Return fewer sites, or pass parallel=False or a batch_size."


def forecast(mapper: Mapper, intake: Intake, device: object, exact: bool) -> Forecast:
    """It compiles a batch, and does not run it."""
    size = mapper.fit(intake.placement().block_size, exact)
    count, threads = intake.num_chains * intake.num_draws, mapper.most_threads
    batches = -(-count // size)
    threads = min(threads, batches)
    between = size * sum(stage.row_bytes for stage in mapper.stages[:-1])
    temporary = max(mapper.temporary_bytes - between, 0)
    held = intake.held_bytes(threads, size) + threads * between
    held += min(threads + 2, batches) * size * mapper.input_bytes
    step = threads * temporary + mapper.copied_bytes
    outlook, compiling = intake.outlook(), compile_bytes(mapper.survey.size, evaluates=False)
    # Stock holds all that it reads, all that the guide draws and all that it returns.
    stock = sum(site.stock_nbytes for site in outlook["sites"].values())
    stock += count * (mapper.input_bytes + between // size) + compiling + mapper.copied_bytes
    stock += temporary * (count // size if mapper.vectorize else 1)
    found = Forecast(
        held_bytes=held,
        step_bytes=step if device_room(device) is None else 0,
        compile_bytes=compiling,
        device_bytes=step + threads * between + (threads + 1) * intake.block_bytes(size),
        stock_peak_bytes=stock,
        **outlook,
    )
    problems = () if intake.on_disk else memory_problems(found, device, _REMEDY)
    return dataclasses.replace(found, problems=found.problems + problems)


def refuse_if_hopeless(mapper: Mapper, intake: Intake, device: object, exact: bool) -> None:
    """Raise if the host's memory must run out. An accelerator says so itself, and is retried."""
    draws = intake.placement().block_size if mapper.vectorize else 1
    if device_room(device) or draws * mapper.survey.intermediate_bytes <= available_memory():
        return
    found = forecast(mapper, intake, device, exact)
    if found.step_bytes + found.held_bytes > available_memory():
        raise MemoryError(f"This prediction cannot finish, so it was not started.\n\n{found}")

"""What a prediction will need, from its compiled batch."""

import dataclasses

from .._collect.output import Output
from .._map.mapper import Mapper
from .._runtime.budget import available_memory
from .._runtime.forecast import Forecast, compile_bytes, memory_problems

_REMEDY = "One draw takes most of that. Return fewer sites, or pass parallel=False or a batch_size."


def forecast(mapper: Mapper, output: Output, exact: bool) -> Forecast:
    """It compiles a batch, and does not run it."""
    size = mapper.fit(output.placement.block_size, exact)
    count, threads = output.num_chains * output.num_draws, mapper.most_threads
    batches = -(-count // size)
    threads = min(threads, batches)
    between = size * mapper.between_bytes
    temporary = max(mapper.temporary_bytes - between, 0)
    held = output.held_bytes(threads, size) + threads * between
    if size < output.placement.block_size:  # smaller batches are gathered into a block
        held += output.block_bytes(output.placement.block_size)
    held += min(threads + 2, batches) * size * mapper.input_bytes
    step = threads * temporary + mapper.copied_bytes
    outlook, compiling = output.outlook(), compile_bytes(mapper.census.size, evaluates=False)
    # Stock holds all that it reads, all that the guide draws and all that it returns.
    stock = sum(site.stock_nbytes for site in outlook["sites"].values())
    stock += count * (mapper.input_bytes + between // size) + compiling + mapper.copied_bytes
    stock += temporary * (count // size if mapper.vectorize else 1)
    blocks = threads + 1 + mapper.is_on_accelerator
    found = Forecast(
        held_bytes=held,
        step_bytes=0 if mapper.is_on_accelerator else step,
        compile_bytes=compiling,
        device_bytes=step + threads * between + blocks * output.block_bytes(size),
        stock_peak_bytes=stock,
        **outlook,
    )
    if output.by_workers:  # their memory cannot be seen from here
        return found
    problems = memory_problems(found, mapper.device, _REMEDY, taken=mapper.copied_bytes)
    return dataclasses.replace(found, problems=found.problems + problems)


def refuse_if_hopeless(mapper: Mapper, output: Output, exact: bool) -> None:
    """Raise if the host's memory must run out. An accelerator says so itself, and is retried."""
    draws = output.placement.block_size if mapper.vectorize else 1
    if mapper.is_on_accelerator or draws * mapper.census.intermediate_bytes <= available_memory():
        return
    found = forecast(mapper, output, exact)
    if found.step_bytes + found.held_bytes > available_memory():
        raise MemoryError(f"This prediction cannot finish, so it was not started.\n\n{found}")

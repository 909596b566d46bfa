"""Memory forecasts and checks for a prediction, from its abstract trace and its compiled batch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import jax
from numpyro import handlers

from .. import _upstream
from .._chunked.chunking import Chunking
from .._collect.output import Output
from .._job.job import Job
from .._map.function import DrawFunction, row_bytes
from .._map.mapper import CompiledBatch, Mapper
from .._memory.estimate import (
    MemoryAdvisor,
    MemoryEstimate,
    MemoryEstimator,
    StartEstimate,
    StepBatch,
    require_fit,
)
from .._runtime.budget import available_memory, checks_memory
from .._runtime.devices import free_bytes
from .._runtime.forecast import DoesNotFit, Forecast, compile_bytes, memory_problems
from .._runtime.types import Arguments, Device, Model, PyTree
from .._tracing.compile import ProgramCache
from .._tracing.jaxpr import Traced
from .._tracing.liveness import footprint, pending_bytes, scratch_bytes
from .._tracing.model_trace import call_once
from .._tracing.precision import x64_if
from .draw import Prediction, TracedPrediction

_REMEDY = "One draw takes most of that: return fewer sites, or use a larger machine."


def forecast_prediction(
    prediction: Prediction,
    job: Job,
    output_of: Callable[[TracedPrediction], Output],
    cache: ProgramCache[CompiledBatch],
    exact: bool,
) -> Forecast:
    """Forecast a prediction, without copying its data or computing even a lone draw."""
    draw, count = prediction.draw, prediction.samples.count
    estimator = _estimator(draw.model, draw.call, job.device, draw.guide, draw.params)

    def forecast_call(call: Arguments, tracing_bytes: int = 0) -> Forecast:
        traced = _with_call(prediction, call).trace()
        mapper = traced.mapper(job, cache)
        return _forecast_mapper(mapper, output_of(traced), exact, estimator.advisor, tracing_bytes)

    def estimate() -> Forecast:
        peak = 0
        if count > 1:
            _memoise(estimator, draw.guide, draw.params)
        else:
            _, memory, device = estimator.trace(lambda call: _trace_function(prediction, call))
            peak = memory.peak_bytes(free_bytes(device), is_exact=True)
            estimator.check_start(StartEstimate(device, peak, memory.largest))
        return estimator.trace(lambda call: forecast_call(call, peak)).result

    return estimator.forecast(estimate) or forecast_call(draw.call)


def check_draw_memory(prediction: Prediction, device: Device | None) -> None:
    """Raise `DoesNotFit` if a single draw of a prediction cannot fit."""
    draw, count = prediction.draw, prediction.samples.count
    trace = functools.partial(_trace_function, prediction)
    check_tracing_memory(
        trace, draw.model, draw.call, device, count, prediction.chunking, draw.guide, draw.params
    )


def check_tracing_memory(
    trace: Callable[[Arguments], DrawFunction],
    model: Model,
    call: Arguments,
    device: Device | None,
    count: int,
    chunking: Chunking,
    guide: Model | None = None,
    params: PyTree = None,
) -> None:
    """Raise `DoesNotFit` if `trace`, or one draw of the function that it returns, cannot fit.

    :param count: the number of draws. A lone draw is computed by `trace` itself.
    """
    estimator = _estimator(model, call, device, guide, params)

    def check() -> None:
        if count > 1:
            _memoise(estimator, guide, params)
        estimate = estimator.trace(lambda call: trace(call).in_chunks(chunking))
        estimator.check_start(_estimate_draw(estimate))

    estimator.require_room(check)


def check_batch_memory(prediction: Prediction, mapper: Mapper, output: Output, exact: bool) -> None:
    """Raise `DoesNotFit` if a batch must exhaust the host's memory.

    An accelerator reports that itself, and the batch is then retried at half the size.
    """
    if mapper.is_on_accelerator or not checks_memory():
        return
    draws = output.placement.block_size if mapper.vectorize else 1
    if draws * mapper.stats.intermediate_bytes <= available_memory():
        return
    advisor = _advisor(prediction.draw.model, prediction.draw.call)
    require_fit(_forecast_mapper(mapper, output, exact, advisor))


def _with_call(prediction: Prediction, call: Arguments) -> Prediction:
    return dataclasses.replace(prediction, draw=dataclasses.replace(prediction.draw, call=call))


def _advisor(model: Model, call: Arguments) -> MemoryAdvisor:
    return MemoryAdvisor(model=model, call=call, otherwise=_REMEDY)


def _trace_function(prediction: Prediction, call: Arguments) -> DrawFunction:
    return _with_call(prediction, call).trace().function


def _estimator(
    model: Model, call: Arguments, device: Device | None, guide: Model | None, params: PyTree
) -> MemoryEstimator:
    return MemoryEstimator(_advisor(model, call), device, guide=guide, uses=params)


def _memoise(estimator: MemoryEstimator, guide: Model | None, params: PyTree) -> None:
    """Trace a first call on its own, so that the arrays which it memoises can be computed.

    Inside the trace of a draw, they could not be.
    """

    def first_calls(call: Arguments) -> None:
        for function in filter(None, (guide, estimator.advisor.model)):
            # It may need a draw's own values. Any other error comes again in the draw's trace.
            with contextlib.suppress(Exception):
                call_once(handlers.substitute(function, params or {}), call)

    estimator.trace(first_calls)


def _estimate_draw(estimate: MemoryEstimate[DrawFunction]) -> StartEstimate:
    """Estimate one draw's memory, compiling it only if a rough bound does not fit."""
    function, memory, device = estimate
    room, inner = free_bytes(device), footprint(function.jaxprs)
    needed = memory.peak_bytes(room, is_exact=False)
    beside = _copied_bytes(function) + row_bytes(function.results)
    if needed <= room < beside + inner.nbytes:
        with x64_if(function.in_float64):
            needed = beside + max(map(_temporary_bytes, function.stages))
    return StartEstimate(device, needed, max(inner.largest, memory.largest))


def _copied_bytes(function: DrawFunction) -> int:
    return sum(pending_bytes(stage.constants) for stage in function.stages)


def _temporary_bytes(stage: Traced) -> int:
    def one_draw(*operands: jax.Array) -> list[jax.Array]:
        return _upstream.evaluate_jaxpr(stage.jaxpr, *operands)

    avals = [var.aval for var in stage.jaxpr.invars]
    return scratch_bytes(one_draw, avals, footprint([stage.jaxpr]).nbytes)


def _forecast_mapper(
    mapper: Mapper, output: Output, exact: bool, advisor: MemoryAdvisor, tracing_bytes: int = 0
) -> Forecast:
    """Forecast a prediction by compiling a batch, without running it."""
    try:
        size = mapper.fit(output.placement.block_size, exact)
    except MemoryError as error:
        found = DoesNotFit.for_device(mapper.least_bytes, mapper.device, _REMEDY).forecast
        return found.with_problems((str(error),))
    count, threads = output.num_chains * output.num_draws, mapper.max_threads
    batches = -(-count // size)
    threads = min(threads, batches)
    between = size * mapper.between_bytes
    temporary = max(mapper.temporary_bytes - between, 0)
    held = output.held_bytes(threads, size) + threads * between
    if size < output.placement.block_size:  # smaller batches are gathered into a block
        held += output.block_bytes(output.placement.block_size)
    held += min(threads + 2, batches) * size * mapper.input_bytes
    copied = _copied_bytes(mapper.function)
    step = max(threads * temporary + copied, tracing_bytes)
    outlook, compiling = output.forecast_fields(), compile_bytes(mapper.stats.size, evaluates=False)
    # Stock holds all that it reads, all that the guide draws and all that it returns.
    stock = sum(site.stock_nbytes for site in outlook["sites"].values())
    stock += count * (mapper.input_bytes + between // size) + compiling + copied
    stock += temporary * (count // size if mapper.vectorize else 1)
    blocks = threads + 1 + mapper.is_on_accelerator
    found = Forecast(
        held_bytes=held,
        step_bytes=0 if mapper.is_on_accelerator else step,
        compile_bytes=compiling,
        device_bytes=step + threads * between + blocks * output.block_bytes(size),
        stock_peak_bytes=max(stock, tracing_bytes + compiling),
        **outlook,
    )
    if output.by_workers:  # their memory cannot be seen from here
        return found
    width = size if mapper.vectorize else 1
    advice = f"A batch holds {width:,} draws at once: pass parallel=False or a smaller batch_size."
    advisor = dataclasses.replace(advisor, batch=StepBatch(width, advice))
    largest = footprint(mapper.function.jaxprs).largest
    remedy = advisor.advise_on_step(largest, found.device_bytes, free_bytes(mapper.device))
    return found.with_problems(memory_problems(found, mapper.device, remedy, mapper.copied_bytes))

"""Retrying a call in chunks when a step over all the rows does not fit in memory."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from .._chunked.arguments import has_files
from .._chunked.chunking import Chunking
from .._runtime.budget import release_freed_memory
from .._runtime.devices import free_bytes
from .._runtime.forecast import DoesNotFit, Forecast
from .._runtime.types import Arguments, Device, Model
from .._tracing.abstract import trace_abstractly
from .._tracing.model_trace import at_initial_values, trace_model
from .estimate import require_fit

Result = TypeVar("Result")

_FILES_NOTE = "To compute on a TensorStore, Zarr or HDF5 array, use numpyro_lowmem.chunked(model)."
_CHUNKING_NOTE = "A step over all the rows would not fit, so the call takes them in chunks."


def retry_in_chunks(
    attempt: Callable[[Chunking], Result],
    chunking: Chunking,
    model: Model | None,
    call: Arguments,
    is_new: bool = True,
) -> Result:
    """Return `attempt(chunking)`, retrying with stronger chunking while it raises `DoesNotFit`.

    :param is_new: false for a resumed call, which must be computed as it began.
    """
    try:
        return attempt(chunking)
    except TypeError as error:
        if has_files(call) and not chunking.is_on:
            error.add_note(_FILES_NOTE)
        raise
    except DoesNotFit as error:
        stronger = chunking.escalate(
            call, max(error.forecast.step_bytes, error.forecast.device_bytes)
        )
        if stronger is None or not is_new or _chunks_cannot_help(model, call):
            raise _with_notes(error, chunking) from None
    release_freed_memory()
    return retry_in_chunks(attempt, stronger, model, call)


def forecast_with_chunks(
    forecast: Callable[[Chunking], Forecast],
    chunking: Chunking,
    model: Model | None,
    call: Arguments,
    device: Device | None,
) -> Forecast:
    """Return the forecast for the last attempt that `retry_in_chunks` would make."""

    def attempt(chunking: Chunking) -> Forecast:
        estimate = forecast(chunking)
        if not estimate.fits:
            require_fit(estimate, free_bytes(device))
        notes = (_CHUNKING_NOTE,) * bool(chunking.announcement) + chunking.notes
        return dataclasses.replace(estimate, notes=estimate.notes + notes)

    try:
        return retry_in_chunks(attempt, chunking, model, call)
    except DoesNotFit as error:
        return error.forecast


def _chunks_cannot_help(model: Model | None, call: Arguments) -> bool:
    """Return whether the model's NumPy code cannot fit, or an observed site is rows x rows.

    The latter happens when a column broadcasts against a flat array. Chunks would make that mistake
    fit in memory, and run for days.
    """

    if model is None:
        return False

    def has_square_site(call: Arguments) -> bool:
        sites = trace_model(at_initial_values(model), call).values()
        observed = (site for site in sites if site["type"] == "sample" and site["is_observed"])
        pairs = [(np.shape(site["value"]), site["fn"].shape()) for site in observed]
        return any(
            max(observed_shape, default=1) > 1
            and np.broadcast_shapes(observed_shape, fn_shape).count(max(observed_shape))
            > observed_shape.count(max(observed_shape))
            for observed_shape, fn_shape in pairs
        )

    try:
        return trace_abstractly(has_square_site, call, [model, call], None, free_bytes(None))[0]
    except Exception as error:  # the attempt in chunks raises any other error again
        return isinstance(error, MemoryError)


def _with_notes(error: DoesNotFit, chunking: Chunking) -> DoesNotFit:
    error.forecast = dataclasses.replace(
        error.forecast, notes=error.forecast.notes + chunking.notes
    )
    error.args = error.forecast, *error.args[1:]
    return error

"""Trying a call again in chunks, where a step over all the rows does not fit."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpyro import handlers
from numpyro.infer import init_to_uniform

from .._chunked.arguments import has_files
from .._chunked.chunking import Chunking
from .._runtime.budget import available_memory, release_freed_memory
from .._runtime.devices import free_bytes
from .._runtime.forecast import DoesNotFit, Forecast
from .._runtime.types import Arguments, Device, Model
from .._tracing.abstract import trace_abstractly

Result = TypeVar("Result")

_FOR_FILES = "To compute on a TensorStore, Zarr or HDF5 array, use numpyro_lowmem.chunked(model)."
_WILL_CHUNK = "A step over all the rows would not fit, so the call takes them in chunks."


def chunking_if_needed(
    attempt: Callable[[Chunking], Result],
    chunking: Chunking,
    model: Model | None,
    call: Arguments,
    is_new: bool = True,
) -> Result:
    """Return what `attempt` does. If it raises `DoesNotFit`, it is made again with chunks.

    :param is_new: false for a call that resumes, which is computed as it began.
    """
    try:
        return attempt(chunking)
    except TypeError as error:
        if has_files(call) and not chunking.is_on:
            error.add_note(_FOR_FILES)
        raise
    except DoesNotFit as error:
        other = chunking.stronger(call, max(error.forecast.step_bytes, error.forecast.device_bytes))
        if other is None or not is_new or _is_beyond_chunks(model, call):
            raise _with_notes(error, chunking) from None
    release_freed_memory()
    return chunking_if_needed(attempt, other, model, call)


def forecast_with_chunks(
    forecast: Callable[[Chunking], Forecast],
    chunking: Chunking,
    model: Model | None,
    call: Arguments,
    device: Device | None,
) -> Forecast:
    """The forecast for the attempt with which `chunking_if_needed` would end."""

    def attempt(chunking: Chunking) -> Forecast:
        found = forecast(chunking)
        is_full = found.step_bytes + found.held_bytes > available_memory()
        if not found.fits and (is_full or found.device_bytes > free_bytes(device)):
            raise DoesNotFit(found)
        notes = (_WILL_CHUNK,) * bool(chunking.announcement) + chunking.notes
        return dataclasses.replace(found, notes=found.notes + notes)

    try:
        return chunking_if_needed(attempt, chunking, model, call)
    except DoesNotFit as error:
        return error.forecast


def _is_beyond_chunks(model: Model | None, call: Arguments) -> bool:
    """Whether NumPy's own work in a model cannot fit, or an observation counts once for each row.

    So it is where a column meets a flat array. Chunks would make that slip fit, and run for days.
    """

    def has_square_site(call: Arguments) -> bool:
        seeded = handlers.substitute(handlers.seed(model, 0), substitute_fn=init_to_uniform)
        sites = handlers.trace(seeded).get_trace(*call.args, **call.kwargs).values()
        observed = (site for site in sites if site["type"] == "sample" and site["is_observed"])
        pairs = [(np.shape(site["value"]), site["fn"].shape()) for site in observed]
        return any(
            max(own, default=1) > 1
            and np.broadcast_shapes(own, of_fn).count(max(own)) > own.count(max(own))
            for own, of_fn in pairs
        )

    try:
        return (
            model is not None
            and trace_abstractly(has_square_site, call, [model, call], None, free_bytes(None))[0]
        )
    except Exception as error:  # the attempt in chunks raises any other again
        return isinstance(error, MemoryError)


def _with_notes(error: DoesNotFit, chunking: Chunking) -> DoesNotFit:
    error.forecast = dataclasses.replace(
        error.forecast, notes=error.forecast.notes + chunking.notes
    )
    error.args = error.forecast, *error.args[1:]
    return error

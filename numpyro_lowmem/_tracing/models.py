"""Running a model for what its trace shows: its sites, their plates and their values."""

import math
import warnings
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to

from .._runtime.types import Arguments, Model, ModelTrace, PyTree


def fixed_point(position: PyTree) -> PyTree:
    """A point shaped like `position` that owes nothing to a random stream."""
    leaves, structure = jax.tree.flatten(position)
    return jax.tree.unflatten(structure, [_wave(x.shape, x.dtype, n) for n, x in enumerate(leaves)])


def _wave(shape: tuple[int, ...], dtype: Any, offset: int) -> Any:
    values = 0.5 * np.sin(1.0 + offset + np.arange(math.prod(shape)))
    return jax.device_put(values.reshape(shape).astype(dtype))


def fixed_value(distribution: Any, name: str, sample_shape: tuple[int, ...] = ()) -> Any:
    """A point of a distribution's support, which differs from one name to another."""
    support, shape = distribution.support, distribution.shape(sample_shape)
    if support.is_discrete:
        return support.feasible_like(jax.numpy.zeros(shape, int)).astype(int)
    transform, offset = biject_to(support), zlib.crc32(name.encode()) % 100
    return transform(_wave(transform.inverse_shape(shape), jax.numpy.result_type(float), offset))


def at_fixed_point(model: Model) -> Model:
    """The model with each continuous latent at a fixed point of its support."""

    def latent(site: dict[str, Any]) -> Any:
        if site["type"] != "sample" or site["value"] is not None:
            return None
        if site["fn"].support.is_discrete:
            return None  # a seeded draw serves, and has the right dtype
        return fixed_value(site["fn"], site["name"], site["kwargs"]["sample_shape"])

    return handlers.substitute(model, substitute_fn=latent)


def trace_at_fixed_point(model: Model, call: Arguments) -> ModelTrace:
    """The model's trace, computed eagerly."""
    args, kwargs = call
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user has had the model's warnings once already
        return handlers.trace(handlers.seed(at_fixed_point(model), 0)).get_trace(*args, **kwargs)


def trace_given(model: Model, latents: Mapping[str, Any], call: Arguments) -> ModelTrace:
    """The model's trace with these latents. Any other is drawn with a fixed key."""

    def latent(site: dict[str, Any]) -> Any:
        return latents.get(site["name"]) if site["type"] == "sample" else None

    seeded = handlers.substitute(handlers.seed(model, 0), substitute_fn=latent)
    return handlers.trace(seeded).get_trace(*call.args, **call.kwargs)


def deterministic_values(
    model: Model, latents: Mapping[str, Any], call: Arguments
) -> dict[str, Any]:
    """The model's deterministic sites, given its latents."""
    trace = trace_given(model, latents, call)
    return {name: site["value"] for name, site in trace.items() if site["type"] == "deterministic"}


def plate_dims(trace: ModelTrace) -> dict[str, list[str | None]]:
    """For each site, the plate that each axis of its value belongs to, if any."""
    sizes = {site["name"]: site["args"] for site in trace.values() if site["type"] == "plate"}
    dims = {}
    for name, site in trace.items():
        if site["type"] not in ("sample", "deterministic") or not hasattr(site["value"], "shape"):
            continue
        shape = site["value"].shape
        batch = len(shape) - (site["fn"].event_dim if site["type"] == "sample" else 0)
        axes: list[str | None] = [None] * len(shape)
        for frame in site.get("cond_indep_stack", ()):
            axis = batch + frame.dim
            if axis >= 0 and frame.name in sizes and shape[axis] == sizes[frame.name][0]:
                axes[axis] = frame.name
        if any(axes):
            dims[name] = axes
    return dims

"""Recognising a model by what it does at one fixed point, in any version of JAX."""

import math
import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to

from .digest import array_digest, closed_over, data_digests, differences

# Of the summed magnitudes: far above float32's rounding, on any device.
_TOLERANCE = 1e-4


def fixed_point(position: Any) -> Any:
    """A point shaped like `position` that owes nothing to a random stream."""
    leaves, structure = jax.tree.flatten(position)
    return jax.tree.unflatten(structure, [_wave(x.shape, x.dtype, n) for n, x in enumerate(leaves)])


def _wave(shape: tuple[int, ...], dtype: Any, offset: int) -> Any:
    values = 0.5 * np.sin(1.0 + offset + np.arange(math.prod(shape)))
    return jax.device_put(values.reshape(shape).astype(dtype))


def at_fixed_point(model: Callable[..., Any]) -> Callable[..., Any]:
    """The model with each continuous latent at a fixed point of its support."""

    def latent(site: dict[str, Any]) -> Any:
        if site["type"] != "sample" or site["value"] is not None:
            return None
        support, shape = site["fn"].support, site["fn"].shape(site["kwargs"]["sample_shape"])
        if support.is_discrete:
            return None  # a seeded draw serves, and has the right dtype
        transform, offset = biject_to(support), zlib.crc32(site["name"].encode()) % 100
        return transform(
            _wave(transform.inverse_shape(shape), jax.numpy.result_type(float), offset)
        )

    return handlers.substitute(model, substitute_fn=latent)


def trace_at_fixed_point(
    model: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user has had the model's warnings once already
        return handlers.trace(handlers.seed(at_fixed_point(model), 0)).get_trace(*args, **kwargs)


def deterministic_values(
    model: Callable[..., Any], latents: Mapping[str, Any], args: Any, kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The model's deterministic sites, given its latents."""

    def latent(site: dict[str, Any]) -> Any:
        return latents.get(site["name"]) if site["type"] == "sample" else None

    seeded = handlers.substitute(handlers.seed(model, 0), substitute_fn=latent)
    trace = handlers.trace(seeded).get_trace(*args, **kwargs)
    return {name: site["value"] for name, site in trace.items() if site["type"] == "deterministic"}


def model_identity(
    model: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Plain data that tells a model and its data from any other, and the model's trace."""
    try:
        trace = trace_at_fixed_point(model, args, kwargs)
        probe = probe_trace(trace)
    except Exception:
        # The point is ours, so a model that cannot be run at it is not at fault.
        trace, probe = {}, {"sites": {}, "numbers": {}}
    return {**probe, "closed_over": closed_over(model), "data": data_digests((args, kwargs))}, trace


def model_differences(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """How the sites of two `model_identity`s differ, beyond rounding."""
    return differences(was["sites"], now["sites"]) + number_differences(
        was["numbers"], now["numbers"]
    )


def probe_trace(trace: Mapping[str, Any]) -> dict[str, Any]:
    """Each site's shape and data, and its log density or value, as plain data."""
    sites, numbers = {}, {}
    subsampled = any(site["type"] == "plate" and site["args"][1] for site in trace.values())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, site in trace.items():
            if site["type"] == "deterministic":
                numbers[f"the value of {name!r}"] = condense(site["value"])
            elif site["type"] == "sample":
                kind = "observed" if site["is_observed"] else "latent"
                sites[f"site {name!r}"] = f"{kind}{list(np.shape(site['value']))}"
                numbers[f"the log density of {name!r}"] = condense(_log_density(site))
                # Floats may have been computed, and so rounded, inside the model.
                exact = np.asarray(site["value"]).dtype.kind in "biu"
                if site["is_observed"] and exact and not subsampled:
                    sites[f"the data at {name!r}"] = array_digest(site["value"])
    return {"sites": sites, "numbers": numbers}


def condense(tree: Any) -> list[float]:
    """A weighted sum of the finite values, and the same of their magnitudes."""
    total = size = 0.0
    for leaf in jax.tree.leaves(tree):
        values = np.asarray(leaf).real.astype(np.float64).ravel()
        # Uneven weights make the order of the values count.
        values *= np.linspace(1, 2, values.size)
        finite = values[np.isfinite(values)]
        total, size = total + finite.sum(), size + np.abs(finite).sum()
    return [float(total), float(size)]


def number_differences(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A line for each of `condense`'s results that has moved by more than rounding."""
    return [
        f"{name} differs, so the model or its data has changed"
        for name in was
        if name in now
        and abs(was[name][0] - now[name][0]) > _TOLERANCE * max(was[name][1], now[name][1], 1)
    ]


def plate_dims(trace: Mapping[str, Any]) -> dict[str, list[str | None]]:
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


def _log_density(site: dict[str, Any]) -> Any:
    density = site["fn"].log_prob(site["value"])
    return density if site["scale"] is None else np.asarray(density) * np.asarray(site["scale"])

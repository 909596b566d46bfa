"""Checking, before sampling, that "recompute" can rebuild its sites."""

from typing import Any

import jax
import numpy as np
from numpyro import handlers

from .._collect.reducers import REDUCERS
from .._collect.rules import DROP, RECOMPUTE
from .._runtime.messages import listing, warn
from .._runtime.types import Arguments, Model, PRNGKey
from .._tracing.float64 import narrowed
from .._tracing.models import deterministic_values
from .._tracing.traced import Traced
from .program import Program


def recomputed_sites(program: Program) -> dict[str, dict[str, Any]]:
    """The shape and dtype of each site that is to be recomputed."""
    request, selection = program.request, program.selection
    names = [name for name, action in selection.actions.items() if action == RECOMPUTE]
    if not names:
        return {}
    position: Any = program.position(program.state)
    refusal = f"Cannot recompute {listing(names)}"
    if request.model is None or request.postprocess_fn is not None:
        raise ValueError(
            f"{refusal}: that needs a kernel with a model, and no postprocess_fn. Keep or drop it."
        )
    for name in names:
        if name in position:
            raise ValueError(
                f"Cannot recompute {name!r}: it is a latent, and only a deterministic site can be "
                'rebuilt. Keep it, or make it smaller with "float16".'
            )
    if lost := [
        name for name in position if selection.actions.get(name, DROP) in (DROP, *REDUCERS)
    ]:
        raise ValueError(
            f"{refusal} without the draws of the latent {listing(lost)}. Keep every latent."
        )
    if narrow := [f.name for f in selection.schema.fields if f.narrowed and f.name in position]:
        warn(
            f"{listing(names)} will be recomputed from the rounded draws of {listing(narrow)}, and "
            "so carry that rounding. Store those in full to avoid it."
        )

    draw = program.postprocess(request.call)(position)
    latents = {name: draw[name] for name in position}
    rebuilt = deterministic_values(request.model, latents, request.call)
    random = _random_sites(request.model, latents, request.call)
    for name in names:
        is_array = hasattr(rebuilt.get(name), "shape")
        is_same = is_array and np.allclose(rebuilt[name], draw[name], 1e-3, 1e-5, equal_nan=True)
        if not is_same or name in random:
            raise ValueError(
                f"Cannot recompute {name!r}: it is not one array that follows from the latents "
                "and the data alone. Keep or drop it."
            )
    arrays = {name: jax.numpy.asarray(draw[name]) for name in names}
    arrays = narrowed(arrays) if request.in_float64 else arrays
    return {name: {"shape": list(a.shape), "dtype": a.dtype.name} for name, a in arrays.items()}


def _random_sites(model: Model, latents: dict[str, Any], call: Arguments) -> set[str]:
    """The deterministic sites that depend on a key, as those below an enumerated latent do."""

    def values(key: PRNGKey) -> dict[str, Any]:
        sites = deterministic_values(handlers.seed(model, key), latents, call).items()
        return {name: value for name, value in sites if hasattr(value, "shape")}

    traced = Traced.of(values, jax.random.key(0))
    return {name for leaf, name in enumerate(traced.shapes) if any(traced.only([leaf]).used)}

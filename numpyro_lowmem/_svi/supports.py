"""Telling the user of a latent that an automatic guide cannot keep in its support.

Such a guide takes each support from the model's first trace, so it fits the wrong family where a
support depends on another latent. No correction of its draws could mend that fit.
"""

import contextlib
import warnings
from typing import Any

import jax
from numpyro import handlers
from numpyro.infer.autoguide import AutoGuide

from .._runtime.messages import listing, warn_and_go_on
from .._runtime.types import Arguments
from .._tracing.traced import Traced


def warn_of_dependent_supports(guide: object, call: Arguments) -> None:
    """Call it once the guide has set itself up."""
    names: list[str] = []
    if isinstance(guide, AutoGuide) and guide.prototype_trace:
        # A model that cannot be traced is not at fault, and it has given its warnings already.
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            names = _dependent_supports(guide, call)
    if names:
        warn_and_go_on(
            f"The support of {listing(names)} depends on another latent, but an automatic guide "
            "fixes it at its first value, as in stock. The fit is then wrong, and its draws may "
            "lie outside the support. Sample a latent with fixed bounds and compute this one from "
            "it, or write a guide by hand."
        )


def _dependent_supports(guide: AutoGuide, call: Arguments) -> list[str]:
    sites = guide.prototype_trace.values()
    latents = {s["name"]: s for s in sites if s["type"] == "sample" and not s["is_observed"]}
    computed = [
        name
        for name, site in latents.items()
        if not site["fn"].support.is_discrete and _bounds(site)
    ]

    def bounds(values: dict[str, Any]) -> list[list[jax.Array]]:
        model = handlers.substitute(handlers.seed(guide.model, 0), data=values)
        trace = handlers.trace(model).get_trace(*call.args, **call.kwargs)
        return [_bounds(trace[name]) for name in computed]

    if not computed:
        return []
    traced = Traced.of(bounds, {name: site["value"] for name, site in latents.items()})
    numbered = jax.tree.unflatten(traced.structure, range(len(traced.leaf_shapes)))
    pairs = zip(computed, numbered, strict=True)
    return [name for name, numbers in pairs if any(traced.only(numbers).used)]


def _bounds(site: dict[str, Any]) -> list[jax.Array]:
    """The parts of a site's support that JAX has computed."""
    return [leaf for leaf in jax.tree.leaves(site["fn"].support) if isinstance(leaf, jax.Array)]

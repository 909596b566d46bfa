"""The log-likelihood as a function of one draw."""

from collections.abc import Mapping
from typing import Any

from numpyro import handlers
from numpyro.infer import log_likelihood as stock_log_likelihood

from .._runtime.precision import full_products
from .._runtime.types import Arguments
from .._tracing.models import trace_given
from .enumeration import summed_likelihood
from .function import DrawFunction
from .guard import Guard, MissingLatentError
from .samples import Samples


def trace_likelihood(guard: Guard, samples: Samples, call: Arguments) -> DrawFunction:
    """Stock's. It returns a dict by observed site. `guard` wraps the model."""

    def model() -> None:  # the model's keywords may be named like stock's own
        guard(*call.args, **call.kwargs)

    with full_products():
        return samples.trace(
            lambda draw: stock_log_likelihood(model, draw, batch_ndims=0), guard.in_float64
        )


def trace_marginal_likelihood(guard: Guard, samples: Samples, call: Arguments) -> DrawFunction:
    """The same, with the discrete latents that the sampler enumerated summed out."""
    guard.trusts_own_key = False
    try:
        return trace_likelihood(guard, samples, call)
    except MissingLatentError as error:
        missing = error

    def summed(draw: dict[str, Any]) -> dict[str, Any]:
        params = handlers.substitute(guard.sizes, substitute_fn=lambda site: _param(site, draw))
        plain = trace_given(params, draw, call)
        lacking = {
            name: site
            for name, site in plain.items()
            if site["type"] == "sample" and not site["is_observed"] and name not in draw
        }
        names = [name for name, site in lacking.items() if _was_enumerated(site, samples)]
        if not names:
            raise missing
        guard.allow(names)
        guarded = handlers.substitute(guard, substitute_fn=lambda site: _param(site, draw))
        found = summed_likelihood(guarded, draw, names, plain, call)
        if len(names) < len(lacking):
            raise missing
        return found

    with full_products():
        return samples.trace(summed, guard.in_float64)


def _param(site: Mapping[str, Any], draw: Mapping[str, Any]) -> Any:
    """As in stock, params may come among the draws."""
    return draw.get(site["name"]) if site["type"] == "param" else None


def _was_enumerated(site: Mapping[str, Any], samples: Samples) -> bool:
    """NUTS enumerates a discrete latent that is not marked, too, and then has no draws of it."""
    if not site["fn"].has_enumerate_support:
        return False
    latents = samples.origin.latents if samples.origin else ()
    is_marked = site["infer"].get("enumerate") == "parallel"
    return is_marked or (bool(latents) and site["name"] not in latents)

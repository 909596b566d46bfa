"""A model as a potential, found by tracing it. NumPyro's own kernels run the model eagerly."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.infer import init_to_uniform
from numpyro.infer.util import ParamInfo, compute_log_probs, initialize_model
from numpyro.util import while_loop

from .. import _upstream
from .._runtime.messages import listing
from .._runtime.types import Arguments, Model, ModelTrace, PRNGKey, PyTree
from .._tracing.leaks import call_compiled
from .state import TreePotential

# As in NumPyro.
_RADIUS, _ATTEMPTS = 2, 100

PotentialOf = Callable[..., TreePotential]
"""It takes the model's arguments, and holds no data."""


class Found(NamedTuple):
    """What tracing a model's start shows."""

    potential_of: PotentialOf
    start: ParamInfo
    is_valid: dict[str, jax.Array]
    """Whether each parameter of a distribution is in its range, by the error to give if not."""


def find_start(key: PRNGKey, model: Model, call: Arguments, strategy: Any, given: PyTree) -> Found:
    """Where a chain starts: at the `given` latents, or else where the `strategy` puts it."""
    start, potential_of, *_ = initialize_model(
        key,
        model,
        init_strategy=strategy,
        dynamic_args=True,
        model_args=call.args,
        model_kwargs=call.kwargs,
    )
    if not sum(x.size for x in jax.tree.leaves(start.z)):
        raise ValueError(
            "The model has no continuous latent, so LowRankNUTS has nothing to sample. Check that "
            "not every site is given obs=. For discrete latents alone, use "
            "Predictive(infer_discrete=True)."
        )
    potential = potential_of(*call.args, **call.kwargs)
    if given is not None:
        start = evaluated(potential, _like(given, start.z))
    elif (partial := strategy if hasattr(strategy, "func") else strategy()).func is init_to_uniform:
        start = _uniform_start(key, potential, start, partial.keywords.get("radius", _RADIUS))
    with handlers.trace() as at_start:
        _upstream.constrain(potential, start.z)
    return Found(potential_of, start, _validity(at_start))


def evaluated(potential: TreePotential, z: PyTree) -> ParamInfo:
    return ParamInfo(z, *jax.value_and_grad(potential)(z))


def are_finite(start: ParamInfo) -> jax.Array:
    return jnp.isfinite(ravel_pytree(start)[0]).all()


def _uniform_start(
    key: PRNGKey, potential: TreePotential, like: ParamInfo, radius: float
) -> ParamInfo:
    """`init_to_uniform` for all latents at once. Site by site, it takes seconds to compile."""
    flat, unravel = ravel_pytree(like.z)

    def attempt(carry: tuple[jax.Array, ParamInfo]) -> tuple[jax.Array, ParamInfo]:
        own = jax.random.fold_in(key, carry[0])
        z = unravel(jax.random.uniform(own, flat.shape, flat.dtype, -radius, radius))
        return carry[0] + 1, evaluated(potential, z)

    first = jnp.int32(0), jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), like)
    return while_loop(lambda c: (c[0] < _ATTEMPTS) & ~are_finite(c[1]), attempt, first)[1]


def with_params(model: Model, call: Arguments, strategy: Any) -> Model:
    """The model with fixed values for the params that it computes, the same for all chains.

    Otherwise the potential would hold values that exist only inside the trace of the start.
    This is the model's first call, so the arrays that it memoises are computed too.
    """

    def computed() -> dict[str, PyTree]:
        seeded = handlers.substitute(handlers.seed(model, 0), substitute_fn=strategy)
        sites = handlers.trace(seeded).get_trace(*call.args, **call.kwargs)
        return {
            name: site["value"]
            for name, site in sites.items()
            if site["type"] in ("param", "mutable")
            and any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(site["value"]))
        }

    params = call_compiled(computed, model, call)
    return handlers.substitute(model, data=params) if params else model


def impossible_sites(model: Model, call: Arguments, values: dict[str, Any]) -> list[str]:
    """The sites whose log probability is not finite at these values of the latents."""
    sums, _ = compute_log_probs(handlers.seed(model, 0), call.args, call.kwargs, values)
    return [name for name, total in sums.items() if not np.isfinite(total)]


def _like(given: PyTree, latents: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """A value of another shape could broadcast, and so change the model in silence."""
    if not isinstance(given, dict) or set(given) != set(latents):
        has = listing(given) if isinstance(given, dict) else "no names"
        raise ValueError(
            f"init_params must be a dict of the model's continuous latents, {listing(latents)}, "
            f"and has {has}. To give only some, pass init_strategy=init_to_value(values=...)."
        )
    for name, latent in latents.items():
        if jnp.shape(given[name]) != latent.shape:
            raise ValueError(
                f"init_params[{name!r}] has shape {jnp.shape(given[name])} for one chain, and "
                f"the unconstrained latent has {latent.shape}."
            )
    return {name: jnp.asarray(given[name], x.dtype) for name, x in latents.items()}


def _validity(sites: ModelTrace) -> dict[str, jax.Array]:
    """NumPyro checks a distribution's parameters only where it has their values."""
    is_valid = {}
    for name, site in sites.items():
        distribution = site["fn"] if site["type"] == "sample" else None
        while distribution is not None:
            checked = distribution.get_args() if _upstream.validates(distribution) else {}
            for parameter, value in checked.items():
                constraint = distribution.arg_constraints[parameter]
                if isinstance(value, jax.core.Tracer) and not constraints.is_dependent(constraint):
                    error = (
                        f"The {type(distribution).__name__} distribution at {name!r} got an "
                        f"invalid {parameter} parameter at the start: it must be {constraint}."
                    )
                    is_valid[error] = jnp.all(constraint(value))
            distribution = getattr(distribution, "base_dist", None)
    return is_valid

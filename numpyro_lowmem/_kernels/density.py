"""A model as a potential, found by tracing it. NumPyro's own kernels run the model eagerly."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.infer import init_to_uniform
from numpyro.infer.util import ParamInfo, initialize_model
from numpyro.util import while_loop

from .. import _upstream
from .._chunked.checks import Faults, ParameterWatch
from .._runtime.messages import listing
from .._runtime.types import Arguments, Model, PRNGKey, PyTree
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
    faults: Faults
    """Where the parameters of distributions are out of their ranges."""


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
    with (watch := ParameterWatch()):
        _upstream.constrain(potential, start.z)
    return Found(potential_of, start, watch.faults)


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

"""The state of a chain of `LowRankNUTS`, and the step from one state to the next."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import ParamInfo

from .._pickles import stable
from .._runtime.types import PRNGKey, PyTree
from .adaptation import SHORTEST_FOR_A_METRIC, Stage, Tuning, Warmup, adapt
from .integrator import Leapfrog, Point
from .metric import unit_metric
from .step_size import safe_step_size
from .trajectory import acceptance, transition

TreePotential = Callable[[PyTree], jax.Array]
"""The negative log density of unconstrained latents."""


@stable
class LowRankState(NamedTuple):
    """The fields mean what those of NumPyro's `HMCState` mean."""

    i: jax.Array
    z: PyTree
    z_grad: PyTree
    potential_energy: jax.Array
    energy: jax.Array
    num_steps: jax.Array
    accept_prob: jax.Array
    mean_accept_prob: jax.Array
    diverging: jax.Array
    adapt_state: Tuning
    rng_key: PRNGKey
    num_warmup: jax.Array
    warmup: Warmup | None
    """`None` when there is no warmup, or once `LowMemMCMC` has finished it."""


def first_state(
    key: PRNGKey,
    step_key: PRNGKey,
    potential: TreePotential,
    start: ParamInfo,
    rank: int,
    num_warmup: int,
) -> LowRankState:
    """A chain that has not moved yet."""
    # A weak type would change in the first step, and a loop's state must keep its types.
    z, energy, z_grad = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), start)
    position, unravel = ravel_pytree(z)
    tuning = Tuning(jnp.ones((), position.dtype), unit_metric(position, rank))
    if num_warmup < SHORTEST_FOR_A_METRIC:
        point = Point(position, energy, ravel_pytree(z_grad)[0])
        leapfrog = Leapfrog(lambda flat: potential(unravel(flat)), tuning.metric, tuning.step_size)
        tuning = tuning._replace(step_size=safe_step_size(step_key, point, leapfrog))
    zero = jnp.zeros((), jnp.result_type(energy, position))
    return LowRankState(
        i=jnp.int32(0),
        z=z,
        z_grad=z_grad,
        potential_energy=energy,
        energy=energy + zero,
        num_steps=jnp.int32(0),
        accept_prob=zero,
        mean_accept_prob=zero,
        diverging=jnp.array(False),
        adapt_state=tuning,
        rng_key=key,
        num_warmup=jnp.int32(num_warmup),
        warmup=Warmup.of(tuning, num_warmup) if num_warmup else None,
    )


def next_state(
    state: LowRankState, stage: Stage, potential: TreePotential, max_depth: int, target: float
) -> LowRankState:
    """One transition, and during warmup what is learnt from it."""
    (position, unravel), tuning, warmup = ravel_pytree(state.z), state.adapt_state, state.warmup
    start = Point(position, state.potential_energy, ravel_pytree(state.z_grad)[0])
    leapfrog = Leapfrog(lambda flat: potential(unravel(flat)), tuning.metric, tuning.step_size)
    key, momentum_key, leaf_key = jax.random.split(state.rng_key, 3)
    score = acceptance if warmup is None else functools.partial(stage.score, start)
    made = transition((momentum_key, leaf_key), start, leapfrog, max_depth, score)
    if warmup is not None:
        tuning, warmup = adapt(tuning, warmup, stage, start, made, target)
    accept_prob = made.effort.acceptance / made.effort.steps
    # As in stock, the mean starts again when warmup ends.
    count = 1 + jnp.where(stage.step < stage.length, stage.step, stage.step - stage.length)
    return state._replace(
        i=state.i + 1,
        z=unravel(made.point.position),
        z_grad=unravel(made.point.gradient),
        potential_energy=made.point.potential,
        energy=made.energy,
        num_steps=made.effort.steps,
        accept_prob=accept_prob,
        mean_accept_prob=state.mean_accept_prob + (accept_prob - state.mean_accept_prob) / count,
        diverging=made.effort.diverging,
        adapt_state=tuning,
        rng_key=key,
        warmup=warmup,
    )

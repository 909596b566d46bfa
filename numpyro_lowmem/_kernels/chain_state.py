"""The state of a `LowRankNUTS` chain, and one step from it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from numpyro.util import while_loop

from .._centring.structure import Structure
from .._pickles import stable
from .._runtime.forecast import tree_bytes
from .._runtime.options import MiB
from .._runtime.types import PRNGKey, PyTree
from .adaptation import (
    AdaptState,
    Warmup,
    adapt,
)
from .inert import add_stand_in, with_stand_in
from .mapped import MappedPotential
from .metric import Tree
from .trajectory import Leapfrog, Point, accept_prob, evaluator, nuts_transition
from .warmup_stage import WarmupStage

PotentialFn = Callable[[PyTree], jax.Array]
"""The negative log density of unconstrained latents."""

_MAX_SMALL_BYTES = 8 * MiB


@stable
class LowRankState(NamedTuple):
    """The state of `LowRankNUTS`. Fields that NumPyro's `HMCState` also has mean the same."""

    i: jax.Array
    z: PyTree
    z_grad: PyTree
    potential_energy: jax.Array
    energy: jax.Array
    num_steps: jax.Array
    accept_prob: jax.Array
    mean_accept_prob: jax.Array
    diverging: jax.Array
    adapt_state: AdaptState
    rng_key: PRNGKey
    num_warmup: jax.Array
    warmup: Warmup | None
    """`None` when there is no warmup, or once `LowMemMCMC` has finished it."""
    remainder: jax.Array | None = None
    """Under a learned centring, the part of the chain's position that `z` loses by rounding."""
    is_warm: jax.Array | None = None
    """Whether warmup goes on from the draws of a warm start. It is `None` without one."""
    inert: jax.Array | None = None
    """The flat latents that have a stand-in prior. It is `None` if all have priors of their own."""

    def new_warmup(self, num_warmup: int) -> Warmup:
        """Return empty buffers for one chain, with room for the draws of any warm start."""
        return Warmup.init(self.adapt_state, num_warmup, self.is_warm is not None)

    def counter_leaves(self) -> tuple[int, ...]:
        """Return the indices of the leaves that are equal in all chains: the step counters."""
        counters, leaves = (id(self.i), id(self.num_warmup)), jax.tree.leaves(self)
        return tuple(index for index, leaf in enumerate(leaves) if id(leaf) in counters)


def next_state(
    state: LowRankState,
    stage: WarmupStage,
    potential: PotentialFn,
    find_structure: Callable[[PyTree], Structure | None],
    max_depth: int,
    target: float,
) -> LowRankState:
    """Make one transition of one chain, and during warmup adapt to it."""
    position, unravel = ravel_pytree(state.z)
    stage = stage if state.is_warm is None else stage._replace(is_warm=state.is_warm)
    adapt_state, warmup, mapped = state.adapt_state, state.warmup, None
    start = Point(position, state.potential_energy, ravel_pytree(state.z_grad)[0])
    # Inertness was found at the start, and ends for good where the density proves to have a slope.
    inert = None if state.inert is None else state.inert & (start.gradient == 0)
    start = add_stand_in(start, inert)
    evaluate = with_stand_in(evaluator(lambda x: potential(unravel(x))), inert)
    if adapt_state.surrogate is not None and (structure := find_structure(state.z)) is not None:
        assert state.remainder is not None
        mapped = MappedPotential(evaluate, structure, adapt_state.surrogate)
        start, evaluate = mapped.enter(start, state.remainder), mapped.evaluate
    leapfrog = Leapfrog(evaluate, adapt_state.metric, adapt_state.step_size)
    key, momentum_key, tree_key = jax.random.split(state.rng_key, 3)
    score_fn = accept_prob if warmup is None else functools.partial(stage.score, start)
    limit = None if warmup is None else stage.depth_limit
    transition = nuts_transition(
        momentum_key, tree_key, start, leapfrog, max_depth, score_fn, limit
    )
    if warmup is not None:
        adapt_state, warmup = _in_warmup(
            stage,
            lambda old: adapt(*old, stage, start, transition, target, mapped),
            (adapt_state, warmup),
        )
    (point, remainder), stats = (
        transition.point.aux or (transition.point, state.remainder),
        transition.stats,
    )
    point = add_stand_in(point, inert, sign=-1)
    acceptance = stats.sum_accept_prob / stats.num_steps
    # As in stock, the mean starts again when warmup ends.
    count = 1 + jnp.where(stage.step < stage.num_warmup, stage.step, stage.step - stage.num_warmup)
    return state._replace(
        i=state.i + 1,
        z=unravel(point.position),
        z_grad=unravel(point.gradient),
        potential_energy=point.potential,
        energy=transition.energy,
        num_steps=stats.num_steps,
        accept_prob=acceptance,
        mean_accept_prob=state.mean_accept_prob + (acceptance - state.mean_accept_prob) / count,
        diverging=stats.diverging,
        adapt_state=adapt_state,
        rng_key=key,
        warmup=warmup,
        remainder=remainder,
        inert=inert,
    )


def is_small(buffers: PyTree) -> bool:
    """Return whether warmup's buffers cost less to carry to the end than a second loop does."""
    return tree_bytes(buffers) <= _MAX_SMALL_BYTES


def _in_warmup(stage: WarmupStage, update: Callable[[Tree], Tree], old: Tree) -> Tree:
    """Apply an update that only matters in warmup, and skip it afterwards if the state is small."""
    if not is_small(old):
        return update(old)
    # A loop of one turn or none works in place, where a branch would copy the buffers.
    first = stage.step < stage.num_warmup, old
    return while_loop(lambda c: c[0], lambda c: (jnp.array(False), update(c[1])), first)[1]

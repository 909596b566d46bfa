"""One NUTS transition: the leapfrog integrator, the U-turn criterion and tree doubling.

Sampling is multinomial within a subtree, and biased progressive between doublings (Betancourt 2017,
"A Conceptual Introduction to Hamiltonian Monte Carlo"). Only two endpoints and two proposals are
as long as the position: U-turns are tested on a sketch of the momenta.

The leaves of a trajectory are numbered from its back to its front. A subtree of level k is a run
of 2**k leaves that starts at a multiple of 2**k. Each is tested when its last leaf arrives.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.util import while_loop

from .._runtime.types import PRNGKey, PyTree
from .metric import Metric, precise_matmul, tree_where
from .threefry import threefry

ScoreFn = Callable[[jax.Array], jax.Array]
"""From a leapfrog step's energy error to the statistic, from 0 to 1, that tunes the step size."""

SKETCH_SIZE = 256
# A larger energy error is a divergence, as in stock.
_MAX_DELTA_ENERGY = 1000.0
# Few proposals are accepted, so from this many latents a branch is cheaper than a select.
_MIN_SIZE_TO_BRANCH = 2**14


class Point(NamedTuple):
    """A position, with the potential's value and gradient there."""

    position: jax.Array
    potential: jax.Array
    gradient: jax.Array
    aux: PyTree = None
    """Whatever else came of evaluating the potential."""


Evaluate = Callable[[jax.Array], Point]
"""From a flat position to its point."""


def evaluator(potential: Callable[[jax.Array], jax.Array]) -> Evaluate:
    """Return the function that evaluates a potential and its gradient."""
    return lambda position: Point(position, *jax.value_and_grad(potential)(position))


class Endpoint(NamedTuple):
    """An end of a trajectory. Its momentum points outwards, and is half a step ahead.

    Only that half step needs the gradient, so an endpoint does not keep it.
    """

    position: jax.Array
    momentum: jax.Array


class Leapfrog(NamedTuple):
    """The leapfrog integrator, with a fixed metric and step size."""

    evaluate: Evaluate
    metric: Metric
    step_size: jax.Array

    def endpoints(self, start: Point, momentum: jax.Array) -> tuple[Endpoint, Endpoint]:
        """Return the forward and the backward end of a trajectory that has only its start."""
        kick = self._half_kick(start.gradient)
        return Endpoint(start.position, momentum - kick), Endpoint(start.position, -momentum - kick)

    def step(self, end: Endpoint) -> tuple[Endpoint, Point, jax.Array]:
        """Take a step outwards. Return the new endpoint, its point, and the momentum there."""
        position = end.position + self.step_size * self.metric.velocity(end.momentum)
        point = self.evaluate(position)
        kick = self._half_kick(point.gradient)
        momentum = end.momentum - kick
        return Endpoint(position, momentum - kick), point, momentum

    def _half_kick(self, gradient: jax.Array) -> jax.Array:
        return self.step_size / 2 * self.metric.whiten_gradient(gradient)


def kinetic_energy(momentum: jax.Array) -> jax.Array:
    return jnp.sum(momentum**2) / 2


def accept_prob(delta_energy: jax.Array) -> jax.Array:
    """Return the Metropolis acceptance probability of a rise in energy."""
    return jnp.exp(-jnp.maximum(delta_energy, 0))


def sketch(momentum: jax.Array) -> jax.Array:
    """Project a momentum to a short vector, which nearly preserves dot products.

    NUTS stays exact with any U-turn test that gives the same answer from either end of a subtree.
    This map is fixed and linear, so reversing a subtree negates both sides of each dot product.
    """
    if momentum.size <= SKETCH_SIZE:
        return momentum
    whole, rest = jnp.split(momentum, [momentum.size // SKETCH_SIZE * SKETCH_SIZE])
    rows, last_row = whole.reshape(-1, SKETCH_SIZE), jnp.pad(rest, (0, SKETCH_SIZE - rest.size))
    # NumPy keeps this generator's stream the same in every release, as a resumed run needs.
    signs = np.random.RandomState(0).choice([-1, 1], len(rows))
    return precise_matmul(jnp.asarray(signs, momentum.dtype), rows) + last_row


class Momenta(NamedTuple):
    """The sketched momenta at a trajectory's ends, and their sum over all its leaves.

    All point to the front.
    """

    back: jax.Array
    front: jax.Array
    total: jax.Array

    def reverse(self) -> "Momenta":
        return Momenta(-self.front, -self.back, -self.total)


class UTurnCheckpoints(NamedTuple):
    """The sketched momenta at the start of the latest subtree, with a row for each level."""

    first: jax.Array
    """The momentum of the subtree's first leaf."""
    previous: jax.Array
    """The momentum of the leaf before that."""
    sum_before: jax.Array
    """The sum over all leaves before the subtree."""

    @classmethod
    def init(cls, momenta: Momenta, levels: int) -> "UTurnCheckpoints":
        """Start every level at the back. `add_leaf` replaces a row when a new subtree begins."""
        first = jnp.tile(momenta.back, (levels, 1))
        return cls(first, jnp.zeros_like(first), jnp.zeros_like(first))


def add_leaf(
    momenta: Momenta, checkpoints: UTurnCheckpoints, index: jax.Array, momentum: jax.Array
) -> tuple[Momenta, UTurnCheckpoints, jax.Array]:
    """Append a leaf's sketched momentum, and test the subtrees that it completes.

    The last result says, for each level from 1, whether such a subtree made a U-turn.
    """
    masks = (1 << jnp.arange(len(checkpoints.first), dtype=index.dtype)) - 1
    begins, ends = index & masks == 0, index & masks == masks
    here = UTurnCheckpoints(momentum, momenta.front, momenta.total)
    checkpoints = jax.tree.map(lambda x, old: jnp.where(begins[:, None], x, old), here, checkpoints)
    momenta = Momenta(momenta.back, momentum, momenta.total + momentum)

    whole = jax.tree.map(lambda rows: rows[1:], checkpoints)
    half = jax.tree.map(lambda rows: rows[:-1], checkpoints)
    turned = _has_turned(whole.first, momentum, momenta.total - whole.sum_before)
    # A subtree that has come full circle looks straight. Each half, with one leaf more, does not.
    turned |= _has_turned(whole.first, half.first, half.sum_before + half.first - whole.sum_before)
    turned |= _has_turned(half.previous, momentum, momenta.total - half.sum_before + half.previous)
    return momenta, checkpoints, turned & ends[1:]


def _has_turned(first: jax.Array, last: jax.Array, total: jax.Array) -> jax.Array:
    return jnp.minimum(jnp.sum(first * total, -1), jnp.sum(last * total, -1)) <= 0


class Proposal(NamedTuple):
    """The point that has been sampled from some leaves."""

    point: Point
    delta_energy: jax.Array
    """The point's energy minus that of the trajectory's start."""
    log_weight: jax.Array
    """The log of the summed weights of those leaves."""

    def replace_if(self, is_accepted: jax.Array, other: "Proposal") -> "Proposal":
        if self.point.position.size < _MIN_SIZE_TO_BRANCH:
            return tree_where(is_accepted, other, self)
        return jax.lax.cond(is_accepted, lambda: other, lambda: self)


class TrajectoryStats(NamedTuple):
    """Statistics over the leapfrog steps of a transition."""

    num_steps: jax.Array
    sum_accept_prob: jax.Array
    sum_score: jax.Array
    max_delta_energy: jax.Array

    @property
    def diverging(self) -> jax.Array:
        return self.max_delta_energy > _MAX_DELTA_ENERGY

    def update(self, delta_energy: jax.Array, score_fn: ScoreFn) -> "TrajectoryStats":
        accept_probs = self.sum_accept_prob + accept_prob(delta_energy)
        scores = self.sum_score + score_fn(delta_energy)
        return TrajectoryStats(
            self.num_steps + 1,
            accept_probs,
            scores,
            jnp.maximum(self.max_delta_energy, delta_energy),
        )


class Transition(NamedTuple):
    """The next point of a chain, and how it was reached."""

    point: Point
    energy: jax.Array
    stats: TrajectoryStats
    has_moved: jax.Array


class _RandomVariates(NamedTuple):
    """A leaf's random numbers. The last two are used only at the last leaf of a doubling."""

    leaf_uniform: jax.Array
    subtree_uniform: jax.Array
    reverses: jax.Array
    """Whether the next doubling is at the other end."""

    @classmethod
    def draw(cls, key: PRNGKey, index: jax.Array) -> "_RandomVariates":
        """Draw all three with one call of JAX's generator, as each call is slow to compile."""
        # Tied to the index, the key's schedule is not moved out of the loop as many small parts.
        bits = threefry(*jax.lax.optimization_barrier((jax.random.key_data(key)[:2], index)))
        leaf, subtree = (bits >> 8).astype(jnp.float32) / 2**24
        return cls(leaf, subtree, bits[1] & 1 == 1)


class _Trajectory(NamedTuple):
    """The carry of the loop over doublings."""

    front: Endpoint
    back: Endpoint
    momenta: Momenta
    proposal: Proposal
    stats: TrajectoryStats
    variates: _RandomVariates
    depth: jax.Array
    has_moved: jax.Array
    is_done: jax.Array


class _Subtree(NamedTuple):
    """The carry of the loop over the leaves of one doubling."""

    end: Endpoint
    momenta: Momenta
    checkpoints: UTurnCheckpoints
    proposal: Proposal
    stats: TrajectoryStats
    turned: jax.Array
    """The last result of `add_leaf`."""
    variates: _RandomVariates


def nuts_transition(
    momentum_key: PRNGKey,
    tree_key: PRNGKey,
    start: Point,
    leapfrog: Leapfrog,
    max_depth: int,
    score_fn: ScoreFn,
    depth_limit: jax.Array | None = None,
) -> Transition:
    """Double a trajectory from `start` until it turns or diverges, and sample a point of it.

    :param depth_limit: a limit below `max_depth`, for this transition alone.
    """
    last_depth = max_depth if depth_limit is None else jnp.minimum(depth_limit, max_depth)
    momentum = jax.random.normal(momentum_key, start.position.shape, start.position.dtype)
    momentum = jax.lax.optimization_barrier(momentum)
    kinetic = kinetic_energy(momentum)
    energy = start.potential + kinetic

    def extend(subtree: _Subtree) -> _Subtree:
        end, point, momentum = leapfrog.step(subtree.end)
        # Each difference is taken first, as it is small beside the energy itself.
        delta = (point.potential - start.potential) + (kinetic_energy(momentum) - kinetic)
        delta = jnp.where(jnp.isfinite(delta), delta, jnp.inf)
        stats = subtree.stats.update(delta, score_fn)
        momenta, checkpoints, turned = add_leaf(
            subtree.momenta, subtree.checkpoints, stats.num_steps, sketch(momentum)
        )
        variates = _RandomVariates.draw(tree_key, stats.num_steps)
        log_weight = jnp.logaddexp(subtree.proposal.log_weight, -delta)
        is_accepted = variates.leaf_uniform < jnp.exp(-delta - log_weight)
        proposal = subtree.proposal.replace_if(is_accepted, Proposal(point, delta, log_weight))
        proposal = proposal._replace(log_weight=log_weight)
        return _Subtree(end, momenta, checkpoints, proposal, stats, turned, variates)

    def double(old: _Trajectory) -> _Trajectory:
        front, back, momenta = tree_where(
            old.variates.reverses,
            (old.back, old.front, old.momenta.reverse()),
            (old.front, old.back, old.momenta),
        )

        def is_valid(subtree: _Subtree) -> jax.Array:
            has_turned = jnp.any(subtree.turned & (jnp.arange(max_depth) < old.depth))
            return ~(has_turned | subtree.stats.diverging)

        new = while_loop(
            lambda subtree: is_valid(subtree) & (subtree.stats.num_steps + 1 < 2 << old.depth),
            extend,
            _Subtree(
                end=front,
                momenta=momenta,
                checkpoints=UTurnCheckpoints.init(momenta, max_depth + 1),
                proposal=old.proposal._replace(log_weight=jnp.full_like(energy, -jnp.inf)),
                stats=old.stats,
                turned=jnp.zeros(max_depth, bool),
                variates=old.variates,
            ),
        )
        log_new, log_old = new.proposal.log_weight, old.proposal.log_weight
        is_accepted = is_valid(new) & (new.variates.subtree_uniform < jnp.exp(log_new - log_old))
        proposal = old.proposal.replace_if(is_accepted, new.proposal)
        return _Trajectory(
            front=new.end,
            back=back,
            momenta=new.momenta,
            proposal=proposal._replace(log_weight=jnp.logaddexp(log_new, log_old)),
            stats=new.stats,
            variates=new.variates,
            depth=old.depth + 1,
            has_moved=old.has_moved | is_accepted,
            is_done=new.turned.any() | new.stats.diverging | (old.depth + 1 == last_depth),
        )

    zero, false, sketched = jnp.zeros_like(energy), jnp.array(False), sketch(momentum)
    first = _Trajectory(
        *leapfrog.endpoints(start, momentum),
        momenta=Momenta(sketched, sketched, sketched),
        proposal=Proposal(start, zero, zero),
        stats=TrajectoryStats(jnp.int32(0), zero, zero, zero),
        # The first doubling can always go forwards: a momentum is as likely as its reverse.
        variates=_RandomVariates(jnp.float32(0), jnp.float32(0), false),
        depth=jnp.int32(0),
        has_moved=false,
        is_done=false,
    )
    last = while_loop(lambda trajectory: ~trajectory.is_done, double, first)
    proposal = last.proposal
    return Transition(proposal.point, energy + proposal.delta_energy, last.stats, last.has_moved)

"""One transition of NUTS: double a trajectory until it turns, and choose a point of it.

Points are chosen in proportion to their density within a doubling, and a doubling is favoured
over the points before it. Only the two edges and two candidates are as long as the position.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry_2x32
from numpyro.util import while_loop

from .._runtime.types import PRNGKey
from .metric import Metric, product, tree_where

# Testing a growing trajectory for U-turns, on a sketch of its momenta.
#
# The leaves of a trajectory are numbered from its back to its front. A *span* of level k is a run
# of
# 2**k leaves that starts at a multiple of 2**k. Each is tested when its last leaf arrives.

SKETCH_SIZE = 256


def sketch(momentum: jax.Array) -> jax.Array:
    """A short vector that has about the same dot products.

    NUTS stays exact with any test that gives the same answer from either end of a span. This map
    is fixed and linear, so reversing a span negates both sides of each dot product.
    """
    if momentum.size <= SKETCH_SIZE:
        return momentum
    whole, rest = jnp.split(momentum, [momentum.size // SKETCH_SIZE * SKETCH_SIZE])
    rows, last_row = whole.reshape(-1, SKETCH_SIZE), jnp.pad(rest, (0, SKETCH_SIZE - rest.size))
    # NumPy keeps this generator's stream the same in every release, as a resumed run needs.
    signs = np.random.RandomState(0).choice([-1, 1], len(rows))
    return product(jnp.asarray(signs, momentum.dtype), rows) + last_row


class Course(NamedTuple):
    """The sketched momenta of a trajectory, all pointing to its front."""

    back: jax.Array
    front: jax.Array
    total: jax.Array
    """Their sum over all leaves."""

    def reversed(self) -> "Course":
        return Course(-self.front, -self.back, -self.total)


class Spans(NamedTuple):
    """How the latest span of each level began. Each field has a row for each level."""

    first: jax.Array
    """The momentum of its first leaf."""
    previous: jax.Array
    """That of the leaf before."""
    earlier: jax.Array
    """The sum over all leaves before."""

    @classmethod
    def of_whole(cls, course: Course, levels: int) -> "Spans":
        """Spans that begin at the back. Those of the new leaves take their place as they begin."""
        first = jnp.tile(course.back, (levels, 1))
        return cls(first, jnp.zeros_like(first), jnp.zeros_like(first))


def add_leaf(
    course: Course, spans: Spans, number: jax.Array, momentum: jax.Array
) -> tuple[Course, Spans, jax.Array]:
    """Take in a leaf's sketched momentum. Also returns, by level from 1, if a span turned."""
    within = (1 << jnp.arange(len(spans.first), dtype=number.dtype)) - 1
    begins, ends = number & within == 0, number & within == within
    news = Spans(momentum, course.front, course.total)
    spans = jax.tree.map(lambda new, old: jnp.where(begins[:, None], new, old), news, spans)
    course = Course(course.back, momentum, course.total + momentum)

    whole = jax.tree.map(lambda rows: rows[1:], spans)
    half = jax.tree.map(lambda rows: rows[:-1], spans)
    turned = _has_turned(whole.first, momentum, course.total - whole.earlier)
    # A span that has come full circle looks straight. Each half, with one leaf more, does not.
    turned |= _has_turned(whole.first, half.first, half.earlier + half.first - whole.earlier)
    turned |= _has_turned(half.previous, momentum, course.total - half.earlier + half.previous)
    return course, spans, turned & ends[1:]


def _has_turned(first: jax.Array, last: jax.Array, total: jax.Array) -> jax.Array:
    return jnp.minimum(jnp.sum(first * total, -1), jnp.sum(last * total, -1)) <= 0


Potential = Callable[[jax.Array], jax.Array]
"""The negative log density of a flat position."""


class Point(NamedTuple):
    """A position, with the potential's value and gradient there."""

    position: jax.Array
    potential: jax.Array
    gradient: jax.Array


class Edge(NamedTuple):
    """An end of a trajectory. Its momentum points outwards, and is half a step ahead.

    That half step is all that the gradient there is needed for, so an edge does not keep it.
    """

    position: jax.Array
    momentum: jax.Array


class Leapfrog(NamedTuple):
    """Hamiltonian dynamics in steps of one size."""

    potential: Potential
    metric: Metric
    step_size: jax.Array

    def edges(self, start: Point, momentum: jax.Array) -> tuple[Edge, Edge]:
        """The forward and the backward end of a trajectory that is only its start."""
        kick = self._half_kick(start.gradient)
        return Edge(start.position, momentum - kick), Edge(start.position, -momentum - kick)

    def step(self, edge: Edge) -> tuple[Edge, Point, jax.Array]:
        """Move an edge outwards. Returns it, the point that it is at, and the momentum there."""
        position = edge.position + self.step_size * self.metric.velocity(edge.momentum)
        point = Point(position, *jax.value_and_grad(self.potential)(position))
        kick = self._half_kick(point.gradient)
        momentum = edge.momentum - kick
        return Edge(position, momentum - kick), point, momentum

    def _half_kick(self, gradient: jax.Array) -> jax.Array:
        return self.step_size / 2 * self.metric.pull(gradient)


def kinetic_energy(momentum: jax.Array) -> jax.Array:
    return jnp.sum(momentum**2) / 2


# The rise in energy that counts as a divergence, as in stock.
_DIVERGENCE = 1000.0
_LONG = 2**14

Score = Callable[[jax.Array], jax.Array]
"""How good a step was, from 0 to 1, given its rise in energy. Warmup tunes the step size by it."""


def acceptance(excess: jax.Array) -> jax.Array:
    """The chance that Metropolis would accept this rise in energy."""
    return jnp.exp(-jnp.maximum(excess, 0))


class Candidate(NamedTuple):
    """The point that has been chosen among some leaves."""

    point: Point
    excess: jax.Array
    """Its energy over that of the start."""
    log_weight: jax.Array
    """Of all those leaves together."""

    def or_else(self, is_taken: jax.Array, other: "Candidate") -> "Candidate":
        """Few leaves are taken, so long vectors are worth a branch that leaves them alone."""
        if self.point.position.size < _LONG:
            return tree_where(is_taken, other, self)
        return jax.lax.cond(is_taken, lambda: other, lambda: self)


class Effort(NamedTuple):
    """What the leapfrog steps of a transition came to."""

    steps: jax.Array
    acceptance: jax.Array
    """Summed over the steps."""
    score: jax.Array
    """Summed likewise."""
    worst: jax.Array
    """The largest rise in energy."""

    @property
    def diverging(self) -> jax.Array:
        return self.worst > _DIVERGENCE

    def after(self, excess: jax.Array, score: Score) -> "Effort":
        sums = self.acceptance + acceptance(excess), self.score + score(excess)
        return Effort(self.steps + 1, *sums, jnp.maximum(self.worst, excess))


class Luck(NamedTuple):
    """A leaf's random numbers. Only the last leaf of a doubling has its second and third used."""

    of_leaf: jax.Array
    of_doubling: jax.Array
    reverses: jax.Array
    """Whether the next doubling is at the other end."""

    @classmethod
    def of(cls, key: PRNGKey, number: jax.Array) -> "Luck":
        """All from one call of JAX's generator, as each call takes long to compile."""
        bits = threefry_2x32(jax.random.key_data(key)[:2], jnp.uint32([number, 0]))
        leaf, doubling = (bits >> 8).astype(jnp.float32) / 2**24
        return cls(leaf, doubling, bits[1] & 1 == 1)


class Transition(NamedTuple):
    """Where a chain goes next."""

    point: Point
    energy: jax.Array
    effort: Effort
    has_moved: jax.Array


class _Trajectory(NamedTuple):
    front: Edge
    back: Edge
    course: Course
    chosen: Candidate
    effort: Effort
    luck: Luck
    depth: jax.Array
    has_moved: jax.Array
    is_over: jax.Array


class _Doubling(NamedTuple):
    edge: Edge
    course: Course
    spans: Spans
    chosen: Candidate
    effort: Effort
    turned: jax.Array
    """For each level, whether the latest leaf ended a span that turned."""
    luck: Luck


def transition(
    keys: tuple[PRNGKey, PRNGKey],
    start: Point,
    leapfrog: Leapfrog,
    max_depth: int,
    score: Score = acceptance,
) -> Transition:
    """The next point of a chain that is at `start`."""
    momentum = jax.random.normal(keys[0], start.position.shape, start.position.dtype)
    kinetic = kinetic_energy(momentum)
    energy = start.potential + kinetic

    def grow(doubling: _Doubling) -> _Doubling:
        edge, point, momentum = leapfrog.step(doubling.edge)
        # Each difference is taken first, as it is small beside the energy itself.
        excess = (point.potential - start.potential) + (kinetic_energy(momentum) - kinetic)
        excess = jnp.where(jnp.isfinite(excess), excess, jnp.inf)
        effort = doubling.effort.after(excess, score)
        course, spans, turned = add_leaf(
            doubling.course, doubling.spans, effort.steps, sketch(momentum)
        )
        luck = Luck.of(keys[1], effort.steps)
        total = jnp.logaddexp(doubling.chosen.log_weight, -excess)
        is_taken = luck.of_leaf < jnp.exp(-excess - total)
        chosen = doubling.chosen.or_else(is_taken, Candidate(point, excess, total))
        chosen = chosen._replace(log_weight=total)
        return _Doubling(edge, course, spans, chosen, effort, turned, luck)

    def double(old: _Trajectory) -> _Trajectory:
        ends = (old.back, old.front, old.course.reversed()), (old.front, old.back, old.course)
        front, back, course = tree_where(old.luck.reverses, *ends)

        def is_sound(doubling: _Doubling) -> jax.Array:
            has_turned = jnp.any(doubling.turned & (jnp.arange(max_depth) < old.depth))
            return ~(has_turned | doubling.effort.diverging)

        new = while_loop(
            lambda doubling: is_sound(doubling) & (doubling.effort.steps + 1 < 2 << old.depth),
            grow,
            _Doubling(
                edge=front,
                course=course,
                spans=Spans.of_whole(course, max_depth + 1),
                chosen=old.chosen._replace(log_weight=jnp.full_like(energy, -jnp.inf)),
                effort=old.effort,
                turned=jnp.zeros(max_depth, bool),
                luck=old.luck,
            ),
        )
        weights = new.chosen.log_weight, old.chosen.log_weight
        is_taken = is_sound(new) & (new.luck.of_doubling < jnp.exp(weights[0] - weights[1]))
        chosen = old.chosen.or_else(is_taken, new.chosen)
        return _Trajectory(
            front=new.edge,
            back=back,
            course=new.course,
            chosen=chosen._replace(log_weight=jnp.logaddexp(*weights)),
            effort=new.effort,
            luck=new.luck,
            depth=old.depth + 1,
            has_moved=old.has_moved | is_taken,
            is_over=new.turned.any() | new.effort.diverging | (old.depth + 1 == max_depth),
        )

    zero, no, sketched = jnp.zeros_like(energy), jnp.array(False), sketch(momentum)
    first = _Trajectory(
        *leapfrog.edges(start, momentum),
        course=Course(sketched, sketched, sketched),
        chosen=Candidate(start, zero, zero),
        effort=Effort(jnp.int32(0), zero, zero, zero),
        luck=Luck(jnp.float32(0), jnp.float32(0), no),  # a momentum is as likely as its reverse
        depth=jnp.int32(0),
        has_moved=no,
        is_over=no,
    )
    last = while_loop(lambda trajectory: ~trajectory.is_over, double, first)
    return Transition(last.chosen.point, energy + last.chosen.excess, last.effort, last.has_moved)

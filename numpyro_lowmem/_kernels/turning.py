"""Testing a growing trajectory for U-turns, on a sketch of its momenta.

The leaves of a trajectory are numbered from its back to its front. A *span* of level k is a run of
2**k leaves that starts at a multiple of 2**k. Each is tested when its last leaf arrives.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .metric import product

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

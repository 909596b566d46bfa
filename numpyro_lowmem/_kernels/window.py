"""What warmup remembers of its draws and their gradients."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._pickles import stable
from .integrator import Point

# A window has as many rows as make this many numbers, within these bounds. More rows pay most on
# hierarchical models, whose correlations change from draw to draw.
_NUMBERS, _FEWEST_ROWS, _MOST_ROWS = 2**19, 32, 128
# Beyond so many latents memory comes first.
_MANY_LATENTS, _ROWS_FOR_MANY = 2**16, 24
_ROWS_PER_DIRECTION = 2
# The draws from this first share of the steps so far may be from before the chain had arrived.
_STALE_SHARE = 0.3


@stable
class Spread(NamedTuple):
    """Running sums of squares. Row 0 is of the draws, and row 1 of their gradients."""

    size: jax.Array
    mean: jax.Array
    squares: jax.Array

    @classmethod
    def empty(cls, position: jax.Array) -> "Spread":
        zeros = jnp.zeros((2, position.size), position.dtype)
        return cls(jnp.zeros((), position.dtype), zeros, zeros)

    def including(self, point: Point) -> "Spread":
        pair = jnp.stack([point.position, point.gradient])
        size, gap = self.size + 1, pair - self.mean
        return Spread(size, self.mean + gap / size, self.squares + gap**2 * (self.size / size))


@stable
class Window(NamedTuple):
    """Some recent draws and their gradients, a row for each, in no order."""

    draws: jax.Array
    gradients: jax.Array
    steps: jax.Array
    """The step that gave each row, or -1."""

    @classmethod
    def empty(cls, position: jax.Array, rank: int, num_warmup: int) -> "Window":
        rows = min(max(_NUMBERS // position.size, _FEWEST_ROWS), _MOST_ROWS)
        rows = _ROWS_FOR_MANY if position.size > _MANY_LATENTS else rows
        rows = max(min(max(rows, _ROWS_PER_DIRECTION * rank), num_warmup), rank)
        zeros = jnp.zeros((rows, position.size), position.dtype)
        return cls(zeros, zeros, jnp.full(rows, -1, jnp.int32))

    def offered(self, step: jax.Array, point: Point, is_wanted: jax.Array) -> "Window":
        """Put the point in place of the oldest, so often that the rows span half the steps."""
        is_taken = is_wanted & (step % (1 + step // (2 * len(self.steps))) == 0)
        oldest = jnp.argmin(self.steps)

        def put(rows: jax.Array, value: jax.Array) -> jax.Array:
            return rows.at[oldest].set(jnp.where(is_taken, value, rows[oldest]))

        return Window(*map(put, self, (point.position, point.gradient, step)))

    def fresh(self, step: jax.Array) -> jax.Array:
        """Whether each row should count at this step."""
        return self.steps >= _STALE_SHARE * step

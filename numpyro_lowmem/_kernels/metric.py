"""The metric: a linear map from a space in which the posterior is round to the latents' own."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._pickles import stable


@stable
class Metric(NamedTuple):
    """The map `A = diag(scale) (I + directionsᵀ diag(stretch - 1) directions)`.

    `A Aᵀ` is the inverse mass matrix. Momenta live in the round space, where they are standard
    normal. So a badly fitted or badly rounded metric costs time, and cannot bias the draws.
    """

    scale: jax.Array
    """One for each latent."""
    directions: jax.Array
    """Shaped (rank, latents), with orthonormal rows."""
    stretch: jax.Array
    """The posterior's width along each direction, after scaling. It is 1 for one not in use."""

    def velocity(self, momentum: jax.Array) -> jax.Array:
        """`A @ momentum`."""
        return self.scale * self._stretched(momentum)

    def pull(self, gradient: jax.Array) -> jax.Array:
        """`Aᵀ @ gradient`, which is the gradient in the round space."""
        return self._stretched(self.scale * gradient)

    def _stretched(self, vector: jax.Array) -> jax.Array:
        if not self.stretch.size:
            return vector
        along = product(self.directions, vector)
        return vector + product((self.stretch - 1) * along, self.directions)


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left @ right` in full precision, which a narrow direction needs as it nearly cancels.

    A CPU has no other, and yet is five times slower when it is asked for the highest.
    """
    highest = functools.partial(jnp.matmul, precision="highest")
    return jax.lax.platform_dependent(left, right, cpu=jnp.matmul, default=highest)


def unit_metric(position: jax.Array, rank: int) -> Metric:
    """The identity, with room for `rank` directions."""
    directions = jnp.zeros((rank, position.size), position.dtype)
    return Metric(jnp.ones_like(position), directions, jnp.ones(rank, position.dtype))

"""Welford's online estimator of means and variances, with weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._pickles import stable


@stable
class WelfordState(NamedTuple):
    """The running moments of a few vectors that are observed together, a row for each."""

    size: jax.Array
    """The sum of the weights: one for all elements, or one for each."""
    mean: jax.Array
    squares: jax.Array

    @classmethod
    def init(cls, like: jax.Array, rows: int = 2, is_weighted: bool = False) -> "WelfordState":
        zeros = jnp.zeros((rows, like.size), like.dtype)
        return cls(jnp.zeros(like.shape if is_weighted else (), like.dtype), zeros, zeros)

    def update(self, *vectors: jax.Array, weight: ArrayLike = 1) -> "WelfordState":
        size, delta = self.size + weight, jnp.stack(vectors) - self.mean
        mean = self.mean + weight * delta / size
        return WelfordState(size, mean, self.squares + delta**2 * (self.size / size * weight))

"""The families of priors that have a location and a scale, for unconstrained latents.

A prior gives each element's location and scale, given other latents and the elements before it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro.distributions import transforms

from .._runtime.types import PyTree

Place: TypeAlias = Callable[[ArrayLike, ArrayLike, PyTree], jax.Array]
"""From the location, the scale and the inputs of some elements to their values."""

_LOCATION_SCALE = (dist.Normal, dist.Cauchy, dist.Laplace, dist.Logistic, dist.StudentT)
# NumPyro constrains a latent by the same function, so the unconstrained latent is its argument.
_LINKS = (transforms.ExpTransform, transforms.SigmoidTransform, transforms.ZeroSumTransform)


class Independent(NamedTuple):
    """Elements that are independent, given other latents."""

    loc: ArrayLike
    scale: ArrayLike
    standard: dist.Distribution
    """The family's member with location 0 and scale 1."""

    def conditionals(self, value: jax.Array) -> tuple[ArrayLike, ArrayLike]:
        """Return each element's location and scale, at this value of the latent."""
        return self.loc, self.scale

    def generate(self, place: Place, inputs: PyTree) -> jax.Array:
        """Make the latent's elements in their order. The `inputs` are shaped like it."""
        return place(self.loc, self.scale, inputs)


class RandomWalk(NamedTuple):
    """A Gaussian random walk from 0, along the last axis."""

    scale: ArrayLike

    @property
    def standard(self) -> dist.Distribution:
        return standard_normal()

    def conditionals(self, value: jax.Array) -> tuple[ArrayLike, ArrayLike]:
        previous = jnp.concatenate([jnp.zeros_like(value[..., :1]), value[..., :-1]], -1)
        return previous, jnp.expand_dims(self.scale, -1)

    def generate(self, place: Place, inputs: PyTree) -> jax.Array:
        def step(previous: jax.Array, own: PyTree) -> tuple[jax.Array, jax.Array]:
            value = place(previous, self.scale, own)
            return value, value

        start = jnp.zeros_like(jax.tree.leaves(inputs)[0][..., 0])
        return _scan_last_axis(step, start, inputs)


class Correlated(NamedTuple):
    """A multivariate normal along the last axis."""

    loc: ArrayLike
    scale_tril: jax.Array

    @property
    def standard(self) -> dist.Distribution:
        return standard_normal()

    def conditionals(self, value: jax.Array) -> tuple[ArrayLike, ArrayLike]:
        def step(means: jax.Array, own: PyTree) -> tuple[jax.Array, jax.Array]:
            index, column, element = own
            return _condition(means, index, column, element), means[..., index]

        return self._scan(step, value), jnp.diagonal(self.scale_tril, 0, -2, -1)

    def generate(self, place: Place, inputs: PyTree) -> jax.Array:
        def step(means: jax.Array, own: PyTree) -> tuple[jax.Array, jax.Array]:
            index, column, element_inputs = own
            element = place(means[..., index], column[..., index], element_inputs)
            return _condition(means, index, column, element), element

        return self._scan(step, inputs)

    def _scan(self, step: Callable[..., tuple[jax.Array, jax.Array]], inputs: PyTree) -> jax.Array:
        """Go through the elements. The carry is the mean of all, given those before."""
        like = jax.tree.leaves(inputs)[0]
        means, indices = jnp.zeros_like(like) + self.loc, jnp.arange(like.shape[-1])
        return _scan_last_axis(step, means, (indices, self.scale_tril, inputs))


Prior: TypeAlias = Independent | RandomWalk | Correlated


def standard_normal() -> dist.Distribution:
    return dist.Normal(0.0, 1.0, validate_args=False)


def find_prior(distribution: dist.Distribution, latent: jax.Array) -> Prior | None:
    """Return the prior of a site's unconstrained latent, if its family is known."""
    prior = _prior_of(distribution)
    if prior is None or any(x.dtype.itemsize > latent.dtype.itemsize for x in _floats_in(prior)):
        return None
    # A prior that depends on an enumerated site has more axes.
    shape = distribution.shape()
    unconstrained = transforms.biject_to(distribution.support).inverse_shape(shape)
    fits = len(shape) <= latent.ndim and math.prod(unconstrained) <= latent.size
    return (
        prior if fits and np.broadcast_shapes(unconstrained, latent.shape) == latent.shape else None
    )


def _prior_of(distribution: dist.Distribution) -> Prior | None:
    # A subclass may have any density, so types must match exactly.
    family = type(distribution)
    if family in (dist.Independent, dist.ExpandedDistribution):
        return _prior_of(distribution.base_dist)
    if family in _LOCATION_SCALE:
        shape = (distribution.df,) if family is dist.StudentT else ()
        standard = family(*shape, 0.0, 1.0, validate_args=False)
        return Independent(distribution.loc, distribution.scale, standard)
    if family is dist.Gamma:
        mean, variance = _log_gamma_moments(distribution.concentration)
        return _nearly_normal(mean - jnp.log(distribution.rate), variance)
    if family is dist.Beta:  # its logit is the difference of two gammas' logs
        first, second = map(
            _log_gamma_moments, (distribution.concentration1, distribution.concentration0)
        )
        return _nearly_normal(first[0] - second[0], first[1] + second[1])
    if family is dist.GaussianRandomWalk:
        return RandomWalk(distribution.scale)
    if family is dist.MultivariateNormal:
        return Correlated(distribution.loc, jnp.asarray(distribution.scale_tril))
    if family in (dist.TransformedDistribution, dist.LogNormal, dist.ZeroSumNormal):
        return _transformed_prior(distribution)
    return None


def _transformed_prior(distribution: dist.TransformedDistribution) -> Prior | None:
    prior, steps = _prior_of(distribution.base_dist), list(distribution.transforms)
    if steps and type(steps[-1]) in _LINKS:
        steps.pop()
    for step in steps:
        if not (isinstance(prior, Independent) and type(step) is transforms.AffineTransform):
            return None
        prior = prior._replace(loc=step(prior.loc), scale=jnp.abs(step.scale) * prior.scale)
    return prior


def _nearly_normal(mean: ArrayLike, variance: ArrayLike) -> Prior:
    return Independent(mean, jnp.sqrt(variance), standard_normal())


def _log_gamma_moments(concentration: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Approximate the digamma and trigamma functions, which are slow to differentiate."""
    shifted, inverse = jnp.add(concentration, 0.5), jnp.divide(1, concentration)
    return jnp.log(shifted) - inverse, 1 / shifted + inverse**2


def _floats_in(prior: Prior) -> list[jax.Array]:
    arrays = (x for x in jax.tree.leaves(prior) if isinstance(x, jax.core.Tracer))
    return [x for x in arrays if jnp.issubdtype(x.dtype, jnp.floating) and not x.weak_type]


def _condition(
    means: jax.Array, index: jax.Array, column: jax.Array, element: jax.Array
) -> jax.Array:
    """Update the means for one element's value, by its column of the Cholesky factor."""
    return means + column * ((element - means[..., index]) / column[..., index])[..., None]


def _scan_last_axis(
    step: Callable[..., tuple[jax.Array, jax.Array]], carry: jax.Array, inputs: PyTree
) -> jax.Array:
    rows = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), inputs)
    return jnp.moveaxis(jax.lax.scan(step, carry, rows)[1], 0, -1)

"""Inert latents: those on which the density does not depend, and a stand-in prior for them.

NumPyro's `obs_mask` makes one for each observed element, and padding under a mask makes more. They
would drift without bound, and take the metric with them. A standard normal holds each in place, and
leaves the distribution of all other latents as it is.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.util import cond, identity

from .._runtime.messages import format_names
from .._runtime.types import PRNGKey, PyTree
from .naming import latent_name
from .trajectory import Evaluate, Point
from .warmup_stage import rounding_error

# A density that is the same this far out, on either side, has no wall and cannot be normalised.
_FAR = 1e9
# A GPU adds in any order, so equal potentials may differ by a few rounding errors.
_ROUNDING_ERRORS = 4
# A start such as 0 can have a gradient of 0 by chance, so a point this near it is tried too.
_JITTER = 0.1


def may_lack_prior(distribution: dist.Distribution) -> bool:
    """Return whether a site's elements may be without a proper prior. No others can be inert."""

    def may_be_flat(node: object) -> bool:
        is_foreign = not type(node).__module__.startswith("numpyro.")
        is_flat = isinstance(node, dist.MaskedDistribution | dist.ImproperUniform)
        return is_flat or (is_foreign and isinstance(node, dist.Distribution))

    return any(map(may_be_flat, jax.tree.leaves(distribution, is_leaf=may_be_flat)))


def find_inert(key: PRNGKey, evaluate: Evaluate, start: Point, z: PyTree) -> jax.Array:
    """Return which of the flat latents are inert. Each leaf of `z` is tried for walls by itself."""
    leaves, position = jax.tree.leaves(z), start.position
    leaf_of = jnp.concatenate([jnp.full(x.size, number) for number, x in enumerate(leaves)])
    noise = jax.random.uniform(key, position.shape, position.dtype, -_JITTER, _JITTER)
    has_slope = jnp.abs(evaluate(position + noise).gradient) > 0
    tolerance = _ROUNDING_ERRORS * rounding_error(start)

    def drop_if_walled(number: jax.Array, is_flat: jax.Array) -> jax.Array:
        own = is_flat & (leaf_of == number)

        def probe(is_flat: jax.Array) -> jax.Array:
            moves = jnp.array([-_FAR, 0, _FAR], position.dtype)
            potentials = jax.lax.map(lambda move: evaluate(position + own * move).potential, moves)
            return is_flat & ((jnp.ptp(potentials) <= tolerance) | ~own)

        return cond(own.any(), is_flat, probe, is_flat, identity)  # type: ignore[no-any-return]

    is_flat = (start.gradient == 0) & ~has_slope
    return jax.lax.fori_loop(0, len(leaves), drop_if_walled, is_flat)  # type: ignore[no-any-return]


def describe_inert(z: PyTree, inert: jax.Array) -> str:
    """Name the inert latents of a chain, or of the first of a batch. It is empty without any."""
    flags, counts = np.atleast_2d(np.asarray(inert)), {}
    chains, rest = len(flags), flags[0]
    for path, leaf in jax.tree.leaves_with_path(z):
        own, rest = np.split(rest, [leaf.size // chains])
        if own.any():
            counts[latent_name(path)] = int(own.sum())
    if not counts:
        return ""
    return (
        f"The density does not depend on {sum(counts.values()):,} of the elements of "
        f"{format_names(counts)}, as under a mask. They get standard normal draws, which mean "
        "nothing."
    )


def add_stand_in(point: Point, inert: jax.Array | None, sign: int = 1) -> Point:
    """Add the stand-in prior to a point of the model, or with a `sign` of -1 take it out."""
    if inert is None:
        return point
    values = jnp.where(inert, point.position, 0)
    return point._replace(
        potential=point.potential + (sign * jnp.sum(values**2) / 2).astype(point.potential.dtype),
        gradient=point.gradient + sign * values,
    )


def with_stand_in(evaluate: Evaluate, inert: jax.Array | None) -> Evaluate:
    return lambda position: add_stand_in(evaluate(position), inert)

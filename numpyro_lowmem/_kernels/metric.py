"""A diagonal plus low-rank metric, and its fit to draws and their gradients.

The metric is a linear map from a whitened space, where the posterior is nearly a standard normal,
to the space of the latents.

The fit is that of Seyboldt, Carlson and Carpenter, "Preconditioning Hamiltonian Monte Carlo by
minimizing Fisher divergence" (arXiv 2603.18845). The best inverse mass matrix Σ solves
Σ Cov(gradients) Σ = Cov(draws). For a Gaussian that is exact as soon as the draws span the space.
"""

import functools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from .._pickles import stable

Tree = TypeVar("Tree")

# Up to this many latents, the equation is solved in all directions.
_MAX_FULL_RANK = 64
# The default rank, by the largest number of latents that gets it. Each direction adds four passes
# over the latents to a leapfrog step. Beyond the last entry, the window is at its fewest rows and
# grows with the latents, and a hierarchical model was quicker without directions.
_DEFAULT_RANKS = {4096: 16, 16_384: 8}
_RIDGE = 1e-5
# A direction whose variance is within this factor of 1 is mostly noise, and is not used.
_EIGENVALUE_CUTOFF = 2.0
_SCALE_ITERATIONS = 4
# A latent's scale is at most this many standard deviations of its draws.
_MAX_SCALE = 2.0


@stable
class Metric(NamedTuple):
    """The map `A = diag(scale) (I + directionsᵀ diag(stretch - 1) directions)`.

    `A Aᵀ` is the inverse mass matrix. Momenta live in the whitened space, where they are standard
    normal. So a badly fitted or badly rounded metric costs time, and cannot bias the draws.
    """

    scale: jax.Array
    """The diagonal, with an entry for each latent."""
    directions: jax.Array
    """Shaped (rank, latents), with orthonormal rows."""
    stretch: jax.Array
    """The posterior's width along each direction, after scaling. It is 1 for an unused one."""

    def velocity(self, momentum: jax.Array) -> jax.Array:
        """Return `A @ momentum`."""
        return self.scale * self._apply_stretch(momentum)

    def whiten_gradient(self, gradient: jax.Array) -> jax.Array:
        """Return `Aᵀ @ gradient`, which is the gradient in the whitened space."""
        return self._apply_stretch(self.scale * gradient)

    def _apply_stretch(self, vector: jax.Array) -> jax.Array:
        if not self.stretch.size:
            return vector
        projection = precise_matmul(self.directions, vector)
        return vector + precise_matmul((self.stretch - 1) * projection, self.directions)


class FitSamples(NamedTuple):
    """The draws that a metric is fitted to, and the potential's gradient at each, as rows."""

    draws: jax.Array
    gradients: jax.Array
    mask: jax.Array
    """Which rows to use."""
    missing_variance: jax.Array
    """Each latent's `missing_gradient_variance`."""

    @property
    def weights(self) -> jax.Array:
        mask = self.mask.astype(self.draws.dtype)
        return mask / mask.sum()

    @property
    def centring(self) -> jax.Array:
        """The matrix that turns the rows into a root of their covariance, with no centred copy."""
        identity = jnp.eye(len(self.draws), dtype=self.draws.dtype)
        return jnp.sqrt(self.weights)[:, None] * (identity - self.weights)

    def residuals(self, scale: jax.Array) -> jax.Array:
        """Return scaled draws minus scaled gradients: zero in each direction that `scale` fits."""
        # Centring comes last, or XLA would keep a centred copy of both for the next scale.
        mean = self.weights @ self.draws / scale - self.weights @ self.gradients * scale
        return jnp.where(self.mask[:, None], self.draws / scale - self.gradients * scale - mean, 0)


def choose_rank(num_latents: int, requested: int | None) -> int:
    """Return the requested rank, or else the default. Neither exceeds `num_latents`."""
    if requested is not None:
        return min(requested, num_latents)
    if num_latents <= _MAX_FULL_RANK:
        return num_latents
    return next((rank for limit, rank in _DEFAULT_RANKS.items() if num_latents <= limit), 0)


def identity_metric(position: jax.Array, rank: int) -> Metric:
    """Return the identity, with room for `rank` directions."""
    directions = jnp.zeros((rank, position.size), position.dtype)
    return Metric(jnp.ones_like(position), directions, jnp.ones(rank, position.dtype))


def missing_gradient_variance(draw_var: jax.Array, grad_var: jax.Array) -> jax.Array:
    """Return the variance that the gradients lack because a jump or a hard bound has no gradient.

    For a smooth density the product of the two variances is at least 1, and the result is 0.
    """
    minimum = 1 / (_MAX_SCALE**4 * draw_var)
    return jnp.where(jnp.isfinite(minimum), jnp.maximum(minimum - grad_var, 0), 0)


def fit_scale(draw_var: jax.Array, grad_var: jax.Array, previous: jax.Array) -> jax.Array:
    """Fit a diagonal metric to variances. A latent with no valid fit keeps its previous scale."""
    scale = jnp.sqrt(jnp.sqrt(draw_var) / jnp.sqrt(grad_var))
    return jnp.where(jnp.isfinite(scale) & (scale > 0), scale, previous)


# On JAX 0.10's CPU, the decomposition of a batch of matrices waits for the threads that it runs
# on, and two at once can deadlock. So nothing here is batched, and mapped chains run in sequence.
@jax.custom_batching.sequential_vmap
def fit_metric(samples: FitSamples, scale: jax.Array, previous: Metric) -> Metric:
    """Fit a metric of the same rank as `previous`, which is returned if the fit is not finite.

    :param scale: a first guess at the diagonal.
    """
    rank = previous.stretch.size
    with jax.default_matmul_precision("highest"):
        if scale.size <= max(_MAX_FULL_RANK, rank):
            draws, gradients = samples.draws / scale, samples.gradients * scale
            missing_root = jnp.diag(scale * jnp.sqrt(samples.missing_variance))
            directions, stretch = _solve(samples, draws, gradients, missing_root, rank)
        else:
            scale = _fit_residual_scale(samples, scale, rank)
            residuals = samples.residuals(scale)
            basis = jnp.linalg.qr((_principal_components(residuals, rank).T @ residuals).T)[0].T
            draws, gradients = (
                samples.draws @ (basis / scale).T,
                samples.gradients @ (basis * scale).T,
            )
            missing_root = (basis * scale * jnp.sqrt(samples.missing_variance)).T
            rotation, stretch = _solve(samples, draws, gradients, missing_root, rank)
            directions = rotation @ basis
    is_needed = jnp.maximum(stretch, 1 / stretch) ** 2 > _EIGENVALUE_CUTOFF
    fitted = Metric(scale, directions, jnp.where(is_needed, stretch, 1))
    return tree_where(is_finite((directions, jnp.log(stretch))), fitted, previous)


def _fit_residual_scale(samples: FitSamples, scale: jax.Array, rank: int) -> jax.Array:
    """Fit the diagonal with the strongest correlations regressed out.

    They distort the plain diagonal, and a few directions cannot undo an error in every latent.
    """
    # Each component costs the diagonal a degree of freedom, and at least half are kept.
    is_used = jnp.arange(rank, 0, -1) <= samples.mask.sum() // 2
    # The missing variance is regressed out in proportion to the draws'. Otherwise the scale of a
    # latent between hard bounds would shrink in each iteration, down to rounding error.
    missing_ratio = samples.missing_variance / jnp.sum((samples.centring @ samples.draws) ** 2, 0)

    def refine(_: int, scale: jax.Array) -> jax.Array:
        components = _principal_components(samples.residuals(scale), rank) * is_used
        projection = samples.centring - components @ (components.T @ samples.centring)
        draw_var, grad_var = (
            jnp.sum((projection @ rows) ** 2, 0) for rows in (samples.draws, samples.gradients)
        )
        return fit_scale(draw_var, grad_var + missing_ratio * draw_var, scale)

    return jax.lax.fori_loop(0, _SCALE_ITERATIONS, refine, scale)


def _principal_components(rows: jax.Array, count: int) -> jax.Array:
    """Return the leading left singular vectors as columns, the strongest last."""
    return jnp.linalg.eigh(rows @ rows.T)[1][:, -count:]


def _solve(
    samples: FitSamples, draws: jax.Array, gradients: jax.Array, missing_root: jax.Array, rank: int
) -> tuple[jax.Array, jax.Array]:
    """Return the `rank` directions where Σ is furthest from the identity, and its root along each.

    The arrays are the samples in some basis. It works with square roots of their covariances, as in
    float32 the covariances themselves would lose a narrow direction to rounding.
    """
    ridge = _RIDGE**0.5 * jnp.eye(draws.shape[1], dtype=draws.dtype)

    def root(rows: jax.Array, *more: jax.Array) -> jax.Array:
        centred = jnp.sqrt(samples.weights)[:, None] * (rows - samples.weights @ rows)
        return jnp.linalg.qr(jnp.vstack([centred, *more, ridge]), "r")

    draw_root, grad_root = root(draws), root(gradients, missing_root)
    vectors, values = _svd(draw_root @ grad_root.T)
    directions, stretch = _svd(draw_root.T @ vectors / jnp.sqrt(values))
    if rank == stretch.size:
        return directions.T, stretch
    furthest = jax.lax.top_k(jnp.abs(jnp.log(stretch)), rank)[1]
    return directions.T[furthest], stretch[furthest]


def _svd(square: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the left singular vectors and the singular values, or NaN for a non-finite matrix."""
    is_valid = is_finite(square)
    # LAPACK may never return from an infinity.
    vectors, values, _ = jnp.linalg.svd(jnp.where(is_valid, square, 0))
    return jnp.where(is_valid, vectors, jnp.nan), jnp.where(is_valid, values, jnp.nan)


def precise_matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    """Return `left @ right` in full precision, which a narrow direction needs as it nearly cancels.

    A CPU always uses full precision, and yet is five times slower when asked for "highest".
    """
    highest = functools.partial(jnp.matmul, precision="highest")
    return jax.lax.platform_dependent(left, right, cpu=jnp.matmul, default=highest)


def is_finite(tree: object) -> jax.Array:
    """Return whether every element of a pytree is finite."""
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()


def tree_where(condition: jax.Array, if_true: Tree, if_false: Tree) -> Tree:
    """Select between two pytrees. Unlike `lax.cond`, it fuses and never synchronises a GPU."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)

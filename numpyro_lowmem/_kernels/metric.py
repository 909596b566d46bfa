"""The metric: a linear map from a space in which the posterior is round to the latents' own."""

import functools
from typing import NamedTuple, TypeVar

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


Tree = TypeVar("Tree")


def tree_where(condition: jax.Array, if_true: Tree, if_false: Tree) -> Tree:
    """Unlike `lax.cond`, it fuses with what is around it and never stops a GPU."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


# Fitting a metric to draws and their gradients, by minimising the Fisher divergence.
#
# The method is from Seyboldt, Carlson and Carpenter, "Preconditioning Hamiltonian Monte Carlo by
# minimizing Fisher divergence" (arXiv 2603.18845). The best inverse mass matrix Σ solves
# Σ Cov(gradients) Σ = Cov(draws). For a Gaussian that is exact as soon as the draws span the space.


WHOLE_SPACE = 64
"""Up to so many latents, the equation is solved in all directions."""
_RIDGE = 1e-5
# A direction whose variance is within this factor of 1 is more noise than help.
_NEGLIGIBLE = 2.0
_ROUNDS = 4
# A latent's scale is at most this many standard deviations of its draws.
_WIDEST = 2.0


class Evidence(NamedTuple):
    """Draws, the potential's gradient at each, and whether each counts."""

    draws: jax.Array
    gradients: jax.Array
    counts: jax.Array
    unseen: jax.Array
    """For each latent, its `unseen_variance`."""

    @property
    def shares(self) -> jax.Array:
        counts = self.counts.astype(self.draws.dtype)
        return counts / counts.sum()

    @property
    def centring(self) -> jax.Array:
        """Applied to rows, it gives a root of their covariance. That spares a centred copy."""
        identity = jnp.eye(len(self.draws), dtype=self.draws.dtype)
        return jnp.sqrt(self.shares)[:, None] * (identity - self.shares)

    def misfit(self, scale: jax.Array) -> jax.Array:
        """Scaled draws less scaled gradients. It is zero in each direction that `scale` suits."""
        # Centring comes last, or XLA would keep a centred copy of both for the next scale.
        mean = self.shares @ self.draws / scale - self.shares @ self.gradients * scale
        return jnp.where(
            self.counts[:, None], self.draws / scale - self.gradients * scale - mean, 0
        )


def unseen_variance(of_draws: jax.Array, of_gradients: jax.Array) -> jax.Array:
    """What the gradients' variance lacks, because a jump or a wall in the density has no gradient.

    For a smooth density the product of the two variances is at least 1, and nothing is lacking.
    """
    least = 1 / (_WIDEST**4 * of_draws)
    return jnp.where(jnp.isfinite(least), jnp.maximum(least - of_gradients, 0), 0)


def fit_scale(of_draws: jax.Array, of_gradients: jax.Array, earlier: jax.Array) -> jax.Array:
    """The diagonal solution, from variances. A latent that has none keeps its scale."""
    scale = jnp.sqrt(jnp.sqrt(of_draws) / jnp.sqrt(of_gradients))
    return jnp.where(jnp.isfinite(scale) & (scale > 0), scale, earlier)


# On JAX 0.10's CPU, the decomposition of a batch of matrices waits for the threads that it runs
# on, and two at once can wait for ever. So nothing here is batched, and mapped chains take turns.
@jax.custom_batching.sequential_vmap
def fit_metric(seen: Evidence, scale: jax.Array, earlier: Metric) -> Metric:
    """A metric of the rank of `earlier`, which is kept if the fit is not finite.

    :param scale: a first guess at the diagonal.
    """
    rank = earlier.stretch.size
    with jax.default_matmul_precision("highest"):
        if scale.size <= max(WHOLE_SPACE, rank):
            basis = jnp.eye(scale.size, dtype=scale.dtype)
        else:
            scale = _scale_of_the_rest(seen, scale, rank)
            misfit = seen.misfit(scale)
            basis = jnp.linalg.qr((_strongest(misfit, rank).T @ misfit).T)[0].T
        of_draws = seen.centring @ (seen.draws @ (basis / scale).T)
        of_gradients = seen.centring @ (seen.gradients @ (basis * scale).T)
        unseen = (basis * scale * jnp.sqrt(seen.unseen)).T
        turn, stretch = _solve([of_draws, jnp.vstack([of_gradients, unseen])], rank)
        directions = turn @ basis
    is_finite = jnp.isfinite(directions).all() & jnp.isfinite(jnp.log(stretch)).all()
    is_needed = jnp.maximum(stretch, 1 / stretch) ** 2 > _NEGLIGIBLE
    return tree_where(
        is_finite, Metric(scale, directions, jnp.where(is_needed, stretch, 1)), earlier
    )


def _scale_of_the_rest(seen: Evidence, scale: jax.Array, rank: int) -> jax.Array:
    """The diagonal of what is left when the strongest correlations are regressed out.

    They distort the plain diagonal, and a few directions cannot undo an error in every latent.
    """

    # Each takes a draw's worth of evidence from the diagonal, which keeps at least half.
    are_affordable = jnp.arange(rank, 0, -1) <= seen.counts.sum() // 2
    # A wall's push goes with the draws, so it is regressed out as they are. Were it left whole,
    # the scale of a latent between walls would shrink in each round, down to rounding.
    unseen = seen.unseen / jnp.sum((seen.centring @ seen.draws) ** 2, 0)

    def refine(_: int, scale: jax.Array) -> jax.Array:
        courses = _strongest(seen.misfit(scale), rank) * are_affordable
        rest = seen.centring - courses @ (courses.T @ seen.centring)
        of_draws, of_gradients = (jnp.sum((rest @ x) ** 2, 0) for x in (seen.draws, seen.gradients))
        return fit_scale(of_draws, of_gradients + unseen * of_draws, scale)

    return jax.lax.fori_loop(0, _ROUNDS, refine, scale)


def _strongest(misfit: jax.Array, count: int) -> jax.Array:
    """The combinations of rows that are longest, as orthonormal columns in rising order."""
    return jnp.linalg.eigh(misfit @ misfit.T)[1][:, -count:]


def _solve(roots: list[jax.Array], rank: int) -> tuple[jax.Array, jax.Array]:
    """The `rank` directions in which Σ is furthest from the identity, and its root along each.

    It works on `roots` of the covariances of the draws and of the gradients. In float32 the
    covariances themselves would lose a narrow direction to rounding.
    """
    ridge = _RIDGE**0.5 * jnp.eye(roots[0].shape[1], dtype=roots[0].dtype)
    of_draws, of_gradients = (jnp.linalg.qr(jnp.vstack([root, ridge]), "r") for root in roots)
    axes, lengths = _svd(of_draws @ of_gradients.T)
    directions, stretch = _svd(of_draws.T @ axes / jnp.sqrt(lengths))
    furthest = jax.lax.top_k(jnp.abs(jnp.log(stretch)), rank)[1]
    return directions.T[furthest], stretch[furthest]


def _svd(square: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The left singular vectors and the values. They are NaN for a matrix that is not finite."""
    is_finite = jnp.isfinite(square).all()
    # LAPACK may never return from an infinity.
    vectors, values, _ = jnp.linalg.svd(jnp.where(is_finite, square, 0))
    return jnp.where(is_finite, vectors, jnp.nan), jnp.where(is_finite, values, jnp.nan)


# The most latents for each rank. Each direction adds four passes over the latents to a leapfrog
# step. Beyond the last, the window is at its fewest rows and grows with the latents, and a
# hierarchical model was quicker without directions.
_RANKS = {4096: 16, 16_384: 8}


def rank_for(latents: int, asked: int | None) -> int:
    """The rank that was asked for, or else the default. Neither is more than `latents`."""
    if asked is not None:
        return min(asked, latents)
    if latents <= WHOLE_SPACE:
        return latents
    return next((rank for most, rank in _RANKS.items() if latents <= most), 0)

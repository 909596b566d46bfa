"""A warm start: a chain's map, metric and position, from draws and their gradients.

The fits use the gradients under the present posterior. So they hold for draws that are too narrow,
or that are of fewer rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from numpyro.util import fori_loop, while_loop

from .._centring.conditional import LikelihoodMoments, Surrogate
from .._centring.structure import Structure
from .._runtime.types import PRNGKey, PyTree
from .adaptation import AdaptState, Warmup, Window
from .chain_state import LowRankState, PotentialFn
from .mapped import MappedPotential
from .metric import FitSamples, Metric, fit_metric, fit_scale, identity_metric, is_finite
from .threefry import unrolled
from .trajectory import Evaluate, Point, evaluator
from .warm_draws import MatchedDraws

# A latent's score includes its children's under their map, so each round serves one more level.
_CENTRING_ROUNDS = 3
# The step size for a standard normal of D latents is about this over the fourth root of D.
_UNIT_STEP_SIZE = 1.2
# Two chains may pick the same draw, so even good draws are moved by this many deviations.
_MIN_SCATTER = 0.3
# A move is halved until the potential rises by less than the first, plus the second a latent.
_MAX_RISE, _MAX_RISE_PER_LATENT, _MAX_HALVINGS = 50, 5, 12


class WarmStart(NamedTuple):
    """All that a chain takes from the draws."""

    point: Point
    """The model's own. It is not finite if no draw is possible under this posterior."""
    adapt_state: AdaptState
    window: Window
    likelihood: LikelihoodMoments | None

    def seed(self, state: LowRankState, num_warmup: int) -> LowRankState:
        """Have a first state's warmup go on from the draws. They must be of all the latents."""
        state = state._replace(warm_draws=jnp.sum(self.window.steps >= 0, dtype=jnp.int32))
        if not num_warmup:
            return state
        warmup = Warmup.init(state.adapt_state, num_warmup, is_warm=True)
        if (window := warmup.window) is not None:
            count = min(len(window.steps), len(self.window.steps))
            window = jax.tree.map(lambda x, own: x.at[:count].set(own[:count]), window, self.window)
        warmup = warmup._replace(
            window=window,
            likelihood=self.likelihood,
            has_scale=jnp.array(True),
            has_directions=jnp.array(window is not None),
        )
        return state._replace(warmup=warmup)


def fit_warm_start(
    key: PRNGKey,
    draws: MatchedDraws,
    potential: PotentialFn,
    cold: PyTree,
    structure: Structure | None,
    rank: int,
) -> WarmStart:
    """Fit to the draws, and choose a point. The latents that they lack start as in `cold`."""
    (flat, unravel), is_warm = ravel_pytree(cold), draws.is_warm(cold)
    evaluate = evaluator(lambda x: potential(unravel(x)))
    cold_key, row_key, scatter_key = jax.random.split(unrolled(key), 3)

    def evaluate_draw(index: jax.Array) -> tuple[jax.Array, ...]:
        noise = jax.random.uniform(jax.random.fold_in(cold_key, index), flat.shape, flat.dtype, -1)
        point = evaluate(draws.unconstrained(index, potential, unravel(flat + noise)))
        is_valid = is_finite(point)
        rows = (jnp.where(is_valid, x, 0) for x in (point.position, point.gradient))
        return *rows, jnp.where(is_valid, 0, -1).astype(jnp.int32), point.potential

    *fields, potentials = jax.lax.map(evaluate_draw, jnp.arange(draws.num_draws))
    window, mapped, likelihood = Window(*fields), None, None
    is_valid = window.steps >= 0
    if structure is not None:
        mapped, likelihood = _fit_centring(window, evaluate, structure)
    samples = FitSamples(*window.in_space_of(mapped, is_valid), is_valid, jnp.zeros_like(flat))
    metric, spread = _fit_metric(samples, rank)

    def evaluate_position(position: jax.Array) -> Point:
        latents = position if mapped is None else mapped.latents(position)
        return evaluate(jnp.where(is_warm, latents, flat))

    row = jax.random.categorical(row_key, jnp.log(samples.weights))
    amount = jnp.sqrt(jnp.maximum(1 - spread, _MIN_SCATTER**2))
    move = amount * metric.velocity(jax.random.normal(scatter_key, flat.shape, flat.dtype))
    point = _scatter(evaluate_position, samples.draws[row], move, potentials[row])
    step_size = jnp.asarray(_UNIT_STEP_SIZE / flat.size**0.25, flat.dtype)
    return WarmStart(
        point, AdaptState(step_size, metric, mapped and mapped.surrogate), window, likelihood
    )


def _fit_centring(
    window: Window, evaluate: Evaluate, structure: Structure
) -> tuple[MappedPotential, LikelihoodMoments]:
    def refit(_: int, carry: tuple[Surrogate, LikelihoodMoments]) -> PyTree:
        mapped = MappedPotential(evaluate, structure, carry[0])

        def observe(moments: LikelihoodMoments, row: Window) -> tuple[LikelihoodMoments, None]:
            point = mapped.enter(Point(row.draws, jnp.zeros((), row.draws.dtype), row.gradients))
            return moments.update(mapped.observe(point), row.steps >= 0), None

        moments = jax.lax.scan(observe, empty, window)[0]
        return moments.fit(mapped.surrogate), moments

    empty = LikelihoodMoments.init(window.draws[0])
    first = Surrogate.init(window.draws[0]), empty
    surrogate, moments = fori_loop(0, _CENTRING_ROUNDS, refit, first)
    return MappedPotential(evaluate, structure, surrogate), moments


def _fit_metric(samples: FitSamples, rank: int) -> tuple[Metric, jax.Array]:
    """Return the metric, and the draws' variance as a share of the posterior's.

    That is the covariance of a draw and its gradient, which is 1 for draws of the posterior.
    """
    weights = samples.weights[:, None]
    draws, gradients = (x - (weights * x).sum(0) for x in (samples.draws, samples.gradients))
    draw_var, grad_var = ((weights * x**2).sum(0) for x in (draws, gradients))
    spread = jnp.nan_to_num((weights * draws * gradients).sum(0).mean())
    metric = identity_metric(draw_var, rank)
    metric = metric._replace(scale=fit_scale(draw_var, grad_var, metric.scale))
    if not rank:
        return metric, spread
    # The fit's ridge is for draws as wide as the posterior. A common factor changes nothing else.
    factor = jax.lax.rsqrt(jnp.mean(draw_var / metric.scale**2))
    widened = samples._replace(draws=factor * draws, gradients=factor * gradients)
    return fit_metric(widened, metric.scale, metric), spread


def _scatter(
    evaluate: Callable[[jax.Array], Point], draw: jax.Array, move: jax.Array, potential: jax.Array
) -> Point:
    """Move away from a draw, by less if the posterior has a wall or a neck that way."""
    limit = potential + _MAX_RISE + _MAX_RISE_PER_LATENT * draw.size

    def is_pending(carry: tuple[jax.Array, Point]) -> jax.Array:
        tries, point = carry
        return (tries < _MAX_HALVINGS) & ~(is_finite(point) & (point.potential < limit))

    def attempt(carry: tuple[jax.Array, Point]) -> tuple[jax.Array, Point]:
        return carry[0] + 1, evaluate(draw + move * (0.5 ** carry[0]).astype(draw.dtype))

    first = jnp.int32(0), Point(draw, jnp.full_like(potential, jnp.nan), draw)
    return while_loop(is_pending, attempt, first)[1]  # type: ignore[no-any-return]

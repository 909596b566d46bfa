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

from .._centring.conditional import Observation, Surrogate
from .._centring.structure import Structure
from .._centring.welford import WelfordState
from .._runtime.types import PRNGKey, PyTree
from .adaptation import AdaptState, CentringSearch, Window
from .chain_state import LowRankState, PotentialFn
from .inert import with_stand_in
from .mapped import MappedPotential
from .metric import FitSamples, Metric, fit_metric, fit_scale, is_finite, tree_where
from .trajectory import Evaluate, Point, evaluator
from .warm_draws import MatchedDraws

# A latent's score includes its children's under their map, so each round serves one more level.
_CENTRING_ROUNDS = 3
# The step size for a standard normal of D latents is about this over the fourth root of D.
_UNIT_STEP_SIZE = 1.2
# Draws are near the posterior if this share has a mean squared whitened gradient below this.
_MIN_NEAR_SHARE, _MAX_STEEPNESS = 0.9, 30
# Two chains may pick the same draw, so even good draws are moved by this many deviations.
_MIN_SCATTER = 0.3
# A move is halved until the potential rises by less than the first, plus the second a latent.
_MAX_RISE, _MAX_RISE_PER_LATENT, _MAX_HALVINGS = 10, 1, 12


class WarmStart(NamedTuple):
    """All that a chain takes from the draws."""

    point: Point
    """The model's own. It is not finite if no draw is possible under this posterior."""
    adapt_state: AdaptState
    window: Window
    centring: CentringSearch | None
    is_near: jax.Array
    """Whether the draws are near this posterior. Fits to others would hold the chain back."""

    def better_point(self, cold: Point) -> Point:
        """Return this point, unless the draws are far off and the cold start is the likelier."""
        is_likelier = self.is_near | ~(cold.potential < self.point.potential)
        return tree_where(is_finite(self.point) & is_likelier, self.point, cold)

    def seed(self, state: LowRankState, num_warmup: int) -> LowRankState:
        """Have a first state's warmup go on from the draws. They must be of all the latents."""
        state = state._replace(is_warm=self.is_near)
        if not num_warmup:
            return state
        cold = state.new_warmup(num_warmup)
        count = len(self.window.steps)
        window = cold.window and jax.tree.map(
            lambda x, y: x.at[:count].set(y), cold.window, self.window
        )
        warm = cold._replace(
            window=window,
            centring=self.centring,
            has_scale=jnp.array(True),
            has_directions=jnp.array(window is not None),
        )
        return state._replace(warmup=tree_where(self.is_near, warm, cold))


def fit_warm_start(
    key: PRNGKey,
    draws: MatchedDraws,
    potential: PotentialFn,
    cold: PyTree,
    structure: Structure | None,
    identity: Metric,
    inert: jax.Array | None,
) -> WarmStart:
    """Fit to the draws, and choose a point. The latents that they lack start as in `cold`."""
    (flat, unravel), is_warm = ravel_pytree(cold), draws.is_warm(cold)
    evaluate = with_stand_in(evaluator(lambda x: potential(unravel(x))), inert)
    cold_key, row_key, scatter_key = jax.random.split(key, 3)

    def evaluate_draw(index: jax.Array) -> tuple[jax.Array, ...]:
        noise = jax.random.uniform(jax.random.fold_in(cold_key, index), flat.shape, flat.dtype, -1)
        draw = draws.unconstrained(index, potential, unravel(flat + noise))
        point = evaluate(draw if inert is None else jnp.where(inert, noise, draw))
        is_valid = is_finite(point)
        rows = (jnp.where(is_valid, x, 0) for x in (point.position, point.gradient))
        return *rows, jnp.where(is_valid, 0, -1).astype(jnp.int32), point.potential

    *fields, potentials = jax.lax.map(evaluate_draw, jnp.arange(draws.num_draws))
    window, mapped, likelihood = Window(*fields), None, None
    is_valid = window.steps >= 0
    if structure is not None:
        mapped, likelihood = _fit_centring(window, evaluate, structure)
    samples = FitSamples(*window.in_space_of(mapped, is_valid), is_valid, jnp.zeros_like(flat))
    metric, spread = _fit_metric(samples, identity)
    # At a draw of the posterior, the whitened gradient is about standard normal.
    steepness = jax.lax.map(lambda x: jnp.mean(metric.whiten_gradient(x) ** 2), samples.gradients)
    is_near = samples.weights @ (steepness < _MAX_STEEPNESS) > _MIN_NEAR_SHARE

    def evaluate_position(position: jax.Array) -> Point:
        latents = position if mapped is None else mapped.latents(position)
        return evaluate(jnp.where(is_warm, latents, flat))

    row = jax.random.categorical(row_key, jnp.log(samples.weights))
    amount = is_near * jnp.sqrt(jnp.maximum(1 - spread, _MIN_SCATTER**2))
    move = amount * metric.velocity(jax.random.normal(scatter_key, flat.shape, flat.dtype))
    point = _scatter(evaluate_position, samples.draws[row], move, potentials[row])
    step_size = jnp.asarray(_UNIT_STEP_SIZE / flat.size**0.25, flat.dtype)
    adapt_state = AdaptState(step_size, metric, mapped and mapped.surrogate)
    centring = likelihood and CentringSearch.init(flat)._replace(likelihood=likelihood)
    return WarmStart(point, adapt_state, window, centring, is_near)


def _fit_centring(
    window: Window, evaluate: Evaluate, structure: Structure
) -> tuple[MappedPotential, WelfordState]:
    def refit(_: int, carry: tuple[Surrogate, WelfordState]) -> PyTree:
        mapped = MappedPotential(evaluate, structure, carry[0])

        def observe(moments: WelfordState, row: Window) -> tuple[WelfordState, None]:
            point = mapped.enter_draw(row.draws, row.gradients)
            return mapped.observe(point).added_to(moments, row.steps >= 0), None

        moments = jax.lax.scan(observe, empty, window)[0]
        return mapped.surrogate.refit(moments), moments

    empty = Observation.no_moments(window.draws[0])
    first = Surrogate.init(window.draws[0]), empty
    surrogate, moments = fori_loop(0, _CENTRING_ROUNDS, refit, first)
    return MappedPotential(evaluate, structure, surrogate), moments


def _fit_metric(samples: FitSamples, identity: Metric) -> tuple[Metric, jax.Array]:
    """Return the metric, and the draws' variance as a share of the posterior's.

    That is the covariance of a draw and its gradient, which is 1 for draws of the posterior.
    """
    weights = samples.weights[:, None]
    draws, gradients = (x - (weights * x).sum(0) for x in (samples.draws, samples.gradients))
    draw_var, grad_var = ((weights * x**2).sum(0) for x in (draws, gradients))
    spread = jnp.nan_to_num((weights * draws * gradients).sum(0).mean())
    metric = identity._replace(scale=fit_scale(draw_var, grad_var, identity.scale))
    if not metric.stretch.size:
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

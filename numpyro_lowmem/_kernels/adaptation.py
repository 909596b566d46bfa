"""Warmup: tuning the step size and the metric after each transition.

It has three phases. In the *early* one the chain finds the posterior, and old draws are soon
forgotten. In the next, the metric is fitted to more and more draws. In the last it is frozen, so
that the step size can settle.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from numpyro.util import while_loop

from .._pickles import stable
from .._runtime.types import PRNGKey
from .metric import Evidence, Metric, fit_metric, fit_scale, tree_where, unseen_variance
from .trajectory import Leapfrog, Point, Transition, acceptance, kinetic_energy

# A window has as many rows as make this many numbers, within these bounds. More rows pay most on
# hierarchical models, whose correlations change from draw to draw.
_NUMBERS, _FEWEST_ROWS, _MOST_ROWS = 2**19, 32, 128
# Beyond so many latents memory comes first.
_MANY_LATENTS, _ROWS_FOR_MANY = 2**16, 24
_ROWS_PER_DIRECTION = 2
# The draws from this first share of the steps so far may be from before the chain had arrived.
_STALE_SHARE = 0.3


@stable
class WelfordState(NamedTuple):
    """Running sums of squares. Row 0 is of the draws, and row 1 of their gradients."""

    size: jax.Array
    mean: jax.Array
    squares: jax.Array

    @classmethod
    def empty(cls, position: jax.Array) -> "WelfordState":
        zeros = jnp.zeros((2, position.size), position.dtype)
        return cls(jnp.zeros((), position.dtype), zeros, zeros)

    def including(self, point: Point) -> "WelfordState":
        pair = jnp.stack([point.position, point.gradient])
        size, gap = self.size + 1, pair - self.mean
        return WelfordState(
            size, self.mean + gap / size, self.squares + gap**2 * (self.size / size)
        )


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


# The constants of dual averaging, from Hoffman and Gelman (2014), "The No-U-Turn Sampler".
_SHRINKAGE, _DELAY, _FORGETTING = 0.05, 10, 0.75
# Steps stay within e to this power and its inverse, so that float32 can square them.
_LOG_RANGE = 40.0
_MOST_HALVINGS = 50
# Late in warmup, trials lie within about this distance of their average.
_LOG_LEEWAY = 0.25


@stable
class DualAveraging(NamedTuple):
    """A search for the step size at which the mean acceptance meets its target."""

    anchor: jax.Array
    """The log step size that the search is drawn towards."""
    trials: jax.Array
    shortfall: jax.Array
    """Of the acceptance against its target, summed."""
    log_step: jax.Array
    """The one to try next."""
    log_average: jax.Array
    log_proven: jax.Array
    """The longest that has met the target, or else the first."""

    @classmethod
    def around(cls, step_size: jax.Array) -> "DualAveraging":
        log_step, zero = jnp.log(step_size), jnp.zeros_like(step_size)
        return cls(log_step, zero, zero, log_step, log_step, log_step)

    def after(self, shortfall: jax.Array) -> "DualAveraging":
        count, total = self.trials + 1, self.shortfall + shortfall
        log_step = self.anchor - jnp.sqrt(count) / _SHRINKAGE * total / (count + _DELAY)
        log_step = jnp.clip(log_step, -_LOG_RANGE, _LOG_RANGE)
        log_average = self.log_average + count**-_FORGETTING * (log_step - self.log_average)
        proven = jnp.maximum(self.log_proven, jnp.where(shortfall <= 0, self.log_step, -jnp.inf))
        return DualAveraging(self.anchor, count, total, log_step, log_average, proven)

    @property
    def log_result(self) -> jax.Array:
        """The one to keep, which is the average unless the chain could not move with it.

        After a few trials it may be beyond all that were tried. And a chain that has just entered
        a narrow corner needs the short steps of the latest trials to leave it.
        """
        return jnp.array([self.log_average, self.log_proven, self.log_step + _LOG_LEEWAY]).min()


def safe_step_size(key: PRNGKey, start: Point, leapfrog: Leapfrog) -> jax.Array:
    """Halve the step until one leapfrog from `start` raises the energy by little, and once more.

    Far from the posterior the energy falls, even in a step that will be too long later.
    """
    momentum = jax.random.normal(key, start.position.shape, start.position.dtype)

    def try_half(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        trial = leapfrog._replace(step_size=carry[0] / 2)
        _, point, after = trial.step(trial.edges(start, momentum)[0])
        kinetic = kinetic_energy(after) - kinetic_energy(momentum)
        return trial.step_size, point.potential - start.potential + kinetic < 0.25

    least = leapfrog.step_size * 0.5**_MOST_HALVINGS
    first = 2 * leapfrog.step_size, jnp.array(False)
    return while_loop(lambda carry: ~carry[1] & (carry[0] > least), try_half, first)[0] / 2


SHORTEST_FOR_A_METRIC = 20
"""A shorter warmup tunes the step size alone."""
_EARLY_SHARE, _FROZEN_SHARE = 0.3, 0.15
_FEWEST_EARLY, _FEWEST_FROZEN = 75, 10

# The draws after which the diagonal's sums start afresh: early, and then growing by half.
_EARLY_SPAN, _FIRST_LATE_SPAN, _SPAN_GROWTH = 10, 40, 1.5
# The steps between fits of the directions.
_EARLY_GAP, _LATE_GAP = 10, 20
_FEWEST_FOR_A_SCALE, _FEWEST_FOR_DIRECTIONS = 3, 10

# A transition that loses this much potential, and more than 1 for each latent, is still falling
# towards the posterior. A metric fitted out there can hold the chain up for hundreds of steps.
_FALL = 1e4
# Steps that suited the identity can be too short to move a float32 under the first real metric.
_FRESH_STEP = 0.5
# Errors in the energy of up to so many times its rounding are not held against the step size.
# Far from the posterior they would shrink it to nothing.
_EARLY_ROUNDING, _LATE_ROUNDING = 32, 1
# A step is not lengthened beyond this for a latent that rounding holds still.
_NEVER_TOO_SHORT = 0.1
# After the early phase the search moves this much slower.
_LATE_GAIN = 1 / 3
# Each near divergence after this share of warmup raises the target, but its distance from 1 keeps
# this much.
_WATCHED_FROM, _LEAST_DISTANCE = 0.4, 0.3
_NEAR_DIVERGENCE, _FEW_LATENTS = 10.0, 64


@stable
class AdaptState(NamedTuple):
    """What warmup finds, and sampling uses."""

    step_size: jax.Array
    metric: Metric


@stable
class Warmup(NamedTuple):
    """What is needed only until warmup ends."""

    search: DualAveraging
    near_divergences: jax.Array
    foreground: WelfordState
    """It gives the diagonal, until the background has a span of draws and takes its place."""
    background: WelfordState
    late_span: jax.Array
    window: Window | None
    """`None` for a metric with no directions."""
    has_scale: jax.Array
    has_directions: jax.Array

    @classmethod
    def of(cls, tuning: AdaptState, length: int) -> "Warmup":
        """At the start of `length` steps."""
        like, rank = tuning.metric.scale, tuning.metric.stretch.size
        needs_window = rank and length >= SHORTEST_FOR_A_METRIC
        return cls(
            search=DualAveraging.around(tuning.step_size),
            near_divergences=jnp.zeros((), like.dtype),
            foreground=WelfordState.empty(like),
            background=WelfordState.empty(like),
            late_span=jnp.asarray(_FIRST_LATE_SPAN, like.dtype),
            window=Window.empty(like, rank, length) if needs_window else None,
            has_scale=jnp.array(False),
            has_directions=jnp.array(False),
        )


class Stage(NamedTuple):
    """Where a step falls in warmup. It is the same for all chains, so they may branch on it."""

    step: jax.Array
    length: jax.Array

    @property
    def freeze(self) -> jax.Array:
        """The first step that leaves the metric as it is."""
        frozen = jnp.maximum(_FROZEN_SHARE * self.length, _FEWEST_FROZEN).astype(self.length.dtype)
        return jnp.where(self.length < SHORTEST_FOR_A_METRIC, 0, self.length - frozen)

    @property
    def is_early(self) -> jax.Array:
        return self.step < jnp.maximum(_EARLY_SHARE * self.length, _FEWEST_EARLY)

    @property
    def is_fit_due(self) -> jax.Array:
        gap, done = jnp.where(self.is_early, _EARLY_GAP, _LATE_GAP), self.step + 1
        return (done == self.freeze) | ((done < self.freeze) & (done % gap == 0))

    def score(self, start: Point, excess: jax.Array) -> jax.Array:
        """How good a leapfrog step was. A fall in energy is welcome early, and an error later."""
        allowed = jnp.where(self.is_early, _EARLY_ROUNDING, _LATE_ROUNDING)
        rounding = allowed * _rounding(start)
        chance = acceptance(jnp.where(self.is_early, excess, jnp.abs(excess)) - rounding)
        return jnp.where(self.is_early, chance, 2 * chance / (1 + chance))


def adapt(
    tuning: AdaptState, warmup: Warmup, stage: Stage, start: Point, made: Transition, target: float
) -> tuple[AdaptState, Warmup]:
    """Learn from the transition that was `made` from `start`. After warmup it changes nothing."""
    is_falling = start.potential - made.point.potential > max(_FALL, start.position.size)
    is_telling = made.has_moved & ~is_falling & (stage.step < stage.freeze)
    had_scale = warmup.has_scale
    warmup = _remember(warmup, stage, made.point, is_telling)
    metric, warmup = _tune_metric(tuning.metric, warmup, stage)
    is_too_short = warmup.has_scale & _is_lost_in_rounding(tuning, start.position)
    warmup = _tune_step_size(warmup, stage, made, target, is_too_short)
    afresh = DualAveraging.around(jnp.full_like(tuning.step_size, _FRESH_STEP))
    search = tree_where(warmup.has_scale & ~had_scale, afresh, warmup.search)
    log_step = jnp.where(stage.step + 1 < stage.length, search.log_step, search.log_result)
    step_size = jnp.where(stage.step < stage.length, jnp.exp(log_step), tuning.step_size)
    return AdaptState(step_size, metric), warmup._replace(search=search)


def _remember(warmup: Warmup, stage: Stage, point: Point, is_telling: jax.Array) -> Warmup:
    old = warmup.foreground, warmup.background
    foreground, background = tree_where(is_telling, tuple(x.including(point) for x in old), old)
    span = jnp.where(stage.is_early, _EARLY_SPAN, warmup.late_span)
    # The last foreground is left to grow until the freeze.
    swaps = (background.size >= span) & (stage.step + span <= stage.freeze)
    return warmup._replace(
        foreground=tree_where(swaps, background, foreground),
        background=tree_where(swaps, WelfordState.empty(point.position), background),
        late_span=jnp.where(swaps & ~stage.is_early, _SPAN_GROWTH * span, warmup.late_span),
        window=warmup.window and warmup.window.offered(stage.step, point, is_telling),
    )


def _tune_metric(metric: Metric, warmup: Warmup, stage: Stage) -> tuple[Metric, Warmup]:
    spread, window = warmup.foreground, warmup.window
    has_scale = (spread.size >= _FEWEST_FOR_A_SCALE) & (stage.step < stage.freeze)
    of_draws, of_gradients = spread.squares / spread.size
    # Early on, draws vary little because the chain is slow, and that is no sign of a wall.
    unseen = jnp.where(stage.is_early, 0, unseen_variance(of_draws, of_gradients))
    scale = fit_scale(of_draws, of_gradients + unseen, metric.scale)
    # Directions hold for the scale that they were fitted with, so both then change together.
    follows = has_scale & ~warmup.has_directions
    metric = metric._replace(scale=jnp.where(follows, scale, metric.scale))
    warmup = warmup._replace(has_scale=warmup.has_scale | has_scale)
    if window is None:
        return metric, warmup
    seen = Evidence(window.draws, window.gradients, window.fresh(stage.step), unseen)
    is_enough = seen.counts.sum() >= _FEWEST_FOR_DIRECTIONS
    fitted = jax.lax.cond(
        stage.is_fit_due,
        lambda: tree_where(is_enough, fit_metric(seen, scale, metric), metric),
        lambda: metric,
    )
    has_directions = warmup.has_directions | (stage.is_fit_due & is_enough)
    return fitted, warmup._replace(has_directions=has_directions)


def _is_lost_in_rounding(tuning: AdaptState, position: jax.Array) -> jax.Array:
    """Whether a step cannot move some latent. Its energy then drifts, and a shorter is no cure."""
    least = jnp.max(jnp.finfo(position.dtype).eps * jnp.abs(position) / tuning.metric.scale)
    return tuning.step_size < jnp.minimum(least, _NEVER_TOO_SHORT)


def _rounding(point: Point) -> jax.Array:
    return jnp.finfo(point.potential.dtype).eps * jnp.abs(point.potential)


def _is_near_divergence(made: Transition, target: float) -> jax.Array:
    """With few latents the error in the energy has a long tail, even for a Gaussian.

    With many it is nearly normal, and its width goes with the target's distance from 1. A smaller
    error then counts, as the few latents that have a narrow corner hardly move the mean.
    """
    factor = 1 if made.point.position.size <= _FEW_LATENTS else 1 - target
    least = jnp.maximum(factor * _NEAR_DIVERGENCE, _EARLY_ROUNDING * _rounding(made.point))
    return made.effort.worst > least


def _tune_step_size(
    warmup: Warmup, stage: Stage, made: Transition, target: float, is_too_short: jax.Array
) -> Warmup:
    """A mean acceptance at the target hides a narrow corner, which near divergences give away."""
    effort, is_watched = made.effort, stage.step >= _WATCHED_FROM * stage.length
    near = warmup.near_divergences + (is_watched & _is_near_divergence(made, target))
    distance = (1 - target) * (_LEAST_DISTANCE + (1 - _LEAST_DISTANCE) / (1 + near))
    score = jnp.where(is_too_short, 1, effort.score / effort.steps)
    shortfall = 1 - distance - score.astype(near.dtype)
    search = warmup.search.after(jnp.where(stage.is_early, shortfall, _LATE_GAIN * shortfall))
    return warmup._replace(search=search, near_divergences=near)

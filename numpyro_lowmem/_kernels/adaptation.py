"""Warmup: adapting the step size, the metric and the centring after each transition."""

from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from numpyro.util import while_loop

from .._centring.conditional import Observation, Surrogate
from .._centring.welford import WelfordState
from .._pickles import stable
from .._runtime.types import PRNGKey
from .mapped import MappedPotential, model_point
from .metric import FitSamples, Metric, fit_metric, fit_scale, missing_gradient_variance, tree_where
from .trajectory import Leapfrog, Point, Transition, kinetic_energy
from .warmup_stage import (
    EARLY_ROUNDING_TOLERANCE,
    MIN_WARMUP_FOR_METRIC,
    WarmupStage,
    rounding_error,
)

# The draws after which the variance estimates restart: fixed early on, and then growing by half.
_EARLY_SPAN, _FIRST_LATE_SPAN, _SPAN_GROWTH = 10, 40, 1.5
_STEPS_BEFORE_OBSERVING = 5
# A chain has settled once its potential falls between checks by less than this, plus 1 a latent.
_MAX_SETTLED_DESCENT = 20
_MIN_DRAWS_FOR_SCALE, MIN_DRAWS_FOR_DIRECTIONS = 3, 10
# A transition that loses this much potential, and more than 1 for each latent, is still descending
# towards the posterior. A metric fitted out there can hold the chain up for hundreds of steps.
_DESCENT_THRESHOLD = 1e4

# A window has as many rows as make this many elements, within these bounds. More rows pay most on
# hierarchical models, whose correlations change from draw to draw.
_WINDOW_ELEMENTS, _MIN_ROWS, MAX_WINDOW_ROWS = 2**19, 32, 128
# Beyond this many latents, memory comes first.
_MANY_LATENTS, _ROWS_FOR_MANY_LATENTS = 2**16, 24
_ROWS_PER_DIRECTION = 2
# Draws from this first fraction of the steps so far may be from before the chain had arrived.
_STALE_FRACTION = 0.3

# The constants of dual averaging, from Hoffman and Gelman (2014), "The No-U-Turn Sampler".
_GAMMA, _T0, _KAPPA = 0.05, 10, 0.75
# The log step size stays within plus and minus this, so that float32 can square the step size.
_MAX_LOG_STEP = 40.0
# Late in warmup, the log step sizes that are tried lie within about this of their average.
_LOG_STEP_SPREAD = 0.25
# After the early phase, dual averaging is slowed by this factor.
_LATE_GAIN = 1 / 3
_MAX_HALVINGS = 50
# Dual averaging restarts here under the first fitted metric. A step size that suited the identity
# could then be too short to move a float32.
_RESTART_STEP_SIZE = 0.5
# The step size is not raised beyond this for a latent that rounding holds still.
_MAX_FORCED_STEP_SIZE = 0.1
# Each near divergence after this fraction of warmup raises the target acceptance. The target's
# distance from 1 shrinks to no less than the second fraction.
_NEAR_DIVERGENCES_FROM, _MIN_REJECTION_FRACTION = 0.4, 0.3
_NEAR_DIVERGENCE, _FEW_LATENTS = 10.0, 64


def window_rows(num_latents: int) -> int:
    """Return how many draws are worth keeping for a fit."""
    if num_latents > _MANY_LATENTS:
        return _ROWS_FOR_MANY_LATENTS
    return min(max(_WINDOW_ELEMENTS // num_latents, _MIN_ROWS), MAX_WINDOW_ROWS)


@stable
class Window(NamedTuple):
    """Recent draws of the model's own latents and their gradients, a row for each, in no order."""

    draws: jax.Array
    gradients: jax.Array
    steps: jax.Array
    """The step that gave each row, or -1 for an empty row."""

    @classmethod
    def init(cls, position: jax.Array, rank: int, num_draws: int) -> "Window":
        rows = max(window_rows(position.size), _ROWS_PER_DIRECTION * rank)
        rows = max(min(rows, num_draws), rank)
        zeros = jnp.zeros((rows, position.size), position.dtype)
        return cls(zeros, zeros, jnp.full(rows, -1, jnp.int32))

    def update(self, step: jax.Array, point: Point, is_usable: jax.Array) -> "Window":
        """Overwrite the oldest row. Draws are thinned so that the rows span half the steps."""
        is_kept = is_usable & (step % (1 + step // (2 * len(self.steps))) == 0)
        oldest = jnp.argmin(self.steps)

        def put(rows: jax.Array, value: jax.Array) -> jax.Array:
            return rows.at[oldest].set(jnp.where(is_kept, value, rows[oldest]))

        return Window(*map(put, self, (point.position, point.gradient, step)))

    def since(self, step: jax.Array) -> "Window":
        """Empty the rows from before a step."""
        return self._replace(steps=jnp.where(self.steps < step, -1, self.steps))

    def in_space_of(
        self, mapped: MappedPotential | None, is_used: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return the draws and the gradients in the space where the chain now moves."""
        if mapped is None:
            return self.draws, self.gradients

        def convert(row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            draw, gradient, is_kept = row
            point = mapped.enter_draw(draw, gradient)
            return jnp.where(is_kept, point.position, 0), jnp.where(is_kept, point.gradient, 0)

        return jax.lax.map(convert, (self.draws, self.gradients, is_used))


@stable
class DualAveraging(NamedTuple):
    """The search for the step size at which the mean acceptance meets its target."""

    anchor: jax.Array
    """The log step size that the iterates are shrunk towards: the paper's μ."""
    trials: jax.Array
    shortfall: jax.Array
    """The sum of the target minus the acceptance."""
    log_step: jax.Array
    """The log step size to try next."""
    log_average: jax.Array
    log_proven: jax.Array
    """The largest log step size that has met the target, or else the first."""

    @classmethod
    def init(cls, step_size: jax.Array) -> "DualAveraging":
        log_step, zero = jnp.log(step_size), jnp.zeros_like(step_size)
        return cls(log_step, zero, zero, log_step, log_step, log_step)

    def update(self, shortfall: jax.Array) -> "DualAveraging":
        count, total = self.trials + 1, self.shortfall + shortfall
        log_step = self.anchor - jnp.sqrt(count) / _GAMMA * total / (count + _T0)
        log_step = jnp.clip(log_step, -_MAX_LOG_STEP, _MAX_LOG_STEP)
        log_average = self.log_average + count**-_KAPPA * (log_step - self.log_average)
        proven = jnp.maximum(self.log_proven, jnp.where(shortfall <= 0, self.log_step, -jnp.inf))
        return DualAveraging(self.anchor, count, total, log_step, log_average, proven)

    @property
    def log_final(self) -> jax.Array:
        """The log step size for sampling: the average, unless the chain could not move with that.

        After a few trials the average may exceed every step size that was tried. And a chain that
        has just entered a narrow region needs the short steps of the latest trials to leave it.
        """
        limits = [self.log_average, self.log_proven, self.log_step + _LOG_STEP_SPREAD]
        return jnp.array(limits).min()


@stable
class AdaptState(NamedTuple):
    """The parameters that warmup adapts and sampling uses."""

    step_size: jax.Array
    metric: Metric
    surrogate: Surrogate | None = None
    """What decides the centring, or `None` if every latent is sampled as it is written."""

    @property
    def inverse_mass_matrix(self) -> NoReturn:
        raise AttributeError(
            "LowRankNUTS has adapt_state.metric in place of an inverse_mass_matrix. If the option "
            'kernel="low-rank" has replaced NUTS, make this run under options(kernel="stock").'
        )


@stable
class CentringSearch(NamedTuple):
    """What the next fit of the centring needs."""

    likelihood: WelfordState
    """The moments of the observations since the last fit."""
    settled_at: jax.Array
    """The step at which the chain was last seen to descend. The fits are timed from there."""
    earlier_potential: jax.Array
    """The potential at which the present check for a descent began."""

    @classmethod
    def init(cls, position: jax.Array) -> "CentringSearch":
        return cls(Observation.no_moments(position), jnp.int32(0), jnp.zeros((), position.dtype))


@stable
class Warmup(NamedTuple):
    """The buffers that are needed only until warmup ends."""

    search: DualAveraging
    near_divergences: jax.Array
    foreground: WelfordState
    """Of the draws and the gradients. The background replaces it after each span of draws."""
    background: WelfordState
    late_span: jax.Array
    window: Window | None
    """`None` for a metric with no directions."""
    has_scale: jax.Array
    has_directions: jax.Array
    centring: CentringSearch | None = None

    @classmethod
    def init(cls, adapt_state: AdaptState, num_warmup: int, is_warm: bool = False) -> "Warmup":
        scale, rank = adapt_state.metric.scale, adapt_state.metric.stretch.size
        num_draws = num_warmup + is_warm * MAX_WINDOW_ROWS
        needs_window = rank and num_warmup >= MIN_WARMUP_FOR_METRIC
        return cls(
            search=DualAveraging.init(adapt_state.step_size),
            near_divergences=jnp.zeros((), scale.dtype),
            foreground=WelfordState.init(scale),
            background=WelfordState.init(scale),
            late_span=jnp.asarray(_FIRST_LATE_SPAN, scale.dtype),
            window=Window.init(scale, rank, num_draws) if needs_window else None,
            has_scale=jnp.array(False),
            has_directions=jnp.array(False),
            centring=adapt_state.surrogate and CentringSearch.init(scale),
        )


def find_safe_step_size(key: PRNGKey, start: Point, leapfrog: Leapfrog) -> jax.Array:
    """Halve the step size until a leapfrog step raises the energy by little, and then once more.

    Far from the posterior the energy falls, even with a step size that will be too long later.
    """
    momentum = jax.random.normal(key, start.position.shape, start.position.dtype)

    def try_half(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        trial = leapfrog._replace(step_size=carry[0] / 2)
        _, point, new_momentum = trial.step(trial.endpoints(start, momentum)[0])
        delta_kinetic = kinetic_energy(new_momentum) - kinetic_energy(momentum)
        return trial.step_size, point.potential - start.potential + delta_kinetic < 0.25

    minimum = leapfrog.step_size * 0.5**_MAX_HALVINGS
    first = 2 * leapfrog.step_size, jnp.array(False)
    return while_loop(lambda carry: ~carry[1] & (carry[0] > minimum), try_half, first)[0] / 2


def adapt(
    state: AdaptState,
    warmup: Warmup,
    stage: WarmupStage,
    start: Point,
    transition: Transition,
    target: float,
    mapped: MappedPotential | None = None,
) -> tuple[AdaptState, Warmup]:
    """Adapt the step size, the metric and any map to a transition. After warmup they all stay."""
    descent = start.potential - transition.point.potential
    is_descending = descent > max(_DESCENT_THRESHOLD, start.position.size)
    is_usable = transition.has_moved & ~is_descending & (stage.step < stage.freeze_step)
    had_scale, metric = warmup.has_scale, state.metric
    warmup = _record_draw(warmup, stage, transition.point, is_usable)
    if mapped is not None:
        mapped, metric, warmup = _adapt_centring(mapped, metric, warmup, stage, start, is_usable)
    metric, warmup = _adapt_metric(metric, warmup, stage, mapped)
    is_too_short = warmup.has_scale & _is_step_lost_in_rounding(state, start.position)
    warmup = _adapt_step_size(warmup, stage, transition, target, is_too_short)
    restarted = DualAveraging.init(jnp.full_like(state.step_size, _RESTART_STEP_SIZE))
    search = tree_where(warmup.has_scale & ~had_scale, restarted, warmup.search)
    log_step = jnp.where(stage.step + 1 < stage.num_warmup, search.log_step, search.log_final)
    step_size = jnp.where(stage.step < stage.num_warmup, jnp.exp(log_step), state.step_size)
    adapted = AdaptState(step_size, metric, (mapped or state).surrogate)
    return adapted, warmup._replace(search=search)


def _adapt_centring(
    mapped: MappedPotential,
    metric: Metric,
    warmup: Warmup,
    stage: WarmupStage,
    start: Point,
    is_usable: jax.Array,
) -> tuple[MappedPotential, Metric, Warmup]:
    """Refit the surrogate when that is due. Only the window outlives the space that it replaces.

    A chain that is still descending is not fitted to. Far out, the likelihood looks weak, and under
    a non-centred map the energy that the chain sheds would throw it deep into the neck.
    """
    assert warmup.centring is not None
    moments, settled_at, earlier = warmup.centring
    earlier = jnp.where(stage.begins_descent_check, start.potential.astype(earlier.dtype), earlier)
    is_descending = earlier - start.potential > _MAX_SETTLED_DESCENT + start.position.size
    is_unsettled = stage.ends_descent_check & is_descending
    settled_at = jnp.where(is_unsettled, stage.step + 1, settled_at)
    is_due = stage.is_centring_due(settled_at)
    is_observed = is_usable & (stage.step >= _STEPS_BEFORE_OBSERVING)
    moments = mapped.observe(start).added_to(moments, is_observed)
    surrogate = tree_where(is_due, mapped.surrogate.refit(moments), mapped.surrogate)
    moments = tree_where(is_due | is_unsettled, Observation.no_moments(metric.scale), moments)
    metric = metric._replace(
        scale=jnp.where(is_due & (surrogate.precision >= 0), 1, metric.scale),
        stretch=jnp.where(is_due, 1, metric.stretch),
    )
    empty = WelfordState.init(metric.scale)
    # The rows from before the last fit were made while the map held the chain back.
    first_kept = jnp.maximum(stage.stale_steps(0.5) - 1, settled_at)
    warmup = warmup._replace(
        foreground=tree_where(is_due, empty, warmup.foreground),
        background=tree_where(is_due, empty, warmup.background),
        has_directions=warmup.has_directions & ~is_due,
        # The step size's search restarts with the next scale, as it would recall the descent.
        has_scale=warmup.has_scale & ~(is_due & (settled_at > 0) & stage.is_first_fit(settled_at)),
        window=warmup.window and warmup.window.since(is_due * first_kept),
        centring=CentringSearch(moments, settled_at, earlier),
    )
    return mapped._replace(surrogate=surrogate), metric, warmup


def _record_draw(warmup: Warmup, stage: WarmupStage, point: Point, is_usable: jax.Array) -> Warmup:
    old = warmup.foreground, warmup.background
    new = tuple(x.update(point.position, point.gradient) for x in old)
    foreground, background = tree_where(is_usable, new, old)
    span = jnp.where(stage.is_early, _EARLY_SPAN, warmup.late_span)
    # The last foreground is left to grow until the metric is frozen.
    swaps = (background.size >= span) & (stage.step + span <= stage.freeze_step)
    return warmup._replace(
        foreground=tree_where(swaps, background, foreground),
        background=tree_where(swaps, WelfordState.init(point.position), background),
        late_span=jnp.where(swaps & ~stage.is_early, _SPAN_GROWTH * span, warmup.late_span),
        window=warmup.window and warmup.window.update(stage.step, model_point(point), is_usable),
    )


def _adapt_metric(
    metric: Metric, warmup: Warmup, stage: WarmupStage, mapped: MappedPotential | None
) -> tuple[Metric, Warmup]:
    welford, window = warmup.foreground, warmup.window
    least = jnp.where(stage.is_warm, MIN_DRAWS_FOR_DIRECTIONS, _MIN_DRAWS_FOR_SCALE)
    has_scale = (welford.size >= least) & (stage.step < stage.freeze_step)
    draw_var, grad_var = welford.squares / welford.size
    # Early on, draws vary little because the chain is slow, and that is no sign of a hard bound.
    missing = jnp.where(stage.is_early, 0, missing_gradient_variance(draw_var, grad_var))
    scale = fit_scale(draw_var, grad_var + missing, metric.scale)
    # Directions hold for the scale that they were fitted with, so both then change together.
    updates_scale = has_scale & ~warmup.has_directions
    metric = metric._replace(scale=jnp.where(updates_scale, scale, metric.scale))
    warmup = warmup._replace(has_scale=warmup.has_scale | has_scale)
    if window is None:
        return metric, warmup
    is_recent = window.steps >= stage.stale_steps(_STALE_FRACTION)
    is_enough = is_recent.sum() >= MIN_DRAWS_FOR_DIRECTIONS

    def fit() -> Metric:
        samples = FitSamples(*window.in_space_of(mapped, is_recent), is_recent, missing)
        return tree_where(is_enough, fit_metric(samples, scale, metric), metric)

    fitted = jax.lax.cond(stage.is_fit_due, fit, lambda: metric)
    has_directions = warmup.has_directions | (stage.is_fit_due & is_enough)
    return fitted, warmup._replace(has_directions=has_directions)


def _adapt_step_size(
    warmup: Warmup,
    stage: WarmupStage,
    transition: Transition,
    target: float,
    is_too_short: jax.Array,
) -> Warmup:
    """Update dual averaging. Near divergences raise the target: the mean hides a narrow region."""
    stats, is_counted = transition.stats, stage.step >= _NEAR_DIVERGENCES_FROM * stage.num_warmup
    count = warmup.near_divergences + (is_counted & _is_near_divergence(transition, target))
    fraction = _MIN_REJECTION_FRACTION + (1 - _MIN_REJECTION_FRACTION) / (1 + count)
    rejection = (1 - target) * fraction
    score = jnp.where(is_too_short, 1, stats.sum_score / stats.num_steps)
    shortfall = 1 - rejection - score.astype(count.dtype)
    search = warmup.search.update(jnp.where(stage.is_early, shortfall, _LATE_GAIN * shortfall))
    return warmup._replace(search=search, near_divergences=count)


def _is_near_divergence(transition: Transition, target: float) -> jax.Array:
    """Return whether a transition's largest energy error points to a narrow region.

    With few latents the error has a long tail, even for a Gaussian. With many it is nearly normal,
    and its width goes with the target's distance from 1. A smaller error then counts, as the few
    latents that have a narrow region hardly move the mean.
    """
    point = transition.point
    factor = 1 if point.position.size <= _FEW_LATENTS else 1 - target
    rounding = EARLY_ROUNDING_TOLERANCE * rounding_error(point)
    return transition.stats.max_delta_energy > jnp.maximum(factor * _NEAR_DIVERGENCE, rounding)


def _is_step_lost_in_rounding(state: AdaptState, position: jax.Array) -> jax.Array:
    """Return whether a step is too short to move some latent to another float.

    The energy then drifts, and a shorter step would not help.
    """
    minimum = jnp.max(jnp.finfo(position.dtype).eps * jnp.abs(position) / state.metric.scale)
    return state.step_size < jnp.minimum(minimum, _MAX_FORCED_STEP_SIZE)

"""The schedule of warmup.

Warmup has three phases. In the early phase the chain finds the posterior, and old draws are soon
forgotten. In the late phase the metric is fitted to more and more draws. In the last the metric is
frozen, so that the step size can settle.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .trajectory import Point, accept_prob

MIN_WARMUP_FOR_METRIC = 20
"""A shorter warmup adapts only the step size."""
MIN_WARMUP_FOR_CENTRING = 50
"""In a shorter warmup the centring stays as it starts."""

_EARLY_FRACTION, _MIN_EARLY_STEPS = 0.3, 75
_FROZEN_FRACTION, _MIN_FROZEN_STEPS = 0.15, 10
# The steps between fits of the directions.
_EARLY_FIT_INTERVAL, _LATE_FIT_INTERVAL = 10, 20
# Once a chain has settled, its centring is fitted after this many steps and each doubling of them,
# for this fraction of warmup. A chain that settles late has no fit after the last fraction.
_FIRST_CENTRING_FIT, _CENTRING_FRACTION, _LAST_CENTRING_FRACTION = 20, 0.4, 0.8
# Trees start this shallow, and may be one deeper after each span of steps, for some spans. All of
# those are in the first half of warmup.
_FIRST_DEPTH, _STEPS_PER_DEPTH, _LIMITED_SPANS = 4, 20, 6
# After a warm start the early phase is short, and its draws are fitted to for this many steps.
_WARM_EARLY_STEPS, _WARM_DRAWS_LAST = 20, 100
# Energy errors of up to this many rounding errors are not held against the step size. Far from the
# posterior they would shrink it to nothing.
EARLY_ROUNDING_TOLERANCE, _LATE_ROUNDING_TOLERANCE = 32, 1


class WarmupStage(NamedTuple):
    """A step's place in the warmup schedule. All chains share the counts, so may branch on them."""

    step: jax.Array
    num_warmup: jax.Array
    is_warm: jax.Array | bool = False
    """Whether the window began with the draws of a warm start, as those of step 0."""

    @property
    def freeze_step(self) -> jax.Array:
        """The first step that does not adapt the metric."""
        total = self.num_warmup
        frozen = jnp.maximum(_FROZEN_FRACTION * total, _MIN_FROZEN_STEPS).astype(total.dtype)
        return jnp.where(total < MIN_WARMUP_FOR_METRIC, 0, total - frozen)

    @property
    def is_early(self) -> jax.Array:
        return jnp.where(self.is_warm, self.step < _WARM_EARLY_STEPS, self._is_early_if_cold)

    @property
    def is_fit_due(self) -> jax.Array:
        """Whether the metric's directions are fitted after this step. It is so for all chains."""
        interval = jnp.where(self._is_early_if_cold, _EARLY_FIT_INTERVAL, _LATE_FIT_INTERVAL)
        done = self.step + 1
        return (done == self.freeze_step) | ((done < self.freeze_step) & (done % interval == 0))

    @property
    def begins_descent_check(self) -> jax.Array:
        """Each check spans the steps between two possible fits. The first leaves out the start."""
        return (self.step % _FIRST_CENTRING_FIT == 0) | (self.step == _FIRST_CENTRING_FIT // 2)

    @property
    def ends_descent_check(self) -> jax.Array:
        return (self.step + 1) % _FIRST_CENTRING_FIT == 0

    def is_first_fit(self, settled_at: jax.Array) -> jax.Array:
        return self.step + 1 - settled_at == _FIRST_CENTRING_FIT

    def is_centring_due(self, settled_at: jax.Array) -> jax.Array:
        """Return whether to fit the centring of a chain that settled at this step."""
        since = self.step + 1 - settled_at
        rounds, rest = jnp.divmod(since, _FIRST_CENTRING_FIT)
        # The first few draws would add little to those of a warm start.
        is_doubling = (rest == 0) & (rounds & (rounds - 1) == 0) & (rounds > self.is_warm)
        has_time = self.step < _LAST_CENTRING_FRACTION * self.num_warmup
        return is_doubling & has_time & (since <= _CENTRING_FRACTION * self.num_warmup)

    @property
    def depth_limit(self) -> jax.Array:
        """The deepest tree. Near the mode, under a metric that is not fitted yet, all are full."""
        span = jnp.clip(self.num_warmup // (2 * _LIMITED_SPANS), 1, _STEPS_PER_DEPTH)
        is_limited = self.step < jnp.minimum(self.freeze_step, _LIMITED_SPANS * span)
        return jnp.where(is_limited, _FIRST_DEPTH + self.step // span, jnp.iinfo(span.dtype).max)

    def stale_steps(self, fraction: float) -> jax.Array:
        """Return that fraction of the steps so far. A warm start's draws last longer."""
        is_young = self.is_warm & (self.step < _WARM_DRAWS_LAST)
        return jnp.where(is_young, 0, fraction * self.step)

    def score(self, start: Point, delta_energy: jax.Array) -> jax.Array:
        """Return a leapfrog step's acceptance statistic. Late, a fall in energy is an error too."""
        tolerance = jnp.where(self.is_early, EARLY_ROUNDING_TOLERANCE, _LATE_ROUNDING_TOLERANCE)
        rounding = tolerance * rounding_error(start)
        prob = accept_prob(jnp.where(self.is_early, delta_energy, jnp.abs(delta_energy)) - rounding)
        return jnp.where(self.is_early, prob, 2 * prob / (1 + prob))

    @property
    def _is_early_if_cold(self) -> jax.Array:
        return self.step < jnp.maximum(_EARLY_FRACTION * self.num_warmup, _MIN_EARLY_STEPS)


def rounding_error(point: Point) -> jax.Array:
    return jnp.finfo(point.potential.dtype).eps * jnp.abs(point.potential)

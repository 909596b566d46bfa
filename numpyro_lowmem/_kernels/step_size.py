"""Finding a step size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from numpyro.util import while_loop

from .._pickles import stable
from .._runtime.types import PRNGKey
from .integrator import Leapfrog, Point, kinetic_energy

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

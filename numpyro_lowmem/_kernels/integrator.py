"""The leapfrog integrator, on flat vectors."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .metric import Metric

Potential = Callable[[jax.Array], jax.Array]
"""The negative log density of a flat position."""


class Point(NamedTuple):
    """A position, with the potential's value and gradient there."""

    position: jax.Array
    potential: jax.Array
    gradient: jax.Array


class Edge(NamedTuple):
    """An end of a trajectory. Its momentum points outwards, and is half a step ahead.

    That half step is all that the gradient there is needed for, so an edge does not keep it.
    """

    position: jax.Array
    momentum: jax.Array


class Leapfrog(NamedTuple):
    """Hamiltonian dynamics in steps of one size."""

    potential: Potential
    metric: Metric
    step_size: jax.Array

    def edges(self, start: Point, momentum: jax.Array) -> tuple[Edge, Edge]:
        """The forward and the backward end of a trajectory that is only its start."""
        kick = self._half_kick(start.gradient)
        return Edge(start.position, momentum - kick), Edge(start.position, -momentum - kick)

    def step(self, edge: Edge) -> tuple[Edge, Point, jax.Array]:
        """Move an edge outwards. Returns it, the point that it is at, and the momentum there."""
        position = edge.position + self.step_size * self.metric.velocity(edge.momentum)
        point = Point(position, *jax.value_and_grad(self.potential)(position))
        kick = self._half_kick(point.gradient)
        momentum = edge.momentum - kick
        return Edge(position, momentum - kick), point, momentum

    def _half_kick(self, gradient: jax.Array) -> jax.Array:
        return self.step_size / 2 * self.metric.pull(gradient)


def kinetic_energy(momentum: jax.Array) -> jax.Array:
    return jnp.sum(momentum**2) / 2

"""`MappedPotential`: a model's potential in the space where a chain moves."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._centring.conditional import ConditionalMap, Observation, Surrogate
from .._centring.structure import Structure
from .._runtime.types import PyTree
from .trajectory import Evaluate, Point


class MappedPotential(NamedTuple):
    """The potential under a map. A point's `aux` is the model's own point, and the remainder."""

    evaluate_model: Evaluate
    structure: Structure
    surrogate: Surrogate

    def evaluate(self, position: jax.Array) -> Point:
        return self._pull_back(position, None, self.evaluate_model)

    def enter(self, own: Point, remainder: jax.Array | float = 0.0) -> Point:
        """Convert the model's own point, without another gradient of the model."""
        position = self._map.inverse(own.position) + remainder
        return self._pull_back(position, own.position, lambda _: own)

    def enter_draw(self, draw: jax.Array, gradient: jax.Array) -> Point:
        """Convert a stored draw, whose potential is unknown and is not needed."""
        return self.enter(Point(draw, jnp.zeros((), draw.dtype), gradient))

    def latents(self, position: jax.Array) -> jax.Array:
        return self._map.forward(position).latents

    def observe(self, point: Point) -> Observation:
        """Return what one of this potential's points says about the likelihood."""
        return self._map.observe(model_point(point).position, point.position, point.gradient)

    @property
    def _map(self) -> ConditionalMap:
        return ConditionalMap(self.structure, self.surrogate)

    def _pull_back(
        self, position: jax.Array, rounded: jax.Array | None, evaluate: Evaluate
    ) -> Point:
        def forward(position: jax.Array) -> tuple[PyTree, PyTree]:
            image = self._map.forward(position, rounded)
            return (image.latents, image.adjustment), image.remainder

        (latents, adjustment), pull_back, remainder = jax.vjp(forward, position, has_aux=True)
        own = evaluate(latents)
        (gradient,) = pull_back((own.gradient, jnp.ones_like(adjustment)))
        potential = own.potential + adjustment.astype(own.potential.dtype)
        return Point(position, potential, gradient, (own, remainder))


def model_point(point: Point) -> Point:
    """Return the model's own point. Without a map, it is the chain's."""
    return point if point.aux is None else point.aux[0]  # type: ignore[no-any-return]

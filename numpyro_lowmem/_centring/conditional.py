"""The conditional map, from the space in which a chain moves to the model's latents, and its fit.

Each element x has a prior with a location m and a scale s, which depend on other latents. Its
likelihood gets a Gaussian *surrogate*, exp(ηx - λx²/2). Were that exact and the prior normal, z
would be a standard normal whatever those latents are:

    b = (κ + λs²)^-½        x = (κm + s²η)b² + sbz        ε = (x - m)/s = s(η - λm)b² + bz

Under a normal prior κ is 1. With λ = 0 this is then the non-centred form, and for a large λ it
nears the centred one. It is a bijection for any λ ≥ 0, η and κ > 0, so a poor fit costs only time.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._pickles import stable
from .latent_graph import Part, Read
from .priors import Prior
from .structure import Effect, Latents, Structure
from .welford import WelfordState

_AS_WRITTEN = -1.0
# A prior with a cusp pulls without bound near its location.
_MAX_PRIOR_WEIGHT = 2.0
# Weighted scores are in units of the conditional posterior, whose own sum is 1 a draw.
_MIN_SQUARES = 1e-6


@stable
class Surrogate(NamedTuple):
    """The Gaussian surrogate for each element's likelihood, in the view that the likelihood has."""

    precision: jax.Array
    """λ. Where it is negative nothing has been learned, and the element is sampled as written."""
    linear: jax.Array
    """η."""
    prior_weight: jax.Array
    """κ. It is 1 under a normal prior, and near 0 for an outlier under one with heavy tails."""

    @classmethod
    def init(cls, position: jax.Array) -> "Surrogate":
        return cls(*(jnp.full_like(position, value) for value in (_AS_WRITTEN, 0, 1)))

    def refit(self, moments: WelfordState) -> "Surrogate":
        """Fit to the moments of observations. An element with no finite fit stays as it is."""
        (value, score, prior_weight), squares = moments.mean, moments.squares
        precision = jnp.sqrt(squares[1]) / jnp.sqrt(squares[0])
        linear = score + precision * value
        # Deep in a neck the scores are all rounding error, which looks like a tight likelihood.
        is_noise = (squares[1] < _MIN_SQUARES) & (precision > self.precision)
        is_fit = jnp.isfinite(linear) & ~(is_noise & (self.precision >= 0))
        pairs = zip((precision, linear, prior_weight), self, strict=True)
        return Surrogate(*(jnp.where(is_fit, new, old) for new, old in pairs))


class Observation(NamedTuple):
    """What one draw says about each element's likelihood."""

    value: jax.Array
    score: jax.Array
    """The derivative of the log likelihood by the value. It includes the element's children."""
    prior_weight: jax.Array
    """The prior's pull on the value, as a share of a normal prior's."""
    weight: jax.Array

    @staticmethod
    def no_moments(position: jax.Array) -> WelfordState:
        """Return the moments of no observations. They have a row for each field but the weight."""
        return WelfordState.init(position, rows=3, is_weighted=True)

    def added_to(self, moments: WelfordState, is_usable: ArrayLike) -> WelfordState:
        """Update the moments of those elements for which they stay finite."""
        new = moments.update(self.value, self.score, self.prior_weight, weight=self.weight)
        is_kept = is_usable & jnp.isfinite(new.mean + new.squares).all(0)
        return WelfordState(*(jnp.where(is_kept, x, y) for x, y in zip(new, moments, strict=True)))


class Image(NamedTuple):
    """A position of the chain, as the model's latents."""

    latents: jax.Array
    adjustment: jax.Array
    """What the chain's potential has beyond the model's at `latents`."""
    remainder: jax.Array
    """The part of the position that is lost in rounding `latents`."""


class _Conditional(NamedTuple):
    """The map of some elements, given the latents that they depend on."""

    loc: ArrayLike
    scale: ArrayLike
    precision: jax.Array
    linear: jax.Array
    prior_weight: jax.Array

    @property
    def shrinkage(self) -> jax.Array:
        """b: the conditional posterior's width over the prior's."""
        return jax.lax.rsqrt(self.prior_weight + self.precision * self.scale**2)

    @property
    def shift(self) -> jax.Array:
        """The conditional posterior's mean, as a standardised value of the prior."""
        return self.scale * self.shrinkage**2 * (self.linear - self.precision * self.loc)

    @property
    def width(self) -> jax.Array:
        return self.shrinkage * self.scale

    def standardized(self, position: jax.Array) -> jax.Array:
        """Return ε."""
        return self.shift + self.shrinkage * position

    def value(self, position: jax.Array) -> jax.Array:
        """Return x, from whichever of the prior and the likelihood holds it more tightly.

        In a neck it must round to m itself, and a tight likelihood must not feel m's rounding.
        """
        mean = (self.prior_weight * self.loc + self.scale**2 * self.linear) * self.shrinkage**2
        is_loose = self.precision * self.scale**2 < self.prior_weight
        by_prior = self.loc + self.scale * self.standardized(position)
        return jnp.where(is_loose, by_prior, mean + self.width * position)


class _Inputs(NamedTuple):
    """An effect's position, and its surrogate as a function of the latent, not of its view."""

    position: jax.Array
    is_learned: jax.Array
    precision: jax.Array
    linear: jax.Array
    prior_weight: jax.Array

    def given(self, loc: ArrayLike, scale: ArrayLike) -> _Conditional:
        return _Conditional(loc, scale, self.precision, self.linear, self.prior_weight)


def _place(loc: ArrayLike, scale: ArrayLike, inputs: _Inputs) -> jax.Array:
    placed = inputs.given(loc, scale).value(inputs.position)
    return jnp.where(inputs.is_learned, placed, inputs.position)


@dataclasses.dataclass(frozen=True)
class ConditionalMap:
    """The map of a model's structure under one surrogate. All its vectors are flat."""

    structure: Structure
    surrogate: Surrogate

    def forward(self, position: jax.Array, rounded: jax.Array | None = None) -> Image:
        """Map a position to the latents. Pass those as `rounded` to get just the same floats."""
        latents, remainders = self._split(position), {}
        for effect in self._effects:
            del latents[effect.part]
        read, adjustment = self.structure.graph.reader(latents), jnp.zeros((), position.dtype)
        for effects, run_scan in self.structure.stages:
            inputs = {effect.part: self._inputs(effect, position, read) for effect in effects}
            if run_scan is None:
                placed: Latents = {
                    x.part: x.prior(read).generate(_place, inputs[x.part]) for x in effects
                }
            else:
                placed = run_scan(latents, _place, inputs)
            for effect in effects:
                value = placed[effect.part].reshape(effect.shape).astype(position.dtype)
                latents[effect.part] = (
                    value if rounded is None else _pin(value, _take(rounded, effect))
                )
            for effect in effects:
                own = effect.prior(read), latents[effect.part], inputs[effect.part]
                term, remainders[effect.part] = _adjust(*own)
                adjustment += term.astype(position.dtype)
        return Image(
            self._join(latents, position), adjustment, self._join(remainders, 0 * position)
        )

    def inverse(self, latents: jax.Array) -> jax.Array:
        """Return the position that maps to these latents."""
        read, positions = self.structure.graph.reader(self._split(latents)), {}
        for effect in self._effects:
            value, inputs = _take(latents, effect), self._inputs(effect, latents, read)
            given = inputs.given(*effect.prior(read).conditionals(value))
            position = ((value - given.loc) / given.scale - given.shift) / given.shrinkage
            positions[effect.part] = jnp.where(inputs.is_learned, position, value)
        return self._join(positions, latents)

    def observe(self, latents: jax.Array, position: jax.Array, gradient: jax.Array) -> Observation:
        """Read a draw, given the chain's position there and the gradient of its potential."""
        read = self.structure.graph.reader(self._split(latents))
        values, scores, pulls, weights = {}, {}, {}, {}
        for effect in self._effects:
            value, inputs = _take(latents, effect), self._inputs(effect, position, read)
            prior, (offset, slope) = effect.prior(read), _view(effect, read)
            given = inputs.given(*prior.conditionals(value))
            width = jnp.where(inputs.is_learned, given.width, 1)
            _, standardized = _standardize(given, value, inputs)
            prior_score = _score(prior.standard.log_prob, standardized)
            pull = jnp.where(standardized == 0, 1, -prior_score / standardized)
            pulls[effect.part] = jnp.minimum(pull, _MAX_PRIOR_WEIGHT)
            score = -_take(gradient, effect) / width - prior_score / given.scale
            values[effect.part], scores[effect.part] = offset + slope * value, score / slope
            # In a funnel's neck the score is mostly noise, and the surrogate hardly matters.
            weights[effect.part] = jnp.where(inputs.is_learned, slope * width, 1) ** 2
        zeros = jnp.zeros_like(latents)
        return Observation(*(self._join(each, zeros) for each in (values, scores, pulls, weights)))

    @property
    def _effects(self) -> list[Effect]:
        return [effect for stage in self.structure.stages for effect in stage.effects]

    def _inputs(self, effect: Effect, position: jax.Array, read: Read) -> _Inputs:
        precision, linear, prior_weight = (_take(x, effect) for x in self.surrogate)
        is_learned, precision = precision >= 0, jnp.maximum(precision, 0)
        offset, slope = _view(effect, read)
        own = precision * slope**2, slope * (linear - precision * offset), prior_weight
        return _Inputs(
            _take(position, effect), is_learned, *(x.astype(position.dtype) for x in own)
        )

    def _split(self, flat: jax.Array) -> dict[Part, jax.Array]:
        return {part: flat[part.start : part.stop] for part in self.structure.graph.parts}

    def _join(self, parts: Mapping[Part, jax.Array], default: jax.Array) -> jax.Array:
        joined = self._split(default) | dict(parts)
        return jnp.concatenate([x.ravel().astype(default.dtype) for x in joined.values()])


def _adjust(prior: Prior, value: jax.Array, inputs: _Inputs) -> tuple[jax.Array, jax.Array]:
    """Return an effect's share of an image's adjustment, and its remainder.

    Beside the Jacobian there is a term that would be 0 but for rounding. In a funnel's neck x - m
    is lost in float32, so the model's prior at the rounded x is exchanged for that at ε.
    """
    given = inputs.given(*prior.conditionals(value))
    rounded, exact = _standardize(given, value, inputs)
    log_prob = prior.standard.log_prob
    terms = log_prob(rounded) - log_prob(exact) - jnp.log(given.width)
    return jnp.where(inputs.is_learned, terms, 0).sum(), (exact - rounded) / given.shrinkage


def _standardize(
    given: _Conditional, value: jax.Array, inputs: _Inputs
) -> tuple[jax.Array, jax.Array]:
    """Return ε from the rounded value, and exactly from the position where a map is learned."""
    rounded = (value - given.loc) / given.scale
    return rounded, jnp.where(inputs.is_learned, given.standardized(inputs.position), rounded)


def _view(effect: Effect, read: Read) -> list[jax.Array]:
    """Return the offset and the slope of an effect's view. An infinite offset masks an element."""
    terms = [jnp.asarray(x) for x in effect.view.coefficients(read)]
    return [jnp.where(jnp.isfinite(x), x, 0).reshape(effect.shape if x.ndim else ()) for x in terms]


def _take(flat: jax.Array, effect: Effect) -> jax.Array:
    return flat[effect.part.start : effect.part.stop].reshape(effect.shape)


def _score(log_prob: Callable[[jax.Array], jax.Array], value: jax.Array) -> jax.Array:
    return jax.grad(lambda x: log_prob(x).sum())(value)  # type: ignore[no-any-return]


@jax.custom_jvp
def _pin(value: jax.Array, rounded: jax.Array) -> jax.Array:
    """Return `rounded`, with the derivative of `value`, which equals it but for rounding."""
    return rounded


_pin.defjvp(lambda primals, tangents: (primals[1], tangents[0]))

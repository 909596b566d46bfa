"""The low-rank Gaussian as a NumPyro distribution and as a transform."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import Transform

from .._pickles import stable
from .._runtime.memory import require_memory
from . import algebra


@stable
class ScaledLowRankNormal(Distribution):
    """N(loc, S (I + F Fᵀ) S) with S = diag(scale).

    It is NumPyro's `LowRankMultivariateNormal(loc, S F, scale²)`, and draws the same values from
    the same key, but it keeps `scale` and F apart.
    """

    # Checking the factor would make an array of its size.
    arg_constraints: ClassVar[dict[str, Any]] = {
        "loc": constraints.real_vector,
        "scale": constraints.independent(constraints.positive, 1),
    }
    support = constraints.real_vector
    reparametrized_params: ClassVar[list[str]] = ["loc", "factor", "scale"]
    pytree_data_fields = ("loc", "factor", "scale")

    def __init__(
        self, loc: Any, factor: Any, scale: Any, *, validate_args: bool | None = None
    ) -> None:
        self.loc, self.factor, self.scale = map(jnp.asarray, (loc, factor, scale))
        if self.factor.ndim != 2 or not self.loc.shape == self.scale.shape == self.factor.shape[:1]:
            raise ValueError(
                f"The loc and the scale must have shape (D,) and the factor (D, rank), not "
                f"{self.loc.shape}, {self.scale.shape} and {self.factor.shape}. Are these the "
                "params of this model's guide?"
            )
        super().__init__(event_shape=self.loc.shape, validate_args=validate_args)

    @property
    def has_rsample(self) -> bool:
        return True

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        factor_key, own_key = jax.random.split(key)
        dim, rank = self.factor.shape
        shared = algebra.expand(self.factor, jax.random.normal(factor_key, (*sample_shape, rank)))
        return self.loc + self.scale * (shared + jax.random.normal(own_key, (*sample_shape, dim)))

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        tril, log_det = algebra.capacitance(self.factor)
        distance = algebra.mahalanobis(self.factor, tril, (value - self.loc) / self.scale)
        return -(distance + log_det) / 2 - self._log_normaliser()

    def entropy(self) -> jax.Array:
        return (self.loc.size + algebra.capacitance(self.factor)[1]) / 2 + self._log_normaliser()

    def _log_normaliser(self) -> jax.Array:
        return jnp.log(self.scale).sum() + self.loc.size * math.log(2 * math.pi) / 2

    @property
    def mean(self) -> jax.Array:
        return self.loc

    @property
    def variance(self) -> jax.Array:
        return jnp.square(self.scale) * (1 + algebra.row_norms(self.factor))

    # Stock's attributes. These make the large arrays, and so only when they are asked for.

    @property
    def cov_diag(self) -> jax.Array:
        return jnp.square(self.scale)

    @property
    def cov_factor(self) -> jax.Array:
        return self.scale[:, None] * self.factor

    @property
    def covariance_matrix(self) -> jax.Array:
        return self._dense(jnp.eye(self.factor.shape[1]), self.scale)

    @property
    def precision_matrix(self) -> jax.Array:
        return self._dense(-algebra.inverse(algebra.capacitance(self.factor)[0]), 1 / self.scale)

    @property
    def scale_tril(self) -> jax.Array:
        return jnp.linalg.cholesky(self.covariance_matrix)

    def _dense(self, core: jax.Array, scale: jax.Array) -> jax.Array:
        dim = self.loc.size
        require_memory(
            3 * dim**2 * self.loc.dtype.itemsize,
            f"A dense {dim:,} × {dim:,} matrix",
            "Use .variance, or work with .factor and .scale.",
        )
        return scale[:, None] * algebra.apply_root(self.factor, core, jnp.eye(dim)) * scale


@stable
class LowRankAffine(Transform):
    """z ↦ loc + S (I + F Fᵀ)^½ z, which takes a standard normal to `ScaledLowRankNormal`.

    The root is the symmetric one, which applies in O(D·rank). Cholesky's would be D × D.
    """

    domain = constraints.real_vector
    codomain = constraints.real_vector
    _FIELDS = ("loc", "factor", "scale", "forward", "backward", "log_det")

    def __init__(self, loc: jax.Array, factor: jax.Array, scale: jax.Array) -> None:
        self.loc, self.factor, self.scale = loc, factor, scale
        self.forward, self.backward, log_det = algebra.square_root(factor)
        self.log_det = log_det + jnp.log(scale).sum()

    def __call__(self, x: Any) -> jax.Array:
        return self.loc + self.scale * algebra.apply_root(self.factor, self.forward, jnp.asarray(x))

    def _inverse(self, y: Any) -> jax.Array:
        return algebra.apply_root(
            self.factor, self.backward, (jnp.asarray(y) - self.loc) / self.scale
        )

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> jax.Array:
        return jnp.broadcast_to(self.log_det, jnp.shape(x)[:-1])

    def tree_flatten(self) -> Any:
        return tuple(getattr(self, name) for name in self._FIELDS), (self._FIELDS, {})

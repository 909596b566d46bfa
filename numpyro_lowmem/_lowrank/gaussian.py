"""The low-rank Gaussian: its algebra, and a NumPyro distribution and transform.

The algebra is that of N(0, I + F Fᵀ) for a tall factor F, and makes no other array of F's size.
Derivatives are written out so that the gradient in F is one product F·A plus outer products, which
`tiled_update.py` can then make and use a few rows at a time.
"""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import Transform

from .._pickles import stable
from .._runtime.budget import require_memory
from .._runtime.types import PRNGKey

_Pair = tuple[jax.Array, jax.Array]
# A GPU would otherwise multiply in reduced precision.
_EXACT = jax.lax.Precision.HIGHEST
_GRAM_VALUES = 2**20


def expand(factor: jax.Array, coefficients: jax.Array) -> jax.Array:
    """Return F·e for each e along the last axis."""
    return jnp.tensordot(coefficients, factor, (-1, 1), precision=_EXACT)


def project(factor: jax.Array, vectors: jax.Array) -> jax.Array:
    """Return Fᵀ·u for each u along the last axis."""
    return jnp.tensordot(vectors, factor, (-1, 0), precision=_EXACT)


def _cross(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.tensordot(left, right, (0, 0), precision=_EXACT)


@jax.jit
def gram(factor: jax.Array) -> jax.Array:
    """Return FᵀF, summed over runs of rows: one product would pack a copy of F, and round more.

    `RowTiler` finds this function in a jaxpr by its name and its file.
    """
    dim, rank = factor.shape
    return gram_by_rows(factor, min(max(_GRAM_VALUES // rank, rank), dim))


def gram_by_rows(factor: jax.Array, rows: int) -> jax.Array:
    dim = len(factor)

    def add(i: jax.Array, total: jax.Array) -> jax.Array:
        piece = jax.lax.dynamic_slice_in_dim(factor, i * rows, rows)
        return total + _cross(piece, piece)

    rest = factor[dim - dim % rows :]
    return jax.lax.fori_loop(0, dim // rows, add, _cross(rest, rest))


@jax.jit
def row_norms(factor: jax.Array) -> jax.Array:
    """Return the diagonal of F Fᵀ."""
    return jnp.einsum("dr,dr->d", factor, factor, precision=_EXACT)


@jax.custom_jvp
def capacitance(factor: jax.Array) -> _Pair:
    """Return the Cholesky factor of I + FᵀF, and the log determinant that I + F Fᵀ shares."""
    rank = factor.shape[1]
    identity = jnp.eye(rank, dtype=factor.dtype)
    matrix = identity + gram(factor)
    tril = jnp.linalg.cholesky(matrix)
    # Over millions of nearly parallel rows, rounding in FᵀF can outweigh the identity. Raising
    # the diagonal by as much as that rounding makes the matrix positive definite again.
    raised = matrix * (1 + 8 * rank * jnp.finfo(factor.dtype).eps * identity)
    tril = jnp.where(jnp.isfinite(tril).all(), tril, jnp.linalg.cholesky(raised))
    return tril, 2 * jnp.log(jnp.diag(tril)).sum()


def inverse(tril: jax.Array) -> jax.Array:
    return cho_solve((tril, True), jnp.eye(len(tril), dtype=tril.dtype))


@capacitance.defjvp
def _capacitance_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[_Pair, _Pair]:
    (factor,), (change,) = primals, tangents
    tril, log_det = capacitance(factor)
    log_det_change = 2 * jnp.sum(jnp.matmul(factor, inverse(tril), precision=_EXACT) * change)
    # Only second derivatives use the Cholesky factor's change.
    half = solve_triangular(tril, _cross(factor, change), lower=True)
    half = solve_triangular(tril, half.T, lower=True)
    tril_change = tril @ (jnp.tril(half + half.T, -1) + jnp.diag(jnp.diag(half)))
    return (tril, log_det), (tril_change, log_det_change)


def _split(factor: jax.Array, tril: jax.Array, u: jax.Array) -> _Pair:
    """Return the shortest (b, w) with u = F·b + w. By Woodbury's identity, w is (I + F Fᵀ)⁻¹ u."""
    # Multiplying by the inverse would leave errors in b that F then magnifies.
    shared = project(factor, u)
    b = cho_solve((tril, True), shared.reshape(-1, len(tril)).T).T.reshape(shared.shape)
    return b, u - expand(factor, b)


@jax.custom_jvp
def mahalanobis(factor: jax.Array, tril: jax.Array, u: jax.Array) -> jax.Array:
    """Return uᵀ(I + F Fᵀ)⁻¹u, where `tril` is from `capacitance(factor)`.

    It is a sum of squares. Woodbury's usual difference cancels in float32 when F is large.
    """
    b, w = _split(factor, tril, u)
    return jnp.square(w).sum(-1) + jnp.square(b).sum(-1)


@mahalanobis.defjvp
def _mahalanobis_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> _Pair:
    # b minimises the sum, so its own change, and with it that of `tril`, has no effect.
    b, w = _split(*primals)
    factor_change, _, u_change = tangents
    value = jnp.square(w).sum(-1) + jnp.square(b).sum(-1)
    return value, 2 * jnp.sum(w * (u_change - expand(factor_change, b)), -1)


def square_root(factor: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return H, K and the log determinant of the symmetric square root of I + F Fᵀ.

    The root is I + F H Fᵀ, and its inverse is I + F K Fᵀ.
    """
    values, vectors = jnp.linalg.eigh(gram(factor))
    values = jnp.maximum(values, 0)
    root = jnp.sqrt(1 + values)
    forward, backward = 1 / (1 + root), -1 / (root * (1 + root))
    return (
        jnp.matmul(vectors * forward, vectors.T, precision=_EXACT),
        jnp.matmul(vectors * backward, vectors.T, precision=_EXACT),
        jnp.log1p(values).sum() / 2,
    )


def apply_root(factor: jax.Array, core: jax.Array, z: jax.Array) -> jax.Array:
    """Return (I + F·core·Fᵀ) z, for a `core` from `square_root`."""
    return z + expand(factor, jnp.matmul(project(factor, z), core, precision=_EXACT))


@stable
class ScaledLowRankNormal(Distribution):
    """N(loc, S (I + F Fᵀ) S) with S = diag(scale).

    It is NumPyro's `LowRankMultivariateNormal(loc, S F, scale²)`, and draws the same values from
    the same key, but it keeps `scale` and F apart.
    """

    # Checking the factor would make an array of its size.
    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {
        "loc": constraints.real_vector,
        "scale": constraints.independent(constraints.positive, 1),
    }
    support = constraints.real_vector
    reparametrized_params: ClassVar[list[str]] = ["loc", "factor", "scale"]
    pytree_data_fields = ("loc", "factor", "scale")

    def __init__(
        self,
        loc: ArrayLike,
        factor: ArrayLike,
        scale: ArrayLike,
        *,
        validate_args: bool | None = None,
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

    def sample(self, key: PRNGKey, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        factor_key, own_key = jax.random.split(key)
        dim, rank = self.factor.shape
        shared = expand(self.factor, jax.random.normal(factor_key, (*sample_shape, rank)))
        return self.loc + self.scale * (shared + jax.random.normal(own_key, (*sample_shape, dim)))

    def log_prob(self, value: jax.Array, intermediates: object = None) -> jax.Array:
        tril, log_det = capacitance(self.factor)
        distance = mahalanobis(self.factor, tril, (value - self.loc) / self.scale)
        return -(distance + log_det) / 2 - self._log_normaliser()

    def entropy(self) -> jax.Array:
        return (self.loc.size + capacitance(self.factor)[1]) / 2 + self._log_normaliser()

    def _log_normaliser(self) -> jax.Array:
        return jnp.log(self.scale).sum() + self.loc.size * math.log(2 * math.pi) / 2

    @property
    def mean(self) -> jax.Array:
        return self.loc

    @property
    def variance(self) -> jax.Array:
        return jnp.square(self.scale) * (1 + row_norms(self.factor))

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
        return self._dense(-inverse(capacitance(self.factor)[0]), 1 / self.scale)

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
        return scale[:, None] * apply_root(self.factor, core, jnp.eye(dim)) * scale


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
        self.forward, self.backward, log_det = square_root(factor)
        self.log_det = log_det + jnp.log(scale).sum()

    def __call__(self, x: ArrayLike) -> jax.Array:
        return self.loc + self.scale * apply_root(self.factor, self.forward, jnp.asarray(x))

    def _inverse(self, y: ArrayLike) -> jax.Array:
        return apply_root(self.factor, self.backward, (jnp.asarray(y) - self.loc) / self.scale)

    def log_abs_det_jacobian(
        self, x: ArrayLike, y: ArrayLike, intermediates: object = None
    ) -> jax.Array:
        return jnp.broadcast_to(self.log_det, jnp.shape(x)[:-1])

    def tree_flatten(self) -> tuple[tuple[jax.Array, ...], object]:
        return tuple(getattr(self, name) for name in self._FIELDS), (self._FIELDS, {})

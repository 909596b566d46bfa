"""`AutoLowRank`: stock's low-rank guide, without its copies."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Normal
from numpyro.infer import init_to_uniform
from numpyro.infer.autoguide import AutoLowRankMultivariateNormal

from .. import _upstream
from .._lowrank import optim as ranks
from .._lowrank.gaussian import LowRankAffine, ScaledLowRankNormal
from .._pickles import stable
from .._runtime.options import Bytes, parse_bytes, whole_number
from .guide_supports import FollowsSupports
from .sample_posterior import BatchedSampling

_fresh_factors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def is_fresh_factor(array: Any) -> bool:
    """Whether a guide has just made this array, so that no user can be holding it."""
    return _fresh_factors.pop(id(array), None) is array


@stable
class AutoLowRank(
    BatchedSampling, FollowsSupports, _upstream.GuideHooks, AutoLowRankMultivariateNormal
):
    """`AutoLowRankMultivariateNormal` in O(D·rank) memory, with no copy of its factor.

    The family and the parameters are stock's, so saved params move both ways.

    >>> import jax, numpyro
    >>> from numpyro_lowmem import LowMemSVI
    >>> def model():
    ...     numpyro.sample("x", numpyro.distributions.Normal().expand([100]))
    >>> guide = AutoLowRank(model, rank=3)
    >>> svi = LowMemSVI(model, guide, numpyro.optim.Adam(0.01), numpyro.infer.Trace_ELBO())
    >>> svi.run(jax.random.key(0), 10, progress_bar=False).params["auto_cov_factor"].shape
    (100, 3)

    :param model: a NumPyro model.
    :param prefix: what the names of its params begin with.
    :param init_loc_fn: where its mean starts, such as `init_to_median`.
    :param init_scale: the standard deviation that it starts with.
    :param rank: with `None`, stock's √D while one factor is at most 256 MiB, and beyond that the
        largest rank that is. An explicit rank is never changed, but refused if it cannot fit.
    :raises ValueError: when it is first called, if a latent is inside a subsampled plate.
    """

    _chosen_rank: int | None = None

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        prefix: str = "auto",
        init_loc_fn: Callable[..., Any] = init_to_uniform,
        init_scale: float = 0.1,
        rank: int | None = None,
    ) -> None:
        super().__init__(
            model,
            prefix=prefix,
            init_loc_fn=init_loc_fn,
            init_scale=init_scale,
            rank=None if rank is None else whole_number(rank, "rank"),
        )

    @staticmethod
    def rank_for(dim: int, memory_budget: Bytes, *, factors: float = ranks.USUAL_FACTORS) -> int:
        """The largest rank, up to `dim`, whose fit stays within a budget.

        :param dim: the number of latents.
        :param memory_budget: the most host memory to hold, in bytes or as text such as `"2GB"`.
        :param factors: how many arrays of D × rank are held. With `LowMemSVI.run`, 3 for Adam and 1
            for `factored_adam`; twice that in a loop over `update`.
        :return: the rank.
        :raises ValueError: if not even a rank of 1 fits.
        """
        nbytes, itemsize = parse_bytes(memory_budget), jnp.result_type(float).itemsize
        rank = ranks.largest_rank(whole_number(dim, "dim"), nbytes, itemsize, factors)
        if rank < 1:
            least = ranks.fit_bytes(dim, 1, itemsize, factors)
            raise ValueError(
                f"No rank fits {dim:,} latents in {memory_budget!r}: rank 1 needs {least:,} bytes. "
                "Raise the budget, or use AutoNormal."
            )
        return min(rank, dim)

    def get_posterior(self, params: Mapping[str, Any]) -> ScaledLowRankNormal:
        """The Gaussian over the unconstrained latents.

        :param params: the fitted params, such as `result.params`.
        :return: a distribution with `loc`, `scale` and `factor`. Stock's `cov_factor` and dense
            matrices are computed only if you ask for them.
        :raises ValueError: if the shapes of the params do not agree.
        """
        return ScaledLowRankNormal(*(params[name] for name in self._names()))

    def get_transform(self, params: Mapping[str, Any]) -> LowRankAffine:
        """The map from `get_base_dist()` to the posterior.

        It uses the symmetric square root where stock uses Cholesky's. So under `NeuTraReparam`
        the draws differ from stock's, while their distribution does not.

        :param params: the fitted params, such as `result.params`.
        :return: a NumPyro transform.
        """
        posterior = self.get_posterior(params)
        return LowRankAffine(posterior.loc, posterior.factor, posterior.scale)

    def quantiles(self, params: Mapping[str, Any], quantiles: Any) -> dict[str, Any]:
        """The marginal quantiles of each latent.

        :param params: the fitted params, such as `result.params`.
        :param quantiles: probabilities, such as `[0.05, 0.5, 0.95]`.
        :return: an array for each latent, whose first axis runs over the quantiles.
        """
        return self._quantiles_by(self._gaussian_quantiles, params, quantiles)

    def _gaussian_quantiles(self, params: Mapping[str, Any], quantiles: Any) -> dict[str, Any]:
        posterior = self.get_posterior(params)
        marginal = Normal(posterior.loc, jnp.sqrt(posterior.variance))
        latent = marginal.icdf(jnp.asarray(quantiles)[..., None])
        return _upstream.constrain_latent(self, latent, params)

    def _names(self) -> list[str]:
        return [f"{self.prefix}_{name}" for name in ("loc", "cov_factor", "scale")]

    def _on_local_latents(self) -> Exception:
        return ValueError(
            "AutoLowRank does not support local latent variables: one Gaussian over all latents "
            "cannot be evaluated on a subsample of them. Use AutoNormal with create_plates=, or "
            "AutoSemiDAIS, or keep the latents outside the subsampled plate and index them."
        )

    def _posterior_of_params(self, init_loc: jax.Array, init_scale: float) -> ScaledLowRankNormal:
        dim, dtype = self.latent_dim, np.dtype(jnp.result_type(float))

        # NumPyro calls an initial value that is a function only where it has no value yet.
        def zeros(_: Any) -> jax.Array:
            rank = self.rank or self._chosen_rank or ranks.default_rank(dim, dtype.itemsize)
            self._chosen_rank = rank
            ranks.require_room(dim, rank, dtype.itemsize)
            factor = jnp.zeros((dim, rank), dtype)
            _fresh_factors[id(factor)] = factor
            return factor

        loc, factor, scale = self._names()
        return ScaledLowRankNormal(
            numpyro.param(loc, init_loc),
            numpyro.param(factor, zeros),
            numpyro.param(scale, jnp.full(dim, init_scale), constraint=self.scale_constraint),
        )

"""`AutoLowRank`, stock's low-rank guide without its copies, and the choice of its rank."""

import bisect
import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Normal
from numpyro.infer import SVI, init_to_uniform
from numpyro.infer.autoguide import AutoLowRankMultivariateNormal

from .. import _upstream
from .._lowrank.gaussian import LowRankAffine, ScaledLowRankNormal
from .._pickles import stable
from .._runtime.budget import checks_memory
from .._runtime.devices import free_bytes, is_accelerator
from .._runtime.forecast import DoesNotFit
from .._runtime.messages import warn
from .._runtime.options import Bytes, MiB, check_count, current_options, format_bytes, parse_bytes
from .._runtime.types import Device, Model, Params
from .guide_supports import FollowsSupports, Probabilities
from .sample_posterior import BatchedSampling
from .support_handlers import SiteValues

_DEFAULT_FACTOR_BYTES = 256 * MiB
# Arrays of length D that a step holds: the loc and the scale, their optimiser's state, the draw,
# and the gradients on their way.
_VECTORS = 32
# The factor, Adam's two moments and a gradient.
_USUAL_FACTORS = 4
# Arrays of rank × rank: the capacitance matrix, its factorisation and their gradients.
_SQUARES = 8
# Free memory changes from one moment to the next, and compiling takes some.
_ADVISED_SHARE = 0.9
# A shape that nothing else in an optimiser's state has.
_PROBE_SHAPE = (1009, 7)

_factors: ContextVar[float] = ContextVar("numpyro_lowmem_factors", default=_USUAL_FACTORS)
_fresh_factors: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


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
    :param prefix: the prefix of its params' names.
    :param init_loc_fn: where its mean starts, such as `init_to_median`.
    :param init_scale: the standard deviation that it starts with.
    :param rank: with `None`, stock's √D while one factor is at most 256 MiB, and beyond that the
        largest rank that is. An explicit rank is never changed, but refused if it cannot fit.
    :raises ValueError: when it is first called, if a latent is inside a subsampled plate.
    """

    _chosen_rank: int | None = None

    def __init__(
        self,
        model: Model,
        *,
        prefix: str = "auto",
        init_loc_fn: Callable[..., object] = init_to_uniform,
        init_scale: float = 0.1,
        rank: int | None = None,
    ) -> None:
        super().__init__(
            model,
            prefix=prefix,
            init_loc_fn=init_loc_fn,
            init_scale=init_scale,
            rank=None if rank is None else check_count(rank, "rank"),
        )

    @staticmethod
    def rank_for(dim: int, memory_budget: Bytes, *, factors: float = _USUAL_FACTORS) -> int:
        """Return the largest rank, up to `dim`, whose fit stays within a budget.

        :param dim: the number of latents.
        :param memory_budget: the most host memory to hold, in bytes or as text such as `"2GB"`.
        :param factors: how many arrays of D × rank are held. With `LowMemSVI.run`, 3 for Adam and 1
            for `factored_adam`; twice that in a loop over `update`.
        :return: the rank.
        :raises ValueError: if not even a rank of 1 fits.
        """
        nbytes, itemsize = parse_bytes(memory_budget), jnp.result_type(float).itemsize
        rank = largest_rank(check_count(dim, "dim"), nbytes, itemsize, factors)
        if rank < 1:
            least = fit_bytes(dim, 1, itemsize, factors)
            raise ValueError(
                f"No rank fits {dim:,} latents in {memory_budget!r}: rank 1 needs {least:,} bytes. "
                "Raise the budget, or use AutoNormal."
            )
        return min(rank, dim)

    def get_posterior(self, params: Params) -> ScaledLowRankNormal:
        """Return the Gaussian over the unconstrained latents.

        :param params: the fitted params, such as `result.params`.
        :return: a distribution with `loc`, `scale` and `factor`. Stock's `cov_factor` and dense
            matrices are computed only if you ask for them.
        :raises ValueError: if the shapes of the params do not agree.
        """
        return ScaledLowRankNormal(*(params[name] for name in self._param_names()))

    def get_transform(self, params: Params) -> LowRankAffine:
        """Return the transform from `get_base_dist()` to the posterior.

        It uses the symmetric square root where stock uses Cholesky's. So under `NeuTraReparam`
        the draws differ from stock's, while their distribution does not.

        :param params: the fitted params, such as `result.params`.
        :return: a NumPyro transform.
        """
        posterior = self.get_posterior(params)
        return LowRankAffine(posterior.loc, posterior.factor, posterior.scale)

    def quantiles(self, params: Params, quantiles: Probabilities) -> SiteValues:
        """Return the marginal quantiles of each latent.

        :param params: the fitted params, such as `result.params`.
        :param quantiles: probabilities, such as `[0.05, 0.5, 0.95]`.
        :return: an array for each latent, whose first axis runs over the quantiles.
        """
        return self._constrain_quantiles(self._gaussian_quantiles, params, quantiles)

    def _gaussian_quantiles(self, params: Params, quantiles: Probabilities) -> SiteValues:
        posterior = self.get_posterior(params)
        marginal = Normal(posterior.loc, jnp.sqrt(posterior.variance))
        latent = marginal.icdf(jnp.asarray(quantiles)[..., None])
        return _upstream.constrain_latent(self, latent, params)

    def _param_names(self) -> list[str]:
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
        def zeros(_: object) -> jax.Array:
            rank = self.rank or self._chosen_rank or default_rank(dim, dtype.itemsize)
            self._chosen_rank = rank
            _check_rank(dim, rank, dtype.itemsize)
            factor = jnp.zeros((dim, rank), dtype)
            _fresh_factors[id(factor)] = factor
            return factor

        loc, factor, scale = self._param_names()
        return ScaledLowRankNormal(
            numpyro.param(loc, init_loc),
            numpyro.param(factor, zeros),
            numpyro.param(scale, jnp.full(dim, init_scale), constraint=self.scale_constraint),
        )


def is_fresh_factor(array: object) -> bool:
    """Return whether a guide has just made this array, so that no user can be holding it."""
    return _fresh_factors.pop(id(array), None) is array


def factor_name(guide: object) -> str | None:
    """Return the name of the param that is an `AutoLowRank`'s factor, or `None` for any other."""
    return f"{guide.prefix}_cov_factor" if isinstance(guide, AutoLowRank) else None


def count_factors(svi: SVI) -> int:
    """Count the arrays of a low-rank factor's size that the optimiser holds, with the factor."""
    name = f"{getattr(svi.guide, 'prefix', 'auto')}_cov_factor"
    params = {name: jax.ShapeDtypeStruct(_PROBE_SHAPE, "float32")}
    try:
        state = jax.eval_shape(svi.optim.init, params)
    except (KeyError, TypeError, ValueError):  # the optimiser was built for one tree of params
        return 3
    return max(sum(leaf.shape == _PROBE_SHAPE for leaf in jax.tree.leaves(state)), 1)


@contextlib.contextmanager
def holding_factors(count: float) -> Iterator[None]:
    """Tell a guide that is being set up how many arrays of its factor's size will be held."""
    token = _factors.set(count)
    try:
        yield
    finally:
        _factors.reset(token)


def fit_bytes(dim: int, rank: int, itemsize: int, factors: float) -> int:
    """Estimate the memory of a fit that holds `factors` arrays of `dim` × `rank`."""
    return int(itemsize * (dim * (factors * rank + _VECTORS) + _SQUARES * rank**2))


def largest_rank(dim: int, nbytes: int, itemsize: int, factors: float) -> int:
    """Return the largest rank whose fit takes at most `nbytes`, or 0 if there is none."""
    candidates = range(1, int(max(nbytes, 0) ** 0.5) + 1)
    return bisect.bisect(candidates, nbytes, key=lambda r: fit_bytes(dim, r, itemsize, factors))


class MemoryLimit(NamedTuple):
    """The memory that a fit may take, and where that limit comes from."""

    nbytes: int
    advised_bytes: int
    """The memory that a suggested rank may take."""
    description: str

    @classmethod
    def free_on(cls, device: Device | None) -> Self:
        free = free_bytes(device)
        return cls(free, int(_ADVISED_SHARE * free), f"{format_bytes(free)} is free")

    @classmethod
    def on(cls, device: Device | None = None) -> Self:
        """Return the device's free memory, or on the host `memory_budget` if that is less."""
        free, budget = cls.free_on(device), current_options().memory_budget
        if budget is None or budget > free.nbytes or is_accelerator(device):
            return free
        description = f"memory_budget is {format_bytes(budget)}"
        return cls(budget, min(budget, free.advised_bytes), description)


def default_rank(dim: int, itemsize: int) -> int:
    """Return stock's √D, capped by a size of factor that is the same on every machine."""
    stock = round(dim**0.5)
    rank = max(min(stock, _DEFAULT_FACTOR_BYTES // (dim * itemsize)), 1)
    if rank < stock:
        stock_size, our_size = (format_bytes(dim * r * itemsize) for r in (stock, rank))
        warn(
            f"For {dim:,} latents NumPyro's default rank is {stock}, whose factor takes "
            f"{stock_size}, and fitting holds several. Using rank {rank} ({our_size}). To choose, "
            f"pass rank=; AutoLowRank.rank_for({dim}, memory_budget) gives the largest that fits."
        )
    return rank


def _check_rank(dim: int, rank: int, itemsize: int) -> None:
    """Refuse a rank before anything of its size is allocated."""
    if not checks_memory():
        return
    factors = _factors.get()
    limit, needed = MemoryLimit.on(), fit_bytes(dim, rank, itemsize, factors)
    if needed > max(limit.nbytes, MiB):
        most = largest_rank(dim, limit.advised_bytes, itemsize, factors)
        remedy = f"The largest rank that would fit is {most}" if most else "No rank would fit"
        raise DoesNotFit.with_message(
            needed,
            None,
            f"Fitting rank {rank} over {dim:,} latents needs {format_bytes(needed)}, with "
            f"{factors:g} arrays of {format_bytes(dim * rank * itemsize)}, and "
            f"{limit.description}. {remedy}. LowMemSVI with factored_adam needs the least.",
        )

"""NumPyro's autoguides, with `sample_posterior` in batches, and following dependent supports.

They keep stock's names, by which a stored fit knows its guide.
"""

from numpyro.infer import autoguide

from .. import _upstream
from .._pickles import stable
from .._runtime.types import Arguments, Params, PRNGKey
from .guide_supports import FollowsSupports
from .sample_posterior import BatchedSampling, Sampler
from .support_handlers import SiteValues


@stable
class AutoGuideList(BatchedSampling, FollowsSupports, autoguide.AutoGuideList):
    __doc__ = autoguide.AutoGuideList.__doc__

    def __call__(self, *args: object, **kwargs: object) -> SiteValues:
        is_first = self.prototype_trace is None
        drawn = super().__call__(*args, **kwargs)
        # Stock checks this only if its own `__call__` has set the list up.
        for number, part in enumerate(self if is_first else ()):
            for name, site in (getattr(part, "prototype_trace", None) or {}).items():
                if site["type"] == "deterministic":
                    raise ValueError(
                        f"Part {number} of this list would compute the deterministic site {name!r} "
                        "without the other parts' latents, so that site should not be exposed to "
                        "it. Hide it with handlers.block."
                    )
        return drawn


@stable
class AutoNormal(BatchedSampling, FollowsSupports, autoguide.AutoNormal):
    __doc__ = autoguide.AutoNormal.__doc__


@stable
class AutoDelta(BatchedSampling, FollowsSupports, autoguide.AutoDelta):
    __doc__ = autoguide.AutoDelta.__doc__


@stable
class AutoDiagonalNormal(BatchedSampling, FollowsSupports, autoguide.AutoDiagonalNormal):
    __doc__ = autoguide.AutoDiagonalNormal.__doc__


@stable
class AutoMultivariateNormal(BatchedSampling, FollowsSupports, autoguide.AutoMultivariateNormal):
    __doc__ = autoguide.AutoMultivariateNormal.__doc__


@stable
class AutoBatchedMultivariateNormal(
    BatchedSampling, FollowsSupports, autoguide.AutoBatchedMultivariateNormal
):
    __doc__ = autoguide.AutoBatchedMultivariateNormal.__doc__


@stable
class AutoBatchedLowRankMultivariateNormal(
    BatchedSampling, FollowsSupports, autoguide.AutoBatchedLowRankMultivariateNormal
):
    __doc__ = autoguide.AutoBatchedLowRankMultivariateNormal.__doc__


@stable
class AutoIAFNormal(BatchedSampling, FollowsSupports, autoguide.AutoIAFNormal):
    __doc__ = autoguide.AutoIAFNormal.__doc__


@stable
class AutoBNAFNormal(BatchedSampling, FollowsSupports, autoguide.AutoBNAFNormal):
    __doc__ = autoguide.AutoBNAFNormal.__doc__


@stable
class AutoDAIS(BatchedSampling, FollowsSupports, autoguide.AutoDAIS):
    __doc__ = autoguide.AutoDAIS.__doc__


@stable
class AutoSurrogateLikelihoodDAIS(
    BatchedSampling, FollowsSupports, autoguide.AutoSurrogateLikelihoodDAIS
):
    __doc__ = autoguide.AutoSurrogateLikelihoodDAIS.__doc__


@stable
class AutoSemiDAIS(BatchedSampling, FollowsSupports, autoguide.AutoSemiDAIS):
    __doc__ = autoguide.AutoSemiDAIS.__doc__


@stable
class AutoLaplaceApproximation(
    BatchedSampling, FollowsSupports, autoguide.AutoLaplaceApproximation
):
    __doc__ = autoguide.AutoLaplaceApproximation.__doc__

    def _sampler(self, params: Params, call: Arguments) -> Sampler:
        posterior = self.get_posterior(params)  # the Hessian is computed once, not in each batch

        def sample(key: PRNGKey, shape: tuple[int, ...]) -> SiteValues:
            draws = _upstream.constrain_latent(self, posterior.sample(key, shape), params)
            return self._recompute_for_call(draws, params, call, key)

        return sample


DROP_INS = {
    guide.__bases__[-1]: guide
    for guide in BatchedSampling.__subclasses__()
    if guide.__name__ == guide.__bases__[-1].__name__
}

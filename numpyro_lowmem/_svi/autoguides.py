"""NumPyro's autoguides, with `sample_posterior` in batches, and following dependent supports.

They keep stock's names, by which a stored fit knows its guide.
"""

from collections.abc import Mapping
from typing import Any

from numpyro.infer import autoguide

from .. import _upstream
from .._pickles import stable
from .following import FollowsSupports
from .sampling import BatchedSampling, Sampler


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

    def _sampler(self, params: Mapping[str, Any], args: Any, kwargs: Any) -> Sampler:
        posterior = self.get_posterior(params)  # the Hessian is computed once, not in each batch
        return lambda key, shape: _upstream.constrain_latent(
            self, posterior.sample(key, shape), params
        )


DROP_INS = {
    guide.__bases__[-1]: guide
    for guide in BatchedSampling.__subclasses__()
    if guide.__name__ == guide.__bases__[-1].__name__
}

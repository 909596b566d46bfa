"""NumPyro's autoguides, with `sample_posterior` in batches.

They keep stock's names, by which a stored fit knows its guide.
"""

from collections.abc import Mapping
from typing import Any

from numpyro.infer import autoguide

from .. import _upstream
from .._pickles import stable
from .sampling import BatchedSampling, Sampler


@stable
class AutoNormal(BatchedSampling, autoguide.AutoNormal):
    __doc__ = autoguide.AutoNormal.__doc__


@stable
class AutoDelta(BatchedSampling, autoguide.AutoDelta):
    __doc__ = autoguide.AutoDelta.__doc__


@stable
class AutoDiagonalNormal(BatchedSampling, autoguide.AutoDiagonalNormal):
    __doc__ = autoguide.AutoDiagonalNormal.__doc__


@stable
class AutoMultivariateNormal(BatchedSampling, autoguide.AutoMultivariateNormal):
    __doc__ = autoguide.AutoMultivariateNormal.__doc__


@stable
class AutoBatchedMultivariateNormal(BatchedSampling, autoguide.AutoBatchedMultivariateNormal):
    __doc__ = autoguide.AutoBatchedMultivariateNormal.__doc__


@stable
class AutoBatchedLowRankMultivariateNormal(
    BatchedSampling, autoguide.AutoBatchedLowRankMultivariateNormal
):
    __doc__ = autoguide.AutoBatchedLowRankMultivariateNormal.__doc__


@stable
class AutoIAFNormal(BatchedSampling, autoguide.AutoIAFNormal):
    __doc__ = autoguide.AutoIAFNormal.__doc__


@stable
class AutoBNAFNormal(BatchedSampling, autoguide.AutoBNAFNormal):
    __doc__ = autoguide.AutoBNAFNormal.__doc__


@stable
class AutoDAIS(BatchedSampling, autoguide.AutoDAIS):
    __doc__ = autoguide.AutoDAIS.__doc__


@stable
class AutoSurrogateLikelihoodDAIS(BatchedSampling, autoguide.AutoSurrogateLikelihoodDAIS):
    __doc__ = autoguide.AutoSurrogateLikelihoodDAIS.__doc__


@stable
class AutoSemiDAIS(BatchedSampling, autoguide.AutoSemiDAIS):
    __doc__ = autoguide.AutoSemiDAIS.__doc__


@stable
class AutoLaplaceApproximation(BatchedSampling, autoguide.AutoLaplaceApproximation):
    __doc__ = autoguide.AutoLaplaceApproximation.__doc__

    def _sampler(self, params: Mapping[str, Any], args: Any, kwargs: Any) -> Sampler:
        posterior = self.get_posterior(params)  # the Hessian is computed once, not in each batch
        return lambda key, shape: _upstream.constrain_latent(
            self, posterior.sample(key, shape), params
        )


DROP_INS = {
    guide.__bases__[1]: guide
    for guide in BatchedSampling.__subclasses__()
    if guide.__name__ == guide.__bases__[1].__name__
}

"""`numpyro.infer.autoguide`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.autoguide import (
        AutoBatchedLowRankMultivariateNormal as AutoBatchedLowRankMultivariateNormal,
        AutoBatchedMixin as AutoBatchedMixin,
        AutoBatchedMultivariateNormal as AutoBatchedMultivariateNormal,
        AutoBNAFNormal as AutoBNAFNormal,
        AutoContinuous as AutoContinuous,
        AutoDAIS as AutoDAIS,
        AutoDelta as AutoDelta,
        AutoDiagonalNormal as AutoDiagonalNormal,
        AutoGuide as AutoGuide,
        AutoGuideList as AutoGuideList,
        AutoIAFNormal as AutoIAFNormal,
        AutoLaplaceApproximation as AutoLaplaceApproximation,
        AutoMultivariateNormal as AutoMultivariateNormal,
        AutoNormal as AutoNormal,
        AutoSemiDAIS as AutoSemiDAIS,
        AutoSurrogateLikelihoodDAIS as AutoSurrogateLikelihoodDAIS,
    )

    from .._svi.low_rank_guide import AutoLowRank

    AutoLowRankMultivariateNormal = AutoLowRank
else:
    __getattr__, __dir__ = mirror(__name__)

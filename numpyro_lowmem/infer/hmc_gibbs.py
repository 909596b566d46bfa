"""`numpyro.infer.hmc_gibbs`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.hmc_gibbs import (
        HMCECS as HMCECS,
        DiscreteHMCGibbs as DiscreteHMCGibbs,
        HMCECSState as HMCECSState,
        HMCGibbs as HMCGibbs,
        HMCGibbsState as HMCGibbsState,
        estimate_likelihood as estimate_likelihood,
    )

else:
    __getattr__, __dir__ = mirror(__name__)

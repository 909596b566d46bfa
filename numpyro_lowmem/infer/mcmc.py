"""`numpyro.infer.mcmc`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.mcmc import MCMCKernel as MCMCKernel

    from .._mcmc.mcmc import LowMemMCMC

    MCMC = LowMemMCMC
else:
    __getattr__, __dir__ = mirror(__name__)

"""`numpyro.infer.mixed_hmc`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.mixed_hmc import MixedHMC as MixedHMC, MixedHMCState as MixedHMCState

else:
    __getattr__, __dir__ = mirror(__name__)

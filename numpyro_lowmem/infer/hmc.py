"""`numpyro.infer.hmc`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.hmc import (
        HMC as HMC,
        NUTS as NUTS,
        HMCState as HMCState,
        hmc as hmc,
        momentum_generator as momentum_generator,
    )

else:
    __getattr__, __dir__ = mirror(__name__)

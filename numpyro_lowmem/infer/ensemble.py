"""`numpyro.infer.ensemble`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.ensemble import (
        AIES as AIES,
        ESS as ESS,
        AIESState as AIESState,
        EnsembleSampler as EnsembleSampler,
        EnsembleSamplerState as EnsembleSamplerState,
        ESSState as ESSState,
    )

else:
    __getattr__, __dir__ = mirror(__name__)

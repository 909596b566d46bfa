"""`numpyro.infer.sa`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.sa import SA as SA, SAAdaptState as SAAdaptState, SAState as SAState

else:
    __getattr__, __dir__ = mirror(__name__)

"""`numpyro.infer.svi`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.svi import SVIRunResult as SVIRunResult, SVIState as SVIState

    from .._svi.svi import LowMemSVI

    SVI = LowMemSVI
else:
    __getattr__, __dir__ = mirror(__name__)

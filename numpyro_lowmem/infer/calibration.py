"""`numpyro.infer.calibration`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.calibration import (
        VSBCResult as VSBCResult,
        vsbc_diagnostic as vsbc_diagnostic,
    )

else:
    __getattr__, __dir__ = mirror(__name__)

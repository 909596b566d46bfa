"""`numpyro.infer.importance`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.importance import psis_diagnostic as psis_diagnostic

else:
    __getattr__, __dir__ = mirror(__name__)

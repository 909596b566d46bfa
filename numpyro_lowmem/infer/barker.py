"""`numpyro.infer.barker`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.barker import BarkerMH as BarkerMH, BarkerMHState as BarkerMHState

else:
    __getattr__, __dir__ = mirror(__name__)

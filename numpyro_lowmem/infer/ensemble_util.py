"""`numpyro.infer.ensemble_util`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.ensemble_util import (
        batch_ravel_pytree as batch_ravel_pytree,
        get_nondiagonal_indices as get_nondiagonal_indices,
    )

else:
    __getattr__, __dir__ = mirror(__name__)

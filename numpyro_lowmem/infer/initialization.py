"""`numpyro.infer.initialization`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.initialization import (
        init_to_feasible as init_to_feasible,
        init_to_mean as init_to_mean,
        init_to_median as init_to_median,
        init_to_sample as init_to_sample,
        init_to_uniform as init_to_uniform,
        init_to_value as init_to_value,
    )

else:
    __getattr__, __dir__ = mirror(__name__)

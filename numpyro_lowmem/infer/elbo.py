"""`numpyro.infer.elbo`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.elbo import (
        ELBO as ELBO,
        LossWithMutableState as LossWithMutableState,
        MultiFrameTensor as MultiFrameTensor,
        RenyiELBO as RenyiELBO,
        Trace_ELBO as Trace_ELBO,
        TraceEnum_ELBO as TraceEnum_ELBO,
        TraceGraph_ELBO as TraceGraph_ELBO,
        TraceMeanField_ELBO as TraceMeanField_ELBO,
        get_importance_log_probs as get_importance_log_probs,
        get_importance_trace_enum as get_importance_trace_enum,
        get_nonreparam_deps as get_nonreparam_deps,
        guess_max_plate_nesting as guess_max_plate_nesting,
    )

else:
    __getattr__, __dir__ = mirror(__name__)

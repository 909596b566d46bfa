"""`numpyro.infer.util`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.util import (
        ModelInfo as ModelInfo,
        ParamInfo as ParamInfo,
        compute_log_probs as compute_log_probs,
        constrain_fn as constrain_fn,
        find_valid_initial_params as find_valid_initial_params,
        get_importance_trace as get_importance_trace,
        get_potential_fn as get_potential_fn,
        get_transforms as get_transforms,
        helpful_support_errors as helpful_support_errors,
        initialize_model as initialize_model,
        log_density as log_density,
        potential_energy as potential_energy,
        transform_fn as transform_fn,
        unconstrain_fn as unconstrain_fn,
    )

    from .._predict.likelihood import log_likelihood as log_likelihood
    from .._predict.predictive import BatchedPredictive

    Predictive = BatchedPredictive
else:
    __getattr__, __dir__ = mirror(__name__)

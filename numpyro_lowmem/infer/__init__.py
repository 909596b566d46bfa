"""`numpyro.infer`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer import (
        AIES as AIES,
        ELBO as ELBO,
        ESS as ESS,
        HMC as HMC,
        HMCECS as HMCECS,
        NUTS as NUTS,
        SA as SA,
        BarkerMH as BarkerMH,
        CustomGibbs as CustomGibbs,
        DiscreteGibbs as DiscreteGibbs,
        DiscreteHMCGibbs as DiscreteHMCGibbs,
        Gibbs as Gibbs,
        HMCGibbs as HMCGibbs,
        MixedHMC as MixedHMC,
        RenyiELBO as RenyiELBO,
        Trace_ELBO as Trace_ELBO,
        TraceEnum_ELBO as TraceEnum_ELBO,
        TraceGraph_ELBO as TraceGraph_ELBO,
        TraceMeanField_ELBO as TraceMeanField_ELBO,
        init_to_feasible as init_to_feasible,
        init_to_mean as init_to_mean,
        init_to_median as init_to_median,
        init_to_sample as init_to_sample,
        init_to_uniform as init_to_uniform,
        init_to_value as init_to_value,
        initialize_model as initialize_model,
        psis_diagnostic as psis_diagnostic,
    )

    from .._mcmc.mcmc import LowMemMCMC
    from .._predict.likelihood import log_likelihood as log_likelihood
    from .._predict.predictive import BatchedPredictive
    from .._svi.svi import LowMemSVI
    from . import (
        autoguide as autoguide,
        barker as barker,
        calibration as calibration,
        elbo as elbo,
        ensemble as ensemble,
        ensemble_util as ensemble_util,
        gibbs as gibbs,
        hmc as hmc,
        hmc_gibbs as hmc_gibbs,
        hmc_util as hmc_util,
        importance as importance,
        initialization as initialization,
        inspect as inspect,
        mcmc as mcmc,
        mixed_hmc as mixed_hmc,
        reparam as reparam,
        sa as sa,
        svi as svi,
        util as util,
    )

    MCMC = LowMemMCMC
    Predictive = BatchedPredictive
    SVI = LowMemSVI
else:
    __getattr__, __dir__ = mirror(__name__)

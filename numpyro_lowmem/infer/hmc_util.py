"""`numpyro.infer.hmc_util`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.hmc_util import (
        AdaptWindow as AdaptWindow,
        HMCAdaptState as HMCAdaptState,
        IntegratorState as IntegratorState,
        TreeInfo as TreeInfo,
        build_adaptation_schedule as build_adaptation_schedule,
        build_tree as build_tree,
        consensus as consensus,
        dual_averaging as dual_averaging,
        euclidean_kinetic_energy as euclidean_kinetic_energy,
        find_reasonable_step_size as find_reasonable_step_size,
        parametric as parametric,
        parametric_draws as parametric_draws,
        velocity_verlet as velocity_verlet,
        warmup_adapter as warmup_adapter,
        welford_covariance as welford_covariance,
    )

else:
    __getattr__, __dir__ = mirror(__name__)

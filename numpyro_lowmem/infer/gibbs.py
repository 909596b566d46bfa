"""`numpyro.infer.gibbs`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.gibbs import (
        GIBBS_SITES_KWARG as GIBBS_SITES_KWARG,
        CustomGibbs as CustomGibbs,
        CustomGibbsState as CustomGibbsState,
        DiscreteGibbs as DiscreteGibbs,
        DiscreteGibbsState as DiscreteGibbsState,
        Gibbs as Gibbs,
        GibbsState as GibbsState,
        GibbsUpdateFn as GibbsUpdateFn,
        ModelWrapper as ModelWrapper,
        ProposalFn as ProposalFn,
        SiteSelector as SiteSelector,
        SitesSpec as SitesSpec,
        any_changed as any_changed,
        conditioned as conditioned,
        discrete_gibbs_sweep as discrete_gibbs_sweep,
        discrete_latent_sites as discrete_latent_sites,
        discrete_support_sizes as discrete_support_sizes,
        latent_sample_sites as latent_sample_sites,
        prototype_trace as prototype_trace,
        select_discrete_proposal as select_discrete_proposal,
        subsample_plate_sizes as subsample_plate_sizes,
        with_conditioning as with_conditioning,
    )

else:
    __getattr__, __dir__ = mirror(__name__)

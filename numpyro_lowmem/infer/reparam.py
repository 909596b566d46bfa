"""`numpyro.infer.reparam`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.reparam import (
        CircularReparam as CircularReparam,
        DiscreteCosineReparam as DiscreteCosineReparam,
        ExplicitReparam as ExplicitReparam,
        HaarReparam as HaarReparam,
        LocScaleReparam as LocScaleReparam,
        NeuTraReparam as NeuTraReparam,
        ProjectedNormalReparam as ProjectedNormalReparam,
        Reparam as Reparam,
        TransformReparam as TransformReparam,
        UnitJacobianReparam as UnitJacobianReparam,
    )

else:
    __getattr__, __dir__ = mirror(__name__)

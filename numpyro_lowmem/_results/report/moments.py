"""What can be told of sites that have only their chains' means and variances."""

from collections.abc import Iterator

import numpy as np

from ..._collect.reducers import reduced_bytes
from ..._diagnostics.tolerance import ESS_PER_CHAIN
from ..._runtime.budget import Budget
from ..posterior import Posterior
from .convergence import r_hat_text
from .findings import Finding
from .naming import Naming

# There is no ESS to say what chance would do, so only a gross difference counts.
GROSS_R_HAT = 1.2
# A chain's sums, and the means and variances that are made of them.
_COPIES = 3


def moment_findings(posterior: Posterior, naming: Naming, budget: Budget) -> Iterator[Finding]:
    table = posterior.draws.table
    chains = table.layout.num_chains
    fits = _COPIES * chains * reduced_bytes(table.schema) <= budget.nbytes
    if not (
        table.schema.reduced and fits and chains > 1 and posterior.draws.count >= ESS_PER_CHAIN
    ):
        return
    worst = []
    for name, moments in posterior.get_moments(group_by_chain=True).items():
        with np.errstate(all="ignore"):
            r_hat = np.sqrt(1 + moments.mean.var(axis=0, ddof=1) / moments.var.mean(axis=0))
        if (r_hat > GROSS_R_HAT).any():
            position = int(np.nanargmax(r_hat))
            worst.append((r_hat.flat[position], naming.element(name, r_hat.shape, position)))
    if worst:
        highest, element = max(worst)
        yield Finding(
            "fault",
            "The chains' means disagree",
            f"R-hat from the stored moments is {r_hat_text(highest)} at {element}, where the limit "
            f"is {GROSS_R_HAT}.",
            "Keep that site's draws in a short run, and look at their traces.",
        )

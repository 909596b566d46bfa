"""What can be told of sites that have only their chains' means and variances."""

from collections.abc import Iterator

import numpy as np

from ..._collect.reducers import reduced_bytes
from ..._diagnostics.tolerance import ESS_PER_CHAIN, FEW, USUAL_R_HAT
from ..._runtime.budget import Budget
from ..posterior import Posterior
from .convergence import r_hat_text
from .findings import Finding
from .naming import Naming

# No ESS says what chance would do in a large site, so there only a gross difference counts.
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
    worst, within = [], 1 - 1 / posterior.draws.count
    for name, moments in posterior.get_moments(group_by_chain=True).items():
        with np.errstate(all="ignore"):
            r_hat = np.sqrt(within + moments.mean.var(axis=0, ddof=1) / moments.var.mean(axis=0))
        limit = USUAL_R_HAT if r_hat.size <= FEW else GROSS_R_HAT
        if (r_hat > limit).any():
            position = int(np.nanargmax(r_hat))
            worst.append((r_hat.flat[position], naming.element(name, r_hat.shape, position), limit))
    if worst:
        highest, element, limit = max(worst)
        yield Finding(
            "fault",
            "The chains' means disagree",
            f"R-hat from the stored moments is {r_hat_text(highest)} at {element}, where the limit "
            f"is {limit}.",
            "Keep that site's draws in a short run, and look at their traces.",
        )

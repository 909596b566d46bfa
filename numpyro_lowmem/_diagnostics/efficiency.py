"""The relative efficiency of a run, which sets the length of the tail in PSIS."""

from typing import Any

import numpy as np

from .._runtime.budget import Budget
from .._runtime.sizes import Bytes
from .classic import as_numbers, classic_scratch
from .mixing import Mixing, halves
from .sites import find_sites, require_draws
from .sweep import Columns, sweep


def relative_efficiency(samples: Any, memory_budget: Bytes | Budget | None = None) -> float:
    """ArviZ's `reff`: the ESS of the mean, averaged over all elements, over the number of draws.

    `samples` are grouped by chain. As in ArviZ, one chain gives 1 and a constant element counts
    as independent draws. An element with draws that are not finite is left out, where ArviZ would
    return NaN.
    """
    budget = Budget.of(memory_budget)
    sites = find_sites(samples)
    if not sites or sites[0].chains == 1:
        return 1.0
    require_draws(sites)
    total, count = 0.0, 0
    for site in sites:
        scratch = classic_scratch(site.source.dtype, site.chains, site.draws)
        for _, columns in sweep(site, _ess_of_mean, scratch, budget):
            known = columns["ess"][~np.isnan(columns["ess"])]
            total, count = total + float(known.sum()), count + len(known)
    return total / (count * sites[0].chains * sites[0].draws) if count else 1.0


def _ess_of_mean(values: np.ndarray) -> Columns:
    split = halves(as_numbers(values))
    constant = np.ptp(split, axis=(1, 2)) < np.finfo(np.float64).resolution
    return {"ess": np.where(constant, split[0].size, Mixing(split).arviz_ess())}

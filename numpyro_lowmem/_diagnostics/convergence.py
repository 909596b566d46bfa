"""Two numbers that say whether a run may stop."""

import math
from typing import Any

import numpy as np

from .._runtime.budget import Budget
from .._runtime.sizes import Bytes
from .ranks import RankStatistics, rank_scratch
from .sites import LEAST_DRAWS, find_sites
from .sweep import sweep

_UNKNOWN = (math.nan, math.nan)


def worst_rhat_ess(
    samples: dict[str, Any], memory_budget: Bytes | Budget | None = None
) -> tuple[float, float]:
    """The largest rank-normalised R-hat, and the smallest bulk or tail ESS, of any element.

    The draws are grouped by chain. Elements with one value in all chains are ignored, as the
    zeros of a Cholesky factor should be. Both numbers are NaN, and so pass no threshold, if no
    other element exists, if a draw is NaN, or if the chains are still too short to split.
    """
    budget = Budget.of(memory_budget)
    sites = find_sites(samples)
    if not sites or sites[0].draws < LEAST_DRAWS:
        return _UNKNOWN
    statistics = RankStatistics(sites[0].chains, sites[0].draws)
    r_hat, ess = -math.inf, math.inf
    for site in sites:
        for _, columns in sweep(site, statistics, rank_scratch(site.draws), budget):
            varies = ~columns["constant"]
            r_hats = columns["r_hat_rank"][varies]
            if np.isnan(r_hats).any():
                return _UNKNOWN
            sizes = np.minimum(columns["ess_bulk"], columns["ess_tail"])[varies]
            r_hat, ess = float(r_hats.max(initial=r_hat)), float(sizes.min(initial=ess))
    return (r_hat, ess) if math.isfinite(ess) else _UNKNOWN

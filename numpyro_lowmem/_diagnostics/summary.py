"""`summary` and `hpdi`, and the R-hat and ESS of a whole run, computed tile by tile."""

import math
import numbers
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import numpy as np
from numpyro import diagnostics

from .._arrays.draw_array import DrawArray, budget_for
from .._arrays.reductions import apply_along
from .._collect.collect_fields import Sites
from .._map.function import get_draws
from .._pickles import stable
from .._runtime.budget import Budget
from .._runtime.options import Bytes
from .._runtime.types import Array, PyTree
from .rhat_ess import (
    RANK_COLUMNS,
    ChainStats,
    RankStatistics,
    classic_scratch,
    classic_statistics,
    rank_scratch,
    split_chains,
    to_working_dtype,
)
from .tiled import MIN_DRAWS, Columns, Site, find_sites, require_draws, tiled_map

Quantiles = float | Sequence[float] | np.ndarray

_stock_hpdi = diagnostics.hpdi

_UNKNOWN = (math.nan, math.nan)


@stable
def summary(
    samples: PyTree,
    prob: float = 0.9,
    group_by_chain: bool = True,
    *,
    sites: Sites = None,
    rank_normalized: bool = False,
    memory_budget: Bytes | None = None,
) -> dict[str, dict[str, np.ndarray]]:
    """`numpyro.diagnostics.summary` in bounded memory, on all cores, reading the draws once.

    An element that is constant, or has a NaN draw, gets NaN for each R-hat and ESS.

    >>> import numpy as np
    >>> draws = {"mu": np.random.default_rng(0).normal(size=(4, 1000, 3))}
    >>> summary(draws)["mu"]["r_hat"].shape
    (3,)

    :param samples: a dict or other pytree of draws, in memory or stored; an `MCMC`; or a `Run`.
    :param prob: the mass of the highest-density interval.
    :param group_by_chain: whether the draws are shaped (chain, draw, ...). If not, they are shaped
        (draw, ...) and count as one chain.
    :param sites: names or patterns, such as `["mu", "beta_*"]`. By default, all.
    :param rank_normalized: add `r_hat_rank`, `ess_bulk` and `ess_tail`, as in ArviZ 1.x.
    :param memory_budget: the most memory for tiles and scratch. The result is not counted, and all
        draws of one element are held at once whatever the budget.
    :return: for each site, its statistics by name, each shaped like one draw.
    :raises ValueError: if a site is unknown, or a chain has fewer than four draws.
    :raises TypeError: if a site is not of real numbers.
    """
    samples = get_draws(samples, group_by_chain)
    summarizer = Summarizer(prob, rank_normalized, budget_for(samples, memory_budget))
    found = find_sites(samples, group_by_chain, sites)
    require_draws(found)
    return {site.name: summarizer.summarize(site) for site in found}


@stable
def hpdi(x: Array | DrawArray, prob: float = 0.9, axis: int = 0) -> np.ndarray:
    """`numpyro.diagnostics.hpdi`, which reads a `DrawArray` within the memory budget.

    :param x: the draws, as an array or a `DrawArray`.
    :param prob: the mass of the narrowest interval.
    :param axis: the axis of the draws. In the result it has the lower and the upper end.
    :return: a NumPy array whose `axis` has a length of 2.
    """
    if not isinstance(x, DrawArray):
        return _stock_hpdi(x, prob, axis)
    if not x.size:
        return _stock_hpdi(x.to_numpy(), prob, axis)
    return apply_along(lambda values: _stock_hpdi(values, prob), x, axis, size=2)


class Summarizer:
    """Computes one choice of summary statistics, site by site."""

    def __init__(
        self, prob: float, rank_normalized: bool, budget: Budget, quantiles: Quantiles | None = None
    ) -> None:
        """Without `quantiles` the headings are stock's, which names the HPDI's ends by percent.

        With `quantiles`, even `()`, the ends are `hpdi_low` and `hpdi_high`, and only quantiles are
        named by percent.
        """
        self._prob = _check_prob(prob)
        self._quantiles = {} if quantiles is None else _quantile_headings(quantiles)
        self._rank_normalized = rank_normalized
        self._budget = budget
        # The heading of each statistic, in the table's order.
        self.headings = {
            **{name: name for name in ("mean", "std", "median")},
            "lower": f"{50 * (1 - prob):.1f}%" if quantiles is None else "hpdi_low",
            "upper": f"{50 * (1 + prob):.1f}%" if quantiles is None else "hpdi_high",
            **{name: name for name in self._quantiles},
            **{name: name for name in ("n_eff", "r_hat")},
            **{name: name for name in RANK_COLUMNS if rank_normalized},
        }

    def summarize(self, site: Site) -> dict[str, np.ndarray]:
        """Return a site's statistics by heading, each shaped like one draw."""
        return OrderedDict(
            (self.headings[name], column.reshape(site.event)[()])
            for name, column in self.columns(site).items()
        )

    def columns(self, site: Site) -> Columns:
        """Return a site's statistics by name, each flattened."""
        columns = {name: np.empty(site.size, dtype) for name, dtype in self._dtypes(site).items()}
        for positions, found in self.pieces(site):
            for name, column in columns.items():
                column[positions] = found[name]
        return columns

    def pieces(self, site: Site) -> Iterator[tuple[np.ndarray, Columns]]:
        """Yield the flat positions and the statistics of a few elements at a time."""
        dtypes = self._dtypes(site)
        scratch = classic_scratch(site.source.dtype, site.chains, site.draws)
        ranks = None
        if self._rank_normalized:
            ranks = RankStatistics(site.chains, site.draws)
            scratch = max(scratch, rank_scratch(site.draws))
        # Each quantile is held in double precision, and then in its own.
        scratch += 16 * len(self._quantiles) // (site.chains * site.draws)

        def statistics(values: np.ndarray) -> Columns:
            found = classic_statistics(values, self._prob, self._quantiles)
            found |= ranks(values) if ranks else {}
            return {name: found[name].astype(dtype) for name, dtype in dtypes.items()}

        return tiled_map(site, statistics, scratch, self._budget)

    def _dtypes(self, site: Site) -> dict[str, np.dtype]:
        own, double = site.source.dtype, np.dtype(np.float64)
        real = double if own.kind in "biu" else own
        special = {"lower": own, "upper": own} | dict.fromkeys(("n_eff", *RANK_COLUMNS), double)
        return {name: special.get(name, real) for name in self.headings}


def worst_rhat_ess(
    samples: PyTree, memory_budget: Bytes | Budget | None = None
) -> tuple[float, float]:
    """Return the largest rank-normalised R-hat and the smallest bulk or tail ESS of any element.

    The draws are grouped by chain. Elements with one value in all chains are ignored, as the
    zeros of a Cholesky factor should be. Both numbers are NaN, and so pass no threshold, if no
    other element exists, if a draw is NaN, or if the chains are still too short to split.
    """
    budget = Budget.of(memory_budget)
    sites = find_sites(samples)
    if not sites or sites[0].draws < MIN_DRAWS:
        return _UNKNOWN
    statistics = RankStatistics(sites[0].chains, sites[0].draws)
    r_hat, ess = -math.inf, math.inf
    for site in sites:
        for _, columns in tiled_map(site, statistics, rank_scratch(site.draws), budget):
            varies = ~columns["constant"]
            r_hats = columns["r_hat_rank"][varies]
            if np.isnan(r_hats).any():
                return _UNKNOWN
            sizes = np.minimum(columns["ess_bulk"], columns["ess_tail"])[varies]
            r_hat, ess = float(r_hats.max(initial=r_hat)), float(sizes.min(initial=ess))
    return (r_hat, ess) if math.isfinite(ess) else _UNKNOWN


def relative_efficiency(samples: PyTree, memory_budget: Bytes | Budget | None = None) -> float:
    """Return ArviZ's `reff`: the ESS of the mean, averaged over all elements, per draw.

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
        for _, columns in tiled_map(site, _ess_of_mean, scratch, budget):
            known = columns["ess"][~np.isnan(columns["ess"])]
            total, count = total + float(known.sum()), count + len(known)
    return total / (count * sites[0].chains * sites[0].draws) if count else 1.0


def _ess_of_mean(values: np.ndarray) -> Columns:
    split = split_chains(to_working_dtype(values))
    constant = np.ptp(split, axis=(1, 2)) < np.finfo(np.float64).resolution
    return {"ess": np.where(constant, split[0].size, ChainStats(split).arviz_ess())}


def _quantile_headings(quantiles: Quantiles) -> dict[str, float]:
    asked = np.atleast_1d(quantiles)
    if asked.ndim > 1 or asked.dtype.kind not in "iuf" or not ((asked >= 0) & (asked <= 1)).all():
        raise ValueError(
            f"quantiles must be numbers from 0 to 1, such as [0.05, 0.95], not {quantiles!r}."
        )
    # By way of text, so that float32's 0.05 is 5%.
    return {f"{round(100 * q, 12)}%": q for q in (float(str(x)) for x in asked)}


def _check_prob(prob: float) -> float:
    value = np.asarray(prob).item() if getattr(prob, "shape", None) == () else prob
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ValueError(
            f"prob must be a number between 0 and 1, such as 0.9 for a 90% interval, not {prob!r}."
        )
    return prob

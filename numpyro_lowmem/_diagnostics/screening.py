"""Screening every element of a run for convergence problems, for the report.

Draws are shaped (element, chain, draw). NumPyro's R-hat and ESS are cheap, but miss chains that
differ in spread, and anything under heavy tails. The rank-normalised ones see both, and cost
several times as much. So a cheap proxy for ranks picks the elements that get them.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from .._runtime.budget import Budget
from .rhat_ess import (
    RankStatistics,
    classic_scratch,
    moment_statistics,
    rank_scratch,
    split_chains,
    to_working_dtype,
)
from .tiled import Columns, Site, tiled_map

USUAL_R_HAT = 1.01
ESS_PER_CHAIN = 100
"""Both are the advice of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021)."""

SMALL_SITE = 20
"""A site of at most this many elements is held to the usual limits, whatever else the run has."""

# The chance that a healthy run fails for some element of a large site.
_FALSE_ALARM_RATE = 0.01

# The proxy is not exact, so an element is suspect if it comes this near to the limit, and shows
# this many times the excess that NumPyro's R-hat does.
_SUSPECT_SHARE, _MIN_EXCESS_RATIO = 0.8, 2
_QUARTILE_SAMPLE = 128
# A half chain is stuck if its variance is this share of the others', and they change this often.
# Without the second, a rare event that one chain has not yet seen would count.
_STUCK_VARIANCE, _MIN_CHANGES = 0.002, 25
# A chain is apart if R-hat is above this with it, and most of the excess goes without it.
_APART_R_HAT, _EXCESS_LEFT = 1.1, 0.1

_HalfMoments = tuple[np.ndarray, np.ndarray]
"""The mean and the variance of each element in each half chain."""

WORST_KEPT = 8
"""How many of a site's worst elements are kept, and of a run's are plotted."""

R_HAT_EDGES = 1 + np.logspace(-4, 1, 41)
"""The edges of the histogram of R-hat. The first and last bins take all that lies beyond."""


@dataclasses.dataclass(frozen=True)
class Thresholds:
    """The limits for the elements of one site. docs/report.md has the reasoning."""

    r_hat: float
    ess: int
    """The ESS that the site's median element needs."""
    ess_spread: float
    """The factor by which chance can put an element's ESS below the median's."""

    @classmethod
    def of(cls, chains: int, elements: int, comparisons: int) -> "Thresholds":
        """Return the limits for a site of `elements`, corrected for multiple `comparisons`."""
        if elements <= SMALL_SITE:
            return cls(USUAL_R_HAT, ESS_PER_CHAIN * chains, 1.0)
        chance = _chance_factor(chains, comparisons)
        # R-hat² − 1 is about the number of half chains over the ESS, times the chance factor.
        r_hat = math.ceil(1000 * math.sqrt(1 + 2 / ESS_PER_CHAIN * chance)) / 1000
        return cls(r_hat, ESS_PER_CHAIN * chains, chance)

    def min_ess(self, median: float) -> float:
        """Return the ESS that each element needs, in a site with this median ESS."""
        return self.ess if median < self.ess else min(self.ess, median / self.ess_spread)


class WorstElement(NamedTuple):
    """An element's flat position in its site, and its diagnostics."""

    position: int
    r_hat: float
    ess: float
    badness: float
    """Above 1 if it is past a limit. It is infinite for draws that are not finite."""


@dataclasses.dataclass
class SiteDiagnostics:
    """The diagnostics of one site: counts over its elements, and the worst elements.

    Only the elements that vary and are finite have an R-hat and an ESS.
    """

    site: Site
    thresholds: Thresholds
    constant: int = 0
    nonfinite: int = 0
    """The elements with a draw that is NaN, or infinite where others are not."""
    uneven: int = 0
    """The elements whose spread differs somewhat between the chains."""
    high_r_hat: int = 0
    above_usual_r_hat: int = 0
    extremes: list[WorstElement] = dataclasses.field(default_factory=list)
    """The element with the highest R-hat, and the one with the lowest ESS."""
    worst: list[WorstElement] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.ess_edges = ess_edges(self.thresholds.ess)
        self.ess_counts = np.zeros(len(self.ess_edges) - 1, int)
        self.r_hat_counts = np.zeros(len(R_HAT_EDGES) - 1, int)
        # For each chain: whether any element moves, and in how many it is stuck, or apart.
        self.moves = np.zeros(self.site.chains, bool)
        self.stuck, self.apart = np.zeros((2, self.site.chains), int)

    @property
    def varying(self) -> int:
        return self.site.size - self.constant - self.nonfinite

    @property
    def worst_r_hat(self) -> float:
        return max((element.r_hat for element in self.extremes), default=math.nan)

    @property
    def min_ess(self) -> float:
        return min((element.ess for element in self.extremes), default=math.nan)

    @property
    def ess_limit(self) -> int:
        """The ESS that each element needs. It is a bin's edge, so that `low_ess` is exact."""
        median = self.ess_edges[np.searchsorted(self.ess_counts.cumsum(), self.varying / 2)]
        least = self.thresholds.min_ess(median)
        return int(self.ess_edges[np.searchsorted(self.ess_edges, least, "right") - 1])

    @property
    def low_ess(self) -> int:
        return self._count_below(self.ess_limit)

    @property
    def below_usual_ess(self) -> int:
        return self._count_below(self.thresholds.ess)

    @property
    def is_uneven(self) -> bool:
        """Whether the chains' spreads differ in most of a large site, which is beyond chance."""
        return self.varying > SMALL_SITE and 2 * self.uneven > self.varying

    @property
    def fails(self) -> bool:
        return bool(self.nonfinite or self.high_r_hat or self.low_ess or self.is_uneven)

    @property
    def badness(self) -> tuple[bool, float]:
        """A key that sorts the failing sites last."""
        return self.fails, self.worst[0].badness if self.worst else 0

    def add(self, positions: np.ndarray, columns: Columns) -> None:
        """Add the columns that `Screen` computed for the elements at `positions`."""
        varies = ~(columns["is_constant"] | columns["is_nonfinite"])
        r_hat, ess = columns["r_hat"][varies], columns["ess"][varies]
        self.constant += int(columns["is_constant"].sum())
        self.nonfinite += int(columns["is_nonfinite"].sum())
        self.uneven += int(columns["is_uneven"].sum())
        self.high_r_hat += int((r_hat > self.thresholds.r_hat).sum())
        self.above_usual_r_hat += int((r_hat > USUAL_R_HAT).sum())
        self.r_hat_counts += _histogram(r_hat, R_HAT_EDGES)
        self.ess_counts += _histogram(ess, self.ess_edges)
        self.moves |= columns["moves"].any(axis=0)
        self.stuck += columns["is_stuck"].sum(axis=0)
        self.apart += columns["is_apart"].sum(axis=0)
        self._keep_worst(positions, columns)

    def _keep_worst(self, positions: np.ndarray, columns: Columns) -> None:
        r_hat, ess, limits = columns["r_hat"], columns["ess"], self.thresholds
        badness = np.maximum((r_hat - 1) / (limits.r_hat - 1), limits.ess / np.maximum(ess, 0.1))
        badness = np.where(columns["is_nonfinite"], np.inf, np.minimum(badness, 1e300))

        def elements(rows: np.ndarray) -> list[WorstElement]:
            columns = (column[rows].tolist() for column in (positions, r_hat, ess, badness))
            return list(map(WorstElement, *columns))

        rows = np.flatnonzero(~columns["is_constant"])
        both = self.worst + elements(rows[np.argsort(-badness[rows], kind="stable")[:WORST_KEPT]])
        self.worst = sorted(both, key=lambda x: (-x.badness, x.position))[:WORST_KEPT]
        if (rows := rows[~columns["is_nonfinite"][rows]]).size:
            both = self.extremes + elements(rows[[r_hat[rows].argmax(), ess[rows].argmin()]])
            self.extremes = [
                min(both, key=lambda x: (-x.r_hat, x.position)),
                min(both, key=lambda x: (x.ess, x.position)),
            ]

    def _count_below(self, edge: int) -> int:
        return int(self.ess_counts[self.ess_edges[1:] <= edge].sum())


def _chance_factor(chains: int, comparisons: int) -> float:
    """Return the factor by which chance alone may inflate the variance between half chains."""
    freedom = 2 * chains - 1
    return float(scipy.special.chdtri(freedom, _FALSE_ALARM_RATE / comparisons)) / freedom


class Screen:
    """Computes the diagnostics of one site's elements, as columns.

    `r_hat` and `ess` are the worse of NumPyro's and, where they were computed, the rank-normalised
    ones. They are NaN where `is_constant` or `is_nonfinite`. `is_uneven` marks a spread that
    differs between the chains by more than the usual limit allows. `moves`, `is_stuck` and
    `is_apart` have a value for each element and chain.
    """

    def __init__(self, ranks: RankStatistics, thresholds: Thresholds, ranks_all: bool) -> None:
        self._ranks, self._thresholds, self._ranks_all = ranks, thresholds, ranks_all

    def scratch(self, dtype: np.dtype, chains: int, draws: int) -> int:
        """Return the most bytes that a call holds per value."""
        classic = classic_scratch(dtype, chains, draws)
        return max(classic, rank_scratch(draws)) if self._ranks_all else classic

    def __call__(self, values: np.ndarray) -> Columns:
        values = to_working_dtype(values)
        distinct, inverse = np.unique(_find_duplicates(values), return_inverse=True)
        if 2 * len(distinct) > len(values):
            return self._screen(values)
        return {name: column[inverse] for name, column in self._screen(values[distinct]).items()}

    def _screen(self, values: np.ndarray) -> Columns:
        lows, highs = values.min(axis=2), values.max(axis=2)
        low, high = lows.min(axis=1), highs.max(axis=1)
        is_constant, is_finite = low == high, np.isfinite(low) & np.isfinite(high)
        varies = is_finite & ~is_constant
        moments = moment_statistics(values, varies)
        r_hat, ess = moments["r_hat"], moments["n_eff"]
        # NumPyro's ESS turns negative where draws are so much better than independent.
        ess[ess < 0] = np.inf
        # Chains that are each constant have no variance to divide by.
        r_hat[varies & np.isnan(r_hat)], ess[varies & np.isnan(ess)] = np.inf, 0

        split = split_chains(values)
        location, spread = _bounded_moments(split, high.astype(float) - low)
        spread_excess = _excess(*spread)
        excess = np.fmax(_excess(*location), spread_excess)
        limit = self._thresholds.r_hat
        is_suspect = excess > np.fmax(
            _SUSPECT_SHARE * (limit**2 - 1), _MIN_EXCESS_RATIO * (r_hat**2 - 1)
        )
        # Ranks are not spent on an element that has failed already.
        is_suspect &= (r_hat <= limit) & (ess >= self._thresholds.min_ess(self._thresholds.ess))
        if self._ranks_all:
            ranks = self._ranks(values)
            r_hat = np.where(varies, np.fmax(r_hat, ranks["r_hat_rank"]), np.nan)
            ess = np.where(
                varies, np.fmin(ess, np.fmin(ranks["ess_bulk"], ranks["ess_tail"])), np.nan
            )
        else:
            self._refine_with_ranks(values, np.flatnonzero(varies & is_suspect), r_hat)
        return {
            "r_hat": r_hat,
            "ess": ess,
            "is_constant": is_constant,
            "is_nonfinite": ~is_finite & ~is_constant,
            "is_uneven": varies & (spread_excess - 1 / split.shape[2] > USUAL_R_HAT**2 - 1),
            "moves": lows != highs,
            "is_stuck": _stuck_chains(split, location[1], varies),
            "is_apart": _chains_apart(*location, r_hat > max(_APART_R_HAT, limit)),
        }

    def _refine_with_ranks(self, values: np.ndarray, rows: np.ndarray, r_hat: np.ndarray) -> None:
        """Raise `r_hat` at `rows` to the rank-normalised R-hat, in batches, as ranks need room."""
        at_once = max(len(values) // 4, 1)
        for some in (rows[start : start + at_once] for start in range(0, len(rows), at_once)):
            r_hat[some] = np.fmax(r_hat[some], self._ranks.r_hat(values[some]))


def screen_sites(
    sites: Sequence[Site], budget: Budget, on_progress: Callable[[int], object] = bool
) -> Iterator[SiteDiagnostics]:
    """Yield the diagnostics of each site, reading it once. The sites have equally many draws.

    `on_progress` is called with the number of elements that have just been done.
    """
    if not sites:
        return
    ranks, total = RankStatistics(sites[0].chains, sites[0].draws), sum(s.size for s in sites)
    for site in sites:
        # Each site gets at least an equal share of the false alarms.
        comparisons = min(site.size * len(sites), total)
        diagnostics = SiteDiagnostics(site, Thresholds.of(site.chains, site.size, comparisons))
        screen = Screen(ranks, diagnostics.thresholds, ranks_all=site.size <= SMALL_SITE)
        scratch = screen.scratch(site.source.dtype, site.chains, site.draws)
        for positions, columns in tiled_map(site, screen, scratch, budget):
            diagnostics.add(positions, columns)
            on_progress(len(positions))
        yield diagnostics


def _find_duplicates(values: np.ndarray) -> np.ndarray:
    """Return for each element its own index, or that of an earlier one with the same draws.

    A deterministic site often repeats a few values, as a group's effect does for each of its rows.
    """
    _, first, kind = np.unique(values[:, 0, 0], return_index=True, return_inverse=True)
    copies = first[kind]
    rows = np.flatnonzero(copies != np.arange(len(values)))
    differs = (values[rows] != values[copies[rows]]).any(axis=(1, 2))
    copies[rows[differs]] = rows[differs]
    return copies


def _bounded_moments(split: np.ndarray, span: np.ndarray) -> tuple[_HalfMoments, _HalfMoments]:
    """Return the moments of the draws' location and spread, as a proxy for those of ranks.

    The draws are squashed to between -1 and 1 about their median. Their spread is the absolute
    value of that.
    """
    flat, length = split.reshape(len(split), -1), split.shape[2]
    dtype = np.float32 if split.dtype == np.float32 else np.float64
    sample = np.sort(flat[:, :: max(flat.shape[1] // _QUARTILE_SAMPLE, 1)].astype(dtype), axis=1)
    lower, median, upper = (sample[:, n * sample.shape[1] // 4] for n in (1, 2, 3))
    scale = np.where(upper > lower, upper - lower, span).astype(dtype)
    bounded = np.subtract(split, median[:, None, None], dtype=dtype)
    sizes = np.abs(bounded)
    sizes += scale[:, None, None]
    bounded /= sizes
    np.abs(bounded, out=sizes)

    ones = np.ones(length, dtype)
    squares = np.vecdot(bounded, bounded).astype(float) / length
    means = [np.vecdot(x, ones).astype(float) / length for x in (bounded, sizes)]
    location, spread = ((mean, np.maximum(squares - mean**2, 0)) for mean in means)
    return location, spread


def _excess(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Approximate R-hat² − 1 from the half chains' moments."""
    return means.var(axis=1, ddof=1) / variances.mean(axis=1)


def _stuck_chains(split: np.ndarray, variances: np.ndarray, varies: np.ndarray) -> np.ndarray:
    """Mark the chains that hardly move in one of their halves, while the others do move."""
    stuck = _far_below_the_rest(variances) & varies[:, None]
    # A chain far from the others also has a small variance once it is squashed.
    rows = np.flatnonzero(stuck.any(axis=1))
    own = split[rows]
    changes = np.sort(np.count_nonzero(own[..., 1:] != own[..., :-1], axis=2), axis=1)
    others_move = changes[:, changes.shape[1] // 2, None] >= _MIN_CHANGES
    stuck[rows] &= _far_below_the_rest(own.var(axis=2, dtype=float)) & others_move
    return stuck.reshape(len(stuck), -1, 2).any(axis=2)


def _far_below_the_rest(variances: np.ndarray) -> np.ndarray:
    usual = np.sort(variances, axis=1)[:, variances.shape[1] // 2, None]
    return variances < _STUCK_VARIANCE * usual


def _chains_apart(means: np.ndarray, variances: np.ndarray, disagree: np.ndarray) -> np.ndarray:
    """Mark the one chain without which the others agree. That takes at least three chains."""
    apart = np.zeros((len(means), means.shape[1] // 2), bool)
    if apart.shape[1] > 2:
        rows = np.flatnonzero(disagree)
        means, variances = means[rows], variances[rows]
        centres = means.reshape(len(rows), apart.shape[1], 2).mean(axis=2)
        farthest = np.abs(centres - np.median(centres, axis=1, keepdims=True)).argmax(axis=1)
        others = np.arange(means.shape[1]) // 2 != farthest[:, None]
        rest = (x[others].reshape(len(rows), x.shape[1] - 2) for x in (means, variances))
        left, whole = _excess(*rest), _excess(means, variances)
        apart[rows, farthest] = (left < _EXCESS_LEFT * whole) & (left < _APART_R_HAT**2 - 1)
    return apart


def ess_edges(needed: int) -> np.ndarray:
    """Return bin edges: whole numbers that rise by about 9%, with `needed` among them."""
    return np.unique(np.round([0, *needed * 2 ** (np.arange(-80, 81) / 8)]))


def _histogram(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.bincount(np.searchsorted(edges[1:-1], values, "right"), minlength=len(edges) - 1)

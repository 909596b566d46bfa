"""What one pass finds out about a site, in a size that does not grow with the site."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._runtime.budget import Budget
from .ranks import RankStatistics
from .screening import Screen
from .sites import Site
from .sweep import Columns, sweep
from .tolerance import FEW, USUAL_R_HAT, Tolerance

WORST_KEPT = 8

R_HAT_EDGES = 1 + np.logspace(-4, 1, 41)
"""Of the bins that R-hat is counted in. The first and the last bin take all that lies beyond."""


class WorstElement(NamedTuple):
    """An element's flat position in its site, and its diagnostics."""

    position: int
    r_hat: float
    ess: float
    badness: float
    """Above 1 if it is past a limit. It is infinite for draws that are not finite."""


@dataclasses.dataclass
class SiteHealth:
    """Counts over a site's elements, and the worst of them. Those that vary have diagnostics."""

    site: Site
    tolerance: Tolerance
    constant: int = 0
    broken: int = 0
    """The elements with a draw that is NaN, or infinite where others are not."""
    uneven: int = 0
    """The elements whose spread differs somewhat between the chains."""
    high_r_hat: int = 0
    above_usual_r_hat: int = 0
    extremes: list[WorstElement] = dataclasses.field(default_factory=list)
    """Those with the highest R-hat and with the least ESS."""
    worst: list[WorstElement] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.ess_edges = ess_edges(self.tolerance.ess)
        self.ess_counts = np.zeros(len(self.ess_edges) - 1, int)
        self.r_hat_counts = np.zeros(len(R_HAT_EDGES) - 1, int)
        # For each chain: whether any element moves, and in how many it is still, or apart.
        self.moves = np.zeros(self.site.chains, bool)
        self.still, self.apart = np.zeros((2, self.site.chains), int)

    @property
    def varying(self) -> int:
        return self.site.size - self.constant - self.broken

    @property
    def worst_r_hat(self) -> float:
        return max((element.r_hat for element in self.extremes), default=math.nan)

    @property
    def least_ess(self) -> float:
        return min((element.ess for element in self.extremes), default=math.nan)

    @property
    def ess_limit(self) -> int:
        """What each element needs. It is the edge of a bin, so that `low_ess` is exact."""
        median = self.ess_edges[np.searchsorted(self.ess_counts.cumsum(), self.varying / 2)]
        least = self.tolerance.least_ess(median)
        return int(self.ess_edges[np.searchsorted(self.ess_edges, least, "right") - 1])

    @property
    def low_ess(self) -> int:
        return self._below(self.ess_limit)

    @property
    def below_usual_ess(self) -> int:
        return self._below(self.tolerance.ess)

    @property
    def is_uneven(self) -> bool:
        """Whether that holds for most of a large site, which chance cannot explain."""
        return self.varying > FEW and 2 * self.uneven > self.varying

    @property
    def fails(self) -> bool:
        return bool(self.broken or self.high_r_hat or self.low_ess or self.is_uneven)

    @property
    def badness(self) -> tuple[bool, float]:
        """For sorting: the sites that fail come last."""
        return self.fails, self.worst[0].badness if self.worst else 0

    def take_in(self, positions: np.ndarray, found: Columns) -> None:
        varies = ~(found["is_constant"] | found["is_broken"])
        r_hat, ess = found["r_hat"][varies], found["ess"][varies]
        self.constant += int(found["is_constant"].sum())
        self.broken += int(found["is_broken"].sum())
        self.uneven += int(found["is_uneven"].sum())
        self.high_r_hat += int((r_hat > self.tolerance.r_hat).sum())
        self.above_usual_r_hat += int((r_hat > USUAL_R_HAT).sum())
        self.r_hat_counts += _counted(r_hat, R_HAT_EDGES)
        self.ess_counts += _counted(ess, self.ess_edges)
        self.moves |= found["moves"].any(axis=0)
        self.still += found["is_still"].sum(axis=0)
        self.apart += found["is_apart"].sum(axis=0)
        self._keep_worst(positions, found)

    def _keep_worst(self, positions: np.ndarray, found: Columns) -> None:
        r_hat, ess, limits = found["r_hat"], found["ess"], self.tolerance
        badness = np.maximum((r_hat - 1) / (limits.r_hat - 1), limits.ess / np.maximum(ess, 0.1))
        badness = np.where(found["is_broken"], np.inf, np.minimum(badness, 1e300))

        def elements(rows: np.ndarray) -> list[WorstElement]:
            columns = (column[rows].tolist() for column in (positions, r_hat, ess, badness))
            return list(map(WorstElement, *columns))

        rows = np.flatnonzero(~found["is_constant"])
        both = self.worst + elements(rows[np.argsort(-badness[rows], kind="stable")[:WORST_KEPT]])
        self.worst = sorted(both, key=lambda x: (-x.badness, x.position))[:WORST_KEPT]
        if (rows := rows[~found["is_broken"][rows]]).size:
            both = self.extremes + elements(rows[[r_hat[rows].argmax(), ess[rows].argmin()]])
            self.extremes = [
                min(both, key=lambda x: (-x.r_hat, x.position)),
                min(both, key=lambda x: (x.ess, x.position)),
            ]

    def _below(self, edge: int) -> int:
        return int(self.ess_counts[self.ess_edges[1:] <= edge].sum())


def examine(
    sites: Sequence[Site], budget: Budget, show: Callable[[int], object] = bool
) -> Iterator[SiteHealth]:
    """The health of each site, which is read once. The sites have equally many draws.

    `show` is told how many more elements are done.
    """
    if not sites:
        return
    ranks, total = RankStatistics(sites[0].chains, sites[0].draws), sum(s.size for s in sites)
    for site in sites:
        # Each site gets at least an equal share of the false alarms.
        comparisons = min(site.size * len(sites), total)
        health = SiteHealth(site, Tolerance.of(site.chains, site.size, comparisons))
        screen = Screen(ranks, health.tolerance, ranks_all=site.size <= FEW)
        scratch = screen.scratch(site.source.dtype, site.chains, site.draws)
        for positions, found in sweep(site, screen, scratch, budget):
            health.take_in(positions, found)
            show(len(positions))
        yield health


def ess_edges(needed: int) -> np.ndarray:
    """Whole numbers that rise by about 9%, with `needed` among them."""
    return np.unique(np.round([0, *needed * 2 ** (np.arange(-80, 81) / 8)]))


def _counted(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.bincount(np.searchsorted(edges[1:-1], values, "right"), minlength=len(edges) - 1)

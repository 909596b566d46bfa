"""A quick look at every element for signs of trouble, for draws shaped (element, chain, draw).

NumPyro's R-hat and ESS are cheap, but miss chains that differ in spread, and anything under heavy
tails. The rank-normalised ones see both, and cost several times as much. So a cheap stand-in for
ranks picks the elements that get them.
"""

import numpy as np

from .classic import as_numbers, classic_scratch, moment_statistics
from .mixing import halves
from .ranks import RankStatistics, rank_scratch
from .sweep import Columns
from .tolerance import USUAL_R_HAT, Tolerance

# The stand-in is not exact, so a suspect is one that comes this near to the limit, and shows
# this many times the excess that NumPyro's R-hat does.
_SUSPECT, _NEWS = 0.8, 2
_SAMPLE = 128
# A half chain is still if its variance is this share of the others', and they change this often.
# Without the second, a rare event that one chain has not yet seen would count.
_STILL_VARIANCE, _LEAST_CHANGES = 0.002, 25
# A chain is apart if R-hat is above this with it, and most of the excess goes without it.
_APART_R_HAT, _EXCESS_LEFT = 1.1, 0.1


class Screen:
    """The columns for one site's elements.

    `r_hat` and `ess` are the worse of NumPyro's and, where they were computed, the rank-normalised
    ones. They are NaN where `is_constant` or `is_broken`, which means not finite. `is_uneven`
    marks a spread that differs between the chains by more than the usual limit allows. `moves`,
    `is_still` and `is_apart` have a value for each element and chain.
    """

    def __init__(self, ranks: RankStatistics, tolerance: Tolerance, ranks_all: bool) -> None:
        self._ranks, self._tolerance, self._ranks_all = ranks, tolerance, ranks_all

    def scratch(self, dtype: np.dtype, chains: int, draws: int) -> int:
        """The most bytes that a call holds per value."""
        classic = classic_scratch(dtype, chains, draws)
        return max(classic, rank_scratch(draws)) if self._ranks_all else classic

    def __call__(self, values: np.ndarray) -> Columns:
        values = as_numbers(values)
        distinct, places = np.unique(_first_copies(values), return_inverse=True)
        if 2 * len(distinct) > len(values):
            return self._screen(values)
        return {name: column[places] for name, column in self._screen(values[distinct]).items()}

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

        split = halves(values)
        place, spread = _bounded_moments(split, high.astype(float) - low)
        spread_excess = _excess(*spread)
        excess = np.fmax(_excess(*place), spread_excess)
        limit = self._tolerance.r_hat
        is_suspect = excess > np.fmax(_SUSPECT * (limit**2 - 1), _NEWS * (r_hat**2 - 1))
        # Ranks are not spent on an element that has failed already.
        is_suspect &= (r_hat <= limit) & (ess >= self._tolerance.least_ess(self._tolerance.ess))
        if self._ranks_all:
            ranks = self._ranks(values)
            r_hat = np.where(varies, np.fmax(r_hat, ranks["r_hat_rank"]), np.nan)
            ess = np.where(
                varies, np.fmin(ess, np.fmin(ranks["ess_bulk"], ranks["ess_tail"])), np.nan
            )
        else:
            self._look_closer(values, np.flatnonzero(varies & is_suspect), r_hat)
        return {
            "r_hat": r_hat,
            "ess": ess,
            "is_constant": is_constant,
            "is_broken": ~is_finite & ~is_constant,
            "is_uneven": varies & (spread_excess - 1 / split.shape[2] > USUAL_R_HAT**2 - 1),
            "moves": lows != highs,
            "is_still": _still_chains(split, place[1], varies),
            "is_apart": _chains_apart(*place, r_hat > max(_APART_R_HAT, limit)),
        }

    def _look_closer(self, values: np.ndarray, rows: np.ndarray, r_hat: np.ndarray) -> None:
        """Ranks need more scratch, so they take a part of the elements at a time."""
        at_once = max(len(values) // 4, 1)
        for some in (rows[start : start + at_once] for start in range(0, len(rows), at_once)):
            r_hat[some] = np.fmax(r_hat[some], self._ranks.r_hat(values[some]))


def _first_copies(values: np.ndarray) -> np.ndarray:
    """For each element, itself or an earlier one with the same draws.

    A deterministic site often repeats a few values, as a group's effect does for each of its rows.
    """
    _, first, kind = np.unique(values[:, 0, 0], return_index=True, return_inverse=True)
    copies = first[kind]
    rows = np.flatnonzero(copies != np.arange(len(values)))
    differs = (values[rows] != values[copies[rows]]).any(axis=(1, 2))
    copies[rows[differs]] = rows[differs]
    return copies


_Moments = tuple[np.ndarray, np.ndarray]
"""The mean and the variance of each element in each half chain."""


def _bounded_moments(split: np.ndarray, span: np.ndarray) -> tuple[_Moments, _Moments]:
    """Those of the draws, squashed to between -1 and 1 about their median, and of their sizes."""
    flat, length = split.reshape(len(split), -1), split.shape[2]
    dtype = np.float32 if split.dtype == np.float32 else np.float64
    sample = np.sort(flat[:, :: max(flat.shape[1] // _SAMPLE, 1)].astype(dtype), axis=1)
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
    place, spread = ((mean, np.maximum(squares - mean**2, 0)) for mean in means)
    return place, spread


def _excess(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """R-hat² − 1, or nearly."""
    return means.var(axis=1, ddof=1) / variances.mean(axis=1)


def _still_chains(split: np.ndarray, variances: np.ndarray, varies: np.ndarray) -> np.ndarray:
    """The chains that hardly move in one of their halves, where the others do move."""
    still = _far_below_the_rest(variances) & varies[:, None]
    # A chain far from the others also has a small variance once it is squashed.
    rows = np.flatnonzero(still.any(axis=1))
    own = split[rows]
    changes = np.sort(np.count_nonzero(own[..., 1:] != own[..., :-1], axis=2), axis=1)
    is_lively = changes[:, changes.shape[1] // 2, None] >= _LEAST_CHANGES
    still[rows] &= _far_below_the_rest(own.var(axis=2, dtype=float)) & is_lively
    return still.reshape(len(still), -1, 2).any(axis=2)


def _far_below_the_rest(variances: np.ndarray) -> np.ndarray:
    usual = np.sort(variances, axis=1)[:, variances.shape[1] // 2, None]
    return variances < _STILL_VARIANCE * usual


def _chains_apart(means: np.ndarray, variances: np.ndarray, disagree: np.ndarray) -> np.ndarray:
    """The one chain without which the others agree. Of two, neither can be told to be it."""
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

"""Rank-normalised R-hat and bulk and tail ESS, for draws shaped (element, chain, draw).

The definitions are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), with ArviZ's
conventions. Two results differ from ArviZ's on purpose: a constant has an ESS of NaN, not of the
number of draws, and one chain has the R-hat of its two halves, not NaN.
"""

import numpy as np
import scipy.special

from .classic import as_numbers, middle
from .mixing import Mixing, halves
from .sweep import Columns

RANK_COLUMNS = ("r_hat_rank", "ess_bulk", "ess_tail")

# ArviZ 0.23 takes the tail ESS at the 5% and 95% quantiles. ArviZ 1.x, which we follow, takes it
# at its default `ci_prob` and the complement. The versions agree on the rest.
TAIL_PROBS = (1 - 0.89, 0.89)


def rank_scratch(draws: int) -> int:
    """The most bytes that `RankStatistics` holds per value, its argument included."""
    return 96 + 4096 // draws


class RankStatistics:
    """The statistics for chains of one shape, and `constant`, which marks elements that are."""

    def __init__(self, chains: int, draws: int) -> None:
        count = 2 * chains * (draws // 2)
        # Ties share their mean rank, so ranks go in halves. The offsets are Blom's.
        ranks = np.arange(2, 2 * count + 1) / 2
        self._scores = scipy.special.ndtri((ranks - 3 / 8) / (count + 1 / 4))

    def __call__(self, values: np.ndarray) -> Columns:
        # All in double precision: this ESS jumps where a sum of correlations changes sign.
        values = as_numbers(values)
        split = halves(values)
        scores, ordered = self._normal_scores(split)
        bulk = Mixing(scores)
        del scores
        r_hat, ess_bulk = bulk.r_hat(), bulk.arviz_ess()
        del bulk
        r_hat = self._with_folded(r_hat, split, ordered)

        if split.size != values.size:  # the quantiles count the middle draws too
            ordered = np.sort(values.reshape(len(values), -1), axis=1)
        low, high = (
            Mixing(split <= _quantile(ordered, prob)[:, None, None]).arviz_ess()
            for prob in TAIL_PROBS
        )
        varies = ordered[:, 0] < ordered[:, -1]  # false with a NaN, too
        found = zip(RANK_COLUMNS, (r_hat, ess_bulk, np.minimum(low, high)), strict=True)
        columns = {name: np.where(varies, column, np.nan) for name, column in found}
        return columns | {"constant": ordered[:, 0] == ordered[:, -1]}

    def r_hat(self, values: np.ndarray) -> np.ndarray:
        """`r_hat_rank` alone, for elements that vary. It takes a fraction of the time."""
        split = halves(as_numbers(values))
        scores, ordered = self._normal_scores(split)
        bulk = Mixing(scores).r_hat()
        del scores
        return self._with_folded(bulk, split, ordered)

    def _with_folded(self, bulk: np.ndarray, split: np.ndarray, ordered: np.ndarray) -> np.ndarray:
        """The worse of `bulk` and the R-hat of the distances from the median."""
        folded = np.abs(split - middle(ordered)[:, None, None])
        # Draws that take two values can fold onto one, whose R-hat is NaN and says nothing.
        return np.fmax(bulk, Mixing(self._normal_scores(folded)[0]).r_hat())

    def _normal_scores(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The normal quantile of each draw's rank, and each element's draws in order."""
        elements, count = len(values), values[0].size
        order = values.reshape(elements, count).argsort(axis=1)
        order += np.arange(0, values.size, count)[:, None]
        ordered = values.ravel().take(order)
        scores = np.empty(values.size)
        scores[order] = self._scores[::2]

        # Each run of equal draws is an edge up and an edge down in `repeats`.
        repeats = np.zeros((elements, count), bool)
        np.equal(ordered[:, 1:], ordered[:, :-1], out=repeats[:, 1:])
        edges = np.flatnonzero(np.diff(repeats.ravel(), append=False))
        first, last = edges[0::2], edges[1::2]
        repeats.ravel()[first] = True
        shared = self._scores[first % count + last % count]
        scores[order[repeats]] = np.repeat(shared, last - first + 1)
        return scores.reshape(values.shape), ordered


def _quantile(ordered: np.ndarray, prob: float) -> np.ndarray:
    below, fraction = divmod(prob * (ordered.shape[1] - 1), 1)
    # NumPy interpolates, so that a quantile rounds onto a draw exactly when ArviZ's does.
    return np.quantile(ordered[:, int(below) : int(below) + 2], fraction, axis=1)

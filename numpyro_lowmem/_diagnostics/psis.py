"""Pareto-smoothed importance sampling LOO, from a stream of log-likelihood draws.

A draw's weight is the reciprocal of its likelihood, and smoothing changes only the largest
weights. So each observation needs its lowest log-likelihoods, and of the rest only two sums.

The results are those of ArviZ 1.x. ArviZ 0.23 rounds the tail's length up instead of down, caps it
at a fifth of the draws by another rule, and leaves out of the tail any draws that tie with the
cutoff.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
import scipy.special
from numpy.typing import ArrayLike, DTypeLike

from .._runtime.budget import Budget
from .._runtime.options import Bytes, check_count
from .tiled import QuietPool, plan_threads

# The weak prior of Vehtari et al. (2024) on the shape: this many pseudo-draws at this value.
_PRIOR_DRAWS, _PRIOR_SHAPE = 10, 0.5
# The fit is mostly sums of logarithms. Taking one logarithm of a product of this many terms is
# several times as fast, and as accurate unless the product overflows.
_TERMS_PER_LOG = 16

_MIN_TAIL = 5
# Three running values and three results, in double precision.
_FIXED_BYTES = 6 * 8
# Draws that may wait to be merged into the tails, and the most to merge at once, in tail lengths.
_MAX_PENDING, _MAX_MERGED = 2, 8


@dataclasses.dataclass(frozen=True)
class Pointwise:
    """For each observation: its LOO and within-sample log predictive densities, and Pareto k.

    `pareto_k` is NaN where no tail could be fitted, and the weights are then left unsmoothed. That
    happens if the log-likelihood is constant or heavily tied, if it has a NaN or minus infinity
    (`elpd` is then NaN too), or if its tail spans more than about 700 nats.
    """

    elpd: np.ndarray
    lppd: np.ndarray
    pareto_k: np.ndarray


def tail_length(num_samples: int, reff: float = 1.0) -> int:
    """Return how many of `num_samples` draws, over all chains, are smoothed."""
    if not 0 < reff < math.inf:
        raise ValueError(
            f"reff must be a positive number, not {reff!r}. It is the effective sample size over "
            "the number of draws: 1.0 for independent draws."
        )
    enough = num_samples * reff > 225
    length = math.floor(3 * math.sqrt(num_samples / reff)) if enough else num_samples // 5
    if length < _MIN_TAIL:
        raise ValueError(
            f"{num_samples} draws with reff={reff:.3g} leave {length} for the Pareto tail, which "
            f"needs {_MIN_TAIL}. Draw more: at least 25, and preferably thousands."
        )
    return length


def bytes_per_observation(
    num_chains: int, num_draws: int, reff: float = 1.0, dtype: DTypeLike = np.float32
) -> int:
    """Return the bytes that a `StreamingPsis` holds for each observation, with its result."""
    kept = tail_length(num_chains * num_draws, reff) + 1
    return (1 + _MAX_PENDING) * kept * _working_dtype(dtype).itemsize + _FIXED_BYTES


class StreamingPsis:
    """PSIS-LOO for some observations: `update` with every draw once, then `finish`.

    :param num_draws: the draws in each chain.
    :param reff: the relative efficiency of the draws, which sets the tail's length.
    :param dtype: the log-likelihood's dtype. Blocks are converted to it, or to float32 if it is
        narrower.
    :param memory_budget: scratch takes a quarter of it, and never more than 48 MiB. That comes on
        top of `bytes_per_observation`, which the caller must fit by tiling the observations.
    """

    def __init__(
        self,
        num_chains: int,
        num_draws: int,
        num_observations: int,
        *,
        reff: float = 1.0,
        dtype: DTypeLike = np.float32,
        memory_budget: Bytes | Budget | None = None,
    ) -> None:
        self._total = check_count(num_chains, "num_chains") * check_count(num_draws, "num_draws")
        self._size = check_count(num_observations, "num_observations", least=0)
        self._scratch = Budget.of(memory_budget).scratch
        self._kept = tail_length(self._total, reff) + 1
        self._seen = self._merged = 0
        # The lowest log-likelihoods so far. The last is the highest of them: the cutoff.
        self._lowest = np.empty((self._size, self._kept), _working_dtype(dtype))
        # Each merge passes over all the tails, however few its draws, so short blocks wait here.
        self._pending = np.empty((_MAX_PENDING * self._kept, self._size), self._lowest.dtype)
        # Sums over the draws that are not among the lowest, scaled so that no term exceeds 1: of
        # the weights by the cutoff's, and of the likelihoods by the highest.
        self._weights = np.zeros(self._size)
        self._likelihoods = np.zeros(self._size)
        self._highest = np.full(self._size, np.finfo(self._lowest.dtype).min, np.float64)

    def update(self, log_likelihood: ArrayLike) -> None:
        """Add a block shaped (draws, observations). The block is neither changed nor kept."""
        block = np.asarray(log_likelihood)
        if block.ndim != 2 or block.shape[1] != self._size:
            raise ValueError(
                f"A block of log-likelihood must be shaped (draws, {self._size}), not "
                f"{block.shape}. Flatten the chains into its first axis, the rest into its second."
            )
        if self._seen + len(block) > self._total:
            raise ValueError(
                f"This block makes {self._seen + len(block)} draws, but {self._total} were "
                "declared. Pass each draw once, and leave out any padding."
            )
        while len(block):
            pending = self._seen - self._merged
            part, block = np.split(block, [_MAX_MERGED * self._kept])
            self._seen += len(part)
            if pending + len(part) <= len(self._pending) and self._seen < self._total:
                self._pending[pending : pending + len(part)] = part
            else:
                self._merge([self._pending[:pending], part])

    def finish(self) -> Pointwise:
        """Smooth the tails and return the results, once every draw has been added."""
        if self._seen < self._total:
            raise ValueError(
                f"Only {self._seen} of {self._total} draws have arrived. Pass the rest to update()."
            )
        result = Pointwise(*np.empty((3, self._size)))
        self._for_each_piece(functools.partial(self._smooth, result), fit_scratch(self._kept))
        return result

    def _for_each_piece(self, work: Callable[[slice], None], row_bytes: int) -> None:
        """Run `work` in threads, on slices of the observations that fit the scratch memory."""
        threads, width = plan_threads(self._scratch, row_bytes)
        pieces = [slice(start, start + width) for start in range(0, self._size, width)]
        with QuietPool(min(threads, len(pieces))) as pool:
            list(pool.map(work, pieces))

    def _merge(self, parts: list[np.ndarray]) -> None:
        """Merge new draws into the tails, and add the rest to the running sums."""
        held = self._kept if self._merged else 0
        length = held + self._seen - self._merged
        work = functools.partial(self._merge_piece, parts, held, length)
        self._for_each_piece(work, 4 * length * self._lowest.itemsize)
        self._merged = self._seen

    def _merge_piece(self, parts: list[np.ndarray], held: int, length: int, rows: slice) -> None:
        lowest = self._lowest[rows]
        pool = np.empty((len(lowest), length), lowest.dtype)
        pool[:, :held] = lowest[:, :held]
        # Gathering first keeps the transposition in the cache.
        pool[:, held:] = np.concatenate([part[:, rows] for part in parts]).T
        pool.partition(self._kept - 1, axis=1)
        cutoff, rest = pool[:, self._kept - 1], pool[:, self._kept :]
        highest = np.maximum(pool.max(axis=1), self._highest[rows])

        # Weights are summed as they leave the tail. Subtracting the tail from a sum of all the
        # weights would leave only rounding error where the tail is heavy.
        if held:
            self._weights[rows] *= np.exp(cutoff.astype(np.float64) - lowest[:, -1])
            self._likelihoods[rows] *= np.exp(self._highest[rows] - highest)
        terms = cutoff[:, None] - rest
        self._weights[rows] += np.exp(terms, out=terms).sum(axis=1)
        np.subtract(rest, highest.astype(rest.dtype)[:, None], out=terms)
        self._likelihoods[rows] += np.exp(terms, out=terms).sum(axis=1)
        self._highest[rows] = highest
        lowest[...] = pool[:, : self._kept]

    def _smooth(self, result: Pointwise, rows: slice) -> None:
        # From the cutoff down, so that the weights ascend.
        lowest = np.sort(self._lowest[rows], axis=1)[:, ::-1].astype(np.float64)
        highest, least, length = self._highest[rows], lowest[:, -1], self._kept - 1
        likelihoods = self._likelihoods[rows] + np.exp(lowest - highest[:, None]).sum(axis=1)
        lppd = highest + np.log(likelihoods / self._total)

        log_raw = least[:, None] - lowest
        raw = np.exp(log_raw)
        cutoff, tail = raw[:, :1], raw[:, 1:]
        shape, scale = fit_pareto(tail - cutoff)
        fitted = np.isfinite(shape)
        smooth = np.minimum(cutoff + pareto_quantiles(shape, scale, length), 1)
        weights = cutoff[:, 0] * (1 + self._weights[rows])
        weights += np.where(fitted[:, None], smooth, tail).sum(axis=1)

        # A raw weight times its likelihood is the same for every draw, so in that unit each draw
        # adds 1 to the weighted likelihood, or its smoothed weight over its raw one.
        gains = np.where(fitted[:, None], np.log(smooth) - log_raw[:, 1:], 0)
        top = gains.max(axis=1, initial=0)
        units = np.exp(gains - top[:, None]).sum(axis=1) + (self._total - length) * np.exp(-top)
        result.elpd[rows] = least + top + np.log(units / weights)
        result.lppd[rows] = lppd
        result.pareto_k[rows] = np.where(np.isnan(lppd), np.nan, shape)


def fit_scratch(length: int) -> int:
    """Return the most bytes that `fit_pareto` holds for each tail of `length` values."""
    return 9 * (length + _TERMS_PER_LOG) * (_grid_size(length) + 8)


def fit_pareto(excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a generalised Pareto distribution to each row of ascending excesses.

    Returns the shapes and the scales, by the method of Zhang and Stephens (2009).

    Both are NaN where the lowest quarter of a row is one value, which leaves the fit no scale.
    """
    length = excess.shape[1]
    quartile = excess[:, (length + 2) // 4 - 1]
    quartile = np.where(quartile > excess[:, 0], quartile, np.nan)
    # The rate is shape / scale. Given a rate, the best shape has a closed form, so the estimate is
    # the mean of a grid of rates, each weighted by its likelihood.
    size = _grid_size(length)
    steps = np.sqrt(size / (np.arange(size) + 0.5)) - 1
    rates = steps / (3 * quartile[:, None]) - 1 / excess[:, -1:]
    shapes = _mean_log1p(rates, excess)
    weights = scipy.special.softmax(length * (np.log(rates / shapes) - shapes), axis=1)
    rate = np.vecdot(weights, rates)
    shape = np.log1p(rate[:, None] * excess).mean(axis=1)
    shrunk = (length * shape + _PRIOR_DRAWS * _PRIOR_SHAPE) / (length + _PRIOR_DRAWS)
    failed = np.isnan(shrunk) & ~np.isnan(quartile)  # the tail spans more than a double can
    return np.where(failed, np.inf, shrunk), shape / rate


def pareto_quantiles(shape: np.ndarray, scale: np.ndarray, length: int) -> np.ndarray:
    """Return each distribution's quantiles at the midpoints of `length` equally likely bins."""
    exponential = -np.log1p(-(np.arange(length) + 0.5) / length)
    return scale[:, None] * exponential * scipy.special.exprel(shape[:, None] * exponential)


def _grid_size(length: int) -> int:
    return 30 + math.isqrt(length)


def _mean_log1p(rates: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """Return the mean of log(1 + rate * excess) over each row's excesses, for each of its rates."""
    rows, length = excess.shape
    groups = math.ceil(length / _TERMS_PER_LOG)
    # (1, excess) times (1, rate) makes every term in one pass. The padding's terms are 1.
    left = np.zeros((rows, groups * _TERMS_PER_LOG, 2))
    left[..., 0], left[:, :length, 1] = 1, excess
    terms = left @ np.stack([np.ones_like(rates), rates], axis=1)
    products = terms.reshape(rows, _TERMS_PER_LOG, groups, -1).prod(axis=1)
    del terms
    sums = np.log(products, out=products).sum(axis=1)
    for row in np.flatnonzero(np.isinf(sums).any(axis=1)):
        sums[row] = np.log1p(np.outer(rates[row], excess[row])).sum(axis=1)
    return sums / length


def _working_dtype(dtype: DTypeLike) -> np.dtype:
    return np.dtype(np.float64 if np.dtype(dtype).itemsize > 4 else np.float32)

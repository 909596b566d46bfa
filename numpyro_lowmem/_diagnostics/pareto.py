"""Fitting a generalised Pareto distribution to many tails at once."""

import math

import numpy as np
import scipy.special

# The weak prior of Vehtari et al. (2024) on the shape: this many pseudo-draws at this value.
_PRIOR_DRAWS, _PRIOR_SHAPE = 10, 0.5
# The fit is mostly sums of logarithms. Taking one logarithm of a product of this many terms is
# several times as fast, and as accurate unless the product overflows.
_GROUP = 16


def fit_scratch(length: int) -> int:
    """The most bytes that `fit_pareto` holds for each tail of `length` values."""
    return 9 * (length + _GROUP) * (_grid_size(length) + 8)


def fit_pareto(excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shape and scale for each row of ascending excesses, by Zhang and Stephens (2009).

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
    """For each distribution, the midpoints in probability of `length` equally likely bins."""
    exponential = -np.log1p(-(np.arange(length) + 0.5) / length)
    return scale[:, None] * exponential * scipy.special.exprel(shape[:, None] * exponential)


def _grid_size(length: int) -> int:
    return 30 + math.isqrt(length)


def _mean_log1p(rates: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """The mean of log(1 + rate * excess) over each row's excesses, for each of its rates."""
    rows, length = excess.shape
    groups = math.ceil(length / _GROUP)
    # (1, excess) times (1, rate) makes every term in one pass. The padding's terms are 1.
    left = np.zeros((rows, groups * _GROUP, 2))
    left[..., 0], left[:, :length, 1] = 1, excess
    terms = left @ np.stack([np.ones_like(rates), rates], axis=1)
    products = terms.reshape(rows, _GROUP, groups, -1).prod(axis=1)
    del terms
    sums = np.log(products, out=products).sum(axis=1)
    for row in np.flatnonzero(np.isinf(sums).any(axis=1)):
        sums[row] = np.log1p(np.outer(rates[row], excess[row])).sum(axis=1)
    return sums / length

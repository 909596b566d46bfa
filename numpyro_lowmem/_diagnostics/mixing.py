"""R-hat and the effective sample size, for draws shaped (element, chain, draw).

No element's result depends on the others beside it, so none depends on the memory budget.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

# Geyer's estimators stop at the first pair of lags whose correlations sum to zero or less, which
# in a chain that mixes well comes within a few lags. So lags are computed directly, up to each of
# these counts in turn, for the elements that still need them. An FFT costs about as much as 60.
_LAG_STEPS = (8, 24, 56)
# An element whose correlation is still above this at the end of a step goes straight to the FFT.
_SLOW_DECAY = 0.35
_MOST_CANCELLATION = 8

# From the first correlations and the chains' length, to the autocorrelation time and whether
# later lags could still change it.
_Estimator = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]


class Mixing:
    """Draws as each chain's mean and the deviations from it, the latter held in `dtype`."""

    def __init__(self, values: np.ndarray, dtype: Any = np.float64) -> None:
        elements, self.chains, self.draws = values.shape
        self._sums = values.sum(axis=2, dtype=np.float64)
        self._means = self._sums / self.draws
        # Zeros after each chain let every lag be a dot product of the same length.
        self._padded = np.empty((elements, self.chains, self.draws + _LAG_STEPS[-1]), dtype)
        self._padded[..., self.draws :] = 0
        deviations = self._padded[..., : self.draws]
        rounded = self._means.astype(dtype)
        np.subtract(values, rounded[..., None], out=deviations)
        if rounded.dtype != self._means.dtype:  # matters where the mean dwarfs the spread
            deviations -= (self._means - rounded).astype(dtype)[..., None]
        squares = np.vecdot(deviations, deviations).mean(axis=1, dtype=np.float64)
        self._biased = squares / self.draws
        if self.chains > 1:
            self._within = squares / (self.draws - 1)
            self._total = self._biased + self._means.var(axis=1, ddof=1)
        else:
            self._within = self._total = self._biased

    def mean(self) -> np.ndarray:
        """The mean of all chains together. One division, so that integers round as in NumPy."""
        return self._sums.sum(axis=1) / (self.chains * self.draws)

    def std(self) -> np.ndarray:
        """The sample standard deviation of all chains together."""
        count = self.chains * self.draws
        return np.sqrt((self._biased + self._means.var(axis=1)) * (count / (count - 1)))

    def r_hat(self) -> np.ndarray:
        """Gelman and Rubin's ratio. It is huge or infinite for chains that are stuck apart."""
        return np.sqrt(self._total / self._within)

    def split_r_hat(self) -> tuple[np.ndarray, np.ndarray]:
        """`r_hat` of each chain's halves, and where it has kept its precision.

        It reuses the deviations, so a half that lies far from its chain's mean cancels digits.
        """
        half = self.draws // 2
        parts = self._padded[..., :half], self._padded[..., self.draws - half : self.draws]
        ones = np.ones(half, self._padded.dtype)
        gaps = np.stack([np.vecdot(part, ones) for part in parts], 2).astype(np.float64) / half
        squares = np.stack([np.vecdot(part, part) for part in parts], 2).astype(np.float64) / half
        biased = (squares - gaps**2).mean(axis=(1, 2))
        means = (self._means[..., None] + gaps).reshape(len(gaps), -1)
        r_hat = np.sqrt((biased + means.var(axis=1, ddof=1)) / biased * (half - 1) / half)
        return r_hat, biased > squares.mean(axis=(1, 2)) / _MOST_CANCELLATION

    def numpyro_ess(self) -> np.ndarray:
        """The effective sample size as NumPyro defines it."""
        return self.chains * self.draws / self._time(_numpyro_time)

    def arviz_ess(self) -> np.ndarray:
        """The effective sample size as ArviZ and Stan define it, given chains already split."""
        count = self.chains * self.draws
        ess = count / np.maximum(self._time(_arviz_time), 1 / math.log10(count))
        return np.where(self._total == 0, count, np.where(np.isnan(self._total), np.nan, ess))

    def _time(self, estimator: _Estimator) -> np.ndarray:
        time = np.empty(len(self._means))
        # Chains that lie apart keep the correlation high at every lag.
        apart = self._within < (1 - _SLOW_DECAY) * self._total
        rows, slow = np.flatnonzero(~apart), [np.flatnonzero(apart)]
        known = np.empty((len(rows), 0))
        for step in _LAG_STEPS:
            if not len(rows):
                break
            more = self._direct(rows, known.shape[1], min(step, self.draws))
            known = np.concatenate([known, more], axis=1)
            time[rows], unsettled = estimator(self._correlations(rows, known), self.draws)
            far = known[:, -1] - self._within[rows] > (_SLOW_DECAY - 1) * self._total[rows]
            slow.append(rows[unsettled & far])
            rows, known = rows[unsettled & ~far], known[unsettled & ~far]
        rows = np.sort(np.concatenate([rows, *slow]))
        if len(rows):
            time[rows], _ = estimator(self._correlations(rows, self._by_fft(rows)), self.draws)
        return time

    def _correlations(self, rows: np.ndarray, covariances: np.ndarray) -> np.ndarray:
        rho = covariances - self._within[rows, None]
        rho /= self._total[rows, None]
        rho += 1
        rho[:, 0] = 1
        return rho

    def _direct(self, rows: np.ndarray, start: int, stop: int) -> np.ndarray:
        padded = self._padded if len(rows) == len(self._padded) else self._padded[rows]
        lagged = sliding_window_view(padded, self.draws, axis=2)
        products = np.vecdot(lagged[:, :, :1], lagged[:, :, start:stop])
        return products.mean(axis=1, dtype=np.float64) / self.draws

    def _by_fft(self, rows: np.ndarray) -> np.ndarray:
        length = 2 * scipy.fft.next_fast_len(self.draws, real=True)
        signal = np.zeros((len(rows), length), self._padded.dtype)
        power = np.zeros((len(rows), length + 2), self._padded.dtype)
        chosen = slice(None) if len(rows) == len(self._padded) else rows  # a view, not a copy
        # The transform is linear, so the chains' spectra are summed and inverted once.
        for chain in range(self.chains):
            signal[:, : self.draws] = self._padded[chosen, chain, : self.draws]
            parts = scipy.fft.rfft(signal).view(power.dtype)
            power += np.square(parts, out=parts)
        del signal, parts
        power[:, 0::2] += power[:, 1::2]
        power[:, 1::2] = 0
        sums = scipy.fft.irfft(power.view(np.result_type(power, np.complex64)), length)
        return np.divide(sums[:, : self.draws], self.chains * self.draws, dtype=np.float64)


def halves(values: np.ndarray) -> np.ndarray:
    """Each chain as two, without the middle draw if there is one."""
    elements, chains, draws = values.shape
    if draws % 2:
        values = np.delete(values, draws // 2, axis=2)
    return values.reshape(elements, 2 * chains, draws // 2)


def _pair_sums(rho: np.ndarray) -> np.ndarray:
    return rho[:, :-1:2] + rho[:, 1::2]


def _numpyro_time(rho: np.ndarray, draws: int) -> tuple[np.ndarray, np.ndarray]:
    # The first pair counts in full, even if it is negative, and does not cap the later ones.
    pairs = _pair_sums(rho)
    later = np.minimum.accumulate(np.maximum(pairs[:, 1:], 0), axis=1)
    time = 2 * (pairs[:, 0] + later.sum(axis=1)) - 1
    return time, (later[:, -1] > 0) & (rho.shape[1] < draws)


def _arviz_time(rho: np.ndarray, draws: int) -> tuple[np.ndarray, np.ndarray]:
    usable = max((draws - 1) // 2, 1)
    pairs = _pair_sums(rho)[:, :usable]
    falling = np.minimum.accumulate(pairs, axis=1)
    counted = falling[:, :-1] > 0
    # Of the pair that ends the sum, the even lag counts, once, unless both it and the pair are
    # negative.
    rows, end = np.arange(len(rho)), counted.sum(axis=1)
    even = rho[rows, 2 * end]
    last = np.where((even > 0) | (pairs[rows, end] >= 0), even, 0)
    time = 2 * np.where(counted, falling[:, :-1], 0).sum(axis=1) - 1 + last
    return time, (falling[:, -1] > 0) & (pairs.shape[1] < usable)

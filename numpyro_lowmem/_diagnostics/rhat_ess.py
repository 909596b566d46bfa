"""R-hat and the effective sample size (ESS), NumPyro's and the rank-normalised ones.

Draws are shaped (element, chain, draw). No element's result depends on the others beside it, so
none depends on the memory budget.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
import scipy.fft
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

from .tiled import Columns

# Geyer's estimators stop at the first pair of lags whose correlations sum to zero or less, which
# in a chain that mixes well comes within a few lags. So lags are computed directly, up to each of
# these counts in turn, for the elements that still need them. An FFT costs about as much as 60.
_LAG_STEPS = (8, 24, 56)
# An element whose correlation is still above this at the end of a step goes straight to the FFT.
_SLOW_DECAY = 0.35
# Split R-hat is computed afresh where a half chain's variance cancels by more than this factor.
_MAX_CANCELLATION = 8

# From the first correlations and the chains' length, to the autocorrelation time and whether
# later lags could still change it.
_Estimator = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]

# Single precision is twice as fast, and good to about 1e-6 except in three cases, which are done
# in double: short chains; squares that near the ends of its range; and an autocorrelation time
# near zero, which is a small difference of large terms.
_SHORT_CHAIN = 100
_SAFE_STD = (1e-12, 1e12)
_MAX_EFFICIENCY = 20

RANK_COLUMNS = ("r_hat_rank", "ess_bulk", "ess_tail")

# ArviZ 0.23 takes the tail ESS at the 5% and 95% quantiles. ArviZ 1.x, which we follow, takes it
# at its default `ci_prob` and the complement. The versions agree on the rest.
_TAIL_PROBS = (1 - 0.89, 0.89)


class ChainStats:
    """The chains' means and variances, from which R-hat and the ESS are computed.

    The deviations from each chain's mean are held in `dtype`.
    """

    def __init__(self, values: np.ndarray, dtype: DTypeLike = np.float64) -> None:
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
        """Return the mean over all chains. One division, so that integers round as in NumPy."""
        return self._sums.sum(axis=1) / (self.chains * self.draws)

    def std(self) -> np.ndarray:
        """Return the sample standard deviation over all chains."""
        count = self.chains * self.draws
        return np.sqrt((self._biased + self._means.var(axis=1)) * (count / (count - 1)))

    def r_hat(self) -> np.ndarray:
        """Return Gelman and Rubin's R-hat. It is huge or infinite for chains stuck apart."""
        return np.sqrt(self._total / self._within)

    def split_r_hat(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the R-hat of the half chains, and a mask of the elements where it is precise.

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
        return r_hat, biased > squares.mean(axis=(1, 2)) / _MAX_CANCELLATION

    def numpyro_ess(self) -> np.ndarray:
        """Return the ESS as NumPyro defines it."""
        return self.chains * self.draws / self._autocorrelation_time(_numpyro_estimator)

    def arviz_ess(self) -> np.ndarray:
        """Return the ESS as ArviZ and Stan define it. The chains must be split already."""
        count = self.chains * self.draws
        ess = count / np.maximum(
            self._autocorrelation_time(_arviz_estimator), 1 / math.log10(count)
        )
        return np.where(self._total == 0, count, np.where(np.isnan(self._total), np.nan, ess))

    def _autocorrelation_time(self, estimator: _Estimator) -> np.ndarray:
        """Return each element's autocorrelation time, computing only the lags that it needs."""
        time = np.empty(len(self._means))
        # Chains that lie apart keep the correlation high at every lag.
        apart = self._within < (1 - _SLOW_DECAY) * self._total
        rows, slow = np.flatnonzero(~apart), [np.flatnonzero(apart)]
        known = np.empty((len(rows), 0))
        for step in _LAG_STEPS:
            if not len(rows):
                break
            more = self._covariances_by_dot(rows, known.shape[1], min(step, self.draws))
            known = np.concatenate([known, more], axis=1)
            time[rows], unsettled = estimator(self._correlations(rows, known), self.draws)
            far = known[:, -1] - self._within[rows] > (_SLOW_DECAY - 1) * self._total[rows]
            slow.append(rows[unsettled & far])
            rows, known = rows[unsettled & ~far], known[unsettled & ~far]
        rows = np.sort(np.concatenate([rows, *slow]))
        if len(rows):
            time[rows], _ = estimator(
                self._correlations(rows, self._covariances_by_fft(rows)), self.draws
            )
        return time

    def _correlations(self, rows: np.ndarray, covariances: np.ndarray) -> np.ndarray:
        rho = covariances - self._within[rows, None]
        rho /= self._total[rows, None]
        rho += 1
        rho[:, 0] = 1
        return rho

    def _covariances_by_dot(self, rows: np.ndarray, start: int, stop: int) -> np.ndarray:
        padded = self._padded if len(rows) == len(self._padded) else self._padded[rows]
        lagged = sliding_window_view(padded, self.draws, axis=2)
        products = np.vecdot(lagged[:, :, :1], lagged[:, :, start:stop])
        return products.mean(axis=1, dtype=np.float64) / self.draws

    def _covariances_by_fft(self, rows: np.ndarray) -> np.ndarray:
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


class RankStatistics:
    """Rank-normalised R-hat and bulk and tail ESS, for chains of one shape.

    A call returns `RANK_COLUMNS`, and `constant`, a mask of the elements that never vary.

    The definitions are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), with
    ArviZ's conventions. Two results differ from ArviZ's on purpose: a constant has an ESS of NaN,
    not of the number of draws, and one chain has the R-hat of its two halves, not NaN.
    """

    def __init__(self, chains: int, draws: int) -> None:
        count = 2 * chains * (draws // 2)
        # Ties share their mean rank, so ranks go in halves. The offsets are Blom's.
        ranks = np.arange(2, 2 * count + 1) / 2
        self._scores = scipy.special.ndtri((ranks - 3 / 8) / (count + 1 / 4))

    def __call__(self, values: np.ndarray) -> Columns:
        # All in double precision: this ESS jumps where a sum of correlations changes sign.
        values = to_working_dtype(values)
        split = split_chains(values)
        scores, ordered = self._normal_scores(split)
        bulk = ChainStats(scores)
        del scores
        r_hat, ess_bulk = bulk.r_hat(), bulk.arviz_ess()
        del bulk
        r_hat = self._with_folded(r_hat, split, ordered)

        if split.size != values.size:  # the quantiles count the middle draws too
            ordered = np.sort(values.reshape(len(values), -1), axis=1)
        low, high = (
            ChainStats(split <= _arviz_quantile(ordered, prob)[:, None, None]).arviz_ess()
            for prob in _TAIL_PROBS
        )
        varies = ordered[:, 0] < ordered[:, -1]  # false with a NaN, too
        found = zip(RANK_COLUMNS, (r_hat, ess_bulk, np.minimum(low, high)), strict=True)
        columns = {name: np.where(varies, column, np.nan) for name, column in found}
        return columns | {"constant": ordered[:, 0] == ordered[:, -1]}

    def r_hat(self, values: np.ndarray) -> np.ndarray:
        """Compute only `r_hat_rank`, in a fraction of the time. The elements must vary."""
        split = split_chains(to_working_dtype(values))
        scores, ordered = self._normal_scores(split)
        bulk = ChainStats(scores).r_hat()
        del scores
        return self._with_folded(bulk, split, ordered)

    def _with_folded(self, bulk: np.ndarray, split: np.ndarray, ordered: np.ndarray) -> np.ndarray:
        """Return the worse of `bulk` and the R-hat of the distances from the median."""
        folded = np.abs(split - _sorted_median(ordered)[:, None, None])
        # Draws that take two values can fold onto one, whose R-hat is NaN and says nothing.
        return np.fmax(bulk, ChainStats(self._normal_scores(folded)[0]).r_hat())

    def _normal_scores(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the normal quantile of each draw's rank, and each element's sorted draws."""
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


def classic_statistics(
    values: np.ndarray, prob: float, quantiles: Mapping[str, float] | None = None
) -> Columns:
    """Compute NumPyro's summary: mean, std, median, the HPDI of mass `prob`, n_eff and r_hat.

    Each of the `quantiles` is one more column, under its name.
    """
    values = to_working_dtype(values)
    columns, varies = _order_statistics(values, prob, quantiles or {})
    return columns | moment_statistics(values, varies)


def moment_statistics(values: np.ndarray, varies: np.ndarray) -> Columns:
    """Compute mean, std, n_eff and r_hat, which need no sort. `varies` is false for constants."""
    single = values.dtype == np.float32 and values.shape[2] >= _SHORT_CHAIN
    moments = _chain_statistics(values, np.float32 if single else np.float64)
    if single:
        safe = (moments["std"] > _SAFE_STD[0]) & (moments["std"] < _SAFE_STD[1])
        safe &= np.abs(moments["n_eff"]) < _MAX_EFFICIENCY * values[0].size
        if (again := varies & ~safe).any():
            for name, column in _chain_statistics(values[again], np.float64).items():
                moments[name][again] = column
    # Rounding in the mean can give a constant a tiny variance, and so plausible diagnostics.
    moments["std"][~varies & np.isfinite(moments["mean"])] = 0
    moments["n_eff"][~varies] = moments["r_hat"][~varies] = np.nan
    return moments


def classic_scratch(dtype: np.dtype, chains: int, draws: int) -> int:
    """Return the most bytes that `classic_statistics` holds per value, its argument included."""
    # The FFT works on one chain at a time, and very short chains are mostly padding.
    return 2 * max(dtype.itemsize, 4) + 24 + 80 // chains + 2048 // draws


def rank_scratch(draws: int) -> int:
    """Return the most bytes that `RankStatistics` holds per value, its argument included."""
    return 96 + 4096 // draws


def split_chains(values: np.ndarray) -> np.ndarray:
    """Split each chain in two, dropping the middle draw of an odd number."""
    elements, chains, draws = values.shape
    if draws % 2:
        values = np.delete(values, draws // 2, axis=2)
    return values.reshape(elements, 2 * chains, draws // 2)


def to_working_dtype(values: np.ndarray) -> np.ndarray:
    """Cast to a dtype that NumPy can subtract and sort quickly, without changing any value."""
    if values.dtype.kind == "b":
        return values.astype(np.int32)
    if values.dtype.itemsize >= 4:
        return values
    return values.astype(np.int32 if values.dtype.kind in "iu" else np.float32)


def _pair_sums(rho: np.ndarray) -> np.ndarray:
    return rho[:, :-1:2] + rho[:, 1::2]


def _numpyro_estimator(rho: np.ndarray, draws: int) -> tuple[np.ndarray, np.ndarray]:
    # The first pair counts in full, even if it is negative, and does not cap the later ones.
    pairs = _pair_sums(rho)
    later = np.minimum.accumulate(np.maximum(pairs[:, 1:], 0), axis=1)
    time = 2 * (pairs[:, 0] + later.sum(axis=1)) - 1
    return time, (later[:, -1] > 0) & (rho.shape[1] < draws)


def _arviz_estimator(rho: np.ndarray, draws: int) -> tuple[np.ndarray, np.ndarray]:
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


def _sorted_median(ordered: np.ndarray) -> np.ndarray:
    """Return the median of sorted rows, rounded as `np.median` rounds it."""
    count = ordered.shape[1]
    return ordered[:, (count - 1) // 2 : count // 2 + 1].mean(axis=1)


def _order_statistics(
    values: np.ndarray, prob: float, quantiles: Mapping[str, float]
) -> tuple[Columns, np.ndarray]:
    """Compute the statistics that need a sort, and a mask of the elements that vary."""
    ordered = np.sort(values.reshape(len(values), -1), axis=1)
    rows, count = np.arange(len(ordered)), ordered.shape[1]
    span = min(int(prob * count), count - 1)
    start = (ordered[:, span:] - ordered[:, : count - span]).argmin(axis=1)
    columns = {
        "median": np.where(
            np.isnan(ordered[:, -1]), np.nan, _sorted_median(ordered)
        ),  # NaN sorts last
        "lower": ordered[rows, start],
        "upper": ordered[rows, start + span],
    }
    columns |= {name: _sorted_quantile(ordered, q) for name, q in quantiles.items()}
    return columns, ordered[:, 0] < ordered[:, -1]


def _sorted_quantile(ordered: np.ndarray, q: float) -> np.ndarray:
    """Return `np.quantile` of sorted rows. Next to an infinite draw it is the limit, not NaN."""
    below, share = divmod(q * (ordered.shape[1] - 1), 1)
    found = ordered[:, int(below)].astype(np.float64)
    if share:
        above = ordered[:, int(below) + 1].astype(np.float64)
        found = np.where(found == above, found, (1 - share) * found + share * above)
    return np.where(np.isnan(ordered[:, -1]), np.nan, found)


def _chain_statistics(values: np.ndarray, dtype: DTypeLike) -> Columns:
    chains = ChainStats(values, dtype)
    r_hat, is_precise = chains.split_r_hat()
    if not is_precise.all():
        r_hat[~is_precise] = ChainStats(split_chains(values[~is_precise]), dtype).r_hat()
    return {
        "mean": chains.mean(),
        "std": chains.std(),
        "n_eff": chains.numpyro_ess(),
        "r_hat": r_hat,
    }


def _arviz_quantile(ordered: np.ndarray, prob: float) -> np.ndarray:
    below, fraction = divmod(prob * (ordered.shape[1] - 1), 1)
    # NumPy interpolates, so that a quantile rounds onto a draw exactly when ArviZ's does.
    return np.quantile(ordered[:, int(below) : int(below) + 2], fraction, axis=1)

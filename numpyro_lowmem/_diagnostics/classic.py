"""The statistics of `numpyro.diagnostics.summary`, for draws shaped (element, chain, draw)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .mixing import Mixing, halves
from .sweep import Columns

# Single precision is twice as fast, and good to about 1e-6 except in three cases, which are done
# in double: short chains; squares that near the ends of its range; and an autocorrelation time
# near zero, which is a small difference of large terms.
_SHORT_CHAIN = 100
_SAFE_STD = (1e-12, 1e12)
_MOST_EFFICIENCY = 20


def classic_scratch(dtype: np.dtype, chains: int, draws: int) -> int:
    """The most bytes that `classic_statistics` holds per value, its argument included."""
    # The FFT works on one chain at a time, and very short chains are mostly padding.
    return 2 * max(dtype.itemsize, 4) + 24 + 80 // chains + 2048 // draws


def as_numbers(values: np.ndarray) -> np.ndarray:
    """`values` in a dtype that NumPy can subtract and sort quickly, with no value changed."""
    if values.dtype.kind == "b":
        return values.astype(np.int32)
    if values.dtype.itemsize >= 4:
        return values
    return values.astype(np.int32 if values.dtype.kind in "iu" else np.float32)


def middle(ordered: np.ndarray) -> np.ndarray:
    """The median of sorted rows, rounded as `np.median` rounds it."""
    count = ordered.shape[1]
    return ordered[:, (count - 1) // 2 : count // 2 + 1].mean(axis=1)


def classic_statistics(
    values: np.ndarray, prob: float, quantiles: Mapping[str, float] | None = None
) -> Columns:
    """Mean, std, median, the ends of the narrowest interval of mass `prob`, n_eff and r_hat.

    Each of the `quantiles` is one more column, under its name.
    """
    values = as_numbers(values)
    columns, varies = _from_order(values, prob, quantiles or {})
    return columns | moment_statistics(values, varies)


def moment_statistics(values: np.ndarray, varies: np.ndarray) -> Columns:
    """Mean, std, n_eff and r_hat, which need no sorting. `varies` marks what is not constant."""
    single = values.dtype == np.float32 and values.shape[2] >= _SHORT_CHAIN
    moments = _from_moments(values, np.float32 if single else np.float64)
    if single:
        safe = (moments["std"] > _SAFE_STD[0]) & (moments["std"] < _SAFE_STD[1])
        safe &= np.abs(moments["n_eff"]) < _MOST_EFFICIENCY * values[0].size
        if (again := varies & ~safe).any():
            for name, column in _from_moments(values[again], np.float64).items():
                moments[name][again] = column
    # Rounding in the mean can give a constant a tiny variance, and so plausible diagnostics.
    moments["std"][~varies & np.isfinite(moments["mean"])] = 0
    moments["n_eff"][~varies] = moments["r_hat"][~varies] = np.nan
    return moments


def _from_order(
    values: np.ndarray, prob: float, quantiles: Mapping[str, float]
) -> tuple[Columns, np.ndarray]:
    ordered = np.sort(values.reshape(len(values), -1), axis=1)
    rows, count = np.arange(len(ordered)), ordered.shape[1]
    span = min(int(prob * count), count - 1)
    start = (ordered[:, span:] - ordered[:, : count - span]).argmin(axis=1)
    columns = {
        "median": np.where(np.isnan(ordered[:, -1]), np.nan, middle(ordered)),  # NaN sorts last
        "lower": ordered[rows, start],
        "upper": ordered[rows, start + span],
    }
    columns |= {name: _quantile(ordered, q) for name, q in quantiles.items()}
    return columns, ordered[:, 0] < ordered[:, -1]


def _quantile(ordered: np.ndarray, q: float) -> np.ndarray:
    """`np.quantile` of sorted rows. Beside an infinite draw it is the limit, and not NaN."""
    below, share = divmod(q * (ordered.shape[1] - 1), 1)
    found = ordered[:, int(below)].astype(np.float64)
    if share:
        above = ordered[:, int(below) + 1].astype(np.float64)
        found = np.where(found == above, found, (1 - share) * found + share * above)
    return np.where(np.isnan(ordered[:, -1]), np.nan, found)


def _from_moments(values: np.ndarray, dtype: Any) -> Columns:
    chains = Mixing(values, dtype)
    r_hat, is_precise = chains.split_r_hat()
    if not is_precise.all():
        r_hat[~is_precise] = Mixing(halves(values[~is_precise]), dtype).r_hat()
    return {
        "mean": chains.mean(),
        "std": chains.std(),
        "n_eff": chains.numpyro_ess(),
        "r_hat": r_hat,
    }

"""Storing a field in a narrower float type, and warning when that loses too much precision."""

import math
from collections.abc import Callable

import numpy as np

from .._store.schema import Field

# With a spacing of a tenth of the standard deviation, which float16 has where |mean| / sd is
# 100, rounding moves the median by about one Monte Carlo error.
_MAX_SPACING = 0.1
_MIN_DRAWS = 50


class DowncastCheck:
    """Downcasts the blocks of one field, and reports each kind of precision loss once."""

    def __init__(self, field: Field, report: Callable[[str], None]) -> None:
        self._field = field
        self._report = report
        self._limits = np.finfo(np.dtype(field.stored))
        self._low = np.full(field.shape, np.inf, field.dtype)
        self._high = np.full(field.shape, -np.inf, field.dtype)
        self._seen = 0
        self._reported: set[str] = set()

    def downcast(self, block: np.ndarray, is_last: bool) -> np.ndarray | None:
        """Downcast a block shaped (chain, draw, *event), or return `None` if it overflows."""
        low, high = np.fmin.reduce(block, (0, 1)), np.fmax.reduce(block, (0, 1))
        with np.errstate(over="ignore", under="ignore"):
            narrow = block.astype(self._limits.dtype)
        if (np.fmax(-low, high) > self._limits.max).any():
            lost = np.isinf(narrow) & np.isfinite(block)
            if lost.any():
                self._report(
                    f"{self._field.name!r} reached {block[lost][0]:.6g}, which overflows "
                    f"{self._field.stored}. It goes back to {self._field.dtype}, and takes more "
                    f"room; the draws already stored stay rounded to {self._field.stored}."
                )
                return None
        self._low, self._high = np.fmin(self._low, low), np.fmax(self._high, high)
        self._seen += block.shape[0] * block.shape[1]
        self._check_bounds(block, narrow)
        if self._seen >= (2 if is_last else _MIN_DRAWS):
            self._check_spacing()
        return narrow

    def _check_bounds(self, block: np.ndarray, narrow: np.ndarray) -> None:
        """Warn if draws round to 0 or 1 where that is a bound, as for a scale or a probability."""
        low, high = float(self._low.min()), float(self._high.max())
        for bound, reach in ((0, self._limits.smallest_subnormal), (1, self._limits.eps)):
            is_near = 0 <= low - bound <= float(reach) or 0 <= bound - high <= float(reach)
            if is_near and ((narrow == bound) & (block != bound)).any():
                self._report_once(
                    f"bound {bound}",
                    f"{self._field.stored} rounds some draws of {self._field.name!r} to exactly "
                    f"{bound}, where a log or a logit is infinite.",
                )

    def _check_spacing(self) -> None:
        """Warn if the dtype's spacing is large next to the draws' standard deviation."""
        # The expected range of n normal draws stands in for the standard deviation, as the
        # range needs no sums and is known from blocks of any size.
        with np.errstate(invalid="ignore"):
            spread = (self._high - self._low) / (1.6 * math.sqrt(2 * math.log(self._seen)))
            size = np.fmax(-self._low, self._high)
            spacing = np.fmax(
                size * float(self._limits.eps), float(self._limits.smallest_subnormal)
            )
            coarse = (spread > 0) & (spacing > _MAX_SPACING * spread)
        if coarse.any():
            self._report_once(
                "spacing",
                f"{self._field.stored} is too coarse for {self._field.name!r}: its steps are about "
                f"{spacing[coarse][0]:.2g} where the draws' standard deviation is about "
                f"{spread[coarse][0]:.2g} ({coarse.sum():,} of {coarse.size:,} elements).",
            )

    def _report_once(self, kind: str, message: str) -> None:
        if kind not in self._reported:
            self._reported.add(kind)
            self._report(
                f"{message} Keep it as {self._field.dtype}: remove its rule from collect_fields."
            )

"""Running means and variances, for the sites that are kept as `"moments"`."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from .._pickles import stable
from .._store.schema import Commit, Field, Readable

_PARTS = ("shift", "sum", "squares")
BYTES_PER_ELEMENT = 8 * len(_PARTS)

# Rows at least this long are added one by one, and shorter ones this many values at a time.
_STRIDE = 16384


@stable
@dataclasses.dataclass(frozen=True, eq=False)
class Moments:
    """The mean and variance of a site whose draws were not kept, in float64."""

    mean: np.ndarray
    """The mean of each element of the site."""
    var: np.ndarray
    """The variance of each element, as `np.var` gives it with `ddof=0`."""
    count: int | np.ndarray
    """The number of draws: an `int`, or an array with one per chain."""

    @property
    def std(self) -> np.ndarray:
        """The square root of `var`."""
        return np.sqrt(self.var)


class RunningMoments:
    """Shifted sums and sums of squares of one field, for the chains of one lane.

    The shift is the first draw, which is never more than sqrt(count) standard deviations from the
    mean. That keeps the sums stable however far the mean is from zero. Draws are added strictly in
    order, so the result does not depend on how they were cut into blocks.
    """

    def __init__(
        self, number: int, field: Field, width: int, saved: Mapping[str, np.ndarray]
    ) -> None:
        self._names = _array_names(number)
        self._shift, self._sum, self._squares = (
            saved[name].copy() if name in saved else np.zeros((width, field.size))
            for name in self._names
        )

    def add(self, block: np.ndarray, start: int) -> None:
        """Add the draws from `start` on, shaped (chain, draw, *event). Blocks come in order."""
        rows = block.reshape(*block.shape[:2], self._sum.shape[1])
        if start == 0:
            first = rows[:, 0].astype(np.float64)
            self._shift = np.where(np.isfinite(first), first, 0)
        step = max(_STRIDE // max(self._sum.size, 1), 1)
        with np.errstate(invalid="ignore", over="ignore"):
            for at in range(0, rows.shape[1], step):
                gaps = rows[:, at : at + step].astype(np.float64)
                gaps -= self._shift[:, None]
                for total, terms in ((self._squares, np.square(gaps)), (self._sum, gaps)):
                    if step == 1:
                        total += terms[:, 0]
                    else:  # `sum` would add in pairs, and so round by block
                        terms[:, 0] += total
                        total[...] = np.add.accumulate(terms, axis=1)[:, -1]

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays for a commit. They are not copies, so the next `add` changes them."""
        return dict(zip(self._names, (self._shift, self._sum, self._squares), strict=True))


def merge_sums(number: int, pieces: Sequence[tuple[Commit, int, int]]) -> dict[str, np.ndarray]:
    """Merge the sums of consecutive pieces of a chain into a commit's arrays for field `number`.

    Each piece is a commit, a chain of its lane, and the number that the field has there.
    """
    sums = [
        (commit.count, [commit.arrays[name][[chain]] for name in _array_names(own)])
        for commit, chain, own in pieces
    ]
    (_, (shift, total, squares)), *later = sums
    with np.errstate(invalid="ignore", over="ignore"):
        for count, (own_shift, own_total, own_squares) in later:
            gap = own_shift - shift
            squares += own_squares + gap * (2 * own_total + count * gap)
            total += own_total + count * gap
    return dict(zip(_array_names(number), (shift, total, squares), strict=True))


def read_moments(table: Readable, group_by_chain: bool) -> dict[str, Moments]:
    """Return the moments of every field that keeps them, over all committed draws."""
    fields = table.schema.reduced
    layout = table.layout
    counts = np.zeros(layout.num_chains, np.int64)
    means = {n: np.full((layout.num_chains, field.size), np.nan) for n, field in fields.items()}
    variances = {number: mean.copy() for number, mean in means.items()}
    with np.errstate(invalid="ignore", divide="ignore"):
        for lane in range(layout.num_lanes if fields else 0):
            commit, chains = table.last_commit(lane), layout.chains(lane)
            counts[chains] = commit.count
            for number in fields if commit.count else ():
                shift, total, squares = (commit.arrays[name] for name in _array_names(number))
                gap = total / commit.count
                means[number][chains] = shift + gap
                variances[number][chains] = np.maximum(squares / commit.count - gap**2, 0)

        result = {}
        for number, field in fields.items():
            mean, var, shape = means[number], variances[number], (layout.num_chains, *field.shape)
            if not group_by_chain:
                mean, var, shape = *_pool(mean, var, counts), field.shape
            name = f"{field.group}/{field.name}" if field.name in result else field.name
            count = counts.copy() if group_by_chain else int(counts.sum())
            result[name] = Moments(mean.reshape(shape), var.reshape(shape), count)
    return result


def _array_names(number: int) -> list[str]:
    return [f"moments/{number}/{part}" for part in _PARTS]


def _pool(mean: np.ndarray, var: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Combine the chains' means and variances, weighted by their numbers of draws."""
    if not counts.any():
        return mean[0], var[0]
    begun = counts > 0
    weights = (counts[begun] / counts.sum())[:, None]
    pooled = (weights * mean[begun]).sum(0)
    return pooled, (weights * (var[begun] + (mean[begun] - pooled) ** 2)).sum(0)

"""The result of `loo`, and its form for ArviZ."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._diagnostics.psis import Pointwise
from .._pickles import stable
from .._runtime.extras import require_extra
from .._runtime.messages import warn


@stable
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Loo:
    """A PSIS-LOO estimate. The arrays have the shape of the site's log-likelihood."""

    site: str
    """The observed site."""
    elpd: float
    """The expected log predictive density, summed over the observations."""
    se: float
    """The standard error of `elpd`."""
    p: float
    """The effective number of parameters."""
    elpd_i: np.ndarray
    """Each observation's share of `elpd`."""
    pareto_k: np.ndarray
    """For each observation, how heavy the tail of its weights is. It is NaN where no tail could be
    fitted, as for a constant log-likelihood."""
    good_k: float
    """The largest Pareto k that can be trusted with this many draws."""
    reff: float
    """The relative efficiency of the draws."""
    n_samples: int
    """The number of draws, of all chains."""
    dims: tuple[str, ...]
    """The names of the arrays' axes."""

    @classmethod
    def of(
        cls,
        site: str,
        shape: tuple[int, ...],
        plates: Sequence[str | None],
        tiles: Iterable[Pointwise],
        n_samples: int,
        reff: float,
    ) -> "Loo":
        """Gather the results of each tile of observations.

        :meta private:
        """
        if not math.prod(shape):
            raise ValueError(f"The site {site!r} has no observations.")
        elpd, k, p, done = np.empty(shape), np.empty(shape), 0.0, 0
        for tile in tiles:
            place = slice(done, done + len(tile.elpd))
            elpd.reshape(-1)[place], k.reshape(-1)[place] = tile.elpd, tile.pareto_k
            p, done = p + float((tile.lppd - tile.elpd).sum()), place.stop
        named = dict(enumerate(plates))
        dims = tuple(named.get(axis) or f"{site}_dim_{axis}" for axis in range(len(shape)))
        # As in ArviZ 1.x. ArviZ 0.23 takes the variance with ddof=0.
        se = math.sqrt(elpd.size * elpd.var(ddof=1)) if elpd.size > 1 else math.nan
        good_k = min(1 - 1 / math.log10(n_samples), 0.7)
        return cls(site, float(elpd.sum()), se, p, elpd, k, good_k, reff, n_samples, dims)

    @property
    def warning(self) -> bool:
        """Whether some observation's estimate cannot be trusted."""
        return bool((self.pareto_k > self.good_k).any())

    def warn_if_unreliable(self) -> None:
        """Give again the warnings that `loo` gave of a high or a missing Pareto k."""
        total = self.pareto_k.size
        if self.warning:
            warn(
                f"Pareto k is greater than {self.good_k:.2f} for "
                f"{(self.pareto_k > self.good_k).sum():,} of {total:,} observations, so their LOO "
                "estimates are unreliable. They are highly influential: see .pareto_k, and "
                "consider a more robust likelihood, or K-fold cross-validation."
            )
        if unfitted := int(np.isnan(self.pareto_k).sum()):
            warn(
                f"Pareto k is NaN for {unfitted:,} of {total:,} observations, whose log-likelihood "
                "is constant (as under a mask), not finite or extremely spread."
            )
        if total == 1:
            warn(
                f"{self.site!r} has a single log-likelihood per draw, so there is nothing to leave "
                "out but all of it. Use a plate for its observations, and not to_event."
            )

    def to_arviz(self) -> Any:
        """The estimate in ArviZ's form.

        :return: the `ELPDData` of the installed ArviZ, which `az.compare` takes.
        :raises ImportError: without the `arviz` extra.
        """
        arviz, xarray = require_extra("arviz"), require_extra("xarray")
        coords = {
            dim: np.arange(size) for dim, size in zip(self.dims, self.elpd_i.shape, strict=True)
        }
        elpd_i, pareto_k = (
            xarray.DataArray(values, coords, self.dims, name=self.site)
            for values in (self.elpd_i, self.pareto_k)
        )
        shared = {
            "n_samples": self.n_samples,
            "n_data_points": self.elpd_i.size,
            "warning": self.warning,
        }
        rest = {"pareto_k": pareto_k, "scale": "log", "good_k": self.good_k}
        if arviz.__version__.startswith("0."):
            totals = {"elpd_loo": self.elpd, "se": self.se, "p_loo": self.p}
            return arviz.ELPDData({**totals, **shared, "loo_i": elpd_i, **rest})
        utils = require_extra("arviz_stats.utils")
        totals = {"elpd": self.elpd, "se": self.se, "p": self.p}
        if hasattr(utils, "ELPDDataLOO"):
            return utils.ELPDDataLOO(**totals, **shared, elpd_i=elpd_i, **rest)
        return utils.ELPDData(kind="loo", **totals, **shared, elpd_i=elpd_i, **rest)

    def __repr__(self) -> str:
        high = int((self.pareto_k > self.good_k).sum())
        return (
            f"Loo({self.site!r}: elpd={self.elpd:.2f}, se={self.se:.2f}, p={self.p:.2f}; "
            f"Pareto k > {self.good_k:.2f} for {high:,} of {self.pareto_k.size:,} observations)"
        )

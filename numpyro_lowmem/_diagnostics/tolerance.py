"""The limits on R-hat and the ESS, widened by what chance does among many elements."""

import dataclasses
import math

import scipy.special

USUAL_R_HAT = 1.01
ESS_PER_CHAIN = 100
"""Both are the advice of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021)."""

FEW = 20
"""A site of so few elements is held to the usual limits, whatever else the run has."""

_FALSE_ALARMS = 0.01


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """What the elements of one site are held to. docs/report.md has the reasoning."""

    r_hat: float
    ess: int
    """What the site's median element needs."""
    ess_spread: float
    """The factor by which chance can put an element's ESS below the median's."""

    @classmethod
    def of(cls, chains: int, elements: int, comparisons: int) -> "Tolerance":
        """For a site of `elements`, each of which is taken as one of so many `comparisons`."""
        if elements <= FEW:
            return cls(USUAL_R_HAT, ESS_PER_CHAIN * chains, 1.0)
        chance = _chance_factor(chains, comparisons)
        # R-hat² − 1 is about the number of half chains over the ESS, times the chance factor.
        r_hat = math.ceil(1000 * math.sqrt(1 + 2 / ESS_PER_CHAIN * chance)) / 1000
        return cls(r_hat, ESS_PER_CHAIN * chains, chance)

    def least_ess(self, median: float) -> float:
        """The ESS that each element needs, in a site with this median."""
        return self.ess if median < self.ess else min(self.ess, median / self.ess_spread)


def _chance_factor(chains: int, comparisons: int) -> float:
    """How far the variance between half chains exceeds its mean, at worst, in so many tries."""
    freedom = 2 * chains - 1
    return float(scipy.special.chdtri(freedom, _FALSE_ALARMS / comparisons)) / freedom

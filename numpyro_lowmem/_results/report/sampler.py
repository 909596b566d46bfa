"""What the sampler's own statistics say: divergences, energy and the depth of trees."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from ..posterior import Posterior
from ..standing import counted
from .findings import Finding, chains_named, phrase
from .remedies import Remedies, sentences

# Betancourt (2016), "Diagnosing suboptimal cotangent disintegrations in Hamiltonian Monte Carlo".
LEAST_BFMI = 0.3
_MOST_FULL_TREES = 0.01
# With fewer draws the estimate is too rough to warn of.
_DRAWS_FOR_BFMI = 50


@dataclasses.dataclass(frozen=True)
class SamplerRecord:
    """The statistics that a run has kept, each shaped (chain, draw)."""

    fields: dict[str, np.ndarray]
    divergences: np.ndarray | None
    """For each chain."""
    inherited: int
    """The divergences of the run that these draws come from, if they have no record of them."""
    max_tree_depth: int | None

    @classmethod
    def of(cls, posterior: Posterior) -> "SamplerRecord":
        wanted, facts = (
            ("diverging", "energy", "num_steps", "accept_prob", "step_size"),
            posterior.facts,
        )
        fields = {n: x.to_numpy() for n, x in posterior.statistics().items() if n in wanted}
        counts = posterior.divergences()
        # The commits also count none for a kernel that knows no such thing.
        if counts is not None and not (
            counts.any() or "diverging" in fields or facts.max_tree_depth
        ):
            counts = None
        return cls(fields, counts, facts.inherited_divergences, facts.max_tree_depth)

    @property
    def bfmi(self) -> np.ndarray | None:
        """For each chain: how far a draw's new momentum moves the energy, over its spread."""
        if "energy" not in self.fields:
            return None
        energy = self.fields["energy"].astype(float)
        with np.errstate(all="ignore"):
            return np.square(np.diff(energy)).mean(axis=1) / energy.var(axis=1, ddof=1)

    @property
    def depths(self) -> np.ndarray | None:
        if "num_steps" not in self.fields or self.max_tree_depth is None:
            return None
        return np.frexp(self.fields["num_steps"])[1]

    @property
    def full_trees(self) -> np.ndarray | None:
        """For each chain, the share of its trees that took every step that they may."""
        if "num_steps" not in self.fields or self.max_tree_depth is None:
            return None
        return (self.fields["num_steps"] >= 2 ** min(self.max_tree_depth, 30) - 1).mean(axis=1)

    def faults(self, remedies: Remedies) -> Iterator[Finding]:
        if self.divergences is not None and (total := int(self.divergences.sum())):
            where = [f"{n:,} in chain {chain}" for chain, n in enumerate(self.divergences) if n]
            seen = f"{counted(total, 'draw')} ended in a divergence: {phrase(where, 8)}."
        elif self.inherited:
            seen = (
                f"The run that these draws come from had {counted(self.inherited, 'divergence')}."
            )
        else:
            return
        yield Finding(
            "fault",
            "Divergences",
            f"{seen} The sampler cannot enter some part of the posterior, so the draws may be "
            "biased.",
            f"{remedies.smaller_steps} If they stay, reparameterise: write hierarchical effects "
            "non-centred (LocScaleReparam), and tighten vague priors on scales.",
        )

    def remarks(self, draws: int, remedies: Remedies) -> Iterator[Finding]:
        if (full := self.full_trees) is not None and full.mean() > _MOST_FULL_TREES:
            yield Finding(
                "caution",
                "Full trees",
                f"{full.mean():.0%} of the draws reached the maximum tree depth of "
                f"{self.max_tree_depth}, so their paths were cut short. That biases nothing, but "
                "the chains move slowly.",
                sentences(
                    "Raise max_tree_depth, or put the predictors on one scale.",
                    remedies.faster_mixing,
                ),
            )
        bfmi = self.bfmi if draws >= _DRAWS_FOR_BFMI else None
        if bfmi is not None and (low := np.flatnonzero(bfmi < LEAST_BFMI).tolist()):
            yield Finding(
                "caution",
                "Low energy fraction",
                f"{chains_named(low)}: the E-BFMI is as low as {bfmi[low].min():.2f}, where "
                f"{LEAST_BFMI} is wanted. The sampler is slow to reach the tails.",
                "Reparameterise heavy tails and funnels, and warm up for longer.",
            )
        kept = {"tree depth": full, "energy": self.bfmi}
        if self.max_tree_depth and (lacking := [name for name, x in kept.items() if x is None]):
            yield Finding(
                "note",
                "Not recorded",
                f"The run has no record of {phrase(lacking)}. A run with store= keeps them unless "
                "collect_fields drops them, and one without needs extra_fields.",
            )

"""What to try, in terms of the kernel that sampled a run and of how it was stopped."""

import dataclasses
from collections.abc import Sequence

from ..._store.disk import DiskTable
from ..posterior import Posterior

_LOW_RANK = "LowRankNUTS"
_REPLACEABLE = ("NUTS", "HMC")
_TUNE_THEIR_STEPS = (*_REPLACEABLE, _LOW_RANK, "BarkerMH")


@dataclasses.dataclass(frozen=True)
class Remedies:
    """Advice that names only the settings that the run has. An unknown kernel has none."""

    kernels: Sequence[str]
    """As in `RunFacts`."""
    is_resumable: bool
    has_converged: bool
    """Whether `until_converged` stopped it."""

    @classmethod
    def of(cls, posterior: Posterior) -> "Remedies":
        table = posterior.draws.table
        is_named = isinstance(table, DiskTable) and table.temporary is None
        return cls(
            kernels=posterior.facts.kernels,
            is_resumable=is_named and posterior.info.get("kind") == "mcmc",
            has_converged=posterior.total_draws < table.layout.num_draws,
        )

    @property
    def more_draws(self) -> str:
        """How to get them, where there is more to say than to ask for them."""
        if self.has_converged:
            resume = ', and pass if_exists="resume"' * self.is_resumable
            return f"Give until_converged stricter limits{resume}."
        resume = 'The run goes on if you raise num_samples and pass if_exists="resume".'
        return resume * self.is_resumable

    @property
    def faster_mixing(self) -> str:
        if _LOW_RANK in self.kernels:
            return "If the latents are correlated, a higher rank may help."
        # It cannot take the place of a kernel that also samples discrete latents.
        if len(self.kernels) == 1 and self.kernels[0] in _REPLACEABLE:
            return f"{_LOW_RANK}, which adapts to correlations, often mixes faster."
        return ""

    @property
    def smaller_steps(self) -> str:
        if any(name in _TUNE_THEIR_STEPS for name in self.kernels):
            return "Raise target_accept_prob to 0.95 or 0.99."
        return "Have the sampler take smaller steps."


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))

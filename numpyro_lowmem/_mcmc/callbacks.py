"""`Progress`, which a run's callback receives, and the callback `until_converged`."""

import dataclasses
from collections.abc import Callable, Sequence

from .._collect.collect_fields import (
    KEEP,
    Rule,
    matching_paths,
    name_lazy_leaves,
    unknown_name_error,
)
from .._collect.moments import Moments
from .._diagnostics.summary import worst_rhat_ess
from .._pickles import stable
from .._results.posterior import Posterior
from .._runtime.types import PyTree

_MIN_DRAWS = 8


@stable
@dataclasses.dataclass(frozen=True)
class Progress:
    """The progress of a run after a block. The tuples have an entry for each chain."""

    phase: str
    """`"warmup"` or `"sample"`."""
    num_steps: tuple[int, ...]
    """The steps taken, those of warmup included."""
    total_steps: int
    """The steps that each chain is to take."""
    num_draws: tuple[int, ...]
    """The draws that are committed."""
    total_draws: int
    """The draws that each chain is to have."""
    divergences: tuple[int, ...]
    """How many of the draws ended in a divergence."""
    _posterior: Posterior = dataclasses.field(repr=False)
    _has_converged: bool = dataclasses.field(default=False, repr=False, compare=False)
    """The last result of `until_converged`, even where another callback called it."""

    def get_samples(self, group_by_chain: bool = False) -> PyTree:
        """Return the draws so far, as `LowMemMCMC.get_samples` does.

        :param group_by_chain: whether the chains have an axis of their own, first. If not, they are
            put end to end.
        :return: the draws that every chain has, by site.
        """
        return self._posterior.get_samples(group_by_chain)

    def get_extra_fields(self, group_by_chain: bool = False) -> dict[str, PyTree]:
        """Return the extra fields so far.

        :param group_by_chain: whether the chains have an axis of their own, first. If not, they are
            put end to end.
        :return: the arrays, by the name of the field.
        """
        return self._posterior.get_extra_fields(group_by_chain)

    def get_moments(self, group_by_chain: bool = False) -> dict[str, Moments]:
        """Return the running moments so far.

        :param group_by_chain: whether to give each chain's own. If not, they are pooled.
        :return: the `Moments` of each such site, by name.
        """
        return self._posterior.get_moments(group_by_chain)


Callback = Callable[[Progress], object]


@stable
@dataclasses.dataclass(frozen=True)
class UntilConverged:
    """The callback that `until_converged` makes."""

    rhat: float
    ess: float
    sites: tuple[str, ...] | None

    def __call__(self, progress: Progress) -> bool:
        has_converged = self._test(progress)
        object.__setattr__(progress, "_has_converged", has_converged)
        return has_converged

    def _test(self, progress: Progress) -> bool:
        posterior, count = progress._posterior, min(progress.num_draws)
        if progress.phase != "sample" or count < _MIN_DRAWS or not self._is_due(progress):
            return False
        rhat, ess = worst_rhat_ess(self.select_draws(posterior), posterior.draws.budget)
        return bool(rhat <= self.rhat and ess >= self.ess)

    def select_draws(self, posterior: Posterior) -> dict[str, PyTree]:
        """Return the draws to test, or raise if there are none. A run calls it before warmup."""
        draws = posterior.lazy_samples(exclude_deterministic=self.sites is None)
        leaves = name_lazy_leaves(draws, posterior.facts.sample_field)
        names = [path for leaf in leaves for path in (leaf.name, *leaf.paths)]
        chosen = set(names) if self.sites is None else set()
        for site in self.sites or ():
            if not (found := matching_paths(Rule(site, KEEP), names)):
                raise unknown_name_error(
                    site, [leaf.name for leaf in leaves], "the sites whose draws are kept"
                )
            chosen |= found
        watched = {x.name: x.value for x in leaves if chosen & {x.name, *x.paths}}
        if not watched:
            raise ValueError(
                "until_converged has no draws to judge. Keep a site, and name it in sites=."
            )
        return watched

    @staticmethod
    def _is_due(progress: Progress) -> bool:
        """The test reads every draw, so it is due each time that they have grown by an eighth.

        It is due only at the end of a block, so that a crash does not move where a run stops.
        """
        if min(progress.num_draws) == progress._posterior.facts.converged_at:
            return True  # the slower chains may have caught up to a count that is not due
        size = progress._posterior.draws.table.layout.block_size
        blocks, rest = divmod(min(progress.num_draws), size)
        return rest == 0 and blocks % (1 << max(blocks.bit_length() - 4, 0)) == 0


@stable
def until_converged(
    rhat: float = 1.01, ess: float = 400, sites: Sequence[str] | str | None = None
) -> Callback:
    """Return a callback that stops sampling once every watched element has converged.

    The run is then complete. Resuming it samples more only with stricter limits, or without this
    callback.

    :param rhat: the largest rank-normalised split R-hat to accept.
    :param ess: the smallest bulk and tail effective sample size to accept.
    :param sites: the sites to watch, as names or patterns. By default, every kept latent.
    :return: a function to pass as `callback=` to `LowMemMCMC`.
    :raises ValueError: unless `rhat` is above 1 and `ess` at least 0. `run` raises it for a site
        that is not kept.
    """
    if not rhat > 1 or not ess >= 0:
        raise ValueError(f"until_converged needs rhat > 1 and ess >= 0, not {rhat} and {ess}.")
    names = (sites,) if isinstance(sites, str) else sites
    return UntilConverged(rhat, ess, None if names is None else tuple(names))

"""Turning diagnostics into findings: of the sites, the sampler, a fit's loss, and moments."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from ..._collect.collect_fields import moments_bytes
from ..._diagnostics.screening import (
    ESS_PER_CHAIN,
    SMALL_SITE,
    USUAL_R_HAT,
    SiteDiagnostics,
    WorstElement,
)
from ..._runtime.budget import Budget
from ..._store.reader import DiskTable
from ..posterior import Posterior
from ..status import counted, format_number, shorten
from .findings import Finding, Labeller, join_words, name_chains

# Fewer draws than this may all be one rejected step.
_MIN_DRAWS_FOR_STUCK = 10
_SLIGHT_R_HAT = 1.03
# Where chains disagree, an ESS that is further off than this does not say how many draws it takes.
_MAX_EXTRAPOLATION = 10

# Betancourt (2016), "Diagnosing suboptimal cotangent disintegrations in Hamiltonian Monte Carlo".
MIN_BFMI = 0.3
_MAX_FULL_TREES = 0.01
# With fewer draws the estimate is too rough to warn of.
_MIN_DRAWS_FOR_BFMI = 50

_STATISTICS = ("diverging", "energy", "num_steps", "accept_prob", "step_size")

_MIN_STEPS = 100
# The last two fifths of the steps are compared, each by the medians of some windows of it.
_WINDOWS = 5
_STANDARD_ERRORS = 3
# A change of the ELBO by less than this, in nats, does not matter, however certain it is.
_MIN_ELBO_CHANGE = 0.5
# A noisy loss counts as level only if what it could hide is this small a share of its whole fall.
_SHARE_OF_FALL, _FIRST_STEPS = 0.05, 9
UNCLEAR = "The loss is too noisy to judge"

# No ESS says what chance would do in a large site, so there only a gross difference counts.
_GROSS_R_HAT = 1.2
# Reading moments holds each chain's sums, and the means and variances computed from them.
_MOMENT_COPIES = 3

_LOW_RANK = "LowRankNUTS"
_REPLACEABLE = ("NUTS", "HMC")
_ADAPT_STEP_SIZE = (*_REPLACEABLE, _LOW_RANK, "BarkerMH")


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
            has_converged=posterior.stopped_early,
        )

    @property
    def more_draws(self) -> str:
        """Advice on getting more draws, or nothing if a larger `num_samples` is all it takes."""
        if self.has_converged:
            resume = ', and pass if_exists="resume"' * self.is_resumable
            return f"Give until_converged stricter limits{resume}."
        resume = 'The run goes on if you raise num_samples and pass if_exists="resume".'
        return resume * self.is_resumable

    @property
    def faster_mixing(self) -> str:
        if _LOW_RANK in self.kernels:
            return "If the latents are correlated, a higher rank may help."
        if self._is_replaceable:
            return f"{_LOW_RANK}, which adapts to correlations, often mixes faster."
        return ""

    @property
    def smaller_steps(self) -> str:
        if any(name in _ADAPT_STEP_SIZE for name in self.kernels):
            return "Raise target_accept_prob to 0.95 or 0.99."
        return "Have the sampler take smaller steps."

    def for_funnel(self, site: str) -> str:
        """Return advice on a funnel in which `site` is the one whose spread changes."""
        rewrite = (
            f"{site} non-centred (LocScaleReparam, or if it is bounded, the icdf of a uniform "
            "latent), or centred if it is non-centred now."
        )
        if self._is_replaceable:
            return f"Use {_LOW_RANK}, which learns each latent's centring. Or write {rewrite}"
        return f"Write {rewrite} Or {self.smaller_steps[0].lower()}{self.smaller_steps[1:]}"

    @property
    def _is_replaceable(self) -> bool:
        """Whether our kernel can take its place. It cannot where discrete latents are sampled."""
        return len(self.kernels) == 1 and self.kernels[0] in _REPLACEABLE


class ConvergenceChecks:
    """Derives findings from the diagnostics of a run's sites, which come sorted, worst first."""

    def __init__(
        self,
        sites: Sequence[SiteDiagnostics],
        labeller: Labeller,
        latents: Collection[str],
        remedies: Remedies,
    ) -> None:
        self._sites = sites
        self._labeller, self._latents, self._remedies = labeller, latents, remedies
        self._chains, self._draws = sites[0].site.chains, sites[0].site.draws
        self._is_short = self._draws < ESS_PER_CHAIN

    def findings(self) -> list[Finding]:
        faults = [
            *self._nonfinite(),
            *self._stuck(),
            *self._apart(),
            *self._too_short(),
            *self._high_r_hat(),
            *self._uneven(),
            *self._low_ess(),
        ]
        return [*(faults or self._all_passed()), *self._constant_latents(), *self._one_chain()]

    def _nonfinite(self) -> Iterator[Finding]:
        if sites := [diag for diag in self._sites if diag.nonfinite]:
            first = self._name(sites[0], sites[0].worst[0])
            where = self._describe_failures(sites, lambda diag: diag.nonfinite)
            yield Finding(
                "fault",
                "Draws that are not finite",
                f"NaN or infinite values are {where}, as in {first}. Those elements have no R-hat "
                "or ESS.",
                "Look for an overflow, a division by zero or the logarithm of a negative number. "
                "If the values are meant as padding, leave the site out of the report.",
            )

    def _stuck(self) -> Iterator[Finding]:
        remedy = _join_sentences(
            "Start from better values, such as those of a fit, and warm up for longer.",
            self._remedies.smaller_steps,
            "Do not just drop the chain: it may have found a part of the posterior that the others "
            "miss.",
        )
        moves = np.any([diag.moves for diag in self._sites], axis=0)
        is_long = self._draws >= _MIN_DRAWS_FOR_STUCK
        frozen = np.flatnonzero(~moves).tolist() if is_long else []
        if frozen:
            text = f"{name_chains(frozen)} never moved: in each site, every draw is the same."
            yield Finding("fault", "A stuck chain", text, remedy)
        if stuck := self._by_chain(lambda diag: diag.stuck * moves):
            sites = join_words(list(dict.fromkeys(name for own in stuck.values() for name in own)))
            text = f"{name_chains(list(stuck))} hardly moved in {sites} for half the run or more"
            yield Finding("fault", "A stuck chain", f"{text}, while the others did.", remedy)

    def _apart(self) -> Iterator[Finding]:
        # A chain that is also stuck has been named already.
        if apart := self._by_chain(lambda diag: diag.apart * (2 * diag.stuck <= diag.varying)):
            where = [f"chain {chain} in {join_words(sites)}" for chain, sites in apart.items()]
            yield Finding(
                "fault",
                "A chain is stuck apart from the others",
                "The other chains agree with each other, and not with "
                f"{'; nor with '.join(where[:4])}.",
                "The posterior may have several modes, or the chain may not have left its start. "
                "Compare the traces. Order or constrain what can swap signs or labels, "
                "tighten vague priors, or warm up for longer.",
            )

    def _too_short(self) -> Iterator[Finding]:
        if self._is_short:
            yield Finding(
                "fault",
                "Too few draws",
                f"Each chain has {counted(self._draws, 'draw')}. With fewer than {ESS_PER_CHAIN}, "
                "R-hat and the ESS cannot show that a run has converged.",
                _join_sentences("Draw more.", self._remedies.more_draws),
            )

    def _high_r_hat(self) -> Iterator[Finding]:
        if not (sites := [diag for diag in self._sites if diag.high_r_hat]):
            return
        diag, worst = self._worst(sites, lambda element: element.r_hat)
        is_slight = self._is_short or worst.r_hat < _SLIGHT_R_HAT
        remedy = _join_sentences(
            "Look at the traces. If they lie apart, the model may not be identified there. If they "
            "drift slowly, warm up and draw for longer.",
            self._remedies.faster_mixing,
        )
        yield Finding(
            "fault",
            "The chains disagree",
            f"R-hat is too high {self._describe_failures(sites, lambda diag: diag.high_r_hat)}. "
            f"It is {format_r_hat(worst.r_hat)} at {self._name(diag, worst)}, where the limit "
            f"is {diag.thresholds.r_hat:g}.",
            "Draw more first: in a short run, chance can do that." if is_slight else remedy,
        )

    def _uneven(self) -> Iterator[Finding]:
        """Report uneven spreads, unless R-hat or the ESS fails too, which says more."""
        sites = [
            diag for diag in self._sites if diag.is_uneven and not (diag.high_r_hat or diag.low_ess)
        ]
        if sites:
            names = join_words([shorten(diag.site.name) for diag in sites])
            yield Finding(
                "fault",
                "The chains differ in their spread",
                f"They do in most elements of {names}. No one element stands out, but so many are "
                "no chance.",
                "Draw more. If it stays, look at the scale that those elements share.",
            )

    def _constant_latents(self) -> Iterator[Finding]:
        """Report latents whose every element is constant, as those were never sampled."""
        unmoved = [diag.site for diag in self._sites if diag.constant == diag.site.size]
        for is_discrete in (False, True):
            names = [
                shorten(site.name)
                for site in unmoved
                if site.name in self._latents and (site.source.dtype.kind in "biu") == is_discrete
            ]
            if names:
                yield Finding(
                    "caution" if is_discrete else "fault",
                    "A latent never moved",
                    f"Every draw of {join_words(names)} is the same, in every chain.",
                    "Unless the data leaves it no doubt, sum it out, or start the chains from "
                    "other values."
                    if is_discrete
                    else "Its steps may be too small for its precision. Centre and rescale it, "
                    "and do not store it as float16.",
                )

    def _low_ess(self) -> Iterator[Finding]:
        if not (sites := [diag for diag in self._sites if diag.low_ess]):
            return
        diag, worst = self._worst(sites, lambda element: -element.ess)
        remedy = "Resolve the disagreement between the chains first, since it lowers the ESS too."
        needed = self._draws * diag.thresholds.ess / max(worst.ess, 1)
        if needed < _MAX_EXTRAPOLATION * self._draws or not any(
            diag.high_r_hat for diag in self._sites
        ):
            step = 10 ** math.floor(math.log10(needed))
            remedy = _join_sentences(
                f"Draw more: about {math.ceil(needed / step) * step:,} in each chain.",
                self._remedies.more_draws,
                self._remedies.faster_mixing,
            )
        yield Finding(
            "fault",
            "Too few effective draws",
            "The effective sample size (ESS) is too low "
            f"{self._describe_failures(sites, lambda diag: diag.low_ess)}. It is "
            f"{format_number(worst.ess)} at {self._name(diag, worst)}, where {diag.ess_limit:,} "
            "is the least that will do.",
            remedy,
        )

    def _all_passed(self) -> Iterator[Finding]:
        sites = [diag for diag in self._sites if diag.varying]
        if not sites:
            return
        varying, constant = (
            sum(diag.varying for diag in sites),
            sum(diag.constant for diag in self._sites),
        )
        r_hat, ess = max(diag.worst_r_hat for diag in sites), min(diag.min_ess for diag in sites)
        text = (
            f"Over {counted(varying, 'element')} of {counted(len(sites), 'site')}, R-hat is at "
            f"most {format_r_hat(r_hat)}, and the effective sample size (ESS) at least "
            f"{format_number(min(ess, 1e9))}."
        )
        if any(diag.site.size > SMALL_SITE for diag in sites):
            text += " In large sites those are NumPyro's figures."
        past = {
            f"R-hat is above {USUAL_R_HAT}": sum(diag.above_usual_r_hat for diag in sites),
            f"the ESS is below {sites[0].thresholds.ess:,}": sum(
                diag.below_usual_ess for diag in sites
            ),
        }
        if parts := [f"{what} for {count:,}" for what, count in past.items() if count]:
            text += f" Among so many, chance explains that {join_words(parts)}."
        if constant:
            text += f" Left out as constant: {counted(constant, 'element')}."
        yield Finding(
            "note", "The chains agree" if self._chains > 1 else "The chain is steady", text
        )

    def _one_chain(self) -> Iterator[Finding]:
        if self._chains == 1:
            yield Finding(
                "caution",
                "Only one chain",
                "R-hat can compare only its two halves, and cannot see a mode that it never found.",
                "Run four chains, or sample more into another store and join them with concat.",
            )

    def _by_chain(self, counts: Callable[[SiteDiagnostics], np.ndarray]) -> dict[int, list[str]]:
        """Return for each chain the sites where `counts` covers most of the varying elements."""
        found: dict[int, list[str]] = {}
        for diag in self._sites:
            for chain in np.flatnonzero(2 * counts(diag) > diag.varying).tolist():
                found.setdefault(chain, []).append(shorten(diag.site.name))
        return dict(sorted(found.items()))

    def _describe_failures(
        self, sites: Sequence[SiteDiagnostics], count: Callable[[SiteDiagnostics], int]
    ) -> str:
        """Say where a check fails, as in "in 3 of the 80 elements of beta and in mu"."""

        def share(diag: SiteDiagnostics) -> str:
            name, size = shorten(diag.site.name), diag.site.size
            return "in " + f"{count(diag):,} of the {size:,} elements of " * (size > 1) + name

        return join_words(list(map(share, sites)))

    def _worst(
        self, sites: Sequence[SiteDiagnostics], measure: Callable[[WorstElement], float]
    ) -> tuple[SiteDiagnostics, WorstElement]:
        pairs = ((diag, element) for diag in sites for element in diag.extremes)
        return max(pairs, key=lambda pair: measure(pair[1]))

    def _name(self, diag: SiteDiagnostics, element: WorstElement) -> str:
        return self._labeller.element(diag.site.name, diag.site.event, element.position)


@dataclasses.dataclass(frozen=True)
class SamplerStats:
    """The sampler's statistics that a run has kept, each shaped (chain, draw)."""

    fields: dict[str, np.ndarray]
    divergences: np.ndarray | None
    """The number in each chain, if it is known."""
    inherited: int
    """The divergences of the run that these draws come from, if they have no record of them."""
    max_tree_depth: int | None

    @classmethod
    def of(cls, posterior: Posterior) -> "SamplerStats":
        fields = {n: x.to_numpy() for n, x in posterior.statistics().items() if n in _STATISTICS}
        facts, counts = posterior.facts, posterior.divergences()
        # The commits also count zero for a kernel that cannot diverge.
        can_diverge = "diverging" in fields or facts.max_tree_depth
        if counts is not None and not (counts.any() or can_diverge):
            counts = None
        return cls(fields, counts, facts.inherited_divergences, facts.max_tree_depth)

    @property
    def bfmi(self) -> np.ndarray | None:
        """Each chain's E-BFMI: the energy's mean squared step, over its variance."""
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
        """For each chain, the share of its trees that took the maximum number of steps."""
        if "num_steps" not in self.fields or self.max_tree_depth is None:
            return None
        return (self.fields["num_steps"] >= 2 ** min(self.max_tree_depth, 30) - 1).mean(axis=1)

    def faults(self, remedies: Remedies) -> Iterator[Finding]:
        """Report divergences."""
        if self.divergences is not None and (total := int(self.divergences.sum())):
            where = [f"{n:,} in chain {chain}" for chain, n in enumerate(self.divergences) if n]
            seen = f"{counted(total, 'draw')} ended in a divergence: {join_words(where, 8)}."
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
        """Report full trees, a low E-BFMI, and statistics that were not recorded."""
        if (full := self.full_trees) is not None and full.mean() > _MAX_FULL_TREES:
            yield Finding(
                "caution",
                "Full trees",
                f"{full.mean():.0%} of the draws reached the maximum tree depth of "
                f"{self.max_tree_depth}, so their paths were cut short. That biases nothing, but "
                "the chains move slowly.",
                _join_sentences(
                    "Raise max_tree_depth, or put the predictors on one scale.",
                    remedies.faster_mixing,
                ),
            )
        bfmi = self.bfmi if draws >= _MIN_DRAWS_FOR_BFMI else None
        if bfmi is not None and (low := np.flatnonzero(bfmi < MIN_BFMI).tolist()):
            yield Finding(
                "caution",
                "Low energy fraction",
                f"{name_chains(low)}: the E-BFMI is as low as {bfmi[low].min():.2f}, where "
                f"{MIN_BFMI} is wanted. The sampler is slow to reach the tails.",
                "Reparameterise heavy tails and funnels, and warm up for longer.",
            )
        kept = {"tree depth": full, "energy": self.bfmi}
        if self.max_tree_depth and (lacking := [name for name, x in kept.items() if x is None]):
            yield Finding(
                "note",
                "Not recorded",
                f"The run has no record of {join_words(lacking)}. A run with store= keeps them "
                "unless collect_fields drops them, and one without needs extra_fields.",
            )


def loss_findings(losses: np.ndarray, is_out_of_patience: bool = False) -> Iterator[Finding]:
    """Judge whether a fit's loss has settled. `is_out_of_patience` if `patience` stopped it."""
    longer = 'Fit for longer: raise num_steps and pass if_exists="resume".'
    if is_out_of_patience:
        longer = "Fit again with more patience or more smoothing."
    if (bad := np.flatnonzero(~np.isfinite(losses))).size:
        is_at_end = bad[-1] == len(losses) - 1
        yield Finding(
            "fault" if is_at_end else "caution",
            "Losses that are not finite",
            f"The loss is NaN or infinite at {counted(bad.size, 'step')}, first at step "
            f"{bad[0]:,}.",
            "Lower the learning rate or clip the gradients, start from better values, and look for "
            "missing values in the data.",
        )
    losses = losses[np.isfinite(losses)]
    if len(losses) < _MIN_STEPS:
        text = f"It takes {_MIN_STEPS} losses to see a trend, and there are {len(losses)}."
        yield Finding("fault", "Too few steps", text, longer)
        return
    length = len(losses) // (5 * _WINDOWS)
    windows = losses[-2 * _WINDOWS * length :].astype(float).reshape(2, _WINDOWS, length)
    medians = np.median(windows, axis=2)
    before, last = medians.mean(axis=1)
    noise = _STANDARD_ERRORS * math.sqrt(medians.var(axis=1, ddof=1).sum() / _WINDOWS)
    least, span = max(noise, _MIN_ELBO_CHANGE), counted(_WINDOWS * length, "step")
    moved = f"Over the last {span} it was {format_number(abs(before - last))}"
    if before - last > least:
        yield Finding(
            "fault",
            "The loss is still falling",
            f"{moved} lower than over those before.",
            f"{longer} Or raise the learning rate.",
        )
    elif last - before > least:
        text = f"{moved} higher than over those before."
        yield Finding("fault", "The loss is rising", text, "Lower the learning rate.")
    elif noise > _MIN_ELBO_CHANGE and not least < _SHARE_OF_FALL * (
        np.median(losses[:_FIRST_STEPS]) - last
    ):
        yield Finding(
            "caution",
            UNCLEAR,
            f"A fall of {format_number(least)} in {span} would not show, and the loss has not "
            "fallen by much more than that since the start. So the fit may have hardly begun.",
            "Raise the learning rate, fit for longer, or use more particles or larger batches.",
        )
    else:
        yield Finding(
            "note",
            "The loss has settled",
            f"It is about {format_number(last, 5)}, and over the last {span} it changed by less "
            f"than {format_number(least)}, the least that would show. That does not say that the "
            "guide is close to the posterior.",
        )


def moment_findings(posterior: Posterior, labeller: Labeller, budget: Budget) -> Iterator[Finding]:
    """Check R-hat for the sites that are kept as moments, if their sums fit the budget."""
    schema, chains = posterior.draws.table.schema, posterior.num_chains
    fits = _MOMENT_COPIES * chains * moments_bytes(schema) <= budget.nbytes
    if not (schema.reduced and fits and chains > 1 and posterior.draws.count >= ESS_PER_CHAIN):
        return
    worst, within = [], 1 - 1 / posterior.draws.count
    for name, moments in posterior.get_moments(group_by_chain=True).items():
        with np.errstate(all="ignore"):
            r_hat = np.sqrt(within + moments.mean.var(axis=0, ddof=1) / moments.var.mean(axis=0))
        limit = USUAL_R_HAT if r_hat.size <= SMALL_SITE else _GROSS_R_HAT
        if (r_hat > limit).any():
            position = int(np.nanargmax(r_hat))
            worst.append(
                (r_hat.flat[position], labeller.element(name, r_hat.shape, position), limit)
            )
    if worst:
        highest, element, limit = max(worst)
        yield Finding(
            "fault",
            "The chains' means disagree",
            f"R-hat from the stored moments is {format_r_hat(highest)} at {element}, where the "
            f"limit is {limit}.",
            "Keep that site's draws in a short run, and look at their traces.",
        )


def format_r_hat(value: float) -> str:
    return f"{value:.3f}" if value < 10 else "infinite" if value > 1e6 else format_number(value)


def _join_sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))

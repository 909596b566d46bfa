"""What the health of the sites says about a run, in words."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from ..._collect.collect_fields import reduced_bytes
from ..._diagnostics.screening import ESS_PER_CHAIN, FEW, USUAL_R_HAT, SiteHealth, WorstElement
from ..._runtime.budget import Budget
from ..posterior import Posterior
from ..status import counted, number
from .findings import Finding, Naming, Remedies, chains_named, phrase, sentences, short

# Fewer draws than this may all be one rejected step.
_DRAWS_FOR_STILLNESS = 10
_SLIGHT_R_HAT = 1.03
# Where chains disagree, an ESS that is further off than this does not say how many draws it takes.
_HOPEFUL_FACTOR = 10


class Convergence:
    """The findings of a run's sites, of which there is at least one."""

    def __init__(
        self,
        healths: Sequence[SiteHealth],
        naming: Naming,
        latents: Collection[str],
        remedies: Remedies,
    ) -> None:
        self._healths = sorted(healths, key=lambda health: health.badness, reverse=True)
        self._naming, self._latents, self._remedies = naming, latents, remedies
        self._chains, self._draws = healths[0].site.chains, healths[0].site.draws
        self._is_short = self._draws < ESS_PER_CHAIN

    def findings(self) -> list[Finding]:
        faults = [
            *self._broken(),
            *self._stuck(),
            *self._apart(),
            *self._too_short(),
            *self._high_r_hat(),
            *self._uneven(),
            *self._low_ess(),
        ]
        return [*(faults or self._all_well()), *self._unmoved_latents(), *self._one_chain()]

    def _broken(self) -> Iterator[Finding]:
        if sites := [health for health in self._healths if health.broken]:
            first = self._name(sites[0], sites[0].worst[0])
            yield Finding(
                "fault",
                "Draws that are not finite",
                f"NaN or infinite values are {self._shares(sites, lambda h: h.broken)}, as in "
                f"{first}. Those elements have no R-hat or ESS.",
                "Look for an overflow, a division by zero or the logarithm of a negative number. "
                "If the values are meant as padding, leave the site out of the report.",
            )

    def _stuck(self) -> Iterator[Finding]:
        remedy = sentences(
            "Start from better values, such as those of a fit, and warm up for longer.",
            self._remedies.smaller_steps,
            "Do not just drop the chain: it may have found a part of the posterior that the others "
            "miss.",
        )
        moves = np.any([health.moves for health in self._healths], axis=0)
        is_long = self._draws >= _DRAWS_FOR_STILLNESS
        frozen = np.flatnonzero(~moves).tolist() if is_long else []
        if frozen:
            text = f"{chains_named(frozen)} never moved: in each site, every draw is the same."
            yield Finding("fault", "A stuck chain", text, remedy)
        if still := self._by_chain(lambda health: health.still * moves):
            sites = phrase(list(dict.fromkeys(name for own in still.values() for name in own)))
            text = f"{chains_named(list(still))} hardly moved in {sites} for half the run or more"
            yield Finding("fault", "A stuck chain", f"{text}, while the others did.", remedy)

    def _apart(self) -> Iterator[Finding]:
        # One that is also still has been named already.
        if apart := self._by_chain(lambda h: h.apart * (2 * h.still <= h.varying)):
            where = [f"chain {chain} in {phrase(sites)}" for chain, sites in apart.items()]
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
                sentences("Draw more.", self._remedies.more_draws),
            )

    def _high_r_hat(self) -> Iterator[Finding]:
        if not (sites := [health for health in self._healths if health.high_r_hat]):
            return
        health, worst = self._worst(sites, lambda element: element.r_hat)
        is_slight = self._is_short or worst.r_hat < _SLIGHT_R_HAT
        remedy = sentences(
            "Look at the traces. If they lie apart, the model may not be identified there. If they "
            "drift slowly, warm up and draw for longer.",
            self._remedies.faster_mixing,
        )
        yield Finding(
            "fault",
            "The chains disagree",
            f"R-hat is too high {self._shares(sites, lambda h: h.high_r_hat)}. "
            f"It is {r_hat_text(worst.r_hat)} at {self._name(health, worst)}, where the limit "
            f"is {health.tolerance.r_hat:g}.",
            "Draw more first: in a short run, chance can do that." if is_slight else remedy,
        )

    def _uneven(self) -> Iterator[Finding]:
        """Where R-hat or the ESS fails too, that says it better."""
        sites = [h for h in self._healths if h.is_uneven and not (h.high_r_hat or h.low_ess)]
        if sites:
            yield Finding(
                "fault",
                "The chains differ in their spread",
                f"They do in most elements of {phrase([short(h.site.name) for h in sites])}. No "
                "one element stands out, but so many are no chance.",
                "Draw more. If it stays, look at the scale that those elements share.",
            )

    def _unmoved_latents(self) -> Iterator[Finding]:
        """Constant elements are no trouble, but a wholly constant latent was not sampled."""
        unmoved = [h.site for h in self._healths if h.constant == h.site.size]
        for is_discrete in (False, True):
            names = [
                short(site.name)
                for site in unmoved
                if site.name in self._latents and (site.source.dtype.kind in "biu") == is_discrete
            ]
            if names:
                yield Finding(
                    "caution" if is_discrete else "fault",
                    "A latent never moved",
                    f"Every draw of {phrase(names)} is the same, in every chain.",
                    "Unless the data leaves it no doubt, sum it out, or start the chains from "
                    "other values."
                    if is_discrete
                    else "Its steps may be too small for its precision. Centre and rescale it, "
                    "and do not store it as float16.",
                )

    def _low_ess(self) -> Iterator[Finding]:
        if not (sites := [health for health in self._healths if health.low_ess]):
            return
        health, worst = self._worst(sites, lambda element: -element.ess)
        remedy = "Mend the disagreement between the chains first, since it lowers the ESS too."
        needed = self._draws * health.tolerance.ess / max(worst.ess, 1)
        if needed < _HOPEFUL_FACTOR * self._draws or not any(h.high_r_hat for h in self._healths):
            step = 10 ** math.floor(math.log10(needed))
            remedy = sentences(
                f"Draw more: about {math.ceil(needed / step) * step:,} in each chain.",
                self._remedies.more_draws,
                self._remedies.faster_mixing,
            )
        yield Finding(
            "fault",
            "Too few effective draws",
            "The effective sample size (ESS) is too low "
            f"{self._shares(sites, lambda h: h.low_ess)}. It is {number(worst.ess)} at "
            f"{self._name(health, worst)}, where {health.ess_limit:,} is the least that will do.",
            remedy,
        )

    def _all_well(self) -> Iterator[Finding]:
        sites = [health for health in self._healths if health.varying]
        if not sites:
            return
        varying, constant = (
            sum(getattr(h, n) for h in self._healths) for n in ("varying", "constant")
        )
        r_hat, ess = max(h.worst_r_hat for h in sites), min(h.least_ess for h in sites)
        text = (
            f"Over {counted(varying, 'element')} of {counted(len(sites), 'site')}, R-hat is at "
            f"most {r_hat_text(r_hat)}, and the effective sample size (ESS) at least "
            f"{number(min(ess, 1e9))}."
        )
        if any(health.site.size > FEW for health in sites):
            text += " In large sites those are NumPyro's figures."
        past = {
            f"R-hat is above {USUAL_R_HAT}": sum(health.above_usual_r_hat for health in sites),
            f"the ESS is below {sites[0].tolerance.ess:,}": sum(h.below_usual_ess for h in sites),
        }
        if parts := [f"{what} for {count:,}" for what, count in past.items() if count]:
            text += f" Among so many, chance explains that {phrase(parts)}."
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

    def _by_chain(self, counts: Callable[[SiteHealth], np.ndarray]) -> dict[int, list[str]]:
        """For each chain, the sites in which it is counted for most of the elements that vary."""
        found: dict[int, list[str]] = {}
        for health in self._healths:
            for chain in np.flatnonzero(2 * counts(health) > health.varying).tolist():
                found.setdefault(chain, []).append(short(health.site.name))
        return dict(sorted(found.items()))

    def _shares(self, sites: Sequence[SiteHealth], count: Callable[[SiteHealth], int]) -> str:
        def share(health: SiteHealth) -> str:
            name, size = short(health.site.name), health.site.size
            return "in " + f"{count(health):,} of the {size:,} elements of " * (size > 1) + name

        return phrase(list(map(share, sites)))

    def _worst(
        self, sites: Sequence[SiteHealth], measure: Callable[[WorstElement], float]
    ) -> tuple[SiteHealth, WorstElement]:
        pairs = ((health, element) for health in sites for element in health.extremes)
        return max(pairs, key=lambda pair: measure(pair[1]))

    def _name(self, health: SiteHealth, element: WorstElement) -> str:
        return self._naming.element(health.site.name, health.site.event, element.position)


def r_hat_text(value: float) -> str:
    return f"{value:.3f}" if value < 10 else "infinite" if value > 1e6 else number(value)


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


LEAST_STEPS = 100
# The last two fifths of the steps are compared, each by the medians of some stretches of it.
_STRETCHES = 5
_STANDARD_ERRORS = 3
# A change of the ELBO by less than this, in nats, is no matter however sure it is.
_SLIGHT = 0.5
# A noisy loss counts as level only if what it could hide is this small a share of its whole fall.
_SHARE_OF_FALL, _FIRST = 0.05, 9
UNCLEAR = "The loss is too noisy to judge"


def loss_findings(losses: np.ndarray, is_out_of_patience: bool = False) -> Iterator[Finding]:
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
    if len(losses) < LEAST_STEPS:
        text = f"It takes {LEAST_STEPS} losses to see a trend, and there are {len(losses)}."
        yield Finding("fault", "Too few steps", text, longer)
        return
    length = len(losses) // (5 * _STRETCHES)
    stretches = losses[-2 * _STRETCHES * length :].astype(float).reshape(2, _STRETCHES, length)
    medians = np.median(stretches, axis=2)
    before, last = medians.mean(axis=1)
    noise = _STANDARD_ERRORS * math.sqrt(medians.var(axis=1, ddof=1).sum() / _STRETCHES)
    least, span = max(noise, _SLIGHT), counted(_STRETCHES * length, "step")
    moved = f"Over the last {span} it was {number(abs(before - last))}"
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
    elif noise > _SLIGHT and not least < _SHARE_OF_FALL * (np.median(losses[:_FIRST]) - last):
        yield Finding(
            "caution",
            UNCLEAR,
            f"A fall of {number(least)} in {span} would not show, and the loss has not fallen by "
            "much more than that since the start. So the fit may have hardly begun.",
            "Raise the learning rate, fit for longer, or use more particles or larger batches.",
        )
    else:
        yield Finding(
            "note",
            "The loss has settled",
            f"It is about {number(last, 5)}, and over the last {span} it changed by less than "
            f"{number(least)}, the least that would show. That does not say that the guide is "
            "close to the posterior.",
        )


# No ESS says what chance would do in a large site, so there only a gross difference counts.
GROSS_R_HAT = 1.2
# A chain's sums, and the means and variances that are made of them.
_COPIES = 3


def moment_findings(posterior: Posterior, naming: Naming, budget: Budget) -> Iterator[Finding]:
    table = posterior.draws.table
    chains = table.layout.num_chains
    fits = _COPIES * chains * reduced_bytes(table.schema) <= budget.nbytes
    if not (
        table.schema.reduced and fits and chains > 1 and posterior.draws.count >= ESS_PER_CHAIN
    ):
        return
    worst, within = [], 1 - 1 / posterior.draws.count
    for name, moments in posterior.get_moments(group_by_chain=True).items():
        with np.errstate(all="ignore"):
            r_hat = np.sqrt(within + moments.mean.var(axis=0, ddof=1) / moments.var.mean(axis=0))
        limit = USUAL_R_HAT if r_hat.size <= FEW else GROSS_R_HAT
        if (r_hat > limit).any():
            position = int(np.nanargmax(r_hat))
            worst.append((r_hat.flat[position], naming.element(name, r_hat.shape, position), limit))
    if worst:
        highest, element, limit = max(worst)
        yield Finding(
            "fault",
            "The chains' means disagree",
            f"R-hat from the stored moments is {r_hat_text(highest)} at {element}, where the limit "
            f"is {limit}.",
            "Keep that site's draws in a short run, and look at their traces.",
        )

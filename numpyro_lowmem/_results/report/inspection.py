"""Reading a run for its report: every site once, and then the few elements that are plotted."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from ..._arrays.draw_array import is_draw_array
from ..._collect.collect_fields import MOMENTS, Sites
from ..._diagnostics.screening import WORST_KEPT, SiteDiagnostics, WorstElement, screen_sites
from ..._diagnostics.tiled import MIN_DRAWS, Site, find_sites
from ..._map.map_draws import delayed_bar
from ..._store.reader import DiskTable
from .. import known_errors, side_tables
from ..posterior import Coords, Dims, Posterior
from ..select import select
from ..status import RunStatus, counted, shorten, stored_sizes
from .convergence import (
    UNCLEAR,
    ConvergenceChecks,
    Remedies,
    SamplerStats,
    loss_findings,
    moment_findings,
)
from .findings import Finding, Labeller, join_words
from .funnels import FunnelCheck
from .predictive_checks import ParetoCheck, PredictiveChecks

MAX_SCALARS = 20
MAX_CHECKS = 8
_MAX_CHAINS = 8
_ALWAYS_SHOWN = 2


@dataclasses.dataclass(frozen=True)
class PlottedElement:
    """An element that gets a trace plot."""

    diagnostics: SiteDiagnostics
    element: WorstElement

    def draws(self) -> np.ndarray:
        """Read the element's draws, shaped (chain, draw)."""
        site = self.diagnostics.site
        index = np.unravel_index(self.element.position, site.event) if site.event else ()
        all_draws = slice(0, site.chains), slice(0, site.draws)
        values = site.source.read((*all_draws, *(slice(int(at), int(at) + 1) for at in index)))
        return values.reshape(site.chains, site.draws)


class Inspection:
    """Everything that a report says of a run. Bad arguments are refused before any draw is read."""

    def __init__(
        self,
        posterior: Posterior,
        status: RunStatus,
        sites: Sites,
        dims: Dims,
        coords: Coords,
        shows_observed: bool,
    ) -> None:
        self.posterior, self.status = posterior, status
        self.tables = {posterior.table_name: posterior, **posterior.siblings()}
        self.budget = posterior.draws.budget.in_force()
        self._loos = side_tables.stored_loos(self.tables)
        shapes = {loo.site: loo.pareto_k.shape[2:] for loo in self._loos}
        plates: dict[str, Sequence[str | None]] = {loo.site: loo.dims for loo in self._loos}
        for table in reversed(self.tables.values()):
            shapes |= {array.name: array.shape for array in stored_sizes(table)}
            plates |= table.plates() if table is posterior else table.facts.dims
        self.labeller = Labeller(shapes, plates, dims, coords)
        self._shows_observed = shows_observed
        self._unchecked: dict[str, str] = {}
        self._sites = self._choose_sites(sites)

    @functools.cached_property
    def site_diagnostics(self) -> list[SiteDiagnostics]:
        """The diagnostics of each site, the worst first."""
        with delayed_bar(
            sum(site.size for site in self._sites), "report", unit="element"
        ) as progress:
            found = list(screen_sites(self._sites, self.budget, progress.update))
        return sorted(found, key=lambda diag: diag.badness, reverse=True)

    @functools.cached_property
    def sampler_stats(self) -> SamplerStats | None:
        return SamplerStats.of(self.posterior) if self._has_draws else None

    @functools.cached_property
    def losses(self) -> np.ndarray | None:
        fit = self.tables.get("fit")
        return None if fit is None else fit.lazy_samples()["loss"].to_numpy().ravel()

    @functools.cached_property
    def checks(self) -> PredictiveChecks:
        return PredictiveChecks(self.posterior, self.tables, self._shows_observed)

    @functools.cached_property
    def pareto_checks(self) -> list[ParetoCheck]:
        return [ParetoCheck.of(loo, self.budget) for loo in self._loos]

    @property
    def scalars(self) -> list[PlottedElement]:
        """The scalar sites that are not constant, the worst first."""
        return [
            PlottedElement(diag, diag.worst[0])
            for diag in self.site_diagnostics
            if diag.site.size == 1 and diag.worst
        ]

    @property
    def worst_elements(self) -> list[PlottedElement]:
        """The worst element of each failing site, then their runners-up, then some that pass."""
        ranked = [
            (not (diag.fails and element.badness > 1), place, PlottedElement(diag, element))
            for diag in self.site_diagnostics
            if diag.site.size > 1
            for place, element in enumerate(diag.worst)
            if place < _ALWAYS_SHOWN or (diag.fails and element.badness > 1)
        ]
        return [plotted for *_, plotted in sorted(ranked, key=lambda x: x[:2])[:WORST_KEPT]]

    @functools.cached_property
    def shown_chains(self) -> list[int]:
        """The chains to plot. If there are too many, those with problems are preferred."""
        trouble = np.zeros(len(self.status.num_draws))
        for diag in self.site_diagnostics:
            trouble += (diag.stuck + diag.apart) / max(diag.varying, 1)
        if self.sampler_stats is not None and self.sampler_stats.divergences is not None:
            trouble += self.sampler_stats.divergences / self.posterior.draws.count
        return sorted(np.argsort(-trouble, kind="stable")[:_MAX_CHAINS].tolist())

    @property
    def undecided(self) -> str | None:
        """The headline if nothing can be judged, and otherwise `None`."""
        if self.posterior.is_fit:
            is_unclear = any(finding.title == UNCLEAR for finding in self._loss_findings)
            return "Too early to tell" if is_unclear else None
        if any(diag.varying for diag in self.site_diagnostics) and not self._is_warmup:
            return None
        return "Too early to tell" if self._is_early else "No verdict"

    def findings(self) -> Iterator[Finding]:
        if self._is_warmup and self._has_draws:
            text = "The sampler was still adapting, so they are shown below, and not judged."
            yield Finding("note", "These are the draws of a warmup", text)
            return
        if self.posterior.is_fit:
            yield from self._loss_findings
        elif not self.posterior.is_sampled:
            text = (
                "These are predictions, and no chains. Ask for the report of the run behind them."
            )
            yield Finding("note", "Nothing to converge", text)
        elif not self._has_draws:
            yield self._too_short()
        if wrong := known_errors.describe_note(
            self.posterior.info.get(known_errors.MISCONSTRAINED)
        ):
            yield Finding("fault", "Wrong draws", f"Here {wrong}")
        remedies, latents = Remedies.of(self.posterior), self.posterior.facts.latents or ()
        if self.sampler_stats is not None:  # they are the likely cause of what follows
            yield from self.sampler_stats.faults(remedies)
        if self.site_diagnostics:
            diverging = self.sampler_stats.fields.get("diverging") if self.sampler_stats else None
            yield from FunnelCheck(
                self.site_diagnostics, self.posterior.facts.latents, diverging, self.budget
            ).findings(self.labeller, remedies)
            yield from ConvergenceChecks(
                self.site_diagnostics, self.labeller, latents, remedies
            ).findings()
        if self.sampler_stats is not None:
            yield from self.sampler_stats.remarks(self.posterior.draws.count, remedies)
            yield from moment_findings(self.posterior, self.labeller, self.budget)
            yield from self._unchecked_findings()
        for check in self.pareto_checks:
            yield from check.findings(self.labeller)
        if not self.status.is_complete and (self._has_draws or self.posterior.is_fit):
            yield self._unfinished()

    @functools.cached_property
    def _loss_findings(self) -> list[Finding]:
        is_stopped = self.posterior.stopped_early
        return [] if self.losses is None else list(loss_findings(self.losses, is_stopped))

    @property
    def _has_draws(self) -> bool:
        return self.posterior.is_sampled and self.posterior.draws.count >= MIN_DRAWS

    @property
    def _is_early(self) -> bool:
        is_begun = self._has_draws or self.status.is_complete
        return self._is_warmup or (self.posterior.is_sampled and not is_begun)

    @property
    def _is_warmup(self) -> bool:
        return self.posterior.table_name == "warmup"

    def _choose_sites(self, asked: Sites) -> list[Site]:
        """Return the sites that have draws of real numbers, and note the others as unchecked."""
        if not self._has_draws:
            return []
        posterior = self.posterior if asked is None else select(self.posterior, asked, None, None)
        facts, draws = posterior.facts, posterior.lazy_samples()
        self._unchecked = {
            **dict.fromkeys(facts.absent_latents, "not in these draws"),
            **dict.fromkeys(posterior.moment_sites, f"kept only as {MOMENTS}"),
            **dict.fromkeys(
                posterior.unreadable_sites, "recomputed from the model, which was not given"
            ),
        }
        if asked is None:  # reading one by element would first put it all on a disk
            recomputed = [name for name in facts.recomputed if name not in self._unchecked]
            self._unchecked |= dict.fromkeys(
                recomputed, "recomputed, and checked only if sites= names it"
            )
        if isinstance(draws, Mapping):
            for name, own in draws.items():
                if any(x.dtype.kind == "c" for x in jax.tree.leaves(own, is_leaf=is_draw_array)):
                    self._unchecked[name] = "complex"
            draws = {name: own for name, own in draws.items() if name not in self._unchecked}
        return [site for site in find_sites(draws) if site.size]

    def _unchecked_findings(self) -> Iterator[Finding]:
        """Report the unchecked sites. Deterministic ones follow from the latents, so get a note."""
        if not self._unchecked:
            return
        by_cause: dict[str, list[str]] = {}
        for name, cause in self._unchecked.items():
            by_cause.setdefault(cause, []).append(shorten(name))
        causes = "; ".join(f"{join_words(names)} ({cause})" for cause, names in by_cause.items())
        latents = self.posterior.facts.latents
        is_latent = latents is None or any(name in latents for name in self._unchecked)
        text = f"The verdict does not cover {causes}."
        yield Finding("caution" if is_latent else "note", "Sites that were not checked", text)

    def _too_short(self) -> Finding:
        count, table = self.posterior.draws.count, self.posterior.draws.table
        text = f"Every chain has {counted(count, 'draw')}, and diagnostics need {MIN_DRAWS}."
        if not self._is_early:
            return Finding("fault", "Too few draws", text, "Draw more.")
        if isinstance(table, DiskTable) and (schedule := self.posterior.info.get("schedule")):
            step = min(header.notes.get("step", 0) for header in table.headers)
            warmup = schedule["warmup_steps"]
            text += f" The slowest has taken {min(step, warmup):,} of {warmup:,} steps of warmup."
        return Finding("note", "No draws to judge yet", text, self._resume_advice)

    def _unfinished(self) -> Finding:
        done, total = self.posterior.draws.count, self.status.total_draws
        unit = "steps" if self.posterior.is_fit else "draws of each chain"
        text = f"This page covers the first {done:,} of {total:,} {unit}."
        return Finding("note", f"The run is {self.status.state}", text, self._resume_advice)

    @property
    def _resume_advice(self) -> str:
        if self.status.is_being_written:
            return "Make the report again later."
        resume = 'Unless it was stopped on purpose, run the script again with if_exists="resume".'
        return resume if self.status.store else ""

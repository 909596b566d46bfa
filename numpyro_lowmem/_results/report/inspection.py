"""Reading a run for its report: every site once, and then the few elements that are drawn."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..._arrays.draw_array import is_lazy
from ..._collect.collect_fields import MOMENTS, Sites
from ..._diagnostics.screening import WORST_KEPT, SiteHealth, WorstElement, examine
from ..._diagnostics.tiled import LEAST_DRAWS, Site, find_sites
from ..._map.map_draws import bar
from ..._store.reader import DiskTable
from .. import known_errors, side_tables
from ..posterior import Posterior
from ..select import select
from ..status import RunStatus, counted, held_arrays
from .convergence import UNCLEAR, Convergence, SamplerRecord, loss_findings, moment_findings
from .findings import Finding, Naming, Remedies, phrase, short
from .predictive_checks import Checks, ParetoCheck

MOST_SCALARS = 20
MOST_CHECKS = 8
_MOST_CHAINS = 8
_SHOWN_ANYWAY = 2


@dataclasses.dataclass(frozen=True)
class Pictured:
    """An element that gets a trace plot."""

    health: SiteHealth
    element: WorstElement

    def draws(self) -> np.ndarray:
        """Shaped (chain, draw)."""
        site = self.health.site
        index = np.unravel_index(self.element.position, site.event) if site.event else ()
        front = slice(0, site.chains), slice(0, site.draws)
        values = site.source.read((*front, *(slice(int(at), int(at) + 1) for at in index)))
        return values.reshape(site.chains, site.draws)


class Inspection:
    """All that a report says of a run. Bad arguments are refused before any draw is read."""

    def __init__(
        self,
        posterior: Posterior,
        standing: RunStatus,
        sites: Sites,
        dims: Mapping[str, Sequence[str]],
        coords: Mapping[str, Any],
        shows_observed: bool,
    ) -> None:
        self.posterior, self.standing = posterior, standing
        self.tables = {posterior.table_name: posterior, **posterior.siblings()}
        self.budget = posterior.draws.budget.in_force()
        self.is_sampled = posterior.is_sampled
        self._loos = side_tables.kept_in(self.tables)
        shapes = {loo.site: loo.pareto_k.shape[2:] for loo in self._loos}
        plates: dict[str, Any] = {loo.site: loo.dims for loo in self._loos}
        for table in reversed(self.tables.values()):
            shapes |= {array.name: array.shape for array in held_arrays(table)}
            plates |= table.plates() if table is posterior else table.facts.dims
        self.naming = Naming(shapes, plates, dims, coords)
        self._shows_observed = shows_observed
        self._unchecked: dict[str, str] = {}
        self._sites = self._choose(sites)

    @functools.cached_property
    def healths(self) -> list[SiteHealth]:
        """The worst first."""
        with bar(sum(site.size for site in self._sites), "report", unit="element") as shown:
            found = list(examine(self._sites, self.budget, shown.update))
        return sorted(found, key=lambda health: health.badness, reverse=True)

    @functools.cached_property
    def record(self) -> SamplerRecord | None:
        return SamplerRecord.of(self.posterior) if self._has_draws else None

    @functools.cached_property
    def losses(self) -> np.ndarray | None:
        fit = self.tables.get("fit")
        return None if fit is None else fit.lazy_samples()["loss"].to_numpy().ravel()

    @functools.cached_property
    def checks(self) -> Checks:
        return Checks(self.posterior, self.tables, self._shows_observed)

    @functools.cached_property
    def paretos(self) -> list[ParetoCheck]:
        return [ParetoCheck.of(loo, self.budget) for loo in self._loos]

    @property
    def scalars(self) -> list[Pictured]:
        """All that are not constant, the worst first."""
        return [Pictured(h, h.worst[0]) for h in self.healths if h.site.size == 1 and h.worst]

    @property
    def worst_elements(self) -> list[Pictured]:
        """The worst of each site that fails, then their runners-up, and then some that pass."""
        ranked = [
            (not (health.fails and element.badness > 1), place, Pictured(health, element))
            for health in self.healths
            if health.site.size > 1
            for place, element in enumerate(health.worst)
            if place < _SHOWN_ANYWAY or (health.fails and element.badness > 1)
        ]
        return [pictured for *_, pictured in sorted(ranked, key=lambda x: x[:2])[:WORST_KEPT]]

    @functools.cached_property
    def shown_chains(self) -> list[int]:
        """As many as a plot has room for. Those in trouble come first."""
        trouble = np.zeros(len(self.standing.num_draws))
        for health in self.healths:
            trouble += (health.still + health.apart) / max(health.varying, 1)
        if self.record is not None and self.record.divergences is not None:
            trouble += self.record.divergences / self.posterior.draws.count
        return sorted(np.argsort(-trouble, kind="stable")[:_MOST_CHAINS].tolist())

    @property
    def undecided(self) -> str | None:
        """The headline for a run that gives nothing to judge it by."""
        if self.posterior.is_fit:
            is_unclear = any(finding.title == UNCLEAR for finding in self._loss_findings)
            return "Too early to tell" if is_unclear else None
        if any(health.varying for health in self.healths) and not self._is_warmup:
            return None
        return "Too early to tell" if self._is_early else "No verdict"

    def findings(self) -> Iterator[Finding]:
        if self._is_warmup and self._has_draws:
            text = "The sampler was still adapting, so they are shown below, and not judged."
            yield Finding("note", "These are the draws of a warmup", text)
            return
        if self.posterior.is_fit:
            yield from self._loss_findings
        elif not self.is_sampled:
            text = (
                "These are predictions, and no chains. Ask for the report of the run behind them."
            )
            yield Finding("note", "Nothing to converge", text)
        elif not self._has_draws:
            yield self._too_short()
        if wrong := known_errors.in_words(self.posterior.info.get(known_errors.KEY)):
            yield Finding("fault", "Wrong draws", f"Here {wrong}")
        remedies, latents = Remedies.of(self.posterior), self.posterior.facts.latents or ()
        if self.record is not None:  # they are the likely cause of what follows
            yield from self.record.faults(remedies)
        if self.healths:
            yield from Convergence(self.healths, self.naming, latents, remedies).findings()
        if self.record is not None:
            yield from self.record.remarks(self.posterior.draws.count, remedies)
            yield from moment_findings(self.posterior, self.naming, self.budget)
            yield from self._left_out()
        for check in self.paretos:
            yield from check.findings(self.naming)
        if not self.standing.is_complete and (self._has_draws or self.posterior.is_fit):
            yield self._unfinished()

    @functools.cached_property
    def _loss_findings(self) -> list[Finding]:
        is_stopped = self.posterior.total_draws < self.posterior.draws.table.layout.num_draws
        return [] if self.losses is None else list(loss_findings(self.losses, is_stopped))

    @property
    def _has_draws(self) -> bool:
        return self.is_sampled and self.posterior.draws.count >= LEAST_DRAWS

    @property
    def _is_early(self) -> bool:
        is_begun = self._has_draws or self.standing.is_complete
        return self._is_warmup or (self.is_sampled and not is_begun)

    @property
    def _is_warmup(self) -> bool:
        return self.posterior.table_name == "warmup"

    def _choose(self, asked: Sites) -> list[Site]:
        """The sites that have draws of real numbers. The others are noted as unchecked."""
        if not self._has_draws:
            return []
        posterior = self.posterior if asked is None else select(self.posterior, asked, None, None)
        facts, draws = posterior.facts, posterior.lazy_samples()
        reduced = (field.name for field in posterior.draws.table.schema.reduced.values())
        self._unchecked = {
            **dict.fromkeys(facts.absent_latents, "not in these draws"),
            **dict.fromkeys(reduced, f"kept only as {MOMENTS}"),
            **dict.fromkeys(posterior.unread, "recomputed from the model, which was not given"),
        }
        if asked is None:  # reading one by element would first put it all on a disk
            recomputed = [name for name in facts.recomputed if name not in self._unchecked]
            self._unchecked |= dict.fromkeys(
                recomputed, "recomputed, and checked only if sites= names it"
            )
        if isinstance(draws, Mapping):
            for name, own in draws.items():
                if any(x.dtype.kind == "c" for x in jax.tree.leaves(own, is_leaf=is_lazy)):
                    self._unchecked[name] = "complex"
            draws = {name: own for name, own in draws.items() if name not in self._unchecked}
        return [site for site in find_sites(draws) if site.size]

    def _left_out(self) -> Iterator[Finding]:
        """A deterministic site follows from the latents, so it is only worth a note."""
        if not self._unchecked:
            return
        by_cause: dict[str, list[str]] = {}
        for name, cause in self._unchecked.items():
            by_cause.setdefault(cause, []).append(short(name))
        causes = "; ".join(f"{phrase(names)} ({cause})" for cause, names in by_cause.items())
        latents = self.posterior.facts.latents
        is_latent = latents is None or any(name in latents for name in self._unchecked)
        text = f"The verdict does not cover {causes}."
        yield Finding("caution" if is_latent else "note", "Sites that were not checked", text)

    def _too_short(self) -> Finding:
        count, table = self.posterior.draws.count, self.posterior.draws.table
        text = f"Every chain has {counted(count, 'draw')}, and diagnostics need {LEAST_DRAWS}."
        if not self._is_early:
            return Finding("fault", "Too few draws", text, "Draw more.")
        if isinstance(table, DiskTable) and (schedule := self.posterior.info.get("schedule")):
            step = min(header.notes.get("step", 0) for header in table.headers)
            warmup = schedule["warmup_steps"]
            text += f" The slowest has taken {min(step, warmup):,} of {warmup:,} steps of warmup."
        return Finding("note", "No draws to judge yet", text, self._how_to_go_on)

    def _unfinished(self) -> Finding:
        done, total = self.posterior.draws.count, self.standing.total_draws
        unit = "steps" if self.posterior.is_fit else "draws of each chain"
        text = f"This page covers the first {done:,} of {total:,} {unit}."
        return Finding("note", f"The run is {self.standing.state}", text, self._how_to_go_on)

    @property
    def _how_to_go_on(self) -> str:
        if self.standing.is_being_written:
            return "Make the report again later."
        resume = 'Unless it was stopped on purpose, run the script again with if_exists="resume".'
        return resume if self.standing.store else ""

"""A table of draws, read the way that `MCMC`'s methods read. `Run` and `LowMemMCMC` share it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .._collect.moments import Moments, read_moments
from .._collect.rules import DROP, MOMENTS
from .._diagnostics.table import print_summary
from .._runtime.messages import listing
from .._runtime.options import current_options
from .._runtime.sizes import MiB
from .._store.disk import DiskTable
from .._store.draw_array import is_lazy
from .._store.host import HostTable
from .._store.protocol import Layout
from .._store.reading import Draws
from .._store.schema import Schema


@dataclasses.dataclass(frozen=True)
class RunFacts:
    """What a reader must know about a run and cannot see from its arrays. It is plain data."""

    sample_field: str | None = None
    """The key of the sites in the table's tree. `None` if the tree holds nothing else."""
    latents: list[str] | None = None
    """The sites that the kernel samples, where it keeps them by name."""
    absent: dict[str, str] = dataclasses.field(default_factory=dict)
    """The sites without draws, and why: "drop", "moments" or "extra_fields"."""
    dims: dict[str, list[str | None]] = dataclasses.field(default_factory=dict)
    """The plate of each axis of a site."""

    @classmethod
    def of(
        cls, sample_field: str, position: Any, actions: dict[str, str], removed: Sequence[str]
    ) -> "RunFacts":
        absent = {
            name: "extra_fields" if f"{sample_field}.{name}" in removed else action
            for name, action in actions.items()
            if action in (DROP, MOMENTS)
        }
        return cls(
            sample_field, list(map(str, position)) if isinstance(position, dict) else None, absent
        )


@dataclasses.dataclass(frozen=True)
class Posterior:
    """The draws that every chain had at one moment."""

    draws: Draws
    facts: RunFacts
    as_numpy: bool = False

    @classmethod
    def empty(cls, schema: Schema, facts: RunFacts) -> "Posterior":
        return cls(Draws(HostTable(schema, Layout(1, 0, 1)), MiB), facts)

    @property
    def path(self) -> Path | None:
        table = self.draws.table
        return table.location.path if isinstance(table, DiskTable) else None

    def in_numpy(self) -> "Posterior":
        return dataclasses.replace(self, as_numpy=True)

    def states(self) -> Any:
        """Sites and extra fields together, by chain, as stock keeps them."""
        return self._delivered(self.draws.tree(True))

    def get_samples(self, group_by_chain: bool) -> Any:
        return self._delivered(self.draws.tree(group_by_chain, self._sites))

    def get_extra_fields(self, group_by_chain: bool) -> dict[str, Any]:
        return self._delivered(self.draws.tree(group_by_chain, self._extras))

    def get_moments(self, group_by_chain: bool) -> dict[str, Moments]:
        return read_moments(self.draws.table, group_by_chain)

    def lazy_samples(self, exclude_deterministic: bool = False) -> Any:
        """The sites by chain, with nothing loaded."""
        sites, latents = self.draws.lazy_tree(True, self._sites), self.facts.latents
        if exclude_deterministic and isinstance(sites, dict) and latents is not None:
            return {name: draws for name, draws in sites.items() if str(name) in latents}
        return sites

    def print_summary(
        self, prob: float, exclude_deterministic: bool, rank_normalized: bool, max_rows: int | None
    ) -> None:
        budget = current_options().memory_budget or self.draws.budget
        sites = self.lazy_samples(exclude_deterministic)
        print_summary(
            sites, prob, rank_normalized=rank_normalized, max_rows=max_rows, memory_budget=budget
        )
        if summed := [name for name, why in self.facts.absent.items() if why == MOMENTS]:
            print(f"Kept only as moments (see get_moments): {listing(summed)}")
        diverging = self.draws.lazy_tree(True, self._extras).get("diverging")
        if is_lazy(diverging):
            print(f"Number of divergences: {diverging.sum()}")

    def _sites(self, skeleton: Any) -> Any:
        return skeleton if self.facts.sample_field is None else skeleton[self.facts.sample_field]

    def _extras(self, skeleton: Any) -> dict[str, Any]:
        if self.facts.sample_field is None:
            return {}
        return {name: part for name, part in skeleton.items() if name != self.facts.sample_field}

    def _delivered(self, tree: Any) -> Any:
        if not self.as_numpy:
            return tree
        return jax.tree.map(lambda x: x if is_lazy(x) else np.asarray(x), tree, is_leaf=is_lazy)

"""A table of draws, read the way that `MCMC`'s methods read. `Run` and `LowMemMCMC` share it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._arrays.draw_array import DrawArray, is_lazy
from .._arrays.origin import Origin, remember
from .._arrays.tiles import Source
from .._collect.moments import Moments, read_moments
from .._collect.rules import DROP, MOMENTS
from .._diagnostics.sites import LEAST_DRAWS
from .._diagnostics.table import print_summary
from .._job.recognising import stored_arguments
from .._map.samples import Samples
from .._pickles import stable
from .._runtime.budget import Budget
from .._runtime.devices import as_host_array
from .._runtime.hardware import computing_on, host_device
from .._runtime.messages import listing
from .._runtime.sizes import MiB
from .._runtime.types import Position, PyTree
from .._store import reading
from .._store.catalog import Catalog
from .._store.disk import DiskTable
from .._store.host import HostTable
from .._store.location import Address, Location
from .._store.protocol import Layout
from .._store.reading import Draws, to_numpy
from .._store.schema import Schema
from .computed import ComputedSource
from .model_call import ModelCall


@stable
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
    recomputed: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """The shape and dtype of each site that is rebuilt from the latents."""

    @property
    def absent_latents(self) -> dict[str, str]:
        return {name: why for name, why in self.absent.items() if name in (self.latents or ())}

    @classmethod
    def stored(cls, table: DiskTable) -> "RunFacts":
        """Those in a table's manifest. A later release may have added others."""
        facts, known = table.manifest.info.get("facts", {}), dataclasses.fields(cls)
        return cls(**{field.name: facts[field.name] for field in known if field.name in facts})

    @classmethod
    def of(
        cls,
        *,
        sample_field: str,
        position: Position,
        actions: dict[str, str],
        removed: Sequence[str],
        recomputed: dict[str, dict[str, Any]],
    ) -> "RunFacts":
        absent = {
            name: "extra_fields" if f"{sample_field}.{name}" in removed else action
            for name, action in actions.items()
            if action in (DROP, MOMENTS)
        }
        latents = list(map(str, position)) if isinstance(position, dict) else None
        return cls(sample_field, latents, absent, recomputed=recomputed)


@stable
@dataclasses.dataclass(frozen=True)
class Posterior:
    """A run's draws as every chain had them at one moment, with what it takes to read them."""

    draws: Draws
    facts: RunFacts
    call: ModelCall | None = None
    table_name: str = "draws"
    as_numpy: bool = False

    def __post_init__(self) -> None:
        if self.call is not None and self.facts.recomputed:
            latents = self.lazy_samples(exclude_deterministic=True)
            self.call.trace_deterministic(Samples(latents, (0, 0), None))

    @classmethod
    def empty(cls, schema: Schema, facts: RunFacts) -> "Posterior":
        return cls(Draws(HostTable(schema, Layout(1, 0, 1)), Budget(MiB, "default")), facts)

    @property
    def path(self) -> Address | None:
        table = self.draws.table
        return table.location.path if isinstance(table, DiskTable) else None

    @classmethod
    def stored(
        cls, location: Location, name: str, budget: Budget, call: ModelCall | None
    ) -> "Posterior":
        table = DiskTable(location, name)
        return cls(Draws(table, budget), RunFacts.stored(table), call, name)

    def siblings(self) -> dict[str, "Posterior"]:
        """The other tables in the same store."""
        table = self.draws.table
        if not isinstance(table, DiskTable):
            return {}
        names = (name for name in Catalog.require(table.location).tables if name != table.name)
        return {n: Posterior.stored(table.location, n, self.draws.budget, self.call) for n in names}

    def in_numpy(self) -> "Posterior":
        return dataclasses.replace(self, as_numpy=True)

    def states(self) -> Any:
        """Sites and extra fields together, by chain, as stock keeps them."""
        return {self.facts.sample_field: self.get_samples(True), **self.get_extra_fields(True)}

    def get_samples(self, group_by_chain: bool) -> Any:
        sites = self._tree(group_by_chain, self._sites)
        if self.facts.recomputed:
            sites = dict(sorted({**sites, **self._recomputed(group_by_chain, load=True)}.items()))
        return remember(self._delivered(sites), self._origin)

    def to_numpy(self, group_by_chain: bool) -> Any:
        return remember(to_numpy(self.get_samples(group_by_chain)), self._origin)

    def get_extra_fields(self, group_by_chain: bool) -> dict[str, Any]:
        return self._delivered(self._tree(group_by_chain, self._extras))

    def get_moments(self, group_by_chain: bool) -> dict[str, Moments]:
        return read_moments(self.draws.table, group_by_chain)

    def lazy_samples(self, exclude_deterministic: bool = False) -> Any:
        """The sites by chain, with nothing loaded."""
        sites, latents = self.draws.lazy_tree(True, self._sites), self.facts.latents
        if exclude_deterministic and isinstance(sites, dict) and latents is not None:
            sites = {name: draws for name, draws in sites.items() if str(name) in latents}
        elif self.facts.recomputed:
            sites = dict(sorted({**sites, **self._recomputed(True, load=False)}.items()))
        return remember(sites, self._origin)

    def lazy_extra_fields(self) -> dict[str, Any]:
        return self.draws.lazy_tree(True, self._extras)

    def print_summary(
        self, prob: float, exclude_deterministic: bool, rank_normalized: bool, max_rows: int | None
    ) -> None:
        if self.draws.count < LEAST_DRAWS:
            raise ValueError(
                f"A summary needs {LEAST_DRAWS} draws in every chain, and there are "
                f"{self.draws.count} so far. `numpyro-lowmem info` shows a stored run's progress."
            )
        budget = self.draws.budget.in_force().nbytes
        sites = self.lazy_samples(exclude_deterministic)
        unread = [] if self.call or exclude_deterministic else list(self.facts.recomputed)
        if unread:
            sites = {name: draws for name, draws in sites.items() if name not in unread}
        print_summary(
            sites, prob, rank_normalized=rank_normalized, max_rows=max_rows, memory_budget=budget
        )
        if unread:
            print(f"Not stored; to recompute them, give open_run the model: {listing(unread)}")
        if summed := [name for name, why in self.facts.absent.items() if why == MOMENTS]:
            print(f"Kept only as moments (see get_moments): {listing(summed)}")
        diverging = self.lazy_extra_fields().get("diverging")
        if isinstance(diverging, DrawArray):
            print(f"Number of divergences: {diverging.sum()}")

    @functools.cached_property
    def _origin(self) -> Origin:
        table, facts = self.draws.table, self.facts
        stored = table.manifest if isinstance(table, DiskTable) else None
        return Origin(
            table.layout.num_chains,
            self.draws.count,
            facts.dims,
            facts.absent_latents,
            facts.latents or (),
            self.call.data if self.call else stored_arguments(stored.info if stored else {}),
            stored.id if stored else None,
        )

    @functools.cached_property
    def _computed(self) -> dict[str, Source]:
        latents = self.lazy_samples(exclude_deterministic=True)
        front = self.draws.table.layout.num_chains, self.draws.count
        trace = None if self.call is None else self.call.trace_deterministic
        return {
            name: ComputedSource(
                name,
                jax.ShapeDtypeStruct(row["shape"], row["dtype"]),
                latents,
                front,
                trace,
                self.draws.budget,
                None if self.call is None else self.call.device,
            )
            for name, row in self.facts.recomputed.items()
        }

    def _recomputed(self, group_by_chain: bool, load: bool) -> dict[str, Any]:
        """As for stored sites, the small ones are loaded and the large ones left lazy."""
        sites: dict[str, Any] = {}
        room = self.draws.budget.loaded_computed_sites if load and self.call is not None else 0
        for name, source in self._computed.items():
            sites[name] = lazy = DrawArray(source, not group_by_chain, self.draws.budget)
            if lazy.nbytes < min(reading.LOADED_SITE_BYTES, room):
                sites[name], room = as_host_array(lazy.to_numpy()), room - lazy.nbytes
        return sites

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _tree(self, group_by_chain: bool, part: Callable[[Any], Any]) -> Any:
        # NumPy arrays never go to an accelerator, so none needs to be a `DrawArray` for that.
        with computing_on(host_device() if self.as_numpy else None):
            return self.draws.tree(group_by_chain, part)

    def _sites(self, skeleton: Any) -> Any:
        return skeleton if self.facts.sample_field is None else skeleton[self.facts.sample_field]

    def _extras(self, skeleton: Any) -> dict[str, Any]:
        if self.facts.sample_field is None:
            return {}
        return {name: part for name, part in skeleton.items() if name != self.facts.sample_field}

    def _delivered(self, tree: PyTree) -> Any:
        if not self.as_numpy:
            return tree
        return jax.tree.map(lambda x: x if is_lazy(x) else np.asarray(x), tree, is_leaf=is_lazy)

"""`Posterior`: a table of draws with its run's metadata, behind both `Run` and `LowMemMCMC`."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import numpyro
from numpy.typing import ArrayLike

from .._arrays.draw_array import DrawArray, is_draw_array
from .._arrays.origin import Origin, record_origin
from .._arrays.sources import Source
from .._collect.collect_fields import DROP, MOMENTS, Sites, name_lazy_leaves, pruned
from .._collect.moments import Moments, read_moments
from .._diagnostics.printing import print_table
from .._diagnostics.summary import Quantiles, Summarizer
from .._diagnostics.tiled import MIN_DRAWS, Site, find_sites
from .._fingerprint.compare import info_for_copy, stored_arguments
from .._map.function import Samples
from .._pickles import stable
from .._runtime.budget import Budget
from .._runtime.devices import as_host_array, computing_on, host_device
from .._runtime.messages import format_names
from .._runtime.options import MiB
from .._runtime.timing import Timing
from .._runtime.types import Array, Json, Position, PyTree
from .._store import host
from .._store.backends import Address
from .._store.host import Draws, HostTable, to_numpy
from .._store.location import Location
from .._store.manifest import Catalog
from .._store.reader import DiskTable
from .._store.schema import Field, Layout, Readable, Schema, storable
from .._store.target import is_prior_check
from .._tracing.model_trace import plate_dims, trace_at_fixed_point
from . import known_errors
from .recompute import ComputedSource, ModelCall
from .views import Sums, ViewTable

Coords = Mapping[str, Any]
"""Labels by dimension: for each a list, an array, or an index of pandas or xarray."""
Dims = Mapping[str, Sequence[str]]
"""The user's names for the axes of each site."""
Plates = Mapping[str, Sequence[str | None]]
"""The plate of each axis of each site, or `None` for an axis that has none."""
Chunks = int | str | Mapping[str, int | str | None] | None
"""The size of Dask's chunks, as xarray takes it."""
DrawsBySite = Mapping[str, ArrayLike | DrawArray]


@stable
@dataclasses.dataclass(frozen=True)
class RunFacts:
    """A run's metadata that its arrays do not show. It is plain data, kept in the manifest."""

    sample_field: str | None = None
    """The key of the sites in the table's tree. `None` if the tree holds nothing else."""
    latents: list[str] | None = None
    """The sites that the kernel samples, where it keeps them by name."""
    absent: dict[str, str] = dataclasses.field(default_factory=dict)
    """The sites without draws, by cause: "drop", "moments", "extra_fields", "select" or "map"."""
    dims: dict[str, list[str | None]] = dataclasses.field(default_factory=dict)
    """The plate of each axis of a site."""
    recomputed: dict[str, Json] = dataclasses.field(default_factory=dict)
    """The shape and dtype of each site that is rebuilt from the latents."""
    unasked: Sequence[str] = ()
    """The extra fields that are kept only for `to_datatree`."""
    max_tree_depth: int | None = None
    data: list[str] | None = None
    """Digests of the model's arguments, for draws that are made from a run's."""
    numpyro_version: str | None = None
    """The version that began the run."""
    in_float64: bool = False
    """Whether the chains were computed in float64, though the process and the draws were not."""
    inherited_divergences: int = 0
    """The divergences of the run that these draws derive from, if they have no record of them."""
    kernels: Sequence[str] = ()
    """The class names, NumPyro's or ours, of its kernel and of the kernels inside that."""
    model_digest: str | None = None
    """A hash of the model's code and data when it was sampled."""
    converged_at: int | None = None
    """The draws per chain at which `until_converged` ended the run, or `patience` a fit."""
    observed: Sequence[str] = ()
    """The sites that the model observed, wholly or in part, where its fingerprint says so."""
    categories: dict[str, list[str]] | None = None
    """For each argument that the model got as codes, their labels in order."""

    def total_draws(self, table: Readable) -> int:
        """Return the target number of draws per chain. A converged run needs no more."""
        has_converged = set(table.counts) == {self.converged_at}
        return table.counts[0] if has_converged else table.layout.num_draws

    def prune(self, skeleton: PyTree, kept: Collection[int]) -> PyTree:
        """Keep only these fields of a skeleton. The key of the sites stays, even with none."""
        skeleton = pruned(skeleton, kept)
        return skeleton if self.sample_field is None else {self.sample_field: {}} | skeleton

    @property
    def absent_latents(self) -> dict[str, str]:
        """The absent sites that are latents, or all of them if the latents are not known."""
        return {
            n: why for n, why in self.absent.items() if self.latents is None or n in self.latents
        }

    @classmethod
    def stored(cls, table: DiskTable) -> "RunFacts":
        """Read the facts in a table's manifest, ignoring any that a later release has added."""
        facts, known = table.manifest.info.get("facts", {}), dataclasses.fields(cls)
        given = {field.name: facts[field.name] for field in known if field.name in facts}
        fingerprint = table.manifest.info.get("fingerprint", {})
        given["observed"] = given.get("observed") or _observed_sites(fingerprint)
        settings = fingerprint.get("settings", {})
        if not given.get("kernels") and "kernel" in settings:  # up to 0.2.0 it is only there
            given["kernels"] = [settings["kernel"]]
        return dataclasses.replace(cls(**given), numpyro_version=table.manifest.library_version)

    @classmethod
    def of(
        cls,
        *,
        sample_field: str,
        position: Position,
        actions: dict[str, str],
        removed: Sequence[str],
        recomputed: dict[str, Json],
        unasked: Sequence[str],
        max_tree_depth: int | None,
        kernels: Sequence[str],
        model_digest: str,
    ) -> "RunFacts":
        """Build the facts of an MCMC run that is about to begin."""
        absent = {
            name: "extra_fields" if f"{sample_field}.{name}" in removed else action
            for name, action in actions.items()
            if action in (DROP, MOMENTS)
        }
        latents = list(map(str, position)) if isinstance(position, dict) else None
        return cls(
            sample_field=sample_field,
            latents=latents,
            absent=absent,
            recomputed=recomputed,
            unasked=unasked,
            max_tree_depth=max_tree_depth,
            kernels=kernels,
            model_digest=model_digest,
            numpyro_version=numpyro.__version__,
        )


@stable
@dataclasses.dataclass(frozen=True)
class Posterior:
    """A snapshot of the draws that every chain has, with the metadata and model to read them."""

    draws: Draws
    facts: RunFacts
    call: ModelCall | None = None
    table_name: str = "draws"
    as_numpy: bool = False
    store: Location | None = None
    """The named store that its table's segment belongs to."""
    selected_from: Location | None = None
    """For a selection or a join: a named store's segment that was fitted to the same data."""

    def __post_init__(self) -> None:
        if self.call is not None and self.facts.recomputed:
            latents = self.lazy_samples(exclude_deterministic=True)
            self.call.trace_deterministic(Samples(latents, (0, 0), self.origin))

    @classmethod
    def empty(cls, schema: Schema, facts: RunFacts) -> "Posterior":
        return cls(Draws(HostTable(schema, Layout(1, 0, 1)), Budget(MiB, "default")), facts)

    @classmethod
    def stored(
        cls,
        location: Location,
        name: str,
        budget: Budget,
        call: ModelCall | None,
        store: Location | None,
    ) -> "Posterior":
        """Open the table `name` of the segment at `location`."""
        table = DiskTable(location, name)
        return cls(Draws(table, budget), RunFacts.stored(table), call, name, store=store)

    @property
    def path(self) -> Address | None:
        table = self.draws.table
        return table.location.path if isinstance(table, DiskTable) else None

    @property
    def segment(self) -> Location | None:
        """The segment of a named store that has its draws, or some of them."""
        table = self.draws.table
        if isinstance(table, DiskTable) and table.temporary is None:
            return table.location
        return self.selected_from

    @property
    def is_fit(self) -> bool:
        """Whether its draws are the losses of a fit."""
        return self.table_name == "fit"

    @property
    def is_sampled(self) -> bool:
        """Whether its draws are chains, and not predictions or losses."""
        return self.table_name in ("draws", "warmup")

    @property
    def num_chains(self) -> int:
        return self.draws.table.layout.num_chains

    @property
    def stopped_early(self) -> bool:
        """Whether `until_converged` or `patience` ended the run before all its draws."""
        return self.total_draws < self.draws.table.layout.num_draws

    @property
    def moment_sites(self) -> list[str]:
        """The sites that are kept only as moments."""
        return [field.name for field in self.draws.table.schema.reduced.values()]

    @property
    def total_draws(self) -> int:
        """The target number of draws per chain."""
        return self.facts.total_draws(self.draws.table)

    @property
    def timing(self) -> Timing | None:
        known = self.info.get("timing") or {}
        try:
            return Timing(**{f.name: known[f.name] for f in dataclasses.fields(Timing)})
        except (KeyError, TypeError):
            return None

    @property
    def unreadable_sites(self) -> list[str]:
        """The recomputed sites that cannot be read, because the model was not given."""
        return [] if self.call else list(self.facts.recomputed)

    @functools.cached_property
    def origin(self) -> Origin:
        table, facts = self.draws.table, self.facts
        return Origin(
            table.layout.num_chains,
            self.draws.count,
            facts.dims,
            facts.absent_latents,
            facts.latents or (),
            self.call.data if self.call else facts.data or stored_arguments(self.info),
            table.manifest.id if isinstance(table, DiskTable) else None,
            table.part_of if isinstance(table, ViewTable) else None,
            facts.in_float64,
            facts.categories or {},
        )

    @property
    def info(self) -> Json:
        """The `info` of its manifest, which is empty for draws in memory."""
        table = self.draws.table
        if isinstance(table, DiskTable):
            return table.manifest.info
        return table.info if isinstance(table, ViewTable) else {}

    def sibling_locations(self) -> dict[str, Location]:
        """Return the segment of each other table that belongs to this run, by name."""
        table = self.draws.table
        if not isinstance(table, DiskTable):
            return {}
        found = dict.fromkeys(Catalog.require(table.location).tables, table.location)
        if (
            self.store is not None
        ):  # a prior check is kept in the first segment, and belongs to no one fit
            for name in filter(is_prior_check, Catalog.require(self.store).tables):
                found.setdefault(name, self.store)
        return {name: location for name, location in found.items() if name != table.name}

    def siblings(self) -> dict[str, "Posterior"]:
        """Open the other tables that belong to this run, such as its warmup and predictions."""
        return {
            name: Posterior.stored(location, name, self.draws.budget, self.call, self.store)
            for name, location in self.sibling_locations().items()
        }

    def as_view(self) -> tuple[ViewTable, RunFacts]:
        """Return the draws as a view. Given the model, recomputed sites become fields of it."""
        table, count = self.draws.table, self.draws.count
        if isinstance(table, ViewTable):
            return table, self.facts
        fields, skeleton, facts = list(table.schema.fields), table.schema.skeleton, self.facts
        sources = {number: table.source(number, count) for number in table.schema.drawn}
        if self.call is not None and facts.recomputed:
            sites = dict(self._sites(skeleton))
            group = fields[jax.tree.leaves(sites)[0]].group
            for name, source in self._computed_sources.items():
                sites[name], sources[len(fields)] = len(fields), source
                dtype = source.dtype
                fields.append(Field(name, group, source.shape[2:], dtype.name, storable(dtype)))
            skeleton = {**skeleton, facts.sample_field: sites}
            facts = dataclasses.replace(facts, recomputed={})
        chains, numbers = table.layout.num_chains, {n: n for n in table.schema.reduced}
        view = ViewTable(
            schema=Schema(tuple(fields), skeleton),
            num_chains=chains,
            num_draws=count,
            sources=sources,
            sums=[[Sums(table, chain, numbers)] if numbers else [] for chain in range(chains)],
            info=info_for_copy(self.info)
            | {known_errors.MISCONSTRAINED: self.info.get(known_errors.MISCONSTRAINED)},
            stores=frozenset([table.location.real_name] if isinstance(table, DiskTable) else []),
            is_complete=count == self.total_draws,
            part_of=table.manifest.id if isinstance(table, DiskTable) else None,
        )
        facts = dataclasses.replace(facts, data=self.origin.data, converged_at=None)
        if "diverging" not in self.statistics():  # the commits that count them are left behind
            facts = dataclasses.replace(facts, inherited_divergences=self.all_divergences())
        return view, facts

    def plates(self) -> dict[str, list[str | None]]:
        """Return the plate of each axis of each site, tracing the model if they are not stored."""
        if self.facts.dims or self.call is None or self.call.changes():
            return self.facts.dims
        return plate_dims(trace_at_fixed_point(self.call.model, self.call.arguments))

    def with_numpy_arrays(self) -> "Posterior":
        return dataclasses.replace(self, as_numpy=True)

    def states(self) -> PyTree:
        """Return the sites and the extra fields together, by chain, as stock keeps them."""
        return {
            self.facts.sample_field: self.get_samples(True, lazy=False),
            **self.get_extra_fields(True),
        }

    def get_samples(self, group_by_chain: bool, lazy: bool | None = None) -> PyTree:
        lazy = host.resolve_lazy(lazy)
        sites = self._load_tree(group_by_chain, self._sites, lazy)
        if self.facts.recomputed:
            sites = dict(sorted({**sites, **self._recomputed_sites(group_by_chain, lazy)}.items()))
        return record_origin(self._to_output_type(sites), self.origin)

    def to_numpy(self, group_by_chain: bool) -> PyTree:
        return record_origin(to_numpy(self.get_samples(group_by_chain)), self.origin)

    def get_extra_fields(self, group_by_chain: bool) -> dict[str, PyTree]:
        def asked(skeleton: PyTree) -> dict[str, PyTree]:
            return {n: x for n, x in self._extras(skeleton).items() if n not in self.facts.unasked}

        return self._to_output_type(self._load_tree(group_by_chain, asked, lazy=False))

    def get_moments(self, group_by_chain: bool) -> dict[str, Moments]:
        return read_moments(self.draws.table, group_by_chain)

    def lazy_samples(self, exclude_deterministic: bool = False) -> PyTree:
        """Return the sites, grouped by chain, without loading any."""
        sites, latents = self.draws.lazy_tree(True, self._sites), self.facts.latents
        if exclude_deterministic and isinstance(sites, dict) and latents is not None:
            sites = {name: draws for name, draws in sites.items() if str(name) in latents}
        elif self.facts.recomputed:
            sites = dict(sorted({**sites, **self._recomputed_sites(True, lazy=True)}.items()))
        return record_origin(sites, self.origin)

    def lazy_extra_fields(self) -> dict[str, PyTree]:
        return self.draws.lazy_tree(True, self._extras)

    def statistics(self) -> dict[str, DrawArray]:
        """Return the extra fields that have one number per draw."""
        leaves = name_lazy_leaves(self.lazy_extra_fields())
        return {statistic_name(x.name): x.value for x in leaves if x.value.ndim == 2}

    def divergences(self) -> np.ndarray | None:
        """Count each chain's divergences, if known. Commits count them even if they are dropped."""
        table, kept = self.draws.table, self.statistics().get("diverging")
        if kept is not None:
            return np.count_nonzero(kept.to_numpy(), axis=1)
        if isinstance(table, ViewTable):
            return None
        lanes = range(table.layout.num_lanes)
        commits = table.headers if isinstance(table, DiskTable) else map(table.last_commit, lanes)
        counts = [n for commit in commits for n in commit.notes.get("divergences", ())]
        return np.array(counts) if len(counts) == table.layout.num_chains else None

    def all_divergences(self) -> int:
        """Return the total of the run's own divergences and those that it has inherited."""
        own = self.divergences()
        return self.facts.inherited_divergences + (0 if own is None else int(own.sum()))

    def summary_sites(self, sites: Sites, exclude_deterministic: bool) -> list[Site]:
        """Return the sites that a summary covers. One that `sites` names is never excluded."""
        if self.draws.count < MIN_DRAWS:
            raise ValueError(
                f"A summary needs {MIN_DRAWS} draws in every chain, and there are "
                f"{self.draws.count} so far. `numpyro-lowmem info` shows a stored run's progress."
            )
        if sites is not None:
            sites = [sites] if isinstance(sites, str) else list(sites)
            self.require_draws_of(sites)
        draws = self.lazy_samples(exclude_deterministic and sites is None)
        if sites is None and (unread := self.unreadable_sites):
            draws = {name: own for name, own in draws.items() if name not in unread}
        return find_sites(draws, sites=sites)

    def require_draws_of(self, names: Sequence[object]) -> None:
        """Raise for sites that are kept as moments, which would otherwise be called unknown."""
        if summed := [name for name in map(str, names) if name in self.moment_sites]:
            raise ValueError(
                f"{format_names(summed)} is kept only as moments, and has no draws. "
                "get_moments() gives its mean and variance."
            )

    def summarizer(
        self, prob: float, rank_normalized: bool, quantiles: Quantiles | None
    ) -> Summarizer:
        return Summarizer(prob, rank_normalized, self.draws.budget.in_force(), quantiles)

    def print_summary(
        self,
        prob: float,
        exclude_deterministic: bool,
        rank_normalized: bool,
        max_rows: int | None,
        sites: Sites = None,
        quantiles: Quantiles | None = None,
    ) -> None:
        chosen = self.summary_sites(sites, exclude_deterministic)
        print_table(chosen, self.summarizer(prob, rank_normalized, quantiles), max_rows)
        if self.unreadable_sites and not exclude_deterministic and sites is None:
            print(
                "Not stored; to recompute them, give open_run the model: "
                f"{format_names(self.unreadable_sites)}"
            )
        if summed := [name for name, why in self.facts.absent.items() if why == MOMENTS]:
            print(f"Kept only as moments (see get_moments): {format_names(summed)}")
        diverging = self.lazy_extra_fields().get("diverging")
        if isinstance(diverging, DrawArray):
            print(f"Number of divergences: {diverging.sum()}")

    @functools.cached_property
    def _computed_sources(self) -> dict[str, Source]:
        latents = self.lazy_samples(exclude_deterministic=True)
        batch_shape = self.num_chains, self.draws.count
        trace = None if self.call is None else self.call.trace_deterministic
        return {
            name: ComputedSource(
                name,
                jax.ShapeDtypeStruct(row["shape"], row["dtype"]),
                latents,
                batch_shape,
                trace,
                self.draws.budget,
                None if self.call is None else self.call.device,
            )
            for name, row in self.facts.recomputed.items()
        }

    def _recomputed_sites(
        self, group_by_chain: bool, lazy: bool | None
    ) -> dict[str, DrawArray | Array]:
        """Return the recomputed sites. As with stored ones, only the small ones are loaded."""
        sites: dict[str, DrawArray | Array] = {}
        room = self.draws.budget.loaded_computed_sites if self.call and not lazy else 0
        for name, source in self._computed_sources.items():
            sites[name] = draws = DrawArray(source, not group_by_chain, self.draws.budget)
            if draws.nbytes < min(host.LOADED_SITE_BYTES, room):
                sites[name], room = as_host_array(draws.to_numpy()), room - draws.nbytes
        return sites

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _load_tree(
        self, group_by_chain: bool, part: Callable[[PyTree], PyTree], lazy: bool | None
    ) -> PyTree:
        # NumPy arrays never go to an accelerator, so none needs to be a `DrawArray` for that.
        with computing_on(host_device() if self.as_numpy else None):
            return self.draws.tree(group_by_chain, part, lazy)

    def _sites(self, skeleton: PyTree) -> PyTree:
        return skeleton if self.facts.sample_field is None else skeleton[self.facts.sample_field]

    def _extras(self, skeleton: PyTree) -> dict[str, PyTree]:
        if self.facts.sample_field is None:
            return {}
        return {name: part for name, part in skeleton.items() if name != self.facts.sample_field}

    def _to_output_type(self, tree: PyTree) -> PyTree:
        if not self.as_numpy:
            return tree
        return jax.tree.map(
            lambda x: x if is_draw_array(x) else np.asarray(x), tree, is_leaf=is_draw_array
        )


def _observed_sites(fingerprint: Json) -> list[str]:
    """Return a fingerprint's observed sites, whose labels there end in the name's `repr`."""
    labelled = fingerprint.get("functions", {}).get("the model", {}).get("sites", {})
    kinds = {label.partition(" site ")[2][1:-1]: kind for label, kind in labelled.items()}
    names = [name for name, kind in kinds.items() if kind.startswith("observed")]
    # Under `obs_mask`, NumPyro splits a site in two, and merges them under the original name.
    bases = (name.removesuffix("_observed") for name in names)
    return names + [base for base in bases if f"{base}_unobserved" in kinds]


def statistic_name(field: str) -> str:
    """Strip the path from an extra field's name: `hmc_state.diverging` becomes `diverging`."""
    return field.rpartition(".")[2]

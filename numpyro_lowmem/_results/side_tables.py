"""The tables that a store keeps beside a run's draws: its observations, and results of `loo`.

Each has one chain of one draw.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from .._arrays.draw_array import as_source
from .._arrays.sources import MemorySource, Source
from .._runtime.budget import Budget
from .._runtime.devices import to_host
from .._runtime.types import Json, ModelTrace
from .._store.host import Draws
from .._store.location import Location
from .._store.manifest import Catalog, read_manifest
from .._store.schema import Field, Schema, storable
from .._tracing.model_trace import plate_dims, trace_at_fixed_point
from .posterior import Posterior, RunFacts
from .recompute import ModelCall
from .views import ViewTable

_LOO_PREFIX = "loo-"
"""The start of the name of a LOO table. No prediction can have such a name."""
LOO_TOTALS = ("elpd", "se", "p", "good_k")
"""The totals of a LOO, which the manifest holds as text since JSON has no NaN."""

OBSERVED_TABLE = "observed-data"
"""The name of the table of observations. No prediction can have this name."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredLoo:
    """The stored LOO results of one site."""

    site: str
    elpd: float
    se: float
    p: float
    good_k: float
    n_samples: int
    dims: Sequence[str | None]
    pareto_k: Source
    """Shaped (1, 1, *observations)."""


def is_loo(table: str) -> bool:
    return table.startswith(_LOO_PREFIX)


def loo_table_name(location: Location, site: str) -> str:
    """Return the name of the table with this site's LOO results, or else an unused name."""
    tables = Catalog.require(location).tables
    for name in filter(is_loo, tables):
        if read_manifest(location, name).info.get("loo", {}).get("site") == site:
            return name
    return next(name for n in itertools.count() if (name := f"{_LOO_PREFIX}{n}") not in tables)


def loo_to_table(
    name: str, totals: Json, arrays: Mapping[str, np.ndarray], dims: Sequence[str], budget: Budget
) -> Posterior:
    """Wrap LOO results as a table. `totals` has the fields of `StoredLoo` that are not arrays."""
    plates: dict[str, list[str | None]] = {array: [*dims] for array in arrays}
    return _single_draw_table(name, arrays, {"kind": "loo", "loo": totals}, plates, budget)


def stored_loos(tables: Mapping[str, Posterior]) -> list[StoredLoo]:
    """Return the LOO results among a store's tables."""
    return [
        StoredLoo(
            site=str(totals["site"]),
            **{name: float(totals[name]) for name in LOO_TOTALS},
            dims=table.facts.dims.get("pareto_k", []),
            n_samples=int(totals["n_samples"]),
            pareto_k=as_source(table.lazy_samples()["pareto_k"]),
        )
        for name, table in tables.items()
        if is_loo(name) and table.draws.count and (totals := table.info.get("loo"))
    ]


def observed_values(trace: ModelTrace) -> dict[str, np.ndarray]:
    return {
        name: to_host(site["value"])
        for name, site in trace.items()
        if site["type"] == "sample" and site["is_observed"] and np.size(site["value"])
    }


def find_observed(posterior: Posterior) -> Posterior | None:
    """Return a run's observations, from its store or else from its model, if either has them."""
    segment, budget = posterior.segment, posterior.draws.budget
    if segment is not None and OBSERVED_TABLE in Catalog.require(segment).tables:
        kept = Posterior.stored(segment, OBSERVED_TABLE, budget, None, None)
        if kept.draws.count:
            return kept
    return None if posterior.call is None else observed_from_model(posterior.call, budget)


def observed_from_model(call: ModelCall, budget: Budget) -> Posterior:
    """Trace the model, and return its observations as a table."""
    call.require_unchanged()
    trace = trace_at_fixed_point(call.model, call.arguments)
    values = observed_values(trace)
    return _single_draw_table(
        OBSERVED_TABLE, values, {"kind": "observed"}, plate_dims(trace), budget
    )


def load_observed(table: Posterior) -> dict[str, np.ndarray]:
    """Load a table of observations."""
    return {name: draws.to_numpy()[0, 0] for name, draws in table.lazy_samples().items()}


def _single_draw_table(
    table: str,
    values: Mapping[str, np.ndarray],
    info: Json,
    dims: dict[str, list[str | None]],
    budget: Budget,
) -> Posterior:
    """Wrap arrays as a table of one chain of one draw."""
    fields = (Field(n, table, x.shape, x.dtype.name, storable(x.dtype)) for n, x in values.items())
    view = ViewTable(
        schema=Schema(tuple(fields), {name: number for number, name in enumerate(values)}),
        num_chains=1,
        num_draws=1,
        sources={n: MemorySource(x[None, None]) for n, x in enumerate(values.values())},
        sums=[[]],
        info=info,
        stores=frozenset(),
        is_complete=True,
    )
    return Posterior(Draws(view, budget), RunFacts(dims=dims), table_name=table)

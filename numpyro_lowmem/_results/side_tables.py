"""The pointwise results of `loo`, as a table beside the draws that they were computed from."""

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


def single_draw(
    table: str,
    values: Mapping[str, np.ndarray],
    info: Json,
    dims: dict[str, list[str | None]],
    budget: Budget,
) -> Posterior:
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


_PREFIX = "loo-"
"""No prediction can have a name that begins so."""
NUMBERS = ("elpd", "se", "p", "good_k")
"""In the manifest they are text, since JSON has no NaN."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeptLoo:
    """What a store has of one site's LOO."""

    site: str
    elpd: float
    se: float
    p: float
    good_k: float
    n_samples: int
    dims: Sequence[str | None]
    pareto_k: Source
    """It has one chain of one draw."""


def is_loo(table: str) -> bool:
    return table.startswith(_PREFIX)


def table_for(location: Location, site: str) -> str:
    """The table that has this site's results, or else a new name."""
    tables = Catalog.require(location).tables
    for name in filter(is_loo, tables):
        if read_manifest(location, name).info.get("loo", {}).get("site") == site:
            return name
    return next(name for n in itertools.count() if (name := f"{_PREFIX}{n}") not in tables)


def as_table(
    name: str, totals: Json, arrays: Mapping[str, np.ndarray], dims: Sequence[str], budget: Budget
) -> Posterior:
    """`totals` has the fields of a `KeptLoo` that are not arrays."""
    plates: dict[str, list[str | None]] = {array: [*dims] for array in arrays}
    return single_draw(name, arrays, {"kind": "loo", "loo": totals}, plates, budget)


def kept_in(tables: Mapping[str, Posterior]) -> list[KeptLoo]:
    return [
        KeptLoo(
            site=str(totals["site"]),
            **{name: float(totals[name]) for name in NUMBERS},
            dims=table.facts.dims.get("pareto_k", []),
            n_samples=int(totals["n_samples"]),
            pareto_k=as_source(table.lazy_samples()["pareto_k"]),
        )
        for name, table in tables.items()
        if is_loo(name) and table.draws.count and (totals := table.info.get("loo"))
    ]


TABLE = "observed-data"
"""It has one chain of one draw. No prediction can have this name."""


def observed_values(trace: ModelTrace) -> dict[str, np.ndarray]:
    return {
        name: to_host(site["value"])
        for name, site in trace.items()
        if site["type"] == "sample" and site["is_observed"] and np.size(site["value"])
    }


def table_of(posterior: Posterior) -> Posterior | None:
    """A run's observations, from its store or else from its model, if either has them."""
    segment, budget = posterior.segment, posterior.draws.budget
    if segment is not None and TABLE in Catalog.require(segment).tables:
        kept = Posterior.stored(segment, TABLE, budget, None, None)
        if kept.draws.count:
            return kept
    return None if posterior.call is None else from_model(posterior.call, budget)


def from_model(call: ModelCall, budget: Budget) -> Posterior:
    call.require_unchanged()
    trace = trace_at_fixed_point(call.model, call.arguments)
    values = observed_values(trace)
    return single_draw(TABLE, values, {"kind": "observed"}, plate_dims(trace), budget)


def stored_values(table: Posterior) -> dict[str, np.ndarray]:
    return {name: draws.to_numpy()[0, 0] for name, draws in table.lazy_samples().items()}

"""A run's observed data, which a store keeps only when it is asked to."""

import dataclasses

import numpy as np

from .._arrays.tiles import MemorySource
from .._runtime.budget import Budget
from .._runtime.devices import to_host
from .._runtime.types import ModelTrace
from .._store.reading import Draws
from .._store.schema import Field, Schema, storable
from .._tracing.models import plate_dims
from .posterior import Posterior, RunFacts
from .views import ViewTable

TABLE = "observed-data"
"""It has one chain of one draw. No prediction can have this name."""


def observed_values(trace: ModelTrace) -> dict[str, np.ndarray]:
    return {
        name: to_host(site["value"])
        for name, site in trace.items()
        if site["type"] == "sample" and site["is_observed"] and np.size(site["value"])
    }


def as_table(trace: ModelTrace, budget: Budget) -> Posterior:
    values = observed_values(trace)
    fields = (Field(n, TABLE, x.shape, x.dtype.name, storable(x.dtype)) for n, x in values.items())
    schema = Schema(tuple(fields), {name: number for number, name in enumerate(values)})
    view = ViewTable(
        schema=schema,
        num_chains=1,
        num_draws=1,
        sources={n: MemorySource(x[None, None]) for n, x in enumerate(values.values())},
        sums=[[]],
        info={"kind": "observed"},
        stores=frozenset(),
        is_complete=True,
    )
    facts = dataclasses.replace(RunFacts(), dims=plate_dims(trace))
    return Posterior(Draws(view, budget), facts, table_name=TABLE)


def stored_values(table: Posterior) -> dict[str, np.ndarray]:
    return {name: draws.to_numpy()[0, 0] for name, draws in table.lazy_samples().items()}

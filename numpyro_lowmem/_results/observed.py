"""A run's observed data, which a store keeps only when it is asked to."""

import numpy as np

from .._runtime.budget import Budget
from .._runtime.devices import to_host
from .._runtime.types import ModelTrace
from .._store.catalog import Catalog
from .._tracing.models import plate_dims, trace_at_fixed_point
from .model_call import ModelCall
from .posterior import Posterior
from .single_draw import single_draw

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

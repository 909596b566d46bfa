"""Choosing what goes into a run's `DataTree`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from .._arrays.draw_array import DrawArray
from .._map.samples import Samples
from .._runtime.extras import require_extra
from .._runtime.messages import warn
from .._tracing.models import plate_dims, trace_at_fixed_point
from . import kept_loo, observed
from .computed import ComputedSource
from .model_call import ModelCall
from .posterior import Posterior


def to_datatree(
    posterior: Posterior,
    coords: Mapping[str, Any] | None,
    dims: Mapping[str, Sequence[str]] | None,
    log_likelihood: bool | Mapping[str, Any],
    given: Mapping[str, Any],
    chunks: Any = None,
    only: Mapping[str, Posterior] | None = None,
) -> Any:
    """The run's draws, whatever else its store holds, and the groups that the user gives.

    With `only`, it has those tables, and nothing else from the store or the model.
    """
    require_extra("xarray")
    from .datatree import TreeBuilder

    call = posterior.call
    budget, version = posterior.draws.budget.in_force(), posterior.facts.numpyro_version
    builder = TreeBuilder(coords or {}, dims or {}, chunks, budget, version)
    chains, draws = posterior.draws.table.layout.num_chains, posterior.draws.count
    plates = dict(posterior.facts.dims)
    tables = posterior.siblings() if only is None else only
    siblings = {n: x for n, x in tables.items() if not (kept_loo.is_loo(n) or x is posterior)}
    if (kept := siblings.pop(observed.TABLE, None)) is not None and kept.draws.count:
        builder.add_data("observed_data", observed.stored_values(kept), kept.facts.dims)
        plates = posterior.plates()
    elif only is not None:
        plates = posterior.plates()
    elif call is not None and (changed := call.changes()):
        warn(
            f"observed_data is left out: the model's data has changed since the run ({changed[0]})."
        )
    elif call is not None:
        trace = trace_at_fixed_point(call.model, call.arguments)
        plates = plate_dims(trace)
        builder.add_data("observed_data", observed.observed_values(trace), plates)

    for table, part in {**siblings, posterior.table_name: posterior}.items():
        if part.draws.count or part is posterior:
            is_short = len(part.draws.table.counts) == chains and part.draws.count < draws
            if table.startswith("posterior_") and is_short:
                warn(
                    f"{table} has {part.draws.count} draws per chain, and the posterior "
                    f'{posterior.draws.count}. To match them, predict with if_exists="overwrite".'
                )
            prefix = "warmup_" if table == "warmup" else ""
            group = f"{prefix}posterior" if table in ("draws", "warmup") else table
            own = {**plates, **part.facts.dims}
            builder.add_draws(group, part.lazy_samples(), own, part.facts.sample_field or "draws")
            stats = part.lazy_extra_fields()
            builder.add_stats(f"{prefix}sample_stats", stats, part.facts.max_tree_depth)

    if log_likelihood is True:
        builder.add_draws("log_likelihood", _lazy_likelihood(posterior, call), plates)
    elif log_likelihood:
        builder.add_given("log_likelihood", log_likelihood, chains, draws, plates)
    for group, arrays in given.items():
        builder.add_given(group, arrays, chains, draws, plates)
    return builder.build()


def _lazy_likelihood(posterior: Posterior, call: ModelCall | None) -> dict[str, DrawArray]:
    if call is None:
        raise ValueError(
            "log_likelihood=True needs the model and its data: "
            "open_run(path, model=model, model_args=(...))."
        )
    samples, budget = Samples.of(posterior.lazy_samples(), 2), posterior.draws.budget
    shapes: dict[str, jax.ShapeDtypeStruct] = call.trace_likelihood(samples).shapes
    front = samples.batch_shape[0], samples.batch_shape[1]
    return {
        site: DrawArray(
            ComputedSource(
                site, row, samples.arrays, front, call.trace_likelihood, budget, call.device
            ),
            budget=budget,
        )
        for site, row in shapes.items()
    }

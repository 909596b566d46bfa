"""Exporting a run within its budget: to another store, to a `DataTree`, or to a netCDF file."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._arrays.draw_array import DrawArray
from .._arrays.sources import tile_shape, tiles, whole_region
from .._collect.collect_fields import Selection
from .._collect.output import Output
from .._map.function import Samples
from .._map.map_draws import delayed_bar
from .._runtime.budget import Budget
from .._runtime.messages import format_names, log_message, require_extra, warn
from .._runtime.options import MiB
from .._store.errors import NOTHING_LOST, StoreError
from .._store.manifest import Catalog
from .._store.reader import DiskTable
from .._store.target import Target, open_table
from .._store.writer import DiskWriter
from .._tracing.model_trace import plate_dims, trace_at_fixed_point
from . import side_tables
from .posterior import Chunks, Coords, Dims, DrawsBySite, Posterior
from .recompute import ComputedSource, ModelCall
from .redaction import redact_info, shareable_tables
from .select import select
from .views import ViewTable

if TYPE_CHECKING:
    from xarray import DataTree, Variable

_MAX_TILE_BYTES = 32 * MiB


def save_store(posterior: Posterior, target: Target, with_observed: bool | None) -> None:
    """Copy the run's table to a new store, and then the other tables of its segment."""
    if _is_fit(posterior):
        raise ValueError("A copy of a fit's losses would lack its params. Copy the store itself.")
    if not posterior.draws.count:
        raise ValueError(
            "The run has no draws yet, so there is nothing to save. For an earlier call's draws, "
            "give open_run their segment=."
        )
    view, _ = posterior.as_view()
    refuse_own_store(view, target)
    target = dataclasses.replace(target, table=posterior.table_name)
    if target.if_exists == "error" and target.root is not None and target.root.names():
        raise FileExistsError(
            f'{target.root} exists already. Choose another path, or pass if_exists="overwrite" to '
            "replace a store."
        )
    target.inspect()
    tables = shareable_tables(posterior, with_observed)
    has_observed = side_tables.OBSERVED_TABLE in tables
    try:
        _write_table(tables.pop(posterior.table_name), target, has_observed)
        for name, other in tables.items():
            if _is_fit(other):
                log_message(f"the fit in {posterior.path} is not copied.")
            elif other.draws.count:
                _write_table(other, Target(target.root, table=name, joins=True), has_observed)
    except StoreError as error:
        again = f"A copy cannot be resumed: delete what has been saved at {target.root}, if any."
        error.args = (str(error).replace(NOTHING_LOST, again),)
        raise


def save_netcdf(
    posterior: Posterior, name: str, overwrite: bool, with_observed: bool | None
) -> None:
    """Write the run's `DataTree` to a netCDF file, with the observations only if wanted."""
    if "://" in name:
        raise ValueError(f"A netCDF file must be local, and {name} is not. Save a store there.")
    path = Path(name).expanduser()
    if path.is_dir() or (os.path.lexists(path) and not overwrite):
        remedy = "" if path.is_dir() else ', or pass if_exists="overwrite" to replace it'
        raise FileExistsError(f"{path} exists already. Choose another path{remedy}.")
    tables = shareable_tables(posterior, with_observed)
    posterior = tables[posterior.table_name]
    if posterior.unreadable_sites:
        raise ValueError(
            f"{format_names(posterior.unreadable_sites)} is recomputed from the model. Give that "
            "to open_run, or leave it out with "
            f"run.select(sites={'~' + posterior.unreadable_sites[0]!r})."
        )
    if summed := posterior.moment_sites:
        log_message(
            f"the moments of {format_names(summed)} are not draws, so only a store can keep them."
        )
    tree = to_datatree(posterior, None, None, False, {}, only=tables)
    _write_netcdf(tree, path, posterior.draws.budget.in_force())


def to_datatree(
    posterior: Posterior,
    coords: Coords | None,
    dims: Dims | None,
    log_likelihood: bool | DrawsBySite,
    given: Mapping[str, DrawsBySite],
    chunks: Chunks = None,
    only: Mapping[str, Posterior] | None = None,
) -> "DataTree":
    """Build a tree of the run's draws, the other tables of its store, and the `given` groups.

    With `only`, the tree has those tables, and nothing else from the store or the model.
    """
    require_extra("xarray")
    from .datatree import TreeBuilder

    call = posterior.call
    budget, version = posterior.draws.budget.in_force(), posterior.facts.numpyro_version
    builder = TreeBuilder(coords or {}, dims or {}, chunks, budget, version)
    chains, draws = posterior.num_chains, posterior.draws.count
    plates = dict(posterior.facts.dims)
    tables = posterior.siblings() if only is None else only
    siblings = {n: x for n, x in tables.items() if not (side_tables.is_loo(n) or x is posterior)}
    if (kept := siblings.pop(side_tables.OBSERVED_TABLE, None)) is not None and kept.draws.count:
        builder.add_data("observed_data", side_tables.load_observed(kept), kept.facts.dims)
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
        builder.add_data("observed_data", side_tables.observed_values(trace), plates)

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
        builder.add_user_draws("log_likelihood", log_likelihood, chains, draws, plates)
    for group, arrays in given.items():
        builder.add_user_draws(group, arrays, chains, draws, plates)
    return builder.build()


def save_observed(posterior: Posterior, target: Target) -> None:
    """Store the observations beside the draws just written, unless they are there already."""
    if posterior.call is None or target.root is None:
        return
    if not Catalog.require(target.location).tables.get(side_tables.OBSERVED_TABLE):
        save_side_table(
            side_tables.observed_from_model(posterior.call, posterior.draws.budget), target
        )


def save_side_table(table: Posterior, run: Target) -> None:
    """Add a table to a run's segment, replacing any table of the same name."""
    _write_table(
        table, dataclasses.replace(run, table=table.table_name, joins=True, if_exists="overwrite")
    )


def refuse_own_store(view: ViewTable, target: Target) -> None:
    """Raise if writing to `target` would overwrite a store that `view` reads from."""
    if target.root is None or target.if_exists != "overwrite":
        return
    if any(f"{store}/".startswith(f"{target.root.real_name}/") for store in view.stores):
        raise ValueError(
            f"These draws are read from {target.root}, so it cannot be overwritten with them. "
            "Choose another path."
        )


def _is_fit(posterior: Posterior) -> bool:
    table = posterior.draws.table
    return isinstance(table, DiskTable) and table.manifest.info.get("kind") == "svi"


def _write_table(posterior: Posterior, target: Target, has_observed: bool = False) -> None:
    """Copy one table, a block of one field at a time."""
    view, facts = select(posterior, None, None, None).as_view()
    output = Output(
        selection=Selection(view.schema, (), {}),
        num_chains=view.num_chains,
        num_draws=view.num_draws,
        target=target,
        budget=posterior.draws.budget.in_force(),
    )
    info = redact_info(view.info, keeps_values=has_observed)
    manifest = output.manifest({**info, "facts": vars(facts) | {"dims": posterior.plates()}})
    writer = open_table(target, manifest, record_bytes=output.record_bytes)
    assert isinstance(writer, DiskWriter)
    size, fields = output.layout.block_size, view.schema.fields
    with (
        contextlib.closing(writer),
        delayed_bar(view.num_chains * view.num_draws, "saving") as progress,
    ):
        for chain in range(view.num_chains):
            for start in range(0, view.num_draws, size):
                stop = min(start + size, view.num_draws)
                rows = slice(chain, chain + 1), slice(start, stop)
                for number, source in view.sources.items():
                    values = source.read((*rows, *whole_region(source.shape[2:])))
                    block = {number: values.astype(fields[number].stored, copy=False)}
                    writer.write(chain, start, block)
                progress.update(stop - start)
            writer.commit(chain, view.last_commit(chain))


def _lazy_likelihood(posterior: Posterior, call: ModelCall | None) -> dict[str, DrawArray]:
    """Return each observed site's log-likelihood, as an array that is computed when it is read."""
    if call is None:
        raise ValueError(
            "log_likelihood=True needs the model and its data: "
            "open_run(path, model=model, model_args=(...))."
        )
    samples, budget = Samples.of(posterior.lazy_samples(), 2), posterior.draws.budget
    shapes: dict[str, jax.ShapeDtypeStruct] = call.trace_likelihood(samples).shapes
    batch_shape = samples.batch_shape[0], samples.batch_shape[1]
    return {
        site: DrawArray(
            ComputedSource(
                site, row, samples.arrays, batch_shape, call.trace_likelihood, budget, call.device
            ),
            budget=budget,
        )
        for site, row in shapes.items()
    }


def _write_netcdf(tree: "DataTree", path: Path, budget: Budget) -> None:
    """Write a tree tile by tile, and rename the file into place so that a failure loses none."""
    h5netcdf = require_extra("h5netcdf")
    path.parent.mkdir(parents=True, exist_ok=True)
    lazy = {
        (node.path, str(name)): array.variable
        for node in tree.subtree
        for name, array in node.data_vars.items()
        if "preferred_chunks" in array.encoding
    }
    rest = tree.copy()
    for group, name in lazy:
        del rest[group][name]
    with tempfile.TemporaryDirectory(prefix=f".{path.name}-", dir=path.parent) as folder:
        partial = Path(folder) / path.name
        rest.to_netcdf(partial, engine="h5netcdf")
        with h5netcdf.File(partial, "a") as file:
            for (group, name), variable in lazy.items():
                _write_variable(file[group], name, variable, budget)
        partial.replace(path)


def _write_variable(group: Any, name: str, variable: "Variable", budget: Budget) -> None:
    # netCDF has no booleans and no 16-bit floats. xarray knows the former by this attribute.
    dtype = variable.dtype
    is_narrow = dtype.kind == "V" or dtype == np.float16
    stored = np.dtype("int8" if dtype.kind == "b" else "float32" if is_narrow else dtype)
    written = group.create_variable(name, variable.dims, stored)
    if dtype.kind == "b":
        written.attrs["dtype"] = "bool"
    chunks = [variable.encoding["preferred_chunks"][dim] for dim in variable.dims]
    most = max(min(budget.iteration, _MAX_TILE_BYTES) // stored.itemsize, 1)
    for tile in tiles(variable.shape, tile_shape(variable.shape, chunks, most)):
        written[tile] = variable[tile].values.astype(stored, copy=False)

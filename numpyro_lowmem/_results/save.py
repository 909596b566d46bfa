"""`Run.save`: a copy of a run, written within its budget."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .._arrays.draw_array import DrawArray
from .._arrays.sources import everything, tile_shape, tiles
from .._collect.collect_fields import Selection
from .._collect.output import Output
from .._fingerprint import v1
from .._map.function import Samples
from .._map.map_draws import bar
from .._runtime.budget import Budget
from .._runtime.messages import listing, require_extra, say, warn
from .._runtime.options import MiB
from .._runtime.types import Json
from .._store.errors import NOTHING_LOST, StoreError
from .._store.manifest import Catalog
from .._store.reader import DiskTable
from .._store.target import Target, open_table
from .._store.writer import DiskWriter
from .._tracing.model_trace import plate_dims, trace_at_fixed_point
from . import side_tables
from .posterior import Posterior
from .recompute import ComputedSource, ModelCall
from .select import select
from .views import ViewTable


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
    siblings = {n: x for n, x in tables.items() if not (side_tables.is_loo(n) or x is posterior)}
    if (kept := siblings.pop(side_tables.TABLE, None)) is not None and kept.draws.count:
        builder.add_data("observed_data", side_tables.stored_values(kept), kept.facts.dims)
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


_MOST_TILE_BYTES = 32 * MiB


def write_netcdf(tree: Any, path: Path, budget: Budget) -> None:
    """The file appears only when it is whole, so an earlier one outlasts a failure."""
    h5netcdf = require_extra("h5netcdf")
    path.parent.mkdir(parents=True, exist_ok=True)
    lazy = {
        (node.path, name): array.variable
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
                _write_variables(file[group], name, variable, budget)
        partial.replace(path)


def _write_variables(group: Any, name: str, variable: Any, budget: Budget) -> None:
    # netCDF has no booleans and no 16-bit floats. xarray knows the former by this attribute.
    dtype = variable.dtype
    is_narrow = dtype.kind == "V" or dtype == np.float16
    stored = np.dtype("int8" if dtype.kind == "b" else "float32" if is_narrow else dtype)
    written = group.create_variable(name, variable.dims, stored)
    if dtype.kind == "b":
        written.attrs["dtype"] = "bool"
    chunks = [variable.encoding["preferred_chunks"][dim] for dim in variable.dims]
    most = max(min(budget.iteration, _MOST_TILE_BYTES) // stored.itemsize, 1)
    for tile in tiles(variable.shape, tile_shape(variable.shape, chunks, most)):
        written[tile] = variable[tile].values.astype(stored, copy=False)


# "the arguments" is a hash of those of a potential.
_KEPT_SETTINGS = ("x64", "kernel", "the arguments")
# Of a fingerprint's collections, and of a function's, only these are known to show no data.
_KEPT = ("arguments", "tracing", "environment", "only_in_steps", "unseen", "program")
_KEPT_OF_A_FUNCTION = ("sites", "dataflow", "tolerances", "in_loop", "closed_over", "data")


def wants_observed(posterior: Posterior, asked: bool | None) -> bool:
    """With `None`, whether the store that has the draws was asked to keep them."""
    if asked is None:
        segment = posterior.segment
        return segment is not None and side_tables.TABLE in Catalog.require(segment).tables
    if asked not in (True, False):
        raise TypeError(f"observed must be True, False or None, not {asked!r}.")
    return bool(asked)


def shared_tables(posterior: Posterior, asked: bool | None) -> dict[str, Posterior]:
    """The run's own table and then the others that go into a file, by name."""
    tables = {posterior.table_name: posterior, **posterior.siblings()}
    if wants_observed(posterior, asked):
        if (found := side_tables.table_of(posterior)) is not None:
            return tables | {side_tables.TABLE: found}
        if asked and not any(map(_observed_sites, tables.values())):
            raise ValueError(
                "observed=True needs the observations, and this run does not have them. Give "
                "open_run the model and its data, or sample with keep_observed=True."
            )
        return tables
    shared, left_out = {}, []
    for name, table in tables.items():
        # With the draws, an observation can be worked out from its pointwise density.
        sites = _observed_sites(table)
        if (
            name == side_tables.TABLE
            or side_tables.is_loo(name)
            or (sites and sites == _sites(table))
        ):
            if table is posterior:
                raise ValueError(
                    f"All of {name!r} gives the observations away. To save it, pass observed=True."
                )
            left_out += [name] * (name != side_tables.TABLE)
        elif sites:
            shared[name] = select(table, [f"~{site}" for site in sites], None, None)
            left_out += [f"{name}/{site}" for site in sites]
        else:
            shared[name] = table
    if left_out:
        say(
            f"{listing(left_out)} would give the observations away, so it is left out. To have it, "
            "pass observed=True."
        )
    return shared


def lacks_readings(info: Json) -> bool:
    """Whether this is a copy whose fingerprint cannot compare models by their values."""
    fingerprint = info["fingerprint"]
    model = fingerprint.get("functions", {}).get("the model") or fingerprint.get("model", {})
    return info.get("kind") == "copy" and not model.get("numbers")


def redacted(info: Json, keeps_readings: bool) -> Json:
    """A copy's `info`, with only hashes of the model's data.

    A fingerprint spells out short lists and numbers, and a small array can be solved for from its
    sketch, or from the model's values and gradients. Only those last ones help to recognise the
    model, so they stay beside observations that are shared anyway.
    """
    if (was := info.get("fingerprint")) is None:
        return info
    of_a_function = (*_KEPT_OF_A_FUNCTION, *["numbers"] * keeps_readings)
    now = _emptied(was, _KEPT)
    now["settings"] = {k: x for k, x in was["settings"].items() if k in _KEPT_SETTINGS}
    if v1.is_v1(was):
        now["model"] = _emptied(was["model"], of_a_function)
    else:
        now["data"] = {k: x for k, x in was["data"].items() if k.startswith("the closed-over")}
        now["functions"] = {k: _emptied(x, of_a_function) for k, x in was["functions"].items()}
    return info | {"fingerprint": now}


def _emptied(fields: Json, kept: Collection[str]) -> Json:
    return {
        name: type(value)() if isinstance(value, dict | list) and name not in kept else value
        for name, value in fields.items()
    }


def _sites(table: Posterior) -> list[str]:
    fields = table.draws.table.schema.fields
    stored = [field.name for field in fields if not field.group.endswith("sample_stats")]
    return [*stored, *table.facts.recomputed]


def _observed_sites(table: Posterior) -> list[str]:
    """The sites whose draws hold observations.

    A prediction returns those that its model was given. Where there is no fingerprint to say so,
    a site under `obs_mask` is known by the latent that NumPyro names after it.
    """
    sites, facts = _sites(table), table.facts
    latents = set(facts.latents or ())
    known = {*latents, *sites} if table.is_sampled else set()
    return [
        site
        for site in sites
        if site in facts.observed or (site not in latents and f"{site}_unobserved" in known)
    ]


def save_store(posterior: Posterior, target: Target, with_observed: bool | None) -> None:
    """Write the run's table, and after it whatever else its store holds."""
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
    tables = shared_tables(posterior, with_observed)
    has_observed = side_tables.TABLE in tables
    try:
        _write(tables.pop(posterior.table_name), target, has_observed)
        for name, other in tables.items():
            if _is_fit(other):
                say(f"the fit in {posterior.path} is not copied.")
            elif other.draws.count:
                _write(other, Target(target.root, table=name, joins=True), has_observed)
    except StoreError as error:
        again = f"A copy cannot be resumed: delete what has been saved at {target.root}, if any."
        error.args = (str(error).replace(NOTHING_LOST, again),)
        raise


def save_netcdf(
    posterior: Posterior, name: str, overwrite: bool, with_observed: bool | None
) -> None:
    """Write what `to_datatree` gives, but the observations only if they are wanted."""
    if "://" in name:
        raise ValueError(f"A netCDF file must be local, and {name} is not. Save a store there.")
    path = Path(name).expanduser()
    if path.is_dir() or (os.path.lexists(path) and not overwrite):
        remedy = "" if path.is_dir() else ', or pass if_exists="overwrite" to replace it'
        raise FileExistsError(f"{path} exists already. Choose another path{remedy}.")
    tables = shared_tables(posterior, with_observed)
    posterior = tables[posterior.table_name]
    if posterior.unread:
        raise ValueError(
            f"{listing(posterior.unread)} is recomputed from the model. Give that to open_run, or "
            f"leave it out with run.select(sites={'~' + posterior.unread[0]!r})."
        )
    if summed := [field.name for field in posterior.draws.table.schema.reduced.values()]:
        say(f"the moments of {listing(summed)} are not draws, so only a store can keep them.")
    tree = to_datatree(posterior, None, None, False, {}, only=tables)
    write_netcdf(tree, path, posterior.draws.budget.in_force())


def save_observed(posterior: Posterior, target: Target) -> None:
    """Add the model's data beside the draws that have just been written, unless it is there."""
    if posterior.call is None or target.root is None:
        return
    if not Catalog.require(target.location).tables.get(side_tables.TABLE):
        save_beside(side_tables.from_model(posterior.call, posterior.draws.budget), target)


def save_beside(table: Posterior, run: Target) -> None:
    """Add a table to a run's segment, in place of any of its name."""
    _write(
        table, dataclasses.replace(run, table=table.table_name, joins=True, if_exists="overwrite")
    )


def refuse_own_store(view: ViewTable, target: Target) -> None:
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


def _write(posterior: Posterior, target: Target, has_observed: bool = False) -> None:
    view, facts = select(posterior, None, None, None).as_view()
    output = Output(
        selection=Selection(view.schema, (), {}),
        num_chains=view.num_chains,
        num_draws=view.num_draws,
        target=target,
        budget=posterior.draws.budget.in_force(),
    )
    info = redacted(view.info, keeps_readings=has_observed)
    manifest = output.manifest({**info, "facts": vars(facts) | {"dims": posterior.plates()}})
    writer = open_table(target, manifest, record_bytes=output.record_bytes)
    assert isinstance(writer, DiskWriter)
    size, fields = output.layout.block_size, view.schema.fields
    with contextlib.closing(writer), bar(view.num_chains * view.num_draws, "saving") as shown:
        for chain in range(view.num_chains):
            for start in range(0, view.num_draws, size):
                front = slice(chain, chain + 1), slice(start, min(start + size, view.num_draws))
                for number, source in view.sources.items():
                    values = source.read((*front, *everything(source.shape[2:])))
                    block = {number: values.astype(fields[number].stored, copy=False)}
                    writer.write(chain, start, block)
                shown.update(front[1].stop - start)
            writer.commit(chain, view.last_commit(chain))

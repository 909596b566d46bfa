"""`Run.save`: a copy of a run, written within its budget."""

import contextlib
import dataclasses
import os
from pathlib import Path

from .._arrays.tiles import everything
from .._collect.output import Output
from .._collect.selection import Selection
from .._map.filling import bar
from .._runtime.messages import listing, say
from .._store.catalog import Catalog
from .._store.disk import DiskTable
from .._store.errors import NOTHING_LOST, StoreError
from .._store.target import Target, open_table
from .._store.writer import DiskWriter
from . import observed
from .export import to_datatree
from .netcdf import write_netcdf
from .posterior import Posterior
from .selecting import select
from .sharing import redacted, shared_tables
from .views import ViewTable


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
    has_observed = observed.TABLE in tables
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
    if not Catalog.require(target.location).tables.get(observed.TABLE):
        save_beside(observed.from_model(posterior.call, posterior.draws.budget), target)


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

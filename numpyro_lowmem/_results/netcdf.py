"""Writing a lazy `DataTree` as one netCDF file, a tile at a time."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays.tiles import tile_shape, tiles
from .._runtime.budget import Budget
from .._runtime.extras import require_extra
from .._runtime.sizes import MiB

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
                _write(file[group], name, variable, budget)
        partial.replace(path)


def _write(group: Any, name: str, variable: Any, budget: Budget) -> None:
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

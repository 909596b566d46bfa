"""Building a lazy `xarray.DataTree` in ArviZ's schema. Importing this module needs xarray."""

import dataclasses
import uuid
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np
import pandas
import xarray
from numpy.typing import ArrayLike
from xarray.core import indexing

from .._arrays.draw_array import DrawArray, as_source
from .._arrays.origin import origin_of
from .._arrays.sources import Source, positions, region_shape, tile_shape, whole_region
from .._collect.collect_fields import name_lazy_leaves
from .._pickles import stable
from .._runtime.budget import Budget, require_memory, usable_cores
from .._runtime.devices import without_keys
from .._runtime.messages import require_extra, suggest
from .._runtime.options import MiB
from .._runtime.types import PyTree
from .._store.cleanup import pickling_for_workers
from .._store.manifest import library_attributes
from .._store.schema import array_names
from .posterior import Chunks, Coords, Dims, DrawsBySite, Plates

if TYPE_CHECKING:
    import dask.array

_MAX_CHUNK_BYTES = 32 * MiB
# Each of Dask's threads holds a chunk, its temporaries in double precision, and perhaps the next.
# The allocator keeps as much again.
_CHUNKS_PER_THREAD = 16

_ARVIZ_NAMES = {
    "accept_prob": "acceptance_rate",
    "adapt_state.step_size": "step_size",
    "num_steps": "n_steps",
}


@dataclasses.dataclass
class TreeBuilder:
    """Gathers groups under one set of dimensions and coordinates."""

    coords: Coords
    dims: Dims
    chunks: Chunks
    """As in xarray. With `None`, no Dask array is made."""
    budget: Budget
    numpyro_version: str | None
    groups: dict[str, xarray.Dataset] = dataclasses.field(default_factory=dict)

    def add_draws(self, group: str, tree: PyTree, plates: Plates, bare: str = "draws") -> None:
        """Add a pytree of draws that are grouped by chain."""
        variables = {}
        for leaf in name_lazy_leaves(tree, bare=bare):
            name, source = leaf.name, as_source(without_keys(leaf.value))
            dims = ("chain", "draw", *self._event_dims(name, source.shape[2:], plates))
            values = (
                indexing.LazilyIndexedArray(_XarraySource(source))
                if self.chunks is None
                else _to_dask(source, dims, self.chunks, self.budget)
            )
            preferred = {"preferred_chunks": dict(zip(dims, source.chunks, strict=True))}
            variables[name] = xarray.Variable(dims, values, encoding=preferred)
        self._add(group, variables)

    def add_stats(
        self, group: str, fields: Mapping[str, PyTree], max_tree_depth: int | None
    ) -> None:
        """Add extra fields, under ArviZ's names."""
        stats = {_ARVIZ_NAMES.get(name, name): draws for name, draws in fields.items()}
        if "potential_energy" in stats:
            stats["lp"] = -np.asarray(stats.pop("potential_energy"))
        if "n_steps" in stats:
            stats["tree_depth"] = np.frexp(np.asarray(stats["n_steps"]))[1]
            if max_tree_depth is not None:
                stats["reached_max_tree_depth"] = stats["tree_depth"] >= max_tree_depth
        self.add_draws(group, stats, {})

    def add_user_draws(
        self, group: str, arrays: DrawsBySite, chains: int, draws: int, plates: Plates
    ) -> None:
        """Add a group of the user's draws, which may or may not have a chain axis."""
        if not isinstance(arrays, Mapping):
            raise TypeError(
                f"{group} must be a dict of draws by site, not {type(arrays).__name__}."
            )
        origin = origin_of(arrays.values())
        grouped = {name: _group_by_chain(values, chains, draws) for name, values in arrays.items()}
        self.add_draws(group, grouped, {**plates, **(origin.dims if origin else {})})

    def add_data(self, group: str, values: Mapping[str, np.ndarray], plates: Plates) -> None:
        """Add a group of arrays that have no chain or draw axis, such as the observations."""
        arrays = {name: np.asarray(value) for name, value in values.items()}
        dims = {name: self._event_dims(name, a.shape, plates) for name, a in arrays.items()}
        self._add(group, {name: xarray.Variable(dims[name], a) for name, a in arrays.items()})

    def build(self) -> xarray.DataTree:
        used = {dim for group in self.groups.values() for dim in group.dims}
        chunked = self.chunks if isinstance(self.chunks, Mapping) else ()
        for argument, named in {"coords": self.coords, "chunks": chunked}.items():
            for dim in set(named) - used:
                hint = suggest(dim, map(str, used))
                raise ValueError(f"{argument} names {dim!r}, which is no dimension. {hint}")
        return xarray.DataTree.from_dict(self.groups)

    def _event_dims(self, name: str, shape: tuple[int, ...], plates: Plates) -> list[str]:
        named = list(self.dims[name] if name in self.dims else plates.get(name, ()))
        if name not in self.dims:  # a log-likelihood has no event axes
            named = named[: len(shape)]
        if len(named) > len(shape):
            raise ValueError(f"dims gives {name!r} the axes {named}, but it has shape {shape}.")
        named += [None] * (len(shape) - len(named))
        dims = (
            dim if dim and dim not in ("chain", "draw") else f"{name}_dim_{axis}"
            for axis, dim in enumerate(named)
        )
        return [dim.replace("/", "%2F") for dim in dims]

    def _add(self, group: str, variables: dict[str, xarray.Variable]) -> None:
        if not variables:
            return
        # A DataTree takes "/" for a path, and a variable named like a dimension for a coordinate.
        dims = {dim for variable in variables.values() for dim in variable.dims}
        names = {
            name: array_names([name])[0] + "_" * (name in dims - {"chain", "draw"})
            for name in variables
            if "/" in name or name in dims
        }
        dataset = xarray.Dataset(
            {names.get(name, name): variable for name, variable in variables.items()},
            attrs=library_attributes(self.numpyro_version),
        )
        coords = {}
        for dim, size in dataset.sizes.items():
            given = self.coords.get(str(dim))
            fitted = (self.groups.get(name, ()) for name in ("posterior", "observed_data"))
            if group.startswith("predictions") and any(dim in other for other in fitted):
                given = None  # in ArviZ's schema, that group is for other data
            if given is not None and len(given) != size and group == "posterior":
                raise ValueError(f"coords gives {dim!r} {len(given)} values, but it has {size}.")
            # Predictions for new data may have another length.
            fits = given is not None and len(given) == size
            coords[dim] = given if fits else pandas.RangeIndex(size)
        self.groups[group] = dataset.assign_coords(coords)


@stable
class _DaskSource:
    """An array-like over a `Source`, for Dask to index."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.shape, self.dtype, self.ndim = source.shape, source.dtype, len(source.shape)

    def __getitem__(self, index: object) -> np.ndarray:
        return DrawArray(self._source)._read(index)

    def __getstate__(self) -> dict[str, object]:
        with pickling_for_workers():  # they read a large temporary store, and are sent no copy
            return {**vars(self), "_source": cloudpickle.dumps(self._source)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _source=cloudpickle.loads(state["_source"]))


@stable
class _XarraySource(xarray.backends.BackendArray):
    """An xarray backend over a `Source`, which reads only what is selected."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.shape, self.dtype = source.shape, source.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.OUTER, self._read
        )

    def _read(self, key: tuple[int | slice | np.ndarray, ...]) -> np.ndarray:
        selection: list[slice | np.ndarray] = []
        for part, size in zip(key, self.shape, strict=True):
            if isinstance(part, slice):
                selection.append(slice(*part.indices(size)))
            else:
                selection.append(np.unique(part))
        shape = region_shape(tuple(selection))
        require_memory(
            int(np.prod(shape, dtype=float)) * self.dtype.itemsize,
            f"Loading draws of shape {shape}",
            "Select first, with var_names= and coords= in ArviZ, or use numpyro_lowmem.summary.",
        )
        values = self._source.read(tuple(selection))
        for axis, part in reversed(list(enumerate(key))):
            if not isinstance(part, slice):
                values = values.take(np.searchsorted(positions(selection[axis]), part), axis)
        return np.asarray(values)

    def __deepcopy__(self, memo: object) -> "_XarraySource":
        return self


def _to_dask(
    source: Source, dims: Sequence[str], chunks: Chunks, budget: Budget
) -> "dask.array.Array":
    """Wrap a source for Dask. `chunks` is "auto", a size, or a dict of either by dimension."""
    dask_module = require_extra("dask.array", "dask")
    nbytes = min(budget.nbytes // (_CHUNKS_PER_THREAD * usable_cores()), _MAX_CHUNK_BYTES)
    asked = [chunks.get(dim, "auto") if isinstance(chunks, Mapping) else chunks for dim in dims]
    whole = [axis for axis, size in enumerate(asked) if size in (-1, None)]
    auto = tile_shape(source.shape, source.chunks, max(nbytes // source.dtype.itemsize, 1), whole)
    return dask_module.from_array(
        _DaskSource(source),
        tuple(own if size == "auto" else size for size, own in zip(asked, auto, strict=True)),
        name=f"numpyro-lowmem-{uuid.uuid4().hex}",
        meta=np.empty((0,) * len(dims), source.dtype),
        fancy=False,
    )


def _group_by_chain(
    values: ArrayLike | DrawArray, chains: int, draws: int
) -> np.ndarray | DrawArray:
    """Add a chain axis: the run's chains if the number of draws matches, and else one chain."""
    if isinstance(values, DrawArray):
        source = values._source
        is_flat = source.shape[0] == 1 and values._merged
        if not (is_flat and chains > 1 and len(values) == chains * draws):
            return DrawArray(source)
        values = source.read(whole_region(source.shape))[0]
    values = np.asarray(values)
    if values.shape[:2] == (chains, draws):
        return values
    batch_shape = (chains, draws) if len(values) == chains * draws else (1, len(values))
    return values.reshape(*batch_shape, *values.shape[1:])

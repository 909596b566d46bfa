"""The two inputs of a batched map: a traced function of one draw, and the draws that it reads.

A *row* is one draw of every input. `Samples` holds the user's draws by site, `Rows` reads one site
in batches of rows, and `DrawFunction` computes one row.
"""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol, Self, runtime_checkable

import jax
import numpy as np

from .._arrays.draw_array import DrawArray, as_source
from .._arrays.origin import Origin, origin_of, site_of
from .._arrays.sources import MemorySource, Source, tile_shape, tiles, whole_region
from .._chunked.chunking import Chunking
from .._runtime.devices import aligned_empty, as_contiguous, to_host, uses_x64, without_keys
from .._runtime.options import Options, use_options
from .._runtime.types import Array, PyTree, Shape
from .._tracing import precision
from .._tracing.hashing import array_digest
from .._tracing.jaxpr import AnyJaxpr, Traced
from .._tracing.precision import x64_if

Row = Mapping[str, PyTree]
"""One draw of each input, by the input's name."""
SiteDraws = Array | DrawArray
"""The draws of one site, in memory or stored."""

Window = tuple[int, slice]
"""An axis of a draw, and the part of it that is read."""

_VALUES_PER_READ = 2**22


@runtime_checkable
class HasSamples(Protocol):
    """An `MCMC` or a `Run`."""

    def get_samples(self, group_by_chain: bool = ...) -> PyTree: ...


DrawsLike = Mapping[str, PyTree] | HasSamples
"""What a user may pass for posterior draws."""


@dataclasses.dataclass(frozen=True)
class DrawFunction:
    """A traced function of one draw, in one or more stages, such as a guide and then a model.

    A stage takes the inputs that it `reads`, followed by the results of the previous stage, and
    returns a list of arrays. Stock maps its stages one after the other, and doing the same gives
    the same rounding.
    """

    stages: tuple[Traced, ...]
    reads: tuple[tuple[str, ...], ...]
    shapes: PyTree
    """The shapes of the pytree that the function returns, before any pruning by `only`."""
    in_float64: bool = False
    """Whether it computes in float64 inside, and so must be compiled with x64 on."""

    @classmethod
    def of(cls, function: Callable[[Row], PyTree], row: Mapping[str, Shape]) -> "DrawFunction":
        """Trace a function from a row with these shapes to a pytree of arrays."""
        return cls((), (), []).then(lambda row, _: function(row), row)

    @classmethod
    def constant(cls, result: PyTree) -> "DrawFunction":
        """Wrap a result that is already computed, as that of a lone draw is."""
        return cls.of(lambda _: result, {})

    def then(
        self, function: Callable[[Row, PyTree], PyTree], row: Mapping[str, Shape]
    ) -> "DrawFunction":
        """Return the function with another stage, which takes the row and the result so far."""
        names, returned = tuple(row), []

        def stage(inputs: list[jax.Array], earlier: list[jax.Array]) -> list[jax.Array]:
            before = jax.tree.unflatten(jax.tree.structure(self.shapes), earlier)
            result = function(dict(zip(names, inputs, strict=True)), before)
            result = jax.tree.map(jax.numpy.asarray, result)
            returned.append(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), result))
            return [without_keys(leaf) for leaf in jax.tree.leaves(result)]

        traced = Traced.of(stage, list(row.values()), self.results)
        return DrawFunction((*self.stages, traced), (*self.reads, names), returned[0])

    def only(self, leaves: Sequence[int]) -> Self:
        """Prune the function to some leaves of its result, and to the inputs that they need."""
        stages: list[Traced] = []
        reads: list[tuple[str, ...]] = []
        for stage, names in zip(self.stages[::-1], self.reads[::-1], strict=True):
            cut = stage.only(leaves)
            leaves = [number for number, is_used in enumerate(cut.used[len(names) :]) if is_used]
            reads.insert(0, tuple(n for n, used in zip(names, cut.used, strict=False) if used))
            stages.insert(0, dataclasses.replace(cut, used=(True,) * sum(cut.used)))
        return dataclasses.replace(self, stages=tuple(stages), reads=tuple(reads))

    def only_site(self, name: str) -> Self:
        """Prune a function that returns a dict of arrays to one entry."""
        paths = [path for path, _ in jax.tree.leaves_with_path(self.shapes)]
        return self.only([paths.index((jax.tree_util.DictKey(name),))])

    def in_chunks(self, chunking: Chunking | None = None) -> Self:
        """Return the function with each stage that calls a chunked model tiled as a whole."""
        fused = (chunking or Chunking()).fuse
        with x64_if(self.in_float64):
            return dataclasses.replace(self, stages=tuple(map(fused, self.stages)))

    def with_own_constants(self) -> Self:
        """Return the function with copies of its constants, which later edits cannot change."""
        with x64_if(self.in_float64):
            stages = tuple(stage.with_own_constants() for stage in self.stages)
        return dataclasses.replace(self, stages=stages)

    @property
    def inputs(self) -> list[str]:
        """The names that any stage reads."""
        return list(dict.fromkeys(name for names in self.reads for name in names))

    @property
    def jaxprs(self) -> list[AnyJaxpr]:
        """The jaxpr of each stage."""
        return [stage.jaxpr for stage in self.stages]

    @property
    def results(self) -> list[Shape]:
        """The shapes of the arrays that it returns, with random keys as raw integers."""
        return list(self.stages[-1].leaf_shapes) if self.stages else []


class Rows:
    """Reads the draws of one site as a flat sequence of rows, whatever its batch axes."""

    def __init__(self, draws: SiteDraws, batch_ndims: int, window: Window | None = None) -> None:
        self.source: Source
        if isinstance(draws, DrawArray) and draws.ndim - batch_ndims == len(
            draws._source.shape[2:]
        ):
            self.source = as_source(draws, group_by_chain=batch_ndims == 2)
        else:
            values = to_host(draws)
            count = math.prod(values.shape[:batch_ndims])
            self.source = MemorySource(values.reshape(1, count, *values.shape[batch_ndims:]))
        # Stock, too, narrows 64-bit draws when x64 is off.
        dtype = jax.dtypes.canonicalize_dtype(self.source.dtype)
        self._window_slices = list(whole_region(self.source.shape[2:]))
        if window is not None:
            self._window_slices[window[0]] = window[1]
        self.row = jax.ShapeDtypeStruct(tuple(s.stop - s.start for s in self._window_slices), dtype)
        self._buffer: tuple[int, np.ndarray] = (0, np.empty(0))

    @property
    def row_bytes(self) -> int:
        return row_bytes([self.row])

    def read_one(self, index: int) -> np.ndarray:
        """Return one row, without reading ahead."""
        return self.read(index, 1, 1, 0)[0]

    def read(self, start: int, count: int, size: int, max_bytes: int) -> np.ndarray:
        """Return `count` rows from `start`, padded to `size` by repeating the last.

        Up to `max_bytes` of a stored chunk's other rows are buffered for the next call.
        """
        out, done = None, 0
        while done < count:
            first, rows = self._buffer
            if not first <= start + done < first + len(rows):
                self._buffer = (0, np.empty(0))
                del rows
                self._buffer = self._fetch(start + done, count - done, max_bytes)
                continue
            part = rows[start + done - first :][: count - done]
            if start + done + len(part) == first + len(rows):
                self._buffer = (0, np.empty(0))
            if len(part) == len(rows) == size and part.dtype == self.row.dtype:
                return as_contiguous(part)
            if out is None:
                out = aligned_empty((size, *self.row.shape), self.row.dtype)
            out[done : done + len(part)] = part
            done += len(part)
        assert out is not None
        out[count:] = out[count - 1]
        return out

    def _fetch(self, start: int, wanted: int, max_bytes: int) -> tuple[int, np.ndarray]:
        """Read consecutive rows of one chain. Return their start, and the rows."""
        draws, chunk_draws = self.source.shape[1], self.source.chunks[1]
        chain, draw = divmod(start, draws)
        stop = draw + wanted
        if chunk_draws > 1:  # to the end of this chunk
            stop = min(
                draw - draw % chunk_draws + chunk_draws,
                max(stop, draw + max_bytes // max(self.row_bytes, 1)),
            )
        selection = (slice(chain, chain + 1), slice(draw, min(stop, draws)))
        return start, self.source.read((*selection, *self._window_slices))[0]


@dataclasses.dataclass(frozen=True)
class Samples:
    """Draws by site, with the batch axes that all sites share."""

    arrays: Mapping[str, PyTree]
    batch_shape: tuple[int, ...]
    origin: Origin | None
    windows: Mapping[str, Window] = dataclasses.field(default_factory=dict)
    """The part to read, for the sites that are not read whole."""

    @classmethod
    def of(
        cls,
        arrays: Mapping[str, PyTree],
        batch_ndims: int,
        batch_shape: tuple[int, ...] | None = None,
    ) -> "Samples":
        """Check that the sites share their batch axes. `batch_shape` is for an empty dict."""
        shapes = {name: np.shape(draws)[:batch_ndims] for name, draws in arrays.items()}
        first, shared = next(iter(shapes.items()), (None, batch_shape or (1,) * batch_ndims))
        for name, shape in shapes.items():
            if shape != shared or len(shape) < batch_ndims:
                raise ValueError(
                    f"Batch shapes at site {name} and {first} should be the same {batch_ndims} "
                    f"axes, but are {shape} and {shared}. Give every site the same number "
                    "of draws. Draws grouped by chain have two batch axes, and others one."
                )
        if 0 in shared:
            raise ValueError(f"There are no draws: the batch shape is {shared}. Sample first.")
        return cls(arrays, shared, origin_of(arrays.values()))

    def without(self, names: Collection[str]) -> Self:
        """Return these draws less some sites."""
        arrays = {name: draws for name, draws in self.arrays.items() if name not in names}
        return dataclasses.replace(self, arrays=arrays)

    @property
    def count(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one draw of each site, as it is read."""
        shapes = {
            name: list(np.shape(x)[len(self.batch_shape) :]) for name, x in self.arrays.items()
        }
        for name, (axis, part) in self.windows.items():
            shapes[name][axis] = part.stop - part.start
        return {name: tuple(shape) for name, shape in shapes.items()}

    @property
    def origins(self) -> dict[str, Origin]:
        """The origin of each site that has one. A dict may mix the results of several calls."""
        return {name: found for name, x in self.arrays.items() if (found := origin_of([x]))}

    @property
    def sampled(self) -> list[str]:
        """The sites that are known to come unchanged from a sampler."""
        return [name for name, origin in self.origins.items() if origin.latents]

    @property
    def num_chains(self) -> int:
        """The number of chains for results: the run's, even if its draws came flattened."""
        if len(self.batch_shape) == 2:
            return self.batch_shape[0]
        origin = self.origin
        is_whole = origin is not None and origin.num_chains * origin.num_draws == self.count
        return origin.num_chains if origin is not None and is_whole else 1

    def rows(self) -> dict[str, Rows]:
        """Return a reader for each site, by its name as an input of a `DrawFunction`."""
        ndims = len(self.batch_shape)
        sites = self.arrays.items()
        return {input_name(name): Rows(x, ndims, self.windows.get(name)) for name, x in sites}

    def row_shapes(self) -> dict[str, Shape]:
        """Return the shape of one row of each input."""
        return {name: rows.row for name, rows in self.rows().items()}

    def by_site(self, row: Row) -> dict[str, PyTree]:
        """Return the draw in a row of inputs, keyed by site."""
        return {name: row[input_name(name)] for name in self.arrays}

    def trace(
        self, function: Callable[[dict[str, PyTree]], PyTree], in_float64: bool = False
    ) -> DrawFunction:
        """Trace a function of one draw. With `in_float64`, its results keep their usual dtypes."""
        shapes = self.row_shapes()
        if not in_float64 or uses_x64():
            return DrawFunction.of(lambda row: function(self.by_site(row)), shapes)

        def wide(row: Row) -> PyTree:
            result = function(precision.to_float64(self.by_site(row)))
            return precision.to_32_bit(jax.tree.map(jax.numpy.asarray, result))

        with x64_if(True):
            return dataclasses.replace(DrawFunction.of(wide, shapes), in_float64=True)


def row_bytes(shapes: Sequence[Shape]) -> int:
    """Return the total size of arrays with these shapes."""
    return sum(shape.size * shape.dtype.itemsize for shape in shapes)


def get_draws(samples: PyTree | HasSamples, group_by_chain: bool) -> PyTree:
    """Return the draws of an `MCMC` or a `Run`, and anything else unchanged.

    The draws of our own classes are not loaded, and keep the budget that they were opened under.
    """
    if isinstance(samples, HasSamples):
        with use_options(Options(lazy=True)):  # stock's method has no such argument
            return samples.get_samples(group_by_chain=group_by_chain)
    return samples


def get_draws_dict(samples: DrawsLike, group_by_chain: bool) -> Mapping[str, PyTree]:
    """Return `get_draws(samples)`, and raise unless that is a dict by site."""
    draws = get_draws(samples, group_by_chain)
    if not isinstance(draws, Mapping):
        raise TypeError(
            f"The draws must be a dict of arrays by site, a Run or an MCMC, not "
            f"{type(draws).__name__}. For a store, pass open_run(path)."
        )
    return draws


def input_name(site: object) -> str:
    """Return a site's name as an input of a `DrawFunction`. Fingerprints store it."""
    return f"the draws of {site!r}"


def describe_draws(draws: SiteDraws, source: Source, count: int, with_site: bool = True) -> str:
    """Identify a site's draws for a fingerprint: by their stored run, or else by a hash."""
    origin = origin_of([draws])
    if origin is None or origin.table_id is None:
        return hash_source(source)
    site = f", its site {site_of(draws)}" if with_site else ""
    return f"{count} of run {origin.table_id[:8]}{site}"


def hash_source(source: Source) -> str:
    """Hash an array of draws, a tile at a time."""
    digest = hashlib.sha256()
    for tile in tiles(source.shape, tile_shape(source.shape, source.chunks, _VALUES_PER_READ)):
        digest.update(array_digest(source.read(tile)).encode())
    return f"#{digest.hexdigest()[:16]}"

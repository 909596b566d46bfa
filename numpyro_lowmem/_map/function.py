"""`DrawFunction`: a function of one draw, traced."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self, runtime_checkable

import jax
import numpy as np

from .._arrays.draw_array import DrawArray, as_source
from .._arrays.origin import Origin, origin_of, site_of
from .._arrays.sources import MemorySource, Source, everything, tile_shape, tiles
from .._chunked.chunking import Chunking
from .._runtime.devices import aligned_empty, contiguous, to_host, uses_x64, without_keys
from .._runtime.options import Options, layered
from .._runtime.types import PyTree, Shape
from .._tracing import float64
from .._tracing.float64 import x64_if
from .._tracing.hashing import array_digest
from .._tracing.jaxpr import Traced

Row = Mapping[str, Any]
"""One draw of each input, by the input's name."""


@dataclasses.dataclass(frozen=True)
class DrawFunction:
    """One stage or several, such as a guide and then a model. Each returns a list of arrays.

    A stage takes the inputs that it `reads`, and then the results of the stage before it. Stock
    maps its stages one after the other, so we do too, and get the same rounding.
    """

    stages: tuple[Traced, ...]
    reads: tuple[tuple[str, ...], ...]
    shapes: PyTree
    """The pytree that the function returns, before `only` has cut it down."""
    in_float64: bool = False
    """Whether it computes in float64 inside, and so must be compiled with x64 on."""

    @classmethod
    def of(cls, function: Callable[[Row], PyTree], row: Mapping[str, Shape]) -> "DrawFunction":
        """Trace a function from a row with these shapes to a pytree of arrays."""
        return cls((), (), []).then(lambda row, _: function(row), row)

    def then(
        self, function: Callable[[Row, PyTree], PyTree], row: Mapping[str, Shape]
    ) -> "DrawFunction":
        """Add a stage, which is given the row and what this function returns."""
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
        """Cut it down to some leaves of its result, and to the inputs that they need."""
        stages: list[Traced] = []
        reads: list[tuple[str, ...]] = []
        for stage, names in zip(self.stages[::-1], self.reads[::-1], strict=True):
            cut = stage.only(leaves)
            leaves = [number for number, is_used in enumerate(cut.used[len(names) :]) if is_used]
            reads.insert(0, tuple(n for n, used in zip(names, cut.used, strict=False) if used))
            stages.insert(0, dataclasses.replace(cut, used=(True,) * sum(cut.used)))
        return dataclasses.replace(self, stages=tuple(stages), reads=tuple(reads))

    def only_site(self, name: str) -> Self:
        """`only`, for one entry of a function that returns a dict of arrays."""
        paths = [path for path, _ in jax.tree.leaves_with_path(self.shapes)]
        return self.only([paths.index((jax.tree_util.DictKey(name),))])

    def in_chunks(self, chunking: Chunking | None = None) -> Self:
        """The same function, with each stage that calls a chunked model cut as one."""
        fused = (chunking or Chunking()).fused
        with x64_if(self.in_float64):
            return dataclasses.replace(self, stages=tuple(map(fused, self.stages)))

    def with_own_constants(self) -> Self:
        """The same function, which no longer sees changes to the arrays that it used."""
        with x64_if(self.in_float64):
            stages = tuple(stage.with_own_constants() for stage in self.stages)
        return dataclasses.replace(self, stages=stages)

    @property
    def inputs(self) -> list[str]:
        """The names that any stage reads."""
        return list(dict.fromkeys(name for names in self.reads for name in names))

    @property
    def results(self) -> list[Shape]:
        """The arrays that it returns, with random keys as their integers."""
        return list(self.stages[-1].leaf_shapes) if self.stages else []


def row_bytes(shapes: Sequence[Shape]) -> int:
    return sum(shape.size * shape.dtype.itemsize for shape in shapes)


Window = tuple[int, slice]
"""An axis of a draw, and the part of it that is read."""


class Rows:
    """The draws of one site as a sequence of rows, whatever its batch axes."""

    def __init__(self, draws: Any, batch_ndims: int, window: Window | None = None) -> None:
        self.source: Source
        if isinstance(draws, DrawArray) and draws.ndim - batch_ndims == len(_event(draws)):
            self.source = as_source(draws, group_by_chain=batch_ndims == 2)
        else:
            values = to_host(draws)
            count = math.prod(values.shape[:batch_ndims])
            self.source = MemorySource(values.reshape(1, count, *values.shape[batch_ndims:]))
        # Stock, too, narrows 64-bit draws when x64 is off.
        dtype = jax.dtypes.canonicalize_dtype(self.source.dtype)
        self._part = list(everything(self.source.shape[2:]))
        if window is not None:
            self._part[window[0]] = window[1]
        self.row = jax.ShapeDtypeStruct(tuple(s.stop - s.start for s in self._part), dtype)
        self._held: tuple[int, np.ndarray] = (0, np.empty(0))

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row.shape) * self.row.dtype.itemsize

    def read(self, start: int, count: int, size: int, most_bytes: int) -> np.ndarray:
        """`count` rows from `start`, padded to `size` by repeating the last.

        Up to `most_bytes` of a chunk's other rows are held for the next call.
        """
        out, done = None, 0
        while done < count:
            first, rows = self._held
            if not first <= start + done < first + len(rows):
                self._held = (0, np.empty(0))
                del rows
                self._held = self._fetch(start + done, count - done, most_bytes)
                continue
            part = rows[start + done - first :][: count - done]
            if start + done + len(part) == first + len(rows):
                self._held = (0, np.empty(0))
            if len(part) == len(rows) == size and part.dtype == self.row.dtype:
                return contiguous(part)
            if out is None:
                out = aligned_empty((size, *self.row.shape), self.row.dtype)
            out[done : done + len(part)] = part
            done += len(part)
        assert out is not None
        out[count:] = out[count - 1]
        return out

    def _fetch(self, start: int, wanted: int, most_bytes: int) -> tuple[int, np.ndarray]:
        draws, grain = self.source.shape[1], self.source.chunks[1]
        chain, draw = divmod(start, draws)
        stop = draw + wanted
        if grain > 1:  # to the end of this chunk
            stop = min(
                draw - draw % grain + grain, max(stop, draw + most_bytes // max(self.row_bytes, 1))
            )
        selection = (slice(chain, chain + 1), slice(draw, min(stop, draws)))
        return start, self.source.read((*selection, *self._part))[0]


def _event(draws: DrawArray) -> tuple[int, ...]:
    return draws._source.shape[2:]


@runtime_checkable
class HasSamples(Protocol):
    """An `MCMC` or a `Run`."""

    def get_samples(self, group_by_chain: bool = ...) -> Any: ...


def draws_of(samples: Any, group_by_chain: bool) -> Any:
    """The draws of an `MCMC` or a `Run`. Anything else is taken to be draws already.

    Ours come with nothing loaded, and with the budget that they were opened under.
    """
    if isinstance(samples, HasSamples):
        with layered(Options(lazy=True)):  # stock's method has no such argument
            return samples.get_samples(group_by_chain=group_by_chain)
    return samples


def as_dict(samples: Any, group_by_chain: bool) -> Any:
    """The draws of a `Run` or an `MCMC`, or a dict of draws as it is."""
    samples = draws_of(samples, group_by_chain)
    if not isinstance(samples, Mapping):
        raise TypeError(
            f"The draws must be a dict of arrays by site, a Run or an MCMC, not "
            f"{type(samples).__name__}. For a store, pass open_run(path)."
        )
    return samples


@dataclasses.dataclass(frozen=True)
class Samples:
    """A dict of draws with their batch axes."""

    arrays: Mapping[str, Any]
    batch_shape: tuple[int, ...]
    origin: Origin | None
    windows: Mapping[str, Window] = dataclasses.field(default_factory=dict)
    """For the sites of which only a part is read."""

    @classmethod
    def of(
        cls, arrays: Any, batch_ndims: int, batch_shape: tuple[int, ...] | None = None
    ) -> "Samples":
        """Check that the sites agree. `batch_shape` is for when there is none."""
        shapes = {name: np.shape(draws)[:batch_ndims] for name, draws in arrays.items()}
        first = next(iter(shapes), None)
        for name, shape in shapes.items():
            if shape != shapes[first] or len(shape) < batch_ndims:  # type: ignore[index]
                raise ValueError(
                    f"Batch shapes at site {name} and {first} should be the same {batch_ndims} "
                    f"axes, but are {shape} and {shapes[first]}. Give every site the same number "  # type: ignore[index]
                    "of draws. Draws grouped by chain have two batch axes, and others one."
                )
        found = shapes[first] if first is not None else batch_shape or (1,) * batch_ndims
        if 0 in found:
            raise ValueError(f"There are no draws: the batch shape is {found}. Sample first.")
        return cls(arrays, found, origin_of(arrays.values()))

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
        """By site, where it is known. A dict may mix the results of several calls."""
        return {name: found for name, x in self.arrays.items() if (found := origin_of([x]))}

    @property
    def sampled(self) -> list[str]:
        """The sites that are known to be as a sampler made them."""
        return [name for name, origin in self.origins.items() if origin.latents]

    @property
    def num_chains(self) -> int:
        """The chains to store results in: the run's, even if its draws came flattened."""
        if len(self.batch_shape) == 2:
            return self.batch_shape[0]
        origin = self.origin
        is_whole = origin is not None and origin.num_chains * origin.num_draws == self.count
        return origin.num_chains if origin is not None and is_whole else 1

    def rows(self) -> dict[str, Rows]:
        """Each site as an input of a `DrawFunction`."""
        ndims = len(self.batch_shape)
        sites = self.arrays.items()
        return {input_name(name): Rows(x, ndims, self.windows.get(name)) for name, x in sites}

    def of_row(self, row: Row) -> dict[str, Any]:
        """One draw by site, out of a row of a function's inputs."""
        return {name: row[input_name(name)] for name in self.arrays}

    def trace(
        self, function: Callable[[dict[str, Any]], PyTree], in_float64: bool = False
    ) -> DrawFunction:
        """Trace a function of one of these draws. Its results have their usual dtypes."""
        shapes = {name: rows.row for name, rows in self.rows().items()}
        if not in_float64 or uses_x64():
            return DrawFunction.of(lambda row: function(self.of_row(row)), shapes)

        def wide(row: Row) -> PyTree:
            result = function(float64.widened(self.of_row(row)))
            return float64.narrowed(jax.tree.map(jax.numpy.asarray, result))

        with float64.x64_if(True):
            return dataclasses.replace(DrawFunction.of(wide, shapes), in_float64=True)


def input_name(site: object) -> str:
    return f"the draws of {site!r}"


_VALUES_PER_READ = 2**22


def describe_draws(draws: Any, source: Source, count: int, with_site: bool = True) -> str:
    """Those of a stored run are known by the run, and are not read."""
    origin = origin_of([draws])
    if origin is None or origin.table_id is None:
        return hashed(source)
    site = f", its site {site_of(draws)}" if with_site else ""
    return f"{count} of run {origin.table_id[:8]}{site}"


def hashed(source: Source) -> str:
    digest = hashlib.sha256()
    for tile in tiles(source.shape, tile_shape(source.shape, source.chunks, _VALUES_PER_READ)):
        digest.update(array_digest(source.read(tile)).encode())
    return f"#{digest.hexdigest()[:16]}"

"""Reading a table from a Zarr store: its draws, a fit's params, and the checks of its files."""

import bisect
import contextlib
import dataclasses
import itertools
import math
import threading
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts

from .._arrays.draw_array import PickledArray
from .._arrays.sources import (
    MemorySource,
    Region,
    Source,
    nbytes_of,
    region_shape,
    tile_shape,
    whole_region,
)
from .._pickles import stable
from .._runtime.devices import aligned_empty, as_host_array
from .._runtime.options import MiB
from .._runtime.types import Json, PyTree
from .cleanup import TemporaryStore, is_pickling_for_workers
from .errors import DamageError, StoreError, damage_error
from .host import HostTable
from .location import Location
from .manifest import Manifest, manifest_key, read_manifest
from .records import Record, read_header, read_record, record_key
from .schema import ArraySpec, Commit, Layout, Schema, skeleton_from_json, skeleton_to_json

# One request opens a file for each shard that it touches, and holds its chunks until it ends.
_FILES_PER_READ = 64
# The allocator then keeps that much for each thread, so a small read asks in small parts.
_MIN_READ_BYTES, _MAX_READ_BYTES = 2 * MiB, 8 * MiB


@stable
class DiskTable:
    """A table in a Zarr store, as it stood when it was opened or last refreshed."""

    in_memory = False
    has_had_parts = False
    """Whether a record has been seen whose arrays are in parts."""
    is_assigned = False
    """Whether `options(store=...)` chose the store, of which the script then knows nothing."""

    def __init__(
        self,
        location: Location,
        name: str,
        temporary: TemporaryStore | None = None,
        is_assigned: bool = False,
    ) -> None:
        self.is_assigned = is_assigned
        self.location = location
        self.name = name
        self.temporary = temporary
        """Held so that a temporary store lasts as long as anything that reads from it."""
        self.manifest = read_manifest(location, name)
        self._generation: bytes | None = None
        self._open: dict[tuple[int, str | None, int], ts.TensorStore] = {}
        self._lock = threading.Lock()
        self.refresh()

    @property
    def schema(self) -> Schema:
        return self.manifest.schema

    @property
    def layout(self) -> Layout:
        return self.manifest.layout

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(header.count for header in self.headers)

    def refresh(self) -> None:
        """Load the latest commits."""
        keys = (record_key(self.name, lane) for lane in range(self.layout.num_lanes))
        records = [read_header(self.location, key) for key in keys]
        self.headers = list(map(self._commit_of, records))
        self.has_had_parts |= any(record.parts for record in records)
        self._reload_manifest()
        if max(self.counts) > self.layout.num_draws:
            raise damage_error(
                self.location,
                f"A checkpoint in {self.location} counts more draws than its table has room for.",
            )

    def last_commit(self, lane: int) -> Commit:
        with self.kept_on_error():
            return self._commit_of(read_record(self.location, record_key(self.name, lane))[0])

    @contextlib.contextmanager
    def kept_on_error(self) -> Iterator[None]:
        """Keep a temporary store if the block raises, since the error tells the user its path."""
        try:
            yield
        except StoreError:
            if self.temporary is not None:
                self.temporary.keep()
            raise

    def source(self, field: int, count: int) -> Source:
        return DiskSource(self, field, count)

    def use_skeleton_of(self, schema: Schema) -> None:
        """Build draws in the writer's own pytree classes, which a manifest cannot name."""
        own = dataclasses.replace(self.schema, skeleton=schema.skeleton)
        self.manifest = dataclasses.replace(self.manifest, schema=own)

    def array(self, field: int, manifest: Manifest | None = None) -> ts.TensorStore:
        """Open a field's array at its full size, committed or not."""
        manifest = manifest or self.manifest
        spec, described = manifest.arrays[field], manifest.schema.fields[field]
        chains, draws = manifest.layout.num_chains, manifest.layout.num_draws
        key = (field, described.stored, draws)
        if key not in self._open:
            metadata = spec.metadata(described, chains, draws)
            self._open[key] = self.location.open_array(spec.key(described), metadata)
        return self._open[key]

    def read(self, field: int, selection: Region) -> np.ndarray:
        """Read committed draws of one field, and check that they are still this run's."""
        manifest = self.manifest
        try:
            values = self._read(field, selection, manifest)
        except DamageError:
            self._reload_manifest()
            if self.manifest.arrays[field] == manifest.arrays[field]:
                self._check_shard_access(field, selection)
                raise
            return self.read(field, selection)  # the writer has widened the field
        self._reload_manifest()
        return values

    def _read(self, field: int, selection: Region, manifest: Manifest) -> np.ndarray:
        described, spec = manifest.schema.fields[field], manifest.arrays[field]
        out = aligned_empty(region_shape(selection), jnp.dtype(described.dtype))
        if out.size == 0:
            return out
        array = self.array(field, manifest)
        most = min(max(out.nbytes // 4, _MIN_READ_BYTES), _MAX_READ_BYTES)
        spans = _request_shape(selection, spec, most // out.itemsize)

        def read(part: Region) -> np.ndarray:
            return self.location.attempt(
                f"read {described.name!r}",
                lambda: array.oindex[part].read().result(self.location.timeout),
                is_decoding=True,
            )

        for pieces in itertools.product(*map(_split_axis, selection, spans)):
            place, part = zip(*pieces, strict=True)
            values = read(part)
            if (values.shape, values.dtype) == (out.shape, out.dtype):
                return values
            out[place] = values
            del values
        return out

    def _check_shard_access(self, field: int, selection: Region) -> None:
        """Raise if a shard that seems to be missing is only unreachable. A plain read tells."""
        spec, (width, rows) = self.manifest.arrays[field], self.manifest.arrays[field].shard[:2]
        chains, draws = map(_as_sequence, selection[:2])
        reach = slice(chains[0] // width * width, chains[-1] + 1), draws[-1] + 1
        files = spec.files(self.schema.fields[field], *reach, draws[0] // rows * rows)
        most = None if self.location.bucket is None else _FILES_PER_READ
        for key, _, _ in itertools.islice(files, most):
            self.location.read(key, 1)

    def _commit_of(self, record: Record) -> Commit:
        if record.table_id != self.manifest.id:
            raise self._overwritten_error()
        return record.commit

    def _reload_manifest(self) -> None:
        key = manifest_key(self.name)
        with self._lock:
            raw, generation = self.location.read_versioned(key, self._generation)
            if generation == self._generation:
                return
            latest = None if raw is None else Manifest.decode(raw, self.location, key)
            if latest is None or latest.id != self.manifest.id:
                raise self._overwritten_error()
            schema = dataclasses.replace(latest.schema, skeleton=self.schema.skeleton)
            self.manifest = dataclasses.replace(latest, schema=schema)
            self._generation = generation

    def _overwritten_error(self) -> StoreError:
        return StoreError(
            f"The store at {self.location} was overwritten, moved or deleted after these draws "
            "were opened. Open it again with open_run. To keep draws, or arithmetic on them, "
            "beyond the life of their store, load them first with np.asarray."
        )

    def __reduce__(self) -> tuple[object, ...]:
        nbytes = self.schema.stored_nbytes * self.layout.num_chains * min(self.counts)
        if self.is_pickled_as_a_copy(nbytes):
            return HostTable.pickled_copy_of(self)
        state: dict[str, object] = {
            **vars(self),
            "temporary": None,
            "_open": {},
            "_generation": None,
        }
        return _revive, ({name: value for name, value in state.items() if name != "_lock"},)

    def is_pickled_as_a_copy(self, nbytes: int) -> bool:
        """Whether a pickle of this much of the table holds the draws, and not their path."""
        if self.is_assigned:
            return not is_pickling_for_workers()
        return self.temporary is not None and self.temporary.is_pickled_as_a_copy(nbytes)


@stable
class DiskSource:
    """The first `count` draws of a stored field."""

    def __init__(self, table: DiskTable, field: int, count: int) -> None:
        described = table.schema.fields[field]
        self._table, self._field = table, field
        self.shape: tuple[int, ...] = (table.layout.num_chains, count, *described.shape)
        self.dtype: np.dtype = jnp.dtype(described.dtype)
        self.chunks: tuple[int, ...] = table.manifest.arrays[field].chunk

    def read(self, selection: Region) -> np.ndarray:
        with self._table.kept_on_error():
            return self._table.read(self._field, selection)

    @property
    def is_pickled_as_an_array(self) -> bool:
        """Whether a `DrawArray` of it is pickled as a plain array, as the script expects."""
        return self._table.is_assigned and not is_pickling_for_workers()

    @property
    def is_pickled_as_a_path(self) -> bool:
        """Whether a pickled expression can refer to the store, in place of holding its values."""
        is_named = not self._table.is_assigned and self._table.temporary is None
        return is_named or is_pickling_for_workers()

    def __reduce__(self) -> tuple[object, ...]:
        if self._table.is_pickled_as_a_copy(nbytes_of(self)):
            return MemorySource, (PickledArray(self),)
        return DiskSource, (self._table, self._field, self.shape[1])


def _request_shape(selection: Region, spec: ArraySpec, most: int) -> list[int]:
    """Choose the extent of one request on each axis, so that its chunks have about `most` values.

    A chunk is read whole, however little of it is selected.
    """
    (width, rows), chunk = spec.shard[:2], spec.chunk[2:]
    touched = [
        size * _chunks_touched(a, size) for a, size in zip(selection[2:], chunk, strict=True)
    ]
    if files := min(most // (width * rows * math.prod(touched)), _FILES_PER_READ):
        return [width, rows * files, *spec.shard[2:]]
    tile = tile_shape(touched, chunk, max(most // (width * rows), math.prod(chunk)))
    return [
        width,
        rows,
        *(n if n < t else whole for n, t, whole in zip(tile, touched, spec.shard[2:], strict=True)),
    ]


def _chunks_touched(axis: slice | np.ndarray, size: int) -> int:
    """Return an upper bound on the chunks that a selection touches along one axis."""
    run = _as_sequence(axis)
    return min(int(run[-1]) // size - int(run[0]) // size + 1, len(run))


def _split_axis(axis: slice | np.ndarray, span: int) -> Iterator[tuple[slice, slice | np.ndarray]]:
    """Cut a selection at each multiple of `span`: where each piece goes, and what it selects."""
    picked, first = _as_sequence(axis), 0
    while first < len(picked):
        last = bisect.bisect_left(picked, (picked[first] // span + 1) * span, first)
        run = picked[first:last]
        piece = slice(run[0], run[-1] + 1, run.step) if isinstance(run, range) else run
        yield slice(first, last), piece
        first = last


def _as_sequence(axis: slice | np.ndarray) -> range | np.ndarray:
    return range(axis.start, axis.stop, axis.step or 1) if isinstance(axis, slice) else axis


@stable
def _revive(state: dict[str, object]) -> DiskTable:
    table = DiskTable.__new__(DiskTable)
    vars(table).update(state, _lock=threading.Lock())
    return table


@stable
def _same(table: HostTable) -> HostTable:
    """Return the table. Older pickles call this function."""
    return table


def missing_files(table: DiskTable) -> Iterator[str]:
    """Yield the missing shards that should hold committed draws, without reading any draws."""
    for number, spec in table.manifest.arrays.items():
        present = set(table.location.files_in(spec.key(table.schema.fields[number])))
        unlisted = (key for key, _, _ in _committed_shards(table, number) if key not in present)
        yield from itertools.filterfalse(table.location.has, unlisted)


def damaged_records(location: Location, table: str, layout: Layout) -> Iterator[str]:
    """Yield the commit records that are missing or fail their checksums."""
    for key in (record_key(table, lane) for lane in range(layout.num_lanes)):
        try:
            read_record(location, key)
        except DamageError:
            yield key


def damaged_files(table: DiskTable) -> Iterator[str]:
    """Yield every checkpoint and committed shard that is missing or fails its checksums."""
    yield from damaged_records(table.location, table.name, table.layout)
    for number in table.manifest.arrays:
        event = whole_region(table.schema.fields[number].shape)
        for key, chains, draws in _committed_shards(table, number):
            try:
                table.read(number, (chains, draws, *event))
            except DamageError:
                yield key


def _committed_shards(table: DiskTable, number: int) -> Iterator[tuple[str, slice, slice]]:
    spec, field = table.manifest.arrays[number], table.schema.fields[number]
    for lane, count in enumerate(table.counts):
        yield from spec.files(field, table.layout.chains(lane), count)


def describe_params(params: PyTree, state: Sequence[object]) -> tuple[Json, dict[str, jax.Array]]:
    """Return a commit's note on the params, and those arrays that are not in `state` already."""
    known = {id(leaf): f"state/{number}" for number, leaf in enumerate(state)}
    leaves, structure = jax.tree.flatten(params)
    names = [known.get(id(leaf), f"params/{number}") for number, leaf in enumerate(leaves)]
    tree = skeleton_to_json(jax.tree.unflatten(structure, range(len(leaves))))
    added = {name: leaf for name, leaf in zip(names, leaves, strict=True) if id(leaf) not in known}
    return {"tree": tree, "arrays": names}, added


def read_params(table: DiskTable) -> PyTree:
    """Read the params of a fit from its last commit."""
    commit = table.last_commit(0)
    if not commit.count:
        raise ValueError(f"The fit at {table.location} has committed no step yet.")
    if "params" not in commit.notes:
        raise ValueError(
            f"The fit at {table.location} was stored by release 0.1.0, which kept only its "
            'optimiser\'s state. To get the params, call `fit` as before with if_exists="resume".'
        )
    try:
        note = commit.notes["params"]
        arrays = [as_host_array(commit.arrays[name].copy()) for name in note["arrays"]]
        return jax.tree.map(arrays.__getitem__, skeleton_from_json(note["tree"]))
    except (LookupError, TypeError, ValueError) as error:
        raise damage_error(
            table.location, f"The params in {table.location} cannot be read."
        ) from error

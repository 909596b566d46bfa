"""The description of a table of draws, whether it is in memory or in a store.

A `Schema` lists the fields of one draw, a `Layout` gives the table's size, and an `ArraySpec` maps
a field to Zarr's files. `Readable` and `Writable` are the interfaces of all tables.
"""

import dataclasses
import hashlib
import itertools
import math
import re
import sys
import unicodedata
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from .._arrays.sources import Source
from .._pickles import stable
from .._runtime.options import KiB, MiB, even_split
from .._runtime.types import Json, PyTree

_MAX_NAME_BYTES = 120  # bytes, which leaves room under the usual limit of 255
_UNSAFE = re.compile(
    r"""[\x00-\x1f\x7f\ud800-\udfff/\\%~:*?"<>|]   # not in a file name, or ours
    | ^[.\ ] | [.\ ]\Z | ^_(?=_)                   # hidden, dropped by Windows, or Zarr's
    | \.(?=__lock\Z)                               # TensorStore's
    | ^.(?=.*_dim_\d+\Z)                           # xarray would take it for a coordinate""",
    re.VERBOSE,
)
_RESERVED = {"chain", "draw", "zarr.json"}
_WINDOWS_DEVICE = re.compile(
    r"(aux|con|nul|prn|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|\Z)", re.IGNORECASE
)

# A field whose block is smaller than this keeps several blocks in one file, which every commit
# rewrites. In a bucket a request costs more, and its bytes less.
SMALL_FILE = 256 * KiB
SMALL_OBJECT = 4 * MiB
# A chunk is one block of draws by some elements, so reading by draw and by element both move the
# data once. The width keeps all draws of one chunk's elements near _COLUMN_BYTES, for summaries,
# and the chunk above _MIN_CHUNK_BYTES, so that the shard's index stays a small share of it.
_COLUMN_BYTES = 16 * MiB
_MIN_CHUNK_BYTES = 32 * KiB
_MAX_CHUNK_WIDTH = 4096
# Less is not worth a store that earlier releases cannot open.
_MIN_COMPRESSED_BYTES = 64 * KiB
_CHECKSUM, _INDEX_ENTRY, _BLOSC_HEADER = 4, 16, 16

_CODECS: list[Json] = [
    {"name": "bytes", "configuration": {"endian": "little"}},
    {"name": "crc32c"},
]


@stable
@dataclasses.dataclass(frozen=True)
class Field:
    """One array of a draw: a site, or a statistic of the sampler."""

    name: str
    group: str
    shape: tuple[int, ...]
    dtype: str
    """The dtype that it is computed in and read back as."""
    stored: str | None
    """The dtype that it is kept in, or `None` if its draws go to a reducer instead."""
    key_impl: str | None = None
    """Set if the integers are typed random keys of this implementation."""
    widened_from: str | None = None
    """The narrow dtype that it overflowed. The draws before that are rounded to it."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of one draw as it is computed."""
        return self.size * jnp.dtype(self.dtype).itemsize

    @property
    def stored_nbytes(self) -> int:
        """The size of one draw as it is kept."""
        return self.size * np.dtype(self.stored).itemsize if self.stored else 0

    @property
    def reducer(self) -> str | None:
        """The name of the statistic that is kept in place of the draws. Format 1 has only one."""
        return "moments" if self.stored is None else None

    @property
    def kept_as(self) -> str:
        """The stored dtype, or the reducer's name."""
        return str(self.reducer or self.stored)

    @property
    def narrowed(self) -> bool:
        return not self.reducer and self.stored_nbytes < self.nbytes

    def widened(self) -> "Field":
        return dataclasses.replace(self, stored=storable(self.dtype), widened_from=self.stored)


@stable
@dataclasses.dataclass(frozen=True)
class Schema:
    """The fields of a draw, and the pytree that a reader gets, with field numbers as leaves."""

    fields: tuple[Field, ...]
    skeleton: PyTree

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.fields)

    @property
    def stored_nbytes(self) -> int:
        return sum(field.stored_nbytes for field in self.fields)

    @property
    def drawn(self) -> dict[int, Field]:
        """The fields whose draws are kept, by number."""
        return {number: field for number, field in enumerate(self.fields) if not field.reducer}

    @property
    def reduced(self) -> dict[int, Field]:
        """The fields whose draws go to a reducer, by number."""
        return {number: field for number, field in enumerate(self.fields) if field.reducer}

    def with_widened(self, number: int) -> "Schema":
        """Return the schema in which a narrowed field is kept in its own dtype."""
        fields = tuple(f.widened() if n == number else f for n, f in enumerate(self.fields))
        return dataclasses.replace(self, fields=fields)


@stable
@dataclasses.dataclass(frozen=True)
class Layout:
    """The size of a table of draws.

    A *lane* is `lane_width` consecutive chains that advance, and are committed, together.
    """

    num_chains: int
    num_draws: int
    block_size: int
    lane_width: int = 1

    @property
    def num_lanes(self) -> int:
        return self.num_chains // self.lane_width

    def chains(self, lane: int) -> slice:
        return slice(lane * self.lane_width, (lane + 1) * self.lane_width)

    def by_chain(self, counts: Iterable[int]) -> tuple[int, ...]:
        """Expand a count for each lane into a count for each chain."""
        return tuple(count for count in counts for _ in range(self.lane_width))

    def next_stop(self, count: int, most: int) -> int:
        """Return the end of a write of at most `most` draws from `count`, within one block."""
        block_end = count - count % self.block_size + self.block_size
        return min(block_end, count + most, self.num_draws)


@stable
@dataclasses.dataclass(frozen=True)
class Commit:
    """The record that a lane publishes in one atomic step, after its draws are durable."""

    count: int = 0
    """The draws in each of the lane's chains."""
    notes: Json = dataclasses.field(default_factory=dict)
    """Small plain data, such as the step number."""
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """The sampler's state and the running moments."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


class Readable(Protocol):
    """A table of draws, for reading."""

    @property
    def schema(self) -> Schema: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def counts(self) -> tuple[int, ...]:
        """The committed draws of each lane."""

    @property
    def in_memory(self) -> bool: ...

    def source(self, field: int, count: int) -> Source:
        """Return the first `count` draws of a field, in every chain."""

    def last_commit(self, lane: int) -> Commit: ...


class Writable(Readable, Protocol):
    """A table of draws, for one writer. Nothing written is visible until it is committed."""

    def write(self, lane: int, start: int, values: dict[int, np.ndarray]) -> None:
        """Store draws from `start` on, by field number, each shaped (chain, draw, *event)."""

    def widen(self, field: int) -> None:
        """Keep a narrowed field in its own dtype from now on."""

    def commit(self, lane: int, commit: Commit) -> None: ...

    def close(self) -> Readable:
        """Stop writing, and return the table for reading."""


@stable
@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """Where a field is stored, and in what pieces."""

    name: str
    shard: tuple[int, ...]
    """The shape of one file, along (chain, draw, *event)."""
    chunk: tuple[int, ...]
    separator: str
    """In the files' names. A narrowed array's differs, so its wider copy can stand beside it."""
    is_compressed: bool = False

    def to_json(self) -> Json:
        """Describe the array. Without compression, only the keys of format 1 are written."""
        return {k: v for k, v in vars(self).items() if k != "is_compressed" or self.is_compressed}

    def key(self, field: Field) -> str:
        return f"{field.group}/{self.name}"

    def metadata(self, field: Field, num_chains: int, num_draws: int) -> Json:
        """Return the array's `zarr.json`."""
        codecs = (
            _compressed_codecs(np.dtype(field.stored).itemsize) if self.is_compressed else _CODECS
        )
        if self.chunk != self.shard:
            sharding = {"chunk_shape": self.chunk, "codecs": codecs, "index_codecs": _CODECS}
            codecs = [{"name": "sharding_indexed", "configuration": sharding}]
        fills: Json = {"b": False, "f": "NaN", "c": ["NaN", "NaN"]}
        event_dims = [f"{self.name}_dim_{axis}" for axis in range(len(field.shape))]
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [num_chains, num_draws, *field.shape],
            "data_type": field.stored,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.shard}},
            "chunk_key_encoding": {
                "name": "default",
                "configuration": {"separator": self.separator},
            },
            "fill_value": fills.get(np.dtype(field.stored).kind, 0),
            "codecs": codecs,
            "dimension_names": ["chain", "draw", *event_dims],
            "attributes": {} if self.name == field.name else {"long_name": field.name},
        }

    def files(
        self, field: Field, chains: slice, count: int, start: int = 0
    ) -> Iterator[tuple[str, slice, slice]]:
        """Yield the key, chains and draws of each file that holds draws `start` to `count`."""
        width, rows = self.shard[:2]
        for chain, draw in itertools.product(
            range(chains.start, chains.stop, width), range(start, count if field.size else 0, rows)
        ):
            cell = ["c", chain // width, draw // rows, *[0] * len(field.shape)]
            yield (
                f"{self.key(field)}/{self.separator.join(map(str, cell))}",
                slice(chain, chain + width),
                slice(draw, min(draw + rows, count)),
            )

    def disk_bytes(self, field: Field, layout: Layout) -> int:
        """Return the array's size on disk, with its padding, checksums and indexes.

        For a compressed array, this and `file_bytes` are upper bounds.
        """
        files = layout.num_chains // self.shard[0] * math.ceil(layout.num_draws / self.shard[1])
        return files * self.file_bytes(field)

    def file_bytes(self, field: Field) -> int:
        chunks = math.prod(self.shard) // math.prod(self.chunk)
        chunk_bytes = math.prod(self.chunk) * np.dtype(field.stored).itemsize
        overhead = _CHECKSUM + _INDEX_ENTRY + _BLOSC_HEADER * self.is_compressed
        return chunks * (chunk_bytes + overhead) + _CHECKSUM if field.size else 0


def _compressed_codecs(itemsize: int) -> list[Json]:
    # Bit-shuffled, small integers are mostly runs of zeros, which LZ4 takes at memory's speed.
    settings = {"cname": "lz4", "clevel": 5, "shuffle": "bitshuffle", "blocksize": 0}
    blosc = {"name": "blosc", "configuration": {**settings, "typesize": itemsize}}
    return [_CODECS[0], blosc, _CODECS[1]]


def is_our_metadata(metadata: Json) -> bool:
    """Whether an array's `zarr.json` is as `ArraySpec.metadata` writes them."""
    try:
        codecs = metadata["codecs"]
        if codecs[0]["name"] == "sharding_indexed":
            codecs = codecs[0]["configuration"]["codecs"]
        ours = [_CODECS, *map(_compressed_codecs, (1, 2, 4, 8))]
        return codecs in ours and metadata["dimension_names"][:2] == ["chain", "draw"]
    except (LookupError, TypeError):
        return False


def plan_array(name: str, field: Field, layout: Layout, small: int) -> ArraySpec:
    """Choose the shard and chunk shapes of a field."""
    itemsize = np.dtype(field.stored).itemsize
    block_bytes = max(layout.block_size * field.stored_nbytes, 1)
    width = layout.lane_width if block_bytes < small else 1
    blocks = math.ceil(layout.num_draws / layout.block_size)
    rows = layout.block_size * even_split(blocks, max(small // (block_bytes * width), 1))

    for_columns = _COLUMN_BYTES // (max(layout.num_chains * layout.num_draws, 1) * itemsize)
    room = min(max(for_columns, _MIN_CHUNK_BYTES // (width * rows * itemsize), 1), _MAX_CHUNK_WIDTH)
    event: list[int] = []
    for size in reversed(field.shape):
        event.insert(0, even_split(size, max(room, 1)))
        room //= max(size, 1)
    padded = [max(math.ceil(size / c), 1) * c for size, c in zip(field.shape, event, strict=True)]
    # Floats hardly shrink. Nor do the sampler's statistics matter, which have one value a draw.
    is_countable = np.dtype(field.stored).kind in "biu" and field.size > 1 and not field.key_impl
    nbytes = field.stored_nbytes * layout.num_chains * layout.num_draws
    return ArraySpec(
        name=name,
        shard=(width, rows, *padded),
        chunk=(width, rows, *event),
        separator="." if field.narrowed else "/",
        is_compressed=is_countable and nbytes >= _MIN_COMPRESSED_BYTES,
    )


def is_reserved_here(name: str) -> bool:
    """Whether this system takes a name for a device, as Windows does with any extension."""
    return sys.platform == "win32" and _WINDOWS_DEVICE.match(name) is not None


def array_names(names: Sequence[str], as_folders: bool = False) -> list[str]:
    """Choose an array name for each of a group's `names`, distinct even if case is ignored.

    With `as_folders`, they are to name folders on this machine.
    """
    result = [""] * len(names)
    taken: dict[str, int] = {}
    # Of "sigma" and "Sigma", the lower-case one keeps its name.
    for i in sorted(range(len(names)), key=lambda i: names[i], reverse=True):
        escaped = _escape(names[i], as_folders)
        folded = unicodedata.normalize("NFC", escaped).casefold()
        repeats = taken[folded] = taken.get(folded, -1) + 1
        result[i] = f"{escaped}~{repeats}" if repeats else escaped
    return result


def _escape(name: str, as_folder: bool) -> str:
    escaped = _UNSAFE.sub(lambda match: _percent_encode(match[0]), name) or "%"
    if escaped.casefold() in _RESERVED or (as_folder and is_reserved_here(escaped)):
        escaped = _percent_encode(escaped[0]) + escaped[1:]
    raw = escaped.encode()
    if len(raw) > _MAX_NAME_BYTES:
        head = raw[: _MAX_NAME_BYTES - 20].decode(errors="ignore")
        return f"{head}~h{hashlib.sha256(raw).hexdigest()[:16]}"
    return escaped


def _percent_encode(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode(errors="surrogatepass"))


def storable(dtype: DTypeLike | None) -> str:
    """Return the dtype that keeps `dtype` without loss and that every Zarr reader knows.

    One bfloat16 array makes a whole tree unreadable to zarr-python.
    """
    own = jnp.dtype(dtype)
    if own.kind in "biufc" and own.type.__module__ == "numpy":
        return own.name
    if jnp.issubdtype(own, jnp.number):
        return "float32" if jnp.issubdtype(own, jnp.floating) else "int8"
    raise TypeError(f"Cannot collect values of dtype {own}. Only numbers and booleans are stored.")


def children(node: PyTree) -> list[tuple[Hashable, PyTree]] | None:
    """Return a pytree node's children with their keys, or `None` for a leaf."""
    if isinstance(node, dict):
        return list(node.items())
    pairs, _ = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda other: other is not node)
    if len(pairs) == 1 and not pairs[0][0]:
        return None
    return [(key_name(path[0]), child) for path, child in pairs]


def key_name(entry: object) -> Hashable:
    """Return the dict key, attribute name or position in one step of a JAX key path."""
    return next(getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name))


def skeleton_to_json(node: PyTree) -> Json | int | None:
    """Describe a skeleton in plain data. A class of the user's becomes a dict of its fields."""
    if node is None or isinstance(node, int):
        return node
    pairs = children(node) or []
    if type(node) in (list, tuple):
        return {type(node).__name__: [skeleton_to_json(child) for _, child in pairs]}
    return {"dict": [[_key_to_json(key), skeleton_to_json(child)] for key, child in pairs]}


def skeleton_from_json(data: object) -> PyTree:
    if not isinstance(data, dict):
        return data
    if "dict" in data:
        return {_key_from_json(key): skeleton_from_json(child) for key, child in data["dict"]}
    if "list" in data:
        return [skeleton_from_json(child) for child in data["list"]]
    return tuple(skeleton_from_json(child) for child in data["tuple"])


def _key_to_json(key: object) -> object:
    if isinstance(key, tuple):
        return [_key_to_json(part) for part in key]
    return key if isinstance(key, str | int | float) else str(key)


def _key_from_json(key: object) -> object:
    return tuple(map(_key_from_json, key)) if isinstance(key, list) else key

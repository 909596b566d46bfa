"""How a field is laid out as a Zarr v3 array."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._pickles import stable
from .._runtime.sizes import KiB, MiB, even_split
from .protocol import Layout
from .schema import Field

# A field whose block is smaller than this keeps several blocks in one file, which every commit
# rewrites. In a bucket a request costs more, and its bytes less.
SMALL_FILE = 256 * KiB
SMALL_OBJECT = 4 * MiB
# A chunk is one block of draws by some elements, so reading by draw and by element both move the
# data once. The width keeps all draws of one chunk's elements near _COLUMN bytes, for summaries,
# and the chunk itself above _LEAST_CHUNK, so that the shard's index stays a small share of it.
_COLUMN = 16 * MiB
_LEAST_CHUNK = 32 * KiB
_WIDEST = 4096
# Less is not worth a store that earlier releases cannot open.
_LEAST_COMPRESSED = 64 * KiB
_CHECKSUM, _INDEX_ENTRY, _BLOSC_HEADER = 4, 16, 16

_CODECS: list[dict[str, Any]] = [
    {"name": "bytes", "configuration": {"endian": "little"}},
    {"name": "crc32c"},
]


@stable
@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """Where a field is stored, and in what pieces."""

    name: str
    shard: tuple[int, ...]
    """What one file holds, along (chain, draw, *event)."""
    chunk: tuple[int, ...]
    separator: str
    """In the files' names. A narrowed array's differs, so its wider copy can stand beside it."""
    is_compressed: bool = False

    def to_json(self) -> dict[str, Any]:
        """Without compression, just what format 1 knows."""
        return {k: v for k, v in vars(self).items() if k != "is_compressed" or self.is_compressed}

    def key(self, field: Field) -> str:
        return f"{field.group}/{self.name}"

    def metadata(self, field: Field, num_chains: int, num_draws: int) -> dict[str, Any]:
        """The array's `zarr.json`."""
        codecs = _compressing(np.dtype(field.stored).itemsize) if self.is_compressed else _CODECS
        if self.chunk != self.shard:
            sharding = {"chunk_shape": self.chunk, "codecs": codecs, "index_codecs": _CODECS}
            codecs = [{"name": "sharding_indexed", "configuration": sharding}]
        fills: dict[str, Any] = {"b": False, "f": "NaN", "c": ["NaN", "NaN"]}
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
        """The files that hold draws `start` to `count` of `chains`, with what each holds."""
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
        """The size of the whole array on disk, with its padding, checksums and indexes.

        For a compressed array, this and `file_bytes` are the most that it can come to.
        """
        files = layout.num_chains // self.shard[0] * math.ceil(layout.num_draws / self.shard[1])
        return files * self.file_bytes(field)

    def file_bytes(self, field: Field) -> int:
        chunks = math.prod(self.shard) // math.prod(self.chunk)
        chunk_bytes = math.prod(self.chunk) * np.dtype(field.stored).itemsize
        overhead = _CHECKSUM + _INDEX_ENTRY + _BLOSC_HEADER * self.is_compressed
        return chunks * (chunk_bytes + overhead) + _CHECKSUM if field.size else 0


def _compressing(itemsize: int) -> list[dict[str, Any]]:
    """Sorted by bit, small integers are mostly runs of zeros, which LZ4 takes at memory's speed."""
    settings = {"cname": "lz4", "clevel": 5, "shuffle": "bitshuffle", "blocksize": 0}
    blosc = {"name": "blosc", "configuration": {**settings, "typesize": itemsize}}
    return [_CODECS[0], blosc, _CODECS[1]]


def is_our_metadata(metadata: Any) -> bool:
    """Whether an array's `zarr.json` is as `ArraySpec.metadata` writes them."""
    try:
        codecs = metadata["codecs"]
        if codecs[0]["name"] == "sharding_indexed":
            codecs = codecs[0]["configuration"]["codecs"]
        ours = [_CODECS, *map(_compressing, (1, 2, 4, 8))]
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

    for_columns = _COLUMN // (max(layout.num_chains * layout.num_draws, 1) * itemsize)
    room = min(max(for_columns, _LEAST_CHUNK // (width * rows * itemsize), 1), _WIDEST)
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
        is_compressed=is_countable and nbytes >= _LEAST_COMPRESSED,
    )

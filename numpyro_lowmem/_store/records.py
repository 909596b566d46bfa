"""Commit records: a JSON header and raw arrays in one file, so one rename publishes them all.

S3 takes at most 5 GiB in one object, so in a bucket large arrays are written first, as parts that
the record names. No two commits share a part's name, so new parts stand beside the old until the
record is swapped.
"""

import contextlib
import dataclasses
import json
import math
import re
import struct
import zlib
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from .._runtime.messages import escape_unprintable
from .._runtime.options import MiB
from .._runtime.types import Json
from .errors import DamageError, StoreError, damage_error
from .location import Location
from .manifest import MAX_DRAWS, PRIVATE, check_count, check_shape, parse_json
from .schema import Commit, storable

_MAGIC = b"LOWMEM\r\n"
_PREFIX = struct.Struct("<8sII")  # the magic, the header's length, the header's CRC-32
_READ_ATTEMPTS = 5
# Far below the limit, since a request is copied in memory and is repeated whole when it fails.
PART_BYTES = 256 * MiB
PART_SUFFIX = r"\.part-(?P<serial>\d+)-[0-9a-f]+-\d+"


@dataclasses.dataclass(frozen=True)
class Parts:
    """The objects that hold a record's arrays, named after the commit that wrote them.

    Later records of the same arrays still name these objects.
    """

    serial: int
    writer: str
    count: int

    def keys(self, record_key: str) -> Iterator[str]:
        return (f"{record_key}.part-{self.serial}-{self.writer}-{n}" for n in range(self.count))


@dataclasses.dataclass(frozen=True)
class Record:
    """A commit, with the table that it belongs to and the writer that made it."""

    table_id: str
    writer: str
    serial: int
    """Makes every record's bytes new, for stores whose generations are hashes of the content."""
    commit: Commit
    parts: Parts | None = None
    """Where its arrays are, unless they follow its header."""

    @property
    def payloads(self) -> list[memoryview]:
        """The bytes of each array."""
        arrays = self.commit.arrays.values()
        return [np.ascontiguousarray(a).reshape(-1).view(np.uint8).data for a in arrays]

    def encode(self) -> bytes:
        payloads = self.payloads
        entries = [
            {"name": name, "dtype": a.dtype.name, "shape": a.shape, "crc32": zlib.crc32(payload)}
            for (name, a), payload in zip(self.commit.arrays.items(), payloads, strict=True)
        ]
        fields = {
            "table_id": self.table_id,
            "writer": self.writer,
            "serial": self.serial,
            "count": self.commit.count,
            "notes": self.commit.notes,
            "arrays": entries,
        }
        if self.parts is not None:
            fields["parts"], payloads = vars(self.parts), []
        header = json.dumps(fields).encode()
        return b"".join([_PREFIX.pack(_MAGIC, len(header), zlib.crc32(header)), header, *payloads])


def record_key(table: str, lane: int) -> str:
    return f"{PRIVATE}/{table}/commit-{lane}"


def read_record(location: Location, key: str) -> tuple[Record, bytes]:
    """Read and verify a whole record. Return it with its generation."""
    for _ in range(_READ_ATTEMPTS):
        raw, generation = _read_whole(location, key)
        with _decoding(location, key):
            record, entries, payload = _decode_header(raw)
        if record.parts is not None:
            try:
                payload = read_parts(location, key, record.parts)
            except DamageError:
                if read_header(location, key).parts == record.parts:
                    raise
                continue  # the writer has committed again, and deleted these
        with _decoding(location, key):
            record.commit.arrays.update(_decode_arrays(entries, payload))
        return record, generation
    raise StoreError(
        f"The checkpoint {key} in {location} is replaced more quickly than it can be read from "
        "here. Read it when its writer has stopped."
    )


def read_header(location: Location, key: str) -> Record:
    """Read a record without its arrays, which may be large."""
    with contextlib.suppress(DamageError), _decoding(location, key):
        prefix = location.read(key, _PREFIX.size) or b""
        return _decode_header(location.read(key, _PREFIX.size + _PREFIX.unpack(prefix)[1]) or b"")[
            0
        ]
    # Either the writer replaced it between the two reads, or it is damaged.
    raw, _ = _read_whole(location, key)
    with _decoding(location, key):
        return _decode_header(raw)[0]


def _read_whole(location: Location, key: str) -> tuple[bytes, bytes]:
    raw, generation = location.read_versioned(key)
    if raw is None:
        raise location.missing_file_error(key)
    return raw, generation


@contextlib.contextmanager
def _decoding(location: Location, key: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, struct.error) as error:
        what = f"Cannot read the checkpoint {key} in {location}: {escape_unprintable(error)}."
        raise damage_error(location, what) from error


def _decode_header(raw: bytes) -> tuple[Record, list[Json], memoryview]:
    """Return the record without its arrays, their descriptions, and the bytes after the header."""
    magic, length, checksum = _PREFIX.unpack_from(raw)
    end = _PREFIX.size + length
    if magic != _MAGIC or zlib.crc32(raw[_PREFIX.size : end]) != checksum:
        raise ValueError("its header's checksum is wrong")
    header = parse_json(raw[_PREFIX.size : end])
    commit = Commit(check_count(header["count"], "count", MAX_DRAWS), _decode_notes(header))
    serial = check_count(header["serial"], "serial", 2**63)
    record = Record(header["table_id"], header["writer"], serial, commit, _decode_parts(header))
    return record, header["arrays"], memoryview(raw)[end:]


def _decode_notes(header: Json) -> Json:
    notes = dict(header["notes"])
    for number in (notes.get("step", 0), *notes.get("divergences", ())):
        check_count(number, "a count of steps", 2**63)
    return notes


def _decode_parts(header: Json) -> Parts | None:
    if "parts" not in header:
        return None
    found = Parts(**header["parts"])
    check_count(found.serial, "the serial of its parts", 2**63)
    check_count(found.count, "the number of its parts", 2**63)
    if not re.fullmatch("[0-9a-f]+", found.writer):
        raise ValueError("the name of its parts is not valid")
    return found


def _decode_arrays(entries: list[Json], rest: memoryview) -> Iterator[tuple[str, np.ndarray]]:
    for entry in entries:
        dtype = jnp.dtype(entry["dtype"])
        storable(dtype)  # numbers only
        payload = rest[: math.prod(check_shape(entry["shape"])) * dtype.itemsize]
        if zlib.crc32(payload) != entry["crc32"]:
            raise ValueError(f"the checksum of {entry['name']!r} is wrong")
        yield entry["name"], np.frombuffer(payload, np.uint8).view(dtype).reshape(entry["shape"])
        rest = rest[len(payload) :]


def needs_parts(location: Location, nbytes: int) -> bool:
    return location.bucket is not None and nbytes > PART_BYTES


def write_parts(
    location: Location, key: str, serial: int, writer: str, payloads: Sequence[memoryview]
) -> Parts:
    """Write the payloads end to end, for the record at `key`."""
    parts = Parts(serial, writer, -(-sum(map(len, payloads)) // PART_BYTES))
    for name, content in zip(parts.keys(key), _cut_into_parts(payloads), strict=True):
        location.write(name, content)
    return parts


def read_parts(location: Location, key: str, parts: Parts) -> memoryview:
    whole = bytearray()
    for name in parts.keys(key):
        if (content := location.read(name)) is None:
            raise location.missing_file_error(name)
        whole += content
    return memoryview(whole).toreadonly()


def delete_outdated_parts(location: Location, key: str, serial: int, current: Parts | None) -> None:
    """Delete unused parts up to commit `serial`. Later ones may be a successor's."""
    kept = set(current.keys(key) if current else ())
    listed = (re.fullmatch(re.escape(key) + PART_SUFFIX, name) for name in location.keys(f"{key}."))
    older = (found[0] for found in listed if found and int(found["serial"]) <= serial)
    location.delete([name for name in older if name not in kept])


def _cut_into_parts(payloads: Sequence[memoryview]) -> Iterator[bytes]:
    pieces: list[memoryview] = []
    room = PART_BYTES
    for rest in payloads:
        while len(rest) >= room:
            yield b"".join([*pieces, rest[:room]])
            pieces, room, rest = [], PART_BYTES, rest[room:]
        pieces.append(rest)
        room -= len(rest)
    if room < PART_BYTES:
        yield b"".join(pieces)

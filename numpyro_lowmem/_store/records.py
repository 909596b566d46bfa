"""Commit records: a JSON header and raw arrays in one file, so one rename publishes them all."""

import dataclasses
import json
import math
import struct
import zlib
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._runtime.messages import plain
from .errors import StoreError
from .limits import MOST_DRAWS, count, parse_json, shape_of
from .location import Location, damaged
from .manifest import PRIVATE
from .protocol import Commit
from .schema import storable

_MAGIC = b"LOWMEM\r\n"
_PREFIX = struct.Struct("<8sII")  # the magic, the header's length, the header's CRC-32


@dataclasses.dataclass(frozen=True)
class Record:
    """A commit, with the table that it belongs to and the writer that made it."""

    table_id: str
    writer: str
    serial: int
    """Makes every record's bytes new, for stores whose generations are hashes of the content."""
    commit: Commit

    def encode(self) -> bytes:
        arrays = self.commit.arrays
        payloads = [
            np.ascontiguousarray(a).reshape(-1).view(np.uint8).data for a in arrays.values()
        ]
        entries = [
            {"name": name, "dtype": a.dtype.name, "shape": a.shape, "crc32": zlib.crc32(payload)}
            for (name, a), payload in zip(arrays.items(), payloads, strict=True)
        ]
        header = json.dumps(
            {
                "table_id": self.table_id,
                "writer": self.writer,
                "serial": self.serial,
                "count": self.commit.count,
                "notes": self.commit.notes,
                "arrays": entries,
            }
        ).encode()
        return b"".join([_PREFIX.pack(_MAGIC, len(header), zlib.crc32(header)), header, *payloads])


def record_key(table: str, lane: int) -> str:
    return f"{PRIVATE}/{table}/commit-{lane}"


def read_record(location: Location, key: str) -> tuple[Record, bytes]:
    """A whole record, checked, and its generation."""
    raw, generation = location.read_versioned(key)
    return _decode(raw, location, key, with_arrays=True), generation


def read_header(location: Location, key: str) -> Record:
    """A record without its arrays, which may be large."""
    try:
        prefix = location.read(key, _PREFIX.size) or b""
        raw = location.read(key, _PREFIX.size + _PREFIX.unpack(prefix)[1])
        return _decode(raw, location, key, with_arrays=False)
    except (StoreError, struct.error):
        # Either the writer replaced it between the two reads, or it is damaged.
        return read_record(location, key)[0]


def _decode(raw: bytes | None, location: Location, key: str, with_arrays: bool) -> Record:
    try:
        if raw is None:
            raise ValueError("it is missing")
        magic, length, checksum = _PREFIX.unpack_from(raw)
        offset = _PREFIX.size + length
        if magic != _MAGIC or zlib.crc32(raw[_PREFIX.size : offset]) != checksum:
            raise ValueError("its header's checksum is wrong")
        header = parse_json(raw[_PREFIX.size : offset])
        arrays = {}
        for entry in header["arrays"] if with_arrays else ():
            arrays[entry["name"]] = _array(entry, memoryview(raw)[offset:])
            offset += arrays[entry["name"]].nbytes
        commit = Commit(count(header["count"], "count", MOST_DRAWS), _notes(header), arrays)
        serial = count(header["serial"], "serial", 2**63)
        return Record(header["table_id"], header["writer"], serial, commit)
    except (KeyError, TypeError, ValueError, struct.error) as error:
        raise StoreError(
            f"Cannot read the checkpoint {key} in {location}: {plain(error)}. {damaged(location)}"
        ) from error


def _notes(header: dict[str, Any]) -> dict[str, Any]:
    notes = dict(header["notes"])
    for number in (notes.get("step", 0), *notes.get("divergences", ())):
        count(number, "a count of steps", 2**63)
    return notes


def _array(entry: dict[str, Any], rest: memoryview) -> np.ndarray:
    dtype = jnp.dtype(entry["dtype"])
    storable(dtype)  # numbers only
    payload = rest[: math.prod(shape_of(entry["shape"])) * dtype.itemsize]
    if zlib.crc32(payload) != entry["crc32"]:
        raise ValueError(f"the checksum of {entry['name']!r} is wrong")
    return np.frombuffer(payload, np.uint8).view(dtype).reshape(entry["shape"])

"""Commit records: a JSON header and raw arrays in one file, so one rename publishes them all."""

import dataclasses
import json
import math
import struct
import zlib
from typing import Any

import jax.numpy as jnp
import numpy as np

from .errors import StoreError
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
        header = json.loads(raw[_PREFIX.size : offset])
        arrays = {}
        for entry in header["arrays"] if with_arrays else ():
            arrays[entry["name"]] = _array(entry, memoryview(raw)[offset:])
            offset += arrays[entry["name"]].nbytes
        commit = Commit(header["count"], header["notes"], arrays)
        return Record(header["table_id"], header["writer"], header["serial"], commit)
    except (KeyError, TypeError, ValueError, struct.error) as error:
        raise StoreError(
            f"Cannot read the checkpoint {key} in {location}: {error}. {damaged(location)}"
        ) from error


def _array(entry: dict[str, Any], rest: memoryview) -> np.ndarray:
    dtype = jnp.dtype(entry["dtype"])
    storable(dtype)  # numbers only
    payload = rest[: math.prod(entry["shape"]) * dtype.itemsize]
    if zlib.crc32(payload) != entry["crc32"]:
        raise ValueError(f"the checksum of {entry['name']!r} is wrong")
    return np.frombuffer(payload, np.uint8).view(dtype).reshape(entry["shape"])

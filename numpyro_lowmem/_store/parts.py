"""The arrays of a commit record as several objects, since S3 takes at most 5 GiB in one.

No two commits share a name, so new parts stand beside the old until the record is swapped.
"""

import dataclasses
import re
from collections.abc import Iterator, Sequence

from .._runtime.sizes import MiB
from .location import Location

# Far below the limit, since a request is copied in memory and is repeated whole when it fails.
PART_BYTES = 256 * MiB
SUFFIX = r"\.part-(?P<serial>\d+)-[0-9a-f]+-\d+"


@dataclasses.dataclass(frozen=True)
class Parts:
    """The commit that wrote them, which later records of the same arrays still name."""

    serial: int
    writer: str
    count: int

    def keys(self, record_key: str) -> Iterator[str]:
        return (f"{record_key}.part-{self.serial}-{self.writer}-{n}" for n in range(self.count))


def are_needed(location: Location, nbytes: int) -> bool:
    return location.bucket is not None and nbytes > PART_BYTES


def write(
    location: Location, key: str, serial: int, writer: str, payloads: Sequence[memoryview]
) -> Parts:
    """Write the payloads end to end, for the record at `key`."""
    parts = Parts(serial, writer, -(-sum(map(len, payloads)) // PART_BYTES))
    for name, content in zip(parts.keys(key), _cut(payloads), strict=True):
        location.write(name, content)
    return parts


def read(location: Location, key: str, parts: Parts) -> memoryview:
    whole = bytearray()
    for name in parts.keys(key):
        if (content := location.read(name)) is None:
            raise location.lacking(name)
        whole += content
    return memoryview(whole).toreadonly()


def delete_outdated(location: Location, key: str, serial: int, current: Parts | None) -> None:
    """Once commit `serial` stands. A later commit's parts may be those of a writer's successor."""
    kept = set(current.keys(key) if current else ())
    listed = (re.fullmatch(re.escape(key) + SUFFIX, name) for name in location.keys(f"{key}."))
    older = (found[0] for found in listed if found and int(found["serial"]) <= serial)
    location.delete([name for name in older if name not in kept])


def _cut(payloads: Sequence[memoryview]) -> Iterator[bytes]:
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

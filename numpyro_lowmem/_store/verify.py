"""Looking for lost and damaged files."""

import itertools
from collections.abc import Iterator

from .._arrays.tiles import everything
from .disk import DiskTable
from .errors import DamageError
from .location import Location
from .protocol import Layout
from .records import read_record, record_key


def missing_files(table: DiskTable) -> Iterator[str]:
    """The shards that hold committed draws and are not there. It reads no draws."""
    for number, spec in table.manifest.arrays.items():
        present = set(table.location.files_in(spec.key(table.schema.fields[number])))
        unlisted = (key for key, _, _ in _committed(table, number) if key not in present)
        yield from itertools.filterfalse(table.location.has, unlisted)


def damaged_records(location: Location, table: str, layout: Layout) -> Iterator[str]:
    """The commit records that are missing or fail their checksums."""
    for key in (record_key(table, lane) for lane in range(layout.num_lanes)):
        try:
            read_record(location, key)
        except DamageError:
            yield key


def damaged_files(table: DiskTable) -> Iterator[str]:
    """Every checkpoint and committed shard that is missing or fails its checksums."""
    yield from damaged_records(table.location, table.name, table.layout)
    for number in table.manifest.arrays:
        event = everything(table.schema.fields[number].shape)
        for key, chains, draws in _committed(table, number):
            try:
                table.read(number, (chains, draws, *event))
            except DamageError:
                yield key


def _committed(table: DiskTable, number: int) -> Iterator[tuple[str, slice, slice]]:
    spec, field = table.manifest.arrays[number], table.schema.fields[number]
    for lane, count in enumerate(table.counts):
        yield from spec.files(field, table.layout.chains(lane), count)

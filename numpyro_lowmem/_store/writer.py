"""Writing a table to a Zarr store: the commit protocol. See docs/format.md.

Draws go to their shards first. One compare-and-swap of the lane's record then publishes them,
with the state that continues from them. The Zarr metadata follows, and may only lag.
"""

import contextlib
import dataclasses
import json
import math
import time
from collections.abc import Iterable

import numpy as np
import tensorstore as ts

from .._arrays.sources import Source, whole_region
from .._runtime.options import MiB
from .._runtime.types import Json
from . import cleanup
from .errors import DamageError, ReplacedError, StoreError, damage_error
from .lease import FencingToken, Lease, replaced_error
from .manifest import PARTS_VERSION, Catalog, Manifest, manifest_key
from .reader import DiskTable
from .records import (
    Parts,
    Record,
    delete_outdated_parts,
    needs_parts,
    read_record,
    record_key,
    write_parts,
)
from .schema import Commit, Layout, Readable, Schema

# TensorStore holds about two more copies of whatever it is writing.
_BYTES_IN_FLIGHT = 4 * MiB
# A bucket is fast only with several requests at once, and GCS takes one write a second to a name.
_BUCKET_BYTES_IN_FLIGHT = 32 * MiB
_BUCKET_PUBLISH_SECONDS = 5.0
_TAKEOVER_ATTEMPTS = 5


def bytes_in_flight(in_bucket: bool) -> int:
    """Return how many bytes of writes a writer starts before it waits for them."""
    return _BUCKET_BYTES_IN_FLIGHT if in_bucket else _BYTES_IN_FLIGHT


def create_table(catalog: Catalog, name: str, manifest: Manifest, lease: Lease) -> None:
    """Write an empty table. A crash before the last step leaves a store without it."""
    cleanup.clear_table(catalog, name, manifest)
    # The manifest comes first, as it is how the other files are later known to be ours.
    catalog.location.write(manifest_key(name), manifest.encode())
    empty = Record(manifest.id, lease.token, 0, Commit()).encode()
    records = {record_key(name, lane): empty for lane in range(manifest.layout.num_lanes)}
    catalog.location.write_all({**_metadata_files(manifest, 0), **records})
    catalog.publish(name, manifest, 0)


class TableWriter:
    """The base of a table's writers, which write shards first and then swap a lane's record."""

    in_memory = False

    def __init__(self, table: DiskTable, fence: FencingToken) -> None:
        self.table = table
        self._lease = fence
        self._location = table.location
        self._versions: dict[int, tuple[int, bytes]] = {}
        self._written = list(self.counts)

    @property
    def schema(self) -> Schema:
        return self.table.schema

    @property
    def layout(self) -> Layout:
        return self.table.layout

    @property
    def counts(self) -> tuple[int, ...]:
        return self.table.counts

    def source(self, field: int, count: int) -> Source:
        return self.table.source(field, count)

    def last_commit(self, lane: int) -> Commit:
        return self.table.last_commit(lane)

    def write(self, lane: int, start: int, values: dict[int, np.ndarray]) -> None:
        # Nothing fences a shard, so look first. A writer replaced after this look can only
        # repeat draws that its successor also makes, since it writes no rows but its own.
        self._lease.check()
        chains, most = self.layout.chains(lane), bytes_in_flight(self._location.bucket is not None)
        batch: dict[int, np.ndarray] = {}
        for number, block in values.items():
            if block.size == 0:
                continue
            self._require_earlier_rows(number, chains, start)
            self._written[lane], batch[number] = start + block.shape[1], block
            if sum(each.nbytes for each in batch.values()) > most:
                self._write_batch(chains, start, batch)
                batch = {}
        self._write_batch(chains, start, batch)

    def _write_batch(self, chains: slice, start: int, blocks: dict[int, np.ndarray]) -> None:
        arrays = {number: self.table.array(number) for number in blocks}

        def write_one(number: int, block: np.ndarray) -> ts.Future[None]:
            rows = arrays[number][chains, start : start + block.shape[1]]
            return rows.write(block, can_reference_source_data_indefinitely=True).commit

        def write_all() -> None:
            self._location.wait_for_shards([write_one(*each) for each in blocks.items()])

        try:
            self._location.attempt("write draws", write_all)
        except StoreError as error:
            # Adding to a shard that was cut short fails with no code of its own. A read can tell.
            if isinstance(found := self._probe_shards(blocks, chains, start), DamageError):
                raise found from error
            raise

    def _probe_shards(self, fields: Iterable[int], chains: slice, start: int) -> StoreError | None:
        """Return any error from reading the draw before `start`, if it is in the same shard."""
        try:
            for number in fields:
                if start % self.table.manifest.arrays[number].shard[1]:
                    event = whole_region(self.schema.fields[number].shape)
                    self.table.read(number, (chains, slice(start - 1, start), *event))
        except StoreError as error:
            return error
        return None

    def _take_over(self, lane: int) -> None:
        """Rewrite a lane's record, so that the earlier writer's compare-and-swap fails."""
        key = record_key(self.table.name, lane)
        for attempts_left in reversed(range(_TAKEOVER_ATTEMPTS)):
            record, generation = read_record(self._location, key)
            self._versions[lane] = (record.serial, generation)
            self.table.headers[lane] = dataclasses.replace(record.commit, arrays={})
            self._written[lane] = record.commit.count
            if record.writer == self._lease.token:
                return
            # Between the read and the swap: whoever leases the store later also swaps later.
            self._lease.check()
            try:
                self._swap(lane, record.commit, record.parts)
                return
            except ReplacedError:  # the earlier writer has just made its last commit
                if not attempts_left:
                    raise

    def _swap(self, lane: int, commit: Commit, stored: Parts | None = None) -> None:
        """Publish a commit. Its arrays may be `stored` already."""
        key = record_key(self.table.name, lane)
        serial, generation = self._versions[lane]
        record = Record(self.table.manifest.id, self._lease.token, serial + 1, commit, stored)
        if stored is None and needs_parts(self._location, commit.nbytes):
            stored = write_parts(self._location, key, record.serial, record.writer, record.payloads)
            record = dataclasses.replace(record, parts=stored)
        raw = record.encode()
        written = self._location.write(key, raw, if_equal=generation)
        if not written:
            # `touch` changes a file's generation too, and people do that against scratch purges.
            with contextlib.suppress(DamageError):
                found, generation = read_record(self._location, key)
                if (found.writer, found.serial) == (self._lease.token, serial):
                    written = self._location.write(key, raw, if_equal=generation)
        if not written:
            raise replaced_error(self._location)
        self._versions[lane] = (serial + 1, written)
        self.table.headers[lane] = dataclasses.replace(commit, arrays={})
        self.table.has_had_parts |= stored is not None
        if self.table.has_had_parts:
            delete_outdated_parts(self._location, key, record.serial, stored)

    def _require_earlier_rows(self, field: int, chains: slice, start: int) -> None:
        """Refuse to append to a missing shard, whose earlier rows would come back as fill."""
        spec = self.table.manifest.arrays[field]
        if start % spec.shard[1]:
            described = self.schema.fields[field]
            for key, _, _ in spec.files(described, chains, start, start - start % spec.shard[1]):
                if self._location.read(key, 1) is None:
                    raise damage_error(self._location, f"{key} has gone from the store.")


class DiskWriter(TableWriter):
    """The one writer of a table. It takes the table's records over, and releases the lease."""

    def __init__(self, table: DiskTable, catalog: Catalog, lease: Lease) -> None:
        super().__init__(table, lease)
        self.lease = lease
        self._catalog = catalog
        self._published_at = -math.inf
        for lane in range(self.layout.num_lanes):
            self._take_over(lane)

    def sync_commits(self) -> None:
        """Load and publish the commits that workers have made under this writer's lease."""
        self.table.refresh()
        self._written = list(self.counts)
        self._publish_if_due()

    def commit(self, lane: int, commit: Commit) -> None:
        self._lease.check()
        self._swap(lane, commit)
        self._publish_if_due()

    def widen(self, field: int) -> None:
        self._lease.check()
        old = self.table.manifest
        narrow, spec = old.schema.fields[field], old.arrays[field]
        new = dataclasses.replace(
            old,
            schema=old.schema.with_widened(field),
            arrays={**old.arrays, field: dataclasses.replace(spec, separator="/")},
        )
        source, copy = self.table.array(field, old), self.table.array(field, new)

        def copy_shard(*shard: slice) -> None:
            attempt, action = self._location.attempt, f"widen {narrow.name!r}"
            values = attempt(action, lambda: source[shard].read().result(), is_decoding=True)
            attempt(action, lambda: copy[shard].write(values).result())

        for lane, count in enumerate(self._written):
            for _, chains, draws in spec.files(narrow, self.layout.chains(lane), count):
                copy_shard(chains, draws)
        self._write_manifest(new)
        self.publish(each_array=True)
        cleanup.delete_narrow_shards(self._location, spec.key(narrow))

    def extend(self, num_draws: int) -> None:
        """Make room for more draws."""
        layout = dataclasses.replace(self.layout, num_draws=num_draws)
        self._write_manifest(dataclasses.replace(self.table.manifest, layout=layout))
        self.publish(each_array=True)

    def update_info(self, info: Json) -> None:
        """Replace the manifest's `info`."""
        self._lease.check()
        self._write_manifest(dataclasses.replace(self.table.manifest, info=info))

    def close(self) -> Readable:
        try:
            if self.lease.interrupt is None:
                self._lease.check()
                self.publish(each_array=True)
        finally:
            self.lease.release()
        return self.table

    def publish(self, each_array: bool = False) -> None:
        """Show Zarr readers the draws that every chain has committed."""
        # An array's own zarr.json matters only to readers that ignore the consolidated one. It is
        # brought up to date when the table fills or closes, and until then shows too few draws.
        manifest, count = self.table.manifest, min(self.counts)
        if each_array or count == self.layout.num_draws:
            self._location.write_all(_metadata_files(manifest, count))
        self._catalog.publish(self.table.name, manifest, count)

    def _publish_if_due(self) -> None:
        if self.table.has_had_parts and self._catalog.version < PARTS_VERSION:
            self._catalog.version = PARTS_VERSION
            self._catalog.save()
        pause = 0 if self._location.bucket is None else _BUCKET_PUBLISH_SECONDS
        is_due = time.monotonic() - self._published_at >= pause
        if is_due and min(self.counts) != self._catalog.tables[self.table.name]:
            self.publish()
            self._published_at = time.monotonic()

    def _write_manifest(self, manifest: Manifest) -> None:
        self._location.write(manifest_key(self.table.name), manifest.encode())
        self.table.manifest = manifest


def _metadata_files(manifest: Manifest, count: int) -> dict[str, bytes]:
    nodes = manifest.nodes(count)
    return {f"{key}/zarr.json": json.dumps(node).encode() for key, node in nodes.items()}

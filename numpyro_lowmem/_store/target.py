"""Opening a table for writing, under the rules of `if_exists`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, get_args

from .._runtime.messages import listing
from .._runtime.sizes import format_bytes
from .arrays import SMALL_FILE, SMALL_OBJECT
from .catalog import Catalog, segment
from .claim import Claim
from .disk import DiskTable
from .errors import NoRoomError, ResumeError, StoreError
from .location import Location, damaged
from .manifest import Manifest, read_manifest
from .protocol import Layout
from .schema import Field, Schema
from .temporary import TemporaryStore
from .verify import missing_files
from .writer import DiskWriter, create_table

IfExists = Literal["error", "resume", "overwrite"]


@dataclasses.dataclass(frozen=True)
class Target:
    """Which table of which store to write."""

    root: Location | None = None
    """`None` leaves the place to the collector: host memory, or a temporary store."""
    if_exists: IfExists = "error"
    table: str = "draws"
    segment: int = 0
    joins: bool = False
    """Whether the table is added to a store. Then `if_exists` concerns the table alone."""
    lane_width: int = 1
    describe: Callable[[], dict[str, Any]] = dict
    """Makes the manifest's `info`. It is called only for a store on disk."""
    check: Callable[[Manifest], None] | None = None
    """Raises `ResumeError` unless the stored table is this very run."""
    checkpoint_bytes: int = 0
    """The size of all lanes' records, for the check of the disk's free space."""
    on_claim: Callable[[Location, str], None] | None = None
    """Given the root and the claim's token, before the store is changed. It may raise to refuse."""
    block_per_shard: bool = False
    """Whether several workers write one lane, so that no shard may span blocks."""

    def __post_init__(self) -> None:
        if self.if_exists not in get_args(IfExists):
            raise ValueError(
                f'if_exists must be "error", "resume" or "overwrite", not {self.if_exists!r}.'
            )
        if self.root is None and self.if_exists == "resume":
            raise ValueError(
                'if_exists="resume" needs a store to resume from. Pass store="run.zarr".'
            )

    @property
    def is_bucket(self) -> bool:
        return self.root is not None and self.root.bucket is not None

    def plan(self, schema: Schema, layout: Layout, info: dict[str, Any]) -> Manifest:
        """The manifest of a new table here."""
        small = SMALL_OBJECT if self.is_bucket else SMALL_FILE
        return Manifest.plan(schema, layout, info, 0 if self.block_per_shard else small)

    def room_for(self, manifest: Manifest) -> int:
        """The disk that a table needs. A record is written beside the one that it replaces."""
        return manifest.disk_bytes + 2 * self.checkpoint_bytes

    def inspect(self) -> Manifest | None:
        """Refuse a path that is not ours to write, and return the table to resume, if any.

        It changes nothing, so it can run before the slow work of compiling.
        """
        if self.root is None:
            return None
        catalog = Catalog.read(self.root)
        if catalog is None:
            if self.root.names():
                raise FileExistsError(
                    f"{self.root} holds something that is not a numpyro-lowmem store, so it is "
                    "left alone. Choose a path that is new or empty."
                )
            self.root.require_writable()
            return None
        location = segment(self.root, self.segment)
        own = Catalog.read(location) or Catalog(location)
        taken = self.table in own.tables if self.joins else bool(catalog.tables)
        if taken and self.if_exists == "error":
            what = f"{self.table!r} draws" if self.joins else "a run"
            raise FileExistsError(
                f'{location} already holds {what}. Pass if_exists="resume" to continue or load, '
                'if_exists="overwrite" to replace, or choose another path.'
            )
        if not taken or self.if_exists != "resume":
            return None
        if self.table not in own.tables:
            raise ResumeError(
                f"Cannot resume {location}: it holds {listing(own.tables)}, and this call makes "
                f'{self.table!r}. Repeat the calls that made it, or pass if_exists="overwrite".'
            )
        return read_manifest(location, self.table)


def open_table(
    target: Target, schema: Schema, layout: Layout, temporary: TemporaryStore | None = None
) -> DiskWriter | DiskTable:
    """Make or take up the target's table. One that is already full comes back for reading.

    Everything that can refuse does so before the store is changed.
    """
    root = target.root
    assert root is not None
    location = segment(root, target.segment)
    stored = target.inspect()
    if stored is None:
        manifest = target.plan(schema, layout, {})
        require_room(target, manifest)
        manifest = dataclasses.replace(manifest, info=target.describe())
    else:
        manifest = dataclasses.replace(
            stored, layout=_resumed_layout(target, stored, schema, layout)
        )
        table = DiskTable(location, target.table)
        table.adopt(schema)
        if lost := list(missing_files(table)):
            raise StoreError(
                f"Cannot resume {location}: it lacks {listing(lost)}. {damaged(location)}"
            )
        if _is_finished(table, layout):
            return table
        require_room(target, manifest, resuming=True)

    root.require_writable()
    Catalog(root).create()
    claim = Claim(root)
    try:
        now = target.inspect()
        if (now and now.id) != (stored and stored.id):
            raise StoreError(f"Another process has just written to {root}. Try again.")
        if target.on_claim is not None:
            target.on_claim(root, claim.token)
        if target.if_exists == "overwrite" and not target.joins:
            Catalog.require(root).clear()
        catalog = Catalog.read(location) or Catalog(location)
        if stored is None:
            create_table(catalog, target.table, manifest, claim)
        table = DiskTable(location, target.table, temporary)
        table.adopt(schema)
        writer = DiskWriter(table, catalog, claim)
        if layout.num_draws > table.layout.num_draws:
            writer.extend(layout.num_draws)
        return writer
    except BaseException:
        claim.release()
        raise


def _is_finished(table: DiskTable, wanted: Layout) -> bool:
    shown = Catalog.require(table.location).tables[table.name]
    # A warmup that keeps no draws is full from the start, and says when it is done.
    ended = wanted.num_draws > 0 or all(header.notes.get("done") for header in table.headers)
    return ended and wanted.num_draws == min(table.counts) == shown


def _resumed_layout(target: Target, stored: Manifest, schema: Schema, wanted: Layout) -> Layout:
    if target.check is not None:
        target.check(stored)
    faults = field_differences(stored.schema, schema)
    if stored.layout.num_chains != wanted.num_chains:
        faults.append(f"num_chains was {stored.layout.num_chains} and is {wanted.num_chains}")
    if stored.layout.num_draws > wanted.num_draws:
        faults.append(f"it is for {stored.layout.num_draws} draws, not {wanted.num_draws}")
    if faults:
        raise mismatch(target, faults)
    return dataclasses.replace(stored.layout, num_draws=wanted.num_draws)


def field_differences(stored: Schema, wanted: Schema) -> list[str]:
    """How two schemas differ. A field that overflowed and was widened is no difference."""

    def describe(field: Field | None) -> str:
        if field is None:
            return "not collected"
        kept = field.widened_from or field.stored or "moments"
        return f"{field.dtype}{list(field.shape)} kept as {kept}"

    was, now = ({(f.group, f.name): f for f in schema.fields} for schema in (stored, wanted))
    faults = [
        f"{key[1]!r} was {describe(was.get(key))} and is {describe(now.get(key))}"
        for key in {**was, **now}
        if was.get(key) != now.get(key)
        and not (key in now and now[key].narrowed and was.get(key) == now[key].widened())
    ]
    return faults or (["the order of the fields differs"] if list(was) != list(now) else [])


def mismatch(target: Target, faults: list[str]) -> ResumeError:
    """The refusal to resume a different run."""
    assert target.root is not None
    lines = "".join(f"\n  - {fault}" for fault in faults[:12])
    more = f"\n  - and {len(faults) - 12} more" if len(faults) > 12 else ""
    return ResumeError(
        f"Cannot resume {segment(target.root, target.segment)}: it holds a different run."
        f"{lines}{more}\nThe store is untouched. Undo the change, choose another path, or pass "
        'if_exists="overwrite" to start again.'
    )


def require_room(target: Target, manifest: Manifest, resuming: bool = False) -> None:
    """Refuse a disk that the table would fill."""
    assert target.root is not None
    location = segment(target.root, target.segment)
    needed, free = target.room_for(manifest), location.free_bytes()
    if needed > free and (resuming or target.if_exists == "overwrite"):
        whole = not resuming and not target.joins
        free += sum(location.used_bytes(part) for part in ([""] if whole else manifest.groups))
    if needed > free:
        raise NoRoomError.having(
            free,
            f"The draws need {format_bytes(needed)} at {location}, but its disk has room for "
            f"{format_bytes(free)}. Free some space, choose a path on a larger disk, or keep less "
            'with thinning or collect_fields (drop a site, or keep it as "moments" or "float16").',
        )

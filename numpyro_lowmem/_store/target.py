"""Opening a table for writing, under the rules of `if_exists`."""

import dataclasses
import itertools
from collections.abc import Callable

from .._pickles import stable
from .._runtime.messages import escape_unprintable, format_names
from .._runtime.options import IfExists as IfExists, check_if_exists, format_bytes
from . import cleanup
from .backends import MAX_OBJECT_BYTES
from .cleanup import TemporaryStore
from .errors import NoRoomError, ResumeError, StoreError, damage_error
from .lease import LEASE_SECONDS, Lease, break_dead_locks
from .location import Location
from .manifest import Catalog, Manifest, read_manifest, require_storable, segment, segments
from .reader import DiskTable, missing_files
from .schema import Field, Layout, Schema
from .writer import DiskWriter, create_table

_MAX_LISTED = 1000
_SEED_ADVICE = (
    " A script without a fixed seed makes another run each time: set its seed, as by "
    "random_seed= in PyMC and Bambi, and that of any data that it simulates."
)
_CHAINS_ADVICE = (
    " To add chains, sample them into another store with another key, and join the two with "
    "concat([open_run(first), open_run(second)])."
)


@stable
@dataclasses.dataclass(frozen=True)
class Target:
    """Which table of which store to write, and what to do if it is there already."""

    root: Location | None = None
    """`None` leaves the place to the sink: host memory, or a temporary store."""
    if_exists: IfExists = "error"
    table: str = "draws"
    segment: int = 0
    joins: bool = False
    """Whether the table is added to a store. Then `if_exists` concerns the table alone."""
    is_assigned: bool = False
    """Whether `options(store=...)` chose the root, for a script that names none."""

    def __post_init__(self) -> None:
        check_if_exists(self.if_exists)
        if self.root is None and self.if_exists == "resume":
            raise ValueError(
                'if_exists="resume" needs a store to resume from. Pass store="run.zarr".'
            )

    @property
    def is_bucket(self) -> bool:
        return self.root is not None and self.root.bucket is not None

    @property
    def location(self) -> Location:
        """The segment that holds the table."""
        assert self.root is not None
        return segment(self.root, self.segment)

    @property
    def replaces_store(self) -> bool:
        return self.if_exists == "overwrite" and not self.joins

    def format_if_exists(self, if_exists: IfExists) -> str:
        """Format a value of `if_exists` as this user would pass it, for a message."""
        argument = f'if_exists="{if_exists}"'
        return f"the option {argument} (--if-exists {if_exists})" if self.is_assigned else argument

    def inspect(self) -> Manifest | None:
        """Refuse a path that is not ours to write, and return the table to resume, if any.

        Nothing is changed, so this can run before the slow work of compiling.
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
        location = self.location
        own = Catalog.read(location) or Catalog(location)
        taken = self.table in own.tables or not (self.joins or _holds_no_fit(catalog))
        if taken and self.if_exists == "error":
            what = f"{self.table!r} draws" if self.joins else "a run"
            raise FileExistsError(
                f"{location} already holds {what}. Pass {self.format_if_exists('resume')} to "
                f"continue or load, {self.format_if_exists('overwrite')} to replace, or choose "
                "another path."
            )
        if not taken or self.if_exists != "resume":
            return None
        if self.table not in own.tables:
            raise ResumeError(
                f"Cannot resume {location}: it holds {format_names(own.tables)}, and this call "
                f"makes {self.table!r}. Repeat the calls that made it, in their order, or pass "
                f"{self.format_if_exists('overwrite')}."
            )
        return read_manifest(location, self.table)


def is_prior_check(table: str) -> bool:
    return table.startswith("prior")


def _holds_no_fit(catalog: Catalog) -> bool:
    """Whether a store holds nothing, or only a prior check, which no fit makes stale."""
    if not all(map(is_prior_check, catalog.tables)):
        return False
    return not catalog.tables or len(segments(catalog.location)) == 1


def open_table(
    target: Target,
    planned: Manifest,
    *,
    resumed: Manifest | None = None,
    record_bytes: int = 0,
    temporary: TemporaryStore | None = None,
    admit: Callable[[Lease], None] | None = None,
) -> DiskWriter | DiskTable:
    """Create or resume the target's table. A table that is already full is opened for reading.

    Every check runs before the store is changed.

    :param planned: the table that is wanted. Its `info`, if any, replaces that of a resumed one.
    :param resumed: the result of `Target.inspect`, which the caller has matched to this run.
    :param record_bytes: the size of all lanes' checkpoints, for the check of the disk's room.
    :param admit: called once the lease is held. It may raise to refuse.
    """
    root, location, wanted = target.root, target.location, planned.layout
    assert root is not None
    if resumed is None:
        require_room(target, planned, record_bytes)
        require_storable(planned.schema, wanted, planned.arrays, planned.encode())
        _require_small_objects(location, planned)
        cleanup.require_no_conflict(root, location, target.table, planned, target.replaces_store)
    else:
        layout = _resumed_layout(target, resumed, planned.schema, wanted)
        table = DiskTable(location, target.table, is_assigned=target.is_assigned)
        table.use_skeleton_of(planned.schema)
        if lost := list(itertools.islice(missing_files(table), _MAX_LISTED)):
            raise damage_error(
                location, f"Cannot resume {location}: it lacks {format_names(lost)}."
            )
        if _is_finished(table, wanted):
            return table
        extended = dataclasses.replace(resumed, layout=layout)
        require_room(target, extended, record_bytes, resuming=True)

    root.require_writable()
    if Catalog.read(root) is None:  # a first write that failed, or was killed, leaves its lock
        break_dead_locks(root, LEASE_SECONDS)
    Catalog(root).create()
    lease = Lease(root)
    try:
        now = target.inspect()
        if (now and now.id) != (resumed and resumed.id):
            raise StoreError(f"Another process has just written to {root}. Try again.")
        if admit is not None:
            admit(lease)
        if target.replaces_store:
            cleanup.clear_store(root)
        catalog = Catalog.read(location) or Catalog(location)
        if resumed is None:
            create_table(catalog, target.table, planned, lease)
        table = DiskTable(location, target.table, temporary, target.is_assigned)
        table.use_skeleton_of(planned.schema)
        writer = DiskWriter(table, catalog, lease)
        if resumed is not None and planned.info:
            writer.update_info(planned.info)
        if wanted.num_draws > table.layout.num_draws:
            writer.extend(wanted.num_draws)
        return writer
    except BaseException:
        lease.release()
        raise


def _require_small_objects(location: Location, manifest: Manifest) -> None:
    """Refuse a draw that exceeds a bucket's limit: a shard is one object, with whole draws."""
    if location.bucket is None:
        return
    most = MAX_OBJECT_BYTES[location.bucket.spec["driver"]]
    for number, spec in manifest.arrays.items():
        field = manifest.schema.fields[number]
        if (nbytes := spec.file_bytes(field)) > most:
            raise ValueError(
                f"A draw of {field.name!r} takes {format_bytes(nbytes)}, and an object in "
                f'{location} at most {format_bytes(most)}. Keep it as "moments" or "float16" with '
                "collect_fields, split the site, or use a file system."
            )


def _is_finished(table: DiskTable, wanted: Layout) -> bool:
    shown = Catalog.require(table.location).tables[table.name]
    # A warmup that keeps no draws is full from the start, and says when it is done.
    ended = wanted.num_draws > 0 or all(header.notes.get("done") for header in table.headers)
    return ended and wanted.num_draws == min(table.counts) == shown


def _resumed_layout(target: Target, stored: Manifest, schema: Schema, wanted: Layout) -> Layout:
    differences = field_differences(stored.schema, schema)
    if stored.layout.num_chains != wanted.num_chains:
        differences.append(f"num_chains was {stored.layout.num_chains} and is {wanted.num_chains}")
    if stored.layout.num_draws > wanted.num_draws:
        differences.append(f"it is for {stored.layout.num_draws} draws, not {wanted.num_draws}")
    if differences:
        raise mismatch_error(target, differences)
    return dataclasses.replace(stored.layout, num_draws=wanted.num_draws)


def field_differences(stored: Schema, wanted: Schema) -> list[str]:
    """List how two schemas differ. A field that overflowed and was widened is no difference."""

    def describe(field: Field | None) -> str:
        if field is None:
            return "not collected"
        kept = field.widened_from or field.kept_as
        return f"{field.dtype}{list(field.shape)} kept as {kept}"

    was, now = ({(f.group, f.name): f for f in schema.fields} for schema in (stored, wanted))
    differences = [
        f"{key[1]!r} was {describe(was.get(key))} and is {describe(now.get(key))}"
        for key in {**was, **now}
        if was.get(key) != now.get(key)
        and not (key in now and now[key].narrowed and was.get(key) == now[key].widened())
    ]
    return differences or (["the order of the fields differs"] if list(was) != list(now) else [])


def mismatch_error(target: Target, differences: list[str]) -> ResumeError:
    """Build the error that refuses to resume a different run."""
    lines = "".join(f"\n  - {escape_unprintable(difference)}" for difference in differences[:12])
    more = f"\n  - and {len(differences) - 12} more" if len(differences) > 12 else ""
    advice = ""
    if any(difference.startswith("num_chains") for difference in differences):
        advice = _CHAINS_ADVICE
    elif target.is_assigned or any(
        difference.startswith(("rng_key", "the key")) for difference in differences
    ):
        advice = _SEED_ADVICE
    if target.is_assigned:
        advice = f" To repeat this call alone, and keep the others, delete that store.{advice}"
    return ResumeError(
        f"Cannot resume {target.location}: it holds a different run."
        f"{lines}{more}\nThe store is untouched. Undo the change, choose another path, or pass "
        f"{target.format_if_exists('overwrite')} to start again.{advice}"
    )


def disk_needed(manifest: Manifest, record_bytes: int) -> int:
    """Return the bytes that a table needs. A new record is written beside the old one."""
    return manifest.disk_bytes + 2 * record_bytes


def require_room(
    target: Target, manifest: Manifest, record_bytes: int, resuming: bool = False
) -> None:
    """Refuse a disk that the table would fill."""
    location = target.location
    needed, free = disk_needed(manifest, record_bytes), location.free_bytes()
    held = 0
    if needed > free and (resuming or target.if_exists == "overwrite"):
        whole = not resuming and not target.joins
        held = sum(location.used_bytes(part) for part in ([""] if whole else manifest.groups))
    if resuming and held and needed > free + held:
        raise NoRoomError(  # keeping less would make it another run
            f"The rest of the draws need {format_bytes(needed - held)} at {location}, but its disk "
            f"has room for {format_bytes(free)}. Free some space, or move the store."
        )
    free += held
    if needed > free:
        raise NoRoomError.with_room(
            free,
            f"The draws need {format_bytes(needed)} at {location}, but its disk has room for "
            f"{format_bytes(free)}. Free some space, choose a path on a larger disk, or keep less "
            'with thinning or collect_fields (drop a site, or keep it as "moments" or "float16").',
        )

"""Deleting tables and temporary stores, without touching any file that we did not write.

A store's directory may hold a user's notes, plots or arrays, at any depth. So nothing is deleted
by prefix: a table's manifest names its arrays, and an array's files have names of a fixed form.
"""

import contextlib
import dataclasses
import math
import operator
import os
import re
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path

import psutil

from .._runtime.budget import Budget, available_memory
from .._runtime.messages import log_message
from .._runtime.options import format_bytes
from .errors import DamageError, NoRoomError
from .location import Location
from .manifest import (
    METADATA,
    PRIVATE,
    Catalog,
    Manifest,
    manifest_key,
    parse_json,
    read_manifest,
    segments,
)
from .records import PART_SUFFIX
from .schema import is_our_metadata

# A killed writer leaves TensorStore's temporary file beside the one that it was replacing.
_LOCK = r"((_[0-9a-f]+)?\.__lock)?"
_ARRAY_FILE = re.compile(rf"(?P<array>[^/]+/[^/]+)/(zarr\.json|(?P<shard>c([./]\d+)*)){_LOCK}")
_GROUP_FILE = re.compile(rf"(?P<group>[^/]+)/zarr\.json{_LOCK}")
_RECORD = rf"commit-(?P<lane>\d+)({PART_SUFFIX})?"
_TABLE_FILE = re.compile(rf"\{PRIVATE}/(?P<table>[^/]+)/(manifest\.json|{_RECORD}){_LOCK}")
_STORE_FILE = re.compile(rf"(zarr\.json|\{PRIVATE}/writer\.json){_LOCK}")

_MEMORY_FILE_SYSTEMS = {"tmpfs", "ramfs", "devtmpfs"}
# The copy of the draws, its bytes, and perhaps the whole pickle.
_COPIES_IN_PICKLING = 3

_for_workers: ContextVar[bool] = ContextVar("numpyro_lowmem_for_workers", default=False)


@dataclasses.dataclass(frozen=True)
class TableFiles:
    """The names of one table's files. `key in own` tells whether a file is among them."""

    table: str
    arrays: Mapping[str, tuple[int, ...] | None]
    """For each array's folder, "group/name", its number of files along each axis, if known."""
    lanes: int | None = None

    @classmethod
    def of(cls, table: str, manifest: Manifest) -> "TableFiles":
        layout, arrays = manifest.layout, {}
        for number, spec in manifest.arrays.items() if manifest.groups else ():
            field = manifest.schema.fields[number]
            sizes = zip((layout.num_chains, layout.num_draws), spec.shard, strict=False)
            counts = [math.ceil(size / shard) for size, shard in sizes]
            arrays[spec.key(field)] = (*counts, *(1 for _ in field.shape))
        return cls(table, arrays, layout.num_lanes)

    @classmethod
    def stored(cls, catalog: Catalog, table: str) -> "TableFiles":
        """Name the files of a table that is in a store, complete or half made."""
        if catalog.location.has(manifest_key(table)):
            with contextlib.suppress(DamageError):
                return cls.of(table, read_manifest(catalog.location, table))
        return cls(table, {}, lanes=0)

    @property
    def groups(self) -> set[str]:
        return {array.partition("/")[0] for array in self.arrays}

    def __contains__(self, key: str) -> bool:
        if found := _TABLE_FILE.fullmatch(key):
            is_lane = self.lanes is None or int(found["lane"] or -1) < self.lanes
            return found["table"] == self.table and is_lane
        if found := _GROUP_FILE.fullmatch(key):
            return found["group"] in self.groups
        if (found := _ARRAY_FILE.fullmatch(key)) is None or found["array"] not in self.arrays:
            return False
        grid, place = self.arrays[found["array"]], re.findall(r"\d+", found["shard"] or "")
        if grid is None or not found["shard"]:
            return True
        return len(place) == len(grid) and all(map(operator.lt, map(int, place), grid))

    def is_shard(self, key: str) -> bool:
        found = _ARRAY_FILE.fullmatch(key)
        return found is not None and bool(found["shard"]) and key in self

    def find(self, location: Location) -> list[str]:
        """List the files that exist, and any link in place of one of the table's folders."""
        folders = [*sorted(self.groups), f"{PRIVATE}/{self.table}"]
        return [key for folder in folders for key in location.files_in(folder) if key in self]

    def delete(self, location: Location) -> None:
        # The manifest goes last, so that after a crash it still names the rest.
        manifest, files = manifest_key(self.table), self.find(location)
        location.delete([key for key in files if key != manifest])
        location.delete([key for key in files if key == manifest])


def _is_store_file(key: str) -> bool:
    """Whether a file is one of the two that a store has whatever its tables."""
    return _STORE_FILE.fullmatch(key) is not None


def require_no_conflict(
    root: Location, location: Location, table: str, manifest: Manifest, replaces_store: bool
) -> None:
    """Refuse a new table in `location` that would replace a user's file, or pass through a link."""
    catalog = Catalog.read(location)
    if catalog is None and METADATA in location.names():
        raise _foreign_file_error(location.child(METADATA))
    catalog = catalog or Catalog(location)
    new = TableFiles.of(table, manifest)
    touched = [(location, new), (location, TableFiles.stored(catalog, table))]
    for place in segments(root) if replaces_store and Catalog.read(root) else ():
        touched += [(place, own) for own in _tables_in(Catalog.require(place))]
    for place, own in touched:
        if (link := _first_link(root, place, own)) is not None:
            raise FileExistsError(
                f"{link} is a symbolic link, and nothing is deleted or replaced through one. "
                "Remove the link, or choose another path."
            )
    for group in new.groups:
        names = location.child(group).names()
        if names and group not in catalog.groups:
            raise _foreign_file_error(location.child(group))
        replaced = {array for place, own in touched[1:] for array in own.arrays}
        for array in {f"{group}/{name}" for name in names} & new.arrays.keys() - replaced:
            if _holds_another_array(location, array):
                raise _foreign_file_error(location.child(array))


def clear_table(catalog: Catalog, table: str, manifest: Manifest) -> None:
    """Make way for a new table: delete an older one, or the remains of a crash."""
    old, new = TableFiles.stored(catalog, table), TableFiles.of(table, manifest)
    if catalog.tables.pop(table, None) is not None and not old.arrays:  # a damaged manifest
        old = TableFiles(table, dict.fromkeys(new.arrays))
    catalog.groups = sorted({*catalog.groups, *new.groups})
    cleared = old.groups | new.groups
    catalog.nodes = {k: node for k, node in catalog.nodes.items() if k.split("/")[0] not in cleared}
    catalog.save()
    old.delete(catalog.location)
    new.delete(catalog.location)


def clear_store(root: Location) -> None:
    """Delete every table of every segment."""
    # The last segment goes first, so that a crash here leaves an earlier state of the store.
    for number, place in reversed(list(enumerate(segments(root)))):
        catalog = Catalog.require(place)
        tables = list(_tables_in(catalog))
        catalog.tables, catalog.nodes, catalog.version = {}, {}, 1
        catalog.save()
        for own in tables:
            own.delete(place)
        if number:
            root.delete([f"{_relative_prefix(root, place)}{METADATA}"])
        else:  # a folder in which the user has left a file is still ours to write to
            catalog.groups = [group for group in catalog.groups if place.child(group).names()]
            catalog.save()


def delete_narrow_shards(location: Location, array: str) -> None:
    """Delete an array's first copy, once the manifest has switched to the wider one."""
    found = filter(None, map(_ARRAY_FILE.fullmatch, location.files_in(array)))
    location.delete([match[0] for match in found if (match["shard"] or "").startswith("c.")])


def _tables_in(catalog: Catalog) -> Iterator[TableFiles]:
    """Yield the files of each listed table, and of each that a crash has left unlisted."""
    found = filter(None, map(_TABLE_FILE.fullmatch, catalog.location.files_in(PRIVATE)))
    for table in {*catalog.tables, *(match["table"] for match in found)}:
        own = TableFiles.stored(catalog, table)
        if not own.arrays and table in catalog.tables:  # its manifest may be damaged
            own = TableFiles(table, dict.fromkeys(_listed_arrays(catalog)))
        yield own


def _listed_arrays(catalog: Catalog) -> Iterable[str]:
    for key, node in catalog.nodes.items():
        if key.partition("/")[0] in catalog.groups and is_our_metadata(node):
            yield key


def _first_link(root: Location, place: Location, own: TableFiles) -> str | None:
    if root.bucket is not None:
        return None
    folders = [f"{PRIVATE}/{own.table}", *own.arrays]
    anywhere = TableFiles(own.table, dict.fromkeys(own.arrays))  # `c` and `c/0` are no shards
    folders += [key for key in anywhere.find(place) if (place.directory / key).is_dir()]
    links = (root.first_symlink(_relative_prefix(root, place) + folder) for folder in folders)
    return next((str(link) for link in links if link is not None), None)


def _relative_prefix(root: Location, place: Location) -> str:
    """Return the prefix of a segment's files, relative to the root."""
    return f"{place}/".removeprefix(f"{root}/")


def _holds_another_array(location: Location, array: str) -> bool:
    if not location.child(array).may_hold_files():
        return True
    raw = location.read(f"{array}/{METADATA}")
    try:
        return raw is not None and not is_our_metadata(parse_json(raw))
    except ValueError:
        return True


def _foreign_file_error(place: Location) -> FileExistsError:
    return FileExistsError(
        f"{place} is where these draws would go, but numpyro-lowmem did not write it, so it is "
        "left alone. Move it, or choose another path (or, for predictions, another group=)."
    )


class TemporaryStore:
    """A directory on a real disk that is deleted with its last reference, unless it is kept."""

    def __init__(
        self, nbytes: int, store_dir: str | None, table: str, manifest: Manifest, is_scratch: bool
    ) -> None:
        """Make a directory for one table. With `is_scratch`, its draws are easy to recompute."""
        parent = choose_directory(nbytes, store_dir)
        parent.mkdir(parents=True, exist_ok=True)
        path = tempfile.mkdtemp(prefix="numpyro-lowmem-", suffix=".zarr", dir=parent)
        try:
            self.location = Location(path)
        except ValueError:
            os.rmdir(path)
            raise
        own = TableFiles.of(table, manifest)
        self._cleanup = weakref.finalize(
            self, _delete_temporary, self.location, own, is_scratch, os.getpid(), _fatal_error_id()
        )

    @property
    def kept(self) -> bool:
        return not self._cleanup.alive

    def keep(self) -> None:
        self._cleanup.detach()

    def is_pickled_as_a_copy(self, nbytes: int) -> bool:
        """Whether a pickle gets a copy of these many bytes of draws, or else the store's path.

        A path is of use only while the store lasts, so a store that a pickle names is kept.
        """
        if self.kept:
            return False
        if is_pickling_for_workers():  # they are done before the draws are dropped
            return _COPIES_IN_PICKLING * nbytes <= Budget.of().nbytes
        if _COPIES_IN_PICKLING * nbytes <= available_memory():
            return True
        self.keep()
        log_message(
            f"{format_bytes(nbytes)} of draws are too large to copy into a pickle, so it holds the "
            f"path {self.location}, which will not be deleted. Pass store= to choose the place."
        )
        return False


@contextlib.contextmanager
def pickling_for_workers() -> Iterator[None]:
    """Inside the block, pickles are for one call's workers and not for keeping."""
    token = _for_workers.set(True)
    try:
        yield
    finally:
        _for_workers.reset(token)


def is_pickling_for_workers() -> bool:
    return _for_workers.get()


def is_in_memory(directory: Path) -> bool:
    """Whether files in `directory` take memory, as on a tmpfs."""
    mounts = [m for m in psutil.disk_partitions(all=True) if directory.is_relative_to(m.mountpoint)]
    # Of several mounts on one point, the last hides the others.
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype in _MEMORY_FILE_SYSTEMS


def choose_directory(nbytes: int, store_dir: str | None) -> Path:
    """Choose the parent directory for a temporary store of this size."""
    cache = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "numpyro-lowmem")
    problems, most = [], 0.0
    for candidate in [store_dir] if store_dir else [tempfile.gettempdir(), "/var/tmp", cache, "."]:
        location = Location(candidate)
        try:
            free = location.free_bytes()
        except OSError:
            problems.append(f"{location} cannot be written")
            continue
        if not store_dir and is_in_memory(location.directory):
            problems.append(f"{location} is held in memory")
        elif free < nbytes:
            problems.append(f"{location} has {format_bytes(free)} free")
            most = max(most, free)
        else:
            return location.directory
    raise NoRoomError.with_room(
        most,
        f"The draws need a temporary store of {format_bytes(nbytes)}, but "
        f"{'; '.join(problems)}. Pass store= with a path on a larger disk, or keep less with "
        "collect_fields.",
    )


def _fatal_error_id() -> int | None:
    """Return the id of the exception that has ended the script, if there is one."""
    error = getattr(sys, "last_value", None)
    is_interactive = hasattr(sys, "ps1")  # there, an exception ends nothing
    return None if error is None or is_interactive else id(error)


def _delete_temporary(
    location: Location, own: TableFiles, is_scratch: bool, owner: int, earlier_error: int | None
) -> None:
    # This may run as the interpreter exits, so it must not use TensorStore.
    if os.getpid() != owner:  # a forked child does not own it
        return
    files = location.files_in("")
    has_draws = any(map(own.is_shard, files))
    if has_draws and not is_scratch and _fatal_error_id() not in (None, earlier_error):
        log_message(
            f"the script has failed, so its draws stay at {location}. Read them with open_run."
        )
    elif not all(key in own or _is_store_file(key) for key in files):
        log_message(f"the temporary store {location} stays, as other files have been put into it.")
    else:
        with contextlib.suppress(OSError):
            location.delete(files)
            location.directory.rmdir()

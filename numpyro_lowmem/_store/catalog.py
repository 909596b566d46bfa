"""A store's root `zarr.json`: its format version, its tables, and what xarray may see of them."""

import dataclasses
import json
from typing import Any

from .._version import __version__
from .errors import StoreError
from .location import Location, damaged
from .manifest import PRIVATE, Manifest, check_name, group_metadata

FORMAT_VERSION = 1

_ROOT = "zarr.json"
_OURS = "numpyro_lowmem"
_SEGMENTS = "segments"


@dataclasses.dataclass
class Catalog:
    """A table exists once it is listed here, which happens after its files are written."""

    location: Location
    tables: dict[str, int] = dataclasses.field(default_factory=dict)
    """For each table, the draws that the Zarr metadata shows."""
    groups: list[str] = dataclasses.field(default_factory=list)
    """Every group that we may have written to, and so may delete."""
    nodes: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, location: Location) -> "Catalog | None":
        """The catalog, or `None` if `location` holds no store of ours."""
        if not location.may_hold_files():
            return None
        raw = location.read(_ROOT)
        try:
            root = json.loads(raw or b"")
            ours = root["attributes"][_OURS]
            version = ours["format_version"]
            if version > FORMAT_VERSION:
                raise StoreError(
                    f"{location} has format version {version}, and numpyro-lowmem {__version__} "
                    f"reads up to version {FORMAT_VERSION}. Upgrade numpyro-lowmem."
                )
            tables = {check_name(name): count for name, count in ours["tables"].items()}
            groups = [check_name(name) for name in ours["groups"]]
            return cls(location, tables, groups, root["consolidated_metadata"]["metadata"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            if raw is None and location.read(_ROOT) is not None:  # it has just been made
                return cls.read(location)
            if PRIVATE not in location.names():
                return None
            raise StoreError(
                f"{_ROOT} in {location} is missing or unreadable, so the store is damaged. "
                "Restore that file from a copy, or delete the directory and start again."
            ) from error

    @classmethod
    def require(cls, location: Location) -> "Catalog":
        catalog = cls.read(location)
        if catalog is None:
            raise StoreError(f"The store at {location} has gone. {damaged(location)}")
        return catalog

    def encode(self) -> bytes:
        ours = {
            "format_version": FORMAT_VERSION,
            "written_by": __version__,
            "tables": self.tables,
            "groups": self.groups,
        }
        inline = {"kind": "inline", "must_understand": False, "metadata": self.nodes}
        return json.dumps(
            {**group_metadata({_OURS: ours}), "consolidated_metadata": inline}
        ).encode()

    def save(self) -> None:
        self.location.write(_ROOT, self.encode())

    def create(self) -> None:
        """Mark the location as a store, unless another process has just done so."""
        raw, generation = self.location.read_versioned(_ROOT)
        if raw is None:
            self.location.write(_ROOT, self.encode(), if_equal=generation)

    def show(self, table: str, manifest: Manifest, count: int) -> None:
        """Let Zarr readers see the first `count` draws of a table."""
        self.tables[table] = count
        self.nodes.update(manifest.nodes(count))
        self.save()

    def reserve(self, table: str, groups: list[str]) -> None:
        """Clear the place of a new table, of an older one or of what a crash left half made."""
        self.tables.pop(table, None)
        self.groups = sorted({*self.groups, *groups})
        self.nodes = {key: v for key, v in self.nodes.items() if key.split("/")[0] not in groups}
        self.save()
        for prefix in (f"{PRIVATE}/{table}", *groups):
            self.location.delete(f"{prefix}/")

    def clear(self) -> None:
        """Delete every table and segment. Other files in the directory are not ours, and stay."""
        # Segments go first, the last one first, so that a crash here leaves an earlier state.
        for later in reversed(segments(self.location)[1:]):
            Catalog.require(later).clear()
            later.delete(f"{PRIVATE}/")
            later.write(_ROOT, None)
        tables, self.tables, self.nodes = self.tables, {}, {}
        self.save()
        for prefix in (*(f"{PRIVATE}/{table}" for table in tables), *self.groups):
            self.location.delete(f"{prefix}/")
        self.groups = []
        self.save()


def segment(root: Location, number: int) -> Location:
    """Where the store of the `number`-th run on one object is. The first is the root itself."""
    return root.child(f"{_SEGMENTS}/{number}") if number else root


def segments(root: Location) -> list[Location]:
    """The root, and every later segment that has been begun."""
    found = [root]
    while Catalog.read(later := segment(root, len(found))) is not None:
        found.append(later)
    return found

"""A store's root `zarr.json`: its format version, its tables, and what xarray may see of them."""

import dataclasses
import json
from typing import Any

from .._version import __version__
from .errors import DamageError, StoreError, gone
from .limits import MOST_DRAWS, count, parse_json, require_small
from .location import Location
from .manifest import PRIVATE, Manifest, check_name, group_metadata

FORMAT_VERSION = 3
# A store claims the least version that describes it, so that earlier releases open what they can.
PARTS_VERSION = 2
COMPRESSED_VERSION = 3

METADATA = "zarr.json"
_OURS = "numpyro_lowmem"
_SEGMENTS = "segments"


@dataclasses.dataclass
class Catalog:
    """The list of a store's tables. One exists once it is listed, after its files are written."""

    location: Location
    tables: dict[str, int] = dataclasses.field(default_factory=dict)
    """For each table, the draws that the Zarr metadata shows."""
    groups: list[str] = dataclasses.field(default_factory=list)
    """Every directory of arrays that we have made."""
    nodes: dict[str, Any] = dataclasses.field(default_factory=dict)
    version: int = 1

    @classmethod
    def read(cls, location: Location) -> "Catalog | None":
        """The catalog, or `None` if `location` holds no store of ours."""
        if not location.may_hold_files():
            return None
        require_small(location, METADATA)
        raw = location.read(METADATA)
        try:
            root = parse_json(raw or b"")
            ours = root["attributes"][_OURS]
            version = ours["format_version"]
            if version > FORMAT_VERSION:
                raise StoreError(
                    f"{location} has format version {version}, and numpyro-lowmem {__version__} "
                    f"reads up to version {FORMAT_VERSION}. Upgrade numpyro-lowmem."
                )
            tables = {check_name(k): count(n, k, MOST_DRAWS) for k, n in ours["tables"].items()}
            groups = [check_name(name) for name in ours["groups"]]
            nodes = dict(root["consolidated_metadata"]["metadata"])
            return cls(location, tables, groups, nodes, version)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            is_ours = PRIVATE in location.names()
            if raw is None and location.read(METADATA) is not None:  # it has just been made
                return cls.read(location)
            if not is_ours:
                return None
            raise DamageError(
                f"{METADATA} in {location} is missing or unreadable, so the store is damaged. "
                "Restore that file from a copy, or delete the directory and start again."
            ) from error

    @classmethod
    def require(cls, location: Location) -> "Catalog":
        catalog = cls.read(location)
        if catalog is None:
            raise gone(location)
        return catalog

    def encode(self) -> bytes:
        ours = {
            "format_version": self.version,
            "written_by": __version__,
            "tables": self.tables,
            "groups": self.groups,
        }
        inline = {"kind": "inline", "must_understand": False, "metadata": self.nodes}
        return json.dumps(
            {**group_metadata({_OURS: ours}), "consolidated_metadata": inline}
        ).encode()

    def save(self) -> None:
        self.location.write(METADATA, self.encode())

    def create(self) -> None:
        """Mark the location as a store, unless another process has just done so."""
        raw, generation = self.location.read_versioned(METADATA)
        if raw is None:
            self.location.write(METADATA, self.encode(), if_equal=generation)

    def show(self, table: str, manifest: Manifest, draws: int) -> None:
        """Let Zarr readers see the first `draws` draws of a table."""
        self.tables[table] = draws
        if manifest.is_compressed:
            self.version = max(self.version, COMPRESSED_VERSION)
        self.nodes.update(manifest.nodes(draws))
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

"""A table's manifest: the one file that says what the table holds. See docs/format.md."""

import dataclasses
import json
import uuid
import zlib
from typing import Any

from .._pickles import stable
from .._runtime.messages import plain
from .._runtime.types import Json
from . import limits
from .arrays import SMALL_FILE, SMALL_OBJECT, ArraySpec, plan_array
from .errors import damaged
from .location import Location
from .names import array_names
from .protocol import Layout
from .schema import Field, Schema, skeleton_from_json, skeleton_to_json

PRIVATE = ".lowmem"


@stable
@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a table holds, and how its arrays are laid out. It seldom changes."""

    id: str
    schema: Schema
    layout: Layout
    arrays: dict[int, ArraySpec]
    info: Json
    """Plain data from whoever made the table, such as a run's fingerprint."""

    @classmethod
    def plan(
        cls,
        schema: Schema,
        layout: Layout,
        info: Json,
        in_bucket: bool = False,
        shares_lanes: bool = False,
    ) -> "Manifest":
        """With `shares_lanes`, several workers write one lane, so no shard spans blocks."""
        small = 0 if shares_lanes else SMALL_OBJECT if in_bucket else SMALL_FILE
        kept = schema.drawn
        arrays = {}
        for group in {field.group for field in kept.values()}:
            numbers = [number for number, field in kept.items() if field.group == group]
            names = array_names([kept[number].name for number in numbers], not in_bucket)
            for number, name in zip(numbers, names, strict=True):
                arrays[number] = plan_array(name, kept[number], layout, small)
        return cls(uuid.uuid4().hex, schema, layout, dict(sorted(arrays.items())), info)

    @property
    def groups(self) -> list[str]:
        if self.layout.num_draws == 0:
            return []
        return sorted({self.schema.fields[number].group for number in self.arrays})

    @property
    def disk_bytes(self) -> int:
        """The size of the table's arrays when they are full, at most."""
        fields = self.schema.fields
        return sum(spec.disk_bytes(fields[n], self.layout) for n, spec in self.arrays.items())

    @property
    def is_compressed(self) -> bool:
        return any(spec.is_compressed for spec in self.arrays.values())

    @property
    def library_version(self) -> str | None:
        """That of the NumPyro which began the table, if it is known."""
        environment = self.info.get("fingerprint", {}).get("environment", {})
        version = self.info.get("facts", {}).get("numpyro_version") or environment.get("numpyro")
        return str(version) if version else None

    def nodes(self, count: int) -> dict[str, dict[str, Any]]:
        """The Zarr metadata of each group and array, for a reader to see `count` draws."""
        attributes = library_attributes(self.library_version)
        nodes = {group: group_metadata(attributes) for group in self.groups}
        for number, spec in self.arrays.items() if nodes else ():
            field = self.schema.fields[number]
            nodes[spec.key(field)] = spec.metadata(field, self.layout.num_chains, count)
        return nodes

    def encode(self) -> bytes:
        fields = [
            {**vars(field), "array": None if field.reducer else self.arrays[number].to_json()}
            for number, field in enumerate(self.schema.fields)
        ]
        body = {
            "id": self.id,
            "layout": vars(self.layout),
            "fields": fields,
            "tree": skeleton_to_json(self.schema.skeleton),
            "info": self.info,
        }
        return json.dumps({**body, "crc32": _checksum(body)}).encode()

    @classmethod
    def decode(cls, raw: bytes, location: Location, key: str) -> "Manifest":
        try:
            body = limits.parse_json(raw)
            if body.pop("crc32") != _checksum(body):
                raise ValueError("its checksum is wrong")
            fields, arrays = [], {}
            for number, entry in enumerate(body["fields"]):
                if array := entry.pop("array"):
                    shapes = {name: tuple(array[name]) for name in ("shard", "chunk")}
                    arrays[number] = ArraySpec(**{**array, **shapes})
                    check_name(arrays[number].name)
                fields.append(Field(**{**entry, "shape": tuple(entry["shape"])}))
                check_name(fields[-1].group)
            schema = Schema(tuple(fields), skeleton_from_json(body["tree"]))
            layout = Layout(**body["layout"])
            limits.check_table(schema, layout, arrays)
            limits.check_info(body["info"])
            return cls(str(body["id"]), schema, layout, arrays, body["info"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise damaged(location, f"Cannot read {key} in {location}: {plain(error)}.") from error


def manifest_key(table: str) -> str:
    return f"{PRIVATE}/{table}/manifest.json"


def read_manifest(location: Location, table: str) -> Manifest:
    key = manifest_key(table)
    limits.require_small(location, key)
    raw = location.read(key)
    if raw is None:
        raise location.lacking(key)
    return Manifest.decode(raw, location, key)


def library_attributes(version: str | None) -> dict[str, str]:
    """What ArviZ's schema has a group say of its origin."""
    known = {"inference_library_version": version} if version else {}
    return {"inference_library": "numpyro", **known}


def group_metadata(attributes: dict[str, Any]) -> dict[str, Any]:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def check_name(name: str) -> str:
    """Refuse a name that would lead out of its directory: the store may be someone else's."""
    if str.strip(name, ".") == "" or any(sign in name for sign in "/\\\0"):
        raise ValueError(f"{name!r} is not a valid name in a store")
    return name


def _checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body).encode())

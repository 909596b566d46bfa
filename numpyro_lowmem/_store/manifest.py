"""A store's metadata: each table's `Manifest`, the `Catalog` of tables, and the limits on both.

A store may be someone else's, so none of its metadata is trusted. The `check_` functions raise
`ValueError`, which their callers turn into a `StoreError` that names the file. docs/format.md
describes the files and states the limits.
"""

import dataclasses
import json
import math
import uuid
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._pickles import stable
from .._runtime.messages import escape_unprintable
from .._runtime.options import MiB, format_bytes
from .._runtime.types import Json
from .._version import __version__
from .errors import DamageError, StoreError, damage_error, store_missing
from .location import Location
from .schema import (
    SMALL_FILE,
    SMALL_OBJECT,
    ArraySpec,
    Field,
    Layout,
    Schema,
    array_names,
    plan_array,
    skeleton_from_json,
    skeleton_to_json,
    storable,
)

FORMAT_VERSION = 3
# A store declares the lowest version that describes it, so earlier releases open what they can.
PARTS_VERSION = 2
COMPRESSED_VERSION = 3

METADATA = "zarr.json"
_ATTRIBUTE = "numpyro_lowmem"
_SEGMENTS = "segments"
PRIVATE = ".lowmem"

MAX_JSON_BYTES = 256 * MiB
MAX_JSON_DEPTH = 200
MAX_CHAINS = 2**20
MAX_DRAWS = 2**40
MAX_FIELDS = 2**18
MAX_AXES = 32
MAX_VALUES_IN_A_DRAW = 2**40
MAX_FILES_IN_AN_ARRAY = 2**32
MAX_CHUNKS_IN_A_FILE = 2**24
MAX_VALUES_IN_A_CHUNK = 2**30

_TOO_DEEP = f"it is nested more than {MAX_JSON_DEPTH} deep"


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
        """Lay out a new table.

        With `shares_lanes`, several workers write one lane, so no shard spans blocks.
        """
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
        """The version of NumPyro that began the table, if it is known."""
        environment = self.info.get("fingerprint", {}).get("environment", {})
        version = self.info.get("facts", {}).get("numpyro_version") or environment.get("numpyro")
        return str(version) if version else None

    def nodes(self, count: int) -> dict[str, Json]:
        """Return the Zarr metadata of each group and array, showing `count` draws."""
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
            body = parse_json(raw)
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
            check_table(schema, layout, arrays)
            check_info(body["info"])
            return cls(str(body["id"]), schema, layout, arrays, body["info"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise damage_error(
                location, f"Cannot read {key} in {location}: {escape_unprintable(error)}."
            ) from error


@dataclasses.dataclass
class Catalog:
    """The list of a store's tables. A table exists once it is listed, after its files are made."""

    location: Location
    tables: dict[str, int] = dataclasses.field(default_factory=dict)
    """For each table, the draws that the Zarr metadata shows."""
    groups: list[str] = dataclasses.field(default_factory=list)
    """Every directory of arrays that we have made."""
    nodes: Json = dataclasses.field(default_factory=dict)
    version: int = 1

    @classmethod
    def read(cls, location: Location) -> "Catalog | None":
        """Read the catalog, or return `None` if `location` holds no store of ours."""
        if not location.may_hold_files():
            return None
        require_small(location, METADATA)
        raw = location.read(METADATA)
        try:
            root = parse_json(raw or b"")
            ours = root["attributes"][_ATTRIBUTE]
            version = ours["format_version"]
            if version > FORMAT_VERSION:
                raise StoreError(
                    f"{location} has format version {version}, and numpyro-lowmem {__version__} "
                    f"reads up to version {FORMAT_VERSION}. Upgrade numpyro-lowmem."
                )
            tables = {
                check_name(k): check_count(n, k, MAX_DRAWS) for k, n in ours["tables"].items()
            }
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
            raise store_missing(location)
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
            {**group_metadata({_ATTRIBUTE: ours}), "consolidated_metadata": inline}
        ).encode()

    def save(self) -> None:
        self.location.write(METADATA, self.encode())

    def create(self) -> None:
        """Mark the location as a store, unless another process has just done so."""
        raw, generation = self.location.read_versioned(METADATA)
        if raw is None:
            self.location.write(METADATA, self.encode(), if_equal=generation)

    def publish(self, table: str, manifest: Manifest, draws: int) -> None:
        """Let Zarr readers see the first `draws` draws of a table."""
        self.tables[table] = draws
        if manifest.is_compressed:
            self.version = max(self.version, COMPRESSED_VERSION)
        self.nodes.update(manifest.nodes(draws))
        self.save()


def manifest_key(table: str) -> str:
    return f"{PRIVATE}/{table}/manifest.json"


def read_manifest(location: Location, table: str) -> Manifest:
    key = manifest_key(table)
    require_small(location, key)
    raw = location.read(key)
    if raw is None:
        raise location.missing_file_error(key)
    return Manifest.decode(raw, location, key)


def library_attributes(version: str | None) -> dict[str, str]:
    """Return the attributes with which ArviZ's schema names a group's inference library."""
    known = {"inference_library_version": version} if version else {}
    return {"inference_library": "numpyro", **known}


def group_metadata(attributes: Mapping[str, object]) -> Json:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def check_name(name: str) -> str:
    """Refuse a name that would lead out of its directory: the store may be someone else's."""
    if str.strip(name, ".") == "" or any(sign in name for sign in "/\\\0"):
        raise ValueError(f"{name!r} is not a valid name in a store")
    return name


def _checksum(body: Json) -> int:
    return zlib.crc32(json.dumps(body).encode())


def segment(root: Location, number: int) -> Location:
    """Locate the store of the `number`-th run on one object. The first is the root itself."""
    return root.child(f"{_SEGMENTS}/{number}") if number else root


def segments(root: Location) -> list[Location]:
    """List the root, and every later segment that has been begun."""
    found = [root]
    while Catalog.read(later := segment(root, len(found))) is not None:
        found.append(later)
    return found


def require_small(location: Location, key: str) -> None:
    """Refuse a file of metadata before it is read into memory."""
    if (size := location.size_of(key)) > MAX_JSON_BYTES:
        raise damage_error(
            location,
            f"{key} in {location} has {format_bytes(size)}, and the limit is "
            f"{format_bytes(MAX_JSON_BYTES)}.",
        )


def parse_json(raw: bytes) -> Any:
    """Parse JSON, within the limits on size and nesting."""
    if len(raw) > MAX_JSON_BYTES:
        raise ValueError(f"it is larger than {format_bytes(MAX_JSON_BYTES)}")
    try:
        parsed = json.loads(raw)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [parsed]
    for _ in range(MAX_JSON_DEPTH):
        nests = (x.values() if type(x) is dict else x for x in level if type(x) in (dict, list))
        if not (level := [inner for nest in nests for inner in nest]):
            return parsed
    raise ValueError(_TOO_DEEP)


def check_count(value: object, name: str, maximum: int, minimum: int = 0) -> int:
    """Return `value` if it is an integer within the limits."""
    if type(value) is not int or not minimum <= value <= maximum:
        raise ValueError(f"{name} is {value!r:.40}, and must be from {minimum} to {maximum:,}")
    return value


def check_shape(sizes: Sequence[object], minimum: int = 0) -> tuple[int, ...]:
    check_count(len(sizes), "the number of axes", MAX_AXES)
    return tuple(check_count(size, "the length of an axis", MAX_DRAWS, minimum) for size in sizes)


def check_table(schema: Schema, layout: Layout, arrays: Mapping[int, ArraySpec]) -> None:
    """Check a manifest's sizes, and that its parts agree."""
    check_count(layout.num_chains, "num_chains", MAX_CHAINS, minimum=1)
    check_count(layout.num_draws, "num_draws", MAX_DRAWS)
    check_count(layout.block_size, "block_size", MAX_DRAWS, minimum=1)
    if layout.num_chains % check_count(
        layout.lane_width, "lane_width", layout.num_chains, minimum=1
    ):
        raise ValueError("lane_width does not divide num_chains")
    check_count(len(schema.fields), "the number of fields", MAX_FIELDS)
    for field in schema.fields:
        _check_field(field)
    if set(arrays) != set(schema.drawn):
        raise ValueError("its fields and its arrays do not agree")
    for number, spec in arrays.items():
        _check_array(spec, schema.fields[number], layout)
    if any(type(n) is not int or n not in arrays for n in jax.tree.leaves(schema.skeleton)):
        raise ValueError("its tree names a field that has no array")


def _check_field(field: Field) -> None:
    if not isinstance(field.name, str) or not isinstance(field.key_impl, str | None):
        raise ValueError("a field's name is not text")
    check_count(math.prod(check_shape(field.shape)), "the size of a draw", MAX_VALUES_IN_A_DRAW)
    storable(jnp.dtype(str(field.dtype)))
    if not field.reducer and storable(field.stored) != field.stored:
        raise ValueError(f"{field.stored!r} is no dtype for a store")


def _check_array(spec: ArraySpec, field: Field, layout: Layout) -> None:
    shard, chunk = check_shape(spec.shard, minimum=1), check_shape(spec.chunk, minimum=1)
    is_whole = all(size >= needed for size, needed in zip(shard[2:], field.shape, strict=True))
    is_even = not any(outer % inner for outer, inner in zip(shard, chunk, strict=True))
    if len(shard) < 2 or not is_whole or not is_even or spec.separator not in ("/", "."):
        raise ValueError(f"the files of {field.name!r} do not fit its shape")
    check_count(math.prod(chunk), "the size of a chunk", MAX_VALUES_IN_A_CHUNK)
    check_count(math.prod(shard) // math.prod(chunk), "the chunks in a file", MAX_CHUNKS_IN_A_FILE)
    files = layout.num_chains * layout.num_draws // (shard[0] * shard[1])
    check_count(files, "the files of an array", MAX_FILES_IN_AN_ARRAY)


def check_info(info: Json) -> None:
    """Check the parts of a manifest's `info` that readers use without a model."""
    facts, schedule = info.get("facts", {}), info.get("schedule") or {}
    for name in ("warmup_steps", "first_step", "thinning") if schedule else ():
        check_count(schedule[name], name, 2**63)
    for site in facts.get("recomputed", {}).values():
        _check_field(Field("", "", tuple(site["shape"]), site["dtype"], None))
    names = [*(facts.get("latents") or ()), *facts.get("absent", {}).values()]
    names += [*facts.get("unasked", ()), *(facts.get("data") or ())]
    for name in ("max_tree_depth", "inherited_divergences"):
        check_count(facts.get(name) or 0, name, 2**63)
    names += [name for axes in facts.get("dims", {}).values() for name in axes]
    names += [label for labels in (facts.get("categories") or {}).values() for label in labels]
    if not all(isinstance(name, str | None) for name in (*names, facts.get("sample_field"))):
        raise ValueError("a name among its facts is not text")
    dict(**info.get("fingerprint", {}).get("environment", {}))
    if misconstrained := info.get("misconstrained"):
        check_count(len(misconstrained["sites"]), "the number of wrong sites", MAX_FIELDS)
        for draws in misconstrained["draws"]:
            check_count(draws, "the number of wrong draws", MAX_DRAWS)


def require_storable(
    schema: Schema, layout: Layout, arrays: Mapping[int, ArraySpec], manifest: bytes
) -> None:
    """Refuse to write a table that could not be read back."""
    try:
        check_table(schema, layout, arrays)
        parse_json(manifest)
    except ValueError as error:
        raise ValueError(
            f"These draws exceed a limit of the store's format: {error}. Keep less with "
            "collect_fields, or split the run."
        ) from None

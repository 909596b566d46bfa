"""What a store may say of itself. It is someone else's input, so none of it is taken on trust.

The checks raise `ValueError`, which their callers turn into a `StoreError` that names the file.
docs/format.md states the limits.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from .._runtime.sizes import MiB, format_bytes
from .arrays import ArraySpec
from .errors import damaged
from .location import Location
from .protocol import Layout
from .schema import Field, Schema, storable

MOST_JSON_BYTES = 256 * MiB
DEEPEST_JSON = 200
MOST_CHAINS = 2**20
MOST_DRAWS = 2**40
MOST_FIELDS = 2**18
MOST_AXES = 32
MOST_VALUES_IN_A_DRAW = 2**40
MOST_FILES_IN_AN_ARRAY = 2**32
MOST_CHUNKS_IN_A_FILE = 2**24
MOST_VALUES_IN_A_CHUNK = 2**30

_TOO_DEEP = f"it is nested more than {DEEPEST_JSON} deep"


def require_small(location: Location, key: str) -> None:
    """Refuse a file of metadata before it is read into memory."""
    if (size := location.size_of(key)) > MOST_JSON_BYTES:
        raise damaged(
            location,
            f"{key} in {location} has {format_bytes(size)}, and the limit is "
            f"{format_bytes(MOST_JSON_BYTES)}.",
        )


def parse_json(raw: bytes) -> Any:
    """`json.loads`, within the limits on size and nesting."""
    if len(raw) > MOST_JSON_BYTES:
        raise ValueError(f"it is larger than {format_bytes(MOST_JSON_BYTES)}")
    try:
        parsed = json.loads(raw)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [parsed]
    for _ in range(DEEPEST_JSON):
        nests = (x.values() if type(x) is dict else x for x in level if type(x) in (dict, list))
        if not (level := [inner for nest in nests for inner in nest]):
            return parsed
    raise ValueError(_TOO_DEEP)


def count(value: Any, name: str, most: int, least: int = 0) -> int:
    """A whole number within its limits."""
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name} is {value!r:.40}, and must be from {least} to {most:,}")
    return value


def shape_of(sizes: Any, least: int = 0) -> tuple[int, ...]:
    count(len(sizes), "the number of axes", MOST_AXES)
    return tuple(count(size, "the length of an axis", MOST_DRAWS, least) for size in sizes)


def check_table(schema: Schema, layout: Layout, arrays: Mapping[int, ArraySpec]) -> None:
    """Check a manifest's sizes, and that its parts agree."""
    count(layout.num_chains, "num_chains", MOST_CHAINS, least=1)
    count(layout.num_draws, "num_draws", MOST_DRAWS)
    count(layout.block_size, "block_size", MOST_DRAWS, least=1)
    if layout.num_chains % count(layout.lane_width, "lane_width", layout.num_chains, least=1):
        raise ValueError("lane_width does not divide num_chains")
    count(len(schema.fields), "the number of fields", MOST_FIELDS)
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
    count(math.prod(shape_of(field.shape)), "the size of a draw", MOST_VALUES_IN_A_DRAW)
    storable(jnp.dtype(str(field.dtype)))
    if not field.reducer and storable(field.stored) != field.stored:
        raise ValueError(f"{field.stored!r} is no dtype for a store")


def _check_array(spec: ArraySpec, field: Field, layout: Layout) -> None:
    shard, chunk = shape_of(spec.shard, least=1), shape_of(spec.chunk, least=1)
    is_whole = all(size >= needed for size, needed in zip(shard[2:], field.shape, strict=True))
    is_even = not any(outer % inner for outer, inner in zip(shard, chunk, strict=True))
    if len(shard) < 2 or not is_whole or not is_even or spec.separator not in ("/", "."):
        raise ValueError(f"the files of {field.name!r} do not fit its shape")
    count(math.prod(chunk), "the size of a chunk", MOST_VALUES_IN_A_CHUNK)
    count(math.prod(shard) // math.prod(chunk), "the chunks in a file", MOST_CHUNKS_IN_A_FILE)
    files = layout.num_chains * layout.num_draws // (shard[0] * shard[1])
    count(files, "the files of an array", MOST_FILES_IN_AN_ARRAY)


def check_info(info: Any) -> None:
    """Check the parts of a manifest's `info` that readers use without a model."""
    facts, schedule = info.get("facts", {}), info.get("schedule")
    for name in ("warmup_steps", "first_step", "thinning") if schedule else ():
        count(schedule[name], name, 2**63)
    for site in facts.get("recomputed", {}).values():
        _check_field(Field("", "", tuple(site["shape"]), site["dtype"], None))
    names = [*(facts.get("latents") or ()), *facts.get("absent", {}).values()]
    names += [*facts.get("unasked", ()), *(facts.get("data") or ())]
    for name in ("max_tree_depth", "inherited_divergences"):
        count(facts.get(name) or 0, name, 2**63)
    names += [name for axes in facts.get("dims", {}).values() for name in axes]
    names += [label for labels in (facts.get("categories") or {}).values() for label in labels]
    if not all(isinstance(name, str | None) for name in (*names, facts.get("sample_field"))):
        raise ValueError("a name among its facts is not text")
    dict(**info.get("fingerprint", {}).get("environment", {}))
    if flaw := info.get("misconstrained"):
        count(len(flaw["sites"]), "the number of wrong sites", MOST_FIELDS)
        for draws in flaw["draws"]:
            count(draws, "the number of wrong draws", MOST_DRAWS)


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

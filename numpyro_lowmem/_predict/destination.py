"""Where a call's predictions are stored, and whether a stored group is this call's."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping
from typing import Any

from .._runtime import digest
from .._runtime.messages import warn
from .._store.catalog import Catalog, segments
from .._store.location import Location
from .._store.manifest import Manifest, read_manifest
from .._store.origin import origin_of
from .._store.target import Target, mismatch
from .._store.tiles import tile_shape, tiles
from .mapper import Mapper
from .samples import Samples

_TAKEN = {"posterior", "sample_stats", "draws", "segments", "fit"}
_VALUES_PER_READ = 2**22


def check_group(group: str | None) -> str | None:
    if group is not None and (
        not re.fullmatch(r"[a-z][a-z0-9_]*", str(group)) or group in _TAKEN or "warmup" in group
    ):
        raise ValueError(
            f"group={group!r} cannot name predictions. Use lower-case letters, digits and '_', as "
            "in 'posterior_predictive' or 'predictions', and not a name of the run's own groups."
        )
    return group


def choose_target(first: Target, group: str, call: int, samples: Samples) -> Target:
    """The place of an object's `call`-th predictions.

    In a store of their own, each call is a segment, as in `LowMemMCMC`. In a store that holds
    anything else, which is never touched, each call is another group.
    """
    root = first.root
    catalog = None if root is None else Catalog.read(root)
    if root is None or catalog is None or set(catalog.tables) <= {group}:
        return dataclasses.replace(first, table=group, segment=call, joins=call > 0)
    name = f"{group}_{call}" if call else group
    return dataclasses.replace(first, table=name, segment=_segment_of(root, samples), joins=True)


def _segment_of(root: Location, samples: Samples) -> int:
    """The segment of a run's store that the draws came from."""
    runs = {
        read_manifest(place, "draws").id: number
        for number, place in enumerate(segments(root))
        if "draws" in Catalog.require(place).tables
    }
    if not runs or samples.origin is None:
        return 0
    if samples.origin.table_id not in runs:
        raise ValueError(
            f"{root} holds another run than the one that these draws came from. Store the "
            "predictions with their own run, or at a new path."
        )
    return runs[samples.origin.table_id]


def take_fingerprint(mapper: Mapper, samples: Samples, call: Any, device: Any) -> dict[str, Any]:
    """Everything that decides the predictions, as plain data."""
    settings = digest.describe(call, "the call's ")
    for (kind, name), rows in mapper.rows.items():
        origin = origin_of([samples.arrays.get(name)]) if kind == "site" else None
        label = f"the draws of {name!r}" if kind == "site" else "the key of each draw"
        if origin is not None and origin.table_id is not None:
            settings[label] = f"{samples.count} of run {origin.table_id[:8]}"
            continue
        source, hashed = rows.source, hashlib.sha256()
        for tile in tiles(source.shape, tile_shape(source.shape, source.chunks, _VALUES_PER_READ)):
            hashed.update(digest.array_digest(source.read(tile)).encode())
        settings[label] = f"#{hashed.hexdigest()[:16]}"
    return {"settings": settings, **program_fingerprint(mapper, device)}


def program_fingerprint(mapper: Mapper, device: Any) -> dict[str, Any]:
    constants = [constant for stage in mapper.stages for constant in stage.constants]
    program = digest.program_digests([stage.jaxpr for stage in mapper.stages], constants)
    return {"program": program, "environment": digest.environment(device)}


def check_fingerprint(target: Target, stored: Manifest, now: Mapping[str, Any]) -> None:
    if stored.info.get("kind") != "prediction":
        raise mismatch(target, ["it was not made by BatchedPredictive"])
    changed = "the model or the guide, or data that they use,"
    faults, drift = digest.compare_programs(stored.info["fingerprint"], now, changed)
    if faults:
        raise mismatch(target, faults)
    if drift:
        warn(digest.drift_warning(drift))

"""Which table of a store a call's predictions go to."""

import dataclasses
import re

from .._map.samples import Samples
from .._store.catalog import Catalog, segments
from .._store.location import Location
from .._store.manifest import read_manifest
from .._store.names import is_reserved_here
from .._store.target import Target

_TAKEN = {"posterior", "sample_stats", "draws", "segments", "fit"}


def check_group(group: str | None) -> str | None:
    if group is not None and (
        not re.fullmatch(r"[a-z][a-z0-9_]*", str(group)) or group in _TAKEN or "warmup" in group
    ):
        raise ValueError(
            f"group={group!r} cannot name predictions. Use lower-case letters, digits and '_', as "
            "in 'posterior_predictive' or 'predictions', and not a name of the run's own groups."
        )
    if group is not None and is_reserved_here(group):
        raise ValueError(f"group={group!r} is the name of a device on Windows. Choose another.")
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


def segment_of_run(root: Location, samples: Samples) -> int:
    """The segment that the draws are read from, for results that belong beside them."""
    if Catalog.read(root) is not None and samples.origin is not None:
        for number, place in enumerate(segments(root)):
            has_draws = "draws" in Catalog.require(place).tables
            if has_draws and read_manifest(place, "draws").id == samples.origin.table_id:
                return number
    raise ValueError(
        f"store= must be the store that these draws are read from, and {root} is not. A selected "
        "or joined run has none: save it, and open the copy."
    )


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

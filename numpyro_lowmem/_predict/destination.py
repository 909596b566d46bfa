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
    is_resumed = first.if_exists == "resume" and name in catalog.tables
    if samples.arrays and samples.origin is None and not is_resumed and len(_runs_in(root)) > 1:
        raise ValueError(
            f"{root} holds several runs, and these draws do not say which they came from. Pass "
            "the MCMC, its Run, or a selection of that, or store the predictions at a new path."
        )
    return dataclasses.replace(
        first, table=name, segment=_segment_of(root, samples, group), joins=True
    )


def segment_of_run(root: Location, samples: Samples) -> int:
    """The segment that the draws are read from, for results that belong beside them."""
    runs = {} if Catalog.read(root) is None else _runs_in(root)
    if samples.origin is None or samples.origin.table_id not in runs:
        raise ValueError(
            f"store= must be the store that these draws are read from, and {root} is not. A "
            "selected or joined run has none: save it, and open the copy."
        )
    return runs[samples.origin.table_id]


def _segment_of(root: Location, samples: Samples, group: str) -> int:
    """The segment of a run's store that the draws came from."""
    runs, origin = _runs_in(root), samples.origin
    if not runs or origin is None:
        return 0
    if origin.table_id in runs:
        return runs[origin.table_id]
    if origin.part_of not in runs:
        raise ValueError(
            f"{root} holds another run than the one that these draws came from. Store the "
            "predictions with their own run, or at a new path."
        )
    if group.startswith("posterior"):
        raise ValueError(
            f"These draws are a selection of those in {root}, and readers would pair {group!r} "
            'with all of them. Give it a name of its own, such as group="check".'
        )
    return runs[origin.part_of]


def _runs_in(root: Location) -> dict[str | None, int]:
    """The segment of each table of draws, by its id."""
    return {
        read_manifest(place, "draws").id: number
        for number, place in enumerate(segments(root))
        if "draws" in Catalog.require(place).tables
    }

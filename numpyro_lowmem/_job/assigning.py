"""Giving a call that has no store of its own the next one under `options(store=...)`."""

import dataclasses

from .._runtime.options import Options, current_options
from .._store.catalog import METADATA
from .._store.location import Location
from .._store.target import Target


def assigned(own: Target, remembered: Options, kind: str) -> Target:
    """`own` itself, if it has a store or there is no such option."""
    settings = current_options().over(remembered)
    if own.root is not None or settings.store is None:
        return own
    directory = Location(settings.store.directory)
    if METADATA in directory.names():
        raise FileExistsError(
            f"{directory} is a store itself. As an option, store names a directory in which each "
            "call gets a store: choose another."
        )
    return dataclasses.replace(
        own,
        root=directory.child(settings.store.next_name(kind)),
        if_exists=own.if_exists if own.if_exists != "error" else settings.if_exists or "error",
        segment=0,
        joins=False,
        is_assigned=True,
    )

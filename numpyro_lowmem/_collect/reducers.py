"""Reducers: what is kept of a field in place of its draws."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from .._store.schema import Field, Schema
from . import moments
from .rules import MOMENTS


class Accumulator(Protocol):
    """A reducer at work on one field of one lane."""

    def add(self, block: np.ndarray, start: int) -> None:
        """Take in draws from `start` on, shaped (chain, draw, *event). They come in order."""

    def saved(self) -> dict[str, np.ndarray]:
        """What a commit must hold for the work to go on from here."""


class Reducer(NamedTuple):
    """A summary that takes the same room however many draws it has seen."""

    bytes_per_element: int
    """For each chain."""
    start: Callable[[int, Field, int, Mapping[str, np.ndarray]], Accumulator]
    """Takes the field's number, the field, the lane's width, and the last commit's arrays."""


REDUCERS = {MOMENTS: Reducer(moments.BYTES_PER_ELEMENT, moments.RunningMoments)}
"""By the name that `collect_fields` and `Field.reducer` know them by."""


def reducer_of(field: Field) -> Reducer:
    return REDUCERS[field.kept_as]


def reduced_bytes(schema: Schema) -> int:
    """What the reducers hold for each chain."""
    return sum(f.size * reducer_of(f).bytes_per_element for f in schema.reduced.values())

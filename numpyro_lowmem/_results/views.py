"""`ViewTable`: draws that are selected or joined from other tables, and are not copied."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._arrays.sources import Source
from .._collect.moments import joined_sums
from .._pickles import stable
from .._runtime.types import Json
from .._store.schema import Commit, Layout, Readable, Schema


@stable
class Sums(NamedTuple):
    """Where a chain's running moments are."""

    table: Readable
    chain: int
    numbers: Mapping[int, int]
    """For each field of the view, its number in that table."""

    def renumbered(self, numbers: Mapping[int, int]) -> "Sums":
        """For a view of the view. `numbers` leads from the new fields to the old."""
        own = {new: self.numbers[old] for new, old in numbers.items() if old in self.numbers}
        return self._replace(numbers=own)


@stable
@dataclasses.dataclass(frozen=True, kw_only=True)
class ViewTable:
    """A table for reading, in which every chain is a lane."""

    schema: Schema
    num_chains: int
    num_draws: int
    sources: Mapping[int, Source]
    sums: Sequence[Sequence[Sums]]
    """For each chain, the pieces that it is made of. They are empty if no site is moments."""
    info: Json
    """What a copy's manifest is to say, beside the facts."""
    stores: frozenset[str]
    """Those that it reads from, which must not be overwritten with it."""
    is_complete: bool
    part_of: str | None = None
    """The id of the one stored table that it is selected from."""

    in_memory = False

    @property
    def layout(self) -> Layout:
        return Layout(self.num_chains, self.num_draws, 1)

    @property
    def counts(self) -> tuple[int, ...]:
        return (self.num_draws,) * self.num_chains

    @property
    def sites(self) -> dict[int, str]:
        """The names of the fields that are no statistics of the sampler, by number."""
        fields = enumerate(self.schema.fields)
        return {n: field.name for n, field in fields if not field.group.endswith("sample_stats")}

    def source(self, field: int, count: int) -> Source:
        return self.sources[field]

    def last_commit(self, lane: int) -> Commit:
        if not self.schema.reduced:
            return Commit(self.num_draws)
        pieces = []
        for table, chain, numbers in self.sums[lane]:
            own_lane, row = divmod(chain, table.layout.lane_width)
            pieces.append((table.last_commit(own_lane), row, numbers))
        count = sum(commit.count for commit, _, _ in pieces)
        if count != self.num_draws:
            raise ValueError(
                "The run has got more draws since this was selected from it, and its moments now "
                "cover those too. Open it and select again."
            )
        arrays: dict[str, np.ndarray] = {}
        for number in self.schema.reduced:
            arrays |= joined_sums(number, [(c, row, old[number]) for c, row, old in pieces])
        return Commit(count, arrays=arrays)

    def with_fields(self, kept: Sequence[int], skeleton: Any) -> "ViewTable":
        """Only these fields, in this order. `skeleton` is their tree, with their old numbers."""
        old_of, new_of = dict(enumerate(kept)), {old: new for new, old in enumerate(kept)}
        schema = Schema(
            tuple(self.schema.fields[n] for n in kept), jax.tree.map(new_of.__getitem__, skeleton)
        )
        return dataclasses.replace(
            self,
            schema=schema,
            sources={new: self.sources[old_of[new]] for new in schema.drawn},
            sums=[[p.renumbered(old_of) for p in ps if schema.reduced] for ps in self.sums],
        )

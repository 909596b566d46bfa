"""`ViewTable`: draws that are selected or joined from other tables, and are not copied."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from .._arrays.sources import Source
from .._collect.moments import merge_sums
from .._pickles import stable
from .._runtime.types import Json, PyTree
from .._store.schema import Commit, Layout, Readable, Schema


@stable
class Sums(NamedTuple):
    """A reference to the running moments of one chain of a table."""

    table: Readable
    chain: int
    numbers: Mapping[int, int]
    """For each field of the view, its number in that table."""

    def renumbered(self, numbers: Mapping[int, int]) -> "Sums":
        """Return the reference for a view of the view. `numbers` maps new fields to old."""
        own = {new: self.numbers[old] for new, old in numbers.items() if old in self.numbers}
        return self._replace(numbers=own)


@stable
@dataclasses.dataclass(frozen=True, kw_only=True)
class ViewTable:
    """A read-only table over the sources of other tables, in which every chain is a lane."""

    schema: Schema
    num_chains: int
    num_draws: int
    sources: Mapping[int, Source]
    sums: Sequence[Sequence[Sums]]
    """For each chain, the moments of its pieces. They are empty if no site is kept as moments."""
    info: Json
    """The `info` for the manifest of a saved copy, apart from the facts."""
    stores: frozenset[str]
    """The stores that it reads from, which must not be overwritten with it."""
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
        """The names of the sites, by field number."""
        return site_names(self.schema)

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
            arrays |= merge_sums(number, [(c, row, old[number]) for c, row, old in pieces])
        return Commit(count, arrays=arrays)

    def with_fields(self, kept: Sequence[int], skeleton: PyTree) -> "ViewTable":
        """Return a view of these fields, in this order. `skeleton` has their old numbers."""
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


def is_statistic(group: str) -> bool:
    """Whether a field of this group is a statistic of the sampler, and not a site."""
    return group.endswith("sample_stats")


def site_names(schema: Schema) -> dict[int, str]:
    """Return the names of a schema's sites, by field number."""
    return {n: field.name for n, field in enumerate(schema.fields) if not is_statistic(field.group)}

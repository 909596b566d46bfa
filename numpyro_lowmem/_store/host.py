"""The store in host memory."""

import dataclasses
from typing import Any, SupportsIndex

import jax.numpy as jnp
import numpy as np

from .._arrays.pickling import PickledArray
from .._arrays.tiles import MemorySource, Source
from .._pickles import stable
from .._runtime.devices import aligned_empty
from .protocol import Commit, Layout, Readable
from .schema import Schema


@stable
class HostTable:
    """A table in host memory: one array per field, whose unwritten pages cost nothing."""

    in_memory = True

    def __init__(self, schema: Schema, layout: Layout) -> None:
        self.schema = schema
        self.layout = layout
        self._commits = [Commit()] * layout.num_lanes
        self._written = [0] * layout.num_lanes
        self._arrays = {
            number: aligned_empty((layout.num_chains, layout.num_draws, *field.shape), field.stored)
            for number, field in schema.drawn.items()
        }

    @staticmethod
    def pickled_copy_of(table: Readable) -> tuple[Any, ...]:
        """What `__reduce__` returns for the draws that every chain has, and the commits."""
        count, lanes = min(table.counts), range(table.layout.num_lanes)
        state = {
            "schema": table.schema,
            "layout": dataclasses.replace(table.layout, num_draws=count),
            # A commit keeps its own count, as its running sums are over that many draws.
            "_commits": [table.last_commit(lane) for lane in lanes],
            "_written": [count for _ in lanes],
            "_arrays": {
                number: PickledArray(table.source(number, count), dtype=field.stored)
                for number, field in table.schema.drawn.items()
            },
        }
        return object.__new__, (HostTable,), state

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(commit.count for commit in self._commits)

    def source(self, field: int, count: int) -> Source:
        dtype = jnp.dtype(self.schema.fields[field].dtype)
        return MemorySource(self._arrays[field][:, :count], dtype)

    def last_commit(self, lane: int) -> Commit:
        return self._commits[lane]

    def write(self, lane: int, start: int, values: dict[int, np.ndarray]) -> None:
        for number, block in values.items():
            self._written[lane] = stop = start + block.shape[1]
            self._arrays[number][self.layout.chains(lane), start:stop] = block

    def widen(self, field: int) -> None:
        fields = list(self.schema.fields)
        fields[field] = fields[field].widened()
        narrow = self._arrays[field]
        wide = aligned_empty(narrow.shape, fields[field].stored)
        for lane, count in enumerate(self._written):
            wide[self.layout.chains(lane), :count] = narrow[self.layout.chains(lane), :count]
        self._arrays[field] = wide
        self.schema = dataclasses.replace(self.schema, fields=tuple(fields))

    def commit(self, lane: int, commit: Commit) -> None:
        self._commits[lane] = commit

    def close(self) -> Readable:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if min(self.counts) < self.layout.num_draws:  # the rest is uninitialised memory
            return HostTable.pickled_copy_of(self)
        return super().__reduce_ex__(protocol)

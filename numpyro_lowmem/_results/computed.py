"""Draws that are not stored, but computed from the stored ones when they are read."""

import functools
import math
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from .._collect.collector import SampleCollector
from .._collect.placement import BLOCK_BYTES
from .._collect.selection import leaves_of, select
from .._predict.gather import gather
from .._predict.likelihood import leaf_number, map_outputs
from .._predict.mapper import Mapper
from .._predict.samples import Samples
from .._predict.tracing import Traced
from .._runtime.devices import aligned_empty, uses_x64
from .._store.tiles import Selection, Source, extent, positions


class ComputedSource:
    """One site of a function of the draws. A read computes whole draws, and then selects."""

    def __init__(
        self,
        site: str,
        row: jax.ShapeDtypeStruct,
        inputs: Mapping[str, Any],
        batch_shape: tuple[int, int],
        trace: Callable[[Samples], Traced] | None,
        budget: int,
    ) -> None:
        """`inputs` are grouped by chain. `trace` is `None` if the model is not at hand."""
        self._site, self._inputs, self._trace, self._budget = site, inputs, trace, budget
        self._x64 = uses_x64()
        self._lock = threading.Lock()
        self.shape: tuple[int, ...] = (*batch_shape, *row.shape)
        self.dtype: np.dtype = np.dtype(row.dtype)
        row_bytes = max(math.prod(row.shape) * self.dtype.itemsize, 1)
        rows = min(BLOCK_BYTES // 4, budget // 16) // row_bytes
        self.chunks: tuple[int, ...] = (1, max(min(rows, batch_shape[1]), 1), *row.shape)

    def read(self, selection: Selection) -> np.ndarray:
        out = aligned_empty(extent(selection), self.dtype)
        draws = positions(selection[1])
        breaks = np.flatnonzero(np.diff(draws) > 1) + 1
        event: Any = selection[2:]
        if not all(isinstance(axis, slice) for axis in event):
            event = np.ix_(*map(positions, event))
        with self._lock, jax.enable_x64(self._x64):
            for at, chain in enumerate(positions(selection[0]).tolist() if out.size else ()):
                done, base = 0, chain * self.shape[1]
                for run in np.split(draws, breaks):
                    for (rows,) in self._mapper.compute(
                        base + int(run[0]), base + int(run[-1]) + 1
                    ):
                        out[at, done : done + len(rows)] = rows[(slice(None), *event)]
                        done += len(rows)
        return out

    def by_element(self) -> Source:
        """The same draws, computed once into memory or a temporary store.

        Reading this source by element would compute every draw again for each tile.
        """
        if self.shape[0] * self.shape[1] == 0:
            return self
        with self._lock, jax.enable_x64(self._x64):
            draw = {self._site: jax.ShapeDtypeStruct(self.shape[2:], self.dtype)}
            selection = select(draw, leaves_of(draw, "posterior"), ())
            # Held in memory, it would count against the budget of whatever asked for it.
            budget = min(self._budget // 2, 16 * BLOCK_BYTES)
            collector = SampleCollector(
                self.shape[1], num_chains=self.shape[0], memory_budget=budget
            )
            gathered = gather(self._new_mapper(), selection, self._samples(), collector, self._site)
        return gathered.draws.table.source(0, self.shape[1])

    @functools.cached_property
    def _mapper(self) -> Mapper:
        mapper = self._new_mapper()
        mapper.fit(self.chunks[1])
        return mapper

    def _samples(self) -> Samples:
        return Samples.of(self._inputs, 2, self.shape[:2])

    def _new_mapper(self) -> Mapper:
        if self._trace is None:
            raise ValueError(
                f"{self._site!r} is not stored, but recomputed from the latents, which needs the "
                "model and its data: open_run(path, model=model, model_args=(...), "
                "model_kwargs={...})."
            )
        samples = self._samples()
        traced = self._trace(samples)
        return map_outputs(self, traced, [leaf_number(traced, self._site)], samples, self._budget)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_lock", "_mapper")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

"""Draws that are not stored, but computed from the stored ones when they are read."""

import contextlib
import copy
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from .._arrays.tiles import Region, Source, extent, positions
from .._collect.placement import BLOCK_BYTES
from .._job.surroundings import in_force
from .._map.function import DrawFunction
from .._map.mapper import Mapper
from .._map.mapping import map_draws
from .._map.samples import Samples
from .._pickles import stable
from .._runtime.budget import Budget
from .._runtime.devices import aligned_empty, uses_x64
from .._runtime.messages import plain
from .._runtime.options import Options, current_options
from .._runtime.types import Device, Shape
from .._store.temporary import is_pickling_for_workers
from .._tracing.compiling import ProgramCache

# A budget that holds this many draws is never refused as too small.
_LEAST_DRAWS = 8


@stable
class ComputedSource:
    """One site of a function of the draws. A read computes whole draws, and then selects."""

    def __init__(
        self,
        site: str,
        row: Shape,
        inputs: Mapping[str, Any],
        batch_shape: tuple[int, int],
        trace: Callable[[Samples], DrawFunction] | None,
        budget: Budget,
        device: Device | None = None,
    ) -> None:
        """`inputs` are grouped by chain. `trace` is `None` if the model is not at hand.

        It computes on the device of the options at each read, else of those now, else on `device`.
        """
        self._options = Options(device=current_options().device or device)
        self._mappers: dict[Device | None, Mapper] = {}
        self._site, self._inputs, self._trace, self._budget = site, inputs, trace, budget
        self._x64 = uses_x64()
        self._lock = threading.Lock()
        self.shape: tuple[int, ...] = (*batch_shape, *row.shape)
        self.dtype: np.dtype = np.dtype(row.dtype)
        rows = min(BLOCK_BYTES // 4, budget.batch_in_passing) // self._row_bytes()
        self.chunks: tuple[int, ...] = (1, max(min(rows, batch_shape[1]), 1), *row.shape)

    def read(self, selection: Region) -> np.ndarray:
        out = aligned_empty(extent(selection), self.dtype)
        draws = positions(selection[1])
        breaks = np.flatnonzero(np.diff(draws) > 1) + 1
        event: Any = selection[2:]
        if not all(isinstance(axis, slice) for axis in event):
            event = np.ix_(*map(positions, event))
        with self._computing() as device:
            for at, chain in enumerate(positions(selection[0]).tolist() if out.size else ()):
                done, base = 0, chain * self.shape[1]
                for run in np.split(draws, breaks):
                    start, stop = base + int(run[0]), base + int(run[-1]) + 1
                    for (rows,) in self._mapper(device).compute(start, stop):
                        out[at, done : done + len(rows)] = rows[(slice(None), *event)]
                        done += len(rows)
        return out

    def by_element(self) -> Source:
        """The same draws, computed once into memory or a temporary store.

        Reading this source by element would compute every draw again for each tile.
        """
        if self.shape[0] * self.shape[1] == 0:
            return self
        return self._computed_once(self._own_budget())

    def _own_budget(self) -> Budget:
        # Held in memory, it would count against the budget of whatever asked for it.
        return self._budget.in_force().halved().at_most(16 * BLOCK_BYTES)

    def _row_bytes(self) -> int:
        return max(math.prod(self.shape[2:]) * self.dtype.itemsize, 1)

    def _computed_once(self, budget: Budget) -> Source:
        with self._computing():
            mapped = map_draws(
                self._function(),
                self._samples(),
                owner=self,
                group="posterior",
                label=plain(self._site),
                site=self._site,
                budget=budget,
            )
        return mapped.draws.table.source(0, self.shape[1])

    @contextlib.contextmanager
    def _computing(self) -> Iterator[Device | None]:
        with self._lock, jax.enable_x64(self._x64), in_force(self._options) as device:
            yield device

    def _mapper(self, device: Device | None) -> Mapper:
        """That of the latest device is kept."""
        if device not in self._mappers:
            function, rows = self._function().only_site(self._site), self._samples().rows()
            mapper = Mapper(
                function, rows, budget=self._budget, cache=ProgramCache(), device=device
            )
            mapper.fit(self.chunks[1])
            self._mappers = {device: mapper}
        return self._mappers[device]

    def _samples(self) -> Samples:
        return Samples.of(self._inputs, 2, self.shape[:2])

    def _function(self) -> DrawFunction:
        if self._trace is None:
            raise ValueError(
                f"{self._site!r} is not stored, but recomputed from the latents, which needs the "
                "model and its data: open_run(path, model=model, model_args=(...), "
                "model_kwargs={...})."
            )
        return self._trace(self._samples())

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Whoever loads the pickle may lack the model, and would not have needed it for a site
        # that was small enough to be computed at once.
        if self._trace is None or is_pickling_for_workers() or 0 in self.shape[:2]:
            return super().__reduce_ex__(protocol)
        budget = self._own_budget().at_least(_LEAST_DRAWS * self._row_bytes())
        return copy.copy, (self._computed_once(budget),)

    def __getstate__(self) -> dict[str, Any]:
        local = ("_lock", "_mappers", "_options")
        return {name: value for name, value in vars(self).items() if name not in local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _budget=Budget.unpickled(state["_budget"]))
        self._lock, self._mappers, self._options = threading.Lock(), {}, Options()

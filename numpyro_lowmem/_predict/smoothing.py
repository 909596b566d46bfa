"""The passes of `loo` over the draws: one for each tile of observations whose tails fit."""

import dataclasses
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from .._collect.placement import BLOCK_BYTES
from .._diagnostics.psis import Pointwise, StreamingPsis, bytes_per_observation
from .._map.batches import map_batches
from .._map.filling import bar
from .._map.function import DrawFunction, row_bytes
from .._map.mapper import CompiledBatch, Mapper
from .._map.samples import Samples
from .._runtime.budget import Budget, release_freed_memory
from .._runtime.devices import to_host
from .._runtime.hardware import buffer_bytes
from .._runtime.sizes import MiB, even_split
from .._runtime.types import Device, Shape
from .._tracing.compiling import ProgramCache
from .row_tiles import RowTiles

# Tails take half the budget, but no more than this: another pass costs less than a crash.
_MOST_TAIL_BYTES = 1024 * MiB
# A tile of rows computes nothing twice, so a larger one would gain next to nothing.
_MOST_ROW_TAIL_BYTES = 128 * MiB


@dataclasses.dataclass(frozen=True)
class Smoother:
    """Each method yields a result for each tile, in order."""

    reff: float
    budget: Budget
    cache: ProgramCache[CompiledBatch]
    device: Device | None

    def whole(self, function: DrawFunction, draws: Samples) -> Iterator[Pointwise]:
        """Every pass computes all the observations, and keeps those of its tile."""
        mapper = self._mapper(function, draws)
        tiles = self._tiles(mapper, draws)
        with bar(draws.count * len(tiles), "loo") as shown:
            for tile in tiles:
                yield self._one_pass(mapper, draws, tile, 0, shown)

    def by_rows(self, tiles: RowTiles, whole: Shape, draws: Samples) -> Iterator[Pointwise]:
        """The observations come row by row, whichever axis of `whole` has the rows."""
        each = self._tail_bytes(draws, whole) * whole.size // tiles.windows.rows
        room = self.budget.halved().halved().at_most(_MOST_ROW_TAIL_BYTES)
        spans = tiles.spans(each, room.nbytes, buffer_bytes(self.device))
        with bar(draws.count * len(spans), "loo") as shown:
            for span in spans:
                mapper = self._mapper(*tiles.traced(draws, *span))
                for tile in self._tiles(mapper, draws):  # several only if two rows do not fit
                    yield self._one_pass(mapper, draws, tile, tiles.axis, shown)

    def _mapper(self, function: DrawFunction, draws: Samples) -> Mapper:
        half, (row,) = self.budget.halved(), function.results  # the other half is for the tails
        mapper = Mapper(function, draws.rows(), budget=half, cache=self.cache, device=self.device)
        most = min(BLOCK_BYTES, self.budget.batch_in_passing) // max(row_bytes([row]), 1)
        mapper.fit(max(min(most, draws.batch_shape[1]), 1))
        return mapper

    def _tail_bytes(self, draws: Samples, row: Shape) -> int:
        chains, per_chain = draws.batch_shape
        return bytes_per_observation(chains, per_chain, self.reff, row.dtype)

    def _for_tails(self, mapper: Mapper) -> Budget:
        """Where a single draw takes more than the mapper's half, the tails make way."""
        return self.budget.halved() if mapper.can_overlap else self.budget.halved().halved()

    def _tiles(self, mapper: Mapper, draws: Samples) -> list[slice]:
        (row,), room = mapper.function.results, self._for_tails(mapper).at_most(_MOST_TAIL_BYTES)
        width = even_split(row.size, max(room.nbytes // self._tail_bytes(draws, row), 1))
        return [slice(start, min(start + width, row.size)) for start in range(0, row.size, width)]

    def _one_pass(
        self, mapper: Mapper, draws: Samples, tile: slice, first_axis: int, shown: Any
    ) -> Pointwise:
        (row,), (chains, per_chain) = mapper.function.results, draws.batch_shape
        release_freed_memory()
        psis = StreamingPsis(
            chains,
            per_chain,
            tile.stop - tile.start,
            reff=self.reff,
            dtype=row.dtype,
            memory_budget=self._for_tails(mapper),
        )
        with ThreadPoolExecutor(1, thread_name_prefix="lowmem-psis") as thread:
            last: Future[Any] = thread.submit(int)

            def consume(start: int, count: int, arrays: list[Any]) -> Future[Any]:
                nonlocal last
                last.result()
                shown.update(count)
                block = to_host(arrays[0])[:count]
                block = np.moveaxis(block, 1 + first_axis, 1) if first_axis else block
                last = thread.submit(psis.update, block.reshape(count, row.size)[:, tile])
                return last

            spans = [(chain * per_chain, (chain + 1) * per_chain) for chain in range(chains)]
            map_batches(mapper, spans, consume)
            last.result()
        return psis.finish()

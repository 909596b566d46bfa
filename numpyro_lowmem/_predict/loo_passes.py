"""The passes of `loo` over the draws: one for each tile of observations whose tails fit."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from .._collect.output import BLOCK_BYTES
from .._diagnostics.psis import Pointwise, StreamingPsis, bytes_per_observation
from .._map.function import DrawFunction, Samples, input_name, row_bytes
from .._map.map_draws import bar, map_batches
from .._map.mapper import CompiledBatch, Mapper
from .._runtime.budget import Budget, release_freed_memory
from .._runtime.devices import buffer_bytes, to_host
from .._runtime.options import MiB, even_split
from .._runtime.types import Device, Shape
from .._tiling.primitive import Windows, tiling_of
from .._tracing.compile import ProgramCache
from .._tracing.float64 import x64_if


@dataclasses.dataclass(frozen=True)
class RowTiles:
    function: DrawFunction
    windows: Windows
    axis: int
    """That of the rows in the site's log-likelihood."""

    @classmethod
    def of(cls, function: DrawFunction) -> "RowTiles | None":
        """`None` unless its one result is a chunked model's, with a part for each row."""
        (stage,) = function.stages
        if (tiling := tiling_of(stage)) is None:
            return None
        with x64_if(function.in_float64):
            windows = Windows(stage, tiling)
        return None if windows.axis is None else cls(function, windows, windows.axis)

    def spans(
        self, bytes_per_row: int, most_bytes: int, device_bytes: int
    ) -> list[tuple[int, int]]:
        """Each tile's first row, and the one after its last.

        A tile takes at most `most_bytes` of the host, and its data `device_bytes` of the device.
        """
        count, data = self.windows.rows, self.windows.data_bytes
        share = max((bytes_per_row + 2 * data) / most_bytes, data / max(device_bytes, 1))
        tiles = max(min(math.ceil(count * share), count), 1)
        return list(itertools.pairwise(count * number // tiles for number in range(tiles + 1)))

    def traced(self, draws: Samples, start: int, stop: int) -> tuple[DrawFunction, Samples]:
        """The function for these rows, and the part of the draws that it reads."""
        sites, parts = {input_name(name): name for name in draws.arrays}, {}
        for number, axis in self.windows.windowed.items():
            name = sites[self.function.reads[0][number]]
            each = draws.shapes[name][axis] // self.windows.rows
            parts[name] = axis, slice(start * each, stop * each)
        with x64_if(self.function.in_float64):
            stage = self.windows.traced(start, stop)
        return dataclasses.replace(self.function, stages=(stage,)), dataclasses.replace(
            draws, windows=parts
        )


# Tails take half the budget, but no more than this: another pass costs less than a crash.
_MOST_TAIL_BYTES = 1024 * MiB
# A tile of rows computes nothing twice, so a larger one would gain next to nothing.
_MOST_ROW_TAIL_BYTES = 128 * MiB


@dataclasses.dataclass(frozen=True)
class PsisPasses:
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

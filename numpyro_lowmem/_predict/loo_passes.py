"""The passes of `loo` over the draws: one for each tile of observations whose tails fit."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from .._collect.output import BLOCK_BYTES
from .._diagnostics.psis import Pointwise, StreamingPsis, bytes_per_observation
from .._map.function import DrawFunction, Samples, input_name, row_bytes
from .._map.map_draws import delayed_bar, map_batches
from .._map.mapper import CompiledBatch, Mapper
from .._runtime.budget import Budget, release_freed_memory
from .._runtime.devices import buffer_bytes, to_host
from .._runtime.options import MiB, even_split
from .._runtime.types import Device, Shape
from .._tiling.primitive import tiling_of
from .._tiling.transform import RowWindows
from .._tracing.compile import ProgramCache
from .._tracing.precision import x64_if

# Tails take half the budget, but no more than this: another pass costs less than a crash.
_MAX_TAIL_BYTES = 1024 * MiB
# Tiles of rows repeat no work, so larger ones would gain almost nothing.
_MAX_ROW_TAIL_BYTES = 128 * MiB


@dataclasses.dataclass(frozen=True)
class RowTiles:
    """Cuts the log-likelihood of a chunked model into tiles of rows, each computed on its own."""

    function: DrawFunction
    windows: RowWindows
    axis: int
    """The axis of the rows in the site's log-likelihood."""

    @classmethod
    def of(cls, function: DrawFunction) -> "RowTiles | None":
        """Return `None` unless a chunked model computes the one result row by row."""
        (stage,) = function.stages
        if (tiling := tiling_of(stage)) is None:
            return None
        with x64_if(function.in_float64):
            windows = RowWindows(stage, tiling)
        return None if windows.axis is None else cls(function, windows, windows.axis)

    def spans(
        self, bytes_per_row: int, host_bytes: int, device_bytes: int
    ) -> list[tuple[int, int]]:
        """Return each tile's range of rows.

        A tile takes at most `host_bytes` of the host, and its data `device_bytes` of the device.
        """
        count, data = self.windows.rows, self.windows.data_bytes
        share = max((bytes_per_row + 2 * data) / host_bytes, data / max(device_bytes, 1))
        tiles = max(min(math.ceil(count * share), count), 1)
        return list(itertools.pairwise(count * number // tiles for number in range(tiles + 1)))

    def traced(self, draws: Samples, start: int, stop: int) -> tuple[DrawFunction, Samples]:
        """Return the function for these rows, and the part of the draws that it reads."""
        sites, parts = {input_name(name): name for name in draws.arrays}, {}
        for number, axis in self.windows.argument_axes.items():
            name = sites[self.function.reads[0][number]]
            each = draws.shapes[name][axis] // self.windows.rows
            parts[name] = axis, slice(start * each, stop * each)
        with x64_if(self.function.in_float64):
            stage = self.windows.traced(start, stop)
        return dataclasses.replace(self.function, stages=(stage,)), dataclasses.replace(
            draws, windows=parts
        )


@dataclasses.dataclass(frozen=True)
class PsisPasses:
    """Streams the log-likelihood through PSIS, and yields a result for each tile, in order."""

    reff: float
    budget: Budget
    cache: ProgramCache[CompiledBatch]
    device: Device | None

    def whole(self, function: DrawFunction, draws: Samples) -> Iterator[Pointwise]:
        """Compute all the observations in every pass, and keep those of the pass's tile."""
        mapper = self._mapper(function, draws)
        tiles = self._tiles(mapper, draws)
        with delayed_bar(draws.count * len(tiles), "loo") as progress:
            for tile in tiles:
                yield self._one_pass(mapper, draws, tile, 0, progress.update)

    def by_rows(self, tiles: RowTiles, whole: Shape, draws: Samples) -> Iterator[Pointwise]:
        """Compute one tile of rows in each pass. Results come with the rows as the first axis."""
        each = self._tail_bytes(draws, whole) * whole.size // tiles.windows.rows
        room = self.budget.halved().halved().at_most(_MAX_ROW_TAIL_BYTES)
        spans = tiles.spans(each, room.nbytes, buffer_bytes(self.device))
        with delayed_bar(draws.count * len(spans), "loo") as progress:
            for span in spans:
                mapper = self._mapper(*tiles.traced(draws, *span))
                for tile in self._tiles(mapper, draws):  # several only if two rows do not fit
                    yield self._one_pass(mapper, draws, tile, tiles.axis, progress.update)

    def _mapper(self, function: DrawFunction, draws: Samples) -> Mapper:
        half, (row,) = self.budget.halved(), function.results  # the other half is for the tails
        mapper = Mapper(function, draws.rows(), budget=half, cache=self.cache, device=self.device)
        most = min(BLOCK_BYTES, self.budget.transient_batch) // max(row_bytes([row]), 1)
        mapper.fit(max(min(most, draws.batch_shape[1]), 1))
        return mapper

    def _tail_bytes(self, draws: Samples, row: Shape) -> int:
        chains, per_chain = draws.batch_shape
        return bytes_per_observation(chains, per_chain, self.reff, row.dtype)

    def _tail_budget(self, mapper: Mapper) -> Budget:
        """Return half the budget, or a quarter if one draw takes more than the mapper's half."""
        return self.budget.halved() if mapper.can_overlap else self.budget.halved().halved()

    def _tiles(self, mapper: Mapper, draws: Samples) -> list[slice]:
        (row,), room = mapper.function.results, self._tail_budget(mapper).at_most(_MAX_TAIL_BYTES)
        width = even_split(row.size, max(room.nbytes // self._tail_bytes(draws, row), 1))
        return [slice(start, min(start + width, row.size)) for start in range(0, row.size, width)]

    def _one_pass(
        self,
        mapper: Mapper,
        draws: Samples,
        tile: slice,
        first_axis: int,
        on_progress: Callable[[int], object],
    ) -> Pointwise:
        (row,), (chains, per_chain) = mapper.function.results, draws.batch_shape
        release_freed_memory()
        psis = StreamingPsis(
            chains,
            per_chain,
            tile.stop - tile.start,
            reff=self.reff,
            dtype=row.dtype,
            memory_budget=self._tail_budget(mapper),
        )
        with ThreadPoolExecutor(1, thread_name_prefix="lowmem-psis") as thread:
            last: Future[None] = thread.submit(lambda: None)

            def consume(start: int, count: int, arrays: list[jax.Array]) -> Future[None]:
                nonlocal last
                last.result()
                on_progress(count)
                block = to_host(arrays[0])[:count]
                block = np.moveaxis(block, 1 + first_axis, 1) if first_axis else block
                last = thread.submit(psis.update, block.reshape(count, row.size)[:, tile])
                return last

            spans = [(chain * per_chain, (chain + 1) * per_chain) for chain in range(chains)]
            map_batches(mapper, spans, consume)
            last.result()
        return psis.finish()

"""A chunked model's log-likelihood for some of its rows, at the cost of those rows alone."""

import dataclasses
import itertools
import math

from .._map.function import DrawFunction
from .._map.samples import Samples, input_name
from .._tiling.primitive import tiling_of
from .._tiling.windows import Windows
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

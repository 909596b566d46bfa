"""Cutting an array of draws into tiles that fit a budget and line up with its chunks."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from .._pickles import stable
from .._runtime.devices import aligned_empty

# A part of an array. Each axis has a slice with both ends and a positive step, or else sorted
# distinct positions.
Region = tuple[slice | np.ndarray, ...]


class Source(Protocol):
    """The draws of one site, shaped (chain, draw, *event), wherever they are kept.

    Several threads may read it at once.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def chunks(self) -> tuple[int, ...]:
        """The least that a read fetches. A read that is aligned to it wastes nothing."""

    def read(self, selection: Region) -> np.ndarray:
        """The outer product of the axes' selections, in `dtype`. It may be a read-only view."""


@stable
class MemorySource:
    """A `Source` over a NumPy array, widened to `dtype` as it is read."""

    def __init__(self, values: np.ndarray, dtype: Any = None) -> None:
        self._values = values.view()
        self._values.flags.writeable = False
        self.shape: tuple[int, ...] = values.shape
        self.dtype: np.dtype = values.dtype if dtype is None else np.dtype(dtype)
        self.chunks: tuple[int, ...] = (1,) * values.ndim

    @property
    def is_whole_view(self) -> bool:
        """Whether reading everything, in any shape, copies nothing."""
        return self._values.dtype == self.dtype and self._values.flags.c_contiguous

    def read(self, selection: Region) -> np.ndarray:
        if all(isinstance(axis, slice) for axis in selection):
            values = self._values[selection]
        else:
            values = self._values[np.ix_(*map(positions, selection))]
        if values.dtype == self.dtype:
            return values
        widened = aligned_empty(values.shape, self.dtype)
        widened[...] = values
        return widened


def by_element(source: Source) -> Source:
    """`source`, ready to be read a few elements at a time. One that is computed is first kept."""
    prepare = getattr(source, "by_element", None)
    return source if prepare is None else prepare()


def positions(axis: slice | np.ndarray) -> np.ndarray:
    """The positions that one axis of a `Region` picks."""
    return np.arange(axis.start, axis.stop, axis.step) if isinstance(axis, slice) else axis


def extent(selection: Region) -> tuple[int, ...]:
    """The shape of what `selection` reads."""
    return tuple(
        len(range(axis.start, axis.stop, axis.step or 1)) if isinstance(axis, slice) else len(axis)
        for axis in selection
    )


def within(selection: Region, part: Sequence[slice]) -> Region:
    """The region of an array that a part of what `selection` reads comes from."""

    def of_axis(outer: slice | np.ndarray, inner: slice) -> slice | np.ndarray:
        if not isinstance(outer, slice):
            return outer[inner]
        run = range(outer.start, outer.stop, outer.step or 1)[inner]
        return slice(run[0], run[-1] + 1, run.step)

    return tuple(map(of_axis, selection, part))


def everything(shape: Sequence[int]) -> tuple[slice, ...]:
    """The selection of a whole array."""
    return tuple(slice(0, size) for size in shape)


def tile_shape(
    shape: Sequence[int], chunks: Sequence[int], most: int, whole: Collection[int] = ()
) -> tuple[int, ...]:
    """A tile of at most `most` values that spans the axes in `whole`, in whole chunks if it can.

    It is larger than `most` only where the axes in `whole` alone are.
    """
    tile = [
        max(size if axis in whole else min(size, chunk), 1)
        for axis, (size, chunk) in enumerate(zip(shape, chunks, strict=True))
    ]
    free = [axis for axis in range(len(shape)) if axis not in whole]
    for axis in free:
        if math.prod(tile) > most:
            tile[axis] = max(most // (math.prod(tile) // tile[axis]), 1)
    for axis in reversed(free):
        tile[axis] = max(min(tile[axis] * max(most // math.prod(tile), 1), shape[axis]), 1)
    return tuple(tile)


def tiles(shape: Sequence[int], tile: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """The selections that cover `shape` with `tile`, in C order."""
    return itertools.product(
        *(
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(shape, tile, strict=True)
        )
    )

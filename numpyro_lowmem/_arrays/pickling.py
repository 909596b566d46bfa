"""Pickling stored draws as a NumPy array, without holding them all in memory.

A pickler keeps every `bytes` and every array that it has written, in case it meets them again. It
does not keep integers, and it takes a list's items from an iterator. So the draws are written as a
list of very long integers. Loading joins them again, and needs only Python and NumPy.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from .._runtime.memory import require_memory
from .._runtime.sizes import MiB
from .tiles import Source, everything

# Picklers take a thousand items at a time.
_PIECE_BYTES = 16 * 1024
_READ_BYTES = 16 * MiB


class PickledArray:
    """Stands for all the values of a source. Its pickle, or its deep copy, is a NumPy array."""

    def __init__(
        self, source: Source, shape: tuple[int, ...] | None = None, dtype: DTypeLike | None = None
    ) -> None:
        self._source = source
        self._shape = source.shape if shape is None else shape
        self._dtype = source.dtype if dtype is None else np.dtype(dtype)
        self._nbytes = math.prod(self._shape) * self._dtype.itemsize

    def load(self) -> np.ndarray:
        """The values, in memory of their own."""
        remedy = "Pickle them into a file with protocol 2 or later, which does not load them."
        require_memory(self._nbytes, f"Copying draws of shape {self._shape}", remedy)
        values = self._source.read(everything(self._source.shape))
        return np.require(values, self._dtype, ["C", "W"]).reshape(self._shape)

    def __deepcopy__(self, memo: dict[int, Any]) -> np.ndarray:
        return self.load()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # The first two protocols write integers in decimal.
        if operator.index(protocol) < 2 or self._nbytes <= _PIECE_BYTES:
            return self.load().__reduce__()
        as_bytes = operator.methodcaller("to_bytes", _PIECE_BYTES, "little")
        pieces = _Invocation(map, as_bytes, _List(self._integers))
        joined = _Invocation(functools.reduce, operator.iadd, pieces, bytearray())
        return np.ndarray, (self._shape, self._dtype, joined)

    def _integers(self) -> Iterator[int]:
        rest = b""
        for block in self._blocks():
            raw = rest + block.astype(self._dtype, copy=False).tobytes()
            whole = len(raw) - len(raw) % _PIECE_BYTES
            for start in range(0, whole, _PIECE_BYTES):
                yield int.from_bytes(raw[start : start + _PIECE_BYTES], "little")
            rest = raw[whole:]
        if rest:
            yield int.from_bytes(rest, "little")

    def _blocks(self) -> Iterator[np.ndarray]:
        """Whole draws, in order."""
        chains, draws, *event = self._source.shape
        step = max(_READ_BYTES * chains * draws // self._nbytes, 1)
        if step > (rows := self._source.chunks[1]):
            step = rows * max(step // rows // 4, 1)
        for chain in range(chains):
            for start in range(0, draws, step):
                front = slice(chain, chain + 1), slice(start, min(start + step, draws))
                yield self._source.read((*front, *everything(event)))


class _Invocation:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self._function, self._arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, self._arguments


class _List:
    """Is unpickled as a list, whose items are made as they are written."""

    def __init__(self, items: Callable[[], Iterator[int]]) -> None:
        self._items = items

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, self._items()

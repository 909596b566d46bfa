"""Unpack Parquet's columns into a scratch file, from which rows can be taken in any order.

Parquet is decoded a page at a time, so it cannot be shuffled where it lies. Shuffling only its row
groups would bias the fit of any file that is sorted.
"""

import math
import tempfile
import weakref
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from .._rows.columns import UnusableColumn, integer_overflow_reason
from .._rows.parquet import ParquetColumn
from .._runtime.options import MiB, format_bytes
from .._runtime.stored_arrays import iter_rows
from .._store.cleanup import choose_directory
from .._store.errors import NoRoomError

Name = TypeVar("Name")

_PIECE_BYTES = 8 * MiB


def unpack_parquet(columns: Mapping[Name, object], store_dir: str | None) -> dict[Name, object]:
    """Return the same columns, with those of Parquet files copied into one scratch file."""
    packed = {name: x for name, x in columns.items() if isinstance(x, ParquetColumn)}
    if not packed:
        return dict(columns)
    nbytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in packed.values())
    scratch = _ScratchFile(nbytes, store_dir)
    return {**columns, **{name: _unpack(x, scratch) for name, x in packed.items()}}


def _unpack(column: ParquetColumn, scratch: "_ScratchFile") -> "ScratchColumn | UnusableColumn":
    offset = scratch.file.seek(0, 2)
    for piece in iter_rows(column, _PIECE_BYTES):
        if fault := integer_overflow_reason(piece):
            return UnusableColumn(column.name, fault, len(column))
        scratch.file.write(piece.tobytes())
    scratch.file.flush()
    return ScratchColumn(scratch, offset, column)


class _ScratchFile:
    """A file without a name, which is gone with its last reference or with the process."""

    def __init__(self, nbytes: int, store_dir: str | None) -> None:
        try:
            directory = choose_directory(nbytes, store_dir)
        except NoRoomError as error:
            raise NoRoomError(
                f"Shuffling these Parquet files needs {format_bytes(nbytes)} of temporary space on "
                "a disk. Name one with options(store_dir=), or take the rows in their own order, "
                "with batches=ParquetFile(path).iter_batches and num_rows=."
            ) from error
        directory.mkdir(parents=True, exist_ok=True)
        self.file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        weakref.finalize(self, self.file.close)


class ScratchColumn:
    """An array in the scratch file."""

    chunks = None

    def __init__(self, scratch: _ScratchFile, offset: int, like: ParquetColumn) -> None:
        self.shape, self.dtype, self.categories = like.shape, like.dtype, like.categories
        self._scratch, self._offset = scratch, offset
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize

    def __getitem__(self, which: np.ndarray | slice) -> np.ndarray:
        """Read rows, given in rising order. Small windows are mapped, so little stays resident."""
        rows = np.arange(*which.indices(self.shape[0])) if isinstance(which, slice) else which
        taken = np.empty((len(rows), *self.shape[1:]), self.dtype)
        span, done = max(_PIECE_BYTES // max(self._row_bytes, 1), 1), 0
        while done < len(rows) and self._row_bytes:
            first = int(rows[done])
            end = int(np.searchsorted(rows, first + span))
            shape = (int(rows[end - 1]) - first + 1, *self.shape[1:])
            offset = self._offset + first * self._row_bytes
            window = np.memmap(self._scratch.file, self.dtype, "r", offset, shape)
            taken[done:end] = window[rows[done:end] - first]
            done = end
        return taken

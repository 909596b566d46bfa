"""Parquet files as columns whose rows can be taken in any order.

Parquet is decoded a page at a time, so it cannot be shuffled where it lies. Shuffling only its row
groups would bias the fit of any file that is sorted. So the columns that the model may use are
unpacked once, piece by piece, into a scratch file.
"""

import math
import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._runtime.columns import OTHER_ORDERS, Unusable, column, is_instance, labels_of
from .._runtime.extras import require_extra
from .._runtime.messages import listing, say
from .._runtime.sizes import MiB, format_bytes
from .._store.errors import NoRoomError
from .._store.temporary import choose_directory
from .batches import too_wide
from .keywords import Keywords

_PIECE_BYTES = 8 * MiB


def is_parquet(batches: object) -> bool:
    """Whether it is a path or a `ParquetFile`, or a list of them."""
    files = batches if isinstance(batches, list | tuple) and batches else [batches]
    return all(
        isinstance(file, str | os.PathLike) or is_instance(file, "pyarrow.parquet", "ParquetFile")
        for file in files
    )


class ParquetFiles:
    """Files with the same columns, whose rows follow each other."""

    def __init__(self, files: Any) -> None:
        self._files = list(files) if isinstance(files, list | tuple) else [files]
        self.num_rows = 0
        for number, file in enumerate(self._opened()):
            self.num_rows += file.metadata.num_rows
            if number == 0:
                self._names: list[str] = file.schema_arrow.names
            elif odd := sorted(set(file.schema_arrow.names) ^ set(self._names)):
                raise ValueError(f"Only some of the Parquet files have {listing(odd)}.")

    def unpacked(self, keywords: Keywords, store_dir: str | None) -> dict[str, Any]:
        """For each column that may be used, a `ScratchColumn` or an `Unusable`."""
        keywords.check(self._names)
        names = [name for name in self._names if keywords.may_use(name)]
        columns = {name: _Unpacking(name, self.num_rows) for name in names}
        for name in names:
            if names.count(name) > 1:
                columns[name].fault = "is in the file twice. Drop or rename one"
        scratch = None
        for piece in self._pieces(columns):
            arrays = {name: columns[name].convert(piece[name]) for name in piece.schema.names}
            usable = {name: array for name, array in arrays.items() if array is not None}
            if scratch is None:
                row_bytes = sum(array[:1].nbytes for array in usable.values())
                scratch = _Scratch(self.num_rows * row_bytes, store_dir)
            for name, array in usable.items():
                columns[name].append(array, scratch)
        return {name: unpacking.result() for name, unpacking in columns.items()}

    def _opened(self) -> Iterator[Any]:
        parquet = require_extra("pyarrow.parquet", "arrow")
        for file in self._files:
            if isinstance(file, parquet.ParquetFile):
                yield file
                continue
            if os.path.isdir(file):
                raise ValueError(
                    f"{file} is a directory. Pass its Parquet files in a list, as in "
                    "sorted(Path(directory).glob('*.parquet'))."
                )
            try:
                # With a buffer it reads page by page, and without one a row group at a time.
                opened = parquet.ParquetFile(file, buffer_size=MiB // 4, pre_buffer=False)
            except ValueError as error:
                raise ValueError(
                    f"A path in batches must be a Parquet file, and {file} is not one. Read other "
                    "files into a data frame, or map them with np.load(path, mmap_mode='r')."
                ) from error
            with opened:
                yield opened

    def _pieces(self, columns: dict[str, "_Unpacking"]) -> Iterator[Any]:
        for file in self._opened():
            for number in range(file.num_row_groups):
                names = [name for name, each in columns.items() if each.fault is None]
                group = file.metadata.row_group(number)
                if not names or not group.num_rows:
                    continue
                values = sum(group.column(i).num_values for i in range(group.num_columns))
                rows = max(_PIECE_BYTES * group.num_rows // (8 * values), 1)
                for piece in file.iter_batches(rows, [number], names, use_threads=False):
                    yield piece.select(names)


class _Scratch:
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
        self.reserved = 0
        weakref.finalize(self, self.file.close)


class ScratchColumn:
    """An array in the scratch file."""

    def __init__(self, scratch: _Scratch, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype = shape, dtype
        self._scratch, self._offset, self._filled = scratch, scratch.reserved, 0
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        scratch.reserved += shape[0] * self._row_bytes

    def append(self, rows: np.ndarray) -> None:
        file = self._scratch.file
        file.seek(self._offset + self._filled * self._row_bytes)
        file.write(rows.tobytes())
        file.flush()
        self._filled += len(rows)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """`rows` are in rising order. Little is mapped at a time, so that little stays resident."""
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


class _Unpacking:
    """A column on its way into the scratch file. A fault in any piece makes it unusable."""

    def __init__(self, name: str, num_rows: int) -> None:
        self._name, self._num_rows = name, num_rows
        self.fault: str | None = None
        self._column: ScratchColumn | None = None
        self._codes: dict[Any, int] = {}
        self._is_renumbered = False

    def convert(self, piece: Any) -> np.ndarray | None:
        if self.fault is not None:
            return None
        array = column(piece, self._name)
        if isinstance(array, Unusable):
            self.fault = array.reason
            return None
        if fault := too_wide(array):
            self.fault = fault
            return None
        labels, held = labels_of(piece), self._column
        kind = array.dtype, array.shape[1:], labels is not None
        if held is not None and kind != (held.dtype, held.shape[1:], bool(self._codes)):
            self.fault = "changes its type, or the length of its lists. Cast or pad it to one"
            return None
        if labels is None:
            return array
        # Each row group has a dictionary of its own.
        codes = np.array([self._codes.setdefault(x, len(self._codes)) for x in labels], np.int32)
        if not np.array_equal(codes, np.arange(len(codes))):
            self._is_renumbered = True
            if piece.type.ordered:
                self.fault = OTHER_ORDERS
                return None
        return codes[array]

    def append(self, array: np.ndarray, scratch: _Scratch) -> None:
        if self._column is None:
            self._column = ScratchColumn(scratch, (self._num_rows, *array.shape[1:]), array.dtype)
        self._column.append(array)

    def result(self) -> ScratchColumn | Unusable:
        if self.fault is not None:
            return Unusable(self._name, self.fault, self._num_rows)
        if self._is_renumbered:
            say(
                f"the row groups have different categories for {self._name!r}, so its codes count "
                f"them as they come: {listing(map(str, self._codes))}."
            )
        assert self._column is not None
        return self._column

"""`open_rows`: Parquet files as lazy columns, which read a range of rows on demand."""

import bisect
import contextlib
import dataclasses
import itertools
import os
import urllib.parse
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from .._pickles import stable
from .._runtime.messages import format_names, log_message, require_extra, suggest
from .._runtime.options import MiB
from .categories import Categories, encode, sorted_categories
from .columns import (
    CONFLICTING_ORDERS,
    NonNumericError,
    UnusableColumn,
    category_labels,
    holds_text,
    is_instance,
    to_numeric,
)

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.fs
    import pyarrow.parquet as pq

Path: TypeAlias = str | os.PathLike[str]

_PIECE_BYTES = MiB
# Each chain that runs in a thread reads at its own position.
_MAX_CURSORS = 8
_TYPE_CHANGES = "changes its type, or the length of its lists. Cast or pad it to one"
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@stable
def open_rows(
    path: Path | Sequence[Path], *, categories: Categories | None = None
) -> Mapping[str, Any]:
    """Open Parquet files as a mapping of lazy columns, for `chunked`, `fit` and prediction.

    A column has a `shape` and a `dtype`, and `column[start:stop]` reads some rows into NumPy. A
    column of text gives codes, and its `categories` lists their labels, in sorted order.

    :param path: a Parquet file, a folder of them, or a list of either. In a folder, subfolders such
        as `year=2024` become columns.
    :param categories: the labels of some columns, in the order of their codes. To predict, pass
        the `categories` of the run or the fit.
    :return: the columns, by name.
    :raises FileNotFoundError: if a path does not exist.
    :raises ValueError: if a file is not Parquet, or the files have different columns.
    """
    return ParquetRows(path, categories or {})


def is_parquet(source: object) -> bool:
    """Return whether a source is a path or pyarrow's `ParquetFile`, or a list of them."""
    paths = source if isinstance(source, list | tuple) and source else [source]
    return all(isinstance(path, str | os.PathLike) or _is_pyarrow_file(path) for path in paths)


def _is_pyarrow_file(path: object) -> bool:
    return is_instance(path, "pyarrow.parquet", "ParquetFile")


@stable
class ParquetRows(Mapping[str, "ParquetColumn | UnusableColumn"]):
    """The mapping that `open_rows` returns. Each column is opened at its first use."""

    def __init__(self, paths: object, categories: Categories) -> None:
        if not is_parquet(paths):
            raise TypeError(f"open_rows takes a path or a list of paths, not {paths!r}.")
        paths = paths if isinstance(paths, list | tuple) else [paths]
        self._files = [file for path in paths for file in _open_files(path)]
        self.num_rows = sum(file.metadata.num_rows for file in self._files)
        if not self.num_rows:
            raise ValueError(f"There are no rows of Parquet in {format_names(map(str, paths))}.")
        self._names, self._categories = self._files[0].names, categories
        for file in self._files:
            if odd := sorted(set(file.names) ^ set(self._names)):
                raise ValueError(f"Only some of the Parquet files have {format_names(odd)}.")
        self._opened: dict[str, ParquetColumn | UnusableColumn] = {}

    def __getitem__(self, name: str) -> "ParquetColumn | UnusableColumn":
        if name not in self:
            raise KeyError(f"There is no column {name!r}. {suggest(str(name), self)}")
        if name not in self._opened:
            try:
                self._opened[name] = ParquetColumn(self._files, name, self._categories.get(name))
            except NonNumericError as error:
                self._opened[name] = UnusableColumn(name, str(error), self.num_rows)
        return self._opened[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(self._names))

    def __len__(self) -> int:
        return len(set(self._names))

    def __repr__(self) -> str:
        return f"<{self.num_rows:,} rows of Parquet, with the columns {format_names(self)}>"


@stable
class ParquetFile:
    """One Parquet file, with the values that its folders give to the partition columns."""

    def __init__(
        self, source: "str | pq.ParquetFile", filesystem: "pyarrow.fs.FileSystem | None" = None
    ) -> None:
        self._source, self._filesystem = source, filesystem
        self._version = self._stat()
        self.metadata: pq.FileMetaData = None
        self.partitions: dict[str, pa.Scalar] = {}
        with self._open() as file:
            self.metadata, self.schema = file.metadata, file.schema_arrow

    @property
    def names(self) -> list[str]:
        return [*self.schema.names, *(x for x in self.partitions if x not in self.schema.names)]

    def _stat(self) -> tuple[int, int] | None:
        info = self._filesystem and self._filesystem.get_file_info(self._source)
        return info and (info.size, info.mtime_ns)

    def _open(self) -> contextlib.AbstractContextManager["pq.ParquetFile"]:
        if self._filesystem is None:
            return contextlib.nullcontext(self._source)
        if self._stat() != self._version:
            raise ValueError(f"{self._source} has changed since open_rows opened it. Open it anew.")
        # With a buffer pyarrow reads page by page, and without one a row group at a time.
        return require_extra("pyarrow.parquet", "arrow").ParquetFile(
            self._source,
            metadata=self.metadata,
            filesystem=self._filesystem,
            buffer_size=MiB // 4,
            pre_buffer=False,
        )

    def pieces(self, name: str, first_group: int) -> Iterator["pa.Array"]:
        """Yield a column's rows as Arrow arrays, from the start of a row group."""
        with self._open() as file:
            for number in range(first_group, file.num_row_groups):
                if not (group := file.metadata.row_group(number)).num_rows:
                    continue
                nbytes = 8 * self._count_values(name, group)
                size = max(_PIECE_BYTES * group.num_rows // nbytes, 1)
                if name in self.schema.names:
                    batches = file.iter_batches(size, [number], [name], use_threads=False)
                    yield from (batch.column(name) for batch in batches)
                    continue
                repeat = require_extra("pyarrow", "arrow").repeat
                for start in range(0, group.num_rows, size):
                    yield repeat(self.partitions[name], min(size, group.num_rows - start))

    def _count_values(self, name: str, group: "pq.RowGroupMetaData") -> int:
        """Count a column's numbers in a row group. A column of lists has several in each row."""
        kind = self.schema.field(name).type if name in self.schema.names else None
        is_nested = kind is not None and getattr(kind, "storage_type", kind).num_fields
        leaves = map(group.column, range(group.num_columns) if is_nested else ())
        counts = (x.num_values for x in leaves if x.path_in_schema.startswith(f"{name}."))
        return max(sum(counts), group.num_rows)


def _open_files(path: "Path | pq.ParquetFile") -> list[ParquetFile]:
    """Open a file, or all the files in a folder with their Hive partitions."""
    if _is_pyarrow_file(path):
        return [ParquetFile(path)]
    pa, datasets = (require_extra(module, "arrow") for module in ("pyarrow", "pyarrow.dataset"))
    root = os.fspath(path) if "://" in os.fspath(path) else os.path.abspath(path)
    try:
        dataset = datasets.dataset(root, format="parquet")
        files = [ParquetFile(file, dataset.filesystem) for file in dataset.files]
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"{path} must be a Parquet file, or a folder of nothing else. Read other files into a "
            "data frame, or map them with np.load(path, mmap_mode='r')."
        ) from error
    # Arrow's own partitions take 1.5 for text, and refuse a column that is in the files as well.
    prefix = len(root.rpartition("://")[2].rstrip("/"))
    folders = [[x.partition("=") for x in f[prefix:].split("/")[:-1]] for f in dataset.files]
    by_file = [{key: urllib.parse.unquote(x) for key, sign, x in each if sign} for each in folders]
    for name in dict.fromkeys(key for keys in by_file for key in keys):
        text = [None if keys.get(name) == _NO_PARTITION else keys.get(name) for keys in by_file]
        values = pa.array(text, "string")
        for kind in "int64", "float64", "bool":
            with contextlib.suppress(pa.ArrowInvalid):
                values = values.cast(kind)
                break
        for file, value in zip(files, values, strict=True):
            file.partitions[name] = value
    return files


@dataclasses.dataclass
class _Cursor:
    """A read position: the decoded piece in which a read ended, and the pieces after it."""

    start: int
    piece: np.ndarray
    rest: Iterator["pa.Array"]

    @property
    def end(self) -> int:
        return self.start + len(self.piece)


@stable
class ParquetColumn:
    """A lazy column of Parquet files. Consecutive reads decode nothing twice."""

    def __init__(
        self, files: list[ParquetFile], name: str, labels: Sequence[Hashable] | None
    ) -> None:
        if files[0].names.count(name) > 1:
            raise NonNumericError("is in the file twice. Drop or rename one")
        self._files, self.name = files, name
        self._groups = [
            (number, group, file.metadata.row_group(group).num_rows)
            for number, file in enumerate(files)
            for group in range(file.metadata.num_row_groups)
        ]
        self._starts = [0, *itertools.accumulate(rows for *_, rows in self._groups)]
        self._cursors: dict[int, _Cursor] = {}
        self.categories = self._find_categories(labels)
        """The label of each code, or `None` for a column of numbers."""
        self._codes = {label: code for code, label in enumerate(self.categories or ())}
        kinds = {file.schema.field(name).type for file in files if name in file.schema.names}
        # Any piece may have a missing value or a list of another length, but floats can hold NaN.
        is_plain = len(kinds) == 1 and str(kinds.pop()) in ("float", "double")
        pieces = itertools.islice(self._pieces(0), 1 if is_plain else None)
        (self.dtype, row), *others = {(x.dtype, x.shape[1:]) for x in map(self._decode, pieces)}
        if others:
            raise NonNumericError(_TYPE_CHANGES)
        self.shape = (self._starts[-1], *row)

    def _refuse(self, *others: object) -> NoReturn:
        raise TypeError(
            f"The column {self.name!r} stays in its file. Outside this package's drivers, compute "
            "on it with numpyro_lowmem.chunked(model), or load it with np.asarray."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __pow__ = _refuse
    __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = __lt__ = __gt__ = _refuse

    def _find_categories(self, given: Sequence[Hashable] | None) -> list[Hashable] | None:
        """Return the column's categories, in the order `given` if there is one."""
        first = next(self._pieces(0))
        if holds_text(first):
            return list(sorted_categories(self._pieces(0), self.name) if given is None else given)
        to_numeric(first)  # raises for a type that JAX cannot take
        if category_labels(first) is None:
            return None
        if given is not None:  # a manifest holds labels as text
            by_text = {str(x): x for piece in self._pieces(0) for x in category_labels(piece) or ()}
            return [by_text.get(str(label), label) for label in given]
        # Each row group has a dictionary of its own.
        known: dict[Hashable, int] = {}
        is_renumbered = False
        for piece in self._pieces(0):
            codes = [known.setdefault(label, len(known)) for label in category_labels(piece) or ()]
            is_renumbered |= codes != list(range(len(codes)))
        if is_renumbered and first.type.ordered:
            raise NonNumericError(CONFLICTING_ORDERS)
        if is_renumbered:
            log_message(
                f"the row groups have different categories for {self.name!r}, so its codes count "
                f"them as they come: {format_names(map(str, known))}."
            )
        return list(known)

    def _pieces(self, group: int) -> Iterator["pa.Array"]:
        first, within, _ = self._groups[group]
        for number, file in enumerate(self._files[first:]):
            yield from file.pieces(self.name, 0 if number else within)

    def _decode(self, piece: "pa.Array") -> np.ndarray:
        if (holds_text(piece) or category_labels(piece) is not None) != (
            self.categories is not None
        ):
            raise NonNumericError(_TYPE_CHANGES)
        return to_numeric(piece) if self.categories is None else encode(piece, self._codes)

    @property
    def chunks(self) -> tuple[int, ...]:
        """The rows of each row group."""
        return tuple(rows for *_, rows in self._groups)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError(
                f"The Parquet column {self.name!r} is read by ranges, as in column[:100]. To index "
                "it in other ways, load it with np.asarray(column)."
            )
        start, stop, _ = rows.indices(len(self))
        taken = np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype)
        if not len(taken):
            return taken
        cursor = self._cursor_before(start)
        while True:
            if (low := max(start, cursor.start)) < (high := min(stop, cursor.end)):
                part = slice(low - cursor.start, high - cursor.start)
                taken[low - start : high - start] = cursor.piece[part]
            if cursor.end >= stop:
                break
            cursor.start, cursor.piece = cursor.end, self._decode(next(cursor.rest))
        if stop < len(self):
            self._cursors[id(cursor)] = cursor
        for key in list(self._cursors)[:-_MAX_CURSORS]:
            self._cursors.pop(key, None)
        return taken

    def _cursor_before(self, row: int) -> _Cursor:
        """Remove and return the nearest cursor, or make one at the start of the row's group."""
        group = bisect.bisect_right(self._starts, row) - 1

        def is_near(cursor: _Cursor) -> bool:
            return cursor.start <= row and self._starts[group] <= cursor.end

        near = [(x.start, key) for key, x in self._cursors.copy().items() if is_near(x)]
        cursor = self._cursors.pop(max(near)[1], None) if near else None
        if cursor is not None and is_near(cursor):  # another thread may have moved it since
            return cursor
        return _Cursor(self._starts[group], np.empty(0), self._pieces(group))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_cursors": {}}

    def __repr__(self) -> str:
        return f"<the Parquet column {self.name!r}, {self.dtype}{list(self.shape)}>"

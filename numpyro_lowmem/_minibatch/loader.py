"""Data loaders, which take minibatches of one shape from host data, and their `Prefetcher`."""

import contextlib
import hashlib
import itertools
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from .._arrays.draw_array import is_draw_array
from .._rows.columns import UnusableColumn, is_arrow_table, is_instance
from .._rows.float32_check import BatchDowncastCheck, may_downcast
from .._rows.parquet import ParquetColumn, ParquetRows, is_parquet
from .._runtime.budget import Budget
from .._runtime.devices import aligned_empty, buffer_bytes, uses_x64
from .._runtime.options import GiB, MiB, check_count, format_bytes, pool_under_options
from .._runtime.stored_arrays import RowSource, is_stored, native_dtype, read_rows, take_rows
from .._runtime.types import Device, PyTree
from .._tracing.hashing import array_digest
from .convert import BatchConverter, ModelSignature, column_name, count_rows
from .scratch_file import unpack_parquet

MAX_BATCHES_PER_STACK = 256

_FEISTEL_ROUNDS = 6
_SAMPLED_ROWS = 4096
# Release 0.2.0 hashed only a sample of a larger column.
_SAMPLED_ABOVE_BYTES = GiB
# By this share an epoch may differ from `num_rows`, as when a loader draws each row by chance.
_ROWS_TOLERANCE = 0.02
_BYTES_PER_READ = 16 * MiB
_STACK_BYTES = 8 * MiB


class DataLoader(Protocol):
    """A source of batches of one shape. A batch is a dict of keywords, or a tuple of arguments."""

    batch_size: int
    num_rows: int | None
    converter: BatchConverter
    """Knows which columns have become floats or codes."""

    def stack(self, step: int, count: int, size: int) -> tuple[PyTree, int]:
        """Return the batches of up to `count` steps from `step`, and how many there are.

        They are stacked along a first axis of length `size`. Steps are asked for in order.
        """

    def example(self) -> PyTree:
        """Return one batch, the same in every process."""

    def check_downcast(self, function: Callable[[PyTree], object]) -> None:
        """Raise if a function of a batch would compute other values from it in 32 bits.

        Arrays are checked at once, on all their rows, and an iterable's rows as they come.
        """

    def describe(self) -> dict[str, PyTree]:
        """Return the digests that identify the data, as far as it is known before the fit."""

    def describe_v1(self) -> dict[str, PyTree]:
        """Return the digests by which release 0.1.0 identified the data."""

    def unseen(self) -> list[str]:
        """Describe the data that neither `describe` nor `checksum` covers."""
        return []

    def hash_by_sample(self) -> None:
        """Make `describe` hash a sample of a large column, for a fit that release 0.2.0 began."""
        return

    def checksum(self, step: int) -> int | None:
        """Return a checksum of the batches before `step`, or `None` if `describe` covers them."""
        return None

    def catch_up(self, step: int, checksum: int | None) -> bool:
        """Skip the batches that a resumed fit has had. Return whether they match its checksum."""
        return True

    def require_whole_epochs(self) -> None:
        """Once the batches have run out, raise if their count contradicts `num_rows`."""
        return


def make_loader(
    batches: Any,
    batch_size: int | None,
    num_rows: int | None,
    seed: np.ndarray,
    signature: ModelSignature | None = None,
    store_dir: str | None = None,
    may_code: Callable[[str], bool] = lambda name: True,
) -> DataLoader:
    """Return a loader that shuffles arrays, a table or Parquet files, or iterates over the rest."""
    size = None if batch_size is None else check_count(batch_size, "batch_size")
    rows = None if num_rows is None else check_count(num_rows, "num_rows")
    signature = signature or ModelSignature()
    converter = BatchConverter(signature, may_code)
    if is_parquet(batches):
        batches = ParquetRows(batches, {})
    if isinstance(batches, ParquetRows):
        _check_sizes(size, rows, batches.num_rows)  # before the files are read
        signature.check(batches)
        batches = {name: batches[name] for name in batches if signature.may_use(name)}
    if isinstance(batches, tuple) and all(
        isinstance(batch, Mapping) or is_arrow_table(batch) for batch in batches
    ):
        batches = list(batches)
    if isinstance(batches, ParquetColumn | tuple):
        parts = batches if isinstance(batches, tuple) else (batches,)
        batches = tuple(unpack_parquet(dict(enumerate(parts)), store_dir).values())
    elif isinstance(batches, Mapping):
        batches = unpack_parquet(batches, store_dir)
    if hasattr(batches, "shape") or isinstance(batches, Mapping | tuple):
        return ArrayLoader(*converter.convert(batches, is_whole=True), size, rows, seed, converter)
    if not isinstance(batches, Iterable) and not callable(batches):
        raise TypeError(
            "batches must be a dict of arrays, a table, a Parquet file, an iterable of batches or "
            f"a function that returns one, not {batches!r}."
        )
    if (known := _known_rows(batches)) is not None:
        rows = known if rows is None else rows
        # A batch that a list has dropped is never seen, so it must be a small share of the rows.
        is_long = isinstance(batches, list) and len(batches) >= 10
        _require_rows(rows, known, count_rows(batches[0]) if is_long else 0)
    loader = IterableLoader(_iter_epochs(batches, rows, converter), size, rows, converter)
    if known is None and rows and _length_disagrees(batches, rows, loader.first_rows):
        _require_rows(rows, sum(map(count_rows, batches)), loader.first_rows)
    return loader


class ArrayLoader(DataLoader):
    """Gives every row once an epoch, in a new order. Batches span epochs, so none is short."""

    def __init__(
        self,
        data: PyTree,
        rows: int,
        batch_size: int | None,
        num_rows: int | None,
        seed: np.ndarray,
        converter: BatchConverter,
    ) -> None:
        self.converter = converter
        self._data, batch_size = data, _check_sizes(batch_size, num_rows, rows)
        self.batch_size, self._rows, self._seed = batch_size, rows, seed.ravel().tolist()
        self.num_rows: int | None = rows
        self._may_sample = False

    def stack(self, step: int, count: int, size: int) -> tuple[PyTree, int]:
        places = np.arange(step * self.batch_size, (step + count) * self.batch_size)
        epochs, rows = np.divmod(places, self._rows)
        for epoch in range(epochs[0], epochs[-1] + 1):
            own = slice(*np.searchsorted(epochs, [epoch, epoch + 1]))
            rows[own] = permute(rows[own], self._rows, [*self._seed, epoch])
        # In order within a batch, rows are read faster and mean the same.
        rows = np.sort(rows.reshape(count, -1), axis=1).ravel()
        return _stack_rows(self._take(rows), count, size), count

    def example(self) -> PyTree:
        return self._take(np.arange(self.batch_size))

    def check_downcast(self, function: Callable[[PyTree], object]) -> None:
        if (widths := _make_width_check(function, self.example())) is None:
            return
        columns = {name: _columns_by_name(self._data)[name] for name in widths.names}
        end = self._rows + -self._rows % self.batch_size  # the last batch runs on into the first
        for start in range(0, end, widths.slab_rows):
            rows = start, min(start + widths.slab_rows, end)
            widths.add({name: _take_span(x, *rows) for name, x in columns.items()})
        widths.require_narrowable()

    def describe(self) -> dict[str, PyTree]:
        return {"batches": jax.tree.map(self._digest, self._data, is_leaf=is_draw_array)}

    def describe_v1(self) -> dict[str, PyTree]:
        return {"batches": jax.tree.map(array_digest, self._take(self._sampled_rows()))}

    def unseen(self) -> list[str]:
        columns = jax.tree.leaves(self._data, is_leaf=is_draw_array)
        if not any(map(self._is_sampled, columns)):
            return []
        limit = format_bytes(_SAMPLED_ABOVE_BYTES)
        return [f"all but {_SAMPLED_ROWS:,} rows of each array in batches that is over {limit}"]

    def hash_by_sample(self) -> None:
        self._may_sample = True

    def _sampled_rows(self) -> np.ndarray:
        return np.unique(np.linspace(0, self._rows - 1, _SAMPLED_ROWS).astype(np.int64))

    def _is_sampled(self, column: RowSource) -> bool:
        return self._may_sample and self._rows * _row_bytes(column) > _SAMPLED_ABOVE_BYTES

    def _digest(self, column: RowSource) -> str:
        if self._is_sampled(column):
            pieces: Iterable[np.ndarray] = [take_rows(column, self._sampled_rows())]
        else:
            step = max(_BYTES_PER_READ // _row_bytes(column), 1)
            starts = range(0, self._rows, step)
            pieces = (_take_span(column, at, min(at + step, self._rows)) for at in starts)
        hashed = hashlib.sha256()
        for piece in pieces:
            hashed.update(array_digest(piece).encode())
        return f"{self._rows} rows #{hashed.hexdigest()[:16]}"

    def _take(self, rows: np.ndarray) -> PyTree:
        return jax.tree.map(
            lambda column: take_rows(column, rows), self._data, is_leaf=is_draw_array
        )


class IterableLoader(DataLoader):
    """Gives an iterable's rows in its own order, in batches of one size, epoch after epoch."""

    def __init__(
        self,
        source: Iterator[tuple[PyTree, int]],
        batch_size: int | None,
        num_rows: int | None,
        converter: BatchConverter,
    ) -> None:
        """`source` gives each batch with its number of rows."""
        self._source, self.converter = source, converter
        first = next(self._source, None)
        if first is None:
            raise ValueError("batches is empty. If it is a generator, it may have been used up.")
        self._first, self.first_rows = first
        self._buffer = [first]
        self._step, self._rows_seen = 0, self.first_rows
        self._has_repeated = False
        """Whether the first row has come again, as it does in a stream of several epochs."""
        # The reader runs ahead of the commits, so the recent steps' checksums are kept.
        self._checksums = {0: 0}
        self.batch_size, self.num_rows = batch_size or self.first_rows, num_rows
        self._widths: BatchDowncastCheck | None = None
        self._fill(self.batch_size)
        self._example = self._peek(self.batch_size)

    def stack(self, step: int, count: int, size: int) -> tuple[PyTree, int]:
        assert step == self._step
        rows, count = self._pop(count)
        if count and self._widths is not None:
            self._widths.add(_columns_by_name(rows))
            self._widths.require_narrowable()
        return (_stack_rows(rows, count, size) if count else None), count

    def example(self) -> PyTree:
        return self._example

    def check_downcast(self, function: Callable[[PyTree], object]) -> None:
        self._widths = _make_width_check(function, self._example)

    def describe(self) -> dict[str, PyTree]:
        return {"the first batch": jax.tree.map(array_digest, self._example)}

    describe_v1 = describe

    def checksum(self, step: int) -> int:
        return self._checksums[step]

    def catch_up(self, step: int, checksum: int | None) -> bool:
        while self._step < step and self._pop(1)[1]:
            pass
        # Release 0.1.0 stored no checksum.
        return self._step == step and checksum in (None, self._checksums[step])

    def require_whole_epochs(self) -> None:
        found, rows = self._rows_seen, self.num_rows
        epochs = max(round(found / rows), 1) if rows and self._has_repeated else 1
        if rows and not _agrees(rows, found // epochs, self.first_rows):
            raise ValueError(
                f"num_rows is {rows:,}, but batches ran out after {found:,} rows, so the "
                f"posterior's spread would be wrong. Pass num_rows={found}. If num_rows is right "
                f"and the batches are only a sample of the data, pass num_steps={self._step}."
            )

    def _fill(self, rows: int) -> int:
        """Read until `rows` rows are buffered or the source ends. Return the number buffered."""
        buffered = sum(count for _, count in self._buffer)
        while buffered < rows and (item := next(self._source, None)):
            if (found := _describe_rows(item[0])) != (first := _describe_rows(self._first)):
                raise ValueError(
                    f"A batch has rows of {found}, but the first had {first}. Only the number of "
                    "rows may change; pad the rest."
                )
            self._buffer.append(item)
            buffered, self._rows_seen = buffered + item[1], self._rows_seen + item[1]
            self._has_repeated = self._has_repeated or _has_first_row(item[0], self._first)
        return buffered

    def _peek(self, rows: int) -> PyTree:
        if len(self._buffer) > 1:
            joined = jax.tree.map(
                lambda *parts: np.concatenate(parts), *(b for b, _ in self._buffer)
            )
            self._buffer = [(joined, sum(count for _, count in self._buffer))]
        return jax.tree.map(lambda column: column[:rows], self._buffer[0][0])

    def _pop(self, count: int) -> tuple[PyTree, int]:
        buffered = self._fill(count * self.batch_size)
        count = min(count, buffered // self.batch_size)
        used = count * self.batch_size
        rows = self._peek(used)
        self._buffer = [
            (jax.tree.map(lambda column: column[used:], self._buffer[0][0]), buffered - used)
        ]
        for start in range(0, used, self.batch_size):
            self._update_checksum(
                [x[start : start + self.batch_size] for x in jax.tree.leaves(rows)]
            )
        return rows, count

    def _update_checksum(self, columns: list[np.ndarray]) -> None:
        checksum = self._checksums[self._step]
        for column in columns:
            checksum = zlib.crc32(
                np.ascontiguousarray(column).reshape(-1).view("u1").data, checksum
            )
        self._step += 1
        self._checksums[self._step] = checksum
        self._checksums.pop(self._step - 3 * MAX_BATCHES_PER_STACK, None)


def permute(rows: np.ndarray, total: int, seed: list[int]) -> np.ndarray:
    """Apply a seeded permutation of `range(total)` to `rows`, without holding the permutation.

    It is a Feistel network on the next even power of two, repeated until it lands below `total`.
    """
    half = max((total - 1).bit_length() + 1, 2) // 2
    mask = np.uint64((1 << half) - 1)
    keys = np.random.SeedSequence(seed).generate_state(_FEISTEL_ROUNDS, np.uint64)
    result: np.ndarray = rows.astype(np.uint64)
    todo = np.arange(len(rows))
    while todo.size:
        left, right = result[todo] >> half, result[todo] & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> 29)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> 32) & mask)
        result[todo] = (left << half) | right
        todo = todo[result[todo] >= total]
    return result.astype(np.int64)


def _check_sizes(batch_size: int | None, num_rows: int | None, rows: int) -> int:
    """Return the batch size, or raise if it or `num_rows` does not suit data of `rows` rows."""
    if batch_size is None or batch_size > rows:
        raise ValueError(
            f"Give a batch_size of at most {rows:,}, the number of rows, not {batch_size}."
        )
    if num_rows not in (None, rows):
        raise ValueError(
            f"num_rows is {num_rows:,}, but the arrays have {rows:,} rows. Leave it out."
        )
    return batch_size


def _known_rows(batches: object) -> int | None:
    """Return the rows of an epoch, if they can be counted without reading any."""
    if isinstance(batches, list):
        return sum(map(count_rows, batches)) or None
    file: Any = getattr(batches, "__self__", None)  # of `ParquetFile.iter_batches`
    return file.metadata.num_rows if is_instance(file, "pyarrow.parquet", "ParquetFile") else None


def _length_disagrees(batches: object, num_rows: int, batch_rows: int) -> bool:
    """Return whether `len(batches)` casts doubt on `num_rows`, so that counting is worthwhile."""
    if not isinstance(batches, Sized) or not isinstance(batches, Iterable):
        return False
    try:
        most = len(batches) * batch_rows
    except TypeError:  # PyTorch's, over a stream
        return False
    return not isinstance(batches, Iterator) and not _agrees(num_rows, most, batch_rows)


def _agrees(num_rows: int, found: int, batch_rows: int) -> bool:
    """Compare a count of rows with `num_rows`. A loader may drop or pad its last batch."""
    whole, rest = divmod(num_rows, batch_rows or 1)
    is_rounded = whole > 0 and found in (num_rows - rest, num_rows + -rest % (batch_rows or 1))
    return is_rounded or abs(found - num_rows) <= _ROWS_TOLERANCE * num_rows


def _require_rows(num_rows: int, found: int, batch_rows: int) -> None:
    if not _agrees(num_rows, found, batch_rows):
        raise ValueError(
            f"num_rows is {num_rows:,}, but batches holds {found:,} rows, so the posterior's "
            f"spread would be wrong. Pass num_rows={found}."
        )


def _iter_epochs(
    batches: Iterable[object] | Callable[[], Iterable[object]],
    num_rows: int | None,
    converter: BatchConverter,
) -> Iterator[tuple[PyTree, int]]:
    earlier = 0
    for epoch in itertools.count():
        seen = 0
        for batch in batches if isinstance(batches, Iterable) else batches():
            columns, rows = converter.convert(batch)
            # Only an iterable that starts again is known to have been the whole data set.
            if epoch == 1 and not seen and num_rows:
                _require_rows(num_rows, earlier, rows)
            seen += rows
            if rows:  # copied, as a loader may fill the same buffer again
                yield jax.tree.map(_native_copy, columns), rows
        if not (earlier := seen):
            return


def _has_first_row(batch: PyTree, first: PyTree) -> bool:
    pairs = zip(jax.tree.leaves(batch), jax.tree.leaves(first), strict=True)
    alike = [((x == own[0]) | (x != x)).reshape(len(x), -1).all(axis=1) for x, own in pairs]
    return bool(np.all(alike, axis=0).any())


def _take_span(column: RowSource, start: int, stop: int) -> np.ndarray:
    """Read consecutive rows, wrapping at the end. A column that can be sliced needs no index."""
    if stop <= column.shape[0] and (isinstance(column, np.ndarray) or is_stored(column)):
        return read_rows(column, start, stop)
    return take_rows(column, np.arange(start, stop) % column.shape[0])


def _columns_by_name(batch: PyTree) -> dict[str, np.ndarray]:
    return {
        column_name(path): x for path, x in jax.tree.leaves_with_path(batch, is_leaf=is_draw_array)
    }


def _make_width_check(
    function: Callable[[PyTree], object], batch: PyTree
) -> BatchDowncastCheck | None:
    """Return the check of a batch's 64-bit columns, or `None` if none needs checking."""
    if not may_downcast(columns := _columns_by_name(batch)):
        return None
    structure = jax.tree.structure(batch)
    widths = BatchDowncastCheck(
        lambda arrays: function(jax.tree.unflatten(structure, arrays)), columns
    )
    return widths if widths.names else None


def _row_bytes(column: RowSource) -> int:
    return max(take_rows(column, np.zeros(1, np.int64)).nbytes, 1)


def _stack_rows(rows: PyTree, count: int, size: int) -> PyTree:
    def stack(column: np.ndarray) -> np.ndarray:
        dtype = jax.dtypes.canonicalize_dtype(column.dtype)
        out = aligned_empty((size, len(column) // count, *column.shape[1:]), dtype)
        out[:count], out[count:] = column.reshape(count, *out.shape[1:]), 0
        return out

    return jax.tree.map(stack, rows)


def _native_copy(column: RowSource) -> np.ndarray:
    array = np.array(column)
    return array.astype(native_dtype(array), copy=False)


def _describe_rows(columns: PyTree) -> PyTree:
    def kind(column: RowSource) -> str:
        is_unusable = isinstance(column, UnusableColumn)
        return "unusable" if is_unusable else f"{column.dtype}{list(column.shape[1:])}"

    return jax.tree.map(kind, columns, is_leaf=lambda node: isinstance(node, UnusableColumn))


class BatchStack(NamedTuple):
    """The batches of the steps from `first` up to `end`."""

    first: int
    end: int
    batches: PyTree


class Prefetcher:
    """Holds the stack of batches that the loop is on, while a thread reads the next.

    Without a loader, one empty stack covers all the steps.
    """

    def __init__(self, loader: DataLoader | None, budget: Budget, device: Device | None) -> None:
        self._loader, self._size = loader, 0
        self.shapes: PyTree = None
        """The shapes of a stack."""
        if loader is not None:
            example = loader.example()
            batch_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(example))
            room = min(_STACK_BYTES, budget.batch_inputs, buffer_bytes(device))
            fitting = room // (batch_bytes + 32 * loader.batch_size)
            self._size = size = max(min(fitting, MAX_BATCHES_PER_STACK), 1)
            self.shapes = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype),
                jax.eval_shape(lambda batch: batch, example),
            )

    @contextlib.contextmanager
    def reading(self, step: int, num_steps: int) -> Iterator[None]:
        """Inside the block, `stack_for` gives the stacks from `step` on."""
        self._num_steps, self._x64 = num_steps, uses_x64()
        self._current = BatchStack(step, num_steps if self._loader is None else step, None)
        self._reader = pool_under_options(1, "lowmem-batches")
        self._ahead = self._read_next()
        try:
            yield
        finally:
            # Do not wait after Ctrl-C: the user's iterator may be what hangs.
            self._reader.shutdown(wait=not isinstance(sys.exception(), KeyboardInterrupt))

    def stack_for(self, step: int, is_stopping: Callable[[], bool]) -> BatchStack | None:
        """Return the stack with this step's batch, or `None` at the data's end or on a stop."""
        if step < self._current.end:
            return self._current
        assert self._ahead is not None
        while not wait([self._ahead], 0.2).done:
            if is_stopping():
                return None
        batches, count = self._ahead.result()
        if count == 0:
            return None
        self._current = BatchStack(step, step + count, batches)
        self._ahead = self._read_next()
        return self._current

    def checksum(self, step: int) -> int | None:
        return None if self._loader is None else self._loader.checksum(step)

    @property
    def categories(self) -> dict[str, list[str]]:
        return {} if self._loader is None else self._loader.converter.categories

    def require_whole_epochs(self) -> None:
        if self._loader is not None:
            self._loader.require_whole_epochs()

    def _read_next(self) -> Future[tuple[PyTree, int]] | None:
        loader, step, size = self._loader, self._current.end, self._size
        if loader is None or step >= self._num_steps:
            return None

        def read() -> tuple[PyTree, int]:
            with jax.enable_x64(self._x64):
                return loader.stack(step, min(size, self._num_steps - step), size)

        return self._reader.submit(read)

"""`Sink`: the one road from the device to a table, for the drivers and for `SampleCollector`."""

import collections
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from .._runtime.budget import Budget
from .._runtime.devices import like, to_host, without_keys
from .._runtime.messages import say, warn
from .._runtime.options import format_bytes
from .._runtime.types import Json, PyTree
from .._store.cleanup import TemporaryStore
from .._store.errors import NoRoomError, Overflow, ResumeError, StoreError
from .._store.host import DonatableTable, Draws, HostTable
from .._store.lease import Lease
from .._store.location import Location
from .._store.manifest import Manifest
from .._store.reader import DiskTable
from .._store.schema import Commit, Readable, Writable
from .._store.target import Target, disk_needed, open_table
from .._store.writer import DiskWriter, TableWriter
from .collect_fields import Accumulator, reducer_of
from .downcasting import DowncastCheck
from .output import Output


@dataclasses.dataclass(frozen=True)
class Block:
    """The next draws of a lane. Its arrays must not change until they are written."""

    lane: int
    count: int
    arrays: Sequence[jax.Array | np.ndarray]
    """One for each field, shaped (chain, draw, *event), on any device. Only the first `count`
    draws are real. A lane of one chain may leave out the chain axis."""
    commit: bool = True
    notes: Json = dataclasses.field(default_factory=dict)
    state: Sequence[jax.Array] = ()
    """Arrays that continue the lane from the end of this block, for the commit's checkpoint."""
    named: Mapping[str, jax.Array] = dataclasses.field(default_factory=dict)
    """More arrays for the commit, which a reader finds by name."""


class Pipeline:
    """Writes one block while the producers compute the next. A faster producer has to wait."""

    def __init__(self, table: Writable, report: Callable[[str], None] = warn) -> None:
        self._report, self._process = report, os.getpid()
        self._table = table
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="lowmem-writer")
        self._turn = threading.Lock()
        self._latest: list[Future[None]] = []
        self._failure: BaseException | None = None
        self._warnings: collections.deque[str] = collections.deque()
        self._positions = list(table.counts)
        self._accumulators: dict[int, dict[int, Accumulator]] = {}
        self._narrowing = {
            number: DowncastCheck(field, self._warnings.append)
            for number, field in enumerate(table.schema.fields)
            if field.narrowed
        }

    def submit(self, block: Block) -> Future[None]:
        """Queue a block, from any thread. The future is done when its arrays are free again."""
        if os.getpid() != self._process:
            raise RuntimeError(
                "This process is a fork of the one that collects these draws, and has no writer. "
                'Collect in one process, or start them with multiprocessing.get_context("spawn").'
            )
        with self._turn:
            wait(self._latest)
            self.check()
            try:
                written = self._thread.submit(self._guarded, block)
            except RuntimeError:  # the interpreter is exiting, and has ended the thread
                self._guarded(block)
                written = Future()
                written.set_result(None)
            self._latest = [written]
        return written

    def check(self) -> None:
        """Raise the error of a write that has failed, so that no more is computed in vain."""
        if self._failure is not None:
            raise self._failure

    def report(self) -> None:
        """Give the writer's warnings, here, where the user's filters apply."""
        while self._warnings:
            self._report(self._warnings.popleft())

    def flush(self) -> None:
        """Wait until every queued block is written."""
        self._thread.submit(int).result()
        self.check()
        self.report()

    def close(self) -> Readable:
        """Finish what is queued and let the store go, whatever has failed."""
        self._thread.shutdown()
        try:
            table = self._table.close()
        finally:
            if isinstance(self._failure, Overflow):  # its warning is all that the user will see
                self.report()
            self.check()
        self.report()
        return table

    def _guarded(self, block: Block) -> None:
        try:
            self._write(block)
        except BaseException as error:
            self._failure = error

    def _write(self, block: Block) -> None:
        table, lane = self._table, block.lane
        start = self._positions[lane]
        self._positions[lane] = stop = start + block.count
        accumulators = self._accumulators_of(lane)
        values = {}
        for number, array in enumerate(block.arrays if block.count else ()):
            rows = to_host(array)
            if rows.ndim == 1 + len(table.schema.fields[number].shape):
                rows = rows[None]
            rows = rows[:, : block.count]
            if number in accumulators:
                accumulators[number].add(rows, start)
            else:
                values[number] = self._as_stored(number, rows)
        if values:
            table.write(lane, start, values)
        if block.commit:
            arrays = {name: a for one in accumulators.values() for name, a in one.saved().items()}
            if table.in_memory:
                arrays = {name: array.copy() for name, array in arrays.items()}
            else:
                arrays.update({f"state/{i}": to_host(leaf) for i, leaf in enumerate(block.state)})
                arrays.update({name: to_host(array) for name, array in block.named.items()})
            table.commit(lane, Commit(stop, block.notes, arrays))

    def _as_stored(self, number: int, rows: np.ndarray) -> np.ndarray:
        if number in self._narrowing:
            is_last = min(self._positions) == self._table.layout.num_draws
            narrow = self._narrowing[number].narrow(rows, is_last)
            if narrow is not None:
                return narrow
            del self._narrowing[number]
            self._table.widen(number)
        return rows.astype(self._table.schema.fields[number].stored, copy=False)

    def _accumulators_of(self, lane: int) -> dict[int, Accumulator]:
        if lane not in self._accumulators:
            table, fields = self._table, self._table.schema.reduced
            saved = table.last_commit(lane).arrays if fields and table.counts[lane] else {}
            self._accumulators[lane] = {
                number: reducer_of(field).start(number, field, table.layout.lane_width, saved)
                for number, field in fields.items()
            }
        return self._accumulators[lane]


def restore_state(template: PyTree, commit: Commit) -> PyTree:
    """The `state` of the block that made a commit, on the default device.

    `template` has its structure, shapes and dtypes.
    """
    leaves, structure = jax.tree.flatten(template)
    saved = [array for name, array in commit.arrays.items() if name.startswith("state/")]
    wanted = jax.eval_shape(lambda leaves: list(map(without_keys, leaves)), leaves)
    if [(a.shape, a.dtype) for a in saved] != [(a.shape, a.dtype) for a in wanted]:
        raise ResumeError(
            "Cannot resume: the state has other fields than its checkpoint. Install the versions "
            "that began the run; `numpyro-lowmem info` shows them."
        )
    return jax.tree.unflatten(structure, list(map(like, leaves, saved)))


class Staging:
    """A part-filled block for each lane. It copies, so the caller may reuse its buffers."""

    def __init__(self, table: Readable, block_size: int) -> None:
        self._fields, self._layout = table.schema.fields, table.layout
        self._block_size = block_size
        self._buffers: dict[int, list[np.ndarray]] = {}
        self._sent = list(table.counts)
        self.counts = list(table.counts)
        """The draws of each lane, those that are held here included."""

    @property
    def lanes(self) -> list[int]:
        """Those that have draws here."""
        return list(self._buffers)

    def is_whole_block(self, lane: int, count: int) -> bool:
        return lane not in self._buffers and count == self._block_length(lane)

    def pass_over(self, lane: int, count: int) -> None:
        """Count draws that go to the writer without being gathered."""
        assert lane not in self._buffers
        self._sent[lane] = self.counts[lane] = self.counts[lane] + count

    def add(self, lane: int, count: int, arrays: Sequence[np.ndarray]) -> Iterator[Block]:
        """Take in draws, with an array for each field, and yield each block that they fill."""
        taken = 0
        while taken < count:
            held, size = self.counts[lane] - self._sent[lane], self._block_length(lane)
            if lane not in self._buffers:
                self._buffers[lane] = [
                    np.empty((size, *field.shape), jnp.dtype(field.dtype)) for field in self._fields
                ]
            step = min(size - held, count - taken)
            for buffer, array in zip(self._buffers[lane], arrays, strict=True):
                buffer[held : held + step] = array[taken : taken + step]
            taken += step
            self.counts[lane] += step
            if held + step == size:
                yield self.take(lane)

    def take(self, lane: int) -> Block:
        """What is held of a lane. It may be nothing."""
        held, self._sent[lane] = self.counts[lane] - self._sent[lane], self.counts[lane]
        return Block(lane, held, self._buffers.pop(lane, []))

    def _block_length(self, lane: int) -> int:
        start = self._sent[lane]
        return self._layout.next_stop(start, self._block_size) - start


class Sink:
    """An open table, and the thread that writes blocks to it while the next are computed."""

    def __init__(
        self,
        table: Writable | DiskTable,
        *,
        block_size: int,
        target: Target,
        report: Callable[[str], None] = warn,
    ) -> None:
        """A `DiskTable` is one that is full already. `report` is given the writer's warnings."""
        self.table: Readable = table.table if isinstance(table, TableWriter) else table
        self.target = target
        """Where the table is. Its root is `None` only for draws in memory."""
        self.block_size = min(block_size, table.layout.block_size)
        """The most draws to give it at once."""
        self.writer = table if isinstance(table, DiskWriter) else None
        """Set where this process holds the store's claim."""
        self._pipeline = None if isinstance(table, DiskTable) else Pipeline(table, report)
        self._staging = Staging(self.table, self.block_size)

    @classmethod
    def open(
        cls,
        output: Output,
        *,
        info: Json | None = None,
        resumed: Manifest | None = None,
        admit: Callable[[Lease], None] | None = None,
    ) -> Self:
        """Set the room aside. Whatever is wrong with the budget or the store is raised here.

        `info` goes into a store's manifest. The others are as for `open_table`.
        """
        output.require_budget()
        target, size = output.target, output.placement.block_size
        if output.placement.in_memory:
            kind = DonatableTable if output.is_donatable else HostTable
            return cls(kind(output.schema, output.layout), block_size=size, target=target)
        planned, temporary = output.manifest(info or {}), None
        try:
            if target.root is None:
                temporary = _spill(output, planned)
                target = dataclasses.replace(
                    target, root=temporary.location, segment=0, joins=False
                )
            table = open_table(
                target,
                planned,
                resumed=resumed,
                record_bytes=output.record_bytes,
                temporary=temporary,
                admit=admit,
            )
        except NoRoomError as error:
            raise StoreError(output.explain(error)) from None
        return cls(table, block_size=size, target=target)

    @property
    def location(self) -> Location | None:
        """The segment that holds the table, or `None` for draws in memory."""
        return None if self.target.root is None else self.target.location

    @property
    def counts(self) -> tuple[int, ...]:
        """The committed draws of each chain."""
        return self.table.layout.by_chain(self.table.counts)

    @property
    def taken(self) -> tuple[int, ...]:
        """The draws of each lane that the sink has been given, committed or not."""
        return tuple(self._staging.counts)

    def submit(self, block: Block) -> Future[None]:
        """Queue a lane's next draws, from any thread. The future is done when they are written."""
        assert self._pipeline is not None
        self._staging.pass_over(block.lane, block.count)
        return self._pipeline.submit(block)

    def gather(
        self,
        lane: int,
        count: int,
        arrays: Sequence[np.ndarray],
        commits: Callable[[], bool] = lambda: True,
    ) -> None:
        """Copy any number of a lane's next draws, and write each block that they fill.

        `commits` is asked for each whether to commit it too.
        """
        for block in self._staging.add(lane, count, arrays):
            assert self._pipeline is not None
            self._pipeline.submit(dataclasses.replace(block, commit=commits()))

    def is_whole_block(self, lane: int, count: int) -> bool:
        """Whether a lane's next `count` draws can be submitted as they are, and not gathered."""
        return self._staging.is_whole_block(lane, count)

    def commit_gathered(self, lane: int) -> None:
        """Write and commit what `gather` holds of a lane, however little that is."""
        assert self._pipeline is not None
        self._pipeline.submit(self._staging.take(lane))

    def check(self) -> None:
        """Raise the error of a write that has failed, so that no more is computed in vain."""
        if self._pipeline is not None:
            self._pipeline.check()

    def report(self) -> None:
        """Give the writer's warnings, in the caller's thread, where the user's filters apply."""
        if self._pipeline is not None:
            self._pipeline.report()

    def flush(self) -> None:
        """Commit what has been gathered, and wait until every block is written."""
        if self._pipeline is not None:
            self._commit_all_gathered()
            self._pipeline.flush()

    def close(self) -> None:
        """Commit what has been gathered, and let the store go. The table can still be read."""
        if self._pipeline is None:
            return
        try:
            self._commit_all_gathered()
        finally:
            pipeline, self._pipeline, self.writer = self._pipeline, None, None
            pipeline.close()

    def keep(self) -> None:
        """Have a temporary store outlast this process, since the user has been told of it."""
        if isinstance(self.table, DiskTable) and self.table.temporary is not None:
            self.table.temporary.keep()

    def leave(self) -> None:
        """Ready an unfinished store for this process to die."""
        self.keep()
        if self.writer is not None:
            self.writer.publish(each_array=True)

    def draws(self, budget: Budget) -> Draws:
        """What every chain has committed."""
        return Draws(self.table, budget)

    def _commit_all_gathered(self) -> None:
        for lane in self._staging.lanes:
            self.commit_gathered(lane)


def _spill(output: Output, planned: Manifest) -> TemporaryStore:
    nbytes, table = disk_needed(planned, output.record_bytes), output.target.table
    temporary = TemporaryStore(nbytes, output.store_dir, table, planned, output.is_scratch)
    why = (
        "are written by workers" if output.by_workers else f"do not fit {output.budget.in_words()}"
    )
    say(
        f"{format_bytes(output.placement.draws_bytes)} of draws {why}, so they go to the temporary "
        f"store {temporary.location} (pass store= to keep them)."
    )
    return temporary


class BlockPool:
    """Reusable device buffers for blocks. Safe across threads."""

    def __init__(self, new_block: Callable[[], list[jax.Array]]) -> None:
        self._new_block = new_block
        self._lent: dict[Future[Any], list[jax.Array]] = {}
        self._lock = threading.Lock()

    def take(self) -> list[jax.Array]:
        """A block that nothing reads any more, and that may be donated."""
        with self._lock:
            for written in self._lent:
                if written.done():
                    return self._lent.pop(written)
        return self._new_block()

    def give(self, block: list[jax.Array], written: Future[Any] | None) -> None:
        """Hand a block back, for use once `written` is done, or at once."""
        if written is None:
            written = Future()
            written.set_result(None)
        with self._lock:
            self._lent[written] = block

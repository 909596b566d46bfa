"""`Sink`: writes blocks of draws to a table, in a thread, for the drivers and `SampleCollector`."""

import collections
import dataclasses
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from .._runtime.budget import Budget
from .._runtime.devices import from_host, to_host, without_keys
from .._runtime.messages import log_message, warn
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
from .downcasting import DowncastCheck
from .moments import RunningMoments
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
    """More arrays for the commit, which a reader looks up by name."""


class Sink:
    """An open table, and the thread that writes one block to it while the next is computed.

    A producer that is faster than the store waits. It either submits whole blocks, or has `gather`
    copy any number of draws into a buffer for each lane.
    """

    def __init__(
        self,
        table: Writable | DiskTable,
        *,
        block_size: int,
        target: Target,
        report: Callable[[str], None] = warn,
    ) -> None:
        """`table` is a `DiskTable` if it is full already. `report` gets the writer's warnings."""
        self.table: Readable = table.table if isinstance(table, TableWriter) else table
        self.target = target
        """The table's destination. Its root is `None` only for draws in memory."""
        self.block_size = min(block_size, table.layout.block_size)
        """The most draws in a block."""
        self.writer = table if isinstance(table, DiskWriter) else None
        """The store's writer, if this process holds the lease."""
        self._writable = None if isinstance(table, DiskTable) else table
        self._report, self._pid = report, os.getpid()

        # For each lane: the draws that have been received, and those that have been queued.
        self._received, self._queued = list(table.counts), list(table.counts)
        self._buffers: dict[int, list[np.ndarray]] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="lowmem-writer")
        self._queue_lock = threading.Lock()
        self._last_write: list[Future[None]] = []

        # The writer's thread sets these.
        self._written = list(table.counts)
        self._failure: BaseException | None = None
        self._warnings: collections.deque[str] = collections.deque()
        self._moments: dict[int, dict[int, RunningMoments]] = {}
        self._downcasts = {
            number: DowncastCheck(field, self._warnings.append)
            for number, field in enumerate(table.schema.fields)
            if field.narrowed and self._writable is not None
        }

    @classmethod
    def open(
        cls,
        output: Output,
        *,
        info: Json | None = None,
        resumed: Manifest | None = None,
        admit: Callable[[Lease], None] | None = None,
    ) -> Self:
        """Allocate the table, in memory or in a store. Problems with either are raised here.

        `info` goes into a store's manifest. `resumed` and `admit` are as for `open_table`.
        """
        output.require_budget()
        target, size = output.target, output.placement.block_size
        if output.placement.in_memory:
            kind = DonatableTable if output.is_donatable else HostTable
            return cls(kind(output.schema, output.layout), block_size=size, target=target)
        planned, temporary = output.manifest(info or {}), None
        try:
            if target.root is None:
                temporary = _create_temporary_store(output, planned)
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
            raise StoreError(output.no_room_message(error)) from None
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
        """The draws of each lane that the sink has received, committed or not."""
        return tuple(self._received)

    def submit(self, block: Block) -> Future[None]:
        """Queue a lane's next draws, from any thread. The future is done when they are written."""
        assert block.lane not in self._buffers
        self._received[block.lane] += block.count
        self._queued[block.lane] = self._received[block.lane]
        return self._enqueue(block)

    def gather(
        self,
        lane: int,
        count: int,
        arrays: Sequence[np.ndarray],
        commits: Callable[[], bool] = lambda: True,
    ) -> None:
        """Copy any number of a lane's next draws to its buffer, and write each block they fill.

        The caller may reuse `arrays` at once. `commits()` decides whether a block is committed too.
        """
        copied = 0
        while copied < count:
            held, size = self._received[lane] - self._queued[lane], self._next_block_size(lane)
            if lane not in self._buffers:
                self._buffers[lane] = [
                    np.empty((size, *field.shape), jnp.dtype(field.dtype))
                    for field in self.table.schema.fields
                ]
            step = min(size - held, count - copied)
            for buffer, array in zip(self._buffers[lane], arrays, strict=True):
                buffer[held : held + step] = array[copied : copied + step]
            copied += step
            self._received[lane] += step
            if held + step == size:
                self._enqueue(dataclasses.replace(self._pop_buffer(lane), commit=commits()))

    def is_whole_block(self, lane: int, count: int) -> bool:
        """Whether a lane's next `count` draws can go to `submit`, with no need for `gather`."""
        return lane not in self._buffers and count == self._next_block_size(lane)

    def commit_gathered(self, lane: int) -> None:
        """Write and commit the draws in a lane's buffer, even if there are none."""
        self._enqueue(self._pop_buffer(lane))

    def check(self) -> None:
        """Raise the error of a write that has failed, so that no more is computed in vain."""
        if self._failure is not None:
            raise self._failure

    def report(self) -> None:
        """Emit the writer's warnings in the caller's thread, where the user's filters apply."""
        while self._warnings:
            self._report(self._warnings.popleft())

    def flush(self) -> None:
        """Commit the buffers, and wait until every block is written."""
        if self._writable is not None:
            self._commit_buffers()
            self._thread.submit(lambda: None).result()
            self.check()
            self.report()

    def close(self) -> None:
        """Commit the buffers and release the store, whatever fails. The table can still be read."""
        if (table := self._writable) is None:
            return
        try:
            self._commit_buffers()
        finally:
            self._writable = self.writer = None
            self._shut_down(table)

    def keep(self) -> None:
        """Keep a temporary store after this process ends, since the user has been told its path."""
        if isinstance(self.table, DiskTable) and self.table.temporary is not None:
            self.table.temporary.keep()

    def leave(self) -> None:
        """Prepare an unfinished store for the death of this process."""
        self.keep()
        if self.writer is not None:
            self.writer.publish(each_array=True)

    def draws(self, budget: Budget) -> Draws:
        """Return the draws that every chain has committed."""
        return Draws(self.table, budget)

    def _next_block_size(self, lane: int) -> int:
        start = self._queued[lane]
        return self.table.layout.next_stop(start, self.block_size) - start

    def _pop_buffer(self, lane: int) -> Block:
        held, self._queued[lane] = self._received[lane] - self._queued[lane], self._received[lane]
        return Block(lane, held, self._buffers.pop(lane, []))

    def _commit_buffers(self) -> None:
        for lane in list(self._buffers):
            self.commit_gathered(lane)

    def _enqueue(self, block: Block) -> Future[None]:
        """Wait for the previous write, and hand a block to the writer's thread."""
        table = self._writable
        assert table is not None
        if os.getpid() != self._pid:
            raise RuntimeError(
                "This process is a fork of the one that collects these draws, and has no writer. "
                'Collect in one process, or start them with multiprocessing.get_context("spawn").'
            )
        with self._queue_lock:
            wait(self._last_write)
            self.check()
            try:
                written = self._thread.submit(self._try_write, table, block)
            except RuntimeError:  # the interpreter is exiting, and has ended the thread
                self._try_write(table, block)
                written = _finished_future()
            self._last_write = [written]
        return written

    def _shut_down(self, table: Writable) -> None:
        self._thread.shutdown()
        self._moments, self._downcasts = {}, {}
        failure, self._failure = self._failure, None
        try:
            table.close()
        finally:
            if isinstance(failure, Overflow):  # its warning is all that the user will see
                self.report()
            if failure is not None:
                raise failure
        self.report()

    def _try_write(self, table: Writable, block: Block) -> None:
        try:
            self._write(table, block)
        except BaseException as error:
            self._failure = error

    def _write(self, table: Writable, block: Block) -> None:
        lane, start = block.lane, self._written[block.lane]
        self._written[lane] = stop = start + block.count
        moments = self._running_moments(table, lane)
        values = {}
        for number, array in enumerate(block.arrays if block.count else ()):
            rows = to_host(array)
            if rows.ndim == 1 + len(table.schema.fields[number].shape):
                rows = rows[None]
            rows = rows[:, : block.count]
            if number in moments:
                moments[number].add(rows, start)
            else:
                values[number] = self._to_stored_dtype(table, number, rows)
        if values:
            table.write(lane, start, values)
        if block.commit:
            arrays = {name: x for sums in moments.values() for name, x in sums.arrays().items()}
            if table.in_memory:
                arrays = {name: array.copy() for name, array in arrays.items()}
            else:
                arrays.update({f"state/{i}": to_host(leaf) for i, leaf in enumerate(block.state)})
                arrays.update({name: to_host(array) for name, array in block.named.items()})
            table.commit(lane, Commit(stop, block.notes, arrays))

    def _to_stored_dtype(self, table: Writable, number: int, rows: np.ndarray) -> np.ndarray:
        """Cast a field's draws. If a narrow dtype overflows, the field is widened for good."""
        if number in self._downcasts:
            is_last = min(self._written) == table.layout.num_draws
            if (narrow := self._downcasts[number].downcast(rows, is_last)) is not None:
                return narrow
            del self._downcasts[number]
            table.widen(number)
        return rows.astype(table.schema.fields[number].stored, copy=False)

    def _running_moments(self, table: Writable, lane: int) -> dict[int, RunningMoments]:
        """Return a lane's moments by field number. They start from its last commit, if any."""
        if lane not in self._moments:
            fields = table.schema.reduced
            saved = table.last_commit(lane).arrays if fields and table.counts[lane] else {}
            self._moments[lane] = {
                number: RunningMoments(number, field, table.layout.lane_width, saved)
                for number, field in fields.items()
            }
        return self._moments[lane]


def restore_state(template: PyTree, commit: Commit) -> PyTree:
    """Load the `state` of the block that made a commit, onto the default device.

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
    return jax.tree.unflatten(structure, list(map(from_host, leaves, saved)))


class BlockPool:
    """Reusable device buffers for blocks. Safe across threads."""

    def __init__(self, new_block: Callable[[], list[jax.Array]]) -> None:
        self._new_block = new_block
        self._returned: dict[Future[None], list[jax.Array]] = {}
        self._lock = threading.Lock()

    def take(self) -> list[jax.Array]:
        """Return a block that nothing reads any more, and that may be donated."""
        with self._lock:
            for written in self._returned:
                if written.done():
                    return self._returned.pop(written)
        return self._new_block()

    def put_back(self, block: list[jax.Array], written: Future[None] | None) -> None:
        """Put a block back, for reuse once `written` is done, or at once if that is `None`."""
        with self._lock:
            self._returned[written or _finished_future()] = block


def _create_temporary_store(output: Output, planned: Manifest) -> TemporaryStore:
    """Create the temporary store for draws that cannot stay in memory, and tell the user."""
    nbytes, table = disk_needed(planned, output.record_bytes), output.target.table
    temporary = TemporaryStore(nbytes, output.store_dir, table, planned, output.is_scratch)
    why = (
        "are written by workers" if output.by_workers else f"do not fit {output.budget.in_words()}"
    )
    log_message(
        f"{format_bytes(output.placement.draws_bytes)} of draws {why}, so they go to the temporary "
        f"store {temporary.location} (pass store= to keep them)."
    )
    return temporary


def _finished_future() -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future

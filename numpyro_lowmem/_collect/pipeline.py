"""The thread that takes blocks off the device and commits them."""

import collections
import dataclasses
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import jax
import numpy as np

from .._runtime.devices import like, to_host, without_keys
from .._runtime.messages import warn
from .._runtime.types import Json, PyTree
from .._store.errors import Overflow, ResumeError
from .._store.protocol import Commit, Readable, Writable
from .narrowing import Narrowing
from .reducers import Accumulator, reducer_of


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
            number: Narrowing(field, self._warnings.append)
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

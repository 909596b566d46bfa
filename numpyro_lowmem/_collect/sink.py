"""`Sink`: the one road from the device to a table, for the drivers and for `SampleCollector`."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Self

import numpy as np

from .._runtime.budget import Budget
from .._runtime.messages import say, warn
from .._runtime.sizes import format_bytes
from .._runtime.types import Json
from .._store.claim import Claim
from .._store.disk import DiskTable
from .._store.donatable import DonatableTable
from .._store.errors import NoRoomError, StoreError
from .._store.host import HostTable
from .._store.location import Location
from .._store.manifest import Manifest
from .._store.protocol import Readable, Writable
from .._store.reading import Draws
from .._store.target import Target, disk_needed, open_table
from .._store.temporary import TemporaryStore
from .._store.writer import DiskWriter, TableWriter
from .output import Output
from .pipeline import Block, Pipeline
from .staging import Staging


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
        admit: Callable[[Claim], None] | None = None,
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

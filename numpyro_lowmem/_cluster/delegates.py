"""Writing a part of a table from an executor's worker, under the client's claim."""

import dataclasses
import time

from .._store.claim import Permit, replaced
from .._store.disk import DiskTable
from .._store.errors import Overflow, StoreError
from .._store.location import Location
from .._store.protocol import Commit, Readable
from .._store.records import read_record, record_key
from .._store.writer import TableWriter


@dataclasses.dataclass(frozen=True)
class Delegation:
    """What a worker needs in order to write: the table, and the client's token."""

    root: Location
    location: Location
    table: str
    token: str

    def permit(self) -> Permit:
        return Permit(self.root, self.token)

    def problem(self) -> str | None:
        """Why this process cannot write for the client, if it cannot."""
        if self.root.bucket is not None:
            self.root.bucket.is_patient = False
        try:
            # A network file system may show a new file a moment late.
            for _ in range(4):
                if self.permit().is_valid():
                    self.root.require_writable()
                    return None
                time.sleep(0.5)
        except (OSError, StoreError) as error:
            return str(error)
        return "it finds nothing there, or another store"


def unseen(root: Location, problem: str) -> StoreError:
    return StoreError(
        f"A worker cannot use the store at {root}: {problem.rstrip('.')}. Pass a store= that every "
        "worker sees under the same name: a path on a shared file system, or a bucket."
    )


class _Delegate(TableWriter):
    """A worker's writer, which leaves the manifest and the claim to the client."""

    def widen(self, field: int) -> None:
        raise Overflow(field)

    def close(self) -> Readable:
        return self.table


class LaneWriter(_Delegate):
    """Takes one lane's record over, so that whoever had the lane before cannot commit."""

    def __init__(self, table: DiskTable, permit: Permit, lane: int) -> None:
        super().__init__(table, permit)
        self._take_over(lane)

    def commit(self, lane: int, commit: Commit) -> None:
        self._claim.check()
        self._swap(lane, commit)


class RangeWriter(_Delegate):
    """Writes some whole shards of a lane. It commits nothing: the client does, in order."""

    def __init__(self, table: DiskTable, permit: Permit, lane: int, start: int) -> None:
        super().__init__(table, permit)
        self._latest = Commit(start)
        if table.schema.reduced:  # a reducer goes on from the range before
            self._latest = read_record(table.location, record_key(table.name, lane))[0].commit
            if self._latest.count != start:
                raise replaced(table.location)
        table.headers[lane] = Commit(start)

    def last_commit(self, lane: int) -> Commit:
        return self._latest

    def commit(self, lane: int, commit: Commit) -> None:
        self._latest = commit

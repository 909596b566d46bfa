"""Which part of a store each call on one object writes."""

import dataclasses

from .._pickles import stable
from .._store.target import Target


@stable
@dataclasses.dataclass(frozen=True)
class Segments:
    """Which segment an object has reached.

    `warmup` and the `run` after it share a segment. Every other call starts the next.
    """

    current: int = -1
    awaits_run: bool = False

    def target(self, first: Target, is_warmup: bool) -> Target:
        """Where the next call goes. Only "resume" applies to calls after the first."""
        table = "warmup" if is_warmup else "draws"
        if self.current < 0:
            return dataclasses.replace(first, table=table)
        return dataclasses.replace(
            first,
            table=table,
            segment=self.current + (is_warmup or not self.awaits_run),
            joins=True,
            if_exists="resume" if first.if_exists == "resume" else "error",
        )

    def after(self, target: Target) -> "Segments":
        return Segments(target.segment, target.table == "warmup")

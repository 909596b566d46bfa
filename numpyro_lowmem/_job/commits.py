"""`CommitPolicy`: when a driver should make its work so far safe."""

import time

from .._runtime import pacing
from .._runtime.sizes import MiB

_CHEAP_BYTES = MiB
_CHECKPOINT_BYTES_PER_SECOND = 2 * MiB
_DRAW_BYTES_PER_CHECKPOINT_BYTE = 16


class CommitPolicy:
    """Commits as often as is cheap, and at least about once a minute.

    A small checkpoint is committed at every chance. A large one, as with a dense mass matrix,
    running moments or a guide's params, waits until it is a small share of the draws or of the
    time since the last.
    """

    def __init__(self, checkpoint_bytes: int) -> None:
        self._checkpoint_bytes = checkpoint_bytes
        self._began = time.monotonic()
        self._committed_at: dict[int, float] = {}

    @property
    def longest_gap(self) -> float:
        """The most seconds of work that a crash should cost."""
        return pacing.COMMIT_SECONDS

    def is_late(self, next_chance: float, lane: int = 0) -> bool:
        """Whether a commit cannot wait for a next chance that is these many seconds away."""
        return self._waited(lane) + next_chance > self.longest_gap

    def is_due(
        self, next_chance: float, new_bytes: int = 0, lane: int = 0, spared: int = 0
    ) -> bool:
        """Whether to commit at a point where only the checkpoint costs anything.

        `new_bytes` are the draws since the lane's last commit, and `spared` what its checkpoint
        has shrunk by.
        """
        affordable = max(
            _CHEAP_BYTES,
            self._waited(lane) * _CHECKPOINT_BYTES_PER_SECOND,
            new_bytes / _DRAW_BYTES_PER_CHECKPOINT_BYTE,
        )
        return self._checkpoint_bytes - spared <= affordable or self.is_late(next_chance, lane)

    def note_commit(self, lane: int = 0) -> None:
        self._committed_at[lane] = time.monotonic()

    def _waited(self, lane: int) -> float:
        return time.monotonic() - self._committed_at.get(lane, self._began)

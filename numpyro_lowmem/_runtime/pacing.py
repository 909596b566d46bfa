"""Sizing compiled calls so that bars move and Ctrl-C answers, at no cost in speed."""

import dataclasses
import time
from collections.abc import Callable

CALL_SECONDS = 0.5
COMMIT_SECONDS = 60.0

_LONGEST_CALL_SECONDS = 30.0
# A call lasts this many times its fixed cost, such as a factorisation that XLA has moved out
# of the loop.
_CALLS_PER_OVERHEAD = 30
_GROWTH = 8
_MOST = 2**30


@dataclasses.dataclass
class Pace:
    """The most steps, and the most work, for the next call."""

    overhead: float = 0.0
    """The seconds that a call of no steps takes."""
    steps: int = 1
    work: int = _MOST

    @property
    def seconds(self) -> float:
        return min(max(CALL_SECONDS, _CALLS_PER_OVERHEAD * self.overhead), _LONGEST_CALL_SECONDS)

    def measure_overhead(self, empty_call: Callable[[], object]) -> None:
        """Time a call of no steps, and again if it was slow: the first may do one-time work."""
        for _ in range(2):
            began = time.perf_counter()
            empty_call()
            self.overhead = time.perf_counter() - began
            if self.overhead < CALL_SECONDS / _CALLS_PER_OVERHEAD:
                break

    def learn(self, steps: int, seconds: float, work: int = 0) -> None:
        """Take in how the last call went."""
        scale = self.seconds / max(seconds - self.overhead, seconds / 10, 1e-6)
        self.steps = max(min(int(steps * scale), max(_GROWTH * steps, self.steps), _MOST), 1)
        self.work = max(min(int(work * scale), _MOST), 1) if work else _MOST

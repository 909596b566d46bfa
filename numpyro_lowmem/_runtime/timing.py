"""Where the time of a call went."""

import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from .._pickles import stable


@stable
@dataclasses.dataclass(frozen=True)
class Timing:
    """Where the time of a call went, in wall seconds. Print it for a table.

    Work that ran side by side is divided by `workers`, so the parts add up to `total`.
    """

    total: float
    """From the start of the call to its end."""
    setup: float
    """Initialising, tracing the model, and opening the store."""
    compiling: float
    """Compiling the loop."""
    sampling: float
    """In the compiled function: warmup and draws, steps of SVI, or predictions."""
    waiting_on_store: float
    """Waiting for a write or a read. If this is large, the disk is the limit."""
    callback: float
    """In your callback."""
    steps: int
    """Iterations of all chains, steps of SVI, or draws predicted, in this call."""
    gradients: int | None
    """How many were computed, or `None` where the kernel does not count them."""
    device: str
    """Where it ran, such as `"cpu:0"`."""
    workers: int
    """How many chains or batches ran at the same time."""

    @property
    def other(self) -> float:
        """The host's loop, and workers that had nothing left to do."""
        parts = (self.setup, self.compiling, self.sampling, self.waiting_on_store, self.callback)
        return max(self.total - sum(parts), 0.0)

    @property
    def steps_per_second(self) -> float:
        """Per second of `sampling`."""
        return self.steps / self.sampling if self.sampling else 0.0

    @property
    def gradients_per_second(self) -> float | None:
        """Per second of `sampling`, or `None` where the kernel does not count them."""
        if self.gradients is None:
            return None
        return self.gradients / self.sampling if self.sampling else 0.0

    def __str__(self) -> str:
        lines = (f"{name:<17}{s:>10.2f} s{share:>6.0%}" for name, s, share in self._parts())
        return "\n".join([*lines, self._rates()])

    def _parts(self) -> list[tuple[str, float, float]]:
        """The name, the seconds and the share of each part."""
        names = ("setup", "compiling", "sampling", "waiting_on_store", "callback", "other", "total")
        return [
            (name.replace("_", " "), seconds, seconds / (self.total or 1))
            for name, seconds in ((name, getattr(self, name)) for name in names)
            if seconds or name != "callback"
        ]

    def _rates(self) -> str:
        rates = [f"{_rate(self.steps_per_second)} steps/s"]
        if self.gradients_per_second is not None:
            rates.append(f"{_rate(self.gradients_per_second)} gradients/s")
        at_once = f", {self.workers} at a time" if self.workers > 1 else ""
        return f"{', '.join(rates)} on {self.device}{at_once}"


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def device_names(arrays: Any) -> str:
    """Where a pytree's arrays are."""
    placed = (leaf for leaf in jax.tree.leaves(arrays) if isinstance(leaf, jax.Array))
    devices = sorted({device for leaf in placed for device in leaf.devices()}, key=lambda d: d.id)
    return ", ".join(
        f"{d.platform}:{d.id}" + ("" if d.platform == "cpu" else f" ({d.device_kind})")
        for d in devices
    )


class Stopwatch:
    """Adds up where the time of a call goes, from when it is made. Any thread may add to it."""

    def __init__(self) -> None:
        self._began = time.perf_counter()
        self._lock = threading.Lock()
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.steps = 0
        self.gradients: int | None = None
        self.device = ""
        self.workers = 1

    def end_setup(self, arrays: Any) -> None:
        """All time so far that has no other name was setup. `arrays` are where the work will be."""
        named = sum(self.seconds.values())
        self.seconds["setup"] += time.perf_counter() - self._began - named
        self.device = device_names(arrays)

    @contextlib.contextmanager
    def measuring(self, part: str, shared: bool = False) -> Iterator[None]:
        """With `shared`, the caller is one of the `workers`."""
        began = time.perf_counter()
        try:
            yield
        finally:
            self.add(part, (time.perf_counter() - began) / (self.workers if shared else 1))

    def add(self, part: str, seconds: float) -> None:
        with self._lock:
            self.seconds[part] += seconds

    def count(self, steps: int, gradients: int = 0) -> None:
        with self._lock:
            self.steps += steps
            if gradients:
                self.gradients = (self.gradients or 0) + gradients

    def take_in(self, timing: Timing) -> None:
        """Add the work of one task of an executor."""
        for part in ("setup", "compiling", "sampling", "waiting_on_store"):
            self.add(part, getattr(timing, part) / self.workers)
        self.count(timing.steps, timing.gradients or 0)
        self.device = timing.device or self.device

    def read(self) -> Timing:
        parts = ("setup", "compiling", "sampling", "waiting_on_store", "callback")
        return Timing(
            total=time.perf_counter() - self._began,
            **{part: self.seconds[part] for part in parts},
            steps=self.steps,
            gradients=self.gradients,
            device=self.device,
            workers=self.workers,
        )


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

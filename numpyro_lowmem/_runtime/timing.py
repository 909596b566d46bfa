"""Measuring where a call's time goes, and sizing the calls of a compiled loop by time."""

import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator

import jax

from .._pickles import stable
from .types import PyTree

CALL_SECONDS = 0.5
"""The target length of one call of a compiled loop. Signals and callbacks wait for it."""
COMMIT_SECONDS = 60.0
"""The default time between commits."""

_MAX_CALL_SECONDS = 30.0
# A call lasts this many times its fixed cost, such as a factorisation that XLA has moved out
# of the loop.
_CALLS_PER_OVERHEAD = 30
_MAX_GROWTH = 8
_MAX_STEPS = 2**30
_PARTS = ("setup", "compiling", "sampling", "waiting_on_store", "callback")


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
    """The number of gradients computed, or `None` where the kernel does not count them."""
    device: str
    """Where it ran, such as `"cpu:0"`."""
    workers: int
    """How many chains or batches ran at the same time."""

    @property
    def other(self) -> float:
        """The remaining seconds: the host's loop, and idle workers."""
        return max(self.total - sum(getattr(self, part) for part in _PARTS), 0.0)

    @property
    def steps_per_second(self) -> float:
        """Steps per second of `sampling`."""
        return self.steps / self.sampling if self.sampling else 0.0

    @property
    def gradients_per_second(self) -> float | None:
        """Gradients per second of `sampling`, or `None` where the kernel does not count them."""
        if self.gradients is None:
            return None
        return self.gradients / self.sampling if self.sampling else 0.0

    def __str__(self) -> str:
        lines = (f"{name:<17}{s:>10.2f} s{share:>6.0%}" for name, s, share in self._parts())
        return "\n".join([*lines, self._rates()])

    def _parts(self) -> list[tuple[str, float, float]]:
        """Return the name, the seconds and the share of each part."""
        names = (*_PARTS, "other", "total")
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


def device_names(arrays: PyTree) -> str:
    """Name the devices that hold a pytree's arrays."""
    placed = (leaf for leaf in jax.tree.leaves(arrays) if isinstance(leaf, jax.Array))
    devices = sorted({device for leaf in placed for device in leaf.devices()}, key=lambda d: d.id)
    return ", ".join(
        f"{d.platform}:{d.id}" + ("" if d.platform == "cpu" else f" ({d.device_kind})")
        for d in devices
    )


class Stopwatch:
    """Accumulates a call's `Timing`, starting when it is made. It is thread-safe."""

    def __init__(self) -> None:
        self._began = time.perf_counter()
        self._lock = threading.Lock()
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.steps = 0
        self.gradients: int | None = None
        self.device = ""
        self.workers = 1

    def end_setup(self, arrays: PyTree) -> None:
        """Count all unassigned time so far as setup, and record the devices of `arrays`."""
        named = sum(self.seconds.values())
        self.seconds["setup"] += time.perf_counter() - self._began - named
        self.device = device_names(arrays)

    @contextlib.contextmanager
    def measuring(self, part: str, shared: bool = False) -> Iterator[None]:
        """Add a block's time to `part`. With `shared`, it is divided by the number of workers."""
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
        """Add the timing of one task that an executor ran."""
        for part in ("setup", "compiling", "sampling", "waiting_on_store"):
            self.add(part, getattr(timing, part) / self.workers)
        self.count(timing.steps, timing.gradients or 0)
        self.device = timing.device or self.device

    def read(self) -> Timing:
        """Return the timing so far."""
        return Timing(
            total=time.perf_counter() - self._began,
            **{part: self.seconds[part] for part in _PARTS},
            steps=self.steps,
            gradients=self.gradients,
            device=self.device,
            workers=self.workers,
        )


@dataclasses.dataclass
class Pace:
    """Limits on the steps and the work of a compiled loop's next call, set to last `seconds`."""

    overhead: float = 0.0
    """The seconds that a call of no steps takes."""
    steps: int = 1
    work: int = _MAX_STEPS

    @property
    def seconds(self) -> float:
        """The target length of a call."""
        return min(max(CALL_SECONDS, _CALLS_PER_OVERHEAD * self.overhead), _MAX_CALL_SECONDS)

    def measure_overhead(self, empty_call: Callable[[], object]) -> None:
        """Time a call of no steps, and again if it was slow: the first may do one-time work."""
        for _ in range(2):
            began = time.perf_counter()
            empty_call()
            self.overhead = time.perf_counter() - began
            if self.overhead < CALL_SECONDS / _CALLS_PER_OVERHEAD:
                break

    def update_limits(self, steps: int, seconds: float, work: int = 0) -> None:
        """Update the limits from the steps, the time and the work of the last call."""
        scale = self.seconds / max(seconds - self.overhead, seconds / 10, 1e-6)
        self.steps = max(
            min(int(steps * scale), max(_MAX_GROWTH * steps, self.steps), _MAX_STEPS), 1
        )
        self.work = max(min(int(work * scale), _MAX_STEPS), 1) if work else _MAX_STEPS

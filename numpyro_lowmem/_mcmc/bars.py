"""A progress bar for each chain. They move between compiled calls, and so cost nothing."""

import threading
from collections.abc import Sequence
from typing import Self

import numpy as np

from .._runtime.progress import progress_bar
from .._runtime.sizes import format_bytes
from .lane import Lane
from .schedule import Schedule

# More chains than this would not fit a terminal, and share one bar.
_MOST_BARS = 16


class ChainBars:
    """Shows the phase, the divergences, the step size and the bytes stored."""

    def __init__(
        self, lanes: Sequence[Lane], schedule: Schedule, draw_bytes: int, rate: int | None
    ) -> None:
        self._schedule, self._draw_bytes = schedule, draw_bytes
        self._lock = threading.Lock()
        chains = [(lane, i) for lane in lanes for i in range(len(lane.divergences))]
        if len(chains) > _MOST_BARS:
            self._groups = {f"{len(chains)} chains": chains}
        else:
            self._groups = {f"chain {number}": [chain] for number, chain in enumerate(chains)}
        self._bars = [
            progress_bar(
                schedule.total_steps,
                name,
                position=position,
                initial=_steps(group),
                miniters=rate or 1,
                smoothing=0,
            )
            for position, (name, group) in enumerate(self._groups.items())
        ]

    def update(self) -> None:
        with self._lock:
            for bar, (name, group) in zip(self._bars, self._groups.items(), strict=True):
                if (step := _steps(group)) == bar.n:
                    continue
                stored = sum(self._schedule.draws_at(lane.step) for lane, _ in group)
                step_size = np.median([lane.step_size[i] for lane, i in group])
                notes = [f"{sum(lane.divergences[i] for lane, i in group)} divergences"]
                notes += [] if np.isnan(step_size) else [f"step size {step_size:.2g}"]
                notes += [f"{format_bytes(stored * self._draw_bytes)} stored"]
                bar.set_description(f"{name} {self._schedule.phase(step)}", refresh=False)
                bar.set_postfix_str(", ".join(notes), refresh=False)
                bar.update(step - bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for bar in self._bars:
            bar.close()


def _steps(group: Sequence[tuple[Lane, int]]) -> int:
    return sum(lane.step for lane, _ in group) // len(group)

"""A lane: chains that advance, and are committed, together."""

import dataclasses
from typing import NamedTuple

import numpy as np

from .._runtime.pacing import Pace
from .._runtime.types import Json, KernelState
from .._store.protocol import Commit
from .advance import Tally
from .program import Program

NOISE_CHECK = "noise_check"
"""In a commit's notes. Releases up to 0.2.0 made no such checks."""


class NoiseCheck(NamedTuple):
    """A lane's next check for rounding noise."""

    step: int | None = 0
    """`None` once it has passed the last."""
    gradients: int | None = None
    """It comes sooner if a chain has taken so many in all."""
    energy: float | None = None
    """Its potential energy at the check before."""


@dataclasses.dataclass(eq=False)
class Lane:
    """A lane's state and step, and what it has counted on the way there."""

    number: int
    state: KernelState | None
    """`None` while a worker has it."""
    step: int
    divergences: np.ndarray
    gradients: np.ndarray
    step_size: np.ndarray
    committed_step: int
    pace: Pace = dataclasses.field(default_factory=Pace)
    check: NoiseCheck = dataclasses.field(default_factory=NoiseCheck)

    @classmethod
    def fresh(cls, number: int, state: KernelState | None, width: int) -> "Lane":
        zeros = np.zeros(width, np.int64)
        return cls(number, state, 0, zeros, zeros, np.full(width, np.nan), committed_step=-1)

    @classmethod
    def restored(cls, number: int, program: Program, commit: Commit) -> "Lane":
        """The lane as it was committed."""
        state, notes = program.restore(commit), commit.notes
        divergences, gradients = np.array(notes["divergences"]), np.array(notes["gradients"])
        step_size = np.full(len(divergences), np.nan)
        step, check = notes["step"], NoiseCheck(**notes.get(NOISE_CHECK, {}))
        return cls(number, state, step, divergences, gradients, step_size, step, check=check)

    @property
    def is_check_due(self) -> bool:
        is_reached = self.check.step is not None and self.step >= self.check.step
        return is_reached or self.gradients_before_check(1) < 1

    def gradients_before_check(self, most: int) -> int:
        """The gradients, up to `most`, that a chain may take before the next check is due."""
        if self.check.gradients is None:
            return most
        return min(most, self.check.gradients - int(self.gradients.max()))

    def take_in(self, notes: Json) -> None:
        """Follow a commit that a worker has made."""
        if notes and notes["step"] >= self.step:
            self.step = self.committed_step = notes["step"]
            self.divergences = np.array(notes["divergences"])
            self.step_size = np.array(notes.get("step_size", [None]), float)

    def record(self, state: KernelState, tally: Tally, seconds: float) -> None:
        """Take in the result of one compiled call."""
        self.pace.learn(tally.step - self.step, seconds, int(tally.gradients.max()))
        self.state, self.step, self.step_size = state, tally.step, tally.step_size
        self.divergences = self.divergences + tally.divergences
        self.gradients = self.gradients + tally.gradients

    def notes(self, total_steps: int) -> Json:
        """What a commit says of the lane."""
        return {
            "step": self.step,
            "done": self.step == total_steps,
            "divergences": self.divergences.tolist(),
            "gradients": self.gradients.tolist(),
            "step_size": _as_json(self.step_size),
            NOISE_CHECK: self.check._asdict(),
        }


def _as_json(values: np.ndarray) -> list[float | None]:
    return [value if np.isfinite(value) else None for value in values.tolist()]

"""A lane: chains that advance, and are committed, together."""

import dataclasses

import numpy as np

from .._collect.pipeline import restore_state
from .._runtime.pacing import Pace
from .._runtime.types import Json, KernelState
from .._store.protocol import Commit
from .advance import Tally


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

    @classmethod
    def fresh(cls, number: int, state: KernelState | None, width: int) -> "Lane":
        zeros = np.zeros(width, np.int64)
        return cls(number, state, 0, zeros, zeros, np.full(width, np.nan), committed_step=-1)

    @classmethod
    def restored(cls, number: int, template: KernelState, commit: Commit) -> "Lane":
        """The lane as it was committed. `template` is any lane's state, for its structure."""
        state = restore_state(template, commit)
        notes = commit.notes
        divergences, gradients = np.array(notes["divergences"]), np.array(notes["gradients"])
        step_size = np.full(len(divergences), np.nan)
        return cls(number, state, notes["step"], divergences, gradients, step_size, notes["step"])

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
            "step_size": [size if np.isfinite(size) else None for size in self.step_size.tolist()],
        }

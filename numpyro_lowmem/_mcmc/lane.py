"""A lane: chains that advance, and are committed, together."""

import dataclasses

import numpy as np

from .._runtime.devices import to_host
from .._runtime.pacing import Pace
from .._runtime.types import Json, KernelState
from .._store.protocol import Commit
from .advance import Tally
from .kernels import statistic
from .program import Program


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
    energy: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0))
    """Each chain's potential energy. It is empty before a step, and if the kernel has none."""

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
        step, energy = notes["step"], _energy(state)
        return cls(number, state, step, divergences, gradients, step_size, step, energy=energy)

    def take_in(self, notes: Json) -> None:
        """Follow a commit that a worker has made."""
        if notes and notes["step"] >= self.step:
            self.step = self.committed_step = notes["step"]
            self.divergences = np.array(notes["divergences"])
            self.step_size = np.array(notes.get("step_size", [None]), float)
            self.energy = np.array(notes.get("energy", []), float)

    def record(self, state: KernelState, tally: Tally, seconds: float) -> None:
        """Take in the result of one compiled call."""
        self.pace.learn(tally.step - self.step, seconds, int(tally.gradients.max()))
        self.energy = _energy(state)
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
            "energy": _as_json(self.energy),
        }


def _energy(state: KernelState) -> np.ndarray:
    energy = statistic(state, "potential_energy")
    return np.empty(0) if energy is None else to_host(energy).astype(float).reshape(-1)


def _as_json(values: np.ndarray) -> list[float | None]:
    return [value if np.isfinite(value) else None for value in values.tolist()]

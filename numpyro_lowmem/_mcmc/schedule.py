"""Which steps of a call are warmup, and which give draws."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Which steps of a call give draws. Steps count from 0 at the start of the call."""

    warmup_steps: int
    first_step: int
    """Draws start here. As in stock, thinning skips its remainder once, before this."""
    thinning: int
    num_draws: int

    @classmethod
    def of(cls, warmup_steps: int, skipped: int, collected: int, thinning: int) -> "Schedule":
        return cls(warmup_steps, skipped + collected % thinning, thinning, collected // thinning)

    @property
    def total_steps(self) -> int:
        return self.step_after(self.num_draws)

    def draws_at(self, step: int) -> int:
        """The draws that exist after `step` steps."""
        return max(step - self.first_step, 0) // self.thinning

    def step_after(self, draws: int) -> int:
        """The step at which `draws` draws exist."""
        return self.first_step + draws * self.thinning

    def phase(self, step: int) -> str:
        """The phase of the step that led to `step`."""
        return "warmup" if self.warmup_steps and step <= self.warmup_steps else "sample"

"""The outcome of comparing a call with a stored one."""

import dataclasses

from .._runtime.messages import joined


@dataclasses.dataclass(kw_only=True)
class Verdict:
    """Whether two calls are the same, and how sure that is."""

    faults: list[str] = dataclasses.field(default_factory=list)
    """How the calls differ. They are the same if there is none."""
    drift: list[str] = dataclasses.field(default_factory=list)
    """How their surroundings differ, which may change the last bits of the results."""
    unchecked: list[str] = dataclasses.field(default_factory=list)
    """What may have changed unseen."""
    is_proven: bool = False
    """Whether the dataflow has shown the user's functions to be the same."""

    @property
    def caveat(self) -> str:
        return f"Not checked: {joined(self.unchecked)}." if self.unchecked else ""

    @property
    def drift_warning(self) -> str:
        checked = self.caveat or "The traced programs were checked, and are the same."
        return (
            f"Resuming in other surroundings ({'; '.join(self.drift)}), so the results may not be "
            f"bit-identical to those of an unbroken run. {checked}"
        )

"""A run's model and data, kept for what is computed from them later."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from .._predict.likelihood import trace_likelihood
from .._predict.samples import Guard, Samples
from .._predict.tracing import Traced
from .._runtime import digest
from .._runtime.model_probe import deterministic_values


@dataclasses.dataclass
class ModelCall:
    """The data belongs to the user, who may change it, or rebind a global, after the run.

    So recomputed sites are traced at once with their own copy, and anything else checks first.
    """

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def __post_init__(self) -> None:
        self.data = digest.data_digests((self.args, self.kwargs))
        self._witness = self._describe()
        self._deterministic: Traced | None = None

    def changes(self) -> list[str]:
        """The arrays and arguments that are no longer what they were in the run."""
        now = self._describe()
        return [name for name, was in self._witness.items() if now.get(name) != was]

    def require_unchanged(self) -> None:
        if changed := self.changes():
            raise ValueError(
                f"The model's data has changed since the run ({', '.join(changed[:5])}), so what "
                "is computed from it would not be the run's. Restore it, or give the original to "
                "open_run(path, model=..., model_args=...)."
            )

    def trace_deterministic(self, samples: Samples) -> Traced:
        """The deterministic sites as a function of the latents. It is traced only once."""
        if self._deterministic is None:
            self.require_unchanged()
            self._deterministic = Traced.of(
                lambda row: deterministic_values(
                    self.model, samples.of_row(row), self.args, self.kwargs
                ),
                {name: rows.row for name, rows in samples.rows().items()},
            ).with_own_constants()
        return self._deterministic

    def trace_likelihood(self, samples: Samples) -> Traced:
        self.require_unchanged()
        guard = Guard(self.model, samples, redraw=None)
        return trace_likelihood(guard, samples, self.args, self.kwargs).with_own_constants()

    def _describe(self) -> dict[str, str]:
        return {
            **digest.closed_over(self.model),
            **digest.describe(self.args, "args"),
            **digest.describe(self.kwargs, "kwargs"),
        }

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_deterministic": None}

"""What a fit returns, and bringing it to the host."""

import dataclasses
from typing import Any

import jax

from .._pickles import stable
from .._runtime.devices import as_host_array, is_key, to_host


@stable
@dataclasses.dataclass(frozen=True, eq=False)
class FitResult:
    """What `LowMemSVI.fit` returns."""

    params: dict[str, Any]
    """The best params with `keep_best`, and otherwise the last."""
    state: Any
    """The last good `SVIState`."""
    losses: jax.Array
    """One for each step that was taken."""
    best_step: int
    """How many steps had been taken when the smoothed loss was lowest."""
    stopped: str | None
    """Why the fit ended early: `"callback"`, `"patience"`, `"non-finite"` or `"batches"`."""
    _categories: tuple[tuple[str, tuple[str, ...]], ...] = dataclasses.field(default=(), repr=False)

    @property
    def categories(self) -> dict[str, list[str]]:
        """For each column that the model got as codes, their labels in order."""
        return {name: list(labels) for name, labels in self._categories}


jax.tree_util.register_dataclass(
    FitResult, ["params", "state", "losses"], ["best_step", "stopped", "_categories"]
)


def on_host(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    values = as_host_array(to_host(leaf))
    if not is_key(leaf):
        return values
    with jax.default_device(values.device if isinstance(values, jax.Array) else None):
        return jax.random.wrap_key_data(values, impl=jax.random.key_impl(leaf))

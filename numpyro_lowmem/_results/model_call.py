"""A run's model and data, kept for what is computed from them later."""

import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arrays.origin import Origin
from .._chunked.model import as_given
from .._job.surroundings import in_force
from .._map.function import DrawFunction
from .._map.guard import Guard
from .._map.likelihood import trace_marginal_likelihood
from .._map.samples import Samples
from .._map.sizes import SizeCheck
from .._pickles import stable
from .._runtime.devices import move_to
from .._runtime.options import Options
from .._runtime.precision import full_products
from .._runtime.types import Arguments, Device, Model
from .._tracing import digests
from .._tracing.census import Census
from .._tracing.models import deterministic_values
from .._tracing.traced import Traced

# By the identity of `data`: a run's `Origin` holds that very list, and nothing else of the call.
_alive: "weakref.WeakValueDictionary[int, ModelCall]" = weakref.WeakValueDictionary()


@stable
@dataclasses.dataclass
class ModelCall:
    """A run's model with its arguments.

    The data belongs to the user, who may change it, or rebind a global, after the run. So
    recomputed sites are traced at once with their own copy, and anything else checks first.
    """

    model: Model
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    device: Device | None = None
    """Where to compute, unless an option says otherwise by then."""

    def __post_init__(self) -> None:
        self.data = digests.data_digests((self.args, self.kwargs))
        self._witness = self._describe()
        self._deterministic: DrawFunction | None = None
        _alive[id(self.data)] = self

    @staticmethod
    def behind(origin: Origin | None) -> "ModelCall | None":
        """Return the call that made some draws, if their `MCMC` or `Run` still holds it."""
        return None if origin is None else _alive.get(id(origin.data))

    @staticmethod
    def of_model(model: Model) -> "list[ModelCall]":
        """Return the calls of this model that an `MCMC` or a `Run` still holds."""
        return [call for call in list(_alive.values()) if as_given(call.model) == as_given(model)]

    def has_computed(self, draw: Mapping[str, Any]) -> list[str]:
        """Return the deterministic sites of a draw that are what this call makes of its latents."""

        def compute(draw: Mapping[str, Any]) -> dict[str, Any]:
            sites = deterministic_values(self.model, draw, self.arguments).items()
            return {n: x for n, x in sites if n in draw and np.shape(x) == np.shape(draw[n])}

        try:
            with full_products():
                traced = Traced.of(compute, draw)
        except (TypeError, ValueError, IndexError):  # the draw has other sizes than this call
            return []
        own = traced(draw)
        return [name for name, x in own.items() if _is_close(np.asarray(draw[name]), np.asarray(x))]

    @property
    def arguments(self) -> Arguments:
        return Arguments(self.args, dict(self.kwargs))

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

    def trace_deterministic(self, samples: Samples) -> DrawFunction:
        """The deterministic sites as a function of the latents. It is traced only once."""
        if self._deterministic is None:
            self.require_unchanged()
            with in_force(Options(device=self.device)) as device, full_products():
                call, model = move_to(self.arguments, device), SizeCheck(self.model, samples.shapes)
                is_wide = samples.origin is not None and samples.origin.in_float64
                traced = samples.trace(lambda z: deterministic_values(model, z, call), is_wide)
                self._deterministic = traced.with_own_constants()
        elif Census(*(stage.jaxpr for stage in self._deterministic.stages)).streamed:
            self.require_unchanged()  # there is no copy of those
        return self._deterministic

    def trace_likelihood(self, samples: Samples) -> DrawFunction:
        self.require_unchanged()
        guard = Guard(self.model, samples, redraw=None)
        with in_force(Options(device=self.device)) as device:
            call = move_to(self.arguments, device)
            return trace_marginal_likelihood(guard, samples, call).with_own_constants()

    def _describe(self) -> dict[str, str]:
        return {
            **digests.closed_over(self.model),
            **digests.describe(self.args, "args"),
            **digests.describe(self.kwargs, "kwargs"),
        }

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_deterministic": None, "device": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _alive[id(self.data)] = self


def _is_close(stored: np.ndarray, own: np.ndarray) -> bool:
    """Up to rounding, which in a sum is that of its largest term."""
    largest = float(np.abs(own).max(initial=0, where=np.isfinite(own)))
    return bool(np.allclose(stored, own, 0, 1e-5 * largest, equal_nan=True))

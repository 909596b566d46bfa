"""The private parts of NumPyro's automatic guides that following a support needs."""

from collections.abc import Callable
from typing import Any

from numpyro.infer.autoguide import AutoGuide

from .._runtime.types import Arguments
from .._upstream import attribute


class SetUpHooks(AutoGuide):
    """Tells a subclass when its guide has set itself up, and lets it finish what it constrains."""

    def _on_set_up(self) -> None:
        raise NotImplementedError

    def _on_constrained(self, values: dict[str, Any], params: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _setup_prototype(self, /, *args: Any, **kwargs: Any) -> None:
        attribute(super(), "_setup_prototype")(*args, **kwargs)
        self._on_set_up()

    def _unpack_and_constrain(self, latent_sample: Any, params: Any) -> dict[str, Any]:
        values = attribute(super(), "_unpack_and_constrain")(latent_sample, params)
        return self._on_constrained(values, params)


def set_up_guide(guide: Any, call: Arguments) -> None:
    """Have an automatic guide trace its model, unless it has."""
    if guide.prototype_trace is None:
        attribute(guide, "_setup_prototype")(*call.args, **call.kwargs)


def is_set_up(guide: Any) -> bool:
    """Whether NumPyro's own code has traced the model for an automatic guide."""
    return hasattr(guide, "_potential_fn") and guide.prototype_trace is not None


def first_call(guide: Any) -> Arguments:
    """The arguments with which an automatic guide set itself up."""
    return Arguments(*attribute(attribute(guide, "_potential_fn"), "args")[-2:])


def constrain_draws_by(guide: Any, function: Callable[..., Any]) -> None:
    """Replace the function with which `sample_posterior` and its kin constrain one draw."""
    attribute(guide, "_postprocess_fn")
    guide._postprocess_fn = function


def start_guide_at(guide: Any, values: dict[str, Any]) -> None:
    """Replace some initial values of an `AutoDelta`."""
    guide._init_locs = attribute(guide, "_init_locs") | values

"""Keeping the latents in the model's order, where an automatic guide sets itself up in a trace.

NumPyro's traced search for a start gives them sorted by name. A guide lays its params out in the
order that it gets, so they would then mean other latents than in any guide that was set up eagerly.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from .. import _upstream
from .._runtime.patches import ScopedPatch

_is_on = contextvars.ContextVar("in_models_order", default=False)
_patch = ScopedPatch(lambda: _upstream.wrapping_guides_start(_reordering))


@contextlib.contextmanager
def in_models_order() -> Iterator[None]:
    """Enter it before a trace that stands for an eager call. Under a `jit`, stock sorts too."""
    token = _is_on.set(_is_on.get() or not _upstream.is_tracing())
    try:
        with _patch.applied():
            yield
    finally:
        _is_on.reset(token)


def _reordering(usual: Callable[..., Any]) -> Callable[..., Any]:
    def initialize(*args: Any, **kwargs: Any) -> Any:
        found = usual(*args, **kwargs)
        if not _is_on.get():
            return found
        start = found.param_info
        z = {name: start.z[name] for name in found.model_trace if name in start.z}
        return found._replace(param_info=start._replace(z=z))

    return initialize

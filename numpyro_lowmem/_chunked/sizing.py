"""How many rows a chunk has, if the user does not say."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping

from .._runtime.hardware import is_accelerator
from .._runtime.sizes import KiB, MiB
from .plan import Plan

# The largest value in a chunk. On a CPU a few of them fit the cache of one core, and on an
# accelerator each operation has enough to do.
_CPU_BYTES, _ACCELERATOR_BYTES = 512 * KiB, 64 * MiB

_keep: contextvars.ContextVar[Callable[[str, int], int]] = contextvars.ContextVar("chunk sizes")


def default_size(plan: Plan) -> int:
    """It follows from the shapes and the kind of device alone, so that a run can be repeated."""
    # Each chunk adds to the gradient of every shared array, which should not be most of its work.
    nbytes = max(_ACCELERATOR_BYTES if is_accelerator(None) else _CPU_BYTES, 2 * plan.shared_bytes)
    size = 1 << max((nbytes // plan.row_bytes).bit_length() - 1, 1)
    return _keep.get(lambda _, size: size)(_name(plan), size)


@contextlib.contextmanager
def keeping(stored: Callable[[], Mapping[str, int]]) -> Iterator[dict[str, int]]:
    """Have models take the default sizes of a stored run. It yields the sizes that they take."""
    taken: dict[str, int] = {}
    token = _keep.set(lambda name, size: taken.setdefault(name, stored().get(name, size)))
    try:
        yield taken
    finally:
        _keep.reset(token)


def _name(plan: Plan) -> str:
    """What tells a model from its guide."""
    return ", ".join(sorted(str(name) for _, name in plan.sites))

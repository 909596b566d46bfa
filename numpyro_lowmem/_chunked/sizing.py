"""How many rows a chunk has."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping

from .._runtime.hardware import is_accelerator
from .._runtime.sizes import KiB, MiB
from .plan import FEW, Plan

# The largest value in a chunk. On a CPU a few of them fit the cache of one core, and on an
# accelerator each operation has enough to do.
_CPU_BYTES, _ACCELERATOR_BYTES = 512 * KiB, 64 * MiB

_keep: contextvars.ContextVar[Callable[[str, int, bool], int]] = contextvars.ContextVar("sizes")
_taken: contextvars.ContextVar[dict[str, int]] = contextvars.ContextVar("taken_sizes")


def chunk_size(plan: Plan, given: int | None) -> int:
    size = _default_size(plan) if given is None else max(given, FEW)
    keep = _keep.get(None)
    return size if keep is None else keep(_name(plan), size, given is None)


def _default_size(plan: Plan) -> int:
    """It follows from the shapes and the kind of device alone, so that a run can be repeated."""
    # Each chunk adds to the gradient of every shared array, which should not be most of its work.
    nbytes = max(_ACCELERATOR_BYTES if is_accelerator(None) else _CPU_BYTES, 2 * plan.shared_bytes)
    return 1 << max((nbytes // plan.row_bytes).bit_length() - 1, 1)


@contextlib.contextmanager
def keeping(stored: Callable[[], Mapping[str, int]]) -> Iterator[dict[str, int]]:
    """Have models without a size take those of a stored run. It yields the sizes that all take."""
    taken: dict[str, int] = {}

    def keep(name: str, size: int, is_default: bool) -> int:
        kept = taken.setdefault(name, stored().get(name, size) if is_default else size)
        return kept if is_default else size

    tokens = _keep.set(keep), _taken.set(taken)
    try:
        yield taken
    finally:
        _keep.reset(tokens[0])
        _taken.reset(tokens[1])


def taken_sizes() -> Mapping[str, int]:
    """The sizes that the models have taken so far, within `keeping`."""
    return _taken.get({})


def _name(plan: Plan) -> str:
    """What tells a model from its guide."""
    return ", ".join(sorted(str(name) for _, name in plan.sites))

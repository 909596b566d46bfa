"""An optimiser that keeps almost nothing for the low-rank factor."""

import bisect
import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from .._pickles import stable
from .._runtime.budget import checks_memory
from .._runtime.devices import free_bytes, is_accelerator
from .._runtime.forecast import DoesNotFit
from .._runtime.messages import warn
from .._runtime.options import MiB, current_options, format_bytes
from .._runtime.types import Device


@stable
def factored_adam(
    step_size: float | Callable[[Any], Any], b1: float = 0.9, b2: float = 0.999
) -> Any:
    """Adam, except for the factors of low-rank guides, which get Adafactor's scaling.

    For each parameter named `*_cov_factor` it keeps D + rank numbers in place of Adam's
    2·D·rank: no momentum, and second moments that are a product of row and column averages.

    :param step_size: a number or an optax schedule.
    :param b1: the decay of Adam's momentum, for the other parameters.
    :param b2: the decay of their second moments.
    :return: an optax optimiser, for `LowMemSVI` or stock `SVI`.
    """
    import optax

    # `optax.adafactor` would leave a thin factor unfactored, and would scale steps by the
    # factor's own size, which starts at zero.
    scalings = {
        "factor": optax.scale_by_factored_rms(min_dim_size_to_factor=2),
        "other": optax.scale_by_adam(b1, b2),
    }
    return optax.chain(optax.partition(scalings, _labels), optax.scale_by_learning_rate(step_size))


@stable
def _labels(params: dict[str, Any]) -> dict[str, str]:
    return {name: "factor" if name.endswith("_cov_factor") else "other" for name in params}


DEFAULT_FACTOR_BYTES = 256 * MiB
# Arrays of length D that a step holds: the loc and the scale, their optimiser's state, the draw,
# and the gradients on their way.
VECTORS = 32
# The factor, Adam's two moments and a gradient.
USUAL_FACTORS = 4
# Arrays of rank × rank: the capacitance matrix, its factorisation and their gradients.
_SQUARES = 8
# Free memory changes from one moment to the next, and compiling takes some.
_ADVISED_SHARE = 0.9

_factors: ContextVar[float | None] = ContextVar("numpyro_lowmem_factors", default=USUAL_FACTORS)


@contextlib.contextmanager
def holding_factors(count: float | None) -> Iterator[None]:
    """Tell a guide that is being set up how many arrays of its factor's size will be held.

    With `None` it is only being traced, and refuses no rank.
    """
    token = _factors.set(count)
    try:
        yield
    finally:
        _factors.reset(token)


def fit_bytes(dim: int, rank: int, itemsize: int, factors: float) -> int:
    return int(itemsize * (dim * (factors * rank + VECTORS) + _SQUARES * rank**2))


def largest_rank(dim: int, nbytes: int, itemsize: int, factors: float) -> int:
    candidates = range(1, int(max(nbytes, 0) ** 0.5) + 1)
    return bisect.bisect(candidates, nbytes, key=lambda r: fit_bytes(dim, r, itemsize, factors))


class Room(NamedTuple):
    """The memory that a fit may take, and where that limit comes from."""

    nbytes: int
    advised_bytes: int
    """What a suggested rank may take."""
    words: str

    @classmethod
    def free_on(cls, device: Device | None) -> "Room":
        free = free_bytes(device)
        return cls(free, int(_ADVISED_SHARE * free), f"{format_bytes(free)} is free")

    @classmethod
    def on(cls, device: Device | None = None) -> "Room":
        """The free memory, or on the host a budget that is less."""
        free, budget = cls.free_on(device), current_options().memory_budget
        if budget is None or budget > free.nbytes or is_accelerator(device):
            return free
        words = f"memory_budget is {format_bytes(budget)}"
        return cls(budget, min(budget, free.advised_bytes), words)


def default_rank(dim: int, itemsize: int) -> int:
    """Stock's √D, capped by a size that is the same on every machine."""
    stock = round(dim**0.5)
    rank = max(min(stock, DEFAULT_FACTOR_BYTES // (dim * itemsize)), 1)
    if rank < stock:
        theirs, ours = (format_bytes(dim * r * itemsize) for r in (stock, rank))
        warn(
            f"For {dim:,} latents NumPyro's default rank is {stock}, whose factor takes {theirs}, "
            f"and fitting holds several. Using rank {rank} ({ours}). To choose, pass rank=; "
            f"AutoLowRank.rank_for({dim}, memory_budget) gives the largest that fits."
        )
    return rank


def require_room(dim: int, rank: int, itemsize: int) -> None:
    """Refuse a rank before anything of its size is allocated."""
    if (factors := _factors.get()) is None or not checks_memory():
        return
    room, needed = Room.on(), fit_bytes(dim, rank, itemsize, factors)
    if needed > max(room.nbytes, MiB):
        most = largest_rank(dim, room.advised_bytes, itemsize, factors)
        remedy = f"The largest rank that would fit is {most}" if most else "No rank would fit"
        raise DoesNotFit.saying(
            needed,
            None,
            f"Fitting rank {rank} over {dim:,} latents needs {format_bytes(needed)}, with "
            f"{factors:g} arrays of {format_bytes(dim * rank * itemsize)}, and {room.words}. "
            f"{remedy}. LowMemSVI with factored_adam needs the least.",
        )

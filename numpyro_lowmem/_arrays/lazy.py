"""NumPy's operations as lazy sources. Each gives `None` where its result would not be draws."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._runtime.devices import to_host
from .expressions import Elementwise, Product, weighted_draws
from .indexing import spelled_out
from .tiles import MemorySource, Source
from .views import Pick, Picked, one_chain


class Lazy(NamedTuple):
    """A source, and whether the user sees its chain axis and its draw axis as one."""

    source: Source
    merged: bool

    @property
    def shape(self) -> tuple[int, ...]:
        chains, draws, *event = self.source.shape
        return (chains * draws, *event) if self.merged else self.source.shape

    @property
    def front(self) -> tuple[int, ...]:
        """The axes that run over draws."""
        return self.shape[: 1 if self.merged else 2]


def elementwise(
    function: Callable[..., Any], operands: Sequence[Any], load: Callable[[Lazy], np.ndarray]
) -> Lazy | None:
    """`load` is for draws that broadcasting does not line up with the result's draws."""
    operands = [x if isinstance(x, Lazy) or _is_number(x) else _copied(x) for x in operands]
    if any(x is None for x in operands):
        return None
    shape = np.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands))

    def lines_up(x: Any) -> bool:
        return (
            isinstance(x, Lazy) and len(x.shape) == len(shape) and x.front == shape[: len(x.front)]
        )

    if (first := next(filter(lines_up, operands), None)) is None:
        return None
    is_kept = [lines_up(x) and x.merged == first.merged for x in operands]
    splits = {x.source.shape[:2] for x, kept in zip(operands, is_kept, strict=True) if kept}
    front = first.source.shape[:2] if len(splits) == 1 else (1, shape[0])

    def as_source(x: Any, kept: bool) -> Any:
        if kept:
            return x.source if len(splits) == 1 else one_chain(x.source)
        if _is_number(x):
            return x
        values = load(x) if isinstance(x, Lazy) else x
        own = (1,) * (len(shape) - values.ndim) + values.shape
        if first.merged:
            own = (*((1, 1) if own[0] == 1 else front), *own[1:])
        return MemorySource(values.reshape(own))

    return Lazy(Elementwise.of(function, list(map(as_source, operands, is_kept))), first.merged)


def product(left: Any, right: Any, tile_bytes: int) -> Lazy | np.ndarray | None:
    """`left @ right`, of which one is lazy. A sum over the draws themselves is done at once."""
    if isinstance(left, Lazy) and isinstance(right, Lazy):
        return None
    draws, other = (left, right) if isinstance(left, Lazy) else (right, left)
    if (matrix := _copied(other)) is None or matrix.ndim not in (1, 2):
        return None
    from_end, rows = (1, matrix) if draws is left else (2, matrix.T)
    if len(draws.shape) < from_end:
        return None
    if len(rows) != draws.shape[-from_end]:
        shapes = (draws.shape, matrix.shape)[:: 1 if draws is left else -1]
        raise ValueError(f"matmul: the shapes {shapes[0]} and {shapes[1]} do not match.")
    if (axis := len(draws.source.shape) - from_end) >= 2:
        return Lazy(Product(draws.source, rows, axis, tile_bytes), draws.merged)
    return (
        weighted_draws(matrix, draws.source, tile_bytes)
        if draws is right and draws.merged
        else None
    )


def indexed(draws: Lazy, index: Any) -> Lazy | None:
    """Slices, integers, new axes and one list or mask, if the result keeps a draw axis in front."""
    picks: list[Pick] | None = spelled_out(index, draws.shape)
    if picks is None or any(pick is None for pick in picks[: len(draws.front)]):
        return None
    if isinstance(picks[len(draws.front) - 1], int):
        return None
    source, merged = draws
    if merged and isinstance(picks[0], range) and picks[0] == range(draws.shape[0]):
        picks[:1] = map(range, source.shape[:2])
    elif merged:
        source, picks = one_chain(source), [range(1), *picks]
    elif isinstance(chain := picks[0], int):
        picks[0], merged = range(chain, chain + 1), True
    return Lazy(Picked(source, picks), merged)


def _is_number(value: Any) -> bool:
    """These stay as they are, since NumPy gives Python's numbers the type of the other operand."""
    return isinstance(value, int | float | complex | np.number | np.bool_)


def _copied(value: Any) -> np.ndarray | None:
    """A copy, so that a later change does not reach the expression. `None` if it is no numbers."""
    if isinstance(value, np.ma.MaskedArray):
        return None
    values = np.array(to_host(value))
    return None if values.dtype.kind in "OSUMm" else values

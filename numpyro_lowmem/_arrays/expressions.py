"""Sources whose values are arithmetic on other sources, done a small tile at a time."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._pickles import stable
from .._runtime.devices import aligned_empty, to_host
from .._runtime.options import MiB
from .sources import (
    MemorySource,
    Pick,
    Picked,
    Region,
    Source,
    by_element,
    extent,
    one_chain,
    read_ahead,
    spelled_out,
    tile_shape,
    tiles,
    within,
)

# The temporaries of one tile. Smaller tiles lose more to the store's requests than they gain.
_TILE_BYTES = 16 * MiB
_LEAST_COLUMNS = 1024


@stable
@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One operation of an expression. Each operand is another step, or a number."""

    function: Callable[..., Any] | None
    """`None` reads `source`."""
    operands: tuple[Any, ...]
    dtype: np.dtype
    source: Source | None = None


# One step for each source, by its id, so that an expression reads it once however often it is used.
_reads: weakref.WeakValueDictionary[int, Step] = weakref.WeakValueDictionary()


@stable
class Elementwise:
    """The last of some steps. Their sources have its number of axes, and are broadcast.

    The steps are a flat list, so one that is used twice is computed once, and no loop that builds
    an expression is too long.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = tuple(steps)
        sources = self.inputs
        self.shape: tuple[int, ...] = np.broadcast_shapes(*(source.shape for source in sources))
        self.chunks: tuple[int, ...] = tuple(
            map(max, zip(*(s.chunks for s in sources), strict=True))
        )
        self.dtype: np.dtype = steps[-1].dtype

    @classmethod
    def of(cls, function: Callable[..., Any], operands: Sequence[Any]) -> "Elementwise":
        """`operands` are sources and numbers. Types that do not suit `function` raise here."""
        steps: dict[Step, None] = {}
        arguments = []
        for operand in operands:
            if isinstance(operand, Elementwise):
                steps |= dict.fromkeys(operand.steps)
                operand = operand.steps[-1]
            elif hasattr(operand, "read"):
                operand = _reads.setdefault(id(operand), Step(None, (), operand.dtype, operand))
                steps[operand] = None
            arguments.append(operand)
        result = function(*(np.empty(0, x.dtype) if isinstance(x, Step) else x for x in arguments))
        return cls([*steps, Step(function, tuple(arguments), result.dtype)])

    @property
    def inputs(self) -> Sequence[Source]:
        return [step.source for step in self.steps if step.source is not None]

    def read(self, selection: Region) -> np.ndarray:
        last_uses = {x: step for step in self.steps for x in step.operands if isinstance(x, Step)}
        spent: dict[Step, list[Step]] = {step: [] for step in self.steps}
        for operand, step in last_uses.items():
            spent[step].append(operand)
        alive = most = 0
        for step in self.steps:
            most = max(most, alive := alive + step.dtype.itemsize)
            alive -= sum(operand.dtype.itemsize for operand in spent[step])
        shape = extent(selection)
        parts = list(_tiles(shape, self.chunks, most, _TILE_BYTES))
        if len(parts) == 1:
            return self._compute(selection, spent)
        out = aligned_empty(shape, self.dtype)
        for part in parts:
            out[part] = self._compute(within(selection, part), spent)
        return out

    def by_element(self) -> Source:
        new: dict[Step, Step] = {}
        for step in self.steps:
            operands = tuple(new[x] if isinstance(x, Step) else x for x in step.operands)
            source = None if step.source is None else by_element(step.source)
            new[step] = Step(step.function, operands, step.dtype, source)
        return Elementwise(list(new.values()))

    def _compute(self, selection: Region, spent: dict[Step, list[Step]]) -> np.ndarray:
        values: dict[Step, np.ndarray] = {}
        for step in self.steps:
            if step.source is not None:
                axes = zip(selection, step.source.shape, strict=True)
                own = tuple(slice(0, 1) if size == 1 else part for part, size in axes)
                values[step] = step.source.read(own)
            elif step.function is not None:
                values[step] = step.function(
                    *(values[x] if isinstance(x, Step) else x for x in step.operands)
                )
            for operand in spent[step]:
                del values[operand]
        return values[self.steps[-1]]


@stable
class Product:
    """An axis of each draw, times a vector or a matrix. The matrix's columns take its place."""

    def __init__(self, source: Source, matrix: np.ndarray, axis: int, tile_bytes: int) -> None:
        self._tile_bytes = tile_bytes
        self._source, self._matrix, self._axis = source, matrix, axis
        self.shape: tuple[int, ...] = self._with(source.shape, matrix.shape[1:])
        # Each read of some columns reads the whole axis, so they come at least that many at once.
        columns = [max(min(n, max(len(matrix), _LEAST_COLUMNS)), 1) for n in matrix.shape[1:]]
        self.chunks: tuple[int, ...] = self._with(source.chunks, columns)
        self.dtype: np.dtype = (np.empty(0, source.dtype) @ np.empty(0, matrix.dtype)).dtype

    @property
    def inputs(self) -> Sequence[Source]:
        return [self._source]

    def read(self, selection: Region) -> np.ndarray:
        axis, width = self._axis, self._matrix.ndim - 1
        columns = selection[axis : axis + width]
        inputs = (*selection[:axis], slice(0, len(self._matrix)), *selection[axis + width :])
        out = np.zeros(extent(selection), self.dtype)
        each = self._source.dtype.itemsize + self.dtype.itemsize
        parts = list(_tiles(extent(inputs), self._source.chunks, each, self._tile_bytes))
        reads = read_ahead(self._source, (within(inputs, part) for part in parts))
        for part, values in zip(parts, reads, strict=True):
            matrix = self._matrix[(part[axis], *columns)]
            out[self._with(part, [slice(None)] * width)] += _times(values, matrix, axis)
        return out

    def by_element(self) -> Source:
        return Product(by_element(self._source), self._matrix, self._axis, self._tile_bytes)

    def _with(self, axes: Sequence[Any], columns: Sequence[Any]) -> tuple[Any, ...]:
        return (*axes[: self._axis], *columns, *axes[self._axis + 1 :])


def weighted_draws(weights: np.ndarray, source: Source, tile_bytes: int) -> np.ndarray:
    """`weights @ draws`, over all chains, where each draw is a vector."""
    by_chain = weights.reshape(*weights.shape[:-1], *source.shape[:2])
    dtype = (np.empty(0, weights.dtype) @ np.empty(0, source.dtype)).dtype
    wide = np.promote_types(dtype, np.float64) if dtype.kind in "fc" else dtype
    out = np.zeros((*weights.shape[:-1], source.shape[2]), wide)
    for part in _tiles(
        source.shape, source.chunks, source.dtype.itemsize + dtype.itemsize, tile_bytes
    ):
        out[..., part[2]] += np.tensordot(by_chain[..., part[0], part[1]], source.read(part))
    return out.astype(dtype, copy=False)


@stable
def cast(values: np.ndarray, dtype: Any, casting: Any) -> np.ndarray:
    return values.astype(dtype, casting=casting)


@stable
def one_output(ufunc: np.ufunc, number: int, *operands: Any, **options: Any) -> np.ndarray:
    return ufunc(*operands, **options)[number]


def _times(values: np.ndarray, matrix: np.ndarray, axis: int) -> np.ndarray:
    if matrix.ndim == 2:
        return np.moveaxis(np.tensordot(values, matrix, (axis, 0)), -1, axis)
    # `@` would wake the threads of BLAS, which then spin on the cores that are reading. `vecdot`
    # conjugates its first operand.
    return np.vecdot(
        matrix.conj() if matrix.dtype.kind == "c" else matrix, np.moveaxis(values, axis, -1)
    )


def _tiles(
    shape: Sequence[int], chunks: Sequence[int], bytes_per_value: int, tile_bytes: int
) -> Iterator[tuple[slice, ...]]:
    most = max(min(tile_bytes, _TILE_BYTES) // bytes_per_value, math.prod(map(min, chunks, shape)))
    return tiles(shape, tile_shape(shape, chunks, most))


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

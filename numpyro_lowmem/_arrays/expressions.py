"""Lazy arithmetic: sources that compute their values from other sources, a tile at a time.

The functions `elementwise`, `product` and `indexed` build expressions. Each returns `None` for an
operation that cannot be lazy, and the caller then loads the operands.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from .._pickles import stable
from .._runtime.devices import aligned_empty
from .._runtime.options import MiB
from .sources import (
    MemorySource,
    Picked,
    Region,
    Source,
    by_element,
    expand_index,
    iter_tiles,
    nbytes_of,
    one_chain,
    read_ahead,
    region_shape,
    within,
)

# The temporaries of one tile. Smaller tiles lose more to the store's requests than they gain.
_TILE_BYTES = 16 * MiB
_MIN_COLUMNS = 1024
# The limits of `is_too_costly`.
_MAX_STEPS, _MAX_DEPTH, _MAX_REPETITION = 100, 32, 8

T = TypeVar("T")
Number = int | float | complex | np.number | np.bool_
Function = Callable[..., np.ndarray]

# One step for each source, by its id, so that an expression reads it once however often it is used.
_read_steps: "weakref.WeakValueDictionary[int, Step]" = weakref.WeakValueDictionary()


@stable
@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One operation of an expression. Each operand is another step, or a number."""

    function: Function | None
    """`None` for a step that reads `source`."""
    operands: "tuple[Step | Number, ...]"
    dtype: np.dtype
    source: Source | None = None
    errstate: dict[str, Any] | None = None
    """NumPy's handling of floating-point errors at the time that the step was written."""


@stable
class Elementwise:
    """An elementwise expression, whose value is its last step's. Its sources are broadcast.

    The steps are a flat list, so a step that is used twice is computed once, and a long loop
    causes no recursion.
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
    def of(cls, function: Function, operands: Sequence[Source | Number]) -> "Elementwise":
        """Apply a function to sources and numbers. Unsuitable dtypes raise here, not on reading."""
        steps: dict[Step, None] = {}
        arguments: list[Step | Number] = []
        for operand in operands:
            if isinstance(operand, Number):
                arguments.append(operand)
            elif isinstance(operand, Elementwise):
                steps |= dict.fromkeys(operand.steps)
                arguments.append(operand.steps[-1])
            else:
                read = _read_steps.setdefault(id(operand), Step(None, (), operand.dtype, operand))
                steps[read] = None
                arguments.append(read)
        result = function(*(np.empty(0, x.dtype) if isinstance(x, Step) else x for x in arguments))
        return cls([*steps, Step(function, tuple(arguments), result.dtype, None, {**np.geterr()})])

    @property
    def inputs(self) -> Sequence[Source]:
        return [step.source for step in self.steps if step.source is not None]

    def read(self, selection: Region) -> np.ndarray:
        last_uses = {x: step for step in self.steps for x in step.operands if isinstance(x, Step)}
        freed_after: dict[Step, list[Step]] = {step: [] for step in self.steps}
        for operand, step in last_uses.items():
            freed_after[step].append(operand)
        live_bytes = peak_bytes = 0
        for step in self.steps:
            peak_bytes = max(peak_bytes, live_bytes := live_bytes + step.dtype.itemsize)
            live_bytes -= sum(operand.dtype.itemsize for operand in freed_after[step])
        shape = region_shape(selection)
        parts = list(_tiles(shape, self.chunks, peak_bytes, _TILE_BYTES))
        if len(parts) == 1:
            return self._compute(selection, freed_after)
        out = aligned_empty(shape, self.dtype)
        for part in parts:
            out[part] = self._compute(within(selection, part), freed_after)
        return out

    def by_element(self) -> Source:
        new: dict[Step, Step] = {}
        for step in self.steps:
            operands = tuple(new[x] if isinstance(x, Step) else x for x in step.operands)
            source = None if step.source is None else by_element(step.source)
            new[step] = dataclasses.replace(step, operands=operands, source=source)
        return Elementwise(list(new.values()))

    def _compute(self, selection: Region, freed_after: dict[Step, list[Step]]) -> np.ndarray:
        values: dict[Step, np.ndarray] = {}
        for step in self.steps:
            if step.source is not None:
                axes = zip(selection, step.source.shape, strict=True)
                own = tuple(slice(0, 1) if size == 1 else part for part, size in axes)
                values[step] = step.source.read(own)
            elif step.function is not None:
                with np.errstate(**step.errstate or {}):
                    values[step] = step.function(
                        *(values[x] if isinstance(x, Step) else x for x in step.operands)
                    )
            for operand in freed_after[step]:
                del values[operand]
        return values[self.steps[-1]]


@stable
class Product:
    """The product of one axis of each draw with a vector, or a matrix whose columns replace it."""

    def __init__(self, source: Source, matrix: np.ndarray, axis: int, tile_bytes: int) -> None:
        self._tile_bytes = tile_bytes
        self._source, self._matrix, self._axis = source, matrix, axis
        self.shape: tuple[int, ...] = self._replace_axis(source.shape, matrix.shape[1:])
        # Each read of some columns reads the whole axis, so they come at least that many at once.
        columns = [max(min(n, max(len(matrix), _MIN_COLUMNS)), 1) for n in matrix.shape[1:]]
        self.chunks: tuple[int, ...] = self._replace_axis(source.chunks, columns)
        self.dtype: np.dtype = (np.empty(0, source.dtype) @ np.empty(0, matrix.dtype)).dtype

    @property
    def inputs(self) -> Sequence[Source]:
        return [self._source]

    @property
    def copied_bytes(self) -> int:
        return self._matrix.nbytes

    def read(self, selection: Region) -> np.ndarray:
        axis, width = self._axis, self._matrix.ndim - 1
        columns = selection[axis : axis + width]
        inputs = (*selection[:axis], slice(0, len(self._matrix)), *selection[axis + width :])
        out = np.zeros(region_shape(selection), self.dtype)
        each = self._source.dtype.itemsize + self.dtype.itemsize
        parts = list(_tiles(region_shape(inputs), self._source.chunks, each, self._tile_bytes))
        reads = read_ahead(self._source, (within(inputs, part) for part in parts))
        for part, values in zip(parts, reads, strict=True):
            matrix = self._matrix[(part[axis], *columns)]
            out[self._replace_axis(part, [slice(None)] * width)] += _contract(values, matrix, axis)
        return out

    def by_element(self) -> Source:
        return Product(by_element(self._source), self._matrix, self._axis, self._tile_bytes)

    def _replace_axis(self, axes: Sequence[T], columns: Sequence[T]) -> tuple[T, ...]:
        return (*axes[: self._axis], *columns, *axes[self._axis + 1 :])


def _sum_weighted_draws(weights: np.ndarray, source: Source, tile_bytes: int) -> np.ndarray:
    """Compute `weights @ draws` over all chains, where each draw is a vector."""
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
def cast(values: np.ndarray, dtype: DTypeLike, casting: Any) -> np.ndarray:
    return values.astype(dtype, casting=casting)


@stable
def one_output(ufunc: np.ufunc, number: int, *operands: np.ndarray, **options: Any) -> np.ndarray:
    """Return one result of a ufunc that has several, such as `divmod`."""
    return ufunc(*operands, **options)[number]


def _contract(values: np.ndarray, matrix: np.ndarray, axis: int) -> np.ndarray:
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
    return iter_tiles(shape, chunks, most)


class View(NamedTuple):
    """A source, and whether the user sees its chain axis and its draw axis as one."""

    source: Source
    merged: bool

    @property
    def shape(self) -> tuple[int, ...]:
        chains, draws, *event = self.source.shape
        return (chains * draws, *event) if self.merged else self.source.shape

    @property
    def draw_shape(self) -> tuple[int, ...]:
        """The lengths of the axes that run over draws."""
        return self.shape[: 1 if self.merged else 2]


Operand = View | np.ndarray | Number


def as_dtype(operand: Operand, dtype: np.dtype) -> Operand:
    """Cast an operand, lazily if it is a view."""
    if not isinstance(operand, View):
        return np.asarray(operand).astype(dtype, copy=False)[()]
    return View(cast_source(operand.source, dtype), operand.merged)


def cast_source(source: Source, dtype: np.dtype, casting: str = "unsafe") -> Source:
    if source.dtype == dtype:
        return source
    return Elementwise.of(functools.partial(cast, dtype=dtype, casting=casting), [source])


def elementwise(
    function: Function, operands: Sequence[Operand], load: Callable[[View], np.ndarray]
) -> View | None:
    """Apply an elementwise function lazily. Arrays in memory are copied, as they may change later.

    `load` is called on the views whose draws broadcasting does not align with the result's.
    """
    shape = np.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands))
    aligned = [
        x
        for x in operands
        if isinstance(x, View)
        and len(x.shape) == len(shape)
        and x.draw_shape == shape[: len(x.draw_shape)]
    ]
    if not aligned:
        return None
    merged = aligned[0].merged
    aligned = [x for x in aligned if x.merged == merged]
    splits = {x.source.shape[:2] for x in aligned}
    chains_and_draws = next(iter(splits)) if len(splits) == 1 else (1, shape[0])

    def as_source(x: Operand) -> Source | Number:
        if isinstance(x, Number):  # NumPy gives Python's numbers the type of the other operand
            return x
        if isinstance(x, View) and any(x is view for view in aligned):
            return x.source if len(splits) == 1 else one_chain(x.source)
        values = np.array(load(x) if isinstance(x, View) else x)
        own = (1,) * (len(shape) - values.ndim) + values.shape
        if merged:
            own = (*((1, 1) if own[0] == 1 else chains_and_draws), *own[1:])
        return MemorySource.of_copy(values.reshape(own))

    return View(Elementwise.of(function, list(map(as_source, operands))), merged)


def product(left: Operand, right: Operand, tile_bytes: int) -> View | np.ndarray | None:
    """Multiply a view and a matrix in memory lazily. A sum over the draws is computed at once."""
    draws, matrix = (left, right) if isinstance(left, View) else (right, left)
    if not (isinstance(draws, View) and isinstance(matrix, np.ndarray) and matrix.ndim in (1, 2)):
        return None
    from_end, rows = (1, matrix) if draws is left else (2, matrix.T)
    if len(draws.shape) < from_end:
        return None
    if len(rows) != draws.shape[-from_end]:
        shapes = (draws.shape, matrix.shape)[:: 1 if draws is left else -1]
        raise ValueError(f"matmul: the shapes {shapes[0]} and {shapes[1]} do not match.")
    if (axis := len(draws.source.shape) - from_end) >= 2:
        return View(Product(draws.source, np.array(rows), axis, tile_bytes), draws.merged)
    if draws is right and draws.merged:
        return _sum_weighted_draws(matrix, draws.source, tile_bytes)
    return None


def indexed(draws: View, index: object) -> View | None:
    """Index lazily by slices, integers, new axes and one list or mask, if draws stay in front."""
    picks = expand_index(index, draws.shape)
    if picks is None or any(pick is None for pick in picks[: len(draws.draw_shape)]):
        return None
    if isinstance(picks[len(draws.draw_shape) - 1], int):
        return None
    source, merged = draws
    if merged and isinstance(picks[0], range) and picks[0] == range(draws.shape[0]):
        picks[:1] = map(range, source.shape[:2])
    elif merged:
        source, picks = one_chain(source), [range(1), *picks]
    elif isinstance(chain := picks[0], int):
        picks[0], merged = range(chain, chain + 1), True
    return View(Picked(source, picks), merged)


def walk(source: Source, depth: int = 0) -> Iterator[tuple[Source, int]]:
    """Yield a source and all that it reads, with their depths, as often as a read visits each."""
    yield source, depth
    for inner in getattr(source, "inputs", ()):
        yield from walk(inner, depth + 1)


def is_too_costly(source: Source, room: int) -> bool:
    """Whether an expression, such as a loop builds, is better evaluated than extended.

    A long expression is recomputed at every read, so it is evaluated if it fits in `room` bytes.
    Any expression is evaluated if it nests too deeply for Python's stack, if it repeats its work
    exponentially, as `x = x[1:] - x[:-1]` does, or if its copied operands outweigh its values.
    """
    visits = list(walk(source))
    distinct = {id(inner): inner for inner, _ in visits}.values()
    steps = sum(_count_steps(inner) for inner, _ in visits)
    nbytes = nbytes_of(source)
    is_repetitive = steps > _MAX_REPETITION * sum(map(_count_steps, distinct))
    return (
        (steps > _MAX_STEPS and (nbytes <= room or is_repetitive))
        or max(depth for _, depth in visits) > _MAX_DEPTH
        or sum(getattr(inner, "copied_bytes", 0) for inner in distinct) > max(2 * nbytes, room)
    )


def _count_steps(source: Source) -> int:
    return len(source.steps) if isinstance(source, Elementwise) else 1

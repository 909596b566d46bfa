"""The table of rules: along which dimensions each operation can be cut.

A *dimension* is one index of an operation, as in `einsum`. Given a range of that index from each
operand that has it, the operation gives that range of each result that has it, and a part of each
result that has not. An operation that is not in the table has none, and is computed whole.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .graph import Node, Value


class Fold(enum.Enum):
    """How the parts of a result come together."""

    SUM = "sum"
    PRODUCT = "product"
    MAX = "maximum"
    MIN = "minimum"
    ALL = "all"
    ANY = "any"
    SCATTER = "scatter"
    """Each part is scattered onto those before it, and the first onto the first operand."""
    SAME = "same"
    """Each part is the whole, since it owes nothing to the rows."""


@dataclasses.dataclass(frozen=True)
class Chunk:
    """`size` of `count` rows, from the row `start`, which may be traced."""

    start: Any
    size: int
    count: int

    def span(self, length: int) -> tuple[Any, int]:
        """Its start and its size on an axis that has one element for each row, or several."""
        each = length // self.count
        return self.start if each == 1 else self.start * each, self.size * each


Compute = Callable[[list[Any], Chunk], list[Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Dimension:
    length: int
    operands: Sequence[int | None]
    """Its axis in each operand. One without it is needed whole."""
    results: Sequence[int | Fold]
    """Its axis in each result, or how that is folded."""
    compute: Compute
    """From a chunk of each operand to a chunk, or a part, of each result."""
    linear_in: int | None = None
    """For a sum, an operand in which it is linear."""
    is_positional: bool = False
    """Whether the results depend on where the rows stand."""


Rule = Callable[[Node], Iterator[Dimension]]
RULES: dict[str, Rule] = {}


def dimensions(node: Node) -> list[Dimension]:
    """Those along which an operation can be cut."""
    rule = None if node.equation.effects else RULES.get(node.name)
    return [] if rule is None else list(rule(node))


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _along(
    node: Node,
    operands: Sequence[int | None],
    result: int | Fold,
    sized: tuple[str, int] | None = None,
    **traits: Any,
) -> Dimension:
    """A dimension that is alike in all results. `sized` is the entry of a parameter that has it."""
    pairs = [*zip(node.operands, operands, strict=True), (node.results[0], result)]
    length = next(value.shape[axis] for value, axis in pairs if isinstance(axis, int))

    def compute(pieces: list[Any], chunk: Chunk) -> list[Any]:
        if sized is None:
            return node.apply(pieces)
        name, entry = sized
        sizes = node.params[name]
        return node.apply(pieces, **{name: _put(sizes, entry, chunk.span(sizes[entry])[1])})

    return Dimension(length, operands, [result] * len(node.results), compute, **traits)


def _put(items: Sequence[Any], place: int, item: Any) -> tuple[Any, ...]:
    return (*items[:place], item, *items[place + 1 :])


def _ints(axes: Any) -> list[int]:
    return np.ravel(axes).astype(int).tolist()


def _others(value: Value, axes: Any = ()) -> list[int]:
    """The axes of a value, but for some."""
    return [axis for axis in range(len(value.shape)) if axis not in _ints(axes)]


def _in_each(node: Node, axis: int, length: int) -> list[int | None]:
    """The axis, for each operand that is not broadcast along it."""
    return [axis if x.shape[axis : axis + 1] == (length,) else None for x in node.operands]


@_rule("""
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic
    lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma polynomial
    population_count pow random_clone random_fold_in random_gamma_grad random_seed random_wrap real
    reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square sub tan tanh tanpi
    threefry2x32 xor zeta
""")
def _elementwise(node: Node) -> Iterator[Dimension]:
    for axis, length in enumerate(node.results[0].shape):
        yield _along(node, _in_each(node, axis, length), axis)


# The axes at the front of the first operand over which an operation is a batch.
_BATCH_AXES: dict[str, Callable[[Node, int], int]] = {
    **dict.fromkeys(("cholesky", "eigh", "lu", "qr", "svd"), lambda node, rank: rank - 2),
    "random_unwrap": lambda node, rank: rank,
    "bitcast_convert_type": lambda node, rank: min(rank, len(node.results[0].shape)),
    "fft": lambda node, rank: rank - len(node.params["fft_lengths"]),
    "lu_pivots_to_permutation": lambda node, rank: rank - 1,
}


@_rule(" ".join(_BATCH_AXES))
def _batched(node: Node) -> Iterator[Dimension]:
    for axis in range(_BATCH_AXES[node.name](node, len(node.operands[0].shape))):
        yield _along(node, [axis] * len(node.operands), axis)


# The parameter with the axes that an operation works along. It leaves the others alone.
_WORKING_AXES = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), "axis"),
    **{"concatenate": "dimension", "sort": "dimension", "rev": "dimensions"},
    **{"split": "axis", "top_k": "axis"},
}


@_rule(" ".join(_WORKING_AXES))
def _along_other_axes(node: Node) -> Iterator[Dimension]:
    for axis in _others(node.operands[0], node.params[_WORKING_AXES[node.name]]):
        yield _along(node, [axis] * len(node.operands), axis)


_FOLDS = {
    **{"reduce_sum": Fold.SUM, "reduce_prod": Fold.PRODUCT, "reduce_max": Fold.MAX},
    **{"reduce_min": Fold.MIN, "reduce_and": Fold.ALL, "reduce_or": Fold.ANY},
}
_REMOVED_AXES = {"squeeze": "dimensions", "unstack": "axis"}


@_rule(" ".join([*_FOLDS, *_REMOVED_AXES, "argmax argmin reduce_xor"]))
def _reduction(node: Node) -> Iterator[Dimension]:
    removed = _ints(node.params[_REMOVED_AXES.get(node.name, "axes")])
    for place, axis in enumerate(_others(node.operands[0], removed)):
        yield _along(node, [axis], place)
    for axis in removed if node.name in _FOLDS else ():
        fold = _FOLDS[node.name]
        yield _along(node, [axis], fold, linear_in=0 if fold is Fold.SUM else None)


@_rule("stack")
def _stack(node: Node) -> Iterator[Dimension]:
    for axis, place in enumerate(_others(node.results[0], node.params["axis"])):
        yield _along(node, [axis] * len(node.operands), place)


@_rule("transpose")
def _transpose(node: Node) -> Iterator[Dimension]:
    for place, axis in enumerate(_ints(node.params["permutation"])):
        yield _along(node, [axis], place)


@_rule("broadcast_in_dim")
def _broadcast(node: Node) -> Iterator[Dimension]:
    places = _ints(node.params["broadcast_dimensions"])
    for place, length in enumerate(node.results[0].shape):
        axis = places.index(place) if place in places else None
        is_kept = axis is not None and node.operands[0].shape[axis] == length
        yield _along(node, [axis if is_kept else None], place, ("shape", place))


@_rule("reshape")
def _reshape(node: Node) -> Iterator[Dimension]:
    """Two axes run together if as many elements lie before each. One may merge the rows."""
    (operand,), shape = node.operands, node.results[0].shape
    order = _ints(node.params["dimensions"] or _others(operand))
    before = [operand.shape[axis] for axis in order]
    for number, axis in enumerate(order):
        for place, length in enumerate(shape):
            shorter, longer = sorted((before[number], length))
            is_aligned = math.prod(before[:number]) == math.prod(shape[:place])
            if is_aligned and shorter > 1 and longer % shorter == 0:
                found = _along(node, [axis], place, ("new_sizes", place))
                yield dataclasses.replace(found, length=shorter)


@_rule("slice")
def _slice(node: Node) -> Iterator[Dimension]:
    for axis in _others(node.operands[0]):
        if node.results[0].shape[axis] == node.operands[0].shape[axis]:
            yield _along(node, [axis], axis, ("limit_indices", axis))


@_rule("dynamic_slice dynamic_update_slice")
def _dynamic_slice(node: Node) -> Iterator[Dimension]:
    """On an axis that is taken whole, the start is clamped to 0."""
    is_update = node.name == "dynamic_update_slice"
    part = node.operands[1] if is_update else node.results[0]
    for axis, length in enumerate(node.operands[0].shape):
        if part.shape[axis] == length:
            sized = None if is_update else ("slice_sizes", axis)
            yield _along(node, _in_each(node, axis, length), axis, sized)


@_rule("pad")
def _pad(node: Node) -> Iterator[Dimension]:
    for axis, padding in enumerate(node.params["padding_config"]):
        if not any(padding):
            yield _along(node, [axis, None], axis)


@_rule("tile")
def _tile(node: Node) -> Iterator[Dimension]:
    for axis, times in enumerate(node.params["reps"]):
        if times == 1:
            yield _along(node, [axis], axis)
        elif node.operands[0].shape[axis] == 1:
            yield _along(node, [None], axis, ("reps", axis))


@_rule("iota")
def _iota(node: Node) -> Iterator[Dimension]:
    shape, counted = node.results[0].shape, node.params["dimension"]
    yield from (_along(node, [], n, ("shape", n)) for n in _others(node.results[0], counted))

    def compute(_: list[Any], chunk: Chunk) -> list[Any]:
        return [_positions(shape, counted, counted, chunk).astype(node.params["dtype"])]

    yield Dimension(shape[counted], [], [counted], compute, is_positional=True)


def _positions(shape: Sequence[int], counted: int, cut: int, chunk: Chunk) -> jax.Array:
    """A chunk, along the axis `cut`, of an array of the positions along the axis `counted`."""
    start, size = chunk.span(shape[cut])
    positions = lax.broadcasted_iota(np.uint32, _put(shape, cut, size), counted)
    return positions + jnp.asarray(start, np.uint32) if counted == cut else positions


@_rule("iota_2x32_shape")
def _random_counters(node: Node) -> Iterator[Dimension]:
    """Each element's place in the flattened array, as the two halves of a 64-bit number."""
    shape = node.results[0].shape
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

    def compute(cut: int, _: list[Any], chunk: Chunk) -> list[Any]:
        low: Any = np.uint32(0)
        high = low
        for axis, stride in enumerate(strides):
            positions = _positions(shape, axis, cut, chunk)
            upper, lower = map(np.uint32, divmod(stride, 2**32))
            term = positions * lower
            low = low + term
            if math.prod(shape) > 2**32:
                high = high + positions * upper + lax.mulhi(positions, lower) + (low < term)
        return [jnp.broadcast_to(high, low.shape), low]

    for axis, length in enumerate(shape):
        yield Dimension(length, [], [axis] * 2, functools.partial(compute, axis), None, True)


@_rule("dot_general")
def _product(node: Node) -> Iterator[Dimension]:
    summed, batch = ([_ints(axes) for axes in pair] for pair in node.params["dimension_numbers"])
    left, right = (_others(x, summed[n] + batch[n]) for n, x in enumerate(node.operands))
    kept = [*zip(*batch, strict=True), *((a, None) for a in left), *((None, b) for b in right)]
    for place, axes in enumerate(kept):
        yield _along(node, axes, place)
    smaller = int(node.operands[1].nbytes < node.operands[0].nbytes)
    for axes in zip(*summed, strict=True):
        yield _along(node, axes, Fold.SUM, linear_in=smaller)


@_rule("conv_general_dilated")
def _convolution(node: Node) -> Iterator[Dimension]:
    images, filters, result = map(_ints, node.params["dimension_numbers"])
    if node.params["batch_group_count"] == 1:
        yield _along(node, [images[0], None], result[0])
    if node.params["feature_group_count"] == 1:  # in the filters' gradient, these are the rows
        yield _along(node, [images[1], filters[1]], Fold.SUM, linear_in=0)


@_rule("reduce_window_max reduce_window_min reduce_window_sum select_and_scatter_add")
def _pooling(node: Node) -> Iterator[Dimension]:
    names = "window_dimensions", "window_strides", "base_dilation"
    steps = [node.params[name] for name in names if name in node.params]
    for axis, padding in enumerate(node.params["padding"]):
        if not any(padding) and all(step[axis] == 1 for step in steps):
            yield _along(node, [axis] * len(node.operands), axis)


@_rule("triangular_solve")
def _triangular_solve(node: Node) -> Iterator[Dimension]:
    batch = len(node.operands[0].shape) - 2
    yield from (_along(node, [axis, axis], axis) for axis in range(batch))
    free = batch + bool(node.params["left_side"])
    yield _along(node, [None, free], free)


def _indexing(
    node: Node, picked: Value
) -> Iterator[tuple[int | None, int | None, int, int | None]]:
    """Each dimension of a gather or a scatter, whose first operands are a table and indices.

    It yields its axis in the table, in the indices and in the `picked` elements, and which entry
    of an index, if any, is just the row's position, as in `p[arange(n), y]`.
    """
    table, indices = node.operands[:2]
    windows, removed, indexed, *batch = node.params["dimension_numbers"]
    paired = dict(zip(_ints(batch[1]), _ints(batch[0]), strict=True))
    for axis, place in enumerate(_others(picked, windows)):
        own = (
            (along, entry)
            for entry, along in enumerate(_ints(indexed))
            if along in removed
            and table.shape[along] == indices.shape[axis]
            and _counts_rows(indices, axis, entry)
        )
        along, entry = (paired[axis], None) if axis in paired else next(own, (None, None))
        yield along, axis, place, entry
    kept = _others(table, [*removed, *batch[0]])
    for axis, place in zip(kept, _ints(windows), strict=True):
        if axis not in indexed and picked.shape[place] == table.shape[axis]:
            yield axis, None, place, None


@_rule("gather")
def _gather(node: Node) -> Iterator[Dimension]:
    for table, indices, place, entry in _indexing(node, node.results[0]):
        sized = None if indices is not None or table is None else ("slice_sizes", table)
        yield _from_own_start(_along(node, [table, indices], place, sized), entry)


@_rule("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub")
def _scatter(node: Node) -> Iterator[Dimension]:
    for *axes, entry in _indexing(node, node.operands[2]):
        if axes[0] is not None:
            yield _from_own_start(_along(node, axes, axes[0]), entry)
        elif node.name != "scatter":  # of several values for one place, any may be the one set
            linear_in = 2 if node.name in ("scatter-add", "scatter-sub") else None
            yield _along(node, axes, Fold.SCATTER, linear_in=linear_in)


def _from_own_start(dimension: Dimension, entry: int | None) -> Dimension:
    """Have one entry of each index count from the chunk's first row."""
    if entry is None:
        return dimension

    def compute(pieces: list[Any], chunk: Chunk) -> list[Any]:
        start = jnp.asarray(chunk.span(dimension.length)[0], pieces[1].dtype)
        shift = start * (np.arange(pieces[1].shape[-1]) == entry)
        return dimension.compute([pieces[0], pieces[1] - shift, *pieces[2:]], chunk)

    return dataclasses.replace(dimension, compute=compute, is_positional=True)


def _counts_rows(value: Value, axis: int, entry: int | None = None) -> bool:
    """Whether each element is known to be its own position along an axis.

    With an `entry`, that is asked only of the elements with this position along the last axis.
    """
    node, length = value.node, value.shape[axis]
    if (
        not jnp.issubdtype(value.aval.dtype, jnp.integer)
        or jnp.iinfo(value.aval.dtype).max < length
    ):
        return False
    if node is None:
        if not _is_known(value):
            return False
        array = np.asarray(value.array)[
            ..., slice(None) if entry is None else slice(entry, entry + 1)
        ]
        return bool((np.moveaxis(array, axis, -1) == np.arange(length)).all())
    if node.name == "iota":
        return bool(node.params["dimension"] == axis)
    if node.name == "concatenate" and node.params["dimension"] == len(value.shape) - 1:
        parts = [x for x in node.operands for _ in range(x.shape[-1])]
        return entry is not None and _counts_rows(parts[entry], axis)
    if node.name == "select_n" and _is_never_negative(*node.operands[:2]):
        return _counts_rows(node.operands[1], axis)
    if node.name in ("broadcast_in_dim", "convert_element_type", "reshape"):
        axes = (d.operands[0] for d in dimensions(node) if d.results[0] == axis)
        operand = node.operands[0]
        return any(
            n is not None and operand.shape[n] == length and _counts_rows(operand, n) for n in axes
        )
    return False


def _is_known(value: Value) -> bool:
    """Whether it is a constant that is at hand."""
    is_held = value.node is None and value.is_data and not value.is_streamed
    return is_held and not isinstance(value.array, jax.core.Tracer)


def _is_never_negative(test: Value, index: Value) -> bool:
    """JAX wraps negative indices around, which leaves positions as they are."""
    if test.node is None or test.node.name != "lt":
        return is_zero(test)  # NumPy has made the test
    return test.node.operands[0] is index and is_zero(test.node.operands[1])


def is_zero(value: Value) -> bool:
    """Whether it is known to be 0 throughout."""
    if value.node is not None:
        return value.node.name == "broadcast_in_dim" and is_zero(value.node.operands[0])
    return _is_known(value) and not np.any(np.asarray(value.array))

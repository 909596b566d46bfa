"""The table of rules, which says along which dimensions each primitive can be cut.

A *dimension* is one index of an operation, as in `einsum`. Given a range of that index from each
operand that has it, the operation gives that range of each result that has it, and a part to fold
into each other result. A primitive without a rule is computed whole, which is always right.

To support another primitive, add its name to the rule or the table that fits it, such as that of
`_elementwise`, or write a rule that yields its dimensions:

    @_rule("transpose")
    def _transpose(node):
        for result_axis, axis in enumerate(_ints(node.params["permutation"])):
            yield _dimension(node, [axis], result_axis)

Then add an example to `tests/tiling/test_rules.py`, which checks every dimension numerically.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._runtime.types import Array
from .graph import Node, Value


class Fold(enum.Enum):
    """How the chunks' parts of a result are combined."""

    SUM = "sum"
    PRODUCT = "product"
    MAX = "maximum"
    MIN = "minimum"
    ALL = "all"
    ANY = "any"
    SCATTER = "scatter"
    """Each part is scattered onto the one before it, and the first onto the first operand."""
    SAME = "same"
    """Each part is the whole result, which does not depend on the rows."""


@dataclasses.dataclass(frozen=True)
class Chunk:
    """`size` consecutive rows out of `count`, from the row `start`."""

    start: int | jax.Array
    size: int
    count: int

    def span(self, length: int) -> tuple[int | jax.Array, int]:
        """Return the start and the size on an axis that has one or more elements for each row."""
        per_row = length // self.count
        return self.start if per_row == 1 else self.start * per_row, self.size * per_row


@dataclasses.dataclass(frozen=True, eq=False)
class Dimension:
    """One way to cut an operation."""

    length: int
    operands: Sequence[int | None]
    """The axis to cut in each operand, or `None` for an operand that is needed whole."""
    results: Sequence[int | Fold]
    """The matching axis in each result, or the fold of a result that has none."""
    compute: Callable[[Sequence[Array], Chunk], list[Array]]
    """Applies the operation to one chunk of its operands."""
    linear_in: int | None = None
    """For a sum, the index of an operand in which the sum is linear."""
    is_positional: bool = False
    """Whether the results depend on the rows' positions, and not only on their values."""


Rule: TypeAlias = Callable[[Node], Iterator[Dimension]]
RULES: dict[str, Rule] = {}
"""The rule for each primitive, by name."""


def dimensions(node: Node) -> list[Dimension]:
    """Return the dimensions along which a node can be cut. A node with effects has none."""
    rule = None if node.equation.effects else RULES.get(node.name)
    return [] if rule is None else list(rule(node))


def _rule(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule. Each string has one or more names of primitives."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(" ".join(names).split(), rule))
        return rule

    return register


def _dimension(
    node: Node,
    operands: Sequence[int | None],
    result: int | Fold,
    size_param: tuple[str, int] | None = None,
    linear_in: int | None = None,
) -> Dimension:
    """Make a dimension that applies the node's own primitive to each chunk.

    :param operands: the axis in each operand.
    :param result: the axis, or the fold, in every result.
    :param size_param: the parameter and its entry that must be set to the chunk's size, if any.
    """
    pairs = [*zip(node.operands, operands, strict=True), (node.results[0], result)]
    length = next(value.shape[axis] for value, axis in pairs if isinstance(axis, int))

    def compute(pieces: Sequence[Array], chunk: Chunk) -> list[Array]:
        if size_param is None:
            return node.apply(pieces)
        name, entry = size_param
        sizes = node.params[name]
        return node.apply(pieces, **{name: _with_size(sizes, entry, chunk.span(sizes[entry])[1])})

    return Dimension(length, operands, [result] * len(node.results), compute, linear_in)


def _with_size(sizes: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def _ints(axes: int | Sequence[int]) -> list[int]:
    """Return a parameter that has one axis, or several, as a list."""
    return np.ravel(axes).astype(int).tolist()


def _axes_except(value: Value, axes: int | Sequence[int] = ()) -> list[int]:
    return [axis for axis in range(len(value.shape)) if axis not in _ints(axes)]


def _operand_axes(node: Node, axis: int, length: int) -> list[int | None]:
    """Return the axis for each operand, or `None` for one that is broadcast along it."""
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
        yield _dimension(node, _operand_axes(node, axis, length), axis)


# The number of leading batch axes, from the node and the rank of its first operand.
_BATCH_AXES: dict[str, Callable[[Node, int], int]] = {
    **dict.fromkeys(("cholesky", "eigh", "lu", "qr", "svd"), lambda node, rank: rank - 2),
    "random_unwrap": lambda node, rank: rank,
    "bitcast_convert_type": lambda node, rank: min(rank, len(node.results[0].shape)),
    "fft": lambda node, rank: rank - len(node.params["fft_lengths"]),
    "lu_pivots_to_permutation": lambda node, rank: rank - 1,
}


@_rule(*_BATCH_AXES)
def _batched(node: Node) -> Iterator[Dimension]:
    for axis in range(_BATCH_AXES[node.name](node, len(node.operands[0].shape))):
        yield _dimension(node, [axis] * len(node.operands), axis)


# The parameter that names the axes along which a primitive works. Any other axis can be cut.
_WORKING_AXES = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), "axis"),
    **{"concatenate": "dimension", "sort": "dimension", "rev": "dimensions"},
    **{"split": "axis", "top_k": "axis"},
}


@_rule(*_WORKING_AXES)
def _along_other_axes(node: Node) -> Iterator[Dimension]:
    for axis in _axes_except(node.operands[0], node.params[_WORKING_AXES[node.name]]):
        yield _dimension(node, [axis] * len(node.operands), axis)


_FOLDS = {
    **{"reduce_sum": Fold.SUM, "reduce_prod": Fold.PRODUCT, "reduce_max": Fold.MAX},
    **{"reduce_min": Fold.MIN, "reduce_and": Fold.ALL, "reduce_or": Fold.ANY},
}
_REMOVED_AXES = {"squeeze": "dimensions", "unstack": "axis"}


@_rule(*_FOLDS, *_REMOVED_AXES, "argmax argmin reduce_xor")
def _reduction(node: Node) -> Iterator[Dimension]:
    removed = _ints(node.params[_REMOVED_AXES.get(node.name, "axes")])
    for result_axis, axis in enumerate(_axes_except(node.operands[0], removed)):
        yield _dimension(node, [axis], result_axis)
    for axis in removed if node.name in _FOLDS else ():
        fold = _FOLDS[node.name]
        yield _dimension(node, [axis], fold, linear_in=0 if fold is Fold.SUM else None)


@_rule("stack")
def _stack(node: Node) -> Iterator[Dimension]:
    for axis, result_axis in enumerate(_axes_except(node.results[0], node.params["axis"])):
        yield _dimension(node, [axis] * len(node.operands), result_axis)


@_rule("transpose")
def _transpose(node: Node) -> Iterator[Dimension]:
    for result_axis, axis in enumerate(_ints(node.params["permutation"])):
        yield _dimension(node, [axis], result_axis)


@_rule("broadcast_in_dim")
def _broadcast(node: Node) -> Iterator[Dimension]:
    result_axes = _ints(node.params["broadcast_dimensions"])
    for result_axis, length in enumerate(node.results[0].shape):
        axis = result_axes.index(result_axis) if result_axis in result_axes else None
        is_kept = axis is not None and node.operands[0].shape[axis] == length
        yield _dimension(node, [axis if is_kept else None], result_axis, ("shape", result_axis))


@_rule("reshape")
def _reshape(node: Node) -> Iterator[Dimension]:
    """Two axes match if as many elements precede each. One may have several for each row."""
    (operand,), shape = node.operands, node.results[0].shape
    order = _ints(node.params["dimensions"] or _axes_except(operand))
    before = [operand.shape[axis] for axis in order]
    for index, axis in enumerate(order):
        for result_axis, length in enumerate(shape):
            shorter, longer = sorted((before[index], length))
            is_aligned = math.prod(before[:index]) == math.prod(shape[:result_axis])
            if is_aligned and shorter > 1 and longer % shorter == 0:
                found = _dimension(node, [axis], result_axis, ("new_sizes", result_axis))
                yield dataclasses.replace(found, length=shorter)


@_rule("slice")
def _slice(node: Node) -> Iterator[Dimension]:
    for axis, length in enumerate(node.operands[0].shape):
        if node.results[0].shape[axis] == length:
            yield _dimension(node, [axis], axis, ("limit_indices", axis))


@_rule("dynamic_slice dynamic_update_slice")
def _dynamic_slice(node: Node) -> Iterator[Dimension]:
    """On an axis that is taken whole, the start is clamped to 0."""
    is_update = node.name == "dynamic_update_slice"
    part = node.operands[1] if is_update else node.results[0]
    for axis, length in enumerate(node.operands[0].shape):
        if part.shape[axis] == length:
            size_param = None if is_update else ("slice_sizes", axis)
            yield _dimension(node, _operand_axes(node, axis, length), axis, size_param)


@_rule("pad")
def _pad(node: Node) -> Iterator[Dimension]:
    for axis, padding in enumerate(node.params["padding_config"]):
        if not any(padding):
            yield _dimension(node, [axis, None], axis)


@_rule("tile")
def _tile(node: Node) -> Iterator[Dimension]:
    for axis, times in enumerate(node.params["reps"]):
        if times == 1:
            yield _dimension(node, [axis], axis)
        elif node.operands[0].shape[axis] == 1:
            yield _dimension(node, [None], axis, ("reps", axis))


@_rule("iota")
def _iota(node: Node) -> Iterator[Dimension]:
    shape, counted = node.results[0].shape, node.params["dimension"]
    for axis in _axes_except(node.results[0], counted):
        yield _dimension(node, [], axis, ("shape", axis))

    def compute(_: Sequence[Array], chunk: Chunk) -> list[Array]:
        return [_positions(shape, counted, counted, chunk).astype(node.params["dtype"])]

    yield Dimension(shape[counted], [], [counted], compute, is_positional=True)


def _positions(shape: Sequence[int], counted: int, cut: int, chunk: Chunk) -> jax.Array:
    """Return a chunk, along the axis `cut`, of the indices along the axis `counted`."""
    start, size = chunk.span(shape[cut])
    positions = lax.broadcasted_iota(np.uint32, _with_size(shape, cut, size), counted)
    return positions + jnp.asarray(start, np.uint32) if counted == cut else positions


@_rule("iota_2x32_shape")
def _random_counters(node: Node) -> Iterator[Dimension]:
    """The primitive gives each element's flat index, as the two halves of a 64-bit number."""
    shape = node.results[0].shape
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

    def compute(cut: int, _: Sequence[Array], chunk: Chunk) -> list[Array]:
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
        compute_along = functools.partial(compute, axis)
        yield Dimension(length, [], [axis] * 2, compute_along, is_positional=True)


@_rule("dot_general")
def _dot_general(node: Node) -> Iterator[Dimension]:
    summed, batch = ([_ints(axes) for axes in pair] for pair in node.params["dimension_numbers"])
    left, right = (_axes_except(x, summed[n] + batch[n]) for n, x in enumerate(node.operands))
    kept = [*zip(*batch, strict=True), *((a, None) for a in left), *((None, b) for b in right)]
    for result_axis, axes in enumerate(kept):
        yield _dimension(node, axes, result_axis)
    smaller = int(node.operands[1].nbytes < node.operands[0].nbytes)
    for axes in zip(*summed, strict=True):
        yield _dimension(node, axes, Fold.SUM, linear_in=smaller)


@_rule("conv_general_dilated")
def _convolution(node: Node) -> Iterator[Dimension]:
    images, filters, result = map(_ints, node.params["dimension_numbers"])
    if node.params["batch_group_count"] == 1:
        yield _dimension(node, [images[0], None], result[0])
    if node.params["feature_group_count"] == 1:  # in the filters' gradient, these are the rows
        yield _dimension(node, [images[1], filters[1]], Fold.SUM, linear_in=0)


@_rule("reduce_window_max reduce_window_min reduce_window_sum select_and_scatter_add")
def _pooling(node: Node) -> Iterator[Dimension]:
    names = "window_dimensions", "window_strides", "base_dilation"
    steps = [node.params[name] for name in names if name in node.params]
    for axis, padding in enumerate(node.params["padding"]):
        if not any(padding) and all(step[axis] == 1 for step in steps):
            yield _dimension(node, [axis] * len(node.operands), axis)


@_rule("triangular_solve")
def _triangular_solve(node: Node) -> Iterator[Dimension]:
    batch = len(node.operands[0].shape) - 2
    yield from (_dimension(node, [axis, axis], axis) for axis in range(batch))
    free = batch + bool(node.params["left_side"])
    yield _dimension(node, [None, free], free)


def _indexing_axes(
    node: Node, picked: Value
) -> Iterator[tuple[int | None, int | None, int, int | None]]:
    """Yield each dimension of a gather or a scatter, whose first operands are a table and indices.

    Each is the axis in the table, in the indices and in the `picked` elements, and then the entry
    of the index vector that is just the row's position, as in `p[arange(n), y]`, if there is one.
    """
    table, indices = node.operands[:2]
    windows, removed, indexed, *batch = node.params["dimension_numbers"]
    paired = dict(zip(_ints(batch[1]), _ints(batch[0]), strict=True))
    for axis, result_axis in enumerate(_axes_except(picked, windows)):
        by_position = (
            (along, entry)
            for entry, along in enumerate(_ints(indexed))
            if along in removed
            and table.shape[along] == indices.shape[axis]
            and _is_arange(indices, axis, entry)
        )
        along, entry = (paired[axis], None) if axis in paired else next(by_position, (None, None))
        yield along, axis, result_axis, entry
    kept = _axes_except(table, [*removed, *batch[0]])
    for axis, result_axis in zip(kept, _ints(windows), strict=True):
        if axis not in indexed and picked.shape[result_axis] == table.shape[axis]:
            yield axis, None, result_axis, None


@_rule("gather")
def _gather(node: Node) -> Iterator[Dimension]:
    for table, indices, result_axis, entry in _indexing_axes(node, node.results[0]):
        size_param = None if indices is not None or table is None else ("slice_sizes", table)
        yield _shift_indices(_dimension(node, [table, indices], result_axis, size_param), entry)


@_rule("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub")
def _scatter(node: Node) -> Iterator[Dimension]:
    for *axes, entry in _indexing_axes(node, node.operands[2]):
        if axes[0] is not None:
            yield _shift_indices(_dimension(node, axes, axes[0]), entry)
        elif (
            node.name != "scatter"
        ):  # of several values for one result_axis, any may be the one set
            linear_in = 2 if node.name in ("scatter-add", "scatter-sub") else None
            yield _dimension(node, axes, Fold.SCATTER, linear_in=linear_in)


def _shift_indices(dimension: Dimension, entry: int | None) -> Dimension:
    """Make one entry of each index vector relative to the chunk's first row."""
    if entry is None:
        return dimension

    def compute(pieces: Sequence[Array], chunk: Chunk) -> list[Array]:
        start = jnp.asarray(chunk.span(dimension.length)[0], pieces[1].dtype)
        shift = start * (np.arange(pieces[1].shape[-1]) == entry)
        return dimension.compute([pieces[0], pieces[1] - shift, *pieces[2:]], chunk)

    return dataclasses.replace(dimension, compute=compute, is_positional=True)


def _is_arange(value: Value, axis: int, entry: int | None = None) -> bool:
    """Return whether each element is known to equal its own index along an axis.

    With an `entry`, only the elements at that index of the last axis are considered.
    """
    node, length, dtype = value.node, value.shape[axis], value.aval.dtype
    if not jnp.issubdtype(dtype, jnp.integer) or jnp.iinfo(dtype).max < length:
        return False
    if node is None:
        if not value.is_concrete or value.is_streamed:
            return False
        entries = slice(None) if entry is None else slice(entry, entry + 1)
        array = np.moveaxis(np.asarray(value.array)[..., entries], axis, -1)
        return bool((array == np.arange(length)).all())
    if node.name == "iota":
        return bool(node.params["dimension"] == axis)
    if node.name == "concatenate" and node.params["dimension"] == len(value.shape) - 1:
        parts = [x for x in node.operands for _ in range(x.shape[-1])]
        return entry is not None and _is_arange(parts[entry], axis)
    if node.name == "select_n" and _is_never_negative(*node.operands[:2]):
        return _is_arange(node.operands[1], axis)
    if node.name in ("broadcast_in_dim", "convert_element_type", "reshape"):
        axes = (d.operands[0] for d in dimensions(node) if d.results[0] == axis)
        operand = node.operands[0]
        return any(
            n is not None and operand.shape[n] == length and _is_arange(operand, n) for n in axes
        )
    return False


def _is_never_negative(test: Value, index: Value) -> bool:
    """Recognise JAX's wrapping of negative indices, which leaves row positions unchanged."""
    if test.node is None or test.node.name != "lt":
        return _is_zero(test)  # NumPy has evaluated the test already
    return test.node.operands[0] is index and _is_zero(test.node.operands[1])


def _is_zero(value: Value) -> bool:
    """Return whether every element is known to be 0."""
    if value.node is not None:
        return value.node.name == "broadcast_in_dim" and _is_zero(value.node.operands[0])
    return value.is_concrete and not value.is_streamed and not np.any(np.asarray(value.array))

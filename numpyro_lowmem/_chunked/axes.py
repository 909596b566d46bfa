"""Where each of JAX's operations puts an axis of an operand, if it keeps its elements apart.

An operation that is not listed is taken to mix them, so a new one is refused and never wrong.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from .._tracing.dataflow import COPIES

SUMMED = -1
"""In place of an axis: the operation adds up over it."""

Rule = Callable[[JaxprEqn, int, int], int | None]
"""From an equation, the number of an operand and an axis of it, to that axis in the results."""

_ELEMENTWISE = COPIES | frozenset(
    """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atanh atanpi bessel_i0e
    bessel_i1e bitcast_convert_type cbrt ceil clamp clz complex conj convert_element_type cos cosh
    cospi digamma div eq eq_to erf erf_inv erfc erfcx exp exp2 expm1 floor fma ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt
    lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma polynomial
    population_count pow real reduce_precision regularized_incomplete_beta rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stage
    stop_gradient sub tan tanh tanpi xor zeta
    """.split()  # noqa: SIM905
)
_REDUCTIONS = ("sum", "prod", "max", "min", "and", "or", "xor")
_CUMULATIVE = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
_SCATTERS = ("scatter", *(f"scatter-{way}" for way in ("add", "sub", "mul", "min", "max")))
_OF_MATRICES = ("cholesky", "eig", "eigh", "geqrf", "householder_product", "lu", "qr", "svd")

REDUCING = frozenset({"argmax", "argmin", "dot_general", *(f"reduce_{r}" for r in _REDUCTIONS)})
INDEXING = frozenset({"gather", *_SCATTERS})


def rule_for(name: str) -> Rule | None:
    return (lambda equation, operand, axis: axis) if name in _ELEMENTWISE else _RULES.get(name)


def indexed_axis(equation: JaxprEqn, column: int) -> int | None:
    """The axis of which a gather or a scatter picks single elements by a column of its indices."""
    numbers = equation.params["dimension_numbers"]
    if equation.primitive.name == "gather":
        axis, single = numbers.start_index_map[column], numbers.collapsed_slice_dims
    else:
        axis, single = numbers.scatter_dims_to_operand_dims[column], numbers.inserted_window_dims
    return int(axis) if axis in single else None


def _shape(equation: JaxprEqn, operand: int) -> tuple[int, ...]:
    return tuple(equation.invars[operand].aval.shape)  # type: ignore[attr-defined]


def _others(count: int, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(count) if not any(axis in some for some in taken)]


def _listed(value: Any) -> Sequence[int]:
    return value if isinstance(value, tuple | list) else (value,)


def _along(parameter: str) -> Rule:
    """For an operation that works along some axes, and leaves all in their places."""

    def rule(equation: JaxprEqn, operand: int, axis: int) -> int | None:
        count = len(_shape(equation, operand))
        worked = [a % count for a in _listed(equation.params.get(parameter, -1))]
        return None if axis in worked else axis

    return rule


def _dropping(parameter: str, otherwise: int | None = None) -> Rule:
    def rule(equation: JaxprEqn, operand: int, axis: int) -> int | None:
        gone = _listed(equation.params[parameter])
        return otherwise if axis in gone else axis - sum(other < axis for other in gone)

    return rule


def _kept_if(holds: Callable[[JaxprEqn, int, int], bool]) -> Rule:
    return lambda equation, operand, axis: axis if holds(equation, operand, axis) else None


def _is_whole(equation: JaxprEqn, operand: int, axis: int) -> bool:
    """Whether a slice, or an update of one, spans the axis."""
    return bool(_shape(equation, operand)[axis] == equation.outvars[0].aval.shape[axis])  # type: ignore[attr-defined]


def _is_unpadded(equation: JaxprEqn, operand: int, axis: int) -> bool:
    return not any(equation.params["padding_config"][axis])


def _has_no_window(equation: JaxprEqn, operand: int, axis: int) -> bool:
    steps = ("window_dimensions", "window_strides", "base_dilation")
    params = equation.params
    return all(params[name][axis] == 1 for name in steps) and not any(params["padding"][axis])


def _is_batch(core: int) -> Rule:
    return _kept_if(lambda equation, operand, axis: axis < len(_shape(equation, operand)) - core)


def _triangular_solve(equation: JaxprEqn, operand: int, axis: int) -> int | None:
    count = len(_shape(equation, operand))
    free = count - 1 if equation.params["left_side"] else count - 2
    return axis if axis < count - 2 or (operand == 1 and axis == free) else None


def _dot(equation: JaxprEqn, operand: int, axis: int) -> int | None:
    contracted, batch = equation.params["dimension_numbers"]
    if axis in contracted[operand]:
        return SUMMED
    if axis in batch[operand]:
        return list(batch[operand]).index(axis)
    free = [_others(len(_shape(equation, n)), contracted[n], batch[n]) for n in (0, 1)]
    return len(batch[0]) + operand * len(free[0]) + free[operand].index(axis)


def _convolution(equation: JaxprEqn, operand: int, axis: int) -> int | None:
    numbers = equation.params["dimension_numbers"]
    is_batch = (operand, axis, equation.params["batch_group_count"]) == (0, numbers.lhs_spec[0], 1)
    return numbers.out_spec[0] if is_batch else None


def _gather(equation: JaxprEqn, operand: int, axis: int) -> int | None:
    numbers, shape = equation.params["dimension_numbers"], _shape(equation, 0)
    batch = _others(equation.outvars[0].aval.ndim, numbers.offset_dims)  # type: ignore[attr-defined]
    if operand == 1:
        return batch[axis] if axis < len(batch) else None
    if axis in numbers.operand_batching_dims:
        return batch[numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]]
    if axis in numbers.start_index_map or equation.params["slice_sizes"][axis] != shape[axis]:
        return None
    sliced = _others(len(shape), numbers.collapsed_slice_dims, numbers.operand_batching_dims)
    return int(numbers.offset_dims[sliced.index(axis)])


def _scatter(equation: JaxprEqn, operand: int, axis: int) -> int | None:
    numbers, shape = equation.params["dimension_numbers"], _shape(equation, 0)
    windows = _others(len(shape), numbers.inserted_window_dims, numbers.operand_batching_dims)
    if operand == 2 and axis in numbers.update_window_dims:
        return windows[numbers.update_window_dims.index(axis)]
    if operand == 0:
        if axis in numbers.operand_batching_dims:
            return axis
        if axis not in windows or axis in numbers.scatter_dims_to_operand_dims:
            return None
        width = _shape(equation, 2)[numbers.update_window_dims[windows.index(axis)]]
        return axis if width == shape[axis] else None
    if operand == 2:
        axis = axis_of_indices(equation, axis)
    batching = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims))  # noqa: B905
    return batching.get(axis)


def axis_of_indices(scatter: JaxprEqn, axis: int) -> int:
    """The axis of a scatter's indices that goes with an axis of its updates, or else -1."""
    windows = scatter.params["dimension_numbers"].update_window_dims
    return -1 if axis in windows else axis - sum(other < axis for other in windows)


_RULES: dict[str, Rule] = {
    **{f"reduce_{way}": _dropping("axes") for way in _REDUCTIONS},
    **dict.fromkeys(("argmax", "argmin"), _dropping("axes")),
    **dict.fromkeys((*_CUMULATIVE, "split", "top_k"), _along("axis")),
    **dict.fromkeys(("concatenate", "sort"), _along("dimension")),
    **dict.fromkeys(("slice", "dynamic_slice", "dynamic_update_slice"), _kept_if(_is_whole)),
    **{f"reduce_window_{way}": _kept_if(_has_no_window) for way in ("sum", "max", "min")},
    **dict.fromkeys(_SCATTERS, _scatter),
    **dict.fromkeys(_OF_MATRICES, _is_batch(2)),
    "broadcast_in_dim": lambda eq, operand, axis: eq.params["broadcast_dimensions"][axis],
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "fft": lambda eq, operand, axis: _is_batch(len(eq.params["fft_lengths"]))(eq, operand, axis),
    "gather": _gather,
    "lu_pivots_to_permutation": _is_batch(1),
    "pad": _kept_if(_is_unpadded),
    "reduce_sum": _dropping("axes", SUMMED),
    "rev": _along("dimensions"),
    "squeeze": _dropping("dimensions"),
    "stack": lambda eq, operand, axis: axis + (axis >= eq.params["axis"]),
    "tile": _kept_if(_is_whole),
    "transpose": lambda eq, operand, axis: list(eq.params["permutation"]).index(axis),
    "triangular_solve": _triangular_solve,
    "unstack": _dropping("axis"),
}

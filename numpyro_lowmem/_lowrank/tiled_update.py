"""Evaluate a step so that no temporary array is as large as the low-rank factor.

The factor's gradient, and whatever an optimiser makes of it, can be computed a few rows at a
time. XLA does not do that across a matrix product, so this walks the step's jaxpr, defers every
operation whose result has the factor's shape, and runs those in loops over rows: once for each
reduction, and once to update the state in place. Anything that it does not know is computed
whole, so it changes the memory of a step and, beyond rounding, never its result.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn

from .. import _upstream
from .._runtime.types import PyTree
from .._tracing.jaxpr import Atom, Traced, aval_of, is_literal
from . import gaussian

FactorShape = tuple[int, ...] | None
"""The shape of a factor whose rows are to be tiled, or `None` if there is none."""
_Operand: TypeAlias = "jax.Array | _Deferred"
_Carry = TypeVar("_Carry")

# The values in one tile. Smaller tiles lose more to XLA's threads than they gain from the cache.
TILE_VALUES = 2**19
# An accelerator waits for the host at every turn of a loop, so it takes few tiles, and large ones.
_ACCELERATOR_TILES = 16
_ACCELERATOR_TILE_VALUES = 2**22

_GAUSSIAN_FILE = gaussian.gram_by_rows.__code__.co_filename
_ELEMENTWISE = {
    *("abs", "add", "add_any", "and", "clamp", "convert_element_type", "copy", "div", "eq", "exp"),
    *("ge", "gt", "integer_pow", "is_finite", "le", "log", "lt", "max", "min", "mul", "ne", "neg"),
    *("not", "or", "pow", "rsqrt", "select_n", "sign", "sqrt", "square", "stop_gradient", "sub"),
}
_REDUCTIONS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "reduce_sum": jnp.add,
    "reduce_max": jnp.maximum,
    "reduce_min": jnp.minimum,
    "reduce_and": jnp.logical_and,
    "reduce_or": jnp.logical_or,
}


def call_tiled(step: Traced, shape: FactorShape, state: PyTree, *rest: PyTree) -> PyTree:
    """Call `step(state, *rest)` in tiles of the factor. Its results begin with the new state."""
    if shape is None:
        return step(state, *rest)
    operands, old = step.operands(state, *rest), jax.tree.leaves(state)
    return jax.tree.unflatten(step.structure, RowTiler(shape).evaluate(step.jaxpr, operands, old))


@dataclasses.dataclass(eq=False)
class _Deferred:
    """An array of the factor's shape, or its transpose, that has not been computed."""

    equation: JaxprEqn
    operands: list[_Operand]
    axes: list[int | None]
    """Which axis of each operand runs over the rows, if any."""
    whole: jax.Array | None = None
    """The array, once something has needed all of it."""

    @property
    def aval(self) -> ShapedArray:
        return aval_of(self.equation.outvars[0])


class RowTiler:
    """Evaluates a jaxpr, a few rows at a time where it works on arrays of the factor's `shape`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._dim, rank = shape
        self._shapes = (shape, shape[::-1])
        self._cpu_rows = min(max(TILE_VALUES // rank, 1), self._dim)
        few = -(-self._dim // _ACCELERATOR_TILES)
        self._accelerator_rows = min(max(_ACCELERATOR_TILE_VALUES // rank, few), self._dim)

    def evaluate(
        self, jaxpr: Jaxpr, arguments: Sequence[jax.Array], replaces: Sequence[jax.Array]
    ) -> list[jax.Array]:
        """Return the jaxpr's outputs. Each may take over the memory of its entry in `replaces`."""
        outputs = self._run(jaxpr, [], list(arguments))
        in_place = {
            place: new
            for place, (new, old) in enumerate(zip(outputs, replaces, strict=False))
            if isinstance(new, _Deferred)
            and new.whole is None
            and (new.aval.shape, new.aval.dtype) == (old.shape, old.dtype)
        }
        if in_place:
            updated = self._update(list(in_place.values()), [replaces[i] for i in in_place])
            for place, array in zip(in_place, updated, strict=True):
                outputs[place] = array
        return [self._materialise(value) for value in outputs]

    def _run(
        self, jaxpr: Jaxpr, constants: Sequence[jax.Array], arguments: list[_Operand]
    ) -> list[_Operand]:
        variables = (*(jaxpr.constvars if constants else ()), *jaxpr.invars)
        known = dict(zip(variables, (*constants, *arguments), strict=True))

        def read(atom: Atom) -> _Operand:
            return atom.val if is_literal(atom) else known[atom]

        for equation in jaxpr.eqns:
            results = self._apply(equation, [read(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, equation: JaxprEqn, operands: list[_Operand]) -> Sequence[_Operand]:
        name = equation.primitive.name
        makes_large = any(getattr(v.aval, "shape", None) in self._shapes for v in equation.outvars)
        takes_large = any(getattr(v.aval, "shape", None) in self._shapes for v in equation.invars)
        if (makes_large or takes_large) and (inner := _upstream.called_jaxpr(equation)):
            if (
                equation.params.get("name") == "gram"
                and _upstream.source_file(inner) == _GAUSSIAN_FILE
            ):
                return [self._gram(self._materialise(operands[0]))]
            return self._run(inner.jaxpr, inner.consts, operands)
        if makes_large and (axes := self._row_axes(equation)) is not None:
            return [_Deferred(equation, operands, axes)]
        if name in _REDUCTIONS and not makes_large:
            (operand,) = operands
            if isinstance(operand, _Deferred) and operand.whole is None:
                return [self._reduce(equation, operand)]
        return _upstream.bind(equation, [self._materialise(x) for x in operands])

    def _row_axes(self, equation: JaxprEqn) -> list[int | None] | None:
        """Return the operands' row axes, or `None` if the result cannot be made row by row."""
        name, params = equation.primitive.name, equation.params
        if len(equation.outvars) != 1:
            return None
        axis = aval_of(equation.outvars[0]).shape.index(self._dim)
        shapes = [aval_of(atom).shape for atom in equation.invars]
        if name in _ELEMENTWISE:
            return [axis if shape and shape[axis] == self._dim else None for shape in shapes]
        if name == "transpose":
            return [params["permutation"][axis]]
        if name == "broadcast_in_dim" and len(shapes) == 1:
            sources = list(params["broadcast_dimensions"])
            has_rows = axis in sources and shapes[0][sources.index(axis)] == self._dim
            return [sources.index(axis) if has_rows else None]
        if name == "dot_general" and not params["dimension_numbers"][1][0]:
            summed = params["dimension_numbers"][0]
            free = [(s, a) for s in (0, 1) for a in range(len(shapes[s])) if a not in summed[s]]
            side, own = free[axis]
            return [own if s == side else None for s in (0, 1)]
        return None

    def _materialise(self, value: _Operand) -> jax.Array:
        if not isinstance(value, _Deferred):
            return value
        if value.whole is None:
            (value.whole,) = _upstream.bind(
                value.equation, [self._materialise(x) for x in value.operands]
            )
        return value.whole

    def _gram(self, factor: jax.Array) -> jax.Array:
        """Pick `gram`'s tiles by platform. It cannot do so itself: its trace is fingerprinted."""
        on_accelerator = functools.partial(gaussian.gram_by_rows, rows=self._accelerator_rows)
        return lax.platform_dependent(factor, cpu=gaussian.gram, default=on_accelerator)

    def _over_tiles(
        self, step: Callable[[int, jax.Array, _Carry], _Carry], first: _Carry
    ) -> _Carry:
        """Loop over `step(rows, i, carry)`, with a size of tile that suits the platform."""

        def loop(rows: int, first: _Carry) -> _Carry:
            return lax.fori_loop(0, -(-self._dim // rows), functools.partial(step, rows), first)

        return lax.platform_dependent(
            first,
            cpu=functools.partial(loop, self._cpu_rows),
            default=functools.partial(loop, self._accelerator_rows),
        )

    def _compute_tiles(
        self, values: list[_Deferred], start: jax.Array, rows: int, current: dict[int, jax.Array]
    ) -> list[jax.Array]:
        """Compute `rows` rows of `values`. `current` maps arrays, by id, to their loop carries."""
        sliced: dict[tuple[int, int], jax.Array] = {}
        order: dict[int, _Deferred] = {}

        def gather(node: _Deferred) -> None:
            for operand, axis in zip(node.operands, node.axes, strict=True):
                if axis is None:
                    continue
                if isinstance(operand, _Deferred) and operand.whole is None:
                    if id(operand) not in order:
                        gather(operand)
                elif (id(operand), axis) not in sliced:
                    array = current.get(id(operand), self._materialise(operand))
                    sliced[id(operand), axis] = lax.dynamic_slice_in_dim(array, start, rows, axis)
            order[id(node)] = node

        for value in values:
            gather(value)
        made: dict[int, jax.Array] = {}
        for key, node in order.items():
            operands = [
                self._materialise(x) if axis is None else made.get(id(x), sliced.get((id(x), axis)))
                for x, axis in zip(node.operands, node.axes, strict=True)
            ]
            shape = tuple(rows if size == self._dim else size for size in node.aval.shape)
            changes = {"shape": shape} if "shape" in node.equation.params else {}
            (made[key],) = _upstream.bind(node.equation, operands, **changes)
        return [made[id(value)] for value in values]

    def _materialise_shared(self, values: list[_Deferred]) -> None:
        """Compute, outside any loop, the operands that every tile needs whole."""
        seen, todo = set(), list(values)
        while todo:
            node = todo.pop()
            for operand, axis in zip(node.operands, node.axes, strict=True):
                if axis is None:
                    self._materialise(operand)
                elif isinstance(operand, _Deferred) and id(operand) not in seen:
                    seen.add(id(operand))
                    todo.append(operand)

    def _tile_bounds(self, i: jax.Array, rows: int, axis: int) -> tuple[jax.Array, jax.Array]:
        """Return a tile's first row and a mask of its new rows. The last tile overlaps another."""
        start = jnp.minimum(i * rows, self._dim - rows)
        return start, jnp.expand_dims(start + jnp.arange(rows) >= i * rows, 1 - axis)

    def _reduce(self, equation: JaxprEqn, value: _Deferred) -> jax.Array:
        self._materialise_shared([value])
        axis, aval = value.aval.shape.index(self._dim), aval_of(equation.outvars[0])
        combine, over_rows = _REDUCTIONS[equation.primitive.name], axis in equation.params["axes"]

        def step(rows: int, i: jax.Array, total: jax.Array) -> jax.Array:
            start, is_new = self._tile_bounds(i, rows, axis)
            (tile,) = self._compute_tiles([value], start, rows, {})
            if over_rows and combine is jnp.add:  # the others do not mind a row twice
                tile = jnp.where(is_new, tile, 0)
            (part,) = _upstream.bind(equation, [tile])
            if over_rows:
                return jnp.where(i == 0, part, combine(total, part))
            return lax.dynamic_update_slice_in_dim(total, part, start, 0)

        return self._over_tiles(step, jnp.zeros(aval.shape, aval.dtype))

    def _update(self, values: list[_Deferred], old: list[jax.Array]) -> list[jax.Array]:
        self._materialise_shared(values)

        def step(rows: int, i: jax.Array, arrays: list[jax.Array]) -> list[jax.Array]:
            start, _ = self._tile_bounds(i, rows, 0)
            axes = [array.shape.index(self._dim) for array in arrays]

            def merge(tile: jax.Array, array: jax.Array, axis: int) -> jax.Array:
                _, is_new = self._tile_bounds(i, rows, axis)
                return jnp.where(is_new, tile, lax.dynamic_slice_in_dim(array, start, rows, axis))

            def new_tiles(arrays: list[jax.Array]) -> list[jax.Array]:
                current = dict(zip(map(id, old), arrays, strict=True))
                return list(
                    map(merge, self._compute_tiles(values, start, rows, current), arrays, axes)
                )

            def no_tiles(arrays: list[jax.Array]) -> list[jax.Array]:
                return [jnp.zeros(x.shape, x.dtype) for x in jax.eval_shape(new_tiles, arrays)]

            # The branch is always taken. It makes XLA finish every read before the first write;
            # without it, XLA copies the whole arrays on each turn to be safe.
            tiles = lax.cond(start >= 0, new_tiles, no_tiles, arrays)
            return list(
                map(lax.dynamic_update_slice_in_dim, arrays, tiles, [start] * len(axes), axes)
            )

        return self._over_tiles(step, old)

"""Evaluating a step so that no temporary array is as large as the low-rank factor.

The factor's gradient, and whatever an optimiser makes of it, can be computed a few rows at a
time. XLA does not do that across a matrix product, so this walks the step's jaxpr, puts off every
operation whose result has the factor's shape, and runs those in loops over rows: once for each
reduction, and once to update the state in place. Anything that it does not know is computed
whole, so it changes the memory of a step and, beyond rounding, never its result.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .. import _upstream
from . import gaussian

# The values in one tile. Smaller tiles lose more to XLA's threads than they gain from the cache.
TILE_VALUES = 2**19
# An accelerator waits for the host at every turn of a loop, so it takes few tiles, and large ones.
_ACCELERATOR_TILES = 16
_ACCELERATOR_TILE_VALUES = 2**22

_ALGEBRA = gaussian.gram_by_rows.__code__.co_filename
_ELEMENTWISE = {
    *("abs", "add", "add_any", "and", "clamp", "convert_element_type", "copy", "div", "eq", "exp"),
    *("ge", "gt", "integer_pow", "is_finite", "le", "log", "lt", "max", "min", "mul", "ne", "neg"),
    *("not", "or", "pow", "rsqrt", "select_n", "sign", "sqrt", "square", "stop_gradient", "sub"),
}
_REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "reduce_sum": jnp.add,
    "reduce_max": jnp.maximum,
    "reduce_min": jnp.minimum,
    "reduce_and": jnp.logical_and,
    "reduce_or": jnp.logical_or,
}


@dataclasses.dataclass(eq=False)
class _Deferred:
    """An array of the factor's shape, or its transpose, that has not been computed."""

    equation: Any
    operands: list[Any]
    axes: list[int | None]
    """Which axis of each operand runs over the rows, if any."""
    whole: Any = None

    @property
    def aval(self) -> Any:
        return self.equation.outvars[0].aval


class RowTiler:
    """Evaluates a jaxpr, a few rows at a time where it works on arrays of the factor's `shape`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._dim, rank = shape
        self._shapes = (shape, shape[::-1])
        self._cpu_rows = min(max(TILE_VALUES // rank, 1), self._dim)
        few = -(-self._dim // _ACCELERATOR_TILES)
        self._accelerator_rows = min(max(_ACCELERATOR_TILE_VALUES // rank, few), self._dim)

    def evaluate(self, jaxpr: Any, arguments: Sequence[Any], replaces: Sequence[Any]) -> list[Any]:
        """The jaxpr's outputs. Each may take over the memory of its entry in `replaces`."""
        outputs = self._run(jaxpr, [], list(arguments))
        places = [
            place
            for place, (new, old) in enumerate(zip(outputs, replaces, strict=False))
            if isinstance(new, _Deferred)
            and new.whole is None
            and (new.aval.shape, new.aval.dtype) == (old.shape, old.dtype)
        ]
        if places:
            updated = self._update([outputs[i] for i in places], [replaces[i] for i in places])
            for place, array in zip(places, updated, strict=True):
                outputs[place] = array
        return [self._whole(value) for value in outputs]

    def _run(self, jaxpr: Any, constants: Sequence[Any], arguments: list[Any]) -> list[Any]:
        variables = (*(jaxpr.constvars if constants else ()), *jaxpr.invars)
        known = dict(zip(variables, (*constants, *arguments), strict=True))

        def read(atom: Any) -> Any:
            return atom.val if hasattr(atom, "val") else known[atom]

        for equation in jaxpr.eqns:
            results = self._apply(equation, [read(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, equation: Any, operands: list[Any]) -> list[Any]:
        name = equation.primitive.name
        makes_large = any(getattr(v.aval, "shape", None) in self._shapes for v in equation.outvars)
        takes_deferred = any(isinstance(x, _Deferred) and x.whole is None for x in operands)
        takes_large = any(getattr(v.aval, "shape", None) in self._shapes for v in equation.invars)
        if (makes_large or takes_large) and (inner := _upstream.called_jaxpr(equation)):
            if equation.params.get("name") == "gram" and _upstream.source_of(inner) == _ALGEBRA:
                return [self._gram(self._whole(operands[0]))]
            return self._run(inner.jaxpr, inner.consts, operands)
        if makes_large and (axes := self._row_axes(equation)) is not None:
            return [_Deferred(equation, operands, axes)]
        if takes_deferred and name in _REDUCTIONS and not makes_large:
            return [self._reduce(equation, operands[0])]
        return _upstream.bind(equation, [self._whole(x) for x in operands])

    def _row_axes(self, equation: Any) -> list[int | None] | None:
        """The operands' row axes, or `None` if rows of the result cannot be made apart."""
        name, params = equation.primitive.name, equation.params
        if len(equation.outvars) != 1:
            return None
        axis = equation.outvars[0].aval.shape.index(self._dim)
        shapes = [atom.aval.shape for atom in equation.invars]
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

    def _whole(self, value: Any) -> Any:
        if not isinstance(value, _Deferred):
            return value
        if value.whole is None:
            (value.whole,) = _upstream.bind(
                value.equation, [self._whole(x) for x in value.operands]
            )
        return value.whole

    def _gram(self, factor: jax.Array) -> jax.Array:
        """Chosen here and not in `gram`, since stored fits are recognised by its trace."""
        in_few = functools.partial(gaussian.gram_by_rows, rows=self._accelerator_rows)
        return lax.platform_dependent(factor, cpu=gaussian.gram, default=in_few)

    def _over_tiles(self, step: Callable[[int, Any, Any], Any], first: Any) -> Any:
        """A loop over `step(rows, i, carry)`, with tiles that suit what it is compiled for."""

        def loop(rows: int, first: Any) -> Any:
            return lax.fori_loop(0, -(-self._dim // rows), functools.partial(step, rows), first)

        return lax.platform_dependent(
            first,
            cpu=functools.partial(loop, self._cpu_rows),
            default=functools.partial(loop, self._accelerator_rows),
        )

    def _tiles(
        self, values: list[_Deferred], start: Any, rows: int, current: dict[int, Any]
    ) -> list[Any]:
        """Some rows of `values` from `start`. `current` maps arrays, by id, to their stand-ins."""
        sliced: dict[tuple[int, int], Any] = {}
        order: dict[int, _Deferred] = {}

        def gather(node: _Deferred) -> None:
            for operand, axis in zip(node.operands, node.axes, strict=True):
                if axis is None:
                    continue
                if isinstance(operand, _Deferred) and operand.whole is None:
                    if id(operand) not in order:
                        gather(operand)
                elif (id(operand), axis) not in sliced:
                    array = current.get(id(operand), self._whole(operand))
                    sliced[id(operand), axis] = lax.dynamic_slice_in_dim(array, start, rows, axis)
            order[id(node)] = node

        for value in values:
            gather(value)
        made: dict[int, Any] = {}
        for key, node in order.items():
            operands = [
                self._whole(x) if axis is None else made.get(id(x), sliced.get((id(x), axis)))
                for x, axis in zip(node.operands, node.axes, strict=True)
            ]
            shape = tuple(rows if size == self._dim else size for size in node.aval.shape)
            changes = {"shape": shape} if "shape" in node.equation.params else {}
            (made[key],) = _upstream.bind(node.equation, operands, **changes)
        return [made[id(value)] for value in values]

    def _settle(self, values: list[_Deferred]) -> None:
        """Compute, outside any loop, the operands that every tile needs whole."""
        seen, todo = set(), list(values)
        while todo:
            node = todo.pop()
            for operand, axis in zip(node.operands, node.axes, strict=True):
                if axis is None:
                    self._whole(operand)
                elif isinstance(operand, _Deferred) and id(operand) not in seen:
                    seen.add(id(operand))
                    todo.append(operand)

    def _starts(self, i: Any, rows: int, axis: int) -> tuple[Any, Any]:
        """A tile's first row, and which of its rows are new: the last overlaps the one before."""
        start = jnp.minimum(i * rows, self._dim - rows)
        return start, jnp.expand_dims(start + jnp.arange(rows) >= i * rows, 1 - axis)

    def _reduce(self, equation: Any, value: _Deferred) -> Any:
        self._settle([value])
        axis, aval = value.aval.shape.index(self._dim), equation.outvars[0].aval
        combine, over_rows = _REDUCTIONS[equation.primitive.name], axis in equation.params["axes"]

        def step(rows: int, i: Any, total: Any) -> Any:
            start, is_new = self._starts(i, rows, axis)
            (tile,) = self._tiles([value], start, rows, {})
            if over_rows and combine is jnp.add:  # the others do not mind a row twice
                tile = jnp.where(is_new, tile, 0)
            (part,) = _upstream.bind(equation, [tile])
            if over_rows:
                return jnp.where(i == 0, part, combine(total, part))
            return lax.dynamic_update_slice_in_dim(total, part, start, 0)

        return self._over_tiles(step, jnp.zeros(aval.shape, aval.dtype))

    def _update(self, values: list[_Deferred], old: list[Any]) -> list[Any]:
        self._settle(values)

        def step(rows: int, i: Any, arrays: list[Any]) -> list[Any]:
            start, _ = self._starts(i, rows, 0)
            axes = [array.shape.index(self._dim) for array in arrays]

            def over_old(tile: Any, array: Any, axis: int) -> Any:
                _, is_new = self._starts(i, rows, axis)
                return jnp.where(is_new, tile, lax.dynamic_slice_in_dim(array, start, rows, axis))

            def new_tiles(arrays: list[Any]) -> list[Any]:
                current = dict(zip(map(id, old), arrays, strict=True))
                return list(map(over_old, self._tiles(values, start, rows, current), arrays, axes))

            def no_tiles(arrays: list[Any]) -> list[Any]:
                return [jnp.zeros(x.shape, x.dtype) for x in jax.eval_shape(new_tiles, arrays)]

            # The branch is always taken. It makes XLA finish every read before the first write;
            # without it, XLA copies the whole arrays on each turn to be safe.
            tiles = lax.cond(start >= 0, new_tiles, no_tiles, arrays)
            return list(
                map(lax.dynamic_update_slice_in_dim, arrays, tiles, [start] * len(axes), axes)
            )

        return self._over_tiles(step, old)

"""The traced step and draw of one kernel on one kind of data."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .. import _upstream
from .._collect.selection import Selection
from .._runtime.arguments import Arguments
from .._runtime.constants import LargeConstants
from .._runtime.digest import ProgramSurvey
from .advance import Advance
from .chains import Chains
from .fields import Fields
from .kernels import binds_data


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What a program is traced from, apart from the model's arguments and the state."""

    kernel: Any
    postprocess_fn: Callable[[Any], Any] | None
    chains: Chains
    fields: Fields
    num_warmup: int
    thinning: int
    device: Any
    x64: bool
    common: tuple[int, ...]
    lifted_bytes: int | None
    """Constants of this size or more are passed in."""


class Program:
    """Traced once, and kept for later runs that it fits."""

    def __init__(self, recipe: Recipe, arguments: Arguments, traced: list[Any], state: Any) -> None:
        self.recipe = recipe
        self._arguments = arguments
        self._bound = traced if binds_data(recipe.kernel) else []
        self._advance: Advance | None = None
        kernel, chains = recipe.kernel, recipe.chains
        batch = chains.count if chains.vectorized else None
        one = chains.of_chain(state)
        fields = self.fields = recipe.fields.resolve(one)

        def step(state: Any, traced: list[Any]) -> Any:
            return kernel.sample(state, *arguments.join(traced))

        def draw(state: Any, traced: list[Any]) -> Any:
            postprocess = recipe.postprocess_fn or kernel.postprocess_fn(*arguments.join(traced))
            return fields.draw(state, postprocess, batch)

        # The advance calls these two, and so finds their traces in JAX's cache.
        self._step, self._draw = jax.jit(step), jax.jit(draw)
        drawn = self._draw.trace(one, traced)
        # Stock runs the model once more, for the shapes. So do we: a model may count its calls.
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[bool(batch) :], x.dtype),
            jax.eval_shape(lambda *arguments: draw(*arguments), one, traced),
        )
        self._selections = {
            prefix: fields.select(shapes, one, prefix) for prefix in ("", "warmup_")
        }
        stepped = self._step.trace(one, traced)
        self._jaxprs = (stepped.jaxpr, drawn.jaxpr)
        # A weakly typed leaf, such as a Python 0, takes on the dtype that the step gives it.
        self._dtypes = [info.dtype for info in jax.tree.leaves(stepped.out_info)]
        self._kinds = [_kind((state, traced)), _kind((self.conform(state), traced))]
        least = None if _upstream.runs_eagerly() else recipe.lifted_bytes
        self.constants = LargeConstants(self._jaxprs, least)
        if self.constants.values:
            both = self._step, self._draw
            self._step, self._draw = (self._lifted(function, len(traced)) for function in both)

    def _lifted(self, function: Any, count: int) -> Any:
        lifted = self.constants.lift(function)
        return lambda state, inputs: lifted((state, inputs[:count]), inputs[count:])

    def selection(self, warmup: bool) -> Selection:
        return self._selections["warmup_" if warmup else ""]

    @functools.cached_property
    def survey(self) -> ProgramSurvey:
        return ProgramSurvey(*self._jaxprs)

    def fits(self, recipe: Recipe, arguments: Arguments, traced: list[Any], state: Any) -> bool:
        return (
            recipe == self.recipe
            and arguments.same_as(self._arguments)
            and _kind((state, traced)) in self._kinds
            and all(jnp.array_equal(*pair) for pair in zip(self._bound, traced, strict=False))
        )

    def conform(self, state: Any) -> Any:
        """`state` with the dtypes that it has after a step."""
        leaves, structure = jax.tree.flatten(state)
        cast = [
            x if isinstance(x, jax.Array) and x.dtype == dtype else jnp.asarray(x, dtype)
            for x, dtype in zip(leaves, self._dtypes, strict=True)
        ]
        return jax.tree.unflatten(structure, cast)

    def advance(self, rows: int, state: Any, traced: list[Any]) -> Advance:
        """The compiled advance, with room for at least `rows` draws.

        `traced` is followed by the large constants.
        """
        if self._advance is None or not self._advance.serves(rows, traced):
            selection, draw = self.selection(False), self._draw
            self._advance = Advance(
                self._step,
                lambda state, traced: selection.pick(draw(state, traced)),
                selection.schema,
                self.recipe.chains,
                self.recipe.thinning,
                self._staying_common(),
                rows,
                state,
                traced,
            )
        return self._advance

    def _staying_common(self) -> set[int]:
        """The leaves that are the same in every chain at every step, such as the step number."""
        common, leaves = set(self.recipe.common), range(len(self._dtypes))
        needs = {
            leaf: _upstream.prune_jaxpr(self._jaxprs[0], [i == leaf for i in leaves])[2]
            for leaf in common
        }
        while lost := {k for k in common if any(needs[k][i] and i not in common for i in leaves)}:
            common -= lost
        return common


def _kind(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(aval.shape, aval.dtype) for aval in map(jax.typeof, leaves)]

"""`DrawFunction`: a function of one draw, traced."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax

from .._chunked.steps import Chunking
from .._runtime.devices import without_keys
from .._runtime.types import PyTree, Shape
from .._tracing.float64 import x64_if
from .._tracing.traced import Traced

Row = Mapping[str, Any]
"""One draw of each input, by the input's name."""


@dataclasses.dataclass(frozen=True)
class DrawFunction:
    """One stage or several, such as a guide and then a model. Each returns a list of arrays.

    A stage takes the inputs that it `reads`, and then the results of the stage before it. Stock
    maps its stages one after the other, so we do too, and get the same rounding.
    """

    stages: tuple[Traced, ...]
    reads: tuple[tuple[str, ...], ...]
    shapes: PyTree
    """The pytree that the function returns, before `only` has cut it down."""
    in_float64: bool = False
    """Whether it computes in float64 inside, and so must be compiled with x64 on."""

    @classmethod
    def of(cls, function: Callable[[Row], PyTree], row: Mapping[str, Shape]) -> "DrawFunction":
        """Trace a function from a row with these shapes to a pytree of arrays."""
        return cls((), (), []).then(lambda row, _: function(row), row)

    def then(
        self, function: Callable[[Row, PyTree], PyTree], row: Mapping[str, Shape]
    ) -> "DrawFunction":
        """Add a stage, which is given the row and what this function returns."""
        names, returned = tuple(row), []

        def stage(inputs: list[jax.Array], earlier: list[jax.Array]) -> list[jax.Array]:
            before = jax.tree.unflatten(jax.tree.structure(self.shapes), earlier)
            result = function(dict(zip(names, inputs, strict=True)), before)
            result = jax.tree.map(jax.numpy.asarray, result)
            returned.append(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), result))
            return [without_keys(leaf) for leaf in jax.tree.leaves(result)]

        traced = Traced.of(stage, list(row.values()), self.results)
        return DrawFunction((*self.stages, traced), (*self.reads, names), returned[0])

    def only(self, leaves: Sequence[int]) -> Self:
        """Cut it down to some leaves of its result, and to the inputs that they need."""
        stages: list[Traced] = []
        reads: list[tuple[str, ...]] = []
        for stage, names in zip(self.stages[::-1], self.reads[::-1], strict=True):
            cut = stage.only(leaves)
            leaves = [number for number, is_used in enumerate(cut.used[len(names) :]) if is_used]
            reads.insert(0, tuple(n for n, used in zip(names, cut.used, strict=False) if used))
            stages.insert(0, dataclasses.replace(cut, used=(True,) * sum(cut.used)))
        return dataclasses.replace(self, stages=tuple(stages), reads=tuple(reads))

    def only_site(self, name: str) -> Self:
        """`only`, for one entry of a function that returns a dict of arrays."""
        paths = [path for path, _ in jax.tree.leaves_with_path(self.shapes)]
        return self.only([paths.index((jax.tree_util.DictKey(name),))])

    def in_chunks(self, chunking: Chunking | None = None) -> Self:
        """The same function, with each stage that calls a chunked model cut as one."""
        fused = (chunking or Chunking()).fused
        with x64_if(self.in_float64):
            return dataclasses.replace(self, stages=tuple(map(fused, self.stages)))

    def with_own_constants(self) -> Self:
        """The same function, which no longer sees changes to the arrays that it used."""
        with x64_if(self.in_float64):
            stages = tuple(stage.with_own_constants() for stage in self.stages)
        return dataclasses.replace(self, stages=stages)

    @property
    def inputs(self) -> list[str]:
        """The names that any stage reads."""
        return list(dict.fromkeys(name for names in self.reads for name in names))

    @property
    def results(self) -> list[Shape]:
        """The arrays that it returns, with random keys as their integers."""
        return list(self.stages[-1].leaf_shapes) if self.stages else []


def row_bytes(shapes: Sequence[Shape]) -> int:
    return sum(shape.size * shape.dtype.itemsize for shape in shapes)

"""What a traced model does across the rows of a minibatch, by the rules of `_tiling`."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import jax.numpy as jnp
from scipy.cluster.hierarchy import DisjointSet

from .._tiling.bodies import bodies, invariants
from .._tiling.graph import Graph, Node, Value, all_equations
from .._tiling.rules import Dimension, Fold, dimensions

ADDING = """
    add add_any broadcast_in_dim concatenate convert_element_type dynamic_slice gather neg
    reduce_sum reshape select_n slice squeeze stack sub transpose
""".split()  # noqa: SIM905
MULTIPLYING = "dot_general", "mul"


class Statistic(NamedTuple):
    """How a value depends on a fold over the rows."""

    feeds_rows: bool
    """Whether the fold has gone back into some value that has an element for each row."""
    is_curved: bool
    """Whether it is anything but a sum of the rows' terms, which scaling makes the whole data's."""
    fold: str


class RowAxes:
    """The axes of a graph's values that share a dimension with the rows of its columns."""

    def __init__(self, graph: Graph, columns: Iterable[Value]) -> None:
        self._graph, self._dimensions = graph, {node: dimensions(node) for node in graph.nodes}
        self._axes = DisjointSet(["rows"])
        for column in columns:
            self._join("rows", (column, 0))
        for node, own in self._dimensions.items():
            for along in own:
                if along.length > 1:  # an axis of one element may only be broadcast
                    self._join(*_axes_of(node, along))

    def _join(self, *axes: object) -> None:
        for axis in axes:
            self._axes.add(axis)
            self._axes.merge(axes[0], axis)

    def _are_rows(self, axes: Iterable[object]) -> bool:
        return any(axis in self._axes and self._axes.connected(axis, "rows") for axis in axes)

    def has_rows(self, value: Value) -> bool:
        return self._are_rows((value, axis) for axis in range(len(value.shape)))

    def statistics(self, state: Collection[Value]) -> dict[Value, Statistic]:
        """The values that depend on a fold over the rows, but for folds that update `state`."""
        tracked = set(state)
        for node in reversed(self._graph.nodes):
            if any(value in tracked and not self.has_rows(value) for value in node.results):
                tracked.update(node.operands)
        found: dict[Value, Statistic] = {}
        counts: set[Value] = set()  # made of literals alone, as `jnp.ones(len(y))` is
        for node in self._graph.nodes:
            if all(x in counts or (x.array is not None and not x.shape) for x in node.operands):
                counts.update(node.results)
                continue
            steering = steering_of(node, self.has_rows)
            causes = [
                found[x] for n, x in enumerate(node.operands) if x in found and n not in steering
            ]
            if causes and not _is_linear(node, [value in found for value in node.operands]):
                causes = [cause._replace(is_curved=True) for cause in causes]
            if tracked.isdisjoint(node.results) or self.has_rows(node.results[0]):
                causes += self._folds(node)
            for value in node.results if causes else ():
                worst = max(causes)
                found[value] = worst._replace(feeds_rows=worst.feeds_rows or self.has_rows(value))
        return found

    def _folds(self, node: Node) -> list[Statistic]:
        is_solving = any(call.primitive.name == "custom_linear_solve" for call in node.calls)
        if is_solving and node.name == "reduce_max":  # JAX's solvers rescale by it, and undo that
            return []
        return [
            Statistic(False, along.linear_in is None, _name_of(fold))
            for along in self._dimensions[node]
            if isinstance(fold := along.results[0], Fold) and self._are_rows(_axes_of(node, along))
        ]


def is_solver(node: Node) -> bool:
    """Whether it loops until a test is met, inside a function with its own rule for derivatives."""
    return (
        bool(bodies(node))
        and any(call.primitive.name.startswith("custom_") for call in node.calls)
        and any(each.primitive.name == "while" for each in all_equations([node.equation]))
    )


def steering_of(node: Node, has_rows: Callable[[Value], bool]) -> set[int]:
    """The operands that only steer a solver over the rows, as its step size and tolerance do."""
    if not is_solver(node) or not any(map(has_rows, node.operands)):
        return set()
    in_body = invariants(node)[node.params.get("cond_nconsts", 0) :]
    return {n for n, x in enumerate(node.operands) if not x.shape and n not in in_body}


def _axes_of(node: Node, along: Dimension) -> list[tuple[Value, int]]:
    pairs = zip([*node.operands, *node.results], [*along.operands, *along.results], strict=True)
    return [(value, axis) for value, axis in pairs if isinstance(axis, int)]


def _name_of(fold: Fold) -> str:
    names = {Fold.SUM: "sum or mean", Fold.SCATTER: "total by group"}
    return names.get(fold, "test" if fold in (Fold.ALL, Fold.ANY) else fold.value)


def _is_linear(node: Node, are_folded: list[bool]) -> bool:
    """Whether an operation is linear in these operands together."""
    if not all(is_real(x) for x, is_in in zip(node.operands, are_folded, strict=True) if is_in):
        return node.name in ("convert_element_type", "reduce_sum")  # a count, on its way to floats
    if node.name in MULTIPLYING or node.name == "div":
        return sum(are_folded) == 1 and (node.name != "div" or are_folded[0])
    return node.name in ADDING and is_real(node.results[0])


def is_real(value: Value) -> bool:
    return jnp.issubdtype(getattr(value.aval, "dtype", bool), jnp.inexact)

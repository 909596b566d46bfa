"""What a traced model does across the rows of a minibatch, by the rules of `_tiling`."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from .._tiling.graph import Graph, Node, Value
from .._tiling.rules import Dimension, Fold, dimensions

_ADDING = """
    add add_any broadcast_in_dim concatenate convert_element_type dynamic_slice gather neg
    reduce_sum reshape select_n slice squeeze stack sub transpose
"""
_MULTIPLYING = "dot_general", "mul"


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
            causes = [found[value] for value in node.operands if value in found]
            if causes and not _is_linear(node, [value in found for value in node.operands]):
                causes = [cause._replace(is_curved=True) for cause in causes]
            if tracked.isdisjoint(node.results) or self.has_rows(node.results[0]):
                causes += self._folds(node)
            for value in node.results if causes else ():
                worst = max(causes)
                found[value] = worst._replace(feeds_rows=worst.feeds_rows or self.has_rows(value))
        return found

    def _folds(self, node: Node) -> list[Statistic]:
        return [
            Statistic(False, along.linear_in is None, _name_of(fold))
            for along in self._dimensions[node]
            if isinstance(fold := along.results[0], Fold) and self._are_rows(_axes_of(node, along))
        ]


def _axes_of(node: Node, along: Dimension) -> list[tuple[Value, int]]:
    pairs = zip([*node.operands, *node.results], [*along.operands, *along.results], strict=True)
    return [(value, axis) for value, axis in pairs if isinstance(axis, int)]


def _name_of(fold: Fold) -> str:
    names = {Fold.SUM: "sum or mean", Fold.SCATTER: "total by group"}
    return names.get(fold, "test" if fold in (Fold.ALL, Fold.ANY) else fold.value)


def _is_linear(node: Node, are_folded: list[bool]) -> bool:
    """Whether an operation is linear in these operands together."""
    if not all(_is_real(x) for x, is_in in zip(node.operands, are_folded, strict=True) if is_in):
        return node.name in ("convert_element_type", "reduce_sum")  # a count, on its way to floats
    if node.name in _MULTIPLYING or node.name == "div":
        return sum(are_folded) == 1 and (node.name != "div" or are_folded[0])
    return node.name in _ADDING.split() and _is_real(node.results[0])


def _is_real(value: Value) -> bool:
    return jnp.issubdtype(getattr(value.aval, "dtype", bool), jnp.inexact)


def degrees(once: Graph, twice: Graph) -> Sequence[set[float]]:
    """For the sum of each output, the powers of the batch's size to which its terms are in scale.

    The graphs are of one model, on a batch and on one of twice the rows. A sum over the rows has
    the degree 1, and a mean 0. Whatever else makes one value of many rows counts as a sum.
    """
    if [node.name for node in once.nodes] != [node.name for node in twice.nodes]:
        return [set() for _ in once.outputs]
    known: dict[Value, set[float]] = {}

    def of(value: Value, other: Value) -> set[float]:
        return known[value] if value in known else _degree_of_constant(value, other)

    for node, twin in zip(once.nodes, twice.nodes, strict=True):
        pairs = list(zip(node.operands, twin.operands, strict=False))
        if node.name in _MULTIPLYING or node.name == "div":
            sign = -1 if node.name == "div" else 1
            found = {round(a + sign * b, 3) for a in of(*pairs[0]) for b in of(*pairs[1])}
        else:  # indices and conditions only choose among the terms
            terms = [pair for pair in pairs if _is_real(pair[0])] or pairs
            found = set().union(*(of(*pair) for pair in terms)) if pairs else {0.0}
        may_sum = any(a.shape != b.shape for a, b in pairs)
        for value, other in zip(node.results, twin.results, strict=True):
            own = {0.0} if getattr(value.aval, "dtype", None) == bool else found  # noqa: E721
            known[value] = {x + (may_sum and value.shape == other.shape) for x in own}
    outputs = zip(once.outputs, twice.outputs, strict=True)
    return [{x + (a.shape != b.shape) for x in of(a, b)} for a, b in outputs]


def _degree_of_constant(value: Value, other: Value) -> set[float]:
    """A zero or an infinity has any degree, and so adds none."""
    is_numeric = value.array is not None and isinstance(value.aval.dtype, np.dtype)
    if not is_numeric or other.array is None or (value.shape and value.shape == other.shape):
        return {0.0}
    before, after = (float(np.abs(np.asarray(x.array)).max(initial=0)) for x in (value, other))
    if 0 < before < math.inf and 0 < after < math.inf:
        return {round(math.log2(after / before), 3)}
    return {0.0} if value.shape else set()

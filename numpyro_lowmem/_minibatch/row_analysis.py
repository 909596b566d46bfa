"""Analyse how a traced log density depends on the rows of a minibatch.

`RowAxes` finds the axes that run over the rows, and the values that depend on a *fold*: a
reduction over such an axis. `GrowthAnalysis` finds how each term grows with the rows. It compares
the programs for a batch and for one of twice the rows: a number that differs between them was
computed from the batch's length.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from .._tiling.control_flow import bodies_of, invariant_operands
from .._tiling.graph import Graph, Node, Value
from .._tiling.rules import Dimension, Fold, dimensions
from .._tracing.jaxpr import is_literal, iter_equations

_ADDITIVE = """
    add add_any broadcast_in_dim concatenate convert_element_type dynamic_slice gather neg
    reduce_sum reshape select_n slice squeeze stack sub transpose
""".split()  # noqa: SIM905
_MULTIPLICATIVE = "dot_general", "mul"
_INDEXING = "dynamic_slice", "gather", "slice"
_EXTREMES = "reduce_and", "reduce_max", "reduce_min", "reduce_or"
_POWERS = {"abs": 1, "sqrt": 0.5, "rsqrt": -0.5, "square": 2}


class RowStatistic(NamedTuple):
    """How a value depends on a fold over the rows."""

    feeds_rows: bool
    """Whether the fold has been broadcast back into a value with an element for each row."""
    is_nonlinear: bool
    """Whether it is anything but a sum over the rows. Only a sum can be scaled to all the data."""
    fold: str
    """The fold's name in messages."""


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
                    self._join(*_dimension_axes(node, along))

    def _join(self, *axes: object) -> None:
        for axis in axes:
            self._axes.add(axis)
            self._axes.merge(axes[0], axis)

    def _are_rows(self, axes: Iterable[object]) -> bool:
        return any(axis in self._axes and self._axes.connected(axis, "rows") for axis in axes)

    def has_rows(self, value: Value) -> bool:
        return self._are_rows((value, axis) for axis in range(len(value.shape)))

    def statistics(self, state: Collection[Value]) -> dict[Value, RowStatistic]:
        """Return the values that depend on a fold over the rows, unless that updates `state`."""
        tracked = set(state)
        for node in reversed(self._graph.nodes):
            if any(value in tracked and not self.has_rows(value) for value in node.results):
                tracked.update(node.operands)
        found: dict[Value, RowStatistic] = {}
        counts: set[Value] = set()  # made of literals alone, as `jnp.ones(len(y))` is
        for node in self._graph.nodes:
            if all(x in counts or (x.array is not None and not x.shape) for x in node.operands):
                counts.update(node.results)
                continue
            settings = _solver_settings(node, self.has_rows)
            causes = [
                found[x] for n, x in enumerate(node.operands) if x in found and n not in settings
            ]
            if causes and not _is_linear(node, [value in found for value in node.operands]):
                causes = [cause._replace(is_nonlinear=True) for cause in causes]
            if tracked.isdisjoint(node.results) or self.has_rows(node.results[0]):
                causes += self._folds(node)
            for value in node.results if causes else ():
                worst = max(causes)
                found[value] = worst._replace(feeds_rows=worst.feeds_rows or self.has_rows(value))
        return found

    def _folds(self, node: Node) -> list[RowStatistic]:
        is_solving = any(call.primitive.name == "custom_linear_solve" for call in node.calls)
        if is_solving and node.name == "reduce_max":  # JAX's solvers rescale by it, and undo that
            return []
        return [
            RowStatistic(False, along.linear_in is None, _fold_name(fold))
            for along in self._dimensions[node]
            if isinstance(fold := along.results[0], Fold)
            and self._are_rows(_dimension_axes(node, along))
        ]


def _is_solver(node: Node) -> bool:
    """Recognise an iterative solver: a `while` loop inside a function with a custom derivative."""
    return (
        bool(bodies_of(node))
        and any(call.primitive.name.startswith("custom_") for call in node.calls)
        and any(each.primitive.name == "while" for each in iter_equations([node.equation]))
    )


def _solver_settings(node: Node, has_rows: Callable[[Value], bool]) -> set[int]:
    """Return the operands that only tune a solver over the rows, such as its step and tolerance."""
    if not _is_solver(node) or not any(map(has_rows, node.operands)):
        return set()
    in_body = invariant_operands(node)[node.params.get("cond_nconsts", 0) :]
    return {n for n, x in enumerate(node.operands) if not x.shape and n not in in_body}


def _dimension_axes(node: Node, along: Dimension) -> list[tuple[Value, int]]:
    pairs = zip([*node.operands, *node.results], [*along.operands, *along.results], strict=True)
    return [(value, axis) for value, axis in pairs if isinstance(axis, int)]


def _fold_name(fold: Fold) -> str:
    names = {Fold.SUM: "sum or mean", Fold.SCATTER: "total by group"}
    return names.get(fold, "test" if fold in (Fold.ALL, Fold.ANY) else fold.value)


def _is_linear(node: Node, are_folded: list[bool]) -> bool:
    """Return whether an operation is jointly linear in the marked operands."""
    if not all(_is_real(x) for x, is_in in zip(node.operands, are_folded, strict=True) if is_in):
        return node.name in ("convert_element_type", "reduce_sum")  # a count, on its way to floats
    if node.name in _MULTIPLICATIVE or node.name == "div":
        return sum(are_folded) == 1 and (node.name != "div" or are_folded[0])
    return node.name in _ADDITIVE and _is_real(node.results[0])


def _is_real(value: Value) -> bool:
    return jnp.issubdtype(getattr(value.aval, "dtype", bool), jnp.inexact)


class GrowthTerm(NamedTuple):
    """A term of a sum, which is proportional to the batch size to the power of its `degree`."""

    sums: float
    """The power that comes from sums over the data. An unknown use of many rows counts as one."""
    length: float
    """The power that comes from the batch's length. It is infinite if no power fits."""

    @property
    def degree(self) -> float:
        return round(self.sums + self.length, 3)


_CONSTANT, _IRREGULAR = GrowthTerm(0, 0), GrowthTerm(0, math.inf)


class GrowthAnalysis:
    """Finds the `GrowthTerm`s of a graph's outputs."""

    def __init__(
        self, graph: Graph, columns: Sequence[Value], has_rows: Callable[[Value], bool]
    ) -> None:
        self._has_rows = has_rows
        self._order = {node: number for number, node in enumerate(graph.nodes)}
        self._known: dict[tuple[Value, Value], set[GrowthTerm]] = {}
        self._data = set(columns)
        self._picked: set[Value] = set()  # made from single rows, as `y[0]` is
        for node in graph.nodes:
            if self._data.intersection(node.operands):
                self._data.update(node.results)
            is_pick = node.name in _INDEXING and has_rows(node.operands[0])
            if is_pick or self._picked.intersection(node.operands):
                self._picked.update(x for x in node.results if x in self._data and not has_rows(x))

    def terms(self, value: Value, other: Value, twice: "GrowthAnalysis") -> set[GrowthTerm]:
        """Return the terms of an output's sum. `other` is that output in the graph of `twice`."""
        nodes, other_nodes = self._ancestors(value), twice._ancestors(other)
        forms = [
            [(x.name, len(x.operands), len(x.results)) for x in own] for own in (nodes, other_nodes)
        ]
        if forms[0] != forms[1]:  # as with a Python loop over the rows
            if value not in self._data or _literals(nodes) != _literals(other_nodes):
                return {_IRREGULAR}
            other_nodes, other = nodes, value
        for node, other_node in zip(nodes, other_nodes, strict=True):
            if node.results and (node.results[0], other_node.results[0]) not in self._known:
                self._apply(node, other_node)
        found = self._terms_of(value, other)
        if value in self._picked and found == {_CONSTANT}:
            return {GrowthTerm(1, 0)}
        return {GrowthTerm(x.sums + self._count_row_axes(value, other), x.length) for x in found}

    def _ancestors(self, value: Value) -> list[Node]:
        found, pending = set[Node](), [value]
        while pending:
            if (node := pending.pop().node) is not None and node not in found:
                found.add(node)
                pending += node.operands
        return sorted(found, key=self._order.__getitem__)

    def _count_row_axes(self, value: Value, other: Value) -> int:
        if value is other:
            return self._has_rows(value)
        return sum(a != b for a, b in zip(value.shape, other.shape, strict=False))

    def _terms_of(self, value: Value, other: Value) -> set[GrowthTerm]:
        if (value, other) not in self._known:
            self._known[value, other] = _constant_terms(value, other)
        return self._known[value, other]

    def _apply(self, node: Node, other_node: Node) -> None:
        pairs = list(zip(node.operands, other_node.operands, strict=True))
        axes = max((self._count_row_axes(*pair) for pair in pairs), default=0)
        settings = _solver_settings(node, self._has_rows)
        operands = [self._terms_of(*pair) for n, pair in enumerate(pairs) if n not in settings]
        found = _combine_terms(node, operands, has_rows=axes > 0)
        if not _is_solver(node) and _body_literals(node) != _body_literals(other_node):
            found = {_IRREGULAR}
        for value, other in zip(node.results, other_node.results, strict=True):
            if self._count_row_axes(value, other):  # `RowAxes` judges folds that feed the rows
                own = {x if x.length and x.degree else _CONSTANT for x in found}
            elif not axes or node.name in _INDEXING:
                own = found
            elif value in self._data:
                count = axes if node.name == "reduce_sum" else 1
                own = {GrowthTerm(x.sums + count, x.length) for x in found}
            elif node.name in _EXTREMES:  # of equal elements, however many
                own = found
            else:  # as `jnp.ones(len(y)).sum()`
                own = {GrowthTerm(x.sums, x.length + axes) for x in found}
            self._known[value, other] = own


def _combine_terms(node: Node, operands: list[set[GrowthTerm]], has_rows: bool) -> set[GrowthTerm]:
    """Return the terms of an operation's results, before any sum over the rows."""
    name = node.name
    if name in _MULTIPLICATIVE or name == "div":
        sign, (left, right) = -1 if name == "div" else 1, operands
        if sign < 0 and len(right) > 1 and _has_length(right):
            return {_IRREGULAR}
        return _limit_terms(
            {
                GrowthTerm(a.sums + sign * b.sums, a.length + sign * b.length)
                for a in left
                for b in right
            }
        )
    power = node.params["y"] if name == "integer_pow" else _POWERS.get(name)
    if power is not None and len(operands[0]) == 1:
        return _limit_terms({GrowthTerm(x.sums * power, x.length * power) for x in operands[0]})
    selectors: list[set[GrowthTerm]] = []  # indices and conditions only choose among the terms
    if name in _INDEXING:
        operands, selectors = operands[:1], operands[1:]
    elif name == "select_n":
        if not _is_real(node.results[0]) and has_rows:  # JAX adds the length to negative indices
            return operands[1]
        operands, selectors = operands[1:], operands[:1]
    elif name.startswith("scatter"):
        operands, selectors = operands[::2], operands[1:2]
    elif name == "dynamic_update_slice":
        operands, selectors = operands[:2], operands[2:]
    found = set[GrowthTerm]().union(*operands)
    if (name == "select_n" or not has_rows) and any(map(_has_length, selectors)):
        return {_IRREGULAR}
    if selectors or name in (*_ADDITIVE, "cumsum", "pad", "rev", "split", "unstack"):
        return found
    if _has_length(found):
        return {_IRREGULAR}
    is_test = all(getattr(x.aval, "dtype", None) == np.bool_ for x in node.results)
    return found if found and not is_test else {_CONSTANT}


def _has_length(terms: set[GrowthTerm]) -> bool:
    """Return whether any term uses the batch's length, other than to make a mean."""
    return any(x.length and x.degree for x in terms)


def _limit_terms(terms: set[GrowthTerm]) -> set[GrowthTerm]:
    """Bound the number of terms, which repeated products would multiply without end."""
    if not all(math.isfinite(x.length) for x in terms):
        return {_IRREGULAR}
    if len(terms) > 16:
        return {_IRREGULAR} if _has_length(terms) else {_CONSTANT, GrowthTerm(1, 0)}
    return terms


def _constant_terms(value: Value, other: Value) -> set[GrowthTerm]:
    """Return a constant's terms. A zero or an infinity has any degree, and so adds none."""
    is_numeric = value.array is not None and isinstance(value.aval.dtype, np.dtype)
    if not is_numeric or other.array is None or value.is_streamed:
        return {_CONSTANT}
    if value.shape and value.array is other.array:
        return {_CONSTANT}
    before, after = np.asarray(value.array), np.asarray(other.array)
    if before.shape != after.shape:  # as `np.full(n, 1 / n)`
        before, after = (np.abs(x).max(initial=0) for x in (before, after))
    if np.array_equal(before, after, equal_nan=True):
        return {_CONSTANT} if value.shape or 0 < abs(float(before.real)) < math.inf else set()
    with np.errstate(all="ignore"):
        powers = np.log2(np.abs(after / before))[before != after]
    is_power = np.isfinite(powers).all() and np.ptp(powers) < 1e-3
    return {GrowthTerm(0, float(powers.flat[0]))} if is_power else {_IRREGULAR}


def _body_literals(node: Node) -> set[bytes]:
    """Return the float literals in the bodies of a loop, a branch or a call."""
    atoms = (x for each in list(iter_equations([node.equation]))[1:] for x in each.invars)
    numbers = (np.asarray(x.val) for x in atoms if is_literal(x) and not np.shape(x.val))
    return {x.tobytes() for x in numbers if jnp.issubdtype(x.dtype, jnp.inexact)}


def _literals(nodes: Sequence[Node]) -> set[bytes]:
    """Return the float literals of these operations."""
    given = (x for node in nodes for x in node.operands if x.array is not None and not x.shape)
    found = {np.asarray(x.array).tobytes() for x in given if _is_real(x)}
    return found.union(*map(_body_literals, nodes))

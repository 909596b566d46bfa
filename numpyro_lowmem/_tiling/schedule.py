"""Deciding which values are computed whole, which in chunks, and in which pass over the rows.

It goes by demand. An output is needed whole. A node that must give a whole result does so in a
pass, if it can be cut, and then needs only a chunk of each operand. What is needed only in chunks
is computed inside each pass that reads it, and is never held.
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .control_flow import bodies, dimensions_of
from .graph import Graph, Node, Value
from .rules import Dimension, Fold


class NodeCut(NamedTuple):
    """A node, as it is computed for one chunk of `rows` rows."""

    node: Node
    dimension: Dimension
    rows: int

    @property
    def operands(self) -> Iterator[tuple[Value, int | None]]:
        return zip(self.node.operands, self.dimension.operands, strict=True)

    @property
    def folds(self) -> bool:
        return any(isinstance(result, Fold) for result in self.dimension.results)


@dataclasses.dataclass
class Pass:
    """One loop over the chunks."""

    rows: int
    targets: dict[Value, NodeCut] = dataclasses.field(default_factory=dict)
    """The whole values that it makes."""
    steps: list[NodeCut] = dataclasses.field(default_factory=list)
    sources: list[tuple[Value, int]] = dataclasses.field(default_factory=list)
    """The whole values that it takes chunks of, each with its axis."""

    def is_read(self, value: Value, axis: int) -> bool:
        """Whether a source is read a slab at a time."""
        return value.is_streamed and _can_stream(value, axis, self.rows)


class PassSchedule:
    """The passes and the whole operations of a graph, in an order in which they can run."""

    def __init__(self, graph: Graph, rows_of: Mapping[int, int]) -> None:
        """`rows_of` has the number of rows in an axis of each length, the preferred one first."""
        self._graph, self._rows_of = graph, rows_of
        self.heavy = self._find_heavy()
        """The values over the rows that come from data, or are larger than the state."""
        self._rows = [n for n in dict.fromkeys(rows_of.values()) if self._is_heavy_in(n)]
        self.held: dict[Node, Value] = {}
        """The operations that cannot be cut, each with a value for all rows that it needs."""
        self._whole = set(graph.outputs)
        self._pieces: dict[Value, dict[tuple[int, int], NodeCut | None]] = collections.defaultdict(
            dict
        )
        self._chosen: dict[Node, NodeCut | None] = {}
        for node in reversed(graph.nodes):
            self._demand(node)
        self.tasks = self._in_stages()

    def _has_rows(self, value: Value) -> bool:
        return any(length in self._rows_of for length in value.shape)

    def _find_heavy(self) -> set[Value]:
        operands = {x for node in self._graph.nodes for x in node.operands if x.node is None}
        state = max((x.nbytes for x in operands if not x.is_data), default=0)
        heavy = {x for x in operands if x.is_data and self._has_rows(x)}
        for node in self._graph.nodes:
            follows = not heavy.isdisjoint(node.operands) or bodies(node)
            heavy.update(
                x for x in node.results if self._has_rows(x) and (follows or x.nbytes > state)
            )
        return heavy

    def _is_heavy_in(self, rows: int) -> bool:
        return any(self._rows_of.get(length) == rows for x in self.heavy for length in x.shape)

    def _demand(self, node: Node) -> None:
        """Pass on to a node's operands what is needed of its results."""
        found = dimensions_of(node, self._rows) if self._rows else []
        own = [
            NodeCut(node, d, n)
            for n in self._rows
            for d in found
            if self._rows_of.get(d.length) == n
        ]
        for number, result in enumerate(node.results):
            for axis, rows in (pieces := self._pieces[result]):
                # A chunk of a sum over more rows would take all of those, for every chunk.
                longer = (s for s in own if self._rows.index(s.rows) < self._rows.index(rows))
                usable = () if any(step.folds for step in longer) else found
                fitting = (d for d in usable if d.results[number] == axis and not d.length % rows)
                step = pieces[axis, rows] = next((NodeCut(node, d, rows) for d in fitting), None)
                if step is None:
                    self._whole.add(result)
                else:
                    self._require(step)
        if not (node.equation.effects or self._whole.intersection(node.results)):
            return
        step = own[0] if own else None
        if step and not step.folds and self.heavy.isdisjoint(node.results):
            step = None  # arithmetic on the state, which is held anyway
        self._chosen[node] = step
        if step is not None:
            self._require(step)
            return
        self._whole.update(node.operands)
        made = (x for x in (*node.operands, *node.results) if x.node or x.is_streamed)
        if held := [x for x in made if x in self.heavy]:
            self.held[node] = max(held, key=lambda value: value.nbytes)

    def _require(self, step: NodeCut) -> None:
        for operand, axis in step.operands:
            if axis is None or (operand.is_streamed and not _can_stream(operand, axis, step.rows)):
                self._whole.add(operand)
                if operand in self.heavy and (operand.node or operand.is_streamed):
                    self.held.setdefault(step.node, operand)
            if axis is not None:
                self._pieces[operand].setdefault((axis, step.rows), None)

    def _in_stages(self) -> list[Node | Pass]:
        """Everything runs as early as it can. A stage ends with its passes."""
        ready: dict[Value, int] = collections.defaultdict(int)
        piece_ready: dict[tuple[Value, int | None, int], int] = {}
        direct: dict[int, list[Node]] = collections.defaultdict(list)
        passes: dict[int, dict[int, Pass]] = collections.defaultdict(dict)

        def start(step: NodeCut) -> int:
            stages = (piece_ready.get((x, a, step.rows), ready[x]) for x, a in step.operands)
            return max(stages, default=0)

        last_effect = 0
        for node in self._graph.nodes:
            for result in node.results:
                for (axis, rows), through in self._pieces[result].items():
                    if through is not None:
                        piece_ready[result, axis, rows] = start(through)
            if node not in self._chosen:
                continue
            if (step := self._chosen[node]) is None or self._saves_nothing(step):
                stage = max((ready[x] for x in node.operands), default=0)
                if node.equation.effects:
                    stage = last_effect = max(stage, last_effect)
                direct[stage].append(node)
            else:
                own = passes[start(step)].setdefault(step.rows, Pass(step.rows))
                own.targets.update((x, step) for x in node.results if x in self._whole)
                stage = start(step) + 1
            ready.update(dict.fromkeys(node.results, stage))
        tasks: list[Node | Pass] = []
        for stage in sorted({*direct, *passes}):
            tasks += direct[stage]
            tasks += [self._with_steps(own, stage, ready) for own in passes[stage].values()]
        return tasks

    def _saves_nothing(self, step: NodeCut) -> bool:
        """Whether its result and all its operands are held whole in any case."""
        is_held = (x in self._whole or not (x.node or x.is_streamed) for x in step.node.operands)
        return not step.folds and not bodies(step.node) and all(is_held)

    def _with_steps(self, own: Pass, stage: int, ready: Mapping[Value, int]) -> Pass:
        pending = list(own.targets.values())
        steps: dict[NodeCut, None] = {}
        sources: dict[tuple[Value, int], None] = {}
        while pending:
            if (step := pending.pop()) in steps:
                continue
            steps[step] = None
            for operand, axis in step.operands:
                if axis is None:
                    continue
                through = self._pieces[operand][axis, own.rows]
                if through is None or (operand in self._whole and ready[operand] <= stage):
                    sources[operand, axis] = None
                else:
                    pending.append(through)
        order = {node: number for number, node in enumerate(self._graph.nodes)}
        own.steps, own.sources = sorted(steps, key=lambda step: order[step.node]), list(sources)
        return own


def _can_stream(value: Value, axis: int, rows: int) -> bool:
    """Only NumPy can be read along another axis than its first."""
    return value.shape[axis] == rows and (axis == 0 or hasattr(value.array, "strides"))

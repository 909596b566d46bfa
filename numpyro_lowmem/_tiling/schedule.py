"""Decide which values are computed whole, which in chunks, and in which pass over the rows.

Demand flows backwards from the outputs, which are needed whole. A node that must give a whole
result does so in a pass, if it can be cut, and then needs only a chunk of each operand. A value
that is needed only in chunks is recomputed inside each pass that reads it, and is never held.
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .control_flow import bodies_of, dimensions_of
from .graph import Graph, Node, Value
from .rules import Dimension, Fold


class NodeCut(NamedTuple):
    """A node that is cut along a dimension which runs over `rows` rows."""

    node: Node
    dimension: Dimension
    rows: int

    @property
    def operands(self) -> Iterator[tuple[Value, int | None]]:
        """Each operand with its axis, which is `None` if the operand is needed whole."""
        return zip(self.node.operands, self.dimension.operands, strict=True)

    @property
    def folds(self) -> bool:
        return any(isinstance(result, Fold) for result in self.dimension.results)

    def axis_of(self, result: Value) -> int | Fold:
        """Return the axis of the rows in one of the node's results, or that result's fold."""
        return self.dimension.results[self.node.results.index(result)]


@dataclasses.dataclass
class Pass:
    """One loop over the chunks."""

    rows: int
    targets: dict[Value, NodeCut] = dataclasses.field(default_factory=dict)
    """The whole values that the loop makes, each with the step that gives its parts."""
    steps: list[NodeCut] = dataclasses.field(default_factory=list)
    """The loop's body, in order."""
    sources: list[tuple[Value, int]] = dataclasses.field(default_factory=list)
    """The whole values that the loop slices, each with its axis."""

    @property
    def shared(self) -> list[Value]:
        """The values that every chunk needs whole."""
        return [x for step in self.steps for x, axis in step.operands if axis is None]

    def streams(self, value: Value, axis: int) -> bool:
        """Return whether a source is read a slab at a time."""
        return value.is_streamed and _can_stream(value, axis, self.rows)


class PassSchedule:
    """A graph's passes and uncut nodes, as `tasks` in an order in which they can run."""

    def __init__(self, graph: Graph, rows_of: Mapping[int, int]) -> None:
        """`rows_of` maps each length of axis to its number of rows, the preferred one first."""
        self.graph, self._rows_of = graph, rows_of
        self.heavy = self._find_heavy()
        """The values over the rows that come from data, or are larger than the state."""
        heavy_rows = {rows_of.get(length) for x in self.heavy for length in x.shape}
        self._row_counts = [n for n in dict.fromkeys(rows_of.values()) if n in heavy_rows]
        self.uncut: dict[Node, Value] = {}
        """The nodes that need a heavy value whole, each with that value."""
        self._whole = set(graph.outputs)
        # For each value, by axis and number of rows, the step that makes a chunk of it. With `None`
        # the chunk is sliced from the whole value.
        self._producers: dict[Value, dict[tuple[int, int], NodeCut | None]]
        self._producers = collections.defaultdict(dict)
        # For each node that must give a whole result, the step that does so in a pass, if any.
        self._chosen: dict[Node, NodeCut | None] = {}
        for node in reversed(graph.nodes):
            self._propagate_demand(node)
        self.tasks = self._order_tasks()

    def _has_rows(self, value: Value) -> bool:
        return any(length in self._rows_of for length in value.shape)

    def _find_heavy(self) -> set[Value]:
        inputs = {x for node in self.graph.nodes for x in node.operands if x.node is None}
        state_bytes = max((x.nbytes for x in inputs if not x.is_data), default=0)
        heavy = {x for x in inputs if x.is_data and self._has_rows(x)}
        for node in self.graph.nodes:
            inherits = not heavy.isdisjoint(node.operands) or bodies_of(node)
            over_rows = filter(self._has_rows, node.results)
            heavy.update(x for x in over_rows if inherits or x.nbytes > state_bytes)
        return heavy

    def _propagate_demand(self, node: Node) -> None:
        """Derive what is needed of a node's operands from what is needed of its results."""
        counts = self._row_counts
        found = dimensions_of(node, counts) if counts else []
        cuts = [
            NodeCut(node, d, n) for n in counts for d in found if self._rows_of.get(d.length) == n
        ]
        for index, result in enumerate(node.results):
            for axis, rows in (producers := self._producers[result]):
                # A chunk of a sum over more rows would take all of those, for every chunk.
                longer = (cut for cut in cuts if counts.index(cut.rows) < counts.index(rows))
                usable = () if any(cut.folds for cut in longer) else found
                fitting = (d for d in usable if d.results[index] == axis and not d.length % rows)
                step = producers[axis, rows] = next((NodeCut(node, d, rows) for d in fitting), None)
                if step is None:
                    self._whole.add(result)
                else:
                    self._demand_operands(step)
        if not (node.equation.effects or self._whole.intersection(node.results)):
            return
        step = cuts[0] if cuts else None
        if step and not step.folds and self.heavy.isdisjoint(node.results):
            step = None  # arithmetic on the state, which is held anyway
        self._chosen[node] = step
        if step is not None:
            self._demand_operands(step)
            return
        self._whole.update(node.operands)
        if costly := list(filter(self._is_costly_whole, (*node.operands, *node.results))):
            self.uncut[node] = max(costly, key=lambda value: value.nbytes)

    def _demand_operands(self, step: NodeCut) -> None:
        for operand, axis in step.operands:
            if axis is None or (operand.is_streamed and not _can_stream(operand, axis, step.rows)):
                self._whole.add(operand)
                if self._is_costly_whole(operand):
                    self.uncut.setdefault(step.node, operand)
            if axis is not None:
                self._producers[operand].setdefault((axis, step.rows), None)

    def _is_costly_whole(self, value: Value) -> bool:
        return value in self.heavy and not _is_resident(value)

    def _order_tasks(self) -> list[Node | Pass]:
        """Put every task in the earliest stage possible. A stage ends with its passes."""
        ready: dict[Value, int] = collections.defaultdict(int)
        chunk_ready: dict[tuple[Value, int | None, int], int] = {}
        nodes: dict[int, list[Node]] = collections.defaultdict(list)
        passes: dict[int, dict[int, Pass]] = collections.defaultdict(dict)

        def first_stage(step: NodeCut) -> int:
            stages = (chunk_ready.get((x, a, step.rows), ready[x]) for x, a in step.operands)
            return max(stages, default=0)

        last_effect = 0
        for node in self.graph.nodes:
            for result in node.results:
                for (axis, rows), producer in self._producers[result].items():
                    if producer is not None:
                        chunk_ready[result, axis, rows] = first_stage(producer)
            if node not in self._chosen:
                continue
            if (step := self._chosen[node]) is None or self._saves_nothing(step):
                stage = max((ready[x] for x in node.operands), default=0)
                if node.equation.effects:
                    stage = last_effect = max(stage, last_effect)
                nodes[stage].append(node)
            else:
                loop = passes[first_stage(step)].setdefault(step.rows, Pass(step.rows))
                loop.targets.update((x, step) for x in node.results if x in self._whole)
                stage = first_stage(step) + 1
            ready.update(dict.fromkeys(node.results, stage))
        tasks: list[Node | Pass] = []
        for stage in sorted({*nodes, *passes}):
            tasks += nodes[stage]
            for loop in passes[stage].values():
                self._fill_body(loop, stage, ready)
                tasks.append(loop)
        return tasks

    def _saves_nothing(self, step: NodeCut) -> bool:
        """Return whether the step's result and all its operands are held whole in any case."""
        is_held = (x in self._whole or _is_resident(x) for x in step.node.operands)
        return not step.folds and not bodies_of(step.node) and all(is_held)

    def _fill_body(self, loop: Pass, stage: int, ready: Mapping[Value, int]) -> None:
        """Set a pass's steps and sources, by walking back from its targets."""
        pending = list(loop.targets.values())
        steps: dict[NodeCut, None] = {}
        sources: dict[tuple[Value, int], None] = {}
        while pending:
            if (step := pending.pop()) in steps:
                continue
            steps[step] = None
            for operand, axis in step.operands:
                if axis is None:
                    continue
                producer = self._producers[operand][axis, loop.rows]
                if producer is None or (operand in self._whole and ready[operand] <= stage):
                    sources[operand, axis] = None
                else:
                    pending.append(producer)
        order = {node: index for index, node in enumerate(self.graph.nodes)}
        loop.steps, loop.sources = sorted(steps, key=lambda step: order[step.node]), list(sources)


def _is_resident(value: Value) -> bool:
    """Return whether a value is an input or a constant that is in memory anyway."""
    return value.node is None and not value.is_streamed


def _can_stream(value: Value, axis: int, rows: int) -> bool:
    """Only a NumPy array can be streamed along an axis other than its first."""
    return value.shape[axis] == rows and (axis == 0 or hasattr(value.array, "strides"))

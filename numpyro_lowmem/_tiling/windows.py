"""Some rows of a function's one result, at the cost of those rows alone."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from .._runtime.stored_arrays import read
from .._tracing.jaxprs import variables
from .._tracing.traced import Traced
from . import loop
from .graph import Graph, Value
from .reading import dtype_of
from .schedule import Pass, PassSchedule
from .transform import Interpreter, Tiling, inputs_of


class Windows:
    """A traced function whose one result is filled in by its last pass."""

    def __init__(self, traced: Traced, tiling: Tiling) -> None:
        self._traced, self._tiling = traced, tiling
        avals = [var.aval for var in variables(traced.jaxpr)[1][len(traced.constants) :]]
        inputs, _, graph, schedule = self._planned(avals)
        last, (result,) = schedule.tasks[-1] if schedule.tasks else None, graph.outputs
        step = last.targets.get(result) if isinstance(last, Pass) else None
        axis = step and step.dimension.results[step.node.results.index(result)]
        self.axis = axis if isinstance(axis, int) else None
        """That of the rows in the result, or `None` if it cannot be computed in parts."""
        if self.axis is None or not isinstance(last, Pass):
            return
        self.rows = last.rows
        self.data_bytes = sum(x.nbytes for x, _ in last.sources if x.is_data) // last.rows
        """What a row has."""
        others = {x for task in schedule.tasks[:-1] for x in _operands(task)}
        others.update(x for step in last.steps for x, axis in step.operands if axis is None)
        axes = {
            x: [axis for y, axis in last.sources if y is x] for x in inputs[len(traced.constants) :]
        }
        self.windowed = {
            number: found[0]
            for number, (x, found) in enumerate(axes.items())
            if len(found) == 1 and x not in others
        }
        """The axis of each argument of which a window needs only its own rows, by its number."""

    def _planned(
        self, arguments: Sequence[Any]
    ) -> tuple[list[Value], Interpreter, Graph, PassSchedule]:
        inputs = inputs_of(self._traced, [*self._traced.constants, *arguments])
        interpreter = Interpreter(self._traced.jaxpr, inputs, self._tiling)
        graph = Graph(self._traced.jaxpr, inputs, interpreter.is_long)
        return inputs, interpreter, graph, PassSchedule(graph, interpreter.rows_of)

    def traced(self, start: int, stop: int) -> Traced:
        """The function for these rows. Its data is constants, so like windows share a program."""
        count = len(self._traced.constants)
        avals: list[Any] = [var.aval for var in variables(self._traced.jaxpr)[1][count:]]

        def window(arguments: list[jax.Array]) -> list[Any]:
            inputs, interpreter, _, schedule = self._planned(arguments)
            *earlier, last = schedule.tasks
            assert isinstance(last, Pass)
            whole, given = (
                interpreter.carry_out(earlier, schedule),
                {inputs[count + n] for n in self.windowed},
            )

            def part(value: Value, axis: int) -> Any:
                each = value.shape[axis] // self.rows
                if value in given:
                    return value.array
                if isinstance(value.array, np.ndarray) or last.is_read(value, axis):
                    array = np.moveaxis(np.asarray(value.array), axis, 0) if axis else value.array
                    rows = np.array(read(array, start * each, stop * each), dtype_of(array))
                    return np.moveaxis(rows, 0, axis)
                return lax.dynamic_slice_in_dim(
                    whole(value), first * each, (stop - start) * each, axis
                )

            first = jax.numpy.asarray(np.array([start], np.int32))[0]
            held: dict[loop.Source, Any] = {source: part(*source) for source in last.sources}
            rows = loop.Slices(stop - start, held, {}, first=first)
            return loop.run(last, rows, self._tiling.sizes[self.rows], whole)

        for number, axis in self.windowed.items():
            shape = list(avals[number].shape)
            shape[axis] = shape[axis] // self.rows * (stop - start)
            avals[number] = jax.ShapeDtypeStruct(shape, avals[number].dtype)
        return Traced.of(window, avals)


def _operands(task: Any) -> list[Value]:
    nodes = [step.node for step in task.steps] if isinstance(task, Pass) else [task]
    return [operand for node in nodes for operand in node.operands]

"""The transformation `cut`, its interpreter, and its choice of the rows and the chunk size."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from .. import _upstream
from .._runtime.devices import is_accelerator
from .._runtime.options import KiB, MiB
from .._runtime.stored_arrays import read_rows
from .._runtime.types import Array, PyTree
from .._tracing.jaxpr import AnyJaxpr, Atom, Traced, is_literal, iter_equations, variables
from .._tracing.liveness import ArraySize
from . import chunk_loop
from .chunk_loop import PassRows
from .control_flow import bodies_of, invariant_operands, rebuild
from .graph import Frame, Graph, Node, Value, abstract_inputs, has_long_axis
from .repeated_rows import DistinctCache, deduplicate, has_repeated_rows
from .schedule import Pass, PassSchedule
from .streaming import jax_dtype, placeholder, placeholder_source, rows_first, streamed

# The size of the largest value in a chunk. On a CPU a few such values fit one core's cache, and XLA
# would spread a larger one over threads, at three times the cost. On an accelerator this gives each
# operation enough work.
_CPU_BYTES, _ACCELERATOR_BYTES = 512 * KiB, 64 * MiB
# A value above this size is cut even if no data has its length.
_LARGE_BYTES, _LARGE_ON_ACCELERATOR = 4 * MiB, 256 * MiB
# A shorter axis of the data counts as rows only if it is the longest.
_MIN_OTHER_ROWS = 1024


class UncutOperation(NamedTuple):
    """An operation that needs a value for all the rows at once."""

    frames: list[Frame]
    name: str
    value: ArraySize


@dataclasses.dataclass
class Tiling:
    """The settings for cutting programs, and a record of the outcome."""

    rows: set[int] = dataclasses.field(default_factory=set)
    """The lengths of the axes to cut. By default, those of the data and of large values."""
    size: int | None = None
    """The rows in a chunk. By default it follows from the shapes and the kind of device."""
    on_accelerator: bool | None = None
    """Whether an accelerator will run the program. By default, JAX's default device decides."""
    sizes: dict[int, int] = dataclasses.field(default_factory=dict)
    """The chunk size chosen for each number of rows. An existing entry is kept."""
    uncut: list[UncutOperation] = dataclasses.field(default_factory=list)
    distinct: DistinctCache = dataclasses.field(default_factory=dict)


def cut(function: Callable[..., PyTree], tiling: Tiling | None = None) -> Callable[..., PyTree]:
    """Transform a function so that it goes through its rows a chunk at a time.

    Its arguments are its state, and the arrays that it closes over are its data. The result is
    exact, up to the order of sums, because an operation without a rule is computed whole. It cannot
    be differentiated: differentiate first, or use `primitive.in_chunks`.
    """

    def in_chunks(*arguments: PyTree) -> PyTree:
        return evaluate(Traced.of(lambda *given: function(*given), *arguments), arguments, tiling)

    return in_chunks


def evaluate(traced: Traced, arguments: PyTree, tiling: Tiling | None = None) -> PyTree:
    """Call a traced function in chunks, as `cut` does."""
    interpreter = Interpreter(traced, traced.operands(arguments), tiling or Tiling())
    return jax.tree.unflatten(traced.structure, interpreter.run())


def is_faster_cut(traced: Traced, arguments: PyTree, tiling: Tiling) -> bool:
    """Return whether cutting avoids values far larger than a cache, or skips repeated rows."""
    interpreter = Interpreter(traced, traced.operands(arguments), tiling)
    arrays = (x for x in traced.constants if isinstance(x, jax.Array))
    if any(not isinstance(x, jax.core.Tracer) and len(x.devices()) > 1 for x in arrays):
        return False  # each device has its share of the rows already
    if interpreter.largest_bytes:
        jax.eval_shape(lambda: interpreter.run())
        return all(2 * uncut.value.nbytes < interpreter.largest_bytes for uncut in tiling.uncut)
    rows = next(iter(interpreter.rows_of), 0)
    return has_repeated_rows(interpreter.inputs, rows)


class Interpreter:
    """Evaluates a traced function, and the bodies of its control flow, by their schedules."""

    def __init__(self, traced: Traced, operands: Sequence[object], tiling: Tiling) -> None:
        """Choose the axes to cut, and add their chunk sizes to `tiling`."""
        self._jaxpr, self._tiling = traced.jaxpr, tiling
        self.inputs = abstract_inputs(traced.jaxpr)
        for value, operand in zip(self.inputs, operands, strict=True):
            value.array = operand
        for value, is_streamed in zip(self.inputs, streamed(traced.constants), strict=False):
            value.is_data, value.is_streamed = True, is_streamed
        equations = list(iter_equations(_upstream.lower_jaxpr(traced.jaxpr).eqns))
        on_accelerator = tiling.on_accelerator
        on_accelerator = is_accelerator(None) if on_accelerator is None else on_accelerator
        state_bytes = max(
            sum(x.nbytes for x in self.inputs if not x.is_data),
            sum(x.nbytes for x in _sizes(traced.jaxpr.outvars)),
        )
        large = _large_values(equations, state_bytes, on_accelerator)
        self.largest_bytes = large[0].nbytes if large else 0
        """The size of the largest value that is worth cutting."""
        counts = _choose_row_counts(tiling.rows, _data_sizes(self.inputs, equations), large)
        self.rows_of = _rows_by_length(counts, equations)
        for count in counts:
            if count not in tiling.sizes:
                lengths = [length for length, rows in self.rows_of.items() if rows == count]
                size = tiling.size or _default_chunk_size(lengths, equations, on_accelerator)
                tiling.sizes[count] = size

    def run(self) -> list[Array]:
        """Return the traced function's outputs."""
        return self._run_jaxpr(self._jaxpr, self.inputs)

    def schedule(self, jaxpr: AnyJaxpr, inputs: Sequence[Value]) -> PassSchedule:
        return PassSchedule(Graph(jaxpr, inputs, self._is_long), self.rows_of)

    def run_tasks(
        self, tasks: Sequence[Node | Pass], schedule: PassSchedule
    ) -> Callable[[Value], Array]:
        """Run tasks of a schedule, and return a function that looks up each whole value."""
        env: dict[Value, Array] = {}

        def whole(value: Value) -> Array:
            if value not in env:
                env[value] = placeholder(value.array) if value.is_streamed else value.array
            return env[value]

        def as_body_input(value: Value) -> Value:
            if value.node is None:
                return value
            return Value(value.aval, array=env[value], is_data=value in schedule.heavy)

        for task in tasks:
            if isinstance(task, Pass):
                rows = deduplicate(task, self._tiling.distinct) or _all_rows(task, whole)
                results = chunk_loop.run_pass(task, rows, self._tiling.sizes[task.rows], whole)
            elif bodies_of(task) and has_long_axis(task.equation, self._is_long):
                fixed, operands = invariant_operands(task), enumerate(task.operands)
                given = [as_body_input(x) if n in fixed else whole(x) for n, x in operands]
                results = self._run_control_flow(task, given)
            else:
                results = task.apply(list(map(whole, task.operands)))
            made = task.targets if isinstance(task, Pass) else task.results
            env.update(zip(made, results, strict=True))
        return whole

    def _is_long(self, length: int) -> bool:
        """Return whether an axis may have the rows, alone or merged with other axes."""
        return bool(length) and any(not length % rows for rows in self.rows_of)

    def _run_jaxpr(self, jaxpr: AnyJaxpr, inputs: Sequence[Value]) -> list[Array]:
        schedule = self.schedule(jaxpr, inputs)
        for node, x in schedule.uncut.items():
            self._tiling.uncut.append(UncutOperation(node.frames, node.name, ArraySize.of(x.aval)))
        return list(map(self.run_tasks(schedule.tasks, schedule), schedule.graph.outputs))

    def _run_control_flow(self, node: Node, operands: list[Value | Array]) -> list[Array]:
        """Run a loop or a branch that cannot be cut itself, and cut its bodies instead."""

        def call(index: int, given: list[Value | Array]) -> list[Array]:
            jaxpr = bodies_of(node)[index]
            pairs = zip(variables(jaxpr)[1], given, strict=True)
            inputs = [x if isinstance(x, Value) else Value(var.aval, array=x) for var, x in pairs]
            return self._run_jaxpr(jaxpr, inputs)

        return rebuild(node, operands, call)


def _all_rows(loop: Pass, whole: Callable[[Value], Array]) -> PassRows:
    return PassRows(
        loop.rows,
        in_memory={(x, a): whole(x) for x, a in loop.sources if not loop.streams(x, a)},
        streamed={(x, a): rows_first(x.array, a) for x, a in loop.sources if loop.streams(x, a)},
    )


class RowWindows:
    """Computes a traced function's only result for one range of rows at a time.

    That is possible if the function's last pass fills the result in, and then `axis` is set.
    """

    def __init__(self, traced: Traced, tiling: Tiling) -> None:
        self._traced, self._tiling = traced, tiling
        self._avals = [x.aval for x in abstract_inputs(traced.jaxpr)[len(traced.constants) :]]
        _, arguments, schedule = self._plan(self._avals)
        last, (result,) = schedule.tasks[-1] if schedule.tasks else None, schedule.graph.outputs
        step = last.targets.get(result) if isinstance(last, Pass) else None
        axis = step and step.axis_of(result)
        self.axis = axis if isinstance(axis, int) else None
        """The axis of the rows in the result, or `None` if it cannot be computed in windows."""
        if self.axis is None or not isinstance(last, Pass):
            return
        self.rows = last.rows
        self.data_bytes = sum(x.nbytes for x, _ in last.sources if x.is_data) // last.rows
        """The size of one row of the data."""
        needed_whole = set(last.shared)
        for task in schedule.tasks[:-1]:
            nodes = [step.node for step in task.steps] if isinstance(task, Pass) else [task]
            needed_whole.update(x for node in nodes for x in node.operands)
        self.argument_axes: dict[int, int] = {}
        """The arguments of which a window needs only its own rows: the axis, by their index."""
        for index, argument in enumerate(arguments):
            axes = [axis for x, axis in last.sources if x is argument]
            if len(axes) == 1 and argument not in needed_whole:
                self.argument_axes[index] = axes[0]

    def _plan(self, arguments: Sequence[object]) -> tuple[Interpreter, list[Value], PassSchedule]:
        constants = self._traced.constants
        interpreter = Interpreter(self._traced, [*constants, *arguments], self._tiling)
        schedule = interpreter.schedule(self._traced.jaxpr, interpreter.inputs)
        return interpreter, interpreter.inputs[len(constants) :], schedule

    def traced(self, start: int, stop: int) -> Traced:
        """Trace the function for these rows.

        The rows and `start` become constants, so that windows of one length share a program.
        """

        def window(arrays: list[Array]) -> list[Array]:
            interpreter, arguments, schedule = self._plan(arrays)
            *earlier, last = schedule.tasks
            assert isinstance(last, Pass)
            whole = interpreter.run_tasks(earlier, schedule)
            sliced_already = {arguments[index] for index in self.argument_axes}
            offset = jnp.asarray(np.array([start], np.int32))[0]

            def take_rows(value: Value, axis: int) -> Array:
                per_row = value.shape[axis] // self.rows
                if value in sliced_already:
                    return value.array
                if isinstance(value.array, np.ndarray) or last.streams(value, axis):
                    array = np.moveaxis(np.asarray(value.array), axis, 0) if axis else value.array
                    rows = np.array(
                        read_rows(array, start * per_row, stop * per_row), jax_dtype(array)
                    )
                    return np.moveaxis(rows, 0, axis)
                size = (stop - start) * per_row
                return lax.dynamic_slice_in_dim(whole(value), offset * per_row, size, axis)

            in_memory = {source: take_rows(*source) for source in last.sources}
            rows = PassRows(stop - start, in_memory, offset=offset)
            return chunk_loop.run_pass(last, rows, self._tiling.sizes[self.rows], whole)

        avals = list(self._avals)
        for index, axis in self.argument_axes.items():
            shape = list(avals[index].shape)
            shape[axis] = shape[axis] // self.rows * (stop - start)
            avals[index] = jax.ShapeDtypeStruct(shape, avals[index].dtype)
        return Traced.of(window, avals)


def _sizes(atoms: Iterable[Atom]) -> list[ArraySize]:
    return [ArraySize.of(atom.aval) for atom in atoms]


def _data_sizes(inputs: Sequence[Value], equations: Sequence[JaxprEqn]) -> list[ArraySize]:
    """Return the sizes of a program's constants, placeholders and literals."""
    atoms: list[Atom] = [e.outvars[0] for e in equations if placeholder_source(e) is not None]
    atoms += [atom for equation in equations for atom in equation.invars if is_literal(atom)]
    return [ArraySize.of(x.aval) for x in inputs if x.is_data] + _sizes(atoms)


def _large_values(
    equations: Sequence[JaxprEqn], state_bytes: int, on_accelerator: bool
) -> list[ArraySize]:
    """Return the intermediate values that are worth cutting, the largest first."""
    threshold = max(_LARGE_ON_ACCELERATOR if on_accelerator else _LARGE_BYTES, 2 * state_bytes)
    large = {x for equation in equations for x in _sizes(equation.outvars) if x.nbytes > threshold}
    return sorted(large, reverse=True)


def _choose_row_counts(
    given: Iterable[int], data: Sequence[ArraySize], large: Sequence[ArraySize]
) -> list[int]:
    """Return the lengths to cut, the preferred one first.

    Those `given`, or else the data's, are followed by those that the large values need.
    """
    counts = sorted(set(given), reverse=True)
    if not counts:
        longest = sorted({max(x.shape) for x in data if x.shape}, reverse=True)
        counts = longest[:1] + [n for n in longest[1:] if n >= _MIN_OTHER_ROWS]
    for value in large:
        if not any(n >= _MIN_OTHER_ROWS and n in value.shape for n in counts):
            counts.append(max(value.shape))
    return [n for n in dict.fromkeys(counts) if n > 1]


def _rows_by_length(counts: Sequence[int], equations: Sequence[JaxprEqn]) -> dict[int, int]:
    """Map each length of axis to its number of rows. A reshape may merge rows with later axes."""
    rows_of = {count: count for count in counts}
    for equation in equations:
        if equation.primitive.name != "reshape":
            continue
        shapes = [x.shape for x in _sizes([*equation.invars[:1], *equation.outvars])]
        for one, other in (shapes, shapes[::-1]):
            for rows in (rows_of[length] for length in one if length in rows_of):
                merged = [n for n in other if n > rows and not n % rows and n not in one]
                rows_of = dict.fromkeys(merged, rows) | rows_of
    return {length: rows for rows in counts for length in rows_of if rows_of[length] == rows}


def _default_chunk_size(
    lengths: Sequence[int], equations: Sequence[JaxprEqn], on_accelerator: bool
) -> int:
    """Return a power of two, or 1.5 times one. The first of `lengths` is the number of rows."""
    widest_row, shared_bytes = 1, 0
    for equation in equations:
        arrays = _sizes([*equation.invars, *equation.outvars])
        over_rows = [x.nbytes for x in arrays if any(length in lengths for length in x.shape)]
        widest_row = max(widest_row, max(over_rows, default=0) // lengths[0])
        if over_rows and equation.primitive.name in ("dot_general", "conv_general_dilated"):
            others = (x.nbytes for x in arrays if not set(lengths).intersection(x.shape))
            shared_bytes = max(shared_bytes, max(others, default=0))
    # Each chunk adds to a shared matrix's gradient, which should not be most of its work.
    nbytes = max(_ACCELERATOR_BYTES if on_accelerator else _CPU_BYTES, 2 * shared_bytes)
    limit = max(nbytes // widest_row, 2)
    unit = 1 << limit.bit_length() - 2
    return limit // unit * unit

"""`cut`: the transformation, and the interpreter that carries it out."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from .. import _upstream
from .._runtime.devices import is_accelerator
from .._runtime.options import KiB, MiB
from .._runtime.stored_arrays import place_of
from .._runtime.types import PyTree
from .._tracing.jaxpr import AnyJaxpr, Traced, is_literal, variables
from .._tracing.liveness import ArraySize
from . import chunk_loop
from .control_flow import bodies, invariants, rebuilt
from .graph import Graph, Node, Value, all_equations, has_axis
from .schedule import Pass, PassSchedule
from .streaming import placeholder, placeholder_of, streamed

# The largest value in a chunk. On a CPU a few of them fit the cache of one core, and XLA would
# spread a larger one over threads, at three times the cost. On an accelerator each operation has
# enough to do.
_CPU_BYTES, _ACCELERATOR_BYTES = 512 * KiB, 64 * MiB
# A value of this size is cut even if no data has its length.
_LARGE_BYTES, _LARGE_ON_ACCELERATOR = 4 * MiB, 256 * MiB
# A shorter axis of data is taken for the rows only if it is the longest.
_LEAST_OTHER_ROWS = 1024


def _arrays(atoms: Iterable[Any]) -> Iterator[ArraySize]:
    return (ArraySize.of(atom.aval) for atom in atoms)


def large_values(
    equations: Sequence[JaxprEqn], state: int, on_accelerator: bool
) -> list[ArraySize]:
    """The results that are worth cutting, the largest first. `state` is the state's bytes."""
    least = max(_LARGE_ON_ACCELERATOR if on_accelerator else _LARGE_BYTES, 2 * state)
    made = {x for equation in equations for x in _arrays(equation.outvars) if x.nbytes > least}
    return sorted(made, reverse=True)


def row_counts(
    given: Iterable[int], data: Sequence[ArraySize], large: Sequence[ArraySize]
) -> list[int]:
    """The lengths to cut, the preferred one first: those `given`, or else those of the data."""
    counts = sorted(set(given), reverse=True)
    if not counts:
        longest = sorted({max(x.shape) for x in data if x.shape}, reverse=True)
        counts = longest[:1] + [n for n in longest[1:] if n >= _LEAST_OTHER_ROWS]
    for value in large:
        if max(value.shape) > 1 and not any(
            n >= _LEAST_OTHER_ROWS and n in value.shape for n in counts
        ):
            counts.append(max(value.shape))
    return [n for n in dict.fromkeys(counts) if n > 1]


def with_merged(counts: Sequence[int], equations: Sequence[JaxprEqn]) -> dict[int, int]:
    """The rows in an axis of each length. A reshape may merge the rows with the axes after them."""
    rows_of = {count: count for count in counts}
    for equation in equations:
        if equation.primitive.name != "reshape":
            continue
        shapes = [x.shape for x in _arrays([*equation.invars[:1], *equation.outvars])]
        for one, other in (shapes, shapes[::-1]):
            for rows in (rows_of[length] for length in one if length in rows_of):
                merged = [n for n in other if n > rows and not n % rows and n not in one]
                rows_of = dict.fromkeys(merged, rows) | rows_of
    return {length: rows for rows in counts for length in rows_of if rows_of[length] == rows}


def default_size(
    lengths: Sequence[int], equations: Sequence[JaxprEqn], on_accelerator: bool
) -> int:
    """A power of two or 1.5 times one. The first of the axes' `lengths` is the number of rows."""
    widest, shared = 1, 0
    for equation in equations:
        arrays = list(_arrays([*equation.invars, *equation.outvars]))
        own = [x.nbytes for x in arrays if any(length in lengths for length in x.shape)]
        widest = max(widest, max(own, default=0) // lengths[0])
        if own and equation.primitive.name in ("dot_general", "conv_general_dilated"):
            others = (x.nbytes for x in arrays if not set(lengths).intersection(x.shape))
            shared = max(shared, max(others, default=0))
    # Each chunk adds to a shared matrix's gradient, which should not be most of its work.
    nbytes = max(_ACCELERATOR_BYTES if on_accelerator else _CPU_BYTES, 2 * shared)
    most = max(nbytes // widest, 2)
    unit = 1 << most.bit_length() - 2
    return most // unit * unit


@dataclasses.dataclass
class Tiling:
    """How programs are to be cut, and a record of what came of it."""

    rows: set[int] = dataclasses.field(default_factory=set)
    """The lengths of the axes to cut. By default, those of the data and of large values."""
    size: int | None = None
    """The rows in a chunk. By default it follows from the shapes and the kind of device."""
    on_accelerator: bool | None = None
    """Whether an accelerator will compute the program. By default, JAX's own device tells."""
    sizes: dict[int, int] = dataclasses.field(default_factory=dict)
    """The size for each number of rows. One that is here already is kept."""
    held: list[tuple[list[tuple[str, int]], str, ArraySize]] = dataclasses.field(
        default_factory=list
    )
    """For each operation that holds all the rows: its call stack, its name and that value."""
    distinct: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    """The distinct rows of streamed columns, which take long to find."""


def cut(function: Callable[..., PyTree], tiling: Tiling | None = None) -> Callable[..., PyTree]:
    """The same function, which goes through its rows a chunk at a time.

    Its arguments are its state, and what it closes over is its data. The result is exact, up to the
    order of sums, because an operation without a rule is computed whole. It has no derivative:
    differentiate first, or see `primitive.py`.
    """

    def in_chunks(*arguments: PyTree) -> PyTree:
        return evaluate(Traced.of(lambda *given: function(*given), *arguments), arguments, tiling)

    return in_chunks


def evaluate(traced: Traced, arguments: PyTree, tiling: Tiling | None = None) -> PyTree:
    """`cut`, for a function that has been traced."""
    inputs = inputs_of(traced, traced.operands(arguments))
    results = Interpreter(traced.jaxpr, inputs, tiling or Tiling()).run(traced.jaxpr, inputs)
    return jax.tree.unflatten(traced.structure, results)


def is_faster_cut(traced: Traced, arguments: PyTree, tiling: Tiling) -> bool:
    """Whether cutting spares it values far larger than a cache, or its rows repeat."""
    inputs = inputs_of(traced, traced.operands(arguments))
    found = Interpreter(traced.jaxpr, inputs, tiling)
    arrays = (x for x in traced.constants if isinstance(x, jax.Array))
    if any(not isinstance(x, jax.core.Tracer) and len(x.devices()) > 1 for x in arrays):
        return False  # each device has its share of the rows already
    if found.largest_bytes:
        jax.eval_shape(lambda: found.run(traced.jaxpr, inputs))
        return all(2 * value.nbytes < found.largest_bytes for *_, value in tiling.held)
    if not found.rows_of:
        return False
    rows = next(iter(found.rows_of))
    data = [x for x in inputs if x.is_data and rows in x.shape]
    if rows < chunk_loop.LEAST_ROWS or not data or not all(map(chunk_loop.is_known, data)):
        return False
    return chunk_loop.distinct_rows([_rows_first(x, x.shape.index(rows)) for x in data]) is not None


def inputs_of(traced: Traced, operands: Sequence[Any]) -> list[Value]:
    count = len(traced.constants)
    is_streamed = streamed(traced.constants) + [False] * (len(operands) - count)
    return [
        Value(var.aval, array=operands[n], is_data=n < count, is_streamed=is_streamed[n])
        for n, var in enumerate(variables(traced.jaxpr)[1])
    ]


class Interpreter:
    """Computes a jaxpr, and the bodies of its loops, by their schedules."""

    def __init__(self, jaxpr: AnyJaxpr, inputs: Sequence[Value], tiling: Tiling) -> None:
        self._tiling = tiling
        equations = list(all_equations(_upstream.lower_jaxpr(jaxpr).eqns))
        on_accelerator = tiling.on_accelerator
        on_accelerator = is_accelerator(None) if on_accelerator is None else on_accelerator
        read = [e for e in equations if placeholder_of(_upstream.callback_of(e)) is not None]
        data = [x.aval for x in inputs if x.is_data] + [e.outvars[0].aval for e in read]
        data += [atom.aval for e in equations for atom in e.invars if is_literal(atom)]
        results = sum(ArraySize.of(atom.aval).nbytes for atom in variables(jaxpr)[2])
        state = max(sum(x.nbytes for x in inputs if not x.is_data), results)
        large = large_values(equations, state, on_accelerator)
        counts = row_counts(tiling.rows, list(map(ArraySize.of, data)), large)
        self.largest_bytes = large[0].nbytes if large else 0
        """Those of the largest value that is worth cutting."""
        self.rows_of = with_merged(counts, equations)
        for count in counts:
            lengths = [length for length, rows in self.rows_of.items() if rows == count]
            if count not in tiling.sizes:
                default = default_size(lengths, equations, on_accelerator)
                tiling.sizes[count] = tiling.size or default

    def is_long(self, length: int) -> bool:
        """Whether an axis may have the rows, alone or merged with other axes."""
        return bool(length) and any(not length % rows for rows in self.rows_of)

    def run(self, jaxpr: AnyJaxpr, inputs: Sequence[Value]) -> list[Any]:
        """The outputs of the jaxpr, or of one of its bodies."""
        graph = Graph(jaxpr, inputs, self.is_long)
        schedule = PassSchedule(graph, self.rows_of)
        for node, value in schedule.held.items():
            self._tiling.held.append((node.frames, node.name, ArraySize.of(value.aval)))
        return list(map(self.carry_out(schedule.tasks, schedule), graph.outputs))

    def carry_out(
        self, tasks: Sequence[Node | Pass], schedule: PassSchedule
    ) -> Callable[[Value], Any]:
        """Run tasks of a schedule. Return the function that gives each whole value."""
        known: dict[Value, Any] = {}

        def whole(value: Value) -> Any:
            if value not in known:
                known[value] = placeholder(value.array) if value.is_streamed else value.array
            return known[value]

        def as_input(value: Value) -> Value:
            if value.node is None:
                return value
            return Value(value.aval, array=known[value], is_data=value in schedule.heavy)

        for task in tasks:
            if isinstance(task, Pass):
                results = chunk_loop.run_pass(
                    task, self._rows(task, whole), self._tiling.sizes[task.rows], whole
                )
                known.update(zip(task.targets, results, strict=True))
                continue
            if bodies(task) and has_axis(task.equation, self.is_long):
                fixed, operands = invariants(task), enumerate(task.operands)
                results = self._descend(
                    task, [(as_input if n in fixed else whole)(x) for n, x in operands]
                )
            else:
                results = task.apply(list(map(whole, task.operands)))
            known.update(zip(task.results, results, strict=True))
        return whole

    def _descend(self, node: Node, operands: list[Any]) -> list[Any]:
        """A loop or a branch that cannot be cut itself may have bodies that can."""

        def call(number: int, given: list[Any]) -> list[Any]:
            jaxpr = bodies(node)[number]
            pairs = zip(variables(jaxpr)[1], given, strict=True)
            inputs = [x if isinstance(x, Value) else Value(var.aval, array=x) for var, x in pairs]
            return self.run(jaxpr, inputs)

        return rebuilt(node, operands, call)

    def _rows(self, own: Pass, whole: Callable[[Value], Any]) -> chunk_loop.Slices:
        """The rows of a pass: all of them, or the distinct ones with their counts."""
        if chunk_loop.only_sums(own) and (found := self._distinct(own)) is not None:
            columns, counts = found
            held: dict[chunk_loop.Source, Any] = {
                (x, axis): np.moveaxis(column, 0, axis).astype(x.aval.dtype)
                for (x, axis), column in zip(own.sources, columns, strict=True)
            }
            return chunk_loop.Slices(
                len(counts), held, {}, counts.astype(jax.dtypes.canonicalize_dtype(int))
            )  # type: ignore[arg-type]
        read = {(x, axis) for x, axis in own.sources if own.is_read(x, axis)}
        return chunk_loop.Slices(
            own.rows,
            held={(x, axis): whole(x) for x, axis in own.sources if (x, axis) not in read},
            streamed={(x, a): _rows_first(x, a) for x, a in own.sources if (x, a) in read},
        )

    def _distinct(self, own: Pass) -> tuple[list[np.ndarray], np.ndarray] | None:
        if not all(own.is_read(x, axis) for x, axis in own.sources if x.is_streamed):
            return None
        columns = [_rows_first(*source) for source in own.sources]
        if not all(value.is_streamed for value, _ in own.sources):
            return chunk_loop.distinct_rows(columns)
        key, found = tuple(map(place_of, columns)), self._tiling.distinct
        if key not in found:
            found[key] = columns, chunk_loop.distinct_rows(columns)  # the key needs them alive
        return found[key][1]  # type: ignore[no-any-return]


def _rows_first(value: Value, axis: int) -> Any:
    """A view of a value's data. One on an accelerator is fetched a slab at a time."""
    array = value.array
    if isinstance(array, np.ndarray):
        return np.moveaxis(np.asarray(array), axis, 0)
    return _OnHost(array, axis) if isinstance(array, jax.Array) else array


@dataclasses.dataclass(frozen=True)
class _OnHost:
    """The rows of a JAX array, which slicing inside a trace would only record."""

    array: jax.Array
    axis: int

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.array.shape)
        return (shape.pop(self.axis), *shape)

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        if not is_accelerator(next(iter(self.array.devices()))):
            return np.moveaxis(np.asarray(self.array), self.axis, 0)[rows]
        with jax.ensure_compile_time_eval():
            piece = jax.lax.slice_in_dim(self.array, rows.start, rows.stop, axis=self.axis)
        return np.moveaxis(np.asarray(piece), self.axis, 0)

"""`in_chunks`: a call that is cut only when it is compiled, and so can be transformed before that.

Its derivative is another such call, and so are its transpose and its batch. None of them keeps a
value for the rows from one pass to the next: each computes again what it needs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Primitive, jaxpr_as_fun

from .. import _upstream
from .._runtime.stored_arrays import read
from .._runtime.types import PyTree
from .._tracing.compile import ProgramCache, has_own_rules, program_key
from .._tracing.jaxpr import JaxprStats, Traced, variables
from .._tracing.model_trace import IN_CHUNKS, chunked_calls
from . import chunk_loop
from .graph import Graph, Value
from .schedule import Pass, PassSchedule
from .streaming import dtype_of, placeholder, streamed
from .transform import Interpreter, Tiling, evaluate, inputs_of

in_chunks_p = Primitive(IN_CHUNKS)
in_chunks_p.multiple_results = True

# These give the same number everywhere, if their operands do.
_SPREADING = {"broadcast_in_dim", "convert_element_type", "mul", "div", "neg", "add_any", "reshape"}
_programs: ProgramCache[Callable[..., list[Any]]] = ProgramCache(16)


def in_chunks(traced: Traced, rows: Sequence[int], size: int | None) -> PyTree:
    """Call a traced function of no arguments. `rows` and `size` are as in `Tiling`."""
    is_streamed = streamed(traced.constants)

    def reading() -> PyTree:
        """Once the call is an operation, its operands' values are out of sight."""
        pairs = zip(traced.constants, is_streamed, strict=True)
        constants = [placeholder(x) if is_read else _plain(x) for x, is_read in pairs]
        return traced.with_constants(constants)()

    return _bind(reading, rows=tuple(rows), size=size)


def tiling_of(traced: Traced) -> Tiling | None:
    """How the calls in a traced function are to be cut, if it has any."""
    calls = [equation.params for equation in chunked_calls(traced.jaxpr)]
    sizes = [call["size"] for call in calls if call["size"]]
    rows = {count for call in calls for count in call["rows"]}
    return Tiling(rows, min(sizes, default=None)) if calls else None


def _plain(array: Any) -> Any:
    """The rules must see that `np.arange(n)` counts the rows, and that none of it is negative."""
    is_known = isinstance(array, np.ndarray | jax.Array) and not isinstance(array, jax.core.Tracer)
    if (
        not is_known
        or getattr(array.dtype, "kind", "key") not in "biu"
        or not 1 < array.size == max(array.shape, default=0)
    ):
        return array
    flat = np.asarray(array).ravel()
    if array.dtype == bool:
        return array if flat.any() else jnp.zeros(array.shape, bool)
    if flat[-1] != len(flat) - 1 or not np.array_equal(flat, np.arange(len(flat))):
        return array
    return jax.lax.broadcasted_iota(array.dtype, array.shape, array.shape.index(len(flat)))


def _bind(function: Callable[[], PyTree], **settings: Any) -> PyTree:
    _register_rules()
    traced = Traced.of(function)
    results = in_chunks_p.bind(*traced.constants, jaxpr=traced.jaxpr, **settings | {"summed": 0})
    return jax.tree.unflatten(traced.structure, results)


def _traced(jaxpr: Jaxpr, operands: Sequence[Any]) -> Traced:
    shapes = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in jaxpr.outvars]  # type: ignore[attr-defined]
    return Traced(list(operands), jaxpr, (), jax.tree.structure(shapes), tuple(shapes))


def _cut(*operands: Any, jaxpr: Jaxpr, rows: Sequence[int], size: int | None, summed: int) -> Any:
    return evaluate(_traced(jaxpr, operands), (), Tiling(set(rows), size))


def run(traced: Traced) -> PyTree:
    """Compute a traced function of no arguments as one program, with its constants passed in."""
    bare = traced.without_constants()

    def build() -> Callable[..., list[Any]]:
        return jax.jit(lambda constants: bare.with_constants(constants)())

    # A program that reads rows would keep them alive.
    is_kept = not JaxprStats(traced.jaxpr).calls_python
    return (_programs.get(program_key(bare), build) if is_kept else build())(traced.constants)


def _eagerly(*operands: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return run(Traced.of(functools.partial(_cut, *operands, **params)))


def _shapes(*avals: Any, jaxpr: Jaxpr, **settings: Any) -> Any:
    return [var.aval for var in jaxpr.outvars], jaxpr.effects


def _with(values: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    given = dict(zip(places, others, strict=True))
    return [given.get(place, value) for place, value in enumerate(values)]


def _jvp(primals: Any, tangents: Any, *, jaxpr: Jaxpr, summed: int, **settings: Any) -> Any:
    """A log density is next summed over the rows, so the same pass takes that sum's gradient.

    The linear call gets that gradient as its last `summed` operands, for `_transpose`.
    """
    places = [
        n for n, tangent in enumerate(tangents) if not isinstance(tangent, _internal("ad.Zero"))
    ]
    moving, gradient = [primals[n] for n in places], []

    def function(*moving: Any) -> list[Any]:
        return _upstream.evaluate_jaxpr(jaxpr, *_with(primals, places, moving))

    def with_gradient() -> tuple[list[Any], list[Any]]:
        results, pull_back = jax.vjp(function, *moving)
        return results, list(pull_back([jnp.ones_like(results[0])]))

    avals: list[Any] = [var.aval for var in jaxpr.outvars]
    is_real = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (*avals, *moving))
    # A user's own rule may not be linear in the cotangent, as when it clips.
    if len(avals) == 1 and is_real and not has_own_rules(jaxpr):
        try:
            results, gradient = _bind(with_gradient, **settings)
        except ValueError as error:
            if "Reverse-mode" not in str(error):  # a `while_loop` has only the forward mode
                raise
    if not gradient:
        results = in_chunks_p.bind(*primals, jaxpr=jaxpr, summed=summed, **settings)
    floats = [n for n, aval in enumerate(avals) if jnp.issubdtype(aval.dtype, jnp.inexact)]
    zeros = [_internal("ad.Zero")(aval.to_tangent_aval()) for aval in avals]
    if not floats:
        return results, zeros

    def linear(steps: list[Any], _: list[Any]) -> list[Any]:
        changes = jax.linearize(function, *moving)[1](*steps)
        return [changes[n] for n in floats]

    steps = [tangents[n] for n in places]
    closed = jax.make_jaxpr(linear)(steps, gradient)
    changes = in_chunks_p.bind(
        *(*closed.consts, *steps, *gradient),
        jaxpr=_upstream.open_jaxpr(closed),
        summed=len(gradient),
        **settings,
    )
    return results, _with(zeros, floats, changes)


def _transpose(cotangents: Any, *operands: Any, jaxpr: Jaxpr, summed: int, **settings: Any) -> Any:
    places = [
        n for n, operand in enumerate(operands) if _internal("ad.is_undefined_primal")(operand)
    ]
    nothing = [None] * len(operands)
    if all(isinstance(x, _internal("ad.Zero")) for x in cotangents):
        return nothing
    if summed and _is_uniform(cotangents[0]):
        factor, first = jnp.ravel(cotangents[0])[0], len(operands) - summed
        gradient = (operands[n + summed] for n in places)
        if all(first - summed <= n < first for n in places):
            return _with(nothing, places, [(factor * x).astype(x.dtype) for x in gradient])

    def linear(*steps: Any) -> list[Any]:
        return _upstream.evaluate_jaxpr(jaxpr, *_with(operands, places, steps))

    def transposed() -> PyTree:
        shapes = (
            jax.ShapeDtypeStruct(operands[n].aval.shape, operands[n].aval.dtype) for n in places
        )
        return jax.linear_transpose(linear, *shapes)(
            list(map(_internal("ad.instantiate_zeros"), cotangents))
        )

    return _with(nothing, places, _bind(transposed, **settings))


def _is_uniform(array: Any) -> bool:
    """Whether all its elements are known to be equal, as in the derivative of a sum."""
    if not isinstance(array, jax.core.Tracer):
        return bool(np.size(array) and np.all((values := np.asarray(array)) == values.flat[0]))
    name, operands = _upstream.origin_of(array)
    return np.size(array) == 1 or (name in _SPREADING and all(map(_is_uniform, operands)))


def _batch(
    axis: Any, operands: Any, axes: Any, *, jaxpr: Jaxpr, summed: int, **settings: Any
) -> Any:
    if all(place is None for place in axes):
        results = in_chunks_p.bind(*operands, jaxpr=jaxpr, summed=summed, **settings)
        return results, [None] * len(results)
    mapped = jax.vmap(functools.partial(_upstream.evaluate_jaxpr, jaxpr), tuple(axes))
    return _bind(lambda: mapped(*operands), **settings), [0] * len(jaxpr.outvars)


def _prune(wanted: list[bool], *others: Any) -> tuple[list[bool], Any]:
    equation = others[-1]  # JAX 0.12 passes one more argument before it
    if not any(wanted) and not equation.effects:
        return [False] * len(equation.invars), None
    if equation.params["summed"]:  # its last operands are of use to its transpose alone
        return [True] * len(equation.invars), equation
    jaxpr, used = _internal("partial_eval.dce_jaxpr")(equation.params["jaxpr"], wanted)
    return used, equation.replace(
        invars=[var for var, is_used in zip(equation.invars, used, strict=True) if is_used],
        outvars=[var for var, is_used in zip(equation.outvars, wanted, strict=True) if is_used],
        params=equation.params | {"jaxpr": jaxpr},
    )


def _spell_out(*operands: Any, jaxpr: Jaxpr, summed: int, **settings: Any) -> Any:
    return _bind(lambda: jaxpr_as_fun(_upstream.lower_jaxpr(jaxpr))(*operands), **settings)


def _internal(name: str) -> Any:
    """Look up a name in `jax.interpreters`, which any release of JAX may move."""
    return _upstream.private(*f"jax.interpreters.{name}".rsplit(".", 1))


@functools.cache
def _register_rules() -> None:
    """Register the primitive's rules at its first use, so that nothing else needs JAX's tables."""
    in_chunks_p.def_impl(_eagerly)
    in_chunks_p.def_effectful_abstract_eval(_shapes)
    in_chunks_p.to_lojax = _spell_out  # type: ignore[attr-defined,method-assign,unused-ignore]
    _internal("ad.primitive_jvps")[in_chunks_p] = _jvp
    _internal("ad.primitive_transposes")[in_chunks_p] = _transpose
    _internal("batching.fancy_primitive_batchers")[in_chunks_p] = _batch
    _internal("partial_eval.dce_rules")[in_chunks_p] = _prune
    lowering = _internal("mlir.lower_fun")(_cut, multiple_results=True)
    # JAX cannot share the lowered code of a callback between calls.
    _internal("mlir.register_lowering")(in_chunks_p, lowering, cacheable=False)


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
            held: dict[chunk_loop.Source, Any] = {source: part(*source) for source in last.sources}
            rows = chunk_loop.Slices(stop - start, held, {}, first=first)
            return chunk_loop.run_pass(last, rows, self._tiling.sizes[self.rows], whole)

        for number, axis in self.windowed.items():
            shape = list(avals[number].shape)
            shape[axis] = shape[axis] // self.rows * (stop - start)
            avals[number] = jax.ShapeDtypeStruct(shape, avals[number].dtype)
        return Traced.of(window, avals)


def _operands(task: Any) -> list[Value]:
    nodes = [step.node for step in task.steps] if isinstance(task, Pass) else [task]
    return [operand for node in nodes for operand in node.operands]

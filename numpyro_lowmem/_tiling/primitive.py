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
from jax.extend.core import Jaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval as pe

from .. import _upstream
from .._runtime.types import PyTree
from .._tracing.census import Census
from .._tracing.compiling import ProgramCache
from .._tracing.identity import has_own_rules, program_key
from .._tracing.traced import Traced
from .._tracing.unchunked import IN_CHUNKS, chunked_calls
from .reading import placeholder, streamed
from .transform import Tiling, evaluate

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
    is_kept = not Census(traced.jaxpr).calls_python
    return (_programs.get(program_key(bare), build) if is_kept else build())(traced.constants)


@in_chunks_p.def_impl
def _eagerly(*operands: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return run(Traced.of(functools.partial(_cut, *operands, **params)))


@in_chunks_p.def_effectful_abstract_eval
def _shapes(*avals: Any, jaxpr: Jaxpr, **settings: Any) -> Any:
    return [var.aval for var in jaxpr.outvars], jaxpr.effects


def _with(values: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    given = dict(zip(places, others, strict=True))
    return [given.get(place, value) for place, value in enumerate(values)]


def _jvp(primals: Any, tangents: Any, *, jaxpr: Jaxpr, summed: int, **settings: Any) -> Any:
    """A log density is next summed over the rows, so the same pass takes that sum's gradient.

    The linear call gets that gradient as its last `summed` operands, for `_transpose`.
    """
    places = [n for n, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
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
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in avals]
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
    places = [n for n, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    nothing = [None] * len(operands)
    if all(isinstance(x, ad.Zero) for x in cotangents):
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
        return jax.linear_transpose(linear, *shapes)(list(map(ad.instantiate_zeros, cotangents)))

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
    jaxpr, used = pe.dce_jaxpr(equation.params["jaxpr"], wanted)
    return used, equation.replace(
        invars=[var for var, is_used in zip(equation.invars, used, strict=True) if is_used],
        outvars=[var for var, is_used in zip(equation.outvars, wanted, strict=True) if is_used],
        params=equation.params | {"jaxpr": jaxpr},
    )


def _spell_out(*operands: Any, jaxpr: Jaxpr, summed: int, **settings: Any) -> Any:
    return _bind(lambda: jaxpr_as_fun(_upstream.spelled_out(jaxpr))(*operands), **settings)


in_chunks_p.to_lojax = _spell_out  # type: ignore[attr-defined,method-assign,unused-ignore]
ad.primitive_jvps[in_chunks_p] = _jvp
ad.primitive_transposes[in_chunks_p] = _transpose
batching.fancy_primitive_batchers[in_chunks_p] = _batch
pe.dce_rules[in_chunks_p] = _prune
# JAX cannot share the lowered code of a callback between calls.
mlir.register_lowering(in_chunks_p, mlir.lower_fun(_cut, multiple_results=True), cacheable=False)

"""`in_chunks`: a JAX primitive for a call that is cut only when it is compiled.

Until then JAX can transform it. Its derivative, its transpose and its batch are each another such
call. None of them keeps a residual for the rows: each recomputes the values that it needs.

The primitive's parameters are the call's `jaxpr`, the `rows` and the `size` of a `Tiling`, and
`summed`, which `_jvp` explains.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun

from .. import _upstream
from .._runtime.types import Array, PyTree
from .._tracing.compile import ProgramCache, has_custom_derivatives, program_key
from .._tracing.jaxpr import IN_CHUNKS, JaxprStats, Traced, aval_of, chunked_calls
from .streaming import placeholder, streamed
from .transform import Tiling, evaluate

_Arrays: TypeAlias = Sequence[jax.Array]

in_chunks_p = Primitive(IN_CHUNKS)
in_chunks_p.multiple_results = True

# The result of each of these is uniform if its operands are.
_KEEP_UNIFORM = {
    *("broadcast_in_dim", "convert_element_type", "reshape"),
    *("mul", "div", "neg", "add_any"),
}
_programs: ProgramCache[Callable[..., PyTree]] = ProgramCache(16)


def in_chunks(traced: Traced, rows: Sequence[int], size: int | None) -> PyTree:
    """Call a traced function of no arguments in chunks. `rows` and `size` are as in `Tiling`."""
    is_streamed = streamed(traced.constants)

    def call() -> PyTree:
        # The primitive cannot see its operands' values, so the jaxpr must say what matters of them.
        pairs = zip(traced.constants, is_streamed, strict=True)
        constants = [placeholder(x) if streams else _as_operation(x) for x, streams in pairs]
        return traced.with_constants(constants)()

    return _bind(call, rows=tuple(rows), size=size)


def tiling_of(traced: Traced) -> Tiling | None:
    """Merge the settings of a traced function's `in_chunks` calls. Return `None` if it has none."""
    calls = [equation.params for equation in chunked_calls(traced.jaxpr)]
    sizes = [call["size"] for call in calls if call["size"]]
    rows = {count for call in calls for count in call["rows"]}
    return Tiling(rows, min(sizes, default=None)) if calls else None


def run_compiled(traced: Traced) -> PyTree:
    """Run a traced function of no arguments as one cached program that takes its constants."""
    bare = traced.without_constants()

    def build() -> Callable[..., PyTree]:
        return jax.jit(lambda constants: bare.with_constants(constants)())

    # A cached program that streams rows would keep them alive.
    is_cached = not JaxprStats(traced.jaxpr).calls_python
    return (_programs.get(program_key(bare), build) if is_cached else build())(traced.constants)


def _as_operation(array: Array) -> Array:
    """Replace `np.arange(n)` by an iota, and an all-false mask by zeros.

    The rule for indexing must see that an index counts the rows, and that none of it is negative.
    """
    is_concrete = isinstance(array, Array) and not isinstance(array, jax.core.Tracer)
    if (
        not is_concrete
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


def _bind(function: Callable[[], PyTree], **settings: object) -> PyTree:
    _register_rules()
    traced = Traced.of(function)
    results = in_chunks_p.bind(*traced.constants, jaxpr=traced.jaxpr, summed=0, **settings)
    return jax.tree.unflatten(traced.structure, results)


def _internal(name: str) -> Any:
    """Look up a name in `jax.interpreters`, which any release of JAX may move."""
    return _upstream.private(*f"jax.interpreters.{name}".rsplit(".", 1))


@functools.cache
def _register_rules() -> None:
    """Register the primitive's rules at its first use, so that nothing else needs JAX's tables."""
    in_chunks_p.def_impl(_impl)
    in_chunks_p.def_effectful_abstract_eval(_abstract_eval)
    in_chunks_p.to_lojax = _to_lojax  # type: ignore[attr-defined,method-assign,unused-ignore]
    _internal("ad.primitive_jvps")[in_chunks_p] = _jvp
    _internal("ad.primitive_transposes")[in_chunks_p] = _transpose
    _internal("batching.fancy_primitive_batchers")[in_chunks_p] = _batch
    _internal("partial_eval.dce_rules")[in_chunks_p] = _dce
    lowering = _internal("mlir.lower_fun")(_lower, multiple_results=True)
    # JAX cannot share the lowered code of a callback between calls.
    _internal("mlir.register_lowering")(in_chunks_p, lowering, cacheable=False)


def _lower(
    *operands: jax.Array, jaxpr: Jaxpr, rows: Sequence[int], size: int | None, summed: int
) -> _Arrays:
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(aval_of, jaxpr.outvars)]
    traced = Traced(list(operands), jaxpr, (), jax.tree.structure(shapes), tuple(shapes))
    return evaluate(traced, (), Tiling(set(rows), size))


def _impl(*operands: jax.Array, **params: Any) -> _Arrays:
    with jax.disable_jit(False):
        return run_compiled(Traced.of(functools.partial(_lower, *operands, **params)))


def _abstract_eval(
    *avals: ShapedArray, jaxpr: Jaxpr, **settings: object
) -> tuple[list[ShapedArray], object]:
    return list(map(aval_of, jaxpr.outvars)), jaxpr.effects


def _to_lojax(*operands: jax.Array, jaxpr: Jaxpr, summed: int, **settings: object) -> _Arrays:
    return _bind(lambda: jaxpr_as_fun(_upstream.lower_jaxpr(jaxpr))(*operands), **settings)


def _replace_at(values: Sequence[object], indices: Sequence[int], new: _Arrays) -> list[Any]:
    replacements = dict(zip(indices, new, strict=True))
    return [replacements.get(index, value) for index, value in enumerate(values)]


def _jvp(
    primals: _Arrays, tangents: _Arrays, *, jaxpr: Jaxpr, summed: int, **settings: object
) -> tuple[_Arrays, _Arrays]:
    """Differentiate the call, and in the same pass take the gradient of its result's sum.

    A log density is usually summed next, and `_transpose` then needs no pass of its own. The linear
    call carries that gradient to `_transpose` as its last `summed` operands.
    """
    zero = _internal("ad.Zero")
    indices = [n for n, tangent in enumerate(tangents) if not isinstance(tangent, zero)]
    active, gradient = [primals[n] for n in indices], []

    def function(*active: jax.Array) -> _Arrays:
        return _upstream.evaluate_jaxpr(jaxpr, *_replace_at(primals, indices, active))

    def with_gradient() -> tuple[_Arrays, _Arrays]:
        results, pull_back = jax.vjp(function, *active)
        return results, list(pull_back([jnp.ones_like(results[0])]))

    avals = list(map(aval_of, jaxpr.outvars))
    dtypes = [x.dtype for x in avals] + [x.dtype for x in active]
    is_real = all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes)
    # A user's own rule may not be linear in the cotangent, as when it clips.
    if len(avals) == 1 and is_real and not has_custom_derivatives(jaxpr):
        try:
            results, gradient = _bind(with_gradient, **settings)
        except ValueError as error:
            if "Reverse-mode" not in str(error):  # a `while_loop` has only the forward mode
                raise
    if not gradient:
        results = in_chunks_p.bind(*primals, jaxpr=jaxpr, summed=summed, **settings)
    floats = [n for n, aval in enumerate(avals) if jnp.issubdtype(aval.dtype, jnp.inexact)]
    zeros = [zero(aval.to_tangent_aval()) for aval in avals]
    if not floats:
        return results, zeros

    def linear(tangents_in: _Arrays, _gradient: _Arrays) -> _Arrays:
        tangents_out = jax.linearize(function, *active)[1](*tangents_in)
        return [tangents_out[n] for n in floats]

    tangents_in = [tangents[n] for n in indices]
    closed = jax.make_jaxpr(linear)(tangents_in, gradient)
    tangents_out = in_chunks_p.bind(
        *(*closed.consts, *tangents_in, *gradient),
        jaxpr=_upstream.open_jaxpr(closed),
        summed=len(gradient),
        **settings,
    )
    return results, _replace_at(zeros, floats, tangents_out)


def _transpose(
    cotangents: _Arrays, *operands: Any, jaxpr: Jaxpr, summed: int, **settings: object
) -> Sequence[jax.Array | None]:
    is_linear, zero = _internal("ad.is_undefined_primal"), _internal("ad.Zero")
    indices = [n for n, operand in enumerate(operands) if is_linear(operand)]
    nothing = [None] * len(operands)
    if all(isinstance(x, zero) for x in cotangents):
        return nothing
    if summed and _is_uniform(cotangents[0]):
        factor, first = jnp.ravel(cotangents[0])[0], len(operands) - summed
        gradient = (operands[n + summed] for n in indices)
        if all(first - summed <= n < first for n in indices):
            return _replace_at(nothing, indices, [(factor * x).astype(x.dtype) for x in gradient])

    def linear(*tangents: jax.Array) -> _Arrays:
        return _upstream.evaluate_jaxpr(jaxpr, *_replace_at(operands, indices, tangents))

    def transposed() -> _Arrays:
        avals = (operands[n].aval for n in indices)
        shapes = (jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)
        pull_back = jax.linear_transpose(linear, *shapes)
        return pull_back(list(map(_internal("ad.instantiate_zeros"), cotangents)))

    return _replace_at(nothing, indices, _bind(transposed, **settings))


def _is_uniform(array: Array) -> bool:
    """Return whether all elements are known to be equal, as in the cotangent of a sum."""
    if not isinstance(array, jax.core.Tracer):
        return bool(np.size(array) and np.all((values := np.asarray(array)) == values.flat[0]))
    name, operands = _upstream.defining_operation(array)
    return np.size(array) == 1 or (name in _KEEP_UNIFORM and all(map(_is_uniform, operands)))


def _batch(
    axis_data: object,
    operands: _Arrays,
    axes: Sequence[int | None],
    *,
    jaxpr: Jaxpr,
    summed: int,
    **settings: object,
) -> tuple[_Arrays, Sequence[int | None]]:
    if all(axis is None for axis in axes):
        results = in_chunks_p.bind(*operands, jaxpr=jaxpr, summed=summed, **settings)
        return results, [None] * len(results)
    mapped = jax.vmap(functools.partial(_upstream.evaluate_jaxpr, jaxpr), tuple(axes))
    return _bind(lambda: mapped(*operands), **settings), [0] * len(jaxpr.outvars)


def _dce(wanted: list[bool], *others: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    equation = others[-1]  # JAX 0.12 passes one more argument before it
    if not any(wanted) and not equation.effects:
        return [False] * len(equation.invars), None
    if equation.params["summed"]:  # only its transpose reads its last operands
        return [True] * len(equation.invars), equation
    jaxpr, used = _internal("partial_eval.dce_jaxpr")(equation.params["jaxpr"], wanted)
    return used, equation.replace(
        invars=[var for var, is_used in zip(equation.invars, used, strict=True) if is_used],
        outvars=[var for var, is_used in zip(equation.outvars, wanted, strict=True) if is_used],
        params=equation.params | {"jaxpr": jaxpr},
    )

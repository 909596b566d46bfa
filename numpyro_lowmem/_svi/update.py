"""`update` and its kin, traced at every call and compiled only when the trace has changed.

The model's arguments stay concrete while it is traced, so it sees what it would in an eager call:
globals, attributes, data frames and float64. Whatever it takes from them reaches the trace as a
constant or a float, and both are passed to the compiled step. Taking the gradient is the slow part
of tracing, so a call traces only the loss and the optimiser's update, and the compiled step is put
together from those two traces.
"""

import collections
import copy
import dataclasses
import itertools
import types
from collections.abc import Callable, Hashable
from typing import Any, Literal

import jax
import numpy as np
from numpyro.infer import SVI
from numpyro.infer.svi import SVIState
from numpyro.primitives import Messenger

from .. import _upstream
from .._chunked.chunking import Chunking
from .._runtime.budget import release_freed_memory
from .._runtime.devices import is_out_of_memory, uses_x64
from .._runtime.messages import warn
from .._runtime.types import Arguments, PyTree, Shape
from .._tracing.compile import ProgramCache, has_own_rules, program_key
from .._tracing.jaxpr import Traced, call_with_floats, floats_of
from .._tracing.model_trace import has_chunked_call
from .loop import FactorShape, call_tiled, factor_shape

# Tracing an optimiser, again at each call unless nothing in it can have changed.
#
# On a small model, tracing Adam takes a third of a call of `update`. An optimiser that is made of
# library functions and plain numbers alone is known by those. Any other, such as one with a
# schedule
# of the user's own, may read a global, and so is traced every time.

_LIBRARIES = ("jax", "numpyro", "optax")
_DEEPEST = 32


class OptimiserTraces:
    """The latest traces of an optimiser's two methods."""

    def __init__(self) -> None:
        self._kept: ProgramCache[Traced] = ProgramCache(2)

    def params(self, optimiser: Any, held: PyTree) -> Traced:
        """`get_params`, as a function of the optimiser's state."""
        return self._trace(optimiser, lambda held: optimiser.get_params(held), held)

    def update(self, optimiser: Any, gradient: PyTree, held: PyTree, loss: Shape) -> Traced:
        """`update`, as a function of a gradient, the optimiser's state and the loss."""
        return self._trace(
            optimiser, lambda g, held, x: optimiser.update(g, held, value=x), gradient, held, loss
        )

    def _trace(self, optimiser: Any, method: Callable[..., PyTree], *examples: PyTree) -> Traced:
        kind = type(optimiser)
        try:
            makeup = _makeup((kind, kind.update, kind.get_params, *vars(optimiser).items()))
        except _MayChange:
            return Traced.of(method, *examples)
        leaves, structure = jax.tree.flatten(examples)
        key = makeup, structure, tuple(map(jax.typeof, leaves)), uses_x64()
        return self._kept.get(key, lambda: Traced.of(method, *examples))


class _MayChange(Exception):
    """The optimiser holds something that could change unseen."""


def _makeup(value: object, depth: int = 0) -> Hashable:
    """Everything that decides what `value` does."""
    if depth > _DEEPEST:  # a function that closes over itself
        raise _MayChange
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if isinstance(value, type) and _is_a_library(value.__module__):
        return value
    if isinstance(value, types.ModuleType) and _is_a_library(value.__name__):
        return value
    if type(value) is tuple or (isinstance(value, tuple) and _is_a_library(type(value).__module__)):
        return type(value), *(_makeup(part, depth + 1) for part in value)
    if isinstance(value, types.FunctionType) and _is_a_library(value.__globals__.get("__name__")):
        try:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # one is not assigned
            raise _MayChange from None
        held = (*cells, value.__defaults__, *(value.__kwdefaults__ or {}).items())
        return value.__code__, _makeup(held, depth + 1)
    raise _MayChange


def _is_a_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


Method = Literal["update", "stable_update", "evaluate"]
Step = Callable[[SVIState], tuple[SVIState | None, Any]]

_PROGRAMS_KEPT = 32
# A first batch, a short last one, and a validation set are three shapes that are no mistake.
_SHAPES_BEFORE_WARNING = 3


@dataclasses.dataclass(frozen=True)
class StepCall:
    """One call of `update`, `stable_update` or `evaluate`, but for its state."""

    method: Method
    forward_mode: bool
    call: Arguments

    def by_stock(self, svi: SVI, state: SVIState) -> tuple[SVIState | None, Any]:
        """The new state, if there is one, and the loss."""
        args, kwargs = self.call
        if self.method == "evaluate":
            return None, SVI.evaluate(svi, state, *args, **kwargs)
        kwargs = {**kwargs, "forward_mode_differentiation": self.forward_mode}
        return getattr(SVI, self.method)(svi, state, *args, **kwargs)


class CompiledSteps:
    """The compiled steps of one SVI object."""

    def __init__(self) -> None:
        self._programs: ProgramCache[Callable[..., Any]] = ProgramCache(_PROGRAMS_KEPT)
        self._optimiser = OptimiserTraces()
        self.begin_fit()

    def begin_fit(self) -> None:
        """Forget what went wrong in an earlier fit. Its programs stay: they hold no data."""
        self._is_eager = self._has_warned = False
        self._compiled: collections.Counter[Method] = collections.Counter()

    def take(self, svi: SVI, asked: StepCall, state: SVIState) -> tuple[SVIState | None, Any]:
        """What `asked.by_stock` returns. It waits, since the caller may then refill its buffers."""
        if self._is_eager:
            return jax.block_until_ready(asked.by_stock(svi, state))
        try:
            result = jax.block_until_ready(self._take_compiled(svi, asked, state))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        else:
            self._warn_of_recompiling()
            return result
        # If this fails too, the fault is the model's.
        result = jax.block_until_ready(asked.by_stock(svi, state))
        self._is_eager = True
        warn(
            "LowMemSVI goes on without compiling this model, as stock does, because it cannot be "
            f"compiled ({reason}). That is slower. Use options(jit_updates=False) to say that this "
            "is intended."
        )
        return result

    def _take_compiled(self, svi: SVI, asked: StepCall, state: SVIState) -> Any:
        with _SteadyScales():
            traces = _trace(svi, asked, state, self._optimiser)
        shape = factor_shape(svi.guide, svi.optim.get_params(state.optim_state))
        keys: Hashable = tuple(program_key(traced, any_floats=True) for traced in traces)

        def build() -> Callable[..., Any]:
            self._compiled[asked.method] += 1
            return _jitted(traces, svi.optim, asked.method, asked.forward_mode, shape)

        structure = jax.tree.structure(state)
        program = self._programs.get(
            (asked.method, asked.forward_mode, shape, structure, keys), build
        )
        floats = [value for traced in traces for value in floats_of(traced.jaxpr)]
        packed = np.array(floats, jax.numpy.result_type(float))
        if shape is not None:  # the step holds the state twice, so it is the peak
            release_freed_memory()
        return program([traced.constants for traced in traces], packed, state)

    def _warn_of_recompiling(self) -> None:
        if (
            not self._has_warned
            and max(self._compiled.values(), default=0) > _SHAPES_BEFORE_WARNING
        ):
            self._has_warned = True
            warn(
                "LowMemSVI keeps recompiling, because the shapes of the arguments, or a Python int "
                "or a branch in the model, keep changing. Give every batch one shape "
                "(fit(batches=...) does), and pass a changing number as a float or an array."
            )


class _SteadyScales(Messenger):
    """NumPyro skips a scale of exactly 1, so an annealed one would change the trace there."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and isinstance(scale := msg.get("scale"), int | float):
            msg["scale"] = jax.numpy.asarray(float(scale))


class _LossOnly:
    """Stands in for the optimiser, so that stock's `update` evaluates the loss and no more."""

    def __init__(self, params: PyTree) -> None:
        self._params = params

    def eval_and_update(
        self, loss: Callable[[PyTree], Any], *_: Any, **__: Any
    ) -> tuple[Any, None]:
        return loss(self._params), None


def _trace(svi: SVI, asked: StepCall, state: SVIState, optimiser: OptimiserTraces) -> list[Traced]:
    """The loss, the optimiser's params and its update; or else the whole step as one."""

    def loss(state: SVIState, params: PyTree) -> tuple[SVIState, Any]:
        twin = copy.copy(svi)
        twin.optim = _LossOnly(params)
        return SVI.update(twin, state, *asked.call.args, **asked.call.kwargs)

    if asked.method != "evaluate" and _upstream.has_stock_step(svi.optim):
        params = optimiser.params(svi.optim, state.optim_state)
        traced = Traced.of(loss, state, params.shapes)
        # Only the trace of a gradient shows a rule of the user's own for a derivative.
        if not has_own_rules(traced.jaxpr):
            update = optimiser.update(svi.optim, params.shapes, state.optim_state, traced.shapes[1])
            return [traced, params, update]
    return [Traced.of(lambda state: asked.by_stock(svi, state), state)]


def _jitted(
    traces: list[Traced], optimiser: Any, method: Method, forward_mode: bool, shape: FactorShape
) -> Callable[..., Any]:
    """The step as a function of the traces' constants, their floats and the state."""
    bare = [traced.without_constants() for traced in traces]
    counts = [sum(1 for _ in floats_of(traced.jaxpr)) for traced in traces]
    optimiser = copy.copy(optimiser)

    def step(constants: list[list[Any]], floats: jax.Array, state: SVIState) -> Any:
        rest = (floats[number] for number in range(len(floats)))
        functions = [
            _with_inputs(traced.with_constants(own), list(itertools.islice(rest, count)))
            for traced, own, count in zip(bare, constants, counts, strict=True)
        ]
        if len(functions) == 1:
            return functions[0](state)
        loss, optimiser.get_params, update = functions
        optimiser.update = lambda gradient, held, value: update(gradient, held, value)
        take = optimiser.eval_and_update if method == "update" else optimiser.eval_and_stable_update
        (value, after), held = take(
            lambda params: loss(state, params)[::-1],
            state.optim_state,
            forward_mode_differentiation=forward_mode,
        )
        del optimiser.get_params, optimiser.update  # they hold tracers
        return after._replace(optim_state=held), value

    def in_chunks(constants: list[list[Any]], floats: jax.Array, state: SVIState) -> Any:
        if not has_chunked_call(bare[0].jaxpr):
            return step(constants, floats, state)
        return Chunking().fused(Traced.of(lambda state: step(constants, floats, state), state))(
            state
        )

    def svi_step(constants: list[list[Any]], floats: jax.Array, state: SVIState) -> Any:
        if shape is None or method == "evaluate":
            return in_chunks(constants, floats, state)
        inputs = constants, floats
        whole = Traced.of(lambda state, rest: in_chunks(rest[0], rest[1], state), state, inputs)
        return call_tiled(whole, shape, state, inputs)

    return jax.jit(svi_step)


def _with_inputs(traced: Traced, floats: list[jax.Array]) -> Callable[..., Any]:
    return lambda *arguments: call_with_floats(traced, floats, *arguments)

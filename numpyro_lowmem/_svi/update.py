"""`update`, `stable_update` and `evaluate`: traced at every call, compiled if the trace is new.

The model's arguments stay concrete in the trace, so the model sees the same as in an eager call:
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
from typing import Any, Literal, Protocol

import jax
import numpy as np
from numpyro.infer import SVI
from numpyro.infer.svi import SVIState
from numpyro.primitives import Messenger

from .. import _upstream
from .._chunked.chunking import Chunking
from .._lowrank.tiled_update import FactorShape, call_tiled
from .._runtime.budget import release_freed_memory
from .._runtime.devices import is_out_of_memory, uses_x64
from .._runtime.messages import warn
from .._runtime.types import Arguments, Array, Params, PyTree, Shape, SiteMessage
from .._tracing.compile import ProgramCache, has_custom_derivatives, program_key
from .._tracing.jaxpr import Constant, Traced, call_with_floats, has_chunked_call, scalar_floats
from .loop import tiled_factor_shape

StepMethod = Literal["update", "stable_update", "evaluate"]
StepResult = tuple[SVIState | None, jax.Array]
"""The new state, or `None` for `evaluate`, and the loss."""
_Program = Callable[[list[list[Constant]], Array, SVIState], StepResult]
"""A step as a function of its traces' constants, their floats and the state."""

_MAX_PROGRAMS = 32
# A first batch, a short last one, and a validation set are three shapes that are no mistake.
_SHAPES_BEFORE_WARNING = 3
_LIBRARIES = ("jax", "numpyro", "optax")
_MAX_DEPTH = 32


class Optimiser(Protocol):
    """An optimiser as `SVI` holds it. NumPyro's base class for these is private."""

    init: Callable[[Params], PyTree]
    get_params: Callable[[PyTree], Params]
    update: Callable[..., PyTree]
    eval_and_update: Callable[..., tuple[PyTree, PyTree]]
    eval_and_stable_update: Callable[..., tuple[PyTree, PyTree]]


@dataclasses.dataclass(frozen=True)
class StepCall:
    """The arguments of one call of `update`, `stable_update` or `evaluate`, without the state."""

    method: StepMethod
    forward_mode: bool
    call: Arguments

    def run_stock(self, svi: SVI, state: SVIState) -> StepResult:
        """Make the call by stock's own method."""
        args, kwargs = self.call
        if self.method == "evaluate":
            return None, SVI.evaluate(svi, state, *args, **kwargs)
        kwargs = {**kwargs, "forward_mode_differentiation": self.forward_mode}
        return getattr(SVI, self.method)(svi, state, *args, **kwargs)


class CompiledSteps:
    """The compiled steps of one SVI object."""

    def __init__(self) -> None:
        self._programs: ProgramCache[_Program] = ProgramCache(_MAX_PROGRAMS)
        self._optimiser = OptimiserTraces()
        self.begin_fit()

    def begin_fit(self) -> None:
        """Forget what went wrong in an earlier fit. Its programs stay: they hold no data."""
        self._is_eager = self._has_warned = False
        self._compiled: collections.Counter[StepMethod] = collections.Counter()

    def take(self, svi: SVI, step_call: StepCall, state: SVIState) -> StepResult:
        """Take a step, compiled if possible, and wait: the caller may then refill its buffers."""
        if self._is_eager:
            return jax.block_until_ready(step_call.run_stock(svi, state))
        try:
            result = jax.block_until_ready(self._take_compiled(svi, step_call, state))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        else:
            self._warn_of_recompiling()
            return result
        # If this fails too, the fault is the model's.
        result = jax.block_until_ready(step_call.run_stock(svi, state))
        self._is_eager = True
        warn(
            "LowMemSVI goes on without compiling this model, as stock does, because it cannot be "
            f"compiled ({reason}). That is slower. Use options(jit_updates=False) to say that this "
            "is intended."
        )
        return result

    def _take_compiled(self, svi: SVI, step_call: StepCall, state: SVIState) -> StepResult:
        with _TraceScales():
            traces = _trace_step(svi, step_call, state, self._optimiser)
        shape = tiled_factor_shape(svi.guide, svi.optim.get_params(state.optim_state))
        keys: Hashable = tuple(program_key(traced, any_floats=True) for traced in traces)

        def build() -> _Program:
            self._compiled[step_call.method] += 1
            return _compile_step(traces, svi.optim, step_call.method, step_call.forward_mode, shape)

        structure = jax.tree.structure(state)
        program = self._programs.get(
            (step_call.method, step_call.forward_mode, shape, structure, keys), build
        )
        floats = [value for traced in traces for value in scalar_floats(traced.jaxpr)]
        packed = np.array(floats, jax.numpy.result_type(float))
        if shape is not None:  # the step holds the state twice, so it is the peak
            release_freed_memory()
        return program([traced.constants for traced in traces], packed, state)

    def _warn_of_recompiling(self) -> None:
        compiles = max(self._compiled.values(), default=0)
        if compiles > _SHAPES_BEFORE_WARNING and not self._has_warned:
            self._has_warned = True
            warn(
                "LowMemSVI keeps recompiling, because the shapes of the arguments, or a Python int "
                "or a branch in the model, keep changing. Give every batch one shape "
                "(fit(batches=...) does), and pass a changing number as a float or an array."
            )


class _TraceScales(Messenger):
    """Makes scales arrays. NumPyro skips a scale of exactly 1, so annealing would recompile."""

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] == "sample" and isinstance(scale := msg.get("scale"), int | float):
            msg["scale"] = jax.numpy.asarray(float(scale))


class _LossOnly:
    """Stands in for the optimiser, so that stock's `update` evaluates the loss and no more."""

    def __init__(self, params: PyTree) -> None:
        self._params = params

    def eval_and_update(
        self, loss: Callable[[Params], PyTree], *_: object, **__: object
    ) -> tuple[PyTree, None]:
        return loss(self._params), None


def _trace_step(
    svi: SVI, step_call: StepCall, state: SVIState, optimiser: "OptimiserTraces"
) -> list[Traced]:
    """Trace the loss, the optimiser's `get_params` and its `update`; or else the whole step."""

    def loss(state: SVIState, params: PyTree) -> StepResult:
        copied = copy.copy(svi)
        copied.optim = _LossOnly(params)
        return SVI.update(copied, state, *step_call.call.args, **step_call.call.kwargs)

    if step_call.method != "evaluate" and _upstream.has_stock_step(svi.optim):
        params = optimiser.params(svi.optim, state.optim_state)
        traced = Traced.of(loss, state, params.shapes)
        # Only the trace of a gradient shows a rule of the user's own for a derivative.
        if not has_custom_derivatives(traced.jaxpr):
            update = optimiser.update(svi.optim, params.shapes, state.optim_state, traced.shapes[1])
            return [traced, params, update]
    return [Traced.of(lambda state: step_call.run_stock(svi, state), state)]


def _compile_step(
    traces: list[Traced],
    optimiser: Optimiser,
    method: StepMethod,
    forward_mode: bool,
    shape: FactorShape,
) -> _Program:
    """Assemble the traces into one jitted step."""
    bare = [traced.without_constants() for traced in traces]
    counts = [sum(1 for _ in scalar_floats(traced.jaxpr)) for traced in traces]
    optimiser = copy.copy(optimiser)

    def step(constants: list[list[Constant]], floats: Array, state: SVIState) -> StepResult:
        rest = (floats[number] for number in range(len(floats)))
        functions = [
            _with_inputs(traced.with_constants(own), list(itertools.islice(rest, count)))
            for traced, own, count in zip(bare, constants, counts, strict=True)
        ]
        if len(functions) == 1:
            return functions[0](state)
        loss, optimiser.get_params, update = functions
        optimiser.update = lambda gradient, optim_state, value: update(gradient, optim_state, value)
        take = optimiser.eval_and_update if method == "update" else optimiser.eval_and_stable_update
        (value, after), optim_state = take(
            lambda params: loss(state, params)[::-1],
            state.optim_state,
            forward_mode_differentiation=forward_mode,
        )
        del optimiser.get_params, optimiser.update  # they hold tracers
        return after._replace(optim_state=optim_state), value

    def in_chunks(constants: list[list[Constant]], floats: Array, state: SVIState) -> StepResult:
        if not has_chunked_call(bare[0].jaxpr):
            return step(constants, floats, state)
        traced = Traced.of(lambda state: step(constants, floats, state), state)
        return Chunking().fuse(traced)(state)

    def svi_step(constants: list[list[Constant]], floats: Array, state: SVIState) -> StepResult:
        if shape is None or method == "evaluate":
            return in_chunks(constants, floats, state)
        inputs = constants, floats
        whole = Traced.of(lambda state, rest: in_chunks(rest[0], rest[1], state), state, inputs)
        return call_tiled(whole, shape, state, inputs)

    return jax.jit(svi_step)


def _with_inputs(traced: Traced, floats: list[jax.Array]) -> Callable[..., PyTree]:
    return lambda *arguments: call_with_floats(traced, floats, *arguments)


class OptimiserTraces:
    """Traces an optimiser's two methods, and reuses the traces where it cannot have changed.

    On a small model, tracing Adam takes a third of a call of `update`. An optimiser that is made of
    library functions and plain numbers alone is identified by those. Any other, such as one with a
    schedule of the user's own, may read a global, and so is traced every time.
    """

    def __init__(self) -> None:
        self._cache: ProgramCache[Traced] = ProgramCache(2)

    def params(self, optimiser: Optimiser, optim_state: PyTree) -> Traced:
        """Trace `get_params` as a function of the optimiser's state."""
        return self._trace(
            optimiser, lambda optim_state: optimiser.get_params(optim_state), optim_state
        )

    def update(
        self, optimiser: Optimiser, gradient: PyTree, optim_state: PyTree, loss: Shape
    ) -> Traced:
        """Trace `update` as a function of a gradient, the optimiser's state and the loss."""
        return self._trace(
            optimiser,
            lambda g, optim_state, x: optimiser.update(g, optim_state, value=x),
            gradient,
            optim_state,
            loss,
        )

    def _trace(
        self, optimiser: Optimiser, method: Callable[..., PyTree], *examples: PyTree
    ) -> Traced:
        kind: Any = type(optimiser)
        try:
            snapshot = _snapshot((kind, kind.update, kind.get_params, *vars(optimiser).items()))
        except _Uncacheable:
            return Traced.of(method, *examples)
        leaves, structure = jax.tree.flatten(examples)
        key = snapshot, structure, tuple(map(jax.typeof, leaves)), uses_x64()
        return self._cache.get(key, lambda: Traced.of(method, *examples))


class _Uncacheable(Exception):
    """The optimiser holds something that could change unseen."""


def _snapshot(value: object, depth: int = 0) -> Hashable:
    """Return a key made of everything that decides what `value` does."""
    if depth > _MAX_DEPTH:  # a function that closes over itself
        raise _Uncacheable
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if isinstance(value, type) and _is_library(value.__module__):
        return value
    if isinstance(value, types.ModuleType) and _is_library(value.__name__):
        return value
    if type(value) is tuple or (isinstance(value, tuple) and _is_library(type(value).__module__)):
        return type(value), *(_snapshot(part, depth + 1) for part in value)
    if isinstance(value, types.FunctionType) and _is_library(value.__globals__.get("__name__")):
        try:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # one is not assigned
            raise _Uncacheable from None
        parts = (*cells, value.__defaults__, *(value.__kwdefaults__ or {}).items())
        return value.__code__, _snapshot(parts, depth + 1)
    raise _Uncacheable


def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES

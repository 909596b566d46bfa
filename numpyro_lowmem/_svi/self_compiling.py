"""Methods that compile themselves, and check now and then that this changed nothing."""

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._runtime.devices import uses_x64
from .._runtime.messages import warn
from .._runtime.sizes import MiB
from .lifted import Lifted

_PROGRAMS_KEPT = 32
# A first batch, a short last one, and a validation set are three shapes that are no mistake.
_SHAPES_BEFORE_WARNING = 3
_RELATIVE = 1e-4
# A loss can be a small difference of large sums, whose rounding grows with their length.
_PER_TERM = 2e-6
_LARGE_STATE = 64 * MiB
_INT32 = np.iinfo(np.int32)

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclasses.dataclass
class _Program:
    function: Callable[..., Any]
    constants: list[Any]
    is_large: bool
    calls: int = 0


class Same:
    """An object in a cache key, by identity. Holding it keeps its `id` from being reused."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.value is other.value


class SelfCompiling:
    """The compiled forms of one SVI object's methods, until one of them proves wrong."""

    def __init__(self) -> None:
        self.is_eager = False
        self._programs: collections.OrderedDict[Any, _Program] = collections.OrderedDict()
        self._compiled: collections.Counter[Any] = collections.Counter()
        self._has_warned = False

    def call(
        self,
        name: tuple[Any, ...],
        method: Callable[..., Any],
        eager_loss: Callable[..., Any],
        state: Any,
        call: Call,
        factor_shape: Callable[[], Any],
    ) -> Any:
        """`method(state, *args, **kwargs)`, which returns `(state or None, loss)`.

        `name` starts with the method's, and tells programs apart. `eager_loss` is called alike.
        """
        args, kwargs = call
        try:
            return self._compiled_call(name, method, eager_loss, state, call, factor_shape)
        except _Differs as difference:
            reason = str(difference)
        except Exception as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            lines = str(error).strip().splitlines() or [""]
            reason = f"it cannot be compiled ({type(error).__name__}: {lines[0][:200]})"
        result = method(state, *args, **kwargs)  # if this fails too, the fault is the model's
        self.is_eager = True
        self._programs.clear()
        warn(
            f"LowMemSVI goes on without compiling this model, as stock does, because {reason}. "
            "That is slower. Use options(jit_updates=False) to say that this is intended."
        )
        return result

    def _compiled_call(
        self,
        name: tuple[Any, ...],
        method: Callable[..., Any],
        eager_loss: Callable[..., Any],
        state: Any,
        call: Call,
        factor_shape: Callable[[], Any],
    ) -> Any:
        leaves, structure = jax.tree.flatten(call)
        traced = [leaf for leaf in leaves if _is_traced(leaf)]
        _require_narrowable(traced)
        fixed = tuple(map(_signature, leaves))
        held, state_structure = jax.tree.flatten(state)
        kinds = tuple((getattr(x, "shape", ()), getattr(x, "dtype", None)) for x in held)
        key = (name, structure, fixed, state_structure, kinds)
        if key not in self._programs:
            marks = [_is_traced(leaf) for leaf in leaves]

            def function(state: Any, traced: list[Any]) -> Any:
                rest = iter(traced)
                joined = [next(rest) if mark else x for x, mark in zip(leaves, marks, strict=True)]
                args, kwargs = jax.tree.unflatten(structure, joined)
                return method(state, *args, **kwargs)

            self._add(key, Lifted.of(function, state, traced, factor_shape=factor_shape()), held)
        program = self._programs[key]
        self._programs.move_to_end(key)
        program.calls += 1
        is_checked = program.calls.bit_count() == 1
        # The eager loss comes first, so that its temporaries are gone before the new state is made.
        expected = jax.device_get(eager_loss(state, *call[0], **call[1])) if is_checked else None
        result = program.function(program.constants, state, traced)
        if program.is_large:  # a loop that ran ahead would hold a state for each queued step
            jax.block_until_ready(result)
        if is_checked:
            terms = sum(max(np.shape(x), default=1) for x in (*held, *traced, *program.constants))
            _compare(
                jax.device_get(result[1]),
                expected,
                terms,
                program.calls,
                name[0] == "stable_update",
            )
        return result

    def _add(self, key: Any, lifted: Lifted, held: list[Any]) -> None:
        bare = lifted.without_constants()

        def svi_step(constants: list[Any], state: Any, traced: list[Any]) -> Any:
            return bare(constants, state, traced)

        is_large = sum(getattr(leaf, "nbytes", 0) for leaf in held) > _LARGE_STATE
        self._programs[key] = _Program(
            jax.jit(svi_step), jax.device_put(lifted.constants), is_large
        )
        if len(self._programs) > _PROGRAMS_KEPT:
            self._programs.popitem(last=False)
        self._compiled[key[0][0]] += 1

    def warn_of_recompiling(self) -> None:
        if (
            not self._has_warned
            and max(self._compiled.values(), default=0) > _SHAPES_BEFORE_WARNING
        ):
            self._has_warned = True
            warn(
                "LowMemSVI keeps recompiling, because the shapes of the arguments, or a Python int "
                "among them, keep changing. Give every batch one shape (fit(batches=...) does), "
                "and pass a changing number as a float or an array."
            )


class _Differs(Exception):
    pass


def _is_traced(leaf: Any) -> bool:
    """Arrays and floats are. Ints stay fixed, as models use them for sizes."""
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "biufcV"
    return isinstance(leaf, jax.Array | float | np.floating)


def _signature(leaf: Any) -> tuple[Any, ...]:
    if _is_traced(leaf):
        return getattr(leaf, "shape", ()), getattr(leaf, "dtype", None)
    return type(leaf), leaf


def _require_narrowable(traced: list[Any]) -> None:
    """Large ids may turn up in any batch, and looking for them costs little."""
    for leaf in () if uses_x64() else traced:
        is_wide = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu" and leaf.itemsize == 8
        if is_wide and leaf.size and not (leaf.min() >= _INT32.min and leaf.max() <= _INT32.max):
            raise _Differs(
                "an argument holds 64-bit integers, which compiling would cut to 32 bits"
            )


def _compare(compiled: Any, eager: Any, terms: int, step: int, may_skip: bool) -> None:
    for ours, theirs in zip(jax.tree.leaves(compiled), jax.tree.leaves(eager), strict=True):
        ours, theirs = float(np.sum(ours)), float(np.sum(theirs))
        # `stable_update` reports NaN for any step that it skips, whatever the loss was.
        if math.isnan(ours) and (may_skip or not math.isfinite(theirs)):
            continue
        if ours != theirs and not abs(ours - theirs) <= _RELATIVE * abs(theirs) + _PER_TERM * terms:
            raise _Differs(
                f"at call {step} the compiled loss was {ours:.7g} and the eager one {theirs:.7g} "
                "(compiling narrows 64-bit arguments, and fixes the values of globals)"
            )

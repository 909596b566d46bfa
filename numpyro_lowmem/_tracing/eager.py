"""Running a model eagerly, as `init` does, without piling up copies of its data or programs."""

import contextlib
import contextvars
import copy
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive, primitives
from numpyro.distributions import Distribution, constraints
from numpyro.primitives import Messenger

from .. import _patches
from .._runtime.devices import uses_x64
from .._runtime.options import MiB
from .hashing import array_digest
from .liveness import ArraySize

_loops: ContextVar[dict[Hashable, Any]] = ContextVar("numpyro_lowmem_loops")


class InStep(Messenger):
    """Waits at each observed site until its distribution's parameters are computed.

    An eager operation copies its NumPy operands to the device, and JAX queues the next one
    without waiting. So the backward pass would copy the data while the forward pass still held it.
    """

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample" or not msg.get("is_observed"):
            return
        leaves = []
        with contextlib.suppress(Exception):  # a user's distribution need not be a sound pytree
            leaves = jax.tree.leaves(msg["fn"])
        # Under `grad` a tracer has its value at hand, and under `jit` it has `None`.
        values = [x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x for x in leaves]
        for value in values:
            if isinstance(value, jax.Array):
                value.block_until_ready()


@contextlib.contextmanager
def passing_loops() -> Iterator[None]:
    """Loops and branches that run eagerly inside the block are freed at its end.

    JAX compiles each as a program of its own, and keeps the last 4,096. A model's `scan` is a new
    one at every `init`, so each fit would leave megabytes of code behind.
    """
    token = _loops.set({})
    try:
        with contextlib.ExitStack() as stack:
            for name, hook in _patches.CONTROL_FLOW.items():
                stack.enter_context(hook.wrapped(_LOOP_RUNNERS[name]))
            yield
    finally:
        _loops.reset(token)


def _loop_runner(primitive: Primitive) -> _patches.Wrapper:
    return lambda _: functools.partial(_run_loop, primitive)


_LOOP_RUNNERS = {name: _loop_runner(getattr(primitives, name)) for name in _patches.CONTROL_FLOW}


def _run_loop(primitive: Primitive, /, *operands: Any, **params: Any) -> Any:
    def loop(*operands: Any) -> Any:
        return primitive.bind(*operands, **params)

    program = _loops.get().setdefault((primitive, *params.items()), jax.jit(loop))
    with jax.disable_jit(False):
        return program(*operands)


# Each of these takes an eigendecomposition, which for a smaller matrix is quicker than tracing.
_COSTLY = tuple(
    type(constraint)
    for constraint in (
        constraints.positive_definite,
        constraints.positive_semidefinite,
        constraints.corr_matrix,
    )
)
_LEAST_VALUES = 256**2

_passed: ContextVar[set[Hashable]] = ContextVar("numpyro_lowmem_passed")


@contextlib.contextmanager
def validating_matrices_once() -> Iterator[None]:
    """Inside the block, a matrix with the values of one that has been found valid is let through.

    NumPyro validates a distribution's constant arguments whenever it is built, even while it is
    traced. For a covariance of 2,500 rows that takes seconds, and a run builds it six times.
    """
    token = _passed.set(set())
    try:
        with _patches.VALIDATION.wrapped(_unless_known_valid):
            yield
    finally:
        _passed.reset(token)


def skipping_large_arguments() -> contextlib.AbstractContextManager[None]:
    """Inside the block, a distribution with a large argument is not validated.

    A check computes its constants for real: for a Cholesky factor, several of the factor's size.
    """
    return _patches.VALIDATION.wrapped(_unless_large)


def _unless_large(validate: Callable[..., None]) -> Callable[..., None]:
    def validate_args(self: Distribution, strict: bool = True) -> None:
        if all(ArraySize.of(x).nbytes < MiB for x in self.get_args().values()):
            validate(self, strict)

    return validate_args


def _unless_known_valid(validate: Callable[..., None]) -> Callable[..., None]:
    return lambda self, strict=True: validate(_without_valid_matrices(self, _passed.get()), strict)


def _without_valid_matrices(distribution: Distribution, passed: set[Hashable]) -> Distribution:
    """The distribution, or a copy with no constraint on the matrices that need no other look."""
    asked = distribution.arg_constraints
    if not any(type(constraint) in _COSTLY for constraint in asked.values()):
        return distribution
    valid = [
        name
        for name, value in distribution.get_args().items()
        if type(asked[name]) in _COSTLY and _is_known_valid(value, asked[name], passed)
    ]
    if not valid:
        return distribution
    twin = copy.copy(distribution)
    vars(twin)["arg_constraints"] = {**asked, **dict.fromkeys(valid, constraints.dependent)}
    return twin


def _is_known_valid(value: Any, constraint: Any, passed: set[Hashable]) -> bool:
    is_constant = isinstance(value, np.ndarray | jax.Array) and not _is_traced(value)
    if not is_constant or value.size < _LEAST_VALUES:
        return False
    with jax.ensure_compile_time_eval():
        key = type(constraint).__name__, isinstance(value, np.ndarray), array_digest(value)
        if key not in passed and not _is_traced(is_valid := constraint(value)) and np.all(is_valid):
            passed.add(key)
    return key in passed


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


# Converting NumPy's 64-bit arrays afresh in each call.
#
# JAX remembers what it made of a NumPy array for as long as any trace holds the result. It goes by
# the array's identity alone. So it misses a change in place, and once x64 has been switched it
# gives
# the dtype of the other setting, in our calls and in the user's later ones.

Convert = Callable[[object], object]
_Conversions = dict[tuple[int, bool], tuple[weakref.ref[np.ndarray], weakref.ref[object]]]

_WIDE = frozenset(map(np.dtype, ("float64", "int64", "uint64", "complex128")))

_made: contextvars.ContextVar[_Conversions | None] = contextvars.ContextVar("made", default=None)
_stand_ins: contextvars.ContextVar[Mapping[int, object] | None] = contextvars.ContextVar(
    "stand_ins", default=None
)


@contextlib.contextmanager
def converting_afresh(stand_ins: Mapping[int, object] | None = None) -> Iterator[None]:
    """In this thread, neither use JAX's memory of conversions nor add to it.

    :param stand_ins: tracers to take the place of some arrays, by the `id` of each array.
    """
    token, given = _made.set({}), _stand_ins.set(stand_ins)
    try:
        with _patches.CONVERSION.wrapped(_afresh):
            yield
    finally:
        _made.reset(token)
        _stand_ins.reset(given)


def _afresh(usual: Convert) -> Convert:
    def convert(value: object) -> object:
        # JAX's own subclass, with an `aval`, has been converted already.
        is_wide = isinstance(value, np.ndarray) and value.dtype in _WIDE
        if not is_wide or hasattr(value, "aval") or (made := _made.get()) is None:
            return usual(value)
        assert isinstance(value, np.ndarray)
        if id(value) in (stand_ins := _stand_ins.get() or {}):
            return stand_ins[id(value)]
        key = id(value), uses_x64()
        if key in made and made[key][0]() is value and (known := made[key][1]()) is not None:
            return known  # or each use of an array would be a copy of it
        converted = usual(value.view())
        made[key] = weakref.ref(value), weakref.ref(converted)
        return converted

    return convert

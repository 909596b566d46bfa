"""Running a model eagerly, as `init` does, without stale or needless copies of data and programs.

The context managers here act through the hooks in `_patches.py`, and only on the calling thread.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from typing import TypeAlias

import jax
import numpy as np
from jax.extend.core import Primitive, primitives
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.constraints import Constraint
from numpyro.primitives import Messenger

from .. import _patches
from .._runtime.devices import uses_x64
from .._runtime.options import MiB, using
from .._runtime.types import Array, SiteMessage
from .hashing import array_digest
from .liveness import ArraySize

Convert: TypeAlias = Callable[[object], object]
_Conversions: TypeAlias = dict[
    tuple[int, bool], tuple[weakref.ref[np.ndarray], weakref.ref[object]]
]
"""An array and its conversion, by the array's `id` and the setting of x64."""

_WIDE = frozenset(map(np.dtype, ("float64", "int64", "uint64", "complex128")))
# Checking one of these takes an eigendecomposition, which for a small matrix is cheap enough.
_COSTLY_CONSTRAINTS = (
    type(constraints.positive_definite),
    type(constraints.positive_semidefinite),
    type(constraints.corr_matrix),
)
_MIN_COSTLY_SIZE = 256**2

_loops: ContextVar[dict[Hashable, Callable[..., object]]] = ContextVar("loops")
_valid_matrices: ContextVar[set[Hashable]] = ContextVar("valid_matrices")
_conversions: ContextVar[tuple[_Conversions, Mapping[int, object]]] = ContextVar("conversions")


class SyncObservedSites(Messenger):
    """Handler that waits at each observed site until its distribution's parameters are computed.

    An eager operation copies its NumPy operands to the device, and JAX queues the next one
    without waiting. So the backward pass would copy the data while the forward pass still held it.
    """

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] != "sample" or not msg.get("is_observed"):
            return
        leaves = []
        with contextlib.suppress(Exception):  # a user's distribution need not be a sound pytree
            leaves = jax.tree.leaves(msg["fn"])
        # Under `grad` a tracer has a concrete value, and under `jit` it has `None`.
        values = [x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x for x in leaves]
        for value in values:
            if isinstance(value, jax.Array):
                value.block_until_ready()


@contextlib.contextmanager
def freeing_eager_loops() -> Iterator[None]:
    """Free, at the end of the block, the programs of loops and branches that ran eagerly in it.

    JAX compiles each as a program of its own, and keeps the last 4,096. A model's `scan` is a new
    one at every `init`, so each fit would leave megabytes of code behind.
    """
    with using(_loops, {}), contextlib.ExitStack() as stack:
        for name, hook in _patches.CONTROL_FLOW.items():
            stack.enter_context(hook.wrapped(_loop_wrapper(name)))
        yield


@functools.cache
def _loop_wrapper(name: str) -> _patches.Wrapper:
    return lambda _: functools.partial(_run_loop, getattr(primitives, name))


def _run_loop(primitive: Primitive, /, *operands: object, **params: Hashable) -> object:
    def loop(*operands: object) -> object:
        return primitive.bind(*operands, **params)

    program = _loops.get().setdefault((primitive, *params.items()), jax.jit(loop))
    with jax.disable_jit(False):
        return program(*operands)


@contextlib.contextmanager
def validating_matrices_once() -> Iterator[None]:
    """Validate each large constant matrix only once inside the block.

    NumPyro validates a distribution's constant arguments whenever it is built, even while it is
    traced. For a covariance of 2,500 rows that takes seconds, and a run builds it six times.
    """
    with using(_valid_matrices, set()), _patches.VALIDATION.wrapped(_unless_known_valid):
        yield


def skipping_large_arguments() -> contextlib.AbstractContextManager[None]:
    """Skip the validation of distributions with a large argument inside the block.

    Validation computes on real constants even in a trace, and may take several times their size.
    """
    return _patches.VALIDATION.wrapped(_unless_large)


def _unless_large(validate: Callable[..., None]) -> Callable[..., None]:
    def validate_args(self: Distribution, strict: bool = True) -> None:
        if all(ArraySize.of(x).nbytes < MiB for x in self.get_args().values()):
            validate(self, strict)

    return validate_args


def _unless_known_valid(validate: Callable[..., None]) -> Callable[..., None]:
    return lambda self, strict=True: validate(_without_valid_matrices(self), strict)


def _without_valid_matrices(distribution: Distribution) -> Distribution:
    """Return the distribution, or a copy without constraints on matrices known to be valid."""
    required = distribution.arg_constraints
    if not any(type(constraint) in _COSTLY_CONSTRAINTS for constraint in required.values()):
        return distribution
    valid = [
        name
        for name, value in distribution.get_args().items()
        if type(required[name]) in _COSTLY_CONSTRAINTS and _is_known_valid(value, required[name])
    ]
    if not valid:
        return distribution
    relaxed = copy.copy(distribution)
    vars(relaxed)["arg_constraints"] = {**required, **dict.fromkeys(valid, constraints.dependent)}
    return relaxed


def _is_known_valid(value: object, constraint: Constraint) -> bool:
    if not isinstance(value, Array) or _is_traced(value) or value.size < _MIN_COSTLY_SIZE:
        return False
    passed = _valid_matrices.get()
    with jax.ensure_compile_time_eval():
        key = type(constraint).__name__, isinstance(value, np.ndarray), array_digest(value)
        if key not in passed and not _is_traced(is_valid := constraint(value)) and np.all(is_valid):
            passed.add(key)
    return key in passed


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


@contextlib.contextmanager
def uncached_conversions(stand_ins: Mapping[int, object] | None = None) -> Iterator[None]:
    """Bypass JAX's cache of converted 64-bit NumPy arrays inside the block.

    JAX keeps a conversion for as long as any trace holds it, keyed by the array's identity alone.
    So it misses a change in place, and once x64 has been switched it gives the dtype of the other
    setting, in our calls and in the user's later ones.

    :param stand_ins: tracers to use in place of some arrays, by the `id` of each array.
    """
    with using(_conversions, ({}, stand_ins or {})), _patches.CONVERSION.wrapped(_uncached):
        yield


def _uncached(original: Convert) -> Convert:
    def convert(value: object) -> object:
        # JAX's own subclass, with an `aval`, has been converted already.
        if not isinstance(value, np.ndarray) or value.dtype not in _WIDE or hasattr(value, "aval"):
            return original(value)
        known, stand_ins = _conversions.get()
        if id(value) in stand_ins:
            return stand_ins[id(value)]
        key = id(value), uses_x64()
        if key in known and known[key][0]() is value and (found := known[key][1]()) is not None:
            return found  # or each use of an array would be a copy of it
        converted = original(value.view())
        known[key] = weakref.ref(value), weakref.ref(converted)
        return converted

    return convert

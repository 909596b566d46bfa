"""Sparing NumPyro's checks of large arguments, which it makes eagerly even inside a trace."""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution, constraints

from .._runtime.sizes import MiB
from .digests import array_digest
from .liveness import ArraySize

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

_passed: ContextVar[set[Hashable] | None] = ContextVar("numpyro_lowmem_passed", default=None)
_skips_large: ContextVar[bool] = ContextVar("numpyro_lowmem_skips_large", default=False)


@contextlib.contextmanager
def validating_matrices_once() -> Iterator[None]:
    """Inside the block, a matrix with the values of one that has been found valid is let through.

    NumPyro validates a distribution's constant arguments whenever it is built, even while it is
    traced. For a covariance of 2,500 rows that takes seconds, and a run builds it six times.
    """
    _take_over_validation()
    token = _passed.set(set())
    try:
        yield
    finally:
        _passed.reset(token)


@contextlib.contextmanager
def skipping_large_arguments() -> Iterator[None]:
    """Inside the block, a distribution with a large argument is not validated.

    A check computes its constants for real: for a Cholesky factor, several of the factor's size.
    """
    _take_over_validation()
    token = _skips_large.set(True)
    try:
        yield
    finally:
        _skips_large.reset(token)


@functools.cache
def _take_over_validation() -> None:
    """Outside the two blocks above, this changes nothing."""
    usual: Callable[..., None] = Distribution.validate_args

    @functools.wraps(usual)
    def validate_args(self: Distribution, strict: bool = True) -> None:
        if _skips_large.get() and any(
            ArraySize.of(x).nbytes >= MiB for x in self.get_args().values()
        ):
            return
        passed = _passed.get()
        usual(self if passed is None else _without_valid_matrices(self, passed), strict)

    Distribution.validate_args = validate_args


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

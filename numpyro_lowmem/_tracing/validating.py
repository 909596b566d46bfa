"""Checking a large constant matrix once in a call, and not in each trace of the model."""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution, constraints

from .digests import array_digest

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


@functools.cache
def _take_over_validation() -> None:
    """Outside `validating_matrices_once`, this changes nothing."""
    usual: Callable[..., None] = Distribution.validate_args

    @functools.wraps(usual)
    def validate_args(self: Distribution, strict: bool = True) -> None:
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

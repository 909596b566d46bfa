"""Tracing a chunked model as the user wrote it, so that a fingerprint has none of our loop."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax.extend.core import JaxprEqn

from .._runtime.types import Shape
from .census import Reads
from .jaxprs import AnyJaxpr, inner_jaxprs

_LOOP_NAME = "over_rows"
# Unlike a context variable, it is a part of the key of each trace that JAX caches.
_is_unchunked = jax.make_user_context(False)


def unchunked() -> contextlib.AbstractContextManager[object]:
    """Have chunked models run on all their rows at once. What is traced so is never computed."""
    return _is_unchunked(True)  # type: ignore[no-any-return]


def is_unchunked() -> bool:
    return bool(_is_unchunked.value)


def chunk_loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a loop over chunks, under a name by which it can be found in any trace."""
    function.__name__ = _LOOP_NAME
    return jax.jit(function)


def is_chunk_loop(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == _LOOP_NAME


def has_chunk_loop(jaxpr: AnyJaxpr) -> bool:
    return any(
        is_chunk_loop(equation) or any(map(has_chunk_loop, inner_jaxprs(equation)))
        for equation in jaxpr.eqns
    )


def placeholder(array: Any, shape: Shape) -> jax.Array:
    """A traced value that a fingerprint knows by the hash of `array`, which is not loaded."""
    return jax.pure_callback(_Unread((array,)), shape)  # type: ignore[no-any-return]


@dataclasses.dataclass(frozen=True, eq=False)
class _Unread(Reads):
    arrays: tuple[Any, ...]

    def __call__(self) -> NoReturn:
        raise RuntimeError("A model without its chunks can be traced, but not computed.")

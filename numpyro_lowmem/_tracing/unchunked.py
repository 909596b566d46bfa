"""Tracing a chunked model as the user wrote it: for a fingerprint, or to cut a whole step."""

import contextlib
from collections.abc import Iterator

import jax
from jax.extend.core import JaxprEqn

from .jaxprs import AnyJaxpr, inner_jaxprs

IN_CHUNKS = "in_chunks"
"""The name of the operation by which a chunked model calls its parts."""
# Unlike a context variable, it is a part of the key of each trace that JAX caches.
_is_unchunked = jax.make_user_context(False)


def unchunked() -> contextlib.AbstractContextManager[object]:
    """Have chunked models run on all their rows at once. Cut the trace before computing it."""
    return _is_unchunked(True)  # type: ignore[no-any-return]


def is_unchunked() -> bool:
    return bool(_is_unchunked.value)


def chunked_calls(jaxpr: AnyJaxpr) -> Iterator[JaxprEqn]:
    """The operations of chunked models in a jaxpr, and in its bodies."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == IN_CHUNKS:
            yield equation
        else:
            for body in inner_jaxprs(equation):
                yield from chunked_calls(body)


def has_chunked_call(jaxpr: AnyJaxpr) -> bool:
    return any(True for _ in chunked_calls(jaxpr))

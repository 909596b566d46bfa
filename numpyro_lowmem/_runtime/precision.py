"""The precision of matrix products, which a recent GPU rounds to TF32 unless asked for more."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax

_is_ours = contextvars.ContextVar("is_our_precision", default=False)


@contextlib.contextmanager
def full_products() -> Iterator[None]:
    """Trace products in full float32, in this thread, unless the user has set a precision.

    TF32 keeps ten bits, which makes a log density a staircase. A CPU's results do not change.
    """
    is_set = jax.config.jax_default_matmul_precision is not None  # type: ignore[attr-defined]
    with contextlib.nullcontext() if is_set else _setting("highest"):
        yield


@contextlib.contextmanager
def users_products() -> Iterator[None]:
    """Undo `full_products`, for code that is to see the user's own setting."""
    with _setting(None) if _is_ours.get() else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _setting(precision: str | None) -> Iterator[None]:
    token = _is_ours.set(precision is not None)
    try:
        with jax.default_matmul_precision(precision):
            yield
    finally:
        _is_ours.reset(token)

"""The precision of matrix products, which a recent GPU rounds to TF32 unless asked for more."""

import contextlib
from collections.abc import Callable, Iterator

import jax
from jax.extend.backend import backends

from .. import _patches

# Its identity tells it from the user's "highest", and from that of JAX's own functions.
_OURS = "HIGHEST".lower()
# JAX's caches go by equality, and would give a trace that XLA is not told of to any "highest".
_is_untold = jax.make_user_context(False)


@contextlib.contextmanager
def full_products() -> Iterator[None]:
    """Trace products in full float32, in this thread, unless the user has set a precision.

    TF32 keeps ten bits, which makes a log density a staircase. A CPU's products are full already,
    and XLA would only add their terms in another order than stock's. So without an accelerator the
    model sees the same setting, and XLA is not told of it.
    """
    with contextlib.ExitStack() as stack:
        if _setting() is None:
            if _has_only_cpus():
                stack.enter_context(_patches.PRECISION.wrapped(_unless_ours))
                stack.enter_context(_is_untold(True))
            stack.enter_context(jax.default_matmul_precision(_OURS))
        yield


def users_products() -> contextlib.AbstractContextManager[object]:
    """Undo `full_products`, for code that is to see the user's own setting."""
    return _plainly(None) if _setting() is _OURS else contextlib.nullcontext()


def highest_products() -> contextlib.AbstractContextManager[object]:
    """Full products whatever the setting, which are traced alike on every device."""
    return _plainly("highest")


@contextlib.contextmanager
def _plainly(precision: str | None) -> Iterator[None]:
    with _is_untold(False), jax.default_matmul_precision(precision):
        yield


def _setting() -> str | None:
    return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined, no-any-return]


def _has_only_cpus() -> bool:
    return set(backends()) == {"cpu"}


def _unless_ours(usual: Callable[[object], object]) -> Callable[[object], object]:
    return lambda given: None if given is None and _setting() is _OURS else usual(given)

"""The precision of matrix products, which a recent GPU rounds to TF32 unless asked for more."""

import contextlib
from collections.abc import Callable, Iterator

import jax
from jax.extend.backend import backends

from .. import _patches

# A new string object, so that `is` tells our setting from the user's or JAX's own "highest".
_OURS = "HIGHEST".lower()
# JAX's caches compare by equality. This keeps a hidden setting's traces from a real "highest".
_is_hidden_from_xla = jax.make_user_context(False)


@contextlib.contextmanager
def full_matmul_precision() -> Iterator[None]:
    """Trace products in full float32, in this thread, unless the user has set a precision.

    TF32 keeps ten bits, which makes a log density a staircase. A CPU's products are full already,
    and XLA would only add their terms in another order than stock's. So without an accelerator the
    model sees the same setting, but it is hidden from XLA. If JAX does not let us hide it, it is
    not set.
    """
    with contextlib.ExitStack() as stack:
        if _current_precision() is None and (_patches.PRECISION.exists() or not _has_only_cpus()):
            if _has_only_cpus():
                stack.enter_context(_patches.PRECISION.wrapped(_unless_ours))
                stack.enter_context(_is_hidden_from_xla(True))
            stack.enter_context(jax.default_matmul_precision(_OURS))
        yield


def user_matmul_precision() -> contextlib.AbstractContextManager[object]:
    """Undo `full_matmul_precision`, for code that is to see the user's own setting."""
    return _explicit_precision(None) if _current_precision() is _OURS else contextlib.nullcontext()


def highest_matmul_precision() -> contextlib.AbstractContextManager[object]:
    """Use full products whatever the setting, so that every device gives the same trace."""
    return _explicit_precision("highest")


@contextlib.contextmanager
def _explicit_precision(precision: str | None) -> Iterator[None]:
    with _is_hidden_from_xla(False), jax.default_matmul_precision(precision):
        yield


def _current_precision() -> str | None:
    return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined, no-any-return]


def _has_only_cpus() -> bool:
    return set(backends()) == {"cpu"}


def _unless_ours(original: Callable[[object], object]) -> Callable[[object], object]:
    return lambda given: (
        None if given is None and _current_precision() is _OURS else original(given)
    )

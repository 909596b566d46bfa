"""The precision of a computation: of matrix products, and float64 in a float32 process.

A recent GPU rounds matrix products to TF32 unless it is asked for more.
"""

import contextlib
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.extend.backend import backends

from .. import _patches
from .._runtime.devices import to_host
from .._runtime.types import PyTree
from .eager import uncached_conversions

_NARROW = {"float64": "float32", "complex128": "complex64", "int64": "int32", "uint64": "uint32"}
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


@contextlib.contextmanager
def x64_if(in_float64: bool) -> Iterator[None]:
    """Turn x64 on for this thread if `in_float64`."""
    with contextlib.ExitStack() as stack:
        if in_float64:
            stack.enter_context(uncached_conversions())
            stack.enter_context(jax.enable_x64(True))
        yield


@contextlib.contextmanager
def sampling_settings(in_float64: bool) -> Iterator[None]:
    """Set the precision in which a chain is computed."""
    with full_matmul_precision(), x64_if(in_float64):
        yield


@contextlib.contextmanager
def user_settings(in_float64: bool) -> Iterator[None]:
    """Undo `sampling_settings`, for a callback and for values that outlive the call."""
    with user_matmul_precision(), jax.enable_x64(False) if in_float64 else contextlib.nullcontext():
        yield


def has_dtype(tree: PyTree, dtype: str) -> bool:
    """Return whether any leaf of a pytree has this dtype."""
    return any(str(getattr(leaf, "dtype", "")) == dtype for leaf in jax.tree.leaves(tree))


def to_float64(tree: PyTree) -> PyTree:
    """Cast a pytree's float32 arrays to float64."""
    return jax.tree.map(lambda x: x.astype(np.float64) if has_dtype(x, "float32") else x, tree)


def move_64_bit_to_host(tree: PyTree) -> PyTree:
    """Move a pytree's 64-bit arrays to NumPy. Without x64, JAX narrows them on unpickling."""
    return jax.tree.map(lambda x: to_host(x) if str(x.dtype) in _NARROW else x, tree)


def to_32_bit(tree: PyTree) -> PyTree:
    """Cast each array of a pytree to the dtype that it would have without x64."""
    return jax.tree.map(
        lambda x: x.astype(_NARROW[str(x.dtype)]) if str(x.dtype) in _NARROW else x, tree
    )

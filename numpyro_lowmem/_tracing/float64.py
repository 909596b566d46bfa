"""Computing in float64, in a process that is set to float32."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from .._runtime.devices import to_host
from .._runtime.matmul_precision import full_matmul_precision, user_matmul_precision
from .._runtime.types import PyTree
from .eager import uncached_conversions

_NARROW = {"float64": "float32", "complex128": "complex64", "int64": "int32", "uint64": "uint32"}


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

"""A run in float64, in a process that is set to float32."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from .._runtime.precision import full_products, users_products
from .._runtime.types import PyTree

KEY = "float64"
"""In a manifest's `info`, true for such a run."""

_NARROW = {"float64": "float32", "complex128": "complex64", "int64": "int32", "uint64": "uint32"}


def chain_dtypes(in_float64: bool) -> contextlib.AbstractContextManager[object]:
    """Turn x64 on for such a run, in this thread alone."""
    return jax.enable_x64(True) if in_float64 else contextlib.nullcontext()


@contextlib.contextmanager
def sampling_settings(in_float64: bool) -> Iterator[None]:
    """The precision in which a chain is computed."""
    with full_products(), chain_dtypes(in_float64):
        yield


@contextlib.contextmanager
def users_settings(in_float64: bool) -> Iterator[None]:
    """Undo `sampling_settings`, for a callback and for whatever outlives the call."""
    with users_products(), jax.enable_x64(False) if in_float64 else contextlib.nullcontext():
        yield


def has_dtype(tree: PyTree, dtype: str) -> bool:
    return any(str(getattr(leaf, "dtype", "")) == dtype for leaf in jax.tree.leaves(tree))


def widened(tree: PyTree) -> PyTree:
    """The tree with its float32 arrays in float64."""
    return jax.tree.map(lambda x: x.astype(np.float64) if has_dtype(x, "float32") else x, tree)


def narrowed(tree: PyTree) -> PyTree:
    """The tree with each array in the dtype that it would have had without x64."""
    return jax.tree.map(
        lambda x: x.astype(_NARROW[str(x.dtype)]) if str(x.dtype) in _NARROW else x, tree
    )

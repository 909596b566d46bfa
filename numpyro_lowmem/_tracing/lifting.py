"""Passing only the large constants of a traced function in, and compiling the others in.

That is for MCMC, whose draws are stock's to the last bit only if small data is compiled in. But JAX
0.10 copies such a constant three times over, and later versions copy one that is in NumPy to the
device on every call. So large ones are *lifted*: they become arguments, and are held once.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._runtime.sizes import MiB
from .._runtime.types import PyTree
from .traced import Constant, Traced

LIFTED_BYTES = 32 * MiB


def large_constants(functions: Sequence[Traced], least: int | None) -> list[Constant]:
    """The constants of `least` bytes or more, each once."""
    large: list[Constant] = []
    for value in (value for traced in functions for value in traced.constants):
        nbytes = int(np.prod(value.shape)) * value.dtype.itemsize
        if least is not None and nbytes >= least and place_among(large, value) is None:
            large.append(value)
    return large


def place_among(large: Sequence[Constant], value: Constant) -> int | None:
    # Each trace converts float64 data afresh, so equal arrays need not be the same one.
    return next((n for n, known in enumerate(large) if _is_equal(known, value)), None)


def lifted(traced: Traced, large: Sequence[Constant], stand_ins: Sequence[Any]) -> Traced:
    """The function with a stand-in, such as a tracer, for each of its large constants."""
    places = [place_among(large, value) for value in traced.constants]
    pairs = zip(traced.constants, places, strict=True)
    return traced.with_constants([x if n is None else stand_ins[n] for x, n in pairs])


def on_device(value: Constant) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    return jax.block_until_ready(jax.device_put(np.asarray(value)))


def put_large(tree: PyTree, least: int | None) -> PyTree:
    """A call whose arguments are traced, with its large NumPy arrays on the device already."""

    def is_large(x: Any) -> bool:
        is_numeric = isinstance(x, np.ndarray) and x.dtype.kind in "biufc"
        return is_numeric and least is not None and x.nbytes >= least

    if not any(map(is_large, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda x: on_device(x) if is_large(x) else x, tree)


def _is_equal(one: Constant, other: Constant) -> bool:
    if one is other or isinstance(one, jax.Array) or isinstance(other, jax.Array):
        return one is other
    a, b = np.asarray(one), np.asarray(other)
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if (a.ctypes.data, a.strides) == (b.ctypes.data, b.strides):
        return True
    pairs = np.nditer([a, b], ["external_loop", "buffered"], buffersize=1 << 18)
    return all(x.tobytes() == y.tobytes() for x, y in pairs)

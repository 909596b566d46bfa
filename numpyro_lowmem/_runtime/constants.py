"""Passing large closed-over arrays to a compiled program, so that they are held once."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from .. import _upstream
from .sizes import MiB

LIFTED_BYTES = 32 * MiB
"""Below this a constant stays in the program, which is then stock's to the last bit."""


class LargeConstants:
    """Those of some traced functions, each once.

    JAX 0.10 copies a constant into the program three times over, and later versions copy one
    that is in NumPy to the device on every call.
    """

    def __init__(self, jaxprs: Sequence[Any], least: int | None) -> None:
        self.values: list[Any] = []
        for value in (value for jaxpr in jaxprs for value in jaxpr.consts):
            if least is not None and _nbytes(value) >= least and self._number(value) is None:
                self.values.append(value)

    @property
    def host_bytes(self) -> int:
        return copied_bytes(self.values)

    def shapes(self) -> list[Any]:
        return [
            x if isinstance(x, jax.Array) else jax.ShapeDtypeStruct(x.shape, x.dtype)
            for x in self.values
        ]

    def on_device(self) -> list[jax.Array]:
        return [x if isinstance(x, jax.Array) else _put(x) for x in self.values]

    def lift(self, jitted: Any) -> Callable[[Any, Sequence[Any]], Any]:
        """A jitted function as one of `(its arguments, the large constants)`."""

        def lifted(arguments: Any, large: Sequence[Any]) -> Any:
            # It is traced where it is called, as a trace from outside `pmap` has another mesh.
            traced = jitted.trace(*arguments)
            closed, structure = traced.jaxpr, jax.tree.structure(traced.out_info)
            jaxpr, constants, used = _upstream.prune_jaxpr(closed, [True] * len(closed.out_avals))
            own = [x if (n := self._number(x)) is None else large[n] for x in constants]
            leaves = (x for x, keep in zip(jax.tree.leaves(arguments), used, strict=True) if keep)
            return jax.tree.unflatten(structure, _upstream.evaluate_jaxpr(jaxpr, *own, *leaves))

        return lifted

    def _number(self, value: Any) -> int | None:
        # Each trace converts float64 data afresh, so equal arrays need not be the same one.
        return next((n for n, known in enumerate(self.values) if _is_equal(known, value)), None)


def copied_bytes(constants: Iterable[Any]) -> int:
    """What putting these on a device copies."""
    return sum(np.asarray(x).nbytes for x in constants if not isinstance(x, jax.Array))


def put_large(tree: Any, least: int | None) -> Any:
    """A call whose arguments are traced, with its large NumPy arrays on the device already."""

    def is_large(x: Any) -> bool:
        is_numeric = isinstance(x, np.ndarray) and x.dtype.kind in "biufc"
        return is_numeric and least is not None and x.nbytes >= least

    if not any(map(is_large, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda x: _put(x) if is_large(x) else x, tree)


def _put(value: Any) -> jax.Array:
    return jax.block_until_ready(jax.device_put(np.asarray(value)))


def _nbytes(value: Any) -> int:
    return int(np.prod(value.shape)) * value.dtype.itemsize


def _is_equal(one: Any, other: Any) -> bool:
    if one is other or isinstance(one, jax.Array) or isinstance(other, jax.Array):
        return one is other
    a, b = np.asarray(one), np.asarray(other)
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if (a.ctypes.data, a.strides) == (b.ctypes.data, b.strides):
        return True
    pairs = np.nditer([a, b], ["external_loop", "buffered"], buffersize=1 << 18)
    return all(x.tobytes() == y.tobytes() for x, y in pairs)

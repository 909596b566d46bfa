"""A step of SVI, traced once, with its constants passed in and its factor's rows tiled."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from .. import _upstream
from .._runtime.sizes import MiB
from .guide import AutoLowRank
from .tiling import RowTiler

# A smaller factor is left to XLA.
TILED_BYTES = 8 * MiB


@dataclasses.dataclass(frozen=True)
class Lifted:
    """A traced function of `(carry, *rest)` that returns `(carry, *rest)` of its own.

    Data that it closed over is in `constants`, and is passed back in. So the data is never copied
    into a compiled program, and a computation follows it to its device.
    """

    jaxpr: Any
    constants: list[Any]
    used: list[bool]
    shapes: Any
    factor_shape: tuple[int, ...] | None

    @classmethod
    def of(cls, function: Callable[..., Any], *example: Any, factor_shape: Any = None) -> "Lifted":
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
        jaxpr, constants, used = _upstream.prune_jaxpr(closed, [True] * len(closed.out_avals))
        return cls(jaxpr, constants, used, shapes, factor_shape)

    def without_constants(self) -> "Lifted":
        return dataclasses.replace(self, constants=[])

    def __call__(self, constants: list[Any], *arguments: Any) -> Any:
        leaves = jax.tree.leaves(arguments)
        inputs = [*constants, *(x for x, used in zip(leaves, self.used, strict=True) if used)]
        if self.factor_shape is None:
            outputs = _upstream.evaluate_jaxpr(self.jaxpr, *inputs)
        else:
            carry = jax.tree.leaves(arguments[0])
            outputs = RowTiler(self.factor_shape).evaluate(self.jaxpr, inputs, carry)
        return jax.tree.unflatten(jax.tree.structure(self.shapes), outputs)


def factor_shape(guide: Any, params: Any) -> tuple[int, ...] | None:
    """The shape of the guide's low-rank factor, if it is worth tiling."""
    if not isinstance(guide, AutoLowRank) or not isinstance(params, dict):
        return None
    factor = params.get(f"{guide.prefix}_cov_factor")
    if (
        factor is None
        or factor.shape[0] <= factor.shape[1]
        or factor.size * factor.dtype.itemsize < TILED_BYTES
    ):
        return None
    is_sharded = isinstance(factor, jax.Array) and len(factor.devices()) > 1
    return None if is_sharded else tuple(factor.shape)

"""Calling a traced step so that no temporary is as large as the guide's low-rank factor."""

import jax

from .._lowrank.tiling import RowTiler
from .._runtime.sizes import MiB
from .._runtime.types import PyTree
from .._tracing.traced import Traced
from .guide import AutoLowRank

# A smaller factor is left to XLA.
TILED_BYTES = 8 * MiB

FactorShape = tuple[int, ...] | None
"""The shape of a factor whose rows are to be tiled, or `None` if there is none."""


def factor_shape(guide: object, params: PyTree) -> FactorShape:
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


def call_tiled(step: Traced, shape: FactorShape, state: PyTree, *rest: PyTree) -> PyTree:
    """`step(state, *rest)`, for a step whose results begin with the new state."""
    if shape is None:
        return step(state, *rest)
    results = RowTiler(shape).evaluate(
        step.jaxpr, step.operands(state, *rest), jax.tree.leaves(state)
    )
    return jax.tree.unflatten(step.structure, results)

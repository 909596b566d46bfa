"""Warmup's buffers, which a lane of `LowRankNUTS` carries only for as long as it adapts."""

import dataclasses

import jax

from .._kernels.state import LowRankState
from .._runtime.devices import to_host
from .._runtime.types import KernelState, PyTree
from .request import Request


@dataclasses.dataclass(frozen=True)
class Warming:
    """The first steps of a call, after which the buffers are dropped. Other kernels have none."""

    steps: int = 0
    buffers: PyTree = None
    """Their shapes, for one lane."""

    @classmethod
    def of(cls, request: Request, first: KernelState) -> "Warming":
        if not isinstance(first, LowRankState) or first.warmup is None:
            return cls()
        steps = request.num_warmup
        if request.warm_state is not None:  # it may be from the middle of a warmup
            steps = max(int(to_host(first.num_warmup).max() - to_host(first.i).max()), 0)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), first.warmup)
        return cls(steps, shapes if steps else None)

    def template(self, settled: KernelState, step: int = 0) -> KernelState:
        """A state with the structure that a lane's has after so many steps."""
        if isinstance(settled, LowRankState) and step < self.steps:
            return KernelState(settled._replace(warmup=self.buffers))
        return settled


def without_buffers(state: KernelState) -> KernelState:
    return KernelState(state._replace(warmup=None)) if isinstance(state, LowRankState) else state

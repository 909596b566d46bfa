"""The chain methods: how chains are grouped into lanes."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from numpyro.infer import SA

from .. import _upstream
from .._runtime.hardware import is_accelerator
from .._runtime.types import Device, KernelState, PyTree
from .kernels import Kernel

ChainMethod = Literal["sequential", "parallel", "vectorized"] | Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Chains:
    """The chains of a run. Either each is a lane, or all of them together are one."""

    count: int
    vectorized: bool = False
    """The kernel itself steps a batch of chains."""
    transform: Callable[..., Any] | None = None
    """Or this maps the advance of one chain over all of them."""

    @classmethod
    def of(
        cls,
        kernel: Kernel,
        count: int,
        method: ChainMethod,
        stored_width: int | None,
        device: Device | None,
    ) -> "Chains":
        """`method` is "parallel" also with too few devices, or with one chosen `device`."""
        if count == 1 or method == "sequential":
            return cls(count)
        if method == "parallel":
            enough = device is None and jax.local_device_count() >= count
            # A resumed run keeps its lanes, on whatever devices it finds now.
            if stored_width == 1 or not (enough or stored_width):
                return cls(count)
            return cls(count, transform=jax.pmap if enough else _one_by_one)
        if method is jax.pmap and device is not None:
            raise ValueError(
                f"chain_method=jax.pmap puts each chain on a device of its own, and the options "
                f"choose the one device {device}. Leave out one of the two."
            )
        if callable(method):
            return cls(count, transform=method)
        if isinstance(kernel, SA) and kernel.model is not None:  # its own batched init raises
            return cls(count, transform=jax.vmap)
        return cls(count, vectorized=True)

    @property
    def width(self) -> int:
        return self.count if self.vectorized or self.transform else 1

    @property
    def num_lanes(self) -> int:
        return self.count // self.width

    def sharing(self, device: Device | None) -> int:
        """How many memories a lane is divided among. The CPU's devices all have the same one."""
        return self.count if self.transform is jax.pmap and is_accelerator(device) else 1

    def map(self, function: Callable[[PyTree], PyTree], batch: PyTree) -> PyTree:
        """Apply a function of one chain to all of them, by the `transform`."""
        assert self.transform is not None
        try:
            return self.transform(function)(batch)
        finally:
            _upstream.forget_pmap_of(function)

    def of_lane(self, tree: PyTree, lane: int) -> PyTree:
        """One lane's part of something that has a row for each chain."""
        return tree if self.num_lanes == 1 or tree is None else _take(tree, lane)

    def of_chain(self, state: PyTree) -> PyTree:
        """What the kernel's `sample` takes, out of a lane's state."""
        return _take(state, 0) if self.transform else state

    def join(self, states: list[KernelState]) -> KernelState:
        """The lanes' states as stock's `last_state`."""
        return states[0] if self.num_lanes == 1 else _stack(states)


def _one_by_one(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda batch: jax.lax.map(function, batch)


@jax.jit
def _take(tree: PyTree, index: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


@jax.jit
def _stack(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)

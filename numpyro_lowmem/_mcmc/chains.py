"""Chain methods: how the chains of a run are grouped into lanes, and given their inputs."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from numpyro.infer import SA
from numpyro.util import is_prng_key

from .. import _upstream
from .._runtime.budget import usable_cores
from .._runtime.devices import is_accelerator, resolve_device
from .._runtime.options import current_options
from .._runtime.types import Device, KernelState, PRNGKey, PyTree
from .kernels import Kernel

ChainFn = Callable[[PyTree], PyTree]
ChainTransform = Callable[[ChainFn], ChainFn]
"""Turns a function of one chain into a function of all, as `jax.vmap` does."""
ChainMethod = Literal["sequential", "parallel", "vectorized"] | ChainTransform


@dataclasses.dataclass(frozen=True)
class Chains:
    """The chains of a run. Either each is a lane, or all of them together are one lane."""

    count: int
    vectorized: bool = False
    """Whether the kernel itself steps a batch of chains."""
    transform: ChainTransform | None = None
    """Or else the map of one chain's loop over all chains, if there is one."""

    @classmethod
    def of(
        cls,
        kernel: Kernel,
        count: int,
        method: ChainMethod,
        stored_width: int | None,
        device: Device | None,
    ) -> "Chains":
        """Choose the lanes. `method` may be "parallel" with too few devices, or a chosen one."""
        if count == 1 or method == "sequential":
            return cls(count)
        if method == "parallel":
            has_devices = device is None and jax.local_device_count() >= count
            # A resumed run keeps its lanes, on whatever devices it finds now.
            if stored_width == 1 or not (has_devices or stored_width):
                return cls(count)
            return cls(count, transform=jax.pmap if has_devices else _sequential_map)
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
        """The number of chains in a lane."""
        return self.count if self.vectorized or self.transform else 1

    @property
    def num_lanes(self) -> int:
        return self.count // self.width

    def num_memories(self, device: Device | None) -> int:
        """Return how many device memories a lane is divided among. CPU devices all share one."""
        return self.count if self.transform is jax.pmap and is_accelerator(device) else 1

    def map(self, function: ChainFn, batch: PyTree) -> PyTree:
        """Apply a function of one chain to all of them, by the `transform`."""
        assert self.transform is not None
        try:
            return self.transform(function)(batch)
        finally:
            _upstream.evict_pmap_cache(function)

    def select_lane(self, tree: PyTree, lane: int) -> PyTree:
        """Return one lane's part of a tree that has a row for each chain."""
        return tree if self.num_lanes == 1 or tree is None else _take(tree, lane)

    def unmapped(self, state: PyTree) -> PyTree:
        """Return a lane's state as the kernel sees it: the first chain's, under a `transform`."""
        return _take(state, 0) if self.transform else state

    def stack_lanes(self, states: list[KernelState]) -> KernelState:
        """Join the lanes' states into stock's `last_state`."""
        return states[0] if self.num_lanes == 1 else _stack(states)


def chain_keys(rng_key: PRNGKey, count: int) -> PRNGKey:
    """Split the user's key into one for each chain, unless it is such a batch already."""
    if not hasattr(rng_key, "dtype"):
        raise TypeError(f"rng_key must be a key such as jax.random.key(0), not {rng_key!r}.")
    if count > 1 and is_prng_key(rng_key):
        return jax.random.split(rng_key, count)
    if count > 1 and rng_key.shape[:1] != (count,):
        raise ValueError(
            f"rng_key has shape {rng_key.shape}. Give one key, or one for each of the "
            f"{count} chains."
        )
    return rng_key


def chain_params(init_params: PyTree, count: int) -> PyTree:
    """Copy the user's `init_params`, and check that they have a row for each chain."""
    arrays = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), init_params)
    if count > 1 and any(x.shape[:1] != (count,) for x in jax.tree.leaves(arrays)):
        raise ValueError(
            f"Every array in `init_params` must have the same leading dimension as "
            f"`num_chains`, which is {count}."
        )
    return arrays


def require_independent_chains(kernel: Kernel, count: int, method: object) -> None:
    """Raise unless each chain can be a separate task of an executor."""
    if kernel.is_ensemble_kernel:
        raise ValueError(
            f"{type(kernel).__name__} moves each chain by looking at the others, so its chains "
            "cannot be separate tasks. Leave out executor=, or use a kernel such as NUTS."
        )
    if count > 1 and method not in ("parallel", "sequential"):
        raise ValueError(
            f"chain_method={method!r} advances all chains in one program, and an executor runs "
            "each as a task of its own. Leave out one of the two."
        )


def will_use_threads(count: int) -> bool:
    """Return whether "parallel" chains lack a device each, and will run in threads instead."""
    if jax.local_device_count() >= count or usable_cores() == 1:
        return False
    return not is_accelerator(resolve_device(current_options().device))


def _sequential_map(function: ChainFn) -> ChainFn:
    return lambda batch: jax.lax.map(function, batch)


@jax.jit
def _take(tree: PyTree, index: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


@jax.jit
def _stack(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)

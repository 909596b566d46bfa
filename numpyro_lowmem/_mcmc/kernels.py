"""What differs between kernels."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import SA
from numpyro.infer.mcmc import MCMCKernel

from .. import _upstream
from .._runtime.devices import is_accelerator, to_host
from .._runtime.types import Device, KernelState, PRNGKey, PyTree


class Kernel(Protocol):
    """What we use of NumPyro's `MCMCKernel`."""

    sample_field: str
    default_fields: tuple[str, ...]
    is_ensemble_kernel: bool

    def init(
        self,
        rng_key: PRNGKey,
        num_warmup: int,
        init_params: PyTree,
        /,
        *,
        model_args: tuple[Any, ...],
        model_kwargs: dict[str, Any],
    ) -> KernelState: ...

    def sample(
        self, state: KernelState, args: tuple[Any, ...], kwargs: dict[str, Any], /
    ) -> KernelState: ...

    def postprocess_fn(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], /
    ) -> Callable[[Any], PyTree]: ...


def inner_kernels(kernel: Kernel) -> Iterator[tuple[str, Kernel]]:
    """The kernels that a composite kernel is made of, with names for them."""
    if hasattr(kernel, "blocks"):
        yield from ((f"blocks[{i}]", inner) for i, (inner, _) in enumerate(kernel.blocks))
    else:
        attributes = getattr(kernel, "__dict__", {}).items()
        yield from ((name, inner) for name, inner in attributes if isinstance(inner, MCMCKernel))


def kernel_names(kernel: Kernel) -> list[str]:
    """The nearest class of NumPyro's or ours, for a kernel and then for each one inside it."""
    bases = (cls for cls in type(kernel).__mro__ if cls is not MCMCKernel)
    known = (c for c in bases if c.__module__.partition(".")[0] in ("numpyro", "numpyro_lowmem"))
    inner = (name for _, part in inner_kernels(kernel) for name in kernel_names(part))
    return [next(known, type(kernel)).__name__, *inner]


def copy_kernel(value: Any, made: dict[int, Any] | None = None) -> Any:
    """A copy of a kernel and of the kernels inside it, which shares their models and data."""
    made = {} if made is None else made
    if type(value) in (list, tuple) and any(isinstance(part, MCMCKernel) for part in value):
        return type(value)(copy_kernel(part, made) for part in value)
    if type(value) in (dict, list):  # HMC's `init` writes into the user's `inverse_mass_matrix`
        return copy.copy(value)
    if not isinstance(value, MCMCKernel):
        return value
    if id(value) not in made:
        made[id(value)] = copied = copy.copy(value)
        vars(copied).update({name: copy_kernel(part, made) for name, part in vars(copied).items()})
    return made[id(value)]


def constrains_as_stock(kernel: Kernel) -> bool:
    """Whether it, or a kernel inside it, constrains draws as NumPyro's `initialize_model` does."""
    inner = (part for _, part in inner_kernels(kernel))
    return _upstream.constrains_as_stock(kernel) or any(map(constrains_as_stock, inner))


def forget_earlier_init(kernel: Kernel) -> None:
    """Have the next `init` start from the model as it is now."""
    _upstream.forget_earlier_init(kernel)
    for _, inner in inner_kernels(kernel):
        forget_earlier_init(inner)


def is_stocks(method: object) -> bool:
    """Whether a kernel's method is NumPyro's own or ours, and not the user's."""
    return str(getattr(method, "__module__", "")).startswith(("numpyro.", "numpyro_lowmem."))


def has_dense_mass(kernel: Kernel) -> bool:
    inner = (part for _, part in inner_kernels(kernel))
    return bool(_upstream.mass_settings(kernel)) or any(map(has_dense_mass, inner))


def statistic(state: KernelState, *path: str) -> jax.Array | None:
    """A field of the state, or of the HMC state inside it; `None` if there is none."""
    inner = [getattr(state, "hmc_state", None), *getattr(state, "block_states", ())]
    value: Any
    for value in (state, *inner):
        for name in path:
            value = getattr(value, name, None)
        if hasattr(value, "dtype"):
            return value
    return None


def with_key(state: Any, rng_key: PRNGKey) -> KernelState:
    """A `post_warmup_state` that goes on with the run's key."""
    if hasattr(state, "block_states") and not np.array_equal(
        to_host(state.rng_key), to_host(rng_key)
    ):
        # Each block of a Gibbs kernel has a key of its own, and nothing reads the outer one.
        state = _with_block_keys(state, rng_key)
    return state._replace(rng_key=rng_key)


def _with_block_keys(state: Any, rng_key: PRNGKey) -> KernelState:
    fold_in = jax.random.fold_in
    if to_host(rng_key).ndim > 1:
        fold_in = jax.vmap(fold_in, (0, None))
    blocks = (with_key(block, fold_in(rng_key, i)) for i, block in enumerate(state.block_states))
    return state._replace(block_states=tuple(blocks))


def all_kernels(kernel: Kernel) -> list[Kernel]:
    """A kernel and those inside it."""
    return [kernel, *(each for _, inner in inner_kernels(kernel) for each in all_kernels(inner))]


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

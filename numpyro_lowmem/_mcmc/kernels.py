"""Inspecting, copying and resetting MCMC kernels and their states, composite ones included."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Protocol

import jax
import numpy as np
from numpyro.infer.hmc_gibbs import estimate_likelihood
from numpyro.infer.mcmc import MCMCKernel

from .. import _upstream
from .._runtime.devices import to_host
from .._runtime.types import KernelState, PRNGKey, PyTree

PostprocessFn = Callable[[PyTree], PyTree]
"""From an unconstrained position to its sites."""


class Kernel(Protocol):
    """The part of NumPyro's `MCMCKernel` that a run uses."""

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
        model_args: tuple[object, ...],
        model_kwargs: dict[str, object],
    ) -> KernelState: ...

    def sample(
        self, state: KernelState, args: tuple[object, ...], kwargs: dict[str, object], /
    ) -> KernelState: ...

    def postprocess_fn(
        self, args: tuple[object, ...], kwargs: dict[str, object], /
    ) -> PostprocessFn: ...


def inner_kernels(kernel: Kernel) -> Iterator[tuple[str, Kernel]]:
    """Yield the name and the kernel of each direct part of a composite kernel."""
    if hasattr(kernel, "blocks"):
        yield from ((f"blocks[{i}]", inner) for i, (inner, _) in enumerate(kernel.blocks))
    else:
        attributes = getattr(kernel, "__dict__", {}).items()
        yield from ((name, inner) for name, inner in attributes if isinstance(inner, MCMCKernel))


def all_kernels(kernel: Kernel) -> list[Kernel]:
    """Return a kernel and all those inside it, depth first."""
    return [kernel, *(each for _, inner in inner_kernels(kernel) for each in all_kernels(inner))]


def kernel_names(kernel: Kernel) -> list[str]:
    """Name each of `all_kernels` by its nearest base class that is NumPyro's or ours."""

    def name(cls: type) -> str:
        bases = (base for base in cls.__mro__ if base is not MCMCKernel)
        packages = ("numpyro", "numpyro_lowmem")
        return next((b for b in bases if b.__module__.partition(".")[0] in packages), cls).__name__

    return [name(type(each)) for each in all_kernels(kernel)]


def continuous_kernel(kernel: Kernel, state: KernelState) -> tuple[Kernel, KernelState]:
    """Return the kernel that moves the continuous latents, and its state.

    They are the arguments themselves, except for a Gibbs kernel.
    """
    if hasattr(state, "hmc_state") and hasattr(kernel, "inner_kernel"):
        return kernel.inner_kernel, state.hmc_state
    blocks = zip(getattr(kernel, "blocks", ()), getattr(state, "block_states", ()), strict=False)
    with_gradients = ((inner, own) for (inner, _), own in blocks if hasattr(own, "z_grad"))
    return next(with_gradients, (kernel, state))


def constrains_as_stock(kernel: Kernel) -> bool:
    """Return whether any of `all_kernels` constrains draws as NumPyro's `initialize_model` does."""
    return any(map(_upstream.has_stock_postprocess_fn, all_kernels(kernel)))


def has_dense_mass(kernel: Kernel) -> bool:
    return any(map(_upstream.dense_mass_setting, all_kernels(kernel)))


def is_library_method(method: object) -> bool:
    """Return whether a kernel's method is NumPyro's or ours, and not the user's."""
    return str(getattr(method, "__module__", "")).startswith(("numpyro.", "numpyro_lowmem."))


def reset_kernel(kernel: Kernel) -> None:
    """Have the next `init` start from the model as it is now."""
    for each in all_kernels(kernel):
        _upstream.reset_kernel(each)


def copy_kernel(kernel: Kernel) -> Kernel:
    """Copy a kernel and all that its `init` writes to. The copy shares the models and the data."""
    return _copy_part(kernel, {})  # type: ignore[return-value]


def _copy_part(part: object, memo: dict[int, object]) -> object:
    if (type(part) is list or type(part) is tuple) and any(isinstance(x, MCMCKernel) for x in part):
        return type(part)(_copy_part(x, memo) for x in part)
    if type(part) in (dict, list):  # HMC's `init` writes into the user's `inverse_mass_matrix`
        return copy.copy(part)
    if type(part) is functools.partial and _has_estimator(part):
        args = (_copy_part(x, memo) if _has_estimator(x) else x for x in part.args)
        return functools.partial(part.func, *args, **part.keywords)
    if not isinstance(part, MCMCKernel | estimate_likelihood):
        return part
    if id(part) not in memo:
        memo[id(part)] = copied = copy.copy(part)
        vars(copied).update({name: _copy_part(x, memo) for name, x in vars(copied).items()})
    return memo[id(part)]


def _has_estimator(part: object) -> bool:
    """HMCECS wraps its model, by partials, in a handler in which `init` puts the proxy."""
    if type(part) is functools.partial:
        return any(map(_has_estimator, part.args))
    return isinstance(part, estimate_likelihood)


def find_statistic(state: KernelState, *path: str) -> jax.Array | None:
    """Return the array at an attribute path of the state, or of a state inside it, or `None`."""
    for owner in (state, getattr(state, "hmc_state", None), *getattr(state, "block_states", ())):
        value: PyTree = functools.reduce(lambda node, name: getattr(node, name, None), path, owner)
        if hasattr(value, "dtype"):
            return value
    return None


def with_rng_key(state: PyTree, rng_key: PRNGKey) -> KernelState:
    """Return a `post_warmup_state` that goes on with the run's key."""
    has_blocks = hasattr(state, "block_states")
    if has_blocks and not np.array_equal(to_host(state.rng_key), to_host(rng_key)):
        # Each block of a Gibbs kernel has a key of its own, and nothing reads the outer one.
        is_batch = to_host(rng_key).ndim > 1
        fold_in = jax.vmap(jax.random.fold_in, (0, None)) if is_batch else jax.random.fold_in
        blocks = (with_rng_key(x, fold_in(rng_key, i)) for i, x in enumerate(state.block_states))
        state = state._replace(block_states=tuple(blocks))
    return state._replace(rng_key=rng_key)

"""What differs between kernels."""

import copy
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from numpyro.infer import HMCECS, BarkerMH
from numpyro.infer.ensemble import EnsembleSampler
from numpyro.infer.mcmc import MCMCKernel

from .. import _upstream
from .._runtime.devices import to_host


def inner_kernels(kernel: Any) -> Iterator[tuple[str, Any]]:
    """The kernels that a composite kernel is made of, with names for them."""
    if hasattr(kernel, "blocks"):
        yield from ((f"blocks[{i}]", inner) for i, (inner, _) in enumerate(kernel.blocks))
    else:
        attributes = getattr(kernel, "__dict__", {}).items()
        yield from ((name, inner) for name, inner in attributes if isinstance(inner, MCMCKernel))


def twin(value: Any, made: dict[int, Any] | None = None) -> Any:
    """A copy of a kernel and of the kernels inside it, which shares their models and data."""
    made = {} if made is None else made
    if type(value) in (list, tuple) and any(isinstance(part, MCMCKernel) for part in value):
        return type(value)(twin(part, made) for part in value)
    if type(value) is dict:  # HMC's `init` writes into the user's `inverse_mass_matrix`
        return dict(value)
    if not isinstance(value, MCMCKernel):
        return value
    if id(value) not in made:
        made[id(value)] = copied = copy.copy(value)
        vars(copied).update({name: twin(part, made) for name, part in vars(copied).items()})
    return made[id(value)]


def binds_data(kernel: Any) -> bool:
    """Whether `init` ties the kernel to its data, so that other data needs another program."""
    return isinstance(kernel, BarkerMH | EnsembleSampler | HMCECS) or any(
        binds_data(inner) for _, inner in inner_kernels(kernel)
    )


def has_dense_mass(kernel: Any) -> bool:
    inner = (part for _, part in inner_kernels(kernel))
    return bool(_upstream.mass_settings(kernel)) or any(map(has_dense_mass, inner))


def statistic(state: Any, *path: str) -> Any:
    """A field of the state, or of the HMC state inside it; `None` if there is none."""
    inner = [getattr(state, "hmc_state", None), *getattr(state, "block_states", ())]
    for value in (state, *inner):
        for name in path:
            value = getattr(value, name, None)
        if hasattr(value, "dtype"):
            return value
    return None


def with_key(state: Any, rng_key: Any) -> Any:
    """A `post_warmup_state` that goes on with the run's key."""
    if hasattr(state, "block_states") and not np.array_equal(
        to_host(state.rng_key), to_host(rng_key)
    ):
        # Each block of a Gibbs kernel has a key of its own, and nothing reads the outer one.
        state = _with_block_keys(state, rng_key)
    return state._replace(rng_key=rng_key)


def _with_block_keys(state: Any, rng_key: Any) -> Any:
    fold_in = jax.random.fold_in
    if to_host(rng_key).ndim > 1:
        fold_in = jax.vmap(fold_in, (0, None))
    blocks = (with_key(block, fold_in(rng_key, i)) for i, block in enumerate(state.block_states))
    return state._replace(block_states=tuple(blocks))

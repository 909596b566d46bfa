"""The first state of each lane. Making one readies the kernel, as a side effect of its `init`."""

import contextlib
import dataclasses
import warnings
from typing import NamedTuple

import jax

from .. import _upstream
from .._runtime.forecast import tree_bytes
from .._runtime.hardware import free_bytes
from .._runtime.sizes import format_bytes
from .._runtime.types import Device, KernelState, PRNGKey, PyTree
from .._tracing.eager import InStep
from .kernels import Kernel, forget_earlier_init, twin
from .request import Request


class FirstState(NamedTuple):
    """Where a lane begins."""

    state: KernelState
    common: tuple[int, ...] = ()
    """The leaves of a mapped state that owe nothing to the chain's key or position."""


class StatesTooLarge(MemoryError):
    """Not even the first state can be made."""

    def __init__(self, nbytes: int, message: str) -> None:
        super().__init__(nbytes, message)
        self.nbytes = nbytes

    def __str__(self) -> str:
        return str(self.args[1])


def first_state(request: Request, lane: int) -> FirstState:
    """The lane's part of `post_warmup_state`, or else what the kernel's `init` gives it."""
    if request.warm_state is None:
        return _initialise(request, lane)
    if lane == 0 and not _upstream.is_initialised(request.kernel):
        _initialise(request, lane)
    return FirstState(request.chains.of_lane(request.warm_state, lane))


def require_room_for_states(request: Request, device: Device | None) -> None:
    """A dense mass matrix is allocated by `init`, before anything else could be checked."""
    needed, probe = 0, dataclasses.replace(request, kernel=twin(request.kernel))
    # A kernel whose `init` cannot be traced is not at fault.
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        state = jax.eval_shape(lambda: first_state(probe, 0).state)
        needed = tree_bytes(state) * (request.chains.num_lanes + 1)
        needed //= request.chains.sharing(device)
    if needed > (room := free_bytes(device)):
        raise StatesTooLarge(
            needed,
            f"The chains' states need {format_bytes(needed)}, and {format_bytes(room)} is free. A "
            "dense mass matrix grows with the square of the latents: pass dense_mass=False, or "
            'name a few small sites, as in dense_mass=[("a", "b")].',
        )


def _initialise(request: Request, lane: int) -> FirstState:
    chains, kernel = request.chains, request.kernel
    seeds = chains.of_lane((request.rng_key, request.init_params), lane)
    if lane == 0:
        forget_earlier_init(kernel)
    if chains.transform is None:
        return FirstState(_init(request, kernel, *seeds))
    # Only `init` under the transform gives stock's first states to the last bit, but it leaves
    # tracers in the kernel. So a twin does that, and the kernel gets an eager one.
    mapped_kernel = twin(kernel)
    common: list[int] = []

    def init_chain(seeds: tuple[PRNGKey, PyTree]) -> KernelState:
        state = _init(request, mapped_kernel, *seeds)
        if isinstance(seeds[0], jax.core.Tracer):
            leaves = enumerate(jax.tree.leaves(state))
            common[:] = [i for i, leaf in leaves if not isinstance(leaf, jax.core.Tracer)]
        return state

    states = chains.map(init_chain, seeds)
    _init(request, kernel, *chains.of_chain(seeds))
    return FirstState(states, tuple(common))


def _init(request: Request, kernel: Kernel, rng_key: PRNGKey, init_params: PyTree) -> KernelState:
    args, kwargs = request.call
    with contextlib.nullcontext() if request.model is None else InStep():
        return kernel.init(
            rng_key, request.num_warmup, init_params, model_args=args, model_kwargs=kwargs
        )

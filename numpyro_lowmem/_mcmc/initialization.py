"""The first state of each lane. Making one readies the kernel, as a side effect of its `init`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from .. import _upstream
from .._chunked.bad_rows import bad_row
from .._kernels.chain_state import LowRankState
from .._kernels.nuts import LowRankNUTS
from .._runtime.devices import to_host
from .._runtime.types import KernelState, PRNGKey, PyTree
from .._tracing import float64, jaxpr
from .._tracing.eager import InStep
from .._tracing.leaks import call_compiled, held
from .kernels import Kernel, copy_kernel, forget_earlier_init, inner_kernels
from .request import Request
from .rounding import moving_part

Init = Callable[[PRNGKey, PyTree], KernelState]
"""From a lane's key and `init_params` to its first state."""


class FirstState(NamedTuple):
    """Where a lane begins."""

    state: KernelState
    common: tuple[int, ...] = ()
    """The leaves of a mapped state that owe nothing to the chain's key or position."""


def needs_init(request: Request) -> bool:
    """Whether the kernel's `init` is called, which runs the model eagerly."""
    return request.warm_state is None or not _upstream.is_initialised(request.kernel)


def with_data_placed(request: Request) -> Request:
    """What `init` is given. Otherwise it would make a second copy of data that is passed in."""
    if not request.jit_model_args:
        return request
    return dataclasses.replace(request, call=jaxpr.put_large(request.call, request.lifted_bytes))


def init_of(request: Request) -> Init:
    """The kernel's `init` for one lane after another. It may hold copies of the data."""
    kernel = request.kernel
    if isinstance(kernel, LowRankNUTS) and type(kernel).init is LowRankNUTS.init:
        return kernel._init_for(request.num_warmup, request.call, request.chunking)
    return functools.partial(_init, request, kernel)


def first_state(request: Request, lane: int, init: Init | None = None) -> FirstState:
    """The lane's part of `post_warmup_state`, or else what the kernel's `init` gives it."""
    init = init or init_of(request)
    if request.warm_state is None:
        return _initialise(request, lane, init)
    if lane == 0 and not _upstream.is_initialised(request.kernel):
        _initialise(request, lane, init)
    state = request.chains.of_lane(request.warm_state, lane)
    return FirstState(jax.device_put(state) if request.in_float64 else state)


def _initialise(request: Request, lane: int, init: Init) -> FirstState:
    key, given = request.chains.of_lane((request.rng_key, request.init_params), lane)
    first = _from_seeds(request, lane, init, (key, given))
    if not (request.in_float64 and float64.has_dtype(first.state, "float32")):
        return first
    position = getattr(first.state, request.kernel.sample_field)
    if float64.has_dtype(position, "float32"):  # as `init_to_value` may give, so its energy is too
        first = _from_seeds(request, lane, init_of(request), (key, float64.widened(position)))
    return first._replace(state=float64.widened(first.state))


def _from_seeds(
    request: Request, lane: int, init: Init, seeds: tuple[PRNGKey, PyTree]
) -> FirstState:
    chains, kernel = request.chains, request.kernel
    if lane == 0:
        forget_earlier_init(kernel)
    if chains.transform is None:
        return FirstState(init(*seeds))
    if isinstance(kernel, LowRankNUTS):  # it starts a batch of chains itself
        return _with_counters_common(init(*seeds))
    # Only `init` under the transform gives stock's first states to the last bit, but it leaves
    # tracers in the kernel. So a twin does that, and the kernel gets one of its own.
    mapped_kernel = copy_kernel(kernel)
    common: list[int] = []

    def init_chain(seeds: tuple[PRNGKey, PyTree]) -> KernelState:
        state = _init(request, mapped_kernel, *seeds)
        if isinstance(seeds[0], jax.core.Tracer):
            leaves = enumerate(jax.tree.leaves(state))
            common[:] = [i for i, leaf in leaves if not isinstance(leaf, jax.core.Tracer)]
        return state

    def ready_kernel() -> None:
        init(*chains.of_chain(seeds))

    # The kernel's comes first, as a model that memoises an array would keep a tracer too.
    if request.model is None and not _upstream.runs_eagerly():
        # Run eagerly, the operations of a gradient take a second or more to compile.
        call_compiled(ready_kernel, kernel, request.call)
    else:
        ready_kernel()  # NumPyro checks a model's start only where it has the values
    states = chains.map(init_chain, seeds)
    # A twin shares the handlers around its model, and HMCECS keeps its proxy in one of them.
    if not _upstream.is_tracing() and any(inner_kernels(kernel)) and held(jax.core.Tracer, kernel):
        ready_kernel()
    return FirstState(states, tuple(common))


def _with_counters_common(states: Any) -> FirstState:
    counters = id(states.i), id(states.num_warmup)
    leaves = enumerate(jax.tree.leaves(states))
    return FirstState(states, tuple(number for number, leaf in leaves if id(leaf) in counters))


def _init(request: Request, kernel: Kernel, rng_key: PRNGKey, init_params: PyTree) -> KernelState:
    args, kwargs = request.call

    def init() -> KernelState:
        return kernel.init(
            rng_key, request.num_warmup, init_params, model_args=args, model_kwargs=kwargs
        )

    if not request.chunking.is_on:
        with contextlib.nullcontext() if request.model is None else InStep():
            return init()
    state = request.chunking.first_call(init, request.model, request.call, kernel)
    _require_finite(request, kernel, state)
    return state


def _require_finite(request: Request, kernel: Kernel, state: KernelState) -> None:
    """Stock's `init` raises so itself, but not where it is traced."""
    inner, own = moving_part(kernel, state)
    numbers = jax.tree.leaves([getattr(own, name, None) for name in ("potential_energy", "z_grad")])
    if (
        request.model is None
        or _upstream.is_tracing()
        or all(np.isfinite(x).all() for x in numbers)
    ):
        return
    latents = None
    if inner is kernel and not np.ndim(numbers[0]):
        constrain = request.chunking.wrapped(kernel.postprocess_fn(*request.call))
        position = getattr(state, kernel.sample_field)
        latents = {name: x for name, x in constrain(position).items() if name in position}
    cause = bad_row(request.model, request.call, latents) or "The gradient is not finite."
    raise RuntimeError(f"Cannot find valid initial parameters. {cause}")


@dataclasses.dataclass(frozen=True)
class WarmupBuffers:
    """The first steps of a call, after which the buffers are dropped. Other kernels have none."""

    steps: int = 0
    buffers: PyTree = None
    """Their shapes, for one lane."""

    @classmethod
    def of(cls, request: Request, first: KernelState) -> "WarmupBuffers":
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

"""The initial state of each lane, and the warmup buffers that `LowRankNUTS` carries in its state.

A kernel's `init` also has a side effect that a run needs: it sets the kernel up for `sample`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from .. import _upstream
from .._chunked.bad_rows import describe_bad_row
from .._kernels.chain_state import LowRankState, is_small
from .._kernels.nuts import LowRankNUTS
from .._runtime.devices import to_host
from .._runtime.types import Json, KernelState, PRNGKey, PyTree
from .._tracing import jaxpr, precision
from .._tracing.eager import SyncObservedSites
from .._tracing.leaks import call_compiled
from .kernels import Kernel, all_kernels, continuous_kernel, copy_kernel, reset_kernel
from .request import Request

InitFn = Callable[[PRNGKey, PyTree], PyTree]
"""From a lane's key and `init_params` to its initial state."""


class InitialState(NamedTuple):
    """A lane's state before the first step of a call."""

    state: KernelState
    shared_leaves: tuple[int, ...] = ()
    """The leaves of a mapped state that do not depend on the chain's key or position."""


def needs_init(request: Request) -> bool:
    """Return whether the kernel's `init` must be called, which runs the model eagerly."""
    return request.warm_state is None or not _upstream.is_initialised(request.kernel)


def with_data_on_device(request: Request) -> Request:
    """Put large traced arguments on the device, or else `init` would make a second copy."""
    if not request.jit_model_args:
        return request
    return dataclasses.replace(
        request, call=jaxpr.device_put_large(request.call, request.lifted_bytes)
    )


@contextlib.contextmanager
def as_it_began(kernel: Kernel, stored_info: Json) -> Iterator[None]:
    """To resume a run of release 0.2.0, turn off what its states lack, such as the centring."""
    is_older = "fingerprint" in stored_info and "release" not in stored_info["fingerprint"]
    with contextlib.ExitStack() as stack:
        for each in all_kernels(kernel) if is_older else ():
            for name in ("_reparam", "_finds_inert") if isinstance(each, LowRankNUTS) else ():
                stack.callback(setattr, each, name, getattr(each, name))
                setattr(each, name, False)
        yield


def make_init(request: Request) -> InitFn:
    """Return the kernel's `init`, to be called for each lane. It may hold copies of the data."""
    kernel = request.kernel
    if isinstance(kernel, LowRankNUTS) and type(kernel).init is LowRankNUTS.init:
        return kernel._make_init(request.num_warmup, request.call, request.chunking)
    return functools.partial(_call_init, request, kernel)


def initialize_lane(request: Request, lane: int, init: InitFn | None = None) -> InitialState:
    """Return the lane's part of `post_warmup_state`, or else a new state from `init`."""
    init = init or make_init(request)
    if request.warm_state is None:
        return _new_state(request, lane, init)
    if lane == 0 and needs_init(request):
        _new_state(request, lane, init)
    state = request.chains.select_lane(request.warm_state, lane)
    return InitialState(jax.device_put(state) if request.in_float64 else state)


def _new_state(request: Request, lane: int, init: InitFn) -> InitialState:
    """Initialise a lane, in float64 throughout if the run is."""
    key, init_params = request.chains.select_lane((request.rng_key, request.init_params), lane)
    initial = _init_chains(request, lane, init, (key, init_params))
    if not (request.in_float64 and precision.has_dtype(initial.state, "float32")):
        return initial
    position = getattr(initial.state, request.kernel.sample_field)
    if precision.has_dtype(
        position, "float32"
    ):  # as `init_to_value` may give, so its energy is too
        initial = _init_chains(
            request, lane, make_init(request), (key, precision.to_float64(position))
        )
    return initial._replace(state=precision.to_float64(initial.state))


def _init_chains(
    request: Request, lane: int, init: InitFn, seeds: tuple[PRNGKey, PyTree]
) -> InitialState:
    chains, kernel = request.chains, request.kernel
    if lane == 0:
        reset_kernel(kernel)
    if chains.transform is None:
        return InitialState(init(*seeds))
    if isinstance(kernel, LowRankNUTS):  # it initialises a batch of chains itself
        state = init(*seeds)
        return InitialState(state, state.counter_leaves())
    # Only `init` under the transform gives stock's initial states to the last bit, but it leaves
    # tracers in the kernel. So a copy is mapped, and the kernel itself is set up by a plain `init`.
    mapped_kernel = copy_kernel(kernel)
    shared: list[int] = []

    def init_chain(seeds: tuple[PRNGKey, PyTree]) -> KernelState:
        state = _call_init(request, mapped_kernel, *seeds)
        if isinstance(seeds[0], jax.core.Tracer):
            leaves = enumerate(jax.tree.leaves(state))
            shared[:] = [i for i, leaf in leaves if not isinstance(leaf, jax.core.Tracer)]
        return state

    def set_up_kernel() -> None:
        init(*chains.unmapped(seeds))

    # The plain `init` comes first, as a model that memoises an array would keep a tracer too.
    if request.model is None and not _upstream.runs_eagerly():
        # Run eagerly, the operations of a gradient take a second or more to compile.
        call_compiled(set_up_kernel, kernel, request.call)
    else:
        set_up_kernel()  # NumPyro checks a model's start only where it has the values
    return InitialState(chains.map(init_chain, seeds), tuple(shared))


def _call_init(request: Request, kernel: Kernel, key: PRNGKey, init_params: PyTree) -> KernelState:
    args, kwargs = request.call

    def init() -> KernelState:
        return kernel.init(
            key, request.num_warmup, init_params, model_args=args, model_kwargs=kwargs
        )

    if not request.chunking.is_on:
        with contextlib.nullcontext() if request.model is None else SyncObservedSites():
            return init()
    state = request.chunking.first_call(init, request.model, request.call, kernel)
    if request.model is not None and not _upstream.is_tracing():
        _require_finite(request, kernel, state)
    return state


def _require_finite(request: Request, kernel: Kernel, state: KernelState) -> None:
    """Raise stock's error for an invalid start, which stock's `init` skips when it is traced."""
    inner, inner_state = continuous_kernel(kernel, state)
    fields = [getattr(inner_state, name, None) for name in ("potential_energy", "z_grad")]
    values = jax.tree.leaves(fields)
    if all(np.isfinite(x).all() for x in values):
        return
    latents = None
    if inner is kernel and not np.ndim(values[0]):
        constrain = request.chunking.wrapped(kernel.postprocess_fn(*request.call))
        position = getattr(state, kernel.sample_field)
        latents = {name: x for name, x in constrain(position).items() if name in position}
    assert request.model is not None
    cause = describe_bad_row(request.model, request.call, latents) or "The gradient is not finite."
    raise RuntimeError(f"Cannot find valid initial parameters. {cause}")


@dataclasses.dataclass(frozen=True)
class WarmupBuffers:
    """The part of a `LowRankState` that is dropped after warmup. Other kernels have none.

    Large buffers need a second loop, compiled without them. In place of small ones, the loop of
    the warmup is given zeros, which it leaves alone.
    """

    steps: int = 0
    """How many steps of the call carry the buffers."""
    shapes: PyTree = None
    """Their shapes, for one lane."""
    has_one_loop: bool = False

    @classmethod
    def of(cls, request: Request, initial: KernelState) -> "WarmupBuffers":
        if not isinstance(initial, LowRankState):
            return cls()
        steps = 0 if initial.warmup is None else request.num_warmup
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), initial.warmup)
        if isinstance(warm := request.warm_state, LowRankState):
            total = int(to_host(warm.num_warmup).max())
            if initial.warmup is not None:  # it may be from the middle of a warmup
                steps = max(total - int(to_host(warm.i).max()), 0)
            elif total:  # the same loop as in its warmup gives the bits of one whole run
                shapes = _warmup_shapes(initial, total)
        has_one_loop = shapes is not None and is_small(shapes)
        return cls(steps, shapes if steps or has_one_loop else None, has_one_loop)

    def template(self, state: KernelState, step: int = 0) -> KernelState:
        """Give a state without buffers the structure that a lane's has after `step` steps."""
        return _with_buffers(state, self.shapes) if step < self.steps else state

    def loop_states(self, state: KernelState) -> list[KernelState]:
        """Return a state without buffers in each structure for which a loop is compiled."""
        if self.shapes is None:
            return [state]
        return [_with_buffers(state, self.shapes), *([] if self.has_one_loop else [state])]

    def for_loop(self, state: KernelState) -> KernelState:
        """Give a lane's state one of the structures of `loop_states`."""
        if not (self.has_one_loop and isinstance(state, LowRankState) and state.warmup is None):
            return state
        return _with_buffers(state, self._zeros)

    @functools.cached_property
    def _zeros(self) -> PyTree:
        return jax.device_put(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.shapes))


def _warmup_shapes(state: LowRankState, num_warmup: int) -> PyTree:
    new = functools.partial(LowRankState.new_warmup, num_warmup=num_warmup)
    return jax.eval_shape(jax.vmap(new) if state.i.ndim else new, state)


def _with_buffers(state: KernelState, buffers: PyTree) -> KernelState:
    return KernelState(state._replace(warmup=buffers)) if isinstance(state, LowRankState) else state


def without_buffers(state: KernelState) -> KernelState:
    return _with_buffers(state, None)

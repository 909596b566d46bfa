"""The chain methods: how chains are grouped into lanes, and how each lane starts."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.infer import SA
from numpyro.util import is_prng_key

from .. import _upstream
from .._runtime.eager import InStep
from .kernels import twin, with_key


@dataclasses.dataclass(frozen=True)
class Chains:
    """Either every chain is a lane, or all of them are one."""

    count: int
    vectorized: bool = False
    """The kernel itself steps a batch of chains."""
    transform: Callable[..., Any] | None = None
    """Or this maps the advance of one chain over all of them."""

    @classmethod
    def of(cls, kernel: Any, count: int, method: Any, stored_width: int | None) -> "Chains":
        """`method` is "parallel" also where there are too few devices for it."""
        if count == 1 or method == "sequential":
            return cls(count)
        if method == "parallel":
            enough = jax.local_device_count() >= count
            # A resumed run keeps its lanes, on whatever devices it finds now.
            if stored_width == 1 or not (enough or stored_width):
                return cls(count)
            return cls(count, transform=jax.pmap if enough else _one_by_one)
        if method != "vectorized":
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

    def of_lane(self, tree: Any, lane: int) -> Any:
        """One lane's part of something that has a row for each chain."""
        return tree if self.num_lanes == 1 or tree is None else _take(tree, lane)

    def of_chain(self, state: Any) -> Any:
        """What the kernel's `sample` takes, out of a lane's state."""
        return _take(state, 0) if self.transform else state

    def join(self, states: list[Any]) -> Any:
        """The lanes' states as stock's `last_state`."""
        return states[0] if self.num_lanes == 1 else _stack(states)


@dataclasses.dataclass
class Start:
    """Everything that decides where the chains begin."""

    kernel: Any
    chains: Chains
    num_warmup: int
    rng_key: Any
    init_params: Any
    warm_state: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    common: tuple[int, ...] = ()
    """The leaves of a mapped first state that owe nothing to the chain's key or position."""

    def __post_init__(self) -> None:
        count = self.chains.count
        if not hasattr(self.rng_key, "dtype"):
            raise TypeError(
                f"rng_key must be a key such as jax.random.key(0), not {self.rng_key!r}."
            )
        if count > 1 and is_prng_key(self.rng_key):
            self.rng_key = jax.random.split(self.rng_key, count)
        if count > 1 and self.rng_key.shape[:1] != (count,):
            raise ValueError(
                f"rng_key has shape {self.rng_key.shape}. Give one key, or one for each of the "
                f"{count} chains."
            )
        self.init_params = jax.tree.map(
            lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), self.init_params
        )
        if count > 1 and any(x.shape[:1] != (count,) for x in jax.tree.leaves(self.init_params)):
            raise ValueError(
                f"Every array in `init_params` must have the same leading dimension as "
                f"`num_chains`, which is {count}."
            )
        if self.warm_state is not None:
            key = self.rng_key[0] if self.kernel.is_ensemble_kernel else self.rng_key
            self.warm_state = with_key(self.warm_state, key)

    def state(self, lane: int) -> Any:
        """A lane's first state. Making it readies the kernel, as a side effect of `init`."""
        if self.warm_state is None:
            return self._initialise(lane)
        if lane == 0 and not _upstream.is_initialised(self.kernel):
            self._initialise(lane)
        return self.chains.of_lane(self.warm_state, lane)

    def _initialise(self, lane: int) -> Any:
        seeds = self.chains.of_lane((self.rng_key, self.init_params), lane)
        if self.chains.vectorized:
            _upstream.forget_sample_fn(self.kernel)
        if self.chains.transform is None:
            return self._init(self.kernel, seeds)
        # Only `init` under the transform gives stock's first states to the last bit, but it
        # leaves tracers in the kernel. So a twin does that, and the kernel gets an eager one.
        states = self.chains.transform(functools.partial(self._init_mapped, twin(self.kernel)))(
            seeds
        )
        self._init(self.kernel, self.chains.of_chain(seeds))
        return states

    def _init_mapped(self, kernel: Any, seeds: tuple[Any, Any]) -> Any:
        state = self._init(kernel, seeds)
        if self.warm_state is None and isinstance(seeds[0], jax.core.Tracer):
            leaves = enumerate(jax.tree.leaves(state))
            self.common = tuple(i for i, leaf in leaves if not isinstance(leaf, jax.core.Tracer))
        return state

    def _init(self, kernel: Any, seeds: tuple[Any, Any]) -> Any:
        rng_key, init_params = seeds
        call = {"model_args": self.args, "model_kwargs": self.kwargs}
        has_model = getattr(kernel, "model", None) is not None
        with InStep() if has_model else contextlib.nullcontext():
            return kernel.init(rng_key, self.num_warmup, init_params, **call)


def _one_by_one(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda batch: jax.lax.map(function, batch)


@jax.jit
def _take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


@jax.jit
def _stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)

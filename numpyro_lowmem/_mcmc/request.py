"""`Request`: what one call of `run` or `warmup` asks for."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from numpyro.util import is_prng_key

from .._chunked.chunking import Chunking
from .._collect.collect_fields import Rule
from .._pickles import stable
from .._runtime.types import Arguments, KernelState, Model, Position, PRNGKey, PyTree
from .._store.target import Target
from .callbacks import Callback
from .kernels import ChainMethod, Chains, Kernel, with_key


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Which steps of a call give draws. Steps count from 0 at the start of the call."""

    warmup_steps: int
    first_step: int
    """Draws start here. As in stock, thinning skips its remainder once, before this."""
    thinning: int
    num_draws: int

    @classmethod
    def of(cls, warmup_steps: int, skipped: int, collected: int, thinning: int) -> "Schedule":
        return cls(warmup_steps, skipped + collected % thinning, thinning, collected // thinning)

    @property
    def total_steps(self) -> int:
        return self.step_after(self.num_draws)

    def draws_at(self, step: int) -> int:
        """The draws that exist after `step` steps."""
        return max(step - self.first_step, 0) // self.thinning

    def step_after(self, draws: int) -> int:
        """The step at which `draws` draws exist."""
        return self.first_step + draws * self.thinning

    def phase(self, step: int) -> str:
        """The phase of the step that led to `step`."""
        return "warmup" if self.warmup_steps and step <= self.warmup_steps else "sample"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """Everything that decides the draws, and then a few wishes that change none of them."""

    kernel: Kernel
    postprocess_fn: Callable[[Position], PyTree] | None
    call: Arguments
    rng_key: PRNGKey
    """One for each chain, if there are several."""
    init_params: PyTree
    warm_state: KernelState | None
    chains: Chains
    method: ChainMethod
    schedule: Schedule
    num_warmup: int
    jit_model_args: bool
    lifted_bytes: int | None
    """Constants of this size or more are passed in."""
    in_float64: bool
    """Whether the chains are computed in float64, though the process and the draws are not."""
    chunking: Chunking
    rules: tuple[Rule, ...]
    extra_fields: Sequence[str]
    statistics: Sequence[str]
    """Fields to collect unasked, where the kernel has them."""
    is_warmup: bool

    block_size: int | None
    later_draws: int
    """The draws of the `run` that a warmup expects, so that both share one compilation."""
    callback: Callback | None
    progress_bar: bool
    progress_rate: int | None
    was_told_singly: bool
    """Whether stock's constructor has warned that the chains will run one at a time."""
    is_installed: bool

    @property
    def model(self) -> Model | None:
        """The kernel's, as it is to be called outside a step."""
        return self.chunking.wrapped(getattr(self.kernel, "model", None))

    @property
    def is_donatable(self) -> bool:
        """A library that gives only a potential transforms the draws itself, perhaps in place.

        A callback may keep a view of the draws so far, and each write would then copy them all.
        """
        return self.is_installed and self.model is None and self.callback is None


def chain_keys(rng_key: PRNGKey, count: int) -> PRNGKey:
    """The user's key, as one for each chain."""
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
    """The user's `init_params`, as arrays of our own with a row for each chain."""
    arrays = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), init_params)
    if count > 1 and any(x.shape[:1] != (count,) for x in jax.tree.leaves(arrays)):
        raise ValueError(
            f"Every array in `init_params` must have the same leading dimension as "
            f"`num_chains`, which is {count}."
        )
    return arrays


def keyed_state(
    kernel: Kernel, warm_state: KernelState | None, keys: PRNGKey
) -> KernelState | None:
    """A `post_warmup_state` that goes on with this run's keys."""
    if warm_state is None:
        return None
    return with_key(warm_state, keys[0] if kernel.is_ensemble_kernel else keys)


@stable
@dataclasses.dataclass(frozen=True)
class Segments:
    """Which segment an object has reached.

    `warmup` and the `run` after it share a segment. Every other call starts the next.
    """

    current: int = -1
    awaits_run: bool = False

    def target(self, first: Target, is_warmup: bool) -> Target:
        """Where the next call goes. Only "resume" applies to calls after the first."""
        table = "warmup" if is_warmup else "draws"
        if self.current < 0:
            return dataclasses.replace(first, table=table)
        return dataclasses.replace(
            first,
            table=table,
            segment=self.current + (is_warmup or not self.awaits_run),
            joins=True,
            if_exists="resume" if first.if_exists == "resume" else "error",
        )

    def after(self, target: Target) -> "Segments":
        return Segments(target.segment, target.table == "warmup")

"""The inputs of one call of `run` or `warmup`: its settings, its steps, and where it is stored."""

import dataclasses
from collections.abc import Sequence

from .._chunked.chunking import Chunking
from .._collect.collect_fields import Rule
from .._pickles import stable
from .._runtime.types import Arguments, KernelState, Model, PRNGKey, PyTree
from .._store.target import Target
from .callbacks import Callback
from .chains import ChainMethod, Chains
from .kernels import Kernel, PostprocessFn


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
        """Return the number of draws after `step` steps."""
        return max(step - self.first_step, 0) // self.thinning

    def step_after(self, draws: int) -> int:
        """Return the number of steps that give `draws` draws."""
        return self.first_step + draws * self.thinning

    def phase(self, step: int) -> str:
        """Return the phase of the last of `step` steps."""
        return "warmup" if self.warmup_steps and step <= self.warmup_steps else "sample"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """A call's settings: first those that decide its draws, and then those that do not."""

    kernel: Kernel
    postprocess_fn: PostprocessFn | None
    call: Arguments
    rng_key: PRNGKey
    """A key for each chain, if there are several."""
    init_params: PyTree
    warm_state: KernelState | None
    """The `post_warmup_state`, with this call's keys."""
    chains: Chains
    method: ChainMethod
    schedule: Schedule
    num_warmup: int
    jit_model_args: bool
    lifted_bytes: int | None
    """Constants of this size or more are arguments of the compiled loop."""
    in_float64: bool
    """Whether the chains are computed in float64, though the process and the draws are float32."""
    chunking: Chunking
    rules: tuple[Rule, ...]
    extra_fields: Sequence[str]
    statistics: Sequence[str]
    """The fields to collect for diagnostics, where the kernel has them."""
    is_warmup: bool

    block_size: int | None
    next_run_draws: int
    """For a warmup, the draws of the `run` that follows, so that both share one compilation."""
    callback: Callback | None
    progress_bar: bool
    progress_rate: int | None
    has_warned_sequential: bool
    """Whether stock's constructor has warned that the chains will run one at a time."""
    is_installed: bool

    @property
    def model(self) -> Model | None:
        """The kernel's model, wrapped for calls outside a step."""
        return self.chunking.wrapped(getattr(self.kernel, "model", None))

    @property
    def is_donatable(self) -> bool:
        """Whether the caller may transform the draws in place, as a library with a potential does.

        Not with a callback: it may keep a view of the draws, and each write would then copy them.
        """
        return self.is_installed and self.model is None and self.callback is None


@stable
@dataclasses.dataclass(frozen=True)
class Segments:
    """The segment of its store that a `LowMemMCMC` has reached.

    `warmup` and the `run` after it share a segment. Every other call starts the next.
    """

    current: int = -1
    awaits_run: bool = False

    def next_target(self, first: Target, is_warmup: bool) -> Target:
        """Return where the next call is stored. After the first call, only "resume" applies."""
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

    @classmethod
    def after(cls, target: Target) -> "Segments":
        return cls(target.segment, target.table == "warmup")

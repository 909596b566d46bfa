"""One call of `run` or `warmup`: what was asked for, and what follows from it."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import _upstream
from .._collect import moments
from .._collect.footprint import Intake
from .._collect.rules import Rule
from .._collect.selection import Selection
from .._runtime.arguments import split_arguments
from .._runtime.budget import available_memory, release_freed_memory, usable_cores
from .._runtime.constants import put_large
from .._runtime.devices import uses_x64
from .._runtime.forecast import free_bytes, tree_bytes
from .._runtime.sizes import format_bytes
from .._runtime.timing import Stopwatch
from .._store.target import Target
from .advance import Advance
from .callbacks import Callback
from .chains import Chains, Start
from .fields import Fields
from .kernels import has_dense_mass, twin
from .program import Program, Recipe
from .schedule import Schedule

# With a callback, the default block is small enough for it to be called about this often.
_CALLBACKS_PER_RUN = 50
_LEAST_DRAWS_PER_CALLBACK = 100


class StatesTooLarge(MemoryError):
    """Not even the first state can be made."""

    def __init__(self, nbytes: int, message: str) -> None:
        super().__init__(nbytes, message)
        self.nbytes = nbytes

    def __str__(self) -> str:
        return str(self.args[1])


@dataclasses.dataclass(frozen=True)
class Request:
    """Everything that decides the draws. An executor's workers are sent this."""

    kernel: Any
    postprocess_fn: Callable[[Any], Any] | None
    chains: Chains
    schedule: Schedule
    num_warmup: int
    jit_model_args: bool
    lifted_bytes: int | None
    rules: tuple[Rule, ...]
    extra_fields: Sequence[str]
    rng_key: Any
    init_params: Any
    warm_state: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def trace(self, settings: "Settings", earlier: Program | None = None) -> "Plan":
        """Initialise the first lane and trace its step, unless `earlier` serves."""
        fields = Fields.of(self.kernel, self.extra_fields, self.rules)
        args, kwargs = self.args, self.kwargs
        if self.jit_model_args:  # or `init` would make a second copy of what is passed in
            args, kwargs = put_large((args, kwargs), self.lifted_bytes)
        seeds = self.rng_key, self.init_params, self.warm_state
        start = Start(self.kernel, self.chains, self.num_warmup, *seeds, args, kwargs)
        if self.warm_state is None and has_dense_mass(self.kernel):
            _require_room_for_states(start, settings)
        state = start.state(0)
        arguments, traced = split_arguments(args, kwargs, self.jit_model_args)
        recipe = Recipe(
            self.kernel,
            self.postprocess_fn,
            self.chains,
            fields,
            self.num_warmup,
            self.schedule.thinning,
            settings.device,
            uses_x64(),
            start.common,
            self.lifted_bytes,
        )
        if earlier is None or not earlier.fits(recipe, arguments, traced, state):
            earlier = Program(recipe, arguments, traced, state)
        return Plan(start, earlier, earlier.conform(state), traced, self.schedule, settings)


@dataclasses.dataclass(frozen=True)
class Settings:
    """How a call is carried out. None of it changes a draw."""

    target: Target
    budget: int
    block_size: int | None = None
    method: Any = "sequential"
    device: Any = None
    callback: Callback | None = None
    progress_bar: bool = False
    progress_rate: int | None = None
    later_draws: int = 0
    """The draws of the `run` that a warmup expects, so that both share one compilation."""
    on_workers: bool = False


@dataclasses.dataclass(frozen=True)
class Plan:
    """A request that has been traced."""

    start: Start
    program: Program
    state: Any
    """The first lane's first state."""
    traced: list[Any]
    schedule: Schedule
    settings: Settings

    @property
    def selection(self) -> Selection:
        return self.program.selection(warmup=self.settings.target.table == "warmup")

    @functools.cached_property
    def state_bytes(self) -> int:
        return tree_bytes(self.state)

    @property
    def checkpoint_bytes(self) -> int:
        """Of one lane."""
        sums = sum(field.size for field in self.selection.schema.fields if field.stored is None)
        return self.state_bytes + sums * moments.BYTES_PER_ELEMENT * self.start.chains.width

    @functools.cached_property
    def intake(self) -> Intake:
        chains, settings, fields = self.start.chains, self.settings, self.program.fields
        block_size = settings.block_size
        if block_size is None and settings.callback is not None:
            draws = max(self.schedule.num_draws, settings.later_draws)
            block_size = max(draws // _CALLBACKS_PER_RUN, _LEAST_DRAWS_PER_CALLBACK)
        position = fields.position(self.state)
        has_model = getattr(self.start.kernel, "model", None) is not None
        can_recompute = has_model and self.program.recipe.postprocess_fn is None
        return Intake(
            self.selection,
            chains.count,
            self.schedule.num_draws,
            dataclasses.replace(
                settings.target,
                lane_width=chains.width,
                checkpoint_bytes=self.checkpoint_bytes * chains.num_lanes,
            ),
            settings.budget,
            block_size,
            settings.on_workers,
            f"{fields.sample_field}.",
            list(position) if can_recompute and isinstance(position, dict) else None,
        )

    def first(self, lane: int) -> Any:
        """A lane's first state."""
        if not lane:
            return self.state
        release_freed_memory()
        return self.program.conform(self.start.state(lane))

    def compile(self, rows: int) -> Advance:
        """It makes neither a block nor a copy of the data."""
        shapes = [*self.traced, *self.program.constants.shapes()]
        return self.program.advance(rows, self.state, shapes)

    @functools.cached_property
    def inputs(self) -> list[Any]:
        """What the advance takes beside the state, on the device."""
        return [*self.traced, *self.program.constants.on_device()]

    def ready(self, rows: int, watch: Stopwatch) -> Advance:
        """The advance, compiled and called once. Make the lanes' states first.

        `init` holds a passing copy of the data, the compiler its own scratch, and `inputs` a
        lasting copy. In this order, no two of them are held at once.
        """
        release_freed_memory()
        watch.end_setup(self.state)
        with watch.measuring("compiling"):
            advance = self.compile(rows)
        release_freed_memory()
        inputs = self.inputs
        watch.end_setup(self.state)
        with watch.measuring("compiling"):
            advance.warm_up(self.state, inputs)
        return advance

    def rows(self, block_size: int) -> int:
        """The room in the compiled function's block."""
        if not self.settings.later_draws:
            return block_size
        later = dataclasses.replace(self.intake, num_draws=self.settings.later_draws)
        return max(block_size, later.placement().block_size)

    def threads(self, temporary_bytes: int) -> int:
        """How many lanes run at once. Threads share the cores of one CPU device."""
        lanes = self.start.chains.num_lanes
        on_one_cpu = all(
            [device.platform for device in leaf.devices()] == ["cpu"]
            for leaf in jax.tree.leaves((self.state, self.traced))
        )
        if self.settings.method != "parallel" or lanes == 1 or not on_one_cpu:
            return 1
        # The user's Python, called from the model, was not written to run in several threads.
        if _upstream.runs_eagerly() or self.program.survey.calls_python:
            return 1
        steps_that_fit = available_memory() // max(4 * temporary_bytes, 1)
        blocks_that_fit = 1 + self.intake.placement().spare_blocks
        return max(min(lanes, usable_cores(), steps_that_fit, blocks_that_fit), 1)


def _require_room_for_states(start: Start, settings: Settings) -> None:
    """A dense mass matrix is allocated by `init`, before anything else could be checked."""
    needed, probe = 0, dataclasses.replace(start, kernel=twin(start.kernel))
    # A kernel whose `init` cannot be traced is not at fault.
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        needed = tree_bytes(jax.eval_shape(lambda: probe.state(0))) * (start.chains.num_lanes + 1)
    if needed > (room := free_bytes(settings.device)):
        raise StatesTooLarge(
            needed,
            f"The chains' states need {format_bytes(needed)}, and {format_bytes(room)} is free. A "
            "dense mass matrix grows with the square of the latents: pass dense_mass=False, or "
            'name a few small sites, as in dense_mass=[("a", "b")].',
        )

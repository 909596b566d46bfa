"""`Program`: a request's kernel, initialised and traced, and the sizes of its blocks."""

import dataclasses
import functools
import os
from collections.abc import Hashable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .. import _upstream
from .._collect.output import Output
from .._collect.sink import restore_state
from .._job.job import Job
from .._runtime.budget import available_memory, release_freed_memory, usable_cores
from .._runtime.devices import buffer_bytes, device_of, is_accelerator
from .._runtime.forecast import tree_bytes
from .._runtime.timing import Stopwatch
from .._runtime.types import Arguments, Device, KernelState, Position, PyTree, Shape
from .._store.schema import Commit
from .._tracing import jaxpr, precision, supports
from .._tracing.compile import (
    ByValue,
    ProgramCache,
    argument_key,
    program_key,
    shared_program,
    thread_unsafe_reason,
)
from .._tracing.jaxpr import Constant, JaxprStats, Traced
from .._tracing.liveness import pending_bytes
from .._tracing.model_args import split_arguments
from .advance import Advance, StateFn
from .fields import Fields
from .initialization import (
    InitFn,
    InitialState,
    WarmupBuffers,
    initialize_lane,
    make_init,
    with_data_on_device,
    without_buffers,
)
from .kernels import PostprocessFn, constrains_as_stock
from .request import Request

# With a callback, the default block is small enough for it to be called about this often.
_CALLBACKS_PER_RUN = 50
_MIN_DRAWS_PER_CALLBACK = 100


class Program:
    """The first lane's state, and the traced functions that take a step and make a draw.

    It is made anew for every call, so it sees the model, its globals and its data as they are now.
    `cache` saves only the compilation, where the traces turn out to be the same.
    """

    def __init__(
        self,
        request: Request,
        *,
        device: Device | None,
        cache: ProgramCache[Advance],
        initial: InitialState | None = None,
    ) -> None:
        """`initial` is the first lane's state, if the kernel has been initialised already."""
        self.request, self._cache, chains = request, cache, request.chains
        fields = Fields.of(request.kernel, request.extra_fields, request.rules)
        self._init_request = request = with_data_on_device(request)
        self._init: InitFn | None = make_init(request)
        raw, self._shared_leaves = initial or initialize_lane(request, 0, self._init)
        self.warmup_buffers = WarmupBuffers.of(request, raw)
        self.raw_state = raw = without_buffers(raw)
        """The first lane's state, before it is cast to the dtypes that a step gives it."""
        self.device = device or device_of(raw)
        """The chosen device, or else that of the data which the model closes over."""
        self.arguments, self.join_arguments = split_arguments(request.call, request.jit_model_args)
        self.fields = fields.resolve(chains.unmapped(raw)).with_statistics(
            request.statistics, chains.unmapped(raw), chains.count
        )

        self._step_fn = self.make_step_fn()
        with (in_step := supports.SupportDetector()):
            first_step = self._trace_step(self.warmup_buffers.loop_states(raw)[0])
        self._stepped = without_buffers(first_step.shapes)
        self.state = self._cast_state(raw)
        example = chains.unmapped(self.state)
        self._steps = list(map(self._trace_step, self.warmup_buffers.loop_states(self.state)))
        self.step = self._steps[0]
        """The step, with warmup's buffers if any loop has them."""

        self.misconstrained = self._find_misconstrained(in_step.has_computed_support)
        """The latents that stock would constrain wrongly."""
        self._draw_fn = self.make_draw_fn(self.misconstrained)
        # After a step, so that a first state and a later one with weak types give the same trace.
        with (in_draw := supports.SupportDetector()):
            self.draw = Traced.of(self._draw_fn, without_buffers(self.step.shapes), self.arguments)
        self.replays_model = in_draw.has_run_model
        """Whether making a draw runs the model, as for deterministic sites."""
        drawn, front = self.draw.shapes, int(chains.vectorized)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[front:], x.dtype), drawn)
        self.selection = self.fields.select(shapes, example, "warmup_" if request.is_warmup else "")
        self._min_bytes = None if _upstream.runs_eagerly() else request.lifted_bytes
        functions = *self._steps, self.draw
        self._constants = [x for traced in functions for x in traced.constants]
        self.large_constants = large = jaxpr.large_constants(functions, self._min_bytes)
        for value in self._constants:
            # A forecast traces `init`, so the results of that have no values to compile in.
            if isinstance(value, jax.core.Tracer) and jaxpr.find_constant(large, value) is None:
                large.append(value)

    def make_step_fn(self) -> StateFn:
        """Return the kernel's step as a new closure, of which JAX has no cached trace."""
        kernel, join = self.request.kernel, self.join_arguments

        def step(state: KernelState, arguments: list[jax.Array]) -> KernelState:
            return kernel.sample(state, *join(arguments))

        return self.request.chunking.cut(step, is_step=True)

    def make_draw_fn(self, misconstrained: list[str]) -> StateFn:
        """Return the function from a state to all the fields that could be collected."""
        request, join, fields = self.request, self.join_arguments, self.fields
        batch = request.chains.count if request.chains.vectorized else None

        def draw(state: KernelState, arguments: list[jax.Array]) -> PyTree:
            postprocess = _postprocess_fn(request, join(arguments), misconstrained)
            drawn = fields.draw(state, postprocess, batch)
            if not request.in_float64:
                return drawn
            # In float32 the energies would show nothing of the chain.
            return {
                k: x if k.endswith("energy") else precision.to_32_bit(x) for k, x in drawn.items()
            }

        return request.chunking.cut(draw)

    def make_postprocess_fn(self) -> PostprocessFn:
        """Return the function from a position to its sites, for use outside the loop."""
        request = self.request
        return request.chunking.wrapped(_postprocess_fn(request, request.call, self.misconstrained))

    def position(self, state: KernelState) -> Position:
        """Return the position of the first chain in a lane's state."""
        position = self.fields.position(self.request.chains.unmapped(state))
        if self.request.chains.vectorized:
            return jax.tree.map(lambda leaf: leaf[0], position)
        return position

    @property
    def latents(self) -> list[str] | None:
        """The names in the position, or `None` if it is not a dict."""
        position = self.fields.position(self.state)
        return list(position) if isinstance(position, dict) else None

    def initial_state(self, lane: int) -> KernelState:
        """Return the state with which a lane starts."""
        if not lane and not self.warmup_buffers.steps:
            return self.state
        release_freed_memory()
        state = initialize_lane(self._init_request, lane, self._init).state
        return state if self.warmup_buffers.steps else self._cast_state(without_buffers(state))

    def load_state(self, commit: Commit) -> KernelState:
        """Return a lane's state as it was committed."""
        return restore_state(self.warmup_buffers.template(self.state, commit.notes["step"]), commit)

    @functools.cached_property
    def jaxpr_stats(self) -> JaxprStats:
        return JaxprStats(self.step.jaxpr, self.draw.jaxpr)

    @functools.cached_property
    def state_bytes(self) -> int:
        """The size of one lane's state, at its largest."""
        return tree_bytes(self.warmup_buffers.template(self.state))

    @property
    def data_bytes(self) -> int:
        """The size of the copy of the data that the device holds while sampling."""
        return pending_bytes(self.large_constants) + self.copied_argument_bytes

    @property
    def copied_argument_bytes(self) -> int:
        """The size of the traced arguments that have been copied to the device already."""
        if not self.arguments:
            return 0
        given = [x for x in jax.tree.leaves(self.request.call) if isinstance(x, jax.Array)]
        return tree_bytes(self.arguments) - tree_bytes(given) + pending_bytes(given)

    def plan_output(
        self, job: Job, by_workers: bool = False, block_size: int | None = None
    ) -> Output:
        """Describe the table that the job writes. A worker passes its client's `block_size`."""
        request, block_size = self.request, block_size or self.request.block_size
        if block_size is None and request.callback is not None:
            draws = max(request.schedule.num_draws, request.next_run_draws)
            block_size = max(draws // _CALLBACKS_PER_RUN, _MIN_DRAWS_PER_CALLBACK)
        if is_accelerator(self.device) and not by_workers:
            draw_bytes = max(self.selection.schema.nbytes * request.chains.width, 1)
            limit = max(buffer_bytes(self.device) // draw_bytes, 1)
            block_size = min(block_size or limit, limit)
        can_recompute = request.model is not None and request.postprocess_fn is None
        return Output(
            selection=self.selection,
            num_chains=request.chains.count,
            num_draws=request.schedule.num_draws,
            target=job.target,
            budget=job.budget,
            block_size=block_size,
            lane_width=request.chains.width,
            state_bytes=self.state_bytes,
            by_workers=by_workers,
            is_donatable=request.is_donatable,
            prefix=f"{self.fields.sample_field}.",
            latents=self.latents if can_recompute else None,
        )

    def block_rows(self, output: Output, block_size: int) -> int:
        """Return the rows to compile the loop for. A warmup allows for the next run's blocks."""
        if not self.request.next_run_draws:
            return block_size
        next_output = dataclasses.replace(output, num_draws=self.request.next_run_draws)
        return max(block_size, next_output.placement.block_size)

    def compile(self, rows: int) -> Advance:
        """Compile the loop for blocks of `rows` draws. It allocates no block and copies no data."""
        if _upstream.runs_eagerly():
            return self._build_advance(rows)

        def build() -> Advance:
            return self._build_advance(rows)

        def serves(cached: Advance) -> bool:
            return cached.rows >= rows and cached.is_reusable

        def share() -> Advance:
            if self._compiled_in(self._constants):
                return build()
            # The rows must be equal, as another object's larger block may not fit this budget.
            return shared_program((self._key, rows), build, serves)

        return self._cache.get(self._key, share, serves)

    @functools.cached_property
    def inputs(self) -> list[jax.Array]:
        """The traced arguments and the large constants, on the device."""
        return [*self.arguments, *map(jaxpr.on_device, self.large_constants)]

    def prepare_advance(self, rows: int, watch: Stopwatch) -> Advance:
        """Compile the loop, place its inputs and call it once. Make the lanes' states first.

        `init` holds a temporary copy of the data, the compiler its own scratch, and `inputs` a
        lasting copy. In this order, no two of them are held at once.
        """
        self._init = None
        release_freed_memory()
        watch.end_setup(self.state)
        with watch.measuring("compiling"):
            advance = self.compile(rows)
        release_freed_memory()
        self.inputs = inputs = advance.place_inputs(self.inputs)
        watch.end_setup(self.state)
        with watch.measuring("compiling"):
            advance.measure_overhead(self.warmup_buffers.for_loop(self.state), inputs)
        return advance

    def choose_threads(self, output: Output, temporary_bytes: int) -> tuple[int, str | None]:
        """Return how many lanes run at once, and the reason if that is 1 despite spare cores."""
        wanted = min(self.request.chains.num_lanes, usable_cores())
        arrays = jax.tree.leaves((self.state, self.arguments))
        is_sharded = any(len(x.devices()) > 1 for x in arrays if not isinstance(x, jax.core.Tracer))
        if self.request.method != "parallel" or wanted == 1:
            return 1, None
        # Threads share the cores of one CPU device.
        if is_accelerator(self.device):
            return 1, 'they share one accelerator (chain_method="vectorized" steps them together)'
        if is_sharded:
            return 1, "their data is spread over several devices"
        if _upstream.runs_eagerly():
            return 1, "compilation is turned off"
        if why := thread_unsafe_reason(self.jaxpr_stats):
            return 1, why
        steps_in_memory = available_memory() // max(4 * temporary_bytes, 1)
        limits = {
            "the free memory holds only one chain's step": steps_in_memory,
            "memory_budget holds only one chain's blocks": 1 + output.placement.spare_blocks,
        }
        reason = min(limits, key=limits.__getitem__)
        return (min(wanted, limits[reason]), None) if limits[reason] > 1 else (1, reason)

    def _trace_step(self, state: KernelState) -> Traced:
        """Trace the step of a lane's state. JAX reuses the trace for a state of the same types."""
        chains = self.request.chains
        example = jax.eval_shape(chains.unmapped, state) if chains.transform else state
        return Traced.of(self._step_fn, example, self.arguments)

    def _cast_state(self, state: KernelState) -> KernelState:
        """Give weakly typed leaves, such as a Python 0, the dtypes that they have after a step."""

        def cast(leaf: ArrayLike, after: Shape) -> jax.Array:
            if not isinstance(leaf, jax.Array) or leaf.dtype != after.dtype:
                return jnp.asarray(leaf, after.dtype)
            stays = after.weak_type or not jax.typeof(leaf).weak_type
            return leaf if stays else jnp.asarray(leaf, after.dtype)

        leaves, structure = jax.tree.flatten(state)
        pairs = zip(leaves, jax.tree.leaves(self._stepped), strict=True)
        return jax.tree.unflatten(structure, [cast(*pair) for pair in pairs])

    def _find_misconstrained(self, has_computed_support: bool) -> list[str]:
        request, is_warm = self.request, self.request.warm_state is not None
        uses_stock = request.postprocess_fn is None and constrains_as_stock(request.kernel)
        if request.model is None or not uses_stock or not (has_computed_support or is_warm):
            return []
        stock, position = request.kernel.postprocess_fn(*request.call), self.position(self.state)
        if not isinstance(position, dict):
            return []
        return supports.misconstrained_sites(stock, request.model, request.call, position, is_warm)

    @functools.cached_property
    def _key(self) -> Hashable:
        """The key in the cache. Small constants are compiled in, so they count by value."""

        def constant_key(value: Constant) -> Hashable:
            index = jaxpr.find_constant(self.large_constants, value)
            return (ByValue(value), argument_key(value)) if index is None else index

        functions = *self._steps, self.draw
        traces = [(program_key(x), *map(constant_key, x.constants)) for x in functions]
        request, states = self.request, self.warmup_buffers.loop_states(self.state)
        inputs = tuple(map(argument_key, (*self.arguments, *self.large_constants)))
        chains = tuple(vars(request.chains).values())
        loop = chains, request.schedule.thinning, self.selection.kept, self._shared_leaves
        compiling = self.device, self._level
        return *traces, jax.tree.structure(states), inputs, self._uniform_masks, loop, compiling

    @property
    def _level(self) -> int | None:
        """LLVM's optimisation level. On a CPU, 1 compiles a tenth sooner, and runs as fast.

        It changes the rounding, so it is only for runs that pass all their data to the loop. Those
        have no other program's bits to keep.
        """
        is_chosen = "xla_backend_optimization_level" in os.environ.get("XLA_FLAGS", "")
        is_ours = self.request.lifted_bytes == 0 and not is_accelerator(self.device)
        return 1 if is_ours and not is_chosen else None

    @functools.cached_property
    def _uniform_masks(self) -> tuple[bool | None, ...]:
        """For each large constant its one value, if it is a mask that XLA can then leave out.

        NumPyro makes such a mask when it checks observations against their support.
        """

        def only_value(x: Constant) -> bool | None:
            is_mask = not self._min_bytes and isinstance(x, np.ndarray) and x.dtype == bool
            return bool(x.all()) if is_mask and x.all() == x.any() else None

        return tuple(map(only_value, self.large_constants))

    def _compiled_in(self, constants: Iterable[Constant]) -> list[Constant]:
        """Return those of these constants that are not arguments of the loop."""
        return [x for x in constants if jaxpr.find_constant(self.large_constants, x) is None]

    def _build_advance(self, rows: int) -> Advance:
        missed: list[Constant] = []
        step, draw = (self._lift_constants(f, missed) for f in (self._step_fn, self._draw_fn))
        selection = self.selection
        constants = [
            x if isinstance(x, jax.Array) else jax.ShapeDtypeStruct(x.shape, x.dtype)
            for x in self.large_constants
        ]
        advance = Advance(
            step=step,
            draw=lambda state, inputs: selection.pick(draw(without_buffers(state), inputs)),
            schema=selection.schema,
            chains=self.request.chains,
            thinning=self.request.schedule.thinning,
            shared_leaves=self._leaves_that_stay_shared(),
            rows=rows,
            states=self.warmup_buffers.loop_states(self.state),
            inputs=[*self.arguments, *constants],
            level=self._level,
        )
        advance.is_reusable = not missed
        return advance

    def _lift_constants(self, function: StateFn, missed: list[Constant]) -> StateFn:
        """Have a function take the large constants after its arguments. Its trace is cached.

        :param missed: receives any large constant that the model makes anew in each trace.
        """
        large, count = self.large_constants, len(self.arguments)
        if not large:
            return jax.jit(function)

        def lifted(state: KernelState, inputs: list[jax.Array]) -> PyTree:
            # It is traced where it is called, as a trace from outside `pmap` has another mesh.
            traced = Traced.of(function, state, inputs[:count])
            missed.extend(self._compiled_in(jaxpr.large_constants([traced], self._min_bytes)))
            pairs = zip(inputs[count:], self._uniform_masks, strict=True)
            given = [x if value is None else jnp.full(x.shape, value) for x, value in pairs]
            return jaxpr.replace_constants(traced, large, given)(state, inputs[:count])

        return lifted

    def _leaves_that_stay_shared(self) -> set[int]:
        """Return the leaves that are equal in all chains at every step, such as the step number."""
        shared, leaves = set(self._shared_leaves), range(len(self.step.leaf_shapes))
        reads = {leaf: self.step.only([leaf]).used for leaf in shared}
        while lost := {k for k in shared if any(reads[k][i] and i not in shared for i in leaves)}:
            shared -= lost
        return shared


def _postprocess_fn(request: Request, call: Arguments, misconstrained: list[str]) -> PostprocessFn:
    stock = request.postprocess_fn or request.kernel.postprocess_fn(*call)
    if not misconstrained or request.model is None:
        return stock
    return supports.correct_postprocess_fn(stock, request.model, call, misconstrained)

"""`Program`: a request's kernel, initialised and traced."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from .. import _upstream
from .._collect.output import Output
from .._collect.sink import restore_state
from .._job.job import Job
from .._runtime.budget import available_memory, release_freed_memory, usable_cores
from .._runtime.devices import buffer_bytes, device_of, is_accelerator
from .._runtime.forecast import tree_bytes
from .._runtime.timing import Stopwatch
from .._runtime.types import Arguments, Device, KernelState, Position, PyTree
from .._store.schema import Commit
from .._tracing import float64, jaxpr, supports
from .._tracing.compile import (
    ByValue,
    ProgramCache,
    program_key,
    split_arguments,
    why_not_in_threads,
)
from .._tracing.jaxpr import JaxprStats, Traced
from .._tracing.liveness import made_bytes
from .advance import Advance, OfState
from .fields import Fields
from .initialization import (
    FirstState,
    Init,
    WarmupBuffers,
    first_state,
    init_of,
    with_data_placed,
    without_buffers,
)
from .kernels import constrains_as_stock
from .request import Request

# With a callback, the default block is small enough for it to be called about this often.
_CALLBACKS_PER_RUN = 50
_LEAST_DRAWS_PER_CALLBACK = 100


class Program:
    """The first lane's state, and the functions that take a step and make a draw of a state.

    It is made anew for every call, so it sees the model, its globals and its data as they are now.
    Only compiling is saved, by `cache`, where the traces turn out to be the same.
    """

    def __init__(
        self,
        request: Request,
        *,
        device: Device | None,
        cache: ProgramCache[Advance],
        first: FirstState | None = None,
    ) -> None:
        """`first` is the first lane's state, if the kernel has been initialised for it already."""
        self.request, self._cache = request, cache
        fields, chains = (
            Fields.of(request.kernel, request.extra_fields, request.rules),
            request.chains,
        )
        self._starting = request = with_data_placed(request)
        self._init: Init | None = init_of(request)
        given, self._common = first or first_state(request, 0, self._init)
        self.warming = WarmupBuffers.of(request, given)
        self.given_state = given = without_buffers(given)
        """The first lane's, before it has been given the dtypes that a step gives it."""
        self.device = device or device_of(self.given_state)
        """The chosen one, or else that of the data which the model closes over."""
        self.arguments, self.join = split_arguments(request.call, request.jit_model_args)
        self.fields = fields.resolve(chains.of_chain(self.given_state)).with_statistics(
            request.statistics, chains.of_chain(self.given_state), request.chains.count
        )

        self._step = self.step_function()
        watch = supports.SupportWatch()
        with watch:
            self._stepped = Traced.of(self._step, chains.of_chain(self.given_state), self.arguments)
        self.state = self.conform(given)
        one = chains.of_chain(self.state)
        self.step = Traced.of(self._step, one, self.arguments)

        self.misconstrained = self._find_misconstrained(watch.has_computed_support)
        """The latents that stock would constrain wrongly."""
        self._draw = self.draw_function(self.misconstrained)
        # After a step, so that a first state and a later one with weak types give the same trace.
        replay = supports.SupportWatch()
        with replay:
            self.draw = Traced.of(self._draw, self.step.shapes, self.arguments)
        self.replays_model = replay.has_run_model
        """Whether making a draw runs the model, as for deterministic sites."""
        drawn, front = self.draw.shapes, int(chains.vectorized)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[front:], x.dtype), drawn)
        self.selection = self.fields.select(shapes, one, "warmup_" if request.is_warmup else "")
        least = None if _upstream.runs_eagerly() else request.lifted_bytes
        self.large_constants = large = jaxpr.large_constants([self.step, self.draw], least)
        for value in (*self.step.constants, *self.draw.constants):
            # A forecast traces `init`, so what that computed has no values to compile in.
            if isinstance(value, jax.core.Tracer) and jaxpr.place_among(large, value) is None:
                large.append(value)

    def step_function(self) -> OfState:
        """A new closure, so that JAX has no earlier trace of it."""
        kernel, join = self.request.kernel, self.join

        def step(state: KernelState, arguments: list[jax.Array]) -> KernelState:
            return kernel.sample(state, *join(arguments))

        return self.request.chunking.cut(step, is_step=True)

    def draw_function(self, misconstrained: list[str]) -> OfState:
        """From a state to everything that could be kept of it."""
        request, join, fields = self.request, self.join, self.fields
        batch = request.chains.count if request.chains.vectorized else None

        def draw(state: KernelState, arguments: list[jax.Array]) -> PyTree:
            postprocess = _postprocess(request, join(arguments), misconstrained)
            drawn = fields.draw(state, postprocess, batch)
            if not request.in_float64:
                return drawn
            # In float32 the energies would show nothing of the chain.
            return {k: x if k.endswith("energy") else float64.narrowed(x) for k, x in drawn.items()}

        return request.chunking.cut(draw)

    def postprocess(self, call: Arguments) -> Callable[[Position], PyTree]:
        """From a position to its sites."""
        return self.request.chunking.wrapped(_postprocess(self.request, call, self.misconstrained))

    def position(self, state: KernelState) -> Position:
        """The position of the first chain in a lane's state."""
        position = self.fields.position(self.request.chains.of_chain(state))
        if self.request.chains.vectorized:
            return jax.tree.map(lambda leaf: leaf[0], position)
        return position

    def conform(self, state: KernelState) -> KernelState:
        """`state` as a step leaves it: a weakly typed leaf, like a Python 0, may take a dtype."""

        def cast(leaf: Any, after: Any) -> jax.Array:
            is_array = isinstance(leaf, jax.Array) and leaf.dtype == after.dtype
            stays = is_array and (after.weak_type or not jax.typeof(leaf).weak_type)
            return leaf if stays else jnp.asarray(leaf, after.dtype)

        leaves, structure = jax.tree.flatten(state)
        pairs = zip(leaves, self._stepped.leaf_shapes, strict=True)
        return jax.tree.unflatten(structure, [cast(*pair) for pair in pairs])

    def first(self, lane: int) -> KernelState:
        """A lane's first state."""
        if not lane and not self.warming.steps:
            return self.state
        release_freed_memory()
        state = first_state(self._starting, lane, self._init).state
        return state if self.warming.steps else self.conform(without_buffers(state))

    def restore(self, commit: Commit) -> KernelState:
        """A lane's state, as it was committed."""
        return restore_state(self.warming.template(self.state, commit.notes["step"]), commit)

    @functools.cached_property
    def census(self) -> JaxprStats:
        return JaxprStats(self.step.jaxpr, self.draw.jaxpr)

    @functools.cached_property
    def state_bytes(self) -> int:
        """The size of one lane's state, at its largest."""
        return tree_bytes(self.warming.template(self.state))

    @property
    def data_bytes(self) -> int:
        """The copy of the data that the device holds while sampling."""
        return made_bytes(self.large_constants) + self.copied_argument_bytes

    @property
    def copied_argument_bytes(self) -> int:
        """The traced arguments that were not JAX arrays. They are on the device already."""
        if not self.arguments:
            return 0
        given = [x for x in jax.tree.leaves(self.request.call) if isinstance(x, jax.Array)]
        return tree_bytes(self.arguments) - tree_bytes(given) + made_bytes(given)

    def output(self, job: Job, by_workers: bool = False, most_draws: int | None = None) -> Output:
        """What the job is to write, in blocks of `most_draws` if a client has chosen that."""
        request, block_size = self.request, most_draws or self.request.block_size
        if block_size is None and request.callback is not None:
            draws = max(request.schedule.num_draws, request.later_draws)
            block_size = max(draws // _CALLBACKS_PER_RUN, _LEAST_DRAWS_PER_CALLBACK)
        if is_accelerator(self.device) and not by_workers:
            draw = max(self.selection.schema.nbytes * request.chains.width, 1)
            most = max(buffer_bytes(self.device) // draw, 1)
            block_size = min(block_size or most, most)
        position = self.fields.position(self.state)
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
            latents=list(position) if can_recompute and isinstance(position, dict) else None,
        )

    def rows(self, output: Output, block_size: int) -> int:
        """The room in the compiled function's block."""
        if not self.request.later_draws:
            return block_size
        later = dataclasses.replace(output, num_draws=self.request.later_draws)
        return max(block_size, later.placement.block_size)

    def compile(self, rows: int) -> Advance:
        """The advance, with room for `rows` draws. It makes no block and no copy of the data."""
        if _upstream.runs_eagerly():
            return self._build(rows)
        warming = self._warming_key

        def serves(had: Advance) -> bool:
            return had.rows >= rows and (warming is None or warming == had.warming_key)

        return self._cache.get(self._key, lambda: self._build(rows, warming), serves)

    @functools.cached_property
    def inputs(self) -> list[jax.Array]:
        """What the advance takes beside the state, on the device."""
        return [*self.arguments, *map(jaxpr.on_device, self.large_constants)]

    def ready(self, rows: int, watch: Stopwatch) -> Advance:
        """The advance, compiled and called once. Make the lanes' states first.

        `init` holds a passing copy of the data, the compiler its own scratch, and `inputs` a
        lasting copy. In this order, no two of them are held at once.
        """
        self._init = None
        release_freed_memory()
        watch.end_setup(self.state)
        with watch.measuring("compiling"):
            advance = self.compile(rows)
        release_freed_memory()
        self.inputs = inputs = advance.placed(self.inputs)
        watch.end_setup(self.state)
        with watch.measuring("compiling"):
            advance.warm_up(self.state, inputs)
        return advance

    def threads(self, output: Output, temporary_bytes: int) -> tuple[int, str | None]:
        """How many lanes run at once, and why if that is one where the cores would allow more."""
        most = min(self.request.chains.num_lanes, usable_cores())
        arrays = jax.tree.leaves((self.state, self.arguments))
        is_spread = any(len(x.devices()) > 1 for x in arrays if not isinstance(x, jax.core.Tracer))
        if self.request.method != "parallel" or most == 1:
            return 1, None
        # Threads share the cores of one CPU device.
        if is_accelerator(self.device):
            return 1, 'they share one accelerator (chain_method="vectorized" steps them together)'
        if is_spread:
            return 1, "their data is spread over several devices"
        if _upstream.runs_eagerly():
            return 1, "compilation is turned off"
        if why := why_not_in_threads(self.census):
            return 1, why
        limits = {
            "the free memory holds only one chain's step": available_memory()
            // max(4 * temporary_bytes, 1),
            "memory_budget holds only one chain's blocks": 1 + output.placement.spare_blocks,
        }
        reason = min(limits, key=limits.__getitem__)
        return (min(most, limits[reason]), None) if limits[reason] > 1 else (1, reason)

    def _find_misconstrained(self, has_computed_support: bool) -> list[str]:
        request, is_warm = self.request, self.request.warm_state is not None
        is_stocks = request.postprocess_fn is None and constrains_as_stock(request.kernel)
        if request.model is None or not is_stocks or not (has_computed_support or is_warm):
            return []
        stock, position = request.kernel.postprocess_fn(*request.call), self.position(self.state)
        if not isinstance(position, dict):
            return []
        return supports.misconstrained_sites(stock, request.model, request.call, position, is_warm)

    @functools.cached_property
    def _key(self) -> Hashable:
        """Equal for two programs that compile alike. Small constants are compiled in."""

        def constant_key(value: Any) -> Hashable:
            place = jaxpr.place_among(self.large_constants, value)
            return ByValue(value) if place is None else place, getattr(value, "sharding", None)

        traces = [(program_key(x), *map(constant_key, x.constants)) for x in (self.step, self.draw)]
        request, placed = self.request, [getattr(x, "sharding", None) for x in self.arguments]
        loop = request.chains, request.schedule.thinning, self.selection.kept, self._common
        return *traces, *placed, jax.tree.structure(self.state), loop, self.device

    @functools.cached_property
    def _warming_key(self) -> Hashable:
        """The same for the step with warmup's buffers. It has the constants of the other."""
        if not self.warming.steps:
            return None
        one = jax.eval_shape(self.request.chains.of_chain, self.warming.template(self.state))
        return program_key(Traced.of(self._step, one, self.arguments))

    def _build(self, rows: int, warming_key: Hashable = None) -> Advance:
        step, draw, selection = self._lifted(self._step), self._lifted(self._draw), self.selection
        shapes = [
            x if isinstance(x, jax.Array) else jax.ShapeDtypeStruct(x.shape, x.dtype)
            for x in self.large_constants
        ]
        return Advance(
            step=step,
            draw=lambda state, inputs: selection.pick(draw(without_buffers(state), inputs)),
            schema=selection.schema,
            chains=self.request.chains,
            thinning=self.request.schedule.thinning,
            common=self._staying_common(),
            rows=rows,
            states=[self.warming.template(self.state)] * bool(self.warming.steps) + [self.state],
            warming_key=warming_key,
            inputs=[*self.arguments, *shapes],
        )

    def _lifted(self, function: OfState) -> OfState:
        """The function, with the large constants after its arguments. JAX has its trace cached."""
        large, count = self.large_constants, len(self.arguments)
        if not large:
            return jax.jit(function)

        def lifted(state: KernelState, inputs: list[jax.Array]) -> PyTree:
            # It is traced where it is called, as a trace from outside `pmap` has another mesh.
            traced = Traced.of(function, state, inputs[:count])
            return jaxpr.lifted(traced, large, inputs[count:])(state, inputs[:count])

        return lifted

    def _staying_common(self) -> set[int]:
        """The leaves that are the same in every chain at every step, such as the step number."""
        common, leaves = set(self._common), range(len(self.step.leaf_shapes))
        needs = {leaf: self.step.only([leaf]).used for leaf in common}
        while lost := {k for k in common if any(needs[k][i] and i not in common for i in leaves)}:
            common -= lost
        return common


def _postprocess(
    request: Request, call: Arguments, misconstrained: list[str]
) -> Callable[[Any], PyTree]:
    stock = request.postprocess_fn or request.kernel.postprocess_fn(*call)
    if not misconstrained or request.model is None:
        return stock
    return supports.corrected(stock, request.model, call, misconstrained)  # type: ignore[arg-type]

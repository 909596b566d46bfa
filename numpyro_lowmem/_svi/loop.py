"""The compiled loop of `run` and `fit`: many steps to a call, with the state updated in place."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from numpyro.infer import SVI
from numpyro.infer.svi import SVIState

from .._lowrank.tiled_update import FactorShape, call_tiled
from .._memory.estimate import MemoryAdvisor, compiling_step
from .._runtime.budget import available_memory, checks_memory, release_freed_memory
from .._runtime.devices import device_of, is_accelerator, match_shardings, move_to
from .._runtime.forecast import DoesNotFit, temporary_bytes, tree_bytes
from .._runtime.options import MiB
from .._runtime.timing import Pace, Stopwatch
from .._runtime.types import Array, Device, Params, PyTree, Shape
from .._tracing.compile import ProgramCache, compile_for, program_key, shapes_on
from .._tracing.jaxpr import Constant, JaxprStats, Traced
from .._tracing.liveness import footprint
from .initial_state import PendingState, copy_tree
from .low_rank_guide import factor_name

Update = Callable[[SVIState, PyTree], tuple[SVIState, jax.Array]]
"""Takes one step on one batch, and returns the new state and the loss."""

MAX_STEPS_PER_CALL = 4096
# A smaller low-rank factor is not tiled, but left to XLA.
_MIN_TILED_BYTES = 8 * MiB
_FREEING_SECONDS = 0.01
_NEVER = np.iinfo(np.int32).max


class StateStructureError(ValueError):
    """A step returns a state with other fields than it was given, which no loop can carry."""


class Carry(NamedTuple):
    """The state of the loop, which is also a fit's checkpoint."""

    state: SVIState
    best: PyTree
    """The optimiser's params at the lowest smoothed loss, or `None` if they are not kept."""
    step: jax.Array
    smoothed: jax.Array
    """The exponential moving average of the losses."""
    lowest: jax.Array
    """The lowest smoothed loss so far, which was reached at `best_step`."""
    best_step: jax.Array


_LoopState = tuple[Carry, jax.Array, jax.Array]
"""The carry, the loss or the losses, and whether the latest step was accepted."""


@dataclasses.dataclass(frozen=True)
class LossRules:
    """How losses are smoothed, and when they end a fit. The fields' names are fingerprint labels.

    The rules are applied inside the loop, so timing never changes a result.
    """

    keep_best: bool = False
    smoothing: int = 1
    patience: int | None = None
    guarded: bool = True
    """Whether a step that is not finite is refused, and ends the call."""


class FitLoop:
    """The compiled loop of a fit, and the carry that it has reached.

    The carry is donated to every call, so nothing of the user's may be in it.
    """

    def __init__(
        self,
        *,
        svi: SVI,
        update: Update,
        first: PendingState,
        stack: PyTree = None,
        rules: LossRules,
        device: Device | None,
        watch: Stopwatch,
        cache: ProgramCache[Compiled],
        advisor: MemoryAdvisor,
    ) -> None:
        """Trace a step. `stack` has the shapes of the batches that one call is given."""
        self.rules, self.watch = rules, watch
        self.factor_shape = tiled_factor_shape(svi.guide, first.params)
        self._cache, self._stack, self._advisor = cache, stack, advisor
        self.pace = Pace()
        self._carry: Carry | None = None
        self._compiled: Compiled | None = None

        def params_of(state: SVIState) -> Params:
            return svi.optim.get_params(state.optim_state)

        def first_carry(state: SVIState) -> Carry:
            best = copy_tree(params_of(state)) if rules.keep_best else None
            wide = jnp.result_type(float)
            counters = (np.int32(0), np.zeros((), wide), np.full((), np.inf, wide), np.int32(0))
            return Carry(state, best, *map(jnp.array, counters))

        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), stack)
        step = _step_function(update, params_of, rules, self.factor_shape)
        self.shapes: Carry = jax.eval_shape(first_carry, first.shapes)
        self.step_traced = Traced.of(step, self.shapes, batch, np.True_)
        if _dtypes(self.step_traced.shapes[0]) != _dtypes(self.shapes):
            # A weakly typed leaf takes on the dtype that the step gives it, as in `lax.scan`.
            self.shapes = self.step_traced.shapes[0]
            self.step_traced = Traced.of(step, self.shapes, batch, np.True_)
        self.device = device or device_of(self.step_traced.constants)
        """The chosen device, or else that of the data which the model closes over."""
        self._unallocated_bytes = max(tree_bytes(self.shapes) - tree_bytes(first.params), 0)
        self._first_carry: Callable[[], Carry] | None = lambda: first_carry(first.make())

    @functools.cached_property
    def _constants(self) -> list[jax.Array]:
        return jax.device_put(self.step_traced.constants, self.device)

    @functools.cached_property
    def _constant_examples(self) -> list[Constant]:
        """The constants to compile for. Data in NumPy is copied only when a step is taken."""
        return move_to(self.step_traced.constants, self.device)

    @property
    def loss(self) -> Shape:
        """The shape and the dtype of one step's loss."""
        return self.step_traced.shapes[1]

    @property
    def size(self) -> int:
        """The number of operations in a step."""
        return JaxprStats(self.step_traced.jaxpr).size

    @property
    def carry(self) -> Carry:
        """The current carry. The first is allocated when it is first read."""
        if self._first_carry is not None:
            self.carry = jax.tree.map(
                lambda x, to: x if x.dtype == to.dtype else x.astype(to.dtype),
                self._first_carry(),
                self.shapes,
            )
        assert self._carry is not None
        return self._carry

    @carry.setter
    def carry(self, carry: Carry) -> None:
        self._carry, self._first_carry = carry, None

    @property
    def step(self) -> int:
        return 0 if self._carry is None else int(self._carry.step)

    @property
    def is_out_of_patience(self) -> bool:
        return bool(_out_of_patience(jax.device_get(self.carry[2:]), self.rules))

    def advance(
        self, stop: int, stack: PyTree, first: int, guard: bool
    ) -> tuple[np.ndarray, np.floating | None]:
        """Take some steps towards step `stop`. `stack` holds the batches from step `first` on.

        Returns the new losses, and the loss of the step that the guard refused, if there was one.
        """
        if self._compiled is None:
            self._prepare(stack)
        start = self.step
        stop = min(stop, start + self.pace.steps, start + MAX_STEPS_PER_CALL)
        began = time.perf_counter()
        losses, is_good = self._call(stop, stack, first, guard)
        taken = self.step - start
        seconds = time.perf_counter() - began
        self.pace.update_limits(max(taken, 1), seconds)
        self.watch.add("sampling", seconds)
        self.watch.count(taken, taken)
        return losses[:taken], None if is_good else losses[taken]

    def _call(self, stop: int, stack: PyTree, first: int, guard: bool) -> tuple[np.ndarray, bool]:
        counters = np.array([stop, first, guard], np.int32)
        assert self._compiled is not None
        carry = match_shardings(self.carry, self._compiled.input_shardings[0][0])
        self.carry, losses, is_good = self._compiled(carry, self._constants, stack, counters)
        result = np.array(losses), bool(is_good)
        if self.factor_shape is not None:
            # XLA frees a call's temporaries just after it returns, and the next would hold both.
            time.sleep(_FREEING_SECONDS)
            release_freed_memory()
        return result

    def _prepare(self, stack: PyTree) -> None:
        """Compile the loop, allocate the carry, and measure the overhead of a call."""
        self.watch.end_setup(())
        with self.watch.measuring("compiling"):
            self._compiled = self.compile()
        self._check_temporaries(temporary_bytes(self._compiled))
        self.watch.end_setup(jax.block_until_ready(self.carry))
        with self.watch.measuring("compiling"):
            self.pace.measure_overhead(lambda: self._call(0, stack, 0, False))

    def check_memory(self) -> None:
        """Raise if a step cannot fit. Compile early only where a rough bound leaves a doubt."""
        if self._unmet_bytes(JaxprStats(self.step_traced.jaxpr).intermediate_bytes):
            with self.watch.measuring("compiling"):
                compiled = self.compile()
            self._check_temporaries(temporary_bytes(compiled))

    def _check_temporaries(self, temporary: int) -> None:
        if needed := self._unmet_bytes(temporary):
            remedy = self.remedy(needed, available_memory())
            raise DoesNotFit.for_device(needed, self.device, remedy)

    def _unmet_bytes(self, temporary: int) -> int:
        """Return the bytes that the first step allocates if the host lacks them, and else 0."""
        if is_accelerator(self.device) or not checks_memory():  # an accelerator raises for itself
            return 0
        unallocated = 0 if self._carry is not None else self._unallocated_bytes
        needed = unallocated + temporary + self.step_traced.host_bytes
        return needed if needed > max(available_memory(), MiB) else 0

    def remedy(self, needed: int, room: int) -> str:
        """Return advice on shrinking a step that needs `needed` bytes where `room` are free."""
        largest = footprint([self.step_traced.jaxpr]).largest
        return self._advisor.advise_on_step(largest, needed, room, tree_bytes(self.shapes))

    def compile(self) -> Compiled:
        """Compile the loop, without allocating a state."""
        placed = tuple(getattr(leaf, "sharding", None) for leaf in self._constant_examples)
        shapes, structure = jax.tree.flatten((self.shapes, self._stack))
        inputs = (*shapes, structure, *placed, self.device)
        key = program_key(self.step_traced), self.rules, self.factor_shape, inputs
        jaxpr, state_bytes = self.step_traced.jaxpr, tree_bytes(self.shapes)
        with compiling_step(jaxpr, self._advisor, self.device, state_bytes):
            compiled = self._cache.get(key, self._build)
        release_freed_memory()
        return compiled

    def _build(self) -> Compiled:
        bare, rules, loss = self.step_traced.without_constants(), self.rules, self.loss
        factor_shape = self.factor_shape

        def svi_steps(
            carry: Carry, constants: list[Constant], stack: PyTree, counters: jax.Array
        ) -> _LoopState:
            stop, first, guard = counters
            step, start = bare.with_constants(constants), carry.step

            def unfinished(loop: _LoopState) -> Array:
                carry, _, is_good = loop
                return is_good & (carry.step < stop) & ~_out_of_patience(carry[2:], rules)

            def take_step(loop: _LoopState) -> _LoopState:
                carry, losses, _ = loop
                batch = jax.tree.map(lambda rows: rows[carry.step - first], stack)
                after, value, is_good = call_tiled(step, factor_shape, carry, batch, guard > 0)
                return after, losses.at[carry.step - start].set(value), is_good

            losses = jnp.zeros((MAX_STEPS_PER_CALL, *loss.shape), loss.dtype)
            return jax.lax.while_loop(unfinished, take_step, (carry, losses, jnp.bool_(True)))

        shapes, counters = shapes_on(self.device, self.shapes), np.zeros(3, np.int32)
        return compile_for(
            svi_steps, shapes, self._constant_examples, self._stack, counters, donate=0
        )


def tiled_factor_shape(guide: object, params: Params) -> FactorShape:
    """Return the shape of the guide's low-rank factor, or `None` if none is worth tiling."""
    name = factor_name(guide)
    if name is None or not isinstance(params, dict) or (factor := params.get(name)) is None:
        return None
    dim, rank = factor.shape
    if dim <= rank or factor.size * factor.dtype.itemsize < _MIN_TILED_BYTES:
        return None
    is_sharded = isinstance(factor, jax.Array) and len(factor.devices()) > 1
    return None if is_sharded else (dim, rank)


def _step_function(
    update: Update,
    params_of: Callable[[SVIState], PyTree],
    rules: LossRules,
    factor_shape: FactorShape,
) -> Callable[[Carry, PyTree, jax.Array], _LoopState]:
    # Release 0.1.0 recognised a fit by the operations of this function, so its stores are refused
    # if they change.
    def step(carry: Carry, batch: PyTree, guard: jax.Array) -> _LoopState:
        state, loss = update(carry.state, batch)
        if len({jax.tree.structure(state), jax.tree.structure(carry.state)}) > 1:
            raise StateStructureError(
                "A step changes the fields of the state, as when an ELBO with several particles "
                "drops the model's mutable sites. Use one particle, or `run`."
            )
        is_finite, is_good = jnp.isfinite(loss), jnp.bool_(True)
        count = carry.step + 1
        # The plain mean at first, so that the start carries no more weight than any other step.
        weight = 1 / jnp.minimum(count, rules.smoothing).astype(carry.smoothed.dtype)
        smoothed = jnp.where(
            is_finite, carry.smoothed + weight * (loss - carry.smoothed), carry.smoothed
        )
        is_best = is_finite & (count >= rules.smoothing) & (smoothed < carry.lowest)
        # The loss belongs to the params before the update.
        best = carry.best and _tree_where(is_best, params_of(carry.state), carry.best)
        lowest, best_step = _tree_where(
            is_best, (smoothed, carry.step), (carry.lowest, carry.best_step)
        )
        after = Carry(state, best, count, smoothed, lowest, best_step)
        if rules.guarded:
            # A factor's gradient is finite if the loc's is, and looking would take another pass.
            pairs = zip(*(jax.tree.leaves(params_of(s)) for s in (state, carry.state)), strict=True)
            for new, old in (pair for pair in pairs if pair[0].shape != factor_shape):
                is_finite &= (jnp.isfinite(new) | ~jnp.isfinite(old)).all()
            is_good = is_finite | ~guard
            after = _tree_where(is_good, after, carry)
        return after, loss, is_good

    return step


def _out_of_patience(counters: Sequence[Array], rules: LossRules) -> Array:
    step, _, _, best_step = counters
    patience = _NEVER if rules.patience is None else rules.patience
    return (step - best_step > patience) & (step - rules.smoothing > patience)


def _tree_where(condition: jax.Array, chosen: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def _dtypes(tree: PyTree) -> list[np.dtype]:
    return [leaf.dtype for leaf in jax.tree.leaves(tree)]

"""The compiled loop of `run` and `fit`: many steps to a call, with the state updated in place."""

import copy
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from numpyro.infer import SVI
from numpyro.infer.svi import SVIState

from .._chunked.chunking import Chunking
from .._lowrank.optim import holding_factors
from .._lowrank.tiled_update import RowTiler
from .._memory.estimate import MemoryAdvisor, compiling_step
from .._runtime.budget import available_memory, checks_memory, release_freed_memory
from .._runtime.devices import device_of, is_accelerator, move_to, placed_as
from .._runtime.forecast import DoesNotFit, temporary_bytes, tree_bytes
from .._runtime.options import MiB
from .._runtime.timing import Pace, Stopwatch
from .._runtime.types import Arguments, Device, PRNGKey, PyTree, Shape
from .._tracing.compile import ProgramCache, compile_for, program_key, shapes_on
from .._tracing.eager import passing_loops
from .._tracing.jaxpr import JaxprStats, Traced
from .._tracing.liveness import footprint
from .guide_supports import with_guides_mended
from .low_rank_guide import AutoLowRank, is_fresh_factor

_PROBE_SHAPE = (1009, 7)


class _NoOptimiser:
    """Lets stock's `init` find the params, and stops it there."""

    def init(self, params: Any) -> Any:
        return params


@dataclasses.dataclass(frozen=True)
class PendingState:
    """A state that is made when it is needed: after compiling, which takes memory of its own."""

    params: PyTree
    """As the optimiser holds them."""
    mutable_state: PyTree
    shapes: SVIState
    make: Callable[[], SVIState]
    """Returns a state that shares no memory with anything else. Call it once."""

    @classmethod
    def copying(cls, svi: SVI, state: SVIState) -> "PendingState":
        params = svi.optim.get_params(state.optim_state)
        return cls(
            params, state.mutable_state, jax.eval_shape(lambda: state), lambda: owned_copy(state)
        )


def stock_init(svi: SVI, rng_key: PRNGKey, init_params: PyTree, call: Arguments) -> SVIState:
    """Stock's `init`, with guides that follow their supports. It notes those in `svi`."""
    chunking = getattr(svi, "_chunking", None) or Chunking()
    whole = Arguments(call.args, call.kwargs | svi.static_kwargs)

    def init() -> SVIState:
        return SVI.init(svi, rng_key, *call.args, init_params=init_params, **call.kwargs)

    state, svi._supports = with_guides_mended(
        lambda: chunking.first_call(init, svi.model, whole, svi), svi.model, whole
    )
    return state


def first_state(svi: SVI, rng_key: PRNGKey, init_params: PyTree, call: Arguments) -> PendingState:
    """Stock's first state. It sets `svi.constrain_fn`, as stock's `init` does."""
    finder = copy.copy(svi)
    finder.optim = _NoOptimiser()
    with holding_factors(factors_held(svi)), passing_loops():
        found = stock_init(finder, rng_key, init_params, call)
    svi.constrain_fn, svi._supports = finder.constrain_fn, finder._supports
    # Initial values belong to the user or to the guide, and a loop would overwrite them.
    params = jax.tree.map(lambda x: x if is_fresh_factor(x) else jnp.copy(x), found.optim_state)
    rest = owned_copy(found._replace(optim_state=None))
    jax.block_until_ready((params, rest))  # they may be made from a buffer that the caller refills

    def make() -> SVIState:
        release_freed_memory()
        seen: set[int] = set()

        def distinct(leaf: Any) -> Any:
            """Some optimisers put one array in their state twice."""
            leaf = jnp.copy(leaf) if id(leaf) in seen or not isinstance(leaf, jax.Array) else leaf
            seen.add(id(leaf))
            return leaf

        return rest._replace(optim_state=jax.tree.map(distinct, svi.optim.init(params)))

    shapes = jax.eval_shape(
        lambda params: rest._replace(optim_state=svi.optim.init(params)), params
    )
    return PendingState(params, rest.mutable_state, shapes, make)


def owned_copy(state: PyTree) -> PyTree:
    """A copy that a compiled loop may overwrite."""
    return jax.tree.map(jnp.copy, state)


def factors_held(svi: SVI) -> int:
    """How many arrays of a low-rank factor's size the optimiser holds, the factor included."""
    name = f"{getattr(svi.guide, 'prefix', 'auto')}_cov_factor"
    try:
        state = jax.eval_shape(
            svi.optim.init, {name: jax.ShapeDtypeStruct(_PROBE_SHAPE, "float32")}
        )
    except (KeyError, TypeError, ValueError):  # it was built for one tree of params
        return 3
    return max(sum(leaf.shape == _PROBE_SHAPE for leaf in jax.tree.leaves(state)), 1)


# A smaller factor is left to XLA.
TILED_BYTES = 8 * MiB

FactorShape = tuple[int, ...] | None
"""The shape of a factor whose rows are to be tiled, or `None` if there is none."""


def factor_shape(guide: object, params: PyTree) -> FactorShape:
    """The shape of the guide's low-rank factor, if it is worth tiling."""
    if not isinstance(guide, AutoLowRank) or not isinstance(params, dict):
        return None
    factor = params.get(f"{guide.prefix}_cov_factor")
    if (
        factor is None
        or factor.shape[0] <= factor.shape[1]
        or factor.size * factor.dtype.itemsize < TILED_BYTES
    ):
        return None
    is_sharded = isinstance(factor, jax.Array) and len(factor.devices()) > 1
    return None if is_sharded else tuple(factor.shape)


def call_tiled(step: Traced, shape: FactorShape, state: PyTree, *rest: PyTree) -> PyTree:
    """`step(state, *rest)`, for a step whose results begin with the new state."""
    if shape is None:
        return step(state, *rest)
    results = RowTiler(shape).evaluate(
        step.jaxpr, step.operands(state, *rest), jax.tree.leaves(state)
    )
    return jax.tree.unflatten(step.structure, results)


Update = Callable[[SVIState, PyTree], tuple[SVIState, jax.Array]]
"""Takes one step on one batch, and returns the new state and the loss."""

MOST_STEPS_PER_CALL = 4096
_FREEING_SECONDS = 0.01
_NEVER = np.iinfo(np.int32).max


class StateChanges(ValueError):
    """A step returns a state with other fields than it was given, which no loop can carry."""


class Carry(NamedTuple):
    """Everything that a fit needs in order to go on."""

    state: SVIState
    best: PyTree
    """The optimiser's params at the lowest smoothed loss, or `None` if they are not kept."""
    step: jax.Array
    smoothed: jax.Array
    lowest: jax.Array
    best_step: jax.Array


@dataclasses.dataclass(frozen=True)
class Rules:
    """How losses are judged. They are applied inside the loop, so timing never changes a result."""

    keep_best: bool = False
    smoothing: int = 1
    patience: int | None = None
    guarded: bool = True
    """Whether a step that is not finite is refused, and ends the call."""


class Loop:
    """The compiled loop of a fit, and the carry that it has reached.

    The carry is donated to every call, so nothing of the user's may be in it.
    """

    def __init__(
        self,
        *,
        update: Update,
        params_of: Callable[[SVIState], PyTree],
        first: PendingState,
        stack: PyTree = None,
        rules: Rules,
        factor_shape: FactorShape,
        device: Device | None,
        watch: Stopwatch,
        cache: ProgramCache[Compiled],
        advisor: MemoryAdvisor,
    ) -> None:
        """`stack` has the shapes of the batches that one call is given."""
        self.rules, self.factor_shape, self.watch = rules, factor_shape, watch
        self._cache, self._stack, self._advisor = cache, stack, advisor
        self.pace = Pace()
        self._carry: Carry | None = None
        self._compiled: Compiled | None = None

        def first_carry(state: SVIState) -> Carry:
            best = owned_copy(params_of(state)) if rules.keep_best else None
            wide = jnp.result_type(float)
            counters = (np.int32(0), np.zeros((), wide), np.full((), np.inf, wide), np.int32(0))
            return Carry(state, best, *map(jnp.array, counters))

        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), stack)
        step = _step_function(update, params_of, rules, factor_shape)
        self.shapes: Carry = jax.eval_shape(first_carry, first.shapes)
        self.step_traced = Traced.of(step, self.shapes, batch, np.True_)
        if _kinds(self.step_traced.shapes[0]) != _kinds(self.shapes):
            # A weakly typed leaf takes on the dtype that the step gives it, as in `lax.scan`.
            self.shapes = self.step_traced.shapes[0]
            self.step_traced = Traced.of(step, self.shapes, batch, np.True_)
        self.device = device or device_of(self.step_traced.constants)
        """The chosen one, or else that of the data which the model closes over."""
        self._unmade_bytes = max(tree_bytes(self.shapes) - tree_bytes(first.params), 0)
        self._first_carry: Callable[[], Carry] | None = lambda: first_carry(first.make())

    @functools.cached_property
    def _constants(self) -> list[jax.Array]:
        return jax.device_put(self.step_traced.constants, self.device)

    @functools.cached_property
    def _constant_examples(self) -> list[Any]:
        """What to compile for. Data that is in NumPy is copied only when a step is taken."""
        return move_to(self.step_traced.constants, self.device)

    @property
    def loss(self) -> Shape:
        """The shape and the dtype of one step's loss."""
        return self.step_traced.shapes[1]

    @property
    def size(self) -> int:
        """The operations in a step."""
        return JaxprStats(self.step_traced.jaxpr).size

    @property
    def carry(self) -> Carry:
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

    def advance(self, stop: int, stack: PyTree, first: int, guard: bool) -> tuple[np.ndarray, Any]:
        """Go towards step `stop`, with the batches from step `first` in `stack`.

        Returns the new losses, and the loss of a step that was refused, if one was.
        """
        if self._compiled is None:
            self._get_ready(stack)
        start = self.step
        stop = min(stop, start + self.pace.steps, start + MOST_STEPS_PER_CALL)
        began = time.perf_counter()
        losses, is_good = self._call(stop, stack, first, guard)
        taken = self.step - start
        seconds = time.perf_counter() - began
        self.pace.learn(max(taken, 1), seconds)
        self.watch.add("sampling", seconds)
        self.watch.count(taken, taken)
        return losses[:taken], None if is_good else losses[taken]

    def _call(self, stop: int, stack: PyTree, first: int, guard: bool) -> tuple[np.ndarray, bool]:
        counters = np.array([stop, first, guard], np.int32)
        assert self._compiled is not None
        carry = placed_as(self.carry, self._compiled.input_shardings[0][0])
        self.carry, losses, is_good = self._compiled(carry, self._constants, stack, counters)
        result = np.array(losses), bool(is_good)
        if self.factor_shape is not None:
            # XLA frees a call's temporaries just after it returns, and the next would hold both.
            time.sleep(_FREEING_SECONDS)
            release_freed_memory()
        return result

    def _get_ready(self, stack: PyTree) -> None:
        self.watch.end_setup(())
        with self.watch.measuring("compiling"):
            self._compiled = self.compile()
        self._require_room(temporary_bytes(self._compiled))
        self.watch.end_setup(jax.block_until_ready(self.carry))
        with self.watch.measuring("compiling"):
            self.pace.measure_overhead(lambda: self._call(0, stack, 0, False))

    def refuse_if_hopeless(self) -> None:
        """Raise if a step cannot fit. It compiles early only where a rough bound leaves a doubt."""
        if self._needed_bytes(JaxprStats(self.step_traced.jaxpr).intermediate_bytes):
            with self.watch.measuring("compiling"):
                compiled = self.compile()
            self._require_room(temporary_bytes(compiled))

    def _require_room(self, temporary: int) -> None:
        if needed := self._needed_bytes(temporary):
            remedy = self.remedy(needed, available_memory())
            raise DoesNotFit.needing(needed, self.device, remedy)

    def _needed_bytes(self, temporary: int) -> int:
        """Return what the first step adds if the host lacks that much, and else 0."""
        if is_accelerator(self.device) or not checks_memory():  # an accelerator raises for itself
            return 0
        unmade = 0 if self._carry is not None else self._unmade_bytes
        needed = unmade + temporary + self.step_traced.host_bytes
        return needed if needed > max(available_memory(), MiB) else 0

    def remedy(self, needed: int, room: int) -> str:
        """What would shrink a step that has `needed` bytes in `room`."""
        largest = footprint([self.step_traced.jaxpr]).largest
        return self._advisor.of_step(largest, needed, room, tree_bytes(self.shapes))

    def compile(self) -> Compiled:
        """The loop, compiled. That needs no state."""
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

        def svi_steps(carry: Carry, constants: Any, stack: Any, counters: Any) -> Any:
            stop, first, guard = counters
            step, start = bare.with_constants(constants), carry.step

            def unfinished(loop: Any) -> Any:
                carry, _, is_good = loop
                return is_good & (carry.step < stop) & ~_out_of_patience(carry[2:], rules)

            def one(loop: Any) -> Any:
                carry, losses, _ = loop
                batch = jax.tree.map(lambda rows: rows[carry.step - first], stack)
                after, value, is_good = call_tiled(step, factor_shape, carry, batch, guard > 0)
                return after, losses.at[carry.step - start].set(value), is_good

            losses = jnp.zeros((MOST_STEPS_PER_CALL, *loss.shape), loss.dtype)
            return jax.lax.while_loop(unfinished, one, (carry, losses, jnp.bool_(True)))

        shapes, counters = shapes_on(self.device, self.shapes), np.zeros(3, np.int32)
        return compile_for(
            svi_steps, shapes, self._constant_examples, self._stack, counters, donate=0
        )


def _step_function(
    update: Update, params_of: Callable[[SVIState], PyTree], rules: Rules, factor_shape: FactorShape
) -> Callable[..., Any]:
    # Release 0.1.0 recognised a fit by the operations of this function, so its stores are refused
    # if they change.
    def step(carry: Carry, batch: Any, guard: Any) -> tuple[Carry, Any, Any]:
        state, loss = update(carry.state, batch)
        if len({jax.tree.structure(state), jax.tree.structure(carry.state)}) > 1:
            raise StateChanges(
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
        best = carry.best and _where(is_best, params_of(carry.state), carry.best)
        lowest, best_step = _where(is_best, (smoothed, carry.step), (carry.lowest, carry.best_step))
        after = Carry(state, best, count, smoothed, lowest, best_step)
        if rules.guarded:
            # A factor's gradient is finite if the loc's is, and looking would take another pass.
            pairs = zip(*(jax.tree.leaves(params_of(s)) for s in (state, carry.state)), strict=True)
            for new, old in (pair for pair in pairs if pair[0].shape != factor_shape):
                is_finite &= (jnp.isfinite(new) | ~jnp.isfinite(old)).all()
            is_good = is_finite | ~guard
            after = _where(is_good, after, carry)
        return after, loss, is_good

    return step


def _out_of_patience(counters: Any, rules: Rules) -> Any:
    step, _, _, best_step = counters
    patience = _NEVER if rules.patience is None else rules.patience
    return (step - best_step > patience) & (step - rules.smoothing > patience)


def _where(condition: Any, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def _kinds(tree: PyTree) -> list[Any]:
    return [leaf.dtype for leaf in jax.tree.leaves(tree)]

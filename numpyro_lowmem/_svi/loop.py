"""The compiled loop of `run` and `fit`: many steps to a call, with the state updated in place."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._runtime.budget import release_freed_memory, require_memory
from .._runtime.constants import copied_bytes
from .._runtime.devices import placed_as
from .._runtime.digest import ProgramSurvey
from .._runtime.forecast import device_room, temporary_bytes, tree_bytes
from .._runtime.pacing import Pace
from .._runtime.timing import Stopwatch
from .lifted import Lifted
from .state import Seed, owned_copy

MOST_STEPS_PER_CALL = 4096
_FREEING_SECONDS = 0.01
_NEVER = np.iinfo(np.int32).max


class StateChanges(ValueError):
    """A step returns a state with other fields than it was given, which no loop can carry."""


class Carry(NamedTuple):
    """Everything that a fit needs in order to go on."""

    state: Any
    best: Any
    """The optimiser's params at the lowest smoothed loss, or `None` if they are not kept."""
    step: Any
    smoothed: Any
    lowest: Any
    best_step: Any


@dataclasses.dataclass(frozen=True)
class Rules:
    """How losses are judged. They are applied inside the loop, so timing never changes a result."""

    keep_best: bool = False
    smoothing: int = 1
    patience: int | None = None
    guarded: bool = True
    """Whether a step that is not finite is refused, and ends the call."""


class Loop:
    """Owns its carry, which is donated to every call. Nothing of the user's may be in it."""

    def __init__(
        self,
        update: Callable[[Any, Any], tuple[Any, Any]],
        params_of: Callable[[Any], Any],
        seed: Seed,
        stack: Any,
        rules: Rules,
        factor_shape: Any,
        device: Any,
        watch: Stopwatch,
    ) -> None:
        """`update(state, batch)` takes one step. `stack` is an example of several batches."""
        self._rules, self._device = rules, device
        self.pace = Pace()
        self._carry: Carry | None = None
        self._compiled: Any = None

        def first_carry(state: Any) -> Carry:
            best = owned_copy(params_of(state)) if rules.keep_best else None
            wide = jnp.result_type(float)
            counters = (np.int32(0), np.zeros((), wide), np.full((), np.inf, wide), np.int32(0))
            return Carry(state, best, *map(jnp.array, counters))

        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), stack)
        step = _step_function(update, params_of, rules, factor_shape)
        self.shapes = jax.eval_shape(first_carry, seed.shapes)
        self.lifted = Lifted.of(step, self.shapes, batch, np.True_, factor_shape=factor_shape)
        if _kinds(self.lifted.shapes[0]) != _kinds(self.shapes):
            # A weakly typed leaf takes on the dtype that the step gives it, as in `lax.scan`.
            self.shapes = self.lifted.shapes[0]
            self.lifted = Lifted.of(step, self.shapes, batch, np.True_, factor_shape=factor_shape)
        self._unmade_bytes = max(tree_bytes(self.shapes) - tree_bytes(seed.params), 0)
        self._first_carry: Callable[[], Any] | None = lambda: first_carry(seed.make())
        self._constants = jax.device_put(self.lifted.constants, device)
        self.copied_bytes = copied_bytes(self.lifted.constants)
        self.watch = watch

    @property
    def size(self) -> int:
        """The operations in a step."""
        return ProgramSurvey(self.lifted.jaxpr).size

    @property
    def temporary_bytes(self) -> int:
        return temporary_bytes(self._compiled)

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
        return bool(_out_of_patience(jax.device_get(self.carry[2:]), self._rules))

    def advance(self, stop: int, stack: Any, first: int, guard: bool) -> tuple[np.ndarray, Any]:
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

    def _call(self, stop: int, stack: Any, first: int, guard: bool) -> tuple[np.ndarray, bool]:
        counters = np.array([stop, first, guard], np.int32)
        carry = placed_as(self.carry, self._shardings)
        self.carry, losses, is_good = self._compiled(carry, self._constants, stack, counters)
        result = np.array(losses), bool(is_good)
        if self.lifted.factor_shape is not None:
            # XLA frees a call's temporaries just after it returns, and the next would hold both.
            time.sleep(_FREEING_SECONDS)
            release_freed_memory()
        return result

    def _get_ready(self, stack: Any) -> None:
        self.watch.end_setup(())
        with self.watch.measuring("compiling"):
            self.compile(stack)
        if device_room(self._device) is None:  # an accelerator raises for itself
            unmade = 0 if self._carry is not None else self._unmade_bytes
            remedy = "`svi.forecast` shows what takes it. Use a smaller guide, or minibatches."
            require_memory(unmade + self.temporary_bytes, "A step of this fit", remedy)
        self.watch.end_setup(jax.block_until_ready(self.carry))
        with self.watch.measuring("compiling"):
            self.pace.measure_overhead(lambda: self._call(0, stack, 0, False))

    def compile(self, stack: Any) -> None:
        """It needs no state."""
        step, rules, loss = self.lifted.without_constants(), self._rules, self.lifted.shapes[1]

        def svi_steps(carry: Carry, constants: Any, stack: Any, counters: Any) -> Any:
            stop, first, guard = counters
            start = carry.step

            def unfinished(loop: Any) -> Any:
                carry, _, is_good = loop
                return is_good & (carry.step < stop) & ~_out_of_patience(carry[2:], rules)

            def one(loop: Any) -> Any:
                carry, losses, _ = loop
                batch = jax.tree.map(lambda rows: rows[carry.step - first], stack)
                after, value, is_good = step(constants, carry, batch, guard > 0)
                return after, losses.at[carry.step - start].set(value), is_good

            losses = jnp.zeros((MOST_STEPS_PER_CALL, *loss.shape), loss.dtype)
            return jax.lax.while_loop(unfinished, one, (carry, losses, jnp.bool_(True)))

        sharding = self._device and jax.device_put(0, self._device).sharding
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), self.shapes
        )
        jitted = jax.jit(svi_steps, donate_argnums=0, keep_unused=True)
        self._compiled = jitted.lower(
            shapes, self._constants, stack, np.zeros(3, np.int32)
        ).compile()
        self._shardings = self._compiled.input_shardings[0][0]
        release_freed_memory()


def _step_function(
    update: Callable[[Any, Any], tuple[Any, Any]],
    params_of: Callable[[Any], Any],
    rules: Rules,
    factor_shape: Any,
) -> Callable[..., Any]:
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


def _kinds(tree: Any) -> list[Any]:
    return [leaf.dtype for leaf in jax.tree.leaves(tree)]

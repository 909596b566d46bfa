"""The first states of chains, from one compiled function."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.infer import init_to_uniform
from numpyro.infer.util import ParamInfo, initialize_model
from numpyro.util import is_prng_key, while_loop

from .. import _upstream
from .._chunked.bad_rows import Faults, ParameterWatch, bad_row, described, naming_rows
from .._chunked.chunking import Chunking
from .._pickles import stable
from .._runtime.messages import listing
from .._runtime.types import Arguments, Model, PRNGKey, PyTree
from .._tracing.compile import ProgramCache, program_key
from .._tracing.jaxpr import Traced
from .._tracing.leaks import call_compiled
from .adaptation import SHORTEST_FOR_A_METRIC, AdaptState, Stage, Warmup, adapt, safe_step_size
from .metric import rank_for, unit_metric
from .trajectory import Leapfrog, Point, acceptance, transition

TreePotential = Callable[[PyTree], jax.Array]
"""The negative log density of unconstrained latents."""


@stable
class LowRankState(NamedTuple):
    """The fields mean what those of NumPyro's `HMCState` mean."""

    i: jax.Array
    z: PyTree
    z_grad: PyTree
    potential_energy: jax.Array
    energy: jax.Array
    num_steps: jax.Array
    accept_prob: jax.Array
    mean_accept_prob: jax.Array
    diverging: jax.Array
    adapt_state: AdaptState
    rng_key: PRNGKey
    num_warmup: jax.Array
    warmup: Warmup | None
    """`None` when there is no warmup, or once `LowMemMCMC` has finished it."""


def first_state(
    key: PRNGKey,
    step_key: PRNGKey,
    potential: TreePotential,
    start: ParamInfo,
    rank: int,
    num_warmup: int,
) -> LowRankState:
    """A chain that has not moved yet."""
    # A weak type would change in the first step, and a loop's state must keep its types.
    z, energy, z_grad = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), start)
    position, unravel = ravel_pytree(z)
    tuning = AdaptState(jnp.ones((), position.dtype), unit_metric(position, rank))
    if num_warmup < SHORTEST_FOR_A_METRIC:
        point = Point(position, energy, ravel_pytree(z_grad)[0])
        leapfrog = Leapfrog(lambda flat: potential(unravel(flat)), tuning.metric, tuning.step_size)
        tuning = tuning._replace(step_size=safe_step_size(step_key, point, leapfrog))
    zero = jnp.zeros((), jnp.result_type(energy, position))
    return LowRankState(
        i=jnp.int32(0),
        z=z,
        z_grad=z_grad,
        potential_energy=energy,
        energy=energy + zero,
        num_steps=jnp.int32(0),
        accept_prob=zero,
        mean_accept_prob=zero,
        diverging=jnp.array(False),
        adapt_state=tuning,
        rng_key=key,
        num_warmup=jnp.int32(num_warmup),
        warmup=Warmup.of(tuning, num_warmup) if num_warmup else None,
    )


def next_state(
    state: LowRankState, stage: Stage, potential: TreePotential, max_depth: int, target: float
) -> LowRankState:
    """One transition, and during warmup what is learnt from it."""
    (position, unravel), tuning, warmup = ravel_pytree(state.z), state.adapt_state, state.warmup
    start = Point(position, state.potential_energy, ravel_pytree(state.z_grad)[0])
    leapfrog = Leapfrog(lambda flat: potential(unravel(flat)), tuning.metric, tuning.step_size)
    key, momentum_key, leaf_key = jax.random.split(state.rng_key, 3)
    score = acceptance if warmup is None else functools.partial(stage.score, start)
    made = transition((momentum_key, leaf_key), start, leapfrog, max_depth, score)
    if warmup is not None:
        tuning, warmup = adapt(tuning, warmup, stage, start, made, target)
    accept_prob = made.effort.acceptance / made.effort.steps
    # As in stock, the mean starts again when warmup ends.
    count = 1 + jnp.where(stage.step < stage.length, stage.step, stage.step - stage.length)
    return state._replace(
        i=state.i + 1,
        z=unravel(made.point.position),
        z_grad=unravel(made.point.gradient),
        potential_energy=made.point.potential,
        energy=made.energy,
        num_steps=made.effort.steps,
        accept_prob=accept_prob,
        mean_accept_prob=state.mean_accept_prob + (accept_prob - state.mean_accept_prob) / count,
        diverging=made.effort.diverging,
        adapt_state=tuning,
        rng_key=key,
        warmup=warmup,
    )


# As in NumPyro.
_RADIUS, _ATTEMPTS = 2, 100

PotentialOf = Callable[..., TreePotential]
"""It takes the model's arguments, and holds no data."""


class Found(NamedTuple):
    """What tracing a model's start shows."""

    potential_of: PotentialOf
    start: ParamInfo
    faults: Faults
    """Where the parameters of distributions are out of their ranges."""


def find_start(key: PRNGKey, model: Model, call: Arguments, strategy: Any, given: PyTree) -> Found:
    """Where a chain starts: at the `given` latents, or else where the `strategy` puts it."""
    start, potential_of, *_ = initialize_model(
        key,
        model,
        init_strategy=strategy,
        dynamic_args=True,
        model_args=call.args,
        model_kwargs=call.kwargs,
    )
    if not sum(x.size for x in jax.tree.leaves(start.z)):
        raise ValueError(
            "The model has no continuous latent, so LowRankNUTS has nothing to sample. Check that "
            "not every site is given obs=. For discrete latents alone, use "
            "Predictive(infer_discrete=True)."
        )
    potential = potential_of(*call.args, **call.kwargs)
    if given is not None:
        start = evaluated(potential, _like(given, start.z))
    elif (partial := strategy if hasattr(strategy, "func") else strategy()).func is init_to_uniform:
        start = _uniform_start(key, potential, start, partial.keywords.get("radius", _RADIUS))
    with (watch := ParameterWatch()):
        _upstream.constrain(potential, start.z)
    return Found(potential_of, start, watch.faults)


def evaluated(potential: TreePotential, z: PyTree) -> ParamInfo:
    return ParamInfo(z, *jax.value_and_grad(potential)(z))


def are_finite(start: ParamInfo) -> jax.Array:
    return jnp.isfinite(ravel_pytree(start)[0]).all()


def _uniform_start(
    key: PRNGKey, potential: TreePotential, like: ParamInfo, radius: float
) -> ParamInfo:
    """`init_to_uniform` for all latents at once. Site by site, it takes seconds to compile."""
    flat, unravel = ravel_pytree(like.z)

    def attempt(carry: tuple[jax.Array, ParamInfo]) -> tuple[jax.Array, ParamInfo]:
        own = jax.random.fold_in(key, carry[0])
        z = unravel(jax.random.uniform(own, flat.shape, flat.dtype, -radius, radius))
        return carry[0] + 1, evaluated(potential, z)

    first = jnp.int32(0), jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), like)
    return while_loop(lambda c: (c[0] < _ATTEMPTS) & ~are_finite(c[1]), attempt, first)[1]


def with_params(model: Model, call: Arguments, strategy: Any) -> Model:
    """The model with fixed values for the params that it computes, the same for all chains.

    Otherwise the potential would hold values that exist only inside the trace of the start.
    This is the model's first call, so the arrays that it memoises are computed too.
    """

    def computed() -> dict[str, PyTree]:
        seeded = handlers.substitute(handlers.seed(model, 0), substitute_fn=strategy)
        sites = handlers.trace(seeded).get_trace(*call.args, **call.kwargs)
        return {
            name: site["value"]
            for name, site in sites.items()
            if site["type"] in ("param", "mutable")
            and any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(site["value"]))
        }

    params = call_compiled(computed, model, call)
    return handlers.substitute(model, data=params) if params else model


def _like(given: PyTree, latents: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """A value of another shape could broadcast, and so change the model in silence."""
    if not isinstance(given, dict) or set(given) != set(latents):
        has = listing(given) if isinstance(given, dict) else "no names"
        raise ValueError(
            f"init_params must be a dict of the model's continuous latents, {listing(latents)}, "
            f"and has {has}. To give only some, pass init_strategy=init_to_value(values=...)."
        )
    for name, latent in latents.items():
        if jnp.shape(given[name]) != latent.shape:
            raise ValueError(
                f"init_params[{name!r}] has shape {jnp.shape(given[name])} for one chain, and "
                f"the unconstrained latent has {latent.shape}."
            )
    return {name: jnp.asarray(given[name], x.dtype) for name, x in latents.items()}


_NOT_FINITE = "LowRankNUTS cannot start, as the log density or its gradient is not finite"


class Started(NamedTuple):
    """Each array has a chain axis if the key had one."""

    state: LowRankState
    is_finite: jax.Array
    faults: Faults


class Starter:
    """Starts chains of one model, with its arguments and its globals as the first finds them."""

    potential_of: PotentialOf
    """It is known once a chain has been started."""

    def __init__(
        self,
        *,
        model: Model | None,
        potential: TreePotential | None,
        call: Arguments,
        strategy: Any,
        rank: int | None,
        num_warmup: int,
        programs: ProgramCache[Callable[..., Started]],
        chunking: Chunking,
    ) -> None:
        self._chunking = chunking
        self._model, self._potential, self._call, self._strategy = model, potential, call, strategy
        self._rank, self._num_warmup, self._programs = rank, num_warmup, programs
        self._run: Callable[..., Started] | None = self._all if _upstream.runs_eagerly() else None

    def start(self, key: PRNGKey, given: PyTree) -> LowRankState:
        """The state of a chain, or of one for each key. It raises if one cannot move."""
        with naming_rows(self._model, self._call):
            self._run = self._run or self._compiled(key, given)
            state, is_finite, faults = self._run(key, given)
        if isinstance(is_finite, jax.core.Tracer):  # as under stock's `pmap`
            is_valid = {f"{text}.": found == length for text, (found, length) in faults.items()}
            for error, holds in {**is_valid, f"{_NOT_FINITE}.": is_finite}.items():
                state = state._replace(z=eqx.error_if(state.z, ~holds, error))
            return state
        if fault := described(faults):
            raise ValueError(fault)
        if not np.all(is_finite):
            raise RuntimeError(self._explain(state, np.asarray(is_finite), given is not None))
        return state

    def _compiled(self, key: PRNGKey, given: PyTree) -> Callable[..., Started]:
        if self._model is not None:
            self._model = with_params(self._model, self._call, self._strategy)
        else:
            call_compiled(lambda: self._call_potential(key, given), self._potential)
        traced = Traced.of(self._chunking.cut(lambda seeds: self._all(*seeds)), (key, given))
        bare = traced.without_constants()

        def start(constants: list[Any], *seeds: PyTree) -> Started:
            return bare.with_constants(constants)(*seeds)

        program = self._programs.get(program_key(traced), lambda: jax.jit(start))
        return lambda *seeds: program(traced.constants, *seeds)

    def _call_potential(self, key: PRNGKey, given: PyTree) -> None:
        """A first call outside any loop, from which the arrays that it memoises can be computed."""
        if not is_prng_key(key):
            key, given = jax.tree.map(lambda x: x[0], (key, given))
        self._find(key, given)

    def _all(self, key: PRNGKey, given: PyTree) -> Started:
        if is_prng_key(key):
            return self._one(key, given)
        return jax.lax.map(lambda seeds: self._one(*seeds), (key, given))

    def _one(self, key: PRNGKey, given: PyTree) -> Started:
        key, start_key, step_key = jax.random.split(key, 3)
        self.potential_of, start, faults = self._find(start_key, given)
        potential = self.potential_of(*self._call.args, **self._call.kwargs)
        rank = rank_for(sum(x.size for x in jax.tree.leaves(start.z)), self._rank)
        state = first_state(key, step_key, potential, start, rank, self._num_warmup)
        return Started(state, are_finite(start), faults)

    def _find(self, key: PRNGKey, given: PyTree) -> Found:
        if self._model is not None:
            return find_start(key, self._model, self._call, self._strategy, given)
        potential = self._potential
        assert potential is not None
        if not sum(map(jnp.size, jax.tree.leaves(given))):
            raise ValueError(
                "With a potential_fn, nothing tells what the latents are. Pass their unconstrained "
                "starting values to `run` as init_params."
            )
        z = jax.tree.map(_as_float, given)
        return Found(lambda *args, **kwargs: potential, evaluated(potential, z), {})

    def _explain(self, state: LowRankState, is_finite: np.ndarray, was_given: bool) -> str:
        z, z_grad = state.z, state.z_grad
        if is_finite.ndim:
            z, z_grad = jax.tree.map(lambda x: x[is_finite.argmin()], (z, z_grad))
        where = "at init_params" if was_given else "at any start that init_strategy tried"
        if self._model is None:
            return f"{_NOT_FINITE} {where}. Check potential_fn, or start elsewhere."
        potential = self.potential_of(*self._call.args, **self._call.kwargs)
        values = self._chunking.wrapped(functools.partial(_upstream.constrain, potential))(z)
        if fault := bad_row(self._model, self._call, {name: values[name] for name in z}):
            return (
                f"{_NOT_FINITE} {where}. {fault} Look for NaN in the data, and for observations or "
                "starting values outside their support."
            )
        sites = [name for name, x in z_grad.items() if not np.isfinite(x).all()]
        return (
            f"{_NOT_FINITE} {where}. The gradient for {listing(sites or z)} is not. Look for a "
            "root or a log of 0, or a NaN in the unused branch of a `where`, or start elsewhere."
        )


def _as_float(value: Any) -> jax.Array:
    """Whole numbers get JAX's default precision, and floats at least single."""
    dtype = jnp.result_type(value, float)
    return jnp.asarray(value, jnp.promote_types(dtype, jnp.float32))

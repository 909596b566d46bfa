"""The first state of a `LowRankNUTS` chain, from one compiled function."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.stages import Compiled
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.infer import init_to_uniform
from numpyro.infer.util import ParamInfo, initialize_model
from numpyro.util import is_prng_key, while_loop

from .. import _upstream
from .._centring.conditional import Surrogate
from .._centring.structure import Structure, find_structure
from .._chunked.bad_rows import (
    Faults,
    ParameterValidator,
    describe_bad_row,
    describe_fault,
    explaining_invalid_parameters,
)
from .._chunked.chunking import Chunking
from .._runtime.messages import format_names
from .._runtime.types import Arguments, Model, Params, PRNGKey, PyTree
from .._tracing.compile import ProgramCache, compile_traced
from .._tracing.jaxpr import Traced
from .._tracing.leaks import call_compiled
from .._tracing.model_trace import trace_model
from .adaptation import (
    AdaptState,
    Warmup,
    find_safe_step_size,
)
from .chain_state import LowRankState, PotentialFn
from .inert import add_stand_in, find_inert, may_lack_prior, with_stand_in
from .mapped import MappedPotential
from .metric import choose_rank, identity_metric, is_finite, tree_where
from .trajectory import Evaluate, Leapfrog, Point, evaluator
from .warm_draws import MatchedDraws
from .warm_start import fit_warm_start
from .warmup_stage import MIN_WARMUP_FOR_CENTRING, MIN_WARMUP_FOR_METRIC

PotentialFnGen = Callable[..., PotentialFn]
"""From the model's arguments to its potential. It holds no data."""
InitStrategy = Callable[..., object]
"""One of NumPyro's, such as `init_to_median`, or the partial that calling it gives."""

# The defaults of NumPyro's `init_to_uniform`.
_INIT_RADIUS, _INIT_ATTEMPTS = 2, 100
_NOT_FINITE = "LowRankNUTS cannot start, as the log density or its gradient is not finite"


class InitResult(NamedTuple):
    """First states and their checks. Each array has a chain axis if the key had one."""

    state: LowRankState
    is_finite: jax.Array
    faults: Faults
    """Where the parameters of distributions are out of their ranges."""


class _Start(NamedTuple):
    """Where a chain would start without warm draws."""

    potential_fn_gen: PotentialFnGen
    info: ParamInfo
    faults: Faults
    may_lack_priors: bool


@dataclasses.dataclass(kw_only=True, eq=False)
class ChainInitializer:
    """Initialises chains by one compiled function. The model is traced once, at the first call."""

    model: Model | None
    potential_fn: PotentialFn | None
    call: Arguments
    strategy: InitStrategy
    rank: int | None
    reparam: bool
    finds_inert: bool
    warm_draws: PyTree
    num_warmup: int
    programs: ProgramCache[Compiled]
    chunking: Chunking
    potential_fn_gen: PotentialFnGen = dataclasses.field(init=False)
    """Set by the first call."""
    cold_sites: str = ""
    """The sites that the warm draws leave cold, once it has been called."""
    _run: Callable[..., InitResult] | None = None

    def __call__(self, key: PRNGKey, init_params: PyTree) -> LowRankState:
        """Return the first state of a chain, or of one for each key. Raise if any is invalid."""
        with explaining_invalid_parameters(self.model, self.call):
            self._run = self._run or self._compile(key, init_params)
            state, are_finite, faults = self._run(key, init_params)
        if isinstance(are_finite, jax.core.Tracer):  # as under stock's `pmap`
            is_valid = {f"{text}.": found == length for text, (found, length) in faults.items()}
            for error, holds in {**is_valid, f"{_NOT_FINITE}.": are_finite}.items():
                state = state._replace(z=eqx.error_if(state.z, ~holds, error))
            return state
        if fault := describe_fault(faults):
            raise ValueError(fault)
        if not np.asarray(are_finite).all():
            raise RuntimeError(
                self._explain(state, np.asarray(are_finite), init_params is not None)
            )
        return state

    def _compile(self, key: PRNGKey, init_params: PyTree) -> Callable[..., InitResult]:
        if _upstream.runs_eagerly():
            return self._init_chains

        def call_potential() -> None:
            seeds = key, init_params
            self._find_start(*(seeds if is_prng_key(key) else jax.tree.map(lambda x: x[0], seeds)))

        # The user's function is first called outside any loop, so that the arrays that it memoises
        # can be computed.
        if self.model is not None:
            self.model = _fix_params(self.model, self.call, self.strategy)
        else:
            call_compiled(call_potential, self.potential_fn)
        init_chains = self.chunking.cut(lambda seeds: self._init_chains(*seeds))
        traced = Traced.of(init_chains, seeds := (key, init_params))
        start = compile_traced(traced, seeds, name="start", cache=self.programs, quick=True)
        return lambda *seeds: start(seeds)

    def _init_chains(self, key: PRNGKey, init_params: PyTree) -> InitResult:
        if not is_prng_key(key):
            return jax.lax.map(lambda seeds: self._init_chain(*seeds), (key, init_params))
        return self._init_chain(key, init_params)

    def _init_chain(self, key: PRNGKey, init_params: PyTree) -> InitResult:
        key, start_key, step_key = jax.random.split(key, 3)
        self.potential_fn_gen, start, faults, may_lack_priors = self._find_start(
            start_key, init_params
        )
        potential = self.potential_fn_gen(*self.call.args, **self.call.kwargs)
        # A weak type would change in the first step, and a loop's state must keep its types.
        start = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), start)
        (position, unravel), is_model = ravel_pytree(start.z), self.model is not None
        point = Point(position, start.potential_energy, ravel_pytree(start.z_grad)[0])
        evaluate, inert = evaluator(lambda x: potential(unravel(x))), None
        if may_lack_priors and self.finds_inert:
            inert = find_inert(jax.random.fold_in(step_key, 2), evaluate, point, start.z)
            # A start that was taken from stock's draws has them at any distance.
            near = jnp.clip(position, -_INIT_RADIUS, _INIT_RADIUS)
            point = point._replace(position=jnp.where(inert, near, position))
        point, evaluate = add_stand_in(point, inert), with_stand_in(evaluate, inert)
        draws = self._match_draws(potential, start.z)
        may_learn = self.reparam and (draws or self.num_warmup >= MIN_WARMUP_FOR_CENTRING)
        structure = find_structure(potential, start.z, is_model) if may_learn else None
        metric = identity_metric(position, choose_rank(position.size, self.rank))
        surrogate, warm = structure and Surrogate.init(position), None
        adapt_state = AdaptState(jnp.ones((), position.dtype), metric, surrogate)
        if draws is not None:
            warm_key, step_key = jax.random.split(step_key, 2)
            warm = fit_warm_start(warm_key, draws, potential, start.z, structure, metric, inert)
            adapt_state = tree_where(warm.is_near, warm.adapt_state, adapt_state)
            point = point if init_params is not None else warm.better_point(point)
        if self.num_warmup < MIN_WARMUP_FOR_METRIC:
            adapt_state = _with_safe_step_size(step_key, adapt_state, point, evaluate, structure)
        point = add_stand_in(point, inert, sign=-1)
        state = _first_state(key, point, unravel, adapt_state, self.num_warmup)._replace(
            inert=inert
        )
        if warm is not None and not self.cold_sites:
            state = warm.seed(state, self.num_warmup)
        return InitResult(state, is_finite(point), faults)

    def _match_draws(self, potential: PotentialFn, z: PyTree) -> MatchedDraws | None:
        """Return the draws of the latents that start warm, if there are any."""
        if self.warm_draws is None:
            return None
        draws = MatchedDraws.of(self.warm_draws, potential, z, self.model is not None)
        self.cold_sites = draws.cold_sites
        return draws if draws.num_draws else None

    def _find_start(self, key: PRNGKey, init_params: PyTree) -> _Start:
        if self.model is not None:
            return _find_model_start(key, self.model, self.call, self.strategy, init_params)
        potential = self.potential_fn
        assert potential is not None
        if init_params is None:
            init_params = jax.tree.map(lambda draws: np.asarray(draws[0]), self.warm_draws)
        if not sum(map(jnp.size, jax.tree.leaves(init_params))):
            raise ValueError(
                "With a potential_fn, nothing tells what the latents are. Pass their unconstrained "
                "starting values to `run` as init_params."
            )
        z = jax.tree.map(_as_float, init_params)
        return _Start(lambda *args, **kwargs: potential, _evaluate(potential, z), {}, True)

    def _explain(self, state: LowRankState, are_finite: np.ndarray, has_init_params: bool) -> str:
        """Return the error message for the first chain whose start is not finite."""
        z, z_grad = state.z, state.z_grad
        if are_finite.ndim:
            z, z_grad = jax.tree.map(lambda x: x[are_finite.argmin()], (z, z_grad))
        where = "at init_params" if has_init_params else "at any start that init_strategy tried"
        if self.model is None:
            return f"{_NOT_FINITE} {where}. Check potential_fn, or start elsewhere."
        potential = self.potential_fn_gen(*self.call.args, **self.call.kwargs)
        values = self.chunking.wrapped(functools.partial(_upstream.constrain, potential))(z)
        if fault := describe_bad_row(self.model, self.call, {name: values[name] for name in z}):
            return (
                f"{_NOT_FINITE} {where}. {fault} Look for NaN in the data, and for observations or "
                "starting values outside their support."
            )
        sites = [name for name, x in z_grad.items() if not np.isfinite(x).all()]
        return (
            f"{_NOT_FINITE} {where}. The gradient for {format_names(sites or z)} is not. Look for "
            "a root or a log of 0, or a NaN in the unused branch of a `where`, or start elsewhere."
        )


def _with_safe_step_size(
    key: PRNGKey, state: AdaptState, point: Point, evaluate: Evaluate, structure: Structure | None
) -> AdaptState:
    if structure is not None and state.surrogate is not None:
        mapped = MappedPotential(evaluate, structure, state.surrogate)
        point, evaluate = mapped.enter(point), mapped.evaluate
    leapfrog = Leapfrog(evaluate, state.metric, state.step_size)
    return state._replace(step_size=find_safe_step_size(key, point, leapfrog))


def _first_state(
    key: PRNGKey,
    point: Point,
    unravel: Callable[[jax.Array], PyTree],
    adapt_state: AdaptState,
    num_warmup: int,
) -> LowRankState:
    position, energy = point.position, point.potential
    zero = jnp.zeros((), jnp.result_type(energy, position))
    return LowRankState(
        i=jnp.int32(0),
        z=unravel(position),
        z_grad=unravel(point.gradient),
        potential_energy=energy,
        energy=energy + zero,
        num_steps=jnp.int32(0),
        accept_prob=zero,
        mean_accept_prob=zero,
        diverging=jnp.array(False),
        adapt_state=adapt_state,
        rng_key=key,
        num_warmup=jnp.int32(num_warmup),
        warmup=Warmup.init(adapt_state, num_warmup) if num_warmup else None,
        remainder=adapt_state.surrogate and jnp.zeros_like(position),
    )


def _fix_params(model: Model, call: Arguments, strategy: InitStrategy) -> Model:
    """Substitute fixed values, the same for all chains, for the params that the model computes.

    Otherwise the potential would hold tracers of the compiled initialisation.
    """

    def computed_params() -> Params:
        seeded = handlers.substitute(handlers.seed(model, 0), substitute_fn=strategy)
        sites = trace_model(seeded, call)
        return {
            name: site["value"]
            for name, site in sites.items()
            if site["type"] in ("param", "mutable")
            and any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(site["value"]))
        }

    params = call_compiled(computed_params, model, call)
    return handlers.substitute(model, data=params) if params else model


def _find_model_start(
    key: PRNGKey, model: Model, call: Arguments, strategy: InitStrategy, init_params: PyTree
) -> _Start:
    """Evaluate the model at `init_params`, or else at the point that `strategy` chooses."""
    radius = _uniform_radius(strategy)
    start, potential_fn_gen, _, sites = initialize_model(
        key,
        model,
        init_strategy=strategy,
        dynamic_args=True,
        model_args=call.args,
        model_kwargs=call.kwargs,
        validate_grad=init_params is None and radius is None,  # or else only its shapes are used
    )
    if not sum(x.size for x in jax.tree.leaves(start.z)):
        raise ValueError(
            "The model has no continuous latent, so LowRankNUTS has nothing to sample. Check that "
            "not every site is given obs=. For discrete latents alone, use "
            "Predictive(infer_discrete=True)."
        )
    potential = potential_fn_gen(*call.args, **call.kwargs)
    if init_params is not None:
        start = _evaluate(potential, _check_init_params(init_params, start.z))
    elif radius is not None:
        start = _init_uniformly(key, potential, start._replace(z_grad=start.z), radius)
    with (watch := ParameterValidator()):
        _upstream.constrain(potential, start.z)
    may_lack_priors = any(may_lack_prior(sites[name]["fn"]) for name in start.z)
    return _Start(potential_fn_gen, start, watch.faults, may_lack_priors)


def _uniform_radius(strategy: InitStrategy) -> float | None:
    """Return the radius of `init_to_uniform`, or `None` for any other strategy."""
    partial = strategy if isinstance(strategy, functools.partial) else strategy()
    if isinstance(partial, functools.partial) and partial.func is init_to_uniform:
        return cast(float, partial.keywords.get("radius", _INIT_RADIUS))
    return None


def _init_uniformly(
    key: PRNGKey, potential: PotentialFn, prototype: ParamInfo, radius: float
) -> ParamInfo:
    """Apply `init_to_uniform` to all latents at once. Site by site, it takes seconds to compile."""
    flat, unravel = ravel_pytree(prototype.z)

    def attempt(carry: tuple[jax.Array, ParamInfo]) -> tuple[jax.Array, ParamInfo]:
        subkey = jax.random.fold_in(key, carry[0])
        z = unravel(jax.random.uniform(subkey, flat.shape, flat.dtype, -radius, radius))
        return carry[0] + 1, _evaluate(potential, z)

    first = jnp.int32(0), jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), prototype)
    return while_loop(lambda c: (c[0] < _INIT_ATTEMPTS) & ~is_finite(c[1]), attempt, first)[1]


def _check_init_params(init_params: PyTree, latents: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Return `init_params` in the latents' dtypes, or raise if a name or a shape differs.

    A value of another shape could broadcast, and so change the model silently.
    """
    if not isinstance(init_params, dict) or set(init_params) != set(latents):
        has = format_names(init_params) if isinstance(init_params, dict) else "no names"
        raise ValueError(
            "init_params must be a dict of the model's continuous latents, "
            f"{format_names(latents)}, and has {has}. To give only some, pass "
            "init_strategy=init_to_value(values=...)."
        )
    for name, latent in latents.items():
        if (shape := jnp.shape(init_params[name])) != latent.shape:
            raise ValueError(
                f"init_params[{name!r}] has shape {shape} for one chain, and the unconstrained "
                f"latent has {latent.shape}."
            )
    return {name: jnp.asarray(init_params[name], x.dtype) for name, x in latents.items()}


def _evaluate(potential: PotentialFn, z: PyTree) -> ParamInfo:
    return ParamInfo(z, *jax.value_and_grad(potential)(z))


def _as_float(value: ArrayLike) -> jax.Array:
    """Convert integers to JAX's default float, and floats to at least float32."""
    dtype = jnp.result_type(value, float)
    return jnp.asarray(value, jnp.promote_types(dtype, jnp.float32))

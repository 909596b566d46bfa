"""The first states of chains, from one compiled function."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpyro.util import is_prng_key

from .. import _upstream
from .._chunked.checks import Faults, bad_row, described, naming_rows
from .._chunked.steps import Chunking
from .._runtime.messages import listing
from .._runtime.types import Arguments, Model, PRNGKey, PyTree
from .._tracing.compiling import ProgramCache
from .._tracing.identity import program_key
from .._tracing.leaks import call_compiled
from .._tracing.traced import Traced
from .density import (
    Found,
    PotentialOf,
    are_finite,
    evaluated,
    find_start,
    with_params,
)
from .rank import rank_for
from .state import LowRankState, TreePotential, first_state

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

"""Making a first state that shares no memory, with no copy of a large factor."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.infer import SVI
from numpyro.infer.svi import SVIState

from .._chunked.steps import Chunking
from .._lowrank.rank import holding_factors
from .._runtime.budget import release_freed_memory
from .._runtime.types import Arguments, PRNGKey, PyTree
from .._tracing.eager import passing_loops
from .adoption import with_guides_mended
from .guide import is_fresh_factor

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

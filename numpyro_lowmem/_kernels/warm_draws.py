"""The draws of a `warm_start`: taking a few of the user's, and matching them to the latents."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import biject_to

from .. import _upstream
from .._runtime.messages import format_names
from .._runtime.types import Array, PyTree, SiteMessage
from .adaptation import MAX_WINDOW_ROWS, MIN_DRAWS_FOR_DIRECTIONS, window_rows
from .chain_state import PotentialFn
from .naming import latent_name

# A larger site may be deterministic, so it is read only once it proves to be a latent.
_MAX_ELEMENTS_TO_LOAD = 2**16
_MAX_NAMED = 5
_ONE_POINT = "To start from one point, pass init_strategy=init_to_value(values=...)."


def take_draws(source: Any, is_model: bool) -> PyTree:
    """Return some evenly spaced draws of a `Run`, an `MCMC` or a pytree, if it has enough."""
    if hasattr(source, "last_state") and source.last_state is None:
        raise ValueError("warm_start is an MCMC that has no draws yet. Call its `run` first.")
    draws = source.get_samples() if hasattr(source, "get_samples") else source
    if is_model and not hasattr(draws, "items"):
        raise TypeError(
            "warm_start must be a Run, an MCMC or a dict of draws by site, not "
            f"{type(draws).__name__}. For a store, pass open_run(path). For a guide, pass draws of "
            "it, such as guide.sample_posterior(key, params, sample_shape=(100,))."
        )
    if is_model:
        draws = {name: x if hasattr(x, "shape") else np.asarray(x) for name, x in draws.items()}
    counts = {name: np.shape(x)[0] if np.ndim(x) else 1 for name, x in _by_name(draws).items()}
    count = max(counts.values(), default=0)
    if fewer := [name for name, own in counts.items() if own < count]:
        raise ValueError(
            "warm_start needs equally many draws along the first axis of every site, and "
            f"{format_names(fewer)} has fewer than {count}. Leave out whatever is not draws. "
            f"{_ONE_POINT}"
        )
    if count < MIN_DRAWS_FOR_DIRECTIONS:
        raise ValueError(
            f"warm_start needs at least {MIN_DRAWS_FOR_DIRECTIONS} draws along the first axis, and "
            f"has {count}. Put chains end to end, as get_samples() does. {_ONE_POINT}"
        )

    def take(values: Any) -> Array:
        taken = getattr(values, "iloc", values)[_spread(count, MAX_WINDOW_ROWS)]
        return taken if math.prod(taken.shape[1:]) > _MAX_ELEMENTS_TO_LOAD else np.array(taken)

    return jax.tree.map(take, draws)


class MatchedDraws(NamedTuple):
    """The draws of the latents that start warm."""

    leaves: list[np.ndarray | None]
    """For each leaf of the latents, its draws as the user gave them, or `None` to start cold."""
    is_model: bool
    cold_sites: str
    """The first few that start cold, each with the reason."""

    @classmethod
    def of(cls, draws: PyTree, potential: PotentialFn, z: PyTree, is_model: bool) -> "MatchedDraws":
        """Match draws to latents like `z`, by their names and shapes."""
        shapes = (
            jax.eval_shape(functools.partial(_upstream.constrain, potential), z) if is_model else z
        )
        shapes = {name: shapes[name] for name in z} if is_model else shapes
        given, wanted = _by_name(draws), _by_name(shapes)
        if given.keys().isdisjoint(wanted):
            raise ValueError(
                f"warm_start shares no site with the model. It has {format_names(given)}, and the "
                f"latents are {format_names(wanted)}. A guide's params are not draws of it."
            )
        rows = window_rows(sum(x.size for x in jax.tree.leaves(z)))
        leaves, reasons = [], []
        for name, latent in wanted.items():
            values = given.get(name)
            if values is None or values.shape[1:] != latent.shape:
                reason = (
                    "no draws" if values is None else f"its draws have shape {values.shape[1:]}"
                )
            else:
                with jax.ensure_compile_time_eval():  # a large site may still be a JAX array
                    values = np.asarray(values[_spread(len(values), rows)], latent.dtype)
                reason = (
                    ""
                    if not values.size or (values != values[0]).any()
                    else "its draws are all equal"
                )
            leaves.append(None if reason else values)
            reasons += [f"{name!r} ({reason})"] if reason else []
        return cls(leaves, is_model, format_names(reasons, _MAX_NAMED, quote=str))

    @property
    def num_draws(self) -> int:
        return next((len(leaf) for leaf in self.leaves if leaf is not None), 0)

    def is_warm(self, z: PyTree) -> jax.Array:
        """Return whether each of the flat latents starts warm."""
        pairs = zip(jax.tree.leaves(z), self.leaves, strict=True)
        return jnp.concatenate([jnp.full(x.size, leaf is not None) for x, leaf in pairs])

    def unconstrained(self, index: jax.Array, potential: PotentialFn, cold: PyTree) -> jax.Array:
        """Return one draw as flat latents, with the values in `cold` for those that it lacks."""
        defaults, structure = jax.tree.flatten(cold)
        own = [None if leaf is None else jnp.asarray(leaf)[index] for leaf in self.leaves]
        if self.is_model:
            own = _unconstrain(dict(zip(sorted(cold), own, strict=True)), potential, cold)
        leaves = [
            default if x is None else x.reshape(default.shape).astype(default.dtype)
            for x, default in zip(own, defaults, strict=True)
        ]
        return ravel_pytree(jax.tree.unflatten(structure, leaves))[0]


def _unconstrain(
    values: Mapping[str, jax.Array | None], potential: PotentialFn, cold: dict[str, jax.Array]
) -> list[jax.Array | None]:
    """Run the model, as one site's support may depend on another site."""

    def given(site: SiteMessage) -> jax.Array | None:
        return values.get(site["name"]) if site["type"] == "sample" else None

    with handlers.trace() as trace, handlers.substitute(substitute_fn=given):
        _upstream.constrain(
            potential, {name: x for name, x in cold.items() if values[name] is None}
        )
    return [
        None if x is None else biject_to(trace[name]["fn"].support).inv(trace[name]["value"])
        for name, x in values.items()
    ]


def _by_name(tree: PyTree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {latent_name(path): x for path, x in leaves}


def _spread(count: int, most: int) -> np.ndarray:
    """Return at most so many indices, evenly spaced."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)

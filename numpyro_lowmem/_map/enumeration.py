"""The pointwise log-likelihood of a model whose discrete latents were summed out while sampling.

For one observation it is the log of p(that observation | all others, the other latents). That is
the mixture's density where each observation has a label of its own, and it is what leaving one out
needs where several share a label. Each enumerated latent gets an axis to the left of the plates,
as under NumPyro's own enumeration, and they are summed out from the innermost plate outwards.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp

from .._runtime.messages import listing
from .._runtime.types import Arguments, Model, ModelTrace
from .._tracing.models import trace_given

# Those of one plate are enumerated jointly, so the work is exponential in their number.
_MOST_LATENTS = 8

Plates = frozenset[tuple[str, int]]
"""Each plate's name and axis."""


@dataclasses.dataclass(frozen=True)
class _Term:
    """A part of the log density, with an axis for each plate and each latent that it has."""

    plates: Plates
    latents: frozenset[str]
    whole: jax.Array
    left_out: jax.Array | None = None
    """If it holds the site in question: `whole` without each of its observations in turn, stacked
    on the same with that observation counted once, whatever its scale."""


def summed_likelihood(
    model: Model, draw: Mapping[str, Any], names: Sequence[str], plain: ModelTrace, call: Arguments
) -> dict[str, jax.Array]:
    """By observed site. `plain` is a trace with one value for each latent in `names`."""
    if len(names) > _MOST_LATENTS or any(plain[n].get("_control_flow_done") for n in names):
        raise _unsupported(names, "there are too many of them, as in a Markov chain")
    shapes = {name: _log_prob(site).shape for name, site in _sampled(plain).items()}
    depth = max(map(len, shapes.values()))
    axes = {name: -1 - depth - number for number, name in enumerate(names)}
    values = {name: _every_value(plain[name]["fn"], axis) for name, axis in axes.items()}
    sites = _sampled(trace_given(model, {**draw, **values}, call))

    homes, terms, unscaled = {name: _plates(sites[name]) for name in names}, {}, {}
    for name, site in sites.items():
        density, plates = _log_prob(site), _plates(site)
        latents = frozenset(
            n for n, a in axes.items() if -a <= density.ndim and density.shape[a] > 1
        )
        declared = {axis for _, axis in plates}
        if latents and any(shapes[name][a] > 1 for a in {*range(-len(shapes[name]), 0)} - declared):
            raise _unsupported(sorted(latents), f"{name!r} has a batch axis that is in no plate")
        if any(not homes[latent] <= plates for latent in latents):
            raise _unsupported(sorted(latents), f"{name!r} uses them outside their plates")
        shape = jnp.broadcast_shapes(density.shape, shapes[name], (1,) * (depth + len(names)))
        unscaled[name] = density = jnp.broadcast_to(density, shape)
        if (scale := site["scale"]) is not None:
            density = jnp.where(scale == 0, 0, scale * density)
        terms[name] = _Term(plates, latents, density)
    return {
        name: _given_the_others(name, unscaled[name], terms, homes, axes).reshape(shapes[name])
        for name, site in sites.items()
        if site["is_observed"]
    }


def _given_the_others(
    site: str,
    density: jax.Array,
    terms: Mapping[str, _Term],
    homes: Mapping[str, Plates],
    axes: Mapping[str, int],
) -> jax.Array:
    own = terms[site]
    if not own.latents:
        return density
    todo = [term for name, term in terms.items() if name != site and term.latents]
    todo.append(dataclasses.replace(own, left_out=jnp.stack([jnp.zeros_like(density), density])))
    while True:
        plates = max((term.plates for term in todo), key=len)
        joined, todo = _join_one_group(todo, plates, homes)
        local = {name for name in joined.latents if homes[name] == plates}
        over = tuple(axes[name] for name in sorted(local))
        whole = logsumexp(joined.whole, over, keepdims=True)
        left_out = joined.left_out
        if left_out is not None:
            left_out = logsumexp(left_out, over, keepdims=True)
        if not (rest := joined.latents - local):
            if left_out is not None:
                return left_out[1] - left_out[0]
            continue
        outer = frozenset().union(*(homes[name] for name in rest))
        if not outer < plates:
            raise _unsupported(sorted(rest), "they are not in nested plates")
        inner = tuple(sorted(axis for _, axis in plates - outer))
        total, others = _sums(whole, inner, tuple(sorted(axes[name] for name in rest)))
        todo.append(_Term(outer, rest, total, None if left_out is None else left_out + others))


def _join_one_group(
    terms: list[_Term], plates: Plates, homes: Mapping[str, Plates]
) -> tuple[_Term, list[_Term]]:
    """Add up some terms of these plates that share latents of theirs, and return the others too."""
    group = [next(term for term in terms if term.plates == plates)]
    others = [term for term in terms if term is not group[0]]
    for member in group:  # it grows
        local = {name for name in member.latents if homes[name] == plates}
        group += [term for term in others if term.latents & local]
        others = [term for term in others if not term.latents & local]
    left_out = None
    if any(term.left_out is not None for term in group):
        parts = (term.whole if term.left_out is None else term.left_out for term in group)
        left_out = functools.reduce(jnp.add, parts)
    latents = frozenset().union(*(term.latents for term in group))
    whole = functools.reduce(jnp.add, (term.whole for term in group))
    return _Term(plates, latents, whole, left_out), others


def _sums(
    values: jax.Array, over: tuple[int, ...], latent_axes: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """The sum, and for each value the sum of the others, both less the same constant.

    Without that constant a long sum would round one value away. A density of zero is counted, as
    it cannot be subtracted.
    """
    is_zero = jnp.isneginf(values)
    finite, zeros = jnp.where(is_zero, 0, values), is_zero.sum(over, keepdims=True)
    total = finite.sum(over, keepdims=True)
    total -= total.max(latent_axes, keepdims=True)
    return jnp.where(zeros, -jnp.inf, total), jnp.where(zeros > is_zero, -jnp.inf, total - finite)


def _every_value(distribution: Any, axis: int) -> jax.Array:
    values = distribution.enumerate_support(expand=False)
    return values.reshape(-1, *(1,) * (-axis - 1), *distribution.event_shape)


def _sampled(trace: ModelTrace) -> ModelTrace:
    return {name: site for name, site in trace.items() if site["type"] == "sample"}


def _log_prob(site: Mapping[str, Any]) -> jax.Array:
    return jnp.asarray(site["fn"].log_prob(site["value"]))


def _plates(site: Mapping[str, Any]) -> Plates:
    return frozenset((frame.name, frame.dim) for frame in site["cond_indep_stack"])


def _unsupported(names: Sequence[str], why: str) -> ValueError:
    return ValueError(
        f"Cannot sum {listing(names)} out of the pointwise log-likelihood: {why}. Write the model "
        "with them summed out, as by MixtureSameFamily, or add draws of them from "
        "Predictive(..., infer_discrete=True)."
    )

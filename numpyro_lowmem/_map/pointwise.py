"""The log-likelihood as a function of one draw."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from numpyro import handlers
from numpyro.infer import log_likelihood as stock_log_likelihood
from numpyro.primitives import Messenger

from .. import _upstream
from .._runtime.matmul_precision import full_products
from .._runtime.messages import listing
from .._runtime.types import Arguments, Model, ModelTrace, SiteMessage
from .._tracing.hashing import data_digests
from .._tracing.model_trace import trace_given
from .function import DrawFunction, Samples
from .validation import MissingLatentError, RequireLatents

# The pointwise log-likelihood of a model whose discrete latents were summed out while sampling.
#
# For one observation it is the log of p(that observation | all others, the other latents). That is
# the mixture's density where each observation has a label of its own, and it is what leaving one
# out
# needs where several share a label. Each enumerated latent gets an axis to the left of the plates,
# as under NumPyro's own enumeration, and they are summed out from the innermost plate outwards.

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


def trace_likelihood(guard: RequireLatents, samples: Samples, call: Arguments) -> DrawFunction:
    """Stock's. It returns a dict by observed site. `guard` wraps the model."""

    def model() -> None:  # the model's keywords may be named like stock's own
        guard(*call.args, **call.kwargs)

    with full_products():
        return samples.trace(
            lambda draw: stock_log_likelihood(model, draw, batch_ndims=0), guard.in_float64
        )


def trace_marginal_likelihood(
    guard: RequireLatents, samples: Samples, call: Arguments
) -> DrawFunction:
    """The same, with the discrete latents that the sampler enumerated summed out."""
    guard.trusts_own_key = False
    try:
        return trace_likelihood(guard, samples, call)
    except MissingLatentError as error:
        missing = error

    def summed(draw: dict[str, Any]) -> dict[str, Any]:
        params = handlers.substitute(guard.sizes, substitute_fn=lambda site: _param(site, draw))
        plain = trace_given(params, draw, call)
        lacking = {
            name: site
            for name, site in plain.items()
            if site["type"] == "sample" and not site["is_observed"] and name not in draw
        }
        names = [name for name, site in lacking.items() if _was_enumerated(site, samples)]
        if not names:
            raise missing
        guard.allow(names)
        guarded = handlers.substitute(guard, substitute_fn=lambda site: _param(site, draw))
        found = summed_likelihood(guarded, draw, names, plain, call)
        if len(names) < len(lacking):
            raise missing
        return found

    with full_products():
        return samples.trace(summed, guard.in_float64)


def _param(site: Mapping[str, Any], draw: Mapping[str, Any]) -> Any:
    """As in stock, params may come among the draws."""
    return draw.get(site["name"]) if site["type"] == "param" else None


def _was_enumerated(site: Mapping[str, Any], samples: Samples) -> bool:
    """NUTS enumerates a discrete latent that is not marked, too, and then has no draws of it."""
    if not site["fn"].has_enumerate_support:
        return False
    latents = samples.origin.latents if samples.origin else ()
    is_marked = site["infer"].get("enumerate") == "parallel"
    return is_marked or (bool(latents) and site["name"] not in latents)


# Within so many roundings of the model's own value, the stored one is used, as stock uses it.
_ROUNDINGS = 16


class RecomputeDeterministic(Messenger):
    """Runs a model with its own value of each deterministic site where the draws' is stale.

    Stock substitutes every site of the draws, so a stored `mu` would hide a new `x`. A value that
    is not known to be a run's may be meant to override the model's, and stays if its shape fits.
    """

    def __init__(
        self, fn: Model, samples: Samples, call: Arguments, stale: Collection[str]
    ) -> None:
        """`stale` are sites without an origin that are known to be a run's all the same."""
        super().__init__(fn)
        self._stale = stale
        self._samples, self._call, self._is_traced = samples, call, _upstream.is_tracing()
        self._own: dict[str, Any] = {}
        self._has_unfitted = False

    def process_message(self, msg: SiteMessage) -> None:
        is_given = msg.get("name") in self._samples.arrays
        if msg["type"] == "deterministic" and is_given:
            self._own[msg["name"]] = msg["value"]
        self._has_unfitted |= msg["type"] == "param" and msg["value"] is None and not is_given

    def postprocess_message(self, msg: SiteMessage) -> None:
        if msg["type"] != "deterministic" or (own := self._own.pop(msg["name"], None)) is None:
            return
        if not hasattr(own, "shape") or (stored := msg["value"]) is own:
            return
        if msg["name"] in self._stale:
            msg["value"] = (
                _stored_where_close(stored, own) if np.shape(stored) == own.shape else own
            )
        elif msg["name"] not in self._samples.sampled:
            sizes = zip(np.shape(stored)[::-1], own.shape[::-1], strict=False)
            msg["value"] = stored if all(a in (1, b) or b == 1 for a, b in sizes) else own
        elif np.shape(stored) != own.shape:
            msg["value"] = own
        # The run may have had other values of the params than their initial ones.
        elif not (self._has_unfitted and self._is_fitted_data(msg["name"])):
            msg["value"] = _stored_where_close(stored, own)

    def _is_fitted_data(self, name: str) -> bool:
        fitted = self._samples.origins[name].data
        return self._is_traced or fitted is None or fitted == data_digests(self._call)


def _stored_where_close(stored: Any, own: Any) -> Any:
    if not jnp.issubdtype(dtype := jnp.result_type(stored), jnp.floating):
        return own
    largest = jnp.max(jnp.abs(stored), initial=0, where=jnp.isfinite(stored))
    is_close = jnp.abs(stored - own) <= _ROUNDINGS * jnp.finfo(dtype).eps * largest
    return jnp.where(is_close, stored, own)

"""The pointwise log-likelihood as a function of one draw, with enumerated latents summed out.

Where the sampler summed out discrete latents, the log-likelihood of one observation is log p(that
observation | all other observations, the other latents). That is the mixture's density if each
observation has its own label, and it is what leave-one-out needs if several share one. Each
enumerated latent gets an axis to the left of the plates, as in NumPyro's own enumeration, and they
are summed out from the innermost plate outwards.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.infer import log_likelihood as stock_log_likelihood

from .._runtime.messages import format_names
from .._runtime.types import Arguments, Model, ModelTrace, PyTree, SiteMessage
from .._tracing.model_trace import log_prob_of, trace_given
from .._tracing.precision import full_matmul_precision
from .function import DrawFunction, Samples
from .validation import MissingLatentError, RequireLatents

# The latents of one plate are enumerated jointly, so the work is exponential in their number.
_MAX_ENUMERATED = 8

Plates = frozenset[tuple[str, int]]
"""Each plate's name and axis."""


def trace_likelihood(checker: RequireLatents, samples: Samples, call: Arguments) -> DrawFunction:
    """Trace stock's `log_likelihood`, a dict by observed site, for the model in `checker`."""

    def model() -> None:  # the model's keywords may be named like stock's own
        checker(*call.args, **call.kwargs)

    with full_matmul_precision():
        return samples.trace(
            lambda draw: stock_log_likelihood(model, draw, batch_ndims=0), checker.in_float64
        )


def trace_marginal_likelihood(
    checker: RequireLatents, samples: Samples, call: Arguments
) -> DrawFunction:
    """Trace the log-likelihood with the discrete latents that the sampler enumerated summed out."""
    checker.trusts_own_key = False
    try:
        return trace_likelihood(checker, samples, call)
    except MissingLatentError as error:
        missing = error

    def marginal(draw: dict[str, PyTree]) -> dict[str, jax.Array]:
        params = handlers.substitute(checker.sizes, substitute_fn=lambda site: _param(site, draw))
        plain = trace_given(params, draw, call)
        lacking = {
            name: site
            for name, site in plain.items()
            if site["type"] == "sample" and not site["is_observed"] and name not in draw
        }
        names = [name for name, site in lacking.items() if _was_enumerated(site, samples)]
        if not names:
            raise missing
        checker.allow(names)
        with_params = handlers.substitute(checker, substitute_fn=lambda site: _param(site, draw))
        found = _marginal_likelihood(with_params, draw, names, plain, call)
        if len(names) < len(lacking):
            raise missing
        return found

    with full_matmul_precision():
        return samples.trace(marginal, checker.in_float64)


def _param(site: SiteMessage, draw: Mapping[str, PyTree]) -> PyTree:
    """Return a param's value from the draws, where stock also looks for it."""
    return draw.get(site["name"]) if site["type"] == "param" else None


def _was_enumerated(site: SiteMessage, samples: Samples) -> bool:
    """Return whether the sampler summed a latent out. NUTS does so even for unmarked ones."""
    if not site["fn"].has_enumerate_support:
        return False
    latents = samples.origin.latents if samples.origin else ()
    is_marked = site["infer"].get("enumerate") == "parallel"
    return is_marked or (bool(latents) and site["name"] not in latents)


@dataclasses.dataclass(frozen=True)
class _Term:
    """A term of the log density, with an axis for each of its plates and enumerated latents."""

    plates: Plates
    latents: frozenset[str]
    whole: jax.Array
    left_out: jax.Array | None = None
    """Set if the term includes the observed site. It stacks two arrays: `whole` without each
    observation in turn, and the same with that observation counted once, whatever its scale."""


def _marginal_likelihood(
    model: Model,
    draw: Mapping[str, PyTree],
    names: Sequence[str],
    plain: ModelTrace,
    call: Arguments,
) -> dict[str, jax.Array]:
    """Return the log-likelihood of each observed site, with the latents in `names` summed out.

    :param plain: a trace of the model in which each of those latents has a single value.
    """
    if len(names) > _MAX_ENUMERATED or any(plain[n].get("_control_flow_done") for n in names):
        raise _unsupported(names, "there are too many of them, as in a Markov chain")
    shapes = {name: log_prob_of(site).shape for name, site in _sample_sites(plain).items()}
    depth = max(map(len, shapes.values()))
    axes = {name: -1 - depth - number for number, name in enumerate(names)}
    values = {name: _enumerate_support(plain[name]["fn"], axis) for name, axis in axes.items()}
    sites = _sample_sites(trace_given(model, {**draw, **values}, call))

    latent_plates, terms, unscaled = {name: _plates(sites[name]) for name in names}, {}, {}
    for name, site in sites.items():
        density, plates = log_prob_of(site), _plates(site)
        latents = frozenset(
            n for n, a in axes.items() if -a <= density.ndim and density.shape[a] > 1
        )
        declared = {axis for _, axis in plates}
        if latents and any(shapes[name][a] > 1 for a in {*range(-len(shapes[name]), 0)} - declared):
            raise _unsupported(sorted(latents), f"{name!r} has a batch axis that is in no plate")
        if any(not latent_plates[latent] <= plates for latent in latents):
            raise _unsupported(sorted(latents), f"{name!r} uses them outside their plates")
        shape = jnp.broadcast_shapes(density.shape, shapes[name], (1,) * (depth + len(names)))
        unscaled[name] = density = jnp.broadcast_to(density, shape)
        if (scale := site["scale"]) is not None:
            density = jnp.where(scale == 0, 0, scale * density)
        terms[name] = _Term(plates, latents, density)
    return {
        name: _conditional_log_prob(name, unscaled[name], terms, latent_plates, axes).reshape(
            shapes[name]
        )
        for name, site in sites.items()
        if site["is_observed"]
    }


def _conditional_log_prob(
    site: str,
    density: jax.Array,
    terms: Mapping[str, _Term],
    latent_plates: Mapping[str, Plates],
    axes: Mapping[str, int],
) -> jax.Array:
    """Return the log density of each of a site's observations given all the others."""
    own = terms[site]
    if not own.latents:
        return density
    remaining = [term for name, term in terms.items() if name != site and term.latents]
    remaining.append(
        dataclasses.replace(own, left_out=jnp.stack([jnp.zeros_like(density), density]))
    )
    while True:
        plates = max((term.plates for term in remaining), key=len)
        joined, remaining = _merge_group(remaining, plates, latent_plates)
        local = {name for name in joined.latents if latent_plates[name] == plates}
        over = tuple(axes[name] for name in sorted(local))
        whole = logsumexp(joined.whole, over, keepdims=True)
        left_out = joined.left_out
        if left_out is not None:
            left_out = logsumexp(left_out, over, keepdims=True)
        if not (rest := joined.latents - local):
            if left_out is not None:
                return left_out[1] - left_out[0]
            continue
        outer = frozenset().union(*(latent_plates[name] for name in rest))
        if not outer < plates:
            raise _unsupported(sorted(rest), "they are not in nested plates")
        inner = tuple(sorted(axis for _, axis in plates - outer))
        total, others = _leave_one_out_sums(
            whole, inner, tuple(sorted(axes[name] for name in rest))
        )
        remaining.append(_Term(outer, rest, total, None if left_out is None else left_out + others))


def _merge_group(
    terms: list[_Term], plates: Plates, latent_plates: Mapping[str, Plates]
) -> tuple[_Term, list[_Term]]:
    """Add up one group of terms that share latents of these plates. Also return the other terms."""
    group = [next(term for term in terms if term.plates == plates)]
    others = [term for term in terms if term is not group[0]]
    for member in group:  # it grows
        local = {name for name in member.latents if latent_plates[name] == plates}
        group += [term for term in others if term.latents & local]
        others = [term for term in others if not term.latents & local]
    left_out = None
    if any(term.left_out is not None for term in group):
        parts = (term.whole if term.left_out is None else term.left_out for term in group)
        left_out = functools.reduce(jnp.add, parts)
    latents = frozenset().union(*(term.latents for term in group))
    whole = functools.reduce(jnp.add, (term.whole for term in group))
    return _Term(plates, latents, whole, left_out), others


def _leave_one_out_sums(
    values: jax.Array, over: tuple[int, ...], latent_axes: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """Return the sum, and for each value the sum of the others, both less one constant.

    Without that constant a long sum would round one value away. Densities of zero are counted
    apart, since minus infinity cannot be subtracted.
    """
    is_zero = jnp.isneginf(values)
    finite, zeros = jnp.where(is_zero, 0, values), is_zero.sum(over, keepdims=True)
    total = finite.sum(over, keepdims=True)
    total -= total.max(latent_axes, keepdims=True)
    return jnp.where(zeros, -jnp.inf, total), jnp.where(zeros > is_zero, -jnp.inf, total - finite)


def _enumerate_support(distribution: Distribution, axis: int) -> jax.Array:
    """Return all values of a discrete distribution, along `axis`."""
    values = distribution.enumerate_support(expand=False)
    return values.reshape(-1, *(1,) * (-axis - 1), *distribution.event_shape)


def _sample_sites(trace: ModelTrace) -> ModelTrace:
    return {name: site for name, site in trace.items() if site["type"] == "sample"}


def _plates(site: SiteMessage) -> Plates:
    return frozenset((frame.name, frame.dim) for frame in site["cond_indep_stack"])


def _unsupported(names: Sequence[str], why: str) -> ValueError:
    return ValueError(
        f"Cannot sum {format_names(names)} out of the pointwise log-likelihood: {why}. Write the "
        "model with them summed out, as by MixtureSameFamily, or add draws of them from "
        "Predictive(..., infer_discrete=True)."
    )

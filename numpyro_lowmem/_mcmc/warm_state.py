"""Checking that a `post_warmup_state` is of a call's model and data, and warming up if not.

A state holds the energy and the gradient at its position, and a step size and a mass matrix
that suit its posterior. On another posterior the chain may never move, or move only after many
wrong draws. So such a run warms up again.
"""

import collections
import dataclasses

import jax
import numpy as np
from numpyro.infer.util import initialize_model

from .. import _upstream
from .._runtime.types import KernelState, PyTree
from .._tracing.hashing import dataflow, describe, tree_digest
from .._tracing.jaxpr import Traced
from .chains import chain_params
from .kernels import continuous_kernel, inner_kernels, is_library_method
from .request import Request
from .rounding import ChainPoint, Potential, roughest_line, rounding_floor

# An object that only continues from a state is often given little or no warmup.
_MIN_WARMUP, _MIN_WARMUP_WITHOUT_GRADIENTS = 200, 5000
# Two programs for one energy may differ by the first, plus the second times its rounding noise.
_ENERGY_TOLERANCE, _NOISE_TOLERANCE = 1e-3, 16
_MAX_ORIGINS = 4096

_origins: collections.OrderedDict[str, set[str]] = collections.OrderedDict()
"""The digests of the posteriors that recent runs sampled, by the digest of the last position."""


class StaleStateError(Exception):
    """The `post_warmup_state` is of another model, or of other data."""


def require_same_posterior(request: Request) -> None:
    """Raise unless the warm state is of this call's posterior. The kernel must be initialised."""
    state = request.warm_state
    assert state is not None
    point = ChainPoint.of(request.kernel, state, request.chains.count > 1)
    try:
        potential = Potential.of(request, state, point)
    except Exception as error:  # it has other latents; any other error comes again in `init`
        raise StaleStateError from error
    inner, _ = continuous_kernel(request.kernel, state)
    if potential and is_library_method(inner.sample) and not _energy_matches(potential, point):
        raise StaleStateError
    if _is_identified_by_energy(request, state):
        return
    origins = _origins.get(tree_digest(getattr(state, request.kernel.sample_field)))
    if origins and _posterior_digest(request, state, potential) not in origins:
        raise StaleStateError


def record_origin(request: Request, state: KernelState) -> None:
    """Record the posterior of a run's last state, unless the state's energy identifies it."""
    if _is_identified_by_energy(request, state):
        return
    point = ChainPoint.of(request.kernel, state, request.chains.count > 1)
    potential = Potential.of(request, state, point)
    key = tree_digest(getattr(state, request.kernel.sample_field))
    _origins[key] = _origins.pop(key, set()) | {_posterior_digest(request, state, potential)}
    while len(_origins) > _MAX_ORIGINS:
        _origins.popitem(last=False)


def with_new_warmup(request: Request) -> Request:
    """Add a warmup to the request. It starts at the state's position, if that fits the model."""
    assert request.warm_state is not None
    _, inner_state = continuous_kernel(request.kernel, request.warm_state)
    minimum = _MIN_WARMUP if hasattr(inner_state, "z_grad") else _MIN_WARMUP_WITHOUT_GRADIENTS
    steps, schedule, start = max(request.num_warmup, minimum), request.schedule, request.init_params
    if _fits_model(request, position := getattr(request.warm_state, request.kernel.sample_field)):
        start = chain_params(position, request.chains.count)
    return dataclasses.replace(
        request,
        warm_state=None,
        init_params=start,
        num_warmup=steps,
        schedule=dataclasses.replace(
            schedule, warmup_steps=steps, first_step=steps + schedule.first_step
        ),
    )


def _is_identified_by_energy(request: Request, state: KernelState) -> bool:
    """Return whether the state has the energy of all the data, and nothing else of them."""
    return hasattr(state, "potential_energy") and is_library_method(request.kernel.sample)


def _energy_matches(potential: Potential, point: ChainPoint) -> bool:
    if point.energy is None:
        return True
    error = abs(potential.at(point) - float(point.energy))
    if error <= _ENERGY_TOLERANCE + _NOISE_TOLERANCE * rounding_floor(point.energy):
        return True
    # A larger error would hold a chain back even if rounding had made it.
    return error < 1 and error <= _NOISE_TOLERANCE * roughest_line(potential, point).roughness


def _posterior_digest(request: Request, state: KernelState, potential: Potential | None) -> str:
    """Digest the potential, or for a kernel that has none, the whole step and the arguments."""
    arguments = {}
    if potential is None:
        chains = request.chains
        example = chains.unmapped(chains.select_lane(state, 0))
        traced = Traced.of(lambda given: request.kernel.sample(given, *request.call), example)
        arguments = describe(tuple(request.call), "")
    else:
        traced = potential.traced
    flows = dataflow(traced, list(map(str, range(len(traced.used)))))
    return str(hash((*(flow.digest for flow in flows), *arguments.items())))


def _fits_model(request: Request, position: PyTree) -> bool:
    """Return whether the model has just these latents, and a finite energy for every chain."""
    if any(inner_kernels(request.kernel)):
        return False
    count, shapes = request.chains.count, jax.tree.map(np.shape, request.init_params)
    potential = _upstream.potential_fn(request.kernel)
    if request.model is not None:
        args, kwargs = request.call
        try:
            start, potential, *_ = initialize_model(
                jax.random.key(0), request.model, model_args=args, model_kwargs=kwargs
            )
        except RuntimeError:  # only the kernel's own strategy finds a valid start
            return False
        shapes = jax.tree.map(lambda x: (count,) * (count > 1) + x.shape, start.z)
    if shapes is not None and shapes != jax.tree.map(np.shape, position):
        return False
    if potential is None or not is_library_method(request.kernel.sample):
        return True
    chains, potential = chain_params(position, count), request.chunking.wrapped(potential)
    energies = jax.lax.map(potential, chains) if count > 1 else potential(chains)
    return bool(np.isfinite(energies).all())

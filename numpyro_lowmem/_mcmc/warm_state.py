"""Whether a `post_warmup_state` belongs to a call's model and data, and what to do if not.

A state holds the energy and the gradient where its chain stands, and a step size and a mass matrix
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
from . import rounding
from .kernels import inner_kernels, is_stocks
from .request import Request, chain_params
from .rounding import ChainPoint, Potential, moving_part, point_of

# An object that only goes on from a state is often given no warmup, or next to none.
_LEAST_WARMUP, _LEAST_WITHOUT_GRADIENTS = 200, 5000
# Two programs for one energy differ by this much, and by so many times its rounding noise.
_SAME_ENERGY, _SAME_NOISE = 1e-3, 16
_MOST_REMEMBERED = 4096

_origins: collections.OrderedDict[str, set[str]] = collections.OrderedDict()
"""For the positions at which recent runs ended, digests of the posteriors that they sampled."""


class OtherPosterior(Exception):
    """The `post_warmup_state` is of another model, or of other data."""


def require_own_state(request: Request) -> None:
    """Raise `OtherPosterior` unless this call has the state's posterior. The kernel is ready."""
    state = request.warm_state
    assert state is not None
    point = point_of(request.kernel, state, request.chains.count > 1)
    try:
        potential = Potential.of(request, state, point)
    except Exception as error:  # it has other latents; any other error comes again in `init`
        raise OtherPosterior from error
    inner, _ = moving_part(request.kernel, state)
    if potential and is_stocks(inner.sample) and not _has_its_energy(potential, point):
        raise OtherPosterior
    if _shows_its_posterior(request, state):
        return
    origins = _origins.get(tree_digest(getattr(state, request.kernel.sample_field)))
    if origins and _posterior_digest(request, state, potential) not in origins:
        raise OtherPosterior


def remember_origin(request: Request, state: KernelState) -> None:
    """Note which posterior a run's last state is of, where the state itself does not show that."""
    if _shows_its_posterior(request, state):
        return
    point = point_of(request.kernel, state, request.chains.count > 1)
    potential = Potential.of(request, state, point)
    key = tree_digest(getattr(state, request.kernel.sample_field))
    _origins[key] = _origins.pop(key, set()) | {_posterior_digest(request, state, potential)}
    while len(_origins) > _MOST_REMEMBERED:
        _origins.popitem(last=False)


def warming_up_again(request: Request) -> Request:
    """The request with a warmup, from where the state's chains stand if they fit the model."""
    assert request.warm_state is not None
    _, moving = moving_part(request.kernel, request.warm_state)
    least = _LEAST_WARMUP if hasattr(moving, "z_grad") else _LEAST_WITHOUT_GRADIENTS
    steps, schedule, start = max(request.num_warmup, least), request.schedule, request.init_params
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


def _shows_its_posterior(request: Request, state: KernelState) -> bool:
    """Whether it records the energy of all the data, and nothing else is bound to them."""
    return hasattr(state, "potential_energy") and is_stocks(request.kernel.sample)


def _has_its_energy(potential: Potential, point: ChainPoint) -> bool:
    if point.energy is None:
        return True
    error = abs(potential.at(point) - float(point.energy))
    if error <= _SAME_ENERGY + _SAME_NOISE * rounding.last_rounding(point.energy):
        return True
    # A larger error would hold a chain back even if rounding had made it.
    return error < 1 and error <= _SAME_NOISE * rounding.roughest_line(potential, point).roughness


def _posterior_digest(request: Request, state: KernelState, potential: Potential | None) -> str:
    """Of a kernel that shows no potential, the whole step and the arguments count."""
    arguments = {}
    if potential is None:
        chains = request.chains
        one = chains.of_chain(chains.of_lane(state, 0))
        traced = Traced.of(lambda given: request.kernel.sample(given, *request.call), one)
        arguments = describe(tuple(request.call), "")
    else:
        traced = potential.traced
    flows = dataflow(traced, list(map(str, range(len(traced.used)))))
    return str(hash((*(flow.digest for flow in flows), *arguments.items())))


def _fits_model(request: Request, position: PyTree) -> bool:
    """Whether the model has just these latents, and every chain can move from there."""
    if any(inner_kernels(request.kernel)):
        return False
    count, like = request.chains.count, request.init_params
    potential = _upstream.potential_fn(request.kernel)
    if request.model is not None:
        args, kwargs = request.call
        try:
            start, potential, *_ = initialize_model(
                jax.random.key(0), request.model, model_args=args, model_kwargs=kwargs
            )
        except RuntimeError:  # only the kernel's own strategy finds a valid start
            return False
        like = jax.tree.map(lambda x: np.broadcast_to(0, (count,) * (count > 1) + x.shape), start.z)
    if like is not None and jax.tree.map(np.shape, like) != jax.tree.map(np.shape, position):
        return False
    if potential is None or not is_stocks(request.kernel.sample):
        return True
    chains, potential = chain_params(position, count), request.chunking.wrapped(potential)
    energies = jax.lax.map(potential, chains) if count > 1 else potential(chains)
    return bool(np.isfinite(energies).all())

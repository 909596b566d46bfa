"""`loo`: leave-one-out cross-validation with no matrix of draws by observations."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpyro import handlers
from numpyro.distributions import Unit

from .._arrays.draw_array import budget_for
from .._arrays.origin import Origin, origin_of
from .._collect.placement import BLOCK_BYTES
from .._diagnostics.efficiency import relative_efficiency
from .._diagnostics.psis import Pointwise, StreamingPsis, bytes_per_observation
from .._job.surroundings import in_force
from .._map.batches import map_batches
from .._map.filling import bar
from .._map.guard import Guard
from .._map.likelihood import trace_marginal_likelihood
from .._map.mapper import Mapper
from .._map.samples import Samples, as_dict
from .._pickles import stable
from .._runtime.budget import Budget, release_freed_memory
from .._runtime.devices import move_to, to_host
from .._runtime.messages import listing, suggest, warn
from .._runtime.options import Options
from .._runtime.sizes import Bytes, MiB, even_split
from .._runtime.types import Arguments, DeviceName, Model
from .._tracing.arguments import checked_call
from .._tracing.compiling import cache_of
from .._tracing.digests import data_digests
from .._tracing.models import plate_dims
from .loo_result import Loo

# Tails take half the budget, but no more than this: another pass costs less than a crash.
_MOST_TAIL_BYTES = 1024 * MiB


@stable
def loo(
    model: Model,
    samples: Any,
    *,
    model_args: tuple[Any, ...] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
    site: str | None = None,
    reff: float | None = None,
    memory_budget: Bytes | None = None,
    device: DeviceName | None = None,
) -> Loo:
    """Estimate the expected log predictive density by Pareto-smoothed importance sampling.

    It keeps two running sums and the tail of the weights for each observation. If the tails
    exceed the budget, it takes the observations in tiles, with a pass over the draws for each.
    Discrete latents that the sampler enumerated are summed out.

    :param samples: draws grouped by chain, a `Run`, or an `MCMC`.
    :param params: the fitted values of the model's `numpyro.param` sites.
    :param site: the observed site, if the model has several.
    :param reff: the relative efficiency, which sets the tails' length. By default, the ESS of the
        mean over the number of draws, averaged over the elements of the latents; 1 for one chain.
    """
    arrays = as_dict(samples, group_by_chain=True)
    origin = origin_of(arrays.values())
    front = origin and (origin.num_chains, origin.num_draws)
    if any(np.ndim(x) < 2 or (front and np.shape(x)[:2] != front) for x in arrays.values()):
        raise ValueError("loo needs draws grouped by chain: get_samples(group_by_chain=True).")
    draws, call = Samples.of(arrays, 2), checked_call(model, model_args, model_kwargs)
    budget = budget_for(arrays, memory_budget)
    if not isinstance(params, Mapping | None):
        raise TypeError(
            f"params must be a dict, such as result.params, not {type(params).__name__}."
        )
    with in_force(Options(), Options(device=device), (call, params)) as device:
        guard = Guard(model, draws, redraw=None)
        if params is not None:
            guard.fn = handlers.substitute(model, move_to(dict(params), device))
        traced = trace_marginal_likelihood(guard, draws, move_to(call, device))
        site = _choose_site(site, list(traced.shapes), guard)
        _warn_of_another_fit(origin, guard, call)
        if guard.unfitted:
            warn(
                f"The param {listing(guard.unfitted)} has no fitted value, so LOO is that of its "
                "initial value. Pass the fit's result as params=."
            )
        if reff is None:
            is_latent = (name for name, msg in guard.sites.items() if msg["type"] == "sample")
            latents = {name: draws.arrays[name] for name in is_latent if name in draws.arrays}
            reff = relative_efficiency(latents, budget)
        half, function = budget.halved(), traced.only_site(site)  # the other is for the tails
        mapper = Mapper(function, draws.rows(), budget=half, cache=cache_of(model), device=device)
        shape = traced.shapes[site].shape
        dims = plate_dims(guard.sites).get(site, [])[: len(shape)]
        result = Loo.of(site, shape, dims, _smooth(mapper, draws, reff, budget), draws.count, reff)
    result.warn_if_unreliable()
    return result


def _warn_of_another_fit(origin: Origin | None, guard: Guard, call: Arguments) -> None:
    """Mixing up models is the usual slip in a comparison, and gives numbers that look sound."""
    if origin is None:
        return
    remedy = "LOO is valid only for the model and the data that were fitted."
    if unused := [name for name in origin.latents if name not in guard.sites]:
        warn(f"The run has the latent {listing(unused)}, which this model does not. {remedy}")
    elif origin.data and origin.data != data_digests(call):
        warn(f"The arrays in model_args and model_kwargs are not those of the run. {remedy}")


def _choose_site(site: str | None, observed: list[str], guard: Guard) -> str:
    if site is not None:
        if site not in observed:
            raise ValueError(f"The model has no observed site {site!r}. {suggest(site, observed)}")
        return site
    # A factor is an observed site too, but not data that could be left out.
    data = [name for name in observed if not _is_factor(guard.sites[name]["fn"])]
    if not data:
        raise ValueError(
            "The model has no observed site with these arguments. Pass the data in model_args or "
            "model_kwargs. If the likelihood is a numpyro.factor, name it with site=."
        )
    if len(data) > 1:
        raise ValueError(
            f"The model observes {listing(data)}. Choose one, as in site={data[-1]!r}."
        )
    return data[0]


def _is_factor(distribution: Any) -> bool:
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    return isinstance(distribution, Unit)


def _smooth(mapper: Mapper, draws: Samples, reff: float, budget: Budget) -> Iterator[Pointwise]:
    """One result for each tile of observations, in order."""
    (row,), (chains, per_chain) = mapper.function.results, draws.batch_shape
    size = math.prod(row.shape)
    each = bytes_per_observation(chains, per_chain, reff, row.dtype)
    rows = min(BLOCK_BYTES, budget.batch_in_passing) // max(size * row.dtype.itemsize, 1)
    mapper.fit(max(min(rows, per_chain), 1))
    # Where a single draw takes more than the mapper's half, the tails make way.
    for_tails = budget.halved() if mapper.can_overlap else budget.halved().halved()
    width = even_split(size, max(for_tails.at_most(_MOST_TAIL_BYTES).nbytes // each, 1))
    spans = [(chain * per_chain, (chain + 1) * per_chain) for chain in range(chains)]
    with bar(draws.count * math.ceil(size / width), "loo") as shown:

        def one_pass(tile: slice) -> Pointwise:
            count = tile.stop - tile.start
            psis = StreamingPsis(
                chains, per_chain, count, reff=reff, dtype=row.dtype, memory_budget=for_tails
            )
            with ThreadPoolExecutor(1, thread_name_prefix="lowmem-psis") as thread:
                last: Future[Any] = thread.submit(int)

                def consume(start: int, count: int, arrays: list[Any]) -> Future[Any]:
                    nonlocal last
                    last.result()
                    shown.update(count)
                    block = to_host(arrays[0])[:count].reshape(count, size)
                    last = thread.submit(psis.update, block[:, tile])
                    return last

                map_batches(mapper, spans, consume)
                last.result()
            return psis.finish()

        for start in range(0, size, width):
            yield one_pass(slice(start, min(start + width, size)))
            release_freed_memory()

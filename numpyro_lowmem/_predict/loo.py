"""`loo`: leave-one-out cross-validation with no matrix of draws by observations."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpyro import handlers

from .._arrays.draw_array import budget_for
from .._arrays.origin import Origin, origin_of
from .._chunked.steps import Chunking
from .._diagnostics.efficiency import relative_efficiency
from .._job.retrying import chunking_if_needed
from .._job.surroundings import in_force
from .._map.function import DrawFunction
from .._map.guard import Guard
from .._map.likelihood import trace_marginal_likelihood
from .._map.samples import Samples, as_dict
from .._pickles import stable
from .._results import kept_loo
from .._results.saving import save_beside
from .._runtime.budget import Budget
from .._runtime.devices import move_to
from .._runtime.messages import listing, suggest
from .._runtime.options import Options
from .._runtime.sizes import Bytes
from .._runtime.types import Arguments, Device, DeviceName, Model
from .._store.addresses import StorePath
from .._store.location import Location
from .._store.target import Target
from .._tracing.arguments import checked_call
from .._tracing.compiling import cache_of
from .._tracing.digests import data_digests
from .._tracing.models import plate_dims
from .destination import segment_of_run
from .forecast import refuse_before_tracing
from .loo_params import missing_params
from .loo_result import Loo
from .row_tiles import RowTiles
from .smoothing import Smoother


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
    store: StorePath | None = None,
) -> Loo:
    """Estimate the expected log predictive density by Pareto-smoothed importance sampling.

    It keeps two running sums and the tail of the weights for each observation. If the tails
    exceed the budget, it takes the observations in tiles, with a pass over the draws for each.
    For a `chunked` model the tiles are rows, so each observation is computed once.
    Discrete latents that the sampler enumerated are summed out.

    :param model: the model that was fitted.
    :param samples: draws grouped by chain, a `Run`, or an `MCMC`.
    :param model_args: the model's arguments.
    :param model_kwargs: the model's keywords.
    :param params: the values of the model's `numpyro.param` sites that the draws were made with.
        They may be left out where the run's model is at hand.
    :param site: the observed site, if the model has several.
    :param reff: the relative efficiency, which sets the tails' length. By default, the ESS of the
        mean over the number of draws, averaged over the elements of the latents; 1 for one chain.
    :param memory_budget: the most host memory to hold, in bytes or as text such as `"2GB"`.
    :param device: where to compute. By default, where the data is.
    :param store: the run's own store, to keep the result in for its report. It replaces an earlier
        one of the same site.
    :return: a `Loo`. A Pareto k that is too high gives a warning.
    :raises ValueError: if the draws are not grouped by chain or do not fit the model, the site is
        not clear, or the model, its params, the data or `store` is not the run's.
    :raises MemoryError: if one draw cannot fit. It names the cause and the remedy.
    :raises StoreError: if `store` cannot be written, as while it is being sampled into.
    """
    arrays = as_dict(samples, group_by_chain=True)
    origin = origin_of(arrays.values())
    front = origin and (origin.num_chains, origin.num_draws)
    if any(np.ndim(x) < 2 or (front and np.shape(x)[:2] != front) for x in arrays.values()):
        raise ValueError("loo needs draws grouped by chain: get_samples(group_by_chain=True).")
    draws, call = Samples.of(arrays, 2), checked_call(model, model_args, model_kwargs)
    budget = budget_for(arrays, memory_budget)
    target = None if store is None else _beside_the_run(Location(store), draws)
    if not isinstance(params, Mapping | None):
        raise TypeError(
            f"params must be a dict, such as result.params, not {type(params).__name__}."
        )
    with in_force(Options(), Options(device=device), (call, params)) as device:
        call, params = move_to((call, dict(params or {})), device)
        _require_fitted_data(origin, call)
        with_room = functools.partial(_with_room, model, params, draws, call, site, device)
        owner, model = (
            model,
            chunking_if_needed(with_room, Chunking.of(model, call=call), model, call),
        )
        guard, traced = _trace(model, params, draws, call)
        site = _choose_site(site, list(traced.shapes), guard)
        _require_fitted_latents(origin, guard, draws)
        if missing := missing_params(_with_params(model, params), guard, samples, draws, call):
            params |= move_to(missing, device)
            guard, traced = _trace(model, params, draws, call)
        if reff is None:
            is_latent = (name for name, msg in guard.sites.items() if msg["type"] == "sample")
            latents = {name: draws.arrays[name] for name in is_latent if name in draws.arrays}
            reff = relative_efficiency(latents, budget)
        shape = traced.shapes[site].shape
        dims = plate_dims(guard.sites).get(site, [])[: len(shape)]
        smoother = Smoother(reff, budget, cache_of(owner), device)
        if (tiles := RowTiles.of(traced.only_site(site))) is None:
            found = smoother.whole(traced.only_site(site), draws)
        else:
            found = smoother.by_rows(tiles, traced.shapes[site], draws)
        result = Loo.of(site, shape, dims, found, draws.count, reff)
        result = result if tiles is None else _with_rows_on(tiles.axis, result)
    if target is not None:
        _keep(result, target, budget)
    result.warn_if_unreliable()
    return result


def _beside_the_run(root: Location, draws: Samples) -> Target:
    target = Target(root, segment=segment_of_run(root, draws))
    root.require_writable()
    return target


def _keep(result: Loo, target: Target, budget: Budget) -> None:
    totals = {name: getattr(result, name) for name in ("site", "n_samples")}
    totals |= {name: str(float(getattr(result, name))) for name in kept_loo.NUMBERS}
    arrays = {"elpd_i": result.elpd_i, "pareto_k": result.pareto_k}
    name = kept_loo.table_for(target.location, result.site)
    save_beside(kept_loo.as_table(name, totals, arrays, result.dims, budget), target)


def _with_params(model: Model, params: dict[str, Any]) -> Model:
    return handlers.substitute(model, params) if params else model


def _trace(
    model: Model, params: dict[str, Any], draws: Samples, call: Arguments
) -> tuple[Guard, DrawFunction]:
    guard = Guard(_with_params(model, params), draws, None, params=params, deterministic=True)
    return guard, trace_marginal_likelihood(guard, draws, call)


def _with_room(
    model: Model,
    params: dict[str, Any],
    draws: Samples,
    call: Arguments,
    site: str | None,
    device: Device | None,
    chunking: Chunking,
) -> Model:
    """The model, in chunks if `chunking` says so. It raises if a draw cannot fit."""
    model = chunking.wrapped(model)

    def trace(call: Arguments) -> DrawFunction:
        _, traced = _trace(model, params, draws, call)
        return traced.only_site(site) if site is not None and site in traced.shapes else traced

    refuse_before_tracing(trace, model, call, device, draws.count, chunking, params=params)
    chunking.announce()
    return model


def _require_fitted_data(origin: Origin | None, call: Arguments) -> None:
    if origin is not None and origin.data and origin.data != data_digests(call):
        raise ValueError(
            "The arrays in model_args and model_kwargs are not those of the run. LOO is valid only "
            "for the data that was fitted: on other data it cannot be kept or compared. Pass "
            "what was given to `run`, or score new data with log_likelihood."
        )


def _require_fitted_latents(origin: Origin | None, guard: Guard, draws: Samples) -> None:
    """Mixing up models is the usual slip in a comparison, and gives numbers that look sound."""
    if origin is None:
        return
    latents = (name for name, site in guard.sites.items() if site["type"] == "sample")
    if any(name in draws.sampled and name not in origin.latents for name in latents):
        return  # the run was of a reparameterised form, which computed this latent from its own
    if unused := [name for name in origin.latents if name not in guard.sites]:
        raise ValueError(
            f"The run has the latent {listing(unused)}, which this model does not. LOO is valid "
            "only for the model that was fitted: pass that one, with the arguments that it had."
        )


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
    return tuple(distribution.event_shape)[-1:] == (0,)


def _with_rows_on(axis: int, result: Loo) -> Loo:
    """Its arrays have been filled as if the rows were their first axis."""

    def arranged(values: np.ndarray) -> np.ndarray:
        return np.moveaxis(values.reshape(np.moveaxis(values, axis, 0).shape), 0, axis)

    elpd_i, pareto_k = arranged(result.elpd_i), arranged(result.pareto_k)
    return dataclasses.replace(result, elpd_i=elpd_i, pareto_k=pareto_k)

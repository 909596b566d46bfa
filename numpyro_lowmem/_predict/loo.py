"""`loo`: leave-one-out cross-validation with no matrix of draws by observations."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.distributions import Distribution

from .._arrays.draw_array import budget_for
from .._arrays.origin import Origin, origin_of
from .._chunked.chunking import Chunking
from .._diagnostics.psis import Pointwise
from .._diagnostics.summary import relative_efficiency
from .._fingerprint.compare import compare_model
from .._map.function import DrawFunction, DrawsLike, Samples, get_draws_dict
from .._map.pointwise import trace_marginal_likelihood
from .._map.validation import RequireLatents
from .._memory.auto_chunk import retry_in_chunks
from .._pickles import stable
from .._results import side_tables
from .._results.recompute import ModelCall
from .._results.run import Run
from .._results.save import save_side_table
from .._runtime.budget import Budget
from .._runtime.devices import applying_options, move_to
from .._runtime.messages import escape_unprintable, format_names, require_extra, suggest, warn
from .._runtime.options import Bytes, Options
from .._runtime.types import Arguments, Device, DeviceName, Model, Params, PRNGKey, PyTree
from .._store.backends import StorePath
from .._store.location import Location
from .._store.target import Target
from .._tracing.compile import cache_of
from .._tracing.hashing import data_digests
from .._tracing.jaxpr import Traced
from .._tracing.model_args import validate_call
from .._tracing.model_trace import plate_dims, trace_given
from .loo_passes import PsisPasses, RowTiles
from .memory import check_tracing_memory
from .predictive import segment_of_run

_FITTED_MODEL_ONLY = "LOO is valid only for the model that was fitted."


@stable
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Loo:
    """A PSIS-LOO estimate. The arrays have the shape of the site's log-likelihood."""

    site: str
    """The observed site."""
    elpd: float
    """The expected log predictive density, summed over the observations."""
    se: float
    """The standard error of `elpd`."""
    p: float
    """The effective number of parameters."""
    elpd_i: np.ndarray
    """Each observation's share of `elpd`."""
    pareto_k: np.ndarray
    """For each observation, how heavy the tail of its weights is. It is NaN where no tail could be
    fitted, as for a constant log-likelihood."""
    good_k: float
    """The largest Pareto k that can be trusted with this many draws."""
    reff: float
    """The relative efficiency of the draws."""
    n_samples: int
    """The number of draws, of all chains."""
    dims: tuple[str, ...]
    """The names of the arrays' axes."""

    @classmethod
    def of(
        cls,
        site: str,
        shape: tuple[int, ...],
        plates: Sequence[str | None],
        tiles: Iterable[Pointwise],
        n_samples: int,
        reff: float,
    ) -> "Loo":
        """Gather the results of each tile of observations.

        :meta private:
        """
        if not math.prod(shape):
            raise ValueError(f"The site {site!r} has no observations.")
        elpd, k, p, done = np.empty(shape), np.empty(shape), 0.0, 0
        for tile in tiles:
            place = slice(done, done + len(tile.elpd))
            elpd.reshape(-1)[place], k.reshape(-1)[place] = tile.elpd, tile.pareto_k
            p, done = p + float((tile.lppd - tile.elpd).sum()), place.stop
        named = dict(enumerate(plates))
        dims = tuple(named.get(axis) or f"{site}_dim_{axis}" for axis in range(len(shape)))
        # As in ArviZ 1.x. ArviZ 0.23 takes the variance with ddof=0.
        se = math.sqrt(elpd.size * elpd.var(ddof=1)) if elpd.size > 1 else math.nan
        good_k = min(1 - 1 / math.log10(n_samples), 0.7)
        return cls(site, float(elpd.sum()), se, p, elpd, k, good_k, reff, n_samples, dims)

    @property
    def warning(self) -> bool:
        """Whether some observation's estimate cannot be trusted."""
        return bool((self.pareto_k > self.good_k).any())

    def warn_if_unreliable(self) -> None:
        """Repeat the warnings that `loo` gave about a high or a missing Pareto k."""
        total = self.pareto_k.size
        if self.warning:
            warn(
                f"Pareto k is greater than {self.good_k:.2f} for "
                f"{(self.pareto_k > self.good_k).sum():,} of {total:,} observations, so their LOO "
                "estimates are unreliable. They are highly influential: see .pareto_k, and "
                "consider a more robust likelihood, or K-fold cross-validation."
            )
        if unfitted := int(np.isnan(self.pareto_k).sum()):
            warn(
                f"Pareto k is NaN for {unfitted:,} of {total:,} observations, whose log-likelihood "
                "is constant (as under a mask), not finite or extremely spread."
            )
        if total == 1:
            warn(
                f"{self.site!r} has a single log-likelihood per draw, so there is nothing to leave "
                "out but all of it. Use a plate for its observations, and not to_event."
            )

    def to_arviz(self) -> Any:
        """Convert the estimate to ArviZ's form.

        :return: the `ELPDData` of the installed ArviZ, which `az.compare` takes.
        :raises ImportError: without the `arviz` extra.
        """
        arviz, xarray = require_extra("arviz"), require_extra("xarray")
        coords = {
            dim: np.arange(size) for dim, size in zip(self.dims, self.elpd_i.shape, strict=True)
        }
        elpd_i, pareto_k = (
            xarray.DataArray(values, coords, self.dims, name=self.site)
            for values in (self.elpd_i, self.pareto_k)
        )
        shared = {
            "n_samples": self.n_samples,
            "n_data_points": self.elpd_i.size,
            "warning": self.warning,
        }
        rest = {"pareto_k": pareto_k, "scale": "log", "good_k": self.good_k}
        if arviz.__version__.startswith("0."):
            totals = {"elpd_loo": self.elpd, "se": self.se, "p_loo": self.p}
            return arviz.ELPDData({**totals, **shared, "loo_i": elpd_i, **rest})
        utils = require_extra("arviz_stats.utils")
        totals = {"elpd": self.elpd, "se": self.se, "p": self.p}
        if hasattr(utils, "ELPDDataLOO"):
            return utils.ELPDDataLOO(**totals, **shared, elpd_i=elpd_i, **rest)
        return utils.ELPDData(kind="loo", **totals, **shared, elpd_i=elpd_i, **rest)

    def __repr__(self) -> str:
        high = int((self.pareto_k > self.good_k).sum())
        return (
            f"Loo({self.site!r}: elpd={self.elpd:.2f}, se={self.se:.2f}, p={self.p:.2f}; "
            f"Pareto k > {self.good_k:.2f} for {high:,} of {self.pareto_k.size:,} observations)"
        )


@stable
def loo(
    model: Model,
    samples: DrawsLike,
    *,
    model_args: tuple[object, ...] = (),
    model_kwargs: Mapping[str, object] | None = None,
    params: Mapping[str, PyTree] | None = None,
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
    arrays = get_draws_dict(samples, group_by_chain=True)
    origin = origin_of(arrays.values())
    batch_shape = origin and (origin.num_chains, origin.num_draws)
    if any(
        np.ndim(x) < 2 or (batch_shape and np.shape(x)[:2] != batch_shape) for x in arrays.values()
    ):
        raise ValueError("loo needs draws grouped by chain: get_samples(group_by_chain=True).")
    draws, call = Samples.of(arrays, 2), validate_call(model, model_args, model_kwargs)
    budget = budget_for(arrays, memory_budget)
    target = None if store is None else _target_in_run(Location(store), draws)
    if not isinstance(params, Mapping | None):
        raise TypeError(
            f"params must be a dict, such as result.params, not {type(params).__name__}."
        )
    with applying_options(Options(), Options(device=device), (call, params)) as device:
        call, params = move_to((call, dict(params or {})), device)
        _require_fitted_data(origin, call)
        require_room = functools.partial(_require_room, model, params, draws, call, site, device)
        owner = model
        model = retry_in_chunks(require_room, Chunking.of(model, call=call), model, call)
        checker, traced = _trace(model, params, draws, call)
        site = _choose_site(site, list(traced.shapes), checker)
        _require_fitted_latents(origin, checker, draws)
        if missing := _missing_params(_with_params(model, params), checker, samples, draws, call):
            params |= move_to(missing, device)
            checker, traced = _trace(model, params, draws, call)
        if reff is None:
            is_latent = (name for name, msg in checker.sites.items() if msg["type"] == "sample")
            latents = {name: draws.arrays[name] for name in is_latent if name in draws.arrays}
            reff = relative_efficiency(latents, budget)
        shape = traced.shapes[site].shape
        dims = plate_dims(checker.sites).get(site, [])[: len(shape)]
        passes = PsisPasses(reff, budget, cache_of(owner), device)
        function = traced.only_site(site)
        if (tiles := RowTiles.of(function)) is None:
            found = passes.whole(function, draws)
        else:
            found = passes.by_rows(tiles, traced.shapes[site], draws)
        result = Loo.of(site, shape, dims, found, draws.count, reff)
        result = result if tiles is None else _restore_row_axis(tiles.axis, result)
    if target is not None:
        _save(result, target, budget)
    result.warn_if_unreliable()
    return result


def _target_in_run(root: Location, draws: Samples) -> Target:
    target = Target(root, segment=segment_of_run(root, draws))
    root.require_writable()
    return target


def _save(result: Loo, target: Target, budget: Budget) -> None:
    totals = {name: getattr(result, name) for name in ("site", "n_samples")}
    totals |= {name: str(float(getattr(result, name))) for name in side_tables.LOO_TOTALS}
    arrays = {"elpd_i": result.elpd_i, "pareto_k": result.pareto_k}
    name = side_tables.loo_table_name(target.location, result.site)
    save_side_table(side_tables.loo_to_table(name, totals, arrays, result.dims, budget), target)


def _with_params(model: Model, params: Params) -> Model:
    return handlers.substitute(model, params) if params else model


def _trace(
    model: Model, params: Params, draws: Samples, call: Arguments
) -> tuple[RequireLatents, DrawFunction]:
    checker = RequireLatents(
        _with_params(model, params), draws, None, params=params, deterministic=True
    )
    return checker, trace_marginal_likelihood(checker, draws, call)


def _require_room(
    model: Model,
    params: Params,
    draws: Samples,
    call: Arguments,
    site: str | None,
    device: Device | None,
    chunking: Chunking,
) -> Model:
    """Return the model as `chunking` wraps it. Raise `DoesNotFit` if one draw cannot fit."""
    model = chunking.wrapped(model)

    def trace(call: Arguments) -> DrawFunction:
        _, traced = _trace(model, params, draws, call)
        return traced.only_site(site) if site is not None and site in traced.shapes else traced

    check_tracing_memory(trace, model, call, device, draws.count, chunking, params=params)
    chunking.announce()
    return model


def _choose_site(site: str | None, observed: list[str], checker: RequireLatents) -> str:
    if site is not None:
        if site not in observed:
            raise ValueError(f"The model has no observed site {site!r}. {suggest(site, observed)}")
        return site
    # A factor is an observed site too, but not data that could be left out.
    data = [name for name in observed if not _is_factor(checker.sites[name]["fn"])]
    if not data:
        raise ValueError(
            "The model has no observed site with these arguments. Pass the data in model_args or "
            "model_kwargs. If the likelihood is a numpyro.factor, name it with site=."
        )
    if len(data) > 1:
        raise ValueError(
            f"The model observes {format_names(data)}. Choose one, as in site={data[-1]!r}."
        )
    return data[0]


def _is_factor(distribution: Distribution) -> bool:
    return tuple(distribution.event_shape)[-1:] == (0,)


def _restore_row_axis(axis: int, result: Loo) -> Loo:
    """Rearrange a result whose arrays were filled as if the rows were their first axis."""

    def arranged(values: np.ndarray) -> np.ndarray:
        return np.moveaxis(values.reshape(np.moveaxis(values, axis, 0).shape), 0, axis)

    elpd_i, pareto_k = arranged(result.elpd_i), arranged(result.pareto_k)
    return dataclasses.replace(result, elpd_i=elpd_i, pareto_k=pareto_k)


def _require_fitted_data(origin: Origin | None, call: Arguments) -> None:
    if origin is not None and origin.data and origin.data != data_digests(call):
        raise ValueError(
            "The arrays in model_args and model_kwargs are not those of the run. LOO is valid only "
            "for the data that was fitted: on other data it cannot be kept or compared. Pass "
            "what was given to `run`, or score new data with log_likelihood."
        )


def _require_fitted_latents(origin: Origin | None, checker: RequireLatents, draws: Samples) -> None:
    """Raise if the run has a latent that the model lacks.

    Mixing up models is the usual mistake in a comparison, and gives numbers that look sound.
    """
    if origin is None:
        return
    latents = (name for name, site in checker.sites.items() if site["type"] == "sample")
    if any(name in draws.sampled and name not in origin.latents for name in latents):
        return  # the run was of a reparameterised form, which computed this latent from its own
    if unused := [name for name in origin.latents if name not in checker.sites]:
        raise ValueError(
            f"The run has the latent {format_names(unused)}, which this model does not. LOO is "
            "valid only for the model that was fitted: pass that one, with the arguments that it "
            "had."
        )


def _missing_params(
    model: Model, checker: RequireLatents, source: object, draws: Samples, call: Arguments
) -> dict[str, PyTree]:
    """Return the run's values for the params not given. Raise if one may not be the run's.

    :param model: the model with the user's params, which `checker` has recorded.
    :param source: the user's `samples` argument.
    """
    sites = checker.sites.items()
    names = [name for name, site in sites if site["type"] == "param" and name not in draws.arrays]
    if not names:
        return {}
    fitted = _params_of_run(source, draws, call)
    if not set(names) <= set(fitted) and _is_stored_model(source, model, call, names):
        return {}
    if unknown := [name for name in checker.unfitted if name not in fitted]:
        raise ValueError(
            f"The param {format_names(unknown)} has no fitted value, and the draws do not say "
            f"which they were made with. {_FITTED_MODEL_ONLY} Pass those values as params=."
        )
    own = _constant_params(model, draws, call)
    given = (name for name in own if name in fitted and name not in checker.unfitted)
    if other := [name for name in given if not _allclose(own[name], fitted[name])]:
        raise ValueError(
            f"The draws were made with another value of the param {format_names(other)}. "
            f"{_FITTED_MODEL_ONLY} Leave it out of params=, or sample again with this value."
        )
    return {name: fitted[name] for name in checker.unfitted}


def _params_of_run(source: object, draws: Samples, call: Arguments) -> dict[str, PyTree]:
    """Return the params of the model that was sampled, if that model is still available."""
    if (run := ModelCall.for_origin(draws.origin)) is not None:
        return {} if run.changes() else _constant_params(run.model, draws, run.arguments)
    if (model := getattr(getattr(source, "sampler", None), "model", None)) is not None:
        with contextlib.suppress(TypeError):  # stock's `MCMC` may have run it with other arguments
            return _constant_params(model, draws, call)
    return {}


def _is_stored_model(source: object, model: Model, call: Arguments, names: list[str]) -> bool:
    """Return whether a store's fingerprint confirms the model. Raise if it shows another."""
    if not isinstance(source, Run) or (segment := source._posterior.segment) is None:
        return False
    try:
        faults = compare_model(segment, source._posterior.info, model, call).faults
    except ValueError:  # it has no record of a model that can be compared
        return False
    if faults:
        raise ValueError(
            f"With these values of the param {format_names(names)}, this is not the model that the "
            f"draws were made with: {escape_unprintable(faults[0])}. {_FITTED_MODEL_ONLY} Pass the "
            "run's values as params=."
        )
    return True


def _constant_params(model: Model, draws: Samples, call: Arguments) -> dict[str, PyTree]:
    """Return the values of a model's params, except those that depend on a key or a latent."""

    def params(key: PRNGKey, draw: Mapping[str, PyTree]) -> dict[str, PyTree]:
        sites = trace_given(handlers.seed(model, key), draw, call).items()
        return {name: site["value"] for name, site in sites if site["type"] == "param"}

    inputs = jax.random.key(0), draws.by_site(draws.row_shapes())
    traced, found = Traced.of(params, *inputs), {}
    for name, tree in jax.tree.unflatten(traced.structure, range(len(traced.leaf_shapes))).items():
        leaves, structure = jax.tree.flatten(tree)
        if not any((part := traced.only(leaves)).used):
            found[name] = jax.tree.unflatten(structure, part(*inputs))
    return found


def _allclose(one: PyTree, other: PyTree) -> bool:
    """Compare up to rounding, since a value may have been saved or cast."""
    first, second = jax.tree.leaves(one), jax.tree.leaves(other)
    return len(first) == len(second) and all(
        np.shape(a) == np.shape(b) and np.allclose(a, b, 1e-6, 0, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )

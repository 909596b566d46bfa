"""Scale a minibatch's likelihood up to the whole data set, or refuse where no scale is right."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.primitives import Messenger

from .. import _patches
from .._runtime.messages import format_names
from .._runtime.types import Model, ModelTrace, PyTree, SiteMessage
from .._tiling.graph import Graph, Value
from .._tracing.jaxpr import Traced
from .._tracing.model_trace import arrays_in, at_fixed_point, log_prob_of
from .row_analysis import GrowthAnalysis, GrowthTerm, RowAxes, RowStatistic

BatchModel = Callable[[PyTree], object]
"""A model or a guide, as a function of a batch alone."""

_RTOL = 1e-3


@dataclasses.dataclass(frozen=True)
class BatchUse:
    """How one sample site depends on a minibatch."""

    shape: tuple[int, ...]
    is_observed: bool
    plates: frozenset[str]
    plate_scale: float
    """The scale from plates that subsample as many rows as the batch has."""
    own_scale: float | None
    """The scale from `handlers.scale`, or `None` if that is an array of weights."""
    reads_batch: bool
    reads_subsample: bool
    """Whether it uses the random indices of a plate that subsamples the rows."""
    has_rows: bool
    """Whether an axis of its value or of its log density is known to run over the rows."""
    statistic: RowStatistic | None
    """How its log density depends on a fold over the rows, if it does."""


class SiteAnalysis(NamedTuple):
    """The sample sites of a model or a guide, traced on a batch of one size."""

    sites: dict[str, BatchUse]
    densities: dict[str, Value]
    """The sites' scaled log densities."""
    growth: GrowthAnalysis

    def terms(self, name: str, twice: "SiteAnalysis | None") -> set[GrowthTerm]:
        """Return the terms of a site's log density. `twice` is the analysis of another size."""
        other = twice if twice is not None and name in twice.sites else self
        return self.growth.terms(self.densities[name], other.densities[name], other.growth)


class _AddTracedZero(Messenger):
    """Adds a traced zero to params and latents, so that none passes for a constant of the model."""

    def __init__(self, zero: jax.Array) -> None:
        super().__init__()
        self._zero = zero

    def postprocess_message(self, msg: SiteMessage) -> None:
        if msg["type"] == "param" or (msg["type"] == "sample" and not msg["is_observed"]):
            msg["value"] = jax.tree.map(self._add_zero, msg["value"])

    def _add_zero(self, leaf: object) -> object:
        if not isinstance(leaf, float | np.number | np.ndarray | jax.Array):
            return leaf
        return leaf + self._zero if jnp.issubdtype(jnp.result_type(leaf), np.number) else leaf


class _MarkSubsamples(Messenger):
    """Makes the indices of each plate that subsamples `rows` rows depend on `mark`."""

    def __init__(self, rows: int, mark: jax.Array) -> None:
        super().__init__()
        self._rows, self._mark = rows, mark

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] == "plate" and msg["value"] is None and msg["args"][1] == self._rows:
            msg["value"] = jnp.arange(self._rows) + self._mark


def analyse_sites(function: BatchModel, batch: PyTree, rows: int) -> SiteAnalysis:
    """Trace a model or a guide on a batch of that many rows, and describe its sample sites."""
    trace: ModelTrace = {}

    def marked(mark: jax.Array, zero: jax.Array, batch: PyTree) -> list[jax.typing.ArrayLike]:
        with _patches.ignoring_warnings(), _AddTracedZero(zero):  # `init` gave the warnings
            with handlers.trace() as own, handlers.seed(rng_seed=0), _MarkSubsamples(rows, mark):
                function(batch)
            trace.update(own)
            samples = [site for site in own.values() if site["type"] == "sample"]
            states = [site["value"] for site in own.values() if site["type"] == "mutable"]
            values = [next(iter(arrays_in(site["value"])), 0) for site in samples]
            return [*map(_log_density, samples), *values, *arrays_in(states)]

    shapes = jax.eval_shape(lambda columns: columns, batch)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), shapes)
    traced = Traced.of(marked, 0, 0, shapes)
    inputs = [Value(var.aval) for var in traced.jaxpr.invars]
    for value, constant in zip(inputs, traced.constants, strict=False):
        value.array, value.is_data = constant, True
    graph = Graph(traced.jaxpr, inputs)
    columns = inputs[len(traced.constants) + sum(traced.used[:2]) :]
    axes = RowAxes(graph, columns)
    names = [name for name, site in trace.items() if site["type"] == "sample"]
    statistics = axes.statistics(state=graph.outputs[2 * len(names) :])
    sites = {}
    for number, name in enumerate(names):
        density, value = graph.outputs[number], graph.outputs[len(names) + number]
        site, frames = trace[name], trace[name]["cond_indep_stack"]
        ratios = {
            f: trace[f.name]["args"][0] / f.size for f in frames if f.name in trace and f.size
        }
        scale: Any = 1.0 if site["scale"] is None else site["scale"]
        is_number = not isinstance(scale, jax.core.Tracer) and np.ndim(scale) == 0
        reads_mark, _, *reads = traced.only([number]).used
        sites[name] = BatchUse(
            jnp.shape(site["value"]),
            site["is_observed"],
            frozenset(frame.name for frame in frames),
            math.prod(ratio for frame, ratio in ratios.items() if frame.size == rows),
            float(scale) / math.prod(ratios.values()) if is_number else None,
            any(reads),
            reads_mark,
            axes.has_rows(density) or axes.has_rows(value),
            statistics.get(density),
        )
    densities = dict(zip(names, graph.outputs, strict=False))
    return SiteAnalysis(sites, densities, GrowthAnalysis(graph, columns, axes.has_rows))


def _log_density(site: SiteMessage) -> jax.Array:
    return log_prob_of(site) * (1.0 if site["scale"] is None else site["scale"])


class ScaleSites(Messenger):
    """Multiplies the log densities of some sites."""

    def __init__(self, fn: Model, factors: Mapping[str, float]) -> None:
        super().__init__(fn)
        self.factors = factors

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] == "sample" and msg["name"] in self.factors:
            own = msg.get("scale")
            msg["scale"] = self.factors[msg["name"]] * (1.0 if own is None else own)


def row_scales(
    model: BatchModel,
    guide: BatchModel,
    batch: PyTree,
    batch_size: int,
    num_rows: int | None,
    rescale: bool,
    is_automatic: bool = False,
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the scale factors for the model's sites and for the guide's, by name.

    A site is *per row* if it is observed and depends on the rows, or if it has an axis that runs
    over them. Another is scaled too if it is a multiple of the batch's length.
    `is_automatic` says that the guide is an `AutoGuide`, whose terms need no analysis.
    """
    model = at_fixed_point(model)
    given = _analyse_model(model, batch, batch_size)
    sites = given.sites
    once, twice = _analyse_two_sizes(model, batch, batch_size, given)
    if twice is not None and twice.sites.keys() >= sites.keys():
        grows = {name for name in sites if twice.sites[name].shape != sites[name].shape}
    else:
        plates = {
            plate for s in sites.values() if s.is_observed and s.reads_batch for plate in s.plates
        }
        grows = {
            name
            for name, s in sites.items()
            if s.has_rows or (s.plates & plates and batch_size in s.shape)
        }
    folded = {n: s.statistic for n, s in once.sites.items() if s.statistic is not None}
    observed = {n for n, s in sites.items() if s.is_observed and (s.reads_batch or n in folded)}
    per_row = [name for name in sites if name in grows or name in observed]
    local = [name for name in per_row if not sites[name].is_observed]
    guide_sites = analyse_sites(guide, batch, batch_size).sites if local else {}
    if unread := [
        name for name in local if name in guide_sites and not guide_sites[name].reads_batch
    ]:
        raise ValueError(
            f"The latent {format_names(unread)} has one element for each row of a minibatch, but "
            "the rows change at every step, so its fit would mean nothing. Give it an element for "
            "every row of the data, and index it with a column of row numbers (AutoNormal and "
            "AutoLowRank can fit that), or use an amortised guide that computes it from the batch."
        )
    if not any(sites[name].is_observed for name in per_row):
        raise ValueError("No observed site depends on the batches. Pass their data to obs=.")
    if indexed := [name for name in per_row if sites[name].reads_subsample]:
        raise ValueError(
            f"{format_names(indexed)} uses the random indices of a subsampled plate, but `fit` has "
            "already chosen the rows. Use the batch as it is: write obs=y, not obs=y[indices]."
        )
    # These are the sites that the model itself divides by the batch's size.
    self_scaled = {n for n in observed if {x.degree for x in once.terms(n, twice)} == {0}}
    for name, statistic in folded.items() if batch_size != num_rows else ():
        _check_statistic(name, statistic, name in per_row, rescale and name not in self_scaled)
    if not rescale:
        return {}, {}
    of_model, of_guide = per_row, [name for name in per_row if name in guide_sites]
    if batch_size != num_rows:
        if twice is None:
            _check_no_length(once, model, batch)
        of_model = _sites_to_scale(once, twice, per_row)
        if not is_automatic:
            own = analyse_sites(guide, batch, batch_size)
            guide_sites = own.sites
            of_guide = _sites_to_scale(*_analyse_two_sizes(guide, batch, batch_size, own), of_guide)
    in_model, in_guide = (
        {
            n: _scale_factor(n, uses[n], n in self_scaled, batch_size, num_rows)
            for n in names
            if n in uses
        }
        for uses, names in ((sites, of_model), (guide_sites, of_guide))
    )
    return in_model, in_guide


def _check_statistic(name: str, statistic: RowStatistic, is_per_row: bool, is_scaled: bool) -> None:
    """Raise if a site's use of a fold over the rows would be wrong on a minibatch."""
    if statistic.feeds_rows or not is_per_row:
        raise ValueError(
            f"{name!r} depends on a {statistic.fold} over the rows, as in x / x.max(). `fit` "
            "would take it over each minibatch, and so fit another model. Compute it from the "
            "whole data set, and pass it in model_kwargs."
        )
    if statistic.is_nonlinear and is_scaled:
        raise ValueError(
            f"The log density of {name!r} is a function of a {statistic.fold} over the rows, "
            "so no scaling makes a minibatch's stand for the whole data set's. Give each row a "
            "term of its own, fit without batches, or pass scale_likelihood=False."
        )


def _analyse_two_sizes(
    function: BatchModel, batch: PyTree, rows: int, given: SiteAnalysis
) -> tuple[SiteAnalysis, SiteAnalysis | None]:
    """Return the analyses of a batch and, if the function takes it, of twice as many rows."""
    try:
        # A batch of one row is traced otherwise, as its axis is broadcast.
        once = given if rows > 1 else analyse_sites(function, batch, 2)
        return once, analyse_sites(function, batch, 2 * max(rows, 2))
    except Exception:  # the batch's size is written into the function
        return given, None


def _check_no_length(once: SiteAnalysis, model: BatchModel, batch: PyTree) -> None:
    """Refuse a use of the batch's length in a model that does not take a larger batch."""
    try:
        single = analyse_sites(model, batch, 1)  # one row is broadcast to a plate of any size
    except Exception:
        return
    for name, site in once.sites.items():
        is_scaled = site.plate_scale > 1 or (site.own_scale or 1) > 1
        if not is_scaled and any(term.length for term in once.terms(name, single)):
            raise ValueError(
                f"{name!r} uses the batch's length, or a mean, and the model takes only one size "
                "of batch, so `fit` cannot tell how to scale it. Write len(x) for that size, as in "
                "plate('rows', len(x)), or pass scale_likelihood=False."
            )


def _sites_to_scale(
    once: SiteAnalysis, twice: SiteAnalysis | None, per_row: list[str]
) -> list[str]:
    """Return the sites that need a factor. Raise for a site that no factor scales to all rows."""
    names = []
    for name, site in once.sites.items():
        terms = once.terms(name, twice)
        degrees = {term.degree for term in terms}
        if name not in per_row and (degrees <= {0} or not any(term.length for term in terms)):
            continue
        fitting = [0.0, 1.0]
        if twice is not None and name in twice.sites and (site.own_scale or 1) > 1:
            # `_scale_factor` checks the number itself, which need not halve, as in N // len(y).
            fitting.append(
                1 + math.log2((twice.sites[name].own_scale or 1) / (site.own_scale or 1))
            )
        if not any(all(abs(own - each) <= _RTOL for own in degrees) for each in fitting):
            raise ValueError(
                f"The log density of {name!r} does not grow in step with the rows, so no scaling "
                "makes a minibatch's stand for the whole data set's. Put any term that does not "
                "run over the rows into a `factor` of its own. Where len() of a batch stands for "
                "the size of the data set, as in a prior, pass that size in model_kwargs. Or pass "
                "scale_likelihood=False, and scale the model yourself."
                + ("" if twice else " Where the batch's size is written out, use len() instead.")
            )
        names.append(name)
    return names


def _scale_factor(
    name: str, site: BatchUse, is_self_scaled: bool, batch_size: int, num_rows: int | None
) -> float:
    """Return the factor that scales a site to all rows. Weights and tempering come on top."""
    scale = site.plate_scale if site.plate_scale > 1 else max(site.own_scale or 1, 1)
    if scale == 1 and is_self_scaled:  # by weights or arithmetic, so the factor is unknown
        return 1.0
    if num_rows is None:
        if scale > 1:
            return 1.0
        raise ValueError(
            f"The likelihood of {name!r} must be scaled from a batch to the whole data set, whose "
            "size an iterator does not tell. Pass num_rows=."
        )
    wanted = num_rows / batch_size
    if scale > 1 and not math.isclose(scale, wanted, rel_tol=_RTOL):
        raise ValueError(
            f"The model scales {name!r} by {scale:g}, but {num_rows:,} rows in batches of "
            f"{batch_size:,} need {wanted:g}. Remove the model's scaling, which `fit` then does "
            "for you, or pass scale_likelihood=False if it is intended."
        )
    return 1.0 if scale > 1 else wanted


def describe_scales(factors: Mapping[str, float]) -> str:
    """Describe the factors in one line, for the user to check."""
    return "; ".join(
        f"{name!r} is scaled by {factor:g}"
        if factor != 1
        else f"{name!r} is left as the model scales it"
        for name, factor in factors.items()
    )


def _analyse_model(model: BatchModel, batch: PyTree, rows: int) -> SiteAnalysis:
    try:
        return analyse_sites(model, batch, rows)
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            "`fit` compiles the model for any batch, so the model cannot take Python or NumPy "
            "values from one, as in int(group.max()) or np.unique(group). Compute such values from "
            "the whole data set, and pass them in model_kwargs."
        ) from error

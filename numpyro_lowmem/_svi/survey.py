"""What a model's sites do with a minibatch."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.primitives import Messenger

from .._tiling.graph import Graph, Value
from .._tracing.sites import arrays_in, log_prob_of
from .._tracing.traced import Traced
from .folds import RowAxes, Statistic
from .growth import Growth, Term

Invoke = Callable[[Callable[..., Any], Any], Any]


@dataclasses.dataclass(frozen=True)
class BatchUse:
    """What one sample site does with a minibatch."""

    shape: tuple[int, ...]
    is_observed: bool
    plates: frozenset[str]
    plate_scale: float
    """From plates that subsample as many rows as the batch has."""
    own_scale: float | None
    """From `handlers.scale`. `None` if that is an array of weights."""
    reads_batch: bool
    reads_subsample: bool
    """Whether it uses the random indices of a plate that subsamples the rows."""
    has_rows: bool
    """Whether an axis of its value or of its log density is known to run over the rows."""
    statistic: Statistic | None
    """How its log density depends on a fold over the rows, if it does."""


class Survey(NamedTuple):
    sites: dict[str, BatchUse]
    densities: dict[str, Value]
    """The sites' scaled log densities."""
    growth: Growth

    def terms(self, name: str, twice: "Survey | None") -> set[Term]:
        """Those of a site's log density. `twice` is of another size of batch, if there is one."""
        other = twice if twice is not None and name in twice.sites else self
        return self.growth.terms(self.densities[name], other.densities[name], other.growth)


class _Unknown(Messenger):
    """Adds a traced zero to params and latents, so that none passes for a constant of the model."""

    def __init__(self, zero: Any) -> None:
        super().__init__()
        self._zero = zero

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "param" or (msg["type"] == "sample" and not msg["is_observed"]):
            msg["value"] = jax.tree.map(self._added, msg["value"])

    def _added(self, leaf: Any) -> Any:
        is_number = isinstance(leaf, float | np.number | np.ndarray | jax.Array)
        return (
            leaf + self._zero
            if is_number and jnp.issubdtype(jnp.result_type(leaf), np.number)
            else leaf
        )


class _MarkSubsamples(Messenger):
    """Makes the indices of each plate that subsamples `rows` rows depend on `mark`."""

    def __init__(self, rows: int, mark: Any) -> None:
        super().__init__()
        self._rows, self._mark = rows, mark

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "plate" and msg["value"] is None and msg["args"][1] == self._rows:
            msg["value"] = jnp.arange(self._rows) + self._mark


def survey(function: Callable[..., Any], invoke: Invoke, batch: Any, rows: int) -> Survey:
    """Trace a model or a guide on a batch of that many rows, and describe its sample sites."""
    trace: dict[str, Any] = {}

    def marked(mark: Any, zero: Any, batch: Any) -> list[Any]:
        with warnings.catch_warnings(), _Unknown(zero):
            warnings.simplefilter("ignore")  # `init` gives the model's warnings
            with handlers.trace() as own, handlers.seed(rng_seed=0), _MarkSubsamples(rows, mark):
                invoke(function, batch)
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
        scale = 1.0 if site["scale"] is None else site["scale"]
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
    return Survey(sites, densities, Growth(graph, columns, axes.has_rows))


def _log_density(site: dict[str, Any]) -> Any:
    return log_prob_of(site) * (1.0 if site["scale"] is None else site["scale"])

"""What a model's sites do with a minibatch."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.primitives import Messenger

from .._tracing.sites import log_prob_of
from .._tracing.traced import Traced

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


class _MarkSubsamples(Messenger):
    """Makes the indices of each plate that subsamples `rows` rows depend on `mark`."""

    def __init__(self, rows: int, mark: Any) -> None:
        super().__init__()
        self._rows, self._mark = rows, mark

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "plate" and msg["value"] is None and msg["args"][1] == self._rows:
            msg["value"] = jnp.arange(self._rows) + self._mark


def survey(function: Callable[..., Any], invoke: Invoke, batch: Any) -> dict[str, BatchUse]:
    """Trace a model or a guide, without computing anything, and describe its sample sites."""
    trace: dict[str, Any] = {}

    def marked(mark: Any, batch: Any) -> list[Any]:
        trace.update(_trace(function, invoke, batch, mark))
        return [_log_density(site) for site in trace.values() if site["type"] == "sample"]

    traced = Traced.of(marked, 0, batch)
    names = [name for name, site in trace.items() if site["type"] == "sample"]
    sites = {}
    for number, name in enumerate(names):
        site, frames = trace[name], trace[name]["cond_indep_stack"]
        ratios = {
            f: trace[f.name]["args"][0] / f.size for f in frames if f.name in trace and f.size
        }
        scale = 1.0 if site["scale"] is None else site["scale"]
        is_number = not isinstance(scale, jax.core.Tracer) and np.ndim(scale) == 0
        reads_mark, *reads = traced.only([number]).used
        sites[name] = BatchUse(
            jnp.shape(site["value"]),
            site["is_observed"],
            frozenset(frame.name for frame in frames),
            math.prod(ratio for frame, ratio in ratios.items() if frame.size == _rows(batch)),
            float(scale) / math.prod(ratios.values()) if is_number else None,
            any(reads),
            reads_mark,
        )
    return sites


def log_densities(function: Callable[..., Any], invoke: Invoke, batch: Any) -> dict[str, float]:
    """Each site's scaled log density, computed eagerly."""
    sites = _trace(function, invoke, batch, 0).items()
    return {name: float(_log_density(site)) for name, site in sites if site["type"] == "sample"}


def _trace(function: Callable[..., Any], invoke: Invoke, batch: Any, mark: Any) -> dict[str, Any]:
    with warnings.catch_warnings(), handlers.trace() as trace, handlers.seed(rng_seed=0):
        warnings.simplefilter("ignore")  # `init` gives the model's warnings
        with _MarkSubsamples(_rows(batch), mark):
            invoke(function, batch)
    return trace


def _log_density(site: dict[str, Any]) -> Any:
    scale = 1.0 if site["scale"] is None else site["scale"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return jnp.sum(scale * log_prob_of(site))


def _rows(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])

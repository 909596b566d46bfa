"""`log_likelihood`, a batch of draws at a time."""

import weakref
from collections.abc import Callable
from typing import Any

import jax
from numpyro.infer import log_likelihood as stock_log_likelihood

from .. import _upstream
from .._collect.collector import SampleCollector
from .._collect.selection import leaves_of, select
from .._runtime.budget import resolve_budget
from .._runtime.devices import computing_on, move_to, resolve_device
from .._runtime.model_probe import plate_dims
from .._runtime.options import current_options
from .._store.origin import Origin, remember
from .gather import gather
from .mapper import Mapper
from .samples import Guard, Samples, as_dict
from .tracing import Traced

_executables: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def log_likelihood(
    model: Callable[..., Any],
    posterior_samples: Any,
    *args: Any,
    parallel: bool = False,
    batch_ndims: int = 1,
    **kwargs: Any,
) -> dict[str, Any]:
    """`numpyro.infer.log_likelihood` with the same results, computed a batch at a time.

    `posterior_samples` may hold `DrawArray`s, or be a `Run`. Results that exceed the budget go to
    a temporary store. Keywords go to the model, so the budget and the device come from `options`.
    """
    arrays = as_dict(posterior_samples, group_by_chain=batch_ndims == 2)
    samples = Samples.of(arrays, batch_ndims)
    guard = Guard(model, samples, redraw=None)
    # Stock runs a lone draw eagerly.
    if _upstream.is_tracing() or _upstream.runs_eagerly() or samples.count == 1:
        return stock_log_likelihood(
            guard, arrays, *args, parallel=parallel, batch_ndims=batch_ndims, **kwargs
        )
    budget, device = resolve_budget(), resolve_device(current_options().device)
    with computing_on(device):
        traced = trace_likelihood(guard, samples, *move_to((args, kwargs), device))
        selection = select(traced.shapes, leaves_of(traced.shapes, "log_likelihood"), ())
        mapper = map_outputs(model, traced, selection.kept, samples, budget, device, parallel)
        chains, draws = samples.num_chains, samples.count // samples.num_chains
        collector = SampleCollector(draws, num_chains=chains, memory_budget=budget)
        gathered = gather(mapper, selection, samples, collector, "log-likelihood")
    origin = Origin(chains, draws, plate_dims(guard.sites))
    return remember(gathered.tree(), origin)


def trace_likelihood(guard: Guard, samples: Samples, args: Any, kwargs: Any) -> Traced:
    """The log-likelihood of one draw, by observed site."""

    def model() -> None:  # the model's keywords may be named like stock's own
        guard(*args, **kwargs)

    shapes = {name: rows.row for name, rows in samples.rows().items()}
    return Traced.of(
        lambda row: stock_log_likelihood(model, samples.of_row(row), batch_ndims=0), shapes
    )


def map_outputs(
    model: Any,
    traced: Traced,
    outputs: Any,
    samples: Samples,
    budget: int,
    device: Any = None,
    vectorize: bool = False,
) -> Mapper:
    """A mapper for the numbered leaves of a traced function. Its code is cached with the model."""
    try:
        executables = _executables.setdefault(model, {})
    except TypeError:
        executables = {}
    return Mapper(
        [traced.stage("out", {("out", number) for number in outputs})],
        samples.rows(),
        vectorize=vectorize,
        budget=budget,
        device=device,
        executables=executables,
    )


def leaf_number(traced: Traced, site: str) -> int:
    """Where a site is among the leaves of a traced dict."""
    paths = [path for path, _ in jax.tree.leaves_with_path(traced.shapes)]
    return paths.index((jax.tree_util.DictKey(site),))

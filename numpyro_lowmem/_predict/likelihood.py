"""`log_likelihood`, a batch of draws at a time."""

from typing import Any

from numpyro.infer import log_likelihood as stock_log_likelihood

from .. import _upstream
from .._arrays.origin import Origin, remember
from .._job.surroundings import in_force
from .._map.guard import Guard
from .._map.likelihood import trace_likelihood
from .._map.mapping import map_draws
from .._map.samples import Samples, as_dict
from .._pickles import stable
from .._runtime.devices import move_to
from .._runtime.options import Options
from .._runtime.types import Arguments, Model
from .._tracing.models import plate_dims


@stable
def log_likelihood(
    model: Model,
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
    with in_force(Options(), data=(args, kwargs)) as device:
        function = trace_likelihood(guard, samples, move_to(Arguments(args, kwargs), device))
        mapped = map_draws(
            function,
            samples,
            owner=model,
            group="log_likelihood",
            label="log-likelihood",
            vectorize=parallel,
        )
    layout = mapped.draws.table.layout
    origin = Origin(layout.num_chains, layout.num_draws, plate_dims(guard.sites))
    return remember(mapped.tree(), origin)

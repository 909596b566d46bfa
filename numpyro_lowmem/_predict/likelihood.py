"""`log_likelihood`, a batch of draws at a time."""

from typing import Any

from numpyro.infer import log_likelihood as stock_log_likelihood

from .. import _upstream
from .._arrays.origin import Origin, remember
from .._chunked.chunking import Chunking
from .._fingerprint.environment import in_force
from .._map.function import DrawFunction, Samples, as_dict
from .._map.map_draws import map_draws
from .._map.pointwise import RecomputeDeterministic, trace_likelihood
from .._map.validation import RequireLatents, require_fitted_categories
from .._memory.auto_chunk import chunking_if_needed
from .._pickles import stable
from .._results.recompute import ModelCall
from .._runtime.devices import move_to
from .._runtime.matmul_precision import full_products
from .._runtime.options import Options
from .._runtime.types import Arguments, Device, Model
from .._tracing.hashing import describe
from .._tracing.model_trace import plate_dims
from .memory import check_tracing_memory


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

    Keywords go to the model, so the budget and the device come from `options`. Unlike stock, it
    computes a run's deterministic sites again where the data is new.

    :param model: a NumPyro model.
    :param posterior_samples: a dict of draws, in memory or stored, or a `Run`.
    :param args: the model's arguments, with the observations.
    :param parallel: whether the draws of a batch are computed at once, by `vmap`.
    :param batch_ndims: how many leading axes of the draws run over draws.
    :param kwargs: the model's keywords.
    :return: an array for each observed site. Results that exceed the budget go to a temporary
        store, and each comes as a `DrawArray`.
    :raises ValueError: if a latent has no draws, or ones that are smaller than its site.
    :raises MemoryError: if one step cannot fit. It names the cause and the remedy.
    """
    arrays = as_dict(posterior_samples, group_by_chain=batch_ndims == 2)
    samples = Samples.of(arrays, batch_ndims)
    call = Arguments(args, kwargs)
    require_fitted_categories(model, call, samples)
    stale = _copied_from_a_run(model, samples, call)

    def guarded(chunking: Chunking) -> RequireLatents:
        fresh = RecomputeDeterministic(
            chunking.wrapped(model), samples, Arguments(args, kwargs), stale
        )
        return RequireLatents(fresh, samples, redraw=None)

    def as_stock(guard: RequireLatents, call: Arguments) -> dict[str, Any]:
        settings = {"parallel": parallel, "batch_ndims": batch_ndims}
        with full_products():
            return stock_log_likelihood(guard, arrays, *call.args, **settings, **call.kwargs)

    def of_one(chunking: Chunking, call: Arguments) -> dict[str, Any]:
        """Stock runs a lone draw eagerly."""
        guard = guarded(chunking)
        return chunking.first_call(lambda: as_stock(guard, call), None, call, guard)  # type: ignore[no-any-return]

    def with_room(chunking: Chunking, device: Device | None = None) -> Chunking:
        def trace(call: Arguments) -> DrawFunction:
            if samples.count > 1:
                return trace_likelihood(guarded(chunking), samples, call)
            lone = of_one(chunking, call)
            return DrawFunction.of(lambda _: lone, {})

        own = chunking.wrapped(model)
        check_tracing_memory(trace, own, call, device, samples.count, chunking)
        chunking.announce()
        return chunking

    chunking = Chunking.of(model, call=call)
    if _upstream.is_tracing() or _upstream.runs_eagerly():
        return as_stock(guarded(chunking), call)
    if samples.count == 1:
        return of_one(chunking_if_needed(with_room, chunking, model, call), call)
    with in_force(Options(), data=(args, kwargs)) as device:
        call = move_to(call, device)
        guard = guarded(
            chunking_if_needed(lambda own: with_room(own, device), chunking, model, call)
        )
        function = trace_likelihood(guard, samples, call)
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


def _copied_from_a_run(model: Model, samples: Samples, call: Arguments) -> set[str]:
    """The deterministic sites that were sliced or copied from a run with other arguments."""
    unknown = samples.arrays.keys() - samples.sampled
    runs = ModelCall.of_model(model) if unknown and not _upstream.is_tracing() else []
    now = describe(call, "") if runs else {}
    if not (others := [run for run in runs if describe(run.arguments, "") != now]):
        return set()
    at = (0,) * len(samples.batch_shape)
    first = {name: x[at] if at else x for name, x in samples.arrays.items()}
    return {name for run in others for name in run.has_computed(first) if name in unknown}

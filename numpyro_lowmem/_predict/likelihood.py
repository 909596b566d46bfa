"""`log_likelihood`, a batch of draws at a time."""

from collections.abc import Collection

import jax.numpy as jnp
import numpy as np
from numpyro.infer import log_likelihood as stock_log_likelihood
from numpyro.primitives import Messenger

from .. import _upstream
from .._arrays.origin import Origin, record_origin
from .._chunked.chunking import Chunking
from .._map.function import DrawFunction, DrawsLike, Samples, get_draws_dict
from .._map.map_draws import map_draws
from .._map.pointwise import trace_likelihood
from .._map.validation import RequireLatents, require_fitted_categories
from .._memory.auto_chunk import retry_in_chunks
from .._pickles import stable
from .._results.recompute import ModelCall
from .._runtime.devices import applying_options, move_to
from .._runtime.options import Options
from .._runtime.types import Arguments, Array, Device, Model, PyTree, SiteMessage
from .._tracing.hashing import data_digests, describe
from .._tracing.model_trace import plate_dims
from .._tracing.precision import full_matmul_precision
from .memory import check_tracing_memory

# A stored value within this many ulps of the model's own is kept, so as to give stock's bits.
_ULPS = 16


@stable
def log_likelihood(
    model: Model,
    posterior_samples: DrawsLike,
    *args: object,
    parallel: bool = False,
    batch_ndims: int = 1,
    **kwargs: object,
) -> dict[str, PyTree]:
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
    arrays = get_draws_dict(posterior_samples, group_by_chain=batch_ndims == 2)
    samples = Samples.of(arrays, batch_ndims)
    call = Arguments(args, kwargs)
    require_fitted_categories(model, call, samples)
    stale = _find_stale_sites(model, samples, call)

    def wrap_model(chunking: Chunking) -> RequireLatents:
        fresh = _RecomputeDeterministic(
            chunking.wrapped(model), samples, Arguments(args, kwargs), stale
        )
        return RequireLatents(fresh, samples, redraw=None)

    def as_stock(checker: RequireLatents, call: Arguments) -> dict[str, PyTree]:
        settings = {"parallel": parallel, "batch_ndims": batch_ndims}
        with full_matmul_precision():
            return stock_log_likelihood(checker, arrays, *call.args, **settings, **call.kwargs)

    def compute_lone_draw(chunking: Chunking, call: Arguments) -> dict[str, PyTree]:
        """Compute eagerly, as stock does for a single draw."""
        checker = wrap_model(chunking)
        return chunking.first_call(lambda: as_stock(checker, call), None, call, checker)  # type: ignore[no-any-return]

    def require_room(chunking: Chunking, device: Device | None = None) -> Chunking:
        def trace(call: Arguments) -> DrawFunction:
            if samples.count > 1:
                return trace_likelihood(wrap_model(chunking), samples, call)
            return DrawFunction.constant(compute_lone_draw(chunking, call))

        own = chunking.wrapped(model)
        check_tracing_memory(trace, own, call, device, samples.count, chunking)
        chunking.announce()
        return chunking

    chunking = Chunking.of(model, call=call)
    if _upstream.is_tracing() or _upstream.runs_eagerly():
        return as_stock(wrap_model(chunking), call)
    if samples.count == 1:
        return compute_lone_draw(retry_in_chunks(require_room, chunking, model, call), call)
    with applying_options(Options(), data=(args, kwargs)) as device:
        call = move_to(call, device)
        checker = wrap_model(
            retry_in_chunks(lambda own: require_room(own, device), chunking, model, call)
        )
        function = trace_likelihood(checker, samples, call)
        mapped = map_draws(
            function,
            samples,
            owner=model,
            group="log_likelihood",
            label="log-likelihood",
            vectorize=parallel,
        )
    layout = mapped.draws.table.layout
    origin = Origin(layout.num_chains, layout.num_draws, plate_dims(checker.sites))
    return record_origin(mapped.tree(), origin)


def _find_stale_sites(model: Model, samples: Samples, call: Arguments) -> set[str]:
    """Return the deterministic sites sliced or copied from a run that had other arguments."""
    unknown = samples.arrays.keys() - samples.sampled
    runs = ModelCall.of_model(model) if unknown and not _upstream.is_tracing() else []
    now = describe(call, "") if runs else {}
    if not (others := [run for run in runs if describe(run.arguments, "") != now]):
        return set()
    at = (0,) * len(samples.batch_shape)
    first = {name: x[at] if at else x for name, x in samples.arrays.items()}
    return {name for run in others for name in run.reproduced_sites(first) if name in unknown}


class _RecomputeDeterministic(Messenger):
    """Runs a model, and recomputes each deterministic site whose value in the draws is stale.

    Stock substitutes every site of the draws, so a stored `mu` would hide a new `x`. A value that
    is not known to come from a run may be meant to override the model's, so it stays if its shape
    fits.
    """

    def __init__(
        self, fn: Model, samples: Samples, call: Arguments, stale: Collection[str]
    ) -> None:
        """`stale` names the sites that have no origin, but are known to come from a run."""
        super().__init__(fn)
        self._stale = stale
        self._samples, self._call, self._is_traced = samples, call, _upstream.is_tracing()
        self._own: dict[str, PyTree] = {}
        self._has_unfitted = False

    def process_message(self, msg: SiteMessage) -> None:
        is_given = msg.get("name") in self._samples.arrays
        if msg["type"] == "deterministic" and is_given:
            self._own[msg["name"]] = msg["value"]
        self._has_unfitted |= msg["type"] == "param" and msg["value"] is None and not is_given

    def postprocess_message(self, msg: SiteMessage) -> None:
        if msg["type"] != "deterministic" or (own := self._own.pop(msg["name"], None)) is None:
            return
        if not hasattr(own, "shape") or (stored := msg["value"]) is own:
            return
        if msg["name"] in self._stale:
            msg["value"] = (
                _stored_where_close(stored, own) if np.shape(stored) == own.shape else own
            )
        elif msg["name"] not in self._samples.sampled:
            sizes = zip(np.shape(stored)[::-1], own.shape[::-1], strict=False)
            msg["value"] = stored if all(a in (1, b) or b == 1 for a, b in sizes) else own
        elif np.shape(stored) != own.shape:
            msg["value"] = own
        # The run may have had other values of the params than their initial ones.
        elif not (self._has_unfitted and self._is_fitted_data(msg["name"])):
            msg["value"] = _stored_where_close(stored, own)

    def _is_fitted_data(self, name: str) -> bool:
        fitted = self._samples.origins[name].data
        return self._is_traced or fitted is None or fitted == data_digests(self._call)


def _stored_where_close(stored: Array, own: Array) -> Array:
    if not jnp.issubdtype(dtype := jnp.result_type(stored), jnp.floating):
        return own
    largest = jnp.max(jnp.abs(stored), initial=0, where=jnp.isfinite(stored))
    is_close = jnp.abs(stored - own) <= _ULPS * jnp.finfo(dtype).eps * largest
    return jnp.where(is_close, stored, own)

"""Keeping a deterministic site that was stored for other data out of a log-likelihood."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from .. import _upstream
from .._runtime.types import Arguments, Model
from .._tracing.digests import data_digests
from .._tracing.sites import Site
from .samples import Samples

# Within so many roundings of the model's own value, the stored one is used, as stock uses it.
_ROUNDINGS = 16


class Refreshing(Messenger):
    """Runs a model with its own value of each deterministic site where the draws' is stale.

    Stock substitutes every site of the draws, so a stored `mu` would hide a new `x`. A value that
    is not known to be a run's may be meant to override the model's, and stays if its shape fits.
    """

    def __init__(
        self, fn: Model, samples: Samples, call: Arguments, stale: Collection[str]
    ) -> None:
        """`stale` are sites without an origin that are known to be a run's all the same."""
        super().__init__(fn)
        self._stale = stale
        self._samples, self._call, self._is_traced = samples, call, _upstream.is_tracing()
        self._own: dict[str, Any] = {}
        self._has_unfitted = False

    def process_message(self, msg: Site) -> None:
        is_given = msg.get("name") in self._samples.arrays
        if msg["type"] == "deterministic" and is_given:
            self._own[msg["name"]] = msg["value"]
        self._has_unfitted |= msg["type"] == "param" and msg["value"] is None and not is_given

    def postprocess_message(self, msg: Site) -> None:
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


def _stored_where_close(stored: Any, own: Any) -> Any:
    if not jnp.issubdtype(dtype := jnp.result_type(stored), jnp.floating):
        return own
    largest = jnp.max(jnp.abs(stored), initial=0, where=jnp.isfinite(stored))
    is_close = jnp.abs(stored - own) <= _ROUNDINGS * jnp.finfo(dtype).eps * largest
    return jnp.where(is_close, stored, own)

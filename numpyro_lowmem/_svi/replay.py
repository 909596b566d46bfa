"""Running a model out of sight of the handlers in force, and only as far as some of its sites."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.distributions.util import sum_rightmost
from numpyro.primitives import Messenger

from .. import _upstream
from .._runtime.types import Arguments, Model, ModelTrace

Site = dict[str, Any]
Values = dict[str, Any]


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def trace_until(
    model: Model, call: Arguments, names: Collection[str] | None, shared: Collection[str] = ()
) -> ModelTrace:
    """The trace up to the last of `names`, or all of it. Outer handlers see `shared` params."""
    hidden = handlers.block(hide_fn=lambda msg: msg["type"] != "param" or msg["name"] not in shared)
    recorder = handlers.trace(handlers.seed(_StopAfter(model, names), 0))
    with _upstream.plain_plates(), hidden, contextlib.suppress(_Reached):
        recorder(*call.args, **call.kwargs)
    return recorder.trace


class _Reached(BaseException):
    """It passes through a model's own `except Exception`."""


class _StopAfter(Messenger):
    """Priors come first, so stopping spares the likelihood and its data."""

    def __init__(self, model: Model, names: Collection[str] | None) -> None:
        super().__init__(model)
        self._left = None if names is None else set(names)

    def postprocess_message(self, msg: Site) -> None:
        if self._left is not None and msg["type"] == "sample":
            self._left.discard(msg["name"])
            if not self._left:
                raise _Reached


class WholePlates(Messenger):
    """Turns off the subsampling of some plates."""

    def __init__(self, model: Model, names: Collection[str]) -> None:
        super().__init__(model)
        self._names = names

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "plate" and msg["name"] in self._names:
            size = msg["args"][0]
            msg["args"], msg["value"] = (size, size), jnp.arange(size)


class Constrain(handlers.substitute):
    """Maps unconstrained values into the supports that their sites have when they are reached.

    A value in `preferred` is taken instead, wherever it lies in the support.
    """

    def __init__(
        self, model: Model, unconstrained: Values, preferred: Mapping[str, jax.Array] | None = None
    ) -> None:
        super().__init__(model, substitute_fn=self._value)
        self._unconstrained, self._preferred = unconstrained, preferred or {}
        self._is_reversed = False
        self._reversed: set[str] = set()

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "control_flow":
            self._is_reversed = msg["args"][-1] is True  # `reverse`, if this is a `scan`
        super().process_message(msg)

    def result(self, site: Site) -> tuple[jax.Array, jax.Array]:
        """A traced site's value, and the log determinant of the map to it."""

        def ordered(x: jax.Array) -> jax.Array:
            # A `scan` reads values in the order of its steps, and stacks them in that of its data.
            return x[::-1] if site["name"] in self._reversed else x

        given, value = ordered(self._unconstrained[site["name"]]), site["value"]
        log_det = biject_to(site["fn"].support).log_abs_det_jacobian(given, value)
        extra = jnp.ndim(log_det) - jnp.ndim(value) + site["fn"].event_dim
        return ordered(value), ordered(sum_rightmost(log_det, extra))

    def _value(self, site: Site) -> jax.Array | None:
        name = site["name"]
        if site["type"] != "sample" or name not in self._unconstrained:
            return None
        step, transform = _upstream.scan_index(site), biject_to(site["fn"].support)
        if step is not None and self._is_reversed:
            self._reversed.add(name)
        own = () if step is None else step
        value = transform(jnp.asarray(self._unconstrained[name])[own])
        if name in self._preferred:
            other = self._preferred[name][own]
            value = jnp.where(jnp.isfinite(transform.inv(other)), other, value)
        return value

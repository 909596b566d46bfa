"""Effect handlers that run a model for its supports, and map a guide's draws into them."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Self

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.distributions.util import sum_rightmost
from numpyro.primitives import Messenger

from .. import _patches, _upstream
from .._runtime.types import Arguments, Model, ModelTrace, PyTree, SiteMessage

SiteValues = dict[str, PyTree]
"""Values by the name of their site."""


def trace_until(
    model: Model, call: Arguments, names: Collection[str] | None, shared: Collection[str] = ()
) -> ModelTrace:
    """Trace a model up to the last of the sites in `names`, or to its end for `None`.

    Outer handlers see only the params in `shared`.
    """
    hidden = handlers.block(hide_fn=lambda msg: msg["type"] != "param" or msg["name"] not in shared)
    recorder = handlers.trace(handlers.seed(_StopAfter(model, names), 0))
    with _patches.plain_plates(), hidden, contextlib.suppress(_StopModel):
        recorder(*call.args, **call.kwargs)
    return recorder.trace


class _StopModel(BaseException):
    """Ends a model's call. A `BaseException` passes through the model's `except Exception`."""


class _StopAfter(Messenger):
    """Stops a model after the named sites. Priors come first, so the likelihood is skipped."""

    def __init__(self, model: Model, names: Collection[str] | None) -> None:
        super().__init__(model)
        self._remaining = None if names is None else set(names)

    def postprocess_message(self, msg: SiteMessage) -> None:
        if self._remaining is not None and msg["type"] == "sample":
            self._remaining.discard(msg["name"])
            if not self._remaining:
                raise _StopModel


class DisableSubsampling(Messenger):
    """Gives the named plates all their elements."""

    def __init__(self, model: Model, names: Collection[str]) -> None:
        super().__init__(model)
        self._names = names

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] == "plate" and msg["name"] in self._names:
            size = msg["args"][0]
            msg["args"], msg["value"] = (size, size), jnp.arange(size)


class ConstrainLatents(handlers.substitute):
    """Maps unconstrained values into the supports that their sites have when they are reached.

    A value in `preferred` is taken instead, wherever it lies in the support.
    """

    def __init__(
        self,
        model: Model,
        unconstrained: SiteValues,
        preferred: Mapping[str, jax.Array] | None = None,
    ) -> None:
        super().__init__(model, substitute_fn=self._value)
        self._unconstrained, self._preferred = unconstrained, preferred or {}
        self._is_reversed = False
        self._reversed: set[str] = set()

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] == "control_flow":
            self._is_reversed = msg["args"][-1] is True  # `reverse`, if this is a `scan`
        super().process_message(msg)

    def result(self, site: SiteMessage) -> tuple[jax.Array, jax.Array]:
        """Return a traced site's value, and the log determinant of the transform to it."""

        def ordered(x: jax.Array) -> jax.Array:
            # A `scan` reads values in the order of its steps, and stacks them in that of its data.
            return x[::-1] if site["name"] in self._reversed else x

        given, value = ordered(self._unconstrained[site["name"]]), site["value"]
        log_det = biject_to(site["fn"].support).log_abs_det_jacobian(given, value)
        extra = jnp.ndim(log_det) - jnp.ndim(value) + site["fn"].event_dim
        return ordered(value), ordered(sum_rightmost(log_det, extra))

    def _value(self, site: SiteMessage) -> jax.Array | None:
        name = site["name"]
        if site["type"] != "sample" or name not in self._unconstrained:
            return None
        step, transform = _upstream.scan_index(site), biject_to(site["fn"].support)
        if step is not None and self._is_reversed:
            self._reversed.add(name)
        index = () if step is None else step
        value = transform(jnp.asarray(self._unconstrained[name])[index])
        if name in self._preferred:
            other = self._preferred[name][index]
            value = jnp.where(jnp.isfinite(transform.inv(other)), other, value)
        return value


def auxiliary_name(name: str) -> str:
    """Return the name of the guide's site for a dependent latent's unconstrained value."""
    return f"_{name}_unconstrained"


class MarkAuxiliary(Messenger):
    """Turns the dependent latents' unconstrained draws into auxiliary sites. Records all values."""

    def __init__(self, dependent: Collection[str]) -> None:
        super().__init__()
        self._dependent = dependent
        # Outer handlers may rename a message, and another may begin before it ends.
        self._names: dict[int, str] = {}
        self.values: SiteValues = {}
        self.sites: dict[str, SiteMessage] = {}

    def __enter__(self) -> Self:
        super().__enter__()
        return self

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] in ("sample", "plate"):
            self._names[id(msg)] = name = msg["name"]
            if name in self._dependent:
                self.sites[name] = msg | {"cond_indep_stack": list(msg["cond_indep_stack"])}
                msg["name"] = auxiliary_name(name)
                msg["infer"] = msg["infer"] | {"is_auxiliary": True}

    def postprocess_message(self, msg: SiteMessage) -> None:
        if (name := self._names.pop(id(msg), None)) is not None:
            self.values[name] = msg["value"]


class CopyPlates(Messenger):
    """Gives a sample site the plates and the scale of another site."""

    def __init__(self, site: SiteMessage) -> None:
        super().__init__()
        self._site = site

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] == "sample":
            msg["cond_indep_stack"] = list(self._site["cond_indep_stack"])
            msg["scale"] = self._site["scale"]


class RenameParams(Messenger):
    """Renames params, by a mapping from old names to new ones."""

    def __init__(self, names: Mapping[str, str]) -> None:
        super().__init__()
        self._names = names

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] == "param":
            msg["name"] = self._names.get(msg["name"], msg["name"])

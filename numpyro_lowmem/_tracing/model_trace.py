"""Running a model for what its trace shows: its sites, their plates and their values."""

import contextlib
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from numpyro import handlers
from numpyro.distributions import Distribution, biject_to
from numpyro.primitives import Messenger

from .. import _patches
from .._runtime.types import Arguments, Model, ModelTrace, PyTree, SiteMessage
from .jaxpr import AnyJaxpr, inner_jaxprs


def fixed_point(position: PyTree) -> PyTree:
    """A point shaped like `position` that owes nothing to a random stream."""
    leaves, structure = jax.tree.flatten(position)
    return jax.tree.unflatten(structure, [_wave(x.shape, x.dtype, n) for n, x in enumerate(leaves)])


def _wave(shape: tuple[int, ...], dtype: Any, offset: int) -> Any:
    values = 0.5 * np.sin(1.0 + offset + np.arange(math.prod(shape)))
    return jax.device_put(values.reshape(shape).astype(dtype))


def fixed_value(distribution: Any, name: str, sample_shape: tuple[int, ...] = ()) -> Any:
    """A point of a distribution's support, which differs from one name to another."""
    support, shape = distribution.support, distribution.shape(sample_shape)
    if support.is_discrete:
        return support.feasible_like(jax.numpy.zeros(shape, int)).astype(int)
    transform, offset = biject_to(support), zlib.crc32(name.encode()) % 100
    return transform(_wave(transform.inverse_shape(shape), jax.numpy.result_type(float), offset))


def at_fixed_point(model: Model) -> Model:
    """The model with each continuous latent at a fixed point of its support."""

    def latent(site: dict[str, Any]) -> Any:
        if site["type"] != "sample" or site["value"] is not None:
            return None
        if site["fn"].support.is_discrete:
            return None  # a seeded draw serves, and has the right dtype
        return fixed_value(site["fn"], site["name"], site["kwargs"]["sample_shape"])

    return handlers.substitute(model, substitute_fn=latent)


def trace_at_fixed_point(model: Model, call: Arguments) -> ModelTrace:
    """The model's trace, computed eagerly."""
    args, kwargs = call
    with _patches.ignoring_warnings():
        # the user has had the model's warnings once already
        return handlers.trace(handlers.seed(at_fixed_point(model), 0)).get_trace(*args, **kwargs)


def trace_given(model: Model, latents: Mapping[str, Any], call: Arguments) -> ModelTrace:
    """The model's trace with these latents. Any other is drawn with a fixed key."""

    def latent(site: dict[str, Any]) -> Any:
        return latents.get(site["name"]) if site["type"] == "sample" else None

    seeded = handlers.substitute(handlers.seed(model, 0), substitute_fn=latent)
    return handlers.trace(seeded).get_trace(*call.args, **call.kwargs)


def deterministic_values(
    model: Model, latents: Mapping[str, Any], call: Arguments
) -> dict[str, Any]:
    """The model's deterministic sites, given its latents."""
    trace = trace_given(model, latents, call)
    return {name: site["value"] for name, site in trace.items() if site["type"] == "deterministic"}


def plate_dims(trace: ModelTrace) -> dict[str, list[str | None]]:
    """For each site, the plate that each axis of its value belongs to, if any."""
    sizes = {site["name"]: site["args"] for site in trace.values() if site["type"] == "plate"}
    dims = {}
    for name, site in trace.items():
        if site["type"] not in ("sample", "deterministic") or not hasattr(site["value"], "shape"):
            continue
        shape = site["value"].shape
        batch = len(shape) - (site["fn"].event_dim if site["type"] == "sample" else 0)
        axes: list[str | None] = [None] * len(shape)
        for frame in site.get("cond_indep_stack", ()):
            axis = batch + frame.dim
            if axis >= 0 and frame.name in sizes and shape[axis] == sizes[frame.name][0]:
                axes[axis] = frame.name
        if any(axes):
            dims[name] = axes
    return dims


SiteKey = tuple[str, Any]
"""A site's type and name. A plate and a sample site may have the same name."""


def key_of(site: SiteMessage) -> SiteKey:
    return site["type"], site.get("name")


def distribution_of(site: SiteMessage) -> Distribution:
    """With the site's `sample_shape`, which may run over the rows, as a part of it."""
    shape = site["kwargs"].get("sample_shape", ())
    return site["fn"].expand_by(shape) if shape else site["fn"]


def log_prob_of(site: SiteMessage) -> jax.Array:
    return jnp.asarray(site["fn"].log_prob(site["value"]))


def arrays_in(tree: PyTree) -> list[Any]:
    """Its numeric leaves."""
    return [leaf for leaf in jax.tree.leaves(tree) if is_numeric(leaf)]


def is_numeric(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufc"
    return isinstance(leaf, jax.Array | int | float)


class OwnSites(Messenger):
    """A handler of the model's own messages, and not of those sent while one is being handled."""

    def __init__(self) -> None:
        super().__init__()
        self._open: list[SiteKey] = []

    def before(self, site: SiteMessage) -> None:
        """The handlers inside the model have seen it, and it may have no value yet."""

    def after(self, key: SiteKey, site: SiteMessage) -> None:
        """It has its value. Other handlers may have changed its name and its type."""

    def process_message(self, msg: SiteMessage) -> None:
        self._open.append(key_of(msg))
        if len(self._open) == 1:
            self.before(msg)

    def postprocess_message(self, msg: SiteMessage) -> None:
        if len(self._open) == 1:
            self.after(self._open[0], msg)
        self._open.pop()


IN_CHUNKS = "in_chunks"
"""The name of the operation by which a chunked model calls its parts."""
# Unlike a context variable, it is a part of the key of each trace that JAX caches.
_is_unchunked = jax.make_user_context(False)


def unchunked() -> contextlib.AbstractContextManager[object]:
    """Have chunked models run on all their rows at once. Cut the trace before computing it."""
    return _is_unchunked(True)  # type: ignore[no-any-return]


def is_unchunked() -> bool:
    return bool(_is_unchunked.value)


def chunked_calls(jaxpr: AnyJaxpr) -> Iterator[JaxprEqn]:
    """The operations of chunked models in a jaxpr, and in its bodies."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == IN_CHUNKS:
            yield equation
        else:
            for body in inner_jaxprs(equation):
                yield from chunked_calls(body)


def has_chunked_call(jaxpr: AnyJaxpr) -> bool:
    return any(True for _ in chunked_calls(jaxpr))

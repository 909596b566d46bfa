"""Running a model for its NumPyro trace: its sites, their plates and their values.

Under `unchunked`, a chunked model runs on all its rows, and so gives the plain model's trace.
"""

import contextlib
import math
import zlib
from collections.abc import Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike
from numpyro import handlers
from numpyro.distributions import Distribution, biject_to
from numpyro.infer import init_to_uniform
from numpyro.primitives import Messenger

from .. import _patches
from .._runtime.types import Arguments, Array, Model, ModelTrace, PyTree, SiteMessage

SiteKey: TypeAlias = tuple[str, str | None]
"""A site's type and name. A plate and a sample site may have the same name."""

# Unlike a context variable, this is a part of the key of each trace that JAX caches.
_is_unchunked = jax.make_user_context(False)


def trace_model(model: Model, call: Arguments) -> ModelTrace:
    """Call a model, and return its sites."""
    return handlers.trace(model).get_trace(*call.args, **call.kwargs)


def at_initial_values(model: Model) -> Model:
    """Return the model with its latents at `init_to_uniform`'s values for a fixed key."""
    return handlers.substitute(handlers.seed(model, 0), substitute_fn=init_to_uniform)


def call_once(model: Model, call: Arguments) -> None:
    """Call a model or a guide for the side effects of a first call, such as memoising."""
    at_initial_values(model)(*call.args, **call.kwargs)


def fixed_point(position: PyTree) -> PyTree:
    """Return a deterministic point shaped like `position`, which uses no random key."""
    leaves, structure = jax.tree.flatten(position)
    return jax.tree.unflatten(
        structure, [_sine_values(x.shape, x.dtype, n) for n, x in enumerate(leaves)]
    )


def _sine_values(shape: tuple[int, ...], dtype: DTypeLike, offset: int) -> jax.Array:
    values = 0.5 * np.sin(1.0 + offset + np.arange(math.prod(shape)))
    return jax.device_put(values.reshape(shape).astype(dtype))


def _fixed_value(distribution: Distribution, name: str, sample_shape: tuple[int, ...]) -> jax.Array:
    """Return a deterministic point of a distribution's support, which depends on `name`."""
    support, shape = distribution.support, distribution.shape(sample_shape)
    if support.is_discrete:
        return support.feasible_like(jnp.zeros(shape, int)).astype(int)
    transform, offset = biject_to(support), zlib.crc32(name.encode()) % 100
    return transform(_sine_values(transform.inverse_shape(shape), jnp.result_type(float), offset))


def at_fixed_point(model: Model) -> Model:
    """Substitute a deterministic point of its support for each continuous latent."""

    def latent(site: SiteMessage) -> object:
        if site["type"] != "sample" or site["value"] is not None:
            return None
        if site["fn"].support.is_discrete:
            return None  # a seeded draw serves, and has the right dtype
        return _fixed_value(site["fn"], site["name"], site["kwargs"]["sample_shape"])

    return handlers.substitute(model, substitute_fn=latent)


def trace_at_fixed_point(model: Model, call: Arguments) -> ModelTrace:
    """Run `at_fixed_point(model)` eagerly, and return its trace."""
    with _patches.ignoring_warnings():  # the real call gives the model's warnings
        return trace_model(handlers.seed(at_fixed_point(model), 0), call)


def trace_given(model: Model, latents: Mapping[str, object], call: Arguments) -> ModelTrace:
    """Return the model's trace at these latents. Any other is drawn with a fixed key."""

    def latent(site: SiteMessage) -> object:
        return latents.get(site["name"]) if site["type"] == "sample" else None

    return trace_model(handlers.substitute(handlers.seed(model, 0), substitute_fn=latent), call)


def deterministic_values(
    model: Model, latents: Mapping[str, object], call: Arguments
) -> dict[str, jax.Array]:
    """Return the model's deterministic sites at these latents."""
    trace = trace_given(model, latents, call)
    return {name: site["value"] for name, site in trace.items() if site["type"] == "deterministic"}


def plate_dims(trace: ModelTrace) -> dict[str, list[str | None]]:
    """Return, for each site in a plate, the plate's name or `None` for each axis."""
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


def _site_key(site: SiteMessage) -> SiteKey:
    return site["type"], site.get("name")


def distribution_of(site: SiteMessage) -> Distribution:
    """Return a site's distribution, expanded by its `sample_shape`, which may span the rows."""
    shape = site["kwargs"].get("sample_shape", ())
    return site["fn"].expand_by(shape) if shape else site["fn"]


def log_prob_of(site: SiteMessage) -> jax.Array:
    """Return a site's log density at its value, without its scale."""
    return jnp.asarray(site["fn"].log_prob(site["value"]))


def arrays_in(tree: PyTree) -> list[Array]:
    """Return a pytree's numeric leaves."""
    return [leaf for leaf in jax.tree.leaves(tree) if _is_numeric(leaf)]


def _is_numeric(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufc"
    return isinstance(leaf, jax.Array | int | float)


class OwnSites(Messenger):
    """Handler that sees a model's own sites, and not messages sent while one is being handled."""

    def __init__(self) -> None:
        super().__init__()
        self._open: list[SiteKey] = []

    def before(self, site: SiteMessage) -> None:
        """Handle a site after the model's inner handlers. It may have no value yet."""

    def after(self, key: SiteKey, site: SiteMessage) -> None:
        """Handle a site that has its value. Other handlers may have changed its name and type."""

    def process_message(self, msg: SiteMessage) -> None:
        self._open.append(_site_key(msg))
        if len(self._open) == 1:
            self.before(msg)

    def postprocess_message(self, msg: SiteMessage) -> None:
        if len(self._open) == 1:
            self.after(self._open[0], msg)
        self._open.pop()


def unchunked() -> contextlib.AbstractContextManager[object]:
    """Make chunked models run on all their rows at once. Tile such a trace before running it."""
    return _is_unchunked(True)  # type: ignore[no-any-return]


def is_unchunked() -> bool:
    """Return whether `unchunked` is in force."""
    return bool(_is_unchunked.value)

"""Reading the message of a site, for the handlers that survey a model or rerun it on some rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from .._runtime.types import PyTree

Site = dict[str, Any]
SiteKey = tuple[str, Any]
"""A site's type and name. A plate and a sample site may have the same name."""


def key_of(site: Site) -> SiteKey:
    return site["type"], site.get("name")


def distribution_of(site: Site) -> Distribution:
    """With the site's `sample_shape`, which may run over the rows, as a part of it."""
    shape = site["kwargs"].get("sample_shape", ())
    return site["fn"].expand_by(shape) if shape else site["fn"]


def log_prob_of(site: Site) -> jax.Array:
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

    def before(self, site: Site) -> None:
        """The handlers inside the model have seen it, and it may have no value yet."""

    def after(self, key: SiteKey, site: Site) -> None:
        """It has its value. Other handlers may have changed its name and its type."""

    def process_message(self, msg: Site) -> None:
        self._open.append(key_of(msg))
        if len(self._open) == 1:
            self.before(msg)

    def postprocess_message(self, msg: Site) -> None:
        if len(self._open) == 1:
            self.after(self._open[0], msg)
        self._open.pop()

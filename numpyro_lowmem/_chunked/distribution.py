"""`RowDistribution`: what the handlers around a chunked model see of a site with all its rows."""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import Delta, Distribution, ExpandedDistribution, kl_divergence

from .. import _upstream
from .._runtime.types import PRNGKey
from .._tracing.sites import Site, SiteKey
from .density import Density
from .record import SiteRecord


class RowDistribution(Distribution):
    """It has the shape of the whole, and computes whatever it is asked a chunk at a time."""

    def __init__(
        self, key: SiteKey, example: Distribution, record: SiteRecord, density: Density
    ) -> None:
        self.example = example
        """The site's distribution for a few rows."""
        self._key, self._record, self._density = key, record, density
        self._site = record.plan.sites[key]
        self.has_enumerate_support = example.has_enumerate_support
        own = self._site.shape.batch_shape
        enumerated = example.batch_shape[: max(len(example.batch_shape) - len(own), 0)]
        super().__init__((*enumerated, *own), self._site.shape.event_shape, validate_args=False)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        """Row by row. A caller that is known to do nothing but add that up is given the sum."""
        sent, caller = self._density.sent.get(self._key, {}), sys._getframe(1)
        is_own, sums_out = value is sent.get("value"), _upstream.sums_out(caller)
        if is_own and (sums_out or _upstream.only_adds_up(caller)):
            total = self._density.total(self._key, sums_out)
            if total is not None:
                return total
        pick = functools.partial(self._density.of_chunk, self._key)
        sums = self._site.sums("density")
        return self._record.joined(self._key, pick, sums, None if is_own else value)

    def total(self) -> jax.Array:
        """The sum of `log_prob` at the site's value, times the site's scale."""
        site = self._density.sent[self._key]
        total = self._density.total(self._key, sums_out=False)
        log_prob = self.log_prob(site["value"]) if total is None else total
        return jnp.sum(log_prob if site["scale"] is None else site["scale"] * log_prob)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        if key is None:
            raise ValueError(
                f"The site {self._key[1]!r} has no value, and no key to draw one with."
            )

        def draw(site: Site) -> Any:
            return site["fn"].sample(self._key_for(key, site["start"]), sample_shape)

        return self._record.joined(self._key, draw)

    def whole(self) -> Distribution:
        """The distribution that it stands for. That holds parameters for all rows."""
        return self._record.distribution(self._key)

    def _key_for(self, key: PRNGKey, start: jax.Array) -> PRNGKey:
        return jax.random.fold_in(key, start) if self._record.passes.chunks else key

    @functools.cached_property
    def support(self) -> Any:  # type: ignore[override]
        if self._site.is_shared("support"):
            return self.example.support
        leaves, structure = jax.tree.flatten(self.example.support)
        whole = self._record.joined(self._key, lambda site: jax.tree.leaves(site["fn"].support))
        roles = self._site.roles["support"]
        pairs = zip(leaves, whole, roles, strict=True)
        return jax.tree.unflatten(structure, [a if role.is_shared else b for a, b, role in pairs])

    @property
    def has_rsample(self) -> bool:
        return self.example.has_rsample

    @property
    def mean(self) -> Any:
        return self._record.joined(self._key, lambda site: site["fn"].mean)

    @property
    def variance(self) -> Any:
        return self._record.joined(self._key, lambda site: site["fn"].variance)

    def enumerate_support(self, expand: bool = True) -> Any:
        if not self._site.is_shared("support"):
            raise NotImplementedError(f"The support of {self._key[1]!r} differs from row to row.")
        values = self.example.enumerate_support(expand=False)
        return jnp.broadcast_to(values, (len(values), *self.shape())) if expand else values

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"The distribution of a row site in a chunked model has no {name!r}, which would hold "
            "all rows. Put a handler that needs it inside: chunked(reparam(model, ...), ...)."
        )


def _divergence(*pair: Distribution) -> Any:
    """Without it, `TraceMeanField_ELBO` would estimate what it computes exactly for the whole."""
    return kl_divergence(*(x.whole() if isinstance(x, RowDistribution) else x for x in pair))


for _other in (RowDistribution, Distribution, ExpandedDistribution, Delta):
    kl_divergence.add((RowDistribution, _other), _divergence)
    kl_divergence.add((_other, RowDistribution), _divergence)

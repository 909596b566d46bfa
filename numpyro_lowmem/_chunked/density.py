"""`Density`: the log density of every row site, added up in one pass when one is asked for."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._tracing.sites import Site, SiteKey, log_prob_of
from .record import SiteRecord


class Density:
    def __init__(self, record: SiteRecord) -> None:
        self._record = record
        self.sent: dict[SiteKey, Site] = {}
        """The message of each row site, which the handlers around the model have finished."""
        self.scales: dict[SiteKey, Any] = {}
        """The scale with which each was sent."""
        self.weighted: set[SiteKey] = set()
        """The sites that were sent without their scale, since it is a part of their density."""
        self.is_untouched = True
        """Whether every one has come back with the distribution and the scale that it had."""

    def of_chunk(self, key: SiteKey, site: Site) -> jax.Array:
        """A site's log density in one chunk, row by row."""
        log_prob = log_prob_of(site)
        return site["scale"] * log_prob if key in self.weighted else log_prob

    def total(self, key: SiteKey, sums_out: bool) -> jax.Array | None:
        """`None` if only the density of each row will do.

        :param sums_out: whether the caller sums the enumerated latents out of what it is given.
        """
        if np.ndim(self.sent[key]["scale"]) or not self._are_values_by_row():
            return None
        enumerated = [each for each, site in self.sent.items() if site.get("done")]
        if not enumerated:
            return None if sums_out and not self._have_own_shapes(()) else self._totals[key]
        if not (sums_out and self.is_untouched and self._have_own_shapes(enumerated)):
            return None
        # It is all put on one site. The caller then finds no latent in it that is left to sum out.
        scale = 1 if self.scales[key] is None else self.scales[key]
        return self._marginal / scale if key == enumerated[0] else jnp.zeros(())

    def _are_values_by_row(self) -> bool:
        """One value that was given for all rows might be counted once in every chunk."""
        record = self._record
        lacking = (
            key
            for key, value in record.by_row.items()
            if record.row_axis(key, value) is None and not self.sent.get(key, {}).get("done")
        )
        return not any(lacking)

    def _have_own_shapes(self, enumerated: Any) -> bool:
        """Whether no value, other than those enumerated, has an axis for an enumerated latent."""
        record = self._record
        return all(
            np.ndim(value) <= len(record.plan.sites[key].value_shapes[0])
            for key, value in record.by_row.items()
            if key not in enumerated and key[0] == "sample"
        ) and not any(site.get("_control_flow_done") for site in self.sent.values())

    @functools.cached_property
    def _totals(self) -> dict[SiteKey, jax.Array]:
        def pick(sites: Mapping[SiteKey, Site]) -> list[jax.Array]:
            return [_sum(self.of_chunk(key, sites[key])) for key in self.sent]

        return dict(zip(self.sent, self._record.totals(self.sent, pick), strict=True))

    @functools.cached_property
    def _marginal(self) -> jax.Array:
        import funsor  # the caller has it

        names = {key[1]: site["name"] for key, site in self.sent.items()}
        frames = (frame for site in self.sent.values() for frame in site["cond_indep_stack"])
        plates = frozenset(frame.name for frame in frames)

        def pick(sites: Mapping[SiteKey, Site]) -> list[jax.Array]:
            factors = []
            for key, sent in self.sent.items():
                scale, log_prob = sites[key]["scale"], log_prob_of(sites[key])
                scaled = (log_prob if scale is None else scale * log_prob).astype(float)
                factors.append(funsor.to_funsor(scaled, funsor.Real, sent["infer"]["dim_to_name"]))
            operations = funsor.ops.logaddexp, funsor.ops.add
            gone = plates | frozenset(names.values())
            with funsor.interpretations.lazy:
                lazy = funsor.sum_product.sum_product(*operations, factors, gone, plates)
            return [_sum(funsor.optimizer.apply_optimizer(lazy).data)]

        return self._record.totals(self.sent, pick)[0]


def _sum(values: jax.Array) -> jax.Array:
    """In float64 under x64, whatever the data is."""
    return jnp.sum(values, dtype=jnp.result_type(float))

"""Scaling a minibatch's likelihood up to the whole data set."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.primitives import Messenger

from .. import _upstream
from .._runtime.messages import listing
from .._runtime.model_probe import at_fixed_point

Invoke = Callable[[Callable[..., Any], Any], Any]


class ScaleSites(Messenger):
    """Multiplies the log densities of some sites."""

    def __init__(self, fn: Callable[..., Any], factors: Mapping[str, float]) -> None:
        super().__init__(fn)
        self.factors = factors

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] in self.factors:
            own = msg.get("scale")
            msg["scale"] = self.factors[msg["name"]] * (1.0 if own is None else own)


@dataclasses.dataclass(frozen=True)
class _Site:
    shape: tuple[int, ...]
    is_observed: bool
    scale: float | None
    """`None` if it is an array of weights."""
    plates: frozenset[str]
    reads_batch: bool


def row_scales(
    model: Callable[..., Any],
    guide: Callable[..., Any],
    invoke: Invoke,
    batch: Any,
    batch_size: int,
    num_rows: int | None,
    rescale: bool,
) -> tuple[dict[str, float], dict[str, float]]:
    """The factors for the model's sites and for the guide's, by name.

    A site is *per row* if it is observed and depends on the batch, or if its shape follows the
    batch's size. `invoke(function, batch)` calls a model or a guide.
    """
    sites = _survey(at_fixed_point(model), invoke, batch)
    try:
        longer = jax.tree.map(lambda rows: np.concatenate([rows, rows[:1]]), batch)
        other = _survey(at_fixed_point(model), invoke, longer)
        grows = {name for name in sites if other[name].shape != sites[name].shape}
    except Exception:  # the model has the batch's size written into it
        plates = {
            plate for s in sites.values() if s.is_observed and s.reads_batch for plate in s.plates
        }
        grows = {name for name, s in sites.items() if s.plates & plates and batch_size in s.shape}
    per_row = [n for n, s in sites.items() if n in grows or (s.is_observed and s.reads_batch)]
    local = [name for name in per_row if not sites[name].is_observed]
    guided = _survey(guide, invoke, batch) if local else {}
    if unfit := [name for name in local if name in guided and not guided[name].reads_batch]:
        raise ValueError(
            f"The latent {listing(unfit)} has one element for each row of a minibatch, but the "
            "rows change at every step, so its fit would mean nothing. Give it an element for "
            "every row of the data, and index it with a column of row numbers (AutoNormal and "
            "AutoLowRank can fit that), or use an amortised guide that computes it from the batch."
        )
    if not any(sites[name].is_observed for name in per_row):
        raise ValueError("No observed site depends on the batches. Pass their data to obs=.")
    if not rescale:
        return {}, {}
    return tuple(  # type: ignore[return-value]
        {name: _factor(name, own[name], batch_size, num_rows) for name in per_row if name in own}
        for own in (sites, guided)
    )


def _factor(name: str, site: _Site, batch_size: int, num_rows: int | None) -> float:
    is_scaled = site.scale is not None and site.scale > 1
    if num_rows is None:
        if is_scaled:
            return 1.0
        raise ValueError(
            f"The likelihood of {name!r} must be scaled from a batch to the whole data set, whose "
            "size an iterator does not tell. Pass num_rows=."
        )
    wanted = num_rows / batch_size
    if not is_scaled:  # weights and tempering are the user's, and come on top
        return wanted
    assert site.scale is not None
    if not math.isclose(site.scale, wanted, rel_tol=1e-4):
        raise ValueError(
            f"The model scales {name!r} by {site.scale:g}, but {num_rows:,} rows in batches of "
            f"{batch_size:,} need {wanted:g}. Remove the model's scaling, which `fit` then does "
            "for you, or pass scale_likelihood=False if it is intended."
        )
    return 1.0


def _survey(function: Callable[..., Any], invoke: Invoke, batch: Any) -> dict[str, _Site]:
    """Trace a model or a guide, without computing anything, and describe its sample sites."""
    found: dict[str, Any] = {}

    def densities(batch: Any) -> list[Any]:
        trace = invoke(handlers.trace(handlers.seed(function, 0)).get_trace, batch)
        found.update({name: site for name, site in trace.items() if site["type"] == "sample"})
        return [jnp.sum(site["fn"].log_prob(site["value"])) for site in found.values()]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `init` gives the model's warnings
        closed = jax.make_jaxpr(densities)(batch)
    return {
        name: _Site(
            jnp.shape(site["value"]),
            site["is_observed"],
            _plain_scale(site["scale"]),
            frozenset(frame.name for frame in site["cond_indep_stack"]),
            any(_upstream.prune_jaxpr(closed, [other == name for other in found])[2]),
        )
        for name, site in found.items()
    }


def _plain_scale(scale: Any) -> float | None:
    if scale is None:
        return 1.0
    return None if isinstance(scale, jax.core.Tracer) or np.ndim(scale) else float(scale)

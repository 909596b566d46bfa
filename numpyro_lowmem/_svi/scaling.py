"""Scaling a minibatch's likelihood up to the whole data set."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from numpyro.primitives import Messenger

from .._runtime.devices import uses_x64
from .._runtime.messages import listing
from .._tracing.models import at_fixed_point
from .survey import BatchUse, Invoke, log_densities, survey

_CLOSE = 1e-3


class ScaleSites(Messenger):
    """Multiplies the log densities of some sites."""

    def __init__(self, fn: Callable[..., Any], factors: Mapping[str, float]) -> None:
        super().__init__(fn)
        self.factors = factors

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] in self.factors:
            own = msg.get("scale")
            msg["scale"] = self.factors[msg["name"]] * (1.0 if own is None else own)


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
    model = at_fixed_point(model)
    sites = _survey_compilable(model, invoke, batch)
    _require_narrowable(model, invoke, batch)
    doubled = jax.tree.map(lambda rows: np.concatenate([rows, rows]), batch)
    try:
        other = survey(model, invoke, doubled)
        grows = {name for name in sites if other[name].shape != sites[name].shape}
    except Exception:  # the model has the batch's size written into it
        doubled = None
        plates = {
            plate for s in sites.values() if s.is_observed and s.reads_batch for plate in s.plates
        }
        grows = {name for name, s in sites.items() if s.plates & plates and batch_size in s.shape}
    per_row = [n for n, s in sites.items() if n in grows or (s.is_observed and s.reads_batch)]
    local = [name for name in per_row if not sites[name].is_observed]
    guided = survey(guide, invoke, batch) if local else {}
    if unfit := [name for name in local if name in guided and not guided[name].reads_batch]:
        raise ValueError(
            f"The latent {listing(unfit)} has one element for each row of a minibatch, but the "
            "rows change at every step, so its fit would mean nothing. Give it an element for "
            "every row of the data, and index it with a column of row numbers (AutoNormal and "
            "AutoLowRank can fit that), or use an amortised guide that computes it from the batch."
        )
    if not any(sites[name].is_observed for name in per_row):
        raise ValueError("No observed site depends on the batches. Pass their data to obs=.")
    if indexed := [name for name in per_row if sites[name].reads_subsample]:
        raise ValueError(
            f"{listing(indexed)} uses the random indices of a subsampled plate, but `fit` has "
            "already chosen the rows. Use the batch as it is: write obs=y, not obs=y[indices]."
        )
    if not rescale:
        return {}, {}
    # Taking each row twice doubles a log density, unless the model divides by the batch's size.
    steady = set()
    if doubled is not None and not local:
        once, twice = (log_densities(model, invoke, rows) for rows in (batch, doubled))
        steady = {n for n in per_row if once[n] and math.isclose(once[n], twice[n], rel_tol=_CLOSE)}
    in_model, in_guide = (
        {n: _factor(n, own[n], n in steady, batch_size, num_rows) for n in per_row if n in own}
        for own in (sites, guided)
    )
    return in_model, in_guide


def _factor(
    name: str, site: BatchUse, is_steady: bool, batch_size: int, num_rows: int | None
) -> float:
    """What is left to do. Weights, and tempering by a number below 1, come on top."""
    scale = site.plate_scale if site.plate_scale > 1 else max(site.own_scale or 1, 1)
    if scale == 1 and is_steady:  # inside its weights or its own arithmetic, by a number unseen
        return 1.0
    if num_rows is None:
        if scale > 1:
            return 1.0
        raise ValueError(
            f"The likelihood of {name!r} must be scaled from a batch to the whole data set, whose "
            "size an iterator does not tell. Pass num_rows=."
        )
    wanted = num_rows / batch_size
    if scale > 1 and not math.isclose(scale, wanted, rel_tol=_CLOSE):
        raise ValueError(
            f"The model scales {name!r} by {scale:g}, but {num_rows:,} rows in batches of "
            f"{batch_size:,} need {wanted:g}. Remove the model's scaling, which `fit` then does "
            "for you, or pass scale_likelihood=False if it is intended."
        )
    return 1.0 if scale > 1 else wanted


def describe_scales(factors: Mapping[str, float]) -> str:
    """One line that lets the user check what was done."""
    return "; ".join(
        f"{name!r} is scaled by {factor:g}"
        if factor != 1
        else f"{name!r} is left as the model scales it"
        for name, factor in factors.items()
    )


def _survey_compilable(
    model: Callable[..., Any], invoke: Invoke, batch: Any
) -> dict[str, BatchUse]:
    try:
        return survey(model, invoke, batch)
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            "`fit` compiles the model for any batch, so the model cannot take Python or NumPy "
            "values from one, as in int(group.max()) or np.unique(group). Compute such values from "
            "the whole data set, and pass them in model_kwargs."
        ) from error


def _require_narrowable(model: Callable[..., Any], invoke: Invoke, batch: Any) -> None:
    """Batches reach the model in float32, where a model may rely on NumPy's float64."""
    if uses_x64() or all(x.dtype != np.float64 for x in jax.tree.leaves(batch)):
        return
    wide, narrow = (log_densities(model, invoke, rows) for rows in (batch, jax.device_put(batch)))
    finite = (name for name in wide if math.isfinite(wide[name]))
    if moved := [
        n for n in finite if not math.isclose(wide[n], narrow[n], rel_tol=_CLOSE, abs_tol=_CLOSE)
    ]:
        raise ValueError(
            f"Rounding the batches from float64 to float32 changes {listing(moved)}, as it does "
            "with timestamps. Centre and scale such columns first, or call numpyro.enable_x64()."
        )

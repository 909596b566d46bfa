"""Drawing latents afresh from their prior, though a run or a guide has values for them."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.primitives import Messenger

from .. import _upstream
from .._map.function import DrawFunction
from .._map.samples import Samples, input_name
from .._runtime.messages import listing
from .._runtime.types import Arguments, Model
from .._tracing.models import deterministic_values, trace_given
from .._tracing.sites import Site, distribution_of

# NumPyro's reparameterisers turn a site into a deterministic one, of a latent with such a name.
_ENDINGS = ("_decentered", "_base", "_normal")


class Withholding(Messenger):
    """A guide whose values for some sites do not reach the model, as they have other names."""

    def __init__(self, fn: Model, names: Collection[str]) -> None:
        super().__init__(fn)
        self._names = names

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "deterministic") and msg["name"] in self._names:
            msg["name"] = f"the guide's {msg['name']}"


def without(samples: Samples, names: Collection[str]) -> Samples:
    arrays = {name: draws for name, draws in samples.arrays.items() if name not in names}
    return dataclasses.replace(samples, arrays=arrays)


def sites_below(
    names: Collection[str], model: Model, samples: Samples, call: Arguments
) -> list[str]:
    """The deterministic sites whose values depend on these latents, which `samples` lacks."""

    def redrawn(draw: dict[str, Any]) -> dict[str, Any]:
        sites = trace_given(model, draw, call).items()
        return {n: site["value"] for n, site in sites if n in names and site["type"] == "sample"}

    shapes = samples.trace(redrawn).shapes
    row = {name: rows.row for name, rows in samples.rows().items()}
    function = DrawFunction.of(
        lambda row: deterministic_values(
            model, samples.of_row(row) | {name: row[input_name(name)] for name in shapes}, call
        ),
        row | {input_name(name): shape for name, shape in shapes.items()},
    )
    inputs = set(map(input_name, shapes))
    return [name for name in function.shapes if inputs & set(function.only_site(name).inputs)]


def latents_to_redraw(
    names: Collection[str], model: Model, samples: Samples, call: Arguments
) -> tuple[str, ...]:
    """Return `names`, and the latents that a reparameteriser has put in the place of any of them.

    Raise for another deterministic site that would still follow the posterior.
    """
    outline = _Outline(model)
    if samples.count == 1:  # stock runs it eagerly, so it may use Python that cannot be traced
        outline.take(call)
    else:
        jax.eval_shape(lambda: outline.take(call))
    found = list(names)
    for name in found:  # it grows, since a reparameteriser's latent may be reparameterised too
        if outline.kinds.get(name) == "deterministic":
            found += [name + end for end in _ENDINGS if name + end in outline.reparameterising]
    if computed := [name for name in names if outline.kinds.get(name) == "deterministic"]:
        below = sites_below(found, outline.model, without(samples, samples.arrays), call)
        if stale := [name for name in computed if name not in below]:
            raise ValueError(
                f"redraw names {listing(stale)}, which is a deterministic site, so it would still "
                "follow the posterior. Name the latents that it is computed from, and that are to "
                "be drawn from their prior."
            )
    return tuple(dict.fromkeys(found))


class _Outline:
    """A model's sites, found without the draws, which may not fit, and without drawing."""

    def __init__(self, model: Model) -> None:
        self.model = handlers.substitute(model, substitute_fn=self._feasible)
        self.kinds: dict[str, str] = {}
        self.reparameterising: set[str] = set()
        """The sites that a `reparam` handler may have made."""

    def take(self, call: Arguments) -> None:
        with handlers.block():
            sites = trace_given(self.model, {}, call)
        self.kinds = {name: site["type"] for name, site in sites.items()}

    def _feasible(self, site: Site) -> Any:
        if _is_reparameterising(site["name"]):
            self.reparameterising.add(site["name"])
        if site["type"] != "sample" or site["value"] is not None:
            return None
        try:
            support = site["fn"].support
            dtype = int if support.is_discrete else float
            value = support.feasible_like(jnp.zeros(distribution_of(site).shape(), dtype))
        except (AttributeError, NotImplementedError):
            return None
        return jnp.asarray(value, dtype)


def _is_reparameterising(name: str) -> bool:
    """The name alone does not tell: in `mu = mu_base + effect`, "mu_base" is the user's own."""
    configs = (h.config for h in _upstream.active_handlers() if isinstance(h, handlers.reparam))
    return any(
        callable(config)
        or any(name.endswith(key + end) for key in config or () for end in _ENDINGS)
        for config in configs
    )

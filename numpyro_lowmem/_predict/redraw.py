"""`redraw=`: drawing some latents from their prior, although the run or the guide has values."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.primitives import Messenger

from .. import _upstream
from .._map.function import DrawFunction, Samples, input_name
from .._runtime.messages import format_names
from .._runtime.types import Arguments, Model, PyTree, SiteMessage
from .._tracing.model_trace import deterministic_values, distribution_of, trace_given

# NumPyro's reparameterisers make a site deterministic, and add a latent with such a suffix.
_REPARAM_SUFFIXES = ("_decentered", "_base", "_normal")


def latents_to_redraw(
    names: Collection[str], model: Model, samples: Samples, call: Arguments
) -> tuple[str, ...]:
    """Return `names`, and the latents that a reparameteriser has put in the place of any of them.

    Raise for another deterministic site that would still follow the posterior.
    """
    finder = _SiteFinder(model)
    if samples.count == 1:  # stock runs it eagerly, so it may use Python that cannot be traced
        finder.run(call)
    else:
        jax.eval_shape(lambda: finder.run(call))
    found = list(names)
    for name in found:  # it grows, since a reparameteriser's latent may be reparameterised too
        if finder.kinds.get(name) == "deterministic":
            found += [
                name + suffix
                for suffix in _REPARAM_SUFFIXES
                if name + suffix in finder.from_reparam
            ]
    if computed := [name for name in names if finder.kinds.get(name) == "deterministic"]:
        downstream = downstream_sites(found, finder.model, samples.without(samples.arrays), call)
        if stale := [name for name in computed if name not in downstream]:
            raise ValueError(
                f"redraw names {format_names(stale)}, which is a deterministic site, so it would "
                "still follow the posterior. Name the latents that it is computed from, and that "
                "are to be drawn from their prior."
            )
    return tuple(dict.fromkeys(found))


def downstream_sites(
    names: Collection[str], model: Model, samples: Samples, call: Arguments
) -> list[str]:
    """Return the deterministic sites that depend on the latents `names`, which `samples` lacks."""

    def redrawn(draw: dict[str, PyTree]) -> dict[str, PyTree]:
        sites = trace_given(model, draw, call).items()
        return {n: site["value"] for n, site in sites if n in names and site["type"] == "sample"}

    shapes = samples.trace(redrawn).shapes
    function = DrawFunction.of(
        lambda row: deterministic_values(
            model, samples.by_site(row) | {name: row[input_name(name)] for name in shapes}, call
        ),
        samples.row_shapes() | {input_name(name): shape for name, shape in shapes.items()},
    )
    inputs = set(map(input_name, shapes))
    return [name for name in function.shapes if inputs & set(function.only_site(name).inputs)]


class HideGuideSites(Messenger):
    """Renames some sites of a guide, so that their values do not reach the model."""

    def __init__(self, fn: Model, names: Collection[str]) -> None:
        super().__init__(fn)
        self._names = names

    def process_message(self, msg: SiteMessage) -> None:
        if msg["type"] in ("sample", "deterministic") and msg["name"] in self._names:
            msg["name"] = f"the guide's {msg['name']}"


class _SiteFinder:
    """Finds a model's sites without using the draws, which may not fit, and without sampling."""

    def __init__(self, model: Model) -> None:
        self.model = handlers.substitute(model, substitute_fn=self._feasible)
        self.kinds: dict[str, str] = {}
        self.from_reparam: set[str] = set()
        """The sites that a `reparam` handler may have made."""

    def run(self, call: Arguments) -> None:
        with handlers.block():
            sites = trace_given(self.model, {}, call)
        self.kinds = {name: site["type"] for name, site in sites.items()}

    def _feasible(self, site: SiteMessage) -> jax.Array | None:
        if _is_from_reparam(site["name"]):
            self.from_reparam.add(site["name"])
        if site["type"] != "sample" or site["value"] is not None:
            return None
        try:
            support = site["fn"].support
            dtype = int if support.is_discrete else float
            value = support.feasible_like(jnp.zeros(distribution_of(site).shape(), dtype))
        except (AttributeError, NotImplementedError):
            return None
        return jnp.asarray(value, dtype)


def _is_from_reparam(name: str) -> bool:
    """Return whether an active `reparam` handler may have made this site.

    The name alone does not tell: in `mu = mu_base + effect`, "mu_base" is the user's own.
    """
    configs = (h.config for h in _upstream.active_handlers() if isinstance(h, handlers.reparam))
    return any(
        callable(config)
        or any(name.endswith(key + suffix) for key in config or () for suffix in _REPARAM_SUFFIXES)
        for config in configs
    )

"""Refusing draws that do not fit a model: a latent that their run left out, or a site too large."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
from numpyro.primitives import Messenger

from .._arrays.origin import Origin, latest_categories, latest_of_model, origin_of
from .._rows.categories import require_same_categories
from .._runtime.types import Arguments, Model, ModelTrace, PyTree
from .._tracing.sites import Site
from .samples import Samples
from .sizes import SizeCheck, shapes_of, watch_body

_WHY = {
    "drop": "dropped by collect_fields",
    "extra_fields": 'dropped by a "~" in extra_fields',
    "moments": "kept only as moments by collect_fields",
    "select": "left out by select",
    "map": "not returned by the function given to map",
}


class MissingLatentError(ValueError):
    """A latent has no draws, and must not be drawn from its prior."""


class Guard(Messenger):
    """Runs a model, and raises if a latent lacks its draws or has ones that are too small.

    It also notes the model's sites.
    """

    def __init__(
        self,
        fn: Model,
        samples: Samples,
        redraw: Collection[str] | None = (),
        *,
        params: Mapping[str, Any] | None = None,
        deterministic: bool = False,
        defers: bool = False,
    ) -> None:
        """`redraw` lists the latents that may be drawn. It is `None` where there is no key.

        :param params: the values that the caller gives to the model's params.
        :param deterministic: whether deterministic sites take their values from the draws.
        :param defers: whether a latent that its run left out is only noted in `lacking`.
        """
        self.sizes = SizeCheck(
            fn,
            shapes_of(params or {}) | samples.shapes,
            fitted=[*(params or {}), *samples.sampled],
            deterministic=deterministic,
            can_draw=redraw is not None,
        )
        super().__init__(self.sizes)
        self.sites: ModelTrace = {}
        self.lacking: dict[str, MissingLatentError] = {}
        self.unfitted: list[str] = []
        """The params that stand at their initial values."""
        self.trusts_own_key = True
        """Whether a model that seeds itself may draw a latent that no run is known to have had."""
        self._given, self._redraw, self._defers = set(samples.arrays), redraw, defers
        runs = _runs(fn, samples)
        self._absent = {name: why for run in runs for name, why in run.absent.items()}
        self.in_float64 = any(run.in_float64 for run in runs)
        """Whether float32 was too coarse for this model's density in the draws' run."""

    def allow(self, names: Collection[str]) -> None:
        """Take these latents as given, and forget the sites that have been seen."""
        self._given |= set(names)
        self.sites.clear()
        self.unfitted.clear()

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "control_flow":
            watch_body(msg, self._require_draws)
        name = msg.get("name")
        if name is None:
            return
        is_new, self.sites[name] = name not in self.sites, msg
        if is_new:
            self._require_draws(msg)
            if msg["type"] == "param" and msg["value"] is None and name not in self._given:
                self.unfitted.append(name)

    def _require_draws(self, site: Site) -> None:
        if site["type"] != "sample" or site["value"] is not None or site["name"] in self._given:
            return
        name, why = site["name"], self._absent.get(site["name"])
        why = why and _WHY.get(why, "dropped in the run")
        if self._redraw is None:
            if why or site["kwargs"].get("rng_key") is None or not self.trusts_own_key:
                raise MissingLatentError(
                    f"There are no draws of {name!r}{f', as it was {why}' if why else ''}. Every "
                    "latent needs draws, and every observed site its data: check the draws and the "
                    "model's arguments."
                )
        elif why and name not in self._redraw:
            self.lacking[name] = MissingLatentError(
                f"The latent {name!r} was {why}, so these predictions would draw it from its "
                "prior and not its posterior. Use a run that keeps it, "
                f"or pass redraw=[{name!r}] if the prior is what you want."
            )
            if not self._defers:
                raise self.lacking[name]


def require_fitted_categories(
    model: Any, call: Arguments, samples: Samples, params: PyTree = None
) -> None:
    """Refuse a call whose codes stand for other labels than in the run or the fit."""
    leaves = jax.tree.leaves(params)
    origins = filter(None, [samples.origin, *samples.origins.values(), origin_of(leaves)])
    fitted = [origin.categories for origin in origins if origin.categories or origin.latents]
    while isinstance(model, Messenger):
        model = model.fn
    if not fitted and (samples.arrays or leaves):  # they were sliced or copied
        fitted = [latest_categories(model)]
    for categories in fitted:
        require_same_categories(categories, model, call)


def _runs(model: Any, samples: Samples) -> list[Origin]:
    """The runs that made the draws, or else the model's latest run."""
    origins = [samples.origin, *samples.origins.values()]
    if runs := [origin for origin in origins if origin and (origin.latents or origin.absent)]:
        return runs
    while samples.arrays and model is not None:  # they were sliced or copied
        runs[:0] = filter(None, [latest_of_model(model)])
        model = model.fn if isinstance(model, Messenger) else getattr(model, "func", None)
    return runs

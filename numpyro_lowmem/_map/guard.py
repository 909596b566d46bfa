"""Noticing a latent that would be drawn from its prior, because its run left it out."""

from collections.abc import Collection
from typing import Any

from numpyro.primitives import Messenger

from .._arrays.origin import absent_for_model
from .._runtime.messages import warn
from .._runtime.types import Model, ModelTrace
from .samples import Samples

_WHY = {
    "drop": "dropped by collect_fields",
    "moments": "kept only as moments by collect_fields",
    "select": "left out by select",
    "map": "not returned by the function given to map",
}


class MissingLatentError(ValueError):
    """A latent has no draws, where there is no key to draw it with."""


class Guard(Messenger):
    """Runs a model, and objects if a latent that its run left out is drawn from the prior.

    It also notes the model's sites.
    """

    def __init__(
        self,
        fn: Model,
        samples: Samples,
        redraw: Collection[str] | None = (),
        objects: bool = True,
    ) -> None:
        """`redraw` lists the latents that may be drawn. It is `None` where there is no key."""
        super().__init__(fn)
        self.sites: ModelTrace = {}
        self.unfitted: list[str] = []
        """The params that stand at their initial values."""
        self._given, self._redraw = set(samples.arrays), redraw
        self._objects = objects
        self._is_known = samples.origin is not None
        self._absent = absent_for_model(fn) if self._given else {}
        if samples.origin is not None:
            self._absent = samples.origin.absent

    def allow(self, names: Collection[str]) -> None:
        """Take these latents as given, and forget the sites that have been seen."""
        self._given |= set(names)
        self.sites.clear()
        self.unfitted.clear()

    def process_message(self, msg: dict[str, Any]) -> None:
        name = msg.get("name")
        if name is None:
            return
        is_new, self.sites[name] = name not in self.sites, msg
        if not is_new or msg["value"] is not None or name in self._given:
            return
        if msg["type"] == "param":
            self.unfitted.append(name)
        if msg["type"] != "sample" or not self._objects:
            return
        why = self._absent.get(name)
        if self._redraw is None:
            if msg["kwargs"].get("rng_key") is None:
                cause = f", as it was {_WHY.get(why, 'dropped in the run')}" if why else ""
                raise MissingLatentError(
                    f"There are no draws of {name!r}{cause}. Every latent needs draws, and every "
                    "observed site its data: check the draws and the model's arguments."
                )
        elif why is None or name in self._redraw:
            return
        elif self._is_known and why in _WHY:
            raise ValueError(
                f"The latent {name!r} was {_WHY[why]}, so these predictions would draw it from its "
                "prior and not its posterior. Use a run that keeps it, "
                f"or pass redraw=[{name!r}] if the prior is what you want."
            )
        else:
            warn(
                f"The latent {name!r} was left out of this model's run, so it is drawn from its "
                f"prior and not its posterior. Pass redraw=[{name!r}] if that is what you want."
            )

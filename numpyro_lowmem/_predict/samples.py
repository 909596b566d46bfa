"""The posterior draws that a user hands over, and the latents that are missing from them."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numpyro.primitives import Messenger

from .._diagnostics.sites import HasSamples
from .._runtime.messages import warn
from .._store.origin import Origin, absent_for_model, origin_of
from .rows import Rows

_WHY = {"drop": "dropped", "moments": "kept only as moments"}


def as_dict(samples: Any, group_by_chain: bool) -> Any:
    """The draws of a `Run` or an `MCMC`, or a dict of draws as it is."""
    if isinstance(samples, HasSamples):
        samples = samples.get_samples(group_by_chain)
    if not isinstance(samples, Mapping):
        raise TypeError(
            f"The draws must be a dict of arrays by site, a Run or an MCMC, not "
            f"{type(samples).__name__}. For a store, pass open_run(path)."
        )
    return samples


@dataclasses.dataclass(frozen=True)
class Samples:
    """A dict of draws with their batch axes."""

    arrays: Mapping[str, Any]
    batch_shape: tuple[int, ...]
    origin: Origin | None

    @classmethod
    def of(
        cls, arrays: Any, batch_ndims: int, batch_shape: tuple[int, ...] | None = None
    ) -> "Samples":
        """Check that the sites agree. `batch_shape` is for when there is none."""
        shapes = {name: np.shape(draws)[:batch_ndims] for name, draws in arrays.items()}
        first = next(iter(shapes), None)
        for name, shape in shapes.items():
            if shape != shapes[first] or len(shape) < batch_ndims:  # type: ignore[index]
                raise ValueError(
                    f"Batch shapes at site {name} and {first} should be the same {batch_ndims} "
                    f"axes, but are {shape} and {shapes[first]}. Give every site the same number "  # type: ignore[index]
                    "of draws. Draws grouped by chain have two batch axes, and others one."
                )
        found = shapes[first] if first is not None else batch_shape or (1,) * batch_ndims
        if 0 in found:
            raise ValueError(f"There are no draws: the batch shape is {found}. Sample first.")
        return cls(arrays, found, origin_of(arrays.values()))

    @property
    def count(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def num_chains(self) -> int:
        """The chains to store results in: the run's, even if its draws came flattened."""
        if len(self.batch_shape) == 2:
            return self.batch_shape[0]
        origin = self.origin
        is_whole = origin is not None and origin.num_chains * origin.num_draws == self.count
        return origin.num_chains if origin is not None and is_whole else 1

    def rows(self) -> dict[Any, Rows]:
        ndims = len(self.batch_shape)
        return {("site", name): Rows(draws, ndims) for name, draws in self.arrays.items()}

    def of_row(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        return {name: row["site", name] for name in self.arrays}


class Guard(Messenger):
    """Runs a model, and objects if a latent that its run left out is drawn from the prior.

    It also notes the model's sites.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        samples: Samples,
        redraw: Collection[str] | None = (),
        objects: bool = True,
    ) -> None:
        """`redraw` lists the latents that may be drawn. It is `None` where there is no key."""
        super().__init__(fn)
        self.sites: dict[str, dict[str, Any]] = {}
        self._given, self._redraw = set(samples.arrays), redraw
        self._objects = objects
        self._is_known = samples.origin is not None
        self._absent = absent_for_model(fn) if self._given else {}
        if samples.origin is not None:
            self._absent = samples.origin.absent

    def process_message(self, msg: dict[str, Any]) -> None:
        name = msg.get("name")
        if name is None:
            return
        is_new, self.sites[name] = name not in self.sites, msg
        is_drawn = msg["type"] == "sample" and msg["value"] is None and name not in self._given
        if not (is_new and is_drawn and self._objects):
            return
        why = self._absent.get(name)
        if self._redraw is None:
            if msg["kwargs"].get("rng_key") is None:
                cause = f", as it was {_WHY.get(why, 'dropped')} in the run" if why else ""
                raise ValueError(
                    f"There are no draws of {name!r}{cause}. Every latent needs draws, and every "
                    "observed site its data: check the draws and the model's arguments."
                )
        elif why is None or name in self._redraw:
            return
        elif self._is_known and why in _WHY:
            raise ValueError(
                f"The latent {name!r} was {_WHY[why]} by collect_fields, so these predictions "
                f"would draw it from its prior and not its posterior. Sample again and keep it, "
                f"or pass redraw=[{name!r}] if the prior is what you want."
            )
        else:
            warn(
                f"The latent {name!r} was left out of this model's run, so it is drawn from its "
                f"prior and not its posterior. Pass redraw=[{name!r}] if that is what you want."
            )

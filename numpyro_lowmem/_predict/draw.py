"""Stock's prediction of one draw, and the random keys that it would give each draw."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer.autoguide import AutoContinuous

from .. import _upstream
from .._map.guard import Guard
from .._map.samples import Samples
from .._map.sizes import SizeCheck, shapes_of
from .._runtime.devices import without_keys
from .._runtime.types import Arguments, Model, PRNGKey, PyTree


@dataclasses.dataclass(frozen=True, kw_only=True)
class OneDraw:
    """The guide's and the model's part of a prediction. Each takes the integers of a key."""

    model: Model
    guide: Model | None
    params: PyTree
    many_params: bool
    """Whether `params` has a batch axis, which each draw then has too."""
    return_sites: Sequence[str] | None
    infer_discrete: bool
    exclude_deterministic: bool
    call: Arguments

    @property
    def first_params(self) -> PyTree:
        return jax.tree.map(lambda x: x[0], self.params) if self.many_params else self.params

    def guarded(
        self, samples: Samples, redraw: Collection[str], defers: bool = False
    ) -> tuple[Guard, Model | None]:
        """Return the model and the guide, wrapped so that they refuse values that do not fit."""
        guard = Guard(
            self.model,
            samples,
            redraw,
            params=self.params,
            deterministic=not self.exclude_deterministic,
            defers=defers,
        )
        guide = self.guide
        # What is redrawn may have params of any size, and a low-rank factor may have any rank.
        if guide is not None and not redraw and not isinstance(guide, AutoContinuous):
            guide = SizeCheck(guide, shapes_of(self.params), fitted=self.params)
        return guard, None if guide is None else guard.sizes.fed_by(guide)

    def keys(self, rng_key: PRNGKey, count: int) -> dict[str, np.ndarray]:
        """Split the key once for all the draws, as stock does, so batches can slice the result."""

        def per_draw(key: PRNGKey) -> Any:
            return without_keys(jax.random.split(key, count) if count > 1 else key[None])

        def split(key: PRNGKey) -> dict[str, Any]:
            keys = {}
            if self.guide is not None:
                key, guide_key = jax.random.split(key)
                keys["guide"] = per_draw(guide_key)
            if self.infer_discrete:
                key = jax.random.split(key)[0]
            return {**keys, "model": per_draw(key)}

        with jax.ensure_compile_time_eval():  # a call is sized inside a trace
            if not self.many_params:
                return jax.device_get(split(rng_key))
            sets = len(jax.tree.leaves(self.params)[0])
            return jax.device_get(jax.vmap(split, out_axes=1)(jax.random.split(rng_key, sets)))

    def from_guide(self, key: PRNGKey) -> dict[str, Any]:
        def one(key: PRNGKey, params: PyTree) -> dict[str, Any]:
            guide = handlers.substitute(self.guide, params)
            return self._predict(key, guide, {}, return_sites="")

        return (jax.vmap(one) if self.many_params else one)(key, self.params)

    def from_model(self, key: PRNGKey, latents: Mapping[str, Any]) -> dict[str, Any]:
        def one(key: PRNGKey, latents: Mapping[str, Any]) -> dict[str, Any]:
            model = handlers.substitute(self.model, self.params)
            if self.infer_discrete:
                return self._infer_discrete(key, model, latents)
            return self._predict(key, model, latents, self.return_sites)

        return (jax.vmap(one) if self.many_params else one)(key, latents)

    def _predict(
        self, key: PRNGKey, model: Model, latents: Any, return_sites: Any
    ) -> dict[str, Any]:
        # With no batch axes, stock does not split the key.
        return _upstream.predict(
            key,
            model,
            latents,
            (),
            return_sites=return_sites,
            parallel=False,
            exclude_deterministic=self.exclude_deterministic,
            model_args=self.call.args,
            model_kwargs=self.call.kwargs,
        )

    def _infer_discrete(
        self, key: PRNGKey, model: Model, latents: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Here stock splits the key before it maps, so it cannot be called on one draw."""
        from numpyro.contrib.funsor import config_enumerate

        model = handlers.mask(model, mask=True)
        known = handlers.seed(handlers.condition(model, latents), 0)
        sites = handlers.trace(known).get_trace(*self.call.args, **self.call.kwargs)
        kinds = {name: site["type"] for name, site in sites.items()}
        if self.exclude_deterministic:
            given = {name: x for name, x in latents.items() if kinds.get(name) != "deterministic"}
        else:
            given = dict(latents)
        values = _upstream.sample_discrete(
            config_enumerate(handlers.substitute(model, given)),
            sites,
            key,
            self.call.args,
            self.call.kwargs,
        )
        wanted: Collection[str] | None = self.return_sites
        if wanted is None:
            unknown = (name for name in kinds if kinds[name] == "sample" and name not in latents)
            wanted = {*unknown, *(name for name in kinds if kinds[name] == "deterministic")}
        return {name: value for name, value in values.items() if name in wanted}

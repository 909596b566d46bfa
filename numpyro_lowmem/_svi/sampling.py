"""An autoguide's `sample_posterior`, a batch of draws at a time."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from numpyro.infer.autoguide import AutoGuide

from .. import _upstream
from .._job.surroundings import in_force
from .._map.function import DrawFunction
from .._map.mapping import map_draws
from .._map.samples import Samples
from .._runtime.devices import to_host
from .._runtime.options import Options
from .._runtime.sizes import MiB
from .._runtime.types import ModelTrace, PRNGKey
from . import stream

# Up to this size, draws are made at once, by stock's own method.
_ONE_BATCH_BYTES = 32 * MiB

Sampler = Callable[[PRNGKey, tuple[int, ...]], dict[str, Any]]
"""From a key and a sample shape to draws, as stock makes them."""


class BatchedSampling:
    """Goes before one of NumPyro's autoguides among a class's bases."""

    def sample_posterior(
        self,
        rng_key: PRNGKey,
        params: Mapping[str, Any],
        *args: Any,
        sample_shape: tuple[int, ...] = (),
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Draws of the latents and the deterministic sites.

        Beyond 32 MiB they are made in batches, and come back as from `LowMemMCMC.get_samples`: on
        the host, or in a temporary store.

        :param rng_key: a key from `jax.random.key`.
        :param params: the fitted params, such as `result.params`.
        :param args: the model's arguments.
        :param sample_shape: the leading axes of the result, such as `(1000,)`.
        :param kwargs: the model's keywords.
        :return: the draws, by site.
        """
        sample = self._sampler(params, args, kwargs)
        return draw_in_batches(self, sample, rng_key, sample_shape, params)

    def _sampler(self, params: Mapping[str, Any], args: Any, kwargs: Any) -> Sampler:
        stock = super().sample_posterior  # type: ignore[misc]
        return lambda key, shape: stock(key, params, *args, sample_shape=shape, **kwargs)


def draw_in_batches(
    guide: AutoGuide,
    sample: Sampler,
    key: PRNGKey,
    shape: tuple[int, ...],
    params: Mapping[str, Any],
) -> dict[str, Any]:
    """`sample(key, shape)`, on the host or in a store if the guide's draws would be large."""
    count = int(np.prod(shape))
    is_small = count <= 1 or count * _draw_bytes(guide.prototype_trace or {}) <= _ONE_BATCH_BYTES
    if is_small or _upstream.is_tracing() or _upstream.runs_eagerly():
        return sample(key, shape)
    with in_force(Options(), data=params):
        shape = tuple(shape)
        samples, function = _sliced(sample, key, shape) or _by_key(sample, key, shape)
        mapped = map_draws(
            function, samples, owner=guide, group="posterior", label="sampling", vectorize=True
        )
    return mapped.tree()


def _draw_bytes(trace: ModelTrace) -> int:
    drawn = (
        site["value"]
        for site in trace.values()
        if site["type"] == "deterministic" or (site["type"] == "sample" and not site["is_observed"])
    )
    return sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(list(drawn)))


def _sliced(
    sample: Sampler, key: PRNGKey, shape: tuple[int, ...]
) -> tuple[Samples, DrawFunction] | None:
    """Each draw from its share of one stream, if that is how stock makes the first two."""
    if not stream.can_be_sliced(key):
        return None
    numbers = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
    samples = Samples.of({"number": numbers}, len(shape))
    try:
        function = samples.trace(lambda row: sample(stream.key_for_draw(key, row["number"]), ()))
    except TypeError:  # it takes the key apart, as stock's `Predictive` does for `AutoDelta`
        return None
    (stage,) = function.stages
    second = jax.jit(lambda stage: stage([np.uint32(1)], []))(stage)
    stocks = jax.tree.leaves(jax.jit(lambda key: sample(key, (2,)))(key))
    return (samples, function) if all(map(_is_second_of, second, stocks)) else None


def _is_second_of(ours: jax.Array, stocks: jax.Array) -> bool:
    """Whether it is, up to a rounding that is small beside the gap between two draws."""
    own, (first, second) = to_host(ours).astype(float), to_host(stocks).astype(float)
    gap = np.abs(np.nan_to_num(first - second)).max(initial=0)
    return bool(np.allclose(own, second, rtol=1e-6, atol=0.01 * gap, equal_nan=True))


def _by_key(sample: Sampler, key: PRNGKey, shape: tuple[int, ...]) -> tuple[Samples, DrawFunction]:
    """Each draw from a key of its own, as stock's guides with annealing do it."""
    keys = to_host(jax.random.split(key, math.prod(shape)))
    samples = Samples.of({"key": keys.reshape(*shape, -1)}, len(shape))
    wrap = functools.partial(jax.random.wrap_key_data, impl=jax.random.key_impl(key))
    return samples, samples.trace(lambda row: sample(wrap(row["key"]), ()))

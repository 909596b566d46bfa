"""An autoguide's `sample_posterior`, a batch of draws at a time."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl, threefry2x32_p, threefry_prng_impl
from numpyro.infer.autoguide import AutoGuide

from .. import _upstream
from .._fingerprint.environment import in_force
from .._map.function import DrawFunction, Samples
from .._map.map_draws import map_draws
from .._runtime.devices import to_host
from .._runtime.options import MiB, Options
from .._runtime.types import ModelTrace, PRNGKey

# Keys that give one draw's share of the random numbers that stock makes for all draws at once.
#
# JAX's default generator hashes a key with each value's position in the array. So the numbers of
# draw `i`, in an array whose first axis runs over draws, are those of a single draw with every
# position moved on by `i` times its size.


def can_be_sliced(key: PRNGKey) -> bool:
    is_by_position = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    return bool(is_by_position) and str(jax.random.key_impl(key)) == threefry_prng_impl.name


def key_for_draw(key: PRNGKey, draw: jax.Array) -> PRNGKey:
    return jax.random.wrap_key_data(_with_draw(jax.random.key_data(key), draw), impl=_SLICED)


def _with_draw(words: jax.Array, draw: jax.Array) -> jax.Array:
    column = jnp.full((*words.shape[:-1], 1), draw, jnp.uint32)
    return jnp.concatenate([words, column], axis=-1)


def _seed(seed: jax.Array) -> jax.Array:
    return _with_draw(threefry_prng_impl.seed(seed), jnp.uint32(0))


def _split(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _with_draw(threefry_prng_impl.split(key[:2], shape), key[2])


def _fold_in(key: jax.Array, data: Any) -> jax.Array:
    return _with_draw(threefry_prng_impl.fold_in(key[:2], data), key[2])


def _random_bits(key: jax.Array, bit_width: int, shape: tuple[int, ...]) -> jax.Array:
    size = math.prod(shape)
    start_high, start_low = _wide_product(key[2], jnp.uint32(size))
    low = start_low + lax.iota(jnp.uint32, size)
    high = start_high + (low < start_low)
    first, second = threefry2x32_p.bind(key[0], key[1], high, low)
    if bit_width == 64:
        return ((first.astype(jnp.uint64) << 32) | second).reshape(shape)
    return (first ^ second).astype(f"uint{bit_width}").reshape(shape)


def _wide_product(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The high and the low word, since there are no 64-bit integers without x64."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a_high * b_low + ((a_low * b_low) >> 16)
    other = a_low * b_high + (middle & 0xFFFF)
    return a_high * b_high + (middle >> 16) + (other >> 16), a * b


_SLICED = define_prng_impl(
    key_shape=(3,),
    seed=_seed,
    split=_split,
    random_bits=_random_bits,
    fold_in=_fold_in,
    name="numpyro_lowmem_sliced",
    tag="sliced",
)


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
    if not can_be_sliced(key):
        return None
    numbers = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
    samples = Samples.of({"number": numbers}, len(shape))
    try:
        function = samples.trace(lambda row: sample(key_for_draw(key, row["number"]), ()))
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

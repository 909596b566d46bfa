"""An autoguide's `sample_posterior`, a batch of draws at a time, with stock's random numbers.

JAX's default generator hashes a key with each value's position in the array. So the numbers of
draw `i`, in an array whose first axis runs over draws, are those of a single draw with every
position moved on by `i` times its size. A *sliced* key holds `i`, and makes just those numbers.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.infer.autoguide import AutoGuide

from .. import _upstream
from .._map.function import DrawFunction, Samples
from .._map.map_draws import map_draws
from .._runtime.devices import applying_options, to_host
from .._runtime.options import MiB, Options
from .._runtime.types import Arguments, ModelTrace, Params, PRNGKey
from .support_analysis import is_latent
from .support_handlers import SiteValues

Sampler = Callable[[PRNGKey, tuple[int, ...]], SiteValues]
"""Maps a key and a sample shape to draws, as stock makes them."""

# Up to this size, draws are made at once, by stock's own method.
_ONE_BATCH_BYTES = 32 * MiB


class BatchedSampling:
    """A mixin that makes an autoguide draw in batches. It precedes the guide's base class."""

    def sample_posterior(
        self,
        rng_key: PRNGKey,
        params: Params,
        *args: object,
        sample_shape: tuple[int, ...] = (),
        **kwargs: object,
    ) -> SiteValues:
        """Draw the latents and the deterministic sites.

        Beyond 32 MiB they are made in batches, and come back as from `LowMemMCMC.get_samples`: on
        the host, or in a temporary store.

        :param rng_key: a key from `jax.random.key`.
        :param params: the fitted params, such as `result.params`.
        :param args: the model's arguments.
        :param sample_shape: the leading axes of the result, such as `(1000,)`.
        :param kwargs: the model's keywords.
        :return: the draws, by site.
        """
        sample = self._sampler(params, Arguments(args, kwargs))
        return draw_in_batches(self, sample, rng_key, sample_shape, params)

    def _sampler(self, params: Params, call: Arguments) -> Sampler:
        stock = super().sample_posterior  # type: ignore[misc]
        return lambda key, shape: stock(key, params, *call.args, sample_shape=shape, **call.kwargs)


def draw_in_batches(
    guide: AutoGuide,
    sample: Sampler,
    key: PRNGKey,
    shape: tuple[int, ...],
    params: Params,
) -> SiteValues:
    """Return `sample(key, shape)`, made in batches on the host or in a store if it is large."""
    count = int(np.prod(shape))
    is_small = count <= 1 or count * _draw_bytes(guide.prototype_trace or {}) <= _ONE_BATCH_BYTES
    if is_small or _upstream.is_tracing() or _upstream.runs_eagerly():
        return sample(key, shape)
    with applying_options(Options(), data=params):
        shape = tuple(shape)
        samples, function = _by_sliced_key(sample, key, shape) or _by_split_key(sample, key, shape)
        mapped = map_draws(
            function, samples, owner=guide, group="posterior", label="sampling", vectorize=True
        )
    return mapped.tree()


def _draw_bytes(trace: ModelTrace) -> int:
    sites = (site for site in trace.values() if site["type"] == "deterministic" or is_latent(site))
    leaves = jax.tree.leaves([site["value"] for site in sites])
    return sum(getattr(leaf, "nbytes", 0) for leaf in leaves)


def _by_sliced_key(
    sample: Sampler, key: PRNGKey, shape: tuple[int, ...]
) -> tuple[Samples, DrawFunction] | None:
    """Make each draw from a sliced key. Return `None` unless that gives stock's second draw."""
    is_by_position = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    if not is_by_position or str(jax.random.key_impl(key)) != "threefry2x32":
        return None
    numbers = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
    samples = Samples.of({"number": numbers}, len(shape))
    try:
        function = samples.trace(lambda row: sample(_slice_key(key, row["number"]), ()))
    except TypeError:  # `sample` takes the key apart, as stock's `Predictive` does for `AutoDelta`
        return None
    (stage,) = function.stages
    second = jax.jit(lambda stage: stage([np.uint32(1)], []))(stage)
    stock_draws = jax.tree.leaves(jax.jit(lambda key: sample(key, (2,)))(key))
    return (samples, function) if all(map(_matches_second_draw, second, stock_draws)) else None


def _matches_second_draw(ours: jax.Array, stock_draws: jax.Array) -> bool:
    """Compare with the second of two draws, allowing rounding that is small beside their gap."""
    own, (first, second) = to_host(ours).astype(float), to_host(stock_draws).astype(float)
    gap = np.abs(np.nan_to_num(first - second)).max(initial=0)
    return bool(np.allclose(own, second, rtol=1e-6, atol=0.01 * gap, equal_nan=True))


def _by_split_key(
    sample: Sampler, key: PRNGKey, shape: tuple[int, ...]
) -> tuple[Samples, DrawFunction]:
    """Make each draw from a key of its own, as stock's guides with annealing do."""
    keys = to_host(jax.random.split(key, math.prod(shape)))
    samples = Samples.of({"key": keys.reshape(*shape, -1)}, len(shape))
    wrap = functools.partial(jax.random.wrap_key_data, impl=jax.random.key_impl(key))
    return samples, samples.trace(lambda row: sample(wrap(row["key"]), ()))


def _slice_key(key: PRNGKey, draw: jax.Array) -> PRNGKey:
    words = _append_draw(jax.random.key_data(key), draw)
    return jax.random.wrap_key_data(words, impl=_sliced_generator())


def _append_draw(words: jax.Array, draw: jax.Array) -> jax.Array:
    column = jnp.full((*words.shape[:-1], 1), draw, jnp.uint32)
    return jnp.concatenate([words, column], axis=-1)


@functools.cache
def _sliced_generator() -> Any:
    """Define the generator of sliced keys: Threefry's two words, and the number of the draw."""
    define, threefry, threefry_p = (
        _upstream.private("jax.extend.random", name)
        for name in ("define_prng_impl", "threefry_prng_impl", "threefry2x32_p")
    )

    def random_bits(key: jax.Array, bit_width: int, shape: tuple[int, ...]) -> jax.Array:
        size = math.prod(shape)
        start_high, start_low = _wide_product(key[2], jnp.uint32(size))
        low = start_low + lax.iota(jnp.uint32, size)
        high = start_high + (low < start_low)
        first, second = threefry_p.bind(key[0], key[1], high, low)
        if bit_width == 64:
            return ((first.astype(jnp.uint64) << 32) | second).reshape(shape)
        return (first ^ second).astype(f"uint{bit_width}").reshape(shape)

    return define(
        key_shape=(3,),
        seed=lambda seed: _append_draw(threefry.seed(seed), jnp.uint32(0)),
        split=lambda key, shape: _append_draw(threefry.split(key[:2], shape), key[2]),
        random_bits=random_bits,
        fold_in=lambda key, data: _append_draw(threefry.fold_in(key[:2], data), key[2]),
        name="numpyro_lowmem_sliced",
        tag="sliced",
    )


def _wide_product(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the high and the low word of `a * b`. Without x64 there are no 64-bit integers."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a_high * b_low + ((a_low * b_low) >> 16)
    other = a_low * b_high + (middle & 0xFFFF)
    return a_high * b_high + (middle >> 16) + (other >> 16), a * b

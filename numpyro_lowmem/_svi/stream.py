"""Keys that give one draw's share of the random numbers that stock makes for all draws at once.

JAX's default generator hashes a key with each value's position in the array. So the numbers of
draw `i`, in an array whose first axis runs over draws, are those of a single draw with every
position moved on by `i` times its size.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import define_prng_impl, threefry2x32_p, threefry_prng_impl

from .._runtime.types import PRNGKey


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

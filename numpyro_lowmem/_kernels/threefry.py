"""JAX's default random generator, with its rounds written out.

On a CPU, JAX makes each use of Threefry a loop, which takes three times as long to compile. A key
from `unrolled` gives the same numbers through `jax.random`, from straight code.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl, threefry_prng_impl
from jax.lax import optimization_barrier as compute_once
from jax.typing import ArrayLike

from .._runtime.devices import is_key
from .._runtime.types import PRNGKey

# From Salmon, Moraes, Dror and Shaw (2011), "Parallel random numbers: as easy as 1, 2, 3".
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
# An older XLA fuses through a barrier, and would repeat the rounds for each use of the numbers.
_HONOURS_BARRIERS = jax.__version_info__ >= (0, 12)


@jax.jit
def _rounds(words: jax.Array, counter: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Return the two words of Threefry-2x32-20 for each counter, under a key of two words."""
    schedule = words[0], words[1], words[0] ^ words[1] ^ _PARITY
    left, right = schedule[0], schedule[1] + jnp.asarray(counter, jnp.uint32)
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            left += right
            right = left ^ (right << bits | right >> 32 - bits)
        left += schedule[group % 3]
        right += schedule[(group + 1) % 3] + group
    return left, right


def _counters(shape: tuple[int, ...]) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def threefry(words: jax.Array, counter: ArrayLike) -> jax.Array:
    """Return two random words for each counter, along a new last axis."""
    return compute_once(jnp.stack(_rounds(words, counter), -1))


def _random_bits(words: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    left, right = _rounds(words, _counters(shape))
    if width == 64:
        return compute_once(left.astype(jnp.uint64) << 32 | right.astype(jnp.uint64))
    return compute_once((left ^ right).astype(f"uint{width}"))


def _split(words: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return threefry(words, _counters(shape))


_UNROLLED = define_prng_impl(
    key_shape=(2,),
    seed=threefry_prng_impl.seed,
    split=_split,
    random_bits=_random_bits,
    fold_in=threefry,
    name="unrolled_threefry",
)


def unrolled(key: PRNGKey) -> PRNGKey:
    """Return a key for use inside one program. That of another generator is left as it is."""
    words = jax.random.key_data(key)
    if words.shape != (2,) or not _HONOURS_BARRIERS:
        return key
    return jax.random.wrap_key_data(words, impl=_UNROLLED)


def split(key: PRNGKey, count: int) -> PRNGKey:
    """Do as `jax.random.split`. The keys are of the same type as `key`."""
    words = jax.random.key_data(jax.random.split(unrolled(key), count))
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key)) if is_key(key) else words

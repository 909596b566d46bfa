"""Threefry, JAX's default random generator, with its rounds written out.

On a CPU, JAX makes each use of it a loop, which a leapfrog step of a small model would wait for.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

# From Salmon, Moraes, Dror and Shaw (2011), "Parallel random numbers: as easy as 1, 2, 3".
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


@jax.jit
def threefry(words: jax.Array, counter: ArrayLike) -> jax.Array:
    """Return the two words of Threefry-2x32-20 for a counter, under a key of two words."""
    schedule = words[0], words[1], words[0] ^ words[1] ^ _PARITY
    left, right = schedule[0], schedule[1] + jnp.asarray(counter, jnp.uint32)
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            left += right
            right = left ^ (right << bits | right >> 32 - bits)
        left += schedule[group % 3]
        right += schedule[(group + 1) % 3] + group
    # Otherwise XLA would repeat the rounds for each use of the words.
    return jax.lax.optimization_barrier(jnp.stack([left, right]))

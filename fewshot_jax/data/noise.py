"""A row's random numbers inside the training step, as a hash of its seed.

`jax.random` would do, but on a CPU it is a loop that takes a twentieth of the `paper` step and
a second to compile. A hash fuses into the work that uses it.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

AUGMENTATION, DROPOUT, TONE = 1, 2, 3  # Streams, so that the uses of one seed are independent.
_GOLDEN = np.uint32(0x9E3779B9)


def _scramble(x: Array) -> Array:
    """A bijection in which every input bit moves every output bit; MurmurHash3's constants."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        x = (x ^ x >> shift) * np.uint32(factor)
    return x


def uniform(seeds: Array, stream: int, count: int) -> Array:
    """(rows, count) numbers in [0, 1). Each row depends on its own seed alone."""
    starts = _scramble(_scramble(jnp.asarray(seeds, jnp.uint32)) + stream)
    words = _scramble(starts[:, None] + _GOLDEN * jnp.arange(count, dtype=jnp.uint32))
    return (words >> 8).astype(jnp.int32) * np.float32(2**-24)

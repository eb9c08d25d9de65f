"""Random numbers as a hash of a key and an index.

A row's draw depends on its global index alone, so neither padding nor sharding changes a model. `jax.random` does not
promise that across shapes, and is several times slower on CPU.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxboost.kernels.ops import GOLDEN

_GOLDEN_INVERSE = np.uint32(pow(int(GOLDEN), -1, 2**32))
_FLOAT32_BITS = 24


def _spaced(key: jax.Array, number: jax.Array) -> jax.Array:
    """`key + number · GOLDEN` in uint32. XLA would hoist that product out of the rounds, and store it for every row."""
    return ((key * _GOLDEN_INVERSE).astype(np.int32) + number).astype(np.uint32) * GOLDEN


def fold(key: ArrayLike, number: ArrayLike) -> jax.Array:
    """A uint32 key for each of these integers, mixed by the finalizer of MurmurHash3."""
    bits = _spaced(jnp.asarray(key) + GOLDEN, jnp.asarray(number).astype(np.int32))
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def uniform(key: ArrayLike, index: ArrayLike) -> jax.Array:
    """A float32 in [0, 1) for each index."""
    top_bits = fold(key, index) >> (32 - _FLOAT32_BITS)
    return top_bits.astype(np.int32).astype(np.float32) * 2.0**-_FLOAT32_BITS


def signs(key: ArrayLike, index: ArrayLike) -> jax.Array:
    """-1 or 1 for each index."""
    return jnp.where(uniform(key, index) < 0.5, -1, 1)

"""Random numbers as a hash of (seed, round, purpose, index).

A row's draw depends on its global index alone, so neither padding nor sharding changes a model. `jax.random` does not
promise that across shapes, and is several times slower on CPU.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.kernels.ops import GOLDEN

_INVERSE = np.uint32(pow(int(GOLDEN), -1, 2**32))


def _spaced(key: jax.Array, number: jax.Array) -> jax.Array:
    """`key + number · step` in uint32. XLA would hoist that product out of the rounds, and store it for every row."""
    return ((jnp.asarray(key) * _INVERSE).astype(np.int32) + number).astype(np.uint32) * GOLDEN


def fold(key: jax.Array, number: Any) -> jax.Array:
    """A uint32 key for each of these integers."""
    bits = _spaced(jnp.asarray(key) + GOLDEN, jnp.asarray(number).astype(np.int32))
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def uniform(key: jax.Array, index: Any) -> jax.Array:
    """A float32 in [0, 1) for each index."""
    return (fold(key, index) >> 8).astype(np.int32).astype(np.float32) * 2.0**-24


def sample_features(key: jax.Array, features: int, levels: int, by_tree: jax.Array, by_level: jax.Array) -> jax.Array:
    """(levels, features) bool: a share of the features for the tree, and a share of those for each level."""

    def keep(draws: jax.Array, share: jax.Array, among: Any) -> jax.Array:
        count = jnp.maximum(1, jnp.floor(share * among + 1e-3)).astype(np.int32)
        return draws <= jnp.sort(draws)[..., count - 1, None]

    draws = uniform(key, jnp.arange((levels + 1) * features).reshape(-1, features))
    in_tree = keep(draws[0], by_tree, features)
    return keep(jnp.where(in_tree[None], draws[1:], 2), by_level, in_tree.sum())

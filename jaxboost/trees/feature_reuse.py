"""The feature-reuse penalty, which keeps successive trees from repeating each other.

After a shrunk step the gradient has hardly changed, so the greediest tree is nearly the last one again, and many rounds
try few structures. A feature therefore competes at a discount on the levels where it has just been used. That gives
much of what sampling gives, but depends on neither a seed nor the order of rows or columns.

*Usage* is (LEVELS, features): each feature's share of a level's gain, averaged over recent trees.
"""

import jax
import jax.numpy as jnp

from jaxboost.kernels.ops import Splits

LEVELS = 8  # deeper ones have so many nodes that they vary by themselves
DEFAULT_PENALTY = 1.5  # the best of a few values on the tables of benchmarks/accuracy.py
_PARTS = 256  # that a level's gain is counted in


def discounts(usage: jax.Array, penalty: jax.Array, depth: int) -> jax.Array:
    """(depth, features) what each feature's gain is multiplied by, when features are compared."""
    return jnp.exp(-penalty * jnp.pad(usage, ((0, depth), (0, 0)))[:depth])


def record(usage: jax.Array, splits: Splits, gain: jax.Array) -> jax.Array:
    """The usage after a tree with these (depth, width) gains, which counts as much as all before it."""
    is_real = jnp.arange(gain.shape[1])[None] < splits.count[:, None]
    gain = jnp.where(is_real, gain, 0)[:LEVELS]
    level_gain = gain.sum(1, keepdims=True)
    # Whole numbers add up alike in any order, and do not pass on the rounding of gains.
    shares = jnp.round(gain / jnp.where(level_gain > 0, level_gain, 1) * _PARTS).astype(usage.dtype)
    by_feature = jnp.zeros_like(usage).at[jnp.arange(len(gain))[:, None], splits.feature[:LEVELS]].add(shares)
    return (usage + by_feature / _PARTS) / 2

"""Splits of a categorical feature into two sets.

With a node's categories ordered by their own leaf values, the best set is a prefix (Fisher, 1958). Two things keep
that sound with thousands of categories: light ones are not placed by their own values, and a feature must beat the
gain that so much freedom finds in pure noise.
"""

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from jaxboost.trees.split import Penalties


def keys(penalties: "Penalties", sums: jax.Array, total: jax.Array) -> jax.Array:
    """(cells,) how far each category pulls from its node, from (channels, 2, cells) sums.

    A category lighter than a leaf may be gets 0, so all such go one way, with those that the node has not seen.
    """
    H, G = (sums[:, part].astype(np.float32) for part in range(2))
    mean = total[:, 1].astype(np.float32) / jnp.maximum(total[:, 0], 1).astype(np.float32)
    pull = (mean[:, None] * H - G) / (H + penalties.l2[:, None] + 1)
    is_heavy = functools.reduce(jnp.add, H / penalties.min_weight[:, None]) >= len(total)
    if len(total) > 1:  # one order must serve all channels: take that of the channel which differs most
        spread = penalties.emphasis * jnp.where(is_heavy[None], pull * pull * H, 0).sum(1)
        pull = pull[spread.argmax()][None]
    return jnp.where(is_heavy & (abs(pull[0]) < 1e30), pull[0], 0)


def chance_gain(penalties: "Penalties", placed: jax.Array) -> jax.Array:
    """The gain of the best split of so many categories of noise, beyond that of two.

    Cutting k normal effects at 0 explains 2/π of their sum of squares, which is k times `noise`.
    """
    return jnp.maximum(placed - 2, 0).astype(np.float32) * ((penalties.emphasis * penalties.noise).mean() / np.pi)


def members(keys: jax.Array, cell: jax.Array, start: jax.Array, size: jax.Array, words: int) -> jax.Array:
    """(1 + 32·words,) bool: the codes that go left when a feature is cut at this cell's key."""
    code = jnp.arange(1 + 32 * words)
    own = jax.lax.dynamic_slice_in_dim(jnp.pad(keys, (0, len(code))), jnp.maximum(start, 0), len(code))
    return (own <= keys[cell]) & (code <= size)


def pack(bits: jax.Array) -> jax.Array:
    """(sets, 32·words) bool -> (sets, words) uint32."""
    return (bits.reshape(len(bits), -1, 32).astype(np.uint32) << np.arange(32, dtype=np.uint32)[None, None]).sum(
        -1, np.uint32
    )

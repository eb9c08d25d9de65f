"""Splits of a categorical feature into two sets.

With a node's categories ordered by their own leaf values, the best set is a prefix (Fisher, 1958). Two things keep
that sound with thousands of categories: light ones are not placed by their own values, and a feature must beat the
gain that so much freedom finds in pure noise.
"""

import jax
import numpy as np

from jaxboost.trees.formulas import product, total, where
from jaxboost.trees.gain import Node
from jaxboost.trees.penalties import Penalties

_LARGEST_KEY = 1e30


def order(penalties: Penalties, node: Node, sums: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
    """In each channel, how much a category stands out from its node, and its key. A `Scoring` formula.

    The key is the category's leaf value relative to the node's. A light category gets 0, so all such go one way,
    with those that the node has not seen.
    """
    channels = range(len(node.sums))
    H = [sums[channel, 0].astype(np.float32) for channel in channels]
    G = [sums[channel, 1].astype(np.float32) for channel in channels]
    weight = total([product(H[channel], 1 / penalties.min_category_weight[channel]) for channel in channels])
    is_heavy = weight >= len(channels)
    keys = []
    for channel in channels:
        node_H = node.sums[channel, 0].astype(np.float32)
        node_G = node.sums[channel, 1].astype(np.float32)
        expected_G = product(node_G / where(node_H > 1, node_H, 1), H[channel])
        value = (expected_G - G[channel]) / (H[channel] + (penalties.l2[channel] + 1))
        key = where(is_heavy & (abs(value) < _LARGEST_KEY), value, 0)
        keys.append((penalties.output_weight[channel] * key * key * H[channel], key))
    return keys


def cardinality_penalty(penalties: Penalties, category_words: int) -> jax.Array:
    """For each count of placed categories, the gain of their best split in pure noise, beyond that of two.

    Cutting k normal effects at 0 explains 2/π of their sum of squares, which is k times `noise`.
    """
    placed = np.arange(32 * category_words + 2)  # up to every category, and the missing value
    return (penalties.output_weight * penalties.noise).mean() / np.pi * np.maximum(placed - 2, 0).astype(np.float32)

"""Splits of a categorical feature into two sets.

With a node's categories ordered by their own leaf values, the best set is a prefix (Fisher, 1958). Two things keep
that sound with thousands of categories: light ones are not placed by their own values, and a feature must beat the
gain that so much freedom finds in pure noise.
"""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxboost.trees.formulas import product, where

if TYPE_CHECKING:
    from jaxboost.trees.split import Penalties


def order(penalties: "Penalties", node: Any, sums: Any) -> list[tuple[Any, Any]]:
    """In each channel, how much a category stands out from its node, and how far it pulls. A `Scoring` formula.

    A category lighter than a leaf may be gets 0, so all such go one way, with those that the node has not seen.
    """
    total = node[0]
    H, G = ([sums[channel, part].astype(np.float32) for channel in range(len(total))] for part in range(2))
    weights = [product(h, 1 / least) for h, least in zip(H, penalties.min_weight, strict=True)]
    is_heavy, found = sum(weights[1:], weights[0]) >= len(total), []
    for channel, (h, g) in enumerate(zip(H, G, strict=True)):
        whole_h, whole_g = (part.astype(np.float32) for part in total[channel])
        pull = (product(whole_g / where(whole_h > 1, whole_h, 1), h) - g) / (h + (penalties.l2[channel] + 1))
        key = where(is_heavy & (abs(pull) < 1e30), pull, 0)
        found.append((penalties.output_weight[channel] * key * key * h, key))
    return found


def chance_gain(penalties: "Penalties", placed: np.ndarray) -> jax.Array:
    """The gain of the best split of so many categories of noise, beyond that of two.

    Cutting k normal effects at 0 explains 2/π of their sum of squares, which is k times `noise`.
    """
    return np.maximum(placed - 2, 0).astype(np.float32) * ((penalties.output_weight * penalties.noise).mean() / np.pi)

"""The value of a leaf, and the gain of a split (Chen and Guestrin, 2016).

Sums arrive as integers, (channels, 2) for one node with H before G. They are scored in those units, so that float32
serves whatever the units of the loss. `Penalties.in_units` carries the penalties over.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxboost.trees.formulas import clip, product, total, where
from jaxboost.trees.penalties import Penalties

_ROUNDING = 2.0**-36  # gains below this share of the node's own score are float32 noise
_TWO_CHILDREN = 1.999  # just under 2, for rounding


class Node(NamedTuple):
    """A node's (channels, 2) sums, and None or the (channels, 2) lowest and highest values that it may take."""

    sums: jax.Array
    bounds: jax.Array | None


class Side(NamedTuple):
    H: jax.Array
    G: jax.Array


def leaf_value(G: jax.Array, H: jax.Array, l2: jax.Array, l1: jax.Array) -> jax.Array:
    """The w that minimises `G·w + ½(H + λ)w² + α|w|`, which is `−G/(H + λ)` when α is 0."""
    return (clip(G, -l1, l1) - G) / (H + l2)


def textbook_gain(G_left: float, H_left: float, G_right: float, H_right: float, l2: float, per_leaf: float) -> float:
    """The paper's equation 7. It cancels in float32 when the children are alike, so trees are grown on `gain`."""
    left = G_left**2 / (H_left + l2)
    right = G_right**2 / (H_right + l2)
    parent = (G_left + G_right) ** 2 / (H_left + H_right + l2)
    return (left + right - parent) / 2 - per_leaf


def gain(penalties: Penalties, node: Node, sign: jax.Array, left_sums: jax.Array) -> jax.Array:
    """The gain of a candidate, or 0 if it is not allowed. A `Scoring` formula.

    Without α and bounds it equals `textbook_gain`. Nothing cancels here, because each child's term is its own fall
    in the objective from the parent's value w.
    """
    result = -penalties.per_leaf[0]
    conditions = []
    lefts = []
    rights = []
    for channel, w in enumerate(node_values(penalties, node)):
        l2 = penalties.l2[channel]
        l1 = penalties.l1[channel]
        left, right = sides(node, left_sums, channel)
        left_fall = _excess(w, left, l2, l1)
        right_fall = _excess(w, right, l2, l1)
        if node.bounds is not None:
            left_value = clip(leaf_value(left.G, left.H, l2, l1), *node.bounds[channel])
            right_value = clip(leaf_value(right.G, right.H, l2, l1), *node.bounds[channel])
            left_fall = left_fall - _excess(left_value, left, l2, l1) - product(l1, abs(left_value))
            right_fall = right_fall - _excess(right_value, right, l2, l1) - product(l1, abs(right_value))
            conditions.append(sign * (right_value - left_value) >= 0)
        # Two leaves pay λ on w where one did, and `_excess` leaves out α|w| for each.
        rounding = product(w * w, node.sums[channel, 0].astype(np.float32)) * _ROUNDING
        cost = product(l2, w * w) / 2 - product(l1, abs(w)) + rounding
        result += product(penalties.output_weight[channel], (left_fall + right_fall) - cost)
        lefts.append(left)
        rights.append(right)
    conditions += [is_heavy_enough(penalties, lefts), is_heavy_enough(penalties, rights)]
    return where(functools.reduce(operator.and_, conditions, result > 0), result, 0)


def sides(node: Node, left_sums: jax.Array, channel: int) -> tuple[Side, Side]:
    """The left and the right side of a candidate, in one channel."""
    right = _side(node.sums[channel, 0] - left_sums[channel, 0], node.sums[channel, 1] - left_sums[channel, 1])
    return _side(*left_sums[channel]), right


def is_heavy_enough(penalties: Penalties, by_channel: Sequence[Side]) -> jax.Array:
    """Whether one side has the least weight of a child, on average over channels."""
    weights = [product(side.H, 1 / penalties.min_weight[channel]) for channel, side in enumerate(by_channel)]
    return total(weights) >= len(weights)


def node_values(penalties: Penalties, node: Node) -> list[jax.Array]:
    """Each channel's leaf value, within the node's bounds."""
    values = []
    for channel in range(len(node.sums)):
        whole = _side(*node.sums[channel])
        value = leaf_value(whole.G, whole.H, penalties.l2[channel], penalties.l1[channel])
        values.append(value if node.bounds is None else clip(value, *node.bounds[channel]))
    return values


def can_split(penalties: Penalties, sums: jax.Array) -> jax.Array:
    """False for a node that is too light for two children."""
    return (sums[:, 0].astype(np.float32) / penalties.min_weight).mean() > _TWO_CHILDREN


def _side(H: jax.Array, G: jax.Array) -> Side:
    return Side(H.astype(np.float32), G.astype(np.float32))


def _excess(w: jax.Array, side: Side, l2: jax.Array, l1: jax.Array) -> jax.Array:
    """How far a leaf's objective at w lies above its minimum, less α|w|."""
    cancelled = clip(side.G, -l1, l1)  # the part of G that α cancels
    slope = product(side.H + l2, w) + (side.G - cancelled)
    return slope * slope / (2 * (side.H + l2)) + product(w, cancelled)

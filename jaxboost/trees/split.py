"""The value of a leaf, the gain of a split, and the best split of each node.

Sums arrive as integers, (channels, 2) for one node, and are scored in those units, so that
float32 serves whatever the units of the loss. `Penalties.in_units` carries the penalties over.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.kernels.layout import Layout
from jaxboost.kernels.ops import BestSplits, Scoring
from jaxboost.trees import categories
from jaxboost.trees.formulas import clip, product, where

_ROUNDING = 2.0**-36  # gains below this share of the node's own score are float32 noise


class Penalties(NamedTuple):
    """What holds a tree back. Each is (channels,).

    Attributes:
        l2: λ.
        l1: α.
        min_weight: The least curvature of a child, on average over channels.
        per_leaf: γ, the same in every channel.
        noise: Σg²/Σh, twice the gain that an arbitrary split gets by chance.
        output_weight: What each channel's gain is multiplied by.
    """

    l2: jax.Array
    l1: jax.Array
    min_weight: jax.Array
    per_leaf: jax.Array
    noise: jax.Array
    output_weight: jax.Array

    def in_units(self, h_unit: jax.Array, g_unit: jax.Array) -> tuple["Penalties", jax.Array]:
        """The same penalties for sums in fixed point, and the size of a gain of 1 in those terms."""
        worth = g_unit * (g_unit / h_unit)
        unit = (self.output_weight * worth).max()
        least = jnp.maximum(self.min_weight / h_unit, 0.5)  # a child is never empty
        scaled = self.l2 / h_unit, self.l1 / g_unit, least, self.per_leaf / unit, self.noise / worth
        return Penalties(
            *(jnp.minimum(x, 1e30).astype(np.float32) for x in (*scaled, self.output_weight * worth / unit))
        ), unit


def leaf_value(G: Any, H: Any, l2: Any, l1: Any) -> Any:
    """The w that minimises `G·w + ½(H + λ)w² + α|w|`, which is `−G/(H + λ)` when α is 0."""
    return (clip(G, -l1, l1) - G) / (H + l2)


def node_values(penalties: Penalties, sums: Any, bounds: Any) -> list:
    """Each channel's leaf value, for one node's (channels, 2) sums and within (channels, 2) bounds."""
    values = [
        leaf_value(G.astype(np.float32), H.astype(np.float32), l2, l1)
        for (H, G), l2, l1 in zip(sums, penalties.l2, penalties.l1, strict=True)
    ]
    return values if bounds is None else [clip(value, *own) for value, own in zip(values, bounds, strict=True)]


def can_split(penalties: Penalties, sums: jax.Array) -> jax.Array:
    """False for a node that is too light for two children."""
    return (sums[:, 0].astype(np.float32) / penalties.min_weight).mean() > 1.999


def gain(penalties: Penalties, node: tuple[Any, Any], sign: Any, left: Any) -> Any:
    """The gain of a candidate, from its node's total and bounds; 0 if it is not allowed. A `Scoring` formula.

    Without α and bounds this is `½[G_L²/(H_L+λ) + G_R²/(H_R+λ) − G²/(H+λ)] − γ`. That form cancels in float32 when the
    children are alike, so each child's term is taken as its own fall in the objective from the parent's value w.
    """
    (total, bounds), gain, conditions, weights = node, -penalties.per_leaf[0], [], []
    for channel, w in enumerate(node_values(penalties, total, bounds)):
        l2, l1 = penalties.l2[channel], penalties.l1[channel]
        sides = [
            (part.astype(np.float32), (whole - part).astype(np.float32))
            for part, whole in zip(left[channel], total[channel], strict=True)
        ]
        falls = [_excess(w, G, H, l2, l1) for H, G in zip(*sides, strict=True)]
        if bounds is not None:
            values = [clip(leaf_value(G, H, l2, l1), *bounds[channel]) for H, G in zip(*sides, strict=True)]
            falls = [
                fall - _excess(v, G, H, l2, l1) - product(l1, abs(v))
                for fall, v, H, G in zip(falls, values, *sides, strict=True)
            ]
            conditions.append(sign * (values[1] - values[0]) >= 0)
        # Two leaves pay λ on w where one did, and `_excess` leaves out α|w| for each.
        rounding = product(w * w, total[channel, 0].astype(np.float32)) * _ROUNDING
        own = product(l2, w * w) / 2 - product(l1, abs(w)) + rounding
        gain += product(penalties.output_weight[channel], (falls[0] + falls[1]) - own)
        weights.append([product(H, 1 / penalties.min_weight[channel]) for H in sides[0]])
    conditions += [sum(side[1:], side[0]) >= len(total) for side in zip(*weights, strict=True)]
    return where(functools.reduce(operator.and_, conditions, gain > 0), gain, 0)


def _excess(w: Any, G: Any, H: Any, l2: Any, l1: Any) -> Any:
    """How far a leaf's objective at w lies above its minimum, less α|w|."""
    held = clip(G, -l1, l1)  # the part of G that α cancels
    slope = product(H + l2, w) + (G - held)
    return slope * slope / (2 * (H + l2)) + product(w, held)


def scoring(
    layout: Layout, penalties: Penalties, totals: jax.Array, bounds: Any, signs: tuple[int, ...], preference: jax.Array
) -> Scoring:
    """For nodes of these totals and bounds, with features weighed by a (nodes or 1, features) preference."""
    cardinality_penalty = categories.chance_gain(penalties, np.arange(32 * layout.category_words + 2, dtype=np.int32))
    return Scoring(
        gain,
        categories.order,
        penalties,
        (totals, bounds),
        jnp.float32(signs) if signs else None,
        preference,
        cardinality_penalty,
    )


def missing_side(choice: BestSplits, totals: jax.Array) -> jax.Array:
    """Where no training row was missing, later ones join the majority."""
    has_missing, left = (choice.known != totals).any((1, 2)), choice.left[:, 0, 0]
    return jnp.where(has_missing, choice.missing_left, left > totals[:, 0, 0] - left)

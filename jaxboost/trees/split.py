"""The value of a leaf, the gain of a split, and the best split of each node.

Sums arrive as integers, (channels, 2) for one node, and are scored in those units, so that
float32 serves whatever the units of the loss. `Penalties.in_units` carries the penalties over.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.kernels.layout import Layout
from jaxboost.kernels.ops import Backend
from jaxboost.trees import categories

_ROUNDING = 1e-11  # gains below this share of the node's own score are float32 noise


class Penalties(NamedTuple):
    """What holds a tree back. Each is (channels,).

    Attributes:
        l2: λ.
        l1: α.
        min_weight: The least curvature of a child, on average over channels.
        per_leaf: γ, the same in every channel.
        noise: Σg²/Σh, twice the gain that an arbitrary split gets by chance.
        emphasis: What each channel's gain is multiplied by.
    """

    l2: jax.Array
    l1: jax.Array
    min_weight: jax.Array
    per_leaf: jax.Array
    noise: jax.Array
    emphasis: jax.Array

    def in_units(self, h_unit: jax.Array, g_unit: jax.Array) -> tuple["Penalties", jax.Array]:
        """The same penalties for sums in fixed point, and the size of a gain of 1 in those terms."""
        worth = g_unit * (g_unit / h_unit)
        unit = (self.emphasis * worth).max()
        least = jnp.maximum(self.min_weight / h_unit, 0.5)  # a child is never empty
        scaled = self.l2 / h_unit, self.l1 / g_unit, least, self.per_leaf / unit, self.noise / worth
        return Penalties(
            *(jnp.minimum(x, 1e30).astype(np.float32) for x in (*scaled, self.emphasis * worth / unit))
        ), unit


class Choice(NamedTuple):
    """The best split of each node, in the terms of `kernels.ops.Splits`. `left` is the left side's sums."""

    gain: jax.Array
    left: jax.Array
    feature: jax.Array
    last_left: jax.Array
    missing_left: jax.Array
    categories: jax.Array


def leaf_value(G: jax.Array, H: jax.Array, l2: jax.Array, l1: jax.Array) -> jax.Array:
    """The w that minimises `G·w + ½(H + λ)w² + α|w|`, which is `−G/(H + λ)` when α is 0."""
    return (_held(G, l1) - G) / (H + l2 + np.finfo(H.dtype).tiny)


def node_values(sums: jax.Array, bounds: jax.Array | None, penalties: Penalties) -> jax.Array:
    """(channels,) leaf values for one node's sums, within (channels, 2) bounds."""
    H, G = sums.T.astype(np.float32)
    values = leaf_value(G, H, penalties.l2, penalties.l1)
    return values if bounds is None else jnp.clip(values, *bounds.T)


def can_split(penalties: Penalties, sums: jax.Array) -> jax.Array:
    """False for a node that is too light for two children."""
    return (sums[:, 0].astype(np.float32) / penalties.min_weight).mean() > 1.999


def gains(
    penalties: Penalties, left: jax.Array, total: jax.Array, bounds: jax.Array | None, sign: jax.Array | None
) -> jax.Array:
    """The gain of each candidate of one node, from (channels, 2, cells) left sums; 0 if it is not allowed.

    Without α and bounds this is `½[G_L²/(H_L+λ) + G_R²/(H_R+λ) − G²/(H+λ)] − γ`. That form cancels in float32 when the
    children are alike, so each child's term is taken as its own fall in the objective from the parent's value w.
    """
    gain, allowed, weights = -penalties.per_leaf[0], jnp.array(True), []
    for channel, w in enumerate(node_values(total, bounds, penalties)):
        l2, l1 = penalties.l2[channel], penalties.l1[channel]
        sides = [
            (part.astype(np.float32), (whole - part).astype(np.float32))
            for part, whole in zip(left[channel], total[channel], strict=True)
        ]
        falls = [_excess(w, G, H, l2, l1) for H, G in zip(*sides, strict=True)]
        if bounds is not None:
            values = [jnp.clip(leaf_value(G, H, l2, l1), *bounds[channel]) for H, G in zip(*sides, strict=True)]
            falls = [
                fall - _excess(v, G, H, l2, l1) - l1 * abs(v)
                for fall, v, H, G in zip(falls, values, *sides, strict=True)
            ]
            allowed &= sign is None or sign * (values[1] - values[0]) >= 0
        # Two leaves pay λ on w where one did, and `_excess` leaves out α|w| for each.
        own = l2 * w * w / 2 - l1 * abs(w) + _ROUNDING * w * w * total[channel, 0]
        gain += penalties.emphasis[channel] * ((falls[0] + falls[1]) - own)
        weights.append([H * (1 / penalties.min_weight[channel]) for H in sides[0]])
    for side in zip(*weights, strict=True):
        allowed &= sum(side[1:], side[0]) >= len(total)
    return jnp.where(allowed & (gain > 0), gain, 0)


def _excess(w: jax.Array, G: jax.Array, H: jax.Array, l2: jax.Array, l1: jax.Array) -> jax.Array:
    """How far a leaf's objective at w lies above its minimum, less α|w|."""
    held = _held(G, l1)
    return ((H + l2) * w + (G - held)) ** 2 / (2 * (H + l2)) + w * held


def _held(G: jax.Array, l1: jax.Array) -> jax.Array:
    """The part of G that α cancels. `jnp.clip` would spend most of its time on passing NaN through."""
    below = jnp.where(l1 > G, G, l1)
    return jnp.where(below > -l1, below, -l1)


def choose(
    backend: Backend,
    layout: Layout,
    penalties: Penalties,
    sums: jax.Array,
    totals: jax.Array,
    bounds: jax.Array | None,
    sign_of_cell: jax.Array | None,
    preference: jax.Array,
) -> Choice:
    """The best split of each node, with features weighed by a (nodes, features) preference. Ties go to the first."""
    score = jax.vmap(functools.partial(gains, penalties), (0, 0, 0, None))
    is_category, nodes = np.array(layout.categorical), jnp.arange(len(sums))
    numeric, categorical, border = np.flatnonzero(~is_category), np.flatnonzero(is_category), layout.numeric_cells
    found = []
    if numeric.size:
        gain = score(sums[..., :border], totals, bounds, sign_of_cell)
        best, cell = backend.best_cells(gain, layout.start[numeric], layout.cells[numeric])
        found.append((best, best, cell))
    if categorical.size:
        ranges = layout.start[categorical] - border, layout.cells[categorical]
        keys = jax.vmap(functools.partial(categories.keys, penalties))(sums[..., border:], totals)
        ordered, placed = backend.ordered_sums(sums[..., border:], keys, *ranges)
        best, cell = backend.best_cells(score(ordered, totals, bounds, None), *ranges)
        found.append((best - categories.chance_gain(penalties, placed), best, cell + border))
    merit, gain, cell = (jnp.concatenate(part, 1) for part in zip(*found, strict=True))
    if numeric.size and categorical.size:
        merit, gain, cell = (x[:, np.argsort(np.r_[numeric, categorical])] for x in (merit, gain, cell))

    merit = jnp.where(preference > 0, preference * merit, 0)
    feature = merit.argmax(1).astype(np.int32)
    gain = jnp.where(merit.max(1) > 0, gain[nodes, feature], 0)
    cell, start, size = cell[nodes, feature], layout.start[feature], layout.size[feature]
    left, known = sums[nodes, ..., cell], sums[nodes, ..., start + size - 1]
    last_left, missing_left = cell - start + 1 - size * (cell - start >= size), cell - start >= size
    has_missing, sets = (known != totals).any((1, 2)), jnp.zeros((len(sums), 0), np.uint32)
    if categorical.size:
        chosen = cell >= border
        members = jax.vmap(categories.members, (0, 0, 0, 0, None))(
            keys, cell - border, start - border, size, layout.category_words
        )
        sets = jnp.where(chosen[:, None], categories.pack(members[:, 1:]), 0)
        left = jnp.where(chosen[:, None, None], ordered[nodes, ..., cell - border], left)
        last_left, missing_left = jnp.where(chosen, -1, last_left), jnp.where(chosen, members[:, 0], missing_left)
        has_missing |= chosen
    # Where no training row was missing, later ones join the majority.
    missing_left = jnp.where(has_missing, missing_left, left[:, 0, 0] > totals[:, 0, 0] - left[:, 0, 0])
    return Choice(gain, left, feature, last_left, missing_left, sets)

"""Prediction in plain JAX: a scan over rounds, so that memory never grows as rows times trees.

Every index is clamped or dropped, so malformed trees cannot read outside an array.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxboost.kernels.xla.growth import in_set


class Rows(NamedTuple):
    """The input.

    Attributes:
        values: (rows, features) floats: NaN if missing, and the position of a category.
        keys: None, or (rows, features, 2) uint32, low word first, that order the values more finely than their dtype.
        counts: (features,) int32, the count of categories, or -1 for a number.
    """

    values: Any
    keys: Any
    counts: Any


class Splits(NamedTuple):
    """One level, as in `Level`. `cut` is the threshold in the dtype of the values, and `keys` that of the keys."""

    feature: Any
    cut: Any
    keys: Any
    categories: Any
    missing_left: Any
    children: Any


def find_leaves(rows: Rows, levels: tuple[Splits, ...]) -> jax.Array:
    """(rounds[, outputs], rows) int32 for levels stacked as (rounds[, outputs])."""
    find = functools.partial(_leaf, rows)
    return lax.map(jax.vmap(find) if levels[0].feature.ndim == 3 else find, levels)


def sum_leaves(rows: Rows, levels: tuple[Splits, ...], values: jax.Array, temperature: Any) -> jax.Array:
    """(rows[, outputs]) the sum over rounds. `temperature` is None, or (features,) for smooth numeric splits."""

    def score(levels: tuple[Splits, ...], values: jax.Array) -> jax.Array:
        if temperature is None:
            return values.at[_leaf(rows, levels)].get(mode="clip")
        shares = _shares(rows, levels, len(values), temperature)
        return jnp.tensordot(shares, values, (0, 0), precision="highest")

    # A gradient routes the rows again rather than storing their leaves for every round.
    one_round = jax.checkpoint(jax.vmap(score, out_axes=1) if levels[0].feature.ndim == 3 else score, prevent_cse=False)
    outputs = values.shape[1:2] if levels[0].feature.ndim == 3 else values.shape[2:]
    start = jnp.zeros_like(rows.values, values.dtype, (rows.values.shape[0], *outputs))
    return lax.scan(lambda total, trees: (total + one_round(*trees), None), start, (levels, values))[0]


def _take(array: jax.Array, *index: Any) -> jax.Array:
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def _goes_left(rows: Rows, level: Splits, row: jax.Array, node: jax.Array) -> jax.Array:
    """For index arrays `row` and `node` of one shape."""
    feature = _take(level.feature, node)
    x = _take(rows.values, row, feature)
    if rows.keys is None:
        left = x <= _take(level.cut, node)
    else:
        key, cut = _take(rows.keys, row, feature), _take(level.keys, node)
        left = (key[..., 1] < cut[..., 1]) | (key[..., 1] == cut[..., 1]) & (key[..., 0] <= cut[..., 0])
    missing = jnp.isnan(x)
    if level.categories.shape[-1]:
        count = _take(_take(rows.counts, level.feature), node)
        known = (x >= 0) & (x < count)
        member = in_set(level.categories, node, jnp.where(known, x, 0).astype(jnp.int32))
        left, missing = jnp.where(count < 0, left, member), jnp.where(count < 0, missing, ~known)
    return jnp.where(missing, _take(level.missing_left, node), left)


def _children(level: Splits) -> jax.Array:
    return jnp.where(level.feature[:, None] < 0, ~0, level.children).astype(jnp.int32)


def _leaf(rows: Rows, levels: tuple[Splits, ...]) -> jax.Array:
    """(rows,) the leaf of each row in one tree."""
    row = jnp.arange(rows.values.shape[0], dtype=jnp.int32)
    node = jnp.zeros_like(row)
    for level in levels:
        side = 1 - _goes_left(rows, level, row, node).astype(jnp.int32)
        node = jnp.where(node < 0, node, _take(_children(level), node, side))
    return ~node


def _shares(rows: Rows, levels: tuple[Splits, ...], n_leaves: int, temperature: jax.Array) -> jax.Array:
    """(leaves, rows) how much of each row reaches each leaf of one tree."""
    n_rows, dtype = rows.values.shape[0], rows.values.dtype
    leaves = jnp.zeros((n_leaves, n_rows), dtype)
    reach = jnp.zeros((len(levels[0].feature), n_rows), dtype).at[0].set(1)
    for depth, level in enumerate(levels):
        left = _gate(rows, level, temperature)
        flow, children = jnp.concatenate([reach * left, reach * (1 - left)]), _children(level).T.ravel()
        leaves = leaves.at[~children].add(flow, mode="drop", wrap_negative_indices=False)
        if depth + 1 < len(levels):
            reach = jax.ops.segment_sum(flow, children, len(levels[depth + 1].feature))
    return leaves


def _gate(rows: Rows, level: Splits, temperature: jax.Array) -> jax.Array:
    """(nodes, rows) the share that goes left. It stays hard for categories and where anything is not finite."""
    x, cut, width = _take(rows.values.T, level.feature), level.cut[:, None], _take(temperature, level.feature)[:, None]
    node, row = (lax.broadcasted_iota(jnp.int32, x.shape, axis) for axis in (0, 1))
    smooth = jnp.isfinite(x) & jnp.isfinite(cut) & (width > 0) & (_take(rows.counts, level.feature)[:, None] < 0)
    # The branch not taken is differentiated too, so it must not hold NaN.
    gate = jax.nn.sigmoid(jnp.where(smooth, cut - x, 0) / jnp.where(smooth, width, 1))
    return jnp.where(smooth, gate, _goes_left(rows, level, row, node))

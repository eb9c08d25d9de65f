"""Prediction in plain JAX: a scan over rounds, so that memory never grows as rows times trees.

Every index is clamped or dropped, so malformed trees cannot read outside an array.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxboost.kernels.layout import Array
from jaxboost.kernels.xla.growth import in_set


class Rows(NamedTuple):
    """The input.

    Attributes:
        values: (rows, features) floats: NaN if missing, and the position of a category.
        keys: None, or (rows, features, 2) uint32, low word first, that order the values more finely than their dtype.
        counts: (features,) int32, the count of categories, or -1 for a number.
    """

    values: Array
    keys: Array | None
    counts: Array


class Splits(NamedTuple):
    """One level, as in `Level`. `cut` is the threshold in the dtype of the values, and `keys` that of the keys."""

    feature: Array
    cut: Array
    keys: Array | None
    categories: Array
    missing_left: Array
    children: Array


def find_leaves(rows: Rows, levels: tuple[Splits, ...]) -> jax.Array:
    """(rounds[, outputs], rows) int32 for levels stacked as (rounds[, outputs])."""
    find: Callable = functools.partial(_leaf, rows)
    if _has_tree_per_output(levels):
        find = jax.vmap(find)
    return lax.map(find, levels)


def sum_leaves(rows: Rows, levels: tuple[Splits, ...], values: jax.Array, temperature: jax.Array | None) -> jax.Array:
    """(rows[, outputs]) the sum over rounds. `temperature` is None, or (features,) for smooth numeric splits."""

    def score(levels: tuple[Splits, ...], values: jax.Array) -> jax.Array:
        if temperature is None:
            return values.at[_leaf(rows, levels)].get(mode="clip")
        shares = _shares(rows, levels, len(values), temperature)
        return jnp.tensordot(shares, values, (0, 0), precision="highest")

    if _has_tree_per_output(levels):
        score_round = jax.vmap(score, out_axes=1)
        outputs = values.shape[1:2]
    else:
        score_round = score
        outputs = values.shape[2:]
    # A gradient routes the rows again rather than storing their leaves for every round.
    score_round = jax.checkpoint(score_round, prevent_cse=False)

    def add_round(total: jax.Array, trees: tuple[tuple[Splits, ...], jax.Array]) -> tuple[jax.Array, None]:
        return total + score_round(*trees), None

    zeros = jnp.zeros_like(rows.values, values.dtype, (rows.values.shape[0], *outputs))
    total, _ = lax.scan(add_round, zeros, (levels, values))
    return total


def _has_tree_per_output(levels: tuple[Splits, ...]) -> bool:
    return levels[0].feature.ndim == 3  # (rounds, outputs, nodes)


def _take(array: Array, *index: Array) -> jax.Array:
    return jnp.asarray(array).at[index].get(mode="clip", wrap_negative_indices=False)


def _goes_left(rows: Rows, level: Splits, row: jax.Array, node: jax.Array) -> jax.Array:
    """For index arrays `row` and `node` of one shape."""
    feature = _take(level.feature, node)
    x = _take(rows.values, row, feature)
    if rows.keys is None or level.keys is None:
        left = x <= _take(level.cut, node)
    else:
        left = _is_at_most(_take(rows.keys, row, feature), _take(level.keys, node))
    missing = jnp.isnan(x)
    if level.categories.shape[-1]:
        count = _take(_take(rows.counts, level.feature), node)
        is_number = count < 0
        is_seen = (x >= 0) & (x < count)
        is_member = in_set(level.categories, node, jnp.where(is_seen, x, 0).astype(jnp.int32))
        left = jnp.where(is_number, left, is_member)
        missing = jnp.where(is_number, missing, ~is_seen)
    return jnp.where(missing, _take(level.missing_left, node), left)


def _is_at_most(key: jax.Array, cut: jax.Array) -> jax.Array:
    """`key <= cut` for 64-bit numbers, given as (..., 2) words with the low one first."""
    return (key[..., 1] < cut[..., 1]) | ((key[..., 1] == cut[..., 1]) & (key[..., 0] <= cut[..., 0]))


def _children(level: Splits) -> jax.Array:
    return jnp.where(level.feature[:, None] < 0, ~0, level.children).astype(jnp.int32)


def _leaf(rows: Rows, levels: tuple[Splits, ...]) -> jax.Array:
    """(rows,) the leaf of each row in one tree."""
    row = jnp.arange(rows.values.shape[0], dtype=jnp.int32)
    node = jnp.zeros_like(row)
    for level in levels:
        side = (~_goes_left(rows, level, row, node)).astype(jnp.int32)
        node = jnp.where(node < 0, node, _take(_children(level), node, side))
    return ~node


def _shares(rows: Rows, levels: tuple[Splits, ...], n_leaves: int, temperature: jax.Array) -> jax.Array:
    """(leaves, rows) how much of each row reaches each leaf of one tree."""
    n_rows = rows.values.shape[0]
    dtype = rows.values.dtype
    leaves = jnp.zeros((n_leaves, n_rows), dtype)
    reach = jnp.zeros((len(levels[0].feature), n_rows), dtype).at[0].set(1)
    for depth, level in enumerate(levels):
        left = _gate(rows, level, temperature)
        flow = jnp.concatenate([reach * left, reach * (1 - left)])
        children = _children(level).T.ravel()
        leaves = leaves.at[~children].add(flow, mode="drop", wrap_negative_indices=False)
        if depth + 1 < len(levels):
            reach = jax.ops.segment_sum(flow, children, len(levels[depth + 1].feature))
    return leaves


def _gate(rows: Rows, level: Splits, temperature: jax.Array) -> jax.Array:
    """(nodes, rows) the share that goes left. It stays hard for categories and where anything is not finite."""
    x = _take(rows.values.T, level.feature)
    cut = level.cut[:, None]
    width = _take(temperature, level.feature)[:, None]
    is_number = _take(rows.counts, level.feature)[:, None] < 0
    smooth = jnp.isfinite(x) & jnp.isfinite(cut) & (width > 0) & is_number
    # The branch not taken is differentiated too, so it must not hold NaN.
    gate = jax.nn.sigmoid(jnp.where(smooth, cut - x, 0) / jnp.where(smooth, width, 1))
    node = lax.broadcasted_iota(jnp.int32, x.shape, 0)
    row = lax.broadcasted_iota(jnp.int32, x.shape, 1)
    return jnp.where(smooth, gate, _goes_left(rows, level, row, node))

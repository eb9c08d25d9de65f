"""A tree as the grower leaves it: `Splits` stacked over depth at one width."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.kernels.dispatch import Kernels
from jaxboost.kernels.layout import Binned
from jaxboost.kernels.ops import GradientPairs, Splits


class Grown(NamedTuple):
    """A finished tree in few arrays, which compiled loops store more cheaply than a `Tree`'s many.

    `gain` and `cover` are (depth, width), `children` is (depth, width, 2), and `values` is (outputs, leaves).
    """

    splits: Any
    children: Any
    gain: Any
    cover: Any
    values: Any
    leaf_cover: Any


NO_TREE = Grown(None, None, None, None, None, None)


def write(by_leaf: jax.Array, level: Splits, leaves: jax.Array, values: jax.Array) -> jax.Array:
    """Set the entries of these (width, ...) leaves, for the level's real splits only."""
    is_real = jnp.arange(len(leaves)).reshape(-1, *[1] * (leaves.ndim - 1)) < level.count
    return by_leaf.at[jnp.where(is_real, leaves, len(by_leaf))].set(values, mode="drop")


def merge_upward(splits: Splits, by_leaf: jax.Array) -> jax.Array:
    """Sum (leaves, ...) up the tree, to the (depth, width, 2, ...) sums of every split's sides."""

    def merge(by_leaf: jax.Array, level: Splits) -> tuple[jax.Array, jax.Array]:
        sides = by_leaf[level.leaves]
        return write(by_leaf, level, level.leaves[:, 0], sides[:, 0] + sides[:, 1]), sides

    return lax.scan(merge, by_leaf, splits, reverse=True)[1]


def finish(splits: Splits, gain: jax.Array, leaf_cover: jax.Array) -> Grown:
    """Link each split to its children, and give it the cover of its leaves. The values are yet to be set."""

    def link(pointer: jax.Array, level: Splits) -> tuple[jax.Array, jax.Array]:
        index = jnp.arange(len(level.leaves), dtype=np.int32)
        return write(pointer, level, level.leaves[:, 0], index), pointer[level.leaves]

    children = lax.scan(link, ~jnp.arange(len(leaf_cover), dtype=np.int32), splits, reverse=True)[1]
    return Grown(splits, children, gain, merge_upward(splits, leaf_cover).sum(-1), None, leaf_cover)


def route(kernels: Kernels, leaves: int, binned: Binned, splits: Splits) -> jax.Array:
    """The leaf of each of other rows than the tree grew on."""
    backend = kernels.backend
    nothing = jnp.zeros((0, binned.by_column.shape[1]), np.float32)
    rows = backend.start(binned, GradientPairs(nothing, nothing, nothing[:, :2].T, jnp.int32(0)), leaves)[0]
    rows = lax.scan(lambda rows, level: (backend.split(binned, rows, level), None), rows, splits)[0]
    return backend.leaf_of_row(rows, 1 + splits.count.sum(dtype=np.int32))

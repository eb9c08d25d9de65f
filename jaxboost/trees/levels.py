"""A tree as the grower leaves it: `Splits` stacked over depth, at one width."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.kernels.dispatch import Kernels
from jaxboost.kernels.layout import Array, Binned
from jaxboost.kernels.ops import GradientPairs, Splits


class Grown(NamedTuple):
    """A finished tree, or a stack of them along leading axes.

    Attributes:
        children: (depth, width, 2), an index into the next level, or `~leaf`.
        gain: (depth, width)
        cover: (depth, width)
        values: (outputs, leaves)
        leaf_cover: (leaves,)
    """

    splits: Splits
    children: Array
    gain: Array
    cover: Array
    values: Array
    leaf_cover: Array


def write(by_leaf: jax.Array, level: Splits, leaves: jax.Array, values: jax.Array) -> jax.Array:
    """Set the entries of these (width, ...) leaves, for the level's real splits only."""
    is_real = jnp.expand_dims(jnp.arange(len(leaves)) < level.count, range(1, leaves.ndim))
    return by_leaf.at[jnp.where(is_real, leaves, len(by_leaf))].set(values, mode="drop")


def merge_upward(splits: Splits, by_leaf: jax.Array) -> jax.Array:
    """Sum (leaves, ...) up the tree, to the (depth, width, 2, ...) sums of every split's sides."""

    def merge(by_leaf: jax.Array, level: Splits) -> tuple[jax.Array, jax.Array]:
        sides = by_leaf[level.leaves]
        return write(by_leaf, level, level.leaves[:, 0], sides[:, 0] + sides[:, 1]), sides

    return lax.scan(merge, by_leaf, splits, reverse=True)[1]


def link(splits: Splits, gain: Array, values: Array, leaf_cover: Array) -> Grown:
    """Link each split to its children, and give it the cover of its leaves.

    It takes all of a fit's trees at once, in NumPy if they are NumPy arrays, so a plain fit compiles nothing for it.
    """
    xp = gain.__array_namespace__()
    *stack, depth, width = gain.shape
    spare = leaf_cover.shape[-1]  # the leaf that the unused entries of a level read and write
    cover = xp.concatenate([leaf_cover, xp.zeros((*stack, 1), leaf_cover.dtype)], -1)
    pointer = xp.broadcast_to(~xp.arange(spare + 1, dtype=np.int32), cover.shape)
    index = xp.broadcast_to(xp.arange(width, dtype=np.int32), (*stack, width))
    children = []
    covers = []
    for level in reversed(range(depth)):
        is_real = index < splits.count[..., level, None]
        sides = [xp.where(is_real, splits.leaves[..., level, :, side], spare) for side in (0, 1)]
        children.append(xp.stack([xp.take_along_axis(pointer, side, -1) for side in sides], -1))
        covers.append(xp.take_along_axis(cover, sides[0], -1) + xp.take_along_axis(cover, sides[1], -1))
        pointer = _put(pointer, sides[0], index)
        cover = _put(cover, sides[0], covers[-1])
    return Grown(splits, xp.stack(children[::-1], -3), gain, xp.stack(covers[::-1], -2), values, leaf_cover)


def _put(array: Array, index: Array, values: Array) -> Array:
    if isinstance(array, jax.Array):
        return jnp.put_along_axis(array, index, values, -1, inplace=False)
    array = array.copy()
    np.put_along_axis(array, index, values, -1)  # type: ignore[arg-type]
    return array


def route(kernels: Kernels, leaves: int, binned: Binned, splits: Splits) -> jax.Array:
    """The leaf of each of other rows than the tree grew on."""
    kernels, binned = kernels.for_codes(binned)
    backend = kernels.backend
    no_channels = jnp.zeros((0, binned.padded_rows), np.float32)
    no_pairs = GradientPairs(no_channels, no_channels, jnp.zeros((2, 0), np.float32), jnp.int32(0))
    rows, _ = backend.start(binned, no_pairs, leaves)
    rows, _ = lax.scan(lambda rows, level: (backend.split(binned, rows, level), None), rows, splits)
    return backend.leaf_of_row(rows, 1 + splits.count.sum(dtype=np.int32))

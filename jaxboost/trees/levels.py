"""A tree as the grower leaves it: `Splits` stacked over depth at one width. From there to a `Tree`, and to rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.data.schema import Schema, flagged
from jaxboost.kernels.dispatch import Kernels
from jaxboost.kernels.layout import Binned
from jaxboost.kernels.ops import Splits, Stats
from jaxboost.kernels.xla.growth import goes_left
from jaxboost.trees.tree import Level, Tree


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


def to_tree(grown: Grown, edges: Any, columns: Schema, *, vector_leaves: bool) -> Tree:
    """The public form of a tree or a stack of them, with real thresholds. NumPy arrays stay NumPy arrays."""
    xp, splits, levels = grown.gain.__array_namespace__(), grown.splits, []
    for depth in range(grown.gain.shape[-2]):
        width = min(2**depth, grown.gain.shape[-1], max(1, grown.leaf_cover.shape[-1] - 1))
        is_real = xp.arange(width).reshape(*[1] * (splits.count.ndim - 1), -1) < splits.count[..., depth, None]

        def own(array: Any, unused: Any, depth: int = depth, is_real: Any = is_real) -> Any:
            array = array[(slice(None),) * (is_real.ndim - 1) + (depth, slice(is_real.shape[-1]))]
            return xp.where(is_real if array.ndim == is_real.ndim else is_real[..., None], array, unused)

        feature, last_left = own(splits.feature, -1), own(splits.last_left, -1)
        threshold = xp.where(last_left[..., None] > 0, xp.asarray(edges)[feature, last_left - 1], 0)
        sides = own(splits.categories, 0), own(splits.missing_left, False), own(grown.children, ~0)
        levels.append(Level(feature, threshold, *sides, own(grown.gain, 0), own(grown.cover, 0)))
    values = xp.moveaxis(grown.values, -2, -1) if vector_leaves else grown.values[..., 0, :]
    return Tree(tuple(levels), values, grown.leaf_cover, columns)


def route(kernels: Kernels, leaves: int, binned: Binned, splits: Splits) -> jax.Array:
    """The leaf of each of other rows than the tree grew on."""
    backend = kernels.backend
    nothing = jnp.zeros((0, binned.by_column.shape[1]), np.float32)
    rows = backend.start(binned, Stats(nothing, nothing, nothing[:, :2].T, jnp.int32(0)), leaves)[0]
    rows = lax.scan(lambda rows, level: (backend.split(binned, rows, level), None), rows, splits)[0]
    return backend.leaf_of_row(rows, 1 + splits.count.sum(dtype=np.int32))


def route_tree(tree: Tree, binned: Binned, edges: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The leaf of each binned row in any one tree, and whether all its thresholds are edges, as that requires."""
    row, is_category = jnp.arange(binned.by_column.shape[1]), jnp.array(binned.layout.categorical)
    node, fits = jnp.zeros(len(row), np.int32), jnp.array(True)
    for level in tree.levels:
        is_edge = (edges[level.feature] == level.threshold_words[:, None]).all(-1)
        fits &= (is_edge.any(1) | is_category[level.feature] | (level.feature < 0)).all()
        code = binned.by_column[level.feature[node], row].astype(np.int32)
        last_left = jnp.where(is_category[level.feature], -1, is_edge.argmax(1) + 1)
        left = goes_left(code, node, last_left, level.categories, level.missing_left)
        node = jnp.where(node < 0, node, level.children[node, 1 - left.astype(np.int32)])
    return ~node, fits


def concatenate(*stacks: Tree) -> Tree:
    """Stacks of trees on the same columns as one, padded to the greatest depth and widths."""
    depth = max(len(trees.levels) for trees in stacks)
    columns = flagged(stacks[0].columns, map(all, zip(*(trees.fits_float32 for trees in stacks), strict=True)))

    def deepened(trees: Tree) -> Tree:
        unused = jax.tree.map(lambda array: array[(slice(None),) * len(trees.shape) + (slice(0),)], trees.levels[0])
        return Tree(trees.levels + (unused,) * (depth - len(trees.levels)), trees.values, trees.cover, columns)

    def join(*arrays: Any) -> Any:
        xp = np if all(isinstance(array, np.ndarray) for array in arrays) else jnp
        shape = np.max([array.shape for array in arrays], 0)
        unused = -1 if arrays[0].dtype.kind == "i" else 0  # only `feature` and `children` are signed

        def padded(array: Any) -> Any:
            room = [(0, 0), *((0, more) for more in (shape - array.shape)[1:].tolist())]
            return xp.pad(array, room, constant_values=unused) if any(map(any, room)) else array

        return xp.concatenate([padded(array) for array in arrays])

    return jax.tree.map(join, *map(deepened, stacks))

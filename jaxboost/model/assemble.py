"""From grown trees to a `Tree` with real thresholds, from there back to binned rows, and joining stacks of trees."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.data.schema import Schema, flagged
from jaxboost.kernels.layout import Binned
from jaxboost.kernels.xla.growth import goes_left
from jaxboost.model.tree import Level, Tree
from jaxboost.trees.levels import Grown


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

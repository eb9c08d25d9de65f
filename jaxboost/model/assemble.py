"""From grown trees to a `Tree` with real thresholds, from there back to binned rows, and joining stacks of trees."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.data.schema import Schema, flagged
from jaxboost.kernels.layout import Array, Binned
from jaxboost.kernels.xla.binning import codes_at
from jaxboost.kernels.xla.growth import goes_left
from jaxboost.model.tree import Level, Tree
from jaxboost.trees.levels import Grown


def to_tree(grown: Grown, edges: Array, columns: Schema, *, vector_leaves: bool) -> Tree:
    """The public form of a tree or a stack of them, with real thresholds. NumPy arrays stay NumPy arrays."""
    xp = grown.gain.__array_namespace__()
    levels = tuple(_to_level(grown, edges, depth) for depth in range(grown.gain.shape[-2]))
    values = xp.moveaxis(grown.values, -2, -1) if vector_leaves else grown.values[..., 0, :]
    return Tree(levels, values, grown.leaf_cover, columns)


def _to_level(grown: Grown, edges: Array, depth: int) -> Level:
    """The splits at one depth, in as many slots as they can fill, with the unused slots cleared."""
    xp = grown.gain.__array_namespace__()
    splits = grown.splits
    stack_axes = splits.count.ndim - 1
    most_splits = max(1, grown.leaf_cover.shape[-1] - 1)
    width = min(2**depth, grown.gain.shape[-1], most_splits)
    slot = xp.arange(width).reshape((1,) * stack_axes + (width,))
    is_real = slot < splits.count[..., depth, None]

    def at_depth(array: Array, unused: int) -> Array:
        if array.ndim == is_real.ndim + 1:
            return xp.where(is_real, array[..., depth, :width], unused)
        return xp.where(is_real[..., None], array[..., depth, :width, :], unused)

    feature = at_depth(splits.feature, unused=-1)
    last_left = at_depth(splits.last_left, unused=-1)
    return Level(
        feature=feature,
        threshold_words=xp.where(last_left[..., None] > 0, xp.asarray(edges)[feature, last_left - 1], 0),
        categories=at_depth(splits.categories, unused=0),
        missing_left=at_depth(splits.missing_left, unused=False),
        children=at_depth(grown.children, unused=~0),
        gain=at_depth(grown.gain, unused=0),
        cover=at_depth(grown.cover, unused=0),
    )


def route_tree(tree: Tree, binned: Binned, edges: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The leaf of each binned row in any one tree, and whether all its thresholds are edges, as that requires."""
    is_category = jnp.array(binned.layout.categorical)
    node = jnp.zeros(binned.padded_rows, np.int32)
    all_on_edges = jnp.array(True)
    for level in tree.levels:
        is_edge = (edges[level.feature] == level.threshold_words[:, None]).all(-1)
        all_on_edges &= (is_edge.any(1) | is_category[level.feature] | (level.feature < 0)).all()
        code = codes_at(binned, level.feature[node])
        last_left = jnp.where(is_category[level.feature], -1, is_edge.argmax(1) + 1)
        left = goes_left(code, node, last_left, level.categories, level.missing_left)
        child = level.children[node, jnp.where(left, 0, 1)]
        node = jnp.where(node < 0, node, child)
    return ~node, all_on_edges


def concatenate(*stacks: Tree) -> Tree:
    """Stacks of trees on the same columns as one, padded to the greatest depth and widths."""
    depth = max(len(trees.levels) for trees in stacks)
    flags_by_column = zip(*(trees.fits_float32 for trees in stacks), strict=True)
    columns = flagged(stacks[0].columns, map(all, flags_by_column))
    return jax.tree.map(_join, *(_deepened(trees, depth, columns) for trees in stacks))


def _deepened(trees: Tree, depth: int, columns: Schema) -> Tree:
    """The trees with levels of no slots added, up to `depth`."""
    no_slots = (slice(None),) * len(trees.shape) + (slice(0),)
    empty_level = jax.tree.map(lambda array: array[no_slots], trees.levels[0])
    levels = trees.levels + (empty_level,) * (depth - len(trees.levels))
    return Tree(levels, trees.values, trees.cover, columns)


def _join(*arrays: Array) -> Array:
    """Concatenate along the rounds, with the other axes padded by unused slots to the longest."""
    xp = np if all(isinstance(array, np.ndarray) for array in arrays) else jnp
    longest = np.max([array.shape for array in arrays], axis=0)
    unused = -1 if arrays[0].dtype.kind == "i" else 0  # only `feature` and `children` are signed

    def padded(array: Array) -> Array:
        shortfall = (longest - array.shape)[1:].tolist()
        if not any(shortfall):
            return array
        return xp.pad(array, [(0, 0)] + [(0, slots) for slots in shortfall], constant_values=unused)

    return xp.concatenate([padded(array) for array in arrays])

"""The flat view of a stack of trees that all code on the host reads. Making it checks every shape and index."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from jaxboost.config import MAX_BINS, MAX_DEPTH, MAX_OUTPUTS
from jaxboost.data.schema import Schema
from jaxboost.data.words import from_words
from jaxboost.kernels.layout import Array
from jaxboost.model.arrays import Level, TreeArrays, category_words, most_categories, unpack_sets
from jaxboost.model.sets import DistinctSets

# By NumPy's `dtype.kind`.
_KINDS = {"i": "signed integers", "u": "uint32", "b": "booleans", "f": "floats"}


@dataclasses.dataclass(frozen=True, eq=False)
class Nodes:
    """The splits and leaves that rows can reach, in all trees, as NumPy arrays.

    Trees are numbered round by round. Nodes are sorted by depth and then by tree, so the root of tree t is node t, a
    parent comes before its children, and a right child follows its left sibling.

    Attributes:
        columns: The features.
        n_outputs: The width of a raw score, 1 for a scalar.
        output: (trees,) tree t adds its leaf's values to the outputs from `output[t]` on.
        tree: (nodes,) the tree of each node.
        depth: (nodes,) 0 for a root.
        children: (nodes, 2) left and right node, -1 for a leaf.
        feature: (nodes,) -1 for a leaf.
        categorical: (nodes,) bool, whether the node splits on a category.
        threshold: (nodes,) float64, 0 unless the node splits on a number. Left is `x <= threshold`.
        left_set: (nodes,) int32, the row of `sets` that has the categories that go left; 0 unless `categorical`.
        sets: (sets, words) uint32, distinct sets of categories as bits. The first is empty.
        missing_left: (nodes,) bool.
        gain: (nodes,) float64, 0 for a leaf.
        cover: (nodes,) float64.
        leaf: (nodes,) the index into the tree's `values`, -1 for a split.
        values: (nodes, width) float64, 0 for a split. The width is `n_outputs` with vector leaves, otherwise 1.
    """

    columns: Schema
    n_outputs: int
    output: np.ndarray
    tree: np.ndarray
    depth: np.ndarray
    children: np.ndarray
    feature: np.ndarray
    categorical: np.ndarray
    threshold: np.ndarray
    left_set: np.ndarray
    sets: np.ndarray
    missing_left: np.ndarray
    gain: np.ndarray
    cover: np.ndarray
    leaf: np.ndarray
    values: np.ndarray

    @property
    def roots(self) -> np.ndarray:
        """(trees,) node indices."""
        return np.arange(len(self.output))

    def left_categories(self, node: int) -> np.ndarray:
        """The positions, in its column's `categories`, of those that a categorical split sends left."""
        count = len(self.columns[self.feature[node]].categories)
        return np.flatnonzero(unpack_sets(self.sets[self.left_set[node]], count))

    def category_tests(self) -> tuple[np.ndarray, np.ndarray]:
        """Categorical splits make the same test if their features, sets and sides for missing values are the same.

        Returns:
            (tests,) a node that makes each, sorted by feature; and (categorical splits,) the test that each makes.
        """
        splits = np.flatnonzero(self.categorical)
        keys = (self.feature[splits] * len(self.sets) + self.left_set[splits]) * 2 + self.missing_left[splits]
        _, first, test = np.unique(keys, return_index=True, return_inverse=True)
        return splits[first], test


class _Reachable(NamedTuple):
    """Where each node of `Nodes` is in the trees' arrays. All are (nodes,).

    Attributes:
        reference: A slot in the level of that depth, or `~leaf` if negative.
    """

    tree: np.ndarray
    depth: np.ndarray
    reference: np.ndarray


def nodes(trees: TreeArrays) -> Nodes:
    """Flatten one tree, a stack (rounds,), or a stack (rounds, outputs). Raises ValueError if any is malformed."""
    trees = jax.tree.map(np.asarray, trees)
    check_shapes(trees)
    n_trees = math.prod(trees.shape)
    trees_in_round = math.prod(trees.shape[1:])
    stack = jax.tree.map(lambda array: array.reshape(n_trees, *array.shape[len(trees.shape) :]), trees)
    width = math.prod(stack.values.shape[2:])
    words = stack.levels[0].categories.shape[-1]
    reachable = _reachable(stack)
    n_nodes = len(reachable.tree)
    flat = Nodes(
        columns=trees.columns,
        n_outputs=trees_in_round * width,
        output=np.arange(n_trees) % trees_in_round,
        tree=reachable.tree,
        depth=reachable.depth,
        children=np.full((n_nodes, 2), -1),
        feature=np.full(n_nodes, -1),
        categorical=np.zeros(n_nodes, bool),
        threshold=np.zeros(n_nodes),
        left_set=np.zeros(n_nodes, np.int32),
        sets=np.zeros((1, words), np.uint32),
        missing_left=np.zeros(n_nodes, bool),
        gain=np.zeros(n_nodes),
        cover=np.zeros(n_nodes),
        leaf=np.maximum(~reachable.reference, -1),
        values=np.zeros((n_nodes, width)),
    )
    _fill_leaves(flat, stack)
    sets = DistinctSets(words)
    _fill_splits(flat, stack, reachable.reference, sets)
    return dataclasses.replace(flat, sets=sets.table())


def check_shapes(trees: TreeArrays) -> None:
    """Raise ValueError unless the arrays, which may be traced, fit each other and the columns."""
    cover_shape = np.shape(trees.cover)
    # Of all axes, only that of the rounds may be empty.
    if not trees.levels or not 1 <= len(cover_shape) <= 3 or 0 in cover_shape[1:] or cover_shape[-1] == 0:
        raise ValueError("Trees must have a level and a leaf, and be one tree or stacked as (rounds[, outputs]).")
    value_shape: tuple[int, ...] = ()
    if len(trees.shape) < 2 and np.ndim(trees.values) > len(cover_shape):  # one tree for each output has scalar leaves
        value_shape = (max(1, np.shape(trees.values)[len(cover_shape)]),)
    _check_array("cover", trees.cover, "f", cover_shape)
    _check_array("values", trees.values, "f", cover_shape + value_shape)

    n_outputs = math.prod(trees.shape[1:] + value_shape)
    if len(trees.levels) > MAX_DEPTH or most_categories(trees.columns) > MAX_BINS or n_outputs > MAX_OUTPUTS:
        raise ValueError(f"Trees may have {MAX_DEPTH} levels, {MAX_OUTPUTS} outputs and {MAX_BINS} categories at most.")
    words = max(category_words(trees.columns), _last_axis(trees.levels[0].categories))
    for depth, level in enumerate(trees.levels):
        _check_level(level, depth, trees.shape, words)


def _check_level(level: Level, depth: int, stack_shape: tuple[int, ...], words: int) -> None:
    slots = (*stack_shape, max(1, _last_axis(level.feature)))
    _check_array(f"feature of level {depth}", level.feature, "i", slots)
    _check_array(f"threshold_words of level {depth}", level.threshold_words, "u", (*slots, 2))
    _check_array(f"categories of level {depth}", level.categories, "u", (*slots, words))
    _check_array(f"missing_left of level {depth}", level.missing_left, "b", slots)
    _check_array(f"children of level {depth}", level.children, "i", (*slots, 2))
    _check_array(f"gain of level {depth}", level.gain, "f", slots)
    _check_array(f"cover of level {depth}", level.cover, "f", slots)


def _last_axis(array: Array) -> int:
    """The length of the last axis, or 0 for a scalar."""
    return np.shape(array)[-1] if np.ndim(array) else 0


def _check_array(name: str, array: Array, kind: str, shape: tuple[int, ...]) -> None:
    if array.shape != shape or array.dtype.kind != kind or (kind == "u" and array.dtype.itemsize != 4):
        raise ValueError(
            f"The trees' {name} must be {_KINDS[kind]} of shape {shape}, but is {array.dtype} of shape {array.shape}."
        )


def _reachable(stack: TreeArrays) -> _Reachable:
    """Walk a (trees,) stack breadth first from its roots."""
    trees = [np.arange(len(stack))]
    references = [np.where(stack.levels[0].feature[:, 0] == -1, ~0, 0)]
    for depth, level in enumerate(stack.levels):
        is_split = references[-1] >= 0
        tree = trees[-1][is_split]
        slot = references[-1][is_split]
        _check_reached_once(tree, slot, level.feature.shape[1], f"level {depth} node")
        trees.append(np.repeat(tree, 2))
        references.append(_pick(level.children, tree, slot).ravel().astype(np.int64))
    _refuse(references[-1] >= 0, trees[-1], "has a split in its last level whose child is not a leaf")
    depths = np.repeat(np.arange(len(trees)), [len(tree) for tree in trees])
    return _Reachable(np.concatenate(trees), depths, np.concatenate(references))


def _fill_leaves(flat: Nodes, stack: TreeArrays) -> None:
    leaves = np.flatnonzero(flat.leaf >= 0)
    tree = flat.tree[leaves]
    leaf = flat.leaf[leaves]
    _check_reached_once(tree, leaf, stack.cover.shape[1], "leaf")
    flat.values[leaves] = stack.values[tree, leaf].reshape(-1, flat.values.shape[1])
    flat.cover[leaves] = stack.cover[tree, leaf]


def _fill_splits(flat: Nodes, stack: TreeArrays, slots: np.ndarray, sets: DistinctSets) -> None:
    splits = np.flatnonzero(flat.leaf < 0)
    # In breadth-first order, the nodes after the roots are the splits' children, pair by pair.
    flat.children[splits] = np.arange(len(stack), len(flat.tree)).reshape(-1, 2)
    is_category = np.array([column.kind == "category" for column in stack.columns], bool)
    level_starts = np.searchsorted(flat.depth[splits], np.arange(1, len(stack.levels)))
    for level, in_level in zip(stack.levels, np.split(splits, level_starts), strict=True):
        tree = flat.tree[in_level]
        slot = slots[in_level]
        feature = _pick(level.feature, tree, slot)
        outside = (feature < 0) | (feature >= len(is_category))
        _refuse(outside, tree, f"splits on a feature that is not one of the {len(is_category)} columns")
        categorical = is_category[feature]
        threshold = np.where(categorical, 0, from_words(_pick(level.threshold_words, tree, slot)))
        _refuse(np.isnan(threshold), tree, "has a threshold that is NaN")
        flat.feature[in_level] = feature
        flat.categorical[in_level] = categorical
        flat.threshold[in_level] = threshold
        flat.left_set[in_level[categorical]] = sets.number(level.categories, (tree[categorical], slot[categorical]))
        flat.missing_left[in_level] = _pick(level.missing_left, tree, slot)
        flat.gain[in_level] = _pick(level.gain, tree, slot)
        flat.cover[in_level] = _pick(level.cover, tree, slot)


def _pick(array: Array, tree: np.ndarray, slot: np.ndarray) -> np.ndarray:
    """`array[tree, slot]`, several times faster."""
    return np.asarray(array).reshape(-1, *array.shape[2:]).take(tree * array.shape[1] + slot, axis=0)


def _check_reached_once(tree: np.ndarray, index: np.ndarray, size: int, what: str) -> None:
    _refuse(index >= size, tree, f"refers to a {what} past the {size} that it has")
    flat_index = tree * size + index
    _refuse(np.bincount(flat_index)[flat_index] > 1, tree, f"reaches one {what} by two paths")


def _refuse(wrong: np.ndarray, tree: np.ndarray, fault: str) -> None:
    if wrong.any():
        raise ValueError(f"Tree {tree[wrong.argmax()]} is malformed: it {fault}.")

"""The flat view of a stack of trees that all code on the host reads. Making it checks every shape and index."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxboost.config import MAX_BINS, MAX_DEPTH, MAX_OUTPUTS
from jaxboost.data.schema import Schema
from jaxboost.data.words import from_words
from jaxboost.model.tree import Tree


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
        categories: (nodes, words) uint32, the bits of the categories that go left, 0 unless `categorical`.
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
    categories: np.ndarray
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
        return np.flatnonzero(unpack_sets(self.categories[node], count))


def unpack_sets(words: np.ndarray, count: int) -> np.ndarray:
    """(..., words) uint32 -> (..., count) bool: whether each category is in the set."""
    return np.unpackbits(np.ascontiguousarray(words, "<u4").view(np.uint8), -1, count, "little").view(bool)


def nodes(trees: Tree) -> Nodes:
    """Flatten one tree, a stack (rounds,), or a stack (rounds, outputs). Raises ValueError if any is malformed."""
    trees = jax.tree.map(np.asarray, trees)
    check_shapes(trees)
    shape, count = trees.shape, math.prod(trees.shape)
    flat = jax.tree.map(lambda array: array.reshape(count, *array.shape[len(shape) :]), trees)
    trees_in_round, width = math.prod(shape[1:]), math.prod(flat.values.shape[2:])
    owners, references = _reachable(flat)
    tree, reference = np.concatenate(owners), np.concatenate(references)
    splits, leaves = np.flatnonzero(reference >= 0), np.flatnonzero(reference < 0)
    leaf = np.maximum(~reference, -1)
    _check_once(tree[leaves], leaf[leaves], flat.cover.shape[1], "leaf")

    size, words = len(tree), flat.levels[0].categories.shape[-1]
    children = np.full((size, 2), -1)
    children[splits] = np.arange(count, size).reshape(-1, 2)
    found = Nodes(
        columns=trees.columns,
        n_outputs=trees_in_round * width,
        output=np.arange(count) % trees_in_round,
        tree=tree,
        depth=np.repeat(np.arange(len(owners)), [len(owner) for owner in owners]),
        children=children,
        feature=np.full(size, -1),
        categorical=np.zeros(size, bool),
        threshold=np.zeros(size),
        categories=np.zeros((size, words), np.uint32),
        missing_left=np.zeros(size, bool),
        gain=np.zeros(size),
        cover=np.zeros(size),
        leaf=leaf,
        values=np.zeros((size, width)),
    )
    found.values[leaves] = flat.values[tree[leaves], leaf[leaves]].reshape(-1, width)
    found.cover[leaves] = flat.cover[tree[leaves], leaf[leaves]]
    _fill_splits(found, flat, splits, reference)
    return found


def check_shapes(trees: Tree) -> None:
    """Raise ValueError unless the arrays, which may be traced, fit each other and the columns."""
    if (
        not trees.levels
        or not 1 <= np.ndim(trees.cover) <= 3
        or 0 in np.shape(trees.cover)[1:] + trees.cover.shape[-1:]
    ):
        raise ValueError("Trees must have a level and a leaf, and be one tree or stacked as (rounds[, outputs]).")
    shape = trees.shape
    outputs = np.shape(trees.values)[len(shape) + 1 :][:1] if len(shape) < 2 else ()
    _check_array("cover", trees.cover, "f", trees.cover.shape)
    _check_array("values", trees.values, "f", trees.cover.shape + tuple(max(1, size) for size in outputs))
    most = max((len(column.categories) for column in trees.columns), default=0)
    if len(trees.levels) > MAX_DEPTH or most > MAX_BINS or math.prod(shape[1:] + outputs) > MAX_OUTPUTS:
        raise ValueError(f"Trees may have {MAX_DEPTH} levels, {MAX_OUTPUTS} outputs and {MAX_BINS} categories at most.")
    words = max([-(-most // 32), *np.shape(trees.levels[0].categories)[-1:]])
    for depth, level in enumerate(trees.levels):
        slots = (*shape, max([1, *np.shape(level.feature)[-1:]]))
        for name, kind, tail in _LEVEL_FIELDS:
            wanted = (*slots, words) if name == "categories" else slots + tail
            _check_array(f"{name} of level {depth}", getattr(level, name), kind, wanted)


_LEVEL_FIELDS = (
    ("feature", "i", ()),
    ("threshold_words", "u", (2,)),
    ("categories", "u", ()),
    ("missing_left", "b", ()),
    ("children", "i", (2,)),
    ("gain", "f", ()),
    ("cover", "f", ()),
)
_KINDS = {"i": "signed integers", "u": "uint32", "b": "booleans", "f": "floats"}


def _check_array(name: str, array: Any, kind: str, shape: tuple[int, ...]) -> None:
    if array.shape != shape or array.dtype.kind != kind or (kind == "u" and array.dtype.itemsize != 4):
        raise ValueError(
            f"The trees' {name} must be {_KINDS[kind]} of shape {shape}, but is {array.dtype} of shape {array.shape}."
        )


def _reachable(trees: Tree) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each depth, the tree of every node and the reference to it: a slot of that level, or `~leaf`."""
    owners = [np.arange(len(trees))]
    references = [np.where(trees.levels[0].feature[:, 0] == -1, ~0, 0)]
    for depth, level in enumerate(trees.levels):
        is_split = references[-1] >= 0
        tree, slot = owners[-1][is_split], references[-1][is_split]
        _check_once(tree, slot, level.feature.shape[1], f"level {depth} node")
        owners.append(np.repeat(tree, 2))
        references.append(_pick(level.children, tree, slot).ravel().astype(np.int64))
    _refuse(references[-1] >= 0, owners[-1], "has a split in its last level whose child is not a leaf")
    return owners, references


def _fill_splits(found: Nodes, trees: Tree, splits: np.ndarray, slots: np.ndarray) -> None:
    is_category = np.array([column.kind == "category" for column in trees.columns], bool)
    by_depth = np.split(splits, np.searchsorted(found.depth[splits], np.arange(1, len(trees.levels))))
    for level, at in zip(trees.levels, by_depth, strict=True):
        tree, slot = found.tree[at], slots[at]
        feature = _pick(level.feature, tree, slot)
        outside = (feature < 0) | (feature >= len(is_category))
        _refuse(outside, tree, f"splits on a feature that is not one of the {len(is_category)} columns")
        categorical = is_category[feature]
        threshold = np.where(categorical, 0, from_words(_pick(level.threshold_words, tree, slot)))
        _refuse(np.isnan(threshold), tree, "has a threshold that is NaN")
        found.feature[at], found.categorical[at], found.threshold[at] = feature, categorical, threshold
        found.categories[at[categorical]] = level.categories[tree[categorical], slot[categorical]]
        for name in ("missing_left", "gain", "cover"):
            getattr(found, name)[at] = _pick(getattr(level, name), tree, slot)


def _pick(array: np.ndarray, tree: np.ndarray, slot: np.ndarray) -> np.ndarray:
    """`array[tree, slot]`, several times faster."""
    return array.reshape(-1, *array.shape[2:]).take(tree * array.shape[1] + slot, 0)


def _check_once(tree: np.ndarray, index: np.ndarray, size: int, what: str) -> None:
    _refuse(index >= size, tree, f"refers to a {what} past the {size} that it has")
    cell = tree * size + index
    _refuse(np.bincount(cell)[cell] > 1, tree, f"reaches one {what} by two paths")


def _refuse(wrong: np.ndarray, tree: np.ndarray, fault: str) -> None:
    if wrong.any():
        raise ValueError(f"Tree {tree[wrong.argmax()]} is malformed: it {fault}.")

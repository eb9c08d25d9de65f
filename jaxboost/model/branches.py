"""One tree built by hand, from its leaves up. `Tree.leaf` and `Tree.split` describe the arguments."""

import dataclasses
import datetime
import math
import numbers
from collections.abc import Hashable, Sequence, Set
from typing import SupportsFloat, cast

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxboost.config import MAX_DEPTH, MAX_FEATURES, Feature
from jaxboost.data.cells import canonical, is_null, kind_of
from jaxboost.data.columns import in_order
from jaxboost.data.schema import Column
from jaxboost.data.words import to_words
from jaxboost.model.arrays import Level, TreeArrays, category_words
from jaxboost.model.merge import merged_columns, on_columns
from jaxboost.model.nodes import nodes

Threshold = SupportsFloat | datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64 | Set[Hashable]

_ALL_CATEGORIES = 0xFFFFFFFF  # a word of a set that holds every category


def leaf(value: ArrayLike, cover: float = 1) -> TreeArrays:
    values = np.array(value, np.float64)
    if values.ndim > 1 or not values.size or not np.isfinite(values).all():
        raise ValueError(f"A leaf's value must be a finite number or a vector of them, but is {value!r}.")
    if not 0 <= cover < math.inf:
        raise ValueError(f"A leaf's cover must be finite and not negative, but is {cover!r}.")
    unused_root = _root(feature=-1, threshold=0.0, words=0, missing_left=False, children=(~0, ~0))
    return TreeArrays((unused_root,), values[None], np.array([cover], np.float64), columns=())


def split(
    feature: Feature,
    threshold: Threshold,
    left: TreeArrays | ArrayLike,
    right: TreeArrays | ArrayLike,
    missing_left: bool = False,
) -> TreeArrays:
    parts = [_stump(feature, threshold, missing_left), one_tree(left), one_tree(right)]
    columns = merged_columns(parts)
    return _graft(*(on_columns(part, columns) for part in parts))


def one_tree(tree: TreeArrays | ArrayLike) -> TreeArrays:
    """A checked tree of NumPy arrays, from a tree or from the value of a leaf."""
    if not isinstance(tree, TreeArrays):
        return leaf(tree)
    if tree.shape:
        raise ValueError(f"Expected one tree, but got a stack of shape {tree.shape}. Index it first.")
    nodes(tree)  # raises if it is malformed
    return jax.tree.map(np.asarray, tree)


def check_leaf_shapes(trees: Sequence[TreeArrays]) -> None:
    shapes = {tree.values.shape[1:] for tree in trees}
    if len(shapes) > 1:
        raise ValueError(f"All leaves must have the same number of outputs, but have the shapes {sorted(shapes)}.")


def _graft(stump: TreeArrays, left: TreeArrays, right: TreeArrays) -> TreeArrays:
    """Put two trees in place of a stump's leaves. The right one's nodes and leaves are numbered after the left's."""
    check_leaf_shapes([left, right])
    left_levels = _levels_of_splits(left)
    right_levels = _levels_of_splits(right)
    depth_below = max(len(left_levels), len(right_levels))
    if depth_below >= MAX_DEPTH:
        raise ValueError(f"A tree may have at most {MAX_DEPTH} levels of splits.")

    left_leaves = len(left.cover)
    left_widths = [len(level.feature) for level in left_levels] + [0] * MAX_DEPTH
    left_child = 0 if left_levels else ~0
    right_child = left_widths[0] if right_levels else ~left_leaves
    children = np.array([[left_child, right_child]], np.int32)
    cover = np.concatenate([left.cover, right.cover])
    levels = [dataclasses.replace(stump.levels[0], children=children, cover=cover.sum(keepdims=True))]
    for depth in range(depth_below):
        sides = []
        if depth < len(left_levels):
            sides.append(left_levels[depth])
        if depth < len(right_levels):
            sides.append(_renumbered(right_levels[depth], left_widths[depth + 1], left_leaves))
        levels.append(jax.tree.map(lambda *arrays: np.concatenate(arrays), *sides))
    return TreeArrays(tuple(levels), np.concatenate([left.values, right.values]), cover, stump.columns)


def _levels_of_splits(tree: TreeArrays) -> tuple[Level, ...]:
    """The tree's levels, or none if it is a single leaf."""
    return tree.levels if tree.levels[0].feature[0] >= 0 else ()


def _renumbered(level: Level, nodes_before: int, leaves_before: int) -> Level:
    """The level, once so many nodes and leaves have been put before its children."""
    moved = np.where(level.children < 0, level.children - leaves_before, level.children + nodes_before)
    is_unused = level.feature[:, None] < 0
    return dataclasses.replace(level, children=np.where(is_unused, level.children, moved))


def _stump(feature: Feature, threshold: Threshold, missing_left: bool) -> TreeArrays:
    """A tree with this one split, whose last column is the feature."""
    if isinstance(feature, str):
        name = feature
        index = 0
    elif isinstance(feature, numbers.Integral) and 0 <= feature < MAX_FEATURES:
        name = None
        index = int(feature)
    else:
        raise ValueError(f"A feature must be a column's name or its position, but is {feature!r}.")
    if isinstance(threshold, Set):
        column = Column(name, "category", _as_categories(threshold, feature))
        number = 0.0
    else:
        kind = kind_of(threshold)
        if kind == "text":
            raise TypeError(
                f"A threshold must be a number, a date, a duration or a set of categories, not {threshold!r}."
            )
        column = Column(name, kind)
        number = _as_number(threshold)
    root = _root(index, number, category_words((column,)), missing_left, children=(~0, ~1))
    return TreeArrays((root,), values=np.zeros(2), cover=np.zeros(2), columns=(Column(),) * index + (column,))


def _as_categories(members: Set[Hashable], feature: Feature) -> tuple[Hashable, ...]:
    if not members or any(map(is_null, members)):
        raise ValueError(f"A set of categories must hold strings or numbers, but is {members!r}.")
    return in_order(set(map(canonical, members)), str(feature))


def _as_number(threshold: Threshold) -> float:
    """The threshold, read as a table's value is, so that a value equal to it goes left."""
    number = cast(float | None, canonical(threshold))
    if number is None or math.isnan(number):
        raise ValueError("A threshold cannot be NaN. To split off missing values, use inf with missing_left=False.")
    return float(number)


def _root(feature: int, threshold: float, words: int, missing_left: bool, children: tuple[int, int]) -> Level:
    """A level of one slot, which sends all of its column's categories left."""
    return Level(
        feature=np.array([feature], np.int32),
        threshold_words=to_words([threshold]),
        categories=np.full((1, words), _ALL_CATEGORIES, np.uint32),
        missing_left=np.array([missing_left], bool),
        children=np.array([children], np.int32),
        gain=np.zeros(1),
        cover=np.zeros(1),
    )

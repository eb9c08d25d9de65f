"""Trees built by hand. Each carries the columns it mentions, and these are merged as trees are put together."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Sequence, Set
from typing import Any

import jax
import numpy as np

from jaxboost.config import MAX_DEPTH, MAX_FEATURES, Feature
from jaxboost.data.cells import canonical, is_null, kind_of
from jaxboost.data.columns import in_order
from jaxboost.data.schema import Column, Schema, labels, position
from jaxboost.data.words import to_words
from jaxboost.model.assemble import concatenate
from jaxboost.model.nodes import nodes, unpack_sets
from jaxboost.model.tree import Level, Tree


def leaf(value: Any, cover: float = 1) -> Tree:
    values = np.array(value, np.float64)
    if values.ndim > 1 or not values.size or not np.isfinite(values).all():
        raise ValueError(f"A leaf's value must be a finite number or a vector of them, but is {value!r}.")
    if not 0 <= cover < math.inf:
        raise ValueError(f"A leaf's cover must be finite and not negative, but is {cover!r}.")
    return Tree((_root(-1, 0.0, 0, False, (~0, ~0), 0.0),), values[None], np.array([cover], np.float64), ())


def split(feature: Feature, threshold: Any, left: Any, right: Any, missing_left: bool = False) -> Tree:
    stump = _stump(feature, threshold, missing_left)
    parts = [stump, _one_tree(left), _one_tree(right)]
    columns = _merged(parts)
    stump, left, right = (_conformed(part, columns) for part in parts)
    _check_leaf_shapes([left, right])
    below = [side.levels if side.levels[0].feature[0] >= 0 else () for side in (left, right)]
    if max(map(len, below)) >= MAX_DEPTH:
        raise ValueError(f"A tree may have at most {MAX_DEPTH} levels of splits.")

    # The right subtree's nodes and leaves are numbered after the left one's.
    n_left, widths = len(left.cover), [len(level.feature) for level in below[0]] + [0] * MAX_DEPTH
    below[1] = tuple(_shifted(level, widths[depth + 1], n_left) for depth, level in enumerate(below[1]))
    children = np.array([[0 if below[0] else ~0, widths[0] if below[1] else ~n_left]], np.int32)
    cover = np.concatenate([left.cover, right.cover])
    levels = [dataclasses.replace(stump.levels[0], children=children, cover=cover.sum(keepdims=True))]
    for depth in range(max(map(len, below))):
        sides = [side[depth] for side in below if depth < len(side)]
        levels.append(jax.tree.map(lambda *arrays: np.concatenate(arrays), *sides))
    return Tree(tuple(levels), np.concatenate([left.values, right.values]), cover, columns)


def stack(rounds: Iterable[Any], columns: Any = None) -> Tree:
    """Pad trees to one shape and stack them. A round is a tree, or a sequence of one scalar tree for each output."""
    rounds = list(rounds)
    grid = [
        [*each] if isinstance(each, Sequence) or np.ndim(getattr(each, "cover", 0)) > 1 else each for each in rounds
    ]
    sizes = {(len(each),) if isinstance(each, list) else () for each in grid}
    if len(sizes) != 1 or (0,) in sizes:
        raise ValueError("Give at least one round, and the same number of trees in each.")
    trees = [_one_tree(tree) for each in grid for tree in (each if isinstance(each, list) else [each])]
    _check_leaf_shapes(trees)
    schema = _merged(trees, None if columns is None else _as_schema(columns))
    if columns is None and len({column.name is None for column in schema}) > 1:
        raise ValueError("The trees give features both by name and by position. Pass columns=[...] to tell the order.")
    schema = schema or (Column(),)  # a table has a column even if no tree looks at it
    joined = concatenate(*(jax.tree.map(lambda array: array[None], _conformed(tree, schema)) for tree in trees))
    shape = (len(rounds), *sizes.pop())
    return jax.tree.map(lambda array: array.reshape(shape + array.shape[1:]), joined)


def _root(feature: int, threshold: float, words: int, missing_left: bool, children: Any, cover: float) -> Level:
    return Level(
        feature=np.array([feature], np.int32),
        threshold_words=to_words([threshold]),
        categories=np.zeros((1, words), np.uint32),
        missing_left=np.array([missing_left], bool),
        children=np.array([children], np.int32),
        gain=np.zeros(1),
        cover=np.array([cover]),
    )


def _stump(feature: Feature, threshold: Any, missing_left: bool) -> Tree:
    """A tree with this one split, whose last column is the feature."""
    if not isinstance(feature, str) and not (isinstance(feature, numbers.Integral) and 0 <= feature < MAX_FEATURES):
        raise ValueError(f"A feature must be a column's name or its position, but is {feature!r}.")
    name, index = (feature, 0) if isinstance(feature, str) else (None, int(feature))
    if isinstance(threshold, Set):
        if not threshold or any(map(is_null, threshold)):
            raise ValueError(f"A set of categories must hold strings or numbers, but is {threshold!r}.")
        column, cut = Column(name, "category", in_order(set(map(canonical, threshold)), str(feature))), 0.0
    elif (kind := kind_of(threshold)) == "text":
        raise TypeError(f"A threshold must be a number, a date, a duration or a set of categories, not {threshold!r}.")
    else:  # read as a cell is, so that a value equal to the threshold goes left
        number: Any = canonical(threshold)
        column, cut = Column(name, kind), math.nan if number is None else float(number)
    if math.isnan(cut):
        raise ValueError("A threshold cannot be NaN. To split off missing values, use inf with missing_left=False.")
    root = _root(index, cut, _word_count((column,)), missing_left, (~0, ~1), 0.0)
    root.categories[:] = 0xFFFFFFFF
    return Tree((root,), np.zeros(2), np.zeros(2), (Column(),) * index + (column,))


def _one_tree(tree: Any) -> Tree:
    if not isinstance(tree, Tree):
        return leaf(tree)
    if tree.shape:
        raise ValueError(f"Expected one tree, but got a stack of shape {tree.shape}. Index it first.")
    nodes(tree)
    return jax.tree.map(np.asarray, tree)


def _check_leaf_shapes(trees: list[Tree]) -> None:
    shapes = {tree.values.shape[1:] for tree in trees}
    if len(shapes) > 1:
        raise ValueError(f"All leaves must have the same number of outputs, but have the shapes {sorted(shapes)}.")


def _shifted(level: Level, nodes_before: int, leaves_before: int) -> Level:
    moved = np.where(level.children < 0, level.children - leaves_before, level.children + nodes_before)
    return dataclasses.replace(level, children=np.where(level.feature[:, None] < 0, level.children, moved))


def _as_schema(columns: Any) -> Schema:
    if isinstance(columns, numbers.Integral):
        if int(columns) > MAX_FEATURES:
            raise ValueError(f"columns is {columns}, but a model may have {MAX_FEATURES} features at most.")
        return (Column(),) * int(columns)
    schema = tuple(column if isinstance(column, Column) else Column(column) for column in columns)
    names = [column.name for column in schema if column.name is not None]
    if len(set(names)) < len(names):
        raise ValueError(f"columns must have distinct names, but is {names!r}.")
    return schema


def _used(tree: Tree) -> list[int]:
    return sorted({feature for level in tree.levels for feature in level.feature.tolist() if feature >= 0})


def _place(tree: Tree, feature: int, columns: Sequence[Column]) -> int:
    """Where one of a tree's features is among other columns."""
    name = tree.columns[feature].name
    if name is None:
        return position([None] * len(columns), feature, "A split")
    return position([column.name for column in columns], name, "A split")


def _merged(trees: list[Tree], given: Schema | None = None) -> Schema:
    """The columns that cover all the trees. Unless given: those known by position, then the named ones."""
    if given is None:
        unnamed = [index for tree in trees for index, column in enumerate(tree.columns) if column.name is None]
        names = dict.fromkeys(column.name for tree in trees for column in tree.columns if column.name is not None)
        given = (Column(),) * (max(unnamed, default=-1) + 1) + tuple(map(Column, names))
    columns, settled = list(given), set()  # a plain column may take any kind until a tree has used it
    for tree in trees:
        used = set(_used(tree))
        for feature, new in enumerate(tree.columns):
            if feature not in used and new == Column(new.name):
                continue
            index = _place(tree, feature, columns)
            old = columns[index]
            if old.kind != new.kind and (index in settled or old != Column(old.name)):
                raise ValueError(f"Column {labels(given)[index]!r} is used both as a {old.kind} and as a {new.kind}.")
            categories = tuple(dict.fromkeys(old.categories + new.categories))
            fits = old.fits_float32 and new.fits_float32
            if old.order and old.order != new.order:
                raise ValueError(f"Column {labels(given)[index]!r} is used with two orders of its categories.")
            columns[index] = Column(old.name, new.kind, categories, old.origin or new.origin, fits, new.order)
            settled.add(index)
    return tuple(columns)


def _word_count(columns: Schema) -> int:
    return -(-max((len(column.categories) for column in columns), default=0) // 32)


def _conformed(tree: Tree, columns: Schema) -> Tree:
    """The same tree, with its features, origins and categories counted as in `columns`."""
    places = {feature: _place(tree, feature, columns) for feature in _used(tree)}
    words, levels = _word_count(columns), []
    for level in tree.levels:
        feature, threshold = level.feature.astype(np.int32), level.threshold.copy()
        member = np.zeros((len(feature), 32 * words), bool)
        for old_place in set(level.feature.tolist()) & places.keys():
            at, old, new = level.feature == old_place, tree.columns[old_place], columns[places[old_place]]
            feature[at] = places[old_place]
            threshold[at] += old.origin - new.origin
            codes = {value: code for code, value in enumerate(new.categories)}
            known = np.array([codes[value] for value in old.categories], int)
            member[np.ix_(at, known)] = unpack_sets(level.categories[at], len(known))
        sets = np.packbits(member, -1, "little").view("<u4")
        levels.append(dataclasses.replace(level, feature=feature, threshold_words=to_words(threshold), categories=sets))
    return Tree(tuple(levels), tree.values, tree.cover, columns)

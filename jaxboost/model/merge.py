"""Bringing trees onto the same columns. A tree built by hand carries only the columns that it mentions."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxboost.data.schema import Column, Schema, labels, position
from jaxboost.data.words import to_words
from jaxboost.kernels.layout import WORD_BITS
from jaxboost.model.arrays import Level, TreeArrays, category_words, pack_sets, unpack_sets


def merged_columns(trees: Sequence[TreeArrays], given: Schema | None = None) -> Schema:
    """The columns that cover all the trees. Unless given: those known by position, then the named ones."""
    if given is None:
        given = _mentioned_columns(trees)
    columns = list(given)
    settled: set[int] = set()  # a plain column may take any kind until a tree has used it
    for tree in trees:
        used = set(_split_features(tree))
        for feature, new in enumerate(tree.columns):
            if feature not in used and _is_plain(new):
                continue
            index = _position(tree, feature, columns)
            old = columns[index]
            if old.kind != new.kind and (index in settled or not _is_plain(old)):
                raise ValueError(f"Column {labels(given)[index]!r} is used both as a {old.kind} and as a {new.kind}.")
            if old.order and old.order != new.order:
                raise ValueError(f"Column {labels(given)[index]!r} is used with two orders of its categories.")
            columns[index] = Column(
                name=old.name,
                kind=new.kind,
                categories=tuple(dict.fromkeys(old.categories + new.categories)),
                origin=old.origin or new.origin,
                fits_float32=old.fits_float32 and new.fits_float32,
                order=new.order,
            )
            settled.add(index)
    return tuple(columns)


def on_columns(tree: TreeArrays, columns: Schema) -> TreeArrays:
    """The same tree, with its features, origins and categories counted as in `columns`."""
    new_feature = {feature: _position(tree, feature, columns) for feature in _split_features(tree)}
    levels = tuple(_level_on_columns(level, tree.columns, columns, new_feature) for level in tree.levels)
    return TreeArrays(levels, tree.values, tree.cover, columns)


def _level_on_columns(level: Level, old_columns: Schema, new_columns: Schema, new_feature: dict[int, int]) -> Level:
    feature = np.array(level.feature, np.int32)
    threshold = level.threshold.copy()
    goes_left = np.zeros((len(feature), WORD_BITS * category_words(new_columns)), bool)
    for old_feature in new_feature.keys() & level.feature.tolist():
        old = old_columns[old_feature]
        new = new_columns[new_feature[old_feature]]
        splits_on_it = np.flatnonzero(level.feature == old_feature)
        feature[splits_on_it] = new_feature[old_feature]
        threshold[splits_on_it] += old.origin - new.origin
        code_of = {category: code for code, category in enumerate(new.categories)}
        new_codes = np.array([code_of[category] for category in old.categories], int)
        goes_left[np.ix_(splits_on_it, new_codes)] = unpack_sets(level.categories[splits_on_it], len(new_codes))
    return dataclasses.replace(
        level, feature=feature, threshold_words=to_words(threshold), categories=pack_sets(goes_left)
    )


def _mentioned_columns(trees: Sequence[TreeArrays]) -> Schema:
    """Plain columns: as many unnamed ones as any tree has, then the names in the order in which they first appear."""
    unnamed = [index for tree in trees for index, column in enumerate(tree.columns) if column.name is None]
    names = dict.fromkeys(column.name for tree in trees for column in tree.columns if column.name is not None)
    return (Column(),) * (max(unnamed, default=-1) + 1) + tuple(map(Column, names))


def _is_plain(column: Column) -> bool:
    """Whether nothing is said of the column but its name."""
    return column == Column(column.name)


def _split_features(tree: TreeArrays) -> list[int]:
    return sorted({feature for level in tree.levels for feature in level.feature.tolist() if feature >= 0})


def _position(tree: TreeArrays, feature: int, columns: Sequence[Column]) -> int:
    """Where one of a tree's features is among other columns."""
    name = tree.columns[feature].name
    if name is None:
        return position([None] * len(columns), feature, "A split")
    return position([column.name for column in columns], name, "A split")

"""The same trees, on columns whose categories are numbered in another way."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jaxboost.data.arrays import Array
from jaxboost.data.schema import Column, Schema, extends, flagged, moved_thresholds
from jaxboost.data.words import to_words
from jaxboost.model.model import Model
from jaxboost.model.tree import Level, Tree

_WORD_BITS = 32


def with_columns(trees: Tree, columns: Schema) -> Tree:
    """`trees` on the columns of further training data, which may have more categories.

    At the old splits a new category goes the way of a missing value, as it did while it was unseen. One that has been
    inserted into an order goes by its place there.
    """
    levels = trees.levels
    if columns != trees.columns:
        if len(columns) != len(trees.columns) or not all(map(extends, columns, trees.columns)):
            raise ValueError("The model has other columns or categories than the data. Use dataset(X, y, like=model).")
        # The last row is for the feature -1 of unused nodes.
        is_new = np.zeros((len(columns) + 1, _set_bits(trees, columns)), bool)
        for feature, (old, new) in enumerate(zip(trees.columns, columns, strict=True)):
            is_new[feature, len(old.categories) : len(new.categories)] = True
            if old.order and old.order != new.order:
                levels = tuple(_with_order(level, feature, old, new) for level in levels)
        levels = tuple(_sent_as_missing(level, _packed(is_new)) for level in levels)
    return Tree(levels, trees.values, trees.cover, flagged(columns, trees.fits_float32))


def unordered(model: Model) -> Model:
    """A model that predicts the same, in which each threshold on an ordered column is the set of categories below."""
    ordered = [feature for feature, column in enumerate(model.columns) if column.kind == "ordered"]
    if not ordered:
        return model
    model.check()
    columns = list(model.columns)
    for feature in ordered:
        column = columns[feature]
        columns[feature] = Column(column.name, "category", column.order, unseen_share=column.unseen_share)
    bits = _set_bits(model.trees, tuple(columns))
    levels = []
    for level in model.trees.levels:
        sets = np.array(_widened(level.categories, bits // _WORD_BITS))
        is_ordered = np.isin(level.feature, ordered)
        sets[is_ordered] = _packed(np.arange(bits) <= level.threshold[is_ordered][:, None])
        levels.append(dataclasses.replace(level, categories=sets))
    trees = dataclasses.replace(model.trees, levels=tuple(levels), columns=tuple(columns))
    return dataclasses.replace(model, trees=trees)


def _with_order(level: Level, feature: int, old: Column, new: Column) -> Level:
    threshold = level.threshold.copy()
    splits = np.asarray(level.feature) == feature
    threshold[splits] = moved_thresholds(threshold[splits], old, new)
    return dataclasses.replace(level, threshold_words=to_words(threshold))


def _sent_as_missing(level: Level, new_categories: np.ndarray) -> Level:
    """`new_categories` is (features + 1, words): the set that each feature has gained."""
    xp = np if isinstance(level.categories, np.ndarray) else jnp
    gained = xp.asarray(new_categories)[level.feature]
    sets = _widened(level.categories, new_categories.shape[1])
    sets = xp.where(level.missing_left[..., None], sets | gained, sets & ~gained)
    return dataclasses.replace(level, categories=sets)


def _set_bits(trees: Tree, columns: Schema) -> int:
    """The bits of a set that has room for the trees' own sets, and for the categories of any of `columns`."""
    most_categories = max(len(column.categories) for column in columns)
    words = max(-(-most_categories // _WORD_BITS), trees.levels[0].categories.shape[-1])
    return words * _WORD_BITS


def _widened(sets: Array, words: int) -> Array:
    xp = np if isinstance(sets, np.ndarray) else jnp
    return xp.pad(sets, [(0, 0)] * (sets.ndim - 1) + [(0, words - sets.shape[-1])])


def _packed(is_member: np.ndarray) -> np.ndarray:
    """(..., bits) bool -> (..., words) uint32."""
    return np.packbits(is_member, -1, "little").view("<u4")

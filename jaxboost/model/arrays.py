"""The arrays that trees consist of. Code that reads or joins them lies between this module and `tree.py`."""

import dataclasses
import math
from typing import Any, Self

import jax
import numpy as np

from jaxboost.data.schema import Schema, float32_flags
from jaxboost.data.words import from_words
from jaxboost.kernels.layout import WORD_BITS, Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Level:
    """The splits at one depth. Shapes are those of one tree; stacked trees add leading axes.

    A row goes left if its value is at most the threshold or, in a categorical feature, if its category is in the set.

    Attributes:
        feature: (nodes,) int32. -1 marks an unused slot, whose children are both leaf 0. A tree whose root is unused
            is a single leaf.
        threshold_words: (nodes, 2) uint32, the float64 `threshold` in a form that `jax.jit` cannot round.
        categories: (nodes, words) uint32. Category c is in the set if bit `c % 32` of word `c // 32` is 1.
        missing_left: (nodes,) bool, the side of missing values and unseen categories.
        children: (nodes, 2) int32, left and right: an index into the next level, or `~leaf` if negative.
        gain: (nodes,) how much the split lowered the second-order objective, `leaf_penalty` deducted.
        cover: (nodes,) the summed weight of the training rows that reached the split.
    """

    feature: Array
    threshold_words: Array
    categories: Array
    missing_left: Array
    children: Array
    gain: Array
    cover: Array

    @property
    def threshold(self) -> np.ndarray:
        """(nodes,) float64, on the host."""
        return from_words(self.threshold_words)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class TreeArrays:
    """The fields of a `Tree`, which describes them, and indexing along their leading axes."""

    levels: tuple[Level, ...]
    values: Any
    cover: Any
    columns: Schema = dataclasses.field(metadata={"static": True})
    fits_float32: tuple[bool, ...] = dataclasses.field(default=(), metadata={"static": True})

    def __post_init__(self) -> None:
        object.__setattr__(self, "fits_float32", float32_flags(self.columns))

    @property
    def shape(self) -> tuple[int, ...]:
        """The leading axes: () for one tree."""
        return self.cover.shape[:-1]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("This is one tree, not a stack of trees.")
        return self.shape[0]

    def __getitem__(self, index: int | slice) -> Self:
        range(len(self))[index]  # JAX clamps an index that is out of range, so iteration would never end
        return jax.tree.map(lambda array: array[index], self)


def most_categories(columns: Schema) -> int:
    return max((len(column.categories) for column in columns), default=0)


def category_words(columns: Schema) -> int:
    """The fewest words of `Level.categories` that hold a set of any of these columns' categories."""
    return math.ceil(most_categories(columns) / WORD_BITS)


def unpack_sets(words: Array, count: int) -> np.ndarray:
    """(..., words) uint32 -> (..., count) bool: whether each category is in the set."""
    as_bytes = np.ascontiguousarray(words, "<u4").view(np.uint8)
    return np.unpackbits(as_bytes, axis=-1, count=count, bitorder="little").view(bool)


def pack_sets(is_member: np.ndarray) -> np.ndarray:
    """(..., 32·words) bool -> (..., words) uint32, the inverse of `unpack_sets`."""
    return np.packbits(is_member, axis=-1, bitorder="little").view("<u4")

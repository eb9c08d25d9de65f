"""A decision tree as an immutable pytree of levels."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxboost.data.schema import Schema, float32_flags
from jaxboost.data.words import from_words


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

    feature: Any
    threshold_words: Any
    categories: Any
    missing_left: Any
    children: Any
    gain: Any
    cover: Any

    @property
    def threshold(self) -> Any:
        """(nodes,) float64, on the host."""
        return from_words(self.threshold_words)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Tree:
    """One tree, or many stacked along leading axes. Indexing a stack gives its trees.

    Attributes:
        levels: One `Level` for each depth.
        values: (leaves,) or (leaves, outputs), with the learning rate applied. Unused leaves hold 0.
        cover: (leaves,) the summed weight of the training rows in each leaf.
        columns: The features that the splits refer to.
        fits_float32: Always set to the `float32_flags` of the columns.
    """

    levels: tuple[Level, ...]
    values: Any
    cover: Any
    columns: Schema = dataclasses.field(metadata={"static": True})
    fits_float32: tuple[bool, ...] = dataclasses.field(default=(), metadata={"static": True})

    def __post_init__(self) -> None:
        object.__setattr__(self, "fits_float32", float32_flags(self.columns))

    @staticmethod
    def leaf(value: Any, cover: float = 1) -> "Tree":
        """A tree that is one leaf, whose value is a number or a vector with one entry for each output."""
        from jaxboost.model import build

        return build.leaf(value, cover)

    @staticmethod
    def split(feature: int | str, threshold: Any, left: Any, right: Any, missing_left: bool = False) -> "Tree":
        """A tree that sends rows with `x[feature] <= threshold` to `left`, and the others to `right`.

        Args:
            feature: A column's name or position.
            threshold: A number, a date or a duration; or a set of the categories that go left.
            left: A tree, or the value of a leaf.
            right: Likewise.
            missing_left: The side of missing values, and of categories that the model has never heard of.
        """
        from jaxboost.model import build

        return build.split(feature, threshold, left, right, missing_left)

    @property
    def shape(self) -> tuple[int, ...]:
        """The leading axes: () for one tree."""
        return self.cover.shape[:-1]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("This is one tree, not a stack of trees.")
        return self.shape[0]

    def __getitem__(self, index: int | slice) -> "Tree":
        range(len(self))[index]  # JAX clamps an index that is out of range, so iteration would never end
        return jax.tree.map(lambda array: array[index], self)

    def __repr__(self) -> str:
        # JAX also builds trees around placeholders, which have no shape.
        shape = getattr(self.cover, "shape", ())
        sizes = f"shape={shape[:-1]}, leaves={shape[-1]}, " if isinstance(shape, tuple) and shape else ""
        return f"Tree({sizes}levels={len(self.levels)}, features={len(self.columns)})"

    def __str__(self) -> str:
        """The rules of one tree whose arrays can be read, and otherwise a summary."""
        from jaxboost.model.text import rules

        arrays = jax.tree.leaves(self)
        readable = all(isinstance(a, np.ndarray | jax.Array) and not isinstance(a, jax.core.Tracer) for a in arrays)
        return rules(self) if arrays and readable and not self.shape else repr(self)

"""A decision tree as an immutable pytree of levels."""

import dataclasses

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxboost.model import branches, text
from jaxboost.model.arrays import Level, TreeArrays

__all__ = ["Level", "Tree"]  # pickles refer to both by this module


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Tree(TreeArrays):
    """One tree, or many stacked along leading axes. Indexing a stack gives its trees.

    Attributes:
        levels: One `Level` for each depth.
        values: (leaves,) or (leaves, outputs), with the learning rate applied. Unused leaves hold 0.
        cover: (leaves,) the summed weight of the training rows in each leaf.
        columns: The features that the splits refer to.
        fits_float32: Always set to the `float32_flags` of the columns.
    """

    @staticmethod
    def leaf(value: ArrayLike, cover: float = 1) -> "Tree":
        """A tree that is one leaf, whose value is a number or a vector with one entry for each output."""
        return as_tree(branches.leaf(value, cover))

    @staticmethod
    def split(
        feature: int | str,
        threshold: branches.Threshold,
        left: "Tree | ArrayLike",
        right: "Tree | ArrayLike",
        missing_left: bool = False,
    ) -> "Tree":
        """A tree that sends rows with `x[feature] <= threshold` to `left`, and the others to `right`.

        Args:
            feature: A column's name or position.
            threshold: A number, a date or a duration; or a set of the categories that go left.
            left: A tree, or the value of a leaf.
            right: Likewise.
            missing_left: The side of missing values, and of categories that the model has never heard of.
        """
        return as_tree(branches.split(feature, threshold, left, right, missing_left))

    def __repr__(self) -> str:
        summary = f"levels={len(self.levels)}, features={len(self.columns)}"
        # JAX also builds trees around placeholders, which have no shape.
        shape = getattr(self.cover, "shape", ())
        if isinstance(shape, tuple) and shape:
            return f"Tree(shape={shape[:-1]}, leaves={shape[-1]}, {summary})"
        return f"Tree({summary})"

    def __str__(self) -> str:
        """The rules of one tree whose arrays can be read, and otherwise a summary."""
        arrays = jax.tree.leaves(self)
        if arrays and all(map(_is_concrete, arrays)) and not self.shape:
            return text.rules(self)
        return repr(self)


def as_tree(arrays: TreeArrays) -> Tree:
    return Tree(arrays.levels, arrays.values, arrays.cover, arrays.columns)


def _is_concrete(array: object) -> bool:
    return isinstance(array, np.ndarray | jax.Array) and not isinstance(array, jax.core.Tracer)

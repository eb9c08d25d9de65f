"""Stacking separate trees into the rounds of a model."""

import numbers
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxboost.config import MAX_FEATURES, Feature
from jaxboost.data.schema import Column, Schema
from jaxboost.model.assemble import concatenate
from jaxboost.model.branches import check_leaf_shapes, one_tree
from jaxboost.model.merge import merged_columns, on_columns
from jaxboost.model.tree import Tree, as_tree

Round = Tree | ArrayLike | Sequence[Tree | ArrayLike]
Columns = int | Iterable[Column | Feature]


class _RoundTrees(NamedTuple):
    """A round's trees or leaf values, and its shape in the stack: (), or (outputs,) with a tree for each output."""

    trees: list
    shape: tuple[int, ...]


def stack(rounds: Iterable[Round], columns: Columns | None = None) -> Tree:
    """Pad trees to one shape and stack them. A round is a tree, or a sequence of one scalar tree for each output."""
    listed = [_trees_of(entry) for entry in rounds]
    round_shapes = {entry.shape for entry in listed}
    if len(round_shapes) != 1 or (0,) in round_shapes:
        raise ValueError("Give at least one round, and the same number of trees in each.")
    trees = [one_tree(tree) for entry in listed for tree in entry.trees]
    check_leaf_shapes(trees)

    if columns is None:
        schema = merged_columns(trees)
        if len({column.name is None for column in schema}) > 1:
            raise ValueError(
                "The trees give features both by name and by position. Pass columns=[...] to tell the order."
            )
    else:
        schema = merged_columns(trees, _as_schema(columns))
    if not schema:
        schema = (Column(),)  # a table has a column even if no tree looks at it

    stacks_of_one = [jax.tree.map(lambda array: array[None], as_tree(on_columns(tree, schema))) for tree in trees]
    shape = (len(listed), *listed[0].shape)
    return jax.tree.map(lambda array: array.reshape(shape + array.shape[1:]), concatenate(*stacks_of_one))


def _trees_of(entry: Round) -> _RoundTrees:
    if isinstance(entry, Sequence):
        return _RoundTrees(list(entry), (len(entry),))
    if isinstance(entry, Tree) and np.ndim(entry.cover) > 1:
        return _RoundTrees([entry[output] for output in range(len(entry))], (len(entry),))
    return _RoundTrees([entry], ())


def _as_schema(columns: Columns) -> Schema:
    if isinstance(columns, int | numbers.Integral):
        if int(columns) > MAX_FEATURES:
            raise ValueError(f"columns is {columns}, but a model may have {MAX_FEATURES} features at most.")
        return (Column(),) * int(columns)
    schema = tuple(column if isinstance(column, Column) else Column(column) for column in columns)
    names = [column.name for column in schema if column.name is not None]
    if len(set(names)) < len(names):
        raise ValueError(f"columns must have distinct names, but is {names!r}.")
    return schema

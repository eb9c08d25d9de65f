import dataclasses
import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

from jaxboost.explain import importances, trees_table
from jaxboost.model.model import Model
from jaxboost.model.tree import Tree

leaf, split = Tree.leaf, Tree.split


@pytest.fixture(scope="module")
def model():
    first = split("age", 15, split("pet", {"cat", "dog"}, leaf(2, 1), leaf(0.1, 2), True), leaf(-1, 4))
    built = Model.from_trees([first, split("age", np.inf, leaf(0.9, 3), leaf(-0.9, 4))], columns=["pet", "idle", "age"])
    levels = [dataclasses.replace(level, gain=level.cover**2) for level in built.trees.levels]
    return dataclasses.replace(built, trees=dataclasses.replace(built.trees, levels=tuple(levels)))


def test_importances_sum_over_the_kept_splits(model):
    assert importances(model).tolist() == [9, 0, 98]
    assert importances(model, "cover").tolist() == [3, 0, 14]
    assert importances(model, "count").tolist() == [1, 0, 2]
    for rounds, counts in enumerate([[0, 0, 0], [1, 0, 1]]):
        assert importances(dataclasses.replace(model, kept_rounds=np.array(rounds)), "count").tolist() == counts
    with pytest.raises(ValueError, match="'gain', 'cover' or 'count'"):
        importances(model, "weight")


def test_table_lists_each_tree_level_by_level(model):
    table = trees_table(model)
    assert table["round"] == [0] * 5 + [1] * 3
    assert table["node"] == [0, 1, 2, 3, 4, 0, 1, 2]
    assert table["left"] == [1, 3, None, None, None, 1, None, None]
    assert table["value"] == [None, None, -1, 2, 0.1, None, 0.9, -0.9]
    assert [*filter(None, table["condition"])] == ["age <= 15", "pet in {'cat', 'dog'}", "age is not missing"]
    assert table["categories"][:2] == [None, ["cat", "dog"]]
    assert table["threshold"][:2] == [15, None]
    assert table["missing"][:3] == ["right", "left", None]
    assert pd.DataFrame(table).shape == pl.DataFrame(table).shape == (8, 14)


def test_table_of_several_outputs():
    vector = trees_table(Model.from_trees([leaf([1, 2]), leaf([3, 4])]))
    assert (vector["round"], vector["output"], vector["value"]) == ([0, 1], [None, None], [[1, 2], [3, 4]])
    each = trees_table(Model.from_trees([[leaf(1), leaf(2)], [leaf(3), leaf(4)]]))
    assert (each["round"], each["output"], each["value"]) == ([0, 0, 1, 1], [0, 1, 0, 1], [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("threshold", "text"),
    [
        (datetime.date(2024, 3, 1), "x0 <= 2024-03-01"),
        (np.float32(0.1), "x0 <= 0.1"),
        (1700000000.5, "x0 <= 1700000000.5"),
        (set(range(10)), "x0 in {0, 1, 2, 3, 4, 5, 6, 7, and 2 more}"),
    ],
)
def test_conditions_read_in_the_units_of_the_column(threshold, text):
    assert trees_table(Model.from_trees([split(0, threshold, 0, 1)]))["condition"][0] == text

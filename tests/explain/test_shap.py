import dataclasses
import io
import itertools
import math

import numpy as np
import pandas as pd
import pytest
import shap as shap_package
from matplotlib import pyplot

from jaxboost.explain import shap, shap_explanation, shap_interactions, shap_values
from jaxboost.model.model import Model
from jaxboost.model.tree import Tree
from tests.explain.random_models import Leaf, random_model, random_rows


def expected_value(node, row, known):
    if isinstance(node, Leaf):
        return node.value
    if node.feature in known:
        return expected_value(node.branch(row), row, known)
    share = node.left.cover / node.cover if node.cover else 0.5
    return share * expected_value(node.left, row, known) + (1 - share) * expected_value(node.right, row, known)


def worth_of_subsets(grid, row):
    n = len(row)
    subsets = [frozenset(subset) for size in range(n + 1) for subset in itertools.combinations(range(n), size)]
    return {s: sum(np.ravel([expected_value(tree, row, s) for tree in each]) for each in grid) for s in subsets}


def by_definition(grid, row):
    """(outputs, features + 1), from every subset of the features."""
    n, worth = len(row), worth_of_subsets(grid, row)
    values = [
        sum((worth[s | {i}] - worth[s]) / (n * math.comb(n - 1, len(s))) for s in worth if i not in s) for i in range(n)
    ]
    return np.stack([*values, worth[frozenset()]], 1)


@pytest.mark.parametrize("layout", ["scalar", "vector", "each"])
@pytest.mark.parametrize("seed", range(2))
def test_values_are_those_of_the_definition(seed, layout):
    model, grid = random_model(seed, layout, rounds=3, depth=6 if layout == "scalar" else 4)
    X = random_rows(seed, 8)
    X[0, :3] = np.inf, -np.inf, np.inf
    wanted = np.array([by_definition(grid, row) for row in X])
    wanted[..., -1] += model.intercept
    np.testing.assert_allclose(shap_values(model, X), wanted[:, 0] if layout == "scalar" else wanted, atol=1e-12)


def test_values_add_up_whatever_the_blocks_and_threads(monkeypatch):
    model, X = random_model(2, "vector")[0], random_rows(2, 1500)
    values = shap_values(model, X)
    np.testing.assert_allclose(values.sum(-1), model.predict_raw(X), atol=1e-12)
    monkeypatch.setattr(shap, "_ROWS_PER_CALL", 700)
    monkeypatch.setattr(shap, "_CELLS_PER_READ", 6 * 300)
    np.testing.assert_array_equal(shap_values(model, X, n_jobs=1), values)
    np.testing.assert_array_equal(shap_values(model, X[7:8].astype(np.float32)), values[7:8])
    assert shap_values(model, X[:0]).shape == (0, 3, 6)


def test_a_path_of_32_features_shares_its_leaf_equally():
    tree, cover = Tree.leaf(1.0), 1
    for feature in range(32):
        tree, cover = Tree.split(feature, 0.5, Tree.leaf(0.0, cover / 9), tree), cover / 0.9
    base = 0.9**32
    wanted = [[*[(1 - base) / 32] * 32, base], [*[-base / 32] * 32, base]]
    values = shap_values(Model.from_trees([tree]), np.array([np.ones(32), np.zeros(32)]))
    np.testing.assert_allclose(values, wanted, atol=1e-13)


def test_single_leaves_and_no_rounds_give_only_a_base_value():
    model = Model.from_trees([Tree.leaf(2.0), Tree.leaf(0.5, cover=0)], intercept=1e9 + 0.25, columns=2)
    assert shap_values(model, np.ones((1, 2))).tolist() == [[0, 0, 1e9 + 2.75]]
    assert shap_values(model, np.ones((1, 2)), n_rounds=0).tolist() == [[0, 0, 1e9 + 0.25]]


def test_rounds_after_the_best_are_left_out():
    model, X = random_model(3)[0], random_rows(3, 20)
    stopped = dataclasses.replace(model, kept_rounds=np.array(2, np.int32))
    np.testing.assert_allclose(shap_values(stopped, X).sum(-1), model.predict_raw(X, n_rounds=2), atol=1e-12)


def test_frames_are_matched_by_name_and_compared_in_float64():
    trees = [Tree.split("time", 1700000000.5, 0.0, 2.0), Tree.split("pet", {"cat"}, 4.0, 0.0, missing_left=True)]
    X = pd.DataFrame({"pet": ["cat", "axolotl"], "time": [1700000000, 1700000001]})
    np.testing.assert_allclose(shap_values(Model.from_trees(trees), X), [[-1, 2, 3], [1, 2, 3]])


@pytest.mark.parametrize("layout", ["scalar", "vector", "each"])
def test_interactions_are_those_of_the_definition(layout, monkeypatch):
    model, grid = random_model(1, layout, rounds=3, depth=6 if layout == "scalar" else 4)
    X = random_rows(4, 8)
    monkeypatch.setattr(shap, "_CELLS_PER_READ", 80)
    found, n = shap_interactions(model, X), X.shape[1]
    np.testing.assert_allclose(found.sum(-1), shap_values(model, X), atol=1e-12)
    assert not found[..., :-1, -1].any()
    for row, matrix in zip(X, found, strict=True):
        worth = worth_of_subsets(grid, row)
        for i, j in itertools.permutations(range(n), 2):
            wanted = sum(
                (worth[s | {i, j}] - worth[s | {i}] - worth[s | {j}] + worth[s]) / math.comb(n - 2, len(s))
                for s in worth
                if not s & {i, j}
            )
            np.testing.assert_allclose(matrix[..., i, j], wanted.squeeze() / (2 * (n - 1)), atol=1e-12)


def test_interactions_of_a_model_without_splits():
    model = Model.from_trees([Tree.leaf(2.0)], columns=1)
    assert shap_interactions(model, np.ones((1, 1))).tolist() == [[[0, 0], [0, 2]]]


@pytest.mark.filterwarnings("ignore::FutureWarning")  # of shap's own use of NumPy's global seed
def test_the_shap_package_plots_an_explanation():
    odd, day = r"$\bad$", np.datetime64("2024-01-02")
    trees = [
        Tree.split("pet", {odd, "dog"}, Tree.split("size", 1, [0, 1], [2, 3]), Tree.split(odd, day, [4, 0], [9, 1]))
    ]
    model = dataclasses.replace(Model.from_trees(trees), classes=("no", "yes"))
    X = pd.DataFrame({"size": [0.5, 2, np.nan, 3], "pet": [odd, "dog", "eel", None], odd: day + np.arange(4)})
    both = shap_explanation(model, X)
    np.testing.assert_allclose(both.values.sum(1) + both.base_values, model.predict_raw(X), atol=1e-12)
    assert both.output_names == ["no", "yes"]
    explanation = both[:, :, 1]
    assert explanation[1].display_data.tolist() == ["dog", 2, "2024-01-03"]
    plots = shap_package.plots
    for draw, part in (
        (plots.waterfall, explanation[0]),
        (plots.beeswarm, explanation),
        (plots.bar, explanation),
        (plots.scatter, explanation[:, "pet"]),
    ):
        draw(part, show=False)
        pyplot.savefig(io.BytesIO(), format="raw", dpi=20)  # which fails if a name is parsed as mathematics
        pyplot.close("all")

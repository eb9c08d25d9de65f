"""The grower against a naive twin and other libraries."""

import numpy as np
import pytest
import xgboost
from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor

import jaxboost as jb
from tests import naive
from tests.common import ONE_STEP, absolute, by_group, gains, log_loss, squared, table


def one_tree(X, y, weight=None, categorical=None, **settings):
    config = jb.Config(**{**ONE_STEP, "method": "newton", "intercept": 0.0, "max_depth": 4, **settings})
    return jb.fit(squared, jb.dataset(X, y, weight=weight, categorical=categorical), config)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("seed", range(6))
def test_a_tree_equals_the_naive_one(backend, seed):
    X, y = table(seed, missing=0.1)
    rng = np.random.default_rng(seed)
    weight, (l2, l1, gamma, least) = rng.uniform(0.5, 2, len(y)), rng.exponential(2, 4) * (rng.random(4) < 0.7)
    model = one_tree(
        X, y, weight, backend=backend, reg_lambda=l2, reg_alpha=l1, leaf_penalty=gamma, min_child_weight=least
    )
    values, wanted = naive.grow(X, -weight * y, weight, 4, l2, l1, gamma, least)
    np.testing.assert_allclose(model.predict(X), values, atol=1e-5)
    np.testing.assert_allclose(gains(model.trees[0]), wanted, rtol=1e-3, atol=1e-5)
    leaf = model.apply(X)[:, 0]
    np.testing.assert_allclose(model.trees.cover[0], np.bincount(leaf, weight, 16), rtol=1e-6)
    np.testing.assert_allclose(model.trees.levels[0].cover[0], weight.sum(), rtol=1e-6)


@pytest.mark.parametrize("least", [0.0, 2.0, 7.5])
def test_a_deep_tree_drops_only_nodes_that_cannot_split(least):
    X, y = table(7)
    model = one_tree(X, y, max_depth=9, reg_lambda=1.0, min_child_weight=least)
    np.testing.assert_allclose(model.predict(X), naive.grow(X, -y, np.ones(len(y)), 9, 1, 0, 0, least)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("penalties", "roots"),
    [
        ({}, [0, 1, 0]),
        ({"reg_lambda": 1.0}, [0, 1, 0]),
        ({"feature_reuse_penalty": 0.0}, [0, 0, 0]),
        ({"method": "newton"}, [0, 0, 0]),
        ({"method": "gradient"}, [0, 0, 0]),
        ({"method": "newton", "feature_reuse_penalty": 1.5}, [0, 1, 0]),
    ],
)
def test_the_feature_reuse_penalty_gives_a_slightly_weaker_feature_its_turn(penalties, roots):
    X = (np.arange(192)[:, None] >> np.arange(4) & 1).astype(float)
    config = jb.Config(n_estimators=3, learning_rate=0.01, **penalties)
    for order in [0, 1, 2, 3], [3, 1, 0, 2]:
        model = jb.fit(squared, jb.dataset(X[:, order], X @ [1, 0.8, 0.1, 0]), config)
        assert [order[feature] for feature in model.trees.levels[0].feature[:, 0]] == roots


@pytest.mark.parametrize("seed", range(4))
def test_max_leaves_gives_the_best_first_tree(seed):
    X, y = table(seed)
    model = one_tree(X, y, max_depth=16, max_leaves=12, reg_lambda=1.0)
    np.testing.assert_allclose(model.predict(X), naive.grow(X, -y, np.ones(len(y)), 16, max_leaves=12)[0], atol=1e-5)
    assert max(level.feature.shape[1] for level in model.trees.levels) <= 12


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_categories_split_into_the_best_subsets(backend):
    rng = np.random.default_rng(1)
    side, category = rng.integers(0, 2, 240), rng.integers(0, 7, 240)
    y = 5 * rng.normal(size=(2, 7))[side, category] + 10 * side + 0.01 * rng.normal(size=240)
    X = np.c_[side, np.where(category == 6, np.nan, category)]
    model = one_tree(X, y - y.mean(), categorical=[1], max_depth=2, backend=backend)
    values, wanted = naive.grow(X, y.mean() - y, np.ones(240), 2, 0, min_weight=0, categorical=[1])
    np.testing.assert_allclose(model.predict(X), values, atol=1e-4)
    np.testing.assert_allclose(gains(model.trees[0]), wanted, rtol=1e-4)
    np.testing.assert_array_equal(model.predict([[0, 99]]), model.predict([[0, np.nan]]))


def test_thousands_of_categories_are_used_for_signal_and_not_for_noise():
    rng = np.random.default_rng(0)
    useful, useless, x = rng.integers(0, 1500, 40_000), rng.integers(0, 3000, 40_000), rng.normal(size=40_000)
    y = rng.normal(size=1500)[useful] + x + rng.normal(size=40_000)
    X = np.c_[useful, useless, x]
    model = jb.fit(squared, jb.dataset(X[:30_000], y[:30_000], categorical=[0, 1]))
    assert np.mean((model.predict(X[30_000:]) - y[30_000:]) ** 2) < 1.25  # 1 is the noise; 2 ignores the categories


@pytest.mark.parametrize(("loss", "objective"), [(squared, "reg:squarederror"), (log_loss, "binary:logistic")])
def test_newton_matches_xgboost_exact(loss, objective):
    X, y = table(3, rows=400, missing=0.05)
    y = y if loss is squared else 1 / (1 + np.exp(-y))
    config = jb.Config(
        n_estimators=15, max_depth=4, method="newton", reg_lambda=2, reg_alpha=0.1, min_child_weight=3, intercept=0.0
    )
    ours = jb.fit(loss, jb.dataset(X, y, max_bins=None), config)
    settings = {"max_depth": 4, "eta": 0.1, "lambda": 2, "alpha": 0.1, "min_child_weight": 3}
    data = xgboost.DMatrix(X, y, base_margin=np.zeros(len(y)))
    theirs = xgboost.train({"tree_method": "exact", "objective": objective, **settings}, data, 15)
    np.testing.assert_allclose(ours.predict_raw(X), theirs.predict(data, output_margin=True), atol=1e-4)


def test_gradient_matches_scikit_learn():
    X, y = table(4)
    config = jb.Config(n_estimators=20, max_depth=3, method="gradient", reg_lambda=0, min_child_weight=5)
    theirs = GradientBoostingRegressor(n_estimators=20, max_depth=3, min_samples_leaf=5).fit(X, y)
    np.testing.assert_allclose(jb.fit(squared, jb.dataset(X, y), config).predict(X), theirs.predict(X), atol=1e-4)


def test_a_gradient_leaf_minimises_log_loss_or_takes_one_newton_step_when_pure():
    x, y = np.repeat([0, 1], 4), [0, 0, 0, 0, 1, 1, 1, 0]
    scores, _ = by_group(log_loss, x, y, {**ONE_STEP, "method": "gradient"})
    theirs = GradientBoostingClassifier(n_estimators=1, learning_rate=1).fit(x[:, None], y).decision_function([[0]])
    np.testing.assert_allclose(scores, [np.log(3 / 5) - 1 / (1 - 3 / 8), np.log(3)], atol=1e-4)
    assert scores[0] == pytest.approx(theirs[0], abs=1e-4)


@pytest.mark.parametrize(("penalty", "leaves"), [(0, 2 / 3), (0.6, 2 / 3), (0.7, 0)])
def test_the_textbook_split(penalty, leaves):
    config = {**ONE_STEP, "method": "newton", "reg_lambda": 1.0, "leaf_penalty": penalty}
    scores, model = by_group(log_loss, [1, 2, 3, 4], [0, 0, 1, 1], config)
    np.testing.assert_allclose(scores, np.array([-1, -1, 1, 1]) * leaves, atol=1e-6)
    np.testing.assert_allclose(gains(model.trees[0]), [2 / 3 - penalty] if leaves else [], atol=1e-6)
    assert model.intercept == 0


def test_small_differences_are_found_beside_a_large_one():
    x = np.repeat(np.arange(4), 10)
    y = np.array([0, 1, 1e4, 1e4 + 1])[x]
    np.testing.assert_allclose(by_group(squared, x, y, ONE_STEP)[0], np.unique(y), atol=2e-3)


@pytest.mark.parametrize(
    "column",
    [1_700_000_000.0 + np.arange(2), 2**60 + np.arange(2), np.array([1e300, np.inf]), np.array([-np.inf, np.nan])],
)
def test_columns_keep_their_distinctions(column):
    X = np.repeat(column, 5)[:, None]
    y = np.repeat([1.0, 3.0], 5)
    np.testing.assert_allclose(jb.fit(squared, jb.dataset(X, y), jb.Config(**ONE_STEP)).predict(X), y, atol=1e-6)


@pytest.mark.parametrize("loss", [squared, absolute])
def test_monotone_constraints_hold_exactly(loss):
    X, y = table(5)
    model = jb.fit(
        loss, jb.dataset(X, y), jb.Config(max_depth=4, learning_rate=0.3, monotone_constraints={0: 1, 3: -1})
    )
    for feature, sign in (0, 1), (3, -1):
        swept = np.repeat(X[:50, None], 100, 1)
        swept[..., feature] = np.linspace(-3, 3, 100)
        assert (sign * np.diff(model.predict(swept.reshape(-1, 4)).reshape(50, 100)) >= 0).all()
    assert model.history["train"][-1] < 0.3 * model.history["train"][0]


def test_interaction_constraints_hold_on_every_path():
    X, y = table(6)
    model = jb.fit(squared, jb.dataset(X, y), jb.Config(max_depth=4, interaction_constraints=[[0, 1], [1, 2]]))

    def paths(tree, depth=0, node=0, above=frozenset()):
        if node < 0 or tree.levels[depth].feature[node] < 0:
            return {above}
        level = tree.levels[depth]
        return set().union(
            *(paths(tree, depth + 1, child, above | {level.feature[node]}) for child in level.children[node])
        )

    found = set().union(*map(paths, model.trees))
    assert all(path <= {0, 1} or path <= {1, 2} or path == {3} for path in found)
    assert {frozenset({0, 1}), frozenset({1, 2}), frozenset({3})} <= found


@pytest.mark.parametrize(("categories", "rows", "noise", "error"), [(600, 5, 0.1, 0.15), (400, 10, 1.0, 0.5)])
def test_categories_with_few_rows_each_are_learned(categories, rows, noise, error):
    rng = np.random.default_rng(0)
    effects = rng.normal(size=categories)
    category = np.repeat(np.arange(categories), rows)
    y = effects[category] + noise * rng.normal(size=len(category))
    model = jb.fit(squared, jb.dataset(category[:, None], y, categorical=[0]))
    assert np.sqrt(np.mean((model.predict(np.arange(categories)[:, None]) - effects) ** 2)) < error

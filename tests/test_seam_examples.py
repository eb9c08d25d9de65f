"""The examples that change boosting itself, each against an oracle or by its effect."""

import ast
import dataclasses
import pathlib

import numpy as np
import pytest
import xgboost
from sklearn.tree import DecisionTreeRegressor

import jaxboost as jb
from examples import dart, gradient_sampling, halley, nesterov, uplift
from tests.common import ONE_STEP, table

X, Y = table()
DATA = jb.dataset(X, Y)
BARE = jb.Config(**ONE_STEP, max_depth=2, method="newton")


@pytest.mark.parametrize("example", [dart, gradient_sampling, halley, nesterov, uplift])
def test_it_is_short_and_uses_only_public_names(example):
    source = pathlib.Path(example.__file__).read_text("utf-8")
    nodes = list(ast.walk(ast.parse(source)))
    assert len(source.splitlines()) <= 40
    assert "from jaxboost" not in source and "import jaxboost." not in source
    assert not [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr.startswith("_")]


def test_nesterov_equals_the_recurrence_on_scikit_learns_trees():
    raw = previous = np.full(200, Y.mean())
    for _ in range(10):
        ahead = raw + 0.9 * (raw - previous)
        previous = raw
        raw = ahead + 0.05 * DecisionTreeRegressor(max_depth=2).fit(X, Y - ahead).predict(X)
    model = nesterov.fit_nesterov("squared", DATA, dataclasses.replace(BARE, n_estimators=10, learning_rate=0.05))
    np.testing.assert_allclose(model.predict(X), raw, atol=1e-4)


def test_halley_takes_the_closed_form_step_which_is_nearer_the_minimum_than_newtons():
    side = X[:, 0] > 0
    counts = np.random.default_rng(0).poisson(2 + side)
    data = jb.dataset(np.outer(side, np.ones(4)), counts)
    model = jb.fit("poisson", data, dataclasses.replace(BARE, method=halley.Halley()))
    ratio = np.array([counts[~side].mean(), counts[side].mean()]) / counts.mean()
    steps = model.trees.values[0, :2]
    np.testing.assert_allclose(steps, 2 * (ratio - 1) / (ratio + 1), rtol=1e-4)
    assert (abs(steps - np.log(ratio)) < abs(ratio - 1 - np.log(ratio)) / 10).all()


def test_sampling_by_gradient_beats_a_uniform_sample_of_that_size():
    all_rows, uniform, by_gradient = gradient_sampling.main(rows=8000).values()
    assert by_gradient < 0.95 * uniform
    assert by_gradient < 1.05 * all_rows


def test_dart_equals_xgboosts_when_every_tree_is_dropped():
    settings = {"n_estimators": 6, "max_depth": 2, "learning_rate": 0.5, "reg_lambda": 1.0, "min_child_weight": 1.0}
    theirs = xgboost.XGBRegressor(rate_drop=1.0, tree_method="exact", base_score=Y.mean(), n_jobs=1, **settings)
    model = dart.fit_dart("squared", DATA, jb.Config(**settings), drop_rate=1.0)
    np.testing.assert_allclose(model.predict(X), theirs.fit(X, Y).predict(X), atol=1e-4)


def test_the_uplift_gain_finds_the_best_cut_by_brute_force_and_the_better_effects():
    features, y, _ = uplift.trial(np.random.default_rng(0), 200)

    def gain(left):
        sides = y[left], y[~left]
        rows = np.array([np.isfinite(side).sum(0) for side in sides])
        if not rows.all():
            return 0
        left_effect, right_effect = (np.diff(np.nanmean(side, 0))[0] for side in sides)
        return (left_effect - right_effect) ** 2 / (1 / rows).sum()

    config = dataclasses.replace(BARE, gain=uplift.uplift_gain)
    root = jb.fit(jb.losses.multi_target(2), jb.dataset(features, y), config).trees[0].levels[0]
    assert root.gain[0] == pytest.approx(max(gain(column <= cut) for column in features.T for cut in column), rel=1e-4)
    usual, own = uplift.main().values()
    assert own < 0.9 * usual

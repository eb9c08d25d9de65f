import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import TimeSeriesSplit

import jaxboost as jb
from jaxboost.boosting.target_statistics import TargetStatistics
from jaxboost.data.derive import codes_of
from tests.common import absolute, squared, table

AUTO = jb.Config(n_estimators="auto")
X, y = table()
X_test, y_test = table(1)


def test_it_beats_a_plain_fit_and_its_settings_give_one_of_its_members(tmp_path):
    estimator = jb.JaxBoostRegressor().fit(X, y)
    plain = jb.JaxBoostRegressor(n_estimators=100).fit(X, y)
    assert estimator.score(X_test, y_test) > plain.score(X_test, y_test)
    assert plain.best_params_ == {}
    jb.save(estimator.model_, tmp_path / "model")
    again = jb.fit(squared, jb.dataset(X, y), jb.Config(**jb.load(tmp_path / "model").best_params))
    model = estimator.model_
    assert_array_equal(again.trees.values, 2 * model.trees.values[::2])
    assert_allclose(model.trees.cover.sum(1), len(y))
    for rounds in 0, 3, model.n_rounds:
        assert_allclose(model.history["train"][rounds], squared(model[:rounds].predict(X), y).mean(), rtol=1e-4)


def test_given_settings_stand():
    config = jb.Config(n_estimators="auto", learning_rate=0.07, max_depth=6, subsample=1.0, colsample_bylevel=1.0)
    model = jb.fit(squared, jb.dataset(X, y), config)
    assert model.best_params.keys() == {"n_estimators", "target_statistics"}
    plain = jb.fit(squared, jb.dataset(X, y), jb.Config(n_estimators=model.n_rounds, learning_rate=0.07))
    assert_array_equal(model.predict(X_test), plain.predict(X_test))


def test_pure_noise_gives_nearly_a_constant():
    noise = np.random.default_rng(5).normal(size=200)
    assert jb.fit(squared, jb.dataset(X, noise), AUTO).predict(X_test).std() < 0.1


def test_one_huge_target_does_not_hide_the_progress():
    config = jb.Config(n_estimators="auto", max_depth=6, subsample=1.0, colsample_bylevel=1.0)
    model = jb.fit(absolute, jb.dataset(X, np.where(np.arange(200) == 7, 1e8, y)), config)
    assert abs(model.predict(X_test) - y_test).mean() < abs(y_test).mean() / 2


def test_given_folds_and_a_validation_set_decide():
    drifting = y * np.repeat([1, -1, 1, -1], 50) * np.repeat([1, 2, 4, 8], 50)
    timed = np.column_stack([X[:, :3], np.arange(200)])
    by_time = jb.JaxBoostRegressor(cv=TimeSeriesSplit(3)).fit(timed, drifting)
    assert by_time.n_iter_ < 10 < jb.JaxBoostRegressor().fit(timed, drifting).n_iter_
    opposed = jb.JaxBoostRegressor().fit(X, y, X_val=X_test, y_val=-y_test)
    assert opposed.n_iter_ == 0
    assert_allclose(opposed.model_.intercept, y.mean(), rtol=1e-5)


def test_a_metric_decides_in_place_of_the_loss():
    shy = jb.JaxBoostRegressor(eval_metric=lambda prediction, y: prediction.std()).fit(X, y)
    assert shy.n_iter_ == 0


@pytest.mark.parametrize("rows", [1, 2, 5, 9])
def test_tables_of_a_few_rows(rows):
    assert np.isfinite(jb.JaxBoostRegressor().fit(X[:rows], y[:rows]).predict(X)).all()


def test_early_stopping_a_callback_or_a_model_make_a_plain_fit_and_a_transform_refuses():
    data = jb.dataset(X, y)
    plain = jb.fit(squared, data)
    assert_array_equal(jb.fit(squared, data, AUTO, callback=lambda _: False).predict(X), plain.predict(X))
    assert jb.fit(squared, data, AUTO, init_model=plain).n_rounds == 200
    assert jb.JaxBoostRegressor(early_stopping_rounds=200).fit(X, y, X_val=X, y_val=y).n_iter_ == 100
    with pytest.raises(TypeError, match="Give a number"):
        jax.jit(lambda data: jb.fit(squared, data, AUTO))(data)


def shops(seed, rows=250):
    rng = np.random.default_rng(seed)
    shop = rng.integers(40, size=rows)
    frame = pd.DataFrame({"shop": [f"s{number}" for number in shop], "x": rng.normal(size=rows)})
    frame.loc[shop == 0, "shop"] = None
    return frame, np.sin(shop) + frame["x"].to_numpy() + 0.3 * rng.normal(size=rows)


@pytest.mark.parametrize("grouped", [False, True])
def test_no_row_sees_its_own_target_or_one_of_its_group(grouped):
    frame, target = shops(0)
    group = np.arange(250) // (5 if grouped else 1)
    data = jb.dataset(frame, target, groups=group if grouped else None)
    code = codes_of(data, 0)
    sees = np.zeros((250, 250), bool)
    for row in range(250):
        g = -1.0 * (np.arange(250) == row)[:, None]
        statistic = TargetStatistics.of(data, g, np.ones((250, 1)), 0).statistics[-1]
        sees[:, row] = statistic.of_row > 1
    may_see = (code[:, None] == code) & (group[:, None] != group)
    assert not (sees & ~may_see).any()
    assert not (sees & sees.T).any()
    assert sees.sum() > 0.4 * may_see.sum()


def test_statistics_end_as_sets_on_the_users_columns():
    frame, target = shops(0)
    new, new_target = shops(1)
    data = jb.dataset(frame, target)
    config = jb.Config(n_estimators=30, target_statistics=True, monotone_constraints={"x": 1})
    model = jb.fit(squared, data, config, valid=jb.dataset(new, new_target, like=data))
    assert model.columns == data.columns
    assert_allclose(model.history["valid"][-1], np.mean(squared(model.predict(new), new_target)), rtol=1e-5)
    assert_allclose(jb.shap_values(model, new).sum(1), model.predict(new), atol=1e-4)
    assert (model.predict(new.assign(x=new["x"] + 0.3)) >= model.predict(new)).all()
    more = jb.fit(squared, data, config, init_model=model)
    assert_allclose(more.history["train"][30], np.mean(squared(model.predict(frame), target)), rtol=1e-5)
    assert more.n_rounds == 60


def test_classes_with_one_row_and_ranking_groups():
    small = {"max_depth": 6, "subsample": 1.0, "colsample_bylevel": 1.0}
    label = np.where(np.arange(200) == 3, 2, y > 0)
    classifier = jb.JaxBoostClassifier(**small).fit(X, label)
    assert classifier.predict_proba(X_test).shape == (200, 3)
    assert classifier.score(X_test, 1 * (y_test > 0)) > 0.8
    query = np.arange(200) // 10
    ranker = jb.JaxBoostRanker(**small).fit(X, 1 * (y > 0), groups=query)
    assert ranker.score(X_test, 1 * (y_test > 0), groups=query) > 0.9

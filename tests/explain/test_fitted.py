"""Explanations and exports of models that `fit` made."""

import numpy as np
import pandas as pd
import pytest
import xgboost

import jaxboost as jb
from jaxboost.explain import importances, shap_values
from jaxboost.formats import export
from tests.common import CONVERGED, absolute, squared, table
from tests.formats.test_export import assert_same, booster, in_onnxruntime, in_treelite, in_xgboost


@pytest.mark.parametrize("loss", [squared, absolute, jb.losses.quantile(0.9)])
def test_the_only_feature_that_matters_gets_all_the_credit(loss):
    X = np.stack([np.arange(200) % 2, np.full(200, 7)], 1).astype(float)
    model = jb.fit(loss, jb.dataset(X, 2 * X[:, 0]), jb.Config(**CONVERGED))
    np.testing.assert_allclose(shap_values(model, X[1:2]), [[1, 0, 1]], atol=1e-3)
    assert (importances(model) > 0).tolist() == [True, False]


def test_a_model_of_a_weighted_frame(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"price": rng.lognormal(3, 1, 400).round(2), "town": rng.choice([*"abcdefg", None], 400)})
    y, weight = np.log(X["price"]) + X["town"].isin([*"adf"]), rng.uniform(0.5, 2, 400)
    X.loc[::9, "price"] = np.nan
    model = jb.fit(squared, jb.dataset(X, y, weight=weight), jb.Config(n_estimators=20))
    values = shap_values(model, X)
    np.testing.assert_allclose(values.sum(1), model.predict_raw(X), atol=1e-6)
    np.testing.assert_allclose(values[:, -1], np.average(model.predict_raw(X), weights=weight), atol=1e-5)
    matrix = xgboost.DMatrix(export.inputs(model, X), feature_names=list(X), nthread=1)
    np.testing.assert_allclose(booster(model, tmp_path).predict(matrix, pred_contribs=True), values, atol=1e-4)
    for run in (in_xgboost, in_treelite, in_onnxruntime):
        with pytest.warns(UserWarning, match="'town' has categories that training never saw"):
            assert_same(run, model, X.replace({"b": "unseen"}), tmp_path)


@pytest.mark.parametrize(("start", "step"), [(1700000000, 1), (1, 1e-9)])
def test_values_that_float32_merges_go_only_to_onnx(start, step, tmp_path):
    a = np.arange(200) % 2
    X = np.stack([start + step * a, np.full(200, 7)], 1).astype(float)
    model = jb.fit(squared, jb.dataset(X, 2.0 * a), jb.Config(**CONVERGED))
    np.testing.assert_allclose(in_onnxruntime(model, X, tmp_path), 2 * a, atol=1e-3)
    with pytest.raises(ValueError, match="float32"):
        export.to_xgboost(model, tmp_path / "model.json")


def test_an_estimator_stands_for_its_model(tmp_path):
    X, y = table()
    estimator = jb.JaxBoostRegressor(loss=squared, n_estimators=5).fit(X, y)
    np.testing.assert_allclose(shap_values(estimator, X).sum(1), estimator.predict(X), atol=1e-6)
    with pytest.raises(ValueError, match="json"):
        export.to_xgboost(estimator, tmp_path / "model.ubj")
    with pytest.raises(TypeError, match="Model or a fitted"):
        shap_values(X, estimator)
    with pytest.raises(TypeError, match="Dataset"):
        estimator.predict(jb.dataset(X, y))

"""The oracles are XGBoost and LightGBM themselves."""

import json
import warnings

import jax
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from tests.common import absolute, table

X, Y = table(missing=0.1)
TARGETS = {"real": Y, "positive": np.exp(Y / 4), "binary": Y > 0, "classes": np.digitize(Y, [-1, 1])}
TARGETS["pair"] = np.c_[Y, -2 * Y]


def frame(seed, rows=400):
    """Floats that float32 cannot hold, and categories of text, of numbers and in an order, with missing values."""
    rng = np.random.default_rng(seed)
    towns = pd.Categorical(rng.choice([*"abcdefghijklmnopqrstuvwxyz0123456789", "Ayr", None], rows))
    columns = {
        "rooms": rng.integers(9, size=rows),
        "town": towns,
        "area": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows).round(1)),
        "grade": pd.Categorical.from_codes(rng.integers(-1, 3, rows), ["low", "mid", "high"], ordered=True),
        "floor": pd.Categorical(rng.choice([70, 5, 9, -3], rows)),
    }
    data = pd.DataFrame(columns)
    y = towns.codes % 3 + data["area"].fillna(2) + data["grade"].cat.codes + data["floor"].cat.codes % 2 + data["rooms"]
    return data, y


def in_xgboost(target="real", rounds=5, X=X, **settings):
    return xgboost.train({"nthread": 1, **settings}, xgboost.DMatrix(X, TARGETS[target], nthread=1), rounds)


def in_lightgbm(target="real", rounds=5, X=X, **settings):
    settings = {"num_threads": 1, "verbose": -1, "min_data_in_leaf": 3, **settings}
    return lightgbm.train(settings, lightgbm.Dataset(X, TARGETS[target]), rounds)


def near_thresholds(model):
    """Rows of the thresholds themselves, their neighbours in both precisions, 0 and NaN."""
    cuts = model.nodes().threshold
    cuts = cuts[abs(cuts) < 1e30]
    pool = [0, np.nan, *cuts, *cuts.astype(np.float32), *np.nextafter(cuts, np.inf), *np.nextafter(cuts, -np.inf)]
    pool = np.array(pool)
    return np.r_[X, np.random.default_rng(0).choice(pool[~(abs(pool) < 1e-30) | (pool == 0)], (2000, 4))]


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("real", {}),
        ("real", {"gamma": 1e9}),
        ("real", {"tree_method": "exact", "gamma": 3}),
        ("real", {"booster": "dart", "rate_drop": 0.5}),
        ("real", {"objective": "reg:absoluteerror"}),
        ("real", {"objective": "reg:quantileerror", "quantile_alpha": [0.45, 0.5, 0.55]}),
        ("binary", {"objective": "binary:logistic", "base_score": 0.3}),
        ("binary", {"objective": "binary:logitraw", "base_score": 0.3}),
        ("binary", {"objective": "rank:ndcg"}),
        ("positive", {"objective": "reg:tweedie"}),
        ("positive", {"objective": "reg:squaredlogerror"}),
        ("positive", {"objective": "survival:cox"}),
        ("classes", {"objective": "multi:softprob", "num_class": 3, "num_parallel_tree": 2, "subsample": 0.5}),
        ("classes", {"objective": "multi:softprob", "num_class": 3, "multi_strategy": "multi_output_tree"}),
        ("pair", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_xgboost_predicts_the_same(target, settings, tmp_path):
    booster = in_xgboost(target, **settings)
    booster.save_model(tmp_path / "model.json")
    booster.save_model(tmp_path / "model.ubj")
    rows = near_thresholds(jb.from_xgboost(booster))
    for source in booster, tmp_path / "model.json", str(tmp_path / "model.ubj"):
        assert_allclose(jb.from_xgboost(source).predict(rows), booster.inplace_predict(rows), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("real", {}),
        ("real", {"min_gain_to_split": 1e9}),
        ("real", {"use_missing": False}),
        ("real", {"boosting": "dart", "drop_rate": 0.5}),
        ("real", {"objective": lambda raw, data: (raw - Y, np.ones_like(Y))}),
        ("binary", {"objective": "binary", "sigmoid": 0.7}),
        ("binary", {"objective": "binary", "boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.5}),
        ("binary", {"objective": "cross_entropy_lambda"}),
        ("positive", {"objective": "tweedie"}),
        ("classes", {"objective": "multiclass", "num_class": 3}),
        ("classes", {"objective": "multiclassova", "num_class": 3}),
    ],
)
def test_lightgbm_predicts_the_same(target, settings, tmp_path):
    booster = in_lightgbm(target, **settings)
    booster.save_model(tmp_path / "model.txt")
    rows = near_thresholds(jb.from_lightgbm(booster))
    for source in booster, tmp_path / "model.txt":
        assert_allclose(jb.from_lightgbm(source).predict(rows), booster.predict(rows), rtol=1e-12, atol=1e-12)


def test_xgboost_on_a_frame():
    (train, y), (new, _) = frame(0), frame(1)
    fitted = xgboost.XGBRegressor(n_estimators=10, enable_categorical=True, n_jobs=1).fit(train, y)
    model = jb.from_xgboost(fitted)
    assert_allclose(model.predict(new.astype({"town": object}).iloc[:, ::-1]), fitted.predict(new), atol=1e-5)
    wanted = fitted.get_booster().predict(xgboost.DMatrix(new, enable_categorical=True), pred_contribs=True)
    assert_allclose(jb.shap_values(model, new), wanted, atol=1e-4)
    gains = fitted.get_booster().get_score(importance_type="total_gain")
    assert_allclose(2 * jb.importances(model), [gains[name] for name in train], rtol=1e-5)


def test_categories_that_xgboost_cut_short_are_refused(tmp_path):
    path = tmp_path / "model.json"
    jb.export.to_xgboost(jb.Model.from_trees([jb.Tree.split("town", {"Köln", "Oslo"}, 1, 2)]), path)
    with pytest.raises(ValueError, match="outside ASCII"):
        jb.from_xgboost(path)
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"version": [3, 4, 0]}))
    assert jb.from_xgboost(path).predict({"town": ["Köln", "Oslo", "Ely"]}).tolist() == [1, 1, 2]


@pytest.mark.parametrize("categorical", ["auto", ["rooms", "town"], ["grade"]])
def test_lightgbm_on_a_frame(categorical):
    (train, y), (new, _) = frame(0), frame(1)
    fitted = lightgbm.LGBMRegressor(n_estimators=20, min_data_per_group=3, cat_smooth=1, n_jobs=1, verbose=-1)
    fitted.fit(train, y, categorical_feature=categorical)
    new["town"] = new["town"].cat.rename_categories({"a": "unseen"})
    model = jb.from_lightgbm(fitted)
    assert_allclose(model.predict(new.astype({"town": object}).iloc[:, ::-1]), fitted.predict(new), rtol=1e-12)
    assert_allclose(jb.shap_values(model, new), fitted.predict(new, pred_contrib=True), atol=1e-9)


def test_a_column_that_lightgbm_leaves_open_takes_codes():
    train, y = frame(0)
    train = train[["grade"]].assign(twin=train["rooms"] % 3)
    fitted = lightgbm.LGBMRegressor(n_estimators=3, n_jobs=1, verbose=-1).fit(train, y)
    with pytest.warns(UserWarning, match=r"'low'.*positions \[0, 1\]"):
        model = jb.from_lightgbm(fitted)
    assert_allclose(
        model.predict(train.assign(grade=train["grade"].cat.codes.replace(-1, np.nan))), fitted.predict(train)
    )


def test_codes_in_an_array():
    codes = np.c_[np.digitize(Y, [-2, -1, 0, 1, 2]) * 7 % 40, X[:, 1]]
    codes[::9, 0] = np.nan
    rows = np.c_[[*range(99), np.nan], np.zeros(100)]
    matrix = xgboost.DMatrix(codes, Y, feature_types=["c", "q"], enable_categorical=True)
    booster = xgboost.train({"nthread": 1}, matrix, 5)
    assert_allclose(jb.from_xgboost(booster).predict(rows), booster.inplace_predict(rows), atol=1e-5)
    booster = lightgbm.train(
        {"verbose": -1, "min_data_per_group": 3}, lightgbm.Dataset(codes, Y, categorical_feature=[0]), 5
    )
    assert jb.from_lightgbm(booster).nodes().categorical.any()
    assert_allclose(jb.from_lightgbm(booster).predict(rows), booster.predict(rows))


def test_estimators_bring_their_best_round_and_labels():
    labels, noise = np.array(["no", "yes"])[TARGETS["binary"].astype(int)], [(X[::-1], TARGETS["binary"])]
    fitted = xgboost.XGBClassifier(early_stopping_rounds=3, n_jobs=1).fit(X, labels == "yes", eval_set=noise, verbose=0)
    assert (
        jb.from_xgboost(fitted).n_rounds == fitted.best_iteration + 1 < jb.from_xgboost(fitted.get_booster()).n_rounds
    )
    assert_allclose(jb.from_xgboost(fitted).predict(X), fitted.predict_proba(X)[:, 1], atol=1e-6)
    model = jb.from_lightgbm(lightgbm.LGBMClassifier(n_estimators=3, n_jobs=1, verbose=-1).fit(X, labels))
    assert model.classes == ("no", "yes")


@pytest.mark.parametrize(("train", "convert"), [(in_xgboost, jb.from_xgboost), (in_lightgbm, jb.from_lightgbm)])
def test_an_import_is_traced_saved_and_trained_further(train, convert, tmp_path):
    jb.save(convert(train(max_depth=3)), tmp_path / "model")
    model = jb.load(tmp_path / "model")
    assert_allclose(jax.jit(model.predict)(X), model.predict(X), atol=1e-5)
    further = jb.fit(absolute, jb.dataset(X, Y, like=model), jb.Config(n_estimators=20), init_model=model)
    assert_array_equal(further.predict(X, n_rounds=5), model.predict(X))
    errors = [abs(each.predict(X) - Y).mean() for each in (model, further)]
    assert_allclose(further.history["train"][[5, 25]], errors, rtol=1e-5)
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_what_cannot_be_represented_is_named():
    one_hot = lightgbm.Dataset(np.eye(40).repeat(3, 0), 2.0 ** np.arange(40).repeat(3))
    deep = lightgbm.train({"verbose": -1, "min_data_in_leaf": 1, "num_leaves": 40}, one_hot, 1)
    for convert, source, message in [
        (jb.from_xgboost, in_xgboost(booster="gblinear"), "gblinear"),
        (jb.from_xgboost, in_xgboost("binary", objective="binary:hinge"), "binary:hinge"),
        (jb.from_xgboost, xgboost.XGBRegressor(n_estimators=1, missing=0).fit(X, Y), "missing=0"),
        (jb.from_lightgbm, in_lightgbm(linear_tree=True), "linear trees"),
        (jb.from_lightgbm, in_lightgbm(reg_sqrt=True), "reg_sqrt"),
        (jb.from_lightgbm, in_lightgbm(zero_as_missing=True), "zero_as_missing"),
        (jb.from_lightgbm, deep, "deeper than 32"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert(source)
    with pytest.raises(TypeError, match="takes a path"):
        jb.from_xgboost(deep)


@pytest.mark.parametrize("name", ["model.json", "model.ubj", "model.txt"])
def test_damaged_files_raise_value_errors_or_predict(name, tmp_path):
    path, (train, y), rng = tmp_path / name, frame(0), np.random.default_rng(0)
    if name == "model.txt":
        convert = jb.from_lightgbm
        lightgbm.train({"verbose": -1, "num_leaves": 6}, lightgbm.Dataset(train, y), 2).save_model(path)
    else:
        convert = jb.from_xgboost
        xgboost.train({"max_depth": 3}, xgboost.DMatrix(train, y, enable_categorical=True), 2).save_model(path)
    whole = path.read_bytes()
    for content in b"", b"{}", json.dumps([1]).encode(), b"\x80\x04", whole[:300], whole[: len(whole) // 2], whole[:-9]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="is damaged"):
            convert(path)
    refused = 0
    for place in rng.integers(min(len(whole), 4000), size=300):
        path.write_bytes(whole[:place] + rng.choice(list(b"0129-. \xff")).item().to_bytes() + whole[place + 1 :])
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            try:
                model = convert(path)
            except ValueError:
                refused += 1
            else:
                assert np.isfinite(model.predict_raw(np.full((1, len(model.columns)), np.nan))).all()
    assert 0 < refused < 300

import contextlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import mean_pinball_loss, r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxboost as jb
from jaxboost.estimators import neg_loss
from tests.common import plain_regressor, squared, table

X, Y = table()
FRAME = pd.DataFrame(X, columns=list("abcd"))


def scaled(raw, y, a):
    return (a * raw - y) ** 2


def test_it_is_the_core_fit():
    settings = {"n_estimators": 20, "learning_rate": 0.3, "subsample": 0.5, "random_state": 3}
    fitted = plain_regressor(**settings).fit(X, Y, abs(Y))
    model = jb.fit(squared, jb.dataset(X, Y, weight=abs(Y)), jb.Config(**settings))
    np.testing.assert_array_equal(fitted.predict(X), model.predict(X))
    np.testing.assert_array_equal(fitted.apply(X), model.apply(X))
    np.testing.assert_allclose(fitted.feature_importances_, jb.importances(model) / jb.importances(model).sum())
    assert (fitted.n_iter_, fitted.n_features_in_) == (20, 4)
    assert not hasattr(fitted, "feature_names_in_")


def test_columns_are_matched_by_name():
    fitted = plain_regressor().fit(FRAME, Y)
    assert fitted.feature_names_in_.tolist() == list("abcd")
    np.testing.assert_array_equal(fitted.predict(pl.from_pandas(FRAME[list("dcba")])), fitted.predict(X))
    with pytest.raises(ValueError, match=r"missing the training columns \['b'\]"):
        fitted.predict(FRAME.drop(columns="b"))


def test_frames_and_sparse_matrices_reach_the_core_as_they_are():
    frame = FRAME.assign(d=np.where(X[:, 3] > 0, "up", "down"))
    assert plain_regressor(n_estimators=0).fit(frame, Y).model_.columns[3].categories == ("down", "up")
    assert plain_regressor(n_estimators=0, categorical=[0]).fit(X > 0, Y).model_.columns[0].kind == "category"
    thin = X * (X > 0)
    expected = plain_regressor().fit(thin, Y).predict(thin)
    thin = sparse.coo_array(thin)
    np.testing.assert_array_equal(plain_regressor().fit(thin, Y).predict(thin), expected)


def test_early_stopping_keeps_the_best_round_of_the_weighted_validation_loss():
    X_val, y_val = table(1)
    weight, estimator = abs(y_val), plain_regressor(learning_rate=1.0, early_stopping_rounds=3)
    history = estimator.fit(X, Y, X_val=X_val, y_val=y_val, sample_weight_val=weight).model_.history["valid"]
    assert estimator.n_iter_ == history.argmin() == len(history) - 4
    assert history.min() == pytest.approx(np.average(squared(estimator.predict(X_val), y_val), weights=weight), 1e-5)
    with pytest.raises(ValueError, match="X_val"):
        estimator.fit(X, Y)
    with pytest.raises(NotFittedError):
        estimator.predict(X)
    with pytest.raises(ValueError, match="both X_val and y_val"):
        estimator.fit(X, Y, y_val=y_val)


def test_a_callback_stops_a_fit_and_init_model_goes_on():
    first = plain_regressor().fit(X, Y, callback=lambda model: True)
    rest = plain_regressor(n_estimators=100 - first.n_iter_).fit(X, Y, init_model=first.model_)
    assert first.n_iter_ <= 10
    np.testing.assert_allclose(rest.predict(X), plain_regressor().fit(X, Y).predict(X), atol=1e-5)
    with pytest.raises(TypeError, match="model_"):
        rest.fit(X, Y, init_model=first)


def test_random_state_may_be_none_or_a_generator():
    def predictions(state):
        return plain_regressor(n_estimators=5, subsample=0.5, random_state=state).fit(X, Y).predict(X).tolist()

    assert predictions(np.random.RandomState(0)) == predictions(np.random.RandomState(0))
    assert predictions(None) != predictions(None)


@pytest.mark.parametrize("loss", ["squared", squared, jb.losses.squared(), jb.Loss(squared)])
def test_it_is_cloned_and_pickled(loss):
    fitted = clone(plain_regressor(loss=loss, n_estimators=5)).fit(X, Y)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(X), fitted.predict(X))


@pytest.mark.parametrize("routing", [False, True])
def test_extra_and_offset_follow_their_rows_through_cross_validation(routing):
    a, offset = np.resize([1.0, 2, 4], 200), X[:, 0].astype(float)
    y, estimator = a * (3 + offset), plain_regressor(loss=scaled, subsample=0.5)
    folds, params = KFold(3, shuffle=True, random_state=0), {"offset": offset, "extra": pd.DataFrame({"a": a})}
    if routing:  # the groups are for the splitter alone
        folds, params = GroupKFold(3), params | {"groups": np.arange(200) % 7}
    with sklearn.config_context(enable_metadata_routing=routing):
        with contextlib.nullcontext() if routing else pytest.warns(match="fitted with offset=.*metadata_routing"):
            found = cross_validate(estimator, X, y, cv=folds, params=params, return_estimator=True, return_indices=True)
        with pytest.raises(ValueError, match="does not slice a dict"):
            cross_validate(estimator, X, y, cv=folds, params=params | {"extra": {"a": a}}, error_score="raise")
    for fitted, rows, score in zip(found["estimator"], found["indices"]["test"], found["test_score"], strict=True):
        np.testing.assert_allclose(fitted.predict(X, offset=offset), 3 + offset, atol=1e-4)
        assert score == pytest.approx(r2_score(y[rows], 3 + routing * offset[rows]), abs=1e-4)


def test_the_scorer_of_the_loss_is_routed_its_rows_through_a_pipeline():
    a, offset, weight = np.resize([1.0, 2, 4], 200), X[:, 0].astype(float), abs(Y)
    params = {"offset": offset, "extra": pd.DataFrame({"a": a}), "sample_weight": weight}
    train, test = next(KFold(3, shuffle=True, random_state=0).split(X))
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = plain_regressor(loss=scaled, subsample=0.5).set_fit_request(sample_weight=False)
        pipeline = make_pipeline(StandardScaler().set_fit_request(sample_weight=False), estimator)
        found = cross_validate(
            pipeline, X, Y, cv=[(train, test)], scoring=neg_loss, params=params, return_estimator=True
        )
        raw = found["estimator"][0].predict(X, offset=offset)
    assert found["test_score"] == pytest.approx(-np.average(scaled(raw, Y, a)[test], weights=weight[test]))


def test_the_score_of_quantiles_is_minus_their_loss():
    (few, y), levels = table(rows=40), [0.1, 0.5, 0.9]
    fitted = plain_regressor(loss=jb.losses.quantiles(levels), n_estimators=0).fit(few, y)
    pinball = [mean_pinball_loss(y, q, alpha=level) for q, level in zip(fitted.predict(few).T, levels, strict=True)]
    assert fitted.score(few, y) == pytest.approx(-sum(pinball))


def test_columns_and_arguments_that_do_not_meet_are_reported():
    with pytest.warns(match=r"none of the extra columns \['exposure'\]"):
        plain_regressor(n_estimators=0).fit(X, Y, extra={"exposure": abs(Y)})
    with pytest.raises(TypeError, match=r"'a'.*loss_params=.*fit\(..., extra="):
        plain_regressor(loss=scaled).fit(X, Y)


def test_folds_and_sweeps_in_a_pipeline_compile_nothing_new(caplog):
    pipeline = make_pipeline(StandardScaler(), plain_regressor())
    pipeline.fit(X, Y).predict(X)
    grid = {"learning_rate": [1e-4, 0.2], "n_estimators": [20, 30], "reg_lambda": [None, 2.0]}
    search = GridSearchCV(pipeline, {f"jaxboostregressor__{name}": grid[name] for name in grid}, cv=3)
    with jax.log_compiles():
        search.fit(X, Y)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0)
        assert "Compiling" in caplog.text
    assert search.best_estimator_[-1].learning_rate == 0.2


def test_several_targets_get_an_output_each():
    targets = np.c_[Y, X[:, 1]]
    named = plain_regressor().fit(X, targets)
    assert named.score(X, targets) > 0.95
    bare = plain_regressor(loss=lambda raw, y: jnp.square(raw - y)).fit(X, pd.DataFrame(targets))
    np.testing.assert_allclose(bare.predict(X), named.predict(X), atol=1e-4)
    holes = np.where(np.arange(200)[:, None] == [3, 5], np.nan, targets)
    by_target = [
        r2_score(np.delete(targets[:, k], row), np.delete(named.predict(X)[:, k], row)) for k, row in [(0, 3), (1, 5)]
    ]
    np.testing.assert_allclose(named.score(X, holes), np.mean(by_target))
    assert plain_regressor().fit(X, Y[:, None]).predict(X).shape == (200,)


def test_going_on_needs_the_same_link():
    def from_link(link):
        return jb.Model.from_trees([0.5], inverse_link=link, columns=4)

    def go_on(model, link):
        return plain_regressor(loss=jb.Loss(squared, inverse_link=link), n_estimators=0).fit(X, Y, init_model=model)

    for own, other in ("exp", "identity"), ("identity", "exp"), (jnp.exp, "softplus"), (jnp.exp, jnp.expm1):
        with pytest.raises(ValueError, match="init_model has the inverse link"):
            go_on(from_link(own), other)
    for own, other in ("exp", "exp"), ("exp", jnp.exp), (jnp.exp, lambda raw: jnp.exp(raw)):
        np.testing.assert_allclose(go_on(from_link(own), other).predict(X), np.exp(0.5))
    with pytest.raises(ValueError, match="scores have shape"):
        go_on(jb.Model.from_trees([jb.Tree.leaf([0, 1])], columns=4), "identity")


def test_a_masked_target_is_not_scored():
    fitted = plain_regressor().fit(X, Y)
    masked = np.ma.masked_greater(Y, 2)
    assert fitted.score(X, masked, Y <= 2) == r2_score(Y[Y <= 2], fitted.predict(X[Y <= 2]))
    with pytest.raises(ValueError, match="y must be finite"):
        fitted.score(X, masked)


def test_learned_parameters_and_a_link_with_extra_columns_reach_scores_and_predictions():
    def normal(raw, y, dose, log_scale):
        return log_scale + ((y - raw * dose) / jnp.exp(log_scale)) ** 2 / 2

    loss = jb.Loss(normal, {"log_scale": 0.0}, inverse_link=lambda raw, dose: raw * dose, learn=("log_scale",))
    dose = np.linspace(1, 2, len(Y))
    wide = np.column_stack([X, dose])
    fitted = plain_regressor(10, loss=loss, extra_columns={"dose": 4}).fit(wide, Y)
    raw = fitted.model_.predict_raw(X)
    np.testing.assert_allclose(fitted.predict(wide), raw * dose)
    expected = normal(raw, -Y, dose, fitted.model_.params["log_scale"]).mean()
    np.testing.assert_allclose(neg_loss(fitted, wide, -Y), -expected, rtol=1e-5)


@pytest.mark.parametrize("kind", ["dok", "lil", "coo", "bsr", "csc"])
def test_every_sparse_format_is_a_table(kind):
    thin = np.where(X > 0, X, 0)
    matrix = sparse.csr_array(thin).asformat(kind)
    expected = plain_regressor(5).fit(thin, Y).predict(thin)
    np.testing.assert_array_equal(plain_regressor(5).fit(matrix, Y).predict(matrix), expected)

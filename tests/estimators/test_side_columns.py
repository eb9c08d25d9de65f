import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import KFold, cross_val_predict, cross_val_score

import jaxboost as jb
from jaxboost.estimators import neg_loss
from tests.common import plain_classifier, plain_regressor, squared, table

X, Y = table()
FRAME = pd.DataFrame(X, columns=list("abcd"))
OFFSET = np.random.default_rng(0).normal(size=200).astype(np.float32)
A = np.resize([1.0, 2, 4], 200)


def scaled(raw, y, a):
    return (a * raw - y) ** 2


def test_an_exposure_reaches_cross_validation_and_named_scorers():
    exposure = np.resize([0.5, 2], 200)
    frame = (0 * FRAME).assign(log_exposure=np.log(exposure))
    estimator = plain_regressor(loss="poisson", offset_column="log_exposure")
    assert_allclose(cross_val_predict(estimator, frame, 2 * exposure, cv=2), 2 * exposure, 1e-4)
    assert_allclose(cross_val_score(estimator, frame, 2 * exposure, cv=2, scoring="neg_max_error"), 0, atol=1e-3)
    assert_allclose(estimator.fit(frame, 2 * exposure).predict(frame.assign(log_exposure=np.log(4))), 8, 1e-4)


@pytest.mark.parametrize(
    ("wrap", "column"),
    [(lambda frame: frame, "o"), (pl.from_pandas, "o"), (dict, 0), (np.asarray, 0), (sparse.csr_array, 0)],
)
def test_an_offset_column_is_an_offset_and_no_feature(wrap, column):
    wide = wrap(pd.concat([pd.Series(OFFSET, name="o"), FRAME], axis=1))
    fitted = plain_regressor(offset_column=column).fit(wide, Y, X_val=wide, y_val=Y)
    plain = plain_regressor().fit(X, Y, offset=OFFSET, X_val=X, y_val=Y, offset_val=OFFSET)
    assert_array_equal(fitted.predict(wide), plain.predict(X, offset=OFFSET))
    assert_array_equal(fitted.predict(np.c_[OFFSET, X]), plain.predict(X, offset=OFFSET))
    assert_array_equal(fitted.apply(wide), plain.apply(X))
    assert_array_equal(fitted.model_.history["valid"], plain.model_.history["valid"])
    assert_array_equal(fitted.feature_importances_, [0, *plain.feature_importances_])
    assert neg_loss(fitted, wide, Y) == neg_loss(plain, X, Y, offset=OFFSET)
    assert fitted.n_features_in_ == 5


def test_records_carry_the_offset_column():
    wide = FRAME.assign(o=OFFSET)
    fitted = plain_regressor(offset_column="o").fit(wide, Y)
    assert_array_equal(fitted.predict(wide[:2].to_dict("records")), fitted.predict(wide[:2]))


def test_settings_count_positions_in_the_whole_table():
    wide = np.c_[OFFSET, X[:, :3], X[:, 3] > 0]
    for signs in {1: -1}, [0, -1, 0, 0, 0], [-1, 0, 0, 0]:
        estimator = plain_regressor(offset_column=0, monotone_constraints=signs, interaction_constraints=[[1, 2]])
        estimator._begin_fit(jb.estimators.base.Rows(wide, Y))
        assert list(estimator._config().monotone_constraints) == [-1, 0, 0, 0]
        assert [list(members) for members in estimator._config().interaction_constraints] == [[0, 1]]
    fitted = plain_regressor(offset_column=0, categorical=[4], n_estimators=0).fit(wide, Y)
    assert [column.kind for column in fitted.model_.columns] == ["number"] * 3 + ["category"]


@pytest.mark.parametrize(("wrap", "columns"), [(lambda frame: frame, {"a": "factor"}), (np.asarray, {"a": 4})])
def test_extra_columns_follow_their_rows(wrap, columns):
    estimator = plain_regressor(loss=scaled, extra_columns=columns)
    wide, folds = wrap(FRAME.assign(factor=A)), KFold(3, shuffle=True, random_state=0)
    assert_allclose(cross_val_predict(estimator, wide, 3 * A, cv=folds), 3, atol=1e-4)
    assert neg_loss(estimator.fit(wide, 3 * A), wide, 4 * A) == pytest.approx(-np.mean(A**2), 1e-4)


def test_the_other_estimators_take_an_offset_column():
    wide = FRAME.assign(o=OFFSET)
    classifier = plain_classifier(offset_column="o", n_estimators=0, intercept=0).fit(wide, Y > 0)
    assert_array_equal(classifier.decision_function(wide[wide.columns[::-1]]), OFFSET)
    assert classifier.score(wide, OFFSET > 0) == 1
    assert classifier.feature_names_in_.tolist() == list("abcdo")
    distribution = jb.JaxBoostDistributionRegressor(offset_column="o", n_estimators=0, max_depth=3, cv=KFold(2))
    with pytest.warns(match="none of the extra columns") as caught:
        distribution.fit(wide, Y + OFFSET, extra={"spare": A})
    assert len(caught) == 1
    assert_allclose(distribution.predict(wide), Y.mean() + OFFSET, atol=1e-4)


def test_mistakes_are_named():
    wide = FRAME.assign(o=OFFSET)
    fitted = plain_regressor(offset_column="o", n_estimators=0).fit(wide, Y)
    for call, message in [
        (lambda: fitted.predict(FRAME), "missing 'o', which offset_column names"),
        (lambda: fitted.predict(wide, offset=OFFSET), "offset= cannot be given too"),
        (lambda: fitted.predict(wide.assign(o="high")), "'o' .* must hold numbers"),
        (lambda: fitted.predict(wide.assign(o=np.nan)), "row 0"),
        (lambda: plain_regressor(offset_column="p").fit(wide, Y), "offset_column names 'p'"),
        (lambda: plain_regressor(offset_column="o", categorical="o").fit(wide, Y), "no feature"),
        (lambda: plain_regressor(extra_columns=[3]).fit(X, Y), "pass a dict"),
        (lambda: plain_regressor(extra_columns=["o"]).fit(wide, Y, extra={"o": A}), "Give it once"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_columns_that_nothing_reads_get_one_warning():
    def optional(raw, y, a, cap=np.inf):
        return scaled(raw, y, a) + 0 * (cap > 0)

    none = jb.Config(n_estimators=0)
    for call, message in [
        (lambda: jb.fit(squared, jb.dataset(X, Y, extra={"a": A}), none), r"extra columns \['a'\]"),
        (lambda: jb.fit(squared, jb.dataset(X, Y, groups=A), none), "groups has no effect"),
        (lambda: jb.fit(optional, jb.dataset(X, Y, extra={"a": A, "cpa": A}), none), r"\['cpa'\].*\['cap'\]"),
        (lambda: plain_regressor(n_estimators=0).fit(X, Y, groups=A), "groups has no effect"),
        (lambda: plain_regressor(n_estimators=0, extra_columns="e").fit(FRAME.assign(e=A), Y), r"\['e'\]"),
    ]:
        with pytest.warns(match=message) as caught:
            call()
        assert [warning.filename for warning in caught] == [__file__]
    jb.fit(scaled, jb.dataset(X, Y, extra={"a": A, "spare": A}), none)

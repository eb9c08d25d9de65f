import numpy as np
import pytest
import sklearn
from sklearn.metrics import ndcg_score
from sklearn.model_selection import GroupKFold, cross_val_score

from tests.common import assert_never_rises, plain_ranker, table

X, Y = table(rows=240)
GRADE, QUERY = np.digitize(Y, [0, 1, 2]), np.array([f"q{row % 24}" for row in range(240)])
FOLDS = GroupKFold(3)


def test_queries_reach_the_fit_the_splitter_and_the_score():
    with sklearn.config_context(enable_metadata_routing=True):
        scores = cross_val_score(plain_ranker(), X, GRADE, cv=FOLDS, params={"groups": QUERY})
    assert scores.min() > 0.9


@pytest.mark.parametrize(("k", "rounds"), [(None, 0), (3, 1), (3, 30)])
def test_the_score_is_ndcg_and_ties_share_their_places(k, rounds):
    rows, _ = next(FOLDS.split(X, groups=QUERY))
    fitted = plain_ranker(loss_params={"k": k}, n_estimators=rounds).fit(X[rows], GRADE[rows], groups=QUERY[rows])
    assert_never_rises(fitted.model_)
    expected = ndcg_score(2 ** GRADE.reshape(10, 24).T - 1, fitted.predict(X).reshape(10, 24).T, k=k)
    assert fitted.score(X, GRADE, groups=QUERY) == pytest.approx(expected)


def test_queries_are_required():
    with pytest.raises(ValueError, match="needs groups="):
        plain_ranker().fit(X, GRADE)
    with pytest.raises(ValueError, match="needs groups_val="):
        plain_ranker().fit(X, GRADE, groups=QUERY, X_val=X, y_val=GRADE)
    with pytest.raises(ValueError, match="one id for each"):
        plain_ranker().fit(X, GRADE, groups=[10] * 24)


def test_a_bare_function_sees_one_query():
    with pytest.raises(TypeError, match="over a group sees padding"):
        plain_ranker(loss=lambda raw, y: (raw - y).var()).fit(X, GRADE, groups=QUERY)

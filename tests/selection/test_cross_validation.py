import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import TimeSeriesSplit

import jaxboost as jb
from jaxboost.selection.folds import folds_of
from tests.common import squared, table

X, y = table()


def test_each_fold_is_a_fit_of_its_own_rows():
    offset = X[:, 0].astype(float)
    data = jb.dataset(X, y, offset=offset)
    config = jb.Config(n_estimators=8)
    folds = list(TimeSeriesSplit(3).split(X))
    result = jb.cv(squared, data, config, folds=folds, metrics="mae")
    errors = []
    for train, held_out in folds:
        model = jb.fit(squared, jb.dataset(X[train], y[train], offset=offset[train], like=data), config)
        assert_allclose(result.oof[held_out], model.predict(X[held_out], offset=offset[held_out]), atol=1e-4)
        errors.append(abs(result.oof - y)[held_out].mean())
    assert np.isnan(result.oof[folds[0][0]]).all()
    assert_allclose(result.history["valid_mae"][-1], np.mean(errors), rtol=1e-5)
    assert result.best_round == result.history["valid_mae"].argmin()


def test_early_stopping_ends_all_folds_at_the_best_mean():
    data = jb.dataset(X, y)
    result = jb.cv(squared, data, jb.Config(n_estimators=500, learning_rate=0.8, early_stopping_rounds=3))
    assert result.best_round == result.history["valid"].argmin() == len(result.history["valid"]) - 4
    for model, (_, held_out) in zip(result.models, folds_of(data, 5, 0), strict=True):
        assert model.n_rounds == result.best_round
        assert_allclose(result.oof[held_out], model.predict(X[held_out]), atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_folds_are_stratified_and_keep_groups_whole(seed):
    rng = np.random.default_rng(seed)
    label = rng.choice(4, 200, p=[0.02, 0.08, 0.3, 0.6])
    folds = folds_of(jb.dataset(X, label), 5, seed)
    assert_array_equal(np.sort(np.concatenate([fold.held_out for fold in folds])), np.arange(200))
    assert np.ptp([np.bincount(label[fold.held_out], minlength=4) for fold in folds], 0).max() <= 1
    group = rng.integers(30, size=200)
    for train, held_out in folds_of(jb.dataset(X, y, groups=group), 5, seed):
        assert len(train) + len(held_out) == 200
        assert not set(group[train]) & set(group[held_out])


@pytest.mark.parametrize(
    ("folds", "message"),
    [
        (1, "from 2 folds"),
        (201, "the 200 rows"),
        ([([0, 1], [1])], "both trains on row 1"),
        ([([0], [200])], "from 0 to 199"),
        (iter([]), "no folds"),
    ],
)
def test_bad_folds_are_named(folds, message):
    with pytest.raises(ValueError, match=message):
        jb.cv(squared, jb.dataset(X, y), folds=folds)


def test_automatic_rounds_are_refused():
    with pytest.raises(ValueError, match="best_params"):
        jb.cv(squared, jb.dataset(X, y), dataclasses.replace(jb.Config(), n_estimators="auto"))

"""Heavy rows beside light ones."""

import jax
import numpy as np
import pytest
import xgboost

import jaxboost as jb
from jaxboost.boosting.weight_clipping import clipping_factors
from jaxboost.data.hosts import ALONE
from tests.common import log_loss, squared, table


def test_ordinary_weights_are_left_alone():
    for weight in np.random.default_rng(0).lognormal(size=256), np.r_[3.0, 1.0, np.zeros(254)]:
        assert clipping_factors(weight, 1, ALONE) is None


def test_the_cap_is_about_the_highest_that_leaves_a_quarter_of_the_rows_whether_traced_or_not():
    weight = np.r_[1e12, 1e6, 150, np.ones(200), np.zeros(53)].astype(np.float32)

    def effective_rows(cap):
        clipped = np.minimum(weight, cap).astype(float)
        return clipped.sum() ** 2 / (clipped**2).sum()

    factors = clipping_factors(weight, 1, ALONE)
    cap = (factors * weight).max()
    np.testing.assert_allclose(factors * weight, np.minimum(weight, cap), rtol=1e-6)
    assert effective_rows(cap) >= 203 / 4 > effective_rows(2.001 * cap)
    np.testing.assert_allclose(jax.jit(lambda weight: clipping_factors(weight, 1, ALONE))(weight), factors, rtol=1e-6)


@pytest.mark.parametrize("heavy", [17, 100])
@pytest.mark.parametrize(("loss", "objective"), [(squared, "reg:squarederror"), (log_loss, "binary:logistic")])
def test_the_light_rows_are_fitted_as_well_as_by_xgboost(loss, objective, heavy):
    X, y = table(rows=4000)
    y = y if loss is squared else 1.0 * (y > 0)
    weight = np.where(np.arange(4000) < heavy, 1e6, 1)
    ours = jb.fit(loss, jb.dataset(X, y, weight=weight)).predict_raw(X)
    booster = xgboost.train({"objective": objective, "eta": 0.1}, xgboost.DMatrix(X, y, weight=weight), 100)
    theirs = booster.predict(xgboost.DMatrix(X), output_margin=True)
    assert loss(ours, y)[heavy:].mean() < loss(theirs, y)[heavy:].mean()
    assert loss(ours, y)[:heavy].mean() < 0.01 * loss(np.zeros_like(y), y).mean()

"""Several targets with gaps, and the messages for a loss that does not fit the shapes of its scores or targets."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from tests.common import ONE_STEP, table

X, Y = table()
SIDE = X[:, :1] > 0
BOTH = np.column_stack([Y, np.exp(X[:, 1])])
GAPS = np.where(np.random.default_rng(0).random(BOTH.shape) < [0.2, 0.7], np.nan, BOTH)
MEANS = [np.nanmean(GAPS[SIDE[:, 0] == side], 0) for side in (False, True)]
CONFIG = jb.Config(**ONE_STEP, method="newton")


def masked(raw, y, observed):
    return jnp.sum((raw - y) ** 2 / 2, where=observed)


@pytest.mark.parametrize("loss", [jb.losses.multi_target(2), jb.Loss(masked, n_outputs=2)])
def test_each_output_is_fitted_on_the_rows_that_have_its_target(loss):
    model = jb.fit(loss, jb.dataset(SIDE, GAPS), CONFIG)
    np.testing.assert_allclose(model.predict([[False], [True]]), MEANS, rtol=1e-5)
    assert model.history["train"][-1] == pytest.approx(np.nansum((model.predict(SIDE) - GAPS) ** 2) / 400, rel=1e-5)


def test_traced_targets_may_have_gaps_too():
    data = jb.dataset(SIDE, BOTH)
    model = jax.jit(lambda y: jb.fit(jb.losses.multi_target(2), dataclasses.replace(data, y=y), CONFIG))(GAPS)
    np.testing.assert_allclose(model.predict([[False], [True]]), MEANS, rtol=1e-5)


def test_a_gap_is_an_error_where_nothing_can_leave_it_out():
    with pytest.raises(ValueError, match=r"where=observed.*row 0 is"):
        jb.fit(jb.Loss(lambda raw, y: jnp.sum((raw - y) ** 2), n_outputs=2), jb.dataset(X, GAPS))
    with pytest.raises(ValueError, match="y must be finite"):
        jb.dataset(X, GAPS[:, :1])
    with pytest.raises(ValueError, match="Column 1 of y is missing in every"):
        jb.fit(jb.losses.multi_target(2), jb.dataset(X, GAPS * [1, np.nan]))


def unpacks(raw, y):
    mean, log_scale, _ = raw
    return log_scale + (y - mean) ** 2


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        (lambda raw, y: raw[1] + (raw[0] - y) ** 2, Y, r"write Loss\(fn, n_outputs=2\)"),
        (unpacks, Y, r"write Loss\(fn, n_outputs=3\)"),
        (jb.Loss(unpacks, n_outputs=2), Y, r"write Loss\(fn, n_outputs=3\)"),
        (lambda raw, y: -jax.nn.log_softmax(raw)[y], np.arange(200) % 5, r"Loss\(fn, n_outputs=2\), or more"),
        (lambda raw, y: (raw @ y) ** 2, X, r"write Loss\(fn, n_outputs=4\)"),
        (jb.Loss(lambda raw, y: raw[2] + (raw[0] - y) ** 2, n_outputs=2), Y, "entry 2 of raw, which has 2"),
        (lambda raw, y: (raw - y[2]) ** 2, BOTH, "entry 2 of y, which has 2"),
        (lambda raw, y: y[1] * (raw - y[0]) ** 2, Y, r"a y of shape \(rows, 2\)"),
        (lambda raw, y, where: jnp.sum(raw - y, where=where), Y, "over='dataset'"),
    ],
)
def test_a_mistake_in_shapes_is_told_what_to_write(loss, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.fit(loss, jb.dataset(X, y))

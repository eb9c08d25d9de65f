"""The built-ins of several outputs."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

import jaxboost as jb
from jaxboost import losses
from jaxboost.losses.links import apply_link
from tests.common import assert_never_rises, table
from tests.losses.test_scalar import derivatives, values

RNG = np.random.default_rng(0)
RAW, TARGETS = RNG.normal(size=(2, 30, 3)) * 2
CLASS, LABELS, LEVELS = np.arange(30.0) % 3, 1.0 * (TARGETS > 0), [0.05, 0.5, 0.95]


def ordinal(y, raw):
    above = 1 - special.softmax(raw, 1).cumsum(1)
    return sum(metrics.log_loss(y > k, above[:, k]) for k in (0, 1))


def pinball(y, raw):
    return sum(metrics.mean_pinball_loss(y, raw[:, k], alpha=level) for k, level in enumerate(LEVELS))


CASES = {
    "softmax": (losses.softmax(3), CLASS, lambda y, raw: metrics.log_loss(y, special.softmax(raw, 1))),
    "ordinal": (losses.ordinal(3), CLASS, ordinal),
    "labels": (losses.multi_label(3), LABELS, lambda y, raw: -stats.bernoulli.logpmf(y, special.expit(raw)).sum() / 30),
    "squared": (losses.multi_target(3), TARGETS, lambda y, raw: 1.5 * metrics.mean_squared_error(y, raw)),
    "huber": (losses.multi_target(3, losses.huber(2)), TARGETS, lambda y, raw: special.huber(2, y - raw).sum() / 30),
    "quantiles": (losses.quantiles(LEVELS), TARGETS[:, 0], pinball),
}


@pytest.mark.parametrize("name", CASES)
def test_values_match_an_oracle_and_derivatives_are_finite_at_extremes(name):
    loss, y, oracle = CASES[name]
    assert values(loss, RAW, y).mean() == pytest.approx(oracle(y, RAW), rel=1e-5)
    far = RAW * np.repeat([0, 30, 1e6], 10)[:, None]
    assert all(np.isfinite(part).all() for part in (values(loss, far, y), *derivatives(loss, far, y)))


def test_each_target_keeps_the_link_domain_curvature_and_columns_of_its_loss():
    one = jb.Loss(
        lambda raw, y, a: a * (raw - y) ** 2,
        inverse_link=lambda raw: jnp.stack([raw, -raw]).max(),
        curvature=lambda raw, y, a: 2 * a,
        domain=jb.Domain(lambda y: y > 0, "y > 0"),
    )
    loss = losses.multi_target(3, one)
    np.testing.assert_allclose(values(loss, RAW, TARGETS, a=CLASS), CLASS * ((RAW - TARGETS) ** 2).sum(1), 1e-5)
    np.testing.assert_allclose(apply_link(loss.inverse_link, RAW), abs(RAW))
    np.testing.assert_array_equal(loss.curvature(RAW[0], TARGETS[0], a=2.0), [4, 4, 4])
    np.testing.assert_array_equal(loss.domain.holds(TARGETS[0]), TARGETS[0] > 0)


@pytest.mark.parametrize("given", ["poisson", losses.poisson, losses.poisson()])
def test_a_target_takes_a_built_in_by_name_by_function_or_made(given):
    loss = losses.multi_target(3, given)
    assert (loss.inverse_link, loss.domain.description) == ("exp", "y >= 0")
    np.testing.assert_allclose(values(loss, RAW, LABELS), special.kl_div(LABELS, np.exp(RAW)).sum(1), 1e-5)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ("softmax", TypeError, r"softmax\(n_classes\)"),
        (losses.quantiles, TypeError, r"quantiles\(levels\)"),
        ("normal_nll", ValueError, "one score for one row"),
        ("mae", ValueError, "Did you mean 'absolute'"),
    ],
)
def test_a_target_knows_every_built_in_even_those_that_it_refuses(given, error, message):
    with pytest.raises(error, match=message):
        losses.multi_target(3, given)


def test_a_class_is_a_whole_number_in_range():
    assert losses.softmax(3).domain.holds(np.array([0, 2, -1, 3, 0.5])).tolist() == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (losses.softmax(3), LABELS),
        (losses.quantiles(LEVELS), TARGETS),
        (losses.multi_target(3), CLASS),
        (losses.multi_label(2), LABELS),
    ],
)
def test_a_target_of_the_wrong_shape_is_not_broadcast(loss, y):
    with pytest.raises(ValueError, match="needs a target of shape"):
        jb.fit(loss, jb.dataset(RAW, y))


@pytest.mark.parametrize("loss", [losses.softmax(3), losses.ordinal(3)])
def test_classes_start_at_their_shares_and_are_learned(loss):
    X, _ = table(rows=100)
    y = np.repeat([0, 1, 2], [70, 20, 10])[np.argsort(np.argsort(X[:, 0]))]
    model = jb.fit(loss, jb.dataset(X, y))
    np.testing.assert_allclose(model.predict(X[:1], n_rounds=0), [[0.7, 0.2, 0.1]], atol=1e-4)
    np.testing.assert_array_equal(model.predict(X).argmax(1), y)
    assert_never_rises(model)


def test_quantiles_start_at_those_of_the_target_and_never_cross():
    loss, (X, _), (few, y) = losses.quantiles(LEVELS), table(rows=101), table(rows=40)
    start = jb.fit(loss, jb.dataset(X, np.arange(1, 102)), jb.Config(n_estimators=1)).intercept
    np.testing.assert_allclose(start, [6, 51, 96], rtol=1e-5)
    model = jb.fit(loss, jb.dataset(few, y))
    assert (np.diff(model.predict(table(1, 1000)[0])) >= 0).all()
    assert model.history["train"][-1] < model.history["train"][0] / 2

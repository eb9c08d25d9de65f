"""The built-ins of one score, against other libraries."""

import functools

import jax
import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

import jaxboost as jb
from jaxboost import losses
from jaxboost.losses.links import apply_link

RNG = np.random.default_rng(0)
RAW, REAL = RNG.normal(size=(2, 40)) * 2
COUNT, AMOUNT, LABEL = RNG.poisson(2, 40) * 1.0, RNG.gamma(2, size=40), RNG.integers(2, size=40) * 1.0


def each(metric, scale=1, **named):
    return lambda y, p: [scale * metric([a], [b], **named) for a, b in zip(y, p, strict=True)]


def negative_binomial(y, mean):
    return stats.nbinom.logpmf(y, 2, 2 / (2 + y)) - stats.nbinom.logpmf(y, 2, 2 / (2 + mean))


def focal(y, p):
    return np.where(y, -0.25 * (1 - p) ** 1.5 * np.log(p), -0.75 * p**1.5 * np.log(1 - p))


# Each oracle takes the targets and the predictions, so it checks the link too.
CASES = {
    "squared": (losses.squared(), REAL, each(metrics.mean_squared_error, 0.5)),
    "absolute": (losses.absolute(), REAL, each(metrics.mean_absolute_error)),
    "huber": (losses.huber(1.5), REAL, lambda y, p: special.huber(1.5, p - y)),
    "pseudo_huber": (losses.pseudo_huber(1.5), REAL, lambda y, p: special.pseudo_huber(1.5, p - y)),
    "log_cosh": (losses.log_cosh(), REAL, lambda y, p: np.log(np.cosh(p - y))),
    "quantile": (losses.quantile(0.8), REAL, each(metrics.mean_pinball_loss, alpha=0.8)),
    "expectile": (losses.expectile(0.8), REAL, lambda y, p: abs(0.8 - (y < p)) * (y - p) ** 2),
    "mape": (losses.mape(), REAL, each(metrics.mean_absolute_percentage_error)),
    "squared_log_error": (losses.squared_log_error(), COUNT, each(metrics.mean_squared_log_error, 0.5)),
    "poisson": (losses.poisson(), COUNT, each(metrics.mean_poisson_deviance, 0.5)),
    "gamma": (losses.gamma(), AMOUNT, each(metrics.mean_gamma_deviance, 0.5)),
    "tweedie": (losses.tweedie(1.3), COUNT, each(metrics.mean_tweedie_deviance, 0.5, power=1.3)),
    "negative_binomial": (losses.negative_binomial(0.5), COUNT, negative_binomial),
    "logistic": (losses.logistic(), LABEL, lambda y, p: -stats.bernoulli.logpmf(y, p)),
    "focal": (losses.focal(1.5, 0.25), LABEL, focal),
    "hinge": (losses.hinge(), LABEL, lambda y, p: np.clip(np.where(y, 1 - p, 1 + p), 0, None)),
}
TIMES = {
    "normal": lambda scale, time: stats.lognorm(scale, scale=time),
    "logistic": lambda scale, time: stats.fisk(1 / scale, scale=time),
    "extreme": lambda scale, time: stats.weibull_min(1 / scale, scale=time),
}


def values(loss, raw, y, **columns):
    return jax.jit(jax.vmap(functools.partial(loss.fn, **loss.params)))(raw, y, **columns)


def derivatives(loss, raw, y, **columns):
    return jax.jit(lambda raw, y, columns: jb.derivatives(loss, raw, y, **columns))(raw, y, columns)


@pytest.mark.parametrize("name", CASES)
def test_values_match_an_oracle(name):
    loss, y, oracle = CASES[name]
    np.testing.assert_allclose(values(loss, RAW, y), oracle(y, apply_link(loss.inverse_link, RAW)), 2e-5, 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_derivatives_are_finite_at_extremes_and_at_a_perfect_fit(name):
    loss, y, _ = CASES[name]
    far = 60 if loss.inverse_link == "exp" else 1e9
    raw = np.r_[np.repeat([-far, -20, 0, 20, far], 6), y[30:]]
    assert np.isfinite([values(loss, raw, y), *derivatives(loss, raw, y)]).all()


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("mape", -1, 0),
        ("squared_log_error", -0.5, -1),
        ("poisson", 0, -1),
        ("tweedie", 0, -1),
        ("negative_binomial", 0, -1),
        ("gamma", 1e-9, 0),
        ("logistic", 0.5, 2),
        ("focal", 1, 0.5),
        ("hinge", 0, -1),
    ],
)
def test_domains(name, good, bad):
    assert CASES[name][0].domain.holds(np.array([good, bad])).tolist() == [True, False]


@pytest.mark.parametrize("distribution", TIMES)
def test_failure_times_match_scipy_under_each_kind_of_censoring(distribution):
    loss, raw, kind = losses.aft(distribution, 1.3), RAW / 2, np.arange(40) % 4
    time = TIMES[distribution](1.3, np.exp(raw))
    expected = np.where(LABEL, time.logpdf(AMOUNT), time.logsf(AMOUNT))
    np.testing.assert_allclose(values(loss, raw, AMOUNT, event=LABEL), -expected, 1e-4, 1e-5)
    low, high = np.where(kind == 1, 0, AMOUNT), np.choose(kind, [AMOUNT, AMOUNT, np.inf, 2 * AMOUNT])
    expected = np.log(np.where(kind == 0, time.pdf(AMOUNT), time.sf(low) - time.sf(high)))
    np.testing.assert_allclose(values(loss, raw, low, upper=high), -expected, 1e-4, 1e-5)
    far = np.repeat([-40.0, -15, 0, 15, 40], 8)
    assert np.isfinite([values(loss, far, low, upper=high), *derivatives(loss, far, low, upper=high)]).all()

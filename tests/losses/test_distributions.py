import jax
import numpy as np
import pytest
from scipy import special, stats

from jaxboost.losses import as_loss, distributions

exp, expit = np.exp, special.expit
COUNTS, POSITIVE, REAL = [0, 0, 1, 3, 20], [0.01, 0.5, 1, 3, 20], [-5, -0.5, 0, 3, 20]
LOG_DENSITIES = {
    "normal": (REAL, lambda y, a, b: stats.norm.logpdf(y, a, exp(b))),
    "log_normal": (POSITIVE, lambda y, a, b: stats.norm.logpdf(np.log(y), a, exp(b)) - np.log(y)),
    "student_t": (REAL, lambda y, a, b, c: stats.t.logpdf(y, 1 + exp(c), a, exp(b))),
    "laplace": (REAL, lambda y, a, b: stats.laplace.logpdf(y, a, exp(b))),
    "gamma": (POSITIVE, lambda y, a, b: stats.gamma.logpdf(y, exp(b), scale=exp(a) / exp(b))),
    "beta": ([1e-3, 0.2, 0.5, 0.7, 0.99], lambda y, a, b: stats.beta.logpdf(y, expit(a) * exp(b), expit(-a) * exp(b))),
    "negative_binomial": (COUNTS, lambda y, a, b: stats.nbinom.logpmf(y, exp(b), exp(b) / (exp(a) + exp(b)))),
    "zero_inflated_poisson": (
        COUNTS,
        lambda y, a, b: np.log(expit(b) * (y == 0) + expit(-b) * stats.poisson.pmf(y, exp(a))),
    ),
    "weibull": (POSITIVE, lambda y, a, b: stats.weibull_min.logpdf(y, exp(b), scale=exp(a))),
}


def values(loss, raw, y, **named):
    return np.asarray(jax.jit(jax.vmap(loss.fn))(np.asarray(raw, float), np.asarray(y, float), **named))


@pytest.mark.parametrize("family", LOG_DENSITIES)
def test_values_are_those_of_scipy(family):
    loss, (targets, log_density) = as_loss(f"{family}_nll"), LOG_DENSITIES[family]
    y = np.tile(targets, 20)
    raw = np.random.default_rng(0).uniform(-2, 2 if family == "weibull" else 4, (len(y), loss.n_outputs))
    np.testing.assert_allclose(values(loss, raw, y), -log_density(y, *raw.T), rtol=3e-5, atol=3e-5)
    assert loss.inverse_link == "identity"


@pytest.mark.parametrize(
    ("family", "first", "y"),
    [("student_t", [0, 0], 1.5), ("gamma", [0], 1.0078125), ("beta", [0], 0.5078125), ("negative_binomial", [1], 4)],
)
def test_large_shapes_keep_their_precision_in_float32(family, first, y):
    raw = np.array([[*first, log_shape] for log_shape in (2.4, 2.6, 6, 9)])
    expected = -LOG_DENSITIES[family][1](y, *raw.T)
    np.testing.assert_allclose(values(as_loss(f"{family}_nll"), raw, [y] * 4), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("loss", "first", "limit"),
    [
        (distributions.student_t_nll(), [0, 0], stats.norm.logpdf(2)),
        (distributions.negative_binomial_nll(), [0], stats.poisson.logpmf(2, 1)),
    ],
)
def test_a_shape_reaches_its_limit_at_the_cap_and_is_pushed_back_from_beyond(loss, first, limit):
    raw = [[*first, distributions.MAX_LOG_SHAPE + excess] for excess in (0, 1, 100)]
    np.testing.assert_allclose(values(loss, raw, [2] * 3), np.array([0, 1, 100**2]) - limit, rtol=1e-4)


def test_a_censored_time_counts_its_survival():
    y, event = np.array(POSITIVE), np.array([0, 1, 0, 1, 0])
    frozen = stats.weibull_min(exp(0.3), scale=exp(1))
    found = values(distributions.weibull_nll(), [[1, 0.3]] * 5, y, event=event)
    np.testing.assert_allclose(found, -np.where(event, frozen.logpdf(y), frozen.logsf(y)), rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "bad"),
    [
        ("log_normal", [0, -1]),
        ("gamma", [0, -1]),
        ("beta", [0, 1]),
        ("negative_binomial", [-1, 0.5]),
        ("zero_inflated_poisson", [-1, 0.5]),
        ("weibull", [0, -1]),
    ],
)
def test_targets_outside_the_support_are_not_in_the_domain(family, bad):
    holds = as_loss(f"{family}_nll").domain.holds
    assert holds(np.array(LOG_DENSITIES[family][0], float)).all()
    assert not holds(np.array(bad, float)).any()

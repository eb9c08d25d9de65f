import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from sklearn.base import clone
from sklearn.model_selection import KFold, TimeSeriesSplit

import jaxboost as jb
from jaxboost.estimators.distribution import FAMILIES, JaxBoostDistributionRegressor
from jaxboost.losses import as_loss


def regressor(**settings):
    """One depth for all parameters, so that a family compiles one program."""
    return JaxBoostDistributionRegressor(**{"max_depth": 3, **settings})


def sample(family, seed, rows=250):
    """Features, targets, and their true distribution, whose first two scores depend on a feature each."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 4)).astype(np.float32)
    truth = FAMILIES[family](1 + np.sign(X[:, 0], dtype=float), 0.7 * np.sign(X[:, 1], dtype=float))
    return X, truth.rvs(random_state=rng), truth


@pytest.fixture(scope="module")
def fitted():
    return regressor().fit(*sample("normal", 0)[:2])


def test_intervals_cover_new_rows_and_follow_the_noise(fitted):
    X, y, truth = sample("normal", 1, rows=5000)
    predicted = fitted.predict_distribution(X)
    low, high = predicted.interval(0.9)
    assert 0.86 < np.mean((low < y) & (y < high)) < 0.94
    assert predicted.std()[X[:, 1] > 0].mean() > 2 * predicted.std()[X[:, 1] < 0].mean()
    assert fitted.log_likelihood(X, y) == pytest.approx(predicted.logpdf(y).mean())
    assert fitted.log_likelihood(X, y) > truth.logpdf(y).mean() - 0.15
    np.testing.assert_array_equal(fitted.predict(X), predicted.mean())
    assert fitted.score(X, y) == pytest.approx(1 - np.mean((y - predicted.mean()) ** 2) / y.var())


def test_pure_noise_keeps_its_scale():
    X, y = sample("normal", 0)[0], np.random.default_rng(5).normal(size=250)
    assert regressor().fit(X, y).predict_distribution(X).std().mean() == pytest.approx(y.std(), rel=0.1)


def test_the_model_is_repeatable_and_survives_pickle_and_save(fitted, tmp_path):
    X, y, _ = sample("normal", 0)
    scores = fitted.model_.predict(X)
    jb.save(fitted.model_, tmp_path / "model")
    for model in clone(fitted).fit(X, y).model_, pickle.loads(pickle.dumps(fitted)).model_, jb.load(tmp_path / "model"):
        np.testing.assert_array_equal(model.predict(X), scores)
    np.testing.assert_allclose(jb.shap_values(fitted.model_, X).sum(-1), scores, atol=1e-4)


def test_rows_of_weight_zero_have_no_effect():
    X, y, _ = sample("normal", 0)
    weighted = regressor().fit(X, np.append(y[:200], np.full(50, 1e6)), np.arange(250) < 200)
    np.testing.assert_allclose(weighted.model_.predict(X), regressor().fit(X[:200], y[:200]).model_.predict(X))


def test_without_trees_it_is_the_weighted_maximum_likelihood():
    X, y, _ = sample("normal", 0)
    weight, offset = np.exp(X[:, 0]), 3.0 * X[:, 2].astype(float)
    model = regressor(n_estimators=0, cv=KFold(3)).fit(X, y + offset, weight, offset=offset)
    predicted, mean = model.predict_distribution(X, offset=offset), np.average(y, weights=weight)
    np.testing.assert_allclose(predicted.mean(), mean + offset, atol=1e-5)
    np.testing.assert_allclose(predicted.var(), np.average((y - mean) ** 2, weights=weight), rtol=1e-5)


def test_groups_keep_copies_of_a_row_from_shrinking_the_scale():
    X, y, groups = sample("normal", 0, rows=50)[0], np.random.default_rng(5).normal(size=50), np.arange(250) % 50
    leaky, grouped = (regressor().fit(X[groups], y[groups], groups=ids) for ids in (None, groups))
    assert leaky.predict_distribution(X).std().mean() < 0.6 * y.std() < grouped.predict_distribution(X).std().mean()


@pytest.mark.parametrize("rows", [2, 3, 7])
def test_a_few_rows_give_a_wide_distribution(rows):
    X, y, _ = sample("normal", 0, rows)
    spread = regressor().fit(X, y).predict_distribution(X).std()
    assert np.all((y.std() / 3 < spread) & (spread < 4 * y.std()))


def test_censored_times_do_not_shorten_the_prediction():
    X, time, truth = sample("weibull", 0)
    end = np.random.default_rng(1).exponential(8, len(time))
    model = regressor(distribution="weibull").fit(X, np.minimum(time, end), extra={"event": time < end})
    assert abs(np.mean(np.log(model.predict_distribution(X).median() / truth.median()))) < 0.2


def test_a_log_density_of_ones_own():
    def nll(raw, y, unit):
        z = (y - raw[0]) / (unit * jnp.exp(raw[1]))
        return 2 * jax.nn.softplus(z) - z + raw[1] + jnp.log(unit)

    model = regressor(
        loss=jb.Loss(nll, n_outputs=2),
        loss_params={"unit": 2.0},
        distribution=lambda centre, log_scale: stats.logistic(centre, 2 * np.exp(log_scale)),
    ).fit(*sample("normal", 0)[:2])
    X, y, truth = sample("normal", 1, rows=5000)
    assert model.predict_distribution(X).logpdf(y).mean() > truth.logpdf(y).mean() - 0.15


@pytest.mark.parametrize("family", FAMILIES)
def test_each_frozen_distribution_is_that_of_its_loss(family):
    loss, rng = as_loss(f"{family}_nll"), np.random.default_rng(0)
    scores = rng.uniform(0, 2, (50, loss.n_outputs))
    frozen = FAMILIES[family](*scores.T)
    y = frozen.ppf(rng.uniform(0.05, 0.7, 50))  # further out, float32 cannot tell a beta variate from 1
    log_density = frozen.logpmf if isinstance(frozen.dist, stats.rv_discrete) else frozen.logpdf
    np.testing.assert_allclose(jax.jit(jax.vmap(loss.fn))(scores, y), -log_density(y), atol=1e-3)


def test_the_zero_inflated_poisson_agrees_with_its_own_mass():
    frozen, counts = FAMILIES["zero_inflated_poisson"](1.5, -1.0), np.arange(60)
    mass, levels = frozen.pmf(counts), np.linspace(0.01, 0.99, 50)
    np.testing.assert_allclose(frozen.cdf(counts), mass.cumsum())
    np.testing.assert_allclose(frozen.stats(), (mass @ counts, mass @ counts**2 - (mass @ counts) ** 2))
    np.testing.assert_array_equal(frozen.ppf(levels), np.searchsorted(mass.cumsum(), levels))


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"distribution": "gauss"}, {}, "one of normal, log_normal"),
        ({"distribution": stats.norm}, {}, "needs both"),
        ({"loss": "laplace_nll"}, {}, "needs both"),
        ({"loss": "squared", "distribution": stats.norm}, {}, "n_outputs=K"),
        ({"intercept": 0.0}, {}, "cannot be fixed"),
        ({"cv": TimeSeriesSplit()}, {}, "equally often"),
        ({}, {"offset": np.zeros(3)}, "offset must have shape"),
        ({}, {"groups": np.zeros(3)}, "one id for each"),
        ({}, {"groups": np.zeros(250)}, "1 sample or group"),
        ({}, {"y": np.ones((250, 2))}, "one column"),
        ({}, {"y": np.ones(250)}, "no spread"),
        ({"distribution": "weibull"}, {"y": np.arange(250.0), "extra": {"event": np.ones(250, bool)}}, "Row 0 .*y > 0"),
    ],
)
def test_bad_input_is_explained(settings, arguments, message):
    X, y, _ = sample("normal", 0)
    with pytest.raises(ValueError, match=message):
        regressor(**settings).fit(X, **{"y": y, **arguments})

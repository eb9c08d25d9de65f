"""`Loss(learn=...)`: parameters that are fitted with the trees."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from jax.scipy.special import gammaln

import jaxboost as jb
from tests.common import table

X, Y = table()
DATA = jb.dataset(X, Y)
MANY = np.random.default_rng(0).normal(size=(8000, 4)).astype(np.float32)
SIGNAL = np.sin(2 * MANY[:, 0]) + 0.5 * MANY[:, 1]
CONFIG = jb.Config(n_estimators=120, max_depth=2, learning_rate=0.15)


def normal(raw, y, scale):
    return jnp.log(scale) + ((raw - y) / scale) ** 2 / 2


NORMAL = jb.Loss(normal, {"scale": 1.0}, learn="scale")


def test_an_adaptive_robust_loss_finds_the_scale_and_the_tails():
    def student(raw, y, scale, df):
        return -stats.t.logpdf(y, df, raw, scale)

    y = 100 * (SIGNAL + 0.3 * np.random.default_rng(1).standard_t(3, len(MANY)))
    model = jb.fit(jb.Loss(student, {"scale": 1, "df": 10}, learn=("scale", "df")), jb.dataset(MANY, y), CONFIG)
    assert model.params["scale"] == pytest.approx(30, rel=0.06)
    assert model.params["df"] == pytest.approx(3, rel=0.12)


def test_a_negative_binomial_finds_its_dispersion():
    def negative_binomial(raw, y, dispersion):
        size = 1 / dispersion
        log_odds = raw + jnp.log(dispersion)
        return gammaln(size) - gammaln(y + size) + (y + size) * jax.nn.softplus(log_odds) - y * log_odds

    y = np.random.default_rng(1).negative_binomial(1 / 0.4, 1 / (1 + 0.4 * np.exp(1 + SIGNAL)))
    loss = jb.Loss(negative_binomial, {"dispersion": 5.0}, learn=("dispersion",))
    assert jb.fit(loss, jb.dataset(MANY, y), CONFIG).params["dispersion"] == pytest.approx(0.4, rel=0.08)


def test_ordinal_thresholds_are_found_used_by_the_link_and_saved(tmp_path):
    def chances(raw, cuts):
        return jnp.diff(jax.nn.sigmoid(cuts - raw), prepend=0, append=1)

    def ordinal(raw, y, cuts):
        return -jnp.log(chances(raw, cuts)[y])

    cuts = np.array([-1.5, 0, 0.5, 2.5])
    y = np.digitize(2 * SIGNAL + np.random.default_rng(1).logistic(size=len(MANY)), cuts)
    loss = jb.Loss(ordinal, {"cuts": [0, 1, 2, 3]}, inverse_link=chances, learn=("cuts",))
    model = jb.fit(loss, jb.dataset(MANY, y), CONFIG)
    np.testing.assert_allclose(
        np.diff(model.params["cuts"]), np.diff(cuts), rtol=0.08
    )  # their level is the intercept's
    np.testing.assert_allclose(model.predict(MANY).mean(0), np.bincount(y) / len(y), atol=0.01)
    jb.save(model, tmp_path / "model")
    np.testing.assert_array_equal(jb.load(tmp_path / "model", inverse_link=chances).predict(MANY), model.predict(MANY))


@pytest.mark.parametrize("first", [1e-4, 1e4])
def test_the_first_guess_and_rows_without_weight_do_not_matter(first):
    weight = np.arange(200) % 3
    data = jb.dataset(np.zeros_like(X), np.where(weight > 0, Y, np.nan), weight=weight)
    model = jb.fit(dataclasses.replace(NORMAL, params={"scale": first}), data, jb.Config(n_estimators=0))
    assert model.params["scale"] == pytest.approx(np.repeat(Y, weight).std(), rel=2e-3)


def test_the_model_has_the_parameters_of_its_best_round_and_so_has_the_validation_loss():
    X_valid, y_valid = table(1)
    config = jb.Config(learning_rate=0.3, early_stopping_rounds=8)
    model = jb.fit(NORMAL, DATA, config, valid=jb.dataset(X_valid, y_valid, like=DATA))
    assert 0 < model.n_rounds == model.history["valid"].argmin() < 50
    wanted = normal(model.predict(X_valid), y_valid, model.params["scale"]).mean()
    assert model.history["valid"][model.n_rounds] == pytest.approx(float(wanted), rel=1e-5)


def test_they_continue_through_init_model():
    def fit(rounds, earlier=None):
        return jb.fit(NORMAL, DATA, jb.Config(n_estimators=rounds), init_model=earlier)

    whole = fit(30)
    continued = fit(18, fit(12))
    assert continued.params["scale"] == pytest.approx(whole.params["scale"], rel=1e-5)
    np.testing.assert_allclose(continued.predict(X), whole.predict(X), atol=1e-5)


def test_under_jit_they_are_the_same_and_have_derivatives():
    def scale_for(factor):
        config = jb.Config(n_estimators=8, max_depth=2, method="newton")
        return jb.fit(NORMAL, dataclasses.replace(DATA, y=factor * Y), config).params["scale"]

    scale, slope = map(float, jax.jit(jax.value_and_grad(scale_for))(1.0))
    assert scale == pytest.approx(scale_for(1.0), rel=1e-5)
    assert slope == pytest.approx(scale, rel=0.02)  # the scale is proportional to that of the targets


def test_a_loss_without_a_minimum_in_them_is_an_error():
    deviance = dataclasses.replace(jb.losses.negative_binomial(), learn="dispersion")
    with pytest.raises(ValueError, match="no minimum in the parameters"):
        jb.fit(deviance, dataclasses.replace(DATA, y=np.round(abs(Y))))
    with pytest.raises(ValueError, match=r"params=\{'scale': ...\}"):
        jb.fit(jb.Loss(normal, learn="scale"), DATA)


def test_a_link_gets_fixed_parameters_and_columns():
    def line(raw, t, unit):
        return raw[0] + raw[1] * t / unit

    t = np.random.default_rng(1).normal(size=200)
    y = 3 * (X[:, 0] > 0) - 2 * t * (X[:, 1] > 0)
    loss = jb.Loss(lambda raw, y, t, unit: (line(raw, t, unit) - y) ** 2, {"unit": 2.0}, n_outputs=2, inverse_link=line)
    model = jb.fit(loss, jb.dataset(X, y, extra={"t": t}), jb.Config(learning_rate=0.5))
    assert model.params == {"unit": 2.0}
    np.testing.assert_allclose(model.predict(X, extra={"t": t}), y, atol=0.05)

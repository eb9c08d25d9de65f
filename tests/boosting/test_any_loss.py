"""`method="auto"` on losses that plain Newton steps cannot train."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize_scalar

import jaxboost as jb
from tests.common import CONVERGED, ONE_STEP, absolute, assert_never_rises, by_group, log_loss, squared, table

HALVES = [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("loss", "y", "weight", "intercept"),
    [
        (squared, [1000, 1002, 1010], None, 1004),
        (absolute, [1000, 1002, 1010], None, 1002),
        (lambda f, y: jnp.exp(f) - y * f, [1000, 1002, 1010], None, np.log(1004)),
        (log_loss, [0, 0, 0, 1], None, -np.log(3)),
        (squared, [0, 10], [3, 1], 2.5),
        (absolute, [0, 10], [3, 1], 0),
    ],
)
def test_the_intercept_minimises_the_loss(loss, y, weight, intercept):
    scores, model = by_group(loss, np.zeros(len(y)), y, weight=weight)
    assert model.intercept == pytest.approx(intercept, rel=2e-6, abs=1e-6)
    assert scores[0] == pytest.approx(intercept, rel=1e-5, abs=1e-5)
    values = [loss(intercept, float(target)) for target in y]
    assert model.history["train"][0] == pytest.approx(np.average(values, weights=weight), rel=1e-5)


@pytest.mark.parametrize("scale", [1, 1e6, 1e-6])
def test_one_step_finds_the_medians(scale):
    scores, model = by_group(absolute, HALVES, scale * np.array([1, 2, 9, 100, 200, 900]), ONE_STEP)
    np.testing.assert_allclose(scores / scale, [2, 200], rtol=1e-5)
    assert model.method == "secant"


def test_relative_error_converges():
    scores, _ = by_group(lambda f, y: abs(f - y) / y, HALVES, [1, 2, 10, 100, 200, 1000], CONVERGED)
    np.testing.assert_allclose(scores, [1, 100], rtol=1e-3)


@pytest.mark.parametrize("config", [CONVERGED, {}])
@pytest.mark.parametrize("far", [-5, 5])
@pytest.mark.parametrize("loss", [absolute, lambda f, y: abs(y - f)])
def test_a_majority_at_the_kink_does_not_stall_the_rest(loss, far, config):
    x = np.repeat([0, 1], [90, 10])
    np.testing.assert_allclose(by_group(loss, x, far * x, config)[0], [0, far], atol=0.01)


def test_pseudo_huber_reaches_far_groups_at_any_scale_of_the_loss():
    x = np.repeat([0, 1, 2], 300)
    y = np.array([0, 1, 100])[x] + np.random.default_rng(0).normal(size=900)
    scaled = [jb.Loss(lambda f, y, c: c * (jnp.sqrt(1 + (f - y) ** 2) - 1), {"c": c}) for c in (1, 1e6, 1e-6)]
    scores = [by_group(loss, x, y)[0] for loss in scaled]
    np.testing.assert_allclose(scores[0], [0, 1, 100], atol=0.3)
    np.testing.assert_allclose(scores[1:], [scores[0]] * 2, atol=1e-3)


def test_negative_curvature_converges():
    x = np.repeat([0, 1], 50)
    scores, model = by_group(lambda f, y: jnp.log1p((f - y) ** 2), x, 10 * x, CONVERGED)
    np.testing.assert_allclose(scores, [0, 10], atol=0.01)
    assert_never_rises(model)


def test_focal_loss_with_rare_positives_never_rises():
    X, y = table(rows=2000)
    model = jb.fit("focal", jb.dataset(X, y > np.quantile(y, 0.99)))
    assert_never_rises(model)
    assert model.history["train"][-1] < 0.2 * model.history["train"][0]


def test_separable_labels_stay_finite():
    x = np.arange(40)
    scores, model = by_group(log_loss, x, x >= 20, {**ONE_STEP, "n_estimators": 1000})
    assert np.isfinite(scores).all()
    assert (np.sign(scores) == np.where(x >= 20, 1, -1)).all()
    assert_never_rises(model)


def mixture(f, y, mix, alpha, width):
    """Convex for any weights in `mix`, with kinks, a flat stretch and exponential growth among its terms."""
    error = (f - y) / width
    terms = [error**2, jnp.maximum(alpha * error, (alpha - 1) * error), jnp.maximum(abs(error) - 0.5, 0)]
    return mix @ jnp.stack([*terms, jnp.sqrt(1 + error**2), jnp.exp(error / 8) - error / 8])


@pytest.mark.parametrize("seed", range(20))
def test_generated_losses_train(seed):
    rng = np.random.default_rng(seed)
    mix = rng.exponential(size=5) * (rng.random(5) < 0.3) + np.eye(5)[seed % 5]
    params = {
        "mix": mix * 10 ** rng.uniform(-4, 4),
        "alpha": rng.uniform(0.05, 0.95),
        "width": 10 ** rng.uniform(-0.5, 1),
    }
    X, y = table(seed)
    y = y + 30 * rng.normal()
    model = jb.fit(jb.Loss(mixture, params), jb.dataset(X, y), jb.Config(learning_rate=rng.choice([0.1, 1.0])))
    assert_never_rises(model)

    with jax.enable_x64(True):
        mean = jax.jit(lambda c: jax.vmap(lambda target: mixture(c, target, **params))(y).mean())
        best = minimize_scalar(lambda c: float(mean(c)), bounds=(y.min(), y.max()), options={"xatol": 1e-8})
        assert float(mean(model.intercept)) == pytest.approx(best.fun, rel=1e-6)
        floor = float(mixture(0.0, 0.0, **params))
    assert model.history["train"][-1] - floor <= 0.3 * (best.fun - floor)


@pytest.mark.parametrize("loss", [squared, absolute])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_scale_of_the_target_does_not_matter(loss, scale):
    X, y = table(1)
    plain, scaled = (jb.fit(loss, jb.dataset(X, c * y), jb.Config(n_estimators=20)).predict(X) / c for c in (1, scale))
    np.testing.assert_allclose(scaled, plain, atol=1e-3)


def test_a_large_level_with_a_small_spread_is_fitted_and_x64_stays_off():
    X, y = table(1)
    plain, lifted = (jb.fit(squared, jb.dataset(X, level + y)).predict(X) - level for level in (0, 1e10))
    assert np.std(lifted - y) == pytest.approx(np.std(plain - y), rel=0.2)
    assert jnp.zeros(1).dtype == np.float32
    with pytest.raises(ValueError, match="enable_x64"):
        jax.jit(lambda: jb.fit(squared, jb.dataset(X, 1e10 + y)))()


def test_a_loss_on_half_the_line_stays_on_it():
    X, y = table(2)
    y = np.random.default_rng(0).poisson(np.exp(y / 2))
    model = jb.fit(lambda f, y: f - y * jnp.log(f), jb.dataset(X, y), jb.Config(learning_rate=0.5))
    assert_never_rises(model)
    assert model.intercept == pytest.approx(y.mean(), rel=1e-5)
    assert model.predict(X).min() > -1e-5
    assert np.corrcoef(model.predict(X), y)[0, 1] > 0.95


@pytest.mark.parametrize("name", ["poisson", "gamma", "tweedie"])
def test_heavy_tails_take_newton_steps_without_overshoot(name):
    x = np.repeat([0, 1, 2], [200, 45, 5])
    y = np.array([10, 1, 1e4])[x]
    scores, model = by_group(name, x, y, CONVERGED)
    np.testing.assert_allclose(np.exp(scores), [10, 1, 1e4], rtol=0.1)
    assert model.method == "newton"
    assert_never_rises(model)


def test_a_loss_that_turns_rough_later_changes_rule():
    def smooth_far_off(f, y):
        return jnp.where(abs(f - y) > 1, (f - y) ** 2 + 1, 2 * abs(f - y))

    x = np.repeat([0, 1], 50)
    assert by_group(smooth_far_off, x, 20 * x, {"n_estimators": 2})[1].method == "newton"
    scores, model = by_group(smooth_far_off, x, 20 * x, CONVERGED)
    np.testing.assert_allclose(scores, [0, 20], atol=1e-3)
    assert model.method == "secant"


def test_a_loss_that_diverges_in_one_leaf_gets_bounded_steps():
    x = np.repeat([0, 1], 50)
    scores, model = by_group(lambda f, y: jnp.where(y > 0, -f, f * f), x, x, {"n_estimators": 30})
    assert_never_rises(model)
    assert 0 < scores[1] < 1e6


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda f, y: jnp.where(f > 0, -y, 0.0), "no gradient"),
        (lambda f, y: y * f - jnp.exp(f), "unbounded below"),
        (lambda f, y: -jnp.log1p((f - y) ** 2), "unbounded below"),
        (lambda f, y: jnp.where(y > 0, (f - jnp.log(y)) ** 2, 0), r"Row 0 .* jnp\.where"),
        (lambda f, y: (f - jnp.log(2 - y)) ** 2, "Row 2 .* NaN"),
        (lambda f, y: jnp.stack([f, y]), "one scalar"),
        (lambda f, y: np.abs(np.asarray(f) - y), "jax.numpy"),
        (lambda f, y: f - y if f > y else y - f, "jnp.where"),
        (lambda y_true, y_pred: (y_true - y_pred) ** 2, "prediction comes first"),
        (lambda f, y, scale: scale * (f - y) ** 2, "'scale'"),
        ("gamma", "Row 0 .* y > 0"),
        ("l2", "no built-in"),
    ],
)
def test_a_loss_that_cannot_work_says_why(loss, message):
    with pytest.raises((ValueError, TypeError), match=message):
        by_group(loss, [0, 1, 2], [0, 1, np.e**2])


def test_newton_refuses_a_loss_without_curvature():
    with pytest.raises(ValueError, match="method='auto'"):
        by_group(absolute, [0, 1, 2], [0, 1, 5], {"method": "newton"})


def test_rows_tied_at_the_intercept_leave_a_quantile_as_lopsided_as_it_is():
    y = np.repeat(np.float32([4, 5, 6]), [5, 40, 55])
    data, loss = jb.dataset(y[:, None], y), jb.losses.quantile(0.1)
    assert jb.init(loss, data).intercept == pytest.approx(5, rel=2e-7)
    for intercept in 5, 5 - 2.0**-21, 5 + 2.0**-21:
        model = jb.fit(loss, data, jb.Config(n_estimators=1, intercept=intercept))
        assert model.resume["lopsidedness"] == pytest.approx(1 / (4 * 0.1 * 0.9), rel=1e-4)


def test_a_step_to_an_infinitely_low_loss_is_shortened():
    def pit(raw, y):
        return (raw - y) ** 2 / 2 + jnp.where(raw > 3, -np.inf, 0)

    config = jb.Config(n_estimators=3, learning_rate=1, reg_lambda=0, min_child_weight=0, intercept=0, method="newton")
    model = jb.fit(pit, jb.dataset(np.c_[HALVES], np.multiply(HALVES, 4.0)), config)
    assert np.isfinite(model.history["train"]).all() and 2 <= model.predict([[1]])[0] < 3.001


@pytest.mark.parametrize("method", ["newton", "gradient"])
def test_rows_outside_the_sample_stay_inside_the_domain(method):
    def capped(f, y, cap):
        return (f - y) ** 2 - jnp.log(cap - f)

    X, cap = np.zeros((200, 1)), np.where(np.arange(200) == 7, 1, 100.0)
    config = jb.Config(n_estimators=8, learning_rate=1, max_depth=1, subsample=0.2, intercept=0, method=method)
    model = jb.fit(capped, jb.dataset(X, np.full(200, 5.0), extra={"cap": cap}), config)
    assert np.isfinite(model.history["train"]).all()
    assert 0.5 < model.predict(X)[7] < 1

"""The whole fit under `jit`, `vmap` and `grad`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxboost as jb
from tests.common import squared, table

X, Y = table(missing=0.05)
X_VALID, Y_VALID = table(1)
DATA = jb.dataset(X, Y)
SMALL = jb.Config(n_estimators=8, max_depth=2)


def test_jit_from_raw_arrays_equals_the_eager_fit_with_early_stopping():
    config = dataclasses.replace(SMALL, n_estimators=60, learning_rate=0.8, early_stopping_rounds=3, subsample=0.9)

    def run(X, y):
        data = jb.dataset(X, y)
        model = jb.fit(squared, data, config, valid=jb.dataset(X_VALID, Y_VALID, like=data))
        return model, model.predict(X_VALID)

    (eager, wanted), (traced, found) = run(X, Y), jax.jit(run)(X, Y)
    assert traced.n_rounds == eager.n_rounds < 50
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    np.testing.assert_allclose(traced.predict(X_VALID), wanted, atol=1e-5)


def test_step_is_a_scan_body():
    _, (trees, info) = lax.scan(
        lambda state, _: jb.step(squared, DATA, SMALL, state), jb.init(squared, DATA, SMALL), length=8
    )
    model = jb.fit(squared, DATA, SMALL)
    np.testing.assert_allclose(trees.values, model.trees.values, atol=1e-6)
    np.testing.assert_allclose(info["train"], model.history["train"][1:], rtol=1e-6)


def test_vmap_equals_a_loop_and_marks_the_fits_that_fail():
    def run(rate, alpha, seed, weight):
        config = dataclasses.replace(SMALL, learning_rate=rate, random_state=seed, subsample=0.8)
        return jb.fit(jb.losses.quantile(alpha), dataclasses.replace(DATA, weight=weight), config)

    weights = np.random.default_rng(0).poisson(1, (4, 200)).astype(np.float32)
    weights[3, 5] = -1
    batch = np.float32([0.1, 0.3, -1, 0.1]), np.float32([0.2, 0.7, 0.5, 0.5]), np.arange(4), weights
    models = jax.vmap(run)(*batch)
    found = jax.vmap(lambda model: model.predict(X))(models)
    np.testing.assert_allclose(found[:2], [run(*(x[i] for x in batch)).predict(X) for i in range(2)], atol=1e-5)
    assert np.isnan(found[2:]).all()
    assert np.isnan(models.history["train"][2:]).all()
    with pytest.raises(ValueError, match="weight is negative"):
        jax.tree.map(lambda array: array[3], models).predict(X)


def test_grad_needs_no_jit_for_settings_that_the_start_does_not_depend_on():
    def root_step(rate, l2):
        config = dataclasses.replace(SMALL, n_estimators=1, learning_rate=rate, reg_lambda=l2, intercept=0)
        return jb.fit(squared, dataclasses.replace(DATA, y=np.full(200, 3.0)), config).predict(X)[0]

    # No split gains, so the one leaf is rate · 600 / (200 + λ).
    assert jax.grad(root_step, (0, 1))(0.5, 100.0) == pytest.approx((2, -1 / 300), rel=1e-5)


def scaled_poisson(raw, y, c, a):
    return jnp.exp(c * a * raw) - y * raw


def smooth_absolute(raw, y, c, a):
    return jnp.sqrt((c / 20) ** 2 + (a * raw - y) ** 2)


def normal(raw, y, c, a):
    return c * raw[1] + ((a * raw[0] - y) / jnp.exp(raw[1])) ** 2 / 2


@pytest.mark.parametrize(
    ("fn", "outputs", "settings", "rule"),
    [
        (scaled_poisson, None, {"subsample": 0.8}, 0),
        (smooth_absolute, None, {}, 1),
        (normal, 2, {"reg_lambda": 2.0}, 0),
    ],
)
def test_derivatives_match_finite_differences(fn, outputs, settings, rule):
    rng = np.random.default_rng(0)
    point = {
        "rate": 0.3,
        "c": 1.1,
        "weight": rng.uniform(1, 2, 200),
        "y": np.exp(Y / 3),
        "offset": Y / 20,
        "a": rng.uniform(0.9, 1.1, 200),
    }
    point |= {"reg_lambda": settings["reg_lambda"]} if "reg_lambda" in settings else {}

    def outcome(at):
        data = dataclasses.replace(DATA, y=at["y"], weight=at["weight"], offset=at["offset"], extra={"a": at["a"]})
        config = dataclasses.replace(
            SMALL, **{**settings, "learning_rate": at["rate"], "reg_lambda": at.get("reg_lambda")}
        )
        model = jb.fit(jb.Loss(fn, {"c": at["c"]}, n_outputs=outputs), data, config)
        return (model.predict_raw(X_VALID) ** 2).mean() + model.history["train"][-1], model.rule

    with jax.enable_x64(True):
        point = {name: np.asarray(value) for name, value in point.items()}  # Python floats would compile apart
        both = jax.jit(jax.value_and_grad(outcome, has_aux=True))
        (_, used), gradient = both(point)
        assert used == rule
        for name, value in point.items():
            way = rng.normal(size=np.shape(value))
            ahead, behind = (both({**point, name: value + step * way})[0][0] for step in (1e-7, -1e-7))
            assert np.sum(gradient[name] * way) == pytest.approx(float(ahead - behind) / 2e-7, rel=1e-4, abs=1e-7), name


def test_a_kinked_loss_has_the_derivative_of_the_quantile_that_it_estimates():
    y = np.linspace(0, 10, 200)
    data = jb.dataset(np.zeros((200, 1)), y)
    value, slope = jax.jvp(
        lambda alpha: jb.fit(jb.losses.quantile(alpha), data, SMALL).predict(np.zeros((1, 1)))[0], (0.45,), (1.0,)
    )
    assert (value, slope) == pytest.approx((4.5, 10), rel=0.05)


def test_a_row_of_weight_zero_has_a_derivative_in_its_weight():
    data = jb.dataset(np.zeros((4, 1)), [0, 1, 2, 9])
    config = jb.Config(n_estimators=1, max_depth=1, learning_rate=1, reg_lambda=0, intercept=0, method="newton")
    slopes = jax.grad(lambda w: jb.fit(squared, dataclasses.replace(data, weight=w), config).trees.values[0, 0])
    np.testing.assert_allclose(slopes(np.float32([1, 1, 1, 0])), (data.y - 1) / 3, atol=1e-6)


def test_a_closure_over_a_traced_value_is_differentiated():
    def mean_prediction(shift):
        return jb.fit(lambda f, y: (f - y - shift) ** 2, DATA, SMALL).predict(X).mean()

    assert jax.grad(mean_prediction)(2.0) == pytest.approx(1, abs=1e-4)


def test_refitting_on_the_same_rows_changes_nothing_and_on_others_follows_them():
    model = jb.fit(squared, DATA, SMALL)
    np.testing.assert_allclose(jb.refit(squared, model, DATA, SMALL).predict(X), model.predict(X), atol=1e-5)
    doubled = jb.refit(squared, model, dataclasses.replace(DATA, y=2 * Y + 1), SMALL)
    np.testing.assert_allclose(doubled.predict(X), 2 * model.predict(X) + 1, atol=1e-4)

"""`method="auto"` on losses that are bounded, scale-free or singular, or whose kinks couple rows."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import sigmoid, softplus

import jaxboost as jb
from tests.common import assert_never_rises, by_group, squared, table

X = np.arange(100.0)[:, None]
ROW = np.arange(100)


def of_all_rows(function):
    return jb.Loss(function, over="dataset")


def covariance(a, b, where):
    return jnp.mean((a - a.mean(where=where)) * (b - b.mean(where=where)), where=where)


def sigmoid_loss(raw, y):
    return sigmoid((1 - 2 * y) * raw)


def smooth_auc(raw, y, where):
    pairs = where[:, None] & where[None] & (y[:, None] > y[None])
    return jnp.mean(sigmoid(raw[None] - raw[:, None]), where=pairs)


def soft_f1(raw, y, where):
    return 1 - 2 * jnp.sum(sigmoid(raw) * y, where=where) / jnp.sum(sigmoid(raw) + y, where=where)


def worse_class(raw, y, where):
    return jnp.maximum(softplus(-raw).mean(where=where & (y > 0)), softplus(raw).mean(where=where & (y == 0)))


def correlation(raw, y, where, floor):
    return -covariance(raw, y, where) / jnp.sqrt(covariance(raw, raw, where) * covariance(y, y, where) + floor)


@pytest.mark.parametrize("outlier", [1e3, 1e9])
@pytest.mark.parametrize("loss", ["absolute", "huber", "pseudo_huber", "log_cosh"])
def test_one_outlier_does_not_stop_a_robust_loss(loss, outlier):
    y = np.where(ROW == 50, outlier, ROW / 99)
    np.testing.assert_allclose(jb.fit(loss, jb.dataset(X, y)).predict(X)[[10, 89]], [0.1, 0.9], atol=0.01)


@pytest.mark.parametrize(
    ("loss", "first_positive"),
    [
        (lambda raw, y: (1 - sigmoid((2 * y - 1) * raw) ** 0.7) / 0.7, 50),
        (sigmoid_loss, 51),
        (lambda raw, y: jnp.clip(1 - (2 * y - 1) * raw, 0, 2), 70),
        (of_all_rows(smooth_auc), 50),
        (of_all_rows(soft_f1), 50),
        (of_all_rows(worse_class), 50),
    ],
)
def test_bounded_losses_separate_the_classes(loss, first_positive):
    model = jb.fit(loss, jb.dataset(X, first_positive <= ROW))
    scores = model.predict_raw(X)
    assert scores[first_positive:].min() > scores[:first_positive].max()
    assert model.history["train"][model.n_rounds] == model.history["train"].min()


@pytest.mark.parametrize("floor", [1e-8, 0.0])
def test_a_correlation_is_learned_although_a_constant_has_none(floor):
    y = np.sin(ROW / 10)
    loss = jb.Loss(correlation, {"floor": floor}, over="dataset")
    model = jb.fit(loss, jb.dataset(X, y))
    found = np.corrcoef(model.predict(X), y)[0, 1]
    assert found > 0.99
    returned = float(correlation(model.predict(X), y, ROW >= 0, floor))
    assert model.history["train"][model.n_rounds] == pytest.approx(returned, abs=1e-4)


def test_the_sharpe_ratio_finds_the_best_positions():
    def sharpe(raw, y, where):
        return -(raw * y).mean(where=where) / jnp.sqrt(covariance(raw * y, raw * y, where))

    scores, model = by_group(of_all_rows(sharpe), ROW >= 50, np.r_[[3, 1] * 25, [1, -3] * 25])
    assert scores[0] / scores[1] == pytest.approx(-2, rel=0.01)
    assert model.history["train"][model.n_rounds] == pytest.approx(-1, abs=1e-4)


def test_smape_converges():
    def smape(raw, y):
        return 2 * abs(raw - y) / (abs(raw) + abs(y))

    scores, model = by_group(smape, ROW >= 60, np.where(ROW >= 60, 10, 2), {"n_estimators": 300})
    np.testing.assert_allclose(scores, [2, 10], rtol=1e-3)
    assert_never_rises(model)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_a_policy_is_learned_at_any_scale_of_the_reward(scale):
    scores, _ = by_group(lambda raw, y: -y * sigmoid(raw), ROW >= 30, scale * np.where(ROW >= 30, 1, -1))
    assert scores[0] < -2 and scores[1] > 2


def test_flat_directions_of_the_intercept_stay_at_zero():
    y = np.repeat(np.arange(4), [30, 28, 26, 26])
    intercept = by_group(jb.losses.softmax(4), 0 * y, y)[1].intercept
    np.testing.assert_allclose(intercept, np.log([30, 28, 26, 26]) - np.log([30, 28, 26, 26]).mean(), atol=1e-5)
    ignoring = jb.Loss(lambda raw, y: (raw[0] - y) ** 2, n_outputs=2)
    np.testing.assert_allclose(by_group(ignoring, 0 * y, y + 50)[1].intercept, [y.mean() + 50, 0], atol=1e-4)


def composed(raw, y, width, parts, height):
    """Kinked or smooth, with or without a dead zone, and unbounded, saturating, redescending or capped."""
    distance = jnp.maximum(abs(raw - y) / width - 0.2 * parts[0], 0)
    size = jnp.where(parts[1] > 0, distance, distance**2 / 2)
    return height * parts[2:] @ jnp.stack([distance, jnp.log1p(size), 1 - jnp.exp(-size), jnp.minimum(size, 3)])


@pytest.mark.parametrize("seed", range(16))
def test_composed_losses_reach_what_a_grid_search_finds(seed):
    rng = np.random.default_rng(seed)
    width = 10 ** rng.uniform(-3, 3)
    parts = np.r_[rng.integers(0, 2, 2), np.eye(4)[seed % 4]]
    params = {"width": width, "parts": parts, "height": 10 ** rng.uniform(-4, 4)}
    group = np.arange(240) % 4
    y = width * (20 * rng.normal() + rng.uniform(-1.2, 1.2, 4)[group] + 0.2 * rng.normal(size=240))
    y[: rng.integers(0, 12)] += 1e3 * width
    scores, model = by_group(jb.Loss(composed, params), group, y)
    assert_never_rises(model)

    def group_losses(candidates):
        by_row = jax.vmap(jax.vmap(lambda raw, y: composed(raw, y, **params), (None, 0)), (0, None))(candidates, y)
        return np.asarray(by_row, float).reshape(len(candidates), -1, 4).sum(1)

    grid = group_losses(np.median(y) + width * np.linspace(-4, 4, 801))
    constant, best, ours = grid.sum(1).min(), grid.min(0).sum(), np.trace(group_losses(scores))
    assert constant - ours > 0.97 * (constant - best)


def test_the_choice_explains_itself_survives_a_file_and_gives_the_same_model(tmp_path):
    features, target = table()
    data = jb.dataset(features, target > 1)
    model = jb.fit(sigmoid_loss, data)
    assert (model.choice.start, model.method) == ("steepest", model.choice.rules[-1])
    assert "trials" in str(model.choice)
    jb.save(model, tmp_path / "model")
    assert jb.load(tmp_path / "model").choice == model.choice
    again = jb.fit(sigmoid_loss, data, jb.Config(method=model.choice))
    jax.tree.map(np.testing.assert_array_equal, again.trees, model.trees)
    half = jb.Config(n_estimators=50)
    resumed = jb.fit(sigmoid_loss, data, half, init_model=jb.fit(sigmoid_loss, data, half))
    assert resumed.choice == model.choice
    np.testing.assert_allclose(resumed.predict(features), model.predict(features), atol=1e-4)
    assert jb.fit(squared, data).choice == jb.Choice("best", "newton")
    assert jb.fit(squared, data, jb.Config(method="newton")).choice is None


def test_a_traced_fit_makes_the_same_choice():
    features, target = table()
    data = jb.dataset(features, target > 1)
    config = jb.Config(n_estimators=10, max_depth=2)
    plain = jb.fit(sigmoid_loss, data, config)
    traced = jax.jit(lambda data: jb.fit(sigmoid_loss, data, config))(data)
    assert (traced.choice.start, traced.choice.rules) == (plain.choice.start, plain.choice.rules)
    np.testing.assert_allclose(traced.predict(features), plain.predict(features), atol=1e-4)


def test_a_gradient_that_misleads_is_an_error_but_features_that_say_nothing_are_not():
    def reversed_gradient(raw, y):
        return 2 * jax.lax.stop_gradient(squared(raw, y)) - squared(raw, y)

    with pytest.raises(ValueError, match="No tree lowered the loss"):
        jb.fit(reversed_gradient, jb.dataset(X, ROW / 99))
    scores, _ = by_group(lambda raw, y: 1 - jnp.exp(-((raw - y) ** 2)), 0 * ROW, np.where(ROW < 70, 1.0, 9.0))
    assert scores[0] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    "changes", [{"start": "mean"}, {"rule": "halley"}, {"then": ["newton"]}, {"step": None}, {"step": -1}]
)
def test_a_choice_checks_its_fields(changes):
    with pytest.raises(ValueError, match=r"start|rule|step"):
        dataclasses.replace(jb.Choice("best", "trust_region", 1.0), **changes)

"""Vector scores and coupled rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from tests.common import CONVERGED, ONE_STEP, assert_never_rises, by_group, table


def cross_entropy(raw, y):
    return jax.nn.logsumexp(raw) - raw[y]


def test_leaves_use_the_whole_hessian():
    A, x = np.array([[1, 0.9], [0.9, 1]]), np.repeat([0, 1], 4)
    loss = jb.Loss(lambda f, y: (f - y) @ A @ (f - y) / 2, n_outputs=2)
    np.testing.assert_allclose(by_group(loss, x, np.c_[1 - 2 * x, 0 * x], ONE_STEP)[0], [[1, 0], [-1, 0]], atol=1e-5)


def test_a_given_curvature_replaces_the_hessian():
    x = np.repeat([0, 1], 4)
    loss = jb.Loss(lambda f, y: (f - y) ** 2, curvature=lambda f, y: 8.0)
    np.testing.assert_allclose(by_group(loss, x, 8 * x - 4, ONE_STEP)[0], [-1, 1], atol=1e-5)


def test_a_singular_hessian_leaves_its_flat_direction_at_zero():
    y = np.repeat([0, 1, 2], [70, 20, 10])
    _, model = by_group(jb.Loss(cross_entropy, n_outputs=3, inverse_link="softmax"), 0 * y, y)
    np.testing.assert_allclose(model.predict([[0]]), [[0.7, 0.2, 0.1]], atol=1e-5)
    assert model.intercept.sum() == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(("classes", "strategy"), [(12, "multi_output_tree"), (3, "one_output_per_tree")])
def test_classes_are_learned_on_a_sketch_and_with_a_tree_each(classes, strategy):
    X, _ = table(rows=1000)
    labels = np.argsort(np.argsort(X[:, 0])) * classes // 1000
    data = jb.dataset(X, labels)
    config = jb.Config(n_estimators=40, learning_rate=0.3, multi_strategy=strategy)
    model = jb.fit(jb.Loss(cross_entropy, n_outputs=classes, inverse_link="softmax"), data, config, valid=data)
    assert_never_rises(model)
    assert (model.predict(X).argmax(1) == labels).mean() > 0.98
    assert model.history["valid"][-1] == pytest.approx(
        -np.log(model.predict(X)[np.arange(1000), labels]).mean(), abs=1e-4
    )


def test_outputs_on_very_different_scales_are_all_learned():
    X, _ = table()
    y = np.c_[1e5 * X[:, 0], 1e-4 * X[:, 1]]
    model = jb.fit(jb.Loss(lambda f, y: ((f - y) ** 2).sum(), n_outputs=2), jb.dataset(X, y))
    assert (np.std(model.predict(X) - y, 0) < 0.1 * y.std(0)).all()


def test_an_indefinite_hessian_trains_a_mean_and_a_scale():
    x = np.repeat([0, 1], 100)
    y = np.random.default_rng(0).normal(1000 + 300 * x, 5 + 45 * x)
    scores, model = by_group(
        jb.Loss(lambda f, y: f[1] + ((y - f[0]) / jnp.exp(f[1])) ** 2 / 2, n_outputs=2), x, y, CONVERGED
    )
    assert_never_rises(model)
    np.testing.assert_allclose(model.intercept, [y.mean(), np.log(y.std())], rtol=1e-4)
    np.testing.assert_allclose(scores, [[part.mean(), np.log(part.std())] for part in y.reshape(2, 100)], rtol=1e-3)


@pytest.mark.parametrize("distance", [jnp.square, jnp.abs])
def test_only_group_sums_are_labelled(distance):
    loss = jb.Loss(lambda raw, y, where: distance(raw.sum(where=where) - y[0]), over="group")
    scores, model = by_group(loss, [0, 0, 0, 1, 1, 1], [2, 2, 4, 4, 6, 6], CONVERGED, groups=list("aabbcc"))
    np.testing.assert_allclose(scores, [1, 3], atol=1e-2)
    history = model.history["train"]
    assert history[model.n_rounds] == pytest.approx(history.min(), abs=1e-6)  # at a kink that couples rows, it may rise


def test_a_loss_over_the_data_set_that_ignores_the_level_keeps_an_intercept_of_zero():
    def variance(raw, y, where):
        return jnp.sum((raw - y - jnp.mean(raw - y, where=where)) ** 2, where=where)

    X, y = table()
    model = jb.fit(jb.Loss(variance, over="dataset"), jb.dataset(X, y + 50))
    assert model.intercept == 0
    assert np.std(model.predict(X) - y) < 0.15 * y.std()
    with pytest.raises(ValueError, match="weight"):
        jb.fit(jb.Loss(variance, over="dataset"), jb.dataset(X, y, weight=abs(y)))

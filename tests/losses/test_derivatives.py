import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, softmax

import jaxboost as jb
from tests.common import log_loss

SIZES = np.concatenate([np.linspace(0, 30, 61), np.logspace(-30, 30, 61)])
SCORES = np.float32(np.concatenate([-SIZES, SIZES]))


@pytest.mark.parametrize("loss", ["logistic", log_loss])
@pytest.mark.parametrize("label", [0, 0.25, 1])
def test_log_loss_has_its_closed_form_at_every_score(loss, label):
    g, h = jb.derivatives(loss, SCORES, np.full(len(SCORES), label))
    p = expit(SCORES.astype(float))
    np.testing.assert_allclose(g, p - label, atol=1e-6)
    np.testing.assert_allclose(h, p * (1 - p), atol=1e-6)
    assert (h >= 0).all()


def test_squared_error_has_its_closed_form_at_every_score():
    y = np.random.default_rng(0).permutation(SCORES)
    g, h = jb.derivatives("squared", SCORES, y)
    np.testing.assert_allclose(g, SCORES - y, rtol=1e-6)
    np.testing.assert_array_equal(h, 1)


@pytest.mark.parametrize("loss", [jb.losses.softmax(3), lambda raw, y: jax.nn.logsumexp(raw) - raw[y]])
def test_softmax_has_the_whole_hessian_and_labels_may_index(loss):
    raw, y = np.random.default_rng(0).normal(size=(5, 3)), np.array([0, 1, 2, 2, 0])
    g, h = jb.derivatives(loss, raw, y)
    p = softmax(raw, 1)
    np.testing.assert_allclose(g, p - np.eye(3)[y], atol=1e-6)
    np.testing.assert_allclose(h, [np.diag(row) - np.outer(row, row) for row in p], atol=1e-6)


def test_integer_targets_do_not_overflow():
    g, _ = jb.derivatives(lambda raw, y: raw * y**2, [0.0], np.int32([100_000]))
    np.testing.assert_allclose(g, [1e10], rtol=1e-6)


def test_names_are_columns_or_constants_and_replace_parameters():
    loss = jb.Loss(lambda raw, y, a, b: b * (a * raw - y) ** 2, {"b": 1.0})
    g, h = jb.derivatives(loss, [1.0, 1.0], [0, 1], a=np.array([2.0, 3.0]), b=0.5)
    np.testing.assert_allclose([g, h], [[4, 6], [4, 9]])


def test_coupled_rows_get_the_true_diagonal_and_their_weights():
    raw, y, weight = np.array([0.5, -1, 2]), np.array([1, 0, 0]), np.array([3.0, 1, 1])
    p = softmax(raw)
    for named, scale in ({}, 1), ({"weight": weight}, 3):
        g, h = jb.derivatives("listwise", raw, y, **named)
        np.testing.assert_allclose([g, h], scale * np.array([p - y, p * (1 - p)]), atol=1e-6)
    total = jb.Loss(lambda raw, y, where: jnp.sum(raw - y, where=where) ** 2, over="group")
    np.testing.assert_allclose(jb.derivatives(total, raw, y), [[1, 1, 1], [2, 2, 2]])


def test_rows_must_match():
    with pytest.raises(ValueError, match="one entry for each row"):
        jb.derivatives("squared", [1.0, 2.0], [1.0])

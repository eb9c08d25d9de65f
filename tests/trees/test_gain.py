"""The gain that trees are grown on, against the paper's."""

import jax
import numpy as np
import pytest

from jaxboost.trees.gain import Node, gain, textbook_gain
from jaxboost.trees.penalties import Penalties


@jax.jit
def stable_gain(G_left, H_left, G_right, H_right, l2, per_leaf):
    one = jax.numpy.ones(1)
    penalties = Penalties(l2 * one, 0 * one, one, per_leaf * one, one, one, one)
    left = jax.numpy.array([[H_left, G_left]])
    return gain(penalties, Node(left + jax.numpy.array([[H_right, G_right]]), None), 0.0, left)


def test_the_stable_gain_is_the_textbook_gain():
    rng = np.random.default_rng(0)
    G_left, G_right = rng.integers(-(10**6), 10**6, (2, 500))
    H_left, H_right = rng.integers(10, 10**6, (2, 500))
    arguments = G_left, H_left, G_right, H_right, rng.uniform(0, 1e4, 500), rng.uniform(0, 1e4, 500)
    wanted = np.maximum(textbook_gain(*(part.astype(float) for part in arguments)), 0)
    assert 0 < (wanted == 0).sum() < 250
    np.testing.assert_allclose(jax.vmap(stable_gain)(*arguments), wanted, rtol=1e-4, atol=1)


def test_it_keeps_its_digits_where_the_textbook_form_cancels():
    arguments = 500_000_000, 1000, 500_100_000, 1000, 0.0, 0.0
    exact = textbook_gain(*arguments)
    assert stable_gain(*arguments) == pytest.approx(exact, rel=0.01)
    assert textbook_gain(*map(np.float32, arguments)) != pytest.approx(exact, rel=0.5)

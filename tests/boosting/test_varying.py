"""Schedules, and losses that name `round` and `key`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxboost as jb
from tests.common import squared, table

X, Y = table()
DATA = jb.dataset(X, Y)
FLAT = jb.dataset(np.zeros_like(X), Y)  # nothing to split on, so each round moves one constant
FULL_STEPS = jb.Config(n_estimators=6, learning_rate=1.0, reg_lambda=0.0, method="newton")


def moving(raw, y, round):
    return (raw - y - round) ** 2 / 2


def noisy(raw, y, key):
    return (raw - y - jax.random.normal(key)) ** 2 / 2


def constants(model):
    """The prediction on `FLAT` after each round."""
    return model.intercept + np.cumsum(model.trees.values[:, 0])


def test_a_schedule_gives_each_round_its_rate():
    schedule = optax.linear_schedule(0.0, 0.5, 4)
    model = jb.fit(squared, FLAT, dataclasses.replace(FULL_STEPS, learning_rate=schedule, intercept=9.0))
    left = np.cumprod([1, 0.875, 0.75, 0.625, 0.5, 0.5])
    np.testing.assert_allclose(constants(model), Y.mean() + (9 - Y.mean()) * left, rtol=1e-5)


def test_a_constant_schedule_is_that_rate_and_a_changed_one_is_not_stale():
    for rate in (0.1, 0.3):
        scheduled = jb.fit(squared, DATA, jb.Config(n_estimators=9, learning_rate=lambda _, rate=rate: rate))
        fixed = jb.fit(squared, DATA, jb.Config(n_estimators=9, learning_rate=rate))
        np.testing.assert_array_equal(scheduled.predict(X), fixed.predict(X))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda round: 0.1 - round / 20, "a schedule has left it"),
        (lambda round: 0.1 if round < 3 else 0.2, "learning_rate cannot be traced.*jnp.where"),
        (lambda round: np.ones(9)[round], "jnp.asarray"),
        (lambda: 0.1, r"called as fn\(round\)"),
    ],
)
def test_a_bad_schedule_says_what_is_wrong(schedule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.fit(squared, DATA, jb.Config(n_estimators=9, learning_rate=schedule))


def test_each_round_minimises_and_reports_its_own_loss():
    model = jb.fit(moving, FLAT, FULL_STEPS)
    np.testing.assert_allclose(constants(model), Y.mean() + np.arange(6), atol=1e-5)
    np.testing.assert_allclose(model.history["train"], Y.var() / 2, rtol=1e-5)


def test_early_stopping_judges_the_best_round_again_under_the_latest_loss():
    """The loss grows with the round whatever the scores, so by its own values round 0 would be the best."""
    valid = jb.dataset(*table(1), like=DATA)
    config = jb.Config(n_estimators=200, learning_rate=0.5, early_stopping_rounds=5, method="newton")
    rising = jb.fit(lambda raw, y, round: squared(raw, y) + round, DATA, config, valid=valid)
    assert 5 < rising.n_rounds == jb.fit(squared, DATA, config, valid=valid).n_rounds < 150


def test_keys_differ_by_row_round_and_seed_but_validation_keeps_its_own():
    config = dataclasses.replace(FULL_STEPS, n_estimators=300)
    model = jb.fit(noisy, FLAT, config)
    means = constants(model) - Y.mean()  # of 200 independent draws each
    assert means.std() == pytest.approx(200**-0.5, rel=0.15)
    assert abs(np.corrcoef(means[1:], means[:-1])[0, 1]) < 0.15
    assert jb.fit(noisy, FLAT, dataclasses.replace(FULL_STEPS, random_state=1)).intercept != model.intercept
    still = jb.fit(noisy, FLAT, dataclasses.replace(FULL_STEPS, learning_rate=lambda _: 0), valid=FLAT).history
    assert len(set(still["valid"])) == 1 and len(set(still["train"])) == 6


def test_a_parameter_a_column_or_a_partial_of_that_name_comes_first():
    wanted = jb.fit(squared, dataclasses.replace(FLAT, y=Y + 2), FULL_STEPS).predict(X)
    with_column = dataclasses.replace(FLAT, extra={"round": np.full(200, 2.0)})
    bound = functools.partial(moving, round=2)
    for loss, data in [(jb.Loss(moving, {"round": 2}), FLAT), (moving, with_column), (bound, FLAT)]:
        np.testing.assert_allclose(jb.fit(loss, data, FULL_STEPS).predict(X), wanted, atol=1e-5)


def annealed(raw, y, round, key):
    return (raw - y - jax.random.normal(key) * 0.9**round) ** 2 / 2


def test_they_continue_through_init_model_and_are_the_same_under_vmap():
    def fit(first_rate, rounds=12, earlier=None):
        config = jb.Config(
            n_estimators=rounds, max_depth=2, learning_rate=lambda t: first_rate / (1 + t), method="newton"
        )
        return jb.fit(annealed, DATA, config, init_model=earlier)

    whole = fit(0.5)
    continued = fit(0.5, 7, fit(0.5, 5))
    np.testing.assert_allclose(continued.predict(X), whole.predict(X), atol=1e-6)
    np.testing.assert_allclose(continued.history["train"], whole.history["train"], rtol=1e-5)
    np.testing.assert_allclose(jax.vmap(fit)(jnp.array([0.2, 0.5]))[1].predict(X), whole.predict(X), atol=1e-5)

"""Losses and tables that many tests share, so that they share compiled programs too."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxboost as jb

ONE_STEP = {"n_estimators": 1, "learning_rate": 1.0, "reg_lambda": 0.0, "min_child_weight": 0.0}
CONVERGED = {"n_estimators": 300, "learning_rate": 0.3, "min_child_weight": 0.0}


def squared(raw, y):
    return (raw - y) ** 2 / 2


def absolute(raw, y):
    return jnp.abs(raw - y)


def log_loss(raw, y):
    return jax.nn.softplus(raw) - y * raw


def table(seed=0, rows=200, missing=0.0):
    """Four float32 columns, and a target with an interaction and noise."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 4)).astype(np.float32)
    y = 2 * X[:, 0] + X[:, 1] * X[:, 2] + np.sin(3 * X[:, 3]) + 0.3 * rng.normal(size=rows)
    X[rng.random(X.shape) < missing] = np.nan
    return X, y


def by_group(loss, x, y, config=None, **data):
    """Fit on one column of group numbers. Returns each group's raw score, and the model."""
    x = np.asarray(x, float)[:, None]
    model = jb.fit(loss, jb.dataset(x, y, **data), jb.Config(**(config or {})))
    return model.predict_raw(np.unique(x)[:, None]), model


def gains(tree):
    return np.sort(np.concatenate([level.gain[level.feature >= 0] for level in tree.levels]))


def assert_never_rises(model):
    history = model.history["train"]
    assert np.isfinite(history).all()
    assert (np.diff(history) <= 0).all()


def plain_regressor(n_estimators=100, **settings):
    return jb.JaxBoostRegressor(n_estimators=n_estimators, **settings)


def plain_classifier(n_estimators=100, **settings):
    return jb.JaxBoostClassifier(n_estimators=n_estimators, **settings)


def plain_ranker(n_estimators=100, **settings):
    return jb.JaxBoostRanker(n_estimators=n_estimators, **settings)

"""Whole fits and predictions, lowered for a platform that need not be here."""

import re

import jax
import numpy as np

import jaxboost as jb
from tests import common


def lower_fit(platform, outputs=None, backend="auto"):
    """Both rules, a categorical column, missing values and a validation set; then a prediction."""
    X, y = common.table(missing=0.1)
    X[:, 3] = np.arange(len(X)) % 5
    data = jb.dataset(X, y, categorical=[3])

    def squared(raw, y):
        return ((raw - y) ** 2).sum()

    def fit_and_predict(data, X):
        config = jb.Config(n_estimators=2, max_depth=2, backend=backend)
        return jb.fit(jb.Loss(squared, n_outputs=outputs), data, config, valid=data).predict(X)

    return jax.jit(fit_and_predict).trace(data, X).lower(lowering_platforms=(platform,))


def custom_calls(lowered):
    """The targets, which include those of host callbacks."""
    return set(re.findall(r'custom_call @"?([^"(]+)', lowered.as_text()))

"""DART (Rashmi and Gilad-Bachrach, 2015), from `grow` and `finish`: each tree is grown with some others left out."""

import dataclasses

import numpy as np
from sklearn.datasets import make_friedman1

import jaxboost as jb


def fit_dart(loss, data, config, drop_rate=0.1):
    rng = np.random.default_rng(config.random_state)
    state = jb.init(loss, data, config)
    trees = []
    outputs = np.zeros((config.n_estimators, data.n_rows))
    weights = np.zeros(config.n_estimators)
    for number in range(config.n_estimators):
        is_dropped = (rng.random(len(weights)) < drop_rate) & (weights > 0)
        g, h = jb.derivatives(loss, state.intercept[0] + (weights * ~is_dropped) @ outputs, data.y)
        tree, leaf = jb.grow(data, g, h, config, round=number)
        trees.append(tree)
        outputs[number] = tree.values[leaf]
        # The new tree stands in for the k dropped ones, so they are scaled to share one place, as in XGBoost.
        k = is_dropped.sum()
        weights[number] = 1 / (k + config.learning_rate) if k else 1
        weights[is_dropped] *= k / (k + config.learning_rate)
    scaled = [dataclasses.replace(tree, values=w * tree.values) for w, tree in zip(weights, trees, strict=True)]
    return jb.finish(loss, data, config, state, scaled)


if __name__ == "__main__":
    X, y = make_friedman1(4000, noise=3.0, random_state=0)
    data = jb.dataset(X[:2000], y[:2000])
    config = jb.Config(n_estimators=200, max_depth=3, learning_rate=0.5, method="newton")
    for name, fit in {"plain": jb.fit, "DART": fit_dart}.items():
        errors = fit("squared", data, config).predict(X[2000:]) - y[2000:]
        print(f"{name}: test squared error {(errors**2).mean():.2f}")

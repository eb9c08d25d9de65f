"""Boosting with Nesterov's momentum, from `grow` and `finish`: each tree is grown where the scores are heading."""

import dataclasses

import jax
import jax.numpy as jnp
from sklearn.datasets import make_friedman1

import jaxboost as jb


def fit_nesterov(loss, data, config, momentum=0.9):
    state = jb.init(loss, data, config)
    rounds = jnp.arange(config.n_estimators)

    def one_round(carry, number):
        raw, velocity = carry
        g, h = jb.derivatives(loss, raw + momentum * velocity, data.y)
        tree, leaf = jb.grow(data, g, h, config, round=number)
        velocity = momentum * velocity + tree.values[leaf]
        return (raw + velocity, velocity), tree

    start = jnp.full(data.n_rows, state.intercept[0]), jnp.zeros(data.n_rows)
    _, trees = jax.lax.scan(one_round, start, rounds)
    # A tree stays in the velocity, so every later round adds a fading copy of it to the scores.
    copies = (1 - momentum ** (len(rounds) - rounds)) / (1 - momentum)
    return jb.finish(loss, data, config, state, dataclasses.replace(trees, values=copies[:, None] * trees.values))


if __name__ == "__main__":
    X, y = make_friedman1(4000, noise=1.0, random_state=0)
    data = jb.dataset(X[:2000], y[:2000])
    config = jb.Config(n_estimators=60, max_depth=3, learning_rate=0.03, method="newton")
    for name, fit in {"plain": jb.fit, "Nesterov": fit_nesterov}.items():
        errors = fit("squared", data, config).predict(X[2000:]) - y[2000:]
        print(f"{name}: test squared error {(errors**2).mean():.2f} after 60 rounds")

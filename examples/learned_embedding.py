"""Learn the axes that trees split on, by gradient descent: python examples/learned_embedding.py FOLDER

Trees split along single columns. Here they are fitted on `X @ W`, and W follows the gradient of their held-out error.
Each step bins, fits and predicts in one compiled function. FOLDER holds a Parquet file for each of `TARGETS`.
"""

import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import xgboost
from scipy.stats import special_ortho_group
from sklearn.neural_network import MLPRegressor

import jaxboost as jb

TARGETS = {"kin8nm": "y", "power": "PE", "concrete": "strength"}
SEEDS = range(5)
STEPS = 60
TEMPERATURE = 0.1  # of the soft splits that give predictions a gradient, in standard deviations
MOST_HELD_OUT = 1000
INNER = jb.Config(n_estimators=30, max_depth=5, learning_rate=0.3, method="newton")
DEPTHS = 4, 6, 8  # the final model takes the one with the lowest validation loss
FINAL = {"n_estimators": 2000, "learning_rate": 0.05, "early_stopping_rounds": 50, "subsample": 0.8}


def embed(X, W):
    Z = X @ W
    return Z / Z.std(0, keepdims=True)


@jax.jit
@jax.grad
def gradient_of_error(W, X, y):
    held_out = min(len(y) // 4, MOST_HELD_OUT)
    Z = embed(X, W)
    model = jb.fit("squared", jb.dataset(Z[held_out:], y[held_out:]), INNER)
    return jnp.mean((model.predict(Z[:held_out], temperature=TEMPERATURE) - y[:held_out]) ** 2)


def learn_embedding(X, y, rng, steps=STEPS):
    """From the columns as they are, with other rows held out at each step."""
    W = jnp.eye(X.shape[1])
    optimiser = optax.adam(optax.cosine_decay_schedule(0.05, steps))
    state = optimiser.init(W)
    for _ in range(steps):
        order = rng.permutation(len(y))
        update, state = optimiser.update(gradient_of_error(W, X[order], y[order]), state)
        W = W + update
    return np.asarray(W)


def with_jaxboost(train, valid, X_test):
    data = jb.dataset(*train)
    watched = jb.dataset(*valid, like=data)
    models = [jb.fit("squared", data, jb.Config(max_depth=depth, **FINAL), valid=watched) for depth in DEPTHS]
    return min(models, key=lambda model: model.history["valid"].min()).predict(X_test)


def with_xgboost(train, valid, X_test):
    models = [xgboost.XGBRegressor(max_depth=depth, n_jobs=1, **FINAL) for depth in DEPTHS]
    for model in models:
        model.fit(*train, eval_set=[valid], verbose=False)
    return min(models, key=lambda model: model.best_score).predict(X_test)


def with_network(train, valid, X_test):
    """It holds out its own validation rows."""
    X, y = (np.concatenate(parts) for parts in zip(train, valid, strict=True))
    network = MLPRegressor(hidden_layer_sizes=(100, 100), max_iter=1000, early_stopping=True, random_state=0)
    return network.fit(X, y).predict(X_test)


def errors_of(X, y, seed):
    """Each method's test RMSE in standard deviations of y, on one random split into 60%, 20% and 20%."""
    rng = np.random.default_rng(seed)
    train, valid, test = np.split(rng.permutation(len(y)), [len(y) * 3 // 5, len(y) * 4 // 5])
    X = (X - X[train].mean(0)) / np.where(X[train].std(0) > 0, X[train].std(0), 1)
    y = (y - y[train].mean()) / y[train].std()
    rotated = X @ special_ortho_group.rvs(X.shape[1], random_state=rng)
    learned = X @ learn_embedding(X[train], y[train], rng)
    methods = {
        "XGBoost": (with_xgboost, X),
        "jaxboost": (with_jaxboost, X),
        "random axes": (with_jaxboost, rotated),
        "learned axes": (with_jaxboost, learned),
        "columns and learned axes": (with_jaxboost, np.hstack([X, learned])),
        "neural network": (with_network, X),
    }
    return {
        name: np.sqrt(np.mean((run((Z[train], y[train]), (Z[valid], y[valid]), Z[test]) - y[test]) ** 2))
        for name, (run, Z) in methods.items()
    }


def main(folder):
    rows = {}
    for name, target in TARGETS.items():
        table = pd.read_parquet(pathlib.Path(folder) / f"{name}.parquet")
        y = table.pop(target).to_numpy(float)
        errors = pd.DataFrame([errors_of(table.to_numpy(float), y, seed) for seed in SEEDS])
        rows[name] = {method: f"{column.mean():.3f} ± {column.std():.3f}" for method, column in errors.items()}
        print(name, rows[name], file=sys.stderr)
    print("Test RMSE in standard deviations of the target: the mean ± the standard deviation over splits.")
    print(pd.DataFrame(rows).T.to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Robust losses under label noise, on real tables: python examples/label_noise.py FOLDER

FOLDER holds a Parquet file for each of `TARGETS`. A share of the training and validation labels is flipped at random.
Every method stops early on those noisy validation labels, and is then scored on the true test labels.
"""

import pathlib
import sys

import jax.numpy as jnp
import numpy as np
import pandas as pd
import xgboost
from jax.nn import log_sigmoid, sigmoid

import jaxboost as jb

TARGETS = {"phoneme": "oral", "churn": "churn", "heloc": "RiskPerformance", "higgs7k": "signal"}
FLIPPED_SHARES = 0.0, 0.15, 0.3
SEEDS = range(10)
DEPTHS = 3, 6  # each method takes the one with the lower validation loss
SETTINGS = {"n_estimators": 1000, "learning_rate": 0.05, "early_stopping_rounds": 50, "subsample": 0.8}


def generalised_cross_entropy(raw, y, q=0.7):
    """Zhang and Sabuncu (2018). It is bounded, so a wrong label costs little."""
    return -jnp.expm1(q * log_sigmoid((2 * y - 1) * raw)) / q


def sigmoid_loss(raw, y):
    """Its values for the two labels add up to 1, so random flips do not move its minimum."""
    return sigmoid((1 - 2 * y) * raw)


def flipped_log_loss(raw, y, flips):
    """The likelihood of a label that was flipped with this chance."""
    return -jnp.log(flips + (1 - 2 * flips) * sigmoid((2 * y - 1) * raw))


def methods(share):
    """Each maps (train, valid, depth, seed) to its lowest validation loss and a function that gives raw scores."""

    def ours(loss):
        def run(train, valid, depth, seed):
            data = jb.dataset(*train)
            config = jb.Config(max_depth=depth, random_state=seed, **SETTINGS)
            model = jb.fit(loss, data, config, valid=jb.dataset(*valid, like=data))
            return model.history["valid"][model.n_rounds], model.predict_raw

        return run

    def with_xgboost(train, valid, depth, seed):
        model = xgboost.XGBClassifier(max_depth=depth, random_state=seed, enable_categorical=True, n_jobs=1, **SETTINGS)
        model.fit(*train, eval_set=[valid], verbose=False)
        return model.best_score, lambda X: model.predict(X, output_margin=True)

    return {
        "log loss": ours("logistic"),
        "XGBoost, log loss": with_xgboost,
        "generalised cross-entropy": ours(generalised_cross_entropy),
        "sigmoid loss": ours(sigmoid_loss),
        "log loss that knows the share": ours(jb.Loss(flipped_log_loss, {"flips": share})),
    }


def errors_of(X, y, share, seed):
    """Each method's test error in percent, on one random split into 60%, 20% and 20%."""
    rng = np.random.default_rng(seed)
    train, valid, test = np.split(rng.permutation(len(y)), [len(y) * 3 // 5, len(y) * 4 // 5])
    noisy = (y ^ (rng.random(len(y)) < share)).astype(int)
    parts = [(X.iloc[rows], noisy[rows]) for rows in (train, valid)]
    errors = {}
    for name, run in methods(share).items():
        _, predict = min((run(*parts, depth, seed) for depth in DEPTHS), key=lambda result: result[0])
        errors[name] = 100 * np.mean((predict(X.iloc[test]) > 0) != y[test])
    return errors


def main(folder):
    rows = {}
    for name, target in TARGETS.items():
        X = pd.read_parquet(pathlib.Path(folder) / f"{name}.parquet")
        y = pd.factorize(X.pop(target), sort=True)[0] == 1
        X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
        for share in FLIPPED_SHARES:
            errors = pd.DataFrame([errors_of(X, y, share, seed) for seed in SEEDS])
            changes = errors.drop(columns="log loss").sub(errors["log loss"], axis=0)
            row = {"log loss": f"{errors['log loss'].mean():.1f} ± {errors['log loss'].sem():.1f}"}
            rows[name, share] = row | {method: f"{c.mean():+.1f} ± {c.sem():.1f}" for method, c in changes.items()}
            print(name, share, rows[name, share], file=sys.stderr)
    print("Test error in percent under log loss, and each other method's change from it, ± one standard error.")
    print(pd.DataFrame(rows).T.to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])

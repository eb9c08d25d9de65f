"""Robust losses under label noise, on real tables: python examples/label_noise.py FOLDER

FOLDER holds a Parquet file for each of `TARGETS`. A share of the training and validation rows is given the target of a
random other row, so no wrong target can be told by its size. Every method stops early on the absolute error of those
noisy validation rows, and is then scored on the true test targets.
"""

import pathlib
import sys

import jax.numpy as jnp
import numpy as np
import pandas as pd
import xgboost
from jax.scipy.stats import norm

import jaxboost as jb

TARGETS = {"airfoil": "sound_pressure", "concrete": "strength"}
WRONG_SHARES = 0.0, 0.3
SEEDS = range(5)
SETTINGS = {"n_estimators": 1000, "max_depth": 6, "learning_rate": 0.1, "early_stopping_rounds": 50, "subsample": 0.8}
SLOPES = 0.1, 0.3, 1.0  # of XGBoost's pseudo-Huber loss; the validation rows choose one


def cauchy(raw, y, scale):
    return jnp.log(scale) + jnp.log1p(((raw - y) / scale) ** 2)


def mixture(raw, y, scale, share):
    """A target is near the prediction or, with the chance `share`, is drawn like any standardised target."""
    return -jnp.logaddexp(jnp.log1p(-share) + norm.logpdf(y, raw, scale), jnp.log(share) + norm.logpdf(y))


LOSSES = {
    "squared": "squared",
    "absolute": "absolute",
    "Cauchy, learned scale": jb.Loss(cauchy, {"scale": 1.0}, learn="scale"),
    "mixture, learned scale": jb.Loss(mixture, {"scale": 1.0, "share": 0.2}, learn="scale"),
}
OBJECTIVES = {
    "XGBoost, squared": [{"objective": "reg:squarederror"}],
    "XGBoost, absolute": [{"objective": "reg:absoluteerror"}],
    "XGBoost, pseudo-Huber": [{"objective": "reg:pseudohubererror", "huber_slope": slope} for slope in SLOPES],
}


def errors_of(X, y, share, seed):
    """Each method's test RMSE in standard deviations of y, on one random split into 60%, 20% and 20%."""
    rng = np.random.default_rng(seed)
    train, valid, test = np.split(rng.permutation(len(y)), [len(y) * 3 // 5, len(y) * 4 // 5])
    y = (y - y[train].mean()) / y[train].std()
    noisy = np.where(rng.random(len(y)) < share, rng.choice(y[train], len(y)), y)
    models = {}
    for name, choices in OBJECTIVES.items():
        tried = [xgboost.XGBRegressor(eval_metric="mae", n_jobs=1, **choice, **SETTINGS) for choice in choices]
        for model in tried:
            model.fit(X[train], noisy[train], eval_set=[(X[valid], noisy[valid])], verbose=False)
        models[name] = min(tried, key=lambda model: model.best_score)
    data = jb.dataset(X[train], noisy[train])
    watched = jb.dataset(X[valid], noisy[valid], like=data)
    for name, loss in LOSSES.items():
        models[name] = jb.fit(loss, data, jb.Config(**SETTINGS), valid=watched, metrics="mae")
    return {name: np.sqrt(np.mean((model.predict(X[test]) - y[test]) ** 2)) for name, model in models.items()}


def main(folder):
    rows = {}
    for name, target in TARGETS.items():
        table = pd.read_parquet(pathlib.Path(folder) / f"{name}.parquet")
        y = table.pop(target).to_numpy(float)
        for share in WRONG_SHARES:
            errors = pd.DataFrame([errors_of(table.to_numpy(float), y, share, seed) for seed in SEEDS])
            rows[name, share] = {
                method: f"{column.mean():.3f} ± {column.std():.3f}" for method, column in errors.items()
            }
            print(name, share, rows[name, share], file=sys.stderr)
    print("Test RMSE in standard deviations of the target: the mean ± the standard deviation over splits.")
    print(pd.DataFrame(rows).T.to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])

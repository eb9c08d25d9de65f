"""What cross-validation and metrics cost: python benchmarks/judging.py DATA_FOLDER

Five folds of 100 rounds at depth 6, binning included; and what a metric on 50,000 validation rows adds to each round.
Each library runs in a process of its own.
"""

import subprocess
import sys
import time

import numpy as np
import tables
from speed import best_of

METRICS = ["auc", "aucpr", "logloss", "error", "rmse"]
XGBOOST = {"objective": "binary:logistic", "eta": 0.1}


def synthetic(rows):
    X, signal = tables.synthetic(rows, 28)
    return X, (signal + np.random.default_rng(1).logistic(size=rows) > 0).astype(np.float32)


def real(folder, name):
    X, table, entry = tables.load(folder, name)
    return tables.as_codes(X), table[entry["target"]].astype("category").cat.codes.to_numpy(np.float32)


def jaxboost():
    import jaxboost as jb

    def fit(X, y, X_val, y_val, metric):
        train = jb.dataset(X, y)
        valid = jb.dataset(X_val, y_val, like=train)
        return lambda: jb.fit("logistic", train, valid=valid, metrics=metric)

    return lambda X, y: jb.cv("logistic", jb.dataset(X, y)), fit


def xgboost():
    import xgboost as xgb

    def fit(X, y, X_val, y_val, metric):
        train = xgb.QuantileDMatrix(X, y)
        evals = [(xgb.QuantileDMatrix(X_val, y_val, ref=train), "valid")]
        chosen = {"eval_metric": metric} if metric else {"disable_default_eval_metric": True}
        return lambda: xgb.train(XGBOOST | chosen, train, 100, evals=evals, verbose_eval=False)

    return lambda X, y: xgb.cv(XGBOOST, xgb.DMatrix(X, y), 100, nfold=5), fit


def lightgbm():
    import lightgbm as lgb

    settings = {"objective": "binary", "max_depth": 6, "num_leaves": 64, "verbose": -1}
    return lambda X, y: lgb.cv(settings, lgb.Dataset(X, y), 100, nfold=5), None


def measure(folder, library):
    cv, fit = {"jaxboost": jaxboost, "xgboost": xgboost, "lightgbm": lightgbm}[library]()
    cases = {name: real(folder, name) for name in ("higgs7k", "adult")} | {"200k × 28": synthetic(200_000)}
    for name, (X, y) in cases.items():
        start = time.perf_counter()
        cv(X, y)
        first = time.perf_counter() - start
        warm = best_of(lambda X=X, y=y: cv(X, y), 0, 1) if library == "jaxboost" else first
        print(f"{library:9} cv of {name:12} first {first:6.2f} s, warm {warm:6.2f} s", flush=True)
    if fit is not None:
        X, y = synthetic(60_000)
        seconds = {}
        for metric in None, *METRICS:
            run = fit(X[:10_000], y[:10_000], X[10_000:], y[10_000:], metric)
            seconds[metric] = best_of(run, np.inf, 4)
        print(f"{library:9} ms a round:", {name: round(10 * (seconds[name] - seconds[None]), 2) for name in METRICS})


if __name__ == "__main__":
    if sys.argv[2:]:
        measure(*sys.argv[1:])
    else:
        for library in "jaxboost", "xgboost", "lightgbm":
            subprocess.run([sys.executable, __file__, sys.argv[1], library], check=True)

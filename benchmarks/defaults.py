"""Every library with its default settings: python benchmarks/defaults.py DATA_FOLDER [SUITE ...]

The score is a test loss on a shuffled quarter of the rows; tables under 2,000 rows average three shuffles. Each library
fits each case in a process of its own. "Fresh" is that process from its start to the end of its first fit, and "warm"
is its last fit. A ratio is ours over the rival's.
"""

import argparse
import json
import pathlib
import pickle
import subprocess
import sys
import time

STARTED = time.perf_counter()

import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
import tables  # noqa: E402

SUITES = {
    "developed": [
        "employee_salaries",
        "midwest_survey",
        "movielens",
        "maize_yield",
        "hr_job_change",
        "kc_house",
        "churn",
        "ames",
        "bank_marketing",
        "credit_g",
        "splice",
        "hpc_jobs",
        "abalone",
        "airfoil",
        "pol",
        "elevators",
        "phoneme",
        "vehicle",
        "heloc",
    ],
    "set-aside": [
        "concrete",
        "energy",
        "power",
        "wine_red",
        "yacht",
        "kin8nm",
        "california",
        "diamonds",
        "adult",
        "higgs7k",
    ],
    "losses": [
        *(f"{table}:{loss}" for table in ("abalone", "california", "concrete") for loss in ("absolute", "quantile")),
        *(f"{table}:{loss}" for table in ("abalone", "kc_house", "datacar") for loss in ("poisson", "tweedie")),
    ],
    "classes": ["letter"],
    "large": ["synthetic"],
    "constant": ["datacar:poisson", "noise:absolute"],
}
RIVALS = {"classes": ["xgboost", "lightgbm"], "constant": ["constant"]}
CATBOOST_LOSSES = {
    "absolute": "MAE",
    "quantile": "Quantile:alpha=0.9",
    "poisson": "Poisson",
    "tweedie": "Tweedie:variance_power=1.5",
}


def formula(loss, xp):
    """Of the raw score. The last two are deviances, so that a perfect prediction scores 0."""
    return {
        "absolute": lambda f, y: abs(f - y),
        "quantile": lambda f, y: xp.maximum(0.9 * (y - f), 0.1 * (f - y)),
        "poisson": lambda f, y: xp.exp(f) - y - y * (f - xp.log(xp.where(y > 0, y, 1))),
        "tweedie": lambda f, y: (xp.exp(f / 4) - xp.sqrt(y) * xp.exp(-f / 4)) ** 2,
    }[loss]


def splits(folder, name, first_seed):
    if name == "synthetic":
        X, signal = tables.synthetic(1_250_000, 28)
        y = (signal + np.random.default_rng(1).logistic(size=len(X)) > 0).astype(int)
        yield True, X[:1_000_000], y[:1_000_000], X[1_000_000:], y[1_000_000:]
        return
    X, table, entry = tables.load(folder, "california" if name == "noise" else name)
    has_classes = entry["task"] in ("binary", "multiclass")
    y = table[entry["target"]]
    y = y.astype("category").cat.codes.to_numpy(int) if has_classes else y.to_numpy(float)
    y = np.random.default_rng(0).normal(size=len(y)) if name == "noise" else y
    for seed in range(first_seed, first_seed + (3 if len(y) < 2000 else 1)):
        train, test = np.split(np.random.RandomState(seed).permutation(len(y)), [int(0.75 * len(y))])
        yield has_classes, X.iloc[train], y[train], X.iloc[test], y[test]


def contender(library, has_classes, loss, X):
    """An estimator, and how it wants a table."""
    if library == "jaxboost":
        import jax.numpy as jnp

        import jaxboost as jb

        given = {"loss": formula(loss, jnp)} if loss else {}
        return (jb.JaxBoostClassifier if has_classes else jb.JaxBoostRegressor)(**given), lambda X: X
    if library == "constant":
        import jax.numpy as jnp

        import jaxboost as jb

        return jb.JaxBoostRegressor(loss=formula(loss, jnp), n_estimators=0), lambda X: X
    if library == "xgboost":
        import xgboost

        return (xgboost.XGBClassifier if has_classes else xgboost.XGBRegressor)(enable_categorical=True), lambda X: X
    if library == "lightgbm":
        import lightgbm

        return (lightgbm.LGBMClassifier if has_classes else lightgbm.LGBMRegressor)(verbose=-1), lambda X: X
    import catboost

    text = list(X.select_dtypes("category")) if isinstance(X, pd.DataFrame) else []
    given = {"loss_function": CATBOOST_LOSSES[loss]} if loss else {}
    kind = catboost.CatBoostClassifier if has_classes else catboost.CatBoostRegressor
    estimator = kind(cat_features=text, verbose=0, allow_writing_files=False, **given)
    return estimator, lambda X: X.assign(**{name: X[name].astype(object).map(str) for name in text}) if text else X


def measure(folder, case, library, first_seed):
    name, _, loss = case.partition(":")
    result = {}
    scores = []
    for has_classes, X, y, X_test, y_test in splits(folder, name, first_seed):
        estimator, prepared = contender(library, has_classes, loss, X)
        X, X_test = prepared(X), prepared(X_test)
        for _ in range(2 if library == "jaxboost" and not scores else 1):  # only ours has anything to warm
            start = time.perf_counter()
            estimator.fit(X, y)
            result["warm"] = time.perf_counter() - start
            result.setdefault("fresh", time.perf_counter() - STARTED)
        predict = estimator.predict_proba if has_classes else estimator.predict
        raw = {"prediction_type": "RawFormulaVal"} if library == "catboost" and loss else {}
        predict(X_test, **raw)
        start = time.perf_counter()
        predicted = predict(X_test, **raw)
        result["predict"] = time.perf_counter() - start
        if has_classes:
            scores.append(-np.log(np.maximum(predicted[np.arange(len(y_test)), y_test], 1e-15)).mean())
        else:
            scores.append(formula(loss, np)(predicted, y_test).mean() if loss else np.hypot.reduce(predicted - y_test))
    return result | {"loss": float(np.mean(scores)), "bytes": size_of(library, estimator)}


def size_of(library, estimator):
    if library != "jaxboost":
        return len(pickle.dumps(estimator))
    import tempfile

    import jaxboost as jb

    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder) / "model"
        jb.save(estimator.model_, path)
        return path.stat().st_size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("suites", nargs="*", default=list(SUITES), help=", ".join(SUITES))
    parser.add_argument("--seed", type=int, default=0, help="of the first shuffle")
    parser.add_argument("--rivals", type=pathlib.Path, help="a JSON file that keeps their results between runs")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(options.folder, *options.one, options.seed)))
        return
    kept = json.loads(options.rivals.read_text()) if options.rivals and options.rivals.exists() else {}

    def run(case, library):
        command = [sys.executable, __file__, options.folder, "--seed", str(options.seed), "--one", case, library]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])

    for suite in options.suites:
        ratios = {}
        for case in SUITES[suite]:
            ours = pd.Series(run(case, "jaxboost"))
            for rival in RIVALS.get(suite, ["catboost"]):
                key = f"{case} {rival} {options.seed}"
                kept[key] = kept.get(key) or run(case, rival)
                ratios[key] = ours / pd.Series(kept[key])
                print(f"{key:36}", ratios[key].round(3).to_dict(), f"ours warm {ours['warm']:.2f} s", flush=True)
                if options.rivals:
                    options.rivals.write_text(json.dumps(kept))
        ratios = pd.DataFrame(ratios).T
        print(f"{suite}: geometric mean", np.exp(np.log(ratios).mean()).round(3).to_dict())
        print(f"{suite}: highest", ratios.max().round(3).to_dict())


if __name__ == "__main__":
    main()

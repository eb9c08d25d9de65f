"""What serving a model costs, beside LightGBM and XGBoost: python benchmarks/serving.py DATA_FOLDER

One row's latency, the time from starting Python to a first prediction, the size of a file with a column of 20,000
categories, SHAP interactions, and prediction from a wide sparse matrix. Where a time is compared, jaxboost runs the
rival's own trees, imported. Each library is timed in a process of its own.
"""

import argparse
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import pandas as pd
import tables
from scipy import sparse

COLD_RUNS = 5
INTERACTION_ROWS = 1000
FIRST_PREDICTION = {
    "jaxboost, a model": "import jaxboost as jb; jb.load('adult.jaxboost').predict({record})",
    "jaxboost, an estimator": "import jaxboost as jb; jb.load('classifier.jaxboost').predict_proba({record})",
    "LightGBM": "import lightgbm as lgb, numpy as np; lgb.Booster(model_file='adult.txt').predict(np.array([{codes}]))",
    "LightGBM without scikit-learn and pandas": (
        "import sys; sys.modules.update(sklearn=None, pandas=None); import lightgbm as lgb, numpy as np; "
        "lgb.Booster(model_file='adult.txt').predict(np.array([{codes}]))"
    ),
}


def adult(data):
    X, table, entry = tables.load(data, "adult")
    return X, table[entry["target"]].astype("category").cat.codes


def wide_sparse():
    rng = np.random.default_rng(0)
    X = sparse.random_array((50_000, 20_000), density=0.001, format="csr", rng=rng)
    return sparse.csr_matrix(X), X @ (rng.normal(size=20_000) * 10) + rng.normal(size=50_000)


def report(name, run, calls=1):
    """The first call, and the best of three later batches."""
    times = []
    for count in 1, calls, calls, calls:
        start = time.perf_counter()
        for _ in range(count):
            run()
        times.append((time.perf_counter() - start) / count)
    print(f"{name:60} first {1000 * times[0]:10.3f} ms   warm {1000 * min(times[1:]):10.3f} ms", flush=True)


def prepare(data, folder):
    import lightgbm as lgb
    import xgboost as xgb

    import jaxboost as jb

    X, y = adult(data)
    lgb.LGBMClassifier(verbose=-1).fit(X, y).booster_.save_model(folder / "adult.txt")
    jb.save(jb.from_lightgbm(folder / "adult.txt"), folder / "adult.jaxboost")
    jb.save(jb.JaxBoostClassifier(n_estimators=100).fit(X, y), folder / "classifier.jaxboost")
    X, signal = tables.synthetic(20_000, 28)
    xgb.train({"eta": 0.1}, xgb.DMatrix(X, signal), 100).save_model(folder / "dense.ubj")
    lgb.train({"verbose": -1, "min_data_in_leaf": 5}, lgb.Dataset(*wide_sparse())).save_model(folder / "sparse.txt")

    rng = np.random.default_rng(0)
    shop = rng.integers(20_000, size=200_000)
    X, signal = tables.synthetic(len(shop), 5)
    X = pd.DataFrame(X).add_prefix("x").assign(shop=pd.Categorical([f"shop{code}" for code in shop]))
    y = signal + rng.normal(size=20_000)[shop] + rng.normal(size=len(shop))
    lgb.LGBMRegressor(verbose=-1).fit(X, y).booster_.save_model(folder / "shops.txt")
    jb.save(jb.fit("squared", jb.dataset(X, y)), folder / "shops.jaxboost")
    for library, name in ("jaxboost", "shops.jaxboost"), ("LightGBM", "shops.txt"):
        print(f"{library + ': file of 100 rounds on 20,000 categories':60} {(folder / name).stat().st_size:12,} bytes")


def jaxboost(data, folder):
    import jaxboost as jb

    frame = adult(data)[0].iloc[[0]]
    record = frame.iloc[0].to_dict()
    model, classifier = jb.load(folder / "adult.jaxboost"), jb.load(folder / "classifier.jaxboost")
    for name, row in ("a one-row frame", frame), ("a dict", record), ("a list of one record", [record]):
        report(f"jaxboost: {name}", lambda row=row: model.predict(row), 500)
        report(f"jaxboost: {name}, by an estimator", lambda row=row: classifier.predict_proba(row), 500)
    model, X = jb.from_xgboost(folder / "dense.ubj"), tables.synthetic(INTERACTION_ROWS, 28)[0]
    report(f"jaxboost: SHAP interactions of {INTERACTION_ROWS} rows", lambda: jb.shap_interactions(model, X))
    model, X = jb.from_lightgbm(folder / "sparse.txt"), wide_sparse()[0]
    report("jaxboost: 50,000 sparse rows of 20,000 columns", lambda: model.predict(X))


def lightgbm(data, folder):
    import lightgbm as lgb

    frame, model = adult(data)[0].iloc[[0]], lgb.Booster(model_file=folder / "adult.txt")
    report("LightGBM: a one-row frame", lambda: model.predict(frame, num_threads=1), 200)
    model, X = lgb.Booster(model_file=folder / "sparse.txt"), wide_sparse()[0]
    report("LightGBM: 50,000 sparse rows of 20,000 columns", lambda: model.predict(X))


def xgboost(data, folder):
    import xgboost as xgb

    model, X = xgb.Booster(model_file=folder / "dense.ubj"), tables.synthetic(INTERACTION_ROWS, 28)[0]
    report(
        f"XGBoost: SHAP interactions of {INTERACTION_ROWS} rows",
        lambda: model.predict(xgb.DMatrix(X), pred_interactions=True),
    )


def first_predictions(data, folder):
    """The median of a few processes, with the kernels already in the disk cache."""
    frame = adult(data)[0].dropna().iloc[[0]]
    row = {"record": frame.to_dict("records")[0], "codes": tables.as_codes(frame)[0].tolist()}
    for name, script in FIRST_PREDICTION.items():
        times = []
        for _ in range(COLD_RUNS):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", script.format(**row)], cwd=folder, check=True)
            times.append(time.perf_counter() - start)
        print(f"{name + ': start to prediction':60} {statistics.median(times):10.3f} s", flush=True)


STEPS = {step.__name__: step for step in (prepare, jaxboost, lightgbm, xgboost, first_predictions)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with a catalog.json")
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.step:
        STEPS[arguments.step[0]](arguments.data, pathlib.Path(arguments.step[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            for step in STEPS:
                subprocess.run([sys.executable, __file__, arguments.data, "--step", step, folder], check=True)

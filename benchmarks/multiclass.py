"""Time to the best rival's default log loss on `letter` and `mnist5k`: python benchmarks/multiclass.py DATA_FOLDER

XGBoost and LightGBM run 100 rounds with their default settings. jaxboost runs at XGBoost's default rate of 0.3 and at
its own of 0.1, for the fewest rounds that come within 2% of the better of the two. Each has a process of its own.
"""

import json
import subprocess
import sys

import numpy as np
import tables
from sklearn.metrics import log_loss
from speed import timed


def measure(folder, name, library, goal):
    frame, whole, entry = tables.load(folder, name)
    X, y, rows = tables.as_codes(frame), whole[entry["target"]].factorize(sort=True)[0], len(frame) * 4 // 5
    X, y, X_test, y_test, classes = X[:rows], y[:rows], X[rows:], y[rows:], entry["n_classes"]
    if library == "XGBoost":
        import xgboost as xgb

        seconds, model = timed(
            lambda: xgb.train({"objective": "multi:softprob", "num_class": classes}, xgb.QuantileDMatrix(X, y), 100)
        )
        return seconds, log_loss(y_test, model.inplace_predict(X_test)), 100
    if library == "LightGBM":
        import lightgbm as lgb

        seconds, model = timed(
            lambda: lgb.train({"objective": "multiclass", "num_class": classes, "verbose": -1}, lgb.Dataset(X, y))
        )
        return seconds, log_loss(y_test, model.predict(X_test)), 100
    import jaxboost as jb

    loss, rate, data = jb.losses.softmax(classes), float(library.split()[1]), jb.dataset(X, y)
    config, valid = (
        jb.Config(learning_rate=rate, n_estimators=500, early_stopping_rounds=20),
        jb.dataset(X_test, y_test, like=data),
    )
    curve = jb.fit(loss, data, config, valid=valid, callback=lambda model: model.history["valid"][-1] <= goal).history[
        "valid"
    ]
    rounds = int(np.maximum(curve, goal).argmin())
    jb.fit(loss, data, jb.Config(n_estimators=1))
    seconds, _ = timed(lambda: jb.fit(loss, jb.dataset(X, y), jb.Config(learning_rate=rate, n_estimators=rounds)))
    return seconds, float(curve[rounds]), rounds


def main(folder):
    for name in "letter", "mnist5k":
        goal = np.inf
        for library in "XGBoost", "LightGBM", "jaxboost 0.3", "jaxboost 0.1":
            printed = subprocess.check_output([sys.executable, __file__, folder, name, library, str(goal)])
            seconds, loss, rounds = json.loads(printed.splitlines()[-1])
            print(f"{name:8} {library:13} {rounds:4} rounds {seconds:7.2f} s  log loss {loss:.4f}", flush=True)
            goal = goal if library.startswith("jaxboost") else min(goal, 1.02 * loss)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        print(json.dumps(measure(*sys.argv[1:4], float(sys.argv[4]))))
    else:
        main(sys.argv[1])

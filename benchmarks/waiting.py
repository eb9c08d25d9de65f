"""Seconds from starting Python to the answer, for whole scripts: python benchmarks/waiting.py [--scripts NAME ...]

Each run is a process of its own. jaxboost has a cache in which it has been used once, on another table; the script
"again" also finds its own earlier run there, and "first use" finds nothing. A time is the median of `--repeats` runs.
"""

import argparse
import os
import pathlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np


def table(rows, features, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, features), np.float32)
    signal = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + X[:, 3] + 0.2 * X[:, 4:].sum(1)
    return X, (signal + rng.normal(size=rows)).astype(np.float32)


def six_losses():
    import jax.numpy as jnp

    return [
        lambda f, y: (f - y) ** 2,
        lambda f, y: jnp.where(f > y, 0.2, 0.8) * (f - y) ** 2,
        lambda f, y: jnp.sqrt(4 + (f - y) ** 2),
        lambda f, y: abs(f - y),
        lambda f, y: jnp.maximum(0.9 * (y - f), 0.1 * (f - y)),
        lambda f, y: jnp.maximum(abs(f - y) - 0.3, 0),
    ]


def twelve_trials(features):
    """Depth, leaves, columns and whether feature 3 is monotone."""
    depths = [4, 6, 8, 5, 7, 10, 3, 6, 9, 8, 5, 12]
    leaves = [None, None, 63, None, 40, 100, None, 31, 127, None, 20, 50]
    return [
        (depth, most, features - trial % 4 * 2, trial % 3 == 1)
        for trial, (depth, most) in enumerate(zip(depths, leaves, strict=True))
    ]


def windows(rows):
    return [rows * part // 10 for part in range(3, 9)]


def lightgbm_train(X, y, rounds=100, **settings):
    import lightgbm

    more = {name: settings.pop(name) for name in ("valid", "init_model", "group") if name in settings}
    data = lightgbm.Dataset(X, y, group=more.pop("group", None))
    if "valid" in more:
        more["valid_sets"] = [lightgbm.Dataset(*more.pop("valid"), reference=data)]
        more["callbacks"] = [lightgbm.early_stopping(20, verbose=False)]
    return lightgbm.train({"max_depth": 6, "num_leaves": 64, "verbose": -1} | settings, data, rounds, **more)


def used_once(library, scale):
    import jaxboost as jb

    X, y = table(3000, 7, seed=1)
    jb.fit(lambda f, y: (f - y) ** 2 / 2, jb.dataset(X, y)).predict(X)


def again(library, scale):
    X, y = table(int(120_000 * scale), 31)
    y = y > 0
    if library == "rival":
        import xgboost

        xgboost.train({"objective": "binary:logistic", "eta": 0.1}, xgboost.QuantileDMatrix(X, y), 100).inplace_predict(
            X
        )
        return
    import jax

    import jaxboost as jb

    jb.fit(lambda f, y: jax.nn.softplus(f) - y * f, jb.dataset(X, y)).predict(X)


def losses(library, scale):
    import jax

    X, y = table(int(15_000 * scale), 20)
    if library == "rival":
        for loss in six_losses():
            gradient = jax.jit(jax.vmap(jax.grad(loss)))

            def objective(raw, _, gradient=gradient):
                return np.asarray(gradient(raw, y)), np.ones(len(y))

            lightgbm_train(X, y, objective=objective).predict(X)
        return
    import jaxboost as jb

    data = jb.dataset(X, y)
    for loss in six_losses():
        jb.fit(loss, data).predict(X)


def trials(library, scale):
    X, y = table(int(30_000 * scale), 24)
    for depth, leaves, columns, is_monotone in twelve_trials(X.shape[1]):
        signs = [int(is_monotone and feature == 3) for feature in range(columns)]
        own = X[:, :columns]
        if library == "rival":
            settings = {"max_depth": depth, "num_leaves": leaves or 2**depth, "monotone_constraints": signs}
            lightgbm_train(own, y, 300, **settings).predict(own)
            continue
        import jaxboost as jb

        config = jb.Config(n_estimators=300, max_depth=depth, max_leaves=leaves, monotone_constraints=signs)
        jb.fit("squared", jb.dataset(own, y), config).predict(own)


def time_windows(library, scale):
    X, y = table(int(40_000 * scale), 16)
    for end in windows(len(y)):
        if library == "rival":
            lightgbm_train(X[:end], y[:end]).predict(X[end:])
            continue
        import jaxboost as jb

        jb.fit("squared", jb.dataset(X[:end], y[:end])).predict(X[end:])


def validated(library, scale):
    X, y = table(int(40_000 * scale), 18)
    cut = len(y) * 3 // 4
    if library == "rival":
        lightgbm_train(X[:cut], y[:cut], 500, valid=(X[cut:], y[cut:]))
        return
    import jaxboost as jb

    train = jb.dataset(X[:cut], y[:cut])
    valid = jb.dataset(X[cut:], y[cut:], like=train)
    jb.fit("squared", train, jb.Config(n_estimators=500, early_stopping_rounds=20), valid=valid)


def continued(library, scale):
    X, y = table(int(20_000 * scale), 14)
    if library == "rival":
        lightgbm_train(X, y, init_model=lightgbm_train(X, y))
        return
    import jaxboost as jb

    data = jb.dataset(X, y)
    jb.fit("squared", data, init_model=jb.fit("squared", data))


def grouped(library, scale):
    X, y = table(int(1000 * scale) * 16, 22)
    grades = np.digitize(y, [-1, 0, 1, 2])
    if library == "rival":
        lightgbm_train(X, grades, objective="lambdarank", group=[16] * (len(y) // 16))
        return
    import jaxboost as jb

    jb.fit("pairwise", jb.dataset(X, grades, groups=np.arange(len(y)) // 16))


def whole_data_set(library, scale):
    X, y = table(int(12_000 * scale), 13)
    times = np.exp(y / 2)
    if library == "rival":
        import xgboost

        xgboost.train({"objective": "survival:cox", "eta": 0.1}, xgboost.DMatrix(X, times), 100)
        return
    import jaxboost as jb

    jb.fit("cox", jb.dataset(X, times, extra={"event": np.ones(len(y))}))


def vector(library, scale):
    X, y = table(int(14_000 * scale), 15)
    classes = np.digitize(y, [-1.5, -0.5, 0.5, 1.5])
    if library == "rival":
        lightgbm_train(X, classes, objective="multiclass", num_class=5)
        return
    import jaxboost as jb

    jb.fit(jb.losses.softmax(5), jb.dataset(X, classes))


def distribution(library, scale):
    X, y = table(int(2000 * scale), 9)
    if library == "rival":
        import ngboost

        ngboost.NGBRegressor(verbose=False).fit(X, y)
        return
    import jaxboost as jb

    jb.JaxBoostDistributionRegressor().fit(X, y)


SCRIPTS = {
    "first use": (again, "XGBoost"),
    "again": (again, "XGBoost"),
    "losses": (losses, "LightGBM"),
    "trials": (trials, "LightGBM"),
    "windows": (time_windows, "LightGBM"),
    "validated": (validated, "LightGBM"),
    "continued": (continued, "LightGBM"),
    "grouped": (grouped, "LightGBM"),
    "data set": (whole_data_set, "XGBoost"),
    "vector": (vector, "LightGBM"),
    "distribution": (distribution, "NGBoost"),
}


def seconds(script, library, scale, cache):
    command = [sys.executable, __file__, "--run", script.__name__, library, "--scale", str(scale)]
    began = time.perf_counter()
    subprocess.run(command, env=os.environ | {"JAXBOOST_CACHE_DIR": str(cache)}, check=True)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", nargs="*", default=list(SCRIPTS), choices=list(SCRIPTS), metavar="NAME")
    parser.add_argument("--scale", type=float, default=1.0, help="of the number of rows")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        return globals()[options.run[0]](options.run[1], options.scale)
    print("script, jaxboost s, rival s, ratio, rival")
    with tempfile.TemporaryDirectory() as folder:
        used = pathlib.Path(folder, "used")
        used.mkdir(mode=0o700)
        seconds(used_once, "jaxboost", 1, used)
        for name in options.scripts:
            script, rival = SCRIPTS[name]
            times = []
            for repeat in range(options.repeats):
                cache = pathlib.Path(folder, name if name == "again" else f"{name} {repeat}")
                if name != "first use" and not cache.exists():
                    shutil.copytree(used, cache)
                if name == "again" and repeat == 0:
                    seconds(script, "jaxboost", options.scale, cache)
                times.append([seconds(script, library, options.scale, cache) for library in ("jaxboost", "rival")])
            ours, theirs = map(statistics.median, zip(*times, strict=True))
            print(f"{name:13} {ours:6.2f} {theirs:6.2f} {ours / theirs:5.2f}  {rival}", flush=True)


if __name__ == "__main__":
    main()

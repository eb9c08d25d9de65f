"""Seconds from raw input to a model, and to predictions: python benchmarks/speed.py DATA_FOLDER [--chart FILE]

Every library runs each case in a process of its own, on all cores. A warm time is the best of 3 s of repeats after
the first call. Other libraries compile nothing, so a first call of theirs that takes over 20 s is not repeated.
Memory is read from Linux's /proc.
"""

import argparse
import json
import pathlib
import re
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import tables
from contenders import CONTENDERS, Job
from scipy.special import logsumexp

CASES = {
    "1M × 28": {"shape": (1_000_000, 28)},
    "50k × 500": {"shape": (50_000, 500)},
    "flights": {"table": "flights"},
    "flights, depth 10": {"table": "flights", "depth": 10},
    "adult": {"table": "adult"},
    "adult, depth 10": {"table": "adult", "depth": 10},
    "flights frame": {"table": "flights", "frame": True},
    "adult frame": {"table": "adult", "frame": True},
    "adult one-hot": {"table": "adult", "one_hot": True},
    "diamonds": {"table": "diamonds"},
    "higgs7k": {"table": "higgs7k"},
    "10k × 28": {"shape": (10_000, 28)},
    "100k × 28": {"shape": (100_000, 28)},
    "200k × 8, depth 4": {"shape": (200_000, 8), "depth": 4},
    "100k × 28, depth 12": {"shape": (100_000, 28), "depth": 12, "rounds": 30},
    "10k × 2000": {"shape": (10_000, 2000), "rounds": 10},
    "10M × 28": {"shape": (10_000_000, 28), "rounds": 10},
    "100k skewed": {"shape": (100_000, 28, "skewed")},
    "100k few-valued": {"shape": (100_000, 28, "few-valued")},
    "100k 90% zeros": {"shape": (100_000, 28, "sparse")},
    "100k missing": {"shape": (100_000, 28, "missing")},
    "100k sampled": {"shape": (100_000, 28), "sample": 0.5},
    "100k validated": {"shape": (100_000, 28), "validate": True},
    "1M × 28 absolute": {"shape": (1_000_000, 28), "loss": "absolute", "rounds": 30},
    "1M × 28 quantile": {"shape": (1_000_000, 28), "loss": "quantile", "rounds": 30},
    "letter": {"table": "letter"},
}
CORE = list(CASES)[:6]
LOSSES = {
    "logistic": lambda f, y: np.logaddexp(f, 0) - y * f,
    "squared": lambda f, y: (f - y) ** 2,
    "absolute": lambda f, y: abs(f - y),
    "quantile": lambda f, y: np.maximum(0.9 * (y - f), 0.1 * (f - y)),
    "softmax": lambda f, y: logsumexp(f, 1) - f[np.arange(len(y)), y.astype(int)],
}


def make_job(folder, shape=None, table=None, frame=False, one_hot=False, loss="logistic", **settings):
    if shape:
        rows, rng = shape[0], np.random.default_rng(1)
        X, signal = tables.synthetic(rows + 50_000, *shape[1:])
        y = signal + rng.logistic(size=len(X))
        y = (y > 0 if loss == "logistic" else y).astype(np.float32)
        return Job(X[:rows], y[:rows], X[rows:], y[rows:], loss, **settings)
    X, whole, entry = tables.load(folder, table)
    loss, y = {"binary": "logistic", "multiclass": "softmax"}.get(entry["task"], "squared"), whole[entry["target"]]
    y = (y.factorize(sort=True)[0] if loss == "softmax" else y.to_numpy()).astype(np.float32)
    X = pd.get_dummies(X) if one_hot else X
    X, (train, test) = X.iloc if frame else tables.as_codes(X), tables.split(len(y), 0)
    return Job(X[train], y[train], X[test], y[test], loss, **settings)


def timed(run):
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def best_of(run, seconds, most):
    times = [timed(run)[0]]
    while sum(times) < seconds and len(times) < most:
        times.append(timed(run)[0])
    return min(times)


def peak_mib():
    return int(re.search(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1]) / 1024


def measure(job, library):
    if (contender := CONTENDERS[library](job)) is None:
        return None
    fit, predict = contender
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # forget the peak of making the data
    before = peak_mib()
    first, model = timed(fit)
    memory = peak_mib() - before
    warm = first if first > 20 and library != "jaxboost" else best_of(fit, 3, 50)
    loss = LOSSES[job.loss](np.asarray(predict(model, job.X_test), float), job.y_test).mean()
    row = job.X_test[:1]
    batch, one = best_of(lambda: predict(model, job.X_test), 0.3, 50), best_of(lambda: predict(model, row), 0.05, 200)
    return {"first": first, "warm": warm, "loss": loss, "batch": batch, "row": one, "memory": memory}


def in_own_process(folder, case, library):
    command = [sys.executable, __file__, folder, "--cases", case, "--only", library]
    # Quantized LightGBM fails a check of its own now and then. Its error is shown, and its cell left out.
    run = subprocess.run(command, stdout=subprocess.PIPE, check=library != "LightGBM quantized")
    return None if run.returncode else json.loads(run.stdout.splitlines()[-1])


def lead(found, what, among):
    """How many times faster jaxboost is than the fastest of these."""
    return min(found[library][what] for library in among if library in found) / found["jaxboost"][what]


def draw(results, path):
    from matplotlib.figure import Figure

    axes, places = (
        Figure(figsize=(7.5, 1.3 + 0.27 * len(results)), layout="constrained").subplots(),
        np.arange(len(results)),
    )
    for library, marker in zip(list(CONTENDERS)[1:], "os^vD", strict=True):
        times = [lead(found, "warm", [library]) if library in found else np.nan for found in results.values()]
        axes.plot(times, places, marker, label=library, markersize=5, alpha=0.8)
    axes.axvline(1, color="black")
    axes.axvline(2, color="grey", linestyle=":")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set(yticks=places, yticklabels=list(results), ylim=(len(results) - 0.5, -0.5))
    axes.set_xlabel("Warm fit time over jaxboost's. Right of the solid line, jaxboost is faster.")
    axes.grid(axis="y", alpha=0.2)
    axes.figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize=9)
    axes.figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--cases", nargs="*", default=list(CASES), choices=list(CASES), metavar="CASE")
    parser.add_argument("--core", dest="cases", action="store_const", const=CORE, help="only the first six cases")
    parser.add_argument("--only", choices=list(CONTENDERS), help="run one library on one case here, and print JSON")
    parser.add_argument("--chart")
    options, results = parser.parse_args(), {}
    if options.only:
        return print(json.dumps(measure(make_job(options.folder, **CASES[options.cases[0]]), options.only)))
    print("case, library, first s, warm s, test loss, batch prediction ms, one row µs, added peak MiB")
    for case in options.cases:
        results[case] = {}
        for library in CONTENDERS:
            if library == "CatBoost" and case not in CORE:  # to keep the run short
                continue
            if found := in_own_process(options.folder, case, library):
                results[case][library] = found
                line = "{first:7.2f} {warm:7.3f} {loss:11.5g} {0:8.1f} {1:7.0f} {memory:6.0f}"
                print(
                    f"{case:20} {library:19}",
                    line.format(1e3 * found["batch"], 1e6 * found["row"], **found),
                    flush=True,
                )
    for title, among in ("XGBoost, LightGBM, CatBoost", list(CONTENDERS)[1:4]), ("all", list(CONTENDERS)[1:]):
        leads = [lead(found, "warm", among) for found in results.values()]
        print(f"Lead over {title}: geometric mean {np.exp(np.log(leads).mean()):.2f}, least {min(leads):.2f}")
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()

"""Memory on large tables, beside the leanest rival: python benchmarks/memory.py [case ...] [--scale 0.1]

Each library runs in a process of its own. Memory is the rise of its peak over the input, from raw input to a model.
jaxboost runs once before, so that its kernels and stages are in the disk cache, and its time is that of a second fit.
The case "disk" is long, so it is run just once. It writes 3.4 GB of Parquet files into the temporary folder.
"""

import argparse
import functools
import json
import pathlib
import subprocess
import sys
import tempfile
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tables
from contenders import CONTENDERS, Job, formula, xgboost_settings
from scipy import sparse
from speed import LOSSES, peak_mib

TEST_ROWS = 20_000
FILE_ROWS = 1_000_000
BATCH_ROWS = 100_000


def labels(signal, seed=1):
    return (signal + np.random.default_rng(seed).logistic(size=len(signal)) > 0).astype(np.float32)


def job_of(X, signal, rounds):
    y = labels(signal)
    return Job(X[TEST_ROWS:], y[TEST_ROWS:], X[:TEST_ROWS], y[:TEST_ROWS], "logistic", rounds=rounds)


def dense(rows, features):
    return job_of(*tables.synthetic(rows + TEST_ROWS, features), rounds=10)


def scattered(rows, features, density):
    """Real values at random places, of which one column in fifty matters."""
    rng = np.random.default_rng(0)
    X = sparse.random_array((rows + TEST_ROWS, features), density=density, format="csr", dtype=np.float32, rng=rng)
    effects = rng.normal(size=features) * (rng.random(features) < 0.02)
    return job_of(sparse.csr_matrix(X), 6 * X @ effects, rounds=30)


def one_hot(rows, columns, levels):
    rng = np.random.default_rng(0)
    hot = rng.zipf(1.3, (rows + TEST_ROWS, columns)) % levels + levels * np.arange(columns)
    X = np.zeros((len(hot), columns * levels), np.uint8)
    np.put_along_axis(X, hot, 1, 1)
    return job_of(X, rng.normal(size=X.shape[1])[hot].sum(1) / 2, rounds=30)


CASES = {
    "dense": ("XGBoost", dense, 8_000_000, 33),
    "sparse": ("LightGBM", scattered, 80_000, 15_000, 0.002),
    "wide": ("LightGBM", scattered, 200_000, 50_000, 0.0005),
    "one-hot": ("LightGBM", one_hot, 500_000, 20, 50),
    "disk": ("XGBoost", None, 30_000_000, 28),
}


def write_files(folder, rows, features):
    """Every file has rows of its own, and the same signal."""
    for number, first in enumerate(range(0, rows, FILE_ROWS)):
        X = np.random.default_rng(number).standard_normal((features, min(FILE_ROWS, rows - first)), np.float32)
        y = labels(X[:20].sum(0) / 3 + X[0] * X[1] + np.sin(3 * X[2]), seed=number + 1000)
        table = pa.table({**{f"x{index}": column for index, column in enumerate(X)}, "y": y})
        pq.write_table(table, folder / f"{number:03}.parquet", row_group_size=BATCH_ROWS, use_dictionary=False)


def read_files(folder):
    for path in sorted(folder.glob("*.parquet")):
        file = pq.ParquetFile(path)
        for group in range(file.num_row_groups):
            table = file.read_row_group(group)
            yield table.drop_columns("y"), table["y"].to_numpy()


def from_disk(folder, library):
    """A `Job` for the first batch, which is scored, and a library's way from all batches to a model."""
    batches = functools.partial(read_files, folder)
    X, y = next(batches())
    job = Job(X, y, X, y, "logistic", rounds=10)
    if library == "jaxboost":
        import jaxboost as jb

        config = jb.Config(n_estimators=job.rounds)
        return job, (lambda: jb.fit(formula(job.loss), jb.dataset_from_batches(batches), config), jb.Model.predict_raw)

    import xgboost as xgb

    class Batches(xgb.DataIter):
        def reset(self):
            self.rest = batches()

        def next(self, accept):
            batch = next(self.rest, None)
            if batch is not None:
                accept(data=batch[0], label=batch[1])
            return batch is not None

    def fit():
        source = Batches()
        source.reset()
        return xgb.train(xgboost_settings(job), xgb.QuantileDMatrix(source), job.rounds)

    return job, (fit, lambda model, X: model.inplace_predict(X, predict_type="margin"))


def timed(fit):
    wall, cpu = time.perf_counter(), time.process_time()
    return fit(), {"seconds": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


def measure(case, library, scale, folder):
    _, make, rows, *sizes = CASES[case]
    if make is None:
        job, (fit, predict) = from_disk(folder, library)
    else:
        job = make(int(rows * scale), *sizes)
        fit, predict = CONTENDERS[library](job)
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # forget the peak of making the data
    before = peak_mib()
    model, seconds = timed(fit)
    memory = peak_mib() - before
    if library == "jaxboost" and make is not None:  # the others have nothing to load or compile
        model, seconds = timed(fit)
    loss = LOSSES[job.loss](np.asarray(predict(model, job.X_test)), job.y_test).mean()
    return {"memory": memory, **seconds, "loss": float(loss)}


def compare(case, scale, folder):
    rival, make, rows, *sizes = CASES[case]
    if make is None:
        write_files(folder, int(rows * scale), *sizes)
    results = {}
    for library in ["jaxboost"] * (1 if make is None else 2) + [rival]:
        command = [sys.executable, __file__, case, f"--scale={scale}", f"--library={library}", f"--folder={folder}"]
        results[library] = json.loads(subprocess.check_output(command))
    for library, result in results.items():
        line = "{memory:6.0f} MiB, {seconds:6.2f} s, CPU {cpu:6.2f} s, loss {loss:.4f}".format(**result)
        print(f"{case:8} {library:9} {line}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {list(CASES)}; by default, all but disk")
    parser.add_argument("--scale", type=float, default=1, help="the share of each case's rows")
    parser.add_argument("--library", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=pathlib.Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.library:
        print(json.dumps(measure(*args.cases, args.library, args.scale, args.folder)))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            for case in args.cases or list(CASES)[:-1]:
                compare(case, args.scale, pathlib.Path(temporary))

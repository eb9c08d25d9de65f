"""Test NLL, coverage of 90% intervals and time of a normal distribution on the standard UCI splits.

    python benchmarks/distributions.py DATA
    python benchmarks/distributions.py DATA --library ngboost --splits 2 --sets yacht concrete

DATA holds `<set>.parquet`, whose last column is the target, and `uci_splits.npz`, with a (splits, rows) array of test
rows for each set. A run imports one library alone, so each is timed in its own process.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

SETS = ["concrete", "energy", "kin8nm", "power", "wine_red", "yacht"]


def jaxboost(X, y, X_test):
    from jaxboost.estimators.distribution import JaxBoostDistributionRegressor

    return JaxBoostDistributionRegressor().fit(X, y).predict_distribution(X_test)


def ngboost(X, y, X_test):
    """2000 rounds at rate 0.01, the best stage chosen on a fifth of the rows, and then a fit on all of them."""
    from ngboost import NGBRegressor
    from sklearn.model_selection import train_test_split

    def fitted(X, y, rounds):
        return NGBRegressor(n_estimators=rounds, learning_rate=0.01, verbose=False, random_state=0).fit(X, y)

    X_fit, X_val, y_fit, y_val = train_test_split(X, y, test_size=0.2, random_state=0)
    losses = [-stage.logpdf(y_val).mean() for stage in fitted(X_fit, y_fit, 2000).staged_pred_dist(X_val)]
    return stats.norm(**fitted(X, y, int(np.argmin(losses)) + 1).pred_dist(X_test).params)


def measure(predict, table, test_rows):
    """One split's NLL, coverage, RMSE and seconds."""
    train, test = np.delete(table, test_rows, 0), table[test_rows]
    began = time.perf_counter()
    predicted = predict(train[:, :-1], train[:, -1], test[:, :-1])
    seconds, y = time.perf_counter() - began, test[:, -1]
    low, high = predicted.interval(0.9)
    rmse = np.sqrt(np.mean((predicted.mean() - y) ** 2))
    return -predicted.logpdf(y).mean(), np.mean((low <= y) & (y <= high)), rmse, seconds


def main():
    libraries = {"jaxboost": jaxboost, "ngboost": ngboost}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--library", choices=libraries, default="jaxboost")
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--splits", type=int, default=20, help="use the first so many")
    args = parser.parse_args()
    splits = np.load(args.data / "uci_splits.npz")
    print("| Set | Splits | NLL | 90% coverage | RMSE | First split, s | Mean, s | Median, s |\n" + "|---" * 8 + "|")
    for name in args.sets:
        table = pd.read_parquet(args.data / f"{name}.parquet").to_numpy(float)
        results = [measure(libraries[args.library], table, rows) for rows in splits[name][: args.splits]]
        nll, coverage, rmse, seconds = np.transpose(results)
        error = f" ± {stats.sem(nll):.2f}" if len(nll) > 1 else ""
        print(
            f"| {name} | {len(nll)} | {nll.mean():.3f}{error} | {coverage.mean():.1%} | {rmse.mean():.3g} "
            f"| {seconds[0]:.1f} | {seconds.mean():.1f} | {np.median(seconds):.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""The benchmarks' data: public tables from a folder with a `catalog.json`, and synthetic ones."""

import json
import pathlib

import numpy as np
import pandas as pd


def load(folder, name):
    """The features as a frame, the whole table, and the catalogue's entry."""
    entry = json.loads((pathlib.Path(folder) / "catalog.json").read_text())[name]
    table = pd.read_parquet(pathlib.Path(folder) / entry["file"])
    return table[entry["features"]].astype(dict.fromkeys(entry["categorical"], "category")), table, entry


def as_codes(frame):
    """A float32 array, with each category as its code."""
    columns = [c.cat.codes.where(c.notna()) if c.dtype == "category" else c for _, c in frame.items()]
    return np.stack([column.to_numpy(np.float32, na_value=np.nan) for column in columns], 1)


def split(rows, seed, most=None):
    """Row numbers for training (80%, and at most `most`) and for testing."""
    order = np.random.default_rng(seed).permutation(rows)
    return order[: rows * 4 // 5][:most], order[rows * 4 // 5 :]


def synthetic(rows, features, kind="normal"):
    """float32 columns of this kind, and a signal with interactions in the first 24."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, features), np.float32)
    z = X[:, :24].T
    signal = 0.3 * rng.normal(size=len(z)).astype(np.float32) @ z + z[0] * z[1] + np.sin(3 * z[2]) + abs(z[3]) * z[4]
    if kind == "skewed":
        X = np.exp(3 * X)
    elif kind == "few-valued":
        X = X.round()
    elif kind == "sparse":
        X[abs(X) < 1.65] = 0
    elif kind == "missing":
        X[rng.random(X.shape, np.float32) < 0.2] = np.nan
    return X, signal

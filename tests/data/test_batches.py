"""Batches give the data set that the whole table gives."""

import itertools

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import jaxboost as jb
from jaxboost.data import storage
from tests.common import squared, table

ROWS = 40_000  # more than the sample of quantiles
CUTS = [0, 7, 7, 5000, 22_222, ROWS]


def frame():
    """Early batches lack some categories, a rare value, the missing values, or any value at all."""
    rng = np.random.default_rng(0)
    index = np.arange(ROWS)
    return pd.DataFrame(
        {
            "drifting": (index / 1000 + rng.normal(size=ROWS)).astype(np.float32),
            "double": np.where(index > 30_000, np.nan, rng.normal(size=ROWS)),
            "rare": np.where(index == 33_333, 9, index % 3),
            "city": np.array(["Oslo", "Lima", "Köln", "Bern"])[index * 4 // ROWS],
            "late": [None] * 6000 + ["b", "a"] * 17_000,
            "zip": rng.integers(0, 300, ROWS),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(index // 500, "D"),
        }
    )


def options():
    rng = np.random.default_rng(1)
    return {
        "weight": np.where(np.arange(ROWS) < 7, 0, rng.integers(0, 3, ROWS)),
        "offset": rng.normal(size=ROWS),
        "extra": {"z": rng.normal(size=(ROWS, 2))},
        "groups": rng.integers(0, 900, ROWS),
    }


def cut(X, y, more=None, convert=lambda X: X):
    def batches():
        for start, stop in itertools.pairwise(CUTS):
            part = slice(start, stop)
            yield convert(X[part]), y[part], jax.tree.map(lambda array, part=part: array[part], more or {})

    return batches


def assert_same(left, right):
    assert jax.tree.structure(left) == jax.tree.structure(right)
    jax.tree.map(assert_array_equal, left, right)


@pytest.mark.parametrize(
    "convert", [lambda X: X, pl.from_pandas, pa.Table.from_pandas], ids=["pandas", "polars", "arrow"]
)
def test_frames_with_all_that_rows_carry(convert):
    X, y = frame(), np.arange(ROWS) % 5.0
    whole = jb.dataset(X, y, categorical=["zip"], **options())
    assert_same(jb.dataset_from_batches(cut(X, y, options(), convert), categorical=["zip"]), whole)


def test_a_parquet_file_on_a_mesh_and_like_another(tmp_path):
    X, y = frame(), np.arange(ROWS) % 5.0
    pq.write_table(pa.Table.from_pandas(X.assign(y=y)), tmp_path / "rows.parquet", row_group_size=9000)

    def batches():
        for batch in pq.ParquetFile(tmp_path / "rows.parquet").iter_batches(7000):
            yield batch.drop_columns("y"), batch["y"]

    mesh = jax.sharding.Mesh(jax.devices()[:3], "rows")
    assert_same(jb.dataset_from_batches(batches, mesh=mesh), jb.dataset(X, y, mesh=mesh))
    other = jb.dataset(X[::3], y[::3], max_bins=9)
    assert_same(jb.dataset_from_batches(batches, like=other), jb.dataset(X, y, like=other))


def test_exact_bins_and_those_of_a_model():
    model = jb.fit(squared, jb.dataset(*table()), jb.Config(n_estimators=3))
    X, y = table(1, ROWS, missing=0.1)
    for settings in {"max_bins": None}, {"like": model}:
        assert_same(jb.dataset_from_batches(cut(X, y), **settings), jb.dataset(X, y, **settings))


@pytest.mark.parametrize("limit", ["LEAST_SPARSE_CELLS", "LEAST_ONE_COPY_CELLS"])
def test_sparse_batches_in_the_forms_of_large_tables(limit, monkeypatch):
    monkeypatch.setattr(storage, limit, 0)
    X = sparse.random_array((ROWS, 70), density=0.01, format="csr", random_state=0)
    y = np.arange(ROWS) % 5.0
    data = jb.dataset_from_batches(cut(X, y))
    assert data.binned.by_column is None
    assert_same(data, jb.dataset(X, y))


def test_many_bins_come_from_thinned_tallies_and_stay_even():
    X = np.random.default_rng(0).normal(size=(600_000, 1)).astype(np.float32)
    data = jb.dataset_from_batches(lambda: ((part, part[:, 0]) for part in np.split(X, 12)), max_bins=2000)
    counts = np.bincount(np.asarray(data.binned.by_column)[0, : len(X)])[1:]
    assert len(counts) == 2000
    assert abs(counts / 300 - 1).max() < 0.15


def test_a_reader_may_reuse_its_memory():
    X, y = table()

    def batches():
        features, target = np.empty((50, 4), np.float32), np.empty(50)
        for features[:], target[:] in zip(np.split(X, 4), np.split(y, 4), strict=True):
            yield features, target

    assert_same(jb.dataset_from_batches(batches), jb.dataset(X, y))


def test_rows_that_change_between_calls_are_refused():
    X, y = table()
    rng = np.random.default_rng(0)
    spent = iter([(X, y)])
    for batches in lambda: spent, lambda: [(X, rng.permutation(y))]:
        with pytest.raises(ValueError, match="gave other rows when it was called again"):
            jb.dataset_from_batches(batches)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no rows"),
        ([{"a": [1]}], r"must be \(X, y\)"),
        ([({"a": [1]}, [1], {"weights": [1]})], "keys among"),
        ([({"a": [1]}, [1]), ({"a": [1]}, [1, 2])], "y has 2 rows(.|\n)*batch 1"),
        ([({"a": [1]}, [1]), ({"b": [1]}, [1])], r"Its columns are \['b'\]"),
        ([({"a": [1]}, [1]), ({"a": ["x"]}, [1])], "category in one batch and a number in another"),
        ([({"a": [1]}, [1]), ({"a": [1]}, [1], {"weight": [1]})], "'weight'.*but the first has"),
        ([({"a": [1]}, [1]), ({"a": [1]}, [np.nan])], "y must be finite, but row 1"),
    ],
)
def test_bad_batches_are_named(batches, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.dataset_from_batches(lambda: batches)
    with pytest.raises(TypeError, match="must be a function"):
        jb.dataset_from_batches(iter(batches))

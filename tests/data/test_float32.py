import dataclasses

import jax
import numpy as np
import pytest

import jaxboost as jb
from jaxboost.data.schema import Column
from jaxboost.data.words import from_words
from jaxboost.model.assemble import concatenate
from tests.common import squared, table

rng = np.random.default_rng(0)


def binned(x, **options):
    return jb.dataset(np.asarray(x)[:, None], np.zeros(len(x)), **options)


def edges_of(data):
    edges = from_words(data.edges)[0]
    return edges[edges < np.inf]


def crosses(x, edges):
    with np.errstate(over="ignore"):
        return (np.searchsorted(edges, x) != np.searchsorted(edges.astype("f4"), np.asarray(x).astype("f4"))).any()


@pytest.mark.parametrize(
    ("x", "fits"),
    [
        ([1700000000, 1700000001], False),
        (1 + 1e-9 * np.arange(100), False),
        (1 + 1e-9 * np.arange(20_000), False),
        ([1e300, 2e300], False),
        ([1e-300, 2e-300], False),
        ([2, 3, np.nan], True),
        (np.arange(200) / 10, True),
        (rng.normal(size=400_000), True),
        (1e6 * rng.lognormal(size=400_000).round(3), True),
        (rng.normal(size=1000).astype(np.float32), True),
        (1700000000 + rng.integers(0, 10**7, 100_000), True),
    ],
)
def test_the_flag_says_whether_a_value_changes_sides(x, fits):
    data = binned(x)
    assert data.columns[0].fits_float32 is fits
    assert crosses(x, edges_of(data)) != fits


def test_quantile_edges_are_the_last_float64_of_a_float32():
    x = rng.normal(size=5100)
    edges = edges_of(binned(x))
    assert (np.nextafter(edges, np.inf).astype("f4") > edges.astype("f4")).all()
    assert set(np.bincount(np.searchsorted(edges, x))) == {20}
    with jax.enable_x64(True):
        np.testing.assert_array_equal(edges_of(jax.jit(lambda x: jb.dataset(x[:, None], x))(x)), edges)


def test_few_values_keep_their_midpoints():
    assert edges_of(binned([2.0, 3.0, 3.2])).tolist() == [2.5, 3.1]


def test_only_rows_with_weight_count_and_like_is_checked_again():
    data = binned([2.0, 3.0, 2.5 + 1e-9], weight=[1, 1, 0])
    near = binned([2.5 + 1e-9], like=data)
    assert (data.columns[0].fits_float32, near.columns[0].fits_float32) == (True, False)
    assert near.columns == data.columns
    same, other = jax.jit(lambda data: data), binned([2.6], like=data)
    assert [same(rows).columns[0].fits_float32 for rows in (other, near)] == [True, False]


def test_a_continued_model_covers_both_tables(tmp_path):
    (X, y), config = table(), jb.Config(n_estimators=1)
    fine, close = X.astype(float), X.astype(float)
    close[:2, 0] = 9, 9 + 1e-9
    for first, second in (fine, close), (close, fine):
        model = jb.fit(squared, jb.dataset(first, y), dataclasses.replace(config, n_estimators=0))
        jb.save(jb.fit(squared, jb.dataset(second, y), config, init_model=model), tmp_path / "model")
        assert [column.fits_float32 for column in jb.load(tmp_path / "model").columns] == [False, True, True, True]


def test_trees_keep_their_own_flags_through_jit():
    same, stump = jax.jit(lambda tree: tree), jb.Tree.split(0, 0.5, 0, 1)
    trees = [dataclasses.replace(stump, columns=(Column(fits_float32=fits),)) for fits in (True, False)]
    safe, unsafe = (jb.Model.from_trees([same(tree)]).trees for tree in trees)
    assert [stack.columns[0].fits_float32 for stack in (safe, unsafe)] == [True, False]
    assert concatenate(safe, unsafe).fits_float32 == concatenate(unsafe, safe).fits_float32 == (False,)

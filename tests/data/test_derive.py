"""A derived data set equals the one that `dataset` makes of the same rows."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxboost as jb
from jaxboost.data.derive import codes_of, take, with_codes
from jaxboost.data.words import from_words

ROWS = 700


def arguments(rows=slice(None)):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=ROWS), rng.integers(0, 3, (ROWS, 2)), rng.integers(0, 9, ROWS)])
    X[rng.random(X.shape) < 0.1] = np.nan
    per_row = {
        "X": X,
        "y": rng.normal(size=ROWS),
        "weight": rng.random(ROWS) + 1,
        "offset": rng.normal(size=ROWS),
        "extra": {"z": rng.normal(size=(ROWS, 2))},
        "groups": rng.geometric(0.05, ROWS),
    }
    return jax.tree.map(lambda array: array[rows], per_row)


def assert_same(left, right):
    assert jax.tree.structure(left) == jax.tree.structure(right)
    jax.tree.map(assert_array_equal, left, right)


@pytest.fixture(params=[None, 3], ids=["one device", "mesh"])
def data(request):
    mesh = request.param and jax.sharding.Mesh(jax.devices()[: request.param], "rows")
    return jb.dataset(**arguments(), categorical=[3], mesh=mesh)


def test_taken_rows_are_those_binned_like_the_whole(data):
    rows = np.random.default_rng(1).integers(0, ROWS, 300)
    assert_same(take(data, rows), jb.dataset(**arguments(rows), like=data))


def test_codes_come_in_the_order_of_the_rows(data):
    assert_array_equal(codes_of(data, 3), np.nan_to_num(arguments()["X"][:, 3] + 1))


@pytest.mark.parametrize("most", [40, 300])
def test_added_codes_are_those_of_their_values(data, most):
    bins = np.array([2, most])
    codes = np.arange(ROWS)[None] % (bins[:, None] + 1)
    added = with_codes(data, codes, bins)
    for feature in range(4):
        assert_array_equal(codes_of(added, feature), codes_of(data, feature))
    assert_array_equal([codes_of(added, 4), codes_of(added, 5)], codes)
    assert_array_equal(from_words(added.edges)[5, :most], [*np.arange(1, most) + 0.5, np.inf])
    given = arguments()
    given["X"] = np.column_stack([given["X"], np.where(codes.T == 0, np.nan, codes.T)])
    assert_same(added, jb.dataset(**given, like=added))
    other = with_codes(take(data, np.arange(9)), np.ones((2, 9), int), bins)
    assert_same((added.binned.layout, added.edges), (other.binned.layout, other.edges))


def test_rows_and_codes_out_of_range_are_refused():
    data = jb.dataset(np.eye(3), np.ones(3))
    with pytest.raises(ValueError, match="from 0 to 2"):
        take(data, [3])
    with pytest.raises(ValueError, match="codes from 0"):
        with_codes(data, np.array([[1, 2, 3]]), [2])

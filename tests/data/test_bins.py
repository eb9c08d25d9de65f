import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

from jaxboost.config import MAX_BINS
from jaxboost.data.dataset import dataset
from jaxboost.data.edges import sample
from jaxboost.data.words import from_words
from jaxboost.kernels.cpu.histogram.bundles import ROOM, bundle


def binned(X, **options):
    return dataset(X, np.zeros(X.shape[0]), **options)


def codes(data):
    return np.asarray(data.binned.by_column)[:, : data.n_rows].T


def edges(data, feature=0):
    return from_words(data.edges)[feature, : np.asarray(data.binned.layout.size)[feature] - 1]


def assert_same_bins(left, right):
    parts = ((data.edges, data.binned.by_column, data.binned.layout) for data in (left, right))
    for a, b in zip(*map(jax.tree.leaves, parts), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def assert_coded(data, X):
    """Both matrices of codes against a plain search of the edges."""
    rows, features = X.shape
    by_column, by_row = np.asarray(data.binned.by_column), np.asarray(data.binned.by_row)
    expected = np.zeros((by_column.shape[1], by_row.shape[0] * by_row.shape[2]), int)
    for f, (column, own) in enumerate(zip(X.T.astype(float), from_words(data.edges), strict=True)):
        expected[:rows, f] = np.where(np.isnan(column), 0, np.searchsorted(own, column) + 1)
    np.testing.assert_array_equal(by_column.T, expected[:, :features])
    first, size = 0, np.asarray(data.binned.layout.size)
    for group in by_row:
        column, unit, _ = bundle(size[first:], data.binned.bundled[0], group.shape[1], np.empty(ROOM, np.int64))
        own = slice(first, first := first + len(column))
        np.testing.assert_array_equal(group[:, column] // unit % (size[own] + 1), by_column[own].T)
    assert first == features
    assert (expected[:, :features].max(0) <= np.asarray(data.binned.layout.size)).all()


def awkward(rows, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    normal, chance, largest = rng.normal(size=rows), rng.random(rows), np.finfo(dtype).max
    columns = [
        normal,
        np.exp(8 * normal),
        np.round(3 * normal),
        np.round(100 * normal),
        np.where(chance < 0.9, 0, normal),
        np.where(chance < 0.995, 0, normal),
        np.where(chance < 0.3, np.nan, normal),
        np.where(chance < 0.1, np.inf * np.sign(normal), normal),
        rng.choice([-np.inf, -largest, -0.0, 0.0, 1, 1 + np.finfo(dtype).eps, largest, np.inf, np.nan], rows),
        rng.zipf(1.3, rows),
        np.arange(rows) == rows // 2,
        np.full(rows, 7),
        np.full(rows, np.nan),
    ]
    return np.stack(columns, 1).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "max_bins"), [(1, 255), (2, 2), (255, 3), (257, 255), (3000, None), (40_000, 255)])
def test_edges_lie_between_values_and_codes_follow_them(rows, max_bins, dtype):
    X = awkward(rows, dtype)
    data = binned(X, max_bins=max_bins)
    assert_coded(data, X)
    for f, column in enumerate(X.T):
        distinct, own = np.unique(column[~np.isnan(column)]), edges(data, f)
        assert (own[:-1] < own[1:]).all() and (own.astype(dtype) == own).all()
        if max_bins is None or len(distinct) <= max_bins:
            assert (distinct[:-1] <= own).all() and (own < distinct[1:]).all()
        else:
            assert len(np.unique(np.searchsorted(own, distinct))) == len(own) + 1  # no bin is empty
            assert 0.9 * max_bins - 1 <= len(own) + 1 <= max_bins
        layout = data.binned.layout
        assert np.asarray(layout.cells)[f] == (len(own) + 1) * (1 + np.isnan(column).any())


def test_edges_are_midpoints():
    np.testing.assert_array_equal(edges(binned(np.array([[4.0], [1], [2], [2]]))), [1.5, 3])
    np.testing.assert_array_equal(edges(binned(np.arange(8, dtype="f4")[:, None], max_bins=4)), [1.5, 3.5, 5.5])


def test_quantile_bins_are_even_for_sorted_and_periodic_columns():
    rows = 16_384 * 4
    index = np.arange(rows)
    for column in codes(binned(np.stack([index, index % 4 * rows + index], 1), max_bins=16)).T:
        np.testing.assert_allclose(np.bincount(column)[1:], rows / 16, rtol=0.1)


def test_a_sample_of_very_many_rows_does_not_overflow():
    chosen = sample(2**30 - 1, 2**16, np).astype(np.int64)
    assert (np.diff(chosen) > 0).all() and (abs(chosen - np.arange(2**16) * 2**14) <= 2**14).all()


@pytest.mark.parametrize("feature", [4, 5])
def test_a_heavy_value_takes_one_bin_and_leaves_the_rest(feature):
    X = awkward(100_000)[:, [feature]]
    column = codes(binned(X))[:, 0]
    assert column.max() >= 253
    assert not np.isin(column[X[:, 0] != 0], column[X[:, 0] == 0]).any()


@pytest.mark.parametrize("rows", [500, 40_000])
def test_rows_of_weight_zero_do_not_move_edges(rows):
    X, live = awkward(rows), np.random.default_rng(1).random(rows) < 0.6
    np.testing.assert_array_equal(binned(X, weight=2.0 * live).edges, binned(X[live]).edges)


@pytest.mark.parametrize("features", [1, 3, 31, 32, 33, 70])
def test_any_width(features):
    X = np.random.default_rng(features).normal(size=(513, features)).astype(np.float32)
    assert_coded(binned(X), X)


def test_memory_order_does_not_matter():
    X = awkward(20_000)
    frozen = X.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    views = [np.asfortranarray(X), np.repeat(X, 2, 1)[:, ::2], X[::-1].copy()[::-1], X.astype(">f4"), frozen, unaligned]
    masked = np.ma.masked_array(np.where(np.isnan(X), 3, X), np.isnan(X))
    expected = binned(X)
    for other in [*views, masked, jnp.asarray(X), sparse.csr_matrix(X), sparse.coo_array(X)]:
        assert_same_bins(binned(other), expected)


@pytest.mark.parametrize(
    "dtype", [bool, np.uint8, np.int32, np.uint64, np.float16, jnp.bfloat16, np.longdouble, object]
)
def test_any_dtype(dtype):
    np.testing.assert_array_equal(codes(binned(np.array([[1], [0], [1]]).astype(dtype)))[:, 0], [2, 1, 2])


@pytest.mark.parametrize("first", [1700000000.0, 2**31 - 3, 2**60, -(2**63), 2**63 - 3, 2**64 - 3])
def test_wide_numbers_stay_distinct(first):
    X = [[first + 2], [first], [first + 1]]
    for table in X, np.array(X), sparse.csr_array(np.array(X)):
        train = dataset(table, [0, 0, 0])
        np.testing.assert_array_equal(codes(train)[:, 0], [3, 1, 2])
        np.testing.assert_array_equal(codes(dataset(X[1:], [0, 0], like=train))[:, 0], [1, 2])


def test_many_bins_take_wide_codes_up_to_the_limit():
    X = np.arange(MAX_BINS + 1.0)[:, None]
    assert binned(X[:255], max_bins=None).binned.by_row.dtype == np.uint8
    assert binned(X[:256], max_bins=None).binned.by_row.dtype == np.uint16
    np.testing.assert_array_equal(codes(binned(X[:-1], max_bins=None)), X[:-1] + 1)
    assert codes(binned(X, max_bins=MAX_BINS)).max() == MAX_BINS
    with pytest.raises(ValueError, match=r"'x0'.*65535"):
        binned(X, max_bins=None)


def test_like_reuses_bins_in_any_precision():
    train = binned(awkward(300, np.float64))
    with np.errstate(over="ignore"):
        at_edges = from_words(train.edges).T.astype(np.float32)
    for X in awkward(50, seed=1), at_edges:
        valid = binned(X, like=train)
        assert_coded(valid, X)
        np.testing.assert_array_equal(valid.edges, train.edges)
        assert jax.tree.all(jax.tree.map(np.array_equal, valid.binned.layout, train.binned.layout))
    assert_same_bins(jax.jit(lambda X, like: binned(X, like=like))(at_edges, train), valid)


def test_like_a_model_adds_its_thresholds():
    X = np.float32([[0, 5], [1, 6], [2, 6]])
    level = types.SimpleNamespace(feature=[[0, 0, -1], [0, 0, 1]], threshold=[[0.1, 1.5, 9], [-3, 0.1, np.inf]])
    model = types.SimpleNamespace(columns=binned(X).columns, trees=types.SimpleNamespace(levels=[level]))
    for data in binned(X, like=model), jax.jit(lambda X: binned(X, like=model))(X):
        np.testing.assert_array_equal(edges(data, 0), [-3, 0.1, 0.5, 1.5])
        np.testing.assert_array_equal(edges(data, 1), [5.5])
        assert_coded(data, X)


@pytest.mark.parametrize(("rows", "max_bins"), [(1, 255), (600, None), (40_000, 255)])
def test_traced_bins_equal_host_bins(rows, max_bins):
    X, chance = awkward(rows), np.random.default_rng(2).random(rows)
    traced = jax.jit(lambda X, weight: binned(X, weight=weight, max_bins=max_bins))
    for share in 1, 0.7, 0.1:
        weight = np.float32(chance <= max(share, chance.min()))
        host, device = binned(X, weight=weight, max_bins=max_bins), traced(X, weight)
        np.testing.assert_array_equal(codes(device), codes(host))
        np.testing.assert_array_equal(device.binned.layout.cells, host.binned.layout.cells)
        for feature in range(X.shape[1]):
            np.testing.assert_array_equal(edges(device, feature), edges(host, feature))


def test_a_concrete_device_array_is_binned_like_a_host_array(monkeypatch):
    X, options = awkward(300), {"categorical": [2], "weight": np.arange(300) % 3}
    host = binned(X, **options)
    monkeypatch.setattr("jaxboost.data.dataset._nearest", lambda X, hosts: X)  # as if the CPU were an accelerator
    device = binned(jnp.asarray(X), **options)
    assert_same_bins(device, host)
    assert jax.tree.structure(device) == jax.tree.structure(host)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="another device needs its own copy")
def test_codes_are_adopted_without_a_copy(monkeypatch):
    from jaxboost.kernels.cpu import binning

    made, code_rows = [], binning.code_rows
    monkeypatch.setattr(binning, "code_rows", lambda *args: made.extend(args[-1]) or code_rows(*args))
    data = binned(awkward(1000))
    assert data.binned.by_row.unsafe_buffer_pointer() == made[0].ctypes.data
    assert data.binned.by_column.unsafe_buffer_pointer() == made[1].ctypes.data

"""However the codes are kept, they are the same codes and give the same trees."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import jaxboost as jb
from jaxboost.data import sparse_edges, storage
from jaxboost.data.derive import codes_of, take, with_codes
from jaxboost.data.words import from_words
from jaxboost.kernels.dispatch import Kernels, load
from jaxboost.kernels.ops import GradientPairs, Siblings, Splits
from jaxboost.kernels.xla.binning import codes_at
from tests.common import squared

ROWS = 9000
CATEGORICAL = [3, 5]
FORMS = {"one copy": "LEAST_ONE_COPY_CELLS", "entries": "LEAST_SPARSE_CELLS"}


def table(features=70):
    """Mostly zeros, with negative, few-valued, missing and categorical values, and empty rows and columns."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, features)) * (rng.random((ROWS, features)) < 0.03)
    X[:, 1::2] = np.ceil(abs(X[:, 1::2]) * 3)
    X[:, 4] = 0
    X[:, 6] = rng.normal(size=ROWS) * (rng.random(ROWS) < 0.5)
    X[:, 2:8][rng.random((ROWS, 6)) < 0.01] = np.nan
    return X, np.nansum(np.sin(3 * X), 1) + rng.normal(size=ROWS)


def in_form(form, X, y, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, FORMS[form], 0)
        patch.setattr(storage, "_MOST_SPARSE_SHARE", 0.1)
        data = jb.dataset(X, y, **options)
    assert data.binned.by_column is None
    assert (data.binned.entries is not None) == (form == "entries")
    return data


def all_codes(data):
    return np.array([codes_of(data, feature) for feature in range(len(data.columns))])


def mesh_of(devices):
    return jax.sharding.Mesh(jax.devices()[:devices], "rows") if devices else None


@pytest.mark.parametrize("devices", [None, 3])
@pytest.mark.parametrize("form", FORMS)
def test_codes_are_kept_through_taking_rows_and_adding_features(form, devices):
    X, y = table()
    options = {"categorical": CATEGORICAL, "groups": np.arange(ROWS) % 50, "mesh": mesh_of(devices)}
    data = in_form(form, X, y, **options)
    twice = jb.dataset(X, y, like=data, **options)
    assert data.fits_float32 == twice.fits_float32
    rows = np.random.default_rng(1).integers(0, ROWS, 500)
    more = np.arange(1000).reshape(2, 500) % [[3], [301]]
    derived = with_codes(take(data, rows), more, [2, 300])
    derived._coded.check()
    assert_array_equal(all_codes(derived), np.concatenate([all_codes(twice)[:, rows], more]))


@pytest.mark.parametrize("form", FORMS)
def test_plain_jax_finds_the_codes(form):
    X, y = table()
    data = in_form(form, X, y, categorical=CATEGORICAL)
    feature = np.arange(data.binned.padded_rows) % X.shape[1]
    expected = all_codes(jb.dataset(X, y, like=data))[feature[:ROWS], np.arange(ROWS)]
    assert_array_equal(jax.jit(codes_at)(data.binned, feature)[:ROWS], expected)


@pytest.mark.parametrize(
    ("form", "backend", "features", "channels"),
    [
        ("one copy", "cpu", 33, 1),
        ("one copy", "cpu", 62, 1),
        ("one copy", "cpu", 130, 1),
        ("one copy", "xla", 33, 1),
        ("entries", "cpu", 70, 1),
        ("entries", "cpu", 70, 6),
        ("entries", "xla", 70, 2),
    ],
)
def test_kernels_give_the_sums_of_codes_that_are_kept_twice(form, backend, features, channels):
    X, y = table(features)
    data = in_form(form, X, y, categorical=CATEGORICAL)
    binned = data.binned
    twice = jb.dataset(X, y, like=data).binned
    layout = twice.layout
    rng = np.random.default_rng(2)
    h, g = np.float32(256) * rng.integers(0, 4, (2, channels, twice.padded_rows)).astype(np.float32)
    h[:, ROWS:] = g[:, ROWS:] = 0
    pairs = GradientPairs(h, -g, np.ones((2, channels), np.float32), np.int32(1))
    wanted = np.ones(features, bool)
    sets = np.full((1, layout.category_words), 0b1010, np.uint32)

    def run(name, binned):
        kernels, binned = Kernels(load(name, "cpu"), "cpu").for_codes(binned)
        here = kernels.backend
        rows, totals = here.start(binned, pairs, 4)
        sums = here.empty(jax.ShapeDtypeStruct((8, channels, 2, layout.total_cells), np.int32), totals)
        root = Siblings(np.int32(1), np.int32([[0, 0]]), np.int32([-1]), np.int32(0), wanted)
        sums = here.build_histograms(binned, rows, sums, root)
        for level, (feature, last_left) in enumerate([(6, 100), (7, 1), (5, -1)], 1):
            leaves = np.int32([[level - 1, level]])
            splits = Splits(np.int32(1), leaves, np.int32([feature]), np.int32([last_left]), wanted[:1], sets)
            rows = here.split(binned, rows, jax.tree.map(jax.numpy.asarray, splits))
            parent = np.int32([2 * level - 1 if level > 1 else 0])
            sums = here.build_histograms(
                binned, rows, sums, Siblings(np.int32(1), leaves, parent, 2 * np.int32(level), wanted)
            )
        return sums[2:], here.leaf_of_row(rows, np.int32(4))[:ROWS]

    expected_sums, expected_leaf = jax.jit(run, static_argnums=0)("cpu", twice)
    sums, leaf = jax.jit(run, static_argnums=0)(backend, binned)
    assert_array_equal(leaf, expected_leaf)
    assert len(np.unique(leaf)) == 4
    cells = np.concatenate([np.arange(start, start + n) for start, n in zip(layout.start, layout.cells, strict=True)])
    assert_array_equal(np.asarray(sums)[..., cells], np.asarray(expected_sums)[..., cells])


@pytest.mark.parametrize(("form", "devices"), [("one copy", None), ("entries", None), ("entries", 2)])
def test_a_fit_scores_its_rows_as_its_model_does(form, devices):
    """Prediction reads the table itself, and the training and validation losses come from the codes."""
    X, y = table()
    X = sparse.csr_array(X)
    data = in_form(form, X, y, categorical=CATEGORICAL, mesh=mesh_of(devices))
    model = jb.fit(squared, data, jb.Config(n_estimators=5, max_depth=3, method="newton"), valid=data)
    loss = squared(model.predict(X), y).mean()
    assert loss < 0.99 * y.var() / 2
    np.testing.assert_allclose([model.history["train"][-1], model.history["valid"][-1]], loss, rtol=1e-5)


@pytest.mark.parametrize("max_bins", [2, 3, 20, 255, None])
def test_a_sparse_matrix_gets_bins_by_its_entries(max_bins):
    X, y = table()
    weight = np.arange(ROWS) % 7
    data = in_form("entries", sparse.coo_array(X), y, weight=weight, categorical=CATEGORICAL, max_bins=max_bins)
    assert_array_equal(all_codes(data), all_codes(jb.dataset(X, y, like=data)))
    for feature in np.setdiff1d(np.arange(X.shape[1]), CATEGORICAL):
        values = X[(weight > 0) & ~np.isnan(X[:, feature]), feature]
        distinct = np.unique(values)
        edges = from_words(data.edges)[feature]
        edges = edges[edges < np.inf]
        midpoints = (distinct[:-1] + distinct[1:]) / 2
        bins = min(max_bins, max(16, (np.count_nonzero(values) + 1) // 8)) if max_bins else np.inf
        if len(distinct) <= bins:
            assert_array_equal(edges, midpoints)
            continue
        assert len(edges) < bins
        assert (abs(edges[:, None] / midpoints[None] - 1).min(1) < 1e-6).all()
        codes = np.searchsorted(edges, values)
        if bins > 3:
            assert not np.isin(codes[values != 0], np.searchsorted(edges, 0)).any()
        if bins > 3 and feature % 2 == 0:
            assert np.bincount(codes[values != 0]).max() <= np.count_nonzero(values) / (bins - 2) + 2


def test_a_dense_table_of_mostly_zeros_is_binned_as_the_sparse_matrix_is():
    X, y = table()
    dense, matrix = (in_form("entries", form, y, categorical=CATEGORICAL) for form in (X, sparse.csc_array(X)))
    jax.tree.map(assert_array_equal, dense, matrix)
    has_missing = np.asarray(dense.binned.layout.cells > dense.binned.layout.size)
    assert_array_equal(has_missing, np.isnan(X).any(0))


def test_a_column_without_entries_in_the_sample_can_still_be_split(monkeypatch):
    monkeypatch.setattr(sparse_edges, "_SAMPLE_ROWS", 10)
    X = sparse.eye_array(300, format="csr")
    assert_array_equal(all_codes(in_form("entries", X, np.ones(300))), np.eye(300) + 1)


def test_entries_are_summed_and_sorted_without_touching_the_matrix():
    X = sparse.csr_array(([1.0, 2, 3, 0], [90, 7, 90, 8], [0, 4, 4]), shape=(2, 100))
    data = in_form("entries", X, [0, 1])
    assert_array_equal(from_words(data.edges)[[7, 8, 90], 0], [1, np.inf, 2])
    assert_array_equal(all_codes(data)[[7, 8, 90]], [[2, 1], [1, 1], [2, 1]])
    assert_array_equal(X.indices, [90, 7, 90, 8])


def test_entries_that_float32_would_merge_are_flagged():
    X = sparse.csr_array(([1, 1 + 1e-12, 0.1], [5, 5, 6], [0, 1, 2, 3]), shape=(3, 100))
    assert in_form("entries", X, np.ones(3)).fits_float32[5:7] == (False, True)


def test_a_table_of_more_cells_than_memory_costs_its_entries():
    rows, features = 2**22, 2**14
    X = sparse.csr_array((np.ones(features), (np.arange(features) * 200, np.arange(features))), shape=(rows, features))
    data = jb.dataset(X, np.zeros(rows, np.float32))
    assert sum(array.nbytes for array in jax.tree.leaves(data.binned)) < 9 * rows
    assert_array_equal(np.flatnonzero(codes_of(data, 77) == 2), [77 * 200])

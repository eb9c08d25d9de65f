import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from jaxboost.kernels.cpu.predict import forest
from jaxboost.kernels.cpu.runtime import threads
from jaxboost.model.model import Model
from jaxboost.model.status import Status
from jaxboost.model.tree import Tree
from tests.forests import columns_of, naive, random_model, random_rows

NUMBERS, MIXED = columns_of(0, 0, 0), columns_of(0, 3, 0, 32, 300)
EXTREMES = [-np.inf, -1.7e308, -1e39, -1 - 1e-12, -1, -5e-324, -0.0, 0, 5e-324, 0.1, 1.7e9, 1.7e9 + 1, 1.7e308, np.inf]


@pytest.fixture(scope="module")
def model():
    return random_model(np.random.default_rng(0), MIXED, depth=3, stop=0.05)


@pytest.fixture(scope="module")
def X():
    return random_rows(np.random.default_rng(1), MIXED, 50).astype(np.float32)


def with_values(model, values):
    return dataclasses.replace(model, trees=dataclasses.replace(model.trees, values=values))


@pytest.mark.parametrize("columns", [NUMBERS, MIXED, columns_of(700, 5)], ids=["numbers", "mixed", "categories"])
@pytest.mark.parametrize(("shape", "outputs"), [((6,), ()), ((3,), (3,)), ((3, 2), ()), ((2,), (1,))])
@pytest.mark.parametrize("depth", [1, 5, 6, 7, 12])
def test_host_equals_a_plain_walk(columns, shape, outputs, depth):
    rng = np.random.default_rng(depth)
    model, X = random_model(rng, columns, shape, depth, 40, outputs), random_rows(rng, columns, 600)
    scores, leaves = naive(model, X)
    assert_array_equal(model.predict_raw(X), scores, strict=True)
    assert_array_equal(model.apply(X), leaves)
    assert_array_equal(model.predict_raw(X, n_rounds=1), naive(model, X, 1)[0])


@pytest.mark.parametrize("cuts", [EXTREMES, np.exp(np.linspace(-80, 80, 900)), np.arange(900.0), [np.inf], [1.0]])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_at_and_beside_thresholds(cuts, dtype):
    rng, columns = np.random.default_rng(0), columns_of(0)
    model = random_model(rng, columns, (20,), 7, 64, cuts=cuts, stop=0.02)
    with np.errstate(over="ignore"):
        pool = np.array(cuts, dtype)
        pool = np.concatenate([pool, np.nextafter(pool, np.inf), np.nextafter(pool, -np.inf)])
    X = random_rows(rng, columns, 3000, pool)
    assert_array_equal(model.apply(X), naive(model, X)[1])


@pytest.mark.parametrize("columns", [NUMBERS, MIXED])
def test_results_depend_on_neither_batch_nor_threads(columns, monkeypatch):
    rng = np.random.default_rng(2)
    model, X = random_model(rng, columns, (20,), 8, 40), random_rows(rng, columns, 60_000)
    monkeypatch.setattr(threads, "CORES", 3)
    whole = model.predict(X)
    compiled = len(forest._predict.signatures)
    for size in (0, 1, 2, 7, 8, 9, 88, 89, 511, 512, 513, 1025):
        assert_array_equal(model.predict(X[5 : 5 + size]), whole[5 : 5 + size], strict=True)
    monkeypatch.setattr(threads, "CORES", 1)
    X.flags.writeable = False
    for same in (X, np.asfortranarray(X), X.astype(">f8"), np.repeat(X, 2, 1)[:, ::2]):
        assert_array_equal(model.predict(same), whole)
    assert len(forest._predict.signatures) == compiled
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(np.concatenate(list(pool.map(copy.copy(model).predict, np.split(X, 8)))), whole)


@pytest.mark.parametrize("columns", [columns_of(0, 0), columns_of(*[0] * 300), MIXED])
def test_sparse_rows_equal_dense_ones(columns):
    rng = np.random.default_rng(5)
    model = random_model(rng, columns, (10, 2), 8, 60, cuts=np.r_[0, rng.normal(size=900)], stop=0.05)
    X = random_rows(rng, columns, 1100) * (rng.random((1100, len(columns))) < 0.3)
    matrix = sparse.csr_array(X)
    halves = sparse.csr_array((matrix.data.repeat(2) / 2, matrix.indices.repeat(2), 2 * matrix.indptr), X.shape)
    for same in matrix, halves, matrix.tocoo():
        assert_array_equal(model.predict(same), model.predict(X))
    assert model.predict(matrix[:0]).shape == (0, 2)
    assert halves.nnz == 2 * matrix.nnz
    assert_array_equal(model.apply(matrix[:3]), model.apply(X[:3]))


@pytest.mark.parametrize(("shape", "outputs"), [((4,), ()), ((4,), (2,)), ((4, 2), ())])
def test_traced_equals_host(shape, outputs, X):
    model = random_model(np.random.default_rng(3), MIXED, shape, 3, outputs=outputs)
    model = dataclasses.replace(model, kept_rounds=np.int32(3))
    scores, leaves, smooth = jax.jit(lambda m, X: (m.predict(X), m.apply(X), m.predict(X, temperature=1e-7)))(model, X)
    assert_allclose(scores, model.predict(X), atol=1e-5)
    assert_allclose(smooth, scores, atol=1e-5)
    assert_array_equal(leaves[:, :3], model.apply(X))


def test_a_traced_model_routes_a_host_table_in_its_own_precision():
    rng, columns = np.random.default_rng(4), columns_of(0, 0, 4)
    model = random_model(rng, columns, (30,), 2, cuts=EXTREMES)
    X = random_rows(rng, columns, 200, EXTREMES)
    assert_array_equal(jax.jit(lambda model: model.apply(X))(model), naive(model, X)[1])


def test_device_input_meets_thresholds_that_float32_cannot_hold():
    model = Model.from_trees([Tree.split(0, 0.1, 1, 2), Tree.split(0, 1 - 1e-12, 10, 20)])
    scores = model.predict(jnp.array([[0.09], [0.1], [1.0]]))  # float32's 0.1 is above float64's
    assert isinstance(scores, jax.Array)
    assert scores.tolist() == [11, 12, 22]


def test_gradients_count_the_rows_in_each_leaf(model, X):
    def total(values, terms, offset):
        changed = dataclasses.replace(with_values(model, values), intercept_terms=terms)
        return changed.predict_raw(X, offset=offset, n_rounds=4).sum()

    gradient = jax.jit(jax.grad(total, (0, 1, 2)))
    values, terms, offset = gradient(model.trees.values, model.intercept_terms, np.zeros(len(X)))
    counts = [np.bincount(leaves, minlength=values.shape[1]) for leaves in model.apply(X).T]
    assert_array_equal(values, [*counts[:4], 0 * counts[4]])
    assert_array_equal(terms, len(X))
    assert_array_equal(offset, 1)


def test_memory_of_a_gradient_does_not_grow_with_rounds():
    model = Model.from_trees([Tree.split(0, 0.0, 1, 2)] * 100)
    gradient = jax.jit(jax.grad(lambda values, X: (with_values(model, values).predict(X) ** 2).sum()))
    program = gradient.lower(model.trees.values, np.zeros((10_000, 1), np.float32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10_000 * 100


def test_vmap_gives_nan_for_the_failed_model_only(model, X):
    failed = dataclasses.replace(model, status=np.int32(Status.BAD_DATA))
    batch = jax.tree.map(lambda *arrays: np.stack(arrays), model, failed)
    scores = jax.vmap(lambda model: model.predict(X))(batch)
    assert_allclose(scores[0], model.predict(X), atol=1e-5)
    assert np.isnan(scores[1]).all()
    for use in (failed.predict, failed.apply, lambda X: failed.predict(jnp.asarray(X))):
        with pytest.raises(ValueError, match="fit that made this model failed"):
            use(X)
    with pytest.raises(ValueError, match="batch of models"):
        batch.apply(X)
    with pytest.raises(ValueError, match="fit that made this model failed"):
        batch.predict(X)


def test_a_batch_predicts_and_comes_apart(model, X):
    singles = [with_values(model, model.trees.values * scale) for scale in (1, 2, 3)]
    batch = jax.tree.map(lambda *arrays: np.stack(arrays), *singles)
    wanted = np.stack([single.predict(X) for single in singles])
    assert_array_equal(batch.predict(X), wanted, strict=True)
    assert_array_equal([member.predict_raw(X) for member in batch], wanted)
    assert_array_equal(batch[1:].predict_raw(X, offset=1.0), wanted[1:] + 1)
    assert len(batch) == 3
    assert len(list(jax.device_put(batch))) == 3
    assert_allclose(jax.jit(Model.predict)(batch, X), wanted, atol=1e-5)
    grid = jax.tree.map(lambda array: np.stack([array, array]), batch)
    assert_array_equal(grid.predict(X), [wanted, wanted])
    assert model
    with pytest.raises(TypeError, match="one model"):
        len(model)


def test_a_slice_keeps_the_first_rounds(model, X):
    model = dataclasses.replace(model, history={"train": np.arange(6.0)}, kept_rounds=np.int32(4))
    for stop, rounds in (0, 0), (3, 3), (-1, 3), (99, 4), (None, 4):
        assert model[:stop].n_rounds == len(model[:stop].trees) == rounds
        assert model[:stop].history["train"].tolist() == list(range(rounds + 1))
        assert_array_equal(model[:stop].predict(X), model.predict(X, n_rounds=rounds))
    assert_allclose(jax.jit(lambda model: model[:2].predict(X))(model), naive(model, X, 2)[0], atol=1e-5)
    for index in 1, slice(1, 3), slice(None, None, 2):
        with pytest.raises(TypeError, match=r"model\[:k\]"):
            model[index]


def test_a_link_names_parameters_and_extra_columns(X):
    def link(raw, t, scale, shift=0.5):
        return scale * (raw[0] + raw[1] * t) + shift

    model = random_model(np.random.default_rng(3), MIXED, (4,), 3, outputs=(2,))
    model = dataclasses.replace(model, inverse_link=link, params={"scale": np.float32(2), "unused": np.ones(3)})
    (a, b), t = model.predict_raw(X).T, np.linspace(-1, 1, len(X))
    assert_allclose(model.predict(X, extra={"t": t, "other": ["text"]}), 2 * (a + b * t) + 0.5, 1e-12)
    assert_allclose(model.predict(X, extra={"t": 1, "shift": t}), 2 * (a + b) + t, 1e-12)
    assert_allclose(jax.grad(lambda t: model.predict(X, extra={"t": t}).sum())(t), 2 * b, 1e-5)
    for extra, message in (None, r"extra=\{'t'"), ({"t": t[:3]}, "3 rows"), ({"t": t, "scale": t}, "twice"):
        with pytest.raises(ValueError, match=message):
            model.predict(X, extra=extra)


def test_export_with_any_batch_size(model, X):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, {len(MIXED)}"), np.float32)
    exported = jax.export.export(jax.jit(model.predict))(rows)
    assert_allclose(exported.call(X[:7]), model.predict(X[:7]), atol=1e-5)


def test_bad_indices_are_harmless_when_traced(model, X):
    levels = [
        dataclasses.replace(level, feature=level.feature + 99, children=level.children * 10**6)
        for level in model.trees.levels
    ]
    broken = dataclasses.replace(model, trees=dataclasses.replace(model.trees, levels=tuple(levels)))
    assert np.isfinite(jax.jit(Model.predict)(broken, X)).all()
    for rows in (X, jnp.asarray(X)):
        with pytest.raises(ValueError, match="malformed"):
            broken.predict(rows)


def test_smoothing_has_its_closed_form_and_a_finite_gradient():
    model = Model.from_trees([Tree.split(0, 1.0, Tree.split(1, 0.0, 2, 4), Tree.split(2, {7}, 8, 16))])
    X = np.array([[0.5, 1, 7], [3, -1, 0], [np.nan, 0, 7], [-np.inf, np.nan, 7]])
    first, second = 1 / (1 + np.exp((X[:2, 0] - 1) / 2)), 1 / (1 + np.exp(X[:2, 1] / 0.5))
    left, right = 2 * second + 4 * (1 - second), np.array([8, 16])
    assert_allclose(model.predict(X, temperature=[2, 0.5, 1]), [*(first * left + (1 - first) * right), 8, 4], 1e-12)
    assert_array_equal(model.predict(X, temperature=0), model.predict(X))
    slope = jax.jit(jax.grad(lambda X: model.predict(X, temperature=[2, 0.5, 1]).sum()))(X)
    assert_allclose(slope[:2, 0], first * (1 - first) / 2 * (right - left), 1e-5)
    assert_array_equal(slope[2:], 0)


def test_offset_comes_before_the_link(model, X):
    offset, raw = np.linspace(0, 1, len(X)), model.predict_raw(X)
    linked = dataclasses.replace(model, inverse_link="exp")
    assert_array_equal(linked.predict(X, offset=offset[:, None]), np.exp(raw + offset))
    assert_array_equal(model.predict(X, n_rounds=0), model.intercept)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offset": np.zeros(3)}, r"shape \(50,\)"),
        ({"offset": np.where(np.arange(50) == 4, np.nan, 0)}, "nan in row 4"),
        ({"n_rounds": 6}, "from 0 to the model's 5"),
        ({"n_rounds": -1}, "from 0 to"),
        ({"n_rounds": 2.0}, "whole number"),
        ({"n_rounds": True}, "whole number"),
        ({"temperature": -1}, "not negative"),
        ({"temperature": [1, 2]}, "each of the 5 features"),
    ],
)
def test_bad_options_are_named(model, X, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.predict(X, **options)


def test_prepared_tables_are_neither_pickled_nor_stale(model, X):
    values = model.trees.values.copy()
    fresh = with_values(model, values)
    size, scores = len(pickle.dumps(fresh)), fresh.predict(X)
    assert len(pickle.dumps(fresh)) < 1.1 * size
    values += 1
    with pytest.raises(ValueError, match="read-only"):
        fresh.trees.values[0] = 0
    for twin in (fresh, pickle.loads(pickle.dumps(fresh)), copy.deepcopy(fresh)):
        assert_array_equal(twin.predict(X), scores)
    assert_allclose(with_values(fresh, values).predict(X), scores + 5)

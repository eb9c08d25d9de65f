"""Degenerate tables, extreme numbers, threads, limits, and a process that dies or lacks Numba."""

import dataclasses
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import scipy.sparse

import jaxboost as jb
from jaxboost import config
from jaxboost.data.schema import Column
from tests import naive
from tests.common import ONE_STEP, squared, table

FEW = jb.Config(n_estimators=10)
STUMP = jb.Tree.split(0, 0.0, 1.0, 2.0)


def run_python(code, folder):
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True, timeout=120)


def test_threads_get_the_results_of_one_thread():
    def work(seed):
        X, y = table(seed % 4)
        return jb.fit(squared, jb.dataset(X, y), FEW).predict(X)

    X, y = table()
    unused = jb.fit(squared, jb.dataset(X, y), FEW)  # so that threads race to build its tables
    with ThreadPoolExecutor(4) as pool:
        predictions, fits = pool.map(unused.predict, [X] * 8), pool.map(work, range(12))
    alone = [work(seed) for seed in range(4)]
    np.testing.assert_array_equal(list(fits), alone * 3)
    np.testing.assert_array_equal(list(predictions), [alone[0]] * 8)


@pytest.mark.parametrize(("rows", "value"), [(1, 1.0), (2, 1.0), (200, 0.0), (200, np.nan)])
def test_columns_that_say_nothing_give_the_mean(rows, value):
    X, y = table()
    model = jb.fit(squared, jb.dataset(np.full((rows, 4), value), y[:rows]), FEW)
    np.testing.assert_allclose(model.predict(X), y[:rows].mean(), atol=1e-6)


@pytest.mark.parametrize("value", [0.0, -3.0])
def test_a_constant_target_is_predicted(value):
    X, y = table()
    model = jb.fit(squared, jb.dataset(X, np.full_like(y, value)), FEW)
    np.testing.assert_array_equal(model.predict(X), value)


@pytest.mark.parametrize("extreme", ["weights", "outlier"])
def test_fixed_point_sums_do_as_well_as_float64(extreme):
    X, y = table()
    weight = 10 ** np.random.default_rng(0).uniform(-6, 6, len(y)) if extreme == "weights" else np.ones(len(y))
    y[0] = 1e6 if extreme == "outlier" else y[0]
    model = jb.fit(squared, jb.dataset(X, y, weight=weight), jb.Config(**ONE_STEP, method="newton", intercept=0.0))
    exact, _ = naive.grow(X, -weight * y, weight, 6, l2=0, min_weight=0)
    assert weight @ squared(model.predict(X), y) <= 1.01 * weight @ squared(exact, y)


@pytest.mark.parametrize("settings", [{}, {"reg_lambda": 1.0, "min_child_weight": 1.0}])
def test_one_enormous_weight_leaves_the_other_rows_fitted(settings):
    X, y = table()
    weight = np.r_[1e12, np.ones(len(y) - 1)]
    errors = jb.fit(squared, jb.dataset(X, y, weight=weight), jb.Config(**settings)).predict(X) - y
    assert abs(errors[0]) < 1e-4
    assert errors.std() < 0.15 * y.std()


@pytest.mark.parametrize("shape", [(config.MAX_ROWS + 1, 1), (1, config.MAX_FEATURES + 1), (2**20, 2**17)])
def test_a_table_past_a_limit_is_refused_before_it_is_copied(shape):
    y = np.broadcast_to(0.0, shape[:1])
    tables = [np.broadcast_to(np.float32(0), shape)]
    if min(shape) == 1:  # the cells of a sparse matrix have no limit
        tables.append(scipy.sparse.coo_array(shape))
    for X in tables:
        tracemalloc.start()
        try:
            with pytest.raises(ValueError, match="must have from 1 to"):
                jb.dataset(X, y)
            assert tracemalloc.get_traced_memory()[1] < 2**26
        finally:
            tracemalloc.stop()


def test_jit_keeps_each_models_float32_flags():
    same = jax.jit(lambda model: model)
    for fits in True, False:
        model = jb.Model.from_trees([STUMP])
        trees = dataclasses.replace(model.trees, columns=(Column(fits_float32=fits),))
        assert same(dataclasses.replace(model, trees=trees)).columns[0].fits_float32 is fits


def test_a_link_function_does_not_compile_for_each_batch_size(caplog):
    model = jb.Model.from_trees([STUMP], inverse_link=lambda raw: jax.numpy.sinh(raw))
    X = table()[0][:, :1]
    model.predict(X)
    with jax.log_compiles():
        for rows in 0, 1, 7, 199:
            np.testing.assert_allclose(model.predict(X[:rows]), np.sinh(1.0 + (X[:rows, 0] > 0)), rtol=1e-12)
    assert not caplog.records


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX resource limits")
def test_dying_halfway_through_save_leaves_the_old_file(tmp_path):
    jb.save(jb.Model.from_trees([STUMP]), tmp_path / "model")
    old = (tmp_path / "model").read_bytes()
    code = """
import resource, signal, jaxboost as jb
model = jb.Model.from_trees([jb.Tree.leaf(5.0)])
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the write that passes the limit kills the process
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
jb.save(model, "model")
"""
    assert run_python(code, tmp_path).returncode == -signal.SIGXFSZ
    assert [draft.stat().st_size for draft in tmp_path.glob(".*.tmp")] == [100]
    assert (tmp_path / "model").read_bytes() == old

"""Whole fits on an NVIDIA GPU. `pytest -m gpu` runs these, and others of this folder on the real kernels."""

import jax
import numpy as np
import pytest

import jaxboost as jb
from jaxboost.kernels.cuda.growth import Cuda
from jaxboost.kernels.dispatch import Kernels
from tests import common

pytestmark = pytest.mark.gpu


def table():
    X, y = common.table(rows=100_000, missing=0.05)
    X[:, 3] = np.arange(len(X)) % 11
    return X, y.astype(np.float32)


def fit(loss, X, y, backend="cuda", **options):
    return jb.fit(loss, jb.dataset(X, y, categorical=[3], **options), jb.Config(n_estimators=5, backend=backend))


def test_auto_takes_the_kernels():
    assert Kernels.choose("auto", "gpu", None, portable=False).backend == Cuda()


@pytest.mark.parametrize("loss", [common.squared, common.absolute])
def test_two_fits_give_identical_bytes(loss):
    first, second = (jax.tree.leaves(fit(loss, *table())) for _ in range(2))
    assert [np.asarray(part).tobytes() for part in first] == [np.asarray(part).tobytes() for part in second]


@pytest.mark.parametrize("max_bins", [255, 1000])
def test_trees_equal_those_of_plain_jax(max_bins):
    X, y = table()
    tuned, plain = (fit(common.squared, X, y, backend, max_bins=max_bins) for backend in ("cuda", "xla"))
    np.testing.assert_array_equal(tuned.apply(X), plain.apply(X))
    np.testing.assert_allclose(tuned.predict(X), plain.predict(X), rtol=0, atol=1e-5)


class Foreign:
    """Another library's array, which offers DLPack and nothing else."""

    def __init__(self, array):
        self._array, self.shape = jax.device_put(array), array.shape

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


@pytest.mark.parametrize("library", ["none", "cupy", "torch"])
def test_dlpack_input_is_binned_and_predicted_on_the_device(library):
    X, y = table()
    theirs = Foreign(X) if library == "none" else pytest.importorskip(library).from_dlpack(jax.device_put(X))
    model, wanted = fit(common.squared, theirs, y), fit(common.squared, jax.device_put(X), y)
    model.predict(theirs)  # the first use reads the model's status
    with jax.transfer_guard_device_to_host("disallow"):
        found = model.predict(theirs)
    assert [device.platform for device in found.devices()] == ["gpu"]
    np.testing.assert_allclose(found, wanted.predict(X), rtol=0, atol=1e-5)


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_strided_and_unaligned_views_are_read_as_their_copies(library):
    X, y = table()
    theirs = pytest.importorskip(library).from_dlpack(jax.device_put(np.column_stack([X, y])))
    found = fit(common.squared, theirs[1:, :-1], theirs[1:, -1], weight=abs(theirs[:, -1])[1:])
    wanted = fit(common.squared, jax.device_put(X[1:]), y[1:], weight=abs(y[1:]))
    np.testing.assert_array_equal(found.predict(X), wanted.predict(X))


def test_a_target_far_from_zero_is_fitted_in_float64():
    X, y = table()
    near, far = (fit(common.squared, X, y.astype(float) + shift).predict(X) - shift for shift in (0, 10**9))
    assert np.std(far - y) == pytest.approx(np.std(near - y), rel=0.01)


def test_all_gpus_grow_the_trees_of_one():
    X, y = table()
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    np.testing.assert_array_equal(fit(common.squared, X, y, mesh=mesh).apply(X), fit(common.squared, X, y).apply(X))

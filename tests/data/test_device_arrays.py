"""CuPy's and PyTorch's arrays on a GPU, by stand-ins that refuse what the real ones and JAX's importer refuse."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxboost as jb
from tests import common

ALIGNMENT = 256


class OnDevice:
    """NumPy may not read it."""

    def __init__(self, view):
        self._view, self.shape, self.ndim = view, view.shape, view.ndim
        self.__cuda_array_interface__ = view.__array_interface__

    def __len__(self):
        return len(self._view)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __dlpack_device__(self):
        return 2, 0


class CuPy(OnDevice):
    def copy(self):
        return CuPy(allocated(self._view))


class Torch(OnDevice):
    def new_empty(self, shape):
        return Torch(allocated(np.zeros(shape, self._view.dtype)))

    def copy_(self, other):
        self._view[...] = other._view
        return self


def allocated(array):
    memory = np.zeros(array.nbytes + ALIGNMENT, np.uint8)
    fresh = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % ALIGNMENT)
    fresh[...] = array
    return fresh


def strided(array):
    return allocated(np.stack([array, array], -1))[..., 0]


def unaligned(array):
    return allocated(np.append(array.ravel()[:1], array))[1:].reshape(array.shape)


@pytest.fixture(autouse=True)
def importer(monkeypatch):
    def from_dlpack(array, copy=None):
        assert not copy, "JAX would read a device's pointer on the host"
        assert array._view.flags.c_contiguous and array._view.ctypes.data % 16 == 0
        return jax.device_put(array._view)

    monkeypatch.setattr(jax.dlpack, "from_dlpack", from_dlpack)


@pytest.fixture(params=[(CuPy, allocated), (CuPy, strided), (Torch, strided), (Torch, unaligned)])
def on_device(request):
    library, place = request.param
    return lambda array: library(place(array))


X, Y = common.table()
WEIGHT = 1 + np.arange(len(X)) % 2
OFFSET = X[:, 1] / 4


def test_every_column_of_a_dataset_may_be_on_a_device(on_device):
    def dataset(place):
        columns = {"weight": place(WEIGHT), "offset": place(OFFSET), "groups": place(WEIGHT)}
        return jb.dataset(place(X), place(Y), extra={"is_high": place(Y > 0)}, **columns)

    jax.tree.map(assert_array_equal, jax.tree.leaves(dataset(on_device)), jax.tree.leaves(dataset(np.asarray)))


def test_a_target_is_copied_and_a_whole_table_is_not(monkeypatch):
    monkeypatch.delattr(CuPy, "copy")
    y = CuPy(allocated(Y))
    data = jb.dataset(CuPy(allocated(X)), y)
    y._view[:] = 0
    assert_array_equal(data.y, Y)


@pytest.mark.parametrize(("estimator", "y"), [("JaxBoostRegressor", Y), ("JaxBoostClassifier", 3 * (Y > 0))])
def test_estimators_fit_predict_and_score_on_a_device(on_device, estimator, y):
    def results(place):
        rows = {"sample_weight": place(WEIGHT), "offset": place(OFFSET)}
        model = getattr(jb, estimator)(n_estimators=3).fit(place(X), place(y), **rows)
        return model.predict(place(X), offset=place(OFFSET)), model.score(place(X), place(y), **rows)

    for found, wanted in zip(results(on_device), results(np.asarray), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5)

"""Rows line up, and mean the same, whatever holds them."""

import dataclasses
import datetime as dt
import zoneinfo

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import jaxboost as jb
from jaxboost.data.dataset import checked
from jaxboost.data.precision import strains_float32
from jaxboost.data.schema import Column
from jaxboost.data.tables import read
from tests.common import squared, table

FRAME = pd.DataFrame({"a": [3.0, 1, 2]}, index=[2, 0, 1])
SERIES = pd.Series([1.0, 2, 3])
MODEL = jb.Model.from_trees([jb.Tree.split("a", 1.5, 0.0, 10.0)])


@pytest.mark.parametrize(
    "argument",
    [{name: SERIES} for name in ("y", "weight", "offset", "groups")]
    + [{"extra": {"e": SERIES}}, {"extra": SERIES.to_frame("e")}],
)
def test_an_index_in_another_order_is_refused(argument):
    message = rf"indexes of X and {next(iter(argument))}.*\[2, 0, 1\] and \[0, 1, 2\].*loc\[X.index\].*to_numpy"
    with pytest.raises(ValueError, match=message):
        jb.dataset(FRAME, **{"y": np.ones(3)} | argument)
    if "groups" not in argument:
        with pytest.raises(ValueError, match=message):
            checked(dataclasses.replace(jb.dataset(FRAME, np.ones(3)), **argument))


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(["a", "a", "b"]),
        pd.Index([0.5, np.nan, 2]),
        pd.date_range("2020", periods=3),
        pd.MultiIndex.from_tuples([(0, "a"), (0, "b"), (1, "a")]),
        pd.CategoricalIndex(["x", "y", "z"]),
    ],
)
def test_any_two_indexes_of_any_type_are_compared(index):
    y = SERIES.set_axis(index)
    jb.dataset(np.ones((3, 1)), y, weight=y.copy())
    with pytest.raises(ValueError, match="indexes of y and weight"):
        jb.dataset(np.ones((3, 1)), y, weight=y[::-1])
    with pytest.raises(ValueError, match=r"indexes of X\['a'\] and X\['b'\]"):
        MODEL.predict({"a": y, "b": y[::-1]})


def test_other_labels_match_by_position():
    for index in [1, 2, 3], list("abc"), [0, 0, 1]:
        assert_array_equal(jb.dataset(FRAME, SERIES.set_axis(index)).y, SERIES)
    assert_array_equal(MODEL.predict(FRAME, offset=SERIES.loc[FRAME.index]), [13, 1, 12])
    with pytest.raises(ValueError, match="indexes of X and offset"):
        MODEL.predict(FRAME, offset=SERIES)


@pytest.mark.parametrize(
    "estimator", [jb.JaxBoostRegressor, jb.JaxBoostClassifier, jb.JaxBoostRanker, jb.JaxBoostDistributionRegressor]
)
def test_estimators_compare_indexes(estimator):
    aligned = SERIES.to_numpy()
    with pytest.raises(ValueError, match="indexes of X and y "):
        estimator().fit(FRAME, SERIES)
    with pytest.raises(ValueError, match="indexes of X and groups "):
        estimator().fit(FRAME, aligned, groups=SERIES)
    if estimator is not jb.JaxBoostDistributionRegressor:
        with pytest.raises(ValueError, match="indexes of X_val and y_val "):
            estimator().fit(FRAME, aligned, X_val=FRAME, y_val=SERIES)
    fitted = estimator()
    fitted.model_ = MODEL
    with pytest.raises(ValueError, match="indexes of X and y "):
        fitted.score(FRAME, SERIES, **({"groups": aligned} if estimator is jb.JaxBoostRanker else {}))
    with pytest.raises(ValueError, match="indexes of X and offset "):
        fitted.predict(FRAME, offset=SERIES)


class HostTensor:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self.array = np.asarray(array)

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class DeviceTensor(HostTensor):
    def __dlpack_device__(self):
        return 2, 0


def wide_jax_array(array):
    with jax.enable_x64(True):
        return jnp.asarray(array)


@pytest.mark.parametrize("wrap", [HostTensor, DeviceTensor, wide_jax_array])
def test_64_bits_keep_their_distinctions(wrap, monkeypatch):
    from_dlpack = jax.dlpack.from_dlpack
    monkeypatch.setattr(jax.dlpack, "from_dlpack", lambda tensor: from_dlpack(HostTensor(tensor.array)))
    fine, ids = 1 + np.arange(3) * 1e-12, np.arange(3) * 2**32
    data = jb.dataset(wrap(fine[:, None]), wrap(fine), extra={"id": wrap(ids)}, groups=wrap(ids))
    assert_array_equal(data.y, fine, strict=True)
    assert_array_equal(data.extra["id"], ids, strict=True)
    assert_array_equal(np.asarray(data.binned.by_column)[0, :3], [1, 2, 3])
    assert_array_equal(data.groups[0][:3, 0], [0, 1, 2])
    model = jb.Model.from_trees([jb.Tree.split(0, fine[1], 0.0, 1.0)])
    assert_array_equal(model.predict(wrap(fine[:, None]), offset=wrap(fine)), fine + np.array([0, 0, 1]))


def test_large_integers_in_a_jax_array_stay_distinct():
    seconds = jnp.asarray(np.int32([[1_700_000_000], [1_700_000_001]]))
    model = jb.Model.from_trees([jb.Tree.split(0, 1_700_000_000, 0.0, 1.0)])
    assert_array_equal(model.predict(seconds), [0, 1])
    assert_array_equal(model.apply(seconds)[:, 0], [0, 1])


def test_a_jax_target_far_from_zero_is_fitted_as_a_numpy_one():
    X, _ = table()
    y = np.float32(3e6) + X[:, 0]
    from_numpy, from_jax = (jb.fit(squared, jb.dataset(X, target)).predict(X) for target in (y, jnp.asarray(y)))
    assert_array_equal(from_jax, from_numpy)
    assert np.std(from_jax - y) < 0.1


def test_one_integer_beyond_int32_needs_64_bits():
    ids = np.zeros(10_000, np.int64)
    data = jb.dataset(np.zeros((len(ids), 1)), ids, extra={"id": ids})
    assert not strains_float32(data, 2.0**16, 2.0**50)
    ids[1] = 2**32
    assert strains_float32(dataclasses.replace(data, extra={"id": ids}), 2.0**16, 2.0**50)
    with pytest.raises(ValueError, match=r"int64.*row 1"):
        jb.dataset(FRAME, np.ones(3), extra={"id": np.array([0, 2**63, 0], np.uint64)})


@pytest.mark.parametrize("offset", [np.ma.masked_equal([0.0, 5, 0], 5), pa.array([0, None, 0]).dictionary_encode()])
def test_a_missing_offset_is_refused(offset):
    with pytest.raises(ValueError, match="row 1"):
        MODEL.predict(FRAME, offset=offset)


@pytest.mark.parametrize("copies", [1, 40])
@pytest.mark.parametrize("wrap", [list, lambda times: pd.Series(times, dtype=object)])
def test_a_python_datetime_is_its_exact_instant(wrap, copies):
    summer = dt.datetime(2024, 10, 27, 2, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin"))
    times = [summer, summer.replace(fold=1), summer.replace(microsecond=1), dt.datetime(9999, 1, 1, tzinfo=dt.UTC)]
    column = Column("t", "datetime", origin=int(summer.timestamp()) * 10**9)
    assert_array_equal(read({"t": wrap(times * copies)}, (column,)).block(0, 3)[:, 0], [0, 3600e9, 1000])

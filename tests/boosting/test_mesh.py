import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from tests.boosting.mesh_tables import CONFIG, TRAIN, VALID, dataset, scaled

SAMPLED = jb.Config(**CONFIG, subsample=0.7, colsample_bylevel=0.7)


def mesh_of(devices):
    shape, names = ((2, 2), ("x", "y")) if devices == 4 else ((devices,), ("data",))
    return jax.make_mesh(shape, names, devices=jax.devices()[:devices]) if devices else None


@functools.cache
def sets(devices):
    train = dataset(TRAIN, mesh=mesh_of(devices))
    return train, dataset(VALID, like=train)


def fit(devices, config=SAMPLED, **named):
    train, valid = sets(devices)
    return jb.fit(scaled, dataclasses.replace(train, **named.pop("swap", {})), config, valid=valid, **named)


def assert_same(found, wanted):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert_allclose(a, b, rtol=1e-5, atol=1e-6) if a.dtype.kind == "f" else assert_array_equal(a, b)


@pytest.mark.parametrize("devices", [1, 2, 4])
def test_any_number_of_devices_grows_the_same_trees(devices):
    model = fit(devices)
    assert_same(model, fit(0))
    assert model.n_rounds == 6
    assert all(isinstance(array, np.ndarray) for array in jax.tree.leaves(model))


def test_each_device_holds_its_share_and_users_see_no_padding():
    train, valid = sets(4)
    assert [shard.data.shape for shard in train.binned.by_column.addressable_shards] == [(3, 256)] * 4
    assert_array_equal(train.binned.by_column, sets(0)[0].binned.by_column)
    assert (train.n_rows, len(train.y), valid.mesh) == (900, 900, train.mesh)
    assert "4 devices" in repr(train)


def test_columns_can_be_swapped_wherever_they_are():
    y = jax.device_put(-TRAIN["y"], jax.devices()[3])
    assert_same(fit(4, swap={"y": y}), fit(0, swap={"y": -TRAIN["y"]}))


def test_inside_the_users_own_mesh_context():
    with jax.set_mesh(mesh_of(4)):
        train = dataset(TRAIN, mesh=mesh_of(4))
        model = jb.fit(scaled, train, SAMPLED, valid=dataset(VALID, like=train))
    assert_same(model, fit(0))


def test_going_on_from_a_model():
    half = dataclasses.replace(SAMPLED, n_estimators=3)
    assert_same(fit(4, half, init_model=fit(0, half)).trees, fit(0).trees)


def test_derivatives_under_jit_match_differences():
    (train, valid), way = sets(4), np.random.default_rng(0).normal(size=900)
    config = dataclasses.replace(SAMPLED, n_estimators=2)

    def score(train, y, rate):
        rated = dataclasses.replace(config, learning_rate=rate)
        return jb.fit(scaled, dataclasses.replace(train, y=y), rated, valid=valid).history["valid"][-1]

    with jax.set_mesh(mesh_of(4)):
        by_y, by_rate = map(np.asarray, jax.jit(jax.grad(score, (1, 2)))(train, train.y, 0.5))
    along_y = score(train, train.y + 3e-3 * way, 0.5) - score(train, train.y - 3e-3 * way, 0.5)
    assert_allclose(by_y @ way, along_y / 6e-3, rtol=0.02)
    assert_allclose(by_rate, (score(train, train.y, 0.501) - score(train, train.y, 0.499)) / 2e-3, rtol=0.02)


def test_a_fault_names_the_users_row():
    with pytest.raises(ValueError, match=r"^Row 777 of the training data"):
        fit(4, swap={"extra": {"scale": np.where(np.arange(900) == 777, np.inf, 1)}})


def centred(raw, y, where):
    error = jnp.where(where, raw - y, 0)
    return jnp.sum(jnp.where(where, error - error.sum() / where.sum(), 0) ** 2)


def test_groups_stay_whole():
    ids = np.random.default_rng(0).integers(0, 300, 900)
    X, y = TRAIN["a"][:, None], TRAIN["a"] + ids
    data, loss = jb.dataset(X, y, groups=ids, mesh=mesh_of(4)), jb.Loss(centred, over="group")
    model = jb.fit(loss, data, jb.Config(n_estimators=20, max_depth=2, learning_rate=0.5, method="newton", intercept=0))
    error = model.predict(X) - y
    error -= (np.bincount(ids, error) / np.maximum(np.bincount(ids), 1))[ids]
    assert_allclose(model.history["train"][-1], np.mean(error**2), rtol=1e-2)
    assert model.history["train"][-1] < model.history["train"][0] / 20


def test_what_a_mesh_refuses():
    with pytest.raises(ValueError, match="cannot run on a mesh"):
        jb.fit(jb.Loss(centred, over="dataset"), dataclasses.replace(sets(4)[0], extra={}))
    with pytest.raises(ValueError, match="on other devices"):
        jb.fit(scaled, sets(4)[0], valid=sets(2)[1])
    with pytest.raises(TypeError, match=r"jax\.sharding\.Mesh"):
        dataset(TRAIN, mesh=jax.devices())

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from jaxboost.data.dataset import checked, dataset

X = np.float32([[1, 5], [2, 6], [3, 5], [4, 6]])
Y = np.array([0.1, 0.2, 0.3, 0.4])


def test_fields_are_private_copies_in_their_own_precision():
    y, weight, ids = Y.copy(), np.ones((4, 1), np.float32), np.arange(4) + 2**60
    data = dataset(X, y, weight=weight, offset=pd.Series(y, copy=False), extra={"id": ids})
    y[:] = weight[:] = ids[:] = 9
    np.testing.assert_array_equal(data.y, Y, strict=True)
    np.testing.assert_array_equal(data.offset, Y, strict=True)
    np.testing.assert_array_equal(data.weight, np.ones(4, np.float32), strict=True)
    np.testing.assert_array_equal(data.extra["id"], np.arange(4) + 2**60, strict=True)
    assert repr(data) == "Dataset(4 rows, 2 features, weight, offset, extra=['id'])"
    on_device = jnp.asarray(Y)
    assert dataset(X, on_device).y is on_device


@pytest.mark.parametrize(
    "wrap", [list, pd.Series, pl.Series, pa.array, lambda y: pd.array(y, "Float64"), lambda y: y.astype(object)]
)
def test_targets_of_any_library(wrap):
    np.testing.assert_array_equal(dataset(X, wrap(Y)).y, Y, strict=True)
    np.testing.assert_array_equal(checked(dataclasses.replace(dataset(X, -Y), y=wrap(Y))).y, Y, strict=True)


@pytest.mark.parametrize(
    "wrap", [dict, pd.DataFrame, pl.DataFrame, pa.table, lambda d: pd.DataFrame(d).to_records(False)]
)
def test_extra_of_any_library(wrap):
    extra = dataset(X, Y, extra=wrap({"upper": [1.0, 2, np.inf, 4], "n": [1, 2, 3, 4]})).extra
    assert {name: values.tolist() for name, values in extra.items()} == {"upper": [1, 2, np.inf, 4], "n": [1, 2, 3, 4]}


BAD_FIELDS = [
    ({"y": [0, np.nan, 1, np.nan]}, "y must be finite, but row 1 is NaN, the first of 2"),
    ({"y": np.array([[0, 1], [0, 1], [0, np.inf], [0, 1]])}, "y must be finite, but row 2"),
    ({"y": jnp.asarray(np.float32([0, 0, 0, np.nan]))}, "row 3"),
    ({"y": pd.array([1, 2, None, 3], "Int64")}, "row 2"),
    ({"y": pl.Series([True, None, False, True])}, "row 1"),
    ({"y": pa.array([1, 2, None, 3]).dictionary_encode()}, "row 2"),
    ({"y": np.ma.masked_equal([1, 2, 3, 4], 4)}, "row 3"),
    ({"y": [0, 1, "yes", 1]}, "row 2 is 'yes'"),
    ({"y": Y * 1j}, "real numbers"),
    ({"y": np.arange(4).astype("M8[D]")}, "datetime64"),
    ({"y": None}, "y is None"),
    ({"y": 1.0}, "single value"),
    ({"y": [[1], [1, 2], [1], [1]]}, "same shape"),
    ({"y": np.zeros((4, 1, 1))}, "shape"),
    ({"y": Y[:3]}, "y has 3 rows, but X has 4"),
    ({"weight": [1, 1, -1, 1]}, "weight .* row 2 is -1"),
    ({"weight": [1, np.nan, 1, 1]}, "weight .* row 1"),
    ({"weight": [np.inf, 1, 1, 1]}, "weight .* row 0"),
    ({"weight": np.zeros(4)}, "Every weight is zero"),
    ({"weight": np.ones((4, 2))}, "one number for each row"),
    ({"offset": [0, 0, 0, -np.inf]}, "offset .* row 3"),
    ({"extra": {"a": [0, np.nan, 0, 0]}}, r"extra\['a'\].* row 1"),
    ({"extra": {"a": [0]}}, "has 1 rows"),
    ({"extra": {0: Y}}, "string"),
    ({"extra": Y}, "dict"),
]


@pytest.mark.parametrize(("fields", "message"), BAD_FIELDS)
def test_bad_fields_are_named_when_given_or_swapped_in(fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dataset(X, **{"y": Y} | fields)
    with pytest.raises((ValueError, TypeError), match=message):
        checked(dataclasses.replace(dataset(X, Y), **fields))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": X[:0]}, "0 rows"),
        ({"X": X[:, :0]}, "0 features"),
        ({"X": Y}, "2D"),
        ({"X": pd.Series(Y)}, "2D"),
        ({"X": None}, "2D"),
        ({"X": [[1, 2], [1], [1], [1]]}, "same number"),
        ({"X": X * 1j}, "complex"),
        ({"X": np.broadcast_to(0.0, (2**30 + 1, 1))}, "rows, but must"),
        ({"X": np.broadcast_to(0.0, (2**18, 2**19))}, "cells"),
        ({"max_bins": 1}, "max_bins"),
        ({"max_bins": 2**16}, "max_bins"),
        ({"max_bins": 25.5}, "max_bins"),
        ({"like": X}, "like"),
        ({"categorical": [2]}, "categorical names 2"),
        ({"categorical": [True]}, "mask"),
        ({"groups": [1, 2]}, "one id for each"),
        ({"groups": np.array([1, 1, np.nan, 2])}, "row 2"),
        ({"groups": ["a", None, "b", "b"]}, "row 1"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dataset(**{"X": X, "y": Y} | arguments)


def test_rows_of_weight_zero_may_hold_anything():
    hole = [1, np.nan, 1, 1]
    data = dataset(X, hole, weight=[1, 0, 1, 1], offset=hole, extra={"a": hole}, groups=hole)
    with pytest.raises(ValueError, match="row 1"):
        checked(dataclasses.replace(data, weight=None))


def test_what_binning_made_cannot_be_swapped_in_part():
    data, other = dataset(X, Y), dataset(X + 1, Y, groups=np.zeros(4))
    for name in "binned", "edges", "groups", "order", "shards", "columns", "n_rows":
        with pytest.raises(TypeError, match=name):
            dataclasses.replace(data, **{name: getattr(other, name)})


def test_mapped_arrays_are_refused():
    leaves, structure = jax.tree.flatten(dataset(X, Y, groups=[0, 0, 1, 1]))
    for index, leaf in list(enumerate(leaves))[1:]:  # the first is y
        for changed in np.asarray(leaf)[:0], np.asarray(leaf)[None], np.asarray(leaf, float):
            with pytest.raises(ValueError, match="do not fit its 4 rows"):
                checked(structure.unflatten([*leaves[:index], changed, *leaves[index + 1 :]]))


def test_a_known_table_is_binned_at_once_inside_jit():
    frame = pd.DataFrame({"a": [2**40, 2**40 + 1, 0, 0], "b": list("xyxy")})

    @jax.jit
    def build(y, weight):
        data = checked(dataset(frame, y, weight=weight, offset=Y, groups=[0, 0, 1, 1]))
        assert not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(data.binned))
        return data

    np.testing.assert_array_equal(np.asarray(build(Y, Y).binned.by_column)[:, :4], [[2, 3, 1, 1], [1, 2, 1, 2]])
    with pytest.raises(ValueError, match="y has 3 rows"):
        build(Y[:3], Y)


def test_derivatives_pass_through_the_fields():
    data = dataset(X, Y)
    gradient = jax.jit(jax.grad(lambda y: checked(dataclasses.replace(data, y=y, weight=y[:, None])).weight.sum()))(Y)
    np.testing.assert_array_equal(gradient, np.ones(4))
    np.testing.assert_array_equal(jax.grad(lambda X: dataset(X, X[:, 0]).y.sum())(X), [[1, 0]] * 4)


def test_tables_can_be_vmapped():
    data = jax.eval_shape(jax.vmap(lambda X: checked(dataset(X, Y))), np.stack([X, X, X]))
    assert data.binned.by_column.shape == (3, 2, 256)


def test_what_cannot_be_traced_says_so():
    with pytest.raises(TypeError, match="like="):
        jax.eval_shape(lambda X: dataset(X, Y, categorical=[1]), X)
    with pytest.raises(TypeError, match="groups"):
        jax.eval_shape(lambda groups: dataset(X, Y, groups=groups), Y)


@pytest.mark.parametrize("label", [np.asarray, lambda ids: [f"q{i}" for i in ids], lambda ids: [(i, 1) for i in ids]])
def test_groups_hold_each_row_once_and_waste_little(label):
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.repeat(np.arange(501), [*rng.integers(1, 20, 500), 3000]))
    buckets = dataset(np.zeros((len(ids), 1)), ids, groups=label(ids)).groups
    found = sorted(rows[rows >= 0].tolist() for bucket in buckets for rows in bucket if rows[0] >= 0)
    assert found == sorted(np.flatnonzero(ids == group).tolist() for group in range(501))
    assert len(buckets) == 2 and sum(bucket.size for bucket in buckets) < 3 * len(ids)

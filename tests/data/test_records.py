"""A record is read as the same row of a whole frame is."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import jaxboost as jb
from jaxboost.data import records, tables

BIG = 2**60
FRAME = pd.DataFrame(
    {
        "size": np.array([0.1, np.nan, 3, -np.inf], np.float32),
        "rooms": pd.array([1, 2, None, 4], "Int64"),
        "new": [True, False, True, True],
        "town": ["Ely", None, "Ayr", "Rye"],
        "floor": pd.Categorical([70, 5, 5, None]),
        "grade": pd.Categorical(["low", "high", None, "low"], ["low", "high"], ordered=True),
        "serial": BIG + np.arange(4),
        "day": pd.to_datetime(["2024-01-05", None, "2024-03-01", "2024-03-02"]),
    }
)


def read(X, columns):
    table = records.read(X, columns)
    return table.block(0, table.n_rows).astype(float)


@pytest.mark.parametrize("names", [list(FRAME), list(FRAME)[:-1], ["size", "serial"], ["floor"], ["rooms", "size"]])
def test_every_form_of_a_row(names):
    frame = FRAME[names]
    columns = tables.Source(frame.iloc[:3]).learn(None, None)[1]
    frame = frame.iloc[:, ::-1]
    wanted, listed = read(frame, columns), frame.to_dict("records")
    assert_array_equal(read(listed, columns), wanted)
    assert_array_equal(read(listed * 10, columns)[-4:], wanted)
    for row, record in enumerate(listed):
        one = frame.iloc[[row]]
        arrow = pa.Table.from_pandas(one, preserve_index=False)
        for X in record | {"tags": ["unused"]}, one, frame.astype(object).iloc[row], arrow, pl.from_arrow(arrow):
            assert_array_equal(read(X, columns), wanted[[row]])


def test_records_predict_and_explain():
    split = jb.Tree.split
    model = jb.Model.from_trees([split("town", {"Ely", 7}, 1, split("day", datetime.date(2024, 1, 1), 2, 3))])
    record = {"town": "Lima", "day": datetime.date(2023, 5, 5)}
    assert model.predict(record).tolist() == [2]
    assert model.predict([record | {"town": " ely"}, record | {"town": "7"}, record | {"day": None}]).tolist() == [
        1,
        1,
        3,
    ]
    assert jb.shap_values(model, record).sum() == pytest.approx(2)
    assert jb.Model.from_trees([split(1, 0, 1, 2)]).predict({"a": -1, "b": 1}).tolist() == [2]


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ({"size": 1}, r"missing the training columns \['town'\]"),
        ({"sise": 1, "toun": "Ely"}, r"missing the training columns.*'sise'"),
        ([{"size": 1, "town": "Ely"}, {"size": 2}], r"Record 1 of X lacks the columns \['town'\]"),
        ([{"size": 1, "town": "Ely"}, [2, "Ely"]], "entry 1 is a list"),
        ({"size": "1.5", "town": "Ely"}, "'size' held numbers in training"),
        ({"size": 1, "town": ["Ely"]}, "'town' must have one"),
        (pd.Series([1.0, 2.0]), "2D table"),
    ],
)
def test_bad_records_are_named(X, message):
    model = jb.Model.from_trees([jb.Tree.split("size", 0, 1, jb.Tree.split("town", {"Ely"}, 2, 3))])
    with pytest.raises((ValueError, TypeError), match=message):
        model.predict(X)

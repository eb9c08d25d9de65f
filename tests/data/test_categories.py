import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from jaxboost.data.schema import Column
from jaxboost.data.tables import read, read_device
from tests.common import CONVERGED, squared

NAN = np.nan
SINGLE = float(np.float32(2.2))
GRADES = pd.CategoricalDtype(["poor", "fair", "good", "fine", "best"], ordered=True)


def positions(values, column):
    return read({"c": values}, (column,)).block(0, len(values))[:, 0]


def learned(values, **options):
    return jb.dataset({"c": values}, np.zeros(len(values)), **options).columns[0]


@pytest.mark.parametrize("copies", [1, 40])
@pytest.mark.parametrize(
    ("categories", "values", "expected"),
    [
        (("a", "b"), ["B", " b", "b ", "\u00a0A\t", "\ufeffa", "ｂ", "c"], [1, 1, 1, 0, 0, 1, NAN]),
        (("caf\u00e9", "Straße"), ["cafe\u0301", "CAFÉ", "STRASSE", "cafe"], [0, 0, 1, NAN]),
        (("1", "02", "x"), ["1.0", "2", " +1e0", "1.5"], [0, 1, 0, NAN]),
        (("1", "02", "x"), [1.0, 2, 3], [0, 1, NAN]),
        (("1", "2"), [3], [NAN]),
        ((1, 2.5), ["1", "2.50", "3", "other"], [0, 1, NAN, NAN]),
        ((2**60, 2**60 + 1), [f"{2**60 + 1}.0", str(2**60 + 2)], [1, NAN]),
        ((1 / 3, 2.2), [SINGLE, float(np.float32(1 / 3)), 2.2000001], [1, 0, NAN]),
        ((SINGLE, 2**24), [2.2, "2.2", 2**24 + 1], [0, 0, NAN]),
        ((False, True), ["TRUE", "false", "1"], [1, 0, 1]),
        (("A", "a", "a "), ["a ", "a", "A"], [2, 1, 0]),
    ],
)
def test_another_spelling_is_the_same_category(categories, values, expected, copies):
    assert_array_equal(positions(values * copies, Column("c", "category", categories)), expected * copies)


def test_a_value_that_fits_two_categories_is_an_error_where_a_row_that_counts_has_it():
    column = Column("c", "category", ("AB", "ab"))
    with pytest.raises(ValueError, match=r"'c' has 'Ab' in row 1.*\['AB', 'ab'\]"):
        positions(["ab", "Ab"], column)
    assert_array_equal(positions(pd.Categorical(["ab"] * 99, ["Ab", "ab"]), column), [1] * 99)
    assert learned(["AB", "ab", "Ab"], weight=[1, 1, 0]) == column


def test_device_arrays_match_spellings_as_the_host_does():
    columns = (Column(None, "category", (0.1, 2.2, "7")),)
    X = np.float32([[2.2], [0.1], [7], [2.3]])
    assert_array_equal(jax.jit(lambda X: read_device(X, columns))(X)[:, 0], [1, 0, 2, NAN])
    with pytest.raises(ValueError, match="ambiguous"):
        read_device(jnp.asarray(X), (Column(None, "category", (2.2, 2.2 + 1e-12)),))
    with jax.enable_x64(True):
        close = (Column(None, "category", (0.1, 2.2, 2.2 + 1e-12)),)
        assert_array_equal(read_device(jnp.array([[2.2 + 1e-12], [float(X[1, 0])]]), close)[:, 0], [2, 0])


def test_every_reader_of_a_model_respells():
    model = jb.Model.from_trees([jb.Tree.split("c", {"b"}, 1.0, 0.0)])
    X = pl.DataFrame({"c": [" B", "a"]})
    assert_array_equal(model.predict(X), [1, 0])
    assert_array_equal(jb.shap_values(model, X).sum(1), [1, 0])
    assert_array_equal(jb.export.inputs(model, X)[:, 0], [0, NAN])


def test_unseen_categories_warn_only_when_training_makes_them_surprising():
    few = learned(["a", "b"] * 500)
    with pytest.warns(match=r"'c' .* in 20% .*\['new'\]") as caught:
        assert np.isnan(positions(["a"] * 80 + ["new"] * 20, few)[80:]).all()
    assert caught[0].filename == __file__
    positions(["new"], few)
    positions(["a"] * 990 + ["new"] * 10, few)
    positions(["a"] * 80 + ["new"] * 20, learned(["a"] * 800 + [f"rare{i}" for i in range(200)]))
    codes = learned([1, 2] * 500, categorical=["c"])
    with pytest.warns(match=r"'c' .*\[3.0\]"):
        read_device(jnp.full((50, 1), 3.0), (codes,))


@pytest.mark.parametrize(
    "values",
    [
        ["12.5 EUR", "3 EUR", "n/a"],
        ["USD 1,200", "USD 30", "R$ 4"],
        ["IDR 1,000.00", "THB 35.50"],
        ["1h 30m", "5'11\"", "2 min 5 s"],
        ["6.5 l/100km", "7 l/100km"],
        ["5kg", "7 kg", "12 lbs"],
        ["20°C", "-3 °C", "7°C"],
        ["74.5 bhp", "88 bhp", "103.52 bhp"],
        [f"{area} sq ft" for area in range(500, 900, 7)],
        [f"{watts}W" for watts in range(5, 100)],
    ],
)
def test_measurements_in_text_are_refused_unless_declared(values):
    with pytest.raises(ValueError, match=r"'c' is text, but holds mostly numbers: row \d+ is .*categorical="):
        learned(values)
    assert len(learned(values, categorical=["c"]).categories) == len(values)


@pytest.mark.parametrize(
    "values",
    [
        ["1st", "2nd", "3rd"],
        ["36 months", "60 months"],
        ["4WD", "2WD", "3 Series"],
        [f"{row}{seat}" for row in range(1, 40) for seat in "ABCDEF"],
        [f"SKU {number}" for number in range(100)],
    ],
)
def test_labels_with_digits_are_categories(values):
    assert set(learned(values).categories) == set(values)


@pytest.mark.parametrize("copies", [1, 40])
@pytest.mark.parametrize(
    "ordered",
    [
        lambda values: pd.Series(values, dtype=GRADES),
        lambda values: pd.Categorical(values, dtype=GRADES),
        lambda values: pa.array(pd.Series(values, dtype=GRADES)),
        lambda values: pl.Series(values, dtype=pl.Enum(list(GRADES.categories))),
    ],
)
def test_an_ordered_dtype_gives_its_whole_order(ordered, copies):
    values = ordered(["best", None, "poor"] * copies)
    column = learned(values)
    assert column == Column("c", "ordered", order=tuple(GRADES.categories))
    assert_array_equal(positions(values, column), [4, NAN, 0] * copies)
    assert_array_equal(positions(["Fine", "other"], column), [3, NAN])
    assert learned(values, categorical=["c"]).categories == ("best", "poor")


def grades(values, dtype=GRADES):
    return pd.DataFrame({"grade": pd.Series(values, dtype=dtype)})


@pytest.fixture(scope="module")
def graded():
    data = jb.dataset(grades(["poor", "good", "best"] * 20), [0, 20, 40] * 20)
    return jb.fit(squared, data, jb.Config(**CONVERGED, monotone_constraints={"grade": 1}))


def test_a_grade_that_training_lacks_lies_between_its_neighbours(graded):
    X = grades(GRADES.categories)
    assert_allclose(graded.predict(X), [0, 0, 20, 20, 40], atol=1e-3)
    assert_allclose(jb.shap_values(graded, X).sum(1), graded.predict(X), atol=1e-9)
    assert "grade <= 'fair'" in str(graded.trees[0])
    assert_array_equal(jb.Model.from_trees(graded.trees, graded.intercept).predict(X), graded.predict(X))
    ticks = jb.plot.partial_dependence(graded, X, "grade").get_xticklabels()
    assert [tick.get_text() for tick in ticks] == list(GRADES.categories)


def test_exports_keep_the_order(graded, tmp_path):
    X = grades([*GRADES.categories, None])
    inputs = jb.export.inputs(graded, X)
    assert jb.export.category_codes(graded) == {"grade": {grade: code for code, grade in enumerate(GRADES.categories)}}
    jb.export.to_xgboost(graded, tmp_path / "model.json")
    booster = xgboost.Booster(model_file=tmp_path / "model.json")
    for table in inputs, X.astype(object).astype("category"):
        assert_allclose(booster.inplace_predict(table), graded.predict(X), atol=1e-3)
    jb.export.to_onnx(graded, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_allclose(session.run(["raw"], {"X": inputs})[0], graded.predict(X), atol=1e-6)


def test_going_on_inserts_new_grades_into_the_order(graded):
    longer = pd.CategoricalDtype(["awful", "poor", "fair", "good", "great", "fine", "best"], ordered=True)
    data = jb.dataset(
        grades(["awful", "poor", "good", "great", "best"] * 12, longer), [-9, 0, 20, 30, 40] * 12, like=graded
    )
    config = jb.Config(**CONVERGED)
    same = jb.fit(squared, data, dataclasses.replace(config, n_estimators=0), init_model=graded)
    assert_array_equal(same.predict(grades(GRADES.categories)), graded.predict(grades(GRADES.categories)))
    further = jb.fit(squared, data, config, init_model=graded)
    assert_allclose(further.predict({"grade": ["awful", "great", "best"]}), [-9, 30, 40], atol=0.05)
    with pytest.raises(ValueError, match=r"'grade' has the new categories \['great'\].*ordered"):
        jb.dataset({"grade": ["good", "great"]}, [0, 0], like=graded)


@pytest.mark.parametrize("missing_left", [False, True])
def test_going_on_learns_new_categories(missing_left):
    model = jb.Model.from_trees([jb.Tree.split("c", {"m"}, 1.0, jb.Tree.split("c", {"n"}, 2.0, 3.0), missing_left)])
    new = [f"a{index:02}" for index in range(40)]  # they sort first, and need a second word of bits
    X = {"c": ["M ", "n", *new] * 5}
    y = [1, 2, *[5, 9] * 20] * 5
    data = jb.dataset(X, y, like=model)
    assert data.columns[0].categories == ("m", "n", *new)
    same = jb.fit(squared, data, jb.Config(n_estimators=0), init_model=model)
    assert_array_equal(same.predict(X), model.predict(X))
    further = jb.fit(squared, data, jb.Config(**CONVERGED, reg_lambda=0.0), init_model=model)
    assert_allclose(further.predict(X), y, atol=0.01)
    with pytest.raises(ValueError, match="'c' held text in training, but now holds numbers"):
        jb.dataset({"c": [0, 1]}, [0, 0], like=model)


def test_going_on_learns_a_column_that_was_all_null():
    columns = jb.dataset({"c": [None, None]}, [0, 0]).columns
    model = jb.Model.from_trees([1.0], columns=columns)
    assert jb.dataset({"c": [0.5, 1.5]}, [0, 0], like=model).columns == (Column("c"),)


def test_a_new_spelling_in_free_text_is_a_new_value():
    column = learned(["AB", "ab", *map("answer {}".format, range(60))])
    assert_array_equal(positions(["ab", "Ab"], column), [column.categories.index("ab"), NAN])

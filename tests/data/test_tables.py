import datetime as dt
import decimal
import io

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from jaxboost.data.dataset import dataset
from jaxboost.data.schema import Column
from jaxboost.data.tables import on_device, read, read_device

NAN, DAY = np.nan, 86_400e9
WORDS = ["é", None, "a", "é"]
TIMES = [dt.datetime(1970, 1, 2), None, dt.datetime(1969, 12, 31), dt.datetime(1970, 1, 1)]
# An Arrow column, and what trees should see of it.
COLUMNS = {
    "float": (pa.array([1.5, None, NAN, -2]), [1.5, NAN, NAN, -2]),
    "single": (pa.array([1.5, None, 0, 2], pa.float32()), [1.5, NAN, 0, 2]),
    "int": (pa.array([1, None, 3, 4], pa.int8()), [1, NAN, 3, 4]),
    "bool": (pa.array([True, None, False, True]), [1, NAN, 0, 1]),
    "decimal": (pa.array([decimal.Decimal("1.25"), None, 2, 3], pa.decimal128(5, 2)), [1.25, NAN, 2, 3]),
    "größe": (pa.array(WORDS), [1, NAN, 0, 1]),
    "category": (
        pa.DictionaryArray.from_arrays(pa.array([0, None, 2, 0], "int8"), ["z", "unused", "b"]),
        [1, NAN, 0, 1],
    ),
    "date": (pa.array([time and time.date() for time in TIMES]), [DAY, NAN, -DAY, 0]),
    "datetime": (pa.array(TIMES, pa.timestamp("ms")), [DAY, NAN, -DAY, 0]),
    "zoned": (pa.array(TIMES, pa.timestamp("ns")).cast(pa.timestamp("ns", "Asia/Tokyo")), [DAY, NAN, -DAY, 0]),
    "duration": (pa.array([dt.timedelta(1), None, dt.timedelta(0), dt.timedelta(-1)]), [DAY, NAN, 0, -DAY]),
    "clock": (pa.array([dt.time(12), None, dt.time(0), dt.time(6)]), [DAY / 2, NAN, 0, DAY / 4]),
    "constant": (pa.array([7] * 4), [7] * 4),
    "empty": (pa.nulls(4), [NAN] * 4),
}
LIBRARIES = {
    "arrow": lambda table: table,
    "batch": lambda table: table.combine_chunks().to_batches()[0],
    "polars": pl.from_arrow,
    "pandas": lambda table: table.to_pandas(),
    "pandas arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas nullable": lambda table: table.to_pandas().convert_dtypes(),
    "pandas object": lambda table: table.to_pandas().astype(object),
    "dict": lambda table: table.to_pydict(),
}


def learn(X, **options):
    return dataset(X, np.zeros(len(X)), **options).columns


def seen(X, columns):
    table = read(X, columns)
    block = table.block(0, table.n_rows)
    assert block.flags.c_contiguous and block.dtype.isnative
    return block


@pytest.mark.parametrize("copies", [1, 20])
@pytest.mark.parametrize("library", LIBRARIES)
def test_every_library_shows_the_same_table(library, copies):
    table = pa.concat_tables([pa.table({name: column for name, (column, _) in COLUMNS.items()})] * copies)
    frame, y = LIBRARIES[library](table), np.zeros(len(table))
    data, reference = dataset(frame, y), dataset(table, y)
    assert data.columns == reference.columns
    np.testing.assert_array_equal(data.binned.by_row, reference.binned.by_row)
    np.testing.assert_array_equal(seen(frame, data.columns).T, [values * copies for _, values in COLUMNS.values()])


@pytest.mark.parametrize("library", ["arrow", "polars", "pandas arrow", "dict"])
def test_large_integers_stay_distinct_beside_nulls(library):
    frame = LIBRARIES[library](pa.table({"id": [2**60 + 1, None, 2**60], "at": pa.array([0, 1, 2], pa.timestamp("s"))}))
    np.testing.assert_array_equal(seen(frame, dataset(frame, np.zeros(3)).columns)[:, 0], [1, NAN, 0])


def test_a_few_rows_are_read_as_many_are():
    numbers = pd.DataFrame({"id": 2**60 + np.arange(90), "x": np.float32(0.1), "y": 0.1, "flag": True})
    for frame in numbers, pd.concat([numbers.assign(text="a"), numbers.add_prefix("more ")], axis=1):
        columns = learn(frame)
        for rows in slice(0), slice(1, 2), slice(3):
            np.testing.assert_array_equal(seen(frame[rows], columns), seen(frame, columns)[rows], strict=True)


def test_times_match_across_units():
    columns = learn(pd.DataFrame({"at": np.array([2 * 10**18 + 1, 2 * 10**18 + 2], "M8[ns]")}))
    np.testing.assert_array_equal(seen({"at": np.array([2 * 10**9], "M8[s]")}, columns), [[-1]])


def test_arrow_chunks_may_have_their_own_dictionaries():
    table = pa.table({"c": pa.chunked_array([pa.array(list(part * 40)).dictionary_encode() for part in ("ba", "cb")])})
    np.testing.assert_array_equal(seen(table, learn(table))[:, 0], [1, 0] * 40 + [2, 1] * 40)


def test_columns_match_by_name_or_else_by_position():
    frame = pd.DataFrame({"a": [1.0, 2], 3: [5.0, 6]})
    columns = learn(frame)
    assert [column.name for column in columns] == ["a", 3]
    unrelated = pd.DataFrame([[[], {}]] * 2, columns=["z", "z"])
    for X in pd.concat([unrelated, frame[[3, "a"]]], axis=1), pl.DataFrame({"3": [5, 6], "a": [1, 2]}), frame.values:
        np.testing.assert_array_equal(seen(X, columns), frame)
    np.testing.assert_array_equal(seen(frame, learn(frame.values)), frame)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pd.DataFrame({"n": [1]}), r"missing the training columns \['c'\]"),
        (pd.DataFrame([[1, "a", 2]], columns=list("ncn")), "duplicate columns named 'n'"),
        (pa.table([[1], ["a"], [2]], list("ncn")), "'n'"),
        (pl.DataFrame({"n": ["1"], "c": ["a"]}), "'n' held numbers in training, but now holds text"),
        (pl.DataFrame({"n": [dt.date.min], "c": ["a"]}), "'n' held numbers in training, but now holds dates"),
        (pl.DataFrame({"n": [1], "c": [0]}), "'c' held text in training, but now holds numbers"),
        (pl.DataFrame({"n": [[1]], "c": ["a"]}), "'n' cannot be read"),
        (pl.LazyFrame({"n": [1], "c": ["a"]}), "lazy"),
        (np.zeros((1, 2)), "'c' held text"),
        (np.zeros((1, 3)), "3 features, but training had 2"),
    ],
)
def test_changed_columns_are_named(X, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read(X, (Column("n"), Column("c", "category", ("a", "b"))))


def test_nulls_of_any_type_and_unseen_categories_are_missing():
    columns = (Column("n"), Column("c", "category", ("a", "b")), Column("t", "datetime"))
    for null in None, NAN, pd.NA, pd.NaT:
        assert np.isnan(seen(pd.DataFrame({name: [null] for name in "nct"}), columns)).all()
    np.testing.assert_array_equal(seen([[1, "b", None], [2, "new", None]], columns), [[1, 1, NAN], [2, NAN, NAN]])
    assert seen(pl.DataFrame({name: [] for name in "nct"}), columns).shape == (0, 3)


@pytest.mark.parametrize("categorical", [["b"], [1], "b", [False, True], np.array([False, True])])
def test_declared_categories_match_by_value(categorical):
    columns = learn(
        pd.DataFrame({"a": 0, "b": [30, 10, 20, 99] * 500}), categorical=categorical, weight=[1, 1, 1, 0] * 500
    )
    assert columns == (Column("a"), Column("b", "category", (10, 20, 30)))
    X = np.float32([[0, 20], [0, 99], [0, NAN], [0, 10.5], [0, 30]])
    expected = np.float32([[0, 1], [0, NAN], [0, NAN], [0, NAN], [0, 2]])
    for table in X, sparse.csc_array(X):
        np.testing.assert_array_equal(seen(table, columns), expected, strict=True)


def test_device_arrays_are_seen_as_on_the_host():
    columns = (Column(), Column(None, "category", (-1, 0.1, 2.5, 3, 2**24 + 1, 2**40)))
    X = np.array([[1, 3], [2, 2**24], [3, 2**24 + 1], [4, 2.5], [5, 0.1], [6, -1]])
    for typed in X.astype(np.float32), X.astype(np.int32):
        np.testing.assert_array_equal(jax.jit(lambda X: read_device(X, columns))(typed), seen(typed, columns))
    with pytest.raises(ValueError, match="'c' held text"):
        read_device(jax.device_put(X), (Column("n"), Column("c", "category", ("a",))))
    assert on_device(jax.device_put(X)) and not any(map(on_device, (X, pd.DataFrame(X), pa.array([1]))))


def test_thousands_of_categories_are_coded_by_position():
    names = np.random.default_rng(0).permutation([f"N{i:05}x" for i in range(3000)])
    data = dataset(names[:, None], np.zeros(3000))
    assert data.columns[0].categories == tuple(sorted(names))
    np.testing.assert_array_equal(np.asarray(data.binned.by_column)[0, :3000], np.argsort(np.argsort(names)) + 1)
    with pytest.raises(ValueError, match="65536 categories"):
        learn(np.arange(2**16)[:, None], categorical=[0])


def test_pandas_intervals_periods_and_mixed_objects():
    frame = pd.DataFrame(
        {"cut": pd.cut([1, 5, 5], [0, 2, 9]), "mixed": ["b", 1.0, "a"], "flag": pd.Categorical([1, 0, 1])}
    )
    frame["month"] = pd.period_range("1970-01", periods=3, freq="M")
    columns = learn(frame)
    assert [column.categories for column in columns] == [(), (1, "a", "b"), (0, 1), ()]
    assert columns[0].order == ("(0, 2]", "(2, 9]")
    np.testing.assert_array_equal(seen(frame, columns)[1], [1, 0, 0, 31 * DAY])


@pytest.mark.parametrize("reader", [pd.read_csv, pl.read_csv])
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "2", "?", "3"], r"numbers: row 2 is '\?'"),
        (["1", '"1,5"', "2", "3"], "numbers: row 1 is '1,5'"),
        (["-", "-", "-", "-", "1", "2"], "numbers: row 0 is '-'"),
        (['"$1,200.50"', "12 %", "(3)", "1 200"], "numbers: row 0"),
        (["2024-01-31", "01/02/2024", "2024-02-01T10:00"], "dates: row 0"),
        (["3 March 2024", "04-Mar-24", '"March 5, 2024"', "soon"], "dates: row 3"),
    ],
)
def test_numbers_and_dates_in_text_are_refused_unless_declared(reader, cells, message):
    frame = reader(io.StringIO("\n".join(["price", *cells])))
    with pytest.raises(ValueError, match=f"'price'.*{message}.*categorical="):
        learn(frame)
    assert len(learn(frame, categorical=["price"])[0].categories) == len(set(cells))


def test_a_file_read_with_the_wrong_separator_is_refused():
    with pytest.raises(ValueError, match="separator"):
        learn(pd.read_csv(io.StringIO("age;city\n31;Oslo\n45;Lima")))


def test_a_float_array_is_read_in_place():
    X = np.zeros((4, 2), np.float32)
    assert np.shares_memory(read(X, (Column(),) * 2).block(1, 3), X)
    assert seen(X.astype(np.int32), (Column(),) * 2).dtype == np.float64


def test_sparse_duplicates_add_up_and_absent_entries_are_zero():
    X = sparse.coo_array(([1.0, 2, NAN], ([0, 0, 1], [1, 1, 0])), shape=(3, 2))
    np.testing.assert_array_equal(seen(X, (Column(),) * 2), [[0, 3], [NAN, 0], [0, 0]])

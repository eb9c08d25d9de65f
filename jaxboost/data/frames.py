"""Columns of pandas, polars and Arrow frames."""

import functools
from collections.abc import Callable

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.exceptions import DuplicateError

from jaxboost.data.arrays import ColumnLike, TableLike
from jaxboost.data.cells import Cells, OpenTable, factorize, from_array, from_levels, has_zoned_times
from jaxboost.data.columns import EXACT

_FEW_ROWS = 64  # so few are quicker to list than to index
_FEW_COLUMNS = 8  # so few are quicker to fetch one by one than to select


def open_frame(X: TableLike) -> OpenTable | None:
    """None if X is no frame."""
    if nw.dependencies.is_pandas_dataframe(X):  # narwhals refuses repeated names, even of columns that nobody reads
        return _open_pandas(X)
    try:
        frame = nw.from_native(X, pass_through=True)
    except DuplicateError as error:
        raise ValueError(f"X has columns of the same name. {error}") from error
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("X is a lazy frame. Collect it first.")
    if not isinstance(frame, nw.DataFrame):
        if isinstance(frame, nw.Series) or not hasattr(X, "column_names"):
            return None
        frame = nw.from_arrow(X, backend="pyarrow")  # a record batch
    if frame.implementation.is_pandas_like():
        return _open_pandas(frame.to_pandas())
    names = frame.columns
    return OpenTable(names, len(frame), lambda index: _series_cells(frame.get_column(names[index])))


def only_row(X: TableLike) -> list[dict] | None:
    """A frame of one row as a list of one record. None if X is no such frame, or repeats a name."""
    if nw.dependencies.is_pandas_dataframe(X):
        names = X.columns.tolist()
        values = X.iloc[0].tolist()
        if any(type(value) is float and abs(value) >= EXACT for value in values):  # perhaps an integer, rounded
            values = X.to_numpy(object)[0].tolist()
    elif nw.dependencies.is_polars_dataframe(X):
        names = X.columns
        values = X.row(0)
    elif nw.dependencies.is_pyarrow_table(X):
        names = X.column_names
        values = [column[0].as_py() for column in X.columns]
    else:
        return None
    record = dict(zip(names, values, strict=True))
    return [record] if len(record) == len(names) else None


def open_series(column: ColumnLike) -> Callable[[], Cells] | None:
    """A reader of one column of a frame's library, which keeps its dtype. None for anything else."""
    pandas = nw.dependencies.get_pandas()
    if pandas is not None and isinstance(column, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray):
        return functools.partial(_pandas_cells, pandas.Series(column, copy=False))
    pyarrow = nw.dependencies.get_pyarrow()
    if pyarrow is not None and isinstance(column, pyarrow.Array):
        column = pyarrow.chunked_array([column])
    series = nw.from_native(column, pass_through=True, allow_series=True)
    return functools.partial(_series_cells, series) if isinstance(series, nw.Series) else None


def _series_cells(series: nw.Series) -> Cells:
    dtype = series.dtype
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        return _text_cells(series)
    if dtype == nw.Decimal:
        return from_array(series.cast(nw.Float64).to_numpy())
    if dtype.is_float() or dtype in (nw.Date, nw.Datetime, nw.Duration):
        return from_array(series.to_numpy())
    if dtype == nw.Boolean or (dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128)):
        if not series.null_count():
            return from_array(series.to_numpy())
        # Left to itself, a library shows nulls by turning integers into floats, which merges large ones.
        filled = series.fill_null(False if dtype == nw.Boolean else 0)
        return from_array(filled.to_numpy(), series.is_null().to_numpy())
    return from_levels(*factorize(series.to_list()))


def _text_cells(series: nw.Series) -> Cells:
    """The cells of a polars or Arrow column of strings or categories."""
    dtype = series.dtype
    native = series.to_native()
    is_polars = series.implementation.is_polars()
    if dtype == nw.Enum:
        order = native.dtype.categories  # a few rows need only a few of these, so it is not listed for them
        return Cells("ordered", _polars_ids(native), levels=order if len(series) <= _FEW_ROWS else order.to_list())
    if dtype == nw.Categorical and not is_polars and native.type.ordered:
        return _arrow_categories(native)
    if len(series) <= _FEW_ROWS:
        index, levels = factorize(series.to_list())
    elif is_polars:
        index, levels = _polars_levels(native)
    else:
        index, levels = _arrow_levels(native)
    return Cells("text" if dtype == nw.String else "category", index, levels=levels)


def _open_pandas(X: TableLike) -> OpenTable:
    names = X.columns.tolist()
    is_unique = X.columns.is_unique
    numbers = _pandas_numbers(X) if len(X) <= _FEW_ROWS else {}

    def cells(index: int) -> Cells:
        if index in numbers:
            return numbers[index]
        return _pandas_cells(X[names[index]] if is_unique else X.iloc[:, index])

    return OpenTable(names, len(X), cells)


def _pandas_numbers(X: TableLike) -> dict[int, Cells]:
    """The columns of NumPy numbers, all at once: for a few rows, making a Series of each is most of the work."""
    dtypes = X.dtypes.tolist()
    plain = [index for index, dtype in enumerate(dtypes) if isinstance(dtype, np.dtype) and dtype.kind in "biuf"]
    if len(plain) < min(len(dtypes), _FEW_COLUMNS):
        return {}
    selected = X if len(plain) == len(dtypes) else X.take(plain, axis=1)
    exact = selected.to_numpy(object).T
    return {index: Cells("number", column.astype(dtypes[index])) for index, column in zip(plain, exact, strict=True)}


def _pandas_cells(series: ColumnLike) -> Cells:
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return from_array(series.to_numpy())
    if dtype.name == "category":
        levels = np.asarray(dtype.categories, object)
        return Cells("ordered" if dtype.ordered else "category", series.array.codes, levels=levels)
    if dtype.name.startswith("dictionary"):
        return _arrow_categories(series.array.__arrow_array__())
    if dtype.name.startswith("period"):
        return from_array(series.dt.start_time.to_numpy())
    if dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype"):
        return from_array(series.to_numpy(dtype.numpy_dtype, na_value=dtype.type(0)), series.isna().to_numpy())
    if dtype.kind == "M" and hasattr(dtype, "tz"):
        return from_array(series.dt.tz_convert(None).to_numpy())
    if len(series) > _FEW_ROWS:
        index, uniques = series.factorize()
        distinct = np.asarray(uniques, object).tolist()
        if not has_zoned_times(distinct):
            return from_levels(index, distinct)
    return from_levels(*factorize(series.to_numpy(object).tolist()))


def _arrow_categories(chunks: ColumnLike) -> Cells:
    index, levels = _arrow_levels(chunks)
    return Cells("ordered" if chunks.type.ordered else "category", index, levels=levels)


def _arrow_levels(chunks: ColumnLike) -> tuple[np.ndarray, list]:
    """(rows,) indices with -1 for a null, and the values that they stand for."""
    array = chunks.dictionary_encode().combine_chunks()
    return array.indices.cast("int32").fill_null(-1).to_numpy(), array.dictionary.to_pylist()


def _polars_levels(series: ColumnLike) -> tuple[np.ndarray, list]:
    """As `_arrow_levels`, since polars need not come with pyarrow."""
    import polars as pl

    levels = series.unique().drop_nulls()
    if series.dtype == pl.String:
        enum = pl.Enum(levels)
        series = series.cast(enum)
        levels = levels.cast(enum)
    # The ids of a Categorical count the values of every column in the process.
    ids = levels.to_physical().to_numpy()
    index_of_id = np.full(int(ids.max(initial=0)) + 2, -1, np.int32)
    index_of_id[ids] = np.arange(len(ids))
    return index_of_id.take(_polars_ids(series)), levels.to_list()


def _polars_ids(series: ColumnLike) -> np.ndarray:
    """(rows,) the integers behind an Enum or a Categorical, with -1 for a null."""
    if len(series) <= _FEW_ROWS:
        return np.array([-1 if id_ is None else id_ for id_ in series.to_physical().to_list()], np.intp)
    return series.to_physical().cast(int).fill_null(-1).to_numpy()

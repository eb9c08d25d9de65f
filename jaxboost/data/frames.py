"""Columns of pandas, polars and Arrow frames."""

from collections.abc import Callable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.exceptions import DuplicateError

from jaxboost.data.cells import Cells, factorize, from_array, from_levels

_FEW_ROWS = 64  # so few are quicker to list than to index
_FEW_COLUMNS = 8  # so few are quicker to fetch one by one than to select


def open_frame(X: Any) -> tuple[list, int, Callable[[int], Cells]] | None:
    """The names, the number of rows and a reader of columns by position, or None if X is no frame."""
    if nw.dependencies.is_pandas_dataframe(X):  # narwhals refuses repeated names, even of columns that nobody reads
        return X.columns.tolist(), len(X), _pandas_reader(X)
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
        return open_frame(frame.to_pandas())
    names = frame.columns
    return names, len(frame), lambda index: _series_cells(frame.get_column(names[index]))


def _series_cells(series: nw.Series) -> Cells:
    dtype, native = series.dtype, series.to_native()
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        if len(series) <= _FEW_ROWS:
            index, levels = factorize(series.to_list())
        elif series.implementation.is_polars():
            index, levels = _polars_levels(native)
        else:
            index, levels = _arrow_levels(native)
        return Cells("text" if dtype == nw.String else "category", index, levels=levels)
    if dtype == nw.Decimal:
        return from_array(series.cast(nw.Float64).to_numpy())
    if dtype.is_float() or dtype in (nw.Date, nw.Datetime, nw.Duration):
        return from_array(series.to_numpy())
    if dtype == nw.Boolean or (dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128)):
        if not series.null_count():
            return from_array(series.to_numpy())
        # Left to itself, a library shows nulls by turning integers into floats, which merges large ones.
        return from_array(series.fill_null(False if dtype == nw.Boolean else 0).to_numpy(), series.is_null().to_numpy())
    return from_levels(*factorize(series.to_list()))


def _pandas_reader(X: Any) -> Callable[[int], Cells]:
    names, is_unique = X.columns.tolist(), X.columns.is_unique
    numbers = _pandas_numbers(X) if len(X) <= _FEW_ROWS else {}
    return lambda index: numbers.get(index) or _pandas_cells(X[names[index]] if is_unique else X.iloc[:, index])


def _pandas_numbers(X: Any) -> dict[int, Cells]:
    """The columns of NumPy numbers, all at once: for a few rows, making a Series of each is most of the work."""
    dtypes = X.dtypes.tolist()
    plain = [index for index, dtype in enumerate(dtypes) if isinstance(dtype, np.dtype) and dtype.kind in "biuf"]
    if len(plain) < min(len(dtypes), _FEW_COLUMNS):
        return {}
    exact = (X if len(plain) == len(dtypes) else X.take(plain, axis=1)).to_numpy(object).T
    return {index: Cells("number", column.astype(dtypes[index])) for index, column in zip(plain, exact, strict=True)}


def _pandas_cells(series: Any) -> Cells:
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return from_array(series.to_numpy())
    if dtype.name == "category":
        return Cells("category", series.array.codes, levels=np.asarray(dtype.categories, object))
    if dtype.name.startswith("dictionary"):
        index, levels = _arrow_levels(series.array.__arrow_array__())
        return Cells("category", index, levels=levels)
    if dtype.name.startswith("period"):
        series, dtype = series.dt.start_time, np.dtype("M8")
    if dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype"):
        return from_array(series.to_numpy(dtype.numpy_dtype, na_value=dtype.type(0)), series.isna().to_numpy())
    if dtype.kind == "M" and hasattr(dtype, "tz"):
        return from_array(series.dt.tz_convert(None).to_numpy())
    if len(series) <= _FEW_ROWS:
        return from_levels(*factorize(series.to_numpy(object).tolist()))
    index, levels = series.factorize()
    return from_levels(index, np.asarray(levels, object).tolist())


def _arrow_levels(chunks: Any) -> tuple[np.ndarray, list]:
    """(rows,) indices with -1 for a null, and the values that they stand for."""
    array = chunks.dictionary_encode().combine_chunks()
    return array.indices.cast("int32").fill_null(-1).to_numpy(), array.dictionary.to_pylist()


def _polars_levels(series: Any) -> tuple[np.ndarray, list]:
    """As `_arrow_levels`, since polars need not come with pyarrow."""
    import polars as pl

    levels = series.unique().drop_nulls()
    if series.dtype == pl.String:
        series, levels = series.cast(pl.Enum(levels)), levels.cast(pl.Enum(levels))
    # The ids of a Categorical count the values of every column in the process.
    ids = levels.to_physical().to_numpy()
    index = np.full(int(ids.max(initial=0)) + 2, -1, np.int32)
    index[ids] = np.arange(len(ids))
    return index.take(series.to_physical().cast(pl.Int64).fill_null(-1).to_numpy()), levels.to_list()

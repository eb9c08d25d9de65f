"""What a service predicts from: a dict of scalars, a list of such records, or one row of a frame.

Opening a table column by column costs far more than predicting for one row, so a few rows are read value by value.
"""

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from jaxboost.data import tables
from jaxboost.data.arrays import TableLike
from jaxboost.data.cells import from_array
from jaxboost.data.columns import encode
from jaxboost.data.schema import Column, Schema, listed
from jaxboost.data.table import Dense, Table

Record = Mapping[Hashable, object]

_FEW_RECORDS = 16  # from about so many, whole columns are quicker
_NUMBERS = {float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_}
_LABELS = {str, *_NUMBERS}


def read(X: TableLike, columns: Schema) -> Table:
    """`tables.read`, which also takes records."""
    records = None if type(X) is np.ndarray else _records(X, columns)
    if records is not None and len(records) <= _FEW_RECORDS:
        rows = [_plain_row(record, columns) for record in records]
        if None not in rows:
            return Dense(np.array(rows, np.float64))
    return tables.read(X if records is None else as_table(X, [column.name for column in columns]), columns)


def as_table(X: TableLike, names: Sequence[Hashable]) -> TableLike:
    """Records as a dict of columns, and any other table as it is. `names` are those of the training columns."""
    records = _given_records(X, names[0])
    if records is None:
        return X
    wanted = set(map(str, names))
    keys = [key for key in records[0] if names[0] is None or str(key) in wanted] or list(records[0])
    for index, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise TypeError(f"X is a list of records, but entry {index} is a {type(record).__name__}, not a dict.")
        if missing := [key for key in keys if key not in record]:
            raise ValueError(f"Record {index} of X lacks the columns {listed(missing)}. Give a missing value as None.")
    return {key: np.fromiter((record[key] for record in records), object) for key in keys}


def _given_records(X: TableLike, first_name: Hashable) -> Sequence[Record] | None:
    """The records, if X is one or a list of them."""
    if isinstance(X, Mapping) and not tables.is_sparse_matrix(X):
        value: object = X[first_name] if first_name in X else next(iter(X.values()), [])
        return [X] if isinstance(value, str | bytes) or not hasattr(value, "__len__") else None
    if isinstance(X, list | tuple):
        return X if X and isinstance(X[0], Mapping) else None
    # A pandas Series is a row if its labels are the columns' names.
    is_row = isinstance(first_name, str) and hasattr(X, "to_frame") and first_name in getattr(X, "index", ())
    return [dict(zip(X.index.tolist(), X.tolist(), strict=True))] if is_row and X.index.is_unique else None


def _records(X: TableLike, columns: Schema) -> Sequence[Record] | None:
    records = _given_records(X, columns[0].name)
    is_one_row = records is None and getattr(X, "shape", ())[:1] == (1,) and hasattr(type(X), "columns")
    # As Python objects, a frame's times may lose their nanoseconds.
    if is_one_row and not any(column.kind in ("datetime", "duration") for column in columns):
        from jaxboost.data.frames import only_row  # narwhals is slow to import

        return only_row(X)
    return records


def _plain_row(record: Record, columns: Schema) -> list[float] | None:
    """The numbers that trees see. None unless the record has every column under its own name."""
    if not isinstance(record, Mapping):
        return None
    row: list = []
    for column in columns:
        if column.name not in record:
            return None
        value = record[column.name]
        kind = type(value)
        if kind in _NUMBERS and column.kind == "number" and not column.origin:
            row.append(value)
        elif kind in _LABELS and (position := column.lookup.exact.get(value)) is not None:
            row.append(position)
        elif value is None or (kind is float and math.isnan(value)):  # type: ignore[arg-type]
            row.append(math.nan)
        else:
            row.append(_encoded(value, column))
    return row


def _encoded(value: object, column: Column) -> float:
    try:
        cells = from_array(np.fromiter([value], object))
    except TypeError as error:
        raise TypeError(f"Column {column.name!r} must have one string, number or time in each record.") from error
    return float(encode(cells, column, str(column.name))[0])

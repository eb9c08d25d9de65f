"""Reading a user's table: learning its columns in training, and matching them afterwards."""

import collections
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxboost.data.cells import Cells, from_array, is_numeric
from jaxboost.data.columns import encode, is_large, learn_column
from jaxboost.data.device import as_jax, on_device, read_device
from jaxboost.data.schema import Column, Schema, Summarized, listed, position
from jaxboost.data.table import Columns, Dense, Sparse, Table, require_shape

__all__ = ["Source", "Table", "declared", "on_device", "read", "read_device"]

_PLAIN = Column()


def read(X: Any, columns: Schema) -> Table:
    """A host table as the trees trained on `columns` see it: matched by name, or by position if a side has none."""
    is_matrix = type(X) is np.ndarray and X.shape[1:] == (len(columns),) and X.dtype.kind in "biuf"
    if is_matrix and not _recoded(columns):
        return Dense(X)
    return Source(np.asarray(X) if isinstance(X, jax.Array) else X).read(columns)


def _recoded(columns: Schema) -> list[int]:
    return (columns if isinstance(columns, Summarized) else Summarized(columns)).recoded


def declared(categorical: Any, names: list) -> set[int]:
    """The positions of the columns that `categorical` gives by name, by position or as a mask."""
    if categorical is None:
        return set()
    features = [categorical] if isinstance(categorical, str | numbers.Number) else list(categorical)
    if not features or not all(isinstance(feature, bool | np.bool_) for feature in features):
        return {position(names, feature, "categorical") for feature in features}
    if len(features) != len(names):
        raise ValueError(f"categorical is a mask of {len(features)} entries, but X has {len(names)} columns.")
    return {index for index, is_declared in enumerate(features) if is_declared}


class Source:
    """A table of any library, before its columns are interpreted.

    Attributes:
        names: Each column's name, or None for each.
        n_rows: The number of rows.
    """

    names: list[Any]
    n_rows: int
    _matrix: Any = None  # X, if it is one block of numbers: dense, sparse or on a device
    _column: Callable[[int], Cells]

    def __init__(self, X: Any) -> None:
        names, self.n_rows, self._column = self._open_named(X) or self._open_matrix(X)
        self.names = [name if name is None or type(name) in (str, int) else _plain_name(name) for name in names]

    def _open_named(self, X: Any) -> tuple[list, int, Callable[[int], Cells]] | None:
        if isinstance(X, np.ndarray) and X.dtype.names and X.ndim == 1:
            X = {name: X[name] for name in X.dtype.names}
        if isinstance(X, Mapping):
            arrays = [_array(column) for column in X.values()]
            for name, array in zip(X, arrays, strict=True):
                if array.ndim != 1 or array.shape != arrays[0].shape:
                    raise ValueError(f"Column {name!r} must have one value for each row, but has shape {array.shape}.")
            return list(X), len(arrays[0]) if arrays else 0, lambda index: from_array(arrays[index])
        if isinstance(X, np.ndarray | list | tuple | jax.Array) or hasattr(type(X), "tocsr"):
            return None
        from jaxboost.data.frames import open_frame

        return open_frame(X)

    def _open_matrix(self, X: Any) -> tuple[list, int, Callable[[int], Cells]]:
        if hasattr(type(X), "binned"):
            raise TypeError("X is a Dataset, which is for training alone. Pass the table that it was made from.")
        is_sparse = hasattr(type(X), "tocsr")
        X = X if is_sparse else as_jax(X) if on_device(X) else _array(X)
        require_shape(X.shape)
        if is_sparse:
            from scipy import sparse

            X = sparse.csr_array(X)
            X.check_format()  # SciPy's loops trust the indices
        if is_numeric(X.dtype) and not isinstance(X, np.ma.MaskedArray):
            self._matrix = X

        def column(index: int) -> Cells:
            return from_array(X[:, [index]].toarray()[:, 0] if is_sparse else np.asanyarray(X[:, index]))

        return [None] * X.shape[1], X.shape[0], column

    def learn(self, categorical: Any, live: Any) -> tuple[Any, Schema]:
        """The columns that the `live` rows show, and the `Table` (or device matrix) of all rows."""
        self._require_once(self.names)
        categories, matrix = declared(categorical, self.names), self._matrix
        columns, encoded = [_PLAIN] * len(self.names), {}
        if isinstance(matrix, jax.core.Tracer):
            if categories:
                raise TypeError("A traced X cannot show its categories. Bin an untraced one, and pass that as like=.")
            return read_device(matrix, tuple(columns)), tuple(columns)
        if len(columns) == 1 and not categories and {";", "\t"} & set(self._label(0)):
            raise ValueError(f"X has the one column {self.names[0]!r}. Read its file with the right separator.")
        look_at_all = matrix is None or is_large(matrix.data if hasattr(matrix, "tocsr") else matrix)
        for index in range(len(columns)) if look_at_all else sorted(categories):
            name, label = self.names[index], self._label(index)
            cells = self._cells(index)
            columns[index] = column = learn_column(cells, name, label, declared=index in categories, live=live)
            if not isinstance(matrix, jax.Array) and (matrix is None or column != _PLAIN):
                encoded[index] = encode(cells, column, label)
        schema = tuple(columns)
        return read_device(matrix, schema) if isinstance(matrix, jax.Array) else self._table(encoded), schema

    def read(self, columns: Schema) -> Any:
        """The `Table` (or device matrix) of the given training columns."""
        if isinstance(self._matrix, jax.Array):
            return read_device(self._matrix, columns)
        indices, encoded = self._match(columns), {}
        for feature in range(len(columns)) if self._matrix is None else _recoded(columns):
            column, index = columns[feature], indices[feature]
            label = self._label(index) if column.name is None else str(column.name)
            encoded[feature] = encode(self._cells(index), column, label)
        return self._table(encoded)

    def _match(self, columns: Schema) -> list[int]:
        if columns[0].name is None or self.names[:1] == [None]:
            require_shape((self.n_rows, len(self.names)), len(columns))
            return list(range(len(columns)))
        # Names are compared as text, since polars and Arrow turn pandas' whole numbers into that.
        wanted = [str(column.name) for column in columns]
        index = {str(name): index for index, name in enumerate(self.names)}
        if missing := [column.name for column, name in zip(columns, wanted, strict=True) if name not in index]:
            raise ValueError(f"X is missing the training columns {listed(missing)}. It has {listed(self.names)}.")
        if len(index) < len(self.names):
            self._require_once(wanted)
        return [index[name] for name in wanted]

    def _require_once(self, names: list) -> None:
        counts = collections.Counter(str(name) for name in self.names if name is not None)
        for name in names if counts else ():
            if counts[str(name)] > 1:
                raise ValueError(f"X has duplicate columns named {name!r}. Rename or drop all but one.")

    def _label(self, index: int) -> str:
        return f"x{index}" if self.names[index] is None else str(self.names[index])

    def _cells(self, index: int) -> Cells:
        try:
            return self._column(index)
        except TypeError as error:
            raise TypeError(
                f"Column {self._label(index)!r} cannot be read ({error}). "
                "Each value in the argument must be a string, a real number, a date or a duration."
            ) from error

    def _table(self, encoded: dict[int, np.ndarray]) -> Table:
        matrix = self._matrix
        if matrix is None:
            return Columns(list(encoded.values()))
        if not isinstance(matrix, np.ndarray):
            return Sparse(matrix, encoded)
        if not encoded:
            return Dense(matrix)
        return Columns([encoded.get(feature, column) for feature, column in enumerate(matrix.T)])


def _plain_name(name: Any) -> str | int:
    return int(name) if isinstance(name, numbers.Integral) else str(name)


def _array(values: Any) -> np.ndarray:
    """`np.asarray`, which keeps a mask, and does not turn the numbers in a list into text or round them."""
    if isinstance(values, np.ndarray):
        return values if np.ma.is_masked(values) else np.asarray(values)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError("Every row of X must have the same number of values.") from error
    is_rounded = array.dtype.kind == "f" and isinstance(values, list | tuple) and (abs(array) >= 2.0**53).any()
    return np.array(values, object) if array.dtype.kind in "SU" or is_rounded else array

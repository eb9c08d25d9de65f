"""Reading a user's table: learning its columns in training, and matching them afterwards."""

import collections
import copy
import functools
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeAlias

import jax
import numpy as np

from jaxboost.data.alignment import require_aligned
from jaxboost.data.arrays import Array, ColumnLike, TableLike, imported, is_tracer
from jaxboost.data.cells import Cells, OpenTable, from_array, from_levels, is_numeric
from jaxboost.data.columns import EXACT, encode, extend_column, is_large, learn_column
from jaxboost.data.device import on_device, read_device
from jaxboost.data.schema import Column, Schema, Summarized, listed, position
from jaxboost.data.table import Columns, Dense, Sparse, Table, require_shape

__all__ = ["Source", "Table", "declared", "on_device", "read", "read_device"]

Selection: TypeAlias = str | int | Iterable[Hashable] | None  # of columns: names, positions or a boolean mask
_PLAIN = Column()


def read(X: TableLike, columns: Schema, live: Array | None = None) -> Table:
    """A host table as the trees trained on `columns` see it: matched by name, or by position if a side has none.

    A `Table` has been read already. Only `live` rows are checked for unseen categories; None is all rows.
    """
    is_matrix = type(X) is np.ndarray and X.shape[1:] == (len(columns),) and X.dtype.kind in "biuf"
    if is_matrix and not _recoded(columns):
        return Dense(X)
    if isinstance(X, Table):
        return X
    X = imported(X)
    if isinstance(X, jax.Array):
        X = np.asarray(X)
    return Source.of(X).read_host(columns, live)


def _recoded(columns: Schema) -> list[int]:
    return (columns if isinstance(columns, Summarized) else Summarized(columns)).recoded


def declared(categorical: Selection, names: list) -> set[int]:
    """The positions of the columns that `categorical` gives by name, by position or as a mask."""
    if categorical is None:
        return set()
    features = [categorical] if isinstance(categorical, str | int | np.integer) else list(categorical)
    is_mask = bool(features) and all(isinstance(feature, bool | np.bool_) for feature in features)
    if not is_mask:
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

    def __init__(self, X: TableLike) -> None:
        X = imported(X)
        self._matrix: TableLike = None  # X, if it is one block of numbers: dense, sparse or on a device
        opened = _open_named(X)
        if opened is None:
            X = _as_matrix(X)
            opened = OpenTable([None] * X.shape[1], X.shape[0], lambda index: _matrix_cells(X, index))
            if is_numeric(X.dtype) and not isinstance(X, np.ma.MaskedArray):
                self._matrix = X
        self.names = [name if name is None or type(name) in (str, int) else _plain_name(name) for name in opened.names]
        self.n_rows = opened.n_rows
        self._read_cells = opened.cells

    @classmethod
    def of(cls, X: TableLike) -> "Source":
        return X if isinstance(X, cls) else cls(X)

    def select(self, indices: list[int]) -> TableLike:
        """A table of the columns at these positions."""
        if self._matrix is not None:
            return self._matrix[:, indices]
        selected = copy.copy(self)
        selected.names = [self.names[index] for index in indices]
        selected._read_cells = lambda index: self._read_cells(indices[index])
        return selected

    def numbers(self, index: int) -> np.ndarray:
        """(rows,) the values of a column that must hold numbers, with NaN for a null."""
        cells = self._cells(index)
        if cells.has_levels:
            cells = from_levels(cells.values, list(cells.levels))
        if cells.kind != "number" and cells.present().any():
            raise TypeError(f"Column {self._label(index)!r} is an offset or an extra column, so it must hold numbers.")
        return encode(cells, _PLAIN, self._label(index))

    def find(self, name: str | int) -> int | None:
        """The position of the column of this name, if there is one."""
        self._require_once([name])
        names = [str(own) for own in self.names]
        return names.index(str(name)) if str(name) in names else None

    def learn(self, categorical: Selection, live: Array | None) -> tuple[Table | jax.Array, Schema]:
        """The `Table` (or device matrix) of all rows, and the columns that the `live` rows show."""
        self._require_once(self.names)
        categories = declared(categorical, self.names)
        matrix = self._matrix
        columns = [_PLAIN] * len(self.names)
        if is_tracer(matrix):
            if categories:
                raise TypeError("A traced X cannot show its categories. Bin an untraced one, and pass that as like=.")
            return read_device(matrix, tuple(columns)), tuple(columns)
        if len(columns) == 1 and not categories and {";", "\t"} & set(self._label(0)):
            raise ValueError(f"X has the one column {self.names[0]!r}. Read its file with the right separator.")

        is_on_device = isinstance(matrix, jax.Array)
        looks_at_all = matrix is None or is_large(matrix.data if is_sparse_matrix(matrix) else matrix)
        encoded = {}
        for index in range(len(columns)) if looks_at_all else sorted(categories):
            label = self._label(index)
            cells = self._cells(index)
            columns[index] = learn_column(cells, self.names[index], label, declared=index in categories, live=live)
            if not is_on_device and (matrix is None or columns[index] != _PLAIN):
                encoded[index] = encode(cells, columns[index], label, live)
        schema = tuple(columns)
        return read_device(matrix, schema) if is_on_device else self._table(encoded), schema

    def extend(self, columns: Schema, live: Array | None) -> Schema:
        """Training columns, with the categories that are new in the `live` rows. Traced rows show none."""
        if is_tracer(self._matrix):
            return columns
        extended = list(columns)
        for feature, index in enumerate(self._match(columns)):
            column = columns[feature]
            if column.is_categorical:
                extended[feature] = extend_column(self._cells(index), column, self._label(index, column), live)
        return tuple(extended)

    def read(self, columns: Schema, live: Array | None = None) -> Table | jax.Array:
        """The `Table` (or device matrix) of the given training columns."""
        if isinstance(self._matrix, jax.Array):
            return read_device(self._matrix, columns)
        return self.read_host(columns, live)

    def read_host(self, columns: Schema, live: Array | None = None) -> Table:
        indices = self._match(columns)
        encoded = {}
        for feature in range(len(columns)) if self._matrix is None else _recoded(columns):
            column = columns[feature]
            index = indices[feature]
            encoded[feature] = encode(self._cells(index), column, self._label(index, column), live)
        return self._table(encoded)

    def _match(self, columns: Schema) -> list[int]:
        """The position in this table of each training column."""
        if columns[0].name is None or self.names[:1] == [None]:
            require_shape((self.n_rows, len(self.names)), len(columns))
            return list(range(len(columns)))
        # Names are compared as text, since polars and Arrow turn pandas' whole numbers into that.
        wanted = [str(column.name) for column in columns]
        index_of = {str(name): index for index, name in enumerate(self.names)}
        missing = [column.name for column, name in zip(columns, wanted, strict=True) if name not in index_of]
        if missing:
            raise ValueError(f"X is missing the training columns {listed(missing)}. It has {listed(self.names)}.")
        if len(index_of) < len(self.names):
            self._require_once(wanted)
        return [index_of[name] for name in wanted]

    def _require_once(self, names: list) -> None:
        counts = collections.Counter(str(name) for name in self.names if name is not None)
        if not counts:
            return
        for name in names:
            if counts[str(name)] > 1:
                raise ValueError(f"X has duplicate columns named {name!r}. Rename or drop all but one.")

    def _label(self, index: int, column: Column = _PLAIN) -> str:
        name = self.names[index] if column.name is None else column.name
        return f"x{index}" if name is None else str(name)

    def _cells(self, index: int) -> Cells:
        try:
            return self._read_cells(index)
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


def _open_named(X: TableLike) -> OpenTable | None:
    """None unless X is a frame, a dict of columns or a structured array."""
    if isinstance(X, np.ndarray) and X.dtype.names and X.ndim == 1:
        return _open_dict({name: X[name] for name in X.dtype.names})
    if isinstance(X, np.ndarray | list | tuple | jax.Array) or is_sparse_matrix(X):  # one of SciPy's formats is a dict
        return None
    if isinstance(X, Mapping):
        return _open_dict(X)
    from jaxboost.data.frames import open_frame  # narwhals is slow to import

    return open_frame(X)


def _open_dict(X: Mapping[Hashable, ColumnLike]) -> OpenTable:
    readers: list[Callable[[], Cells]] = []
    n_rows = 0
    has_series = False
    for name, column in X.items():
        reader = _series_reader(column)
        if reader is None:
            array = _array(column)
            reader = functools.partial(from_array, array)
            shape = array.shape
        else:
            has_series = True
            shape = (len(column),)
        if len(shape) != 1 or (readers and shape[0] != n_rows):
            raise ValueError(f"Column {name!r} must have one value for each row, but has shape {shape}.")
        n_rows = shape[0]
        readers.append(reader)
    if has_series:
        require_aligned(X=X)
    return OpenTable(list(X), n_rows, lambda index: readers[index]())


def _series_reader(column: ColumnLike) -> Callable[[], Cells] | None:
    if isinstance(column, (np.ndarray, list, tuple)):
        return None
    from jaxboost.data.frames import open_series

    return open_series(column)


def _as_matrix(X: TableLike) -> TableLike:
    """A NumPy array, a JAX array or a SciPy CSR array, with two axes."""
    if hasattr(type(X), "binned"):
        raise TypeError("X is a Dataset, which is for training alone. Pass the table that it was made from.")
    if not is_sparse_matrix(X) and not isinstance(X, jax.Array):
        X = _array(X)
    require_shape(X.shape)
    if is_sparse_matrix(X):
        from scipy import sparse

        X = sparse.csr_array(X)
        X.check_format()  # SciPy's loops trust the indices
    return X


def _matrix_cells(X: TableLike, index: int) -> Cells:
    if is_sparse_matrix(X):
        return from_array(X[:, [index]].toarray()[:, 0])
    return from_array(np.asanyarray(X[:, index]))


def is_sparse_matrix(X: TableLike) -> bool:
    return hasattr(type(X), "tocsr")


def _plain_name(name: Hashable) -> str | int:
    return int(name) if isinstance(name, numbers.Integral) else str(name)


def _array(values: ColumnLike) -> np.ndarray:
    """`np.asarray`, which keeps a mask, and does not turn the numbers in a list into text or round them."""
    if isinstance(values, np.ndarray):
        return values if np.ma.is_masked(values) else np.asarray(values)
    is_list = isinstance(values, list | tuple)
    if is_list and values and isinstance(values[0], np.ma.MaskedArray):
        return np.ma.array(values)
    try:
        array = np.asarray(values if is_list else imported(values))
    except ValueError as error:
        raise ValueError("Every row of X must have the same number of values.") from error
    is_rounded = is_list and array.dtype.kind == "f" and (abs(array) >= float(EXACT)).any()
    return np.array(values, object) if array.dtype.kind in "SU" or is_rounded else array

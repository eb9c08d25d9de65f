"""A table as trees see it: floats, with categories as their position and NaN for what is missing."""

import abc
import functools
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from jaxboost.config import MAX_FEATURES
from jaxboost.data.arrays import TableLike

SparseRows: TypeAlias = TableLike  # a SciPy array of floats, sorted and without duplicates or stored zeros

_BLOCK_VALUES = 2**20  # that are searched for those that are not 0 at a time
_SAMPLE_BLOCKS = 16  # of rows, evenly spread, in which those are counted
_SAMPLE_BLOCK_ROWS = 16
_STRIDE = 4096  # rows that are transposed at a time, while they are in the cache
_SINGLE = np.dtype(np.float32)
_DOUBLE = np.dtype(np.float64)


def precision(dtype: np.dtype) -> np.dtype:
    """float32 if that holds every value of `dtype`, else float64."""
    most_bytes = 4 if dtype.kind == "f" else 2
    return _SINGLE if dtype.itemsize <= most_bytes else _DOUBLE


def _common_precision(arrays: list) -> np.dtype:
    return _DOUBLE if _DOUBLE in map(precision, {array.dtype for array in arrays}) else _SINGLE


def require_shape(shape: tuple[int, ...], features: int | None = None) -> None:
    """Refuse what is no matrix, or has another number of features than in training."""
    if len(shape) != 2:
        raise ValueError(
            f"X must be a 2D table of rows and features, but has shape {shape}. "
            "Reshape your data: X.reshape(-1, 1) is one feature, and X.reshape(1, -1) is one row."
        )
    if features is not None and shape[1] != features:
        raise ValueError(f"X has {shape[1]} features, but training had {features}.")
    if shape[1] > MAX_FEATURES:
        raise ValueError(f"X has {shape[1]} features, but must have from 1 to {MAX_FEATURES}.")


class Stream(abc.ABC):
    """A table that can be read from its first row to its last, any number of times.

    Attributes:
        is_sparse: Whether it was given as a sparse matrix.
    """

    n_rows: int
    is_sparse = False

    @abc.abstractmethod
    def parts(self) -> Iterator[tuple[range, "Table"]]:
        """Consecutive ranges of rows, and their values."""

    @abc.abstractmethod
    def nonzero_share(self) -> float:
        """About what share of the values is not 0."""

    def nonzeros(self) -> Iterator[tuple[slice, SparseRows]]:
        """Consecutive blocks of rows, as CSR arrays."""
        for rows, part in self.parts():
            step = max(1, _BLOCK_VALUES // part.row_values())
            for start in range(0, len(rows), step):
                stop = min(len(rows), start + step)
                yield slice(rows.start + start, rows.start + stop), part.sparse_rows(start, stop)


class Table(Stream):
    """Converts only the part that is asked for. Any number of threads may read it."""

    dtype: np.dtype

    def parts(self) -> Iterator[tuple[range, "Table"]]:
        yield range(self.n_rows), self

    def nonzero_share(self) -> float:
        starts = [self.n_rows * block // _SAMPLE_BLOCKS for block in range(_SAMPLE_BLOCKS)]
        return float(np.mean([np.mean(self.rows(start, start + _SAMPLE_BLOCK_ROWS) != 0) for start in starts]))

    def row_values(self) -> int:
        """About how many values a row holds in memory."""
        return self.rows(0, 1).size

    def sparse_rows(self, start: int, stop: int) -> SparseRows:
        """`rows`, as a CSR array. SciPy's own conversion takes several times as long."""
        from scipy import sparse

        block = self.rows(start, stop)
        row, feature = np.divmod(np.flatnonzero(block != 0), block.shape[1])
        row_starts = np.searchsorted(row, np.arange(len(block) + 1))
        return sparse.csr_array((block[row, feature], feature, row_starts), block.shape)

    def block(self, start: int, stop: int) -> np.ndarray:
        """(rows, features) of `dtype`, C-contiguous. It may be a view of the user's array."""
        return np.ascontiguousarray(self.rows(start, stop))

    @abc.abstractmethod
    def rows(self, start: int, stop: int) -> np.ndarray:
        """`block`, in whichever memory order is cheapest."""

    @abc.abstractmethod
    def take(self, rows: np.ndarray | None, features: np.ndarray) -> np.ndarray:
        """(features, rows), a copy of ascending features, in a precision that suits all. None is all rows."""

    def precision(self, feature: int) -> np.dtype:
        """The float type that is enough for one feature."""
        return self.dtype


class Dense(Table):
    """A NumPy matrix of numbers."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix
        self.n_rows = len(matrix)
        self.dtype = precision(matrix.dtype)

    def rows(self, start: int, stop: int) -> np.ndarray:
        block = self.matrix[start:stop].astype(self.dtype, copy=False)
        return block if block.flags.aligned else block.copy()

    def take(self, rows: np.ndarray | None, features: np.ndarray) -> np.ndarray:
        taken = np.empty((len(features), self.n_rows if rows is None else len(rows)), self.dtype)
        is_range = features[-1] - features[0] < len(features)
        for start in range(0, taken.shape[1], _STRIDE):
            part = slice(start, start + _STRIDE)
            if is_range:  # slices are much faster than indices
                block = self.matrix[part if rows is None else rows[part], features[0] : features[-1] + 1]
            else:
                block = self.matrix[part if rows is None else rows[part, None], features]
            taken[:, part] = block.T
        return taken


class Columns(Table):
    """One (rows,) array of numbers for each feature."""

    def __init__(self, columns: list[np.ndarray]) -> None:
        self.columns = columns
        self.n_rows = len(columns[0])
        self.dtype = _common_precision(columns)

    def rows(self, start: int, stop: int) -> np.ndarray:
        return np.array([column[start:stop] for column in self.columns], self.dtype).T

    def take(self, rows: np.ndarray | None, features: np.ndarray) -> np.ndarray:
        columns = [self.columns[feature] if rows is None else self.columns[feature][rows] for feature in features]
        return np.array(columns, _common_precision(columns))

    def precision(self, feature: int) -> np.dtype:
        return precision(self.columns[feature].dtype)


class Sparse(Table):
    """A SciPy CSR array, and the dense columns that replace some of its own."""

    is_sparse = True

    def __init__(self, matrix: TableLike, replaced: dict[int, np.ndarray]) -> None:
        self.matrix = matrix
        self.replaced = replaced
        self.n_rows = matrix.shape[0]
        self.dtype = _common_precision([matrix, *replaced.values()])

    @functools.cached_property
    def _by_column(self) -> TableLike:
        return self.matrix.tocsc()

    def nonzero_share(self) -> float:
        return (self.matrix.nnz / self.n_rows + len(self.replaced)) / self.matrix.shape[1]

    def row_values(self) -> int:
        return self.matrix.nnz // self.n_rows + len(self.replaced) + 1

    def sparse_rows(self, start: int, stop: int) -> SparseRows:
        from scipy import sparse

        block = self.matrix[start:stop].astype(self.dtype)
        if self.replaced:
            features = np.array(list(self.replaced))
            block.data[np.isin(block.indices, features)] = 0
            values = np.array([column[start:stop] for column in self.replaced.values()], self.dtype)
            index, row = np.nonzero(values)
            block += sparse.csr_array((values[index, row], (row, features[index])), block.shape)
        block.sum_duplicates()
        block.eliminate_zeros()
        return block

    def rows(self, start: int, stop: int) -> np.ndarray:
        block = self.matrix[start:stop].astype(self.dtype).toarray()
        for feature, column in self.replaced.items():
            block[:, feature] = column[start:stop]
        return block

    def take(self, rows: np.ndarray | None, features: np.ndarray) -> np.ndarray:
        part = slice(None) if rows is None else rows
        taken = self._by_column[:, features][part].astype(self.dtype).toarray("F").T
        for index, feature in enumerate(features):
            if feature in self.replaced:
                taken[index] = self.replaced[feature][part]
        return taken

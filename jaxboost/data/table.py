"""A table as trees see it: floats, with categories as their position and NaN for what is missing."""

import abc
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


def precision(dtype: np.dtype) -> np.dtype:
    """float32 if that holds every value of `dtype`, else float64."""
    return _SINGLE if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else _DOUBLE


def require_shape(shape: tuple[int, ...], features: int | None = None) -> None:
    """Refuse what is no matrix, or has another number of features than in training."""
    if len(shape) != 2:
        raise ValueError(
            f"X must be a 2D table of rows and features, but has shape {shape}. "
            "Reshape your data: X.reshape(-1, 1) is one feature, and X.reshape(1, -1) is one row."
        )
    if features is not None and shape[1] != features:
        raise ValueError(f"X has {shape[1]} features, but training had {features}.")


class Table(abc.ABC):
    """Converts only the part that is asked for. Any number of threads may read it."""

    n_rows: int
    dtype: np.dtype

    def block(self, start: int, stop: int) -> np.ndarray:
        """(rows, features) of `dtype`, C-contiguous. It may be a view of the user's array."""
        return np.ascontiguousarray(self.rows(start, stop))

    @abc.abstractmethod
    def rows(self, start: int, stop: int) -> np.ndarray:
        """`block`, in whichever memory order is cheapest."""

    @abc.abstractmethod
    def take(self, rows: slice | np.ndarray, features: np.ndarray) -> Iterable[np.ndarray]:
        """Some rows of some features, one (rows,) array for each feature, in its own precision."""


class Dense(Table):
    """A NumPy matrix of numbers."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix, self.n_rows, self.dtype = matrix, len(matrix), precision(matrix.dtype)

    def rows(self, start: int, stop: int) -> np.ndarray:
        block = self.matrix[start:stop].astype(self.dtype, copy=False)
        return block if block.flags.aligned else block.copy()

    def take(self, rows: slice | np.ndarray, features: np.ndarray) -> Iterable[np.ndarray]:
        first, last = features[0], features[-1]
        if last - first >= 2 * len(features):
            return (self.matrix[rows, feature].astype(self.dtype) for feature in features)
        span = self.matrix[rows, first : last + 1]  # neighbours share cache lines, so read them together
        return (span[:, feature - first].astype(self.dtype) for feature in features)


class Columns(Table):
    """One (rows,) array of numbers for each feature."""

    def __init__(self, columns: list[np.ndarray]) -> None:
        self.columns, self.n_rows = columns, len(columns[0])
        self.dtype = _DOUBLE if any(precision(column.dtype) is _DOUBLE for column in columns) else _SINGLE

    def rows(self, start: int, stop: int) -> np.ndarray:
        return np.array([column[start:stop] for column in self.columns], self.dtype).T

    def take(self, rows: slice | np.ndarray, features: np.ndarray) -> Iterable[np.ndarray]:
        return (self.columns[f][rows].astype(precision(self.columns[f].dtype), copy=False) for f in features)


class Sparse(Table):
    """A SciPy CSR array, and the dense columns that replace some of its own."""

    def __init__(self, matrix: Any, replaced: dict[int, np.ndarray]) -> None:
        self.matrix, self.replaced, self.n_rows = matrix, replaced, matrix.shape[0]
        self.dtype = precision(matrix.dtype)

    @functools.cached_property
    def _by_column(self) -> Any:
        return self.matrix.tocsc()

    def rows(self, start: int, stop: int) -> np.ndarray:
        block = self.matrix[start:stop].astype(self.dtype).toarray()
        for feature, column in self.replaced.items():
            block[:, feature] = column[start:stop]
        return block

    def take(self, rows: slice | np.ndarray, features: np.ndarray) -> Iterable[np.ndarray]:
        dense = self._by_column[:, features][rows].astype(self.dtype).toarray("F").T
        return (self.replaced[f][rows] if f in self.replaced else own for f, own in zip(features, dense, strict=True))

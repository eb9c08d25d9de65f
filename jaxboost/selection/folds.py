"""Which rows each fold trains on, and which it holds out."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from jaxboost.data.dataset import Dataset
from jaxboost.data.derive import take
from jaxboost.data.row_order import group_of_rows
from jaxboost.data.shards import hosts_of


@runtime_checkable
class Splitter(Protocol):
    """One of scikit-learn's, such as `TimeSeriesSplit`."""

    def get_n_splits(self, *args: object) -> int: ...

    def split(self, *args: object) -> Iterable[tuple[ArrayLike, ArrayLike]]: ...


Folds: TypeAlias = int | Splitter | Iterable[tuple[ArrayLike, ArrayLike]]


class Fold(NamedTuple):
    """Indices of this process's rows."""

    train: np.ndarray
    held_out: np.ndarray

    def datasets(self, data: Dataset) -> tuple[Dataset, Dataset]:
        """The training rows keep their places, with the others at weight 0, so all folds share compiled stages."""
        held_out = take(data, self.held_out) if data.mesh is None else _weighted(data, self.held_out)
        return _weighted(data, self.train), held_out

    def held_out_scores(self, data: Dataset, scores: np.ndarray) -> np.ndarray:
        """Those of the held-out rows, from the scores of all rows of the second of `datasets`."""
        return scores if data.mesh is None else scores[self.held_out]


def _weighted(data: Dataset, rows: np.ndarray) -> Dataset:
    return dataclasses.replace(data, weight=weight_of(data) * np.bincount(rows, minlength=data.n_rows))


def weight_of(data: Dataset) -> np.ndarray:
    return np.ones(data.n_rows) if data.weight is None else np.asarray(data.weight)


def units_of(data: Dataset) -> np.ndarray:
    """(rows,) numbers from 0 of what must stay whole: groups, or else rows."""
    group = group_of_rows(data)
    return np.arange(data.n_rows) if group is None else np.unique(group, return_inverse=True)[1]


def live_units(data: Dataset) -> int:
    """The fewest rows or groups with weight that any process has."""
    units = np.count_nonzero(np.bincount(units_of(data), weight_of(data) > 0))
    return min(hosts_of(data.mesh).gather(int(units)))


def folds_of(data: Dataset, folds: Folds, seed: int) -> list[Fold]:
    """From a number of folds, a splitter, or pairs of row indices."""
    if isinstance(folds, int | np.integer):
        units = live_units(data)
        if not 2 <= folds <= units:
            what = "rows" if data.groups is None else "groups"
            raise ValueError(f"There must be from 2 folds to as many as the {units} {what} with weight, not {folds}.")
        return stratified(data, int(folds), seed)
    with hosts_of(data.mesh).together():
        if isinstance(folds, Splitter):
            folds = folds.split(np.zeros((data.n_rows, 1)), np.asarray(data.y), group_of_rows(data))
        if isinstance(folds, str | float) or not isinstance(folds, Iterable):
            raise TypeError(f"Folds are a number, a scikit-learn splitter or pairs of row indices, not {folds!r}.")
        given = [_checked(data, index, pair) for index, pair in enumerate(folds)]
        if not given:
            raise ValueError("There are no folds. A generator can be read only once: make a list of it.")
    hosts_of(data.mesh).require_same(**{"number of folds": len(given)})
    return given


def stratified(data: Dataset, count: int, seed: int) -> list[Fold]:
    """Rows, or whole groups, are sorted by their targets and dealt out in turn, so each fold gets its share of each."""
    unit = units_of(data)
    is_live = weight_of(data) > 0
    y = np.nan_to_num(np.asarray(data.y, float).reshape(data.n_rows, -1)[:, 0])
    live_rows = np.bincount(unit, is_live)
    mean_target = np.bincount(unit, np.where(is_live, y, 0)) / np.maximum(live_rows, 1)
    rng = np.random.default_rng(seed)
    order = rng.permutation(np.flatnonzero(live_rows))
    order = order[np.argsort(mean_target[order], kind="stable")]
    turn = np.arange(len(order)) % count
    if len(np.unique(mean_target[order])) > len(order) / count:  # few ties, so the order has left little to chance
        turn = rng.permuted(np.resize(np.arange(count), (-(-len(order) // count), count)), axis=1).ravel()[: len(order)]
    fold_of_unit = np.arange(len(live_rows)) % count  # those without weight may go anywhere
    fold_of_unit[order] = turn
    fold = fold_of_unit[unit]
    return [Fold(np.flatnonzero(fold != index), np.flatnonzero(fold == index)) for index in range(count)]


def _checked(data: Dataset, index: int, pair: tuple[ArrayLike, ArrayLike]) -> Fold:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"Fold {index} must be a pair: the indices of its training rows, and of its held-out rows.")
    parts = []
    for name, rows in zip(("training", "held-out"), map(np.asarray, pair), strict=True):
        if rows.dtype == bool and rows.shape == (data.n_rows,):
            rows = np.flatnonzero(rows)
        is_indices = rows.ndim == 1 and len(rows) and rows.dtype.kind in "iu"
        if not is_indices or rows.min() < 0 or rows.max() >= data.n_rows:
            raise ValueError(f"The {name} rows of fold {index} must be some indices from 0 to {data.n_rows - 1}.")
        if data.mesh is None and not weight_of(data)[rows].any():
            raise ValueError(f"The {name} rows of fold {index} all have a weight of 0.")
        parts.append(rows.astype(np.intp))
    fold = Fold(*parts)
    if len(shared := np.intersect1d(fold.train, fold.held_out)):
        raise ValueError(f"Fold {index} both trains on row {shared[0]} and holds it out.")
    return fold

"""The rows that an automatic fit trains on and scores, while it chooses its settings."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxboost.data.dataset import Dataset
from jaxboost.data.shards import hosts_of
from jaxboost.losses.loss import Loss
from jaxboost.selection.folds import Fold, Folds, folds_of, live_units, stratified, weight_of

_FOLDS = 5


class Split(NamedTuple):
    """Rows to train on and rows to score, and the share of all training rows that the first are."""

    datasets: Callable[[], tuple[Dataset, Dataset]]
    held_out_rows: int
    share: float


def splits_of(loss: Loss, data: Dataset, valid: Dataset | None, cv: Folds | None, seed: int) -> list[Split]:
    """Those that train on the most rows come first. A table of very few rows has none."""
    if valid is not None:
        return [Split(lambda: (data, valid), live_rows(valid), 1.0)]
    if cv is not None:
        folds = folds_of(data, cv, seed)
    else:
        folds = stratified(data, _FOLDS, seed) if live_units(data) >= _FOLDS else []
    hosts = hosts_of(data.mesh)
    is_live = weight_of(data) > 0
    is_alone = _alone_in_class(loss, data) if cv is None and hosts.count == 1 else np.zeros(data.n_rows, bool)
    splits = []
    for fold in folds:
        kept = is_alone[fold.held_out]
        fold = Fold(np.concatenate([fold.train, fold.held_out[kept]]), fold.held_out[~kept])
        trained, held_out = (sum(hosts.gather(int(is_live[rows].sum()))) for rows in fold)
        if held_out:
            splits.append(Split(functools.partial(fold.datasets, data), held_out, trained / live_rows(data)))
    return sorted(splits, key=lambda split: -round(split.share, 2))


def _alone_in_class(loss: Loss, data: Dataset) -> np.ndarray:
    """(rows,) whether a row is the only one of its class. Held out, it could not be learned, so it always trains."""
    is_alone = np.zeros(data.n_rows, bool)
    if data.y.ndim == 1 and data.groups is None:
        live = np.flatnonzero(weight_of(data) > 0)
        _, first, count = np.unique(np.asarray(data.y)[live], return_index=True, return_counts=True)
        if len(count) <= max(2, loss.n_outputs or 1):
            is_alone[live[first[count == 1]]] = True
    return is_alone


def enough(splits: list[Split], rows: int) -> int:
    """How many of the splits it takes to hold out so many rows."""
    return int(np.searchsorted(np.cumsum([split.held_out_rows for split in splits]), rows)) + 1


def live_rows(data: Dataset) -> int:
    return sum(hosts_of(data.mesh).gather(int(np.count_nonzero(weight_of(data)))))

"""Ordered target statistics and counts of categories (Prokhorenkova et al., 2018), for any loss.

A category's statistic is the Newton step `−Σg / (Σh + prior)` of its rows at the start of the fit. Rows are put in a
random order, and a training row's statistic sums only the rows before it, so no row sees its own target. Trees get the
statistics as further numeric features. A threshold on one is a set of categories, so a model keeps only the user's
columns.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxboost.data.dataset import Dataset
from jaxboost.data.derive import codes_of, with_codes
from jaxboost.data.row_order import group_of_rows
from jaxboost.data.schema import Schema
from jaxboost.kernels.layout import WORD_BITS
from jaxboost.model.arrays import Level, pack_sets
from jaxboost.model.tree import Tree

_FEWEST_CATEGORIES = 30  # fewer are placed well enough by each node, and their statistics would only add noise
_MOST_OUTPUTS = 16
_PRIOR_ROWS = 1.0
_BINS = 127
_ROWS_FOR_EDGES = 2**15


def features_with_statistics(columns: Schema) -> list[int]:
    return [feature for feature, column in enumerate(columns) if len(column.categories) >= _FEWEST_CATEGORIES]


class _Statistic(NamedTuple):
    """One further feature.

    Attributes:
        source: The categorical feature that it describes.
        of_row: (rows,) the training rows' bins, from 1.
        of_code: (categories + 1,) the bin of each of the source's codes, from all training rows. Code 0 is missing.
    """

    source: int
    of_row: np.ndarray
    of_code: np.ndarray


@dataclasses.dataclass(frozen=True)
class TargetStatistics:
    """The further features of one fit. `columns` are the user's."""

    columns: Schema
    statistics: list[_Statistic]

    @classmethod
    def of(cls, data: Dataset, g: np.ndarray, h: np.ndarray, seed: int) -> "TargetStatistics":
        """From the rows' weighted (rows, outputs) derivatives."""
        weight = np.ones(data.n_rows) if data.weight is None else np.asarray(data.weight, float)
        is_live = weight > 0
        g, h = _informative(g, h, weight)
        prior = _PRIOR_ROWS * h[is_live].mean(0)
        turn = _turns(data, seed)
        order = np.argsort(turn, kind="stable")
        sample = order[is_live[order]][:_ROWS_FOR_EDGES]
        statistics = []
        for source in features_with_statistics(data.columns):
            code = codes_of(data, source)
            codes = len(data.columns[source].categories) + 1
            earlier = _EarlierRows.of(code, turn, order)
            # Both count the other rows of the category: a new row has one more of those than a training row.
            count = np.bincount(code, is_live, codes)
            statistics.append(_binned(source, count[code] - 1, count, sample))
            for output in range(g.shape[1]):
                of_row = -earlier.sum(g[:, output]) / (earlier.sum(h[:, output]) + prior[output])
                G = np.bincount(code, g[:, output], codes)
                H = np.bincount(code, h[:, output], codes)
                statistics.append(_binned(source, of_row, -G / (H + prior[output]), sample))
        return cls(data.columns, statistics)

    @property
    def sources(self) -> np.ndarray:
        """For each of the user's features and the further ones, the user's feature that it comes from."""
        return np.array([*range(len(self.columns)), *(statistic.source for statistic in self.statistics)])

    def for_training(self, data: Dataset) -> Dataset:
        return self._added(data, [statistic.of_row for statistic in self.statistics])

    def for_prediction(self, data: Dataset) -> Dataset:
        return self._added(data, [statistic.of_code[codes_of(data, statistic.source)] for statistic in self.statistics])

    def _added(self, data: Dataset, codes: list[np.ndarray]) -> Dataset:
        return with_codes(data, np.stack(codes), [_BINS] * len(codes))

    def as_sets(self, trees: Tree) -> Tree:
        """The trees on the user's columns, with a set of categories for each threshold on a statistic."""
        return Tree(tuple(map(self._level_as_sets, trees.levels)), trees.values, trees.cover, self.columns)

    def _level_as_sets(self, level: Level) -> Level:
        categories = np.array(level.categories)
        missing_left = np.array(level.missing_left)
        further = level.feature - len(self.columns)
        threshold = level.threshold
        for index in np.unique(further[further >= 0]):
            uses_it = further == index
            distinct, which = np.unique(threshold[uses_it], return_inverse=True)
            goes_left = self.statistics[index].of_code[None] <= distinct[:, None]
            spare_bits = WORD_BITS * categories.shape[-1] - (goes_left.shape[1] - 1)
            categories[uses_it] = pack_sets(np.pad(goes_left[:, 1:], ((0, 0), (0, spare_bits))))[which]
            missing_left[uses_it] = goes_left[which, 0]
        return dataclasses.replace(
            level,
            feature=np.where(further >= 0, self.sources[level.feature], level.feature).astype(np.int32),
            threshold_words=np.where(further[..., None] >= 0, 0, level.threshold_words),
            categories=categories,
            missing_left=missing_left,
        )


class _EarlierRows(NamedTuple):
    """Sums over the rows of the same category whose turn came before a row's own.

    Attributes:
        order: The rows by category, and within it by turn.
        start, stop: For each row, the range of `order` that it sums.
    """

    order: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    @classmethod
    def of(cls, code: np.ndarray, turn: np.ndarray, by_turn: np.ndarray) -> "_EarlierRows":
        order = by_turn[np.argsort(code[by_turn], kind="stable")]
        count = np.bincount(code)
        key = code[order].astype(np.int64) * (turn.max() + 1) + turn[order]
        stop = np.empty(len(code), int)
        stop[order] = np.searchsorted(key, key)
        return cls(order, (np.cumsum(count) - count)[code], stop)

    def sum(self, values: np.ndarray) -> np.ndarray:
        running = np.cumulative_sum(values[self.order], include_initial=True)
        return running[self.stop] - running[self.start]


def _turns(data: Dataset, seed: int) -> np.ndarray:
    """(rows,) a random order. The rows of a group share a turn, since one's gradient may tell another's target."""
    group = group_of_rows(data)
    unit = np.arange(data.n_rows) if group is None else group
    return np.random.default_rng(seed).permutation(unit.max() + 1)[unit]


def _informative(g: np.ndarray, h: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Finite float64 derivatives of the outputs with the most gradient. Weights stand in for a lack of curvature."""
    g = np.where(np.isfinite(g), g, 0).astype(float)
    outputs = np.sort(np.argsort(-abs(g).sum(0), kind="stable")[:_MOST_OUTPUTS])
    h = h[:, outputs].astype(float)
    is_curved = ((np.isfinite(h) & (h > 0)) | (weight == 0)[:, None]).all(0)
    return g[:, outputs], np.where(is_curved & (weight > 0)[:, None], h, weight[:, None])


def _binned(source: int, of_row: np.ndarray, of_code: np.ndarray, sample: np.ndarray) -> _Statistic:
    """With edges halfway between quantiles of the rows in `sample`."""
    quantiles = np.unique(np.quantile(of_row[sample], np.linspace(0, 1, _BINS), method="nearest"))
    edges = (quantiles[1:] + quantiles[:-1]) / 2
    bins_of_rows = np.searchsorted(edges, of_row) + 1
    bins_of_codes = np.searchsorted(edges, of_code) + 1
    return _Statistic(source, bins_of_rows.astype(np.uint8), bins_of_codes.astype(np.uint8))

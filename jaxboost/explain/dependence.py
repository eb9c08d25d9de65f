"""Partial dependence: the mean prediction over some rows, as one or two features are set to each of their values."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np

from jaxboost.data import records
from jaxboost.data.alignment import require_aligned
from jaxboost.data.arrays import ColumnLike, TableLike
from jaxboost.data.rows import checked_weight
from jaxboost.data.schema import Column, labels
from jaxboost.model.model import Model

_BACKGROUND_ROWS = 500
_GRID_POINTS = {1: 64, 2: 24}  # of each feature, for one feature and for two
_MOST_CATEGORIES = 20
_TAIL = 0.01  # the share of rows at each end that may be outliers
_FENCE = 2  # how far beyond the other rows an outlier lies, in lengths of their range


class Dependence(NamedTuple):
    """The ascending values of each feature, as trees see them; and the (*values, outputs) mean at each combination."""

    grids: list[np.ndarray]
    means: np.ndarray


def dependence(model: Model, X: TableLike, features: list[int], weight: ColumnLike, *, raw: bool) -> Dependence:
    """For a model without ordered columns."""
    require_aligned(X=X, weight=weight)
    table = records.read(X, model.columns)
    weight = np.ones(table.n_rows) if weight is None else np.asarray(checked_weight(weight, table.n_rows), float)
    grids = []
    for feature in features:
        values = table.take(None, np.array([feature]))[0].astype(np.float64)
        counts = np.isfinite(values) & (weight > 0)
        if not counts.any():
            name = labels(model.columns)[feature]
            raise ValueError(f"Column {name!r} has no known, finite value in X. Pass rows that do.")
        grids.append(_grid(values[counts], weight[counts], model.columns[feature], _GRID_POINTS[len(features)]))

    chosen, shares = _background(weight)
    rows = table.take(chosen, np.arange(len(model.columns))).T.astype(np.float64, order="C")
    model = _on_numbers(model)
    predict = model.predict_raw if raw else model.predict
    means = []
    for point in itertools.product(*grids):
        rows[:, features] = point
        means.append(shares @ predict(rows).reshape(len(rows), -1))
    return Dependence(grids, np.reshape(means, (*map(len, grids), -1)))


def _background(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ascending rows to average over, and the share of each. Of many rows, some are drawn by their weights."""
    chosen = np.flatnonzero(weight)
    if len(chosen) <= _BACKGROUND_ROWS:
        return chosen, weight[chosen] / weight.sum()
    drawn = np.random.default_rng(0).choice(len(weight), _BACKGROUND_ROWS, p=weight / weight.sum())
    chosen, times = np.unique(drawn, return_counts=True)
    return chosen, times / _BACKGROUND_ROWS


def _grid(values: np.ndarray, weight: np.ndarray, column: Column, most: int) -> np.ndarray:
    """The ascending values to set a feature to: its heaviest categories, its values, or quantiles of those."""
    if column.kind == "category":
        totals = np.bincount(values.astype(int), weight)
        heaviest = np.argsort(-totals, kind="stable")[: min(_MOST_CATEGORIES, np.count_nonzero(totals))]
        return np.sort(heaviest).astype(np.float64)
    is_kept = ~_is_far_above(values) & ~_is_far_above(-values)
    distinct = np.unique(values[is_kept])
    if len(distinct) <= most:
        return distinct
    levels = np.linspace(0, 1, most)
    return np.unique(np.quantile(values[is_kept], levels, method="inverted_cdf", weights=weight[is_kept]))


def _is_far_above(values: np.ndarray) -> np.ndarray:
    """Whether each value is one of the few highest, and would stretch an axis to several times its length."""
    top = np.sort(values)[max(0, len(values) - 1 - math.ceil(_TAIL * len(values)))]
    span = top - values.min()
    return (values > top + _FENCE * span) & (span > 0)


def _on_numbers(model: Model) -> Model:
    """The model, with columns that take rows as trees see them."""
    plain = tuple(
        Column(None, "category", tuple(range(len(column.categories)))) if column.kind == "category" else Column()
        for column in model.columns
    )
    return dataclasses.replace(model, trees=dataclasses.replace(model.trees, columns=plain))

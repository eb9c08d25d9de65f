"""The columns and bin edges of a table whose rows lie in several processes, which share summaries but no rows."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxboost.config import MAX_BINS
from jaxboost.data.columns import with_categories
from jaxboost.data.edges import choose, edges_of, tally
from jaxboost.data.float32 import snap
from jaxboost.data.hosts import Hosts
from jaxboost.data.schema import Column, Schema, labels
from jaxboost.data.table import Table

_MOST_VALUES = 2 * (MAX_BINS + 1)  # in one process's tally: half of them are still more than any number of bins
_FEATURES = 16  # in one message


class Tally(NamedTuple):
    """A column's distinct values, and the rows that have each."""

    values: np.ndarray
    counts: np.ndarray


def pool_columns(hosts: Hosts, table: Table, columns: Schema, known: Schema | None) -> Schema:
    """The columns of all rows, from those that each process learned from its own `table`, or added to `known`."""
    hosts.require_same(columns=[column.name for column in columns])
    columns_by_process = hosts.gather(columns)
    pooled = []
    for feature, label in enumerate(labels(columns)):
        versions = [own[feature] for own in columns_by_process]
        if len({column.kind for column in versions}) > 1:
            # A column of nothing but nulls fits any kind.
            has_values = hosts.gather(not np.isnan(table.take(None, np.array([feature]))).all())
            versions = [column for column, has in zip(versions, has_values, strict=True) if has] or versions[:1]
        pooled.append(_merged(versions, Column() if known is None else known[feature], label))
    return tuple(pooled)


def _merged(versions: list[Column], known: Column, label: str) -> Column:
    kinds = sorted({column.kind for column in versions})
    if len(kinds) > 1:
        raise ValueError(f"Column {label!r} is a {kinds[0]} in one process and a {kinds[1]} in another. Convert one.")
    new_orders = {column.order for column in versions} - {known.order}
    if len(new_orders) > 1:
        raise ValueError(
            f"Column {label!r} has other ordered categories in one process than in another. Use one dtype."
        )
    categories = {value for column in versions for value in column.categories}
    shares = [column.unseen_share for column in versions if column.unseen_share is not None]
    return dataclasses.replace(
        versions[0],
        categories=with_categories(known.categories, categories, label),
        origin=next((column.origin for column in versions if column.origin), 0),
        order=new_orders.pop() if new_orders else known.order,
        unseen_share=min(shares, default=None),  # all the rows know more categories than any process's do
    )


def fill_edges(
    hosts: Hosts, edges: np.ndarray, table: Table, rows: np.ndarray | None, features: np.ndarray
) -> np.ndarray:
    """Set the edges of some features from each process's `rows`, and tell which have more distinct values than bins."""
    is_crowded = np.zeros(len(edges), bool)
    for first in range(0, len(features), _FEATURES):
        chunk = features[first : first + _FEATURES]
        own = [_tally(table.take(rows, np.array([feature]))[0]) for feature in chunk]
        for feature, *tallies in zip(chunk, *hosts.gather(own), strict=True):
            edges[feature], is_crowded[feature] = _edges_of(tallies, edges.shape[1])
    return is_crowded


def _tally(column: np.ndarray) -> Tally:
    """Too many distinct values are thinned out evenly. One that is kept counts for those up to the next."""
    values, counts = tally(_sorted_with_nan(column))
    if len(values) <= _MOST_VALUES:
        return Tally(values, counts)
    stride = -(-len(values) // _MOST_VALUES)
    kept = np.arange(0, len(values), stride)
    return Tally(values[kept], np.add.reduceat(counts, kept))


def _edges_of(tallies: list[Tally], bins: int) -> tuple[np.ndarray, bool]:
    values = np.concatenate([part.values for part in tallies])
    counts = np.concatenate([part.counts for part in tallies])
    if counts.sum() <= _MOST_VALUES:  # every sample is, and so gives the edges that it would in one process
        edges, is_crowded = edges_of(_sorted_with_nan(values.repeat(counts))[None], bins)
        return edges[0], is_crowded[0]
    values, index = np.unique(values, return_inverse=True)
    edges = choose(values, np.bincount(index, counts).astype(np.uint32), bins)
    if len(values) > bins:
        return snap(edges, values), True
    return edges, False


def _sorted_with_nan(values: np.ndarray) -> np.ndarray:
    """The NaN counts for nothing, and keeps the array from being empty."""
    return np.sort(np.append(values, values.dtype.type(np.nan)))

"""The columns and bin edges of a table that is in several parts: processes, or batches. Only summaries are merged."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxboost.config import MAX_BINS
from jaxboost.data.columns import with_categories
from jaxboost.data.edges import choose, edges_of, tally
from jaxboost.data.float32 import snap
from jaxboost.data.hosts import Hosts
from jaxboost.data.schema import Column, Schema, labels
from jaxboost.data.table import Columns, Stream, Table

_MOST_VALUES = 2 * (MAX_BINS + 1)  # in one part's tally: half of them are still more than any number of bins
_FEATURES = 16  # in one message


class Tally(NamedTuple):
    """A column's distinct values, and the rows that have each."""

    values: np.ndarray
    counts: np.ndarray


class Learned(NamedTuple):
    """The columns that some rows show, and (features,) whether those have any value in each."""

    columns: Schema
    has_values: np.ndarray

    @classmethod
    def of(cls, table: Table, columns: Schema) -> "Learned":
        if isinstance(table, Columns):
            return cls(columns, np.array([(values == values).any() for values in table.columns]))
        return cls(columns, np.ones(len(columns), bool))  # a matrix of numbers leaves no doubt about their kind

    @property
    def names(self) -> list[str | int | None]:
        return [column.name for column in self.columns]


def pool_columns(hosts: Hosts, own: Learned, known: Schema | None) -> Schema:
    """The columns of all rows, from those that each process learned from its own, or added to `known`."""
    hosts.require_same(columns=own.names)
    return merged(hosts.gather(own), known, "process").columns


def merged(parts: list[Learned], known: Schema | None, part_name: str) -> Learned:
    """What the rows of all these parts show. Their columns have the same names."""
    columns = []
    for feature, label in enumerate(labels(parts[0].columns)):
        versions = [part.columns[feature] for part in parts]
        if len({column.kind for column in versions}) > 1:  # a column of nothing but nulls fits any kind
            versions = [part.columns[feature] for part in parts if part.has_values[feature]] or versions[:1]
        if all(column is versions[0] for column in versions):
            columns.append(versions[0])
        else:
            columns.append(_merged(versions, Column() if known is None else known[feature], label, part_name))
    return Learned(tuple(columns), np.any([part.has_values for part in parts], 0))


def _merged(versions: list[Column], known: Column, label: str, part_name: str) -> Column:
    kinds = sorted({column.kind for column in versions})
    if len(kinds) > 1:
        raise ValueError(
            f"Column {label!r} is a {kinds[0]} in one {part_name} and a {kinds[1]} in another. Convert one."
        )
    new_orders = {column.order for column in versions} - {known.order}
    if len(new_orders) > 1:
        raise ValueError(
            f"Column {label!r} has other ordered categories in one {part_name} than in another. Use one dtype."
        )
    categories = {value for column in versions for value in column.categories}
    shares = [column.unseen_share for column in versions if column.unseen_share is not None]
    return dataclasses.replace(
        versions[0],
        categories=with_categories(known.categories, categories, label),
        origin=next((column.origin for column in versions if column.origin), 0),
        order=new_orders.pop() if new_orders else known.order,
        unseen_share=min(shares, default=None),  # all the rows know more categories than any part's do
    )


def fill_edges(
    hosts: Hosts, edges: np.ndarray, table: Stream, rows: np.ndarray | None, features: np.ndarray
) -> np.ndarray:
    """Set the edges of some features from each process's `rows`, and tell which have more distinct values than bins."""
    is_crowded = np.zeros(len(edges), bool)
    with hosts.together():
        tallies = _tallies(table, rows, features) if len(features) else []
    for first in range(0, len(features), _FEATURES):
        chunk = slice(first, first + _FEATURES)
        for feature, *by_process in zip(features[chunk], *hosts.gather(tallies[chunk]), strict=True):
            edges[feature], is_crowded[feature] = _edges_of(by_process, edges.shape[1])
    return is_crowded


def _tallies(table: Stream, rows: np.ndarray | None, features: np.ndarray) -> list[Tally]:
    """Of each feature, in one pass over ascending `rows`."""
    waiting: list[list[Tally]] = [[] for _ in features]
    lengths = np.zeros(len(features), int)
    for span, part in table.parts():
        own = None if rows is None else rows[slice(*np.searchsorted(rows, [span.start, span.stop]))] - span.start
        for index, tallies in enumerate(waiting):
            tallies.append(_thinned(*tally(_sorted_with_nan(part.take(own, features[index : index + 1])[0]))))
            lengths[index] += len(tallies[-1].values)
            if lengths[index] > 2 * _MOST_VALUES:
                tallies[:] = [_thinned(*_joined(tallies))]
                lengths[index] = len(tallies[0].values)
    return [_thinned(*_joined(tallies)) for tallies in waiting]


def _thinned(values: np.ndarray, counts: np.ndarray) -> Tally:
    """Too many distinct values are thinned out evenly. One that is kept counts for those up to the next."""
    if len(values) <= _MOST_VALUES:
        return Tally(values, counts)
    stride = -(-len(values) // _MOST_VALUES)
    kept = np.arange(0, len(values), stride)
    return Tally(values[kept], np.add.reduceat(counts, kept))


def _joined(tallies: list[Tally]) -> Tally:
    values, index = np.unique(np.concatenate([part.values for part in tallies]), return_inverse=True)
    return Tally(values, np.bincount(index, np.concatenate([part.counts for part in tallies])).astype(np.uint32))


def _edges_of(tallies: list[Tally], bins: int) -> tuple[np.ndarray, bool]:
    values, counts = _joined(tallies)
    if counts.sum() <= _MOST_VALUES:  # every sample is, and so gives the edges that it would in one process
        edges, is_crowded = edges_of(_sorted_with_nan(values.repeat(counts))[None], bins)
        return edges[0], is_crowded[0]
    edges = choose(values, counts, bins)
    if len(values) > bins:
        return snap(edges, values), True
    return edges, False


def _sorted_with_nan(values: np.ndarray) -> np.ndarray:
    """The NaN counts for nothing, and keeps the array from being empty."""
    return np.sort(np.append(values, values.dtype.type(np.nan)))

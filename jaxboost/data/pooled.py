"""The columns and bin edges of a table whose rows lie in several processes, which share summaries but no rows."""

import dataclasses
from typing import Any

import numpy as np

from jaxboost.config import MAX_BINS
from jaxboost.data.columns import in_order
from jaxboost.data.edges import choose, edges_of, tally
from jaxboost.data.float32 import snap
from jaxboost.data.hosts import Hosts
from jaxboost.data.schema import Column, Schema, labels
from jaxboost.data.table import Table

_MOST_VALUES = 2 * (MAX_BINS + 1)  # in one process's tally: half of them are still more than any number of bins
_FEATURES = 16  # in one message

Tally = tuple[np.ndarray, np.ndarray]


def pool_columns(hosts: Hosts, table: Table, columns: Schema) -> Schema:
    """The columns of all rows, from those that each process learned from its own `table`."""
    hosts.require_same(columns=[column.name for column in columns])
    pooled, names = [], labels(columns)
    for feature, versions in enumerate(zip(*hosts.gather(columns), strict=True)):
        if len({column.kind for column in versions}) > 1:
            # A column of nothing but nulls fits any kind.
            shown = hosts.gather(not np.isnan(table.take(None, np.array([feature]))).all())
            versions = tuple(column for column, shows in zip(versions, shown, strict=True) if shows) or versions[:1]
        pooled.append(_merged(versions, names[feature]))
    return tuple(pooled)


def _merged(versions: tuple[Column, ...], label: str) -> Column:
    if len(kinds := sorted({column.kind for column in versions})) > 1:
        raise ValueError(f"Column {label!r} is a {kinds[0]} in one process and a {kinds[1]} in another. Convert one.")
    categories = in_order({value for column in versions for value in column.categories}, label)
    origin = next((column.origin for column in versions if column.origin), 0)
    return dataclasses.replace(versions[0], categories=categories, origin=origin)


def fill_edges(hosts: Hosts, edges: np.ndarray, table: Table, rows: Any, features: np.ndarray) -> np.ndarray:
    """Set the edges of some features from each process's `rows`, and tell which have more distinct values than bins."""
    is_crowded = np.zeros(len(edges), bool)
    for first in range(0, len(features), _FEATURES):
        chunk = features[first : first + _FEATURES]
        own = [_tally(table.take(rows, np.array([feature]))[0]) for feature in chunk]
        for feature, *tallies in zip(chunk, *hosts.gather(own), strict=True):
            edges[feature], is_crowded[feature] = _edges_of(tallies, edges.shape[1])
    return is_crowded


def _tally(values: np.ndarray) -> Tally:
    """Of too many distinct values, every so-manyth stands for those after it too."""
    values, counts = tally(np.sort(np.append(values, values.dtype.type(np.nan))))
    if len(values) <= _MOST_VALUES:
        return values, counts
    kept = np.arange(0, len(values), -(-len(values) // _MOST_VALUES))
    return values[kept], np.add.reduceat(counts, kept)


def _edges_of(tallies: list[Tally], bins: int) -> tuple[np.ndarray, bool]:
    values, counts = map(np.concatenate, zip(*tallies, strict=True))
    if counts.sum() <= _MOST_VALUES:  # every sample is, and so gives the edges that it would in one process
        edges, is_crowded = edges_of(np.sort(np.append(values.repeat(counts), values.dtype.type(np.nan)))[None], bins)
        return edges[0], is_crowded[0]
    values, index = np.unique(values, return_inverse=True)
    edges = choose(values, np.bincount(index, counts).astype(np.uint32), bins)
    return (snap(edges, values), True) if len(values) > bins else (edges, False)

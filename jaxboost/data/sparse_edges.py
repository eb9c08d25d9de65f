"""The bin edges of a large table that is mostly zeros, in time that follows its entries.

Every node's histogram has a cell for each bin. With a bin for each distinct value, there would be about as many cells
as the whole table has entries, so a column's bins are limited by its entries too.
"""

import numpy as np

from jaxboost.config import MAX_BINS
from jaxboost.data.edges import between
from jaxboost.data.float32 import snap
from jaxboost.data.hosts import Hosts
from jaxboost.data.table import SparseRows, Stream

_SAMPLE_ROWS = 2**18  # far more than for a dense table, since a column has entries in few of them
_ENTRIES_PER_BIN = 8
_LEAST_BINS = 16
_LEAST_SNAPPED_ENTRIES = 1024  # in a column of fewer, rounding to float32 hardly ever carries one across an edge
_CHUNK_ENTRIES = 2**17  # that are sorted at a time
_CHUNK_FEATURES = 2**16  # whose numbers NumPy sorts by radix


def find_edges(
    table: Stream, is_category: np.ndarray, live: np.ndarray | None, max_bins: int | None, hosts: Hosts
) -> tuple[np.ndarray, np.ndarray]:
    """(features, bins) edges filled up with +inf, and (features,) whether there are more distinct values than bins."""
    from scipy import sparse

    is_chosen = np.ones(table.n_rows, bool) if live is None else live
    share = _SAMPLE_ROWS / sum(hosts.gather(int(is_chosen.sum())))
    is_sampled = max_bins is not None and share < 1
    if is_sampled:
        is_chosen = is_chosen & (np.random.default_rng(0).random(table.n_rows, np.float32) < share)
    with hosts.together():
        own = sparse.vstack([block[is_chosen[rows]] for rows, block in table.nonzeros()])
    matrix = sparse.vstack(hosts.gather(own)).tocsc()

    features = len(is_category)
    step = int(np.clip(_CHUNK_ENTRIES * features // max(1, matrix.nnz), 1, _CHUNK_FEATURES))
    chunks = [_edges_of(matrix[:, first : first + step], max_bins) for first in range(0, features, step)]
    values, counts, is_crowded = map(np.concatenate, zip(*chunks, strict=True))
    edges = np.full((features, max(2, counts.max() + 1)), np.inf)
    edges[np.arange(edges.shape[1]) < counts[:, None]] = values
    if is_sampled:
        edges[np.diff(matrix.indptr) == 0, 0] = 0  # rows outside the sample may still have entries there
    edges[is_category] = np.inf
    return edges, is_crowded & ~is_category


def _edges_of(columns: SparseRows, max_bins: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The edges of a CSC matrix's columns one after another, the count of each one's, and which are crowded.

    An edge lies in a *gap* between neighbouring values. A crowded column takes the gaps on both sides of 0, and those
    that follow the quantiles of its entries.
    """
    features = columns.shape[1]
    feature, values = _sorted_values(columns)
    entries = np.bincount(feature, minlength=features)
    bins = np.full(features, MAX_BINS)
    if max_bins is not None:
        bins = np.minimum(max_bins, np.maximum(_LEAST_BINS, entries // _ENTRIES_PER_BIN))

    gaps = np.flatnonzero((feature[:-1] == feature[1:]) & (values[:-1] < values[1:]))
    owner = feature[gaps]
    is_crowded = np.bincount(owner, minlength=features) >= bins
    first_entry = entries.cumsum() - entries
    entries_below = gaps + 1 - first_entry[owner]
    quantile = entries_below * (bins[owner] - 2) // entries[owner]
    is_first = np.diff(owner, prepend=-1) != 0
    follows_quantile = quantile > np.where(is_first, 0, np.roll(quantile, 1))
    is_beside_zero = (values[gaps + 1] == 0) & (bins[owner] > 2) | (values[gaps] == 0)
    gaps = gaps[~is_crowded[owner] | follows_quantile | is_beside_zero]
    edges = between(values[gaps], values[gaps + 1])
    counts = np.bincount(feature[gaps], minlength=features)
    first_edge = counts.cumsum() - counts
    for index in np.flatnonzero(is_crowded & (entries >= _LEAST_SNAPPED_ENTRIES)):
        own = edges[first_edge[index] :][: counts[index]]
        own[:] = snap(np.pad(own, (0, 1), constant_values=np.inf), values[first_entry[index] :][: entries[index]])[:-1]
    return edges, counts, is_crowded


def _sorted_values(columns: SparseRows) -> tuple[np.ndarray, np.ndarray]:
    """Each value's feature, and the values by feature and then by size. All absent entries of a column are one 0."""
    rows, features = columns.shape
    lengths = np.diff(columns.indptr)
    feature = np.concatenate([np.arange(features).repeat(lengths), np.flatnonzero(lengths < rows)])
    values = np.pad(columns.data, (0, len(feature) - len(columns.data)))
    order = np.argsort(values)[: np.count_nonzero(values == values)]  # NaN sorts last
    order = order[np.argsort(feature[order].astype(np.uint16), kind="stable")]
    return feature[order], values[order]

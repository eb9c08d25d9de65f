"""Counting the edges that lie below each of many values. Binning and prediction both start with it.

The range of a list of edges is cut into equal *buckets*. A value's bucket never falls as the value rises, however it
rounds. So edges in lower buckets are below the value, those in higher ones are not, and only the few in its own bucket
are left to bisect.
"""

from typing import NamedTuple

import numpy as np

from jaxboost.kernels.cpu.runtime.language import Array, compiled

_FIRST_EDGE, _FIRST_BUCKET, _LAST_BUCKET, _FIRST_STEP = range(4)
_LOWEST, _SCALE = range(2)


class EdgeGrid(NamedTuple):
    """The tables for searching several lists of edges.

    Attributes:
        edges: Each list, followed by as many infinities for a bisection to overshoot into.
        before: uint16, for each bucket of each list, the count of its edges in lower buckets.
        places: (lists, 4) int64: where the list starts in `edges` and in `before`, its last bucket, and the first step
            of a bisection that covers its fullest bucket.
        spans: (lists, 2) of the type of `edges`. A value x lies in bucket `(x - lowest) * scale`.
    """

    edges: np.ndarray
    before: np.ndarray
    places: np.ndarray
    spans: np.ndarray


def edge_grid(edges: np.ndarray, lengths: np.ndarray, buckets: np.ndarray) -> EdgeGrid:
    """For ascending lists of these lengths, none of them empty, that follow each other in `edges`."""
    first_edge = np.cumsum(lengths) - lengths
    first_bucket = np.cumsum(buckets) - buckets
    last_bucket = (buckets - 1).astype(edges.dtype)
    with np.errstate(all="ignore"):
        finite = np.where(np.isfinite(edges), edges, np.nan)
        lowest = np.nan_to_num(np.fmin.reduceat(finite, first_edge))
        scale = last_bucket / (np.fmax.reduceat(finite, first_edge) - lowest)
        scale = np.where((scale > 0) & (scale < np.inf), scale, 1)
        position = (edges - lowest.repeat(lengths)) * scale.repeat(lengths)  # rounded as `count_below` rounds it
    bucket = np.clip(position, 0, last_bucket.repeat(lengths)).astype(np.int64) + first_bucket.repeat(lengths)

    # No value lies above an edge of +inf. The running count may wrap round, which cancels within each list.
    within = np.bincount(bucket[edges < np.inf], minlength=buckets.sum()).astype(np.uint16)
    before = within.cumsum(dtype=np.uint16) - within
    before -= before[first_bucket].repeat(buckets)
    fullest = np.maximum(np.maximum.reduceat(within, first_bucket), 1)
    first_step = 1 << np.log2(fullest, dtype=float).astype(np.int64)

    padded = np.full(2 * len(edges), np.inf, edges.dtype)
    padded[first_edge.repeat(lengths) + np.arange(len(edges))] = edges
    places = np.stack([2 * first_edge, first_bucket, buckets - 1, first_step], -1, dtype=np.int64)
    return EdgeGrid(padded, before, places, np.stack([lowest, scale], -1))


@compiled
def count_below(grid: EdgeGrid, index: int, values: Array, counts: Array) -> None:
    """Write how many edges of one list are below each value, into uint32 `counts`. None is below NaN.

    The searches advance together and without branches, so that none waits for its own loads.
    """
    edges = grid.edges[grid.places[index, _FIRST_EDGE] :]
    before = grid.before[grid.places[index, _FIRST_BUCKET] :]
    lowest = grid.spans[index, _LOWEST]
    scale = grid.spans[index, _SCALE]
    first = edges.dtype.type(0)
    last = edges.dtype.type(grid.places[index, _LAST_BUCKET])
    for row in range(len(values)):
        position = (values[row] - lowest) * scale
        position = position if position > first else first  # also where it is NaN
        counts[row] = np.int32(position if position < last else last)
    step = grid.places[index, _FIRST_STEP]
    for row in range(len(values)):
        count = before[counts[row]]
        counts[row] = count + step * (edges[count + step - 1] < values[row])
    while step > 1:
        step >>= 1
        for row in range(len(values)):
            counts[row] += step * (edges[counts[row] + step - 1] < values[row])


@compiled
def first_not_below(ascending: Array, value: float) -> int:
    """Its position, or the last position if all are below. The bisection has no branch to mispredict."""
    first = 0
    count = len(ascending)
    while count > 1:
        half = count >> 1
        first += half * (ascending[first + half - 1] < value)
        count -= half
    return first

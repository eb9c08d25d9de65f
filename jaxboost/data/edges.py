"""Choosing a column's bin edges. Each step takes NumPy or JAX arrays, and gives the same answer for both.

Only integer arithmetic decides where an edge goes, so that no rounding can tell one device from another.
"""

from types import ModuleType

import jax.numpy as jnp
import numpy as np

from jaxboost.data.arrays import Array
from jaxboost.data.float32 import snap

_JITTER = np.uint32(0x9E3779B1)  # the multiplier of Knuth's hash
_ROWS_PER_BIN = 64  # in a sample
_LEAST_SAMPLE = _ROWS_PER_BIN * 256
_MOST_SAMPLE = 2**16  # the most parts that `_shares` takes
_UINT32_MAX = np.uint32(2**32 - 1)


def sample_size(max_bins: int) -> int | None:
    """The rows that quantiles are taken from: at least 64 for a bin. None is all of them."""
    size = max(_ROWS_PER_BIN * max_bins, _LEAST_SAMPLE)
    return size if size <= _MOST_SAMPLE else None


def sample(rows: Array, size: int, xp: ModuleType) -> Array:
    """(size,) positions below `rows`, which is at least `size`: one in each of `size` equal stretches.

    The place within a stretch varies, or a periodic column could show just one of its phases.
    """
    index = xp.arange(size + 1, dtype=np.uint32)
    bounds = _shares(xp.asarray(rows, np.uint32), index, np.uint32(size))
    noise = index[1:] * _JITTER
    noise = (noise ^ noise >> 15) * _JITTER >> 2
    return (bounds[:-1] + noise % xp.maximum(xp.diff(bounds), 1)).astype(np.int32)


def edges_of(ordered: np.ndarray, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """The (features, bins) edges of sorted (features, rows), and which have more distinct values than bins."""
    edges, is_crowded = quantiles(ordered, bins)
    for index in np.flatnonzero(~is_crowded):
        values, counts = tally(ordered[index])
        edges[index] = choose(values, counts, bins)
        is_crowded[index] = len(values) > bins
    for index in np.flatnonzero(is_crowded):
        edges[index] = snap(edges[index], ordered[index])
    return edges, is_crowded


def quantiles(values: Array, max_bins: int) -> tuple[Array, Array]:
    """Edges that give every bin the same number of rows, which is all that a column with hardly any ties needs.

    Args:
        values: (features, rows), sorted with NaN last.
        max_bins: The number of bins.

    Returns:
        (features, max_bins) edges ending in +inf, and (features,) whether they hold: no edge parts equal values,
        and there are more distinct values than bins.
    """
    xp = values.__array_namespace__()
    count = xp.sum(values == values, 1, np.uint32, keepdims=True)
    bounds = _shares(count, xp.arange(max_bins + 1, dtype=np.uint32)[None], np.uint32(max_bins)).astype(np.int32)
    feature = xp.arange(len(values))[:, None]
    first = values[feature, bounds[:, :-1]]
    last = values[feature, bounds[:, 1:] - 1]
    holds = (count[:, 0] > max_bins) & (last[:, :-1] < first[:, 1:]).all(1) & (first < last).any(1)
    edges = between(last[:, :-1], first[:, 1:])
    return xp.concatenate([edges, xp.full((len(values), 1), np.inf, values.dtype)], 1), holds


def tally(values: Array) -> tuple[Array, Array]:
    """The distinct ones of sorted values, but for NaN, and their uint32 counts. JAX pads both, with counts of 0."""
    xp = values.__array_namespace__()
    # Each run of equal values ends where the next value differs; NaN sorts last and differs from everything.
    is_last = xp.concatenate([values[:-1] != values[1:], xp.ones(1, bool)]) & (values == values)
    last = _positions(is_last, len(values))
    counts = last - xp.concatenate([xp.full(1, -1, last.dtype), last[:-1]])
    return values[last], xp.maximum(counts, 0).astype(np.uint32)


def choose(values: Array, counts: Array, max_bins: int) -> Array:
    """(max_bins,) ascending edges for a `tally`, filled up with +inf, which is also the edge of the last bin.

    An edge lies in a *gap* between neighbouring values, and a gap weighs as much as the rows on its two sides.
    Gaps heavier than an even share all get an edge, so a common value has a bin to itself, and so has every value if
    there are few. The remaining edges divide the weight of the other gaps evenly.
    """
    xp = values.__array_namespace__()
    if len(values) <= max_bins:
        edges = xp.where(counts[1:] > 0, between(values[:-1], values[1:]), np.inf)
        return xp.concatenate([edges, xp.full(max_bins - len(edges), np.inf, values.dtype)])
    weights = xp.where(counts[1:] > 0, counts[:-1] + counts[1:], 0)
    heavy = weights >= _least_heavy(weights, max_bins - 1)
    heavy_gaps = _positions(heavy, max_bins)
    light = xp.cumsum(xp.where(heavy, 0, weights), dtype=np.uint32)
    bins = max_bins - xp.sum(heavy_gaps >= 0, dtype=np.uint32)
    index = xp.arange(1, max_bins + 1, dtype=np.uint32)
    light_gaps = xp.searchsorted(light, _shares(light[-1], index, bins), side="right")
    gaps = xp.concatenate([heavy_gaps, xp.where((index < bins) & (light[-1] > 0), light_gaps, -1)])
    edges = xp.sort(xp.where(gaps >= 0, between(values[gaps], values[gaps + 1]), np.inf))[:max_bins]
    return xp.sort(xp.where(edges == xp.roll(edges, 1), np.inf, edges))


def _least_heavy(weights: Array, edges: int) -> Array:
    """The weight from which a gap is at least an even share of what the heavier gaps leave over."""
    xp = weights.__array_namespace__()
    top = xp.sort(weights)[::-1][:edges]
    left = xp.sum(weights, dtype=np.uint32) - xp.cumsum(top, dtype=np.uint32) + top
    is_heavy = top > (left - 1) // (edges - xp.arange(len(top), dtype=np.uint32))
    return xp.min(xp.where(is_heavy, top, _UINT32_MAX), initial=_UINT32_MAX)


def between(lower: Array, upper: Array) -> Array:
    """The midpoint, or `lower` where floats have none. An infinity counts as the largest finite number."""
    xp = lower.__array_namespace__()
    largest = np.finfo(lower.dtype).max
    half_lower = xp.minimum(xp.maximum(lower, -largest), largest) / 2
    half_upper = xp.minimum(xp.maximum(upper, -largest), largest) / 2
    middle = half_lower + half_upper
    edge = xp.where((lower <= middle) & (middle < upper), middle, lower)
    return xp.where(edge == 0, 0, edge)  # never -0.0


def _shares(total: Array, index: Array, parts: Array) -> Array:
    """`total * index // parts` in uint32 without overflow, for `index` and `parts` up to 2^16."""
    return total // parts * index + total % parts * index // parts


def _positions(mask: Array, size: int) -> Array:
    """Where `mask` is true. JAX needs a `size`, and pads to it with -1."""
    if isinstance(mask, np.ndarray):
        return np.flatnonzero(mask)
    return jnp.flatnonzero(mask, size=size, fill_value=-1)

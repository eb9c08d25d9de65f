"""Runtimes that compute in float32 send a row left when `float32(x) <= float32(edge)`. When is that `x <= edge`?"""

import jax
import numpy as np

from jaxboost.data.arrays import Array, is_tracer
from jaxboost.data.table import Table
from jaxboost.data.words import from_bits, from_words, to_bits

_SINGLE = np.finfo(np.float32)
_SHARE = 16  # an edge may pass one in so many of the values of the bin above it
_CHUNK_CELLS = 2**22  # values that are checked at a time
_DROPPED_BITS = 29  # of a float64's fraction, in a float32
_HALF_STEP = 1 << (_DROPPED_BITS - 1)


def snap(edges: Array, ordered: Array) -> Array:
    """A column's quantile edges, each raised to the largest float64 that rounds to the same float32.

    No value, sampled or not, is carried across such an edge by rounding. An edge stays where it is if the move would
    take more than a little of the next bin's `ordered` values, so edges stay distinct and bins keep their sizes.
    """
    if ordered.dtype != np.float64:
        return edges
    xp = edges.__array_namespace__()
    # In bits, since XLA may skip a cast to float32 and back. Ties round to even.
    bits = to_bits(edges)
    rounded = (bits + (_HALF_STEP - 1) + (bits >> _DROPPED_BITS & 1)) >> _DROPPED_BITS
    reach = _HALF_STEP - (rounded & 1)
    raised = from_bits((rounded << _DROPPED_BITS) + xp.where(bits < 0, -reach, reach))
    is_normal = (abs(edges) >= _SINGLE.tiny) & (abs(edges) < _SINGLE.max)
    raised = xp.where(is_normal, raised, edges)
    rows_below = xp.searchsorted(ordered, edges, side="right")
    rows_passed = xp.searchsorted(ordered, raised, side="right") - rows_below
    rows_in_next_bin = xp.roll(rows_below, -1) - rows_below
    return xp.where(_SHARE * rows_passed <= rows_in_next_bin, raised, edges)


def fits(table: Table | jax.Array, edges: Array, live: Array) -> np.ndarray:
    """(features,) whether rounding keeps each `live` value on its side of all edges, which are given as words.

    Traced values cannot be looked at: they fit only if they are float32, or if their edges are safe for any value.
    """
    if is_tracer(edges):
        return np.full(len(edges), table.dtype == np.float32)
    limits = from_words(edges)
    # An edge is open if the float64 just above it rounds as it does. A float32 can cross it only if it rounds up.
    with np.errstate(over="ignore", under="ignore"):
        is_open = (_rounded(np.nextafter(limits, np.inf)) == _rounded(limits)) & (limits < np.inf)
    rounds_up = (_rounded(limits) > limits).any(1)
    if isinstance(table, Table):
        is_single = np.array([table.precision(feature) == np.float32 for feature in range(len(limits))])
    else:
        is_single = np.full(len(limits), table.dtype == np.float32)
    is_safe = ~is_open.any(1) | (is_single & ~rounds_up)
    if is_tracer(table) or is_tracer(live):
        return is_safe

    rows = None if live is None else np.flatnonzero(live)
    step = _CHUNK_CELLS // _length(table) + 1
    for same_precision in (is_single, ~is_single):
        features = np.flatnonzero(~is_safe & same_precision)
        for first in range(0, len(features), step):
            chunk = features[first : first + step]
            for feature, values in zip(chunk, _take(table, rows, chunk), strict=True):
                is_exact = not rounds_up[feature] and np.array_equal(_rounded(values), values, equal_nan=True)
                is_safe[feature] = is_exact or _keeps_sides(np.sort(values), limits[feature])
    return is_safe


def _keeps_sides(ordered: np.ndarray, edges: np.ndarray) -> bool:
    exact = np.searchsorted(ordered, edges, "right")
    return np.array_equal(exact, np.searchsorted(_rounded(ordered), _rounded(edges), "right"))


def _length(table: Table | jax.Array) -> int:
    return table.n_rows if isinstance(table, Table) else len(table)


def _take(table: Table | jax.Array, rows: np.ndarray | None, features: np.ndarray) -> np.ndarray:
    if isinstance(table, Table):
        return table.take(rows, features)
    return np.asarray(table[:, features])[slice(None) if rows is None else rows].T


def _rounded(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        return values.astype(np.float32)

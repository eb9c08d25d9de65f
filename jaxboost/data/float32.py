"""Runtimes that compute in float32 send a row left when `float32(x) <= float32(edge)`. When is that `x <= edge`?"""

from typing import Any

import jax
import numpy as np

from jaxboost.data.table import Table
from jaxboost.data.words import from_words

_SINGLE = np.finfo(np.float32)
_SHARE = 16  # an edge may pass one in so many of the values of the bin above it
_CHUNK_CELLS = 2**22


def snap(edges: Any, ordered: Any) -> Any:
    """A column's quantile edges, each raised to the largest float64 that rounds to the same float32.

    No value, sampled or not, is carried across such an edge by rounding. An edge stays where it is if the move would
    take more than a little of the next bin's `ordered` values, so edges stay distinct and bins keep their sizes.
    """
    if ordered.dtype != np.float64:
        return edges
    xp, bits = edges.__array_namespace__(), edges.view(np.int64)
    # In bits, since XLA may skip a cast to float32 and back. float32 drops 29 of them, and rounds ties to even.
    kept = (bits + (2**28 - 1) + (bits >> 29 & 1)) >> 29
    raised = ((kept << 29) + xp.where(bits < 0, -1, 1) * (2**28 - (kept & 1))).view(np.float64)
    raised = xp.where((abs(edges) >= _SINGLE.tiny) & (abs(edges) < _SINGLE.max), raised, edges)
    before, after = (xp.searchsorted(ordered, limits, side="right") for limits in (edges, raised))
    return xp.where(_SHARE * (after - before) <= xp.roll(before, -1) - before, raised, edges)


def fits(table: Table | jax.Array, edges: Any, live: Any) -> np.ndarray:
    """(features,) whether rounding keeps each `live` value on its side of all edges, which are given as words.

    Traced values cannot be looked at: they fit only if they are float32, or if their edges are safe for any value.
    """
    if isinstance(edges, jax.core.Tracer):
        return np.full(len(edges), table.dtype == np.float32)
    limits = from_words(edges)
    # An edge is open if the float64 just above it rounds as it does. A float32 can cross it only if it rounds up.
    with np.errstate(over="ignore", under="ignore"):
        is_open = (_rounded(np.nextafter(limits, np.inf)) == _rounded(limits)) & (limits < np.inf)
    rounds_up = (_rounded(limits) > limits).any(1)
    dtypes = map(table.precision, range(len(limits))) if isinstance(table, Table) else [table.dtype] * len(limits)
    is_single = np.array([dtype == np.float32 for dtype in dtypes])
    is_safe = ~is_open.any(1) | is_single & ~rounds_up
    if isinstance(table, jax.core.Tracer) or isinstance(live, jax.core.Tracer):
        return is_safe
    rows, step = None if live is None else np.flatnonzero(live), _CHUNK_CELLS // _length(table) + 1
    for features in np.flatnonzero(~is_safe & is_single), np.flatnonzero(~is_safe & ~is_single):
        for chunk in (features[first : first + step] for first in range(0, len(features), step)):
            for feature, values in zip(chunk, _take(table, rows, chunk), strict=True):
                is_whole = not rounds_up[feature] and np.array_equal(_rounded(values), values, equal_nan=True)
                is_safe[feature] = is_whole or _keeps_sides(np.sort(values), limits[feature])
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

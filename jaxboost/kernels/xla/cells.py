"""Finding the feature of a histogram's cell, and going from sums by code to cells. `layout.py` defines both."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxboost.kernels.layout import Array, Layout


class CellOwners(NamedTuple):
    """For each cell: its feature, or the number of features if it has none; and its position in that feature."""

    feature: jax.Array
    position: jax.Array


def owners(total: int, start: Array, cells: Array) -> CellOwners:
    """Of `total` cells, given the features' ascending ranges."""
    cell = jnp.arange(total, dtype=jnp.int32)
    n_features = len(start)
    feature_starting = jnp.full(total, n_features, jnp.int32).at[start].set(jnp.arange(n_features, dtype=jnp.int32))
    latest_start = lax.cummax(jnp.where(feature_starting < n_features, cell, 0))
    feature = feature_starting[latest_start]
    position = cell - latest_start
    is_inside = position < cells[jnp.minimum(feature, n_features - 1)]
    return CellOwners(jnp.where(is_inside, feature, n_features), position)


def code_start(layout: Layout) -> jax.Array:
    """(features,) where each feature's code 0 is, among sums by code."""
    return jnp.cumsum(layout.size + 1, dtype=jnp.int32) - layout.size - 1


def cumulate(by_code: jax.Array, layout: Layout) -> jax.Array:
    """(..., cells + features) sums of single codes -> (..., cells) sums as the layout defines them.

    Code c of feature f is at `code_start(layout)[f] + c`. Wrapping of the running total cancels in the differences.
    """
    owner = owners(layout.total_cells, layout.start, layout.cells)
    feature = jnp.minimum(owner.feature, len(layout.start) - 1)
    code_zero = code_start(layout)[feature]
    size = layout.size[feature]
    is_category = jnp.arange(layout.total_cells) >= layout.numeric_cells
    lowest_numeric_code = jnp.where(owner.position < size, 1, 0)  # the second half adds the missing values
    low = code_zero + jnp.where(is_category, owner.position, lowest_numeric_code)
    high = code_zero + jnp.where(is_category, owner.position, owner.position % size + 1)
    running = jnp.cumsum(by_code, -1, dtype=jnp.int32)
    return running[..., high] - running[..., low] + by_code[..., low]

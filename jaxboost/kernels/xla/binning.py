"""Coding rows in plain JAX."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxboost.kernels.layout import Binned, Entries, padded, row_shape


@functools.partial(jax.jit, static_argnames="dtype")
def code_rows(X: jax.Array, edges: jax.Array, dtype: type) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Code each value as 1 plus the number of edges below it, and NaN as 0.

    Args:
        X: (rows, features) floats.
        edges: (features, room) of the same dtype, ascending, each row ending in +inf.
        dtype: The type of a code.

    Returns:
        `Binned.by_row`, `Binned.by_column`, and (features,) whether any value is missing.
    """
    rows, features = X.shape

    def code(feature: jax.Array) -> jax.Array:
        values = X[:, feature]
        below = jnp.searchsorted(edges[feature], values, method="scan_unrolled")
        codes = jnp.where(jnp.isnan(values), 0, below + 1).astype(dtype)
        return jnp.pad(codes, (0, padded(rows) - rows))

    by_column = lax.map(code, jnp.arange(features))
    return by_row(by_column), by_column, jnp.isnan(X).any(0)


def codes_at(binned: Binned, feature: jax.Array) -> jax.Array:
    """(rows,) int32: each row's code in the feature that is given for that row."""
    if binned.by_column is not None:
        return jnp.take_along_axis(binned.by_column, feature[None], 0)[0].astype(jnp.int32)
    size = jnp.asarray(binned.layout.size)[feature]
    if binned.entries is not None:
        return _entry_codes(jax.tree.map(jnp.asarray, binned.entries), feature, size)
    group, column, unit = jnp.asarray(binned.places)[feature].T
    return jnp.asarray(binned.by_row)[group, jnp.arange(len(feature)), column].astype(jnp.int32) // unit % (size + 1)


def _entry_codes(entries: Entries, feature: jax.Array, size: jax.Array) -> jax.Array:
    """Each row bisects its keys for the first that is not below those of its feature."""
    keys = entries.row_keys[0]
    first_key = entries.first_key[feature]

    def halve(bounds: jax.Array) -> jax.Array:
        low, high = bounds
        middle = low + (high - low) // 2
        is_below = (low < high) & (keys[middle] < first_key)
        return jnp.stack([jnp.where(is_below, middle + 1, low), jnp.where(is_below, high, middle)])

    at, _ = lax.while_loop(lambda bounds: (bounds[0] < bounds[1]).any(), halve, entries.row_ranges)
    code = keys[at] - first_key
    return jnp.where((at < entries.row_ranges[1]) & (code <= size), code, entries.absent_code[feature])


def with_columns(binned: Binned) -> Binned:
    """Dense codes in both copies, as they are for an accelerator."""
    if binned.by_column is not None:
        return binned

    def column(feature: jax.Array) -> jax.Array:
        return codes_at(binned, jnp.full(binned.padded_rows, feature)).astype(binned.by_row.dtype)

    by_column = lax.map(column, jnp.arange(binned.n_features))
    return Binned(by_row(by_column), by_column, binned.layout)


def by_row(by_column: jax.Array) -> jax.Array:
    """`Binned.by_row`, not bundled."""
    groups, width = row_shape(len(by_column))
    padding = groups * width - len(by_column)
    return jnp.pad(by_column, ((0, padding), (0, 0))).reshape(groups, width, -1).transpose(0, 2, 1)

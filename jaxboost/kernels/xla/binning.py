"""Coding rows in plain JAX."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxboost.kernels.layout import Binned, padded, row_shape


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
    return jnp.take_along_axis(binned.by_column, feature[None], 0)[0].astype(jnp.int32)


def by_row(by_column: jax.Array) -> jax.Array:
    """`Binned.by_row`, not bundled."""
    groups, width = row_shape(len(by_column))
    padding = groups * width - len(by_column)
    return jnp.pad(by_column, ((0, padding), (0, 0))).reshape(groups, width, -1).transpose(0, 2, 1)

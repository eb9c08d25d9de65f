"""Gradients and curvatures as integers, whose sums are exact in any order and on any number of devices."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.trees.chance import spaced

_COARSE = 256  # values of fewer units than this are rounded at random, so that many small ones still add up


def unit_for(total: jax.Array) -> jax.Array:
    """The least power of two of which Σ|value| is at most 2^30. With any other unit, h = 1 would round both ways."""
    exponent = jnp.frexp(total * (1 - 2.0**-20))[1] - 30
    return jnp.ldexp(jnp.ones_like(total), jnp.maximum(exponent, np.finfo(total.dtype).minexp + 2))


def quantize(values: jax.Array, unit: jax.Array, key: jax.Array, row: jax.Array) -> jax.Array:
    """(channels, rows) floats -> int32, of which no subset's sum overflows. `row` is each row's global index."""
    noise = (spaced(key, row) >> 8).astype(np.int32).astype(values.dtype) * 2.0**-24
    units = values * (1 / unit)[:, None]
    return jnp.round(units + jnp.where(abs(units) < _COARSE, noise[None] - 0.5, 0)).astype(np.int32)

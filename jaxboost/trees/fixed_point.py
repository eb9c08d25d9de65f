"""Gradients and curvatures as integers, whose sums are exact in any order and on any number of devices."""

import jax
import jax.numpy as jnp
import numpy as np

UNIT = 2.0**-30  # what one integer stands for, as a share of the scale
_COARSE = 256  # values of fewer units than this are rounded at random, so that many small ones still add up


def scale_above(total: jax.Array) -> jax.Array:
    """The power of two at or above Σ|value|. It keeps round values round: h = 1 must count as exactly one row."""
    exponent = jnp.frexp(total * (1 - 2.0**-20))[1]
    return jnp.ldexp(jnp.ones_like(total), jnp.maximum(exponent, np.finfo(total.dtype).minexp + 32))


def quantize(values: jax.Array, scale: jax.Array, noise: jax.Array) -> jax.Array:
    """(channels, rows) floats -> int32, of which no subset's sum overflows. `noise` is (rows,), uniform in [0, 1)."""
    units = values * (1 / (scale * UNIT))[:, None]
    whole = jnp.floor(units)
    return whole.astype(np.int32) + (units - whole > jnp.where(abs(units) < _COARSE, noise[None], 0.5))

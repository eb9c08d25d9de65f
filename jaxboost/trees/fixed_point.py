"""Gradients and curvatures as integers, whose sums are exact in any order and on any number of devices."""

import jax
import jax.numpy as jnp
import numpy as np


def unit_for(total: jax.Array) -> jax.Array:
    """The least power of two of which Σ|value| is at most 2^30. With any other unit, h = 1 would round both ways."""
    exponent = jnp.frexp(total * (1 - 2.0**-20))[1] - 30
    return jnp.ldexp(jnp.ones_like(total), jnp.maximum(exponent, np.finfo(total.dtype).minexp + 2))

"""Gradients and curvatures as integers, whose sums are exact in any order and on any number of devices."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.kernels.xla.powers import exponent_of, power_of_two

_BITS = 30  # of int32's 31, since every row may round one unit up
_JUST_UNDER_ONE = 1 - 2.0**-20  # so that a total that is a power of two uses all the bits


def unit_for(total: jax.Array) -> jax.Array:
    """The least power of two of which Σ|value| is at most 2^30. With any other unit, h = 1 would round both ways."""
    exponent = exponent_of(total * _JUST_UNDER_ONE) - _BITS
    return power_of_two(jnp.maximum(exponent, np.finfo(total.dtype).minexp + 2), total.dtype)

"""float64 values as pairs of uint32 words, which pass through `jax.jit` unchanged when x64 mode is off."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import DTypeLike

from jaxboost.data.arrays import Array

# A float32 has a sign, 8 bits of exponent and 23 of fraction. A float64 has a sign, 11 and 52: 20 in its high word.
_SIGN = np.uint32(1 << 31)
_SINGLE_EXPONENT = 0xFF
_SINGLE_FRACTION = 0x7FFFFF
_SINGLE_MAX = np.uint32(0x7F7FFFFF)
_SINGLE_INFINITY = np.uint32(0x7F800000)
_SINGLE_TINY = np.uint32(1 << 23)  # the least normal number
_DOUBLE_EXPONENT = 0x7FF
_HIGH_FRACTION = 0xFFFFF
_REBIAS = 1023 - 127


def to_words(values: Array) -> Array:
    """(...) floats -> (..., 2) uint32, the low and high half of each float64. JAX arrays stay on their device."""
    if not isinstance(values, jax.Array):
        return np.array(values, "<f8", order="C")[..., None].view("<u4")
    if values.dtype == np.float64:
        return lax.bitcast_convert_type(values, np.uint32)
    bits = lax.bitcast_convert_type(values.astype(np.float32), np.uint32)
    exponent = bits >> 23 & _SINGLE_EXPONENT
    is_zero = exponent == 0  # XLA flushes denormals
    fraction = jnp.where(is_zero, 0, bits & _SINGLE_FRACTION)
    exponent = jnp.where(exponent == _SINGLE_EXPONENT, _DOUBLE_EXPONENT, exponent + _REBIAS)
    exponent = jnp.where(is_zero, 0, exponent)
    low = fraction << 29
    high = bits & _SIGN | exponent << 20 | fraction >> 3
    return jnp.stack([low, high], -1)


def from_words(words: Array) -> np.ndarray:
    """The float64 values, on the host."""
    return np.ascontiguousarray(words, "<u4").view("<f8")[..., 0]


def floor_words(words: Array, dtype: DTypeLike) -> jax.Array:
    """The largest float of `dtype` that is at most each value: `x <= value` exactly when `x <= floor`."""
    words = jnp.asarray(words)
    if dtype == np.float64:
        return lax.bitcast_convert_type(words, np.float64)
    low = words[..., 0]
    high = words[..., 1]
    is_negative = high >= _SIGN
    is_zero = (high << 1 | low) == 0
    exponent = high >> 20 & _DOUBLE_EXPONENT

    # Dropping bits rounds toward 0, so a negative value that loses any takes the next magnitude.
    truncated = (exponent - _REBIAS) << 23 | (high & _HIGH_FRACTION) << 3 | low >> 29
    loses_bits = low << 3 != 0
    magnitude = jnp.where(is_negative & loses_bits, truncated + 1, truncated)
    underflowed = jnp.where(is_negative & ~is_zero, _SINGLE_TINY, np.uint32(0))
    overflowed = jnp.where(is_negative | (exponent == _DOUBLE_EXPONENT), _SINGLE_INFINITY, _SINGLE_MAX)
    magnitude = jnp.where(exponent <= _REBIAS, underflowed, magnitude)
    magnitude = jnp.where(exponent >= _REBIAS + _SINGLE_EXPONENT, overflowed, magnitude)
    return lax.bitcast_convert_type(high & _SIGN | magnitude, np.float32)

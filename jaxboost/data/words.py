"""float64 values as pairs of uint32 words, which pass through `jax.jit` unchanged when x64 mode is off."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_SIGN = np.uint32(1 << 31)
_REBIAS = 1023 - 127


def to_words(values: Any) -> Any:
    """(...) floats -> (..., 2) uint32, the low and high half of each float64. JAX arrays stay on their device."""
    if not isinstance(values, jax.Array):
        return np.array(values, "<f8", order="C")[..., None].view("<u4")
    if values.dtype == np.float64:
        return lax.bitcast_convert_type(values, np.uint32)
    bits = lax.bitcast_convert_type(values.astype(np.float32), np.uint32)
    exponent, fraction = bits >> 23 & 0xFF, bits & 0x7FFFFF
    fraction = jnp.where(exponent == 0, 0, fraction)  # XLA flushes denormals
    exponent = jnp.where(exponent == 0, 0, jnp.where(exponent == 0xFF, 0x7FF, exponent + _REBIAS))
    return jnp.stack([fraction << 29, bits & _SIGN | exponent << 20 | fraction >> 3], -1)


def from_words(words: Any) -> np.ndarray:
    """The float64 values, on the host."""
    return np.ascontiguousarray(words, "<u4").view("<f8")[..., 0]


def floor_words(words: Any, dtype: Any) -> jax.Array:
    """The largest float of `dtype` that is at most each value: `x <= value` exactly when `x <= floor`."""
    words = jnp.asarray(words)
    if dtype == np.float64:
        return lax.bitcast_convert_type(words, np.float64)
    low, high = words[..., 0], words[..., 1]
    negative, exponent = high >= _SIGN, high >> 20 & 0x7FF
    size = (exponent - _REBIAS) << 23 | (high & 0xFFFFF) << 3 | low >> 29
    size += negative & (low << 3 != 0)
    is_zero = (high << 1 | low) == 0
    size = jnp.where(exponent <= _REBIAS, (negative & ~is_zero).astype(np.uint32) << 23, size)
    size = jnp.where(exponent >= _REBIAS + 0xFF, np.uint32(0x7F7FFFFF) + (negative | (exponent == 0x7FF)), size)
    return lax.bitcast_convert_type(high & _SIGN | size, np.float32)

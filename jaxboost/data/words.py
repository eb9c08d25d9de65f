"""float64 values as pairs of uint32 words, which pass through `jax.jit` unchanged when x64 mode is off."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import DTypeLike

from jaxboost.data.arrays import Array
from jaxboost.kernels.xla.powers import exponent_of, power_of_two

# A float32 has a sign, 8 bits of exponent and 23 of fraction. A float64 has a sign, 11 and 52: 20 in its high word.
_SIGN = np.uint32(1 << 31)
_SINGLE_EXPONENT = 0xFF
_SINGLE_FRACTION = 0x7FFFFF
_SINGLE_MAX = np.uint32(0x7F7FFFFF)
_SINGLE_INFINITY = np.uint32(0x7F800000)
_SINGLE_TINY = np.uint32(1 << 23)  # the least normal number
_DOUBLE_EXPONENT = 0x7FF
_HIGH_FRACTION = 0xFFFFF
_DOUBLE_BIAS = 1023
_REBIAS = _DOUBLE_BIAS - 127


def to_words(values: Array) -> Array:
    """(...) floats -> (..., 2) uint32, the low and high half of each float64. JAX arrays stay on their device."""
    if not isinstance(values, jax.Array):
        return np.array(values, "<f8", order="C")[..., None].view("<u4")
    if values.dtype == np.float64:
        return lax.platform_dependent(values, tpu=_split_by_arithmetic, default=_split_by_bitcast)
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


def to_bits(values: Array) -> Array:
    """`values.view(int64)` of float64 values, on any device."""
    words = to_words(values).astype(np.int64)
    return words[..., 1] << 32 | words[..., 0]


def from_bits(bits: Array) -> Array:
    """`bits.view(float64)` of int64 values, on any device."""
    if not isinstance(bits, jax.Array):
        return bits.view(np.float64)
    return floor_words(jnp.stack([bits, bits >> 32], -1).astype(np.uint32), np.float64)


def floor_words(words: Array, dtype: DTypeLike) -> jax.Array:
    """The largest float of `dtype` that is at most each value: `x <= value` exactly when `x <= floor`."""
    words = jnp.asarray(words)
    if dtype == np.float64:
        return lax.platform_dependent(words, tpu=_join_by_arithmetic, default=_join_by_bitcast)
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


def _split_by_bitcast(values: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(values, np.uint32)


def _join_by_bitcast(words: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(words, np.float64)


def _split_by_arithmetic(values: jax.Array) -> jax.Array:
    """For a TPU, which emulates float64 and has no bitcast for it. Subnormals and -0 become 0."""
    magnitude = abs(values)
    exponent = exponent_of(magnitude) - 1
    is_zero = (magnitude == 0) | (magnitude < np.finfo(np.float64).tiny)
    fraction = jnp.where(is_zero | jnp.isinf(values), 0, magnitude / power_of_two(exponent, np.float64) - 1)
    fraction = jnp.where(jnp.isnan(values), 0.5, fraction)
    high_fraction = jnp.floor(fraction * 2.0**20)
    low_fraction = fraction * 2.0**20 - high_fraction
    biased = jnp.where(jnp.isfinite(values), exponent + _DOUBLE_BIAS, _DOUBLE_EXPONENT).astype(np.uint32)
    high = jnp.where(values < 0, _SIGN, 0) | biased << 20 | high_fraction.astype(np.uint32)
    return jnp.stack([(low_fraction * 2.0**32).astype(np.uint32), jnp.where(is_zero, 0, high)], -1)


def _join_by_arithmetic(words: jax.Array) -> jax.Array:
    """The inverse of `_split_by_arithmetic`."""
    low = words[..., 0]
    high = words[..., 1]
    biased = (high >> 20 & _DOUBLE_EXPONENT).astype(np.int32)
    fraction = ((high & _HIGH_FRACTION).astype(np.float64) + low.astype(np.float64) * 2.0**-32) * 2.0**-20
    magnitude = jnp.where(biased == 0, 0, (1 + fraction) * power_of_two(biased - _DOUBLE_BIAS, np.float64))
    magnitude = jnp.where(biased == _DOUBLE_EXPONENT, jnp.where(fraction == 0, np.inf, np.nan), magnitude)
    return jnp.where(high >= _SIGN, -magnitude, magnitude)

"""Powers of two and exponents, exact on every device.

`jnp.ldexp` may go through `pow`, which an accelerator approximates. `jnp.frexp` reads a float's bits, and a TPU, which
emulates float64, has no bitcast for it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def power_of_two(exponent: jax.Array, dtype: DTypeLike) -> jax.Array:
    """An exponent beyond those of normal floats counts as the nearest of them."""
    info = jnp.finfo(dtype)
    powers = np.ldexp(np.ones((), dtype), np.arange(info.minexp, info.maxexp))
    return jnp.take(powers, exponent - info.minexp, mode="clip")


def exponent_of(values: jax.Array) -> jax.Array:
    """The int32 e with 2^(e-1) ≤ value < 2^e, as `frexp` gives it. It is 0 for what is not a positive normal float."""
    info = jnp.finfo(values.dtype)
    is_normal = (values >= info.tiny) & (values > 0) & jnp.isfinite(values)  # on a TPU, the least float64 is 0
    nearest = jnp.round(jnp.log2(jnp.where(is_normal, values, 1))).astype(np.int32)
    nearest = jnp.minimum(nearest, info.maxexp - 1)
    return jnp.where(is_normal, nearest + (values >= power_of_two(nearest, values.dtype)), 0)

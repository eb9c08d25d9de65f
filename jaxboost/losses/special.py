"""JAX's special functions, which hold bitcasts that a TPU lacks for float64. There they are computed in float32.

The choice follows the default backend, because `lax.platform_dependent` inside a loss slows a CPU down.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy import special


def gammaln(x: jax.Array) -> jax.Array:
    return _apply(special.gammaln, x)


def log_ndtr(x: jax.Array) -> jax.Array:
    return _apply(special.log_ndtr, x)


def _apply(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    if jax.default_backend() != "tpu":
        return function(x)
    return function(jnp.asarray(x, jnp.float32)).astype(jnp.result_type(x, float))

"""Small pieces of arithmetic that many stages share."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.run.stage import scratch
from jaxboost.kernels.dispatch import Kernels


def ratio(above: jax.Array, below: jax.Array) -> jax.Array:
    """A quotient that is 0, with finite derivatives, where there is nothing to divide by."""
    return jnp.where(below > 0, above / jnp.where(below > 0, below, 1), 0)


def finite(values: jax.Array, otherwise: jax.Array | float = 0) -> jax.Array:
    return jnp.where(jnp.isfinite(values), values, otherwise)


def epsilon(like: jax.Array) -> float:
    """The relative spacing of this array's floats."""
    return float(np.finfo(like.dtype).eps)


def scaled(by_row: jax.Array, *factors: jax.Array | None) -> jax.Array:
    """(outputs, rows) values times those of the (rows,) factors that are not None."""
    for factor in factors:
        if factor is not None:
            by_row = by_row * factor[None]
    return by_row


def totals(kernels: Kernels, *by_row: jax.Array) -> jax.Array:
    """The sums over the rows of all devices, stacked, of arrays that a stage has computed only to add them up.

    Given one by one, arrays shaped as the scores share their memory with those of every other stage.
    """
    dtype = jnp.result_type(*by_row)
    return kernels.total(*(scratch(array.astype(dtype)) for array in by_row))

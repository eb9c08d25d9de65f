"""Losses of a real target, predicted directly."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxboost.losses.loss import Domain, Loss, between


def squared() -> Loss:
    """`½(raw − y)²`, whose minimiser is the mean. The half makes h = 1, so penalties mean what they do in XGBoost."""
    return Loss(_squared)


def _squared(raw: jax.Array, y: jax.Array) -> jax.Array:
    return (raw - y) ** 2 / 2


def absolute() -> Loss:
    """`|raw − y|`, whose minimiser is the median."""
    return Loss(_absolute)


def _absolute(raw: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.abs(raw - y)


def huber(delta: ArrayLike = 1.0) -> Loss:
    """Squared within `delta` of the target, and absolute beyond."""
    return Loss(_huber, between(0, delta=delta))


def _huber(raw: jax.Array, y: jax.Array, delta: jax.Array) -> jax.Array:
    error = raw - y
    return jnp.where(jnp.abs(error) <= delta, error**2 / 2, delta * (jnp.abs(error) - delta / 2))


def pseudo_huber(delta: ArrayLike = 1.0) -> Loss:
    """`δ²(√(1 + (error/δ)²) − 1)`, a smooth Huber loss."""
    return Loss(_pseudo_huber, between(0, delta=delta))


def _pseudo_huber(raw: jax.Array, y: jax.Array, delta: jax.Array) -> jax.Array:
    return delta**2 * (jnp.sqrt(1 + ((raw - y) / delta) ** 2) - 1)


def log_cosh() -> Loss:
    """`log cosh(raw − y)`."""
    return Loss(_log_cosh)


def _log_cosh(raw: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.logaddexp(raw - y, y - raw) - jnp.log(2)


def quantile(alpha: ArrayLike = 0.5) -> Loss:
    """The pinball loss, whose minimiser is the `alpha` quantile."""
    return Loss(_quantile, between(0, 1, alpha=alpha))


def _quantile(raw: jax.Array, y: jax.Array, alpha: jax.Array) -> jax.Array:
    return jnp.maximum(alpha * (y - raw), (1 - alpha) * (raw - y))


def expectile(alpha: ArrayLike = 0.5) -> Loss:
    """Squared error, weighted by `alpha` where the target is higher and by `1 − alpha` where it is lower."""
    return Loss(_expectile, between(0, 1, alpha=alpha))


def _expectile(raw: jax.Array, y: jax.Array, alpha: jax.Array) -> jax.Array:
    return jnp.where(y > raw, alpha, 1 - alpha) * (raw - y) ** 2


def mape() -> Loss:
    """`|raw − y| / |y|`."""
    return Loss(_mape, domain=Domain(_is_not_zero, "y other than 0"))


def _mape(raw: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.abs(raw - y) / jnp.abs(y)


def _is_not_zero(y: jax.Array) -> jax.Array:
    return y != 0


def squared_log_error() -> Loss:
    """`½(log(1 + prediction) − log(1 + y))²`. The raw score is the first logarithm, so predictions stay above −1."""
    return Loss(_squared_log_error, inverse_link="expm1", domain=Domain(_is_above_minus_one, "y > -1"))


def _squared_log_error(raw: jax.Array, y: jax.Array) -> jax.Array:
    return (raw - jnp.log1p(y)) ** 2 / 2


def _is_above_minus_one(y: jax.Array) -> jax.Array:
    return y > -1

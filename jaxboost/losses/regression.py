"""Losses of a real target, predicted directly."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxboost.losses.loss import Domain, Loss, between


def squared() -> Loss:
    """`½(raw − y)²`, whose minimiser is the mean. The half makes h = 1, so penalties mean what they do in XGBoost."""
    return Loss(lambda raw, y: (raw - y) ** 2 / 2)


def absolute() -> Loss:
    """`|raw − y|`, whose minimiser is the median."""
    return Loss(lambda raw, y: jnp.abs(raw - y))


def huber(delta: Any = 1.0) -> Loss:
    """Squared within `delta` of the target, and absolute beyond."""

    def fn(raw: jax.Array, y: jax.Array, delta: jax.Array) -> jax.Array:
        error = raw - y
        return jnp.where(jnp.abs(error) <= delta, error**2 / 2, delta * (jnp.abs(error) - delta / 2))

    return Loss(fn, between(0, delta=delta))


def pseudo_huber(delta: Any = 1.0) -> Loss:
    """`δ²(√(1 + (error/δ)²) − 1)`, a smooth Huber loss."""

    def fn(raw: jax.Array, y: jax.Array, delta: jax.Array) -> jax.Array:
        return delta**2 * (jnp.sqrt(1 + ((raw - y) / delta) ** 2) - 1)

    return Loss(fn, between(0, delta=delta))


def log_cosh() -> Loss:
    """`log cosh(raw − y)`."""
    return Loss(lambda raw, y: jnp.logaddexp(raw - y, y - raw) - jnp.log(2))


def quantile(alpha: Any = 0.5) -> Loss:
    """The pinball loss, whose minimiser is the `alpha` quantile."""
    return Loss(
        lambda raw, y, alpha: jnp.maximum(alpha * (y - raw), (1 - alpha) * (raw - y)), between(0, 1, alpha=alpha)
    )


def expectile(alpha: Any = 0.5) -> Loss:
    """Squared error, weighted by `alpha` where the target is higher and by `1 − alpha` where it is lower."""
    return Loss(lambda raw, y, alpha: jnp.where(y > raw, alpha, 1 - alpha) * (raw - y) ** 2, between(0, 1, alpha=alpha))


def mape() -> Loss:
    """`|raw − y| / |y|`."""
    return Loss(lambda raw, y: jnp.abs(raw - y) / jnp.abs(y), domain=Domain(lambda y: y != 0, "y other than 0"))


def squared_log_error() -> Loss:
    """`½(log(1 + prediction) − log(1 + y))²`. The raw score is the first logarithm, so no prediction leaves the domain."""
    return Loss(
        lambda raw, y: (raw - jnp.log1p(y)) ** 2 / 2, inverse_link="expm1", domain=Domain(lambda y: y > -1, "y > -1")
    )

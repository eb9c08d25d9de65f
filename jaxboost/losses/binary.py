"""Losses of a target that is 0 or 1."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxboost.losses.loss import Domain, Loss, between


def _is_probability(y: jax.Array) -> jax.Array:
    return (y >= 0) & (y <= 1)


def _is_zero_or_one(y: jax.Array) -> jax.Array:
    return (y == 0) | (y == 1)


PROBABILITY = Domain(_is_probability, "0 <= y <= 1")
ZERO_OR_ONE = Domain(_is_zero_or_one, "y to be 0 or 1")


def logistic() -> Loss:
    """Log loss of the log-odds `raw`. The target may be a probability."""
    return Loss(_logistic, inverse_link="sigmoid", domain=PROBABILITY)


def _logistic(raw: jax.Array, y: jax.Array) -> jax.Array:
    return jax.nn.softplus(raw) - y * raw


def focal(gamma: ArrayLike = 2.0, alpha: ArrayLike = 0.5) -> Loss:
    """`−α(1 − p)^γ log p` for the probability p of the true class (Lin et al., 2017). Class 0 weighs `1 − alpha`."""
    params = between(0, 1, alpha=alpha) | between(-1, gamma=gamma)
    return Loss(_focal, params, inverse_link="sigmoid", domain=ZERO_OR_ONE)


def _focal(raw: jax.Array, y: jax.Array, gamma: jax.Array, alpha: jax.Array) -> jax.Array:
    margin = (2 * y - 1) * raw
    return jnp.where(y > 0, alpha, 1 - alpha) * jnp.exp(-gamma * jax.nn.softplus(margin)) * jax.nn.softplus(-margin)


def hinge() -> Loss:
    """`max(0, 1 − margin)`. The prediction is a score whose sign is the class, not a probability."""
    return Loss(_hinge, domain=ZERO_OR_ONE)


def _hinge(raw: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.maximum(0, 1 - (2 * y - 1) * raw)

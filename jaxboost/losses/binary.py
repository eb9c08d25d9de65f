"""Losses of a target that is 0 or 1."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxboost.losses.loss import Domain, Loss, between

PROBABILITY = Domain(lambda y: (y >= 0) & (y <= 1), "0 <= y <= 1")
ZERO_OR_ONE = Domain(lambda y: (y == 0) | (y == 1), "y to be 0 or 1")


def logistic() -> Loss:
    """Log loss of the log-odds `raw`. The target may be a probability."""
    return Loss(lambda raw, y: jax.nn.softplus(raw) - y * raw, inverse_link="sigmoid", domain=PROBABILITY)


def focal(gamma: Any = 2.0, alpha: Any = 0.5) -> Loss:
    """`−α(1 − p)^γ log p` for the probability p of the true class (Lin et al., 2017). Class 0 weighs `1 − alpha`."""

    def fn(raw: jax.Array, y: jax.Array, gamma: jax.Array, alpha: jax.Array) -> jax.Array:
        margin = (2 * y - 1) * raw
        return jnp.where(y > 0, alpha, 1 - alpha) * jnp.exp(-gamma * jax.nn.softplus(margin)) * jax.nn.softplus(-margin)

    params = between(0, 1, alpha=alpha) | between(-1, gamma=gamma)
    return Loss(fn, params, inverse_link="sigmoid", domain=ZERO_OR_ONE)


def hinge() -> Loss:
    """`max(0, 1 − margin)`. The prediction is a score whose sign is the class, not a probability."""
    return Loss(lambda raw, y: jnp.maximum(0, 1 - (2 * y - 1) * raw), domain=ZERO_OR_ONE)

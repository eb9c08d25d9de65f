"""Losses of counts and positive amounts. The raw score is the log of the mean, so exposure is a log offset.

Each is half a deviance: the negative log-likelihood, less its value at a perfect prediction.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxboost.losses.loss import Domain, Loss, between


def _is_not_negative(y: jax.Array) -> jax.Array:
    return y >= 0


def _is_positive(y: jax.Array) -> jax.Array:
    return y > 0


NOT_NEGATIVE = Domain(_is_not_negative, "y >= 0")
POSITIVE = Domain(_is_positive, "y > 0")


def _log(y: jax.Array) -> jax.Array:
    """`log y`, but 0 at 0, where it is only ever multiplied by 0."""
    return jnp.log(jnp.where(y > 0, y, 1))


def poisson() -> Loss:
    """`μ − y − y·log(μ/y)`."""
    return Loss(_poisson, inverse_link="exp", domain=NOT_NEGATIVE)


def _poisson(raw: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.exp(raw) - y - y * (raw - _log(y))


def gamma() -> Loss:
    """`y/μ − 1 + log(μ/y)`."""
    return Loss(_gamma, inverse_link="exp", domain=POSITIVE)


def _gamma(raw: jax.Array, y: jax.Array) -> jax.Array:
    return y * jnp.exp(-raw) - 1 + (raw - jnp.log(y))


def tweedie(power: ArrayLike = 1.5) -> Loss:
    """The compound Poisson-gamma model, whose variance is proportional to `μ^power`, with `power` between 1 and 2."""
    return Loss(_tweedie, between(1, 2, power=power), inverse_link="exp", domain=NOT_NEGATIVE)


def _tweedie(raw: jax.Array, y: jax.Array, power: jax.Array) -> jax.Array:
    a = 1 - power
    b = 2 - power
    return jnp.exp(b * raw) / b - y * jnp.exp(a * raw) / a + y * jnp.exp(a * _log(y)) / (a * b)


def negative_binomial(dispersion: ArrayLike = 1.0) -> Loss:
    """Counts with variance `μ + dispersion·μ²`."""
    return Loss(_negative_binomial, between(0, dispersion=dispersion), inverse_link="exp", domain=NOT_NEGATIVE)


def _negative_binomial(raw: jax.Array, y: jax.Array, dispersion: jax.Array) -> jax.Array:
    # log((1 + dispersion·μ) / (1 + dispersion·y))
    log_ratio = jax.nn.softplus(raw + jnp.log(dispersion)) - jnp.log1p(dispersion * y)
    return (y + 1 / dispersion) * log_ratio - y * (raw - _log(y))

"""Negative log-likelihoods with an output for each parameter, constants included, so that families can be compared.

Every score is unconstrained, and the first one places the distribution: an offset belongs there.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxboost.losses.counts import POSITIVE
from jaxboost.losses.loss import Domain, Loss
from jaxboost.losses.special import gammaln

# Degrees of freedom and sizes are infinite for normal and Poisson data. Their logs count as at most this.
MAX_LOG_SHAPE = 12.0

_HALF_LOG_2PI = float(np.log(2 * np.pi) / 2)
_SERIES_ABOVE = 12  # where three terms of Stirling's series are within 2e-11, the size of the fourth
_BRANCH_MARGIN = 4  # each branch is clipped so far beyond its range, so that it stays finite where it is not taken


def _is_count(y: jax.Array) -> jax.Array:
    return (y >= 0) & (y == jnp.floor(y))


def _is_share(y: jax.Array) -> jax.Array:
    return (y > 0) & (y < 1)


def _is_lifetime(y: jax.Array, event: ArrayLike = 1) -> jax.Array:
    return (y > 0) & ((event == 0) | (event == 1))


_COUNT = Domain(_is_count, "whole numbers y >= 0")


def _stirling(a: jax.Array) -> jax.Array:
    """`log Γ(a)` less Stirling's formula, whose large terms callers cancel on paper because float32 cannot."""
    small = jnp.minimum(a, _SERIES_ABOVE + _BRANCH_MARGIN)
    inverse = 1 / jnp.maximum(a, _SERIES_ABOVE - _BRANCH_MARGIN)
    series = inverse * (1 / 12 - inverse**2 * (1 / 360 - inverse**2 / 1260))
    direct = gammaln(small) - (small - 0.5) * jnp.log(small) + small - _HALF_LOG_2PI
    return jnp.where(a > _SERIES_ABOVE, series, direct)


def _log_rising(a: jax.Array, b: jax.Array | float) -> jax.Array:
    """`log(Γ(a + b) / (Γ(a)·aᵇ))`, which tends to 0 as `a` grows."""
    return (a + b - 0.5) * jnp.log1p(b / a) - b + _stirling(a + b) - _stirling(a)


def _capped(log_shape: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The score up to its cap, and a penalty on the excess: were the loss flat there, a search could not come back."""
    return jnp.minimum(log_shape, MAX_LOG_SHAPE), jnp.maximum(log_shape - MAX_LOG_SHAPE, 0) ** 2


def _normal(raw: jax.Array, y: jax.Array) -> jax.Array:
    return ((y - raw[0]) * jnp.exp(-raw[1])) ** 2 / 2 + raw[1] + _HALF_LOG_2PI


def normal_nll() -> Loss:
    """Scores: the mean, and the log of the standard deviation."""
    return Loss(_normal, n_outputs=2)


def log_normal_nll() -> Loss:
    """Scores: the mean of `log y`, and the log of its standard deviation."""
    return Loss(_log_normal, n_outputs=2, domain=POSITIVE)


def _log_normal(raw: jax.Array, y: jax.Array) -> jax.Array:
    return _normal(raw, jnp.log(y)) + jnp.log(y)


def student_t_nll() -> Loss:
    """Scores: the mean, the log of the scale, and `log(degrees of freedom − 1)`, so that there is always a mean."""
    return Loss(_student_t, n_outputs=3)


def _student_t(raw: jax.Array, y: jax.Array) -> jax.Array:
    log_shape, penalty = _capped(raw[2])
    z = (y - raw[0]) * jnp.exp(-raw[1])
    freedom = 1 + jnp.exp(log_shape)
    normaliser = raw[1] + _HALF_LOG_2PI - _log_rising(freedom / 2, 0.5)
    return (freedom + 1) / 2 * jnp.log1p(z**2 / freedom) + normaliser + penalty


def laplace_nll() -> Loss:
    """Scores: the median, and the log of the mean distance from it."""
    return Loss(_laplace, n_outputs=2)


def _laplace(raw: jax.Array, y: jax.Array) -> jax.Array:
    return abs(y - raw[0]) * jnp.exp(-raw[1]) + raw[1] + jnp.log(2)


def gamma_nll() -> Loss:
    """Scores: the logs of the mean μ and of the shape. The variance is `μ²/shape`."""
    return Loss(_gamma, n_outputs=2, domain=POSITIVE)


def _gamma(raw: jax.Array, y: jax.Array) -> jax.Array:
    log_ratio = jnp.log(y) - raw[0]
    shape = jnp.exp(raw[1])
    return shape * (jnp.expm1(log_ratio) - log_ratio) + jnp.log(y) - raw[1] / 2 + _HALF_LOG_2PI + _stirling(shape)


def beta_nll() -> Loss:
    """Scores: the logit of the mean μ, and the log of the precision φ. The shapes are `μφ` and `(1 − μ)φ`."""
    return Loss(_beta, n_outputs=2, domain=Domain(_is_share, "0 < y < 1"))


def _beta(raw: jax.Array, y: jax.Array) -> jax.Array:
    def side(log_mean: jax.Array, log_y: jax.Array) -> jax.Array:
        shape = jnp.exp(raw[1] + log_mean)
        return shape * (log_mean - log_y) + log_y - log_mean / 2 + _stirling(shape)

    sides = side(jax.nn.log_sigmoid(raw[0]), jnp.log(y)) + side(jax.nn.log_sigmoid(-raw[0]), jnp.log1p(-y))
    return sides - raw[1] / 2 + _HALF_LOG_2PI - _stirling(jnp.exp(raw[1]))


def negative_binomial_nll() -> Loss:
    """Scores: the logs of the mean μ and of the size. The variance is `μ + μ²/size`."""
    return Loss(_negative_binomial, n_outputs=2, domain=_COUNT)


def _negative_binomial(raw: jax.Array, y: jax.Array) -> jax.Array:
    log_size, penalty = _capped(raw[1])
    size = jnp.exp(log_size)
    normaliser = gammaln(y + 1) - _log_rising(size, y)
    return (size + y) * jax.nn.softplus(raw[0] - log_size) - y * raw[0] + normaliser + penalty


def zero_inflated_poisson_nll() -> Loss:
    """Scores: the log of the Poisson rate, and the logit of the chance that a count is replaced by 0."""
    return Loss(_zero_inflated_poisson, n_outputs=2, domain=_COUNT)


def _zero_inflated_poisson(raw: jax.Array, y: jax.Array) -> jax.Array:
    poisson = y * raw[0] - jnp.exp(raw[0]) - gammaln(y + 1)
    return jax.nn.softplus(raw[1]) - jnp.where(y == 0, jnp.logaddexp(raw[1], poisson), poisson)


def weibull_nll() -> Loss:
    """Scores: the logs of the scale and of the shape.

    With `extra={"event": ...}`, a row whose event is 0 is only known to have outlived y.
    """
    return Loss(_weibull, n_outputs=2, domain=Domain(_is_lifetime, "y > 0, and event 0 or 1"))


def _weibull(raw: jax.Array, y: jax.Array, event: ArrayLike = 1) -> jax.Array:
    log_cumulative_hazard = jnp.exp(raw[1]) * (jnp.log(y) - raw[0])
    return jnp.exp(log_cumulative_hazard) - event * (log_cumulative_hazard + raw[1] - jnp.log(y))

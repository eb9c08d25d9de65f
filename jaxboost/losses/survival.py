"""Losses of times that may be censored."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import log_ndtr

from jaxboost.losses.loss import Domain, Loss, between

# The log density, log distribution function and log survival function of each standard error.
_ERRORS = {
    "normal": (lambda z: -(z**2 + jnp.log(2 * jnp.pi)) / 2, log_ndtr, lambda z: log_ndtr(-z)),
    "logistic": (lambda z: z - 2 * jax.nn.softplus(z), jax.nn.log_sigmoid, lambda z: jax.nn.log_sigmoid(-z)),
    "extreme": (
        lambda z: z - jnp.exp(z),
        lambda z: jnp.where(z < -15, z, jnp.log(-jnp.expm1(-jnp.exp(jnp.clip(z, -15, 5))))),
        lambda z: -jnp.exp(z),
    ),
}


def aft(distribution: str = "normal", scale: Any = 1.0) -> Loss:
    """Accelerated failure time: `log(time) = raw + scale·error`, with a "normal", "logistic" or "extreme" error.

    With `extra={"event": ...}`, a row whose event is 0 is only known to have outlived y. With `extra={"upper": ...}`,
    the time lies between y and upper: equal if observed, y = 0 if left-censored, upper infinite if right-censored.
    """
    if distribution not in _ERRORS:
        raise ValueError(f"distribution must be one of {', '.join(map(repr, _ERRORS))}, not {distribution!r}.")
    log_density, log_below, log_above = _ERRORS[distribution]

    def upper_bound(y: jax.Array, event: Any, upper: Any) -> jax.Array:
        return jnp.where(event > 0, y if upper is None else upper, jnp.inf)

    def fn(raw: jax.Array, y: jax.Array, scale: jax.Array, event: Any = 1, upper: Any = None) -> jax.Array:
        bound = upper_bound(y, event, upper)
        has_low, has_high, log_time = y > 0, bound < jnp.inf, jnp.log(jnp.where(y > 0, y, 1))
        low = jnp.where(has_low, (log_time - raw) / scale, 0)
        likelihood = jnp.where(has_high, log_density(low) - jnp.log(scale) - log_time, has_low * log_above(low))
        if upper is None:
            return -likelihood
        # An interval is a difference of tails: the upper ones above the median and the lower ones below it.
        high = jnp.where(has_high, (jnp.log(jnp.where(has_high, bound, 1)) - raw) / scale, 0)
        is_interval = has_low & has_high & (bound > y)
        wide = jnp.where(low > 0, log_above(low), log_below(high))
        narrow = jnp.where(low > 0, log_above(high), log_below(low))
        interval = wide + jnp.log(-jnp.expm1(jnp.where(is_interval, jnp.minimum(narrow - wide, -1e-30), -1)))
        return -jnp.where(is_interval, interval, jnp.where(has_high & ~has_low, log_below(high), likelihood))

    def holds(y: jax.Array, event: Any = 1, upper: Any = None) -> jax.Array:
        bound = upper_bound(y, event, upper)
        return (y >= 0) & (bound >= y) & (bound > 0) & ((event == 0) | (event == 1))

    domain = Domain(holds, "y >= 0 (above 0 if observed), event 0 or 1, and upper >= y")
    return Loss(fn, between(0, scale=scale), inverse_link="exp", domain=domain)

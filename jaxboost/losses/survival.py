"""Losses of times that may be censored."""

import functools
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
    domain = Domain(_is_interval, "y >= 0 (above 0 if observed), event 0 or 1, and upper >= y")
    return Loss(functools.partial(_aft, distribution), between(0, scale=scale), inverse_link="exp", domain=domain)


def _upper_bound(y: jax.Array, event: Any, upper: Any) -> jax.Array:
    return jnp.where(event > 0, y if upper is None else upper, jnp.inf)


def _aft(
    distribution: str, raw: jax.Array, y: jax.Array, scale: jax.Array, event: Any = 1, upper: Any = None
) -> jax.Array:
    log_density, log_below, log_above = _ERRORS[distribution]
    bound = _upper_bound(y, event, upper)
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


def _is_interval(y: jax.Array, event: Any = 1, upper: Any = None) -> jax.Array:
    bound = _upper_bound(y, event, upper)
    return (y >= 0) & (bound >= y) & (bound > 0) & ((event == 0) | (event == 1))


def cox() -> Loss:
    """The negative log partial likelihood of proportional hazards, with Breslow's rule for tied times.

    y is the time, and `extra={"event": ...}` is 1 if it was observed and 0 if censored. The prediction is a relative
    hazard. A row of weight 2 counts as two rows. Hazards below e^−35 of the highest count as that much.
    """
    return Loss(_cox, inverse_link="exp", over="dataset", domain=Domain(_is_follow_up, "y >= 0, and event 0 or 1"))


def _cox(raw: jax.Array, y: jax.Array, event: jax.Array, where: jax.Array, weight: jax.Array) -> jax.Array:
    # The floor, and weights of at most 1, keep 1/at_risk² in the Hessian within float32.
    highest, heaviest = jax.lax.stop_gradient((raw.max(where=where, initial=-jnp.inf), weight.max()))
    score = jnp.maximum(jnp.where(where, raw - highest, 0), -35)
    place = _places(y)
    leaving = jnp.zeros_like(raw).at[place].add(weight / heaviest * jnp.exp(score))
    at_risk = jnp.where(where, jax.lax.cumsum(leaving, reverse=True)[place], 1)
    return (weight * event * (jnp.log(at_risk) + jnp.log(heaviest) - score)).sum()


def _places(y: jax.Array) -> jax.Array:
    """(rows,) the number of earlier times, which tied rows share."""
    times, order = jax.lax.sort_key_val(y, jnp.arange(len(y)), is_stable=False)
    first = jax.lax.cummax(jnp.where(times > jnp.roll(times, 1), jnp.arange(len(y)), 0))
    return jnp.zeros_like(order).at[order].set(first)


def _is_follow_up(y: jax.Array, event: jax.Array) -> jax.Array:
    return (y >= 0) & ((event == 0) | (event == 1))

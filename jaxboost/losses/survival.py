"""Losses of times that may be censored."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxboost.losses.loss import Domain, Loss, between
from jaxboost.losses.special import log_ndtr

_EXTREME_LOWEST = -15  # below which the extreme value distribution's log CDF is z, to float32's precision
_EXTREME_HIGHEST = 5  # above which it is 0
_LEAST_LOG_RATIO = 1e-30  # between an interval's two tails, so that its probability is never 0
_LEAST_LOG_HAZARD = -35  # below the highest. With weights of at most 1, it keeps the Hessian's 1/at_risk² in float32


class _Error(NamedTuple):
    """A standard distribution of the error in log time: the logs of its density, its CDF and its survival function."""

    log_pdf: Callable[[jax.Array], jax.Array]
    log_cdf: Callable[[jax.Array], jax.Array]
    log_sf: Callable[[jax.Array], jax.Array]


def _extreme_log_cdf(z: jax.Array) -> jax.Array:
    cumulative_hazard = jnp.exp(jnp.clip(z, _EXTREME_LOWEST, _EXTREME_HIGHEST))
    return jnp.where(z < _EXTREME_LOWEST, z, jnp.log(-jnp.expm1(-cumulative_hazard)))


_ERRORS = {
    "normal": _Error(
        log_pdf=lambda z: -(z**2 + jnp.log(2 * jnp.pi)) / 2,
        log_cdf=log_ndtr,
        log_sf=lambda z: log_ndtr(-z),
    ),
    "logistic": _Error(
        log_pdf=lambda z: z - 2 * jax.nn.softplus(z),
        log_cdf=jax.nn.log_sigmoid,
        log_sf=lambda z: jax.nn.log_sigmoid(-z),
    ),
    "extreme": _Error(
        log_pdf=lambda z: z - jnp.exp(z),
        log_cdf=_extreme_log_cdf,
        log_sf=lambda z: -jnp.exp(z),
    ),
}


def aft(distribution: str = "normal", scale: ArrayLike = 1.0) -> Loss:
    """Accelerated failure time: `log(time) = raw + scale·error`, with a "normal", "logistic" or "extreme" error.

    With `extra={"event": ...}`, a row whose event is 0 is only known to have outlived y. With `extra={"upper": ...}`,
    the time lies between y and upper: equal if observed, y = 0 if left-censored, upper infinite if right-censored.
    """
    if distribution not in _ERRORS:
        raise ValueError(f"distribution must be one of {', '.join(map(repr, _ERRORS))}, not {distribution!r}.")
    domain = Domain(_is_interval, "y >= 0 (above 0 if observed), event 0 or 1, and upper >= y")
    return Loss(functools.partial(_aft, distribution), between(0, scale=scale), inverse_link="exp", domain=domain)


def _upper_bound(y: jax.Array, event: jax.Array | int, upper: jax.Array | None) -> jax.Array:
    return jnp.where(event > 0, y if upper is None else upper, jnp.inf)


def _aft(
    distribution: str,
    raw: jax.Array,
    y: jax.Array,
    scale: jax.Array,
    event: jax.Array | int = 1,
    upper: jax.Array | None = None,
) -> jax.Array:
    error = _ERRORS[distribution]
    bound = _upper_bound(y, event, upper)
    has_low = y > 0
    has_high = bound < jnp.inf
    log_time = jnp.log(jnp.where(has_low, y, 1))
    low = jnp.where(has_low, (log_time - raw) / scale, 0)
    observed = error.log_pdf(low) - jnp.log(scale) - log_time
    right_censored = jnp.where(has_low, error.log_sf(low), 0)
    log_likelihood = jnp.where(has_high, observed, right_censored)
    if upper is None:
        return -log_likelihood

    high = jnp.where(has_high, (jnp.log(jnp.where(has_high, bound, 1)) - raw) / scale, 0)
    is_interval = has_low & has_high & (bound > y)
    interval_censored = _log_probability_between(error, low, high, is_interval)
    log_likelihood = jnp.where(has_high & ~has_low, error.log_cdf(high), log_likelihood)  # left-censored
    return -jnp.where(is_interval, interval_censored, log_likelihood)


def _log_probability_between(error: _Error, low: jax.Array, high: jax.Array, is_interval: jax.Array) -> jax.Array:
    """A difference of tails: the upper ones above the median and the lower ones below it. Finite for any row."""
    wide_tail = jnp.where(low > 0, error.log_sf(low), error.log_cdf(high))
    narrow_tail = jnp.where(low > 0, error.log_sf(high), error.log_cdf(low))
    log_ratio = jnp.where(is_interval, jnp.minimum(narrow_tail - wide_tail, -_LEAST_LOG_RATIO), -1)
    return wide_tail + jnp.log(-jnp.expm1(log_ratio))


def _is_interval(y: jax.Array, event: jax.Array | int = 1, upper: jax.Array | None = None) -> jax.Array:
    bound = _upper_bound(y, event, upper)
    return (y >= 0) & (bound >= y) & (bound > 0) & ((event == 0) | (event == 1))


def cox() -> Loss:
    """The negative log partial likelihood of proportional hazards, with Breslow's rule for tied times.

    y is the time, and `extra={"event": ...}` is 1 if it was observed and 0 if censored. The prediction is a relative
    hazard. A row of weight 2 counts as two rows. Hazards below e^−35 of the highest count as that much.
    """
    return Loss(_cox, inverse_link="exp", over="dataset", domain=Domain(_is_follow_up, "y >= 0, and event 0 or 1"))


def _cox(raw: jax.Array, y: jax.Array, event: jax.Array, where: jax.Array, weight: jax.Array) -> jax.Array:
    """Rows are sorted by time, so that a risk set is a suffix.

    Neither the value nor its derivatives scatter, since a GPU adds scattered floats in an order that varies.
    """
    highest = lax.stop_gradient(raw.max(where=where, initial=-jnp.inf))
    heaviest = lax.stop_gradient(weight.max())
    log_hazard = jnp.maximum(jnp.where(where, raw - highest, 0), _LEAST_LOG_HAZARD)

    times, order = lax.sort_key_val(lax.stop_gradient(y), jnp.arange(len(y)))
    place = jnp.argsort(order, stable=False)
    log_hazard = _permute(log_hazard, order, place)
    events = _permute(weight * event, order, place)
    weight = _permute(weight, order, place)

    # Tied rows share the risk set of the first of them, which therefore stands for all their events.
    is_first = jnp.concatenate([jnp.array([True]), times[1:] > times[:-1]])
    tied_events = jnp.where(is_first, _suffix_sums_of_ties(events, times), 0)
    at_risk = lax.cumsum(weight / heaviest * jnp.exp(log_hazard), reverse=True)
    log_at_risk = jnp.log(jnp.where(is_first & (at_risk > 0), at_risk, 1)) + jnp.log(heaviest)
    return (tied_events * log_at_risk - events * log_hazard).sum()


def _permute(values: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """`values[order]`, whose gradient is a gather by the inverse permutation where that of indexing is a scatter.

    It is posed as the solution of `x[inverse] = values`, since a linear solve, unlike `jax.custom_vjp`, may be given
    its transpose and still be differentiated in both modes.
    """
    return lax.custom_linear_solve(
        lambda x: x[inverse], values, solve=lambda _, b: b[order], transpose_solve=lambda _, b: b[inverse]
    )


def _suffix_sums_of_ties(values: jax.Array, times: jax.Array) -> jax.Array:
    """For rows sorted by time, the sum of each one's value and those of the tied rows after it.

    This is Hillis and Steele's scan. Differences of one running sum would round a light row away among many.
    """
    row = jnp.arange(len(times))

    def add_rows_ahead(step: jax.Array, sums: jax.Array) -> jax.Array:
        distance = 1 << step
        is_tied = (jnp.roll(times, -distance) == times) & (row < len(times) - distance)
        return sums + jnp.where(is_tied, jnp.roll(sums, -distance), 0)

    return lax.fori_loop(0, (len(times) - 1).bit_length(), add_rows_ahead, values)


def _is_follow_up(y: jax.Array, event: jax.Array) -> jax.Array:
    return (y >= 0) & ((event == 0) | (event == 1))

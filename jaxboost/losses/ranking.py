"""Losses of the order of a group's rows. y is a row's relevance, and only differences of scores in a group matter.

A weight that is the same for all rows of a group multiplies that group's loss.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxboost.losses.loss import Domain, Loss, between

_BLOCK = 64  # rows whose pairs are in memory at once
_MAX_GRADE = 31  # where XGBoost's exponential gain ends too
_WHOLE_GROUP = 2.0**31  # a k beyond the size of any group
_LEAST_DISTANCE = 0.01  # added to a pair's difference of scores, as in LightGBM's and XGBoost's normalisation


def _is_grade(y: jax.Array) -> jax.Array:
    return (y >= 0) & (y <= _MAX_GRADE)


_GRADE = Domain(_is_grade, f"a relevance y from 0 to {_MAX_GRADE}, as its gain is 2^y − 1")


def pairwise() -> Loss:
    """RankNet: the log loss of each pair's order, over the group's size. A pair weighs the mean of its two rows."""
    return Loss(_pairwise, over="group")


def _pairwise(raw: jax.Array, y: jax.Array, where: jax.Array, weight: jax.Array) -> jax.Array:
    return _pair_losses(raw, y, where, weight, lambda row: 1) / jnp.maximum(where.sum(), 1)


def listwise() -> Loss:
    """ListNet: the cross-entropy from each row's share of the group's gain `2^y − 1` to the softmax of the scores."""
    return Loss(_listwise, over="group", domain=_GRADE)


def _listwise(raw: jax.Array, y: jax.Array, where: jax.Array, weight: jax.Array) -> jax.Array:
    log_share = raw - jax.nn.logsumexp(jnp.where(where, raw, -jnp.inf))
    return -(weight * _shares(_gain(y, where), 1) * log_share).sum()


def lambdarank(k: ArrayLike | None = None) -> Loss:
    """LambdaRank for NDCG at `k`, by default of the whole group.

    Its derivatives are those of each pair's log loss times a pair weight that is held fixed: |ΔNDCG|, what swapping
    the two rows would do to NDCG, over `0.01 + |difference of their scores|`. These weights jump when rows change
    places, so their sum cannot judge a step. The value is therefore a smooth bound: the pairs' log losses times their
    difference in gain, over the ideal DCG, which is at least `log(2)·(1 − NDCG)`.
    """
    return Loss(_lambdarank, between(0, k=_WHOLE_GROUP if k is None else k), over="group", domain=_GRADE)


def _lambdarank(raw: jax.Array, y: jax.Array, where: jax.Array, weight: jax.Array, k: jax.Array) -> jax.Array:
    fixed = lax.stop_gradient(raw)
    gain = _shares(_gain(y, where), _discounts(y, y, where, k, raw.dtype))
    discount = _discounts(fixed, y, where, k, raw.dtype)

    def gain_difference(row: jax.Array) -> jax.Array:
        return gain[row] - gain

    def lambda_weight(row: jax.Array) -> jax.Array:
        delta_ndcg = gain_difference(row) * abs(discount[row] - discount)
        return delta_ndcg / (_LEAST_DISTANCE + abs(fixed[row] - fixed))

    surrogate = _pair_losses(raw, y, where, weight, lambda_weight)
    bound = _pair_losses(fixed, y, where, weight, gain_difference)
    return bound + (surrogate - lax.stop_gradient(surrogate))


def _discounts(scores: jax.Array, y: jax.Array, where: jax.Array, k: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """(rows,) DCG's discount at each row's rank by these scores, and 0 beyond the first k."""
    index = jnp.arange(len(y))

    def rank_of(row: jax.Array) -> jax.Array:
        # The less relevant row wins a tie, so that an input sorted by relevance gives nothing away.
        wins_tie = (y < y[row]) | ((y == y[row]) & (index < row))
        is_ahead = jnp.where(scores == scores[row], wins_tie, scores > scores[row])
        return (where & is_ahead).sum(dtype=dtype)

    rank = _for_rows(rank_of, len(y))
    return jnp.where(rank < k, 1 / jnp.log2(2 + rank), 0)


def _gain(y: jax.Array, where: jax.Array) -> jax.Array:
    return jnp.where(where, jnp.exp2(y) - 1, 0)


def _shares(gain: jax.Array, discount: ArrayLike) -> jax.Array:
    """(rows,) gains over their discounted total, and zeros in a group where nothing is relevant."""
    total = (gain * discount).sum()
    return gain / jnp.where(total > 0, total, 1)


def _pair_losses(raw: jax.Array, y: jax.Array, where: jax.Array, weight: jax.Array, pair_weight: Callable) -> jax.Array:
    """The sum of log losses over pairs of unequal relevance. `pair_weight(row)` weighs those `row` should win."""

    def of_winner(row: jax.Array) -> jax.Array:
        terms = pair_weight(row) * (weight[row] + weight) / 2 * jax.nn.softplus(raw - raw[row])
        return jnp.where(where[row] & where & (y[row] > y), terms, 0).sum()

    return _for_rows(of_winner, len(y)).sum()


def _for_rows(function: Callable[[jax.Array], jax.Array], size: int) -> jax.Array:
    """(size,) `function(row)`. Derivatives recompute each block, so that memory is not quadratic in a group's size."""
    if size <= _BLOCK:
        return jax.vmap(function)(jnp.arange(size))
    padding = -size % _BLOCK  # which repeats the last row
    blocks = jnp.minimum(jnp.arange(size + padding), size - 1).reshape(-1, _BLOCK)
    return lax.map(jax.checkpoint(jax.vmap(function)), blocks).ravel()[:size]

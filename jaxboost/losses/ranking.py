"""Losses of the order of a group's rows. y is a row's relevance, and only differences of scores in a group matter.

A weight that is the same for all rows of a group multiplies that group's loss.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxboost.losses.loss import Domain, Loss, between

_BLOCK = 64  # rows whose pairs are in memory at once


def _is_grade(y: jax.Array) -> jax.Array:
    return (y >= 0) & (y <= 31)


_GRADE = Domain(_is_grade, "a relevance y from 0 to 31, as its gain is 2^y − 1")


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


def lambdarank(k: Any = None) -> Loss:
    """LambdaRank for NDCG at `k`, by default of the whole group.

    Its derivatives are those of each pair's log loss times a stake that is held fixed: what swapping the two rows would
    do to NDCG, over `0.01 + |difference of their scores|`. Stakes jump when rows change places, so their sum cannot
    judge a step. The value is therefore a smooth bound: the pairs' log losses times their difference in gain, over the
    ideal DCG, which is at least `log(2)·(1 − NDCG)`.
    """
    return Loss(_lambdarank, between(0, k=2.0**31 if k is None else k), over="group", domain=_GRADE)


def _lambdarank(raw: jax.Array, y: jax.Array, where: jax.Array, weight: jax.Array, k: jax.Array) -> jax.Array:
    index, fixed = jnp.arange(len(y)), lax.stop_gradient(raw)

    def discounts(scores: jax.Array) -> jax.Array:
        def rank_of(row: jax.Array) -> jax.Array:
            # The less relevant row wins a tie, so that an input sorted by relevance gives nothing away.
            wins_tie = (y < y[row]) | ((y == y[row]) & (index < row))
            return (where & jnp.where(scores == scores[row], wins_tie, scores > scores[row])).sum(dtype=raw.dtype)

        rank = _for_rows(rank_of, len(y))
        return jnp.where(rank < k, 1 / jnp.log2(2 + rank), 0)

    gain, discount = _shares(_gain(y, where), discounts(y)), discounts(fixed)

    def stake(row: jax.Array) -> jax.Array:
        return (gain[row] - gain) * abs(discount[row] - discount) / (0.01 + abs(fixed[row] - fixed))

    staked = _pair_losses(raw, y, where, weight, stake)
    return _pair_losses(fixed, y, where, weight, lambda row: gain[row] - gain) + (staked - lax.stop_gradient(staked))


def _gain(y: jax.Array, where: jax.Array) -> jax.Array:
    return jnp.where(where, jnp.exp2(y) - 1, 0)


def _shares(gain: jax.Array, discount: Any) -> jax.Array:
    """(rows,) gains over their discounted total, and zeros in a group where nothing is relevant."""
    total = (gain * discount).sum()
    return gain / jnp.where(total > 0, total, 1)


def _pair_losses(raw: jax.Array, y: jax.Array, where: jax.Array, weight: jax.Array, stake: Callable) -> jax.Array:
    """The sum of log losses over pairs of unequal relevance. `stake(row)` weighs the pairs that `row` should win."""

    def of_winner(row: jax.Array) -> jax.Array:
        terms = stake(row) * (weight[row] + weight) / 2 * jax.nn.softplus(raw - raw[row])
        return jnp.where(where[row] & where & (y[row] > y), terms, 0).sum()

    return _for_rows(of_winner, len(y)).sum()


def _for_rows(function: Callable[[jax.Array], jax.Array], size: int) -> jax.Array:
    """(size,) `function(row)`. Derivatives recompute each block, so that memory is not quadratic in a group's size."""
    if size <= _BLOCK:
        return jax.vmap(function)(jnp.arange(size))
    blocks = jnp.minimum(jnp.arange(size + -size % _BLOCK), size - 1).reshape(-1, _BLOCK)
    return lax.map(jax.checkpoint(jax.vmap(function)), blocks).ravel()[:size]

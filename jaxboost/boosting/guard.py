"""Shortening a tree's steps until the loss is finite and, if asked, does not rise."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.boosting.leaves import Leaves

_TRIES = 12  # after which a step is dropped


class Attempt(NamedTuple):
    """The (leaves,) shares of their steps to try, the attempts before, and the leaves that those found too long."""

    share: jax.Array
    tries: jax.Array
    troubled: jax.Array

    @classmethod
    def first(cls, leaves: int, dtype: np.dtype) -> "Attempt":
        return cls(jnp.ones(leaves, dtype), jnp.zeros((), dtype), jnp.zeros(leaves, bool))


class Verdict(NamedTuple):
    """What came of an attempt.

    Attributes:
        steps: (outputs, leaves) what the scores move by.
        terms: The `Objective.values` after that, which add up to `loss`.
        following: The attempt to make next. If this one stands, that is the first of another tree.
    """

    attempt: Attempt
    steps: jax.Array
    terms: jax.Array
    loss: jax.Array
    following: Attempt


def guard(
    leaves: Leaves,
    raw: jax.Array,
    before: jax.Array,
    values: jax.Array,
    *,
    together: bool,
    descend: bool,
    only: Attempt | None = None,
) -> Verdict:
    """The attempt that stands, from scores whose terms are `before`; or the verdict on `only` this attempt.

    Leaves are judged apart unless `together`.
    """
    objective, first = leaves.objective, Attempt.first(leaves.count, raw.dtype)
    groups = leaves if not together else Leaves(leaves.kernels, objective, jnp.zeros((1, len(before)), np.int32), 1)
    sample = True if objective.sample is None or objective.couples_rows else objective.sample
    counted = jnp.where(sample, before, 0)  # an array of its own, so that the loop may overwrite `before`

    def judge(attempt: Attempt) -> Verdict:
        share, tries, troubled = attempt
        steps = lax.optimization_barrier(share[None] * values)  # rounded once, for the scores and for the tree
        after = objective.values(raw + leaves.spread(steps))
        change = jnp.where(sample | ~jnp.isfinite(after), after - counted, 0)  # no row may leave the loss's domain
        rise, loss = groups.sums(change[None])[0], leaves.kernels.exact_total(after)
        is_broken, rises = ~jnp.isfinite(rise) & (share > 0), descend & (rise > 0) & (share > 0)
        # A rise within rounding says that there is nothing to gain. It may stay if the other leaves outweigh it.
        is_too_long = is_broken | rises & (rise >= np.finfo(raw.dtype).eps / 4 * abs(loss))
        is_bad = is_too_long | rises & (2 * jnp.maximum(rise, 0).sum() > jnp.maximum(-rise, 0).sum())
        shorter = jnp.where(is_too_long & (tries < _TRIES), share / (2 + tries), 0)
        again = Attempt(jnp.where(is_bad, shorter, share), tries + 1, troubled | is_too_long)
        following = jax.tree.map(lambda *either: jnp.where(is_bad.any(), *either), again, first)
        return Verdict(attempt, steps, after, loss, following)

    if only is not None:
        return judge(only)
    unjudged = Verdict(first._replace(tries=first.tries - 1), values, before, first.tries, first)
    return lax.while_loop(
        lambda last: last.following.tries > last.attempt.tries, lambda last: judge(last.following), unjudged
    )

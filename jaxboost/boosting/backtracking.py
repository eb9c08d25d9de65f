"""Backtracking: shortening a tree's steps until the loss is finite and, if the rule asks for it, does not rise."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.arithmetic import epsilon, finite
from jaxboost.boosting.leaves import Leaves, Point
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import packing_stage, scratch, stage, whole
from jaxboost.kernels.dispatch import Kernels

_MOST_TRIES = 12  # after which a step is dropped


class Trial(NamedTuple):
    """Steps to try.

    Attributes:
        size: (leaves,) the share of its full step that each leaf takes.
        steps: (outputs, leaves) the full steps times that, rounded once for the scores and for the tree.
        tries: How many trials came before.
        overshot: (leaves,) whether one of those was too long.
    """

    size: jax.Array
    steps: jax.Array
    tries: jax.Array
    overshot: jax.Array


class Change(NamedTuple):
    """What a step does to the loss. Terms are subtracted one by one, so a huge one does not drown the others.

    Attributes:
        by_leaf: Of the sampled rows; (1,) if leaves are judged together.
        of_all_rows: Likewise, of all rows.
        loss: The summed loss after the step, rounded once: if it falls in every leaf, it does not rise here.
    """

    by_leaf: jax.Array
    of_all_rows: jax.Array
    loss: jax.Array


class Step(NamedTuple):
    """The trial that stands, and where it leads."""

    trial: Trial
    point: Point
    change: Change


@stage
def full_steps(steps: jax.Array) -> Trial:
    leaves = steps.shape[1]
    return Trial(jnp.ones(leaves, steps.dtype), steps, jnp.zeros((), steps.dtype), jnp.zeros(leaves, bool))


def backtrack(leaves: Leaves, terms: jax.Array, first: Trial, must_descend: flow.Scalar, *, together: bool) -> Step:
    """From the scores of `leaves`, whose loss is `terms`. Each leaf is shortened by itself, unless `together`."""
    leaf = None if together else leaves.of_row
    sample = None if leaves.objective.couples_rows else leaves.sample

    def take(trial: Trial) -> tuple[Trial, Step, jax.Array]:
        point = leaves.point_after(trial.steps)
        change = measure_change(terms, point.terms, leaf, sample, kernels=leaves.kernels, capacity=leaves.capacity)
        shorter, is_rejected = _judge(trial, first.steps, change, must_descend)
        return shorter, Step(trial, point, change), is_rejected

    return flow.repeat(take, first, usually_once=True)[1]


@packing_stage
def measure_change(
    before: jax.Array,
    after: jax.Array,
    leaf: jax.Array | None,
    sample: jax.Array | None,
    *,
    kernels: Kernels,
    capacity: int,
) -> Change:
    was_and_is_undefined = ~jnp.isfinite(before) & ~jnp.isfinite(after)  # as a correlation is, until scores differ
    changes = [scratch(jnp.where(was_and_is_undefined, 0, after - finite(before)))]
    if sample is not None:
        counts = (sample[None] > 0) | ~jnp.isfinite(after)  # no row may leave the loss's domain
        changes.append(scratch(jnp.where(counts, changes[0], 0)))
    if leaf is None:
        sums = [kernels.exact_total(change[0])[None] for change in changes]
    else:
        sums = [by_leaf[0] for by_leaf in kernels.leaf_sums(changes, leaf[0], capacity)]
    return Change(sums[-1], sums[0], kernels.exact_total(after[0]))


@packing_stage
def _judge(trial: Trial, full: jax.Array, change: Change, must_descend: flow.Scalar) -> tuple[Trial, jax.Array]:
    """The trial to make next, and whether there is any need to."""
    rise = change.by_leaf
    moves = trial.size > 0
    rises = moves & must_descend & (rise > 0)
    # A rise within rounding says that there is nothing to gain. It may stay if the other leaves outweigh it.
    is_real = rise >= epsilon(rise) / 4 * abs(finite(change.loss))
    is_outweighed = 2 * jnp.maximum(rise, 0).sum() <= jnp.maximum(-rise, 0).sum()
    is_too_long = (moves & ~jnp.isfinite(rise)) | (rises & is_real)
    is_rejected = is_too_long | (rises & ~is_outweighed)
    shorter = jnp.where(is_too_long & (trial.tries < _MOST_TRIES), trial.size / (2 + trial.tries), np.float32(0))
    size = jnp.where(is_rejected, shorter, trial.size)
    return Trial(size, whole(size[None] * full), trial.tries + 1, trial.overshot | is_too_long), is_rejected.any()

"""Leaf values that minimise the loss itself, by a line search, for the rules whose h is no second derivative."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting import defaults
from jaxboost.boosting.arithmetic import epsilon, finite, ratio, scaled
from jaxboost.boosting.implicit import implicit
from jaxboost.boosting.leaves import Leaves
from jaxboost.boosting.line_search import Lines, Minima, line_search
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import packing_stage, stage, whole
from jaxboost.boosting.settings import AUTOMATIC, GivenPenalties
from jaxboost.boosting.staged_rule import LeafValues, Round

_REACH = 1e7  # guesses
_EXACT = 8  # epsilons
_ROUGHEST = 1.3  # so that at a rate of 0.1 a bracket whose ends differ by a factor of two is narrow enough
_FINEST_SHARES = 0.01, 1 / 16  # of the tolerance times the guess: a minimum nearer than that counts as 0


class Solution(NamedTuple):
    """(outputs, leaves) where each search ended, and whether that is a minimum."""

    values: jax.Array
    is_minimum: jax.Array


def search_leaves(round_: Round, leaves: Leaves, guess: jax.Array, *, roughly: bool) -> Solution:
    """Minimise the loss plus the penalties that were given, one output after another.

    Shrinkage leaves most of a step untaken, so at low rates a minimum may be found `roughly`. The leaves of a loss
    that couples rows all move together, along the guess.
    """
    settings = round_.settings
    together = leaves.objective.couples_rows

    def search(output: flow.Scalar, solution: Solution) -> Solution:
        lines = _lines(
            solution, guess, output, settings.penalties, settings.learning_rate, roughly=roughly, together=together
        )
        return _record(solution, lines, line_search(leaves.slopes_after, lines))

    nothing = Solution(np.zeros(guess.shape, guess.dtype), np.zeros(guess.shape, bool))  # type: ignore[arg-type]
    return flow.for_loop(1 if together else len(guess), search, nothing)


@packing_stage
def _lines(
    solution: Solution,
    guess: jax.Array,
    output: flow.Scalar,
    given: GivenPenalties,
    rate: jax.Array,
    *,
    roughly: bool,
    together: bool,
) -> Lines:
    tolerance = jnp.full_like(rate, _EXACT * epsilon(guess))
    if roughly and guess.dtype == np.float32:  # float64 asks for precision
        tolerance += _ROUGHEST * jnp.maximum(0, 1 - 2 * rate)
    if together:
        direction = guess
        length = jnp.ones((1, 1), guess.dtype)
    else:
        direction = jnp.where(jnp.arange(len(guess))[:, None] == output, jnp.ones_like(guess), 0)
        size = abs(guess[output])[None]
        length = jnp.where(size > 0, size, size.max())
    return Lines(
        origin=whole(jnp.where(solution.is_minimum, solution.values, 0)),
        direction=direction,
        l2=jnp.maximum(given.reg_lambda, 0),
        l1=given.reg_alpha,
        guess=length,
        tolerance=tolerance,
        finest=tolerance * jnp.clip(tolerance, *_FINEST_SHARES) * length,
        reach=_REACH * length,
        is_smooth=jnp.array(False),
    )


@packing_stage
def _record(solution: Solution, lines: Lines, minima: Minima) -> Solution:
    has_moved = lines.direction != 0
    values = jnp.where(has_moved, minima.length * lines.direction, solution.values)
    return Solution(values, jnp.where(has_moved, minima.rises, solution.is_minimum))


@stage
def bounded(solution: Solution, guess: jax.Array) -> jax.Array:
    """The minima, and at most twice the guess for a leaf that has none."""
    return jnp.where(solution.is_minimum, solution.values, jnp.clip(solution.values, -2 * abs(guess), 2 * abs(guess)))


def shrunk(round_: Round, leaves: Leaves, values: jax.Array, cover: jax.Array | None = None) -> jax.Array:
    """With the default λ, counted in rows, since a kink has no curvature to scale it by.

    `cover` spares a pass over the rows, if all of them count in full.
    """
    if cover is None or leaves.sample is not None or round_.clipping is not None:
        (cover,) = leaves.sums(_clipped(leaves.objective.weight, round_.clipping))
    return _shrunk(values, cover, round_.settings.penalties.reg_lambda, round_.survey.mean_weight, round_.noise.share)


@stage
def _clipped(weight: jax.Array, clipping: jax.Array | None) -> jax.Array:
    return scaled(weight[None], clipping)


@stage
def _shrunk(
    values: jax.Array, cover: jax.Array, reg_lambda: jax.Array, mean_weight: jax.Array, noise: jax.Array
) -> jax.Array:
    l2 = mean_weight * defaults.l2_rows(noise) / 2
    return finite(values * jnp.where(reg_lambda == AUTOMATIC, ratio(cover, cover + l2), 1))


def differentiable_minima(round_: Round, leaves: Leaves, found: LeafValues, window: jax.Array) -> jax.Array:
    """`found.solution`, with derivatives where it is a minimum."""
    given = round_.settings.penalties
    minima = implicit(leaves, found.solution, jnp.maximum(given.reg_lambda, 0), given.reg_alpha, window)
    return jnp.where(found.is_minimum, minima, found.solution)

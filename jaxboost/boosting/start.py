"""The state of a fit, before its first tree."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.boosting import intercept, rules
from jaxboost.boosting.leaves import implicit
from jaxboost.boosting.problem import Examples, Problem
from jaxboost.boosting.sharding import sharded
from jaxboost.boosting.status import Status
from jaxboost.boosting.transforms import compiled, searching, with_derivatives
from jaxboost.kernels.dispatch import Kernels


class State(NamedTuple):
    """A fit between two rounds.

    Attributes:
        raw: (outputs, padded rows) the training scores, offsets included.
        valid_raw: Likewise for the validation set, or None.
        intercept: (outputs,)
        losses: "train" and perhaps "valid": the weighted mean loss.
        round: The rounds done.
        best_round: The round of the lowest validation loss, `best_loss`.
        uses_secants: Whether `method="auto"` has found that Newton steps do not suit the loss.
        window: (outputs,) the secant rule's half-widths; 0 before its first round.
        spread: The targets' spread, where the search for a window starts.
        bend: (outputs,) the relative change of the loss's curvature for each unit of score.
        status: A `Status`. `fault` is the row at fault or -1, and whether that is a validation row.
    """

    raw: jax.Array
    valid_raw: Any
    intercept: jax.Array
    losses: dict[str, jax.Array]
    round: jax.Array
    best_round: jax.Array
    best_loss: jax.Array
    uses_secants: jax.Array
    window: jax.Array
    spread: jax.Array
    bend: jax.Array
    status: jax.Array
    fault: tuple[jax.Array, jax.Array]


def mean_loss(kernels: Kernels, examples: Examples, raw: jax.Array) -> jax.Array:
    return kernels.exact_total(examples.objective.values(raw)) / total_weight(kernels, examples)


def total_weight(kernels: Kernels, examples: Examples) -> jax.Array:
    return kernels.total(examples.objective.weight)[0]


def start(problem: Problem) -> State:
    """The start depends on neither the features nor the shape of trees, so it is compiled without them."""
    train, valid = (examples and examples._replace(binned=None) for examples in (problem.train, problem.valid))  # type: ignore[arg-type]
    plan = dataclasses.replace(problem.plan, limits=None, tree_per_output=False)  # type: ignore[arg-type]
    return _start(Problem(train, valid, problem.settings, plan), None)[0]  # type: ignore[arg-type]


@compiled
@sharded
def _start(problem: Problem, _: None) -> tuple[State]:
    kernels, train, valid = problem.plan.kernels, problem.train, problem.valid
    constant, bend, change, spread, suits_newton, status, fault = searching(_examine, problem)
    constant, bend = with_derivatives(_differentiable, (constant, bend), problem, constant, change, spread)
    raw, valid_raw = intercept.scores(train, constant), None
    losses = {"train": mean_loss(kernels, train, raw)}
    if valid:
        valid_raw = intercept.scores(valid, constant)
        losses["valid"] = mean_loss(kernels, valid, valid_raw)
    best, zero = rules.finite(lax.stop_gradient(losses.get("valid", losses["train"])), np.inf), jnp.zeros((), np.int32)
    uses_secants = ~suits_newton & (problem.plan.method == "auto")
    state = State(
        raw,
        valid_raw,
        constant,
        losses,
        zero,
        zero,
        best,
        uses_secants,
        jnp.zeros_like(bend),
        spread,
        bend,
        status,
        fault,
    )
    return (state,)


def _examine(problem: Problem) -> tuple:
    kernels, train, valid, constant = problem.plan.kernels, problem.train, problem.valid, problem.settings.intercept
    verdict: Any = Status.OK
    if constant is None:
        constant, verdict = intercept.find(kernels, train)
    raw = intercept.scores(train, constant)
    g, h = rules.exact(train.objective, raw)
    suits_newton, change = rules.survey(kernels, train.objective, raw, g, h)
    length, (steepness, curvature) = rules.newton_length(kernels, g, h), kernels.total(abs(g), h).sum(1)
    has_no_curvature = (curvature == 0) & (steepness > 0) & (problem.plan.method == "newton")
    status, row = intercept.diagnose(kernels, train, raw)
    valid_status, valid_row = (
        intercept.diagnose(kernels, valid, intercept.scores(valid, constant)) if valid else (Status.OK, -1)
    )
    # In order of precedence: a search that ran off to infinity makes every value NaN.
    found = [
        (jnp.where(problem.settings.in_range, Status.OK, Status.BAD_SETTING), -1, False),
        (jnp.where(status <= Status.BAD_TARGET, status, Status.OK), row, False),
        (verdict, -1, False),
        (status, row, False),
        (jnp.where(valid_status == Status.NAN_GRADIENT, Status.OK, valid_status), valid_row, True),
        (jnp.where(has_no_curvature, Status.NO_CURVATURE, Status.OK), -1, False),
    ]
    statuses, rows, in_valid = (jnp.array(column, np.int32) for column in zip(*found, strict=True))
    first, spread = (statuses != 0).argmax(), intercept.target_scale(kernels, train)[1]
    return (
        constant,
        rules.ratio(change, length),
        change,
        spread,
        suits_newton,
        statuses[first],
        (rows[first], in_valid[first]),
    )


def _differentiable(
    problem: Problem, constant: jax.Array, change: jax.Array, spread: jax.Array
) -> tuple[jax.Array, jax.Array]:
    kernels, train, zeros = problem.plan.kernels, problem.train, jnp.zeros_like(constant)
    if problem.settings.intercept is None:
        fixed = lax.stop_gradient((train.objective, intercept.scores(train, constant)))
        window = rules.adapt_window(kernels, *fixed, zeros, spread)
        leaf, raw = intercept.one_leaf(kernels, train), intercept.scores(train, zeros)
        constant = implicit(leaf, raw, constant[:, None], zeros[:, None], zeros[0], window)[:, 0]
    else:
        constant = problem.settings.intercept
    length = rules.newton_length(kernels, *rules.exact(train.objective, intercept.scores(train, constant)))
    return constant, rules.ratio(change, length)

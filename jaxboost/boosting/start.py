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
from jaxboost.boosting.transforms import compiled, searching, with_derivatives
from jaxboost.kernels.dispatch import GradientSums, Kernels
from jaxboost.model.status import Status
from jaxboost.trees import feature_reuse


class Scales(NamedTuple):
    """What the loss is like at the intercept. `bend` and `lopsidedness` are (outputs,).

    Attributes:
        bend: The relative change of curvature for each unit of score.
        moments: Of the exact g and h.
        lopsidedness: See `rules.lopsidedness`.
        spread: The targets' spread, where the search for a window starts.
        loss: The mean training loss.
        weight: The summed weight of the training rows.
    """

    bend: jax.Array
    moments: GradientSums
    lopsidedness: jax.Array
    spread: jax.Array
    loss: jax.Array
    weight: Any = None


class State(NamedTuple):
    """A fit between two rounds.

    Attributes:
        raw: (outputs, padded rows) the training scores, offsets included.
        valid_raw: Likewise for the validation set, or None.
        terms: (1, terms) the `Objective.values` of `raw`, which the next round must not raise.
        intercept: (outputs,)
        losses: "train" and perhaps "valid": the weighted mean loss.
        round: The rounds done.
        best_round: The round of the lowest validation loss, `best_loss`.
        uses_secants: Whether `method="auto"` has found that Newton steps do not suit the loss.
        memory: What a round leaves for the next, and a model keeps: the secant rule's (outputs,) "window", which is 0
            before its first round; the "noise" and "overfit" of `penalties.estimate_noise`; and for each of a round's
            trees the "usage" of `trees.variety`.
        status: A `Status`. `fault` is the row at fault or -1, and whether that is a validation row.
        attempt: None, or the one `guard.Attempt` that a round makes. The round must be run again if it does not stand.
    """

    raw: jax.Array
    valid_raw: Any
    terms: Any
    intercept: jax.Array
    losses: dict[str, jax.Array]
    round: jax.Array
    best_round: jax.Array
    best_loss: jax.Array
    uses_secants: jax.Array
    memory: dict[str, jax.Array]
    scales: Scales
    status: jax.Array
    fault: tuple[jax.Array, jax.Array]
    attempt: Any = None


def mean_loss(kernels: Kernels, examples: Examples, raw: jax.Array) -> jax.Array:
    return kernels.exact_total(examples.objective.values(raw)) / total_weight(kernels, examples)


def total_weight(kernels: Kernels, examples: Examples) -> jax.Array:
    return kernels.total(examples.objective.weight)[0]


def refreshed(problem: Problem, state: State) -> State:
    """With what a round takes over from the last one, for scores or a problem that did not come from that round."""
    train, raw = lax.stop_gradient((problem.train._replace(binned=None), state.raw))  # type: ignore[arg-type]
    scales = state.scales._replace(weight=total_weight(problem.plan.kernels, train))
    return state._replace(terms=train.objective.values(raw)[None], scales=scales)


def start(problem: Problem) -> State:
    """The start depends on neither the features nor the shape of trees, so it is compiled without them."""
    train, valid = (examples and examples._replace(binned=None) for examples in (problem.train, problem.valid))  # type: ignore[arg-type]
    plan = dataclasses.replace(problem.plan, limits=None, tree_per_output=False)  # type: ignore[arg-type]
    trees = problem.train.objective.outputs if problem.plan.tree_per_output else 1
    usage = np.zeros((trees, feature_reuse.LEVELS, len(problem.train.binned.by_column)), np.float32)
    state = _start(Problem(train, valid, problem.settings, plan), None)[0]  # type: ignore[arg-type]
    return state._replace(memory={**state.memory, "usage": usage})


@compiled
@sharded
def _start(problem: Problem, _: None) -> tuple[State]:
    kernels, train, valid = problem.plan.kernels, problem.train, problem.valid
    constant, scales, change, suits_newton, (status, fault) = searching(_examine, problem)
    constant, scales = with_derivatives(_differentiable, (constant, scales), problem, constant, scales, change)
    raw, valid_raw = intercept.scores(train, constant), None
    losses = {"train": mean_loss(kernels, train, raw)}
    if valid:
        valid_raw = intercept.scores(valid, constant)
        losses["valid"] = mean_loss(kernels, valid, valid_raw)
    zero = jnp.zeros((), raw.dtype)
    state = State(
        raw=raw,
        valid_raw=valid_raw,
        terms=None,
        intercept=constant,
        losses=losses,
        round=jnp.int32(0),
        best_round=jnp.int32(0),
        best_loss=rules.finite(lax.stop_gradient(losses.get("valid", losses["train"])), np.inf),
        uses_secants=~suits_newton & (problem.plan.method == "auto"),
        memory={"window": jnp.zeros_like(constant), "noise": zero, "overfit": zero},
        scales=scales._replace(loss=lax.stop_gradient(losses["train"])),
        status=status,
        fault=fault,
    )
    return (refreshed(problem, state),)


def _examine(problem: Problem) -> tuple:
    kernels, train, constant = problem.plan.kernels, problem.train, problem.settings.intercept
    verdict: Any = Status.OK
    if constant is None:
        constant, verdict = intercept.find(kernels, train)
    raw = intercept.scores(train, constant)
    g, h = rules.exact(objective := train.damped(train.objective), raw)
    moments, spread = kernels.gradient_sums(h, g), intercept.target_scale(kernels, train)[1]
    suits_newton, change = rules.survey(kernels, objective, raw, g, h, moments)
    lopsided = rules.lopsidedness(kernels, objective, raw, spread)
    scales = Scales(_bend(moments, change), moments, lopsided, spread, 0 * spread)
    return constant, scales, change, suits_newton, _first_fault(problem, constant, verdict, moments)


def _bend(moments: GradientSums, change: jax.Array) -> jax.Array:
    """From the change of curvature over a typical Newton step."""
    return change * rules.ratio(moments.h, moments.size)


def _first_fault(problem: Problem, constant: jax.Array, verdict: Any, moments: GradientSums) -> tuple:
    """`State.status` and `State.fault`, given the verdict of the search for the intercept."""
    kernels, train, valid = problem.plan.kernels, problem.train, problem.valid
    has_no_curvature = (moments.h.sum() == 0) & (moments.size.sum() > 0) & (problem.plan.method == "newton")
    status, row = intercept.diagnose(kernels, train, intercept.scores(train, constant))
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
    first = (statuses != 0).argmax()
    return statuses[first], (rows[first], in_valid[first])


def _differentiable(problem: Problem, constant: jax.Array, scales: Scales, change: jax.Array) -> tuple:
    kernels, train, zeros = problem.plan.kernels, problem.train, jnp.zeros_like(constant)
    if problem.settings.intercept is None:
        objective, at = lax.stop_gradient((train.objective, intercept.scores(train, constant)))
        window = rules.adapt_window(kernels, objective, at, zeros, scales.spread, scales.lopsidedness, is_due=True)
        leaf, raw = intercept.one_leaf(kernels, train), intercept.scores(train, zeros)
        constant = implicit(leaf, raw, constant[:, None], zeros[:, None], zeros[0], window)[:, 0]
    else:
        constant = problem.settings.intercept
    g, h = rules.exact(train.damped(train.objective), intercept.scores(train, constant))
    moments = kernels.gradient_sums(h, g)
    return constant, scales._replace(bend=_bend(moments, change), moments=moments)

"""A round and the start as smooth functions, with what their searches found held fixed. They run only under `grad`."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxboost.boosting import intercept, window
from jaxboost.boosting.implicit import implicit
from jaxboost.boosting.leaves import evaluate, of_rows
from jaxboost.boosting.problem import Examples, Problem
from jaxboost.boosting.round import Found, begin_round, shrink
from jaxboost.boosting.start import probe_at_offsets
from jaxboost.boosting.state import State
from jaxboost.boosting.survey import Survey, gradient_sums, weigh
from jaxboost.boosting.validation import reported_loss
from jaxboost.choice import STARTS


class Smooth(NamedTuple):
    """The parts of a state that rounds change and that have derivatives. The first two have "train" and "valid"."""

    raw: dict[str, jax.Array]
    losses: dict[str, jax.Array]

    @classmethod
    def of(cls, state: State) -> "Smooth":
        raw = {"train": state.raw}
        if state.scores.valid is not None:
            raw["valid"] = state.scores.valid.raw
        return cls(raw, state.losses)

    def put_in(self, state: State) -> State:
        scores = state.scores._replace(train=state.scores.train._replace(raw=self.raw["train"]))
        if scores.valid is not None:
            scores = scores._replace(valid=scores.valid._replace(raw=self.raw["valid"]))
        return state._replace(scores=scores, losses=self.losses)


def of_round(problem: Problem, state: State, found: Found) -> tuple[Smooth, jax.Array]:
    """The state after the round that started from `state`, and its steps."""
    round_ = begin_round(problem, state)
    no_steps = jnp.zeros_like(found.trial.steps)
    round_ = round_._replace(point=evaluate(round_.objective, state.raw, no_steps, found.trees.leaf))
    leaves = round_.leaves(found.trees.leaf)
    values = problem.plan.rule.differentiable_values(round_, leaves, found.values, found.rule)
    trees = found.trees
    if problem.constraints.signs is not None:  # the bounds between leaves are means, weighted by H
        (H,) = leaves.sums(round_.point.h)
        moving_H = jnp.where(found.values.is_minimum, 0, H - lax.stop_gradient(H))
        trees = trees._replace(sums=trees.sums._replace(H=trees.sums.H + moving_H))
    steps = found.trial.size[None] * shrink(problem, trees, values, state.progress.is_running).steps
    leaf = {"train": found.trees.leaf, "valid": found.valid_leaf}
    raw = {name: before + of_rows(steps, leaf[name]) for name, before in Smooth.of(state).raw.items()}  # type: ignore[arg-type]
    return _with_losses(problem, raw), steps


def of_start(problem: Problem, state: State) -> tuple[Smooth, jax.Array, Survey]:
    """The first state's scores and losses, its intercept, and its survey."""
    train = problem.train
    kernels = problem.plan.kernels
    root = probe_at_offsets(problem, train).root
    constant = problem.settings.intercept
    if constant is None:
        fixed = lax.stop_gradient(train._replace(binned=None))  # type: ignore[arg-type]
        probe = probe_at_offsets(problem, fixed).moved_to(state.raw)
        width = window.measure(probe, state.scores.train.g, fixed.clipping, state.survey.spread)
        zero = jnp.zeros((), state.raw.dtype)
        steps = intercept.as_steps(state.intercept, outputs=len(state.raw), capacity=root.capacity)
        is_minimum = state.choice.start == STARTS.index("best")
        constant = jnp.where(is_minimum, implicit(root, steps, zero, zero, width)[:, 0], state.intercept)
    problem = problem.with_params(state.learned.latest)
    root = dataclasses.replace(root, objective=problem.train.objective)
    point = root.point_after(intercept.as_steps(constant, outputs=len(constant), capacity=root.capacity))
    total_weight, clipped_weight, rows = weigh(train.objective.weight, train.clipping, kernels=kernels)
    survey = state.survey._replace(
        sums=gradient_sums(point.g, point.h, train.clipping, kernels=kernels),
        total_weight=total_weight,
        mean_weight=clipped_weight / rows,
    )
    raw = {"train": point.raw}
    if problem.valid is not None:
        raw["valid"] = probe_at_offsets(problem, problem.valid).root.raw + constant[:, None]
    return _with_losses(problem, raw), constant, survey


def _with_losses(problem: Problem, raw: dict[str, jax.Array]) -> Smooth:
    def loss_of(examples: Examples, raw: jax.Array) -> jax.Array:
        objective = examples.objective
        plan = problem.plan
        return reported_loss(
            objective.values(raw)[None], objective.weight, kernels=plan.kernels, reports_sum=plan.reports_sum
        )

    return Smooth(raw, {name: loss_of(getattr(problem, name), scores) for name, scores in raw.items()})

"""One round of boosting."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting import validation
from jaxboost.boosting.arithmetic import finite
from jaxboost.boosting.backtracking import Step, Trial, backtrack, full_steps
from jaxboost.boosting.defaults import Noise
from jaxboost.boosting.growing import Partition, for_trees, given_leaves, grow_trees
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.rule import LeafValues, Outcome, Round
from jaxboost.boosting.rules.auto import Auto, AutoState
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import stage
from jaxboost.boosting.sampling import sample_rows
from jaxboost.boosting.settings import ENDLESS_PATIENCE, GivenPenalties
from jaxboost.boosting.state import Progress, State
from jaxboost.boosting.survey import Survey, gradient_sums
from jaxboost.kernels.dispatch import GradientSums
from jaxboost.kernels.ops import Splits
from jaxboost.model.status import Status
from jaxboost.trees.constraints import make_monotone
from jaxboost.trees.penalties import Penalties


class Found(NamedTuple):
    """What a round found. Differentiation holds it fixed.

    Attributes:
        rule: The rule's state within the round.
        trial: The steps that were taken.
        valid_leaf: None, or the (trees, rows) leaves of the validation rows.
    """

    trees: Partition
    rule: AutoState
    values: LeafValues
    trial: Trial
    valid_leaf: jax.Array | None = None


def boost_round(problem: Problem, state: State, leaf: jax.Array | None = None) -> tuple[State, Found]:
    """Add a tree to the fit. Given each row's (trees, rows) `leaf`, nothing is grown, and only leaves are found."""
    rule = problem.plan.rule
    round_ = begin_round(problem, state)

    gradients, rule_state = rule.gradients(round_, state.rule)
    sums = gradient_sums(gradients.g, gradients.h, round_.clipping, kernels=round_.kernels)
    penalties = _penalties(problem.settings.penalties, sums, state.survey, state.noise, rule_state, rule=rule)
    if leaf is None:
        trees = grow_trees(problem, round_, gradients, sums, penalties, state.usage)
    else:
        trees = given_leaves(round_, gradients, leaf, state.usage)

    leaves = round_.leaves(trees.leaf)
    values = rule.leaf_values(round_, leaves, trees.sums, penalties, rule_state)  # Newton: −G / (H + λ)
    full = shrink(problem, state, trees, values.values)
    together = leaves.interact or problem.constraints.signs is not None
    step = backtrack(leaves, round_.point.terms, full, values.must_descend, together=together)

    return _update(problem, state, Found(trees, rule_state, values, step.trial), sums, full, step)


def begin_round(problem: Problem, state: State) -> Round:
    """Sample the rows, and gather what a rule may read."""
    plan = problem.plan
    train = problem.train
    settings = problem.settings
    sample = None
    if plan.samples_rows:
        weight = train.objective.weight
        sample = sample_rows(weight, settings.subsample, settings.seed, state.progress.round, kernels=plan.kernels)
    return Round(
        kernels=plan.kernels,
        objective=train.objective,
        point=state.scores.train,
        sample=sample,
        clipping=train.clipping,
        settings=settings,
        survey=state.survey,
        noise=state.noise,
        number=state.progress.round,
        trees=plan.trees,
        capacity=plan.limits.capacity,
    )


def shrink(problem: Problem, state: State, trees: Partition, values: jax.Array) -> Trial:
    """The full steps of these leaf values: times the learning rate, and monotone if they must be."""
    signs = problem.constraints.signs
    monotone = None if signs is None else (signs, trees.sums.H, trees.splits)
    return _shrink(values, problem.settings.learning_rate, state.progress.is_running, monotone)


@stage
def _penalties(
    given: GivenPenalties, sums: GradientSums, survey: Survey, noise: Noise, state: AutoState, *, rule: Auto
) -> Penalties:
    return rule.penalties(given, sums, survey, noise, state)


@stage
def _shrink(
    values: jax.Array, rate: jax.Array, is_running: jax.Array, monotone: tuple[jax.Array, jax.Array, Splits] | None
) -> Trial:
    steps = jnp.where(is_running, rate * finite(values), 0)
    if monotone is not None:
        signs, H, splits = monotone
        by_tree = (part.reshape(len(splits.count), -1, steps.shape[1]) for part in (steps, H))
        steps = for_trees(lambda *tree: make_monotone(signs, *tree), *by_tree, splits).reshape(steps.shape)
    return full_steps(steps)


def _update(
    problem: Problem, state: State, found: Found, sums: GradientSums, full: Trial, step: Step
) -> tuple[State, Found]:
    plan = problem.plan
    settings = problem.settings
    scores = state.scores._replace(train=step.point)
    fault = state.fault
    losses = {}
    is_best_on_valid = None
    if problem.valid is not None and scores.valid is not None:
        leaf = validation.route(
            problem.valid.binned, found.trees.splits, kernels=plan.kernels, leaves=plan.limits.leaves
        )
        watched, losses["valid"], is_best_on_valid, fault = validation.validate(
            problem.valid, plan, scores.valid, step.trial.steps, leaf, fault
        )
        scores = scores._replace(valid=watched)
        found = found._replace(valid_leaf=leaf)
    outcome = Outcome(
        sums=sums,
        G=found.trees.sums.G,
        H=found.trees.sums.H,
        steps=full.steps,
        overshot=step.trial.overshot,
        change=step.change,
        fall=state.progress.fall,
        learning_rate=settings.learning_rate,
        noise=state.noise,
    )
    stopping = _Stopping(settings.patience, is_best_on_valid, found.values.must_descend, fault.status)
    divisor = None if plan.reports_sum else state.survey.total_weight
    progress, rule_state, noise, losses["train"] = _review(
        outcome, found.rule, state.progress, stopping, settings.subsample, divisor, rule=plan.rule
    )
    usage = found.trees.usage
    if flow.is_tracing():  # only a traced fit runs rounds after its end
        usage = jnp.where(state.progress.is_running, usage, state.usage)
    return State(scores, state.intercept, losses, progress, state.survey, noise, usage, rule_state, fault), found


class _Stopping(NamedTuple):
    patience: jax.Array
    is_best_on_valid: jax.Array | None
    must_descend: flow.Scalar
    status: jax.Array


@stage
def _review(
    outcome: Outcome,
    rule_state: AutoState,
    old: Progress,
    stopping: _Stopping,
    subsample: jax.Array,
    divisor: jax.Array | None,
    *,
    rule: Auto,
) -> tuple[Progress, AutoState, Noise, jax.Array]:
    """The progress, the rule's state and the noise after a round, and the training loss to report."""
    reviewed, noise, _ = rule.review(outcome._replace(fall=subsample * outcome.fall), rule_state)
    change = finite(outcome.change.of_all_rows.sum())
    excess = jnp.where(stopping.must_descend | (not rule.ends_at_best), 0, old.excess + change)
    is_best = excess <= 0
    if stopping.is_best_on_valid is not None:
        is_best = jnp.where(stopping.patience < ENDLESS_PATIENCE, stopping.is_best_on_valid, is_best)
    number = old.round + 1
    best_round = jnp.where(is_best, number, old.best_round)
    is_running = (stopping.status == Status.OK) & (number - best_round < stopping.patience)
    new = Progress(number, best_round, jnp.maximum(excess, 0), old.fall - change, is_running), reviewed, noise
    progress, reviewed, noise = jax.tree.map(
        lambda after, before: jnp.where(old.is_running, after, before), new, (old, rule_state, outcome.noise)
    )
    return progress, reviewed, noise, outcome.change.loss / (np.float32(1) if divisor is None else divisor)
